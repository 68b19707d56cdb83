//! The search over a plan's choices, one after the other.

use warploom_core::{Result, error};
use warploom_kernel::Target;

use super::constants::Constants;
use super::costs::Costs;
use super::division::Division;

use super::options::DECISIONS;
use crate::compose::{Design, Phase, Refusal};
use crate::plan::{PartialPlan, Plan};
use crate::problem::Gemm;
use crate::reduce::check_order;

/// When unusual options are needed, the search stops at the first count of plans, or gives up after sizing the
/// second count of designs.
const UNUSUAL_PLANS: usize = 24;
const UNUSUAL_DESIGNS: u32 = 40_000;
/// How many of the best divisions are tried at first, until one is legal, and how many at most are tried or listed.
pub(super) const ATTEMPTS: usize = 12;
pub(super) const LISTED: usize = 200;

#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    /// The product whose options are listed, and the caller's. They differ while plans in planes are searched.
    pub gemm: &'a Gemm,
    pub callers: &'a Gemm,
    pub target: &'a Target,
    pub fixed: PartialPlan,
    /// Whether the caller gives the accumulate step.
    pub custom: bool,
    /// Plans are for any number of rows from this to the product's.
    pub fewest_rows: u64,
    /// Whether slower atoms are weighed beside the fastest, as they are if a choice is fixed or nothing else is legal.
    pub thorough: bool,
    /// The designs with unusual options that are sized before giving up.
    pub patience: u32,
}

/// The ways in which one decision can go, as plans that have it made.
pub(super) struct Options {
    /// Those worth weighing, and those tried only when fixed choices rule all of the first out.
    pub usual: Vec<Plan>,
    pub unusual: Vec<Plan>,
}

pub(super) struct Decision {
    /// The first phase of a design that it bears on.
    pub phase: Phase,
    /// Whether all of its legal options are weighed, or only the first.
    pub weighs_all: bool,
    pub options: fn(&Search<'_>, Plan) -> Options,
}

#[derive(Default)]
struct Progress {
    unusual: bool,
    designs: u32,
    found: Vec<Costs>,
    /// The refusal of the first plan among those that got furthest.
    nearest: Option<Refusal>,
}

impl<'a> Search<'a> {
    pub(super) fn new(gemm: &'a Gemm, target: &'a Target, fixed: &PartialPlan) -> Self {
        let (fewest_rows, thorough) = (gemm.rows(), *fixed != PartialPlan::default());
        let (fixed, patience) = (fixed.with_implied(), UNUSUAL_DESIGNS);
        Self { gemm, callers: gemm, target, fixed, custom: false, fewest_rows, thorough, patience }
    }

    /// Whether options that never won on this very card, to whose timings the model was fitted, are left out.
    pub(super) fn is_pruned(&self) -> bool {
        Constants::column(self.target) > 0 && !self.thorough
    }

    /// Whether nothing is fixed and yet none of the options that are weighed first is legal.
    pub(super) fn is_last_resort(&self) -> bool {
        self.thorough && self.fixed == PartialPlan::default()
    }

    /// The best plan.
    pub(super) fn plan(&self) -> Result<Plan> {
        let tilings = self.tilings()?;
        let best = [ATTEMPTS, LISTED].into_iter().find_map(|most| self.plans(&tilings, most).next());
        let (split, name) = (self.invariant_split(), &self.target.name);
        let unsplit = || tilings.iter().map(|it| it.plan).find(|plan| plan.serial == split || split == 1);
        best.or_else(unsplit).ok_or_else(|| {
            error!(
                Unsupported,
                "no plan on {name} cuts this batch-invariant product in {split} slices. Use split=1."
            )
        })
    }

    /// The legal ones of the `most` best plans that divide one of the `tilings`, in order.
    pub(super) fn plans(&self, tilings: &[Costs], most: usize) -> impl Iterator<Item = Plan> {
        let best = self.best(tilings, most, |_| true).into_iter();
        best.filter_map(|(_, plan, division)| self.divided(&plan, division))
    }

    /// The `count` best pairs of one of the `tilings` and a division that `admits`, in order and with their times.
    pub(super) fn best(
        &self,
        tilings: &[Costs],
        count: usize,
        admits: impl Fn(&Plan) -> bool,
    ) -> Vec<(f64, Plan, Division)> {
        let rows = self.gemm.rows();
        let mut promising: Vec<_> =
            tilings.iter().map(|tiling| (tiling.floor(self.gemm, rows), tiling)).collect();
        promising.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut best: Vec<(f64, _, _)> = Vec::new();
        for (floor, tiling) in promising {
            if best.len() == count && best[count - 1].0 <= floor {
                break;
            }
            for division in
                self.divisions(tiling, rows).into_iter().filter(|it| admits(&it.applied(&tiling.plan)))
            {
                let time = tiling.estimate(self.gemm, division, rows).total;
                best.insert(best.partition_point(|other| other.0 <= time), (time, tiling.plan, division));
                best.truncate(count);
            }
        }
        best
    }

