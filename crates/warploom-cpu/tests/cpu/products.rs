//! Results, against the reference and against each other.

use warploom_core::DType::*;
use warploom_core::random::{self, Random};
use warploom_core::{Activation, Code, ErrorKind, Matrix, Node, Per, Problem, Slot, Unary};
use warploom_cpu::InstructionSet;

use crate::arbitrary::{add_operand, gated, layer, quantized, reduce, strided_problem, with_layout};
use crate::case::{A, B, Case, on_threads};

#[test]
fn arbitrary_shapes_strides_types_and_epilogues_match_the_reference() {
    let mut random = Random::new(1);
    for _ in 0..1500 {
        Case::new(strided_problem(&mut random), random.pick(&[random::fill, random::fill_integers])).check();
    }
}

#[test]
fn products_that_cross_every_block_are_exact() {
    let layouts = [[false, true], [true, false]];
    for (shape, dtype) in [
        ([263, 530, 270], F32),
        ([19, 1100, 600], F64),
        ([2, 4200, 9], I8),
        ([3, 21, 8300], F16),
        ([101, 530, 1031], BF16),
        ([70, 530, 1100], I8),
        ([9, 530, 600], E4M3),
        ([27, 300, 4700], F32),
        ([90, 200, 1500], F32),
        ([70, 150, 300], F16),
        ([100, 290, 4300], BF16),
        ([2, 600, 777], F64),
        ([11, 700, 300], F32),
        ([20, 100, 1152], I8),
        ([1, 530, 600], I8),
    ] {
        for layout in layouts {
            Case::new(with_layout(Problem::dense(dtype, &[], shape), layout), random::fill_integers).check();
        }
    }
}

#[test]
fn a_batch_against_one_b_matches_the_reference() {
    for m in [1, 5] {
        let mut problem = Problem::dense(F32, &[2, 3], [m, 19, 7]);
        problem.b.data_mut().batch_strides = vec![0, 0];
        add_operand(
            &mut problem,
            Matrix { strides: [0, 1], batch_strides: vec![0, 0], ..Matrix::dense(F16, &[], [1, 19]) },
        );
        Case::new(problem, random::fill).check();
    }
}

#[test]
fn extreme_integers_are_exact_and_wrap() {
    for (dtype, value) in [(U8, 255.0), (I8, -128.0), (I32, 2e9), (U32, 4e9), (I64, -9e18)] {
        for m in [1, 5, 50] {
            let mut case = Case::new(
                Problem::dense(dtype, &[], [m, m.max(5), if m < 50 { 140_001 } else { 3000 }]),
                random::fill,
            );
            case.set(A, std::iter::repeat(value));
            case.set(B, std::iter::repeat(value));
            case.check();
        }
    }
}

#[test]
fn functions_are_accurate_everywhere() {
    let extremes = [f64::NAN, f64::INFINITY, 1e300, 3e38, 1e13, 710.0, 709.5, 88.5, 87.5, 1e-9, 1e-42, 0.0];
    let values = extremes.into_iter().chain((0..2000).map(|i| f64::from(i) * 0.0123)).flat_map(|x| [x, -x]);
    for dtype in [F32, F64] {
        let sum = Problem::dense(dtype, &[], [1; 3]).epilogue.result();
        let functions = [Unary::Negate, Unary::Abs, Unary::Exp, Unary::Log, Unary::Sqrt, Unary::Erf];
        let activations = Activation::UNGATED.iter().map(|&activation| Node::Activate(activation, sum));
        for node in activations.chain(functions.map(|function| Node::Unary(function, sum))) {
            let mut problem = Problem::dense(dtype, &[], [1, values.clone().count() as u64, 1]);
            problem.epilogue.push(node);
            let mut case = Case::new(problem, random::fill);
            case.set(A, [1.0]);
            case.set(B, values.clone());
            case.check();
        }
    }
}

fn check_layers(count: usize, depths: &[u64]) {
    let mut random = Random::new(2);
    for _ in 0..count {
        let m = random.pick(&[1, 1, 1, 2, 3, 4, 5, 6, 7, 10, 13, 17, 24, 33, 70]);
        let shape = [m, random.pick(&[1, 3, 4, 15, 16, 17, 35, 67]), random.pick(depths)];
        Case::new(layer(&mut random, shape), random.pick(&[random::fill, random::fill_integers])).check();
    }
}

#[test]
fn short_layers_of_every_format_and_number_of_rows_match_the_reference() {
    check_layers(300, &[0, 1, 31, 32, 33, 128, 200]);
}

#[test]
fn long_layers_of_every_format_and_number_of_rows_match_the_reference() {
    check_layers(600, &[512, 515, 1152, 2176, 4133]);
}

