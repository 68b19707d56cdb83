//! How a weight is worked out from its code and its scale, and rounded to the scale's type.

use warploom_core::{Code, DType};

/// What all the groups of a weight share. It is numbers, not cases, so that decoding has no branch.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub(crate) code: Code,
    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(dead_code, reason = "only AVX2 has a decoder for each type")
    )]
    pub(super) scale_type: DType,
    /// What the first 16 codes stand for.
    pub(super) values: [f32; 16],
    /// How many more bits an f32's fraction has than the scales'.
    dropped: u32,
    /// Lifts the scales' largest binade to f32's, so that a weight overflows where it would in their type.
    headroom: f32,
    /// Their smallest normal number, if f32's own is lower.
    tiny: f32,
    /// 2 to the power of `dropped`, or zero if nothing is.
    shifter: f32,
    /// The largest scale that is [in range](Self::are_in_range).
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
        Self { code, scale_type: scales, values, dropped, headroom, tiny, shifter, largest }
    }

    /// The bytes of a row's first `k` codes, in whole runs.
    pub(crate) fn row_bytes(&self, k: usize) -> usize {
        self.code.row_bytes(k as u64) as usize
    }

    /// Whether every weight under these scales is finite in their type, and too large for a product of two to be
    /// subnormal.
    #[inline(always)]
    pub(super) fn are_in_range(&self, scales: &[f32]) -> bool {
        const SMALLEST: f32 = 1e-15;
        let is_in_range = |size: f32| (size == 0.0) | ((SMALLEST <= size) & (size <= self.largest));
        scales.iter().fold(true, |all, scale| all & is_in_range(scale.abs()))
    }

    /// What the first 16 codes of a group stand for, before they are rounded.
    #[inline(always)]
    pub(super) fn weights(&self, scale: f32, zero: f32) -> [f32; 16] {
        let mut weights = self.values;
        for weight in &mut weights {
            *weight = scale * (*weight - zero);
        }
        weights
    }

    /// Rounds a weight to the scales' type. With a 16-bit scale the weight is exact, so this is
    /// its only rounding. A NaN from such a scale has no low bits to carry.
    #[inline(always)]
    pub(super) fn rounded<const IS_IN_RANGE: bool>(&self, weight: f32) -> f32 {
        if IS_IN_RANGE {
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
    pub(super) fn coarsened(&self, weight: f32) -> f32 {
        // The last place of this number is the smallest subnormal, so adding it rounds.
        let shifter = if weight.abs() < self.tiny { self.tiny * (1.5 * 8192.0) } else { 0.0 };
        weight + shifter - shifter
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::element;

    use super::*;

    #[test]
    fn both_ways_to_round_agree_on_every_scale_in_range_and_whole_code() {
        for dtype in [DType::F16, DType::BF16] {
            let format = Format::new(Code::Int8, dtype);
            let scales = (0..=u16::MAX).map(|bits| element::read_f64(dtype, &bits.to_ne_bytes()) as f32);
            for scale in scales.filter(|&scale| format.are_in_range(&[scale])) {
                for weight in (0..=255_u8).map(|code| scale * f32::from(code)) {
                    assert_eq!(format.rounded::<true>(weight), format.rounded::<false>(weight), "{dtype}");
                }
            }
        }
    }
}
