//! A consumer's K loop in a warp-specialised kernel: wait for a stage, multiply it, release it.

use warploom_kernel::{Builder, Type, Value};

use super::inner::InnerLoop;
use super::stagger::Stagger;
use super::{KLoop, KLoopSpec};
use crate::epilogue::Deferred;
use crate::mma::Mma;
use crate::schedule::{Scheduler, Work};
use crate::stage::{Ring, StageLayout, TURN_BARRIERS};

/// The steps of K that hide the latency of the epilogue's first fetches.
const FETCH_LEAD: u32 = 2;

pub(crate) struct ConsumerLoop<'a, 'k> {
    pub k: &'k Builder,
    pub spec: &'k KLoopSpec,
    pub stages: &'k StageLayout,
    pub scheduler: &'a Scheduler<'k>,
    pub ring: &'a Ring<'k>,
    pub mma: &'a Mma<'k>,
    /// Which of the block's consumers this is.
    pub index: Value<'k>,
}

impl<'k> ConsumerLoop<'_, 'k> {
    /// The consumer's first act. Under ping-pong the second one skips the first's stages, and lets it start.
    pub(crate) fn open(&self) {
        self.ring.open();
        if self.spec.consumers > 1 {
            self.ring.skip(self.scheduler.k_steps_of(self.index));
            self.k.when(self.index.eq(1), || self.pass_turn());
        }
    }

    /// Multiplies the K range of `work`, running the tasks of any `deferred` store between its steps, and any `fetch`
    /// shortly before the last. Gives the index of the stage that multiplies are still reading, if any are; the caller
    /// must [release](Self::release) it.
    pub(crate) fn run(
        &self,
        work: &Work<'k>,
        deferred: Option<&Deferred<'_, 'k>>,
        fetch: Option<impl Fn()>,
    ) -> Option<Value<'k>> {
        match self.spec.kind {
            KLoop::Specialized => return self.overlapping(work, deferred, fetch),
            KLoop::Carrying => self.carrying(work),
            KLoop::Dequantizing => return self.dequantizing(work, deferred),
            KLoop::Rounded => self.with_rounded_activations(work),
            KLoop::Promoting => self.promoting(work),
            KLoop::Planes => self.in_planes(work),
            kind => unreachable!("{kind:?} has no producer"),
        }
        None
    }

    fn overlapping(
        &self,
        work: &Work<'k>,
        deferred: Option<&Deferred<'_, 'k>>,
        fetch: Option<impl Fn()>,
    ) -> Option<Value<'k>> {
        let Self { k, spec, ring, mma, .. } = *self;
        if spec.consumers > 1 {
            k.named_barrier(self.index + TURN_BARRIERS, spec.consumers * spec.threads);
        }
        // Asynchronous multiplies run on into the next step, so each step releases the stage before its own.
        let lags = mma.spec.is_asynchronous() && self.stages.count > 1;
        let (inner, previous) = (InnerLoop { k, mma, schedule: spec.schedule }, k.variable(Type::U32, 0));
        let stagger = Stagger::new(self, work);
        let step = |index: Value<'k>| {
            let is_first = index.as_constant() == Some(0);
            stagger.filter(|_| !is_first).inspect(|stagger| stagger.before(index));
            let stage = ring.wait();
            inner.run(stage.offset, k.constant(Type::Bool, !is_first), |_| {});
            if !lags {
                self.release(stage.index, 0);
            } else if !is_first {
                self.release(previous.get(), 1);
            }
            previous.set(stage.index);
            ring.advance();
            if let Some(fetch) = &fetch {
                k.when((index + 1).eq(work.k_steps.max(FETCH_LEAD + 1) - FETCH_LEAD), fetch);
            }
        };
        let mut done = k.constant(Type::U32, 0);
        if mma.spec.is_asynchronous() {
            // The first step overwrites the accumulators, and has no stage to release.
            step(done);
            done = done + 1;
        }
        if let Some(deferred) = deferred {
            let storing = deferred.steps();
            k.for_range(0, storing, |index| {
                deferred.at_step(index);
                k.when((done + index).lt(work.k_steps), || step(done + index));
            });
            done = done + storing;
        }
        k.for_range(done, work.k_steps, step);
        stagger.inspect(Stagger::after_last);
        if spec.consumers > 1 {
            self.pass_turn();
            ring.skip(self.scheduler.k_steps_of(k.constant(Type::U32, 1)));
        }
        lags.then(|| previous.get())
    }

    /// Releases the stage with that `index` once it has been read, which leaves `in_flight` groups of multiplies.
    pub(crate) fn release(&self, index: Value<'k>, in_flight: u32) {
        if self.mma.spec.is_asynchronous() {
            self.k.wait_multiplies(in_flight);
        } else if self.stages.by_tma {
            self.finish_reading();
        }
        self.ring.release(index);
    }

    /// Runs `body` while the stages with the epilogue's inputs are held. It gets the first one's index, if any.
    pub(crate) fn with_inputs(&self, body: impl FnOnce(Option<Value<'k>>)) {
        let take = |_| {
            let stage = self.ring.wait();
            self.ring.advance();
            stage.index
        };
        let stages: Vec<_> = (0..self.stages.inputs.count).map(take).collect();
        body(stages.first().copied());
        if !stages.is_empty() {
            self.finish_reading();
        }
        stages.into_iter().for_each(|stage| self.ring.release(stage));
    }

    /// Orders every lane's ordinary reads of a stage before the release that one lane makes for all. Without the
    /// fence, the release can overtake slow reads and let TMA overwrite their data.
    pub(super) fn finish_reading(&self) {
        self.k.fence_proxy();
        self.k.warp_barrier();
    }

    /// Lets the other consumer multiply, while this one runs its epilogue.
    fn pass_turn(&self) {
        self.k.named_arrive((self.index ^ 1) + TURN_BARRIERS, self.spec.consumers * self.spec.threads);
    }
}
