//! A vote among a consumer's threads.

use warploom_kernel::{Builder, Space, Type, Value, Variable};

use super::Consumers;
use crate::plan::Plan;

/// A vote through shared memory. It is double-buffered, since a warp can be one vote ahead of the others.
pub(crate) struct Vote<'k> {
    k: &'k Builder,
    consumers: Consumers,
    warps: u32,
    memory: Value<'k>,
    set: Variable<'k>,
}

impl<'k> Vote<'k> {
    /// The shared memory that the consumer of `plan` needs to vote.
    pub(crate) fn bytes(plan: &Plan) -> u32 {
        2 * 4 * plan.consumer_warps()
    }

    /// The vote of the block's one consumer under `plan`, in the [bytes](Self::bytes) at `memory`.
    pub(crate) fn new(plan: &Plan, memory: Value<'k>) -> Self {
        let (k, warps) = (memory.builder(), plan.consumer_warps());
        Self { k, consumers: Consumers::of(plan, k.target()), warps, memory, set: k.variable(Type::U32, 0) }
    }

    /// Whether `condition` holds in any of the consumer's threads. All of them call it together.
    pub(crate) fn any(&self, condition: Value<'k>) -> Value<'k> {
        let (k, words) = (self.k, self.memory + self.set.get());
        let bits = (0..k.warp_size().ilog2()).map(|place| 1_u32 << place);
        let in_warp = bits.fold(condition.to(Type::U32), |any, bit| any | k.shuffle(any, k.lane() ^ bit));
        k.store_words(Space::Shared, words + k.warp() * 4, 4, &[in_warp], k.lane().eq(0));
        self.consumers.barrier(k);
        self.set.set(-self.set.get() + 4 * self.warps);
        let of_warp = |warp: u32| k.load_words(Space::Shared, words + 4 * warp, 4, true)[0];
        (1..self.warps).fold(of_warp(0), |any, warp| any | of_warp(warp)).ne(0)
    }
}
