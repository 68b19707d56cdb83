//! Very many products of every kind, with no growth in memory. `WARPLOOM_TEST_CASES` counts their plans.

use warploom_conformance::{Scale, Suite};

use crate::device::{in_shares, seeds};
use crate::{passes, report};

/// A few plans and sizes do not suit each other, which leaves over 100,000 products.
const PLANS: u64 = 600;
const PRODUCTS_PER_PLAN: u64 = 220;

/// The host's allocator may move this much about without anything being lost.
const HOST_SLACK: u64 = 4 << 20;
/// Now and then it moves more, but only a leak does so every time.
const REPEATS: u32 = 3;

/// The bytes of this process that are in host memory.
fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this test needs Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_endures_many_products() {
    let seeds = seeds(PLANS);
    let printed = in_shares(|suite| {
        let (suite, mut ran) = (Suite { scale: Scale::Small, ..suite }, 0);
        let products = passes(|report| {
            suite.variants(seeds.clone(), PRODUCTS_PER_PLAN, |outcome| {
                ran += 1;
                report(outcome);
            })
        });
        println!("\nproducts {products}");

        // Each new kernel takes memory, so growth shows in products that have run before.
        let grows = |_| {
            let (before, again) = (resident_bytes(), seeds.clone().take((ran / 16 + 1) * suite.share.1));
            passes(|report| suite.variants(again, PRODUCTS_PER_PLAN, report));
            let after = resident_bytes();
            report(format_args!("host {before} then {after} bytes"));
            after > before + HOST_SLACK
        };
        assert!(!(0..REPEATS).all(grows), "the host's memory grew each time that the same products ran");
        suite.device.synchronize().unwrap();
        let left = suite.device.allocated_bytes().unwrap();
        assert_eq!(left.unwrap_or(0), 0, "bytes are left on the device");
    });
    let lines = printed.iter().flat_map(|text| text.lines());
    let products: u64 = lines.filter_map(|line| line.strip_prefix("products ")?.parse::<u64>().ok()).sum();
    if !printed.is_empty() {
        report(format_args!("{products} products in all"));
        assert!(
            2 * products >= seeds.count() as u64 * PRODUCTS_PER_PLAN,
            "too few have a plan, or time ran out"
        );
    }
}

#[test]
fn every_kind_of_product_has_variants() {
    let suite = crate::suite("sim:sm_90a");
    assert!(passes(|report| suite.variants(0..16, 2, report)) >= 24);
}