#[test]
fn bytes_of_either_sign_are_exact() {
    for [a, b] in [[I8, I8], [I8, U8], [U8, I8], [U8, U8]] {
        for (m, transpose_b) in [(1, true), (7, true), (7, false), (17, true), (35, true)] {
            let mut problem =
                with_layout(Problem::dense(a.promote(b), &[], [m, 37, 1043]), [false, transpose_b]);
            (problem.a.data_mut().dtype, problem.b.data_mut().dtype) = (a, b);
            Case::new(problem, random::fill).check();
        }
    }
}

#[test]
fn a_quantised_row_crosses_slices_within_a_group() {
    for (dtype, group) in [(BF16, 384), (F16, 96), (F32, 16896)] {
        Case::new(quantized(dtype, Code::Int4, group, &[], [1, 18, 16896]), random::fill_integers).check();
    }
}

/// Four runs under one scale are read at once, and for up to two rows A is put in their order. The last slice of the
/// longest K does not come in fours.
#[test]
fn codes_that_come_in_fours_of_runs_meet_the_right_activations() {
    let sizes = [(128, [70, 384]), (256, [1100, 640]), (128, [5, 16384 + 160])];
    for (code, m) in [Code::Int4, Code::E2M1].into_iter().flat_map(|code| [1, 2, 3].map(|m| (code, m))) {
        for (group, [n, k]) in sizes {
            let mut problem = quantized(BF16, code, group, &[], [m, n, k]);
            problem.output.dtype = F32;
            Case::new(if n == 70 { gated(problem) } else { problem }, random::fill).check();
        }
    }
}

#[test]
fn every_format_matches_the_reference_with_few_rows_and_with_many() {
    let mut random = Random::new(8);
    for (&code, m) in Code::ALL.iter().flat_map(|code| [1, 7, 20].map(|m| (code, m))) {
        let mut problem =
            quantized(random.pick(&[F32, BF16]), code, 64, &[], [m, 35, random.pick(&[200, 640])]);
        problem.output.dtype = F32;
        Case::new(problem, random::fill).check();
    }
}

/// The reference's bound for rounded activations is wide. These need no rounding, so the bound without it must hold.
#[test]
fn activations_that_bytes_hold_lose_nothing_to_rounding() {
    let mut random = Random::new(9);
    for (&code, m) in Code::ALL.iter().flat_map(|code| [1, 15].map(|m| (code, m))) {
        let (group, k) = (random.pick(&[32, 96, 128, 256]), random.pick(&[200, 640]));
        let mut case = Case::new(quantized(F32, code, group, &[], [m, 35, k]), random::fill);
        let byte = |place: u64| {
            if (place % k).is_multiple_of(128) { 127.0 } else { random.below(255) as f64 - 127.0 }
        };
        case.set(
            A,
            (0..m * k)
                .map(byte)
                .zip(0..)
                .map(|(byte, place)| byte * [1.0, 0.25, -8.0][(place % k / 128 % 3) as usize]),
        );
        let exact = case.problem.clone();
        case.problem.options.activations = Some(I8);
        case.check_as(&exact);
    }
}

#[test]
fn many_rows_that_may_be_rounded_match_the_reference_in_every_format() {
    let mut random = Random::new(10);
    for &code in Code::ALL {
        let mut problem =
            quantized(random.pick(&[F32, F16]), code, 96, &[], [35, 75, random.pick(&[200, 1184])]);
        (problem.options.activations, problem.output.dtype) = (Some(I8), F32);
        Case::new(problem, random::fill).check();
    }
}

#[test]
fn rounded_activations_cross_every_slice_and_a_row_does_not_depend_on_the_others() {
    let first_rows = [1, 170].map(|m| {
        let mut problem = quantized(F32, Code::Q4K, 256, &[], [m, 140, 2816]);
        (problem.options.activations, problem.options.batch_invariant) = (Some(I8), true);
        let case = Case::new(problem, random::fill);
        case.check();
        case.run(InstructionSet::best()).unwrap()[0].get(F32)[..140].to_vec()
    });
    assert_eq!(first_rows[0], first_rows[1]);
}

#[test]
fn small_and_narrow_floats_match_the_reference() {
    let mut random = Random::new(3);
    let mut shapes = vec![(&[9000][..], [2, 2, 2]), (&[3, 700, 1], [4, 4, 4]), (&[300], [1, 1, 301])];
    shapes.extend(
        [[30_000, 3, 3], [3, 2100, 3], [3, 5, 3000], [9000, 1, 9], [1, 32, 64]].map(|shape| (&[][..], shape)),
    );
    shapes.extend((0..150).map(|_| (&[2][..], [20, 33, 20].map(|most| 1 + random.below(most)))));
    for (batch, shape) in shapes {
        for layout in [[false, false], [false, true], [true, true]] {
            let mut problem =
                with_layout(Problem::dense(random.pick(&[F32, F64, BF16]), batch, shape), layout);
            if random.below(4) == 0 {
                problem.b.data_mut().batch_strides.fill(0);
            }
            Case::new(problem, random::fill_integers).check();
        }
    }
}

