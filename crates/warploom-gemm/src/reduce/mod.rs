//! Split-K reductions: adding up the accumulators of several slices of K, always in the same order.
//!
//! Slices that one block or one cluster holds are added on chip, by a [`Reducer`]. Others go through a [`Workspace`]
//! in scratch memory. A plan may use both. Under stream-K, [`Partials`] pass from block to block.
//! [`SerialSlices`] are those that one block takes in turn. Every way, the epilogue runs once, on the full accumulators.

mod on_chip;
mod partials;
mod serial;
mod workspace;

use warploom_core::Result;
use warploom_kernel::Family;

pub(crate) use on_chip::{ReduceSpec, Reducer, WarpReducer};
pub(crate) use partials::{Partials, PartialsSpec};
pub(crate) use serial::{SerialSlices, check_serial};
pub(crate) use workspace::Workspace;

use crate::plan::{AtomKind, Plan};
use crate::problem::Gemm;

/// The warps of a cluster that each hold a slice of the same accumulators under `plan`.
pub(crate) fn peers(plan: &Plan) -> u32 {
    plan.warps[2] * plan.cluster_split()
}

/// Refuses a `plan` whose order of summation a batch-invariant `gemm` could not keep for every M.
pub(crate) fn check_order(gemm: &Gemm, plan: &Plan) -> Result<()> {
    let k_tile = plan.tile[2];
    if !gemm.batch_invariant {
        return Ok(());
    }
    require!(
        plan.warps[2] == 1,
        "a batch-invariant product sums along K in one fixed order. Use one warp along K."
    );
    let slice = gemm.invariant_slice(plan.slices());
    require!(
        plan.slices() == 1 || slice.is_multiple_of(k_tile.into()),
        "a batch-invariant product's slices must not depend on the tile, but stages of {k_tile} do not divide a slice of \
         {slice}. Use a shallower tile, or split=1."
    );
    // Only `wgmma` is known to round alike whichever operand is its A. Reductions of rows and of columns differ.
    let reduces = gemm.epilogue.extras.iter().any(|extra| extra.reduction.is_some());
    require!(
        !plan.swap || plan.atom == AtomKind::Matrix(Family::Wgmma) && !reduces,
        "a batch-invariant product is swapped only with wgmma, and without reductions. Use swap=no."
    );
    Ok(())
}
