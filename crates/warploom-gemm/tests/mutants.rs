//! Each barrier, wait and fence of the default kernels is removed in turn, and the checker must notice.

use std::collections::BTreeMap;

use warploom_core::{Binary, DType, Matrix, Node, Problem};
use warploom_gemm::Plan;
use warploom_kernel::sim::{self, Memory, Report, Setup, SyncPoint};
use warploom_kernel::{Program, Target};

/// The sizes for which the planner chooses: large, thin, long in K, and with odd pitches.
const SIZES: [[u64; 3]; 4] = [[4096; 3], [8, 4096, 4096], [64, 64, 65536], [4095; 3]];

/// What may go unnoticed, by operation and place, and how often for one line of one kernel. `docs/kernels.md`
/// gives the reasons.
const HARMLESS: [(&str, &str, usize); 7] = [
    ("named barrier", "epilogue", 1),
    ("block barrier", "epilogue", 1),
    ("warp barrier", "epilogue", 1),
    ("warp barrier", "shifted", 2),
    ("wait for earlier kernels", "compose", 1),
    ("multiply fence", "pipeline", 2),
    ("named barrier", "stagger", 1),
];

/// A linear layer with a bias.
fn layer(dtype: DType, [m, n, k]: [u64; 3]) -> Problem {
    let mut problem = Problem::dense(dtype, &[], [m, n, k]);
    *problem.b.data_mut() = Matrix::dense(dtype, &[], [n, k]);
    problem.operands.push(Matrix { strides: [0, 1], ..problem.output.clone() });
    let (sum, bias) = (problem.epilogue.result(), problem.epilogue.push(Node::Operand(0)));
    problem.epilogue.push(Node::Binary(Binary::Add, sum, bias));
    problem
}

/// The plan with at most two slices, and the smallest product that makes it reuse all that it can: each consumer that
/// stays stores a second tile, and the ring goes round more than once.
fn exercise(plan: &Plan, dtype: DType, is_odd: bool) -> (Plan, Problem) {
    let text = plan.to_string();
    let mut choices: BTreeMap<_, _> = text.split(',').filter_map(|choice| choice.split_once('=')).collect();
    choices.entry("split").and_modify(|split| *split = if *split == "1" { "1" } else { "2" });
    let says = |key| u64::from(choices.get(key) == Some(&"yes"));
    let number =
        |key, axis| choices.get(key).map_or(1, |value| value.split('x').nth(axis).unwrap().parse().unwrap());
    let span = |axis| number("tile", axis) * number("multicast", axis);
    let rounds = (2 + says("defer")) * (1 + says("pingpong"));
    let tiles = if says("persistent") == 1 { rounds * number("blocks", 0) } else { 1 };
    let (tiles, sms, steps) = match says("streamk") {
        // Two clusters, and a last wave of one tile that is long enough to share.
        1 => (2 * tiles - 1, 2 * number("multicast", 0) * number("multicast", 1), 60),
        _ => (tiles, 1, number("split", 0) * (number("stages", 0) + 1)),
    };
    let mut sizes = [span(0) * tiles, span(1), number("tile", 2) * steps];
    sizes.swap(0, says("swap") as usize);
    let mut problem = layer(dtype, sizes.map(|size| size - u64::from(is_odd)));
    problem.options.core_limit = Some(sms as u32);
    let words: Vec<_> = choices.iter().map(|(key, value)| format!("{key}={value}")).collect();
    (words.join(",").parse().unwrap(), problem)
}

fn other_multicast(plan: &Plan) -> Option<Plan> {
    let text = plan.to_string();
    let own = text.split(',').find(|choice| choice.starts_with("multicast="))?;
    text.replace(own, if own == "multicast=1x1" { "multicast=1x2" } else { "multicast=1x1" }).parse().ok()
}

/// Runs on zeros, since no address and no branch depends on the data.
fn check(problem: &Problem, program: &Program, target: &Target) -> Report {
    let (Problem { m, n, k, .. }, mut memory) = (problem, Memory::default());
    let buffers = [m * k, n * k, m * n, *n].map(|elements| {
        let address = memory.allocate(elements * u64::from(problem.compute.bytes())).unwrap();
        memory.clear(address);
        address
    });
    sim::run(program, target, &mut memory, &Setup { stops_early: true, ..Setup::new(&buffers, &[]) }).unwrap()
}

