//! The few vector operations that the compiler cannot be trusted to find, for each instruction set.
//!
//! A value of an [`Isa`] type proves that the processor has those instructions, so its methods are safe.
//! Everything else is plain loops, which [`Isa::vectorize`] compiles for the same instructions.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
pub(crate) mod pairs;
#[cfg(target_arch = "x86_64")]
pub(crate) mod planes;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;

use crate::number::Number;
use portable::Portable;

/// No vector holds more elements.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set.
pub(crate) trait Isa: Simd<f32> + Simd<f64> + Simd<i32> + Simd<i64> {}

impl<I: Simd<f32> + Simd<f64> + Simd<i32> + Simd<i64>> Isa for I {}

/// What an instruction set offers whatever the element's type.
pub(crate) trait Processor: Copy + Send + Sync {
    /// The rows of the tile of sums that stays in registers.
    const TILE_ROWS: usize;
    /// That tile's width.
    const TILE_VECTORS: usize;

    /// Runs `body` with these instructions enabled. It and all that it calls must be `#[inline(always)]`.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// Asks for a cache line. The address need not be valid.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}

    /// The same, but only as far as the second-level cache, which can wait for many more lines at once.
    #[inline(always)]
    fn prefetch_far<T>(self, _address: *const T) {}

    /// The numbers whose f16 bits these are.
    #[inline(always)]
    fn widen_f16(self, halves: [u16; MAX_LANES]) -> [f32; MAX_LANES] {
        crate::stored::widen_f16(halves)
    }

    /// The table's entry for the low half of each byte, and for the high half of each.
    #[inline(always)]
    fn look_up(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
        [0, 4].map(|shift| bytes.map(|byte| table[usize::from(byte >> shift & 15)]))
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

    /// `a * b + c`, fused where the processor can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `a₀ b₀ a₁ b₁ ..`, in two halves.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
}

/// Vector instructions that this processor has, chosen at run time.
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    /// AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    /// Arm's NEON.
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    /// Plain code.
    Portable(Portable),
}

impl InstructionSet {
    /// Those that this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(Portable)),
        ];
        detected.into_iter().flatten()
    }

    /// The fastest of those.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable(Portable))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "NEON",
            Self::Portable(_) => "portable",
        }
    }
}

/// Evaluates `$body` with `$isa` bound to the [`Isa`] inside an [`InstructionSet`].
macro_rules! with_isa {
    ($set:expr, |$isa:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx2($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::InstructionSet::Neon($isa) => $body,
            $crate::simd::InstructionSet::Portable($isa) => $body,
        }
    };
}
pub(crate) use with_isa;

/// Implements [`Simd`] from three expressions of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vectors {
    ($isa:ty, $element:ty, $vector:ty, $splat:expr, $mul_add:expr, |$a:ident, $b:ident| $interleave:expr) => {
        impl $crate::simd::Simd<$element> for $isa {
            type Vector = $vector;

            #[inline(always)]
            fn splat(self, value: $element) -> $vector {
                // SAFETY: `self` exists only where the instructions do.
                unsafe { $splat(value) }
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
