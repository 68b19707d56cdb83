//! Every legal product gets a plan on every target. `WARPLOOM_SEEDS=N` tries more products than usual.

mod product;

use rayon::prelude::*;
use warploom::{DType, Matmul, TensorView};
use warploom_core::random::Random;
use warploom_core::{Format, Problem, Result, ensure};
use warploom_gemm::{PartialPlan, Plan, build, plan};
use warploom_kernel::{Capability, Target, emit};

/// A named target, Hopper most often, or a smaller device of its kind.
fn target(seed: u64) -> Target {
    let (mut random, names) = (Random::new(!seed), Vec::from_iter(Target::names()));
    let any = random.pick(&names);
    let mut target = Target::named(random.pick(&[any, any, any, "sm_90a", "sm_90a", "vulkan"])).unwrap();
    if random.below(3) == 0 && target.name == "sm_90a" {
        // A slice of a partitioned card.
        (target.hardware.sm_count, target.hardware.max_cluster) = (16, random.pick(&[2, 3, 4]));
    } else if random.below(2) == 0 && target.name == "vulkan" {
        // An integrated GPU.
        (target.atoms, target.hardware.warp_size) = ([].into(), random.pick(&[8, 16, 32, 64]));
        (target.hardware.sm_count, target.hardware.spill_free_registers) =
            (6, random.pick(&[Some(40), Some(72)]));
        (target.hardware.shared_per_block, target.hardware.max_threads) = (32 << 10, 512);
    }
    target
}

fn choice(plan: &Plan, key: &str) -> String {
    let text = plan.to_string();
    text.split(',').find_map(|choice| choice.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default().into()
}

/// Plans, builds and emits `problem`, and sees that it keeps to its SMs.
fn planned(problem: &Problem, target: &Target) -> Result<Plan> {
    let plan = plan(problem, target, &PartialPlan::default())?;
    for launch in build(problem, target, &plan)?.launches {
        emit::emit(&launch.kernel, target)?;
        let limit = problem.options.core_limit.filter(|&sms| sms < target.hardware.sm_count);
        let most = limit.map_or(u32::MAX, |sms| sms * choice(&plan, "blocks").parse::<u32>().unwrap());
        ensure!(launch.kernel.name() != "gemm" || launch.blocks <= most, Internal, "too many blocks: {plan}");
    }
    Ok(plan)
}

/// What decides the order in which a sum is rounded: the atom, its K, how often accumulators are promoted, the slices,
/// and where codes are dequantised.
fn rounding(problem: &Problem, plan: &Plan) -> [String; 5] {
    let depth = |key| choice(plan, key).rsplit('x').next().unwrap_or_default().to_owned();
    let is_fp8 = matches!(problem.compute, DType::E4M3 | DType::E5M2) && choice(plan, "atom") == "wgmma";
    let promotes = is_fp8 || matches!(problem.a.format, Format::BlockScaled(_));
    let decodes_fragments = matches!(problem.b.format, Format::Codes(_)) && choice(plan, "loader") == "tma";
    let promoted = if promotes { depth("tile") } else { String::new() };
    let slices: u32 = ["split", "serial"].map(|key| choice(plan, key).parse().unwrap_or(1)).iter().product();
    [choice(plan, "atom"), depth("shape"), promoted, slices.to_string(), decodes_fragments.to_string()]
}

/// Checks the product of `seed`, and says whether it is a legal one.
fn check(seed: u64) -> Result<bool> {
    let target = target(seed);
    let draw = |rows| product::draw(seed, rows, target.has(Capability::F64));
    // Mixed integers may promote to i64, which only the CPU multiplies.
    let Some(problem) = draw(None).ok().filter(|problem| problem.compute != DType::I64) else {
        return Ok(false);
    };
    let plan = planned(&problem, &target)?;
    let has_rows = problem.a.rows.gather.as_ref().is_none_or(|gather| gather.rows > 0);
    let is_invariant = problem.options.batch_invariant && has_rows && !problem.is_empty() && problem.k > 0;
    let others = [1, 3000].into_iter().filter(|_| is_invariant).flat_map(|rows| draw(Some(rows)));
    // With few rows, the scales of blocks may pass for those of the whole tensor.
    for other in others.filter(|other| other.b.format == problem.b.format) {
        let theirs = planned(&other, &target)?;
        let agrees = rounding(&problem, &plan) == rounding(&other, &theirs);
        ensure!(agrees, Internal, "{plan} rounds otherwise than {theirs}, for {} rows", other.m);
    }
    Ok(true)
}

#[test]
fn every_legal_product_gets_a_plan_that_builds_on_every_target() {
    let seeds = std::env::var("WARPLOOM_SEEDS").map_or(500, |count| count.parse().unwrap());
    // The later ones have found faults.
    let seeds: Vec<_> =
        (0..seeds).chain([547, 1138, 1912, 2331, 2609, 2621, 2941, 2997, 3241, 4900]).collect();
    let outcomes: Vec<_> = seeds.par_iter().copied().map(check).collect();
    let fault = |(outcome, seed): (&Result<bool>, u64)| {
        let (error, target) = (outcome.as_ref().err()?, target(seed));
        let problem = product::draw(seed, None, target.has(Capability::F64));
        Some(format!("seed {seed} on {}: {error}\n{problem:?}\n", target.name))
    };
    let faults: String = outcomes.iter().zip(seeds).filter_map(fault).collect();
    assert!(faults.is_empty(), "\n{faults}");
    let legal = outcomes.iter().filter(|outcome| **outcome == Ok(true)).count();
    assert!(4 * legal > 3 * outcomes.len(), "only {legal} products were legal");
}

fn fp8(shape: [usize; 2]) -> TensorView<'static> {
    TensorView::placeholder(DType::E4M3, shape).unwrap()
}

#[test]
fn a_batch_invariant_product_of_no_rows_needs_no_tma() {
    let product = Matmul::new(fp8([0, 128]), fp8([64, 128]).t()).batch_invariant(true);
    assert!(product.emit(&"sm_90a".parse().unwrap()).unwrap().is_empty());
}

#[test]
fn a_batch_invariant_product_with_block_scales_passes_over_opaque_atoms() {
    let [a, b] = [[16, 2], [2, 4]].map(|shape| TensorView::placeholder(DType::F32, shape).unwrap());
    let product = Matmul::new(fp8([16, 256]), fp8([256, 512])).scales(a, b).batch_invariant(true);
    let plan = product.best_plan(&"vulkan".parse().unwrap()).unwrap();
    assert!(plan.to_string().starts_with("atom=fma"), "{plan}");
}

#[test]
fn an_explanation_counts_both_weights_of_a_gated_product_and_names_every_kernel() {
    let [a, b] =
        [[16, 4096], [4096, 28672]].map(|shape| TensorView::placeholder(DType::BF16, shape).unwrap());
    let explained = |epilogue: &str| {
        Matmul::new(a, b).epilogue(epilogue.parse().unwrap()).explain(&"sm_90a".parse().unwrap()).unwrap()
    };
    // 235 MB at 3.35 TB/s.
    let gated = explained("swiglu(acc)");
    assert!(gated.contains("70.3µs at the nominal bandwidth") && !gated.contains("reductions"), "{gated}");
    assert!(explained("acc, row_sum(acc)").contains(", then the end of its reductions;"));
}
