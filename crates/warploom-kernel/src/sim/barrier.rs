//! Where warps meet: the barriers of a warp, a block and a cluster, and the operations of a warpgroup.

use std::ops::Range;
use std::rc::Rc;

use super::cluster::{Cluster, Flow, running};
use super::order::{self, Clock, Stamp};
use super::report::{Fault, Outcome};
use super::warp::Warp;
use crate::Capability;
use crate::ir::ValueId;

/// The threads that set their register budget together.
const WARPGROUP: u32 = 128;

/// One of a block's barriers, while it is closed.
#[derive(Default)]
pub(super) struct Gate {
    pub arrived: u32,
    pub needed: u32,
    waiting: Vec<usize>,
    clock: Clock,
    /// Its latest opening, with the step and the warp that caused it. The barrier is an agent with those as epochs.
    opened: Option<(Stamp, usize, usize)>,
}

/// The cluster's barrier.
pub(super) struct ClusterGate {
    /// How often each warp has arrived, and how often it has waited.
    counts: Vec<[usize; 2]>,
    /// What even and odd arrivals have released. No warp gets two arrivals ahead of another's wait.
    clocks: [Clock; 2],
}

impl ClusterGate {
    pub(super) fn new(warps: usize) -> Self {
        Self { counts: vec![[0; 2]; warps], clocks: Default::default() }
    }
}

impl<'a> Cluster<'a> {
    pub(super) fn warp_barrier(&mut self, warp: &Warp) {
        let mut clock = Clock::default();
        order::release(running(&mut self.threads, warp), &mut clock);
        order::adopt(running(&mut self.threads, warp), &Rc::new(clock));
    }

    pub(super) fn block_barrier(&mut self, warp: &Warp) -> Outcome<Flow> {
        // Only hardware that counts arrivals lets the warps of a block meet from different places in the code.
        if let Some(&other) = self.blocks[warp.rank()].gates[0].waiting.first()
            && self.warps[other].step != warp.step
            && !self.grid.target.has(Capability::NamedBarriers)
        {
            let (warps, message) = ([self.warp(other), *warp], "a block's warps wait at different barriers");
            return Err(self.fail_among(Fault::Divergence, &warps, message.into()));
        }
        self.meet(warp, 0, warp.code.kernel.threads, true)
    }

    pub(super) fn named_barrier(
        &mut self,
        warp: &Warp,
        id: ValueId,
        threads: u32,
        wait: bool,
    ) -> Outcome<Flow> {
        match self.uniform(&[*warp], id, "the barrier's number")? {
            id @ 1..16 => self.meet(warp, id as usize, threads, wait),
            id => Err(self.fail(Fault::Undefined, warp, format!("named barriers are 1 to 15, not {id}"))),
        }
    }

