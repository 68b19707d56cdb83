//! The conformance suite on the CPU, in the simulator, and on real devices, which `device.rs` explains.

mod caches;
mod cuda;
mod device;
mod faults;
mod joint;
mod machines;
mod simulated;
mod soak;

use std::ffi::OsStr;
use std::fmt::Debug;
use std::process::Command;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use warploom_conformance::{Coverage, Outcome, Scale, Suite};

fn setting<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    std::env::var(format!("WARPLOOM_TEST_{name}")).ok().map(|text| text.parse().expect(name))
}

/// Gives a test the real device to itself. A graph's capture would be spoilt by other threads' work.
fn alone() -> MutexGuard<'static, ()> {
    static DEVICE: Mutex<()> = Mutex::new(());
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the calling test again in `count` processes at once, which find their number in the setting `SHARE`.
/// Gives what each printed.
fn in_processes(count: usize, variables: &[(&str, &OsStr)]) -> Vec<String> {
    let this_test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let start = |index: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&this_test, "--exact", "--include-ignored", "--nocapture"])
            .envs(variables.iter().copied());
        command
            .env("WARPLOOM_TEST_SHARE", index.to_string())
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..count).map(start).collect();
    let outputs = children.into_iter().map(|child| child.wait_with_output().unwrap());
    let printed: Vec<_> =
        outputs.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).collect();
    let failed = printed.iter().filter(|text| !text.contains("ok. 1 passed"));
    assert_eq!(failed.count(), 0, "of {count} processes, some failed");
    printed
}

/// Prints each failure as it comes, and fails at the end.
fn passes<R>(run: impl FnOnce(&mut dyn FnMut(Outcome)) -> R) -> R {
    let (mut ran, mut failed) = (0, 0);
    let result = run(&mut |outcome| {
        ran += 1;
        if outcome.failure.is_some() {
            failed += 1;
            report(outcome);
        }
    });
    report(format_args!("{} of {ran} passed", ran - failed));
    assert!(ran > 0 && failed == 0, "{failed} of {ran} failed");
    result
}

fn meets_in_pairs(suite: &Suite) -> Coverage {
    let coverage = passes(|report| suite.pairs(report).unwrap());
    if suite.share.0 == 0 {
        let Coverage { met, refused } = &coverage;
        report(format_args!("{} pairs of choices meet; the planner refuses {refused:#?}", met.len()));
    }
    coverage
}

/// In one piece, so that processes do not mix their lines.
fn report(what: impl std::fmt::Display) {
    let line = format!("{what}\n");
    eprint!("{line}");
}

fn suite(device: &str) -> Suite {
    Suite::new(&device.parse().unwrap())
}

#[test]
fn the_cpu_avoids_the_pitfalls() {
    passes(|report| suite("cpu").pitfalls("", report));
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn the_cpu_avoids_the_pitfalls_at_full_scale() {
    passes(|report| Suite { scale: Scale::Full, ..suite("cpu") }.pitfalls("", report));
}

#[test]
fn the_cpu_computes_random_products() {
    passes(|report| suite("cpu").random(0..1000, report));
}

#[test]
fn the_cpu_computes_random_epilogues() {
    passes(|report| suite("cpu").epilogues(0..1000, report));
}

#[test]
fn the_cpu_computes_random_quantized_products() {
    passes(|report| suite("cpu").quantized(0..450, report));
}

#[test]
fn the_simulator_computes_random_quantized_products() {
    for (seeds, target) in [(0..15, "sm_90a"), (36..42, "sm_80"), (48..51, "vulkan"), (57..60, "gfx942")] {
        passes(|report| suite(&format!("sim:{target}")).quantized(seeds, report));
    }
}
