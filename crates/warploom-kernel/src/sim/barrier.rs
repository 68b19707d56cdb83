//! The barriers of a warp, a block and a cluster.

use std::rc::Rc;

use super::cluster::{Cluster, Flow};
use super::mbarrier::Mbarrier;
use super::order::{self, Clock, Stamp};
use super::report::{Fault, Outcome};
use super::warp::{Site, Warp};
use crate::ir::ValueId;

/// The barriers that a block has. The first is that of all its threads, and the rest are the named ones.
pub(super) const BLOCK_BARRIERS: usize = 16;

/// One of a block's barriers.
#[derive(Default)]
pub(super) struct BlockBarrier {
    /// The threads that this round needs.
    pub needed: u32,
    pub arrivals: Vec<Arrival>,
    /// What those have released.
    clock: Clock,
    /// The end of the last round, and the arrival that caused it. The barrier is an agent, whose epochs are rounds.
    opened: Option<(Stamp, Site)>,
}

/// A warp that has come to a [`BlockBarrier`].
pub(super) struct Arrival {
    warp: usize,
    site: Site,
    waits: bool,
}

/// The cluster's barrier.
pub(super) struct ClusterBarrier {
    rounds: Vec<Rounds>,
    /// What even and odd rounds have released. No warp gets two arrivals ahead of another's wait.
    clocks: [Clock; 2],
}

/// How often a warp has done each at the cluster's barrier.
#[derive(Clone, Copy, Default)]
struct Rounds {
    arrived: usize,
    waited: usize,
}

impl ClusterBarrier {
    pub(super) fn new(warps: usize) -> Self {
        Self { rounds: vec![Rounds::default(); warps], clocks: Default::default() }
    }
}

impl Cluster<'_> {
    pub(super) fn warp_barrier(&mut self, warp: &Warp) {
        let mut clock = Clock::default();
        order::release(warp.running(&mut self.threads), &mut clock);
        order::adopt(warp.running(&mut self.threads), &Rc::new(clock));
    }

    pub(super) fn block_barrier(&mut self, warp: &Warp) -> Outcome<Flow> {
        // Every target takes this to be one instruction for the whole block. Only named barriers join different ones.
        if let Some(first) = self.blocks[warp.rank].barriers[0].arrivals.first()
            && first.site.step() != warp.step
        {
            let warps = [first.site.into(), warp.into()];
            return Err(self.fail_among(
                Fault::Divergence,
                &warps,
                "a block's warps wait at different barriers",
            ));
        }
        self.arrive_at(warp, 0, warp.code.kernel.threads, true)
    }

    pub(super) fn named_barrier(
        &mut self,
        warp: &Warp,
        id: ValueId,
        threads: u32,
        waits: bool,
    ) -> Outcome<Flow> {
        match self.uniform(&[*warp], id, "the barrier's number")? as usize {
            id @ 1..BLOCK_BARRIERS => self.arrive_at(warp, id, threads, waits),
            id => Err(self.fail(Fault::Undefined, warp, format!("named barriers are 1 to 15, not {id}"))),
        }
    }

    fn arrive_at(&mut self, warp: &Warp, id: usize, threads: u32, waits: bool) -> Outcome<Flow> {
        self.check_round(warp, id)?;
        let barrier = &mut self.blocks[warp.rank].barriers[id];
        if !barrier.arrivals.is_empty() && barrier.needed != threads {
            let message = format!("barrier {id} is counting {} threads, not {threads}", barrier.needed);
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        order::release(warp.running(&mut self.threads), &mut barrier.clock);
        barrier.needed = threads;
        barrier.arrivals.push(Arrival { warp: warp.index, site: warp.site(0), waits });
        if barrier.arrivals.len() * warp.size < threads as usize {
            return Ok(if waits { Flow::Park } else { Flow::Next });
        }

        let BlockBarrier { arrivals, mut clock, opened, .. } = std::mem::take(barrier);
        let round = match opened {
            Some((last, _)) => Stamp { epoch: last.epoch + 1, ..last },
            None => Stamp { agent: self.agents.fresh(), epoch: 1 },
        };
        barrier.opened = Some((round, warp.site(0)));
        clock.learn(round);
        let clock = Rc::new(clock);
        let waiting = arrivals.iter().filter(|arrival| arrival.waits).map(|arrival| arrival.warp);
        for index in waiting.clone() {
            order::adopt(self.threads[index * warp.size..][..warp.size].iter_mut(), &clock);
        }
        Ok(self.move_on(warp, waiting))
    }

    /// A barrier counts whoever comes, so a warp may come only once a round, when it knows the last to be over.
    fn check_round(&mut self, warp: &Warp, id: usize) -> Outcome {
        let barrier = &self.blocks[warp.rank].barriers[id];
        let unknown = barrier.opened.filter(|&(round, _)| !self.threads[warp.thread(0)].knows(round));
        let own = barrier.arrivals.iter().find(|arrival| arrival.warp == warp.index);
        let Some(earlier) = unknown.map(|(_, site)| site).or(own.map(|arrival| arrival.site)) else {
            return Ok(());
        };
        let message = format!("a warp could be counted in an earlier round of barrier {id}");
        self.report(Fault::Race, &[earlier.into(), warp.into()], &message)
    }

    pub(super) fn cluster_arrive(&mut self, warp: &Warp, release: bool) -> Outcome {
        let rounds = &mut self.cluster_barrier.rounds[warp.index];
        if rounds.arrived > rounds.waited {
            let message = "a warp arrives at the cluster's barrier twice without waiting";
            return Err(self.fail(Fault::Undefined, warp, message));
        }
        let clock = &mut self.cluster_barrier.clocks[rounds.arrived % 2];
        rounds.arrived += 1;
        if release {
            order::release(warp.running(&mut self.threads), clock);
        }
        // Even a relaxed arrival shows that the block has started, and which barriers it has fenced.
        clock.learn(Stamp::start_of(warp.rank));
        for published in self.mbarriers.iter().map(Mbarrier::published) {
            if warp.running(&mut self.threads).any(|thread| thread.knows(published)) {
                clock.learn(published);
            }
        }
        Ok(())
    }

    /// How many warps one at the cluster's barrier is waiting for.
    pub(super) fn stragglers(&self, warp: &Warp) -> usize {
        let round = self.cluster_barrier.rounds[warp.index].waited;
        let is_late =
            |&index: &usize| self.cluster_barrier.rounds[index].arrived <= round && !self.has_ended(index);
        (0..self.warps.len()).filter(is_late).count()
    }

    pub(super) fn cluster_wait(&mut self, warp: &Warp) -> Flow {
        if self.stragglers(warp) > 0 {
            return Flow::Retry;
        }
        let rounds = &mut self.cluster_barrier.rounds[warp.index];
        let released = &self.cluster_barrier.clocks[rounds.waited % 2];
        rounds.waited += 1;
        order::update(warp.running(&mut self.threads), |clock| clock.join(released));
        Flow::Next
    }
}
