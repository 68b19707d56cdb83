//! Which plans run on which problems. All of it is settled, and compiled, before anything is timed.

use std::time::Duration;

use clap::Args;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use warploom::{Device, Matmul, Plan, Result};

use crate::suite::{Problem, Row};

/// With `--varied`, no candidate's estimate is more than this many times the first one's.
const HOPELESS: u32 = 3;
/// The keys in which varied candidates differ. Each of a value's sizes counts by itself.
const VARIED: &str = "atom tile warps threads transpose loader store split reduce multicast swap repack blocks pingpong \
                      persistent planes spread overlap serial";
/// The differences that make up for an estimate which is e times as long.
const DIFFERENCES_FOR_SLOWNESS: f64 = 8.0;

/// The options that every call of a run is given.
#[derive(Args, Clone, Copy, Serialize, Deserialize)]
pub(super) struct CallOptions {
    /// Promises that no earlier kernel writes B
    #[arg(long)]
    constant_weight: bool,
    /// Plans each product for its own M alone, outside its weight's kernel set
    #[arg(long)]
    fixed_size: bool,
    /// Makes a row's bits independent of the other rows and of their number
    #[arg(long)]
    batch_invariant: bool,
}

impl CallOptions {
    pub(super) fn applied(self, product: Matmul<'_>) -> Matmul<'_> {
        let Self { constant_weight, fixed_size, batch_invariant } = self;
        product.constant_weight(constant_weight).fixed_size(fixed_size).batch_invariant(batch_invariant)
    }

    /// Each option's name, and whether it is on.
    pub(super) fn named(self) -> [(&'static str, bool); 3] {
        [
            ("constant_weight", self.constant_weight),
            ("fixed_size", self.fixed_size),
            ("batch_invariant", self.batch_invariant),
        ]
    }
}

/// A problem with all that is timed on it. They share its data and its peer.
pub(super) struct Case {
    pub group: String,
    pub problem: Problem,
    pub contenders: Vec<Contender>,
    pub options: CallOptions,
}

/// Why a plan is timed.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    /// Nothing is fixed.
    Default,
    /// The suite or the command fixes these choices.
    Asked(Plan),
    /// It has this place, from 1, among the planner's best.
    Candidate(usize),
}

/// One plan that is timed for a case.
pub(super) struct Contender {
    pub origin: Origin,
    /// The choices that the call is given.
    pub fixed: Plan,
    /// The planner's choice and its estimate, which a CPU has not; or why it cannot run.
    pub planned: Result<Option<(Plan, Duration)>>,
}

/// What the command asks beside the suite.
pub(super) struct Requests<'a> {
    pub plans: &'a [Plan],
    pub candidates: usize,
    pub varied: bool,
    pub options: CallOptions,
}

impl Contender {
    /// Every choice if the planner has made them, and otherwise those that are fixed.
    pub(super) fn plan(&self) -> &Plan {
        if let Ok(Some((plan, _))) = &self.planned { plan } else { &self.fixed }
    }
}

impl Case {
    pub(super) fn can_run(&self) -> bool {
        self.contenders.iter().any(|contender| contender.planned.is_ok())
    }

    pub(super) fn configure<'a>(&self, product: Matmul<'a>, plan: &Plan) -> Matmul<'a> {
        self.options.applied(product).plan(plan.clone())
    }

    fn enter(&mut self, device: &Device, fixed: Plan, requests: &Requests) {
        let origin = if fixed == Plan::default() { Origin::Default } else { Origin::Asked(fixed.clone()) };
        let ranked = self.ranked(device, &fixed, requests.candidates > 1);
        let planned = ranked.as_ref().map(|ranked| ranked.first().cloned()).map_err(Clone::clone);
        self.contenders.push(Contender { origin, fixed, planned });
        let ranked = ranked.unwrap_or_default();
        let count = requests.candidates.min(ranked.len());
        let places = if requests.varied { varied(&ranked, count) } else { (0..count).collect() };
        for place in places.into_iter().skip(1) {
            let (plan, estimate) = ranked[place].clone();
            if !self
                .contenders
                .iter()
                .any(|contender| matches!(&contender.planned, Ok(Some((known, _))) if *known == plan))
            {
                let planned = Ok(Some((plan.clone(), estimate)));
                self.contenders.push(Contender {
                    origin: Origin::Candidate(place + 1),
                    fixed: plan,
                    planned,
                });
            }
        }
    }

    /// The plan that a captured call runs under the `fixed` choices, with its estimate, and then any `rivals`.
    fn ranked(&self, device: &Device, fixed: &Plan, rivals: bool) -> Result<Vec<(Plan, Duration)>> {
        let product = self.configure(self.problem.planned()?, fixed);
        let Some(target) = device.target() else { return Ok(Vec::new()) };
        // This stores the weight's kernel set, which the worker would otherwise search for while the device idles.
        let first = product.prepared_candidate(&target)?;
        let mut others = if rivals { product.plans(&target)? } else { Vec::new() };
        others.retain(|candidate| candidate.plan != first.plan);
        others.sort_by_key(|candidate| candidate.estimate);
        Ok([first].into_iter().chain(others).map(|candidate| (candidate.plan, candidate.estimate)).collect())
    }

    /// The code of each kernel that it will run.
    pub(super) fn kernels(&self, target: &warploom::Target) -> Vec<Vec<u8>> {
        let plans =
            self.contenders.par_iter().filter_map(|contender| contender.planned.as_ref().ok()?.as_ref());
        let emit = |(plan, _): &(Plan, _)| self.configure(self.problem.planned()?, plan).emit(target);
        plans.flat_map(emit).flatten_iter().map(|kernel| kernel.code).collect()
    }
}

