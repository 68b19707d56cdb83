//! Numbers at the ends of their types' ranges.

use std::iter::repeat;

use warploom_core::DType::*;
use warploom_core::random::{self, Random};
use warploom_core::{Code, OperandId, Problem, Slot};
use warploom_cpu::InstructionSet;

use crate::arbitrary::{add_operand, block_scaled, quantized, with_layout};
use crate::case::{A, B, Case};

/// Every instruction set gives `want` for each element.
fn expect(case: &Case, want: impl Fn(usize) -> f64) {
    for set in InstructionSet::available() {
        let got = case.run(set).unwrap()[0].get(case.problem.output.dtype);
        let wrong = got.iter().enumerate().find(|&(place, &got)| got != want(place));
        assert_eq!(wrong, None, "{set:?} in {:?}", case.problem);
    }
}

#[test]
fn a_lone_subnormal_bf16_counts_wherever_it_lies() {
    let mut random = Random::new(5);
    for _ in 0..120 {
        let shape @ [m, n, k] =
            [random.pick(&[1, 3, 20, 70]), random.pick(&[40, 70]), random.pick(&[67, 600, 2100])];
        let mut problem =
            with_layout(Problem::dense(BF16, &[], shape), [(); 2].map(|()| random.below(2) == 0));
        problem.output.dtype = F32;
        let is_in_place = random.below(4) == 0;
        if is_in_place {
            let output = problem.output.clone();
            add_operand(&mut problem, output);
        }
        let (slots, rows, stride) = random.pick(&[([A, B], m, n), ([B, A], n, 1)]);
        let (row, step) = (random.below(rows), random.below(k));
        let subnormal = random.pick(&[1.0, -127.0]) * 2.0_f64.powi(-133);
        let mut case = Case::new(problem, random::fill);
        case.set(slots[0], (0..).map(|place| if place == row * k + step { subnormal } else { 0.0 }));
        case.set(slots[1], repeat(2.0_f64.powi(126)));
        case.set(Slot::Output, repeat(1.0));
        let term =
            |place| if place as u64 / stride % rows == row { subnormal * 2.0_f64.powi(126) } else { 0.0 };
        expect(&case, |place| term(place) + f64::from(is_in_place));
    }
}

#[test]
fn subnormal_activations_count_against_a_quantised_weight() {
    for m in [1, 5, 60] {
        let mut case = Case::new(quantized(BF16, Code::Int4, 128, &[], [m, 20, 128]), random::fill);
        case.set(A, repeat(2.0_f64.powi(-130)));
        case.set(B, repeat(f64::from(0x99)));
        case.set(Slot::Scales(OperandId::B, 0), repeat(2.0_f64.powi(20)));
        expect(&case, |_| 2.0_f64.powi(7 - 130 + 20));
    }
}

#[test]
fn the_codes_that_pad_a_row_are_not_multiplied() {
    // Under this scale the padding's code of 0 overflows f16, and the row's own codes of 9 do not.
    for m in [1, 5, 60] {
        let mut problem = quantized(F16, Code::Int4, 32, &[], [m, 20, 16]);
        problem.output.dtype = F32;
        let mut case = Case::new(problem, random::fill);
        case.set(A, repeat(1.0));
        case.set(B, [f64::from(0x99), 0.0].into_iter().cycle());
        case.set(Slot::Scales(OperandId::B, 0), repeat(16384.0));
        expect(&case, |_| 16.0 * 16384.0);
    }
}

#[test]
fn block_scales_of_any_size_cancel() {
    for (m, exponent) in [(1, 125), (5, -125), (60, 125)] {
        let problem = with_layout(Problem::dense(E4M3, &[], [m, 20, 256]), [false, true]);
        let mut case = Case::new(block_scaled(problem, [1, 128]), random::fill);
        for (id, exponent) in [(OperandId::A, exponent), (OperandId::B, -exponent)] {
            case.set(Slot::Data(id, 0), repeat(448.0));
            case.set(Slot::Scales(id, 0), repeat(2.0_f64.powi(exponent)));
        }
        expect(&case, |_| 256.0 * 448.0 * 448.0);
    }
}
