//! The consumer's K loop for an asynchronous atom that takes A from registers, into which lanes dequantise a weight, or
//! transpose tf32 that lies across K.

use warploom_kernel::{Type, Value};

use super::ConsumerLoop;
use crate::epilogue::Deferred;
use crate::mma::MmaSpec;
use crate::plan::Plan;
use crate::problem::Gemm;
use crate::schedule::Work;
use crate::stage::Ring;

/// Up to this many columns, a tile's multiplies take less time than dequantising for them does.
pub(crate) const NARROW_TILE: u32 = 64;

/// The registers that addresses and half-decoded weights take in the loop.
const WORKING_REGISTERS: u32 = 32;

/// What the loop overlaps with a fragment's multiplies, beside dequantising the next fragment of the stage.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Overlaps {
    /// Whether multiplies run on into the next stage. That takes two fragments in a stage: with more, ptxas would wait
    /// after every multiply. It holds each stage for longer, which only wide multiplies repay.
    pub lags: bool,
    /// Whether they must end with the loop. Where other instructions write the accumulators before it, as in serial slices
    /// and in a relay, ptxas would take a loop of no steps to leave those in flight, and wait after every multiply.
    drains: bool,
    /// Whether a fragment's codes and scales are read before the one ahead of it is dequantised, which hides their
    /// latency. Reading on into the next stage would hold that too, and lost as often as it gained.
    pub reads_ahead: bool,
}

impl Overlaps {
    /// Those of `mma` for `gemm` under `plan`, in threads that have `spare` registers beside their data's.
    pub(super) fn new(gemm: &Gemm, plan: &Plan, mma: &MmaSpec, spare: u32) -> Self {
        let has_two_fragments = mma.inner_steps * mma.tile.fragments[0] == 2;
        let lags = has_two_fragments && plan.tile[1] > NARROW_TILE && plan.stages > 2;
        let drains = lags && (plan.serial > 1 || plan.streamk && gemm.batch_invariant);
        let reads_ahead = mma.dequantizes && spare >= mma.encoded_registers + WORKING_REGISTERS;
        Self { lags, drains, reads_ahead }
    }
}

impl<'k> ConsumerLoop<'_, 'k> {
    /// Multiplies the K range of `work`, with the tasks of any `deferred` store in its first steps. Gives the index of the
    /// stage that multiplies are still reading, if they run on from stage to stage.
    pub(super) fn dequantizing(
        &self,
        work: &Work<'k>,
        deferred: Option<&Deferred<'_, 'k>>,
    ) -> Option<Value<'k>> {
        let (&Self { k, ring, mma, .. }, [rows, columns]) = (self, self.mma.spec.tile.fragments);
        let (Overlaps { lags, drains, reads_ahead }, fragments) =
            (self.spec.overlaps, mma.spec.inner_steps * rows);
        let (previous, resumes) = (k.variable(Type::U32, 0), self.scheduler.resumes(work));
        (lags && mma.spec.dequantizes).then(|| mma.locate_codes());
        let step = |step: Value<'k>| {
            // An index with a known bound spares the scales' address a division.
            let stage = ring.stage(ring.wait().index % Ring::MOST_STAGES);
            let (fetch, mut next) = (|at: u32| mma.fetch(at % rows, stage.offset, at / rows), None);
            for at in 0..fragments {
                let (inner, is_last) = (at / rows, at + 1 == fragments);
                let encoded = next.or_else(|| reads_ahead.then(|| fetch(at)));
                next = (reads_ahead && !is_last).then(|| fetch(at + 1));
                let a =
                    [encoded
                        .map_or_else(|| mma.load(0, at % rows, stage.offset, inner), |it| mma.decode(&it))];
                let b: Vec<_> = (0..columns).map(|column| mma.load(1, column, stage.offset, inner)).collect();
                k.fence_multiplies();
                mma.multiply((at % rows, &a), (0, &b), step.gt(0) | resumes | (inner > 0));
                k.commit_multiplies();
                if is_last {
                    self.finish_reading();
                }
                if let Some(deferred) = deferred.filter(|_| at == 0) {
                    k.when(step.lt(deferred.steps()), || deferred.at_step(step));
                }
                // This frees the registers of the fragment before.
                k.wait_multiplies(u32::from(lags || !is_last));
                if lags && at == 0 {
                    k.when(step.gt(0), || ring.release(previous.get()));
                }
            }
            if lags {
                previous.set(stage.index)
            } else {
                ring.release(stage.index)
            }
            ring.advance();
        };
        k.when(work.k_steps.gt(0) | !drains, || {
            k.for_range(0, work.k_steps, step);
            drains.then(|| k.wait_multiplies(0));
        });
        deferred
            .inspect(|deferred| k.for_range(work.k_steps, deferred.steps(), |step| deferred.at_step(step)));
        lags.then(|| previous.get())
    }
}
