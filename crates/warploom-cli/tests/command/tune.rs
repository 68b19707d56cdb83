//! `warploom tune`, on a simulated device.

use crate::{Folder, texts};

const SUITE: &str = "group,m,n,k,dtype,layout,epilogue\nmine,8,24,40,f16,nt,relu\nother,9,9,9,f32,nn,\n";
const TUNE: &str = "tune suite.csv --device sim:sm_80 --group mine --candidates 3";

#[test]
fn matmul_runs_the_plan_that_the_cache_holds() {
    let folder = Folder::new();
    folder.write("suite.csv", SUITE);
    let (out, _) = folder.succeeds(TUNE);
    assert_eq!(out.lines().count(), 1, "{out}");
    let entries: Vec<_> =
        std::fs::read_dir(folder.path("cache/tuned")).unwrap().map(Result::unwrap).collect();
    let [entry] = &entries[..] else { panic!("{entries:?}") };
    let (text, winner) =
        (std::fs::read_to_string(entry.path()).unwrap(), out.split_whitespace().last().unwrap());
    assert!(text.ends_with(&format!("plan: {winner}\n")), "{text}");

    // The winner may be the planner's own choice, which this one never is.
    let (plans, _) =
        folder.succeeds("plans 8x24x40 --target sm_80 --dtype f16 --transpose-b --plan threads=single");
    let slow = plans.split_whitespace().next().unwrap();
    folder.write(entry.path().to_str().unwrap(), text.replace(winner, slow));
    let (out, errors) = folder.succeeds(
        "matmul random:8x40 random:24x40 --transpose-b --dtype f16 --activation relu --device sim:sm_80 --check",
    );
    assert!((out + &errors).contains(slow));
}

#[test]
fn packed_scaled_and_grouped_products_are_tuned_as_the_benchmark_runs_them() {
    let folder = Folder::new();
    let rows = "int4,1,1,64,1024,bf16,nt\nfp8,1,16,128,128,e4m3,nt\ngrouped,2,16,64,64,bf16,nt\n";
    folder.write("suite.csv", format!("group,batch,m,n,k,dtype,layout\n{rows}"));
    folder.succeeds("tune suite.csv --device sim:sm_90a --candidates 2");
    let entries: Vec<_> =
        folder.path("cache/tuned").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    for entry in &entries {
        // The planner never takes so few stages.
        let text = std::fs::read_to_string(entry).unwrap();
        let stages = text.split(',').find(|choice| choice.starts_with("stages=")).unwrap();
        std::fs::write(entry, text.replace(stages, "stages=2")).unwrap();
    }
    let (table, _) = folder.succeeds("bench suite.csv --device sim:sm_90a --rounds 1");
    assert_eq!((entries.len(), table.matches(" tuned ").count()), (3, 3), "{table}");
}

#[test]
fn a_cache_that_cannot_be_written_is_a_failure_though_the_plan_is_printed() {
    let folder = Folder::new();
    folder.write("suite.csv", SUITE);
    folder.write("cache", "not a folder");
    let (status, out, errors) = texts(folder.command(TUNE).output().unwrap());
    assert!(
        status == Some(1) && out.contains("atom=") && errors.contains("error: cannot store"),
        "{out}{errors}"
    );
}

#[test]
fn a_mistake_is_named_before_anything_is_tuned() {
    let folder = Folder::new();
    folder.write("suite.csv", SUITE);
    folder.fails("tune suite.csv --device cpu", 1, &["no plans to tune"]);
    folder.fails("tune suite.csv --device sim:sm_80 --group large", 2, &["large", "mine"]);
    folder.fails("tune absent.csv --device sim:sm_80", 1, &["absent.csv"]);
}
