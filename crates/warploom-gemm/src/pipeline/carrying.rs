//! The consumer's K loop for synchronous atoms, which reads each stage's first fragments under the last multiplies of the
//! stage before.
//!
//! A consumer's warps come to the end of a stage at about the same time. Were all to wait there for the next stage and
//! then for its first fragments, nothing would keep the matrix unit busy.

use super::ConsumerLoop;
use super::inner::{Carried, InnerLoop};
use crate::mma::MmaSpec;
use crate::plan::{Loading, Plan, Schedule};
use crate::schedule::Work;

/// Whether `plan` takes this loop with `mma`: its warps read fragments ahead, and do nothing else between their steps.
pub(super) fn suits(plan: &Plan, mma: &MmaSpec) -> bool {
    let only_multiplies = !(mma.dequantizes || mma.promotes || plan.pingpong || plan.defer);
    plan.loader == Loading::Tma
        && plan.schedule == Schedule::Prefetch
        && mma.atom().is_some()
        && only_multiplies
}

impl<'k> ConsumerLoop<'_, 'k> {
    /// Multiplies the K range of `work`, and releases each of its stages that may be filled again.
    pub(super) fn carrying(&self, work: &Work<'k>) {
        let Self { k, spec, ring, mma, .. } = *self;
        let inner = InnerLoop { k, mma, schedule: spec.schedule };
        let leave_stage = || {
            self.release(ring.current().index, 0);
            ring.advance();
        };
        let carried = Carried::new(k, inner.load(ring.wait().offset, 0));
        k.for_range(1, work.k_steps, |_| {
            let next_stage = |multiply_half: &mut dyn FnMut()| {
                multiply_half();
                leave_stage();
                ring.wait().offset
            };
            inner.run_carried(ring.current().offset, &carried, |_| {}, next_stage);
        });
        inner.multiply(&inner.all_but_last(ring.current().offset, carried.get(), |_| {}));
        if spec.awaits_last_stage {
            leave_stage();
        }
    }
}
