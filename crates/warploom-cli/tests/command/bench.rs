//! `warploom bench`, on the CPU, where it has no peer.

use serde_json::Value;

use crate::Folder;

const SUITE: &str = "\
group,batch,m,n,k,dtype,layout,epilogue,plan
small,1,9,20,33,f32,nt,bias+gelu-tanh
small,1,9,20,33,f32,nt,bias+gelu-tanh,atom=mma,stages=3
small,2,5,7,16,i8,tn,
int4,1,1,64,128,bf16,nt,
other,1,8,8,8,bf16,nn,add
";

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("suite.csv", SUITE);
    folder
}

#[test]
fn every_chosen_row_is_timed_or_reported_as_not_run() {
    let folder = folder();
    let (out, table) = folder
        .succeeds("bench suite.csv --device cpu --group small --group int4 --rounds 2 --json --plot p.svg");
    let document: Value = serde_json::from_str(&out).unwrap();
    let results = document["results"].as_array().unwrap();
    let timed: Vec<_> =
        results.iter().map(|result| result["seconds"].as_f64().is_some_and(|time| time > 0.0)).collect();
    assert_eq!(timed, [true, false, true, true], "{table}");
    assert_eq!((&results[1]["source"], &results[2]["batch"]), (&"asked".into(), &2.into()));
    assert!(results[1]["error"].as_str().unwrap().contains("plan") && results[0]["ratio"].is_null());
    assert_eq!(table.matches("not run").count(), 1, "{table}");
    assert!(String::from_utf8(folder.read("p.svg")).unwrap().contains("2x5x7x16 i8 tn"));
}

#[test]
fn a_product_that_outlasts_the_timeout_fails_alone_and_the_log_has_every_result() {
    let folder = Folder::new();
    folder.write("suite.csv", "m,n,k,dtype\n4,4,4,f32\n");
    folder.succeeds("bench suite.csv --device cpu --rounds 1 --log log.jsonl");
    folder.write("suite.csv", "m,n,k,dtype\n1500,1500,1500,f64\n1501,1500,1500,f64\n");
    let output =
        folder.command("bench suite.csv --device cpu --log log.jsonl --timeout 0.000001").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let log = String::from_utf8(folder.read("log.jsonl")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.len() == 3 && lines[0]["seconds"].as_f64().unwrap() > 0.0, "{log}");
    assert!(lines[1..].iter().all(|line| line["error"].as_str().unwrap().contains("did not end")), "{log}");
}

#[test]
fn a_group_named_after_the_device_is_its_default() {
    let folder = Folder::new();
    folder.write("suite.csv", SUITE.replace("other", "cpu"));
    let (out, _) = folder.succeeds("bench suite.csv --device cpu --rounds 1");
    assert!(out.lines().count() == 3 && out.contains("8x8x8 bf16 nn add"), "{out}");
}

#[test]
fn latencies_come_from_fresh_processes() {
    let (out, _) = folder().succeeds("bench suite.csv --device cpu --group small --latency --json");
    let latency = &serde_json::from_str::<Value>(&out).unwrap()["latencies"][0];
    for figure in ["first_call_cold_seconds", "first_call_warm_seconds", "prepared_call_seconds"] {
        assert!(latency[figure].as_f64().unwrap() > 0.0, "{out}");
    }
}

#[test]
fn a_bad_suite_or_group_gets_one_line() {
    let folder = folder();
    folder.fails("bench missing.csv --device cpu", 1, &["missing.csv"]);
    folder.fails("bench a.npy --device cpu", 1, &["a.npy", "UTF-8"]);
    folder.fails("bench suite.csv --device cpu --group lage", 2, &["\"lage\"", "\"small\""]);
    folder.fails("bench suite.csv --device cpu --rounds 0", 2, &["--rounds"]);
    folder.fails("bench suite.csv --device cpu --plot suite.csv", 2, &[".svg"]);
    folder.fails("bench suite.csv --device cpu --plot absent/p.svg", 1, &["absent/p.svg"]);
}

#[test]
fn a_group_s_name_stays_text_in_the_table_the_json_and_the_picture() {
    let (folder, name) = (Folder::new(), r#"=1+1 <b a="é">&'\"#);
    folder.write("suite.csv", format!("group;m;n;k;dtype\n{name};4;4;4;f32\n"));
    let (out, table) = folder.succeeds("bench suite.csv --device cpu --rounds 1 --json --plot p.svg");
    assert!(
        serde_json::from_str::<Value>(&out).unwrap()["results"][0]["group"] == name && table.contains(name)
    );
    let svg = String::from_utf8(folder.read("p.svg")).unwrap();
    assert!(svg.contains(r"=1+1 &lt;b a=&quot;é&quot;&gt;&amp;&apos;\"), "{svg}");
}
