//! The accesses to one chunk of memory that a later access could still race with.

use std::cmp::Reverse;

use super::order::{Clock, Stamp, ThreadClock};
use super::warp::Site;

/// What an access does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessKind {
    Read,
    Write,
    Atomic,
}

/// One access.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub site: Site,
    pub stamp: Stamp,
    /// A bit for each byte of the chunk.
    pub bytes: u16,
    pub kind: AccessKind,
    /// Whether it reaches shared memory through the asynchronous proxy, as tensor copies and descriptors do.
    pub by_proxy: bool,
}

/// What a thread has learnt of an earlier cluster by awaiting its signal.
pub(super) struct Acquired {
    /// That cluster's first block, and all that came before the signal in it.
    pub first_block: u32,
    pub released: Clock,
    /// The wait.
    pub at: Stamp,
}

/// An earlier access that a new one is not ordered after.
pub(super) struct Conflict {
    pub earlier: Record,
    /// Whether a proxy fence is all that is missing.
    pub lacks_only_fence: bool,
}

#[derive(Clone)]
pub(super) struct History {
    /// The launch that made the records. Those of an earlier one are dropped when they are next met.
    launch: u32,
    /// How many records, at the front, are not reads. A read need look no further.
    writes: u32,
    records: Vec<Record>,
}

impl History {
    pub(super) const EMPTY: Self = Self { launch: 0, writes: 0, records: Vec::new() };
    /// Below this length, reads are not worth thinning out.
    const SHORT: usize = 16;

    pub(super) fn clear(&mut self) {
        self.writes = 0;
        self.records.clear();
    }

    /// Adds the access `new`, by a thread at `thread_clock` in a cluster that has `acquired` those signals. It gives an
    /// earlier access of this `launch` that conflicts with it, if there is one.
    #[inline]
    pub(super) fn add(
        &mut self,
        launch: u32,
        new: Record,
        thread_clock: &ThreadClock,
        acquired: &[Acquired],
    ) -> Option<Conflict> {
        if self.launch != launch {
            self.launch = launch;
            self.clear();
        }
        let rivals =
            if new.kind == AccessKind::Read { &self.records[..self.writes as usize] } else { &self.records };
        let is_handed_over = |old: &Record| {
            let orders = |it: &Acquired| {
                it.first_block == old.site.first_block
                    && it.released.knows(old.stamp)
                    && thread_clock.knows(it.at)
            };
            new.kind == AccessKind::Read && new.stamp != Stamp::NEVER && acquired.iter().any(orders)
        };
        let conflict =
            rivals.iter().find_map(|old| conflict(old, &new, thread_clock).filter(|_| !is_handed_over(old)));
        match new.kind {
            AccessKind::Read => self.add_read(new),
            AccessKind::Write => self.add_write(new),
            AccessKind::Atomic => self.add_atomic(new),
        }
        conflict
    }

    #[inline]
    fn add_read(&mut self, new: Record) {
        let reads = &mut self.records[self.writes as usize..];
        // Whatever would race with the new read also races with one that nothing can come after.
        if reads.first().is_some_and(|old| is_out_of_reach(old, &new) && new.bytes & !old.bytes == 0) {
            return;
        }
        if let Some(last) = reads.last_mut()
            && last.stamp == new.stamp
            && (last.site.step(), last.site.first_block) == (new.site.step(), new.site.first_block)
        {
            last.bytes |= new.bytes;
            return;
        }
        if self.records.len() == self.records.capacity() && self.records.len() >= Self::SHORT {
            self.thin_out(&new);
        }
        self.records.push(new);
    }

    /// Drops the reads that others stand for. One that is out of reach stands for any of its bytes, and an agent's
    /// later one for that agent's earlier ones, since whatever follows the later follows those too.
    fn thin_out(&mut self, new: &Record) {
        let mut reads = self.records.split_off(self.writes as usize);
        let owner = |read: &Record| (!is_out_of_reach(read, new)).then_some(read.stamp.agent);
        reads.sort_unstable_by_key(|read| (owner(read), Reverse(read.stamp.epoch)));
        let mut out_of_reach = 0;
        for owned in reads.chunk_by(|a, b| owner(a) == owner(b)) {
            let mut covered = out_of_reach;
            for read in owned {
                if read.bytes & !covered != 0 {
                    covered |= read.bytes;
                    self.records.push(*read);
                }
            }
            if owner(&owned[0]).is_none() {
                out_of_reach = covered;
            }
        }
        // Room for as many again keeps the cost of sorting in proportion to the reads.
        self.records.reserve(self.records.len());
    }

    /// Whatever is ordered after this write is ordered after the accesses that it was checked against.
    fn add_write(&mut self, new: Record) {
        if new.bytes == u16::MAX {
            self.records.clear();
        }
        self.records.retain_mut(|old| {
            old.bytes &= !new.bytes;
            old.bytes != 0
        });
        self.insert_write(new);
    }

    /// Atomics do not order each other, so one replaces only its own agent's.
    fn add_atomic(&mut self, new: Record) {
        let is_alike = |old: &Record| (old.kind, old.bytes) == (new.kind, new.bytes);
        if !self.records.iter().any(|old| is_alike(old) && is_out_of_reach(old, &new)) {
            self.records.retain(|old| !is_alike(old) || old.stamp.agent != new.stamp.agent);
            self.insert_write(new);
        }
    }

    fn insert_write(&mut self, new: Record) {
        self.records.insert(0, new);
        self.writes = self.records.partition_point(|record| record.kind != AccessKind::Read) as u32;
    }
}

/// Whether no write from the new access on can be ordered after the old one. Signals order only another cluster's
/// reads.
#[inline]
fn is_out_of_reach(old: &Record, new: &Record) -> bool {
    old.site.first_block != new.site.first_block || old.stamp == Stamp::NEVER
}

#[inline]
fn conflict(old: &Record, new: &Record, thread_clock: &ThreadClock) -> Option<Conflict> {
    if old.bytes & new.bytes == 0 || (old.kind == AccessKind::Atomic && new.kind == AccessKind::Atomic) {
        return None;
    }
    // A read-only load may be served by a cache that no write reaches, or be hoisted above any barrier.
    let is_read_only = new.kind == AccessKind::Read && new.stamp == Stamp::NEVER;
    let is_ordered = !is_read_only && !is_out_of_reach(old, new) && thread_clock.knows(old.stamp);
    // Reads need the fence too: on an H100 an arrival can overtake them, and let a tensor load spoil their data.
    let crosses_proxies = new.by_proxy && !old.by_proxy;
    let is_safe = is_ordered && (!crosses_proxies || thread_clock.knows_fenced(old.stamp));
    (!is_safe).then_some(Conflict { earlier: *old, lacks_only_fence: is_ordered })
}
