//! Forcing a plan's choices, so that tests meet every part and not only those that the planner likes.

use std::fmt;

use warploom::{ErrorKind, Plan, Result, Target};
use warploom_core::random::Random;

use crate::case::Case;

/// Every part, and of each size a few values that take different paths through the builder.
const KEYS: &[(&str, &[&str])] = &[
    ("atom", &["fma", "mma", "wgmma", "coopmat", "mfma", "wmma"]),
    ("threads", &["single", "block", "interleaved"]),
    ("order", &["rows", "columns"]),
    ("warps", &["4x1x2"]),
    ("kstep", &["4", "32"]),
    ("schedule", &["simple", "prefetch", "interleaved"]),
    ("loader", &["sync", "async", "tma"]),
    ("loaders", &["1+2"]),
    ("vector", &["1", "2"]),
    ("transpose", &["no", "yes"]),
    ("stage", &["plain", "padded", "swizzled"]),
    ("stages", &["1", "2", "3"]),
    ("store", &["direct", "staged", "tma", "shifted"]),
    ("alias", &["no", "yes"]),
    ("defer", &["yes"]),
    ("split", &["3"]),
    ("reduce", &["global", "cluster"]),
    ("multicast", &["2x1", "1x2"]),
    ("persistent", &["no", "yes"]),
    ("pingpong", &["yes"]),
    ("swap", &["yes"]),
    ("repack", &["a", "both"]),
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

    /// A plan leaves out a key that means nothing beside its other choices. Each of these gives it a meaning.
    fn enablers(self) -> impl Iterator<Item = Self> {
        let choices: &[_] = match self.key {
            "threads" | "order" => &[("atom", "fma")],
            "loaders" | "vector" | "transpose" => &[("loader", "sync")],
            "multicast" => &[("loader", "tma")],
            "defer" | "pingpong" => &[("loader", "tma"), ("loaders", "1+2")],
            "reduce" => &[("split", "2")],
            _ => &[],
        };
        choices.iter().map(|&(key, value)| Self { key, value })
    }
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

impl Case {
    /// The best plan that makes these choices beside the case's own, unless the planner refuses them.
    pub(crate) fn forced(&self, target: &Target, choices: &[Choice]) -> Result<Option<Plan>> {
        let words: Vec<_> = choices.iter().map(Choice::to_string).chain([self.plan.to_string()]).collect();
        // The words are sound, so they fail to parse only if they give a key two values.
        let Ok(fixed) = words.join(",").parse() else { return Ok(None) };
        let plan = match self.best_plan(target, fixed) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => return Ok(None),
            plan => plan?,
        };
        let Some(idle) = choices.iter().find(|choice| !choice.is_in(&plan)) else { return Ok(Some(plan)) };
        let enablers = idle.enablers().filter(|enabler| !choices.contains(enabler));
        let mut plans = enablers.map(|enabler| self.forced(target, &[choices, &[enabler]].concat()));
        plans.find_map(Result::transpose).transpose()
    }

    /// The best plan that makes as many as it can of `wishes`, in order, beside the choices in `made`.
    pub(crate) fn forced_further(
        &self,
        target: &Target,
        (mut made, mut plan): (Vec<Choice>, Plan),
        wishes: impl IntoIterator<Item = Choice>,
    ) -> Result<Plan> {
        for wish in wishes {
            made.push(wish);
            if !wish.is_in(&plan) {
                match self.forced(target, &made)? {
                    Some(found) => plan = found,
                    None => _ = made.pop(),
                }
            }
        }
        Ok(plan)
    }

    /// This product under a plan with up to three random choices. There is none if its own plan is illegal.
    pub(crate) fn under_random_plan(self, target: Option<&Target>, seed: u64) -> Result<Option<Self>> {
        let Some(target) = target else { return Ok(Some(self)) };
        let plan = match self.best_plan(target, self.plan.clone()) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported && self.plan != Plan::default() => {
                return Ok(None);
            }
            plan => plan?,
        };
        let (mut random, all) = (Random::new(!seed), Choice::all());
        let wishes = (0..random.below(4)).map(|_| random.pick(&all));
        Ok(Some(Self { plan: self.forced_further(target, (Vec::new(), plan), wishes)?, ..self }))
    }
}
