//! The one checked way to memory. Every access goes through [`Cluster::touch`], which checks that
//!
//! - it lies within its allocation or its block's shared memory, and writes no input;
//! - it is ordered after each earlier access to its bytes, unless both read or both are atomic;
//! - the bytes whose values the kernel uses have been written;
//! - in global memory, the stream's earlier kernels have ended;
//! - in shared memory, the block has started, and will not end first.

use super::cluster::Cluster;
use super::describe::Witness;
use super::history::{Conflict, Effect, Record};
use super::memory::{Chunk, Region};
use super::order::{self, Clock, Queue, Stamp};
use super::place::{Home, Place};
use super::report::{Fault, Outcome};
use super::warp::{Site, Warp};
use crate::Space;

/// Who makes an access, and when it is complete.
#[derive(Clone, Copy)]
pub(super) struct Actor {
    /// The thread that issues it.
    pub site: Site,
    /// The rank of that thread's block.
    pub rank: usize,
    pub stamp: Stamp,
    /// Whether it reaches shared memory through the asynchronous proxy.
    pub by_proxy: bool,
    /// Whether it goes on after the thread has passed it.
    pub is_queued: bool,
}

impl Actor {
    /// A lane whose access is complete at once.
    #[inline]
    pub(super) fn new(warp: &Warp, lane: usize, stamp: Stamp) -> Self {
        Self { site: warp.site(lane), rank: warp.rank, stamp, by_proxy: false, is_queued: false }
    }

    /// Its access of `bytes` bytes within one chunk.
    #[inline]
    pub(super) fn record(&self, place: Place, bytes: u32, effect: Effect) -> Record {
        Record {
            site: self.site,
            stamp: self.stamp,
            bytes: Chunk::span(place.in_chunk(), bytes),
            effect,
            by_proxy: self.by_proxy && matches!(place.home, Home::Shared(_)),
        }
    }
}

/// What an access does with its bytes.
#[derive(Clone, Copy)]
pub(super) enum Deed {
    /// Reads them. There is a bit for each that the kernel goes on to use, and that must so be initialised.
    Read(u16),
    Write(u128),
    Add(u32),
}

impl Deed {
    pub(super) const READ: Self = Self::Read(u16::MAX);
}

/// For each agent that does not end with a block's threads, its latest access to that block's shared memory.
#[derive(Default)]
pub(super) struct Guests(Vec<Option<(Stamp, Witness)>>);

