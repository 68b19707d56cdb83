//! The search over a plan's choices, one after the other.

use warploom_core::{Result, error};
use warploom_kernel::Target;

use super::options::{DECISIONS, first_plan};
use super::{Candidate, model};
use crate::design::{Design, Part, Refusal};
use crate::job::Job;
use crate::{PartialPlan, Plan};

/// When unusual options are needed, the search stops at so many plans, or gives up after sizing so many designs.
const UNUSUAL_PLANS: usize = 24;
const UNUSUAL_DESIGNS: u32 = 40_000;

pub(super) struct Search<'a> {
    pub job: &'a Job,
    pub target: &'a Target,
    pub fixed: PartialPlan,
    /// Whether the caller gives the accumulate step.
    pub custom: bool,
}

/// The ways in which one decision can go, as plans that have it made.
pub(super) struct Options {
    /// Those worth weighing, and those tried only when fixed choices rule all of the first out.
    pub usual: Vec<Plan>,
    pub unusual: Vec<Plan>,
}

pub(super) struct Decision {
    /// The first part that it bears on.
    pub part: Part,
    /// Whether all of its legal options are weighed, or only the first.
    pub weighs_all: bool,
    pub options: fn(&Search<'_>, Plan) -> Options,
}

#[derive(Default)]
struct Progress {
    unusual: bool,
    designs: u32,
    found: Vec<Candidate>,
    /// The refusal of the first plan among those that got furthest.
    nearest: Option<Refusal>,
}

impl Search<'_> {
    /// At least one candidate, the best first.
    pub(super) fn ranked(&self) -> Result<Vec<Candidate>> {
        let mut progress = Progress::default();
        for unusual in [false, true] {
            (progress.unusual, progress.designs) = (unusual, 0);
            if self.decide(DECISIONS, first_plan(), &mut progress).is_ok() {
                progress.found.sort_by_key(|candidate| candidate.estimate);
                return Ok(progress.found);
            }
        }
        let nothing = || error!(Unsupported, "no plan on {} has {}", self.target.name, self.fixed);
        Err(progress.nearest.map_or_else(nothing, |refusal| refusal.error))
    }

    /// Finds the legal ways to make the remaining decisions, or else the furthest part that refused.
    fn decide(&self, decisions: &[Decision], plan: Plan, progress: &mut Progress) -> Result<(), Part> {
        let Some((decision, later)) = decisions.split_first() else {
            return self.weigh(plan, progress);
        };
        let Options { usual, unusual } = (decision.options)(self, plan);
        let (count, mut outcome) = (usual.len(), Err(Part::Factors));
        let unusual = unusual.into_iter().filter(|option| progress.unusual && !usual.contains(option));
        let options: Vec<_> = usual.iter().copied().chain(unusual).collect();
        if options.is_empty() {
            return Err(decision.part);
        }
        for (index, option) in options.into_iter().enumerate() {
            let enough = !decision.weighs_all
                || index >= count
                || progress.unusual && progress.found.len() >= UNUSUAL_PLANS;
            if outcome.is_ok() && enough || progress.unusual && progress.designs >= UNUSUAL_DESIGNS {
                break;
            }
            match (self.decide(later, option, progress), outcome) {
                (Err(part), Err(_)) if part < decision.part => return Err(part),
                (Err(part), Err(furthest)) => outcome = Err(part.max(furthest)),
                _ => outcome = Ok(()),
            }
        }
        outcome
    }

    fn weigh(&self, plan: Plan, progress: &mut Progress) -> Result<(), Part> {
        progress.designs += 1;
        match Design::new(self.job, self.target, &plan, self.custom) {
            Ok(design) => {
                progress
                    .found
                    .push(Candidate { plan, estimate: model::estimate(&design, self.target).total() });
                Ok(())
            }
            Err(refusal) => {
                let part = refusal.part;
                if progress.nearest.as_ref().is_none_or(|nearest| nearest.part < part) {
                    progress.nearest = Some(refusal);
                }
                Err(part)
            }
        }
    }
}
