//! Processes that share a cache, which starts cold and is then damaged.

use std::fs;

use warploom::{DType, Device, Matmul, Tensor, TensorView, f16};

use crate::{alone, in_processes, setting};

/// Tuning must leave the addend in place as it was: two calls give 65 and then 129.
fn tune_and_accumulate(device: &Device) {
    let ones = || Tensor::from_slice(device, &[f16::ONE; 64 * 64], [64, 64]).unwrap();
    let (a, b, mut sum) = (ones(), ones(), ones());
    let product = Matmul::new(&a, &b).add_in_place();
    for want in [65.0, 129.0] {
        product.run_into(&mut sum).unwrap();
        let tuning = product.tune(device, 2).unwrap();
        assert_eq!((tuning.rejected, product.prepare().unwrap().plan()), (Vec::new(), Some(tuning.plan)));
        assert_eq!(sum.to_vec::<f16>().unwrap(), [f16::from_f32(want); 64 * 64]);
    }
}

fn processes_share_a_cache(device: &str) {
    if setting::<usize>("SHARE").is_some() {
        return tune_and_accumulate(&device.parse().unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let run = |count| {
        let variables =
            ["WARPLOOM_CACHE_DIR", "CUDA_CACHE_PATH"].map(|name| (name, folder.path().as_os_str()));
        in_processes(count, &variables);
    };
    run(16);
    let tuned = folder.path().join("tuned");
    let entries: Vec<_> = fs::read_dir(&tuned).unwrap().map(|entry| entry.unwrap().path()).collect();
    let [entry] = &entries[..] else { panic!("one product left {entries:?}") };
    let whole = fs::read(entry).unwrap();
    for length in [0, whole.len() - 12] {
        fs::write(entry, &whole[..length]).unwrap();
        run(1);
        assert!(fs::read(entry).unwrap().ends_with(b"\n"));
    }
    // As if it came from a machine that describes itself alike, but has other matrix units.
    let text = String::from_utf8(whole).unwrap();
    let (heading, _) = text.split_once("plan: ").unwrap();
    let matrix = TensorView::placeholder(DType::F16, [64, 64]).unwrap();
    let foreign = Matmul::new(matrix, matrix).plan("atom=wmma".parse().unwrap());
    fs::write(entry, format!("{heading}plan: {}\n", foreign.best_plan(&"gfx1100".parse().unwrap()).unwrap()))
        .unwrap();
    run(1);
    // A file in the folder's place keeps even the superuser from writing there.
    fs::remove_dir_all(&tuned).unwrap();
    fs::write(&tuned, "").unwrap();
    run(1);
}

#[test]
fn simulators_share_a_cache() {
    processes_share_a_cache("sim:sm_90a");
}

#[test]
fn the_other_families_tune_beside_each_other() {
    const TARGETS: [&str; 4] = ["sm_75", "vulkan", "gfx942", "gfx1201"];
    if let Some(index) = setting::<usize>("SHARE") {
        return tune_and_accumulate(&format!("sim:{}", TARGETS[index]).parse().unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    in_processes(TARGETS.len(), &[("WARPLOOM_CACHE_DIR", folder.path().as_os_str())]);
    assert_eq!(fs::read_dir(folder.path().join("tuned")).unwrap().count(), TARGETS.len());
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_s_processes_share_a_cache() {
    let _alone = alone();
    processes_share_a_cache(&setting("DEVICE").unwrap_or("cuda".to_owned()));
}
