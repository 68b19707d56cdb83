//! Copies between views of any type and rows of numbers.

use warploom_core::DType;

use crate::number::Number;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Processor, prefetch_far};
use crate::stored::{E4m3, E5m2, Stored, with_stored};
use crate::view::{View, ViewMut};

/// A block's rows are too short for the processor's own prefetcher, so a later row is asked for with each.
const ROWS_AHEAD: usize = 8;

/// Converts `source` into rows that start `pitch` elements apart.
pub(crate) fn load<P: Processor, T: Number>(processor: P, source: View, target: &mut [T], pitch: usize) {
    with_stored!(source.dtype(), |S| processor.vectorize(
        #[inline(always)]
        || load_as::<S, T, T>(processor, source, target, pitch, std::convert::identity)
    ));
}

/// As [`load`], from a type of one byte to the bits of bf16, which holds all its values.
pub(crate) fn load_bf16(processor: impl Processor, source: View, target: &mut [u16], pitch: usize) {
    #[inline(always)]
    fn upper_half(value: f32) -> u16 {
        (value.to_bits() >> 16) as u16
    }
    processor.vectorize(
        #[inline(always)]
        || match source.dtype() {
            DType::E4M3 => load_as::<E4m3, f32, u16>(processor, source, target, pitch, upper_half),
            DType::E5M2 => load_as::<E5m2, f32, u16>(processor, source, target, pitch, upper_half),
            DType::I8 => load_as::<i8, f32, u16>(processor, source, target, pitch, upper_half),
            DType::U8 => load_as::<u8, f32, u16>(processor, source, target, pitch, upper_half),
            other => unreachable!("bf16 does not hold {other}"),
        },
    );
}

/// Reads each element as `T`, and stores what `finish` makes of that.
#[inline(always)]
fn load_as<S: Stored, T: Number, U: Copy>(
    processor: impl Processor,
    source: View,
    target: &mut [U],
    pitch: usize,
    finish: impl Fn(T) -> U,
) {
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
                    prefetch_far(ahead.wrapping_add(index * MAX_LANES * S::BYTES + line));
                }
                let values = S::read_vector(processor, bytes);
                for lane in 0..MAX_LANES {
                    vector[lane] = finish(values[lane]);
                }
            }
            for (target, bytes) in rest.iter_mut().zip(tail.chunks_exact(S::BYTES)) {
                *target = finish(S::read(bytes));
            }
        } else if source.has_constant_rows() {
            target.fill(finish(S::read(source.run(row, 0, 1))));
        } else {
            for (column, target) in target.iter_mut().enumerate() {
                *target = finish(S::read(source.run(row, column, 1)));
            }
        }
    }
}

/// Copies the bytes of `source` into rows that start `pitch` bytes apart.
pub(crate) fn bytes(processor: impl Processor, source: View, target: &mut [u8], pitch: usize) {
    let ([rows, columns], size) = (source.shape(), source.dtype().bytes() as usize);
    processor.vectorize(
        #[inline(always)]
        || {
            for row in 0..rows {
                let target = &mut target[row * pitch..][..columns * size];
                if !source.has_dense_rows() {
                    for (column, element) in target.chunks_exact_mut(size).enumerate() {
                        element.copy_from_slice(source.run(row, column, 1));
                    }
                    continue;
                }
                let (lines, rest) = target.as_chunks_mut::<CACHE_LINE>();
                let (whole, tail) = source.run(row, 0, columns).as_chunks();
                for (index, (line, bytes)) in lines.iter_mut().zip(whole).enumerate() {
                    prefetch_far(source.address(row + ROWS_AHEAD, 0).wrapping_add(index * CACHE_LINE));
                    *line = *bytes;
                }
                if !rest.is_empty() {
                    rest.copy_from_slice(tail);
                }
            }
        },
    );
}

/// Rounds adjacent rows of numbers into `target`.
pub(crate) fn store<P: Processor, T: Number>(processor: P, source: &[T], target: ViewMut) {
    let shape = target.as_view().shape();
    store_view::<P, T>(processor, View::of_rows(T::DTYPE, source, shape, shape[1]), target);
}

/// Rounds `source`, whose rows are dense and aligned numbers of type `T`, into `target`.
pub(crate) fn store_view<P: Processor, T: Number>(processor: P, source: View, target: ViewMut) {
    with_stored!(target.as_view().dtype(), |S| processor.vectorize(
        #[inline(always)]
        || store_as::<S, T>(source, target)
    ));
}

#[inline(always)]
fn store_as<S: Stored, T: Number>(source: View, mut target: ViewMut) {
    let [rows, columns] = source.shape();
    for row in 0..rows {
        let values: &[T] = bytemuck::cast_slice(source.run(row, 0, columns));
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
