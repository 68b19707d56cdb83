//! The one checked way to memory. Every access goes through [`Cluster::access`], which checks that
//!
//! - it lies within its allocation or its block's shared memory, and writes no input;
//! - it is ordered after each earlier access to its bytes, unless both read or both are atomic;
//! - the bytes whose values the kernel uses have been written;
//! - in global memory, the stream's earlier kernels have ended;
//! - in shared memory, the block has started, and will not end first.

use super::cluster::Cluster;
use super::describe::Witness;
use super::history::{AccessKind, Conflict, Record};
use super::memory::{Chunk, Region};
use super::order::{self, Clock, Queue, Stamp};
use super::place::{Place, RegionId};
use super::report::{Fault, Outcome};
use super::warp::{Site, Warp};
use crate::Space;

/// Who makes an access, and when it is complete.
#[derive(Clone, Copy)]
pub(super) struct Accessor {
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

impl Accessor {
    /// A lane whose access is complete at once.
    #[inline]
    pub(super) fn new(warp: &Warp, lane: usize, stamp: Stamp) -> Self {
        Self { site: warp.site(lane), rank: warp.rank, stamp, by_proxy: false, is_queued: false }
    }

    /// The record of its access of `bytes` bytes at `place`, within one chunk.
    #[inline]
    pub(super) fn record(&self, place: Place, bytes: u32, kind: AccessKind) -> Record {
        Record {
            site: self.site,
            stamp: self.stamp,
            bytes: Chunk::span(place.in_chunk(), bytes),
            kind,
            by_proxy: self.by_proxy && matches!(place.region, RegionId::Shared(_)),
        }
    }
}

/// What an access does with its bytes.
#[derive(Clone, Copy)]
pub(super) enum MemoryOp {
    /// Reads them. The mask has a bit for each byte that the kernel goes on to use, which must be initialised.
    Read(u16),
    Write(u128),
    Add(u32),
}

impl MemoryOp {
    pub(super) const READ: Self = Self::Read(u16::MAX);
}

/// The accesses to a block's shared memory that could outlive its threads: the latest of each asynchronous queue, and
/// of each thread of another block.
#[derive(Default)]
pub(super) struct OutlivingAccesses(Vec<Option<(Stamp, Witness)>>);

impl Cluster<'_> {
    /// A lane making an access through one of its queues.
    #[inline]
    pub(super) fn accessor(&mut self, warp: &Warp, lane: usize, queue: Queue) -> Accessor {
        let stamp = self.threads[warp.thread(lane)].stamp(queue, || self.agents.fresh());
        Accessor {
            by_proxy: matches!(queue, Queue::Stores | Queue::Multiplies),
            is_queued: !matches!(queue, Queue::Own),
            ..Accessor::new(warp, lane, stamp)
        }
    }

