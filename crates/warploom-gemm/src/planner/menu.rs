//! A few plans for one weight, whatever the number of rows.
//!
//! A server multiplies each weight by a new number of rows on almost every request. The best plan for each would
//! cost a search every time, and dozens of compilations. So one search picks the few plans that together lose the
//! least over all numbers of rows, and each product takes the best of those. The choice never depends on what ran
//! before, so the same call always gives the same bits.

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

use super::costs::Costs;
use super::division::Division;
use super::search::Search;
use crate::design::Design;
use crate::job::Job;
use crate::{PartialPlan, Plan};

/// The most kernels that a menu's plans have between them.
const KERNELS: usize = 12;
/// The rows of the product that stands for all with its weight.
const REFERENCE_ROWS: u64 = 8192;
/// The numbers of rows whose best plans are shortlisted, and how many for each.
const PROBES: [u64; 17] =
    [16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1408, 2048, 2816, 4096, 5632, 8192, 32768];
const FINALISTS: usize = 5;

/// The plans among which all products with one weight choose.
#[derive(Clone, Debug)]
pub struct Menu {
    job: Job,
    plans: Vec<Costs>,
}

/// A tiling with a division, and for each of the [`samples`] its time.
struct Finalist<'a> {
    tiling: &'a Costs,
    division: Division,
    times: Vec<f64>,
}

/// The product that stands for all that differ from this one only in their rows, if A's rows look like tokens.
pub fn weight_of(problem: &Problem) -> Option<Problem> {
    let Problem { a, output, .. } = problem;
    let is_one_matrix = a.batch_strides.iter().chain(&output.batch_strides).all(|&stride| stride == 0);
    let is_by_rows = a.strides[1] == 1 && output.strides[1] == 1 && problem.k > 0 && !problem.is_empty();
    (is_one_matrix && is_by_rows).then(|| {
        let mut weight = with_rows(problem, REFERENCE_ROWS);
        if problem.m == 1 {
            (weight.a.strides[0], weight.output.strides[0]) = (problem.k as i64, problem.n as i64);
            // With one row, a bias of shape [1, N] looks like an addend.
            weight.operands.iter_mut().for_each(|operand| operand.strides[0] = 0);
        }
        weight
    })
}

/// The same product of another number of rows.
pub fn with_rows(problem: &Problem, m: u64) -> Problem {
    let mut other = Problem { m, ..problem.clone() };
    if let Some(scales) = other.scales.as_mut().filter(|scales| scales.a.strides[1] == problem.m as i64) {
        scales.a.strides[1] = m as i64;
    }
    other
}

/// The number of rows by which a product of `rows` chooses its plan. Tiles are multiples of its steps.
fn rounded(rows: u64) -> u64 {
    rows.next_multiple_of((rows.next_power_of_two() / 2048).max(8))
}

/// The numbers of rows that a menu is made for, with how much each counts. Powers of two are the most common.
fn samples() -> Vec<(u64, f64)> {
    let between = |power: u64| [9, 11, 13, 15].map(|eighths| (rounded(power * eighths / 8), 1.0));
    let rest = (4..14).map(|bits| 1 << bits).flat_map(between);
    (3..=16).map(|bits| (1 << bits, 12.0)).chain(rest).collect()
}

/// The kernels that these plans have between them, at most.
fn kernel_count(plans: &[Plan]) -> usize {
    let distinct = |key: fn(&Plan) -> Option<(u32, bool)>| {
        plans.iter().filter_map(key).collect::<std::collections::HashSet<_>>().len()
    };
    let adding = distinct(|plan| (plan.split > plan.cluster_split()).then_some((plan.split, plan.swap)));
    let repacking =
        distinct(|plan| plan.repack.contains(&true).then_some((plan.repack[0].into(), plan.repack[1])));
    plans.len() + adding + repacking
}

