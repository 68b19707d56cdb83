//! What is known of the sizes of a weight's scales. It decides in which type, and how quickly, a GPU may decode.

use warploom_core::element::{Limits, power_of_two};
use warploom_core::{Code, Packing};

use super::Encoding;
use crate::DType;

/// A range in which every scale of a weight lies, unless that scale is zero. Each lies within the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ScaleRange {
    /// Any number, NaN included.
    Any,
    /// From 2⁻⁹⁰ to 2²⁷, so bf16 has the range for the scales and the weights.
    Moderate,
    /// Moderate, and every weight is below 2¹⁵: see [`Packing::is_bounded`].
    Bounded,
    /// Bounded, and each group's largest binade is normal in f16, so f16 has the range too.
    Narrow,
}

impl ScaleRange {
    /// Each range that a description names, with its word.
    pub(super) const WORDS: [(Self, &str); 3] =
        [(Self::Moderate, "moderate"), (Self::Bounded, "bounded"), (Self::Narrow, "narrow")];

    /// The tightest range that holds `scale`, which multiplies a `code` and was stored as `scale_type`.
    pub(super) fn of(code: Code, scale_type: DType, scale: f64) -> Self {
        let top = scale.abs() * power_of_two(code.top_exponent());
        if Packing::is_bounded(code, scale) {
            // Whole multiples of an f16 lose nothing by being subnormal in f16.
            let is_exact = scale_type == DType::F16 && !code.is_rounded();
            let is_normal = is_exact || scale == 0.0 || top >= Limits::of(DType::F16).smallest_normal;
            return if is_normal { Self::Narrow } else { Self::Bounded };
        }
        // Under a larger f16 scale a weight may be infinite, which it would not be if it were decoded in bf16.
        let is_moderate =
            scale_type != DType::F16 && (power_of_two(-90)..=power_of_two(27)).contains(&scale.abs());
        if is_moderate { Self::Moderate } else { Self::Any }
    }

    /// The tightest range that allows a `minimum`.
    pub(super) fn of_minimum(minimum: f64) -> Self {
        if minimum.abs() <= power_of_two(14) { Self::Narrow } else { Self::Any }
    }

    /// The type in which `activations` are multiplied by a `weight` with such scales: their own if it has the range for
    /// the weight, and else f32.
    pub(crate) fn compute_type(self, activations: DType, weight: &Encoding) -> DType {
        let needed = if activations == DType::F16 { Self::Narrow } else { Self::Moderate };
        let is_own = activations == weight.code.weight_type(weight.scale_type);
        if is_own || self >= needed { activations } else { DType::F32 }
    }
}
