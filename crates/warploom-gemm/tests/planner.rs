//! What the planner promises for every problem.

use warploom_core::DType::{self, BF16, E4M3, F16, F32, I8, TF32, U32};
use warploom_core::random::Random;
use warploom_core::{Matrix, Problem};
use warploom_gemm::{PartialPlan, build, plan, plans};
use warploom_kernel::Target;

/// Sizes are log-uniform up to 16384, and half of them are multiples of 8.
fn random_problem(random: &mut Random) -> Problem {
    let [m, n, k] = [(); 3].map(|()| {
        let bits = random.below(15);
        (1 + random.below(1 << bits)).next_multiple_of(random.pick(&[1, 8]))
    });
    let dtype: DType = random.pick(&[BF16, BF16, F16, F32, TF32, I8, E4M3, U32]);
    let batch = random.pick::<&[u64]>(&[&[], &[], &[3]]);
    let mut problem = Problem::dense(dtype, batch, [m, n, k]);
    if random.below(2) == 0 {
        *problem.a.data_mut() = Matrix::dense(dtype, batch, [k, m]).transposed();
    }
    if random.below(2) == 0 {
        *problem.b.data_mut() = Matrix::dense(dtype, batch, [n, k]);
    }
    problem.options.core_limit = random.pick(&[None, None, Some(1), Some(3), Some(20)]);
    problem.options.batch_invariant = random.below(6) == 0;
    problem
}

#[test]
fn every_problem_gets_a_plan_that_builds_and_keeps_to_its_cores() {
    let mut random = Random::new(1);
    for _ in 0..150 {
        let name = random.pick(&["sm_90a", "sm_90a", "sm_90a", "sm_75", "sm_120", "vulkan", "gfx942"]);
        let (target, problem) = (Target::named(name).unwrap(), random_problem(&mut random));
        let built = plan(&problem, &target, &PartialPlan::default())
            .and_then(|plan| Ok((plan, build(&problem, &target, &plan)?)));
        let (plan, program) = built.unwrap_or_else(|error| panic!("{name}, {problem:?}: {error}"));
        let main = program.launches.iter().find(|launch| launch.kernel.name() == "gemm").unwrap();
        if let Some(cores) = problem.options.core_limit {
            let text = plan.to_string();
            let on_a_core: u32 =
                text.split(',').find_map(|choice| choice.strip_prefix("blocks=")).unwrap().parse().unwrap();
            assert!(main.blocks <= cores * on_a_core, "{} blocks on {cores} cores: {plan}", main.blocks);
        }
    }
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
