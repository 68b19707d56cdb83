//! What FMAs cost beside their arithmetic: the reads of their operands, and the instructions around the K loop.

use super::constants::Constants;
use super::costs::{SHARED_RATE, when};
use super::model::Run;
use crate::compose::Design;
use crate::plan::{AtomKind, Loading, Store};
use crate::reduce::peers;

/// The K at which a tile's FMAs take about as long as its start and its end.
const SHORT_K: f64 = 128.0;

/// The bytes of shared memory's traffic that one step of the FMAs of `design` causes, by all warps of `warp_size` lanes,
/// to read the operand on `side`. Short vectors take more of its cycles than their bytes would.
pub(super) fn reading(
    Design { plan, mma, stages, .. }: &Design,
    warp_size: u32,
    c: &Constants,
    side: usize,
) -> f64 {
    let (rows, bytes) = (mma.tile.fragments[side] * mma.tile.fragment_rows[side], mma.dtype.bytes());
    let words = f64::from(rows * mma.k_inner * mma.inner_steps * bytes * plan.consumer_warps()) / 4.0;
    let run = if stages.tiles[side].axis == 1 { mma.k_inner } else { mma.tile.fragment_rows[side] };
    let vector = f64::from((run * bytes).clamp(4, 16) / 4);
    words * (c.fma_read * f64::from(warp_size) / 2.0 + c.fma_read_start * SHARED_RATE / vector)
}

/// An SM's time to issue the instructions of one tile of `design` outside its K loop. They compete with other blocks'
/// FMAs, and on a short K are as many. A thread takes `loading` instructions to fill a stage.
pub(super) fn around_loop(design: &Design, c: &Constants, loading: f64) -> f64 {
    let Design { plan, gemm, mma, epilogue, .. } = design;
    let (accumulators, peers) = (f64::from(mma.tile.accumulator_registers), f64::from(peers(plan)));
    let vector = epilogue.layout.run(gemm.output.axis()).min(gemm.output.widest_vector());
    let instructions = c.tile_issue
        + c.first_load_issue * loading * f64::from(plan.stages - 1)
        + c.store_issue * accumulators / f64::from(vector) / peers
        + when(peers > 1.0, c.sliced_k_tile_issue + c.sliced_k_issue * accumulators);
    instructions * f64::from(plan.consumer_warps()) / 4.0
}

/// The factor on a step of the FMAs of `design` for what their counts do not show, with `active` warps on the SM.
pub(super) fn slowness(Design { plan, gemm, mma, stages, .. }: &Design, c: &Constants, active: f64) -> f64 {
    let is_as_stored = plan.loader != Loading::Tma && stages.tiles.iter().any(|tile| tile.axis == 1);
    let is_long = mma.tile.accumulator_registers * mma.inner_steps * mma.k_inner >= 2048;
    let is_scalar = plan.loader != Loading::Tma && plan.vector.0[1] == 1 && plan.warps[2] == 1;
    let transposes = plan.loader == Loading::Async && gemm.operands[1].data().axis() != stages.tiles[1].axis;
    // The more accumulators a thread has, the fewer registers are left to hide a load behind.
    let accumulators = f64::from(mma.tile.accumulator_registers);
    1.0 + when(is_as_stored, c.fma_as_stored * accumulators / 32.0)
        + when(is_scalar, c.fma_scalar_loads * (accumulators / 64.0).powi(2).min(2.0))
        + when(plan.consumer_warps() <= 2 && plan.tile[0] * plan.tile[1] >= 32 * 32, c.fma_small_block)
        + when(transposes, c.fma_transposing_copies)
        + when(!(plan.tile[0] * plan.tile[1]).is_power_of_two(), c.fma_snug)
        + when(is_long && active <= 4.0, c.fma_long_loop)
}

/// The cycles that a tile of the FMAs of `design` takes longer to store because a lane's outputs lie side by side but
/// take no vector, so that each of a warp's stores touches many sectors.
pub(super) fn scattered_storing(Design { plan, gemm, epilogue, .. }: &Design, c: &Constants) -> f64 {
    let (output, run) = (&gemm.output, epilogue.layout.run(gemm.output.axis()));
    let sectors = f64::from(plan.tile[0] * plan.tile[1] / epilogue.branches * output.dtype.bytes()) / 32.0;
    let passes = f64::from(run / run.min(output.widest_vector()));
    when(
        plan.atom == AtomKind::Fma && plan.store == Store::Direct,
        c.fma_store_sector * sectors * (passes - 1.0),
    )
}

impl Run<'_> {
    /// The cycles that a kernel of FMAs spends only once, beside those of any kernel.
    pub(super) fn fma_ends(&self) -> f64 {
        let Self { plan, c, .. } = self;
        if plan.atom != AtomKind::Fma {
            return 0.0;
        }
        let ([m, n, k], [tall, wide, slices]) = (plan.tile, plan.warps);
        let accumulators = f64::from(m * n) / f64::from(32 * tall * wide);
        accumulators * (c.fma_first_pass * f64::from(k / slices) + c.fma_last_pass)
            + when(plan.loader == Loading::Sync, c.fma_sync_start)
            + when(plan.has_workspace(), c.fma_slice * f64::from(plan.split))
    }

    /// The share of their time for which FMAs also wait at the ends of tiles. It fades as K grows past [`SHORT_K`].
    pub(super) fn fma_stalls(&self) -> f64 {
        let &Self { ref plan, costs, c, waves, steps, .. } = self;
        if plan.atom != AtomKind::Fma {
            return 0.0;
        }
        let (together, k) = (self.together(), steps * f64::from(plan.tile[2]));
        let waiting = c.fma_few_warps / (together * f64::from(plan.consumer_warps()))
            + c.fma_registers * costs.registers / 100.0
            + when(plan.loader == Loading::Tma, c.fma_tma_tile);
        let empty = (waves / together).ceil() * together / waves - 1.0;
        when(waves > 1.0, waiting * SHORT_K / (SHORT_K + k)) + c.fma_last_round * empty
    }
}
