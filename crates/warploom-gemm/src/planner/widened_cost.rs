//! The time of a kernel that widens f32 from stages which its threads fill by async copies.
//!
//! Several small blocks share an SM, and hide each other's waits and stores. What bounds them is the f64 atom, the
//! load-store unit or DRAM, and with few blocks one warp's way through a step.

use warploom_kernel::Target;

use super::constants::Constants;
use super::costs::{overlap, when};
use super::model::{Run, Times};
use super::step_cost::rate;
use crate::compose::Design;
use crate::math::gcd;
use crate::plan::{Loading, Store};

/// The cycles for one tile of such a kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct WidenedCosts {
    /// An SM's time for a step of one block among many, and a warp's time for a step if nothing hides its waits.
    pub step: f64,
    warp_step: f64,
    /// The SM's time to issue the copies that fill the ring at first.
    pub filling: f64,
    /// The factor on DRAM's time for the output.
    pub writing: f64,
}

impl WidenedCosts {
    /// The costs of `design` on `target` by the constants `c`, if it is such a kernel.
    pub(super) fn new(design: &Design, target: &Target, c: &Constants) -> Option<Self> {
        let Design { plan, gemm, mma, .. } = design;
        if !mma.widens() || plan.loader != Loading::Async || plan.is_warp_specialized() {
            return None;
        }
        let (mut copies, mut accesses) = (0.0, 0.0);
        for (side, data) in gemm.operands.iter().map(|operand| operand.data()).enumerate() {
            let (extent, vector) = ([plan.tile[side], plan.tile[2]], plan.vector.0[side]);
            let (elements, width) = (f64::from(extent[0] * extent[1]), gcd(4 * extent[data.axis()], 128));
            let straddling = when(data.row_alignment() < width, f64::from(width) / 128.0);
            let lines = 4.0 * elements / f64::from(width) * (1.0 + straddling);
            copies += elements / f64::from(32 * vector);
            accesses += c.widened_line * lines
                + when(
                    data.axis() == 0,
                    c.widened_across_k * elements * f64::from(plan.warps[1 - side]) / 32.0,
                )
                + when(vector == 4 && data.row_alignment() < 32, c.widened_uncached * elements / 8.0);
        }
        let math = c.widened_math * f64::from(plan.tile.iter().product::<u32>()) / rate(design, target);
        let waiting = c.widened_inner_step + when(!plan.schedule.reads_ahead(), c.widened_unprefetched);
        let idle_schedulers = (4.0 / f64::from(plan.consumer_warps())).max(1.0);
        let cut = 1.0 - f64::from(gemm.output.row_alignment().min(32)) / 32.0;
        let edges = 128.0 / f64::from(plan.tile[gemm.output.axis()] * gemm.output.dtype.bytes());
        Some(Self {
            step: overlap(math, c.widened_copy * copies + accesses, c.widened_access_penalty),
            warp_step: waiting * f64::from(mma.inner_steps) + c.widened_warp_math * math * idle_schedulers,
            filling: c.widened_first_copy * copies * f64::from(plan.stages.max(2) - 1),
            writing: 1.0
                + cut
                    * (c.widened_write_edge * edges
                        + when(plan.store == Store::Direct, c.widened_direct_write)),
        })
    }
}

impl Run<'_> {
    /// The times of such a kernel, whose tiles have the `widened` costs. It takes `start` to its first multiply.
    pub(super) fn widened_times(&self, widened: &WidenedCosts, start: f64, memory: f64) -> Times {
        let &Self { ref plan, costs, c, waves, steps, rows, .. } = self;
        let (together, stages) = (self.together(), f64::from(plan.stages));
        // A load that DRAM must serve takes far longer than one that another tile has brought to L2.
        let loaded = self.tiles * steps * (costs.loads[0].bytes + costs.loads[1].bytes);
        let written = costs.output * rows / c.dram_write_share / costs.bandwidth;
        let missing = ((memory - written) * costs.bandwidth / loaded.max(1.0)).min(1.0);
        let latency = c.async_latency + c.widened_dram_latency * missing;
        let loading = when(steps >= stages.max(2.0), latency / (stages - 1.0).max(0.6));
        let step = overlap(widened.step, widened.warp_step / together, c.widened_warp_penalty);
        let multiplying = steps * step.max(loading / together) + costs.around_loop;

        let [slices, blocks] = [plan.warps[2], plan.cluster_split()].map(f64::from);
        let reducing = when(slices * blocks > 1.0, c.widened_reduction)
            + when(blocks > 1.0, c.widened_cluster_reduction);
        let storing = f64::from(plan.tile[0] * plan.tile[1]) * (c.widened_store / blocks + slices * reducing);
        let expression = costs.expression / blocks;
        let ends = (waves - together) * (c.widened_exposed_store * storing + expression);
        let sms = (waves * multiplying + ends) * (1.0 + c.widened_piling * self.piling());

        // Nothing hides the stores of the blocks that run last.
        let writing = written / (waves / together).ceil();
        let last = together * (c.widened_last_store * storing + expression);
        let start = start + c.widened_start;
        let overlapped = |a, b| overlap(a, b, c.widened_dram_penalty);
        let workspace = when(plan.has_workspace(), c.widened_slice * f64::from(plan.split));
        Times {
            sms,
            ends: start,
            main: start + overlapped(sms, memory - writing) + overlapped(last, writing) + workspace,
        }
    }
}
