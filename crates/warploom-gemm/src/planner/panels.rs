//! What a product loses by running in panels, each of which must fill the SMs by itself.

use warploom_core::Options;

use super::model::Run;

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
        let bytes = |[tall, wide, deep]: [f64; 3]| {
            (copies[0] / tall + copies[1] / wide + workspace / tall / wide) / deep
        };

        // As when they are built, each round halves the panels along the axis that saves the most.
        let (mut counts, most) = ([1.0; 3], [self.across[0], self.across[1], gemm.batch_count()]);
        while bytes(counts) >= Options::SCRATCH_LIMIT as f64 {
            let finer = |axis| std::array::from_fn(|at| counts[at] * if at == axis { 2.0 } else { 1.0 });
            let possible = (0..3).rev().filter(|&axis| 2.0 * counts[axis] <= most[axis] as f64);
            let Some(best) = possible.map(finer).min_by(|&a, &b| bytes(a).total_cmp(&bytes(b))) else {
                break;
            };
            counts = best;
        }
        counts
    }

    /// The cycles that panels add to `main`, the main kernel's time in one piece.
    pub(super) fn in_panels(&self, main: f64) -> f64 {
        let (Self { costs, c, .. }, counts) = (self, self.panels());
        let panels: f64 = counts.iter().product();
        let waves = panels * (self.tiles / panels / self.sms).ceil();
        // Each row of panels copies the second operand again.
        let copying = (counts[0] - 1.0) * 2.0 * self.copy(1) * c.planes_traffic / costs.bandwidth;
        main * (waves / self.waves - 1.0) + copying + (panels - 1.0) * (c.launch + c.repack_start)
    }
}
