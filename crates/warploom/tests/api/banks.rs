//! Bank conflicts in the kernels that the planner makes.

use warploom::kernel::Report;
use warploom::{DType, Device, Matmul, Target, Tensor, TensorView};

/// Simulates one tile of the plan that a large product gets, with B stored as a weight is or as NumPy has it.
fn report(target: &str, dtype: DType, is_weight: bool, fixed: &str) -> Report {
    fn product<'a>(a: TensorView<'a>, b: TensorView<'a>, is_weight: bool) -> Matmul<'a> {
        Matmul::new(a, if is_weight { b.t() } else { b })
    }
    let (target, large): (Target, _) =
        (target.parse().unwrap(), TensorView::placeholder(dtype, [4096; 2]).unwrap());
    let plan = product(large, large, is_weight).plan(fixed.parse().unwrap()).best_plan(&target).unwrap();
    let small = Tensor::zeros(&Device::cpu(), dtype, [128; 2]).unwrap();
    let simulation = product(small.view(), small.view(), is_weight).plan(plan).simulate(&target).unwrap();
    simulation.report.into_result().unwrap()
}

#[test]
fn default_main_loops_on_nvidia_s_gpus_read_without_conflicts() {
    for target in ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"] {
        for (dtype, is_weight) in
            [DType::F16, DType::I8, DType::F32].into_iter().flat_map(|t| [(t, true), (t, false)])
        {
            let traffic = report(target, dtype, is_weight, "store=direct").traffic;
            let slow = traffic.iter().find(|line| line.operation.contains("load") && line.bank_conflicts > 0);
            assert_eq!(slow, None, "{target} {dtype}");
        }
    }
}

#[test]
fn a_plain_stage_has_conflicts_and_a_padded_or_swizzled_one_has_none() {
    let conflicts = ["plain", "padded", "swizzled"].map(|stage| {
        let fixed = format!("atom=mma,tile=64x64x64,store=direct,stage={stage}");
        report("sm_80", DType::F16, true, &fixed).bank_conflicts()
    });
    assert!(conflicts[0] > 0 && conflicts[1..] == [0, 0], "{conflicts:?}");
}

#[test]
fn wide_sums_are_restaged_without_conflicts() {
    for dtype in [DType::TF32, DType::F64] {
        assert_eq!(report("sm_80", dtype, true, "atom=mma,store=staged").bank_conflicts(), 0, "{dtype}");
    }
}
