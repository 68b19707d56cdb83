//! Warps that run an operation together, and the registers that such groups hand to each other.

use super::cluster::{Cluster, Flow};
use super::report::{Fault, Outcome};
use super::warp::Warp;
use crate::{Kernel, Target};

/// The threads that set their register budget together.
const WARPGROUP: u32 = 128;

/// The registers that each thread starts with. The hardware gives them out in eights, up to 256.
pub(super) fn first_budget(kernel: &Kernel, target: &Target) -> u32 {
    let share = target.hardware.registers_per_sm / kernel.threads / kernel.blocks_per_sm;
    share.min(256) / 8 * 8
}

impl<'a> Cluster<'a> {
    /// All warps of the running one's group of `threads` threads, once the others are parked at the same step.
    pub(super) fn converged_warps(
        &mut self,
        warp: &Warp<'a>,
        threads: u32,
    ) -> Outcome<Option<Vec<Warp<'a>>>> {
        let (per_block, count) =
            (warp.code.kernel.threads as usize / warp.size, threads as usize / warp.size);
        let first = warp.index - warp.index % per_block % count;
        if first % per_block + count > per_block {
            let message = format!("this takes a whole group of {threads} threads, but the block ends first");
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        let member = |index: usize| {
            if index == warp.index {
                return Some(*warp);
            }
            let state = &self.warps[index];
            (state.is_parked && state.step == warp.step).then(|| self.warp(index))
        };
        Ok((first..first + count).map(member).collect())
    }

    pub(super) fn set_budget(&mut self, warp: &Warp<'a>, registers: u32, increase: bool) -> Outcome<Flow> {
        let Some(group) = self.converged_warps(warp, WARPGROUP)? else { return Ok(Flow::Park) };
        let had = self.warps[warp.index].budget;
        if registers != had && (registers > had) != increase {
            let verb = if increase { "raised" } else { "lowered" };
            let message = format!("a budget of {had} registers cannot be {verb} to {registers}");
            return Err(self.fail(Fault::Undefined, warp, message));
        }
        let spare = &mut self.blocks[warp.rank].spare_registers;
        let Some(left) = (*spare + had * WARPGROUP).checked_sub(registers * WARPGROUP) else {
            return Ok(Flow::Retry);
        };
        *spare = left;
        group.iter().for_each(|member| self.warps[member.index].budget = registers);
        Ok(self.move_on(warp, group.iter().map(|member| member.index)))
    }
}
