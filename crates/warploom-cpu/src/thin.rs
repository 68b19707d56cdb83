//! The kernel for a few rows of A. Memory sets its pace, so B is read once, where it lies, and never packed.

use std::marker::PhantomData;

use warploom_core::{DType, Problem};

use crate::copy;
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::schedule::Kernel;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::stored::{Stored, with_stored};
use crate::view::{View, pieces};
use crate::weight::Weight;

/// With more rows, packing B pays.
pub(crate) const MAX_ROWS: usize = 4;
/// The length of a slice of K.
const DEPTH: usize = 8192;
/// How many columns are summed before they are finished.
const COLUMNS: usize = 4096;
/// How many rows or columns of B are read side by side, to keep many cache misses in flight.
const STREAMS: usize = 4;
/// How many bytes ahead each of them is prefetched.
const AHEAD: usize = 2048;
/// How many rows ahead, where B is read by rows.
const ROWS_AHEAD: usize = 2 * STREAMS;

/// Whether a thin kernel can and should take so many rows. It sums in another order than the packed one.
pub(crate) fn suits(problem: &Problem, rows: usize, b: Weight) -> bool {
    let is_dense = |b: View| b.has_dense_rows() || b.transposed().has_dense_rows();
    let is_streamed = b.plain().map_or(b.code().is_some() && problem.k > 0, is_dense);
    rows <= MAX_ROWS && is_streamed && !problem.options.batch_invariant
}

/// Sums in `T`, whose bits are those of `dtype`.
pub(crate) struct Thin<P, T> {
    processor: P,
    dtype: DType,
    sums: PhantomData<T>,
}

impl<P, T> Thin<P, T> {
    pub(crate) fn new(processor: P, dtype: DType) -> Self {
        Self { processor, dtype, sums: PhantomData }
    }
}

impl<P: Simd<T>, T: Number> Kernel for Thin<P, T> {
    fn granule(&self) -> [usize; 2] {
        [MAX_ROWS, MAX_LANES]
    }

    fn tiles_per_thread(&self) -> usize {
        6
    }

    fn scratch_bytes(&self, [m, n]: [usize; 2], k: usize) -> usize {
        Scratch::bytes::<T>(m * k.min(DEPTH)) + Scratch::bytes::<T>(m * n.min(COLUMNS))
    }

    fn multiply(
        &self,
        a: View,
        b: Weight,
        mut scratch: Scratch,
        interrupt: &Interrupt,
        finish: &mut dyn FnMut([usize; 2], View),
    ) {
        let b = b.plain().expect("this kernel suits the weight");
        let ([m, k], [_, n]) = (a.shape(), b.shape());
        let rows = scratch.take::<T>(m * k.min(DEPTH));
        let sums = scratch.take::<T>(m * n.min(COLUMNS));
        for columns in pieces(n, COLUMNS) {
            let sums = &mut sums[..m * columns.len()];
            sums.fill(T::default());
            for slice in pieces(k, DEPTH) {
                if interrupt.should_stop() {
                    return;
                }
                let rows = &mut rows[..m * slice.len()];
                copy::load(self.processor, a.part(0..m, slice.clone()), rows, slice.len());
                let b = b.part(slice, columns.clone());
                with_stored!(b.dtype(), |S| self.accumulate::<S>(rows, b, sums));
            }
            finish([0, columns.start], View::of_rows(self.dtype, sums, [m, columns.len()], columns.len()));
        }
    }
}

impl<P: Simd<T>, T: Number> Thin<P, T> {
    /// Adds the product of `rows` and `b` to `sums`.
    fn accumulate<S: Stored>(&self, rows: &[T], b: View, sums: &mut [T]) {
        if const { S::DTYPE.is_float() && !T::DTYPE.is_float() } {
            unreachable!("the sums' type holds B's values");
        } else if b.transposed().has_dense_rows() {
            self.processor.vectorize(
                #[inline(always)]
                || by_columns::<P, S, T>(self.processor, rows, b.transposed(), sums),
            );
        } else {
            self.processor.vectorize(
                #[inline(always)]
                || by_rows::<P, S, T>(self.processor, rows, b, sums),
            );
        }
    }
}

