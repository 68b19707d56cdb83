//! The one checked way to memory, and the loads and stores that complete at once.

use super::cluster::{Cluster, RANK_SHIFT, SHARED_BASE};
use super::history::{Conflict, Effect, Record};
use super::memory::{CHUNK, Chunk, Memory, Region};
use super::order::{self, Clock, Queue, Stamp};
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Warp};
use crate::ir::{Access, ValueId};
use crate::{Buffer, Isa, Space};

/// A byte of memory, or a place outside it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub home: Home,
    pub offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    /// The allocation in that window of global memory.
    Global(usize),
    /// The shared memory of the block of that rank.
    Shared(usize),
}

impl Place {
    /// What an address means to the block of that rank.
    #[inline]
    pub(super) fn new(space: Space, address: u64, rank: usize) -> Self {
        let (rank, address) = match (space, address as u32) {
            (Space::Global | Space::ReadOnly, _) => {
                let (window, offset) = Memory::split(address);
                return Self { home: Home::Global(window), offset };
            }
            (Space::Cluster, address) if address >> RANK_SHIFT != 0 => {
                ((address >> RANK_SHIFT) as usize - 1, address % (1 << RANK_SHIFT))
            }
            (_, address) => (rank, address),
        };
        Self { home: Home::Shared(rank), offset: i64::from(address) - i64::from(SHARED_BASE) }
    }
}

/// Who makes an access, and when it is complete.
#[derive(Clone, Copy)]
pub(super) struct Actor {
    /// The index in the cluster of the thread that issues it.
    pub thread: usize,
    pub step: usize,
    pub stamp: Stamp,
    /// Whether it reaches shared memory through the asynchronous proxy.
    pub by_proxy: bool,
    /// Whether it goes on after the thread has passed it.
    pub is_queued: bool,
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

impl Cluster<'_> {
    /// A lane making an access through one of its queues.
    #[inline]
    pub(super) fn actor(&mut self, warp: &Warp, lane: usize, queue: Queue) -> Actor {
        let thread = warp.thread(lane);
        let stamp = self.threads[thread].stamp(queue, || {
            self.next_agent += 1;
            self.next_agent - 1
        });
        Actor {
            thread,
            step: warp.step,
            stamp,
            by_proxy: queue == Queue::Stores,
            is_queued: queue != Queue::Own,
        }
    }

    /// The same for an access to that space that completes at once. No write may follow a read-only access.
    #[inline]
    pub(super) fn direct_actor(&mut self, warp: &Warp, lane: usize, space: Space) -> Actor {
        if space == Space::ReadOnly {
            return Actor {
                thread: warp.thread(lane),
                step: warp.step,
                stamp: Stamp::NEVER,
                by_proxy: false,
                is_queued: false,
            };
        }
        self.actor(warp, lane, Queue::Own)
    }

    /// Stops the run unless a place is a multiple of so many bytes, a power of two.
    #[inline]
    pub(super) fn check_alignment(&mut self, actor: &Actor, place: Place, alignment: u32) -> Outcome {
        if place.offset & i64::from(alignment - 1) == 0 {
            return Ok(());
        }
        let message = format!("the address is not a multiple of {alignment} bytes");
        Err(self.fail_at(Fault::Misaligned, actor, place, message))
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
        self.check_alignment(actor, place, bytes)?;
        self.touch(actor, place, bytes, deed)
    }

