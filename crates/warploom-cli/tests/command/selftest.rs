//! `selftest`.

use crate::Folder;

#[test]
fn the_report_names_the_version_and_the_device_and_counts_both_kinds_of_test() {
    let (report, _) = Folder::new().succeeds("selftest --device cpu --seconds 1 --seed 5");
    assert!(report.starts_with(concat!("warploom ", env!("CARGO_PKG_VERSION"))), "{report}");
    assert!(report.contains(" cpu; ") && report.contains("from seed 5"), "{report}");
    for kind in ["known faults:", "random products:"] {
        let words: Vec<_> = report.split_once(kind).unwrap().1.split_whitespace().collect();
        assert!(words[0] == words[2] && words[0] != "0", "{report}");
    }
    assert!(report.ends_with("\npassed\n"), "{report}");
}

#[test]
fn a_device_that_cannot_be_tested_is_an_error() {
    let folder = Folder::new();
    folder.fails("selftest --device abacus", 2, &["unknown device"]);
    folder.fails("selftest --device hip:99", 1, &[]);
    folder.fails("selftest --seconds 0", 2, &["--seconds"]);
}
