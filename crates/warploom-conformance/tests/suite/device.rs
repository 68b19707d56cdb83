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
//! | `WARPLOOM_TEST_PROCESSES` | How many processes share the work | one for each core, up to 8 |
//!
//! To repeat a failure, set its seed and its plan, and one case.

use std::time::Duration;

use warploom_conformance::{Coverage, Suite};

use crate::{alone, in_processes, passes, setting};

/// Runs `test` in several processes, each on its share of the suite.
fn in_shares(test: impl FnOnce(Suite)) {
    let _alone = alone();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let most = setting("CASES").filter(|&cases| cases > 0).unwrap_or(8).min(8);
    let count = setting("PROCESSES").unwrap_or(if setting::<String>("PITFALL").is_some() {
        1
    } else {
        cores.min(most)
    });
    let device = || setting::<String>("DEVICE").unwrap_or("cuda".to_owned()).parse().unwrap();
    match setting("SHARE").or((count == 1).then_some(0)) {
        Some(index) => test(Suite { share: (index, count), ..Suite::new(&device()) }),
        None => in_processes(count, &[]),
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_avoids_the_pitfalls() {
    in_shares(|suite| {
        passes(|report| suite.pitfalls(&setting::<String>("PITFALL").unwrap_or_default(), report))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_products() {
    in_shares(|mut suite| {
        suite.plan = setting("PLAN").unwrap_or_default();
        suite.time_limit = setting("SECONDS").map(Duration::from_secs);
        let first = setting("SEED").unwrap_or(0);
        let Coverage { met, missed } =
            passes(|report| suite.random(first..first + setting("CASES").unwrap_or(400), report));
        if suite.share.0 == 0 {
            crate::report(format_args!("{met} of {} pairs of parts met", met + missed.len()));
        }
    });
}

/// Runs `test` on each share of the seeds that the settings ask for.
fn with_seeds(test: impl FnOnce(Suite, std::ops::Range<u64>)) {
    in_shares(|suite| {
        let (plan, time_limit) =
            (setting("PLAN").unwrap_or_default(), setting("SECONDS").map(Duration::from_secs));
        let (first, cases) = (setting("SEED").unwrap_or(0), setting("CASES").unwrap_or(400));
        test(Suite { plan, time_limit, ..suite }, first..first + cases);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_epilogues() {
    with_seeds(|suite, seeds| passes(|report| suite.epilogues(seeds, report)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_quantized_products() {
    with_seeds(|suite, seeds| passes(|report| suite.quantized(seeds, report)));
}
