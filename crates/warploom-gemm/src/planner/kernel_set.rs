//! A few kernels for one weight, whatever the number of rows.
//!
//! A server multiplies each weight by a new number of rows on almost every request. The best plan for each would
//! cost a search every time, and dozens of compilations. So one search picks the few kernels that together lose the
//! least over all numbers of rows, and each product takes the best of those. The choice never depends on what ran
//! before, so the same call always gives the same bits.

use std::collections::HashSet;
use std::hash::Hash;

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

use super::constants::Constants;
use super::contenders::{Contender, SLACK, contenders};
use super::costs::Costs;
use super::division::Division;
use super::search::Search;
use super::tilings::THINNEST;
use crate::auxiliary::SplitPlanes;
use crate::compose::{Design, repaired_tile};
use crate::plan::{KEYS, PartialPlan, Plan};
use crate::problem::Gemm;

/// Raise this when the options or the search change, so that no set which was stored before is taken.
const REVISION: u32 = 6;
/// The most kernels that a set's plans have between them.
const KERNELS: usize = 16;
/// The rows of the product that stands for all with its weight.
const REFERENCE_ROWS: u64 = 8192;
/// The weight of a regret's cube beside the regret itself. One slow size is worse than many that are slightly so.
const CLIFF: f64 = 600.0;

/// The kernels among which all products with one weight choose.
#[derive(Clone, Debug)]
pub struct KernelSet {
    gemm: Gemm,
    kernels: Vec<Costs>,
}

/// The product that stands for all that differ from `problem` only in their rows, if A's rows look like tokens
/// and their number is not fixed.
pub fn weight_of(problem: &Problem) -> Option<Problem> {
    let (a, output) = (problem.a.data(), &problem.output);
    let is_one_matrix = a.batch_strides.iter().chain(&output.batch_strides).all(|&stride| stride == 0);
    let is_by_rows = a.strides[1] == 1
        && (output.strides[1] == 1 || !problem.epilogue.places_first())
        && problem.k > 0
        && !problem.is_empty();
    let are_terms_by_rows = problem.terms.iter().all(|term| term.parts[0][0].strides[1] == 1);
    (is_one_matrix && is_by_rows && are_terms_by_rows && !problem.options.fixed_size).then(|| {
        let mut weight = with_rows(problem, REFERENCE_ROWS);
        if problem.m == 1 {
            (weight.a.data_mut().strides[0], weight.output.strides[0]) = (problem.k as i64, problem.n as i64);
            weight.terms.iter_mut().for_each(|term| term.parts[0][0].strides[0] = term.k as i64);
            // With one row, a bias of shape [1, N] looks like an addend.
            weight.operands.iter_mut().for_each(|operand| operand.strides[0] = 0);
        }
        weight.forget_lengths(REFERENCE_ROWS);
        weight
    })
}

/// `problem` with `m` rows.
pub fn with_rows(problem: &Problem, m: u64) -> Problem {
    let mut other = Problem { m, ..problem.clone() };
    let pitches = other.a.parts[0].scales.iter_mut().map(|scales| &mut scales.strides[1]);
    pitches.filter(|pitch| **pitch == problem.m as i64).for_each(|pitch| *pitch = m as i64);
    other
}

/// The number of rows by which a product of `rows` chooses its plan. Tiles are multiples of its steps.
fn rounded(rows: u64) -> u64 {
    let step = if rows <= THINNEST.into() { THINNEST.into() } else { 8 };
    rows.next_multiple_of((rows.next_power_of_two() / 2048).max(step))
}

/// The numbers of rows that a kernel set is made for, in rising order, with how much each counts. The most common are the one that
/// makes the output square and the powers of two, above all those of decoding.
fn samples(gemm: &Gemm) -> Vec<(u64, f64)> {
    let between = |bits: u32| {
        // Most tiles step at multiples of 64 rows, and many waves even the steps out.
        let count = if (8..13).contains(&bits) { 8 } else { 4 };
        (0..count)
            .map(move |at| (rounded(((2 * (count + at) + 1) << bits) / (2 * count) - 7), 4.0 / count as f64))
    };
    let common = (2..=16).map(|bits| 1 << bits).chain([rounded(gemm.output.size[1])]);
    let common = common.map(|rows| (rows, if rows <= 64 { 16.0 } else { 8.0 }));
    let mut all: Vec<_> = common.chain((4..14).flat_map(between)).collect();
    all.sort_by_key(|&(rows, _)| rows);
    all.dedup_by_key(|&mut (rows, _)| rows);
    all
}

