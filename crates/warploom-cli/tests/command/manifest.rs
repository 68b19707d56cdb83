//! `emit --manifest`: its files, and how they agree. The library's tests launch products from the JSON.

use std::process::Command;

use serde_json::Value;

use crate::{Folder, texts};

/// A product that takes a repack, `wgmma` and the end of split-K.
const THREE_KERNELS: &str =
    "301x203x1025 --target sm_90a --dtype f16 --plan atom=wgmma,loader=tma,split=2,reduce=global";

impl Folder {
    /// The launches in the manifest of that `name`.
    fn launches(&self, name: &str) -> Vec<Value> {
        let manifest: Value = serde_json::from_slice(&self.read(name)).unwrap();
        assert_eq!(manifest["version"], 1);
        manifest["launches"].as_array().unwrap().clone()
    }
}

fn text<'a>(entry: &'a Value, field: &str) -> &'a str {
    entry[field].as_str().unwrap()
}

#[test]
fn each_file_declares_the_entry_and_the_parameters_that_the_manifest_lists() {
    let folder = Folder::new();
    folder.succeeds(&format!("emit {THREE_KERNELS} --alpha 2 -o k.ptx --manifest k.json"));
    let launches = folder.launches("k.json");
    assert_eq!(Vec::from_iter(launches.iter().map(|it| text(it, "file"))), ["k.1.ptx", "k.2.ptx", "k.ptx"]);
    for launch in &launches {
        let declaration = |argument: &Value| match (text(argument, "type"), text(argument, "name")) {
            ("tensor_map", name) => format!("\n\t.param .align 64 .b8 ${name}[128]"),
            ("pointer", name) => format!("\n\t.param .b64 ${name}"),
            (number, name) => format!("\n\t.param .b{} ${name}", &number[1..]),
        };
        let parameters = Vec::from_iter(launch["arguments"].as_array().unwrap().iter().map(declaration));
        let (entry, threads) = (text(launch, "entry"), &launch["threads"]);
        let header = format!(".entry {entry}({})\n.reqntid {threads},", parameters.join(","));
        assert!(String::from_utf8(folder.read(text(launch, "file"))).unwrap().contains(&header), "{header}");
    }
}

#[test]
fn the_same_code_serves_another_m_with_other_arguments() {
    let folder = Folder::new();
    folder.succeeds(&format!("emit {THREE_KERNELS} -o k.ptx --manifest k.json"));
    let plan = text(&serde_json::from_slice(&folder.read("k.json")).unwrap(), "plan").to_owned();
    folder.succeeds(&format!(
        "emit 777x203x1025 --target sm_90a --dtype f16 --plan {plan} -o m.ptx --manifest m.json"
    ));
    for (first, second) in folder.launches("k.json").iter().zip(&folder.launches("m.json")) {
        assert!(folder.read(text(first, "file")) == folder.read(text(second, "file")), "{}", first["entry"]);
        assert_ne!(first["arguments"], second["arguments"]);
    }
}

#[test]
fn on_vulkan_each_argument_has_its_place_in_the_push_constants_or_in_memory() {
    let (folder, mut kinds) = (Folder::new(), Vec::new());
    folder
        .succeeds("emit 64x64x4096 --target vulkan --plan split=2,reduce=global -o k.spv --manifest k.json");
    for launch in folder.launches("k.json") {
        let mut end = 0_u64;
        for argument in launch["arguments"].as_array().unwrap() {
            let bytes = if text(argument, "type").ends_with("32") { 4 } else { 8 };
            assert_eq!(argument["at"], end.next_multiple_of(bytes));
            end = end.next_multiple_of(bytes) + bytes;
        }
        assert_eq!(launch["indirect"], 8 + end > 128);
        kinds.push(8 + end > 128);
    }
    assert!(kinds.contains(&true) && kinds.contains(&false), "{kinds:?}");
}

#[test]
fn files_are_named_from_the_manifest_s_folder() {
    let (folder, emit) = (Folder::new(), "emit 8x8x8 --target gfx942");
    ["code", "meta"].iter().for_each(|name| std::fs::create_dir(folder.path(name)).unwrap());
    folder.succeeds(&format!("{emit} -o code/k.ll --manifest meta/k.json"));
    assert_eq!(folder.launches("meta/k.json")[0]["file"], "../code/k.ll");
    if cfg!(unix) {
        let (out, _) = folder.succeeds(&format!("{emit} -o code/k.ll --manifest /dev/stdout"));
        assert!(out.contains(r#""file": "code/k.ll""#), "{out}");
        folder.fails(&format!("{emit} -o /dev/stdout --manifest k.json"), 2, &["-o must be a file"]);
    }
}

#[test]
fn a_manifest_that_is_refused_leaves_no_kernel_either() {
    let (folder, emit) = (Folder::new(), format!("emit {THREE_KERNELS}"));
    folder.fails(&format!("{emit} --manifest k.json"), 2, &["--output"]);
    folder.fails(&format!("{emit} -o k.ir --ir --manifest k.json"), 2, &["--ir"]);
    folder.fails(&format!("{emit} -o k.ptx --manifest ./k.1.ptx"), 2, &["the same file"]);
    folder.fails(&format!("{emit} -o k.ptx --manifest a.npy"), 2, &["no earlier manifest"]);
    assert!(["k.ptx", "k.1.ptx", "k.json"].iter().all(|name| !folder.path(name).exists()));
}

#[test]
#[ignore = "needs an H100, and python3 with NumPy"]
fn the_example_launches_emitted_kernels_through_the_driver() {
    let folder = Folder::new();
    folder.succeeds(&format!("emit {THREE_KERNELS} -o k.ptx --manifest k.json"));
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../python/examples/launch_manifest.py");
    let output = Command::new("python3").arg(example).arg(folder.path("k.json")).output().unwrap();
    let (status, out, errors) = texts(output);
    assert_eq!(status, Some(0), "{out}{errors}");
}
