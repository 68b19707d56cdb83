//! The planner: it lists plans, drops the illegal ones, and ranks the rest by a model of the hardware.

mod alike;
mod constants;
mod contenders;
mod costs;
mod decoding_cost;
mod division;
mod epilogue_cost;
mod explain;
mod fma_cost;
mod invariant;
mod kernel_set;
mod launch_cost;
mod load_cost;
mod model;
mod options;
mod panels;
mod planes;
mod quantized;
mod search;
mod step_cost;
mod tilings;
mod traffic;
mod unstaged;
mod vector;
mod widened;
mod widened_cost;

use std::sync::Arc;
use std::time::Duration;

use warploom_core::{Problem, Result};
use warploom_kernel::{Program, Target};

pub use constants::Constants;
pub use explain::explain;
pub use kernel_set::{KernelSet, weight_of, with_rows};
use {costs::Costs, division::Division, search::Search};

use crate::compose::{Design, Unstaged, program};
use crate::mma::{Accumulate, Confined};
use crate::plan::{PartialPlan, Plan, Staging};
use crate::problem::Gemm;

/// Many alternatives are impossible on a target, and to prove that of each would take seconds in all.
const ALTERNATIVE_DESIGNS: u32 = 2000;

/// The plans of a search that a [`ranking`] lists.
const RANKED: usize = 16;

/// The model's estimate of one plan in seconds, by any constants.
pub type Estimator = Box<dyn Fn(&Arc<Constants>) -> f64 + Send + Sync>;

/// A legal plan, and the time that the planner expects of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// The plan.
    pub plan: Plan,
    /// The time of one call, among many in a row.
    pub estimate: Duration,
}

/// The best plan that makes the `fixed` choices. If there is none, the reason why the nearest is illegal.
pub fn plan(problem: &Problem, target: &Target, fixed: &PartialPlan) -> Result<Plan> {
    plan_recalling(problem, target, fixed, |weight| KernelSet::new(weight, target).map(Arc::new))
}

/// As [`plan`], where `recall` gives the [`KernelSet`] of a weight, perhaps from memory.
pub fn plan_recalling(
    problem: &Problem,
    target: &Target,
    fixed: &PartialPlan,
    recall: impl FnOnce(&Problem) -> Result<Arc<KernelSet>>,
) -> Result<Plan> {
    let gemm = Gemm::new(problem, target)?;
    let search = Search::new(&gemm, target, fixed);
    if let Some(plan) = search.vector_plan() {
        return Ok(plan);
    }
    let unstaged = search.unstaged_plans()?.first().copied();
    if let Some((_, plan)) = unstaged.filter(|_| fixed.stage.is_some() || search.is_outer_product()) {
        return Ok(plan);
    }
    let weight = weight_of(problem).filter(|_| *fixed == PartialPlan::default());
    let shared = weight.and_then(|weight| recall(&weight).ok()?.choose(&gemm, target));
    let staged = shared.map_or_else(|| search.plan(), Ok)?;
    let wins = |&(time, _): &(f64, Plan)| search.time(&staged).is_none_or(|rival| time < rival);
    Ok(unstaged.filter(wins).map_or(staged, |(_, plan)| plan))
}

/// The plans among which [`plan_recalling`] chooses if nothing is fixed, or the best few of them, with their seconds and
/// the best first. One from a [`KernelSet`] may be illegal for `problem`.
pub(crate) fn ranking(
    problem: &Problem,
    target: &Target,
    recall: impl FnOnce(&Problem) -> Result<Arc<KernelSet>>,
) -> Result<Vec<(f64, Plan)>> {
    if let Some(weight) = weight_of(problem) {
        return Ok(recall(&weight)?.every_plan(target, problem.m));
    }
    let gemm = Gemm::new(problem, target)?;
    let search = Search::new(&gemm, target, &PartialPlan::default());
    let best = search.best(&search.tilings()?, RANKED, |_| true).into_iter();
    Ok(best.filter_map(|(time, plan, division)| Some((time, search.divided(&plan, division)?))).collect())
}

/// The best plan for the very sizes of `problem` among those that give the bits of `shared`, a plan from its weight's
/// [`KernelSet`]. `None` unless that is enough faster to be worth a kernel of its own.
pub fn faster_alike(problem: &Problem, target: &Target, shared: &Plan) -> Option<Plan> {
    Search::new(&Gemm::new(problem, target).ok()?, target, &PartialPlan::default()).faster_alike(shared)
}

/// The time that the planner expects of `problem` under a legal `plan`.
pub fn estimate(problem: &Problem, target: &Target, plan: &Plan) -> Result<Duration> {
    Ok(duration(estimator(problem, target, plan)?(&Constants::of(target))))
}

/// The seconds that the model expects of `problem` under a legal `plan`, as a function of its constants.
pub fn estimator(problem: &Problem, target: &Target, plan: &Plan) -> Result<Estimator> {
    let (gemm, target) = (Gemm::new(problem, target)?, target.clone());
    if plan.stage == Staging::None {
        let plan = Unstaged::new(&gemm, plan, &target).map(|_| *plan)?;
        return Ok(Box::new(move |c| unstaged::estimate(&gemm, &target, &plan, c)));
    }
    let (design, division) = (Design::new(&gemm, &target, plan, false)?, Division::of(plan));
    Ok(Box::new(move |c| Costs::new(&gemm, &design, &target, c).estimate(&gemm, division, gemm.rows()).total))
}

fn duration(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.min(1e9))
}

/// Plans and builds `problem` with `step`, an accumulate step of the caller's own, under the `fixed` choices.
pub fn build_with(
    problem: &Problem,
    target: &Target,
    fixed: &PartialPlan,
    step: &dyn Accumulate,
) -> Result<(Plan, Program)> {
    let gemm = Gemm::new(problem, target)?;
    let best = Search { custom: true, ..Search::new(&gemm, target, fixed) }.plan()?;
    Ok((best, program(&gemm, target, &best, Some(&Confined(step)))?))
}

/// Legal plans that make the `fixed` choices, the one that [`plan`] gives first and then by their estimates: the
/// best that the planner weighs, and for each value of each key the best that has it.
pub fn plans(problem: &Problem, target: &Target, fixed: &PartialPlan) -> Result<Vec<Candidate>> {
    let gemm = Gemm::new(problem, target)?;
    let search = Search::new(&gemm, target, fixed);
    let mut all = vec![plan(problem, target, fixed)?];
    let others = options::alternatives(fixed).into_iter().filter_map(|fixed| {
        Search { patience: ALTERNATIVE_DESIGNS, ..Search::new(&gemm, target, &fixed) }.plan().ok()
    });
    let others = others.filter(|plan| search.admits_planes_of(plan));
    let unstaged = search.unstaged_plans()?.into_iter().map(|(_, plan)| plan);
    let tilings = if fixed.stage == Some(Staging::None) { Vec::new() } else { search.tilings()? };
    for plan in search.plans(&tilings, search::LISTED).chain(others).chain(unstaged) {
        if !all.contains(&plan) {
            all.push(plan);
        }
    }
    let candidate = |plan: Plan| Ok(Candidate { plan, estimate: estimate(problem, target, &plan)? });
    let mut all = all.into_iter().map(candidate).collect::<Result<Vec<_>>>()?;
    all[1..].sort_by_key(|candidate| candidate.estimate);
    Ok(all)
}
