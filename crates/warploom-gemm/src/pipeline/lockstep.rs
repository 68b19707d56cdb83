//! The K loops in which every warp both loads and multiplies, and barriers of the whole block keep them in step.

use warploom_kernel::{Builder, Type, Value};

use super::inner::InnerLoop;
use super::rotated::RotatedLoop;
use super::{KLoop, KLoopSpec};
use crate::load::{Stream, ThreadLoader};
use crate::mma::Mma;
use crate::schedule::Work;
use crate::stage::StageLayout;

pub(crate) struct LockstepLoop<'a, 'k> {
    k: &'k Builder,
    inner: InnerLoop<'a, 'k>,
    streams: [Stream<'a, 'k>; 2],
    k_steps: Value<'k>,
}

impl<'a, 'k> LockstepLoop<'a, 'k> {
    /// Leaves the product over the K range of `work` in the accumulators of `mma`.
    pub(crate) fn run(
        spec: &KLoopSpec,
        loaders: &'a [ThreadLoader<'k>; 2],
        mma: &'a Mma<'k>,
        work: &Work<'k>,
    ) {
        let (k, streams) = (mma.warp.k, loaders.each_ref().map(|loader| loader.start(work)));
        let this =
            Self { k, inner: InnerLoop { k, mma, schedule: spec.schedule }, streams, k_steps: work.k_steps };
        mma.clear();
        mma.start(work);
        match spec.kind {
            KLoop::SingleStage => this.single_stage(),
            KLoop::RegisterStaged => this.register_staged(spec.has_spare_registers),
            KLoop::Rotated => RotatedLoop::run(&this.inner, &this.streams, this.k_steps),
            KLoop::Multistage => this.multistage(mma.warp.stages.layout),
            kind => unreachable!("{kind:?} is warp-specialised"),
        }
    }

    fn single_stage(&self) {
        let stage = self.k.constant(Type::U32, 0);
        self.k.for_range(0, self.k_steps, |step| {
            self.fill(stage);
            self.publish(0);
            self.inner.run(stage, step.gt(0), |_| {});
            self.finish_reading();
            self.k.barrier();
        });
    }

    /// For a tile so large that only one stage fits. The next tile waits in registers, and is written as soon as
    /// every warp has read this one, which leaves the last inner step's multiplies to cover both barriers.
    ///
    /// Compilers start a load before the store that frees its registers, which takes a second set. Unless there is
    /// room to look ahead like that, a tile is fetched only in the step that writes it.
    fn register_staged(&self, looks_ahead: bool) {
        let (k, stage) = (self.k, self.k.constant(Type::U32, 0));
        let prime = || self.streams.iter().for_each(Stream::prime);
        self.fill(stage);
        if looks_ahead {
            prime();
        }
        k.barrier();
        let overwrite = |meanwhile: &mut dyn FnMut()| {
            k.barrier();
            for stream in &self.streams {
                match looks_ahead {
                    true => (0..stream.tasks()).for_each(|task| stream.refill(task, stage)),
                    false => stream.flush(stage),
                }
            }
            meanwhile();
            k.barrier();
            stage
        };
        let carried = self.inner.carry(stage);
        k.for_range(0, self.k_steps, |step| {
            if !looks_ahead {
                prime();
            }
            match &carried {
                Some(carried) => self.inner.run_carried(stage, carried, |_| {}, overwrite),
                None => {
                    self.inner.run(stage, step.gt(0), |_| {});
                    overwrite(&mut || {});
                }
            }
        });
    }

    /// While one stage is multiplied, the one before it is refilled. Tiles past the end of
    /// the K range load as zeros.
    fn multistage(&self, &StageLayout { count: stages, bytes, .. }: &StageLayout) {
        let k = self.k;
        (0..stages - 1).for_each(|stage| self.fill(k.constant(Type::U32, stage * bytes)));
        self.streams.iter().for_each(Stream::prime);
        self.publish(stages - 2);
        let (reading, writing) = (k.variable(Type::U32, 0), k.variable(Type::U32, (stages - 1) * bytes));
        let carried = self.inner.carry(k.constant(Type::U32, 0));
        k.for_range(0, self.k_steps, |step| {
            let (stage, free) = (reading.get(), writing.get());
            let refill = |inner| self.refill(inner, free);
            let advance = || {
                self.finish_reading();
                self.publish(stages - 2);
                writing.set(stage);
                reading.set(stage.ne((stages - 1) * bytes).select(stage + bytes, 0));
                reading.get()
            };
            match &carried {
                Some(carried) => self.inner.run_carried(stage, carried, refill, |_| advance()),
                None => {
                    self.inner.run(stage, step.gt(0), refill);
                    advance();
                }
            }
        });
        if self.copies() && stages > 2 {
            // Zeros are still on their way to memory that is about to be reused or given up.
            k.wait_copies(0);
        }
    }

    /// Whether the loads are asynchronous copies.
    fn copies(&self) -> bool {
        self.streams[0].is_asynchronous()
    }

    fn fill(&self, stage: Value<'k>) {
        self.streams.iter().for_each(|stream| stream.fill(stage));
        if self.copies() {
            self.k.commit_copies();
        }
    }

    /// Runs the share of step `inner` in refilling `stage`. Only the first half of the inner steps have one, so that
    /// the loads are done by the end of the stage that is being multiplied.
    fn refill(&self, inner: u32, stage: Value<'k>) {
        let (inner, shares) = (inner as usize, self.inner.mma.spec.inner_steps.div_ceil(2) as usize);
        for stream in &self.streams {
            let tasks = (0..stream.tasks()).filter(|task| task * shares / stream.tasks() == inner);
            tasks.for_each(|task| stream.refill(task, stage));
        }
        if self.copies() && inner + 1 == shares {
            self.k.commit_copies();
        }
    }

    fn finish_reading(&self) {
        if self.inner.mma.spec.is_asynchronous() {
            self.k.wait_multiplies(0);
        }
    }

    /// Makes every filled stage visible to all warps, except for the latest `pending` ones.
    fn publish(&self, pending: u32) {
        if self.copies() {
            self.k.wait_copies(pending);
        }
        if self.inner.mma.spec.is_asynchronous() {
            self.k.fence_proxy();
        }
        self.k.barrier();
    }
}