    /// A lane reading that space. A read of read-only memory is ordered with nothing.
    #[inline]
    pub(super) fn reader(&mut self, warp: &Warp, lane: usize, space: Space) -> Accessor {
        match space {
            Space::ReadOnly => Accessor::new(warp, lane, Stamp::NEVER),
            _ => self.accessor(warp, lane, Queue::Own),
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
    pub(super) fn access_aligned(
        &mut self,
        accessor: &Accessor,
        place: Place,
        bytes: u32,
        op: MemoryOp,
    ) -> Outcome<u128> {
        self.check_alignment(accessor.site, place, bytes)?;
        self.access(accessor, place, bytes, op)
    }

    /// Makes an access within one chunk, and gives what the bytes held.
    pub(super) fn access(
        &mut self,
        accessor: &Accessor,
        place: Place,
        bytes: u32,
        op: MemoryOp,
    ) -> Outcome<u128> {
        let (first, launch) = (place.in_chunk(), self.memory.launch);
        let (kind, needed) = match op {
            MemoryOp::Read(used) => (AccessKind::Read, used << first),
            MemoryOp::Write(_) => (AccessKind::Write, 0),
            MemoryOp::Add(_) => (AccessKind::Atomic, u16::MAX),
        };
        let (region, headroom) = match place.region {
            RegionId::Global(window) => self.memory.region_and_headroom(window),
            RegionId::Shared(rank) => {
                (self.blocks.get_mut(rank).map(|block| &mut *block.shared), &mut self.memory.headroom)
            }
        };
        let Some(region) = region.filter(|region: &&mut Region| region.holds(place.offset, bytes.into()))
        else {
            return Err(self.out_of_bounds(accessor.site, place, bytes));
        };
        if region.is_protected && kind != AccessKind::Read {
            return Err(self.fail(Fault::OutOfBounds, accessor.site.at(place), "an input is written"));
        }
        // A chunk's list of records starts with room for four, and then doubles.
        let growth = region.growth_at(place.offset as u64) + 4 * size_of::<Record>() as u64;
        headroom.take(growth).map_err(|why| self.log.give_up(why))?;

        let (chunk, record) = (region.chunk(place.offset as u64), accessor.record(place, bytes, kind));
        let (held, unset) = (chunk.get(first, bytes), record.bytes & needed & !chunk.initialised);
        match op {
            MemoryOp::Read(_) => {}
            MemoryOp::Write(value) => chunk.set(first, bytes, value),
            MemoryOp::Add(value) => chunk.set(first, bytes, held + u128::from(value)),
        }
        let thread_clock = &self.threads[accessor.site.thread()];
        if let Some(conflict) = chunk.history.add(launch, record, thread_clock, &self.signals.acquired) {
            self.report_conflict(&record, place, &conflict)?;
        } else if unset != 0 {
            let reader = accessor.site.at(place.first_of(unset));
            self.report(Fault::Uninitialised, &[reader], "nothing has written the bytes that are read")?;
        }
        match place.region {
            RegionId::Global(_) if self.grid.is_dependent => {
                self.check_dependent(accessor.site, place, kind)?
            }
            RegionId::Shared(rank) if accessor.is_queued || rank != accessor.rank => {
                self.note_outliving(accessor, place, rank)?
            }
            _ => {}
        }
        Ok(held)
    }

    #[cold]
    fn report_conflict(&mut self, later: &Record, place: Place, conflict: &Conflict) -> Outcome {
        let earlier = &conflict.earlier;
        let is_final_write =
            |record: &Record| record.kind == AccessKind::Write && record.stamp == Stamp::NEVER;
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
    fn check_dependent(&mut self, site: Site, place: Place, kind: AccessKind) -> Outcome {
        if self.threads[site.thread()].knows(Stamp::EARLIER_KERNELS)
            || (kind == AccessKind::Read && self.grid.constant_buffers.contains(&place.region))
        {
            return Ok(());
        }
        self.report(
            Fault::Race,
            &[site.at(place)],
            "the stream's earlier kernels may still be using this memory",
        )
    }

    /// Adds an access at `place` to the [`OutlivingAccesses`] of block number `rank`, which must have started.
    pub(super) fn note_outliving(&mut self, accessor: &Accessor, place: Place, rank: usize) -> Outcome {
        let (OutlivingAccesses(outliving), agent) =
            (&mut self.blocks[rank].outliving, accessor.stamp.agent as usize);
        if outliving.len() <= agent {
            outliving.resize(agent + 1, None);
        }
        let witness = accessor.site.at(place);
        outliving[agent] = Some((accessor.stamp, witness));
        if self.threads[accessor.site.thread()].knows(Stamp::start_of(rank)) {
            return Ok(());
        }
        self.report(Fault::Race, &[witness], "the block that owns this memory may not have started")
    }

    /// Checks that each block's [`OutlivingAccesses`] end before its last thread, when its memory goes to another
    /// block.
    pub(super) fn check_outliving_ended(&mut self) -> Outcome {
        let threads = self.grid.code.kernel.threads as usize;
        for rank in 0..self.blocks.len() {
            let mut end = Clock::default();
            order::release(self.threads[rank * threads..][..threads].iter_mut(), &mut end);
            let OutlivingAccesses(outliving) = std::mem::take(&mut self.blocks[rank].outliving);
            for (_, witness) in outliving.into_iter().flatten().filter(|&(stamp, _)| !end.knows(stamp)) {
                self.report(Fault::InFlight, &[witness], "the block that owns this memory may end first")?;
            }
        }
        Ok(())
    }
}
