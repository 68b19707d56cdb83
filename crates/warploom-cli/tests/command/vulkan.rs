//! Vulkan through the command. `.ci/vulkan` provides what the ignored tests need.

use std::collections::HashSet;
use std::process::Command;

use crate::{Folder, texts};

/// The loader reads this in place of the system's list of drivers.
const DRIVERS: &str = "VK_DRIVER_FILES";

#[test]
fn without_a_driver_vulkan_is_absent_and_the_rest_works() {
    let folder = Folder::new();
    folder.write("broken.json", "{");
    let run = |arguments| texts(folder.command(arguments).env(DRIVERS, "./broken.json").output().unwrap());

    let (status, devices, _) = run("devices");
    assert!(status == Some(0) && devices.contains("cpu") && !devices.contains("vulkan:0"), "{devices}");
    assert_eq!(run("matmul a.npy b.npy --check").0, Some(0));
    let (status, _, errors) = run("matmul a.npy b.npy --device vulkan");
    assert!(status == Some(1) && errors.lines().count() == 1, "{errors}");
    assert!(errors.contains("vulkan:0 is absent"), "{errors}");
}

#[test]
#[ignore = "needs lavapipe as the only Vulkan driver"]
fn a_software_driver_is_listed_but_never_chosen() {
    let folder = Folder::new();
    assert!(folder.succeeds("devices").0.contains("llvmpipe"));
    assert!(!folder.succeeds("matmul a.npy b.npy").0.contains("vulkan"));
    folder.fails("matmul a.npy b.npy --device vulkan:1", 1, &["vulkan:1 is absent", "devices is 1"]);
}

#[test]
#[ignore = "needs spirv-val"]
fn the_validator_accepts_a_module_for_every_type_and_every_choice() {
    let folder = Folder::new();
    let problems = [
        "4096x4096x4096 --dtype f16 --transpose-b",
        "16x4096x14336 --dtype bf16 --transpose-b --bias random:4096 --activation gelu",
        "301x203x105 --dtype f16 --transpose-a --activation silu",
        "512x512x512 --dtype e4m3",
        "512x512x512 --dtype i8 --transpose-b",
        "301x203x105 --dtype u8",
        "1024x1024x1024 --dtype f32 --activation swiglu",
        "301x203x105 --dtype f64 --activation tanh",
        "64x64x4096 --dtype i32",
    ];
    for problem in problems {
        let mut seen = HashSet::new();
        for line in folder.succeeds(&format!("plans {problem} --target vulkan --all")).0.lines() {
            let plan = line.split_whitespace().next().unwrap();
            let parts = plan.split(',').filter(|choice| !choice.ends_with(char::is_numeric));
            if parts.filter(|&choice| seen.insert(choice.to_owned())).count() > 0 {
                validate(&format!("emit {problem} --target vulkan --plan {plan} -o kernel.spv"));
            }
        }
        assert!(!seen.is_empty());
    }
}

fn validate(emit: &str) {
    let folder = Folder::new();
    folder.succeeds(emit);
    let kernels = ["kernel.1.spv", "kernel.2.spv"].into_iter().filter(|name| folder.path(name).exists());
    for path in kernels.chain(["kernel.spv"]).map(|name| folder.path(name)) {
        let output = Command::new("spirv-val").args(["--target-env", "vulkan1.3"]).arg(path).output();
        assert_eq!(texts(output.expect("spirv-val")), (Some(0), String::new(), String::new()), "{emit}");
    }
}

#[test]
#[ignore = "needs lavapipe as the only Vulkan driver"]
fn a_software_driver_gets_plans_that_it_can_compile_in_seconds() {
    let folder = Folder::new();
    let gated =
        "matmul random:182x224 random:224x256 --interleaved --epilogue gate*up --device vulkan --check";
    for dtype in ["i8", "u8", "f16", "e4m3"] {
        assert!(folder.succeeds(&format!("{gated} --dtype {dtype}")).0.contains("atom=fma"), "{dtype}");
    }
}
