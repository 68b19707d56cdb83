//! The inner loops of every micro-kernel whose accumulators are vector registers.

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};
use warploom_core::DType;

use super::{A_PITCH, BEAT, DEPTH, DOTS_DEPTH, DOTS_PITCH, Dots, MicroKernel, STREAMS, Sweep};
use crate::number::Number;
use crate::prefetcher::Prefetcher;
use crate::scratch::CACHE_LINE;
use crate::simd::{
    MAX_LANES, Processor, Simd, exact_i32, prefetch, prefetch_far, totals, unrolled, with_rows,
};

/// How many bytes ahead a panel of B is prefetched.
const PANEL_AHEAD: usize = 2048;
/// How many words of K one trip of the inner loop takes.
const UNROLLED: usize = 4;
/// No tile has more rows.
const MAX_ROWS: usize = 12;

pub(super) type Vector<X> = <<X as Instruction>::Isa as Simd<<X as Instruction>::Word>>::Vector;

/// An instruction that multiplies two vectors word by word, and adds each word's products to a third. A value proves
/// that the processor has it.
pub(super) trait Instruction: Copy {
    /// The accumulators' type. Operands are moved as this, whatever their bits mean.
    type Word: Number;
    type Isa: Simd<Self::Word>;

    fn detect() -> Option<Self>;

    fn isa(self) -> Self::Isa;

    /// As [`Processor::vectorize`].
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self>;

    /// Xors each byte with `mask`, if the elements are bytes.
    #[inline(always)]
    fn flip(self, vector: Vector<Self>, _mask: u8) -> Vector<Self> {
        vector
    }
}

/// The multiply-add that every instruction set has for `T`.
#[derive(Clone, Copy)]
pub(super) struct Fma<I, T>(I, PhantomData<T>);

impl<I: Simd<T>, T: Number> Instruction for Fma<I, T> {
    type Word = T;
    type Isa = I;

    fn detect() -> Option<Self> {
        I::detect().map(|isa| Self(isa, PhantomData))
    }

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }

    #[inline(always)]
    fn mul_add(self, a: I::Vector, b: I::Vector, c: I::Vector) -> I::Vector {
        self.0.mul_add(a, b, c)
    }
}

/// A running sum, to which each slice's accumulator of type `T` is added.
pub(super) trait Sum<T>: Number {
    fn promote(accumulator: T) -> Self;
}

impl<T: Number> Sum<T> for T {
    #[inline(always)]
    fn promote(accumulator: T) -> T {
        accumulator
    }
}

/// Without a dot product, bytes are multiplied as f32, which is faster than i32 and exact for one slice.
impl Sum<f32> for i32 {
    #[inline(always)]
    fn promote(accumulator: f32) -> i32 {
        const { assert!(DEPTH * 255 * 255 <= 1 << f32::MANTISSA_DIGITS) };
        exact_i32(accumulator)
    }
}

/// The micro-kernel that multiplies words of `elements` by the instruction `X`, and keeps sums in `S`.
pub(super) const fn record<X: Instruction, S: Sum<X::Word>>(elements: [DType; 2]) -> MicroKernel {
    MicroKernel {
        elements,
        sums: S::DTYPE,
        tile: [X::Isa::TILE_ROWS, width::<X>()],
        lanes: X::Isa::LANES,
        word_granule: UNROLLED,
        pairs_words: false,
        is_amx: false,
        has_planes: false,
        few_rows_converted: 24,
        few_rows_in_place: 11,
        is_available: || X::detect().is_some(),
        is_quick: || true,
        sweep: sweep::<X, S>,
        dots: None,
    }
}

/// The [`record`] that keeps sums in the accumulators' type, with its loop for few rows.
pub(super) const fn with_dots<X: Instruction>(elements: [DType; 2]) -> MicroKernel {
    MicroKernel { dots: Some(dots::<X>), ..record::<X, X::Word>(elements) }
}

const fn width<X: Instruction>() -> usize {
    X::Isa::TILE_VECTORS * X::Isa::LANES
}

