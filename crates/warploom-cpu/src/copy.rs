//! Copies between views of any type and rows of numbers.

use crate::number::Number;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::stored::{Stored, with_stored};
use crate::view::{View, ViewMut, pieces};

/// A block's rows are too short for the processor's own prefetcher, so a later row is asked for with each.
const ROWS_AHEAD: usize = 8;

/// Converts `source` into rows that start `pitch` elements apart.
pub(crate) fn load<P: Processor, T: Number>(processor: P, source: View, target: &mut [T], pitch: usize) {
    with_stored!(source.dtype(), |S| processor.vectorize(
        #[inline(always)]
        || load_as::<S, T>(processor, source, target, pitch)
    ));
}

#[inline(always)]
fn load_as<S: Stored, T: Number>(processor: impl Processor, source: View, target: &mut [T], pitch: usize) {
    let [rows, columns] = source.shape();
    for row in 0..rows {
        let target = &mut target[row * pitch..][..columns];
        if source.has_dense_rows() {
            let (vectors, rest) = target.as_chunks_mut::<MAX_LANES>();
            let (whole, tail) = source.run(row, 0, columns).split_at(vectors.len() * MAX_LANES * S::BYTES);
            let ahead = source.address(row + ROWS_AHEAD, 0);
            for (index, (vector, bytes)) in
                vectors.iter_mut().zip(whole.chunks_exact(MAX_LANES * S::BYTES)).enumerate()
            {
                for line in (0..MAX_LANES * S::BYTES).step_by(CACHE_LINE) {
                    processor.prefetch_far(ahead.wrapping_add(index * MAX_LANES * S::BYTES + line));
                }
                *vector = S::read_vector(processor, bytes);
            }
            for (target, bytes) in rest.iter_mut().zip(tail.chunks_exact(S::BYTES)) {
                *target = S::read(bytes);
            }
        } else if source.has_constant_rows() {
            target.fill(S::read(source.run(row, 0, 1)));
        } else {
            for (column, target) in target.iter_mut().enumerate() {
                *target = S::read(source.run(row, column, 1));
            }
        }
    }
}

/// The length of the columns that [`load_any_order`] stages.
pub(crate) const STAGE_LENGTH: usize = 256;

/// Where [`load_any_order`] converts columns before it transposes them.
pub(crate) type Stage<T> = [[T; STAGE_LENGTH]; MAX_LANES];

/// As [`load`], and fast for dense columns too. It may write on to the end of each row's last vector.
pub(crate) fn load_any_order<I: Simd<T>, T: Number>(
    isa: I,
    source: View,
    target: &mut [T],
    pitch: usize,
    stage: &mut Stage<T>,
) {
    if source.has_dense_rows() || !source.transposed().has_dense_rows() {
        return load(isa, source, target, pitch);
    }
    let [rows, columns] = source.shape();
    for columns in pieces(columns, I::LANES) {
        for rows in pieces(rows, STAGE_LENGTH) {
            load(
                isa,
                source.part(rows.clone(), columns.clone()).transposed(),
                stage.as_flattened_mut(),
                STAGE_LENGTH,
            );
            let target = &mut target[rows.start * pitch + columns.start..];
            isa.vectorize(
                #[inline(always)]
                || transpose(isa, stage, rows.len(), target, pitch),
            );
        }
    }
}

/// Turns the first `length` columns of a vector's worth of staged rows into rows of `target`.
#[inline(always)]
pub(crate) fn transpose<I: Simd<T>, T: Number>(
    isa: I,
    stage: &Stage<T>,
    length: usize,
    target: &mut [T],
    pitch: usize,
) {
    for rows in pieces(length, I::LANES) {
        let mut square = [isa.splat(T::default()); MAX_LANES];
        for lane in 0..I::LANES {
            square[lane] = I::vector(&stage[lane][rows.start..], 0);
        }
        // Each perfect shuffle rotates the bits of an element's index by one place.
        for _ in 0..I::LANES.ilog2() {
            let before = square;
            for pair in 0..I::LANES / 2 {
                [square[2 * pair], square[2 * pair + 1]] =
                    isa.interleave(before[pair], before[pair + I::LANES / 2]);
            }
        }
        for (row, vector) in rows.zip(&square) {
            target[row * pitch..][..I::LANES]
                .copy_from_slice(bytemuck::cast_slice(bytemuck::bytes_of(vector)));
        }
    }
}

/// Rounds adjacent rows of numbers into `target`.
pub(crate) fn store<P: Processor, T: Number>(processor: P, source: &[T], target: ViewMut) {
    with_stored!(target.as_view().dtype(), |S| processor.vectorize(
        #[inline(always)]
        || store_as::<S, T>(source, target)
    ));
}

#[inline(always)]
fn store_as<S: Stored, T: Number>(source: &[T], mut target: ViewMut) {
    let columns = target.as_view().shape()[1];
    for (row, values) in source.chunks_exact(columns).enumerate() {
        if target.as_view().has_dense_rows() {
            for (bytes, &value) in target.run(row, 0, columns).chunks_exact_mut(S::BYTES).zip(values) {
                S::write(value, bytes);
            }
        } else {
            for (column, &value) in values.iter().enumerate() {
                S::write(value, target.run(row, column, 1));
            }
        }
    }
}
