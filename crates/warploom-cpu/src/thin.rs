//! The kernel for a few rows of A. Memory sets its pace, so B is read once, where it lies, and never packed.

use std::marker::PhantomData;

use warploom_core::{DType, Problem};

use crate::copy;
use crate::number::Number;
use crate::schedule::Kernel;
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd};
use crate::stored::{Stored, with_stored};
use crate::view::{View, pieces};
use crate::weight::Weight;

/// With more rows, packing B pays.
pub(crate) const MAX_ROWS: usize = 3;
/// The length of a slice of K.
const DEPTH: usize = 8192;
/// How many columns are summed before they are finished.
const COLUMNS: usize = 4096;
/// How many rows or columns of B are read side by side, to keep many cache misses in flight.
const STREAMS: usize = 4;
/// How many bytes ahead each of them is prefetched.
const AHEAD: usize = 2048;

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

    fn multiply(&self, a: View, b: Weight, mut scratch: Scratch, finish: &mut dyn FnMut([usize; 2], View)) {
        let b = b.plain().expect("this kernel suits the weight");
        let ([m, k], [_, n]) = (a.shape(), b.shape());
        let rows = scratch.take::<T>(m * k.min(DEPTH));
        let sums = scratch.take::<T>(m * n.min(COLUMNS));
        for columns in pieces(n, COLUMNS) {
            let sums = &mut sums[..m * columns.len()];
            sums.fill(T::default());
            for slice in pieces(k, DEPTH) {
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
                || by_rows::<S, T>(rows, b, sums),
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
            let rest = &a[depth - depth % I::LANES..];
            let mut lanes = [isa.splat(T::default()); STREAMS];
            for (step, a) in a.chunks_exact(I::LANES).enumerate() {
                let a = bytemuck::pod_read_unaligned(bytemuck::cast_slice(a));
                for (lanes, stream) in lanes.iter_mut().zip(&streams) {
                    let bytes = &stream[step * I::LANES * S::BYTES..];
                    isa.prefetch_far(bytes.as_ptr().wrapping_add(AHEAD));
                    *lanes = isa.mul_add(a, read_lanes::<I, S, T>(isa, bytes), *lanes);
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

#[inline(always)]
fn read_lanes<I: Simd<T>, S: Stored, T: Number>(isa: I, bytes: &[u8]) -> I::Vector {
    let (bytes, mut vector) = (&bytes[..I::LANES * S::BYTES], isa.splat(T::default()));
    let lanes = bytemuck::cast_slice_mut::<_, T>(std::slice::from_mut(&mut vector));
    for (lane, element) in lanes.iter_mut().enumerate() {
        *element = S::read(&bytes[lane * S::BYTES..][..S::BYTES]);
    }
    vector
}

/// Adds multiples of B's dense rows.
#[inline(always)]
fn by_rows<S: Stored, T: Number>(a: &[T], b: View, sums: &mut [T]) {
    let [depth, width] = b.shape();
    for group in pieces(depth, STREAMS) {
        for (a, sums) in a.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
            if group.len() == STREAMS {
                add_rows::<S, T, STREAMS>(a, b, group.start, sums);
            } else {
                group.clone().for_each(|row| add_rows::<S, T, 1>(a, b, row, sums));
            }
        }
    }
}

#[inline(always)]
fn add_rows<S: Stored, T: Number, const ROWS: usize>(a: &[T], b: View, first: usize, sums: &mut [T]) {
    let width = sums.len();
    let rows: [_; ROWS] =
        std::array::from_fn(|i| (a[first + i], &b.run(first + i, 0, width)[..width * S::BYTES]));
    for (column, sum) in sums.iter_mut().enumerate() {
        for (a, row) in rows {
            *sum = sum.plus(a.times(S::read(&row[column * S::BYTES..][..S::BYTES])));
        }
    }
}
