//! Prefetching to L2 by threads, in a kernel whose loads must wait for the previous kernel.

use warploom_kernel::Type;

use crate::math::oriented;
use crate::plan::Plan;
use crate::problem::Gemm;
use crate::schedule::{Scheduler, Work};
use crate::tile::View;

/// The bytes that L2 fills at once.
const SECTOR: u32 = 32;

/// Brings the first steps of `work`, the block's first, as far as L2. All of the block's threads call it.
pub(crate) fn prefetch_by_threads<'k>(gemm: &Gemm, plan: &Plan, scheduler: &Scheduler<'k>, work: &Work<'k>) {
    let k = work.item.builder();
    let (threads, steps) = (plan.consumer_warps() * k.warp_size(), u32::from(plan.warm));
    for (side, operand) in gemm.operands.iter().enumerate().filter(|(_, it)| it.data().is_contiguous()) {
        let ([rows, depth], axis) = (gemm.stored_extent(plan.tile, side), operand.data().axis());
        let (extent, length) =
            ([rows / operand.branches(), steps * depth], SECTOR / operand.data().dtype.bytes());
        let across = extent[axis].div_ceil(length);
        let windows = Vec::from_iter(operand.parts.iter().map(|part| {
            let corner = [work.tile.corner[side], operand.format.stored(work.k_start)];
            let mut window = View::new(k, &part.data).window(&work.tile.batch, corner);
            window.room[1] = window.room[1].min((work.k_steps * depth).to(Type::I32));
            window
        }));
        k.when(scheduler.prefetches(work, side), || {
            k.for_step(k.thread(), across * extent[1 - axis], threads, |sector| {
                for window in &windows {
                    let at = window.moved(oriented(axis, sector % across * length, sector / across));
                    k.when(at.contains([0, 0]), || k.prefetch(at.address([0, 0])));
                }
            });
        });
    }
}
