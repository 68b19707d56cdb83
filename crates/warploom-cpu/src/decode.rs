//! Turns a packed weight's codes into f32, a run at a time.
//!
//! A run comes out in the order in which vectors find it, and A's columns are put in the same order beforehand.

use bytemuck::Pod;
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

/// What all the groups of a weight share. It is numbers, not cases, so that decoding has no branch.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    /// What the first 16 codes stand for.
    values: [f32; 16],
    /// How many more bits an f32's fraction has than the scales'.
    dropped: u32,
    /// Lifts the scales' largest binade to f32's, so that a weight overflows where it would in their type.
    headroom: f32,
    /// Their smallest normal number, if f32's own is lower.
    tiny: f32,
    /// 2 to the power of `dropped`, or zero if nothing is.
    shifter: f32,
    /// The largest scale that is [tame](Self::are_tame).
    largest: f32,
}

impl Format {
    pub(crate) fn new(code: Code, scales: DType) -> Self {
        let (dropped, headroom, tiny, largest) = match scales {
            DType::F16 => (13, 2.0_f32.powi(112), 2.0_f32.powi(-14), 128.0),
            DType::BF16 => (16, 1.0, 0.0, 2.0_f32.powi(100)),
            _ => (0, 1.0, 0.0, 2.0_f32.powi(100)),
        };
        let values = std::array::from_fn(|bits| code.value(bits as u8, 0) as f32);
        let shifter = if dropped > 0 { 2.0_f32.powi(dropped as i32) } else { 0.0 };
        Self { values, dropped, headroom, tiny, shifter, largest }
    }

    /// Whether every weight under these scales is finite in their type, and too large for a product of two to be
    /// subnormal.
    #[inline(always)]
    pub(crate) fn are_tame(&self, scales: &[f32]) -> bool {
        const SMALLEST: f32 = 1e-15;
        let is_tame = |size: f32| (size == 0.0) | ((SMALLEST <= size) & (size <= self.largest));
        scales.iter().fold(true, |all, scale| all & is_tame(scale.abs()))
    }

    /// What the first 16 codes of a group stand for, before they are rounded.
    #[inline(always)]
    pub(crate) fn weights(&self, scale: f32, zero: f32) -> [f32; 16] {
        let mut weights = self.values;
        for weight in &mut weights {
            *weight = scale * (*weight - zero);
        }
        weights
    }

    /// Rounds a weight to the scales' type. With a 16-bit scale the weight is exact, so this is
    /// its only rounding. A NaN from such a scale has no low bits to carry.
    #[inline(always)]
    fn rounded<const IS_TAME: bool>(&self, weight: f32) -> f32 {
        if IS_TAME {
            // The last place of this number is that of the rounded weight, and holds a zero, so ties go to even.
            let shifted = weight * self.shifter;
            return weight + shifted - shifted;
        }
        let (bits, lost) = ((weight * self.headroom).to_bits(), (1_u32 << self.dropped) - 1);
        let to_nearest_even = (lost >> 1) + (bits >> self.dropped & lost & 1);
        f32::from_bits(bits.wrapping_add(to_nearest_even) & !lost) * (1.0 / self.headroom)
    }

    /// Rounds a weight that is subnormal in the scales' type. Whole multiples of a scale need no such rounding.
    #[inline(always)]
    fn coarsened(&self, weight: f32) -> f32 {
        // The last place of this number is the smallest subnormal, so adding it rounds.
        let shifter = if weight.abs() < self.tiny { self.tiny * (1.5 * 8192.0) } else { 0.0 };
        weight + shifter - shifter
    }
}

/// Decodes the runs of one group.
pub(crate) trait Decoder: Copy {
    /// A run of codes.
    type Codes: Pod;

    fn new(format: &Format, scale: f32, zero: f32) -> Self;

    fn decode(&self, processor: impl Processor, format: &Format, codes: &Self::Codes) -> Run;
}

