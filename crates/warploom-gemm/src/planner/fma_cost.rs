//! What FMAs cost beside their arithmetic: the reads of their operands, and the instructions around the K loop.

use super::constants::Constants;
use super::costs::{SHARED_RATE, when};
use crate::compose::Design;
use crate::reduce::peers;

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
