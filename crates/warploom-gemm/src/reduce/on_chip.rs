//! The split-K reduction through shared memory, within a block or a cluster.
//!
//! The warps that hold slices of one epilogue subtile are *peers*, and own the subtiles in turn. Each peer sends every
//! subtile to its owner's buffer. The owner adds them in the peers' order, so the bits do not depend on who came first.

use warploom_core::DType;
use warploom_kernel::{Barrier, Space, Target, Type, Value};

use crate::math::gcd;
use crate::mma::Warp;
use crate::plan::Plan;
use crate::stage::Consumers;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReduceSpec {
    /// The slices of K in a block, the blocks of a cluster that split K, and the product of the two.
    slices: u32,
    blocks: u32,
    peers: u32,
    /// The warps that take one slice of a block.
    warps: u32,
    /// A warp's subtiles, and a lane's accumulators in each.
    subtiles: u32,
    per_lane: u32,
    dtype: DType,
    consumers: Consumers,
    /// Whether the buffer lies over the stages, and whether the next tile may reach it without another barrier.
    aliases_stages: bool,
    is_reused: bool,
    /// The shared memory in which a block receives its peers' accumulators.
    pub bytes: u32,
}

impl ReduceSpec {
    /// For warps with `subtiles` subtiles, in each of which a lane holds `per_lane` accumulators of `dtype`.
    pub(crate) fn new(plan: &Plan, target: &Target, subtiles: u32, per_lane: u32, dtype: DType) -> Self {
        let ([tall, wide, slices], peers) = (plan.warps, super::peers(plan));
        let received = if peers > 1 { subtiles.div_ceil(peers) * slices * peers * tall * wide } else { 0 };
        Self {
            slices,
            blocks: plan.cluster_split(),
            peers,
            warps: tall * wide,
            subtiles,
            per_lane,
            dtype,
            consumers: Consumers::of(plan, target),
            aliases_stages: plan.alias,
            is_reused: plan.persistent && plan.is_warp_specialized(),
            bytes: received.saturating_mul(per_lane * target.hardware.warp_size * dtype.bytes()).min(1 << 29),
        }
    }

    /// In a cluster, one mbarrier says that this block's buffer is full, and one that every block's is free.
    pub(crate) fn mbarriers(&self) -> u32 {
        2 * u32::from(self.blocks > 1)
    }

    fn words(&self) -> u32 {
        self.per_lane * self.dtype.bytes() / 4
    }

    fn vector_words(&self) -> u32 {
        gcd(self.words(), 4)
    }
}

/// A block's part in the reduction.
#[derive(Clone, Copy)]
pub(crate) struct Reducer<'k> {
    pub spec: ReduceSpec,
    /// The block's rank in its cluster.
    pub rank: Value<'k>,
    /// The address of the epilogue's shared memory, and the offset of the buffer in it.
    pub buffer: (Value<'k>, u32),
    /// The first of the spec's mbarriers.
    pub full: Barrier<'k>,
}

impl<'k> Reducer<'k> {
    /// Initialises a cluster's mbarriers. Every thread of the block runs this first.
    pub(crate) fn init(&self) {
        let (k, blocks) = (self.rank.builder(), self.spec.blocks);
        if blocks == 1 {
            return;
        }
        k.when(k.thread().eq(0), || {
            self.full.init(1);
            self.full.nth(1).init(blocks);
            k.fence_barrier_init();
        });
        k.cluster_arrive_relaxed();
    }

    /// The part of `warp`, unless that already holds full accumulators.
    pub(crate) fn for_warp(&self, warp: Warp<'k>) -> Option<WarpReducer<'k>> {
        let Self { spec, rank, buffer: (memory, offset), full } = *self;
        (spec.peers > 1).then(|| {
            let peer = rank % spec.blocks * spec.slices + warp.k_slice;
            WarpReducer { spec, warp, peer, buffer: memory + offset, full, free: full.nth(1) }
        })
    }
}

pub(crate) struct WarpReducer<'k> {
    spec: ReduceSpec,
    warp: Warp<'k>,
    peer: Value<'k>,
    buffer: Value<'k>,
    full: Barrier<'k>,
    free: Barrier<'k>,
}

