//! Copies between views of any type and rows of numbers.

use warploom_core::DType;

use crate::number::Number;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Processor, prefetch_far};
use crate::stored::{E4m3, E5m2, F16, Stored, with_stored};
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

/// As [`load`], to the bits of bf16. That holds every value of a type of one byte, and f16 and f32 are rounded.
pub(crate) fn load_bf16(processor: impl Processor, source: View, target: &mut [u16], pitch: usize) {
    #[inline(always)]
    fn upper_half(value: f32) -> u16 {
        (value.to_bits() >> 16) as u16
    }
    /// Only what is not finite stays so.
    #[inline(always)]
    fn rounded(value: f32) -> u16 {
        const LARGEST: u32 = 0x7f7f_0000;
        let magnitude = value.abs().to_bits().min(LARGEST);
        let bits = value.to_bits() & 1 << 31 | (magnitude + 0x7fff + (magnitude >> 16 & 1));
        upper_half(if value.is_finite() { f32::from_bits(bits) } else { f32::NAN })
    }
    processor.vectorize(
        #[inline(always)]
        || match source.dtype() {
            DType::F32 => load_as::<f32, f32, u16>(processor, source, target, pitch, rounded),
            DType::F16 => load_as::<F16, f32, u16>(processor, source, target, pitch, rounded),
            DType::E4M3 => load_as::<E4m3, f32, u16>(processor, source, target, pitch, upper_half),
            DType::E5M2 => load_as::<E5m2, f32, u16>(processor, source, target, pitch, upper_half),
            DType::I8 => load_as::<i8, f32, u16>(processor, source, target, pitch, upper_half),
            DType::U8 => load_as::<u8, f32, u16>(processor, source, target, pitch, upper_half),
            other => unreachable!("{other} is not multiplied as bf16"),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{InstructionSet, with_isa};

    #[test]
    fn f32_rounds_to_the_nearest_bf16_and_only_what_is_not_finite_becomes_nan() {
        let cases = [
            (1.0 + 1.0 / 256.0, 0x3f80),
            (1.0 + 3.0 / 256.0, 0x3f82),
            (-1.004, 0xbf81),
            (f32::MIN, 0xff7f),
            (f32::INFINITY, 0x7fc0),
            (f32::from_bits(0x7f80_0001), 0x7fc0),
        ];
        let (values, want): (Vec<f32>, Vec<u16>) =
            cases.into_iter().cycle().take(MAX_LANES + cases.len()).unzip();
        for set in InstructionSet::available() {
            let (source, mut got) =
                (View::of_rows(DType::F32, &values, [1, values.len()], 0), vec![0; want.len()]);
            with_isa!(set, |isa| load_bf16(isa, source, &mut got, 0));
            assert_eq!(got, want, "{set:?}");
        }
    }
}