    /// The seconds that the product should take under `plan`, if that is legal.
    pub(super) fn time(&self, plan: &Plan) -> Option<f64> {
        Some(self.costs(plan).ok()?.estimate(self.gemm, Division::of(plan), self.gemm.rows()).total)
    }

    pub(super) fn costs(&self, plan: &Plan) -> Result<Costs, Refusal> {
        let design = Design::new(self.callers, self.target, plan, self.custom)?;
        Ok(Costs::new(self.callers, &design, self.target, &Constants::of(self.target)))
    }

    /// [`Self::tilings`] of the product in the form that it has.
    pub(super) fn tilings_as_it_is(&self) -> Result<Vec<Costs>> {
        let (first, mut progress) =
            (Plan { planes: self.gemm.is_in_planes(), ..Plan::fma() }, Progress::default());
        let mut starts = vec![(DECISIONS, first)];
        if self.gemm.batch_invariant && self.fixed.atom.is_none() {
            // Atoms round differently, so a row's bits stay the same only if M has no say: the first legal kind wins.
            let kinds = Search { thorough: true, ..*self }.atoms(&first);
            // So do decoders, and the one that takes the weight as its A comes first.
            let has_two_decoders = self.gemm.has_codes() && self.fixed.swap.is_none();
            let of_kind = |atom| match has_two_decoders {
                true => [true, false].map(|swap| (&DECISIONS[2..], Plan { atom, swap, ..first })).into(),
                false => vec![(&DECISIONS[1..], Plan { atom, ..first })],
            };
            let may_start = |(_, plan): &(_, Plan)| check_order(self.gemm, plan).is_ok();
            starts = kinds.into_iter().flat_map(of_kind).filter(may_start).collect();
        } else if self.fixed == PartialPlan::default() {
            // A matrix unit that cannot compute the product may use up all patience before FMAs get their turn.
            starts.push((&DECISIONS[1..], first));
        }
        for (decisions, start) in starts {
            for &(thorough, unusual) in &[(false, false), (true, false), (true, true)][self.thorough.into()..]
            {
                (progress.unusual, progress.designs) = (unusual, 0);
                if (Search { thorough, ..*self }).decide(decisions, start, &mut progress).is_ok() {
                    return Ok(progress.found);
                }
            }
        }
        let nothing = || error!(Unsupported, "no plan on {} has {}", self.target.name, self.fixed);
        Err(progress.nearest.map_or_else(nothing, |refusal| refusal.error))
    }

    /// Finds the legal ways to make the remaining `decisions` of `plan`, or else the furthest phase that refused.
    fn decide(&self, decisions: &[Decision], plan: Plan, progress: &mut Progress) -> Result<(), Phase> {
        let Some((decision, later)) = decisions.split_first() else {
            return self.weigh(plan, progress);
        };
        let Options { usual, unusual } = (decision.options)(self, plan);
        let (count, mut outcome) = (usual.len(), Err(Phase::Operands));
        let unusual = unusual.into_iter().filter(|option| progress.unusual && !usual.contains(option));
        let options: Vec<_> = usual.iter().copied().chain(unusual).collect();
        if options.is_empty() {
            return Err(decision.phase);
        }
        for (index, option) in options.into_iter().enumerate() {
            let enough = !decision.weighs_all
                || index >= count
                || progress.unusual && progress.found.len() >= UNUSUAL_PLANS;
            if outcome.is_ok() && enough || progress.unusual && progress.designs >= self.patience {
                break;
            }
            match (self.decide(later, option, progress), outcome) {
                (Err(phase), Err(_)) if phase < decision.phase => return Err(phase),
                (Err(phase), Err(furthest)) => outcome = Err(phase.max(furthest)),
                _ => outcome = Ok(()),
            }
        }
        outcome
    }

    fn weigh(&self, plan: Plan, progress: &mut Progress) -> Result<(), Phase> {
        progress.designs += 1;
        self.costs(&plan).map(|costs| progress.found.push(costs)).map_err(
            |refusal @ Refusal { phase, .. }| {
                progress.nearest =
                    progress.nearest.take().filter(|nearest| nearest.phase >= phase).or(Some(refusal));
                phase
            },
        )
    }
}
