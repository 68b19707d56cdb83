//! The few vector operations that the compiler cannot be trusted to find, for each instruction set.
//!
//! A value of an [`Isa`] type proves that the processor has those instructions, so its methods are safe.
//! Everything else is plain loops, which [`Processor::vectorize`] compiles for the same instructions.
//!
//! The `pulp` crate works the same way. Version 0.22.3 has no `vpdpbusd`, `vdpbf16ps`, conversion to bf16 or AMX, which
//! are the instructions that set the speed, so this crate would keep its own proofs and `unsafe` for those beside
//! pulp's for the rest. It would also add five crates and 6 s of CPU time to every user's build (`cargo build` of an
//! empty crate, on a Zen 5).

mod bits;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
mod portable;
mod set;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use bytemuck::Pod;

use crate::number::Number;
pub(crate) use bits::{Bits, Floats, Words};
pub use set::InstructionSet;
pub(crate) use set::{Extension, Vectors, vectorized, with_isa};

/// No vector holds more elements.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set.
pub(crate) trait Isa: Bits + Simd<f64> + Simd<i64> {}

impl<I: Bits + Simd<f64> + Simd<i64>> Isa for I {}

/// What an instruction set offers whatever the element's type.
pub(crate) trait Processor: Copy + Send + Sync + 'static {
    /// The rows of the tile of accumulators that stays in registers.
    const TILE_ROWS: usize;
    /// That tile's width.
    const TILE_VECTORS: usize;
    /// How many rows of four vectors of accumulators stay in registers, where vectors run along K.
    const DOTS_ROWS: usize;

    /// The proof that this processor has the instructions, if it does.
    fn detect() -> Option<Self>;

    /// Runs `body` with these instructions enabled. It and all that it calls must be `#[inline(always)]`.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// The numbers whose f16 bits these are.
    #[inline(always)]
    fn widen_f16(self, halves: [u16; MAX_LANES]) -> [f32; MAX_LANES] {
        crate::stored::widen_f16(halves)
    }

    /// The table's entry for each 4-bit code of a packed run, in the order of K.
    #[inline(always)]
    fn look_up(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
        let entry = |k: usize| table[usize::from(bytes[k % 8 * 2 + k / 16] >> (k / 8 % 2 * 4) & 15)];
        [0, 16].map(|first| std::array::from_fn(|lane| entry(first + lane)))
    }

    /// As [`look_up`](Self::look_up), in the order that takes the fewest instructions.
    #[inline(always)]
    fn look_up_arranged(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
        self.look_up(table, bytes)
    }

    /// Puts a `run` that is in the order of K in that order.
    #[inline(always)]
    fn arrange(self, run: [[f32; 16]; 2]) -> [[f32; 16]; 2] {
        run
    }

    /// The even bytes, then the odd ones, as numbers.
    #[inline(always)]
    fn widen_unzipped(self, bytes: [u8; 16]) -> [f32; 16] {
        self.unzip(bytes).map(f32::from)
    }

    /// The even bytes, then the odd ones.
    #[inline(always)]
    fn unzip(self, bytes: [u8; 16]) -> [u8; 16] {
        std::array::from_fn(|place| bytes[place % 8 * 2 + place / 8])
    }
}

/// Vectors of `T`.
pub(crate) trait Simd<T: Number>: Processor {
    type Vector: Pod;
    const LANES: usize = size_of::<Self::Vector>() / size_of::<T>();

    fn splat(self, value: T) -> Self::Vector;

