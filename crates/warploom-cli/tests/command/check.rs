//! `warploom check`.

use serde_json::Value;

use crate::{Folder, texts};

const HOPPER: &str = "check 130x72x200 --target sm_90a --dtype bf16 --bias random:72 --plan atom=wgmma,loader=tma,split=1,multicast=1x1";

fn json(folder: &Folder, arguments: &str) -> (Option<i32>, Value) {
    let (status, out, errors) = texts(folder.command(&format!("{arguments} --json")).output().unwrap());
    (status, serde_json::from_str(&out).expect(&errors))
}

#[test]
fn a_sound_kernel_passes_with_its_values_and_its_traffic() {
    let folder = Folder::new();
    let (out, _) = folder.succeeds(HOPPER);
    assert!(out.contains("right in 9360 elements") && out.contains("tensor load at"), "{out}");
    let (status, report) = json(&folder, HOPPER);
    assert_eq!(
        (status, &report["passed"], &report["findings"]),
        (Some(0), &true.into(), &Value::Array(vec![]))
    );
}

#[test]
fn a_dropped_wait_fails_and_names_both_accesses() {
    let folder = Folder::new();
    let (_, sound) = json(&folder, HOPPER);
    let points = sound["sync_points"].as_array().unwrap();
    let wait = points.iter().rposition(|point| point["operation"] == "wait for a phase").unwrap();
    let (status, report) = json(&folder, &format!("{HOPPER} --drop-sync {wait}"));
    assert_eq!((status, &report["passed"]), (Some(1), &false.into()));
    let findings = report["findings"].as_array().unwrap();
    let race = findings.iter().find(|finding| finding["events"][1].is_object()).unwrap();
    let mut roles = [0, 1].map(|index| race["events"][index]["role"].as_str().unwrap());
    roles.sort_unstable();
    assert_eq!(
        (roles, &race["events"][0]["buffer"]),
        (["loader", "multiplier"], &race["events"][1]["buffer"])
    );

    let count = points.len();
    folder.fails(&format!("{HOPPER} --drop-sync {count}"), 2, &[&format!("have {count} barriers")]);
}

#[test]
fn a_product_too_large_to_simulate_is_refused_with_one_that_is_not() {
    let folder = Folder::new();
    folder.fails("check 100000x100000x100000 --target sm_90a --dtype bf16", 1, &["Use 2048x1024x1024"]);
    folder.fails(
        "matmul random:90000x90000 random:90000x90000 --device sim:sm_80",
        1,
        &["too large to simulate"],
    );
}