impl Menu {
    /// The menu for a product that [`weight_of`] gave.
    pub fn new(weight: &Problem, target: &Target) -> Result<Self> {
        let job = Job::new(weight, target)?;
        let search = Search { fewest_rows: 1, ..Search::new(&job, target, &PartialPlan::default()) };
        let (tilings, samples) = (search.tilings()?, samples());
        let mut finalists = shortlist(&search, &tilings, &samples);
        let least = |sample: usize| finalists.iter().map(|it| it.times[sample]).fold(f64::MAX, f64::min);
        let best: Vec<_> = (0..samples.len()).map(least).collect();
        // One slow size is worse than many that are slightly so.
        let loss = |times: &mut dyn Iterator<Item = f64>| {
            let regrets = times.zip(&best).map(|(time, best)| (time / best - 1.0).min(1e3));
            regrets.zip(&samples).map(|(regret, (_, weight))| regret * (weight + 20.0 * regret)).sum::<f64>()
        };
        let loss_with = |chosen: &[Finalist<'_>], other: &Finalist<'_>| {
            let time = |sample: usize| {
                chosen.iter().fold(other.times[sample], |time, it| time.min(it.times[sample]))
            };
            loss(&mut (0..samples.len()).map(time))
        };

        // Fill the menu, then let each plan in turn give way to a better one: the first were picked to stand alone.
        let (mut chosen, mut plans) = (Vec::<Finalist<'_>>::new(), Vec::new());
        for round in 0..2 * KERNELS {
            if round >= KERNELS && !plans.is_empty() {
                finalists.push(chosen.remove(0));
                plans.remove(0);
            }
            let time = |sample: usize| chosen.iter().fold(f64::MAX, |time, it| time.min(it.times[sample]));
            let so_far: Vec<_> = (0..samples.len()).map(time).collect();
            let worth = |it: &Finalist<'_>| loss(&mut so_far.iter().zip(&it.times).map(|(a, b)| a.min(*b)));
            let mut ranked: Vec<_> = finalists.iter().map(worth).zip(0..).collect();
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            let gains =
                |&(after, _): &(f64, usize)| chosen.first().is_none_or(|it| after < loss_with(&chosen, it));
            let fits = |(_, index): (f64, usize)| {
                let Finalist { tiling, division, .. } = finalists[index];
                let plan = Some(division.applied(&tiling.plan));
                plan.filter(|&plan| kernel_count(&[&plans[..], &[plan]].concat()) <= KERNELS)?;
                Some((index, search.divided(&tiling.plan, division)?))
            };
            if let Some((index, plan)) = ranked.into_iter().take_while(gains).find_map(fits) {
                chosen.push(finalists.swap_remove(index));
                plans.push(plan);
            }
        }
        let plans = plans.iter().filter_map(|plan| search.costs(plan).ok()).collect();
        Ok(Self { job, plans })
    }

    /// Its plans for so many rows, the best first.
    fn ranked(&self, rows: u64) -> impl Iterator<Item = Plan> {
        let time = |costs: &Costs| {
            (costs.estimate(&self.job, Division::of(&costs.plan), rounded(rows)).total, costs.plan)
        };
        let mut times: Vec<_> = self.plans.iter().map(time).filter(|(time, _)| time.is_finite()).collect();
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        times.into_iter().map(|(_, plan)| plan)
    }

    /// The best of its plans that is legal for a product with its weight.
    pub(super) fn choose(&self, job: &Job, target: &Target) -> Option<Plan> {
        self.ranked(job.rows()).find(|plan| Design::new(job, target, plan, false).is_ok())
    }

    /// For each plan that some number of rows up to `most` takes, one such number.
    pub fn rows_of_each_plan(&self, most: u64) -> Vec<u64> {
        let all = std::iter::successors(Some(8), |&rows| (rows < most).then(|| rounded(rows + 1)));
        let mut seen = std::collections::HashSet::new();
        all.filter(|&rows| seen.insert(self.ranked(rows).next())).collect()
    }
}

/// The best few plans for each of the [`PROBES`].
fn shortlist<'a>(search: &Search<'_>, tilings: &'a [Costs], samples: &[(u64, f64)]) -> Vec<Finalist<'a>> {
    let mut finalists: Vec<Finalist<'a>> = Vec::new();
    for rows in PROBES {
        for (_, tiling, division) in search.best(tilings, rows, FINALISTS) {
            if !finalists.iter().any(|it| it.tiling.plan == tiling.plan && it.division == division) {
                let times =
                    samples.iter().map(|&(rows, _)| tiling.estimate(search.job, division, rows).total);
                finalists.push(Finalist { tiling, division, times: times.collect() });
            }
        }
    }
    finalists
}
