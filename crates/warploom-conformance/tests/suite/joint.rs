//! Siblings, sums of products and groups along K, on every kind of device.

use warploom_conformance::Suite;

use crate::device::{in_shares, seeds};
use crate::{passes, suite};

fn computes_both(suite: &Suite, seeds: std::ops::Range<u64>) {
    passes(|report| suite.siblings(seeds.clone(), report));
    passes(|report| suite.sums(seeds, report));
}

#[test]
fn the_cpu_computes_siblings_and_sums() {
    computes_both(&suite("cpu"), 0..300);
}

#[test]
fn the_simulator_computes_siblings_and_sums() {
    for (seeds, target) in [(0..24, "sm_90a"), (30..34, "sm_80"), (40..44, "vulkan"), (50..54, "gfx942")] {
        computes_both(&suite(&format!("sim:{target}")), seeds);
    }
}

#[test]
fn the_simulator_computes_siblings_and_sums_under_split_k() {
    for (seeds, plan) in [(60..66, "split=3,reduce=global"), (70..76, "split=2,reduce=cluster,swap=yes")] {
        computes_both(&Suite { plan: plan.parse().unwrap(), ..suite("sim:sm_90a") }, seeds);
    }
}

#[test]
fn groups_may_divide_k() {
    let devices = [
        (0..200, "cpu"),
        (0..24, "sim:sm_90a"),
        (30..36, "sim:sm_80"),
        (40..44, "sim:vulkan"),
        (50..54, "sim:gfx942"),
    ];
    for (seeds, device) in devices {
        passes(|report| suite(device).k_groups(seeds, report));
    }
}

#[test]
fn tma_stops_where_a_group_along_k_ends() {
    for (seeds, plan) in [(100..120, "loader=tma"), (140..146, "multicast=2x1")] {
        let suite = Suite { plan: plan.parse().unwrap(), ..suite("sim:sm_90a") };
        passes(|report| suite.k_groups(seeds, report));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn groups_may_divide_k_on_the_device() {
    in_shares(|suite| passes(|report| suite.k_groups(seeds(96), report)));
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_computes_siblings_and_sums() {
    in_shares(|suite| computes_both(&suite, seeds(120)));
}
