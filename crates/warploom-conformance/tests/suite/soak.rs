//! Very many products on many kernels, with no growth in memory. `WARPLOOM_TEST_CASES` counts the kernels.

use std::collections::HashSet;

use warploom_conformance::{Scale, Suite};

use crate::device::{in_shares, seeds};
use crate::{passes, report};

const KERNELS: u64 = 560;
const PRODUCTS_PER_KERNEL: u64 = 36;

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
    let seeds = seeds(KERNELS);
    let printed = in_shares(|suite| {
        let (suite, mut ran) = (Suite { scale: Scale::Small, ..suite }, 0);
        let kernels = passes(|report| {
            suite.variants(seeds.clone(), PRODUCTS_PER_KERNEL, |outcome| {
                ran += 1;
                report(outcome);
            })
        });
        kernels.iter().for_each(|kernel| println!("\nkernel {kernel}"));
        println!("\nproducts {}", ran as u64 * PRODUCTS_PER_KERNEL);

        // Each new kernel takes memory, so growth shows in products that have run before.
        let grows = |_| {
            let (before, again) = (resident_bytes(), seeds.clone().take((ran / 8 + 1) * suite.share.1));
            passes(|report| suite.variants(again, PRODUCTS_PER_KERNEL, report));
            let after = resident_bytes();
            report(format_args!("host {before} then {after} bytes"));
            after > before + HOST_SLACK
        };
        assert!(!(0..REPEATS).all(grows), "the host's memory grew each time that the same products ran");
        suite.device.synchronize().unwrap();
        let left = suite.device.allocated_bytes().unwrap();
        assert_eq!(left.unwrap_or(0), 0, "bytes are left on the device");
    });
    let numbers = |label: &'static str| {
        let lines = printed.iter().flat_map(|text| text.lines());
        lines.filter_map(move |line| line.strip_prefix(label)?.parse::<u64>().ok())
    };
    let (kernels, products) = (numbers("kernel ").collect::<HashSet<_>>(), numbers("products ").sum::<u64>());
    if !printed.is_empty() {
        report(format_args!("{products} products on {} distinct kernels", kernels.len()));
        assert!(kernels.len() * 10 >= seeds.count() * 9, "too many seeds share a kernel, or time ran out");
    }
}
