//! The planner: it lists plans, drops the illegal ones, and ranks the rest by a model of the hardware.

mod explain;
mod model;
mod options;
mod quantized;
mod rungs;
mod search;
mod tilings;

use std::time::Duration;

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

pub use explain::{Explanation, explain};
pub use rungs::{rungs, with_rows};
use search::Search;

use crate::design::Design;
use crate::job::Job;
use crate::{PartialPlan, Plan};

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
    plan_recalling(problem, target, fixed, |rung| Ok(best_design(rung, target, fixed, false)?.plan))
}

/// The same, where `recall` gives the [`plan`] of a product with one of the [`rungs`] for M, perhaps from memory.
pub fn plan_recalling(
    problem: &Problem,
    target: &Target,
    fixed: &PartialPlan,
    recall: impl Fn(&Problem) -> Result<Plan>,
) -> Result<Plan> {
    let shared = (*fixed == PartialPlan::default()).then(|| rungs::plan_of_rungs(problem, target, recall));
    shared.flatten().map_or_else(|| Ok(best_design(problem, target, fixed, false)?.plan), Ok)
}

pub(crate) fn best_design(
    problem: &Problem,
    target: &Target,
    fixed: &PartialPlan,
    custom: bool,
) -> Result<Design> {
    let job = Job::new(problem, target)?;
    let best = Search { job: &job, target, fixed: *fixed, custom }.ranked()?[0].plan;
    Design::new(&job, target, &best, custom).map_err(|refusal| refusal.error)
}

/// Legal plans that make the `fixed` choices, the one that [`plan`] gives first and then by their estimates: all
/// that the planner weighs, and for each value of each key the best that has it.
pub fn plans(problem: &Problem, target: &Target, fixed: &PartialPlan) -> Result<Vec<Candidate>> {
    let job = Job::new(problem, target)?;
    let search = |fixed| Search { job: &job, target, fixed, custom: false }.ranked();
    let mut all = search(*fixed)?;
    for alternative in options::alternatives(fixed) {
        if let Some(found) = search(alternative).ok().map(|found| found[0])
            && !all.contains(&found)
        {
            all.push(found);
        }
    }
    let design =
        Design::new(&job, target, &plan(problem, target, fixed)?, false).map_err(|refusal| refusal.error)?;
    all.retain(|candidate| candidate.plan != design.plan);
    all.insert(0, Candidate { plan: design.plan, estimate: model::estimate(&design, target).total() });
    all[1..].sort_by_key(|candidate| candidate.estimate);
    Ok(all)
}
