//! What the planner promises for every problem.

use std::sync::Arc;

use warploom_core::DType::{self, BF16, F32, F64, TF32};
use warploom_core::random::Random;
use warploom_core::{Matrix, Problem};
use warploom_gemm::{
    KernelSet, PartialPlan, Plan, build, estimate, faster_alike, plan, plan_recalling, plans, weight_of,
    with_rows,
};
use warploom_kernel::Target;

/// The default plan on Hopper of a product of `[M, N, K]` whose weight is stored `[N, K]` if `is_linear`.
fn default_plan(dtype: DType, size @ [_, n, k]: [u64; 3], is_linear: bool) -> String {
    let mut problem = Problem::dense(dtype, &[], size);
    if is_linear {
        *problem.b.data_mut() = Matrix::dense(dtype, &[], [n, k]);
    }
    plan(&problem, &Target::named("sm_90a").unwrap(), &PartialPlan::default()).unwrap().to_string()
}

#[test]
fn a_few_rows_stream_their_weight_as_it_lies() {
    assert!(default_plan(F32, [1, 4096, 4096], true).contains("stage=none"));
    let plan = default_plan(TF32, [32, 4096, 4096], false);
    assert!(plan.contains("loader=tma") && plan.contains("repack=no"), "{plan}");
}

#[test]
fn a_large_misaligned_matrix_that_meets_a_vector_takes_one_block_to_an_sm() {
    for size in [[1, 11403, 5960], [1, 20001, 3001], [1, 4097, 4097]] {
        let plan = default_plan(F32, size, false);
        assert!(plan.contains("atom=mma") && plan.contains("blocks=1"), "{plan}");
    }
}

#[test]
fn large_products_through_vulkan_take_the_tiles_that_measured_fastest() {
    // An H100, as the driver describes it.
    let mut target = Target::named("vulkan").unwrap();
    let card = &mut target.hardware;
    (card.sm_count, card.megahertz, card.bandwidth, card.l2_bytes) = (132, 1750, 3168, 132 * (384 << 10));
    (card.threads_per_sm, card.shared_per_sm) = (2048, 164 << 10);
    Arc::make_mut(&mut target.atoms).iter_mut().for_each(|atom| atom.rate *= 5);
    for (size, tile) in [(4096, "tile=128x256x64,"), (1024, "tile=128x64x128,")] {
        let mut problem = Problem::dense(DType::F16, &[], [size; 3]);
        *problem.b.data_mut() = Matrix::dense(DType::F16, &[], [size; 2]);
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap().to_string();
        assert!(plan.contains(tile) && plan.contains("schedule=rotated"), "{plan}");
    }
}

#[test]
fn a_few_rows_of_f64_get_a_tile_that_they_fill() {
    let plan = default_plan(F64, [72, 8320, 7552], true);
    assert!(plan.contains("x80x") && plan.contains("swap=yes"), "{plan}");
}

#[test]
fn a_batch_of_thin_misaligned_products_reads_its_larger_operand_once() {
    let problem = Problem::dense(DType::F16, &[1573], [397, 63, 205]);
    let plan =
        plan(&problem, &Target::named("sm_90a").unwrap(), &PartialPlan::default()).unwrap().to_string();
    assert!(
        plan.contains("swap=no") && ["repack=no", "repack=b"].iter().any(|it| plan.ends_with(it)),
        "{plan}"
    );
}

#[test]
fn a_long_sum_for_one_tile_is_split_among_all_sms() {
    let plan = default_plan(F64, [8, 8, 1 << 20], false);
    let split = plan.split(',').find_map(|choice| choice.strip_prefix("split=")).unwrap();
    assert!(split.parse::<u32>().unwrap() >= 128, "{plan}");
}

#[test]
fn the_choice_is_the_best_legal_plan_however_many_illegal_ones_would_beat_it() {
    let (problem, target) = (Problem::dense(F32, &[], [1376, 64, 1264]), Target::named("sm_90a").unwrap());
    let all = plans(&problem, &target, &"atom=fma".parse().unwrap()).unwrap();
    assert!(all[0].estimate < all[1].estimate.mul_f64(1.1), "{:?}", &all[..2]);
}

