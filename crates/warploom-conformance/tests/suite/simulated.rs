//! The suite in the simulator, on one target of each family of matrix atoms.

use warploom::{DType, Device, ErrorKind, Matmul, Result, Tensor, TensorView};
use warploom_conformance::Suite;

use crate::{meets_in_pairs, passes, suite};

macro_rules! families {
    ($($target:ident: $atom:literal),*) => {$(
        mod $target {
            use super::*;

            const DEVICE: &str = concat!("sim:", stringify!($target));

            #[test]
            fn avoids_the_pitfalls() {
                passes(|report| suite(DEVICE).pitfalls("", report));
            }

            #[test]
            fn computes_random_products() {
                passes(|report| suite(DEVICE).random(0..60, report));
            }

            #[test]
            fn computes_random_epilogues() {
                // Each family takes its own seeds.
                let first = 1000 * DEVICE.bytes().map(u64::from).sum::<u64>();
                passes(|report| suite(DEVICE).epilogues(first..first + 30, report));
                let split = Suite { plan: "split=3".parse().unwrap(), ..suite(DEVICE) };
                passes(|report| split.epilogues(first + 30..first + 40, report));
            }

            #[test]
            fn computes_under_every_two_choices() {
                let met = meets_in_pairs(&suite(DEVICE)).met;
                for pair in classic_pairs($atom) {
                    assert!(met.contains(&pair), "the planner refuses {pair}");
                }
            }
        }
    )*};
}

families!(sm_90a: "wgmma", sm_75: "mma", vulkan: "coopmat", gfx942: "mfma", gfx1201: "wmma");

/// Ampere's default plans copy asynchronously, and RDNA 3's lanes hold their fragments unlike RDNA 4's.
#[test]
fn the_families_other_generations_avoid_the_pitfalls() {
    for device in ["sim:sm_80", "sim:gfx1100"] {
        passes(|report| suite(device).pitfalls("", report));
    }
}

fn under(plan: &str, device: &str) -> Suite {
    Suite { plan: plan.parse().unwrap(), ..suite(device) }
}

/// A random plan is seldom one of these, in which partners and reductions cross warps, blocks and subtiles.
#[test]
fn hoppers_usual_plans_compute_random_epilogues() {
    let plans =
        ["pingpong=yes", "swap=yes", "defer=yes", "swap=yes,split=2,reduce=cluster", "warps=8x1x1,swap=yes"];
    for (plan, first) in plans.into_iter().zip((0..).step_by(100)) {
        let suite = under(&format!("atom=wgmma,loader=tma,{plan}"), "sim:sm_90a");
        passes(|report| suite.epilogues(first..first + 25, report));
    }
}

/// Large products take this loop on Vulkan. Its rows past an edge are not zeros, which no epilogue may notice.
#[test]
fn the_rotated_loop_computes_random_products_epilogues_and_weights() {
    for (plan, first) in [("schedule=rotated", 0), ("fills=2+1", 100), ("fills=1+2", 200)] {
        let suite = under(&format!("atom=coopmat,{plan}"), "sim:vulkan");
        passes(|report| suite.random(first..first + 25, report));
        passes(|report| suite.epilogues(first..first + 25, report));
        passes(|report| suite.quantized(first..first + 15, report));
    }
}

#[test]
fn f64_keeps_the_order_of_k_in_a_stage_that_is_filled_twice() {
    let device = "sim:sm_90a".parse().unwrap();
    let [a, b] = [[16, 72], [64, 72]]
        .map(|shape| warploom::Tensor::random(&device, warploom::DType::F64, shape, 1).unwrap());
    for (depth, fills) in [(16, "2+1"), (16, "1+2"), (32, "2+1"), (32, "1+2")] {
        let choices =
            "atom=mma,schedule=rotated,loader=sync,stage=swizzled,stages=1,warps=2x1x1,kstep=8,swap=yes";
        let plan = format!("{choices},tile=64x16x{depth},fills={fills}").parse().unwrap();
        let product = warploom::Matmul::new(&a, b.t()).plan(plan);
        product.check(&product.run().unwrap()).unwrap();
    }
}

