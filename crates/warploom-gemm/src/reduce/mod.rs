//! Split-K reductions: adding up the accumulators of several slices of K, always in the same order.
//!
//! Slices that one block or one cluster holds are added on chip, by a [`Reducer`]. Others go through a [`Workspace`]
//! in scratch memory. A plan may use both. Either way, the epilogue runs once, on the full accumulators.

mod on_chip;
mod workspace;

use warploom_core::Result;

pub(crate) use on_chip::{ReduceSpec, Reducer, WarpReducer};
pub(crate) use workspace::Workspace;

use crate::plan::Plan;
use crate::problem::Gemm;

/// The warps of a cluster that each hold a slice of the same accumulators under `plan`.
pub(crate) fn peers(plan: &Plan) -> u32 {
    plan.warps[2] * plan.cluster_split()
}

/// Refuses a `plan` whose order of summation a batch-invariant `gemm` could not keep for every M.
pub(crate) fn check_order(gemm: &Gemm, plan: &Plan) -> Result<()> {
    require!(
        !gemm.batch_invariant || plan.split == 1 && plan.warps[2] == 1 && !plan.swap,
        "a batch-invariant product sums along K in one fixed order. Use split=1, swap=no and one warp along K."
    );
    Ok(())
}
