//! Letting a consumer's first warpgroup end each tile a few steps before the others.
//!
//! Warpgroups that take turns at the matrix unit all reach the epilogue together, and leave the unit idle. So the
//! others wait shortly before the end while the first takes the whole unit. Their last multiplies then hide its
//! epilogue, and its first of the next tile hide theirs.

use warploom_kernel::{Builder, Value};

use super::ConsumerLoop;
use crate::plan::Plan;
use crate::schedule::Work;
use crate::stage::TURN_BARRIERS;

/// The steps by which the first warpgroup of `plan` leads in any tile but a block's last. They are fewer than in the
/// last, since the next tile's loads need some of the ring.
pub(crate) fn lead_between_tiles(plan: &Plan) -> u32 {
    plan.lead.min(2).into()
}

#[derive(Clone, Copy)]
pub(super) struct Stagger<'k> {
    k: &'k Builder,
    threads: u32,
    /// Whether this warp leads, and else the step before which it waits. None waits before the first.
    leads: Value<'k>,
    waits_at: Value<'k>,
}

impl<'k> Stagger<'k> {
    /// The stagger of `consumer` in `work`, if its spec has a lead.
    pub(super) fn new(consumer: &ConsumerLoop<'_, 'k>, work: &Work<'k>) -> Option<Self> {
        let ConsumerLoop { k, spec, stages, scheduler, mma, .. } = *consumer;
        (spec.lead[0] > 0).then(|| {
            // With fewer steps than stages, the leader could end the next tile too before the others came to wait.
            let (applies, is_first) =
                (work.k_steps.ge(stages.count), mma.warp.index.lt(mma.spec.tile.warpgroup));
            let lead = scheduler
                .is_last(work)
                .select(k.argument(spec.lead[0]).named("last_lead"), k.argument(spec.lead[1]).named("lead"));
            let (leads, waits_at) =
                (applies & is_first, (applies & !is_first).select(work.k_steps - lead, 0));
            Self { k, threads: spec.threads, leads, waits_at }
        })
    }

    /// Holds the other warpgroups back if `step` is the one at which they wait.
    pub(super) fn before(&self, step: Value<'k>) {
        self.k.when(step.eq(self.waits_at), || self.k.named_barrier(TURN_BARRIERS, self.threads));
    }

    /// Lets the others go on, once the leader has started its last multiplies.
    pub(super) fn after_last(&self) {
        self.k.when(self.leads, || self.k.named_arrive(TURN_BARRIERS, self.threads));
    }
}