impl<'k> WarpReducer<'k> {
    /// The first subtile that this warp owns, if there are that many.
    pub(crate) fn first_subtile(&self) -> Value<'k> {
        self.peer
    }

    /// Sends the `partial` accumulators of each subtile to its owner. Then, for each subtile that this warp owns,
    /// calls `finish` with its number among those, its index, and its full accumulators.
    pub(crate) fn reduce(
        &self,
        partial: impl Fn(u32) -> Vec<Value<'k>>,
        finish: impl Fn(u32, Value<'k>, Vec<Value<'k>>),
    ) {
        let (k, spec @ ReduceSpec { slices, blocks, peers, subtiles, consumers, .. }) =
            (self.warp.k, self.spec);
        if blocks > 1 {
            // Not at the start: a block of a grouped product may find no tile, and then receives nothing.
            k.when(k.thread().eq(0), || self.full.arrive_expecting(self.received_bytes()));
            k.cluster_wait();
            if spec.aliases_stages {
                // A buffer lies over the stages, which its block has finished with only now.
                k.when(k.thread().lt(blocks), || self.free.in_block(k.thread()).arrive());
                self.free.wait(0);
            }
        }
        for subtile in 0..subtiles {
            let (number, owner) = (subtile / peers, subtile % peers);
            let words: Vec<_> = partial(subtile).into_iter().flat_map(Value::to_words).collect();
            let addresses = self.vectors(k.constant(Type::U32, number * slices + owner % slices), self.peer);
            for (address, vector) in addresses.into_iter().zip(words.chunks(spec.vector_words() as usize)) {
                match (blocks, owner / slices) {
                    (1, _) => k.store_words(Space::Shared, address, 4 * spec.vector_words(), vector, true),
                    (_, rank) => k.store_async(k.in_block(address, rank), vector, self.full.in_block(rank)),
                }
            }
        }
        if blocks > 1 {
            self.full.wait_for_peers(0)
        } else {
            consumers.barrier(k)
        }
        for number in 0..subtiles.div_ceil(peers) {
            let (subtile, all_own_one) = (self.peer + number * peers, (number + 1) * peers <= subtiles);
            let is_owned = if all_own_one { k.constant(Type::Bool, true) } else { subtile.lt(subtiles) };
            k.when(is_owned, || finish(number, subtile, self.add_up(self.warp.k_slice + number * slices)));
        }
        if spec.is_reused {
            // The next tile's accumulators overwrite these.
            consumers.barrier(k);
        }
    }

    /// The bytes of the subtiles that the block owns, from all peers. Only its first warp, its first peer, calls this.
    fn received_bytes(&self) -> Value<'k> {
        let ReduceSpec { slices, peers, subtiles, bytes, .. } = self.spec;
        let extra = (self.peer + slices).min(subtiles % peers).max(self.peer) - self.peer;
        (extra + subtiles / peers * slices) * (bytes / (subtiles.div_ceil(peers) * slices))
    }

    /// The addresses of this lane's vectors from `peer`, for number `slot` of the subtiles that a block owns.
    fn vectors(&self, slot: Value<'k>, peer: Value<'k>) -> Vec<Value<'k>> {
        let (spec, lanes, bytes) = (self.spec, self.warp.k.warp_size(), 4 * self.spec.vector_words());
        let warp = (slot * spec.peers + peer) * spec.warps + self.warp.in_slice;
        let first = self.buffer + warp * (4 * spec.words() * lanes) + self.warp.k.lane() * bytes;
        (0..spec.words() / spec.vector_words()).map(|vector| first + vector * lanes * bytes).collect()
    }

    fn add_up(&self, slot: Value<'k>) -> Vec<Value<'k>> {
        let (k, spec) = (self.warp.k, self.spec);
        let from = |peer: u32| {
            let load = |address| k.load_words(Space::Shared, address, 4 * spec.vector_words(), true);
            let words: Vec<_> =
                self.vectors(slot, k.constant(Type::U32, peer)).into_iter().flat_map(load).collect();
            k.unpack(spec.dtype, &words, spec.per_lane)
        };
        (1..spec.peers)
            .fold(from(0), |all, peer| all.into_iter().zip(from(peer)).map(|(a, b)| a + b).collect())
    }
}
