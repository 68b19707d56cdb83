//! Mbarriers, which count arrivals and bytes, phase after phase.

use super::access::{Accessor, MemoryOp};
use super::cluster::{Cluster, Flow};
use super::history::AccessKind;
use super::order::{self, Agent, Clock, Queue, Stamp};
use super::place::{Place, RegionId};
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Site, Warp};
use crate::ir::{Op, ValueId};
use crate::{Barrier, Space};

/// A barrier's 8 bytes hold this in their high word and its index in the low one, so that overwriting it shows.
const TAG: u128 = 0x7FF9_BA22;

/// Each initialisation lengthens every clock, so a loop that never stops making them is cut short.
const MOST_BARRIERS: usize = 1 << 13;

pub(super) struct Mbarrier {
    /// The barrier's index in vector clocks. Its epochs are: initialised, published by a fence, and then the end of
    /// each phase.
    agent: Agent,
    place: Place,
    /// The thread that initialised it.
    initialiser: Site,
    /// The arrivals that each phase needs.
    arrivals: u32,
    /// The arrivals that the current phase still needs.
    pending: u32,
    /// The transaction count: the bytes that the current phase expects, less those that have come.
    pending_bytes: i64,
    /// The number of the current phase.
    phase: u32,
    /// What all arrivals have released.
    gathered: Clock,
    /// What the arrivals of the phases that have ended have released.
    released: Clock,
    /// The latest phase that counts a store by a thread of another block, and that thread.
    remote_store: Option<(u32, Site)>,
    /// The latest wait of each warp that has passed one in the current phase.
    waits: Vec<Wait>,
}

/// Some lanes of a warp that have passed a wait together.
struct Wait {
    /// The first of them.
    site: Site,
    stamps: Vec<Stamp>,
}

impl Mbarrier {
    fn initialised(&self) -> Stamp {
        Stamp { agent: self.agent, epoch: 1 }
    }

    pub(super) fn published(&self) -> Stamp {
        Stamp { agent: self.agent, epoch: 2 }
    }

    fn end_of(&self, phase: u32) -> Stamp {
        Stamp { agent: self.agent, epoch: 3 + phase }
    }

    /// The end of the phase that is `phases` before the current one, if there has been such a phase.
    fn end_before(&self, phases: u32) -> Option<Stamp> {
        self.phase.checked_sub(phases).map(|phase| self.end_of(phase))
    }

    /// What keeps the current phase from ending, for people.
    pub(super) fn shortfall(&self) -> String {
        format!("phase {} lacks {} arrivals and {} bytes", self.phase, self.pending, self.pending_bytes)
    }

    /// Starts the next phase. Its parity is the one that the waits of the last were waiting to see change, so this
    /// gives any of those that could still be under way.
    fn end_phase(&mut self) -> Option<Site> {
        self.gathered.learn(self.end_of(self.phase));
        self.released.clone_from(&self.gathered);
        (self.phase, self.pending) = (self.phase + 1, self.arrivals);
        let is_late = |wait: &Wait| !wait.stamps.iter().any(|&stamp| self.gathered.knows(stamp));
        self.waits.drain(..).find(is_late).map(|wait| wait.site)
    }
}

