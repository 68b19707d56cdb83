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

/// A slice of planes, a run and one step more.
const SIDE: u64 = 161;
/// Just enough rows or columns for planes.
const NARROW: u64 = 70;

/// Layers of f32 that AMX multiplies in planes, by each kernel and from each layout.
fn cases_with_planes() -> impl Iterator<Item = Case> {
    let shapes = [[NARROW, SIDE, SIDE], [SIDE, NARROW, SIDE]];
    let problems = shapes.into_iter().flat_map(|shape| {
        [[false, false], [false, true], [true, true]]
            .map(|layout| with_layout(Problem::dense(F32, &[], shape), layout))
    });
    problems.map(|problem| Case::new(problem, random::fill))
}

#[test]
fn an_identity_keeps_every_bit_of_any_f32() {
    let mut random = Random::new(6);
    // The first exponents include the subnormals', and the second those that overflow in planes.
    for (exponents, mut case) in
        [200, 255].into_iter().flat_map(|most| cases_with_planes().map(move |case| (most, case)))
    {
        let mut any = || {
            // Long runs of ones make a plane round up.
            let fraction = random.bits() as u32 | random.pick(&[0, 0x7f_8000, 0x7f_ff00]);
            f64::from(f32::from_bits(fraction & 0x807f_ffff | (random.below(exponents) as u32) << 23))
        };
        let (values, Problem { m, n, .. }) =
            (Vec::from_iter((0..NARROW * SIDE).map(|_| any())), &case.problem);
        let ([given, identity], m, n) = (if m < n { [A, B] } else { [B, A] }, *m as usize, *n as usize);
        case.set(given, values.iter().copied());
        case.set(identity, (0..).map(|place: u64| f64::from(place.is_multiple_of(SIDE + 1))));
        expect(&case, |place| values[if m < n { place } else { place % n * m + place / n }]);
    }
}

#[test]
fn whole_numbers_of_f32_are_exact_whichever_operand_has_their_bits() {
    let mut random = Random::new(7);
    for ([a_bits, b_bits], mut case) in
        [[20, 2], [11, 11], [2, 20]].into_iter().cycle().zip(cases_with_planes())
    {
        let columns = case.problem.n;
        let [a, b] = [(A, a_bits), (B, b_bits)].map(|(slot, bits)| {
            let values =
                Vec::from_iter((0..SIDE).map(|_| random.below(2 << bits) as f64 - f64::from(1 << bits)));
            case.set(
                slot,
                (0..SIDE * SIDE)
                    .map(|place| if place % SIDE == 77 { values[(place / SIDE) as usize] } else { 0.0 }),
            );
            values
        });
        expect(&case, |place| a[place / columns as usize] * b[place % columns as usize]);
    }
}

#[test]
fn f32_at_the_ends_of_its_range_counts_in_full() {
    let extremes = [[f64::INFINITY, 1.0], [3e38, 0.5], [2e13, 2e13], [1e-44, 1e25], [1e-20, 1e-22]];
    for ([a, b], mut case) in
        extremes.into_iter().flat_map(|pair| cases_with_planes().map(move |case| (pair, case)))
    {
        // Each result has one term, of a power of two.
        let (a, b) = (f64::from(a as f32), f64::exp2(f64::log2(b).round()));
        case.set(A, (0..).map(|place| if place % SIDE == SIDE - 1 { a } else { 0.0 }));
        case.set(B, repeat(b));
        expect(&case, |_| f64::from((a * b) as f32));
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
