//! The tests that every device must pass, written against Warploom's public API.
//!
//! [`Suite::pitfalls`] are the faults that users of GEMM libraries have met, each with its known answer. The rest are
//! seeded products under forced plans: [`Suite::pairs`], [`Suite::random`], [`Suite::variants`],
//! [`Suite::epilogues`], [`Suite::quantized`], [`Suite::siblings`], [`Suite::sums`] and [`Suite::k_groups`].
//! In all, every tensor lies among NaNs, and no byte around the output may change.
//!
//! This crate is internal. `cargo test` runs it on the CPU and in the simulator, and `warploom selftest` on a GPU.

#![deny(unsafe_code)]

mod case;
mod choices;
mod epilogues;
mod generate;
mod hard;
mod joint;
mod operand;
mod pairs;
mod pitfalls;
mod quantized;
mod sample;
mod variants;

use std::fmt;
use std::time::{Duration, Instant};

use warploom::{Device, Error, Matmul, Plan, Result, Target, TensorView};
use warploom_core::error;

use case::Case;
use choices::Planner;
pub use pairs::Coverage;
pub use sample::Sample;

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
    /// Whether the device runs its threads one by one, which rules out products of very many.
    pub is_emulated: bool,
    /// The index of this run, and the number of runs. Each takes its share of the same tests, which is the way to use many cores:
    /// CUDA's driver compiles one kernel at a time in each process.
    pub share: (usize, usize),
    /// Only plans that agree with this one are drawn for random products.
    pub plan: Plan,
    /// No test starts later than this after the first.
    pub time_limit: Option<Duration>,
    /// If set, each product is run again with only this much scratch memory, and must give the same bits in panels.
    pub scratch_limit: Option<u64>,
    /// What is added to M, N and K of each random product.
    pub growth: [usize; 3],
}

impl Suite {
    /// All the tests, at full scale for a real GPU.
    pub fn new(device: &Device) -> Self {
        let is_real = !device.is_cpu() && !device.info().is_software;
        Self {
            device: device.clone(),
            scale: if is_real { Scale::Full } else { Scale::Small },
            is_emulated: device.to_string().starts_with("sim:"),
            share: (0, 1),
            plan: Plan::default(),
            time_limit: None,
            scratch_limit: None,
            growth: [0; 3],
        }
    }

    /// Runs the known faults whose names contain `filter`, and reports each as it ends.
    pub fn pitfalls(&self, filter: &str, report: impl FnMut(Outcome)) {
        let rows = pitfalls::applicable(self).filter(|(name, _)| name.contains(filter));
        self.run_all(rows.map(|(name, row)| (name.to_owned(), move || row(self).map(Some))), report);
    }

    /// Runs ragged products under plans in which every two choices meet, as far as the planner takes them. The
    /// coverage is that of all the shares together.
    pub fn pairs(&self, report: impl FnMut(Outcome)) -> Result<Coverage> {
        let (cases, coverage) = pairs::cover(self, &self.target()?)?;
        let test = |(number, (seed, plan))| {
            let case = Case { plan, ..generate::ragged(self, seed) };
            (format!("pair {number}"), move || case.verify(self).map(Some))
        };
        self.run_all(cases.into_iter().enumerate().map(test), report);
        Ok(coverage)
    }

    /// Runs one random product for each seed, under a plan with a few random choices.
    pub fn random(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let target = &self.device.target();
        let test = |seed| {
            let case = move || generate::case(self, seed).under_random_plan(target.as_ref(), seed);
            (format!("seed {seed}"), move || case()?.map(|case| case.verify(self)).transpose())
        };
        self.run_all(seeds.map(test), report);
    }

    /// Runs one product with a random expression of a user's own for each seed, under a random legal plan.
    pub fn epilogues(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let test =
            |seed| (format!("epilogue {seed}"), move || epilogues::Fused::new(self, seed).verify(self));
        self.run_all(seeds.map(test), report);
    }

    /// Runs f32 products for each seed, under random legal plans: one of operands that are hard on f16 planes, and one
    /// with a random expression and a few sparse rows, whose tiles planes leave to FMAs.
    pub fn hard_f32(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let target = &self.device.target();
        let run = move |seed| {
            epilogues::Fused::in_f32(self, seed).verify(self)?;
            hard::case(self, seed)
                .under_random_plan(target.as_ref(), seed)?
                .map(|case| case.verify(self))
                .transpose()
        };
        self.run_all(seeds.map(|seed| (format!("hard f32 {seed}"), move || run(seed))), report);
    }

