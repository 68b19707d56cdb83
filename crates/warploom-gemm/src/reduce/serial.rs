//! Slices of K that one block takes one after the other.
//!
//! Each is summed from zero and then added to the total, in the order in which the other reductions add theirs. So a
//! product of many rows gets the bits that a split gives to few, and pays only with a second set of accumulators.

use warploom_core::Result;
use warploom_kernel::{Builder, Type, Value};

use crate::mma::{Mma, MmaSpec};
use crate::plan::Plan;
use crate::problem::Gemm;
use crate::schedule::Work;

/// Refuses a `plan` with serial slices that cannot have them for `gemm` with `mma`.
pub(crate) fn check_serial(gemm: &Gemm, plan: &Plan, mma: &MmaSpec) -> Result<()> {
    if plan.serial == 1 {
        return Ok(());
    }
    require!(
        plan.split == 1 && plan.lead == 0 && !(plan.streamk || plan.pingpong || plan.defer || plan.planes),
        "serial slices need split=1, lead=0, streamk=no, pingpong=no, defer=no and planes=no"
    );
    require!(
        gemm.k_ends().is_none() && mma.tile.blocks.layout.is_some(),
        "neither groups along K nor opaque accumulators take serial slices. Use serial=1."
    );
    Ok(())
}

/// The slices of each unit of work, if there are several.
pub(crate) struct SerialSlices<'k> {
    /// The stages in each but the last. One kernel serves any number.
    steps: Option<Value<'k>>,
    k_tile: u32,
}

impl<'k> SerialSlices<'k> {
    /// For the tiles of `gemm` under `plan`.
    pub(crate) fn new(k: &'k Builder, gemm: &Gemm, plan: &Plan) -> Self {
        let steps = (plan.serial > 1).then(|| k.argument(gemm.slice_steps(plan) as u32).named("slice_steps"));
        Self { steps, k_tile: plan.tile[2] }
    }

    /// Whether there are several.
    pub(crate) fn are_several(&self) -> bool {
        self.steps.is_some()
    }

    /// Leaves the sum over the K of `work` in the accumulators of `mma`. `multiply` must leave that of a slice there.
    pub(crate) fn run(&self, mma: &Mma<'k>, work: &Work<'k>, multiply: impl Fn(&Work<'k>)) {
        let (k, Some(steps)) = (mma.warp.k, self.steps) else { return multiply(work) };
        let ty = mma.sum_type();
        // Only a negative zero leaves every first term as it is.
        let zero = if matches!(ty, Type::F32 | Type::F64) { k.constant(ty, -0.0) } else { k.constant(ty, 0) };
        let totals = Vec::from_iter((0..mma.sum_count()).map(|_| k.variable(ty, zero)));
        k.for_step(0, work.k_steps, steps, |done| {
            let (k_start, k_steps) = (work.k_start + done * self.k_tile, (work.k_steps - done).min(steps));
            multiply(&Work { tile: work.tile.clone(), k_start, k_steps, ..*work });
            totals.iter().zip(mma.sums()).for_each(|(total, sum)| total.set(total.get() + sum));
        });
        mma.set_sums(totals.iter().map(|total| total.get()));
    }
}
