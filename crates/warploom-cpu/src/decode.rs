//! Turns a packed weight's codes into f32, a run at a time.
//!
//! A run comes out in the order in which vectors find it, and A's columns are put in the same order beforehand.

use warploom_core::{Code, DType};

use crate::simd::Processor;
use crate::stored::{E4m3, Stored};

/// How many codes are decoded at once.
pub(crate) const RUN: usize = Code::RUN as usize;

pub(crate) type Run = [[f32; 16]; 2];

/// Where each step of K lies in a decoded run: the low fields of the bytes come first, and then any high ones.
pub(crate) fn places(code: Code) -> [usize; RUN] {
    std::array::from_fn(|k| {
        let (byte, shift) = code.place(k);
        byte + shift as usize * 4
    })
}

/// Decodes the runs of one group.
pub(crate) trait Decoder: Copy {
    /// The length of a run of codes.
    const BYTES: usize;

    fn new(code: Code, scale: f32, zero: f32, dtype: DType) -> Self;

    fn decode(&self, processor: impl Processor, bytes: &[u8]) -> Run;
}

/// Evaluates `$body` with `$decoder` naming the [`Decoder`] of a [`Code`].
macro_rules! with_decoder {
    ($code:expr, |$decoder:ident| $body:expr) => {
        match $code {
            warploom_core::Code::Int4 | warploom_core::Code::E2M1 => {
                type $decoder = $crate::decode::Table;
                $body
            }
            warploom_core::Code::Int8 | warploom_core::Code::E4M3 => {
                type $decoder = $crate::decode::Bytes;
                $body
            }
        }
    };
}
pub(crate) use with_decoder;

/// A group of 4-bit codes has only 16 weights, which are rounded once and then looked up.
#[derive(Clone, Copy)]
pub(crate) struct Table([f32; 16]);

impl Decoder for Table {
    const BYTES: usize = RUN / 2;

    #[inline(always)]
    fn new(code: Code, scale: f32, zero: f32, dtype: DType) -> Self {
        const INTEGERS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        const FLOATS: [f32; 16] =
            [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
        Self(scaled(if code == Code::E2M1 { FLOATS } else { INTEGERS }, scale, zero, dtype))
    }

    #[inline(always)]
    fn decode(&self, processor: impl Processor, bytes: &[u8]) -> Run {
        processor.look_up(self.0, bytemuck::pod_read_unaligned(&bytes[..16]))
    }
}

/// 8-bit codes are scaled and rounded one by one.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    code: Code,
    scale: f32,
    zero: f32,
    dtype: DType,
}

impl Decoder for Bytes {
    const BYTES: usize = RUN;

    #[inline(always)]
    fn new(code: Code, scale: f32, zero: f32, dtype: DType) -> Self {
        Self { code, scale, zero, dtype }
    }

    #[inline(always)]
    fn decode(&self, _: impl Processor, bytes: &[u8]) -> Run {
        let [low, high]: [[u8; 16]; 2] = bytemuck::pod_read_unaligned(&bytes[..RUN]);
        [self.half(low), self.half(high)]
    }
}

impl Bytes {
    #[inline(always)]
    fn half(&self, bytes: [u8; 16]) -> [f32; 16] {
        let mut values = [0.0; 16];
        if self.code == Code::E4M3 {
            for lane in 0..16 {
                values[lane] = E4m3::read(&[bytes[lane]]);
            }
        } else {
            for lane in 0..16 {
                values[lane] = bytes[lane].into();
            }
        }
        scaled(values, self.scale, self.zero, self.dtype)
    }
}

/// `scale * (value - zero)`, rounded to `dtype`. With a 16-bit scale the product is exact, so it is rounded once.
#[inline(always)]
fn scaled(mut values: [f32; 16], scale: f32, zero: f32, dtype: DType) -> [f32; 16] {
    for value in &mut values {
        *value = scale * (*value - zero);
    }
    if dtype == DType::BF16 {
        for value in &mut values {
            *value = round_to_bf16(*value);
        }
    } else if dtype == DType::F16 {
        for value in &mut values {
            *value = round_to_f16(*value);
        }
    }
    values
}

/// Keeps a NaN that came from a bf16 or an invalid operation, since those have no low bits to carry.
#[inline(always)]
fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
}

/// For a magnitude below 2¹⁰⁰, or one that is not finite.
#[inline(always)]
fn round_to_f16(value: f32) -> f32 {
    const SMALLEST_NORMAL: u32 = (127 - 14) << 23;
    /// Takes 2¹⁶ to infinity.
    const HEADROOM: f32 = f32::from_bits((127 + 112) << 23);
    // The last place of this number is that of an f16 near the value, so adding it rounds.
    let shifter = f32::from_bits((value.to_bits() & 0x7f80_0000).max(SMALLEST_NORMAL) + (13 << 23 | 1 << 22));
    (value + shifter - shifter) * HEADROOM * (1.0 / HEADROOM)
}

#[cfg(test)]
mod tests {
    use warploom_core::{Scalar, element};

    use super::*;
    use crate::simd::{InstructionSet, with_isa};

    #[test]
    fn every_code_under_scales_of_every_size_decodes_as_in_core() {
        let codes = [(Code::Int4, 5), (Code::Int8, 131), (Code::E2M1, 0), (Code::E4M3, 0)];
        for (dtype, (code, zero)) in
            [DType::F16, DType::BF16].into_iter().flat_map(|it| codes.map(|c| (it, c)))
        {
            for (bits, first) in
                (0..=u16::MAX).step_by(31).chain([0x7c00, 0x7f80]).zip((0..=255).step_by(32).cycle())
            {
                let scale = element::read_f64(dtype, &bits.to_ne_bytes());
                let line: [u8; RUN] = std::array::from_fn(|byte| first + byte as u8);
                for set in InstructionSet::available() {
                    let run = with_decoder!(code, |D| with_isa!(set, |isa| {
                        D::new(code, scale as f32, zero.into(), dtype).decode(isa, &line)
                    }));
                    for (k, place) in places(code).into_iter().enumerate() {
                        let exact = Scalar::Float(scale * code.value(code.read(&line, k), zero));
                        let (got, want) =
                            (run.as_flattened()[place], element::round(dtype, exact).to_f64() as f32);
                        assert!(
                            got == want || (got.is_nan() && want.is_nan()),
                            "{code:?} by {scale}: {got}, not {want}"
                        );
                    }
                }
            }
        }
    }
}