#[test]
fn reductions_join_many_tiles() {
    for per in [Per::Row, Per::Column, Per::Matrix] {
        let mut problem = Problem::dense(F32, &[2], [250, 520, 2]);
        reduce(&mut problem, per);
        Case::new(problem, random::fill_integers).check();
    }
}

#[test]
fn the_number_of_threads_does_not_change_a_bit() {
    let mut random = Random::new(4);
    let shapes = [[130, 150, 600], [1, 1001, 640], [2, 1001, 700], [9, 403, 1100], [70, 200, 640]];
    let layers = (0..60).map(|index| layer(&mut random, shapes[index % shapes.len()]));
    // These split K.
    for problem in layers.chain([1, 5].map(|m| Problem::dense(F32, &[], [m, 1001, 2003]))) {
        let case = Case::new(problem, random::fill);
        for set in InstructionSet::available() {
            let [one, three, seven] = [1, 3, 7].map(|count| on_threads(count, || case.run(set).unwrap()));
            assert!(one == three && one == seven, "{set:?} {:?}", case.problem);
        }
    }
}

#[test]
fn any_number_of_threads_has_the_scratch_for_its_tiles_and_reuses_only_what_it_packed() {
    let layer = |dtype, shape, is_linear| with_layout(Problem::dense(dtype, &[], shape), [false, is_linear]);
    let mut rounded = quantized(F32, Code::Q4K, 256, &[], [5, 2000, 512]);
    rounded.options.activations = Some(I8);
    // The first one's last rows have more slices of K packed at once than the others.
    let problems = [
        layer(BF16, [224, 448, 2048], true),
        layer(I8, [40, 1100, 1100], true),
        layer(F32, [530, 100, 300], false),
        layer(I8, [700, 130, 1100], true),
        layer(F32, [70, 500, 300], false),
        quantized(BF16, Code::Int4, 128, &[], [3, 2000, 512]),
        rounded,
        gated(layer(F32, [60, 400, 300], true)),
        gated(layer(F32, [300, 150, 300], false)),
    ];
    for problem in problems {
        let case = Case::new(problem, random::fill);
        let model = InstructionSet::available().last().filter(|_| case.problem.k < 1000);
        for (set, counts) in [(Some(InstructionSet::best()), &[2, 5, 8][..]), (model, &[2])] {
            let Some(set) = set else { continue };
            let run = |count| on_threads(count, || case.run(set).unwrap());
            let alone = run(1);
            assert!(counts.iter().all(|&count| run(count) == alone), "{set:?} {:?}", case.problem);
        }
    }
}

#[test]
fn a_batch_invariant_row_does_not_depend_on_m() {
    for (set, dtype) in
        InstructionSet::available().flat_map(|set| [F32, BF16, E4M3].map(|dtype| (set, dtype)))
    {
        for n in [2, 70] {
            let first_rows = [1, 4, 16, 64, 257].map(|m| {
                let mut problem = with_layout(Problem::dense(dtype, &[], [m, n, 600]), [false, true]);
                (problem.options.batch_invariant, problem.output.dtype) = (true, F32);
                let mut case = Case::new(problem, random::fill);
                // The second row, where there is one, has a subnormal.
                let first_row = case.buffer(A).get(dtype).into_iter().take(600);
                case.set(A, first_row.chain([1e-39]));
                case.run(set).unwrap()[0].get(F32)[..n as usize].to_vec()
            });
            assert!(first_rows.iter().all(|row| row == &first_rows[0]), "{set:?}, {dtype}, N = {n}");
        }
    }
}

#[test]
fn an_output_whose_axes_interleave_is_right() {
    let mut problem = Problem::dense(F32, &[], [61, 67, 2000]);
    problem.output.strides = [67, 61];
    on_threads(3, || Case::new(problem, random::fill).check());
}

#[test]
fn data_that_does_not_fit_the_problem_is_refused() {
    let refusal = |damage: fn(&mut Case)| {
        let mut case = Case::new(Problem::dense(F32, &[], [20, 30, 4]), random::fill);
        damage(&mut case);
        let error = case.run(InstructionSet::best()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        error.to_string()
    };
    assert_eq!(
        refusal(|case| case.buffer(A).bytes.truncate(386)),
        "A spans bytes 67 to 387, but its buffer holds 386"
    );
    assert!(refusal(|case| case.problem.b.data_mut().strides[1] = i64::MIN).starts_with("B spans bytes -"));
    assert!(refusal(|case| case.buffer(Slot::Output).origin += 100).starts_with("the output spans"));
    assert!(refusal(|case| _ = case.problem.epilogue.push(Node::Operand(0))).contains("operand 0"));
}