/// Evaluates `$body` with `$decoder` naming the [`Decoder`] of a [`Code`], for any scales or only for tame ones.
macro_rules! with_decoder {
    ($code:expr, tame: $tame:literal, |$decoder:ident| $body:expr) => {{
        use $crate::decode::{Bytes, Table};
        with_decoder!(
            $code, $decoder, $body,
            Int4 | E2M1: Table<$tame>, Int8: Bytes<false, $tame>, E4M3: Bytes<true, $tame>
        )
    }};
    ($code:expr, $decoder:ident, $body:expr, $($($name:ident)|+: $type:ty),+) => {
        match $code {
            $($(warploom_core::Code::$name)|+ => {
                type $decoder = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_decoder;

/// A group of 4-bit codes has only 16 weights, which are rounded once and then looked up.
#[derive(Clone, Copy)]
pub(crate) struct Table<const IS_TAME: bool>([f32; 16]);

impl<const IS_TAME: bool> Decoder for Table<IS_TAME> {
    type Codes = [u8; 16];

    #[inline(always)]
    fn new(format: &Format, scale: f32, zero: f32) -> Self {
        let mut weights = format.weights(scale, zero);
        for weight in &mut weights {
            *weight = format.rounded::<IS_TAME>(*weight);
        }
        Self(weights)
    }

    #[inline(always)]
    fn decode(&self, processor: impl Processor, _: &Format, codes: &[u8; 16]) -> Run {
        processor.look_up(self.0, codes)
    }
}

/// 8-bit codes are scaled and rounded one by one.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<const IS_FLOAT: bool, const IS_TAME: bool> {
    scale: f32,
    zero: f32,
}

impl<const IS_FLOAT: bool, const IS_TAME: bool> Decoder for Bytes<IS_FLOAT, IS_TAME> {
    type Codes = [[u8; 16]; 2];

    #[inline(always)]
    fn new(_: &Format, scale: f32, zero: f32) -> Self {
        Self { scale, zero }
    }

    #[inline(always)]
    fn decode(&self, processor: impl Processor, format: &Format, codes: &[[u8; 16]; 2]) -> Run {
        let mut run = [[0.0; 16]; 2];
        for (weights, codes) in run.iter_mut().zip(codes) {
            *weights = if IS_FLOAT {
                E4m3::read_vector(processor, codes)
            } else {
                u8::read_vector(processor, codes)
            };
            for weight in weights {
                *weight = format.rounded::<IS_TAME>(match IS_FLOAT {
                    true => format.coarsened(self.scale * *weight),
                    false => self.scale * (*weight - self.zero),
                });
            }
        }
        run
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::{Scalar, element};

    use super::*;
    use crate::simd::{InstructionSet, with_isa};

    fn decode<D: Decoder>(
        set: InstructionSet,
        format: &Format,
        scale: f64,
        zero: u8,
        line: &[u8; RUN],
    ) -> Run {
        let decoder = D::new(format, scale as f32, zero.into());
        with_isa!(set, |isa| isa.vectorize(
            #[inline(always)]
            || decoder.decode(isa, format, &bytemuck::cast_slice(line)[0]),
        ))
    }

    #[cfg(target_arch = "x86_64")]
    fn in_planes(dtype: DType, weights: [f32; 16], line: &[u8; RUN]) -> Option<Run> {
        use crate::simd::planes::Planes;
        let codes = line.first_chunk().unwrap();
        match dtype {
            DType::F16 => Planes::<true>::detect().map(|planes| planes.look_up(planes.table(weights), codes)),
            _ => Planes::<false>::detect().map(|planes| planes.look_up(planes.table(weights), codes)),
        }
    }

    #[test]
    fn both_ways_to_round_agree_on_every_tame_scale_and_whole_code() {
        for dtype in [DType::F16, DType::BF16] {
            let format = Format::new(Code::Int8, dtype);
            let scales = (0..=u16::MAX).map(|bits| element::read_f64(dtype, &bits.to_ne_bytes()) as f32);
            for scale in scales.filter(|&scale| format.are_tame(&[scale])) {
                for weight in (0..=255_u8).map(|code| scale * f32::from(code)) {
                    assert_eq!(format.rounded::<true>(weight), format.rounded::<false>(weight), "{dtype}");
                }
            }
        }
    }

    #[test]
    fn every_code_under_scales_of_every_size_decodes_as_in_core() {
        let codes = [(Code::Int4, 5), (Code::Int8, 131), (Code::E4M3, 0)];
        let cases = [DType::F16, DType::BF16].into_iter().flat_map(|dtype| codes.map(|code| (dtype, code)));
        for (dtype, (code, zero)) in cases.chain([(DType::BF16, (Code::E2M1, 0))]) {
            let (format, scales) =
                (Format::new(code, dtype), (0..=u16::MAX).step_by(31).chain([0x7c00, 0x7f80]));
            for (bits, first) in scales.zip((0..=255).step_by(32).cycle()) {
                let scale = element::read_f64(dtype, &bits.to_ne_bytes());
                let line: [u8; RUN] = std::array::from_fn(|byte| first + byte as u8);
                let is_tame = format.are_tame(&[scale as f32]);
                let runs = InstructionSet::available().map(|set| match is_tame {
                    true => {
                        with_decoder!(code, tame: true, |D| decode::<D>(set, &format, scale, zero, &line))
                    }
                    false => {
                        with_decoder!(code, tame: false, |D| decode::<D>(set, &format, scale, zero, &line))
                    }
                });
                #[cfg(target_arch = "x86_64")]
                let runs = runs.chain(
                    in_planes(dtype, format.weights(scale as f32, zero.into()), &line)
                        .filter(|_| is_tame && matches!(code, Code::Int4 | Code::E2M1)),
                );
                for run in runs {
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