    /// One of the vectors that lie end to end in `elements`.
    #[inline(always)]
    fn vector(elements: &[T], index: usize) -> Self::Vector {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&elements[index * Self::LANES..][..Self::LANES]))
    }

    /// The vector that starts with `bytes`, and has zeros after them.
    #[inline(always)]
    fn load_partial(self, bytes: &[u8]) -> Self::Vector {
        load_by_copy(bytes)
    }

    /// Fills `bytes`, which are whole elements, from the start of `vector`.
    #[inline(always)]
    fn store_partial(self, vector: Self::Vector, bytes: &mut [u8]) {
        bytes.copy_from_slice(&bytemuck::bytes_of(&vector)[..bytes.len()]);
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + c`, fused where the processor can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `a₀ b₀ a₁ b₁ ..`, in two halves.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    /// Transposes the square that the first of these vectors make.
    #[inline(always)]
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]) {
        // Each perfect shuffle rotates the bits of an element's index by one place.
        for _ in 0..Self::LANES.ilog2() {
            let before = *square;
            for pair in 0..Self::LANES / 2 {
                [square[2 * pair], square[2 * pair + 1]] =
                    self.interleave(before[pair], before[pair + Self::LANES / 2]);
            }
        }
    }
}

#[inline(always)]
fn load_by_copy<V: Pod>(bytes: &[u8]) -> V {
    let mut vector = V::zeroed();
    bytemuck::bytes_of_mut(&mut vector)[..bytes.len()].copy_from_slice(bytes);
    vector
}

/// The bytes of L2 that blocks are sized for: 1 MiB, or 2 where a core has that much.
pub(crate) fn l2_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    if x86::l2_bytes() >= 2 << 20 {
        return 2 << 20;
    }
    1 << 20
}

/// Asks for a cache line. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
}

/// Asks for a cache line only as far as L2, which can wait for many more lines at once.
#[inline(always)]
pub(crate) fn prefetch_far<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
}

/// The sum of a power of two of `lanes`. It adds halves together, which takes a few vector steps.
#[inline(always)]
pub(crate) fn total<T: Number>(lanes: &mut [T]) -> T {
    for half in (0..lanes.len().ilog2()).rev().map(|level| 1 << level) {
        for lane in 0..half {
            lanes[lane] = lanes[lane].plus(lanes[lane + half]);
        }
    }
    lanes[0]
}

/// The sum of each vector's lanes.
#[inline(always)]
pub(crate) fn totals<I: Simd<T>, T: Number>(isa: I, [a, b, c, d]: [I::Vector; 4]) -> [T; 4] {
    /// Halves two vectors, and leaves their partial sums in alternate lanes.
    #[inline(always)]
    fn fold<I: Simd<T>, T: Number>(isa: I, a: I::Vector, b: I::Vector) -> I::Vector {
        let [low, high] = isa.interleave(a, b);
        isa.add(low, high)
    }
    if I::LANES == 2 {
        return bytemuck::pod_read_unaligned(bytemuck::cast_slice(&[fold(isa, a, b), fold(isa, c, d)]));
    }
    let mut folded = [fold(isa, fold(isa, a, c), fold(isa, b, d))];
    let lanes = bytemuck::cast_slice_mut::<_, T>(&mut folded);
    for half in [8, 4] {
        if half < I::LANES {
            for lane in 0..half {
                lanes[lane] = lanes[lane].plus(lanes[lane + half]);
            }
        }
    }
    [lanes[0], lanes[1], lanes[2], lanes[3]]
}

/// The array of `$value` for each `$lane` of the widest vector. `array::from_fn` is not always inlined.
macro_rules! lanes {
    (|$lane:ident| $value:expr) => {{
        let mut vector = [Default::default(); $crate::simd::MAX_LANES];
        for ($lane, element) in vector.iter_mut().enumerate() {
            *element = $value;
        }
        vector
    }};
}
pub(crate) use lanes;

/// Evaluates `$body` with `$name` as a constant that equals `$rows`, which is from 1 to `$most`, and at most 6.
macro_rules! with_rows {
    ($rows:expr, at most $most:expr, |$name:ident| $body:expr) => {
        with_rows!($rows, $most, $name, $body, 1 2 3 4 5 6)
    };
    ($rows:expr, $most:expr, $name:ident, $body:expr, $($count:literal)+) => {
        match $rows {
            $($count if const { $count <= $most } => {
                const $name: usize = $count;
                $body
            })+
            _ => unreachable!("the registers hold no more rows"),
        }
    };
}
pub(crate) use with_rows;

/// A loop over at most 6 rows, written out. The compiler leaves a long body rolled, and an index that is not constant
/// then puts the accumulators in memory throughout.
macro_rules! unrolled {
    ($row:ident in $rows:expr => $body:expr) => {
        unrolled!($row, $rows, $body, 0 1 2 3 4 5)
    };
    ($row:ident, $rows:expr, $body:expr, $($index:literal)+) => {$(
        let $row: usize = $index;
        if $row < $rows {
            $body;
        }
    )+};
}
pub(crate) use unrolled;

/// Implements [`Simd`] from expressions of intrinsics, and any further methods.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vectors {
    ($isa:ty, $element:ty, $vector:ty, $splat:expr, $add:expr, $mul_add:expr, |$a:ident, $b:ident| $interleave:expr $(, $more:ident)*) => {
        impl $crate::simd::Simd<$element> for $isa {
            type Vector = $vector;

            #[inline(always)]
            fn splat(self, value: $element) -> $vector {
                // SAFETY: `self` exists only where the instructions do.
                unsafe { $splat(value) }
            }

            $($more!();)*

            #[inline(always)]
            fn add(self, a: $vector, b: $vector) -> $vector {
                // SAFETY: as above.
                unsafe { $add(a, b) }
            }

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, c: $vector) -> $vector {
                // SAFETY: as above.
                unsafe { $mul_add(a, b, c) }
            }

            #[inline(always)]
            fn interleave(self, $a: $vector, $b: $vector) -> [$vector; 2] {
                // SAFETY: as above.
                unsafe { $interleave }
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use vectors;

/// Converts a whole number of at most 24 bits. Unlike `as`, this vectorises on x86.
#[inline(always)]
pub(crate) fn exact_i32(value: f32) -> i32 {
    const LIMIT: f32 = (1 << f32::MANTISSA_DIGITS) as f32;
    let value = if value < LIMIT { value } else { LIMIT };
    let value = if value > -LIMIT { value } else { -LIMIT };
    // SAFETY: the comparisons leave neither NaN nor anything outside the range of i32.
    unsafe { value.to_int_unchecked() }
}
