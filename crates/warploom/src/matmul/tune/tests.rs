//! Tuning on simulated devices, each of which stands for a new process with the cache that it is given.

use std::fs;
use std::path::Path;

use warploom_core::fuzz;
use warploom_kernel::Program;

use super::*;
use crate::{DType, Tensor, TensorView};

fn open(target: &str, cache: &Path) -> Device {
    Device::of(Gpu::new(
        format!("sim:{target}"),
        warploom_driver::simulate(target).unwrap(),
        Ok(cache.into()),
    ))
}

fn planned() -> Matmul<'static> {
    let placeholder = |shape| TensorView::placeholder(DType::F16, shape).unwrap();
    Matmul::new(placeholder([24, 64]), placeholder([64, 40]))
}

/// Runs that product, checks it, and gives its plan.
fn plan_that_runs(device: &Device) -> Plan {
    let random = |shape| Tensor::random(device, DType::F16, shape, 7).unwrap();
    let (a, b) = (random([24, 64]), random([64, 40]));
    let product = Matmul::new(&a, &b);
    product.check(&product.run().unwrap()).unwrap();
    product.prepare().unwrap().plan().unwrap()
}

/// Tunes as if only the planner's second choice could be built.
fn tune_to_runner_up(device: &Device) -> Tuning {
    let second = planned().plans(&device.target().unwrap()).unwrap().swap_remove(1).plan;
    let build = |gpu: &'static Gpu, problem: &Problem, plan| {
        ensure!(Plan::whole(&plan) == second, Internal, "the compiler failed");
        gpu.build(problem, plan)
    };
    let tuning = planned().tune_with(device, 3, build).unwrap();
    assert_eq!((&tuning.plan, tuning.rejected.len(), tuning.untuned_time), (&second, 2, None));
    tuning
}

#[test]
fn a_tuned_plan_runs_in_this_process_and_the_next_but_on_no_other_device() {
    let cache = tempfile::tempdir().unwrap();
    let device = open("sm_80", cache.path());
    let untuned = plan_that_runs(&device);
    let tuned = tune_to_runner_up(&device).plan;
    assert_ne!(tuned, untuned);
    assert_eq!(plan_that_runs(&device), tuned);
    assert_eq!(plan_that_runs(&open("sm_80", cache.path())), tuned);
    let other = open("sm_86", cache.path());
    assert_eq!(plan_that_runs(&other), planned().best_plan(&other.target().unwrap()).unwrap());
}

#[test]
fn an_entry_of_version_1_is_read() {
    let cache = tempfile::tempdir().unwrap();
    let plan = "atom=fma,tile=16x16x16,warps=2x4x1,threads=single,lanes=8,kstep=1,loader=sync,stage=plain,stages=1,\
                store=direct";
    let heading = "warploom tuned plan, version 1\n\
                   device: Warploom's simulator, sm_80, 108 cores\n\
                   product: 24x40x64 in f16; f16 [64, 1] at 128; f16 [40, 1] at 128; f16 [40, 1] at 128\n\
                   plan: ";
    let name = format!("tuned/24x40x64-f16-{:08x}.txt", crc32fast::hash(heading.as_bytes()));
    fs::create_dir(cache.path().join("tuned")).unwrap();
    fs::write(cache.path().join(name), format!("{heading}{plan}\n")).unwrap();
    assert_eq!(plan_that_runs(&open("sm_80", cache.path())), Plan::whole(&plan.parse().unwrap()));
}

#[test]
fn a_damaged_or_illegal_entry_counts_as_absent() {
    let cache = tempfile::tempdir().unwrap();
    let untuned = plan_that_runs(&open("sm_80", cache.path()));
    let path = tune_to_runner_up(&open("sm_80", cache.path())).stored.unwrap();
    let whole = fs::read_to_string(&path).unwrap();
    let cuts = [0, 40, whole.rfind(',').unwrap(), whole.len() - 1].map(|end| whole[..end].into());
    let edits =
        [("version 1", "version 2"), ("108 cores", "54 cores"), ("atom=", "atom=wg"), ("tile=", "tile=1")];
    let edited = edits.map(|(old, new)| whole.replace(old, new).into_bytes());
    for text in cuts.into_iter().chain(edited).chain([vec![0xff; 1 << 20]]) {
        fs::write(&path, &text).unwrap();
        assert_eq!(
            plan_that_runs(&open("sm_80", cache.path())),
            untuned,
            "{:.400}",
            text.escape_ascii().to_string()
        );
    }
    tune_to_runner_up(&open("sm_80", cache.path()));
    assert_eq!(fs::read_to_string(&path).unwrap(), whole);
}

