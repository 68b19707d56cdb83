//! Transaction barriers, which count arrivals and bytes, phase after phase.

use super::access::{Actor, Deed, Home, Place};
use super::cluster::{Cluster, Flow, running};
use super::history::{Effect, Record};
use super::order::{self, Agent, Clock, Queue, Stamp};
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Warp};
use crate::ir::ValueId;
use crate::{Barrier, Space};

/// A barrier's 8 bytes hold this in their high word and its index in the low one, so that overwriting it shows.
const TAG: u128 = 0x7FF9_BA22;

/// Each initialisation lengthens every clock, so a loop that never stops making them is cut short.
const MOST_BARRIERS: usize = 1 << 13;

pub(super) struct TransactionBarrier {
    /// Its epochs are: initialised, published by a fence, and then the end of each phase.
    agent: Agent,
    init: (Record, Place),
    arrivals: u32,
    /// The arrivals that the current phase still needs.
    pub pending: u32,
    /// The bytes that it expects, less those that have come.
    pub balance: i64,
    /// The number of the current phase.
    pub phase: u32,
    /// What all arrivals have released, and what those of the phases that have ended have.
    gathered: Clock,
    released: Clock,
    /// For each warp that has waited in the current phase, its wait and each of its lanes' stamps then.
    waits: Vec<(Record, Vec<Stamp>)>,
}

impl TransactionBarrier {
    fn initialised(&self) -> Stamp {
        Stamp { agent: self.agent, epoch: 1 }
    }

    pub(super) fn published(&self) -> Stamp {
        Stamp { agent: self.agent, epoch: 2 }
    }

    fn end_of(&self, phase: u32) -> Stamp {
        Stamp { agent: self.agent, epoch: 3 + phase }
    }
}

