//! Finding a product's fastest plan by trying several.

#[cfg(test)]
mod released;
mod stand_in;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warploom_core::{Problem, ensure, error};

use super::Matmul;
use crate::gpu::{Gpu, Ready};
use crate::{Device, Error, Plan, Result};
use stand_in::StandIns;

/// Each plan takes one turn of about this length in each round. Turns alternate, since a GPU's clock drifts.
const TURN: Duration = Duration::from_millis(1);
const ROUNDS: usize = 9;
const MOST_LAUNCHES: u128 = 256;

/// Another plan must be this many times as fast as the planner's own, or noise would choose it.
const MARGIN: f64 = 1.01;

/// What [`Matmul::tune`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The fastest plan that gave the right result.
    pub plan: Plan,
    /// That plan's time for one call.
    pub time: Duration,
    /// The time of the planner's own choice, unless that failed.
    pub untuned_time: Option<Duration>,
    /// The plans that failed or gave a wrong result. Each is a bug in Warploom or in the driver.
    pub rejected: Vec<(Plan, Error)>,
    /// The file that keeps the plan for other processes, or why there is none. This process uses it either way.
    pub stored: Result<PathBuf>,
}

/// A plan that is being tried.
struct Contender {
    ready: Arc<Ready>,
    launches: u32,
    times: Vec<Duration>,
}

impl Contender {
    fn median(&self) -> Duration {
        let mut times = self.times.clone();
        times.sort_unstable();
        times[times.len() / 2]
    }
}

impl Matmul<'_> {
    /// Times the planner's best `candidates` on `device`, and has the fastest run from now on, in every process,
    /// for products of these sizes, types, strides and options with a contiguous output.
    ///
    /// Tuning writes to none of the tensors. Random ones stand in for A, B, the bias, the addend and every
    /// placeholder. A placeholder for offsets stands for groups of equal size, and one for gathered rows for indices
    /// that are spread over A. A plan wins only if it passes [`check`](Self::check).
    ///
    /// Plans are kept in the user's cache folder, or in `WARPLOOM_CACHE_DIR`.
    ///
    /// ```no_run
    /// use warploom::{DType, Device, Matmul, TensorView};
    ///
    /// let x = TensorView::placeholder(DType::BF16, [48, 4096])?;
    /// let weight = TensorView::placeholder(DType::BF16, [14336, 4096])?;
    /// let tuning = Matmul::new(x, weight.t()).tune(&Device::best()?, 16)?;
    /// println!("{} takes {:?}", tuning.plan, tuning.time);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn tune(&self, device: &Device, candidates: usize) -> Result<Tuning> {
        self.tune_with(device, candidates, Gpu::build)
    }

    fn tune_with(
        &self,
        device: &Device,
        candidates: usize,
        build: impl Fn(&'static Gpu, &Problem, warploom_gemm::Plan) -> Result<Arc<Ready>>,
    ) -> Result<Tuning> {
        let gpu =
            device.gpu.ok_or_else(|| error!(Unsupported, "the CPU has no plans to tune; name a GPU"))?;
        self.expect_no_step("reference to verify a tuned plan against")?;
        ensure!(candidates > 0, Invalid, "tuning needs at least 1 candidate");
        ensure!(
            !self.settings.options.batch_invariant,
            Unsupported,
            "a batch-invariant product is not tuned, since a plan for one M could change a row's bits"
        );
        gpu.admit(&self.problem()?)?;
        let stand_ins = StandIns::new(self, device)?;
        let problem = &stand_ins.call.problem;

        let (mut contenders, mut rejected) = (Vec::new(), Vec::new());
        let plans = warploom_gemm::plans(problem, gpu.backend.target(), &self.settings.plan.0)?;
        for candidate in plans.iter().take(candidates) {
            let launches = (TURN.as_nanos() / candidate.estimate.as_nanos().max(1)).clamp(1, MOST_LAUNCHES);
            match build(gpu, problem, candidate.plan)
                .and_then(|ready| stand_ins.time(&ready, 1).map(|_| ready))
            {
                Ok(ready) => {
                    contenders.push(Contender { ready, launches: launches as u32, times: Vec::new() })
                }
                Err(failure) => rejected.push((Plan::whole(&candidate.plan), failure)),
            }
        }
        let is_software = gpu.backend.description().is_software;
        for _ in 0..if is_software { 1 } else { ROUNDS } {
            for Contender { ready, launches, times } in &mut contenders {
                times.push(stand_ins.time(ready, if is_software { 1 } else { *launches })?);
            }
        }

        let is_untuned = |contender: &Contender| contender.ready.plan == plans[0].plan;
        let untuned_time = contenders.iter().find(|contender| is_untuned(contender)).map(Contender::median);
        contenders.sort_by_key(|it| it.median().mul_f64(if is_untuned(it) { 1.0 } else { MARGIN }));
        for contender in contenders {
            let (plan, time) = (Plan::whole(&contender.ready.plan), contender.median());
            if let Err(failure) = stand_ins.verify(&contender.ready) {
                rejected.push((plan, failure));
                continue;
            }
            let stored = gpu.store.keep(problem, &self.settings.plan, &contender.ready.plan);
            gpu.prefer(problem, &self.settings.plan, contender.ready);
            return Ok(Tuning { plan, time, untuned_time, rejected, stored });
        }
        let (plan, failure) = rejected.swap_remove(0);
        Err(Error::new(failure.kind(), format!("no plan passed; {plan} gave: {failure}")))
    }
}
