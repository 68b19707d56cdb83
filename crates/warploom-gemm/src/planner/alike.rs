//! Plans that give the same bits as another, so that one can replace it and only the time shows.

use super::search::Search;
use super::tilings::is_wgmma;
use crate::plan::Plan;

/// The least factor by which a plan must be faster to be worth compiling. The model cannot tell smaller ones.
const LEAST_GAIN: f64 = 1.02;
/// The best plans that are sized, until one is legal.
const ATTEMPTS: usize = 4;

impl Search<'_> {
    /// See [`super::faster_alike`].
    pub(super) fn faster_alike(&self, shared: &Plan) -> Option<Plan> {
        let has_reductions = self.gemm.epilogue.extras.iter().any(|extra| extra.reduction.is_some());
        if has_reductions || !self.adds_alike(shared, shared) {
            return None;
        }
        let mut tilings = self.tilings().ok()?;
        tilings.retain(|tiling| {
            self.adds_alike(&Plan { split: shared.split, reduce: shared.reduce, ..tiling.plan }, shared)
        });
        let best = self.best(&tilings, ATTEMPTS, |plan| self.adds_alike(plan, shared));
        let best = best.into_iter().find_map(|(_, plan, division)| self.divided(&plan, division))?;
        (self.time(&best)? * LEAST_GAIN < self.time(shared)?).then_some(best)
    }

    /// Whether `a` and `b` add each element's terms in one order. Only `wgmma` is known to round alike whatever its
    /// tile, and whichever operand is its A. The bits of planes depend on the tile, through its guard.
    fn adds_alike(&self, a: &Plan, b: &Plan) -> bool {
        let order = |plan: &Plan| {
            let (k_tile, gemm) = (u64::from(plan.tile[2]), self.gemm);
            let slices = (plan.slices() > 1)
                .then(|| (plan.split, plan.reduce, plan.serial, gemm.k_steps(plan) * k_tile));
            let promotions = (self.promotes(plan) || plan.has_8_bit_atom()).then_some(k_tile);
            let decoder = gemm.has_codes().then_some((plan.loader, plan.swap));
            let is_in_order = is_wgmma(plan)
                && !plan.planes
                && (!plan.streamk || gemm.batch_invariant)
                && plan.warps[2] == 1;
            is_in_order.then_some((plan.shape[2], slices, promotions, decoder))
        };
        order(a).is_some() && order(a) == order(b)
    }
}