#[test]
fn an_edited_plan_is_refused_or_gives_the_right_result() {
    let cache = tempfile::tempdir().unwrap();
    let words = "yes no fma mma wgmma coopmat mfma sync async tma plain padded swizzled direct staged shifted \
                 simple prefetch interleaved single block rows global cluster a b both";
    for target in ["sm_90a", "sm_80", "vulkan", "gfx942"] {
        let (product, device) = (planned(), open(target, cache.path()));
        let (gpu, stand_ins) = (device.gpu.unwrap(), StandIns::new(&product, &device).unwrap());
        let plans = product.plans(&gpu.target).unwrap();
        let samples: Vec<_> = plans.iter().step_by(3).map(|candidate| candidate.plan.to_string()).collect();
        let is_run = |text: &String| {
            let ready = text.parse().and_then(|plan| gpu.build(&stand_ins.call.problem, plan));
            ready.iter().for_each(|ready| stand_ins.verify(ready).expect(text));
            fuzz::is_taken(&ready, text)
        };
        assert!(fuzz::damaged_text(&samples, words, 300).filter(is_run).count() > 0);
    }
}

#[test]
fn a_cache_that_cannot_be_written_is_reported_and_the_plan_still_runs() {
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    let device = open("sm_80", not_a_folder.path());
    let tuning = tune_to_runner_up(&device);
    assert!(tuning.stored.unwrap_err().to_string().contains("set WARPLOOM_CACHE_DIR"));
    assert_eq!(plan_that_runs(&device), tuning.plan);
}

#[test]
fn a_wrong_candidate_does_not_win_however_fast_it_is() {
    let cache = tempfile::tempdir().unwrap();
    let device = open("sm_80", cache.path());
    let right = planned().best_plan(&device.target().unwrap()).unwrap();
    let build = |gpu: &'static Gpu, problem: &Problem, plan| match Plan::whole(&plan) == right {
        true => gpu.build(problem, plan),
        false => gpu.load(plan, &Program::default()),
    };
    assert_eq!(planned().tune_with(&device, 4, build).unwrap().plan, right);
    let all_wrong = planned().tune_with(&device, 4, |gpu, _, plan| gpu.load(plan, &Program::default()));
    assert!(all_wrong.unwrap_err().to_string().starts_with("no plan passed"));
    assert_eq!(plan_that_runs(&open("sm_80", cache.path())), right);
}

#[test]
fn an_operand_that_nothing_can_stand_in_for_is_named() {
    let cache = tempfile::tempdir().unwrap();
    let refusal = |operand| {
        let product = planned().epilogue("acc + x".parse().unwrap()).operand("x", operand);
        product.tune(&open("sm_80", cache.path()), 1).unwrap_err().to_string()
    };
    assert!(refusal(TensorView::from_slice(&[1.0_f32], [1]).unwrap()).starts_with("x is on cpu"));
    assert!(refusal(TensorView::placeholder(DType::I32, [1]).unwrap()).contains("the data of \"x\""));
}

#[test]
fn stand_ins_have_the_strides_and_the_alignment_of_the_tensors() {
    let cache = tempfile::tempdir().unwrap();
    let device = open("sm_80", cache.path());
    let memory = Tensor::random(&device, DType::F16, [4096], 1).unwrap();
    let a = memory.view().as_strided([9, 20], [-22, 1], 402).unwrap();
    let product = Matmul::new(a, memory.view().as_strided([20, 7], [1, 24], 1000).unwrap()).add_in_place();
    assert_eq!(StandIns::new(&product, &device).unwrap().call.problem, product.problem().unwrap());
    assert!(product.tune(&device, 2).unwrap().rejected.is_empty());
}