/// Takes dot products with the dense rows of `columns`, which is B transposed.
#[inline(always)]
fn by_columns<I: Simd<T>, S: Stored, T: Number>(isa: I, a: &[T], columns: View, sums: &mut [T]) {
    let [width, depth] = columns.shape();
    // Each stream takes a stretch of adjacent columns, so that in a dense B it never jumps.
    let stretch = width.div_ceil(STREAMS);
    for first in 0..stretch {
        // A stream that has run out repeats the last column.
        let streams: [_; STREAMS] =
            std::array::from_fn(|i| columns.run((first + i * stretch).min(width - 1), 0, depth));
        for (a, sums) in a.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
            let (vectors, rest) = a.as_chunks::<MAX_LANES>();
            let mut lanes = [isa.splat(T::default()); STREAMS];
            for (step, a) in vectors.iter().enumerate() {
                for (lanes, stream) in lanes.iter_mut().zip(&streams) {
                    let b = read_ahead::<S, T>(isa, stream, step, AHEAD);
                    for index in 0..MAX_LANES / I::LANES {
                        *lanes = isa.mul_add(I::vector(a, index), I::vector(&b, index), *lanes);
                    }
                }
            }
            for ((sum, lanes), stream) in sums[first..].iter_mut().step_by(stretch).zip(lanes).zip(streams) {
                let lanes = bytemuck::cast_slice::<_, T>(std::slice::from_ref(&lanes));
                let tail = stream[(depth - rest.len()) * S::BYTES..].chunks_exact(S::BYTES);
                let products = rest.iter().zip(tail).map(|(a, b)| a.times(S::read(b)));
                *sum = sum.plus(lanes.iter().copied().chain(products).fold(T::default(), T::plus));
            }
        }
    }
}

/// Converts one step of a stream, and asks for what lies so many bytes further on.
#[inline(always)]
fn read_ahead<S: Stored, T: Number>(
    processor: impl Processor,
    stream: &[u8],
    step: usize,
    ahead: usize,
) -> [T; MAX_LANES] {
    let bytes = &stream[step * MAX_LANES * S::BYTES..];
    for line in (0..MAX_LANES * S::BYTES).step_by(CACHE_LINE) {
        processor.prefetch_far(bytes.as_ptr().wrapping_add(ahead).wrapping_add(line));
    }
    S::read_vector(processor, bytes)
}

/// Adds multiples of B's dense rows.
#[inline(always)]
fn by_rows<I: Simd<T>, S: Stored, T: Number>(isa: I, a: &[T], b: View, sums: &mut [T]) {
    let [depth, width] = b.shape();
    for group in pieces(depth, STREAMS) {
        for (a, sums) in a.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
            if group.len() == STREAMS {
                add_rows::<I, S, T, STREAMS>(isa, a, b, group.start, sums);
            } else {
                for row in group.clone() {
                    add_rows::<I, S, T, 1>(isa, a, b, row, sums);
                }
            }
        }
    }
}

#[inline(always)]
fn add_rows<I: Simd<T>, S: Stored, T: Number, const ROWS: usize>(
    isa: I,
    a: &[T],
    b: View,
    first: usize,
    sums: &mut [T],
) {
    let width = sums.len();
    let mut rows = [(T::default(), &[][..]); ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = (a[first + index], &b.run(first + index, 0, width)[..width * S::BYTES]);
    }
    // A tile's rows are too short to fetch ahead within them.
    let ahead = b.address(ROWS_AHEAD, 0).addr().wrapping_sub(b.address(0, 0).addr());
    let (vectors, rest) = sums.as_chunks_mut::<MAX_LANES>();
    for (step, sums) in vectors.iter_mut().enumerate() {
        let mut held = *sums;
        for (a, row) in rows {
            let b = read_ahead::<S, T>(isa, row, step, ahead);
            for index in 0..MAX_LANES / I::LANES {
                let sum = isa.mul_add(isa.splat(a), I::vector(&b, index), I::vector(&held, index));
                held[index * I::LANES..][..I::LANES].copy_from_slice(bytemuck::cast_slice(&[sum]));
            }
        }
        *sums = held;
    }
    for (column, sum) in (width - rest.len()..).zip(rest) {
        for (a, row) in rows {
            *sum = sum.plus(a.times(S::read(&row[column * S::BYTES..][..S::BYTES])));
        }
    }
}
