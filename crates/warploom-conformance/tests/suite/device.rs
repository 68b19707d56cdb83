//! The suite on a real device. These tests are ignored unless asked for, and take settings from the environment:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `WARPLOOM_TEST_DEVICE` | The device | `cuda` |
//! | `WARPLOOM_TEST_CASES` | How many random products | 400 |
//! | `WARPLOOM_TEST_SEED` | The first one's seed | 0 |
//! | `WARPLOOM_TEST_PLAN` | A partial plan that they must follow; those that cannot are left out | |
//! | `WARPLOOM_TEST_SECONDS` | When to stop starting more of them | no limit |
//! | `WARPLOOM_TEST_PITFALL` | Part of the name of the pitfalls to run | |
//! | `WARPLOOM_TEST_PROCESSES` | How many processes share the work | one for each core, up to 12 |
//! | `WARPLOOM_TEST_SHARE` | Which of them this is, from 0, if you start them yourself | all are started |
//!
//! To repeat a failure, set its seed and one case.

use std::time::Duration;

use warploom_conformance::Suite;

use crate::{alone, in_processes, meets_in_pairs, passes, setting};

/// Runs `test` in several processes, each on its share of the suite. Gives what the others printed.
pub(crate) fn in_shares(test: impl FnOnce(Suite)) -> Vec<String> {
    let _alone = alone();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let is_one_test = setting::<String>("PITFALL").is_some();
    let most = if is_one_test { 1 } else { setting("CASES").unwrap_or(12).clamp(1, 12) };
    let count = setting("PROCESSES").unwrap_or(cores.min(most));
    let Some(index) = setting("SHARE").or((count == 1).then_some(0)) else {
        return in_processes(count, &[("RAYON_NUM_THREADS", "1".as_ref())]);
    };
    test(Suite {
        share: (index, count),
        plan: setting("PLAN").unwrap_or_default(),
        time_limit: setting("SECONDS").map(Duration::from_secs),
        ..Suite::new(&setting::<String>("DEVICE").unwrap_or("cuda".to_owned()).parse().unwrap())
    });
    Vec::new()
}

pub(crate) fn seeds(usual_count: u64) -> std::ops::Range<u64> {
    let first = setting("SEED").unwrap_or(0);
    first..first + setting("CASES").unwrap_or(usual_count)
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_avoids_the_pitfalls() {
    let filter = setting::<String>("PITFALL").unwrap_or_default();
    in_shares(|suite| passes(|report| suite.pitfalls(&filter, report)));
}

#[test]
#[ignore = "needs a GPU"]
fn every_two_choices_meet_on_the_device() {
    in_shares(|suite| drop(meets_in_pairs(&suite)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_products() {
    in_shares(|suite| passes(|report| suite.random(seeds(400), report)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_epilogues() {
    in_shares(|suite| passes(|report| suite.epilogues(seeds(400), report)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_quantized_products() {
    in_shares(|suite| passes(|report| suite.quantized(seeds(400), report)));
}

#[test]
#[ignore = "needs a GPU with a matrix unit"]
fn the_device_keeps_the_bound_on_hard_f32_in_planes() {
    let plan = || setting("PLAN").unwrap_or("planes=yes".parse().unwrap());
    in_shares(|suite| passes(|report| Suite { plan: plan(), ..suite }.hard_f32(seeds(400), report)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_gives_the_same_bits_in_panels() {
    in_shares(|suite| {
        let suite = Suite { scratch_limit: Some(512 << 10), plan: "repack=both".parse().unwrap(), ..suite };
        passes(|report| suite.epilogues(seeds(48), report));
        passes(|report| suite.quantized(seeds(48), report));
        passes(|report| Suite { plan: Default::default(), ..suite }.hard_f32(seeds(48), report));
    });
}
