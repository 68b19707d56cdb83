//! Very many random products on few kernels: each of several kinds in many sizes, under one plan.

use std::cell::Cell;

use warploom::{Plan, Result};
use warploom_core::random::Random;

use crate::epilogues::Fused;
use crate::joint::Joint;
use crate::quantized::Quantized;
use crate::{Outcome, Suite, generate, hard};

/// Verifies a seed's product, and gives its plan, unless the suite's own excludes it.
type Kind = fn(&Suite, u64) -> Result<Option<Plan>>;

/// Each kind of product, the choices that it asks for, and what is added to its K.
const KINDS: [(Kind, &str, usize); 10] = [
    (plain, "", 0),
    (plain, "", 0),
    (plain, "streamk=yes", 6000),
    (|suite, seed| planned(suite, hard::case(suite, seed), seed), "planes=yes", 0),
    (|suite, seed| Fused::in_f32(suite, seed).verify(suite), "planes=yes", 0),
    (|suite, seed| Fused::new(suite, seed).verify(suite), "", 0),
    (|suite, seed| Ok(Quantized::random(suite, seed).verify_if_planned(suite)?.map(|(plan, _)| plan)), "", 0),
    (|suite, seed| Joint::siblings(suite, seed).verify(suite), "", 0),
    (|suite, seed| Joint::sum(suite, seed).verify(suite), "", 0),
    (|suite, seed| Joint::k_groups(suite, seed).verify(suite), "", 0),
];

fn plain(suite: &Suite, seed: u64) -> Result<Option<Plan>> {
    planned(suite, generate::case(suite, seed), seed)
}

fn planned(suite: &Suite, case: crate::Case, seed: u64) -> Result<Option<Plan>> {
    let Some(case) = case.under_random_plan(suite.device.target().as_ref(), seed)? else { return Ok(None) };
    case.verify(suite).map(|_| Some(case.plan))
}

impl Suite {
    /// Runs up to `count` products for each seed, of one kind and in different sizes. Those grow by multiples of 16, and
    /// all take the first one's plan, so they take little compiling. Gives the number of products that have run.
    pub fn variants(&self, seeds: impl Iterator<Item = u64>, count: u64, report: impl FnMut(Outcome)) -> u64 {
        let products = &Cell::new(0);
        let run = move |seed: u64| {
            // The generators have uses of their own for a seed's remainders.
            let (random, mut has_run) = (&mut Random::new(!seed), false);
            let (kind, choices, depth) = random.pick(&KINDS);
            let choices = if self.device.is_cpu() { "" } else { choices };
            let mut suite = Suite { plan: format!("{},{choices}", self.plan).parse()?, ..self.clone() };
            for _ in 0..count {
                suite.growth = [0, 0, depth].map(|least| least + 16 * random.below(10) as usize);
                match kind(&suite, seed)? {
                    Some(plan) => (suite.plan, has_run) = (plan, true),
                    // A size may rule the plan out.
                    None if has_run => continue,
                    None => return Ok(None),
                }
                products.set(products.get() + 1);
            }
            Ok(Some(()))
        };
        self.run_all(seeds.map(|seed| (format!("variants of seed {seed}"), move || run(seed))), report);
        products.get()
    }
}
