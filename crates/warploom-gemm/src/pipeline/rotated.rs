//! The K loop for a large tile whose threads load through registers, into one stage that may be too small for it.
//!
//! Each step starts all loads of the next at once, and writes them to the stage at its own end. NVIDIA's compiler
//! counts the loads that cross a loop's back edge on one scoreboard, so one large batch beats a ring of small ones.
//!
//! Every warp stands at the same barriers, so the matrix unit idles unless a warp's own multiplies lie between its
//! other instructions. Half of a step's last multiplies therefore go with the writes, and the other half are *rotated*
//! to the start of the next step, where they go with its loads.
//!
//! An operand with several `fills` has only that share of a step's K in the stage. The rest waits in registers.

use warploom_core::Result;
use warploom_kernel::{Space, Type, Value};

use super::inner::{Carried, InnerLoop, Step};
use crate::load::Stream;
use crate::mma::{MmaSpec, Warp};
use crate::plan::{Loading, Plan};

/// The warps from which two share a scheduler, and loads had best lie between the multiplies. Fewer warps hide less of
/// a load's latency, so they gain if the compiler moves all loads ahead of those.
const BUSY_WARPS: u32 = 8;

/// Refuses a `plan` that this loop cannot follow with `mma`.
pub(super) fn check(plan: &Plan, mma: &MmaSpec) -> Result<()> {
    require!(
        plan.loader == Loading::Sync && plan.stages == 1 && !plan.is_warp_specialized(),
        "schedule=rotated needs loader=sync, loaders=0 and stages=1"
    );
    require!(
        !mma.promotes,
        "accumulators are promoted after each step, so no multiply can wait for the next. Use another schedule."
    );
    require!(
        mma.inner_steps > 1,
        "schedule=rotated needs two inner steps or more. Use a deeper tile, or another schedule."
    );
    Ok(())
}

pub(super) struct RotatedLoop<'l, 'a, 'k> {
    inner: &'l InnerLoop<'a, 'k>,
    streams: &'l [Stream<'a, 'k>; 2],
    stage: Value<'k>,
}

impl<'l, 'a, 'k> RotatedLoop<'l, 'a, 'k> {
    /// Multiplies `k_steps` steps of `streams`, which must be one or more.
    pub(super) fn run(inner: &'l InnerLoop<'a, 'k>, streams: &'l [Stream<'a, 'k>; 2], k_steps: Value<'k>) {
        let k = inner.k;
        let this @ Self { stage, .. } = Self { inner, streams, stage: k.constant(Type::U32, 0) };
        if this.warps() >= BUSY_WARPS {
            k.pin_loads();
        }
        streams.iter().for_each(Stream::prime);
        let rotated = this.zeros();
        streams.iter().for_each(|stream| stream.flush(stage));
        k.barrier();
        k.for_range(0, k_steps - 1, |_| {
            streams.iter().for_each(Stream::prime);
            let last = this.all_but_last(&rotated);
            k.barrier();
            streams.iter().for_each(|stream| stream.flush(stage));
            inner.multiply_rows(&last, 0..this.half());
            rotated.set(&last);
            k.barrier();
        });
        // The last step loads nothing, so no load starts past the end of K.
        inner.multiply(&this.all_but_last(&rotated));
    }

    fn warps(&self) -> u32 {
        self.inner.mma.spec.warps.iter().product()
    }

    /// Zeros, as what was rotated to the first step. They are read from the stage while its first loads are on their way,
    /// since NVIDIA's compiler carries a bf16 fragment element by element if it ever holds constants.
    fn zeros(&self) -> Carried<'k> {
        let (k, Warp { spec, stages, .. }) = (self.inner.k, self.inner.mma.warp);
        let (words, bytes) = ([k.constant(Type::U32, 0); 4], stages.layout.bytes);
        for first in (0..bytes).step_by((16 * self.warps() * k.warp_size()) as usize) {
            let offset = k.thread() * 16 + first;
            k.store_words(Space::Shared, stages.tiles[0] + offset, 16, &words, offset.lt(bytes));
        }
        k.barrier();
        let zeros = Carried::new(k, self.inner.load(self.stage, spec.inner_steps - 1));
        k.barrier();
        zeros
    }

    /// How many of the last inner step's fragments of A are multiplied within their own step.
    fn half(&self) -> usize {
        self.inner.mma.spec.tile.fragments[0] as usize / 2
    }

    /// Multiplies what the step before has `rotated`, and then every inner step but the last, whose fragments it returns.
    fn all_but_last(&self, rotated: &Carried<'k>) -> Step<'k> {
        let Self { inner, stage, .. } = *self;
        let mut now = inner.load(stage, 0);
        inner.multiply_rows(&rotated.get(), self.half()..now[0].len());
        for next in 1..inner.mma.spec.inner_steps {
            self.refill(next);
            inner.multiply(&std::mem::replace(&mut now, inner.load(stage, next)));
        }
        now
    }

    /// Overwrites each tile in the stage that has been read to its end before inner step `next`.
    fn refill(&self, next: u32) {
        let (k, spec) = (self.inner.k, self.inner.mma.spec);
        let due =
            || self.streams.iter().zip(spec.steps_in_a_fill).filter(|(_, steps)| next.is_multiple_of(*steps));
        if due().next().is_some() {
            k.barrier();
            due().for_each(|(stream, steps)| stream.flush_waiting(next / steps, self.stage));
            k.barrier();
        }
    }
}
