//! Products whose activations are rounded to e4m3, with a scale for each row, to meet codes on the 8-bit tensor cores.
//!
//! The rounding is their repack. Each group of codes is multiplied as it is, and its scale applies as it is promoted.

use warploom_core::quantized::Values;
use warploom_core::{DType, Problem};

use super::{BLOCK, Format, Gemm};

/// Whether `problem` allows its activations to be rounded, and its weight suits that: e4m3 holds every code's value, a
/// promotion stays within one group, and no sum of unscaled activations can overflow.
pub(super) fn may_round(problem: &Problem) -> bool {
    let suits = |packing: warploom_core::Packing| {
        let is_held = matches!(
            (packing.code.record().values, packing.code.bits()),
            (Values::Integers(_), 4) | (Values::Floats(_), 8)
        );
        let has_whole_blocks = packing.group.is_multiple_of(BLOCK.into()) || packing.group >= problem.k;
        is_held && packing.code.is_rounded() && has_whole_blocks && packing.bounded
    };
    let is_plain =
        problem.a.rows.order.is_none() && problem.terms.is_empty() && problem.k > 0 && !problem.is_empty();
    problem.options.activations == Some(DType::E4M3)
        && !problem.options.batch_invariant
        && is_plain
        && problem.b.format.packing().is_some_and(suits)
}

impl Gemm {
    /// The same product with activations that are still to be rounded, if it [may](Self::may_round) have them.
    pub(crate) fn with_rounded_activations(&self) -> Option<Self> {
        let mut gemm = self.may_round.then(|| Self { compute: DType::E4M3, ..self.clone() })?;
        gemm.operands[self.row_axis()].format = Format::Rounded;
        Some(gemm)
    }
}