impl Cluster<'_> {
    pub(super) fn init_barrier(&mut self, warp: &Warp, address: ValueId, arrivals: ValueId) -> Outcome {
        if self.barriers.len() >= MOST_BARRIERS {
            let message =
                format!("a cluster ran past the limit of {MOST_BARRIERS} initialisations of barriers");
            return Err(self.fail(Fault::StepLimit, warp, message));
        }
        for lane in warp.lanes.iter() {
            let place = Place::new(Space::Shared, warp.get(address, lane), warp.rank());
            let actor = self.actor(warp, lane, Queue::Own);
            self.touch_aligned(&actor, place, 8, Deed::Write(TAG << 32 | self.barriers.len() as u128))?;
            let arrivals = match warp.get(arrivals, lane) {
                count if Barrier::ARRIVALS.contains(&count) => count as u32,
                count => {
                    let message = format!("a barrier cannot count {count} arrivals");
                    return Err(self.fail(Fault::Undefined, warp, message));
                }
            };
            let barrier = TransactionBarrier {
                agent: self.new_agent(),
                init: (self.record(&actor, place, 0, Effect::Write), place),
                arrivals,
                pending: arrivals,
                balance: 0,
                phase: 0,
                gathered: Clock::default(),
                released: Clock::default(),
                waits: Vec::new(),
            };
            order::update([&mut self.threads[actor.thread]].into_iter(), |clock| {
                clock.learn(barrier.initialised())
            });
            self.barriers.push(barrier);
        }
        Ok(())
    }

    pub(super) fn fence_barrier_init(&mut self, warp: &Warp) {
        for barrier in &self.barriers {
            let thread = usize::from(barrier.init.0.thread);
            let is_running = thread / warp.size == warp.index && warp.lanes.has(thread % warp.size);
            if is_running && !self.threads[thread].knows(barrier.published()) {
                order::update([&mut self.threads[thread]].into_iter(), |clock| {
                    clock.learn(barrier.published())
                });
            }
        }
    }

    /// The index of the barrier at a place, if one is there.
    pub(super) fn barrier_at(&mut self, place: Place) -> Option<usize> {
        let Home::Shared(rank) = place.home else { return None };
        let shared = &mut *self.blocks.get_mut(rank)?.shared;
        let offset =
            u64::try_from(place.offset).ok().filter(|offset| offset % 8 == 0 && *offset < shared.bytes)?;
        let bits = shared.chunk(offset).get(offset as u32 % 16, 8);
        Some(bits as u32 as usize).filter(|&index| bits >> 32 == TAG && index < self.barriers.len())
    }

    /// The index of the barrier that a lane uses, which must be known to have been initialised.
    fn use_barrier(&mut self, warp: &Warp, lane: usize, place: Place) -> Outcome<usize> {
        let actor = self.direct_actor(warp, lane, Space::ReadOnly);
        let Some(index) = self.barrier_at(place) else {
            let message = "no barrier has been initialised here, or it has been overwritten".into();
            return Err(self.fail_at(Fault::Uninitialised, &actor, place, message));
        };
        if !self.threads[actor.thread].knows(self.barriers[index].initialised()) {
            self.report_barrier(
                Fault::Race,
                index,
                &actor,
                "nothing orders a barrier's use after its initialisation",
            )?;
        }
        Ok(index)
    }

    fn report_barrier(&mut self, fault: Fault, index: usize, actor: &Actor, message: &str) -> Outcome {
        let init @ (_, place) = self.barriers[index].init;
        self.report(fault, &[init, (self.record(actor, place, 0, Effect::Read), place)], message)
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
            let place = Place::new(space, warp.get(address, lane), warp.rank());
            let index = self.use_barrier(warp, lane, place)?;
            let actor = self.actor(warp, lane, Queue::Own);
            if let Home::Shared(rank) = place.home
                && rank != warp.rank()
            {
                self.visit(self.record(&actor, place, 0, Effect::Read), place, rank)?;
            } else {
                // Another block may have learnt the phase from a copy's bytes, which release nothing.
                self.check_phase(index, &actor)?;
            }
            let barrier = &mut self.barriers[index];
            let Some(pending) = barrier.pending.checked_sub(1) else {
                let message =
                    format!("a phase with all its arrivals still expects {} bytes", barrier.balance);
                return Err(self.fail_at(Fault::TransactionCount, &actor, place, message));
            };
            barrier.pending = pending;
            barrier.balance += bytes.map_or(0, |bytes| warp.get(bytes, lane) as i64);
            order::release([&mut self.threads[actor.thread]].into_iter(), &mut barrier.gathered);
            self.settle(index, &actor)?;
        }
        Ok(())
    }

    /// Runs an asynchronous write that counts so many bytes off a barrier, and so is complete when that phase ends.
    pub(super) fn transact(
        &mut self,
        warp: &Warp,
        lane: usize,
        barrier: Place,
        bytes: u64,
        write: impl FnOnce(&mut Self, Actor) -> Outcome,
    ) -> Outcome {
        let index = self.use_barrier(warp, lane, barrier)?;
        let barrier = &self.barriers[index];
        let stamp = barrier.end_of(barrier.phase);
        let actor =
            Actor { thread: warp.thread(lane), step: warp.step, stamp, by_proxy: false, is_queued: true };
        if !self.threads[actor.thread].knows(barrier.published()) {
            let message =
                "no fence lies between a barrier's initialisation and an asynchronous write that signals it";
            self.report_barrier(Fault::MissingFence, index, &actor, message)?;
        }
        self.check_phase(index, &actor)?;
        write(self, actor)?;
        self.barriers[index].balance -= bytes as i64;
        self.settle(index, &actor)
    }

    /// What is meant for a phase must follow the end of the one before.
    fn check_phase(&mut self, index: usize, actor: &Actor) -> Outcome {
        let barrier = &self.barriers[index];
        if barrier.phase == 0 || self.threads[actor.thread].knows(barrier.end_of(barrier.phase - 1)) {
            return Ok(());
        }
        self.report_barrier(
            Fault::Race,
            index,
            actor,
            "this could be counted in the barrier's previous phase",
        )
    }

    /// Ends the phase if nothing is missing from it.
    fn settle(&mut self, index: usize, actor: &Actor) -> Outcome {
        let barrier = &mut self.barriers[index];
        if barrier.pending == 0 && barrier.balance < 0 {
            let (place, message) =
                (barrier.init.1, format!("a phase gets {} bytes more than it expects", -barrier.balance));
            return Err(self.fail_at(Fault::TransactionCount, actor, place, message));
        }
        if barrier.pending == 0 && barrier.balance == 0 {
            barrier.gathered.learn(barrier.end_of(barrier.phase));
            barrier.released.clone_from(&barrier.gathered);
            (barrier.phase, barrier.pending) = (barrier.phase + 1, barrier.arrivals);
            // The parity is now again what those waits were waiting to see change.
            let is_late =
                |(_, lanes): &(Record, Vec<Stamp>)| !lanes.iter().any(|&lane| barrier.gathered.knows(lane));
            if let Some((wait, _)) = std::mem::take(&mut barrier.waits).into_iter().find(is_late) {
                let place = barrier.init.1;
                let events = [(wait, place), (self.record(actor, place, 0, Effect::Read), place)];
                self.report(
                    Fault::Race,
                    &events,
                    "a wait could miss its phase, since the next can end without it",
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn wait_barrier(&mut self, warp: &Warp, address: ValueId, parity: ValueId) -> Outcome<Flow> {
        let mut waiters: Vec<(usize, Lanes)> = Vec::new();
        for lane in warp.lanes.iter() {
            let place = Place::new(Space::Shared, warp.get(address, lane), warp.rank());
            let index = self.use_barrier(warp, lane, place)?;
            match warp.get(parity, lane) {
                parity @ 2.. => {
                    return Err(self.fail(Fault::Undefined, warp, format!("{parity} is no parity")));
                }
                parity if parity == u64::from(self.barriers[index].phase % 2) => return Ok(Flow::Retry),
                _ => {}
            }
            match waiters.last_mut() {
                Some((last, lanes)) if *last == index => lanes.0 |= 1 << lane,
                _ => waiters.push((index, Lanes(1 << lane))),
            }
        }
        for (index, lanes) in waiters {
            // Parity cannot tell a phase from the one two before it, unless that is known to be over.
            let barrier = &self.barriers[index];
            if let Some(earlier) = barrier.phase.checked_sub(2)
                && let Some(lane) =
                    lanes.iter().find(|&lane| !self.threads[warp.thread(lane)].knows(barrier.end_of(earlier)))
            {
                let actor = self.direct_actor(warp, lane, Space::ReadOnly);
                self.report_barrier(
                    Fault::Race,
                    index,
                    &actor,
                    "a wait could be satisfied two phases early",
                )?;
            }
            let actors: Vec<_> = lanes.iter().map(|lane| self.actor(warp, lane, Queue::Own)).collect();
            let wait = self.record(&actors[0], self.barriers[index].init.1, 0, Effect::Read);
            let TransactionBarrier { waits, released, .. } = &mut self.barriers[index];
            waits.retain(|(earlier, _)| earlier.thread != wait.thread);
            waits.push((wait, actors.iter().map(|actor| actor.stamp).collect()));
            order::update(running(&mut self.threads, &Warp { lanes, ..*warp }), |clock| clock.join(released));
        }
        Ok(Flow::Next)
    }

    pub(super) fn check_transactions_ended(&mut self) -> Outcome {
        let Some(barrier) = self.barriers.iter().find(|barrier| barrier.balance != 0) else { return Ok(()) };
        let message = match barrier.balance {
            missing @ 1.. => format!("the block ends while a barrier still expects {missing} bytes"),
            excess => format!("a barrier gets {} bytes that no arrival expects", -excess),
        };
        self.report(Fault::TransactionCount, &[barrier.init], &message)
    }
}