#[test]
fn the_list_starts_with_the_chosen_plan_and_goes_on_by_estimates() {
    let target = Target::named("sm_90a").unwrap();
    let problem = Problem::dense(BF16, &[], [300, 1024, 2048]);
    for fixed in ["", "split=2", "atom=mma"].map(|text| text.parse().unwrap()) {
        let all = plans(&problem, &target, &fixed).unwrap();
        assert_eq!(all[0].plan, plan(&problem, &target, &fixed).unwrap());
        assert!(all.len() > 10 && all[1..].is_sorted_by_key(|candidate| candidate.estimate));
        assert!(all.iter().all(|candidate| candidate.plan.to_string().contains(&fixed.to_string())));
    }
}

#[test]
fn a_product_of_a_fixed_size_gets_the_best_plan_where_the_weight_s_kernels_lack_it() {
    let target = Target::named("sm_90a").unwrap();
    let gains = [200, 700, 1500, 3000].map(|rows| {
        let mut problem = Problem::dense(BF16, &[], [rows, 1024, 2816]);
        let shared = plans(&problem, &target, &PartialPlan::default()).unwrap()[0].estimate;
        problem.options.fixed_size = true;
        let all = plans(&problem, &target, &PartialPlan::default()).unwrap();
        assert!(all[0].estimate <= all[1].estimate.mul_f64(1.02), "{:?}", &all[..2]);
        shared > all[0].estimate
    });
    assert!(gains.contains(&true));
}

#[test]
fn blocks_that_are_spread_leave_an_sm_no_room_beyond_its_share() {
    let target = Target::named("sm_90a").unwrap();
    let hardware = &target.hardware;
    for (tiles, share) in [(100, 1), (133, 2), (500, 4)] {
        let problem = Problem::dense(F32, &[], [32 * tiles, 32, 64]);
        let fixed = "loader=sync,tile=32x32x16,split=1,blocks=4,spread=yes".parse().unwrap();
        let launches = build(&problem, &target, &plan(&problem, &target, &fixed).unwrap()).unwrap().launches;
        let taken = launches[0].reserved_shared_bytes(hardware) + hardware.shared_overhead();
        assert_eq!(hardware.shared_per_sm / taken.next_multiple_of(128), share);
    }
}

#[test]
fn small_tiles_with_a_long_k_wait_for_the_previous_kernel_unless_they_multicast() {
    let target = Target::named("sm_90a").unwrap();
    let overlaps = |k, fixed: &str| {
        let problem = Problem::dense(BF16, &[], [1024, 1024, k]);
        let plan =
            plan(&problem, &target, &format!("tile=128x64x64,split=1,{fixed}").parse().unwrap()).unwrap();
        assert_eq!(plan.to_string().parse::<Plan>().unwrap(), plan);
        build(&problem, &target, &plan).unwrap().launches[0].is_dependent
    };
    assert!(!overlaps(16384, "multicast=1x1") && !overlaps(512, "overlap=no"));
    assert!(
        overlaps(512, "multicast=1x1") && overlaps(16384, "multicast=2x1") && overlaps(16384, "overlap=yes")
    );
}

#[test]
fn a_plan_that_is_fixed_as_it_prints_is_the_one_that_runs() {
    let target = Target::named("sm_90a").unwrap();
    for (dtype, size) in [(BF16, [1024, 1024, 16384]), (BF16, [2176, 2048, 8192]), (F32, [300, 200, 90])] {
        let problem = Problem::dense(dtype, &[], size);
        for listed in
            plans(&problem, &target, &PartialPlan::default()).unwrap().iter().map(|it| it.plan.to_string())
        {
            assert_eq!(plan(&problem, &target, &listed.parse().unwrap()).unwrap().to_string(), listed);
        }
    }
}

#[test]
fn a_warp_takes_several_of_a_batch_s_tiny_matrices() {
    let (problem, target) = (Problem::dense(F32, &[100_000], [3; 3]), Target::named("sm_90a").unwrap());
    let plan = plan(&problem, &target, &PartialPlan::default()).unwrap();
    let launch = &build(&problem, &target, &plan).unwrap().launches[0];
    assert!(launch.blocks * launch.kernel.threads() / 32 < 100_000 / 4, "{plan}");
}

