//! Default plans on machines that we lack, described as their drivers describe them.

use std::sync::Arc;
use std::time::Duration;

use warploom::DType::{BF16, E4M3, F16, F32, I8, I32};
use warploom::{Activation, Matmul, Quantization, QuantizedView, TensorView};
use warploom_conformance::{Sample, Suite};
use warploom_core::Problem;
use warploom_kernel::{Argument, Atom, Capability, Launch, Target};

/// Products of these sizes: of every width, ragged, gated, quantised and grouped.
fn problems([m, n, k]: [usize; 3]) -> Vec<Problem> {
    let tensor = |dtype, shape: &[usize]| TensorView::placeholder(dtype, shape).unwrap();
    let linear = |dtype| Matmul::new(tensor(dtype, &[m, k]), tensor(dtype, &[n, k]).t());
    let int4 = QuantizedView::placeholder(Quantization::INT4, F16, [n, k]).unwrap();
    let mut products = Vec::from([F32, F16, I8, E4M3].map(linear));
    products.extend([
        Matmul::new(tensor(F16, &[m + 1, k - 1]), tensor(F16, &[k - 1, n + 1])),
        linear(BF16).activation(Activation::Swiglu),
        Matmul::quantized(tensor(F16, &[m, k]), int4),
        Matmul::new(tensor(F16, &[m, k]), tensor(F16, &[4, n, k]).t()).groups(tensor(I32, &[4])),
    ]);
    products.iter().map(|product| product.problem().unwrap()).collect()
}

fn launches(problem: &Problem, target: &Target) -> Vec<Launch> {
    let plan = warploom_gemm::plan(problem, target, &Default::default());
    let plan = plan.unwrap_or_else(|why| panic!("{why}, on {:?} for {problem:?}", target.hardware));
    warploom_gemm::build(problem, target, &plan).unwrap().launches
}

/// Apple's GPU, and Intel's without matrix units and with two generations of them.
fn integrated_gpus() -> [Target; 4] {
    [(32, 72, None), (8, 40, None), (8, 40, Some([8, 8, 16])), (16, 40, Some([8, 16, 16]))].map(
        |(lanes, spill_free, shape)| {
            let mut target = Target::named("vulkan").unwrap();
            let hardware = &mut target.hardware;
            (hardware.sm_count, hardware.warp_size, hardware.has_watchdog) = (8, lanes, true);
            hardware.spill_free_registers = Some(spill_free);
            (hardware.max_threads, hardware.shared_per_block) = (512, 32 << 10);
            target.atoms = Arc::from_iter(shape.map(|shape| Atom::cooperative(F16, shape, lanes, 512)));
            target
        },
    )
}

#[test]
fn a_mig_slice_gets_no_cluster_larger_than_its_driver_allows() {
    for most in [1, 2, 3, 6] {
        let mut target = Target::named("sm_90a").unwrap();
        target.hardware.sm_count = 16;
        target.limit_clusters(most);
        for problem in [[1, 1024, 16384], [2048, 2048, 8192]].into_iter().flat_map(problems) {
            assert!(launches(&problem, &target).iter().all(|launch| launch.cluster <= most));
        }
    }
}

#[test]
fn sm_120_refuses_a_multicast() {
    let linear = Matmul::new(
        TensorView::placeholder(BF16, [512, 512]).unwrap(),
        TensorView::placeholder(BF16, [512, 512]).unwrap(),
    );
    let refusal = linear.plan("loader=tma,multicast=2x1".parse().unwrap()).emit(&"sm_120".parse().unwrap());
    assert!(refusal.unwrap_err().to_string().contains("sm_120 has no multicast"));
}

#[test]
fn every_product_has_a_plan_with_few_registers_and_without_f16() {
    let (suite, roomy) = (Suite::new(&"sim:vulkan".parse().unwrap()), Target::named("vulkan").unwrap());
    for mut target in integrated_gpus() {
        if target.atoms.is_empty() {
            target.capabilities.remove(&Capability::F16Conversions);
        }
        let samples =
            (0..8).flat_map(|seed| [Sample::Random, Sample::Epilogue, Sample::Quantized].map(|it| it(seed)));
        let samples = samples.filter_map(|sample| sample.problem(&suite).ok());
        // Not every product can run on Vulkan at all.
        let samples =
            samples.filter(|problem| warploom_gemm::plan(problem, &roomy, &Default::default()).is_ok());
        for problem in [[1, 4096, 4096], [2048, 2048, 1024]].into_iter().flat_map(problems).chain(samples) {
            assert_eq!(launches(&problem, &target).is_empty(), problem.is_empty());
        }
    }
}

/// The driver cuts a grid by this estimate, so it must miss no loop, and no block may be a large part of the whole.
#[test]
fn a_long_product_on_an_integrated_gpu_is_known_to_be_long_and_can_be_cut_into_short_submissions() {
    for target in integrated_gpus() {
        let hardware = &target.hardware;
        let peak = 512.0 * f64::from(hardware.sm_count) * f64::from(hardware.megahertz) * 1e6;
        for problem in problems([8192; 3]) {
            let bits = |argument: &Argument| if let Argument::Bits(bits) = *argument { bits } else { 0 };
            let mut total = Duration::ZERO;
            for launch in launches(&problem, &target) {
                let block_time = launch.block_time(hardware, bits);
                assert!(block_time * hardware.sm_count < Duration::from_millis(20), "{problem:?}");
                total += block_time * launch.blocks;
            }
            assert!(total.as_secs_f64() > 8192_f64.powi(3) / 2.0 / peak, "{total:?} for {problem:?}");
        }
    }
}

/// `scripts/mesa/spills` counts the spills themselves.
#[test]
fn a_thread_s_accumulators_fit_the_registers_that_an_integrated_gpu_keeps() {
    for target in integrated_gpus() {
        for problem in [[16, 4096, 4096], [2048, 2048, 1024], [8192; 3]].into_iter().flat_map(problems) {
            let plan = warploom_gemm::plan(&problem, &target, &Default::default()).unwrap().to_string();
            let area = |key: &str| -> u32 {
                let extents = plan.split(',').find_map(|choice| choice.strip_prefix(key)).unwrap();
                extents.split('x').take(2).map(|extent| extent.parse::<u32>().unwrap()).product()
            };
            let accumulators = area("tile=") / (area("warps=") * target.hardware.warp_size);
            assert!(Some(accumulators) < target.hardware.spill_free_registers, "{plan} for {problem:?}");
        }
    }
}
