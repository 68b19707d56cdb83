//! Choosing plans so that every two choices meet, and not only those that the planner likes.

use std::collections::{BTreeMap, HashMap};

use warploom::{ErrorKind, Plan, Result};
use warploom_core::random::Random;

use crate::Suite;
use crate::case::Case;

/// Which pairs of parts a run brought together, of those that some legal plan offered.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// How many met.
    pub met: usize,
    /// Those that never did, such as `loader=async with store=staged`.
    pub missed: Vec<String>,
}

/// What has met so far. A choice such as `loader=tma` names a part; one such as `stages=4` is only a size.
#[derive(Default)]
pub(crate) struct Pairs {
    numbers: BTreeMap<String, usize>,
    is_part: Vec<bool>,
    has_met: HashMap<[usize; 2], bool>,
}

/// How many first meetings with a size are worth one of two parts.
const PART_WEIGHT: u64 = 1000;

impl Pairs {
    /// Gives `case` the legal plan with the most first meetings. It has none if the suite's own plan excludes it.
    pub(crate) fn assign(&mut self, case: Case, suite: &Suite, seed: u64) -> Result<Option<Case>> {
        let plans = match case.plans(&suite.device) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported && suite.plan != Plan::default() => {
                return Ok(None);
            }
            plans => plans?,
        };
        let (traits, mut random) = (traits(&case), Random::new(seed));
        let scored = plans.into_iter().map(|plan| {
            let choices = self.number(&plan, &traits);
            ((self.first_meetings(&choices), random.bits()), plan, choices)
        });
        let Some((_, plan, choices)) = scored.max_by_key(|&(score, ..)| score) else { return Ok(None) };
        self.has_met.extend(pairs(&choices).map(|pair| (pair, true)));
        Ok(Some(Case { plan, ..case }))
    }

    fn number(&mut self, plan: &Plan, traits: &[String]) -> Vec<usize> {
        let text = plan.to_string();
        let parts =
            text.split(',').map(|choice| (choice, !choice.ends_with(|last: char| last.is_ascii_digit())));
        let choices = parts.chain(traits.iter().map(|name| (name.as_str(), false)));
        let number = |(choice, is_part): (&str, bool)| {
            self.numbers.get(choice).copied().unwrap_or_else(|| {
                self.numbers.insert(choice.to_owned(), self.is_part.len());
                self.is_part.push(is_part);
                self.is_part.len() - 1
            })
        };
        choices.map(number).collect()
    }

    fn first_meetings(&mut self, choices: &[usize]) -> u64 {
        let new = pairs(choices).filter(|&pair| !*self.has_met.entry(pair).or_default());
        new.map(|[one, other]| if self.is_part[one] && self.is_part[other] { PART_WEIGHT } else { 1 }).sum()
    }

    pub(crate) fn coverage(&self) -> Coverage {
        let parts = || self.numbers.iter().filter(|&(_, &number)| self.is_part[number]);
        let mut coverage = Coverage::default();
        for ((one, &first), (other, &second)) in
            parts().flat_map(|one| parts().map(move |other| (one, other)))
        {
            match self.has_met.get(&[first, second]) {
                Some(true) => coverage.met += 1,
                Some(false) => coverage.missed.push(format!("{one} with {other}")),
                None => {}
            }
        }
        coverage
    }
}

fn pairs(choices: &[usize]) -> impl Iterator<Item = [usize; 2]> {
    let with_later = move |index: usize| {
        choices[index + 1..].iter().map(move |&other| [choices[index].min(other), choices[index].max(other)])
    };
    (0..choices.len()).flat_map(with_later)
}

/// What sends a product down different paths of the same parts.
fn traits(case: &Case) -> Vec<String> {
    let [a, b, output] = [&case.a, &case.b, &case.output].map(|operand| operand.strides.last() == Some(&1));
    vec![
        format!("type {}", case.a.dtype),
        format!("output of {} bytes", case.output.dtype.bytes()),
        format!("row-major operands {a} {b}"),
        format!("row-major output {output}"),
        format!("batched {}", case.output.shape.len() > 2),
        format!("addend {}", case.addend.is_some() || case.adds_in_place),
    ]
}

/// The value that a plan gives to `key`.
pub(crate) fn choice(plan: &Plan, key: &str) -> Option<String> {
    plan.to_string()
        .split(',')
        .find_map(|choice| Some(choice.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}
