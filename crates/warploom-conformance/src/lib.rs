//! The tests that every device must pass, written against Warploom's public API.
//!
//! There are four kinds: [`Suite::pitfalls`], the faults that users of GEMM libraries have met, each with its
//! known answer; [`Suite::random`], seeded products under forced plans; [`Suite::epilogues`], the same for
//! users' expressions; and [`Suite::quantized`], for quantised weights, scales and groups.
//! In all, every tensor lies among NaNs, and no byte around the output may change.
//!
//! This crate is internal. `cargo test` runs it on the CPU and in the simulator, and `warploom selftest` on a GPU.

mod case;
mod epilogues;
mod generate;
mod operand;
mod pairs;
mod pitfalls;
mod quantized;

use std::fmt;
use std::time::{Duration, Instant};

use warploom::{Device, Error, ErrorKind, Matmul, Plan, Result};
use warploom_core::random::Random;

pub use pairs::Coverage;

/// How large the products may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// For the simulator and software drivers.
    Small,
    /// For real GPUs. A few products need 9 GiB.
    Full,
}

/// The verdict on one test.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What was tested.
    pub name: String,
    /// If it failed: the product, its plan and what was wrong.
    pub failure: Option<Error>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.failure {
            None => write!(f, "ok      {}", self.name),
            Some(failure) => write!(f, "FAILED  {}: {failure}", self.name),
        }
    }
}

/// A run of the tests on one device.
#[derive(Clone, Debug)]
pub struct Suite {
    /// Where the products run.
    pub device: Device,
    /// How large they may be.
    pub scale: Scale,
    /// Which of so many runs this is. Each takes its share of the same tests, which is the way to use many cores:
    /// CUDA's driver compiles one kernel at a time in each process.
    pub share: (usize, usize),
    /// Only plans that agree with this one are drawn for random products.
    pub plan: Plan,
    /// No test starts later than this after the first.
    pub time_limit: Option<Duration>,
}

impl Suite {
    /// All the tests, at full scale for a real GPU.
    pub fn new(device: &Device) -> Self {
        let is_real = !device.is_cpu() && !device.info().is_software;
        Self {
            device: device.clone(),
            scale: if is_real { Scale::Full } else { Scale::Small },
            share: (0, 1),
            plan: Plan::default(),
            time_limit: None,
        }
    }

    /// Runs the known faults whose names contain `filter`, and reports each as it ends.
    pub fn pitfalls(&self, filter: &str, report: impl FnMut(Outcome)) {
        let rows = pitfalls::applicable(self).filter(|(name, _)| name.contains(filter));
        self.run_all(rows.map(|(name, row)| (name.to_owned(), move || row(self))), report);
    }

    /// Runs one random product for each seed, under the plan that brings the most choices together for the
    /// first time.
    pub fn random(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) -> Coverage {
        let mut pairs = pairs::Pairs::default();
        let tests = seeds.filter_map(|seed| {
            let case = pairs.assign(generate::case(self, seed), self, seed).transpose()?;
            Some((format!("seed {seed}"), move || case?.verify(self).map(drop)))
        });
        self.run_all(tests, report);
        pairs.coverage()
    }

    /// Runs one product with a random expression of a user's own for each seed, under a random legal plan.
    pub fn epilogues(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let test =
            |seed| (format!("epilogue {seed}"), move || epilogues::Fused::new(self.scale, seed).verify(self));
        self.run_all(seeds.map(test), report);
    }

    /// Runs one product with a quantised weight, with scales or in groups for each seed, under a random legal plan.
    pub fn quantized(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let verify = |seed| quantized::Quantized::random(self.scale, seed).verify(self).map(drop);
        self.run_all(seeds.map(|seed| (format!("quantized {seed}"), move || verify(seed))), report);
    }

    /// One of a product's legal plans, unless the suite's own excludes them all.
    fn draw_plan(&self, matmul: &Matmul, seed: u64) -> Result<Option<Plan>> {
        let Some(target) = self.device.target() else { return Ok(Some(self.plan.clone())) };
        let mut plans = match matmul.clone().plan(self.plan.clone()).plans(&target) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported && self.plan != Plan::default() => {
                return Ok(None);
            }
            plans => plans?,
        };
        // Seed 0 takes the planner's choice, and half of the others one of its favourites.
        let count = if seed.is_multiple_of(2) { plans.len() } else { plans.len().min(8) };
        let index = if seed == 0 { 0 } else { Random::new(seed).below(count as u64) };
        Ok(Some(plans.swap_remove(index as usize).plan))
    }

    fn run_all<T: FnOnce() -> Result<()>>(
        &self,
        tests: impl Iterator<Item = (String, T)>,
        mut report: impl FnMut(Outcome),
    ) {
        let start = Instant::now();
        for (name, test) in tests.skip(self.share.0).step_by(self.share.1) {
            let failure = test().err();
            // After a fault, a GPU fails everything that is asked of it.
            let is_lost = failure.is_some() && self.device.synchronize().is_err();
            report(Outcome { name, failure });
            if is_lost || self.time_limit.is_some_and(|limit| start.elapsed() > limit) {
                break;
            }
        }
    }
}