    /// Makes an access within one chunk, and gives what the bytes held.
    pub(super) fn touch(&mut self, actor: &Actor, place: Place, bytes: u32, deed: Deed) -> Outcome<u128> {
        let first = (place.offset as u64 % CHUNK) as u32;
        let (effect, needed) = match deed {
            Deed::Read(used) => (Effect::Read, used << first),
            Deed::Write(_) => (Effect::Write, 0),
            Deed::Add(_) => (Effect::Atomic, u16::MAX),
        };
        let record = self.record(actor, place, Chunk::span(first, bytes), effect);
        let launch = self.memory.launch;
        let region = match place.home {
            Home::Global(window) => self.memory.region(window),
            Home::Shared(rank) => self.blocks.get_mut(rank).map(|block| &mut *block.shared),
        };
        let fits = |region: &&mut Region| {
            place.offset >= 0 && place.offset as u64 + u64::from(bytes) <= region.bytes
        };
        let Some(region) = region.filter(fits) else { return Err(self.out_of_bounds(actor, place, bytes)) };
        if effect != Effect::Read && region.is_protected {
            return Err(self.fail_at(Fault::OutOfBounds, actor, place, "an input is written".into()));
        }

        let chunk = region.chunk(place.offset as u64);
        let (held, unset) = (chunk.get(first, bytes), record.bytes & needed & !chunk.initialised);
        match deed {
            Deed::Read(_) => {}
            Deed::Write(value) => chunk.set(first, bytes, value),
            Deed::Add(value) => chunk.set(first, bytes, held + u128::from(value)),
        }
        if let Some(conflict) = chunk.history.add(launch, record, &self.threads[actor.thread]) {
            self.report_conflict(&record, place, &conflict)?;
        } else if unset != 0 {
            let events = [(record, byte_of(place, unset))];
            self.report(Fault::Uninitialised, &events, "nothing has written the bytes that are read")?;
        }
        match place.home {
            Home::Global(window) if self.grid.is_dependent => self.check_dependent(record, place, window)?,
            Home::Shared(rank) if actor.is_queued || rank != self.rank_of(actor.thread) => {
                self.visit(record, place, rank)?;
            }
            _ => {}
        }
        Ok(held)
    }

    #[inline]
    pub(super) fn record(&self, actor: &Actor, place: Place, bytes: u16, effect: Effect) -> Record {
        Record {
            cluster: self.first_block,
            stamp: actor.stamp,
            step: actor.step as u32,
            thread: actor.thread as u16,
            bytes,
            effect,
            by_proxy: actor.by_proxy && matches!(place.home, Home::Shared(_)),
        }
    }

    #[inline]
    pub(super) fn rank_of(&self, thread: usize) -> usize {
        if self.blocks.len() == 1 { 0 } else { thread / self.grid.code.kernel.threads as usize }
    }

    #[cold]
    fn report_conflict(&mut self, record: &Record, place: Place, conflict: &Conflict) -> Outcome {
        let earlier = conflict.earlier;
        let are_final =
            [&earlier, record].iter().all(|it| (it.effect, it.stamp) == (Effect::Write, Stamp::NEVER));
        let (fault, message) = if are_final {
            (Fault::Collision, "the address map sends two elements to this place")
        } else if conflict.lacks_only_fence {
            (Fault::MissingFence, "no proxy fence lies between a thread's access and an asynchronous one")
        } else if earlier.cluster != record.cluster {
            (Fault::Race, "nothing orders these accesses by different blocks")
        } else if self.is_asynchronous(earlier.step) {
            (Fault::InFlight, "memory is used while an asynchronous operation may still be using it")
        } else if earlier.stamp == Stamp::NEVER || record.stamp == Stamp::NEVER {
            (Fault::Race, "the kernel writes memory that it also reads as read-only")
        } else {
            (Fault::Race, "nothing orders these accesses")
        };
        let place = byte_of(place, earlier.bytes & record.bytes);
        self.report(fault, &[(earlier, place), (*record, place)], message)
    }

    /// Where a bound buffer lies.
    fn home_of(&self, buffer: Buffer) -> Option<Home> {
        let Buffer::Bound(index) = buffer else { return None };
        self.grid.setup.buffers.get(index).map(|&address| Home::Global(Memory::split(address).0))
    }

    fn check_dependent(&mut self, record: Record, place: Place, window: usize) -> Outcome {
        let is_here = |&buffer: &Buffer| self.home_of(buffer) == Some(Home::Global(window));
        if self.threads[usize::from(record.thread)].knows(Stamp::EARLIER_KERNELS)
            || (record.effect == Effect::Read && self.grid.launch.settled.iter().any(is_here))
        {
            return Ok(());
        }
        self.report(
            Fault::Race,
            &[(record, place)],
            "the stream's earlier kernels may still be using this memory",
        )
    }