/// The indices of up to `count` of the `ranked` plans, no two of which agree in all [`VARIED`] keys. The first quarter
/// are the best such. Each other one is the most unlike those before it, for how slow it seems.
fn varied(ranked: &[(Plan, Duration)], count: usize) -> Vec<usize> {
    let Some(&(_, best)) = ranked.first() else { return Vec::new() };
    let hopeful = ranked.iter().take_while(|(_, estimate)| *estimate <= HOPELESS * best);
    let texts: Vec<_> = hopeful.map(|(plan, _)| plan.to_string()).collect();
    let differences = |a: usize, b: usize| -> usize {
        let in_key = |key: &str| {
            let value =
                |at: usize| texts[at].split(',').find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
            let [a, b] = [a, b].map(|at| value(at).unwrap_or_default().split('x'));
            a.zip(b).filter(|(a, b)| a != b).count()
        };
        VARIED.split(' ').map(in_key).sum()
    };
    let (mut taken, mut nearest) = (vec![0], Vec::from_iter((0..texts.len()).map(|at| differences(0, at))));
    while taken.len() < count {
        let merit = |&at: &usize| {
            let novelty = if 4 * taken.len() < count { 0.0 } else { nearest[at] as f64 };
            novelty - DIFFERENCES_FOR_SLOWNESS * ranked[at].1.div_duration_f64(best).ln()
        };
        let unlike = (0..texts.len()).filter(|&at| nearest[at] > 0);
        let Some(next) = unlike.max_by(|a, b| merit(a).total_cmp(&merit(b))) else { break };
        nearest.iter_mut().zip(0..).for_each(|(nearest, at)| *nearest = differences(next, at).min(*nearest));
        taken.push(next);
    }
    taken.sort_unstable();
    taken
}

/// Gathers the rows that share a group and a problem, and plans them.
pub(super) fn cases(rows: Vec<Row>, device: &Device, requests: &Requests) -> Vec<Case> {
    let mut gathered: Vec<(Case, Vec<Plan>)> = Vec::new();
    for Row { group, problem, plan } in rows {
        match gathered.iter_mut().find(|(case, _)| case.group == group && case.problem == problem) {
            Some((_, plans)) => plans.push(plan),
            None => {
                let options = requests.options;
                gathered.push((Case { group, problem, contenders: Vec::new(), options }, vec![plan]));
            }
        }
    }
    let plan = |(mut case, own): (Case, Vec<Plan>)| {
        // The command's plans stand in for the default, and so leave a row that has its own alone.
        let fixed = own.iter().flat_map(|plan| match requests.plans {
            asked @ [_, ..] if *plan == Plan::default() => asked,
            _ => std::slice::from_ref(plan),
        });
        for plan in fixed {
            if case.contenders.iter().all(|contender| contender.fixed != *plan) {
                case.enter(device, plan.clone(), requests);
            }
        }
        case
    };
    gathered.into_par_iter().map(plan).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varied_candidates_are_the_most_unlike_of_those_that_may_be_fast() {
        let plans = "split=1 split=1,stages=3 split=2 split=3,swap=yes split=4 split=5".split(' ');
        let times = [100, 101, 102, 110, 300, 301].map(Duration::from_micros);
        let ranked: Vec<_> = plans.map(|plan| plan.parse().unwrap()).zip(times).collect();
        assert_eq!(varied(&ranked, 12), [0, 2, 3, 4]);
        assert_eq!(varied(&ranked, 2), [0, 3]);
        assert_eq!(varied(&ranked, 1), [0]);
    }
}
