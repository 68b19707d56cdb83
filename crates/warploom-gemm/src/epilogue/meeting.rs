//! Where the partial sums of a block's teams, and of a cluster's blocks, meet.
//!
//! The warps that hold one chunk are its *parties*, and own the chunks in turn. Each party sends every chunk to its
//! owner's inbox. The owner adds them in the parties' order, so the bits do not depend on who came first.

use warploom_kernel::{Barrier, Builder, Space, Type, Value};

use super::crew_barrier;
use crate::design::Design;
use crate::kernel::Context;
use crate::product::Seat;
use crate::tile::gcd;

pub(crate) struct Meeting<'k> {
    k: &'k Builder,
    design: &'k Design,
    seat: Seat<'k>,
    party: Value<'k>,
    inbox: Value<'k>,
    /// In a cluster: that this block's inbox is full, and that every block's is free.
    full: Barrier<'k>,
    free: Barrier<'k>,
}

impl<'k> Meeting<'k> {
    /// Starts a cluster's barriers. Every thread of the block runs this first.
    pub(crate) fn prepare(context: &Context<'k>) {
        let Context { k, design, shared, .. } = *context;
        let (plan, outlet, teams) = (&design.plan, &design.outlet, design.plan.warps[2]);
        if plan.cluster_split() == 1 {
            return;
        }
        k.when(k.thread().eq(0), || {
            let before = context.cluster.rank * teams;
            let extra = (before + teams).min(outlet.chunks % outlet.parties).max(before) - before;
            let bytes_a_chunk = outlet.inbox_bytes / (outlet.chunks.div_ceil(outlet.parties) * teams);
            shared.meeting_barriers.init(1);
            shared.meeting_barriers.nth(1).init(plan.split);
            shared
                .meeting_barriers
                .arrive_expecting((extra + outlet.chunks / outlet.parties * teams) * bytes_a_chunk);
            k.fence_barrier_init();
        });
        k.cluster_arrive_relaxed();
    }

    pub(super) fn new(context: &Context<'k>, seat: Seat<'k>) -> Option<Self> {
        let Context { k, design, shared, .. } = *context;
        let (outlet, full) = (&design.outlet, shared.meeting_barriers);
        let party = context.cluster.rank % design.plan.cluster_split() * design.plan.warps[2] + seat.team;
        let inbox = shared.epilogue + (outlet.bytes() - outlet.inbox_bytes);
        (outlet.parties > 1).then_some(Self { k, design, seat, party, inbox, full, free: full.nth(1) })
    }

    /// Sends each chunk's `partial` sums. Then calls `finish` with the turn, the index and the full sums of each
    /// chunk that this warp owns.
    pub(super) fn gather(
        &self,
        partial: impl Fn(u32) -> Vec<Value<'k>>,
        finish: impl Fn(u32, Value<'k>, Vec<Value<'k>>),
    ) {
        let (k, plan, outlet) = (self.k, &self.design.plan, &self.design.outlet);
        let (teams, in_cluster) = (plan.warps[2], plan.cluster_split() > 1);
        if in_cluster {
            k.cluster_wait();
            if plan.alias {
                // An inbox lies over the stages, which its block has finished with only now.
                k.when(k.thread().lt(plan.split), || self.free.in_block(k.thread()).arrive());
                self.free.wait(0);
            }
        }
        for chunk in 0..outlet.chunks {
            let (turn, owner) = (chunk / outlet.parties, chunk % outlet.parties);
            let words: Vec<_> = partial(chunk).into_iter().flat_map(Value::to_words).collect();
            let addresses = self.vectors(k.constant(Type::U32, turn * teams + owner % teams), self.party);
            for (address, vector) in addresses.into_iter().zip(words.chunks(self.vector_words() as usize)) {
                match in_cluster {
                    true => k.store_async(
                        k.in_block(address, owner / teams),
                        vector,
                        self.full.in_block(owner / teams),
                    ),
                    false => k.store_words(Space::Shared, address, 4 * self.vector_words(), vector, true),
                }
            }
        }
        if in_cluster {
            self.full.wait_for_peers(0)
        } else {
            crew_barrier(k, self.design)
        }
        for turn in 0..outlet.chunks.div_ceil(outlet.parties) {
            let chunk = self.party + turn * outlet.parties;
            let owned = if (turn + 1) * outlet.parties <= outlet.chunks {
                k.constant(Type::Bool, true)
            } else {
                chunk.lt(outlet.chunks)
            };
            k.when(owned, || finish(turn, chunk, self.add_up(self.seat.team + turn * teams)));
        }
        if plan.persistent && plan.has_roles() {
            // The next tile's partial sums overwrite these.
            crew_barrier(k, self.design);
        }
    }

    /// A lane's sums in one chunk.
    fn sums(&self) -> u32 {
        self.design.outlet.halves * self.design.outlet.layout.slot_count()
    }

    fn words(&self) -> u32 {
        self.sums() * self.design.job.sum_type().bytes() / 4
    }

    fn vector_words(&self) -> u32 {
        gcd(self.words(), 4)
    }

    /// Where this lane's vectors from one party lie, for one of the chunks that a block owns.
    fn vectors(&self, slot: Value<'k>, party: Value<'k>) -> Vec<Value<'k>> {
        let ([tall, wide, _], lanes, bytes) =
            (self.design.plan.warps, self.k.target().hardware.warp_size, 4 * self.vector_words());
        let warp = (slot * self.design.outlet.parties + party) * (tall * wide) + self.seat.member;
        let first = self.inbox + warp * (4 * self.words() * lanes) + self.k.lane() * bytes;
        (0..self.words() / self.vector_words()).map(|vector| first + vector * lanes * bytes).collect()
    }

    fn add_up(&self, slot: Value<'k>) -> Vec<Value<'k>> {
        let (k, outlet) = (self.k, &self.design.outlet);
        let from = |party: u32| {
            let load = |address| k.load_words(Space::Shared, address, 4 * self.vector_words(), true);
            let words: Vec<_> =
                self.vectors(slot, k.constant(Type::U32, party)).into_iter().flat_map(load).collect();
            k.unpack(self.design.job.sum_type(), &words, self.sums())
        };
        (1..outlet.parties)
            .fold(from(0), |sums, party| sums.into_iter().zip(from(party)).map(|(a, b)| a + b).collect())
    }
}