/// Rows of running sums.
struct Sums<'a, S> {
    elements: &'a mut [S],
    pitch: usize,
    is_fresh: bool,
}

fn sweep<X: Instruction, S: Sum<X::Word>>(work: Sweep) {
    let x = X::detect().expect("the micro-kernel is available");
    let Sweep { a, panels, shape: [rows, columns, depth], sums, pitch, is_fresh, mut prefetchers, .. } = work;
    let a = &cast_slice::<_, X::Word>(a).as_chunks::<A_PITCH>().0[..rows.next_multiple_of(2)];
    let (panels, elements) = (cast_slice::<_, X::Word>(panels), cast_slice_mut::<_, S>(sums));
    x.vectorize(
        #[inline(always)]
        || {
            for column in (0..columns).step_by(width::<X>()) {
                let vectors = (columns - column).div_ceil(X::Isa::LANES).min(X::Isa::TILE_VECTORS);
                let panel = cast_slice(&panels[column * depth..][..depth * vectors * X::Isa::LANES]);
                let mut row = 0;
                while row < rows {
                    let sums = Sums { elements: &mut elements[row * pitch + column..], pitch, is_fresh };
                    let (a, prefetchers, height) = (&a[row..], &mut prefetchers, X::Isa::TILE_ROWS);
                    // A narrow tile is tall, so that it has enough accumulators to hide the instruction's latency.
                    row += with_rows!(vectors, at most X::Isa::TILE_VECTORS, |VECTORS| match rows - row {
                        left if const { 2 * VECTORS <= X::Isa::TILE_VECTORS } && left >= 2 * height => {
                            tile::<X, S, VECTORS>(x, 2 * height, a, panel, sums, prefetchers)
                        }
                        left if left >= height => tile::<X, S, VECTORS>(x, height, a, panel, sums, prefetchers),
                        1 if const { VECTORS == X::Isa::TILE_VECTORS } => {
                            tile::<X, S, VECTORS>(x, 1, a, panel, sums, prefetchers)
                        }
                        _ => tile::<X, S, VECTORS>(x, 2, a, panel, sums, prefetchers),
                    });
                }
            }
        },
    );
}

/// Multiplies `rows` of A by one panel, and returns `rows`. That is a constant once this is inlined, so the loops
/// unroll.
#[inline(always)]
fn tile<X: Instruction, S: Sum<X::Word>, const VECTORS: usize>(
    x: X,
    rows: usize,
    a: &[[X::Word; A_PITCH]],
    panel: &[Vector<X>],
    mut sums: Sums<S>,
    prefetchers: &mut [&mut Prefetcher; 2],
) -> usize {
    let a = &a[..rows];
    for row in 0..rows {
        for column in (0..VECTORS * X::Isa::LANES).step_by(CACHE_LINE / size_of::<S>()) {
            prefetch(sums.elements.as_ptr().wrapping_add(row * sums.pitch + column));
        }
    }
    let mut accumulators = [[Vector::<X>::zeroed(); VECTORS]; MAX_ROWS];
    let trips = panel.as_chunks::<VECTORS>().0.as_chunks::<UNROLLED>().0;
    for (trip, steps) in (0..DEPTH / UNROLLED).zip(trips) {
        if trip.is_multiple_of(BEAT / UNROLLED) {
            prefetchers[0].beat();
            prefetchers[1].beat();
        }
        for (step, b) in steps.iter().enumerate() {
            for line in (0..size_of_val(b)).step_by(CACHE_LINE) {
                prefetch(b.as_ptr().wrapping_byte_add(PANEL_AHEAD + line));
            }
            for row in 0..rows {
                let a = x.isa().splat(a[row].as_chunks::<UNROLLED>().0[trip][step]);
                for vector in 0..VECTORS {
                    accumulators[row][vector] = x.mul_add(a, b[vector], accumulators[row][vector]);
                }
            }
        }
    }
    unrolled!(row, rows, add_row::<X, S, VECTORS>(accumulators[row], row, &mut sums), 0 1 2 3 4 5 6 7 8 9 10 11);
    rows
}