/// The most kernels that `plans` for `gemm` have between them.
fn kernel_count<'a>(gemm: &Gemm, plans: impl Iterator<Item = &'a Plan> + Clone) -> usize {
    let sliced = plans.clone().filter(|plan| plan.has_workspace());
    let repacked = plans.clone().filter(|plan| plan.repack.contains(&true));
    let adding: HashSet<_> = sliced.map(|plan| plan.swap).collect();
    let repacking: HashSet<_> = repacked.map(|plan| (plan.swap, plan.repack)).collect();
    let in_planes = plans.clone().filter(|plan| plan.planes);
    let cutting: HashSet<_> = in_planes.clone().map(|plan| plan.swap).collect();
    let repairing: HashSet<_> =
        in_planes.map(|plan| (repaired_tile(plan), plan.swap, plan.has_workspace())).collect();
    let passes = 1 + usize::from(SplitPlanes::segments(gemm.operands[1].data()));
    plans.count() + adding.len() + repacking.len() + repairing.len() + passes * cutting.len()
}

impl KernelSet {
    /// The kernel set for `weight`, a product that [`weight_of`] gave.
    pub fn new(weight: &Problem, target: &Target) -> Result<Self> {
        let gemm = Gemm::new(weight, target)?;
        let search = Search { fewest_rows: 1, ..Search::new(&gemm, target, &PartialPlan::default()) };
        let (tilings, samples) = (search.tilings()?, samples(&gemm));
        let rows = Vec::from_iter(samples.iter().map(|&(rows, _)| rows));
        // Products with a vector have kernels of their own: up to two for one column, and those of one plan for one row.
        let vector = |rows| {
            let gemm = Gemm::new(&with_rows(weight, rows), target).ok()?;
            Search::new(&gemm, target, &PartialPlan::default()).vector_plan()
        };
        let taken = vector(REFERENCE_ROWS).map_or_else(|| kernel_count(&gemm, vector(1).iter()), |_| 2);
        let room = KERNELS - taken;
        let kernels = pick(&search, contenders(&search, &tilings, &rows), &samples, room);
        Ok(Self { gemm, kernels })
    }

    /// What differs between two planners that may pick different sets: the model's constants, the plans' keys, and the
    /// revision of the search.
    pub fn planner() -> impl Hash {
        let constants = Constants::TABLE.iter().flat_map(|(_, values, _)| *values);
        (REVISION, KEYS, Vec::from_iter(constants.map(|value| value.to_bits())))
    }

    /// The set whose [`Self::text`] is `text`, unless the planner now weighs any of its plans differently.
    pub fn from_text(text: &str, weight: &Problem, target: &Target) -> Option<Self> {
        let gemm = Gemm::new(weight, target).ok()?;
        let search = Search::new(&gemm, target, &PartialPlan::default());
        let costs = |line: &str| search.costs(&line.split(' ').next()?.parse().ok()?).ok();
        let kernels = text.lines().take(KERNELS).map_while(costs).collect();
        Some(Self { gemm, kernels }).filter(|set| set.text() == text)
    }

    /// A line for each kernel, with its plan and its estimates for few and for many rows, and then their number.
    pub fn text(&self) -> String {
        let line = |costs: &Costs| {
            let [few, many] = [64, REFERENCE_ROWS]
                .map(|rows| costs.estimate(&self.gemm, Division::of(&costs.plan), rows).total);
            format!("{} {few:e} {many:e}\n", costs.plan)
        };
        format!("{}{} kernels\n", self.kernels.iter().map(line).collect::<String>(), self.kernels.len())
    }

    /// The set's plans for `rows` rows, the best first.
    fn ranked(&self, target: &Target, rows: u64) -> impl Iterator<Item = Plan> {
        let search = Search::new(&self.gemm, target, &PartialPlan::default());
        let fastest = |costs| timed(&search, costs, rounded(rows)).min_by(|a, b| a.0.total_cmp(&b.0));
        let mut times: Vec<_> = self.kernels.iter().filter_map(fastest).collect();
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        times.into_iter().take_while(|(time, _)| time.is_finite()).map(|(_, plan)| plan)
    }

