//! A list of products and plans in which every two choices meet, if any plan can have both.

use std::collections::BTreeSet;

use warploom::{Plan, Result, Target};
use warploom_core::random::Random;

use crate::choices::Choice;
use crate::{Suite, generate};

/// Which pairs of a plan's choices a run brought together, such as `loader=async with store=staged`.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// The pairs that met.
    pub met: Vec<String>,
    /// The pairs that the planner refused, though it takes each of the two alone.
    pub refused: Vec<String>,
}

type Pair = [Choice; 2];

/// How many other pairs a product tries to serve beside the one that it was made for.
const PASSENGERS: usize = 6;

/// The seeds of [ragged](generate::ragged) products, each with a whole plan.
pub(crate) fn cover(suite: &Suite, target: &Target) -> Result<(Vec<(u64, Plan)>, Coverage)> {
    let mut choices = Vec::new();
    for choice in Choice::all() {
        choices.extend(first_to_take(suite, target, &[choice], 0)?.map(|_| choice));
    }
    choices.sort_unstable();
    let all = pairs(&choices);
    let (mut open, mut cases, mut refused) = (all.clone(), Vec::new(), BTreeSet::new());
    for seed in 1.. {
        let mut random = Random::new(seed);
        let Some(&pair) = open.iter().nth(random.below(open.len().max(1) as u64) as usize) else { break };
        open.remove(&pair);
        let Some((product, plan)) = first_to_take(suite, target, &pair, seed)? else {
            refused.insert(pair);
            continue;
        };
        let wishes = companions(&choices, pair, &open, &mut random);
        let case = generate::ragged(suite, product);
        let plan = case.planner(target).forced_further((pair.into(), plan), wishes)?;
        let made: Vec<_> = choices.iter().copied().filter(|choice| choice.is_in(&plan)).collect();
        for pair in pairs(&made) {
            open.remove(&pair);
            refused.remove(&pair);
        }
        cases.push((product, plan));
    }
    let names =
        |pairs: &BTreeSet<Pair>| pairs.iter().map(|[one, other]| format!("{one} with {other}")).collect();
    Ok((cases, Coverage { met: names(&(&all - &refused)), refused: names(&refused) }))
}

/// Every two of some sorted choices that have different keys.
fn pairs(choices: &[Choice]) -> BTreeSet<Pair> {
    let both = choices.iter().flat_map(|&one| choices.iter().map(move |&other| [one, other]));
    both.filter(|[one, other]| one.key < other.key).collect()
}

/// The seed of a product for which the planner takes these choices: a random one, or else one that suits most parts.
fn first_to_take(
    suite: &Suite,
    target: &Target,
    choices: &[Choice],
    seed: u64,
) -> Result<Option<(u64, Plan)>> {
    let kinds = generate::TIDY_TYPES.len() as u64;
    for product in seed * kinds..(seed + 1) * kinds {
        let plan = generate::ragged(suite, product).planner(target).forced(choices)?;
        if let Some(plan) = plan {
            return Ok(Some((product, plan)));
        }
    }
    Ok(None)
}

/// Choices for other keys, each the one that then brings the most open pairs together.
fn companions(choices: &[Choice], pair: Pair, open: &BTreeSet<Pair>, random: &mut Random) -> Vec<Choice> {
    let mut taken = pair.to_vec();
    for _ in 0..PASSENGERS {
        let gain =
            |new: Choice| taken.iter().filter(|&&old| open.contains(&[old.min(new), old.max(new)])).count();
        let free = choices.iter().filter(|new| taken.iter().all(|old| old.key != new.key));
        let best = free.map(|&new| (gain(new), random.bits(), new)).max();
        taken.extend(best.filter(|&(gain, ..)| gain > 0).map(|(.., new)| new));
    }
    taken.split_off(2)
}