/// The sync points without which the checker finds something. All the others must be harmless.
fn caught(target: &str, dtype: DType, sizes: [u64; 3], fixed: &str) -> Vec<SyncPoint> {
    let target = Target::named(target).unwrap();
    let plan = warploom_gemm::plan(&layer(dtype, sizes), &target, &fixed.parse().unwrap()).unwrap();
    let (plan, problem) = exercise(&plan, dtype, sizes[2] % 2 == 1);
    let program = warploom_gemm::build(&problem, &target, &plan).unwrap();
    // Where the multicast is an argument, a launch with one and a launch without take different branches.
    let is_same = |other: &Program| {
        other
            .launches
            .iter()
            .zip(&program.launches)
            .all(|(a, b)| a.kernel.fingerprint() == b.kernel.fingerprint())
    };
    let launch = |plan: Plan| {
        let (plan, problem) = exercise(&plan, dtype, sizes[2] % 2 == 1);
        warploom_gemm::build(&problem, &target, &plan).ok().filter(is_same).map(|program| (problem, program))
    };
    let runs: Vec<_> =
        [Some(plan), other_multicast(&plan)].into_iter().flatten().filter_map(launch).collect();
    runs.iter()
        .for_each(|(problem, program)| assert_eq!(check(problem, program, &target).findings, [], "{plan}"));

    let is_caught = |(index, _): &(usize, SyncPoint)| {
        runs.iter().any(|(problem, program)| {
            !check(problem, &sim::without_sync(program, *index).unwrap(), &target).findings.is_empty()
        })
    };
    let (caught, missed): (Vec<_>, Vec<_>) =
        sim::sync_points(&program).into_iter().enumerate().partition(is_caught);
    println!("{} {dtype} {sizes:?}: {} caught, {} harmless", target.name, caught.len(), missed.len());
    for (index, point) in &missed {
        let times = missed.iter().filter(|(_, other)| other == point).count();
        let is_harmless = |&(operation, folder, most): &(&str, &str, usize)| {
            point.operation == operation && point.at.file().contains(folder) && times <= most
        };
        assert!(
            HARMLESS.iter().any(is_harmless),
            "{plan} on {}: number {index} is missed, {point}",
            target.name
        );
    }
    assert!(!caught.is_empty(), "{plan}");
    caught.into_iter().map(|(_, point)| point).collect()
}

macro_rules! families {
    ($($test:ident: $target:literal $dtype:ident $fixed:literal,)*) => {$(
        #[test]
        fn $test() {
            SIZES.into_iter().for_each(|sizes| _ = caught($target, DType::$dtype, sizes, $fixed));
        }
    )*};
}

families! {
    every_sync_of_fma_matters: "sm_80" F32 "atom=fma",
    every_sync_of_mma_with_loads_through_registers_matters: "sm_75" F16 "atom=mma",
    every_sync_of_mma_with_asynchronous_copies_matters: "sm_80" F16 "atom=mma",
    every_sync_of_mma_with_tensor_copies_matters: "sm_120" F16 "atom=mma",
    every_sync_of_wgmma_matters: "sm_90a" BF16 "atom=wgmma,streamk=no",
    every_sync_of_coopmat_matters: "vulkan" F16 "atom=coopmat",
    every_sync_of_mfma_matters: "gfx942" F16 "atom=mfma",
    every_sync_of_wmma_matters: "gfx1100" F16 "atom=wmma",
}

#[test]
fn every_sync_of_the_other_protocols_matters() {
    for (target, fixed) in [
        ("sm_80", "atom=mma,tile=64x64x32,loaders=1+2"),
        ("sm_90a", "atom=wgmma,tile=64x64x64,stages=3,pingpong=yes"),
        ("sm_90a", "atom=wgmma,tile=64x64x64,stages=3,persistent=yes,defer=yes,multicast=2x1,streamk=no"),
        ("sm_90a", "atom=wgmma,tile=64x64x64,stages=3,split=2,reduce=cluster,alias=yes"),
    ] {
        caught(target, DType::F16, SIZES[0], fixed);
    }
}

#[test]
fn every_sync_of_stream_k_matters() {
    let caught =
        caught("sm_90a", DType::F16, SIZES[0], "tile=64x16x64,stages=3,streamk=yes,multicast=1x1,blocks=1");
    let own = caught.iter().filter(|point| point.at.file().contains("partials")).map(|point| point.operation);
    assert_eq!(Vec::from_iter(own), ["wait for a signal", "warp barrier"]);
}

#[test]
fn the_barrier_before_a_reused_staging_tile_matters() {
    for (target, fixed, operation) in [
        ("sm_80", "atom=mma,tile=64x64x32,loader=async,store=staged", "block barrier"),
        ("sm_90a", "atom=wgmma,tile=128x128x64,store=tma,persistent=no", "named barrier"),
    ] {
        let caught = caught(target, DType::F16, SIZES[0], &format!("{fixed},stages=3,alias=yes,split=1"));
        assert!(
            caught.iter().any(|point| point.operation == operation && point.at.file().contains("epilogue"))
        );
    }
}
