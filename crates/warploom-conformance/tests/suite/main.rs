//! The conformance suite on the CPU, in the simulator, and on a real device.
//!
//! The tests of a real device are ignored unless asked for, and take their settings from the environment:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `WARPLOOM_TEST_DEVICE` | The device | `cuda` |
//! | `WARPLOOM_TEST_CASES` | How many random products | 200 |
//! | `WARPLOOM_TEST_SEED` | The first one's seed | 0 |
//! | `WARPLOOM_TEST_PLAN` | A partial plan that they must follow; those that cannot are left out | |
//! | `WARPLOOM_TEST_SECONDS` | When to stop starting more of them | no limit |
//! | `WARPLOOM_TEST_PITFALL` | Part of the name of the pitfalls to run | |
//! | `WARPLOOM_TEST_THREADS` | How many compile at once | every core |
//!
//! To repeat a failure, set its seed and its plan, and one case.

use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use warploom_conformance::{Coverage, Outcome, Suite};

fn setting<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    std::env::var(format!("WARPLOOM_TEST_{name}")).ok().map(|text| text.parse().expect(name))
}

fn suite(device: &str) -> Suite {
    Suite::new(&device.parse().unwrap())
}

fn real_suite() -> Suite {
    let mut suite = suite(&setting("DEVICE").unwrap_or("cuda".to_owned()));
    suite.plan = setting("PLAN").unwrap_or_default();
    suite.threads = setting("THREADS").unwrap_or(suite.threads);
    suite
}

/// Prints each failure as it comes, and fails at the end.
fn passes<R>(run: impl FnOnce(&mut (dyn FnMut(Outcome) + Send)) -> R) -> R {
    let (mut ran, mut failed) = (0, 0);
    let result = run(&mut |outcome| {
        ran += 1;
        if outcome.failure.is_some() {
            failed += 1;
            println!("{outcome}");
        }
    });
    println!("{} of {ran} passed", ran - failed);
    assert!(ran > 0 && failed == 0, "{failed} of {ran} failed");
    result
}

fn random(suite: &Suite, first: u64, cases: u64) -> Coverage {
    passes(|report| suite.random(first..first + cases, report))
}

#[test]
fn the_cpu_avoids_the_pitfalls() {
    passes(|report| suite("cpu").pitfalls("", report));
}

#[test]
fn the_cpu_computes_random_products() {
    random(&suite("cpu"), 0, 1000);
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_avoids_the_pitfalls() {
    passes(|report| real_suite().pitfalls(&setting::<String>("PITFALL").unwrap_or_default(), report));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_random_products() {
    let suite = Suite { time_limit: setting("SECONDS").map(Duration::from_secs), ..real_suite() };
    let Coverage { met, missed } =
        random(&suite, setting("SEED").unwrap_or(0), setting("CASES").unwrap_or(200));
    println!("{met} of {} pairs of parts met", met + missed.len());
}
