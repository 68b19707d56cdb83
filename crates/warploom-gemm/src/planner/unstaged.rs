//! The products in which each thread had better compute a few outputs by itself, with no stages, and what that costs.

use warploom_core::Result;
use warploom_kernel::{Capability, Target};

use super::constants::Constants;
use super::costs::{overlap, when};
use super::search::Search;
use crate::compose::Unstaged;
use crate::math::oriented;
use crate::plan::{Plan, Staging};
use crate::problem::{Gemm, Tensor};

/// The most outputs of a tiny matrix, and its most multiplies. Stages are faster at 16x16x16.
const MOST_CELLS: u64 = 256;
const MOST_MULTIPLIES: u64 = 2048;
/// The longest K of an outer product, which does little but write.
const OUTER_K: u64 = 2;
/// The most bytes that a thread's accumulators and operands may take.
const HELD_BYTES: u32 = 320;

impl Search<'_> {
    /// The plans with no stages that make the fixed choices, in order and with their times. Unless those choices ask for
    /// one, there are any only for an outer product, and for a batch with more tiny matrices than there are SMs.
    pub(super) fn unstaged_plans(&self) -> Result<Vec<(f64, Plan)>> {
        let (&Self { gemm, target, fixed, .. }, [m, n, k]) = (self, self.gemm.size);
        let extents =
            |size: u64| [1, 2, 4, 8].into_iter().filter(move |&it| it == 1 || u64::from(it) < 2 * size);
        let is_tiny =
            m * n <= MOST_CELLS && m * n * k <= MOST_MULTIPLIES && gemm.batch_count() > gemm.sms.into();
        let is_asked = fixed.stage == Some(Staging::None);
        let tiles = match fixed.tile {
            Some(tile) if is_asked => vec![tile],
            None if self.is_outer_product() => {
                // The tile does not depend on M, so one kernel serves a weight.
                let [m, n] = oriented(gemm.output.axis(), gemm.output.widest_vector().clamp(2, 8), 2);
                vec![[m, n, k.max(1) as u32]]
            }
            None if is_asked || is_tiny && self.may_go_unstaged() => {
                let all =
                    extents(m).flat_map(|m| extents(n).flat_map(move |n| extents(k).map(move |k| [m, n, k])));
                let bytes = gemm.accumulator_type().bytes();
                all.filter(|[m, n, k]| (m * n + (m + n) * k) * bytes <= HELD_BYTES).collect()
            }
            _ => Vec::new(),
        };
        let plan =
            |tile| Plan::unstaged(tile, fixed.lanes.unwrap_or(1), fixed.warps.map_or(1, |warps| warps[2]));
        let plans = Vec::from_iter(tiles.into_iter().map(plan).filter(|plan| fixed.allows(plan)));
        require!(
            !is_asked || !plans.is_empty(),
            "with stage=none, the only other choices are tile, lanes and warps"
        );
        if let Some(Err(refusal)) = plans.first().map(|plan| Unstaged::new(gemm, plan, target)) {
            return if is_asked { Err(refusal) } else { Ok(Vec::new()) };
        }
        let constants = Constants::of(target);
        let mut all =
            Vec::from_iter(plans.into_iter().map(|plan| (estimate(gemm, target, &plan, &constants), plan)));
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(all)
    }

    /// Whether a plan with no stages keeps what the caller was promised.
    pub(super) fn may_go_unstaged(&self) -> bool {
        !self.gemm.batch_invariant && self.gemm.sms == self.target.hardware.sm_count
    }

    /// Whether K is so short that no plan with stages is worth weighing, unless choices are fixed.
    pub(super) fn is_outer_product(&self) -> bool {
        (1..=OUTER_K).contains(&self.gemm.size[2]) && self.is_pruned() && self.may_go_unstaged()
    }
}

/// The seconds that `gemm` should take on `target` under `plan`, which has no stages, by the constants `c`.
pub(super) fn estimate(gemm: &Gemm, target: &Target, plan: &Plan, c: &Constants) -> f64 {
    let (hardware, tile) = (&target.hardware, plan.tile);
    let (hertz, lanes) = (f64::from(hardware.megahertz) * 1e6, f64::from(hardware.warp_size));
    let size = [gemm.output.size[0], gemm.output.size[1], gemm.size[2]];
    let sharers = plan.lanes * plan.warps[2];
    let extent = [tile[0], tile[1], tile[2] * sharers];
    let [down, across, steps] = [0, 1, 2].map(|axis| size[axis].div_ceil(extent[axis].into()).max(1) as f64);
    let warps = gemm.batch_count() as f64 * down * across * f64::from(sharers) / lanes / f64::from(gemm.sms);

    // A thread's accesses to a tensor, and L1's cycles for them: one for each line that a warp's matrices span.
    let accesses = |tensor: &Tensor, extent: [u32; 2], readers: f64| {
        let vector = extent[tensor.axis()].min(tensor.widest_whole_vector());
        let count = f64::from(extent[0] * extent[1] / vector);
        let matrix = gemm.footprint(tensor) / gemm.batch_count().max(1) as f64;
        let apart = (lanes / (down * across) * matrix / 128.0).min(lanes / readers).max(1.0);
        let lines = if sharers > 1 { f64::from(vector) } else { apart };
        [count, count * lines]
    };
    let [a, b] = [(0, across), (1, down)].map(|(side, readers)| {
        let operand = &gemm.operands[side];
        accesses(operand.data(), [tile[side], tile[2]], readers)
            .map(|it| it * steps * operand.parts.len() as f64)
    });
    let output = accesses(&gemm.output, [tile[0], tile[1]], 1.0);
    let fmas = steps * f64::from(tile.iter().product::<u32>() * gemm.branches());
    let issue = (c.unstaged_issue + c.unstaged_access_issue * (a[0] + b[0] + output[0]) + fmas) / 4.0;
    let lines = c.unstaged_load * (a[1] + b[1]) + c.unstaged_store * output[1];

    let read = |data: &Tensor| {
        gemm.footprint(data)
            * (1.0 + when(data.axis() == 1 && sharers == 1, c.unstaged_revisit * (1.0 - steps.recip())))
    };
    let operands: f64 = gemm.operands.iter().flat_map(|it| &it.parts).map(|part| read(&part.data)).sum();
    let bytes = operands
        + gemm.epilogue.inputs.iter().chain([&gemm.output]).map(|it| gemm.footprint(it)).sum::<f64>();
    let memory = bytes / c.dram_write_share / (f64::from(hardware.bandwidth) * 1e9) * hertz;
    let busy = warps * overlap(issue, lines, c.unstaged_penalty);
    // Each step waits for its loads, and only the warps that an SM holds at once hide each other's waits.
    let waiting = c.unstaged_step * steps * (warps * lanes / f64::from(hardware.threads_per_sm)).max(1.0);
    let cycles =
        c.unstaged_start + overlap(overlap(busy, waiting, c.unstaged_penalty), memory, c.unstaged_penalty);
    cycles / hertz + when(!target.has(Capability::DependentLaunch), c.serial_launch)
}