    /// Runs one product with a quantised weight, with scales or in groups for each seed, under a random legal plan.
    pub fn quantized(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let verify = |seed| quantized::Quantized::random(self, seed).verify_if_planned(self);
        self.run_all(seeds.map(|seed| (format!("quantized {seed}"), move || verify(seed))), report);
    }

    /// Runs several weights in one launch for each seed, each with an epilogue of its own.
    pub fn siblings(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let verify = |seed| joint::Joint::siblings(self, seed).verify(self);
        self.run_all(seeds.map(|seed| (format!("siblings {seed}"), move || verify(seed))), report);
    }

    /// Runs one sum of several products for each seed.
    pub fn sums(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let verify = |seed| joint::Joint::sum(self, seed).verify(self);
        self.run_all(seeds.map(|seed| (format!("sum {seed}"), move || verify(seed))), report);
    }

    /// Runs one product whose groups divide K for each seed.
    pub fn k_groups(&self, seeds: impl Iterator<Item = u64>, report: impl FnMut(Outcome)) {
        let verify = |seed| joint::Joint::k_groups(self, seed).verify(self);
        self.run_all(seeds.map(|seed| (format!("groups along K {seed}"), move || verify(seed))), report);
    }

    /// `matmul` as it is to be run again for the same bits, if it is: on hardware a race shows only now and then.
    fn again<'a>(&self, matmul: &Matmul<'a>) -> Option<Matmul<'a>> {
        let again = self.scratch_limit.into_iter().fold(matmul.clone(), Matmul::scratch_limit);
        (self.scale == Scale::Full || self.scratch_limit.is_some()).then_some(again)
    }

    fn target(&self) -> Result<Target> {
        self.device.target().ok_or_else(|| error!(Invalid, "the CPU has no plans"))
    }

    /// Holds the `results` of a `product` to the bound for this device. Both may have been copied to the host.
    fn check<'a>(&self, product: &Matmul, results: impl IntoIterator<Item = TensorView<'a>>) -> Result<()> {
        if !self.device.flushes_subnormals() {
            return product.check_all(results).map(drop);
        }
        let results = results.into_iter().map(|result| result.to_device(&self.device));
        product.check_all(&results.collect::<Result<Vec<_>>>()?).map(drop)
    }

    /// What `run` gives, with the plan that it has drawn in place of this suite's. A failure names that and the `product`.
    fn blaming<T>(
        &self,
        product: &dyn fmt::Display,
        run: impl FnOnce(&mut Plan) -> Result<Option<T>>,
    ) -> Result<Option<(Plan, T)>> {
        let mut plan = self.plan.clone();
        match run(&mut plan) {
            Ok(result) => Ok(result.map(|result| (plan, result))),
            Err(why) => {
                Err(Error::new(why.kind(), format!("{why}\n    product: {product}\n    plan: {plan}")))
            }
        }
    }

    /// One of a product's legal plans, unless the suite's own excludes them all.
    fn draw_plan(&self, matmul: &Matmul, seed: u64) -> Result<Option<Plan>> {
        let Some(target) = self.device.target() else {
            // The CPU has no plans, so any that the suite asks for excludes the product.
            return Ok((self.plan == Plan::default()).then(Plan::default));
        };
        let best = Box::new(move |fixed| matmul.clone().plan(fixed).best_plan(&target));
        Planner { own: &self.plan, best }.random(seed)
    }

    /// A test gives `None`, and is not reported, if the suite's plan excludes its product.
    fn run_all<R, T: FnOnce() -> Result<Option<R>>>(
        &self,
        tests: impl Iterator<Item = (String, T)>,
        mut report: impl FnMut(Outcome),
    ) {
        let start = Instant::now();
        let is_early = |_: &_| self.time_limit.is_none_or(|limit| start.elapsed() <= limit);
        for (name, test) in tests.skip(self.share.0).step_by(self.share.1).take_while(is_early) {
            let Some(failure) = test().transpose().map(Result::err) else { continue };
            // After a fault, a GPU fails everything that is asked of it.
            let is_lost = failure.is_some() && self.device.synchronize().is_err();
            report(Outcome { name, failure });
            if is_lost {
                break;
            }
        }
    }
}