    /// Notes an access to a block's shared memory that is no part of that block's own threads' work.
    pub(super) fn visit(&mut self, record: Record, place: Place, rank: usize) -> Outcome {
        let (guests, agent) = (&mut self.blocks[rank].guests, record.stamp.agent as usize);
        if guests.len() <= agent {
            guests.resize(agent + 1, None);
        }
        guests[agent] = Some((record, place));
        if self.threads[usize::from(record.thread)].knows(Stamp::start_of(rank)) {
            return Ok(());
        }
        self.report(Fault::Race, &[(record, place)], "the block that owns this memory may not have started")
    }

    /// A block's shared memory goes to another block once its last thread has ended.
    pub(super) fn check_guests_left(&mut self) -> Outcome {
        let threads = self.grid.code.kernel.threads as usize;
        for rank in 0..self.blocks.len() {
            let mut end = Clock::default();
            order::release(self.threads[rank * threads..][..threads].iter_mut(), &mut end);
            for guest in std::mem::take(&mut self.blocks[rank].guests).into_iter().flatten() {
                if !end.knows(guest.0.stamp) {
                    self.report(Fault::InFlight, &[guest], "the block that owns this memory may end first")?;
                }
            }
        }
        Ok(())
    }

    /// The lanes that take part in an access, and each one's place. It counts as one request.
    pub(super) fn request<'w>(
        &mut self,
        warp: &Warp<'w>,
        access: &Access,
    ) -> (Lanes, impl Fn(usize) -> Place + use<'w>) {
        let lanes = access.mask.map_or(warp.lanes, |mask| warp.holding(mask));
        let (row, rank, Access { space, offset, bytes, .. }) =
            (warp.row(access.address), warp.rank(), *access);
        let place =
            move |lane: usize| Place::new(space, row[lane].get().wrapping_add_signed(offset.into()), rank);
        self.count_request(warp, lanes, bytes, place);
        (lanes, place)
    }

    pub(super) fn load(&mut self, warp: &Warp, access: &Access) -> Outcome {
        let results = &warp.instruction().results;
        let is_used = |word: &ValueId| warp.code.is_used[word.index()];
        let used = results.iter().rev().fold(0, |used, word| used << 4 | if is_used(word) { 0xF } else { 0 });
        let (lanes, place) = self.request(warp, access);
        let rows = [0, 1, 2, 3].map(|index| results.get(index).map(|&word| warp.row(word)));
        for lane in warp.lanes.iter() {
            let mut bits = 0;
            if lanes.has(lane) {
                let actor = self.direct_actor(warp, lane, access.space);
                bits = self.touch_aligned(&actor, place(lane), access.bytes, Deed::Read(used))?;
            }
            for row in rows.iter().flatten() {
                row[lane].set((bits as u32).into());
                bits >>= 32;
            }
        }
        Ok(())
    }

    pub(super) fn store(&mut self, warp: &Warp, access: &Access, words: &[ValueId]) -> Outcome {
        let (lanes, place) = self.request(warp, access);
        lanes.iter().try_for_each(|lane| self.store_lane(warp, lane, place(lane), access.bytes, words))
    }

    fn store_lane(
        &mut self,
        warp: &Warp,
        lane: usize,
        place: Place,
        bytes: u32,
        words: &[ValueId],
    ) -> Outcome {
        let mut actor = self.actor(warp, lane, Queue::Own);
        if self.grid.launch.written_once.and_then(|buffer| self.home_of(buffer)) == Some(place.home) {
            // Nothing counts as coming after such a store, so any other to its bytes conflicts with it.
            actor.stamp = Stamp::NEVER;
        }
        self.touch_aligned(&actor, place, bytes, Deed::Write(warp.words(words, lane))).map(drop)
    }

    pub(super) fn atomic_add(&mut self, warp: &Warp, access: &Access, value: ValueId) -> Outcome {
        let (lanes, place) = self.request(warp, access);
        for lane in lanes.iter() {
            let actor = self.actor(warp, lane, Queue::Own);
            let held = self.touch_aligned(&actor, place(lane), 4, Deed::Add(warp.get(value, lane) as u32))?;
            warp.result(0)[lane].set(held as u64);
        }
        Ok(())
    }

    pub(super) fn buffer_store(
        &mut self,
        warp: &Warp,
        [base, size, offset]: [ValueId; 3],
        bytes: u32,
        words: &[ValueId],
    ) -> Outcome {
        let base = self.uniform(&[*warp], base, "the buffer's base")?;
        let size = self.uniform(&[*warp], size, "the buffer's size")?;
        let lanes = warp.lanes.filter(|lane| warp.get(offset, lane) + u64::from(bytes) <= size);
        let place = |lane| Place::new(Space::Global, base.wrapping_add(warp.get(offset, lane)), 0);
        self.count_request(warp, lanes, bytes, place);
        lanes.iter().try_for_each(|lane| self.store_lane(warp, lane, place(lane), bytes, words))
    }

    /// The place of each line of so many matrices. A line's access counts as that of the lane that names it.
    fn lines(&mut self, warp: &Warp, address: ValueId, offset: i32, matrices: usize) -> Vec<Place> {
        let naming = Warp { lanes: Lanes::all(8 * matrices), ..*warp };
        let access = Access { space: Space::Shared, address, offset, bytes: 16, mask: None };
        let (lanes, place) = self.request(&naming, &access);
        lanes.iter().map(place).collect()
    }

    pub(super) fn load_matrices(
        &mut self,
        warp: &Warp,
        address: ValueId,
        offset: i32,
        transposed: bool,
    ) -> Outcome {
        let results = &warp.instruction().results;
        if self.grid.target.isa == (Isa::Ptx { sm: 75 }) {
            // Turing needs a valid address even from the lanes that name no line.
            for lane in 8 * results.len()..warp.size {
                let place =
                    Place::new(Space::Shared, warp.get(address, lane).wrapping_add_signed(offset.into()), 0);
                if !(0..=self.blocks[0].shared.bytes as i64 - 16).contains(&place.offset) {
                    let actor = self.actor(warp, lane, Queue::Own);
                    return Err(self.out_of_bounds(&actor, place, 16));
                }
            }
        }
        let mut lines = [[[0; 2]; 8]; 32];
        for (lane, place) in self.lines(warp, address, offset, results.len()).into_iter().enumerate() {
            let actor = self.actor(warp, lane, Queue::Own);
            let used = if warp.code.is_used[results[lane / 8].index()] { u16::MAX } else { 0 };
            let bytes = self.touch_aligned(&actor, place, 16, Deed::Read(used))?.to_le_bytes();
            lines[lane].as_flattened_mut().copy_from_slice(&bytes);
        }
        for (lines, &result) in lines.chunks(8).zip(results) {
            for (lane, cell) in warp.row(result).iter().enumerate() {
                let half = |(line, half): (usize, usize)| u64::from(u16::from_le_bytes(lines[line][half]));
                let [low, high] = halves(lane, transposed);
                cell.set(half(low) | half(high) << 16);
            }
        }
        Ok(())
    }

    pub(super) fn store_matrices(
        &mut self,
        warp: &Warp,
        address: ValueId,
        offset: i32,
        transposed: bool,
        words: &[ValueId],
    ) -> Outcome {
        let mut lines = [0; 32];
        for (lines, &word) in lines.chunks_mut(8).zip(words) {
            for (lane, cell) in warp.row(word).iter().enumerate() {
                for ((line, half), shift) in halves(lane, transposed).into_iter().zip([0, 16]) {
                    lines[line] |= u128::from((cell.get() >> shift) as u16) << (16 * half);
                }
            }
        }
        for (lane, place) in self.lines(warp, address, offset, words.len()).into_iter().enumerate() {
            let actor = self.actor(warp, lane, Queue::Own);
            self.touch_aligned(&actor, place, 16, Deed::Write(lines[lane]))?;
        }
        Ok(())
    }
}

/// The line, and the half within it, of each half of a lane's word of an 8 by 8 matrix.
#[inline]
fn halves(lane: usize, transposed: bool) -> [(usize, usize); 2] {
    let (group, first) = (lane / 4, 2 * (lane % 4));
    if transposed { [(first, group), (first + 1, group)] } else { [(group, first), (group, first + 1)] }
}

/// The first of some bytes of a place's chunk.
fn byte_of(place: Place, bytes: u16) -> Place {
    Place { offset: (place.offset & -(CHUNK as i64)) + i64::from(bytes.trailing_zeros()), ..place }
}
