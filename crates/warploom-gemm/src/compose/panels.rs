//! Bounding scratch memory: a product that would need too much is computed panel by panel, which all reuse it.
//!
//! Panels are whole tiles and K is never cut, so every element has the same bits as it would have had in one piece.

use std::ops::Range;

use warploom_core::Result;
use warploom_kernel::Target;

use super::Design;
use crate::auxiliary::FinalReduction;
use crate::math::gcd;
use crate::problem::{BATCH_AXIS, BLOCK, Gemm, Scratch, panel_counts};

impl Design {
    /// Whether this design exceeds the limit of `gemm` on scratch memory. Stream-K never counts, since its partial
    /// sums would take as much in any panel.
    pub(crate) fn needs_panels(&self, gemm: &Gemm) -> bool {
        self.scratch.bytes > gemm.scratch_limit && !self.plan.streamk
    }

    /// Cuts this design of `gemm` into those of panels, which run one after the other within the limit on scratch
    /// memory. The limit is exceeded only where no smaller panel would need less.
    pub(crate) fn in_panels(self, gemm: &Gemm, target: &Target) -> Result<Vec<Self>> {
        if !self.needs_panels(gemm) || gemm.is_empty() {
            return Ok(vec![self]);
        }
        // Most partial results are small, and stay for the whole product. Those that are as many as the values are
        // joined after each panel of rows.
        let (mut whole, mut kept) =
            (if self.plan.swap { gemm.clone().transposed() } else { gemm.clone() }, Scratch::default());
        let (can_reduce, is_large) =
            (|axis, length| self.can_reduce(axis, length), |it| FinalReduction::keeps_order(gemm, it));
        let reductions = FinalReduction::all(&mut whole, |it| !is_large(it), can_reduce, &mut kept)?;
        let design = |ranges: &[Option<Range<u64>>]| -> Result<Self> {
            let cut = |gemm: Gemm, axis: usize| {
                ranges[axis].clone().into_iter().fold(gemm, |gemm, range| gemm.panel(axis, range))
            };
            let (mut rows, mut scratch) = ([0, BATCH_AXIS].into_iter().fold(whole.clone(), cut), kept);
            let reductions = FinalReduction::all(&mut rows, is_large, can_reduce, &mut scratch)?;
            Ok(Self { reductions, ..self.of_panel(cut(rows, 1), target, scratch)? })
        };
        let cuts = |counts: [u64; 3]| [0, 1, BATCH_AXIS].map(|axis| self.cut(&whole, axis, counts[axis]));
        // The last panel is the largest.
        let bytes = |counts| -> Result<u64> {
            Ok(design(&cuts(counts).map(|mut ranges| ranges.pop().flatten()))?.scratch.bytes - kept.bytes)
        };

        let counts = panel_counts(gemm.scratch_limit, bytes)?;
        let ([rows, columns, matrices], mut panels) = (cuts(counts), Vec::new());
        for (matrices, rows) in
            matrices.iter().flat_map(|matrices| rows.iter().map(move |rows| (matrices, rows)))
        {
            for (index, range) in columns.iter().enumerate() {
                let mut panel = design(&[rows.clone(), range.clone(), matrices.clone()])?;
                panel.reductions.retain(|_| index + 1 == columns.len());
                // The first operand's copy comes first in scratch memory, so the next columns find it still there.
                panels.push(Self { first_copied: index.min(1), ..panel });
            }
        }
        panels.last_mut().expect("every axis has a range").reductions.extend(reductions);
        Ok(panels)
    }

    /// About `count` ranges that cover `axis` of `gemm` in whole tiles, or one `None` if it stays whole. What is left
    /// over joins the last, so that no panel is thin enough to need another plan.
    fn cut(&self, gemm: &Gemm, axis: usize, count: u64) -> Vec<Option<Range<u64>>> {
        let unit = match axis {
            BATCH_AXIS => 1,
            _ => {
                let tiles = gemm.output_extent(self.plan.tile)[axis] * self.plan.multicast[axis];
                let aligned = if gemm.is_block_scaled() { BLOCK } else { 16 };
                let unit = u64::from(tiles / gcd(tiles, aligned) * aligned);
                if axis == gemm.row_axis() { unit } else { gemm.epilogue.graph.partner_period(unit) }
            }
        };
        let length = gemm.length(axis).unwrap_or(0);
        let (units, count) = (length / unit, count.min(length / unit));
        let edge = |index: u64| if index == count { length } else { units * index / count * unit };
        if count < 2 {
            vec![None]
        } else {
            (0..count).map(|index| Some(edge(index)..edge(index + 1))).collect()
        }
    }
}
