//! Seeded random problems.

use warploom::DType::{self, BF16, E4M3, F16, F32, F64, I8, TF32};
use warploom::Plan;
use warploom_core::random::Random;

use super::problem::{Kind, Problem, WEIGHTS};
use super::row::Row;

/// The types of plain products, each as often as it is drawn.
const TYPES: [DType; 16] =
    [BF16, BF16, BF16, BF16, BF16, BF16, BF16, F16, F32, F32, TF32, TF32, F64, I8, I8, E4M3];
const EPILOGUES: [&str; 8] =
    ["bias", "add", "bias+add", "bias+relu", "bias+gelu", "bias+gelu-tanh", "swiglu", "bias+geglu"];

/// The most operations of a wide problem in 16 bits, which take a large card about a millisecond.
const MOST_OPERATIONS: f64 = 7e11;
/// The most bytes of a wide problem's operands and output, before any weight is quantised.
const MOST_BYTES: usize = 600 << 20;

/// A size whose logarithm is uniform between 2 to the powers `least` and `most`, rounded up to `multiple`.
fn size(random: &mut Random, least: u64, most: u64, multiple: usize) -> usize {
    let exponent = least as f64 + random.below((most - least) << 20) as f64 / f64::from(1 << 20);
    (exponent.exp2().round() as usize).next_multiple_of(multiple)
}

/// `count` bf16 problems in any layout, with sizes log-uniform from 1 to 16384 and rounded up to `multiple`.
pub(crate) fn random(group: &str, count: usize, multiple: usize, seed: u64) -> Vec<Row> {
    // Each multiple has problems of its own.
    let mut random = Random::new(seed ^ (multiple as u64) << 32);
    let row = |_| {
        let [m, n, k] = [(); 3].map(|()| size(&mut random, 0, 14, multiple));
        let problem = Problem::plain([1, m, n, k], BF16, [(); 2].map(|()| random.below(2) == 1));
        Row { group: group.into(), problem, plan: Plan::default() }
    };
    (0..count).map(row).collect()
}

/// `count` problems of every kind, type, layout, weight format and epilogue that a suite can list. Those that are
/// stored in one type come together, so that they share the benchmark's pool of operands.
pub(crate) fn wide(count: usize, seed: u64) -> Vec<Row> {
    let mut random = Random::new(seed ^ 1 << 40);
    let draw = |_| {
        let product = wide_product(&mut random);
        let mut sized = std::iter::repeat_with(|| wide_sizes(&mut random, product));
        sized.find(is_quick).expect("the sizes are drawn without end")
    };
    let mut problems: Vec<_> = (0..count).map(draw).collect();
    problems.sort_by_key(|problem| (problem.stored_type().to_string(), problem.kind.group()));
    let row = |problem: Problem| {
        let group = format!("{}-wide", problem.kind.group()).trim_start_matches('-').into();
        Row { group, problem, plan: Plan::default() }
    };
    problems.into_iter().map(row).collect()
}

/// Draws all of a wide problem but its sizes.
fn wide_product(random: &mut Random) -> Problem {
    let linear = Problem::plain([1, 1, 2, 1], BF16, [false, true]);
    let weight = Some(random.pick(&[&WEIGHTS[..], &["int4"]].concat()));
    let problem = match random.below(25) {
        0..=3 => Problem { weight, dtype: random.pick(&[BF16, BF16, F16]), ..linear },
        4..=5 => Problem { kind: Kind::Scaled, dtype: E4M3, ..linear },
        6..=7 => Problem { kind: Kind::Grouped, weight: random.pick(&[weight, None]), ..linear },
        _ => {
            let transposed = [random.below(4) == 0, random.below(5) < 3];
            Problem { dtype: random.pick(&TYPES), transposed, ..linear }
        }
    };
    let epilogue = match problem.dtype {
        _ if random.below(3) > 0 => "",
        I8 | E4M3 => "bias",
        _ => random.pick(&EPILOGUES),
    };
    problem.with_epilogue(epilogue).expect("the epilogues are legal")
}

/// Draws sizes for `product`: mostly a model's layer, and otherwise a batch, a long sum or anything.
fn wide_sizes(random: &mut Random, product: Problem) -> Problem {
    let multiple = random.pick(&[1, 8, 16, 64]);
    let [batch, m, n, k] = match (product.kind, if product.is_plain() { random.below(12) } else { 0 }) {
        (Kind::Grouped, _) => [
            1 << (2 + random.below(6)),
            size(random, 3, 14, 1),
            size(random, 9, 13, 128),
            size(random, 9, 13, 128),
        ],
        (_, 0..=6) => {
            [1, size(random, 0, 14, multiple.min(8)), size(random, 9, 15, 64), size(random, 9, 14, 128)]
        }
        (_, 7) => {
            [size(random, 1, 10, 1), size(random, 3, 11, 8), size(random, 3, 11, 16), size(random, 4, 10, 16)]
        }
        (_, 8) => [1, size(random, 2, 9, multiple), size(random, 2, 9, multiple), size(random, 12, 18, 16)],
        _ => [1, size(random, 4, 14, multiple), size(random, 4, 14, multiple), size(random, 4, 14, multiple)],
    };
    Problem { batch, m, n: n.next_multiple_of(1 + usize::from(product.gated)), k, ..product }
}

fn is_quick(problem: &Problem) -> bool {
    let slowness = match problem.dtype {
        F32 | F64 => 10.0,
        TF32 => 2.0,
        _ => 1.0,
    };
    problem.operations() * slowness <= MOST_OPERATIONS && problem.dequantized().bytes() <= MOST_BYTES
}