    /// Every plan that the set's kernels can run on `rows` rows, with its seconds, the best first.
    pub(super) fn every_plan(&self, target: &Target, rows: u64) -> Vec<(f64, Plan)> {
        let search = Search::new(&self.gemm, target, &PartialPlan::default());
        let mut times: Vec<_> =
            self.kernels.iter().flat_map(|costs| timed(&search, costs, rounded(rows))).collect();
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        times
    }

    /// The best of the set's plans that is legal for `gemm`, a product with the set's weight.
    pub(super) fn choose(&self, gemm: &Gemm, target: &Target) -> Option<Plan> {
        self.ranked(target, gemm.rows()).find(|plan| Design::new(gemm, target, plan, false).is_ok())
    }

    /// For each plan that some number of rows up to `most` takes, one such number.
    pub fn rows_of_each_plan(&self, target: &Target, most: u64) -> Vec<u64> {
        let all = std::iter::successors(Some(rounded(1)), |&rows| (rows < most).then(|| rounded(rows + 1)));
        let mut seen = HashSet::new();
        all.filter(|&rows| seen.insert(self.ranked(target, rows).next())).collect()
    }
}

/// The time and the plan of each division that `kernel` can run on `rows` rows.
fn timed(search: &Search<'_>, kernel: &Costs, rows: u64) -> impl Iterator<Item = (f64, Plan)> {
    let own = Division::of(&kernel.plan);
    let divisions =
        search.divisions(kernel, rows).into_iter().filter(move |division| division.kernel() == own);
    divisions.map(move |it| (kernel.estimate(search.gemm, it, rows).total, it.applied(&kernel.plan)))
}

/// The few `contenders` that together lose the least over all `samples`, and have at most `room` kernels.
fn pick(
    search: &Search<'_>,
    mut contenders: Vec<Contender>,
    samples: &[(u64, f64)],
    room: usize,
) -> Vec<Costs> {
    let loss = |sample: usize, regret: f64| regret * (samples[sample].1 + CLIFF * regret * regret);
    let losses: Vec<Vec<_>> = (contenders.iter())
        .map(|it| it.regrets.iter().map(|&(sample, regret)| (sample, loss(sample, regret))).collect())
        .collect();
    // Fill the set, then let each kernel in turn give way to a better one: the first were picked to stand alone.
    let mut chosen: Vec<(usize, Costs)> = Vec::new();
    for round in 0..3 * KERNELS {
        if round >= KERNELS && !chosen.is_empty() {
            chosen.remove(0);
        }
        // Where no chosen kernel contends, the regret is unknown but large.
        let mut so_far = Vec::from_iter((0..samples.len()).map(|sample| loss(sample, 2.0 * SLACK)));
        for &(sample, loss) in chosen.iter().flat_map(|(index, _)| &losses[*index]) {
            so_far[sample] = so_far[sample].min(loss);
        }
        let gain = |losses: &Vec<(usize, f64)>| {
            losses.iter().map(|&(sample, loss)| (so_far[sample] - loss).max(0.0)).sum::<f64>()
        };
        let mut gains: Vec<_> = losses.iter().map(gain).collect();
        while let Some(index) =
            (0..gains.len()).filter(|&at| gains[at] > 0.0).max_by(|&a, &b| gains[a].total_cmp(&gains[b]))
        {
            let contender = &mut contenders[index];
            let plan = contender.division.applied(&contender.tiling.plan);
            let plans = chosen.iter().map(|(_, kernel)| &kernel.plan);
            if kernel_count(search.gemm, plans.clone()) == room {
                break;
            }
            let fits = kernel_count(search.gemm, plans.chain([&plan])) <= room;
            if let Some(kernel) = fits.then(|| contender.kernel(search)).flatten() {
                chosen.push((index, kernel.clone()));
                break;
            }
            gains[index] = 0.0;
        }
    }
    chosen.into_iter().map(|(_, kernel)| kernel).collect()
}
