//! Draws the lock's cases. This asks much of the planner and takes minutes, so the lock keeps what was drawn.

use rayon::prelude::*;
use warploom::Plan;
use warploom_conformance::Sample;
use warploom_core::random::Random;
use warploom_kernel::Target;

use crate::case::{Case, simulated};

/// Large products of the kinds that the benchmark suite lacks.
const FURTHER_ROWS: [&str; 12] = [
    "plain,1,4096,4096,4096,e4m3,nt,",
    "int4,1,16,28672,4096,bf16,nt,swiglu",
    "int4,1,512,28672,4096,f16,nt,bias",
    "int8,1,16,4096,4096,f16,nt,",
    "e4m3,1,256,4096,4096,bf16,nt,",
    "grouped-mxfp4,32,256,2880,2880,bf16,nt,",
    "grouped-int4,128,32,1536,2048,bf16,nt,swiglu",
    "fp8,1,512,8192,4096,e4m3,nt,swiglu",
    "plain,1,1088,160,304,tf32,nn,",
    "plain,1,149,7621,108,f32,nt,",
    "plain,1,1,900,3615,f32,nt,",
    "min-plus,1,1000,1000,1000,f32,nn,",
];

/// Products in planes: with both operands along K, with both across it and an epilogue, and in panels.
const IN_PLANES: [&str; 3] = [
    "plain,3,512,512,512,f32,nt,",
    "plain,1,1531,2777,1203,f32,tn,bias+gelu",
    "plain,1,20000,20000,8192,f32,nt,",
];

/// One target for each family of atoms and of loaders. These get every pair of choices.
const FAMILIES: [&str; 7] = ["sm_75", "sm_80", "sm_90a", "sm_120", "vulkan", "gfx942", "gfx1201"];

pub(crate) fn all() -> Vec<Case> {
    let targets: Vec<_> = Target::names().zip(0..).collect();
    targets.into_par_iter().flat_map_iter(|(target, number)| for_target(target, number)).collect()
}

/// The cases of `target`. Its `number` among the targets gives it seeds of its own.
fn for_target(target: &str, number: u64) -> Vec<Case> {
    let described = Target::named(target).unwrap();
    let best = |problem: &_, fixed: Plan| {
        warploom_gemm::plan(problem, &described, &fixed.to_string().parse()?)?.to_string().parse::<Plan>()
    };
    let is_hopper = target == "sm_90a";
    let mut cases = Vec::new();

    // The search for a default plan is slow, so off Hopper the lock repeats it for only some rows.
    let suite = std::fs::read_to_string(crate::in_crate("../../bench/suite.csv")).unwrap();
    let rows = suite.lines().skip(1).filter(|row| !row.starts_with("cpu")).chain(FURTHER_ROWS);
    for (row, index) in rows.zip(number..) {
        let open = Case::new(target, row, "");
        let is_searched = is_hopper || index % 12 == 0 || open.is_min_plus();
        let plan = (!is_searched).then(|| best(&open.problem().unwrap(), Plan::default()).ok()).flatten();
        cases.push(plan.map_or(open, |plan| Case::new(target, row, plan)));
    }
    cases.extend(IN_PLANES.map(|row| Case::new(target, row, "planes=yes")));

    let suite = simulated(target);
    let mut drawn = if FAMILIES.contains(&target) { Sample::pairs(&suite).unwrap() } else { Vec::new() };
    let seeds = number * 1000..number * 1000 + if is_hopper { 300 } else { 36 };
    for sample in
        seeds.flat_map(|seed| [Sample::Random(seed), Sample::Epilogue(seed), Sample::Quantized(seed)])
    {
        let problem = sample.problem(&suite).unwrap();
        for fixed in ["swap=no", "swap=yes"] {
            let plan = sample.random_plan(&fixed.parse().unwrap(), |fixed| best(&problem, fixed));
            drawn.extend(plan.unwrap().map(|plan| (sample, plan)));
        }
    }

    // A plan with one choice taken from another is often illegal, which locks the refusals too.
    let mut random = Random::new(number);
    for (sample, plan) in &drawn {
        cases.push(Case::new(target, sample, plan));
        let other = &drawn[random.below(drawn.len() as u64) as usize].1;
        let crossed = cross(&plan.to_string(), &other.to_string(), &mut random);
        cases.extend(crossed.filter(|_| random.below(4) == 0).map(|plan| Case::new(target, sample, plan)));
    }
    cases
}

/// `plan` with one key's value replaced by the one in `other`, if they differ in a key that both have.
fn cross(plan: &str, other: &str, random: &mut Random) -> Option<String> {
    let key = |choice: &str| choice.split('=').next().map(str::to_owned);
    let mut choices: Vec<_> = plan.split(',').collect();
    let rival = |own| other.split(',').find(|&choice| choice != own && key(choice) == key(own));
    let rivals: Vec<_> =
        (0..choices.len()).filter_map(|index| Some((index, rival(choices[index])?))).collect();
    let (index, choice) = (!rivals.is_empty()).then(|| random.pick(&rivals))?;
    choices[index] = choice;
    Some(choices.join(","))
}
