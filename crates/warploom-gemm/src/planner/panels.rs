//! What a product loses by running in panels, each of which must fill the SMs by itself.

use warploom_core::Options;

use super::model::Run;
use super::search::Search;
use crate::plan::Plan;
use crate::problem::panel_counts;

impl Search<'_> {
    /// Whether the planes or repacks of `plan` outgrow scratch memory, so that a launch has only a panel's tiles.
    pub(super) fn needs_panels(&self, plan: &Plan) -> bool {
        let copied = (0..2).filter(|&side| plan.planes || plan.repack[side]);
        let operands = copied.map(|side| &self.callers.operands[side ^ usize::from(plan.swap)]);
        let bytes: f64 =
            operands.flat_map(|it| &it.parts).map(|part| self.callers.footprint(&part.data)).sum();
        bytes >= Options::SCRATCH_LIMIT as f64
    }
}

impl Run<'_> {
    /// The bytes of the planes or the repack of the kernel's operand `side`.
    fn copy(&self, side: usize) -> f64 {
        match self.plan.planes {
            true => self.operand_bytes(side ^ usize::from(self.plan.swap)),
            false => self.costs.loads[side].repacked * self.stored_rows(side) / 2.0,
        }
    }

    /// The panels along the kernel's M and N, and along the batch. This assumes the usual limit on scratch memory, so
    /// that a caller's own changes neither the plan nor any bit.
    pub(super) fn panels(&self) -> [f64; 3] {
        let (Self { costs, gemm, plan, .. }, copies) = (self, [0, 1].map(|side| self.copy(side)));
        let workspace =
            if plan.has_workspace() { f64::from(plan.split) * costs.workspace * self.rows } else { 0.0 };
        if copies[0] + copies[1] + workspace < Options::SCRATCH_LIMIT as f64 {
            return [1.0; 3];
        }
        let most = [self.across[0], self.across[1], gemm.batch_count().max(1)];
        let bytes = |counts: [u64; 3]| {
            let [tall, wide, deep] = [0, 1, 2].map(|axis| counts[axis].min(most[axis]) as f64);
            Ok(((copies[0] / tall + copies[1] / wide + workspace / tall / wide) / deep) as u64)
        };
        // Records and marks come on top, so copies of exactly the limit do not fit.
        let counts = panel_counts(Options::SCRATCH_LIMIT - 1, bytes).expect("the estimate never fails");
        [0, 1, 2].map(|axis| counts[axis].min(most[axis]) as f64)
    }

    /// The cycles that panels add to `main`, the main kernel's time in one piece.
    pub(super) fn in_panels(&self, main: f64) -> f64 {
        let (Self { costs, c, .. }, counts) = (self, self.panels());
        let panels: f64 = counts.iter().product();
        if panels == 1.0 {
            return 0.0;
        }
        let waves = panels * (self.tiles / panels / self.sms).ceil();
        // Each row of panels copies the second operand again.
        let copying = (counts[0] - 1.0) * 2.0 * self.copy(1) * c.planes_traffic / costs.bandwidth;
        main * (waves / self.waves - 1.0) + copying + (panels - 1.0) * (c.launch + c.repack_start)
    }
}