impl Cluster<'_> {
    /// A lane making an access through one of its queues.
    #[inline]
    pub(super) fn actor(&mut self, warp: &Warp, lane: usize, queue: Queue) -> Actor {
        let stamp = self.threads[warp.thread(lane)].stamp(queue, || self.agents.fresh());
        Actor {
            by_proxy: matches!(queue, Queue::Stores | Queue::Multiplies),
            is_queued: !matches!(queue, Queue::Own),
            ..Actor::new(warp, lane, stamp)
        }
    }

    /// A lane reading that space. A read of read-only memory is ordered with nothing.
    #[inline]
    pub(super) fn reader(&mut self, warp: &Warp, lane: usize, space: Space) -> Actor {
        match space {
            Space::ReadOnly => Actor::new(warp, lane, Stamp::NEVER),
            _ => self.actor(warp, lane, Queue::Own),
        }
    }

    /// Stops the run unless `place` is a multiple of `alignment`, a power of two.
    #[inline]
    pub(super) fn check_alignment(&mut self, site: Site, place: Place, alignment: u32) -> Outcome {
        if place.offset & i64::from(alignment - 1) == 0 {
            return Ok(());
        }
        let message = format!("the address is not a multiple of {alignment} bytes");
        Err(self.fail(Fault::Misaligned, site.at(place), message))
    }

    /// Makes an access that must be aligned to its size, and gives what the bytes held.
    #[inline]
    pub(super) fn touch_aligned(
        &mut self,
        actor: &Actor,
        place: Place,
        bytes: u32,
        deed: Deed,
    ) -> Outcome<u128> {
        self.check_alignment(actor.site, place, bytes)?;
        self.touch(actor, place, bytes, deed)
    }

    /// Makes an access within one chunk, and gives what the bytes held.
    pub(super) fn touch(&mut self, actor: &Actor, place: Place, bytes: u32, deed: Deed) -> Outcome<u128> {
        let (first, launch) = (place.in_chunk(), self.memory.launch);
        let (effect, needed) = match deed {
            Deed::Read(used) => (Effect::Read, used << first),
            Deed::Write(_) => (Effect::Write, 0),
            Deed::Add(_) => (Effect::Atomic, u16::MAX),
        };
        let (region, headroom) = match place.home {
            Home::Global(window) => self.memory.region_and_headroom(window),
            Home::Shared(rank) => {
                (self.blocks.get_mut(rank).map(|block| &mut *block.shared), &mut self.memory.headroom)
            }
        };
        let Some(region) = region.filter(|region: &&mut Region| region.holds(place.offset, bytes.into()))
        else {
            return Err(self.out_of_bounds(actor.site, place, bytes));
        };
        if region.is_protected && effect != Effect::Read {
            return Err(self.fail(Fault::OutOfBounds, actor.site.at(place), "an input is written"));
        }
        // A chunk's list of records starts with room for four, and then doubles.
        let growth = region.growth_at(place.offset as u64) + 4 * size_of::<Record>() as u64;
        headroom.take(growth).map_err(|why| self.log.give_up(why))?;

        let (chunk, record) = (region.chunk(place.offset as u64), actor.record(place, bytes, effect));
        let (held, unset) = (chunk.get(first, bytes), record.bytes & needed & !chunk.initialised);
        match deed {
            Deed::Read(_) => {}
            Deed::Write(value) => chunk.set(first, bytes, value),
            Deed::Add(value) => chunk.set(first, bytes, held + u128::from(value)),
        }
        let knowledge = &self.threads[actor.site.thread()];
        if let Some(conflict) = chunk.history.add(launch, record, knowledge, &self.signals.acquired) {
            self.report_conflict(&record, place, &conflict)?;
        } else if unset != 0 {
            let reader = actor.site.at(place.first_of(unset));
            self.report(Fault::Uninitialised, &[reader], "nothing has written the bytes that are read")?;
        }
        match place.home {
            Home::Global(_) if self.grid.is_dependent => self.check_dependent(actor.site, place, effect)?,
            Home::Shared(rank) if actor.is_queued || rank != actor.rank => self.visit(actor, place, rank)?,
            _ => {}
        }
        Ok(held)
    }

    #[cold]
    fn report_conflict(&mut self, later: &Record, place: Place, conflict: &Conflict) -> Outcome {
        let earlier = &conflict.earlier;
        let is_final_write = |record: &Record| record.effect == Effect::Write && record.stamp == Stamp::NEVER;
        let (fault, message) = if is_final_write(earlier) && is_final_write(later) {
            (Fault::Collision, "the address map sends two elements to this place")
        } else if conflict.lacks_only_fence {
            (Fault::MissingFence, "no proxy fence lies between a thread's access and an asynchronous one")
        } else if earlier.site.first_block != later.site.first_block {
            (Fault::Race, "nothing orders these accesses by different blocks")
        } else if self.is_asynchronous(earlier.site) {
            (Fault::InFlight, "memory is used while an asynchronous operation may still be using it")
        } else if earlier.stamp == Stamp::NEVER || later.stamp == Stamp::NEVER {
            (Fault::Race, "the kernel writes memory that it also reads as read-only")
        } else {
            (Fault::Race, "nothing orders these accesses")
        };
        let place = place.first_of(earlier.bytes & later.bytes);
        self.report(fault, &[earlier.site.at(place), later.site.at(place)], message)
    }

    /// A dependent kernel may have been started before the stream's earlier ones ended.
    fn check_dependent(&mut self, site: Site, place: Place, effect: Effect) -> Outcome {
        if self.threads[site.thread()].knows(Stamp::EARLIER_KERNELS)
            || (effect == Effect::Read && self.grid.constant_buffers.contains(&place.home))
        {
            return Ok(());
        }
        self.report(
            Fault::Race,
            &[site.at(place)],
            "the stream's earlier kernels may still be using this memory",
        )
    }

    /// Notes an access to the shared memory of the block of that rank by one of its [`Guests`].
    pub(super) fn visit(&mut self, actor: &Actor, place: Place, rank: usize) -> Outcome {
        let (Guests(guests), agent) = (&mut self.blocks[rank].guests, actor.stamp.agent as usize);
        if guests.len() <= agent {
            guests.resize(agent + 1, None);
        }
        let guest = actor.site.at(place);
        guests[agent] = Some((actor.stamp, guest));
        if self.threads[actor.site.thread()].knows(Stamp::start_of(rank)) {
            return Ok(());
        }
        self.report(Fault::Race, &[guest], "the block that owns this memory may not have started")
    }

    /// A block's shared memory goes to another block once its last thread has ended.
    pub(super) fn check_guests_left(&mut self) -> Outcome {
        let threads = self.grid.code.kernel.threads as usize;
        for rank in 0..self.blocks.len() {
            let mut end = Clock::default();
            order::release(self.threads[rank * threads..][..threads].iter_mut(), &mut end);
            let Guests(guests) = std::mem::take(&mut self.blocks[rank].guests);
            for (_, guest) in guests.into_iter().flatten().filter(|&(stamp, _)| !end.knows(stamp)) {
                self.report(Fault::InFlight, &[guest], "the block that owns this memory may end first")?;
            }
        }
        Ok(())
    }
}
