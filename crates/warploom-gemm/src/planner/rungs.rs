//! A bounded set of plans for one weight, whatever the number of rows.
//!
//! A server multiplies each weight by a new number of rows on almost every request. The best plan for each would
//! cost a search every time, and dozens of compilations. So only a ladder of row counts is searched, and a count
//! between two rungs takes the best of the plans nearby. The choice never depends on what ran before, so the same
//! call always gives the same bits.

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

use super::model;
use crate::Plan;
use crate::design::Design;
use crate::job::Job;

/// Up to so many rows, reading the weight takes most of the time, and rows to spare cost little.
const FEW_ROWS: u64 = 64;

/// The rung at or above a number of rows: 1, 8, 16, 32 and so on.
fn rung_above(m: u64) -> u64 {
    if m <= 1 { m } else { m.next_power_of_two().max(8) }
}

/// The rungs whose plans are weighed for a number of rows.
fn nearby(m: u64) -> Vec<u64> {
    let above = rung_above(m);
    if m <= FEW_ROWS || m == above {
        vec![above]
    } else {
        vec![above, above / 2, above / 4, (above * 2).min(above.max(8192))]
    }
}

/// The rungs whose plans serve every number of rows up to `most`.
pub fn rungs(most: u64) -> impl Iterator<Item = u64> {
    let highest = [most.saturating_sub(1), most].into_iter().flat_map(nearby).max().unwrap_or(most);
    std::iter::successors(Some(1), |&rung| Some(rung_above(rung + 1)))
        .take_while(move |&rung| rung <= highest)
}

/// Whether A's rows look like tokens, and B like a layer's weight: stored as N x K, or promised to be constant.
fn has_varying_rows(problem: &Problem) -> bool {
    let Problem { a, b, output, options, .. } = problem;
    let is_one_matrix = a.batch_strides.iter().chain(&output.batch_strides).all(|&stride| stride == 0);
    let is_weight = b.strides[0] == 1 || options.constant_b;
    is_one_matrix && is_weight && a.strides[1] == 1 && output.strides[1] == 1
}

/// The best plan that `search` gives for a rung nearby, if the problem is a weight's and any is legal for it.
pub(super) fn plan_of_rungs(
    problem: &Problem,
    target: &Target,
    search: impl Fn(&Problem) -> Result<Plan>,
) -> Option<Plan> {
    let job = Job::new(problem, target).ok()?;
    if !has_varying_rows(problem) {
        return None;
    }
    let mut rungs = nearby(problem.m);
    rungs.dedup();
    let plans = rungs.into_iter().filter_map(|rung| search(&with_rows(problem, rung)).ok());
    let designs = plans.filter_map(|plan| Design::new(&job, target, &plan, false).ok());
    designs.min_by_key(|design| model::estimate(design, target).total()).map(|design| design.plan)
}

/// The same product of another number of rows.
pub fn with_rows(problem: &Problem, m: u64) -> Problem {
    let mut other = Problem { m, ..problem.clone() };
    if let Some(scales) = other.scales.as_mut().filter(|scales| scales.a.strides[1] == problem.m as i64) {
        scales.a.strides[1] = m as i64;
    }
    other
}