impl Cluster<'_> {
    pub(super) fn init_barrier(&mut self, warp: &Warp, address: ValueId, arrivals: ValueId) -> Outcome {
        if self.mbarriers.len() >= MOST_BARRIERS {
            let message =
                format!("a cluster ran past the limit of {MOST_BARRIERS} initialisations of barriers");
            return Err(self.fail(Fault::StepLimit, warp, message));
        }
        for lane in warp.lanes.iter() {
            let place = Place::shared(warp.get(address, lane), warp.rank);
            let (accessor, bits) =
                (self.accessor(warp, lane, Queue::Own), TAG << 32 | self.mbarriers.len() as u128);
            self.access_aligned(&accessor, place, Barrier::BYTES, MemoryOp::Write(bits))?;
            let arrivals = warp.get(arrivals, lane);
            if !Barrier::ARRIVALS.contains(&arrivals) {
                let message = format!("a barrier cannot count {arrivals} arrivals");
                return Err(self.fail(Fault::Undefined, warp, message));
            }
            let barrier = Mbarrier {
                agent: self.agents.fresh(),
                place,
                initialiser: accessor.site,
                arrivals: arrivals as u32,
                pending: arrivals as u32,
                pending_bytes: 0,
                phase: 0,
                gathered: Clock::default(),
                released: Clock::default(),
                remote_store: None,
                waits: Vec::new(),
            };
            self.threads[warp.thread(lane)].learn(barrier.initialised());
            self.mbarriers.push(barrier);
        }
        Ok(())
    }

    pub(super) fn fence_barrier_init(&mut self, warp: &Warp) {
        for barrier in &self.mbarriers {
            let initialiser = barrier.initialiser.thread();
            if initialiser / warp.size == warp.index && warp.lanes.has(initialiser % warp.size) {
                self.threads[initialiser].learn(barrier.published());
            }
        }
    }

    pub(super) fn arrive(
        &mut self,
        warp: &Warp,
        address: ValueId,
        bytes: Option<ValueId>,
        remote: bool,
    ) -> Outcome {
        let space = if remote { Space::Cluster } else { Space::Shared };
        for lane in warp.lanes.iter() {
            let place = Place::new(space, warp.get(address, lane), warp.rank);
            let index = self.find_barrier(warp.site(lane), place)?;
            let accessor = self.accessor(warp, lane, Queue::Own);
            self.note_use(&accessor, place);
            match place.region {
                // Its phase is not checked: another block may have learnt it from a copy's bytes, which release
                // nothing.
                RegionId::Shared(rank) if rank != warp.rank => self.note_outliving(&accessor, place, rank)?,
                _ => self.check_phase(index, accessor.site)?,
            }
            let barrier = &mut self.mbarriers[index];
            if barrier.pending == 0 {
                let message =
                    format!("a phase with all its arrivals still expects {} bytes", barrier.pending_bytes);
                return Err(self.fail(Fault::TransactionCount, accessor.site.at(place), message));
            }
            barrier.pending -= 1;
            barrier.pending_bytes += bytes.map_or(0, |bytes| warp.get(bytes, lane) as i64);
            order::release([&mut self.threads[warp.thread(lane)]].into_iter(), &mut barrier.gathered);
            self.end_phase_if_complete(index, accessor.site)?;
        }
        Ok(())
    }

    /// Runs an asynchronous `write` whose `bytes` complete on the barrier at `place`. It is done when that phase ends.
    pub(super) fn transact(
        &mut self,
        warp: &Warp,
        lane: usize,
        place: Place,
        bytes: u64,
        write: impl FnOnce(&mut Self, Accessor) -> Outcome,
    ) -> Outcome {
        let site = warp.site(lane);
        let index = self.find_barrier(site, place)?;
        let barrier = &self.mbarriers[index];
        let accessor =
            Accessor { is_queued: true, ..Accessor::new(warp, lane, barrier.end_of(barrier.phase)) };
        if !self.threads[site.thread()].knows(barrier.published()) {
            let message =
                "no fence lies between a barrier's initialisation and an asynchronous write that signals it";
            self.report_barrier(Fault::MissingFence, index, site, message)?;
        }
        self.check_phase(index, site)?;
        self.note_use(&accessor, place);
        write(self, accessor)?;
        let barrier = &mut self.mbarriers[index];
        barrier.pending_bytes -= bytes as i64;
        if matches!(warp.instruction().op, Op::StoreAsync { .. })
            && place.region != RegionId::Shared(warp.rank)
        {
            barrier.remote_store = Some((barrier.phase, site));
        }
        self.end_phase_if_complete(index, site)
    }

    pub(super) fn wait_barrier(
        &mut self,
        warp: &Warp,
        address: ValueId,
        parity: ValueId,
        cluster_scope: bool,
    ) -> Outcome<Flow> {
        // Each run of lanes that name one barrier.
        let mut runs: Vec<(usize, Lanes)> = Vec::new();
        for lane in warp.lanes.iter() {
            let place = Place::shared(warp.get(address, lane), warp.rank);
            let (index, parity) = (self.find_barrier(warp.site(lane), place)?, warp.get(parity, lane));
            if parity > 1 {
                return Err(self.fail(Fault::Undefined, warp, format!("{parity} is no parity")));
            }
            if parity == u64::from(self.mbarriers[index].phase % 2) {
                return Ok(Flow::Retry);
            }
            match runs.last_mut() {
                Some((last, lanes)) if *last == index => *lanes = lanes.with(lane),
                _ => runs.push((index, Lanes::NONE.with(lane))),
            }
        }
        for (index, lanes) in runs {
            if let Mbarrier { remote_store: Some((counted_in, storer)), phase, place, .. } =
                self.mbarriers[index]
                && counted_in + 1 == phase
                && !cluster_scope
            {
                let message = "a wait at block scope does not acquire what another block has stored";
                let witnesses = [storer.at(place), warp.site(lanes.first()).at(place)];
                self.report(Fault::MissingFence, &witnesses, message)?;
            }
            self.pass_wait(&Warp { lanes, ..*warp }, index)?;
        }
        Ok(Flow::Next)
    }

    fn pass_wait(&mut self, warp: &Warp, index: usize) -> Outcome {
        // Parity cannot tell a phase from the one two before it, unless that is known to be over.
        if let Some(earlier) = self.mbarriers[index].end_before(2)
            && let Some(lane) =
                warp.lanes.iter().find(|&lane| !self.threads[warp.thread(lane)].knows(earlier))
        {
            let message = "a wait could be satisfied two phases early";
            self.report_barrier(Fault::Race, index, warp.site(lane), message)?;
        }
        let mut stamps = Vec::with_capacity(warp.size);
        for lane in warp.lanes.iter() {
            let accessor = self.accessor(warp, lane, Queue::Own);
            self.note_use(&accessor, self.mbarriers[index].place);
            stamps.push(accessor.stamp);
        }
        let (site, Mbarrier { waits, released, .. }) =
            (warp.site(warp.lanes.first()), &mut self.mbarriers[index]);
        waits.retain(|earlier| earlier.site.thread() != site.thread());
        waits.push(Wait { site, stamps });
        order::update(warp.running(&mut self.threads), |clock| clock.join(released));
        Ok(())
    }

    pub(super) fn check_transactions_ended(&mut self) -> Outcome {
        let Some(barrier) = self.mbarriers.iter().find(|barrier| barrier.pending_bytes != 0) else {
            return Ok(());
        };
        let message = match barrier.pending_bytes {
            missing @ 1.. => format!("the block ends while a barrier still expects {missing} bytes"),
            excess => format!("a barrier gets {} bytes that no arrival expects", -excess),
        };
        self.report(Fault::TransactionCount, &[barrier.initialiser.at(barrier.place)], &message)
    }

    /// The index of the barrier at a place, if one is there.
    pub(super) fn barrier_at(&mut self, place: Place) -> Option<usize> {
        let RegionId::Shared(rank) = place.region else { return None };
        let shared = &mut *self.blocks.get_mut(rank)?.shared;
        if place.offset % i64::from(Barrier::BYTES) != 0 || !shared.holds(place.offset, Barrier::BYTES.into())
        {
            return None;
        }
        let bits = shared.chunk(place.offset as u64).get(place.in_chunk(), Barrier::BYTES);
        Some(bits as u32 as usize).filter(|&index| bits >> 32 == TAG && index < self.mbarriers.len())
    }

    /// The index of the barrier that `user` names at `place`. That use must be ordered after its initialisation.
    fn find_barrier(&mut self, user: Site, place: Place) -> Outcome<usize> {
        let Some(index) = self.barrier_at(place) else {
            let message = "no barrier has been initialised here, or it has been overwritten";
            return Err(self.fail(Fault::Uninitialised, user.at(place), message));
        };
        if !self.threads[user.thread()].knows(self.mbarriers[index].initialised()) {
            let message = "nothing orders a barrier's use after its initialisation";
            self.report_barrier(Fault::Race, index, user, message)?;
        }
        Ok(index)
    }

    /// Leaves a read of a barrier's bytes in their history, so that whatever overwrites them must come after it.
    fn note_use(&mut self, accessor: &Accessor, place: Place) {
        let RegionId::Shared(rank) = place.region else { return };
        let history = &mut self.blocks[rank].shared.chunk(place.offset as u64).history;
        let record = accessor.record(place, Barrier::BYTES, AccessKind::Read);
        // A fence can publish a barrier without ordering the write of its bytes, so `find_barrier` judges that.
        history.add(self.memory.launch, record, &self.threads[accessor.site.thread()], &[]);
    }

    /// What is meant for a phase must follow the end of the one before.
    fn check_phase(&mut self, index: usize, user: Site) -> Outcome {
        if self.mbarriers[index].end_before(1).is_none_or(|end| self.threads[user.thread()].knows(end)) {
            return Ok(());
        }
        self.report_barrier(Fault::Race, index, user, "this could be counted in the barrier's previous phase")
    }

    /// Ends the phase if nothing is missing from it.
    fn end_phase_if_complete(&mut self, index: usize, user: Site) -> Outcome {
        let barrier = &mut self.mbarriers[index];
        let place = barrier.place;
        match (barrier.pending, barrier.pending_bytes) {
            (0, 0) => barrier.end_phase().map_or(Ok(()), |late| {
                let message = "a wait could miss its phase, since the next can end without it";
                self.report(Fault::Race, &[late.at(place), user.at(place)], message)
            }),
            (0, excess @ ..0) => {
                let message = format!("a phase gets {} bytes more than it expects", -excess);
                Err(self.fail(Fault::TransactionCount, user.at(place), message))
            }
            _ => Ok(()),
        }
    }

    fn report_barrier(&mut self, fault: Fault, index: usize, user: Site, message: &str) -> Outcome {
        let Mbarrier { initialiser, place, .. } = self.mbarriers[index];
        self.report(fault, &[initialiser.at(place), user.at(place)], message)
    }
}
