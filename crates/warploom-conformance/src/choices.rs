//! Forcing a plan's choices, so that tests meet every part and not only those that the planner likes.

use std::fmt;

use warploom::{ErrorKind, Plan, Result, Target};
use warploom_core::random::Random;

use crate::case::Case;

/// Every part, and of each size a few values that take different paths through the builder.
const KEYS: &[(&str, &[&str])] = &[
    ("atom", &["fma", "mma", "wgmma", "coopmat", "mfma", "wmma"]),
    ("threads", &["single", "block", "interleaved", "strided"]),
    ("order", &["rows", "columns"]),
    ("warps", &["4x1x2"]),
    ("kstep", &["4", "32"]),
    ("schedule", &["simple", "prefetch", "interleaved", "rotated"]),
    ("loader", &["sync", "async", "tma"]),
    ("loaders", &["1+2"]),
    ("vector", &["1", "2"]),
    ("transpose", &["no", "yes"]),
    ("stage", &["plain", "padded", "swizzled"]),
    ("stages", &["1", "2", "3"]),
    ("fills", &["2+1", "1+2"]),
    ("store", &["direct", "staged", "tma", "shifted"]),
    ("alias", &["no", "yes"]),
    ("defer", &["yes"]),
    ("ahead", &["yes"]),
    ("warm", &["2"]),
    ("split", &["3"]),
    ("reduce", &["global", "cluster"]),
    ("streamk", &["yes"]),
    ("serial", &["2"]),
    ("multicast", &["2x1", "1x2"]),
    ("persistent", &["no", "yes"]),
    ("pingpong", &["yes"]),
    ("lead", &["1"]),
    ("swap", &["yes"]),
    ("repack", &["a", "both"]),
];

/// What a choice, or any value of a key, needs of another key: one of some values, or if none is listed,
/// to be left to the planner. That is slow to find out that a plan cannot be had, so it is not asked for
/// choices that contradict these.
const NEEDS: &[(&[&str], &str, &[&str])] = &[
    (&["threads", "order", "kstep=4"], "atom", &["fma"]),
    (&["atom=wgmma"], "schedule", &["simple"]),
    (&["atom=wgmma"], "stage", &["swizzled"]),
    (&["atom=coopmat"], "stage", &["padded", "plain"]),
    (&["atom=coopmat"], "store", &["staged"]),
    (&["loaders", "vector", "transpose", "stage=padded"], "loader", &["sync", "async"]),
    (&["fills"], "schedule", &["rotated"]),
    (&["fills"], "warps", &[]),
    (&["schedule=rotated"], "loader", &["sync"]),
    (&["schedule=rotated"], "loaders", &[]),
    (&["schedule=rotated"], "stages", &["1"]),
    (&["multicast", "pingpong", "ahead", "lead", "streamk"], "loader", &["tma"]),
    (&["defer"], "loader", &["tma", "sync", "async"]),
    (&["defer", "pingpong", "streamk"], "persistent", &["yes"]),
    (&["defer", "pingpong", "ahead", "streamk"], "alias", &["no"]),
    (&["defer", "pingpong", "ahead"], "warps", &[]),
    (&["lead", "streamk"], "pingpong", &[]),
    (&["streamk"], "repack", &[]),
    (&["lead"], "atom", &["wgmma"]),
    (&["lead"], "warps", &[]),
    (&["lead"], "stages", &["2", "3"]),
    (&["ahead", "streamk", "serial"], "split", &[]),
    (&["serial"], "atom", &["fma", "mma", "wgmma", "mfma", "wmma"]),
    (&["defer", "pingpong", "lead", "reduce", "streamk"], "serial", &[]),
    (&["reduce"], "split", &["3"]),
    (&["reduce=cluster"], "persistent", &["no"]),
    (&["reduce=cluster"], "multicast", &[]),
];

/// One key's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Choice {
    pub(crate) key: &'static str,
    value: &'static str,
}

impl Choice {
    pub(crate) fn all() -> Vec<Self> {
        KEYS.iter().flat_map(|&(key, values)| values.iter().map(move |&value| Self { key, value })).collect()
    }

    pub(crate) fn is_in(self, plan: &Plan) -> bool {
        value_of(plan, self.key).is_some_and(|value| value == self.value)
    }