    fn meet(&mut self, warp: &Warp, id: usize, threads: u32, wait: bool) -> Outcome<Flow> {
        let opened = self.blocks[warp.rank()].gates[id].opened;
        if let Some((stamp, step, index)) = opened
            && !self.threads[warp.thread(0)].knows(stamp)
        {
            let message = format!("a warp could be counted in an earlier round of barrier {id}");
            self.report_warps(Fault::Race, &[Warp { step, index, ..*warp }, *warp], &message)?;
        }
        let gate = &mut self.blocks[warp.rank()].gates[id];
        if gate.arrived > 0 && gate.needed != threads {
            let message = format!("barrier {id} is counting {} threads, not {threads}", gate.needed);
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        order::release(running(&mut self.threads, warp), &mut gate.clock);
        (gate.arrived, gate.needed) = (gate.arrived + warp.size as u32, threads);
        gate.waiting.extend(wait.then_some(warp.index));
        if gate.arrived < threads {
            return Ok(if wait { Flow::Park } else { Flow::Next });
        }
        let Gate { waiting, mut clock, .. } = std::mem::take(gate);
        let stamp = match opened {
            Some((last, ..)) => Stamp { epoch: last.epoch + 1, ..last },
            None => Stamp { agent: self.new_agent(), epoch: 1 },
        };
        self.blocks[warp.rank()].gates[id].opened = Some((stamp, warp.step, warp.index));
        clock.learn(stamp);
        let clock = Rc::new(clock);
        for &index in &waiting {
            order::adopt(self.threads[index * warp.size..][..warp.size].iter_mut(), &clock);
        }
        Ok(self.move_on(warp, waiting))
    }

    /// Lets the warps that are parked with the running one go on.
    pub(super) fn move_on(&mut self, warp: &Warp, warps: impl IntoIterator<Item = usize>) -> Flow {
        for index in warps.into_iter().filter(|&index| index != warp.index) {
            self.warps[index].step += 1;
            self.warps[index].is_parked = false;
        }
        Flow::Next
    }

    pub(super) fn cluster_arrive(&mut self, warp: &Warp, release: bool) -> Outcome {
        let [arrivals, waits] = self.gate.counts[warp.index];
        if arrivals > waits {
            let message = "a warp arrives at the cluster's barrier twice without waiting".into();
            return Err(self.fail(Fault::Undefined, warp, message));
        }
        self.gate.counts[warp.index][0] += 1;
        let clock = &mut self.gate.clocks[arrivals % 2];
        clock.learn(Stamp::start_of(warp.rank()));
        if release {
            order::release(running(&mut self.threads, warp), clock);
        }
        for published in self.barriers.iter().map(|barrier| barrier.published()) {
            if running(&mut self.threads, warp).any(|thread| thread.knows(published)) {
                clock.learn(published);
            }
        }
        Ok(())
    }

    /// The warps that one at the cluster's barrier is waiting for.
    pub(super) fn stragglers(&self, warp: &Warp) -> usize {
        let waits = self.gate.counts[warp.index][1];
        (0..self.warps.len())
            .filter(|&index| self.gate.counts[index][0] <= waits && !self.has_ended(index))
            .count()
    }

    pub(super) fn cluster_wait(&mut self, warp: &Warp) -> Flow {
        if self.stragglers(warp) > 0 {
            return Flow::Retry;
        }
        let waits = &mut self.gate.counts[warp.index][1];
        let released = &self.gate.clocks[*waits % 2];
        *waits += 1;
        order::update(running(&mut self.threads, warp), |clock| clock.join(released));
        Flow::Next
    }

    /// The warps of the group of so many threads that a warp belongs to.
    fn group(&mut self, warp: &Warp, threads: u32) -> Outcome<Range<usize>> {
        let (per_block, count) =
            (warp.code.kernel.threads as usize / warp.size, threads as usize / warp.size);
        let first = warp.index - warp.index % per_block % count;
        if first % per_block + count > per_block {
            let message = format!("this takes a whole group of {threads} threads, but the block ends first");
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        Ok(first..first + count)
    }

    /// All warps of the running one's group of so many threads, once the others are parked at the same step.
    pub(super) fn gather(&mut self, warp: &Warp<'a>, threads: u32) -> Outcome<Option<Vec<Warp<'a>>>> {
        let member = |this: &Self, index: usize| {
            let state = &this.warps[index];
            if index == warp.index {
                return Some(*warp);
            }
            (state.is_parked && state.step == warp.step).then(|| this.warp(index))
        };
        Ok(self.group(warp, threads)?.map(|index| member(self, index)).collect())
    }

    pub(super) fn set_budget(&mut self, warp: &Warp<'a>, registers: u32, increase: bool) -> Outcome<Flow> {
        let Some(group) = self.gather(warp, WARPGROUP)? else { return Ok(Flow::Park) };
        let had = self.warps[warp.index].budget;
        if registers != had && (registers > had) != increase {
            let verb = if increase { "raised" } else { "lowered" };
            let message = format!("a budget of {had} registers cannot be {verb} to {registers}");
            return Err(self.fail(Fault::Undefined, warp, message));
        }
        let spare = &mut self.blocks[warp.rank()].spare_registers;
        let Some(left) = (*spare + had * WARPGROUP).checked_sub(registers * WARPGROUP) else {
            return Ok(Flow::Retry);
        };
        *spare = left;
        group.iter().for_each(|member| self.warps[member.index].budget = registers);
        Ok(self.move_on(warp, group.iter().map(|member| member.index)))
    }
}
