//! How a block shares out its 16 named barriers. Number 0 is the barrier of the whole block.

use warploom_kernel::{Builder, Target};

use crate::plan::Plan;

/// The first barrier of a ring that threads fill. Each stage has two.
pub(super) const RING_BARRIERS: u32 = 1;
/// The most stages that such a ring can have.
pub(super) const MOST_NAMED_STAGES: u32 = (CONSUMER_BARRIER - RING_BARRIERS) / 2;
/// The barrier of all of a consumer's warps.
const CONSUMER_BARRIER: u32 = 13;
/// The first of the two barriers that order warpgroups at the matrix unit, for ping-pong or for a stagger.
pub(crate) const TURN_BARRIERS: u32 = 14;

/// Waits for the `warps` of this warp's warpgroup, in a kernel whose ring TMA fills and so has no named barriers.
#[track_caller]
pub(crate) fn warpgroup_barrier(k: &Builder, warps: u32) {
    k.named_barrier(k.warp() / warps + RING_BARRIERS, warps * k.warp_size());
}

/// The warps that multiply one tile, as something to synchronise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Consumers {
    /// Their threads, if the block has producer warps too.
    threads: Option<u32>,
}

impl Consumers {
    pub(crate) fn of(plan: &Plan, target: &Target) -> Self {
        let threads = plan.consumer_warps().saturating_mul(target.hardware.warp_size);
        Self { threads: plan.is_warp_specialized().then_some(threads) }
    }

    /// Waits for all of the consumer's warps.
    #[track_caller]
    pub(crate) fn barrier(self, k: &Builder) {
        match self.threads {
            Some(threads) => k.named_barrier(CONSUMER_BARRIER, threads),
            None => k.barrier(),
        }
    }
}
