//! The maximum of one `u32` from each thread, over part of a warp, over several warps, or over a cluster of blocks.

use warploom_core::DType;
use warploom_kernel::{Barrier, Builder, Capability, Space, Value};

/// The most words that a thread compares through shared memory at once.
const FAN: u32 = 16;

/// The maximum of `own` over each `sharers` consecutive threads of a block of `threads`. They may span several warps.
pub(super) fn largest_of(mut own: Value<'_>, sharers: u32, threads: u32) -> Value<'_> {
    let (k, mut distance) = (own.builder(), 1);
    while k.target().has(Capability::Shuffles) && distance < sharers.min(k.warp_size()) {
        own = own.max(k.shuffle(own, k.lane() ^ distance));
        distance *= 2;
    }
    while distance < sharers {
        let (all, count) = (k.shared("peaks", 4 * threads / distance, 16), (sharers / distance).min(FAN));
        k.store(
            Space::Shared,
            DType::U32,
            all + k.thread() / distance * 4,
            own,
            (k.thread() % distance).eq(0),
        );
        k.barrier();
        let first = all + k.thread() / (distance * count) * (4 * count);
        own = (0..count)
            .map(|other| k.load(Space::Shared, DType::U32, first + 4 * other, true))
            .fold(own, Value::max);
        distance *= count;
    }
    own
}

/// Finds the maximum over a cluster, once in a kernel. Each warp sends its own maximum to every block.
pub(super) struct ClusterPeak<'k> {
    blocks: u32,
    /// The warps in a block. The cluster has no more of them than a warp has lanes.
    warps: u32,
    /// A word for each warp of the cluster, and the mbarrier that counts their bytes.
    words: Value<'k>,
    full: Barrier<'k>,
}

impl<'k> ClusterPeak<'k> {
    /// Gives the kernel clusters of `blocks` blocks, each of `threads` threads. Every thread runs this first.
    pub(super) fn new(k: &'k Builder, blocks: u32, threads: u32) -> Self {
        k.set_cluster(blocks);
        let warps = threads / k.warp_size();
        let (words, full) =
            (k.shared("peaks", 4 * blocks * warps, 4), Barrier::at(k.shared("full", Barrier::BYTES, 8)));
        k.when(k.thread().eq(0), || {
            full.init(1);
            k.fence_barrier_init();
            full.arrive_expecting(4 * blocks * warps);
        });
        k.cluster_arrive_relaxed();
        Self { blocks, warps, words, full }
    }

    /// The largest `own` of all threads in the cluster.
    pub(super) fn largest(&self, own: Value<'k>) -> Value<'k> {
        let (k, &Self { blocks, warps, words, full }) = (own.builder(), self);
        let in_warp = |own| largest_of(own, k.warp_size(), k.warp_size());
        let (own, place) = (in_warp(own), k.block() % blocks * warps + k.thread() / k.warp_size());
        k.cluster_wait();
        k.when(k.lane().lt(blocks), || {
            k.store_async(k.in_block(words + place * 4, k.lane()), &[own], full.in_block(k.lane()));
        });
        full.wait_for_peers(0);
        in_warp(k.load(Space::Shared, DType::U32, words + k.lane().min(blocks * warps - 1) * 4, true))
    }
}