#[test]
fn f32_is_widened_unasked_only_where_that_has_been_timed() {
    let atom = |(target, fixed): (&str, &str)| {
        let (problem, target) = (Problem::dense(F32, &[], [401, 503, 99]), Target::named(target).unwrap());
        let plan = plan(&problem, &target, &fixed.parse().unwrap()).ok()?.to_string();
        Some(plan.contains("atom=mma") && plan.contains("repack=no"))
    };
    let widened = [("sm_90a", ""), ("sm_80", ""), ("sm_80", "atom=mma"), ("sm_86", "atom=mma")].map(atom);
    assert_eq!(widened, [Some(true), Some(false), Some(true), None]);
}

#[test]
fn a_weight_s_kernels_come_close_to_the_best_plan_for_any_number_of_rows() {
    let (target, mut random, mut gaps) = (Target::named("sm_90a").unwrap(), Random::new(1), Vec::new());
    let mut size = |least: u64, multiple| {
        let power = least << random.below(14 - u64::from(least.ilog2()));
        (power + random.below(power)).next_multiple_of(multiple)
    };
    for (dtype, multiple) in [(BF16, 128), (BF16, 8), (BF16, 1), (TF32, 16), (F32, 1)].repeat(2) {
        let [n, k] = [(); 2].map(|()| size(256, multiple));
        let weight = weight_of(&Problem::dense(dtype, &[], [2, n, k])).unwrap();
        let set = Arc::new(KernelSet::new(&weight, &target).unwrap());
        for _ in 0..12 {
            let mut problem = with_rows(&weight, size(4, 1));
            let [shared, own] = [false, true].map(|is_fixed| {
                problem.options.fixed_size = is_fixed;
                let plan = plan_recalling(&problem, &target, &PartialPlan::default(), |_| Ok(set.clone()));
                estimate(&problem, &target, &plan.unwrap()).unwrap()
            });
            gaps.push(shared.div_duration_f64(own));
        }
    }
    let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
    assert!(mean < 1.02 && gaps.iter().all(|&gap| gap < 1.2), "{mean} {gaps:?}");
}

#[test]
fn a_plan_that_replaces_a_shared_one_is_faster_and_cuts_k_alike() {
    let target = Target::named("sm_90a").unwrap();
    let weight = weight_of(&Problem::dense(BF16, &[], [2, 1408, 768])).unwrap();
    let set = Arc::new(KernelSet::new(&weight, &target).unwrap());
    let is_replaced = |&rows: &u64| {
        let problem = with_rows(&weight, rows);
        let shared = plan_recalling(&problem, &target, &PartialPlan::default(), |_| Ok(set.clone())).unwrap();
        let Some(own) = faster_alike(&problem, &target, &shared) else { return false };
        let [before, after] = [shared, own].map(|plan| estimate(&problem, &target, &plan).unwrap());
        let cuts = |plan: Plan| ["split=1,", "streamk=yes"].map(|choice| plan.to_string().contains(choice));
        assert!(after < before && cuts(own) == cuts(shared), "{shared} became {own}");
        true
    };
    assert!((100..3000).step_by(116).filter(is_replaced).count() > 0);
}

#[test]
fn a_batch_invariant_product_spreads_its_slices_over_blocks_only_for_few_rows() {
    let target = Target::named("sm_90a").unwrap();
    for (rows, choice) in [(8, "split=8"), (8192, "serial=8")] {
        let mut problem = Problem::dense(BF16, &[], [rows, 256, 7168]);
        problem.options.batch_invariant = true;
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap().to_string();
        assert!(plan.contains(choice), "{plan}");
    }
}

