//! Which plans run on which problems. All of it is settled, and compiled, before anything is timed.

use std::time::Duration;

use rayon::prelude::*;
use warploom::{Device, Matmul, Plan, Result};

use crate::suite::{Problem, Row};

/// A problem with all that is timed on it. They share its data and its peer.
pub(super) struct Case {
    pub group: String,
    pub problem: Problem,
    pub entrants: Vec<Entrant>,
    pub constant_weight: bool,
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

pub(super) struct Entrant {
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
    pub constant_weight: bool,
}

impl Entrant {
    /// Every choice if the planner has made them, and otherwise those that are fixed.
    pub(super) fn plan(&self) -> &Plan {
        if let Ok(Some((plan, _))) = &self.planned { plan } else { &self.fixed }
    }
}

impl Case {
    pub(super) fn can_run(&self) -> bool {
        self.entrants.iter().any(|entrant| entrant.planned.is_ok())
    }

    pub(super) fn configure<'a>(&self, product: Matmul<'a>, plan: &Plan) -> Matmul<'a> {
        product.constant_weight(self.constant_weight).plan(plan.clone())
    }

    fn enter(&mut self, device: &Device, fixed: Plan, candidates: usize) {
        let origin = if fixed == Plan::default() { Origin::Default } else { Origin::Asked(fixed.clone()) };
        let mut ranked = self.ranked(device, &fixed).map(Vec::into_iter);
        let planned = ranked.as_mut().map(Iterator::next).map_err(|error| error.clone());
        self.entrants.push(Entrant { origin, fixed, planned });
        for (place, (plan, estimate)) in (2..=candidates).zip(ranked.into_iter().flatten()) {
            if !self
                .entrants
                .iter()
                .any(|entrant| matches!(&entrant.planned, Ok(Some((known, _))) if *known == plan))
            {
                let planned = Ok(Some((plan.clone(), estimate)));
                self.entrants.push(Entrant { origin: Origin::Candidate(place), fixed: plan, planned });
            }
        }
    }

    fn ranked(&self, device: &Device, fixed: &Plan) -> Result<Vec<(Plan, Duration)>> {
        let product = self.configure(self.problem.planned()?, fixed);
        let candidates = device.target().map_or(Ok(Vec::new()), |target| product.plans(&target))?;
        Ok(candidates.into_iter().map(|candidate| (candidate.plan, candidate.estimate)).collect())
    }

    /// The code of each kernel that it will run.
    pub(super) fn kernels(&self, target: &warploom::Target) -> Vec<Vec<u8>> {
        let plans = self.entrants.par_iter().filter_map(|entrant| entrant.planned.as_ref().ok()?.as_ref());
        let emit = |(plan, _): &(Plan, _)| self.configure(self.problem.planned()?, plan).emit(target);
        plans.flat_map(emit).flatten_iter().map(|kernel| kernel.code).collect()
    }
}

/// Gathers the rows that share a group and a problem, and plans them.
pub(super) fn cases(rows: Vec<Row>, device: &Device, requests: &Requests) -> Vec<Case> {
    let mut gathered: Vec<(Case, Vec<Plan>)> = Vec::new();
    for Row { group, problem, plan } in rows {
        match gathered.iter_mut().find(|(case, _)| case.group == group && case.problem == problem) {
            Some((_, plans)) => plans.push(plan),
            None => {
                let constant_weight = requests.constant_weight;
                gathered.push((Case { group, problem, entrants: Vec::new(), constant_weight }, vec![plan]));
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
            if case.entrants.iter().all(|entrant| entrant.fixed != *plan) {
                case.enter(device, plan.clone(), requests.candidates);
            }
        }
        case
    };
    gathered.into_par_iter().map(plan).collect()
}