#[inline(always)]
fn add_row<X: Instruction, S: Sum<X::Word>, const VECTORS: usize>(
    accumulators: [Vector<X>; VECTORS],
    row: usize,
    sums: &mut Sums<S>,
) {
    let count = X::Isa::LANES;
    let row = &mut sums.elements[row * sums.pitch..][..VECTORS * count];
    for (vector, accumulators) in accumulators.into_iter().enumerate() {
        let accumulators = cast_slice::<_, X::Word>(std::slice::from_ref(&accumulators));
        let row = &mut row[vector * count..][..count];
        let mut lanes = [S::default(); MAX_LANES];
        if !sums.is_fresh {
            lanes[..count].copy_from_slice(row);
        }
        for lane in 0..count {
            lanes[lane] = lanes[lane].plus(S::promote(accumulators[lane]));
        }
        row.copy_from_slice(&lanes[..count]);
    }
}

fn dots<X: Instruction>(Dots { a, b, flip, sums, strides, upcoming }: Dots) {
    let x = X::detect().expect("the micro-kernel is available");
    let (a, sums) = (a.as_chunks::<DOTS_PITCH>().0, cast_slice_mut::<_, X::Word>(sums));
    let passes = a.len().div_ceil(X::Isa::DOTS_ROWS);
    let height = a.len().div_ceil(passes);
    x.vectorize(
        #[inline(always)]
        || {
            for (pass, a) in a.chunks(height).enumerate() {
                // Each pass over B prefetches its share of the next rows, so that memory is always busy.
                let mut ahead = [a.as_ptr().cast(); STREAMS];
                for stream in 0..STREAMS {
                    if stream * passes / STREAMS == pass {
                        ahead[stream] = upcoming[stream];
                    }
                }
                let sums = &mut sums[pass * height * strides[0]..];
                with_rows!(a.len(), at most X::Isa::DOTS_ROWS, |ROWS| dots_tile::<X, ROWS>(
                    x, a, (b, flip), ahead, sums, strides
                ));
            }
        },
    );
}

/// Vectors run along K, and each element has a vector of accumulators.
#[inline(always)]
fn dots_tile<X: Instruction, const ROWS: usize>(
    x: X,
    a: &[[u8; DOTS_PITCH]],
    (b, flip): ([&[u8]; STREAMS], u8),
    ahead: [*const u8; STREAMS],
    sums: &mut [X::Word],
    [down, across]: [usize; 2],
) {
    let (a, size, length) = (&a[..ROWS], size_of::<Vector<X>>(), b[0].len().min(DOTS_DEPTH));
    let b = [&b[0][..length], &b[1][..length], &b[2][..length], &b[3][..length]];
    let mut accumulators = [[Vector::<X>::zeroed(); STREAMS]; ROWS];
    let mut start = 0;
    macro_rules! step {
        (|$row:ident| $load:expr) => {
            for stream in 0..STREAMS {
                let $row = b[stream];
                let b = x.flip($load, flip);
                for row in 0..ROWS {
                    let a = pod_read_unaligned(&a[row][start..start + size]);
                    accumulators[row][stream] = x.mul_add(a, b, accumulators[row][stream]);
                }
            }
        };
    }
    while start + size <= length {
        if start % CACHE_LINE == 0 {
            for row in ahead {
                prefetch_far(row.wrapping_add(start));
            }
        }
        step!(|row| pod_read_unaligned(&row[start..start + size]));
        start += size;
    }
    if start < length {
        step!(|row| x.isa().load_partial(&row[start..]));
    }
    unrolled!(row in ROWS => {
        let totals = totals(x.isa(), accumulators[row]);
        for stream in 0..STREAMS {
            let sum = &mut sums[row * down + stream * across];
            *sum = sum.plus(totals[stream]);
        }
    });
}