#[test]
fn one_kernel_serves_every_multicast_and_every_number_of_slices() {
    let target = Target::named("sm_90a").unwrap();
    let mut problem = Problem::dense(BF16, &[], [1000, 1024, 8192]);
    *problem.b.data_mut() = Matrix::dense(BF16, &[], [1024, 8192]);
    let kernels = |division: &str| {
        let fixed = format!("atom=wgmma,tile=128x128x64,swap=no,persistent=no,reduce=global,{division}");
        let plan = plan(&problem, &target, &fixed.parse().unwrap()).unwrap();
        let launches = build(&problem, &target, &plan).unwrap().launches;
        launches.iter().map(|launch| launch.kernel.fingerprint()).collect::<Vec<_>>()
    };
    assert_eq!(kernels("split=1,multicast=1x1"), kernels("split=1,multicast=4x1"));
    assert_eq!(kernels("split=2,multicast=1x1"), kernels("split=11,multicast=2x2"));
    assert_ne!(kernels("split=1,multicast=1x1")[0], kernels("split=2,multicast=1x1")[0]);
}

#[test]
fn planes_are_listed_unasked_only_where_their_error_has_been_measured() {
    let lists_planes = |(target, fixed): (&str, &str)| {
        let (problem, target) = (Problem::dense(F32, &[], [1024; 3]), Target::named(target).unwrap());
        let all = plans(&problem, &target, &fixed.parse().unwrap()).unwrap();
        let texts = all.into_iter().map(|candidate| candidate.plan.to_string());
        texts.filter(|plan| plan.contains("planes=yes")).map(|plan| plan.contains("wgmma")).min()
    };
    let listed = [("sm_90a", ""), ("sm_80", ""), ("sm_80", "planes=yes")].map(lists_planes);
    assert_eq!(listed, [Some(true), None, Some(false)]);
}

#[test]
fn panels_need_no_kernel_that_the_whole_product_lacks() {
    let target = Target::named("sm_90a").unwrap();
    for (dtype, k) in [(F32, 4096), (BF16, 4095)] {
        let mut problem = Problem::dense(dtype, &[], [4096, 4096, k]);
        *problem.b.data_mut() = Matrix::dense(dtype, &[], [4096, k]);
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap();
        let whole = build(&problem, &target, &plan).unwrap().launches;
        problem.options.scratch_limit = Some(20 << 20);
        let panels = build(&problem, &target, &plan).unwrap();
        assert!(panels.launches.len() > 4 * whole.len() && panels.scratch_bytes <= 20 << 20);
        let known: Vec<_> = whole.iter().map(|launch| launch.kernel.fingerprint()).collect();
        assert!(panels.launches.iter().all(|launch| known.contains(&launch.kernel.fingerprint())));
    }
}

#[test]
fn tf32_repacks_only_the_second_operand_that_lies_across_k() {
    let (mut problem, target) = (Problem::dense(TF32, &[], [4096; 3]), Target::named("sm_90a").unwrap());
    for (strides, repack) in [([4096, 1], "repack=no"), ([1, 4096], "repack=b")] {
        problem.a.data_mut().strides = strides;
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap().to_string();
        assert!(plan.starts_with("atom=wgmma") && plan.ends_with(repack), "{plan}");
    }
}

#[test]
fn the_panels_of_a_long_product_each_fill_most_of_the_sms() {
    let target = Target::named("sm_90a").unwrap();
    for (dtype, size) in
        [(F32, [4096, 4096, 131072]), (F32, [1024, 1024, 131072]), (BF16, [4097, 4097, 131071])]
    {
        let problem = Problem::dense(dtype, &[], size);
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap();
        let launches = build(&problem, &target, &plan).unwrap().launches;
        let blocks =
            launches.iter().filter(|launch| launch.kernel.name() == "gemm").map(|launch| launch.blocks);
        assert!(blocks.min().unwrap() >= 88, "{size:?}: {plan}");
    }
}

#[test]
fn scratch_memory_stays_within_512_mib() {
    let target = Target::named("sm_90a").unwrap();
    for (dtype, size) in [(BF16, [16384, 16385, 16383]), (F32, [16384; 3]), (F32, [1_000_000, 768, 768])] {
        let problem = Problem::dense(dtype, &[], size);
        let plan = plan(&problem, &target, &PartialPlan::default()).unwrap();
        let bytes = build(&problem, &target, &plan).unwrap().scratch_bytes;
        assert!((1..=512 << 20).contains(&bytes), "{size:?}: {bytes} bytes");
    }
}