/// The simulator adds as Hopper's tensor cores do, so on `sm_90a` this tests the accuracy that the card has.
#[test]
fn f32_in_planes_keeps_the_bound_on_hard_inputs() {
    passes(|report| under("planes=yes,atom=wgmma", "sim:sm_90a").hard_f32(0..100, report));
    passes(|report| under("planes=yes,split=3", "sim:sm_90a").hard_f32(150..170, report));
    for (device, first) in
        [("sim:sm_80", 200), ("sim:gfx942", 300), ("sim:gfx1201", 400), ("sim:vulkan", 600)]
    {
        passes(|report| under("planes=yes", device).hard_f32(first..first + 12, report));
    }
}

#[test]
fn widened_f32_keeps_the_bound_on_hard_inputs() {
    for (device, seeds) in [("sim:sm_90a", 700..730), ("sim:sm_80", 730..736)] {
        passes(|report| under("atom=mma,planes=no", device).hard_f32(seeds, report));
    }
}

#[test]
fn panels_give_the_bits_of_the_whole_product() {
    let limited = |plan| Suite { scratch_limit: Some(8 << 10), ..under(plan, "sim:sm_90a") };
    for plan in ["repack=both,swap=no", "repack=a,swap=yes", "split=2,reduce=global"] {
        passes(|report| limited(plan).random(0..15, report));
        passes(|report| limited(plan).epilogues(0..25, report));
        passes(|report| limited(plan).quantized(0..25, report));
    }
    passes(|report| limited("planes=yes").hard_f32(500..525, report));
}

#[test]
fn batch_invariant_rows_are_reduced_within_the_limit_on_scratch_memory() -> Result<()> {
    let [x, vocabulary] = [8192, 128_256].map(|rows| TensorView::placeholder(DType::BF16, [rows, 4096]));
    let loss = Matmul::new(x?, vocabulary?.t()).batch_invariant(true).epilogue("row_logsumexp(acc)".parse()?);
    let (problem, target) = (loss.problem()?, warploom_kernel::Target::named("sm_90a")?);
    let plan = warploom_gemm::plan(&problem, &target, &Default::default())?;
    assert!(warploom_gemm::build(&problem, &target, &plan)?.scratch_bytes <= 512 << 20);

    let device: Device = "sim:sm_90a".parse()?;
    let (a, b) = (
        Tensor::random(&device, DType::BF16, [2, 200, 21], 1)?,
        Tensor::random(&device, DType::BF16, [21, 168], 2)?,
    );
    let product = Matmul::new(&a, &b).batch_invariant(true).plan("tile=64x64x64,repack=both".parse()?);
    let product = product.epilogue("row_logsumexp(acc), column_sum(acc), head_sum(acc, 24)".parse()?);
    let (whole, in_panels) = (product.run_all()?, product.clone().scratch_limit(8 << 10).run_all()?);
    product.check_all(&in_panels)?;
    for (whole, in_panels) in whole.iter().zip(in_panels) {
        assert_eq!(whole.to_bytes()?, in_panels.to_bytes()?);
    }
    Ok(())
}

#[test]
fn a_grouped_product_names_the_partners_that_it_cannot_take() -> Result<()> {
    let (x, experts) =
        (TensorView::placeholder(DType::BF16, [8, 64])?, TensorView::placeholder(DType::BF16, [2, 64, 96])?);
    let product = Matmul::new(x, experts).groups(TensorView::placeholder(DType::I32, [2])?);
    let refusal =
        product.epilogue("partner(partner(acc, 1), 2)".parse()?).best_plan(&"sm_80".parse()?).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(refusal.to_string().contains("cannot be nested"), "{refusal}");
    Ok(())
}

/// The pairs that no target may refuse, lest a planner that refuses much should pass.
fn classic_pairs(atom: &str) -> Vec<String> {
    let in_key_order: [&[&str]; 5] = [
        &["loader=sync"],
        &["schedule=simple", "schedule=prefetch", "schedule=interleaved"],
        &["stage=plain", "stage=padded", "stage=swizzled"],
        &["store=direct", "store=staged"],
        &["threads=single", "threads=block", "threads=interleaved"],
    ];
    let mut pairs = vec![format!("atom={atom} with store=staged"), format!("atom={atom} with split=3")];
    for (index, first) in in_key_order.iter().enumerate() {
        let later = in_key_order[index + 1..].concat();
        pairs.extend(
            first.iter().flat_map(|one| later.iter().map(move |other| format!("{one} with {other}"))),
        );
    }
    pairs
}