    /// The other keys that it bears on, each with the values that it allows.
    fn needs(self) -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
        let is_named =
            move |name: &&str| *name == self.key || name.split_once('=') == Some((self.key, self.value));
        NEEDS
            .iter()
            .filter(move |(names, ..)| names.iter().any(is_named))
            .map(|&(_, key, values)| (key, values))
    }
}

/// The choices with those that they need, unless they contradict one another.
fn completed(choices: &[Choice]) -> Option<Vec<Choice>> {
    let mut all = choices.to_vec();
    let needs = || choices.iter().flat_map(|choice| choice.needs());
    let is_allowed =
        |choice: &Choice| needs().all(|(key, values)| key != choice.key || values.contains(&choice.value));
    for (key, values) in needs().filter(|(_, values)| !values.is_empty()) {
        if all.iter().all(|choice| choice.key != key) {
            all.push(values.iter().map(|&value| Choice { key, value }).find(is_allowed)?);
        }
    }
    if !all.iter().all(is_allowed) {
        return None;
    }
    // Only a kernel whose loads have warps of their own can defer its stores.
    let has = |key, value| all.contains(&Choice { key, value });
    if has("defer", "yes") && !has("loader", "tma") && !has("loaders", "1+2") {
        all.push(Choice { key: "loaders", value: "1+2" });
    }
    if all.len() > choices.len() { completed(&all) } else { Some(all) }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

/// The value that a plan gives to `key`.
pub(crate) fn value_of(plan: &Plan, key: &str) -> Option<String> {
    let text = plan.to_string();
    text.split(',').find_map(|choice| Some(choice.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}

/// A product's planner: the best plan that makes some fixed choices, beside the product's `own`.
pub(crate) struct Planner<'a> {
    pub(crate) own: &'a Plan,
    pub(crate) best: Box<dyn Fn(Plan) -> Result<Plan> + 'a>,
}

impl Planner<'_> {
    /// The best plan that makes these choices, unless the planner refuses them.
    pub(crate) fn forced(&self, choices: &[Choice]) -> Result<Option<Plan>> {
        let Some(all) = completed(choices) else { return Ok(None) };
        let words: Vec<_> = all.iter().map(Choice::to_string).chain([self.own.to_string()]).collect();
        // The words are sound, so they fail to parse only if they give a key two values.
        let Ok(fixed) = words.join(",").parse() else { return Ok(None) };
        match (self.best)(fixed) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => Ok(None),
            // A plan leaves out a key that means nothing beside its other choices.
            plan => {
                plan.map(|plan| Some(plan).filter(|plan| choices.iter().all(|choice| choice.is_in(plan))))
            }
        }
    }

    /// The best plan that makes as many as it can of `wishes`, in order, beside the choices in `made`.
    pub(crate) fn forced_further(
        &self,
        (mut made, mut plan): (Vec<Choice>, Plan),
        wishes: impl IntoIterator<Item = Choice>,
    ) -> Result<Plan> {
        for wish in wishes {
            made.push(wish);
            if !wish.is_in(&plan) {
                match self.forced(&made)? {
                    Some(found) => plan = found,
                    None => _ = made.pop(),
                }
            }
        }
        Ok(plan)
    }

    /// A plan with up to three random choices, or with none for seed 0. There is none if the own plan is illegal.
    pub(crate) fn random(&self, seed: u64) -> Result<Option<Plan>> {
        let plan = match (self.best)(self.own.clone()) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported && *self.own != Plan::default() => {
                return Ok(None);
            }
            plan => plan?,
        };
        let (mut random, all) = (Random::new(!seed), Choice::all());
        let wishes = (0..random.below(4).min(seed)).map(|_| random.pick(&all));
        self.forced_further((Vec::new(), plan), wishes).map(Some)
    }
}

impl Case {
    pub(crate) fn planner<'a>(&'a self, target: &'a Target) -> Planner<'a> {
        Planner { own: &self.plan, best: Box::new(move |fixed| self.best_plan(target, fixed)) }
    }

    /// This product under a [random](Planner::random) plan.
    pub(crate) fn under_random_plan(self, target: Option<&Target>, seed: u64) -> Result<Option<Self>> {
        let Some(target) = target else { return Ok(Some(self)) };
        let plan = self.planner(target).random(seed)?;
        Ok(plan.map(|plan| Self { plan, ..self }))
    }
}
