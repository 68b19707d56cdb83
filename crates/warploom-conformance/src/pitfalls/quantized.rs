//! Scales, zero points and groups.

use warploom::DType::{BF16, E4M3, E5M2, F16, F32, I8};
use warploom::{Device, Plan, Quantization, Result};
use warploom_core::ensure;

use crate::Suite;
use crate::case::compare;
use crate::operand::{Operand, Values};
use crate::quantized::Quantized;

super::rows![
    each_block_meets_its_own_scales,
    a_partial_block_has_scales_of_its_own,
    block_scales_lie_at_any_pitch,
    the_two_kinds_of_fp8_keep_their_own_values,
    activations_are_scaled_by_their_own_spans,
    zero_points_are_subtracted_as_stored,
    a_group_smaller_than_a_tile_keeps_its_own_weight,
    empty_groups_are_passed_over,
    each_of_many_groups_is_found_among_empty_ones,
    rows_in_no_group_are_left_alone,
    offsets_that_decrease_or_overrun_stay_in_bounds,
];

const ONES: Values = Values::All(1.0);

impl Quantized {
    /// Fails unless the product computes `count` elements, each `want` of its row-major index.
    fn expect(&self, suite: &Suite, count: usize, want: impl Fn(usize) -> f64) -> Result<()> {
        let result = self.verify(&Suite { plan: Plan::default(), ..suite.clone() })?;
        ensure!(
            result.len() == count,
            Internal,
            "{} elements were computed, not {count}: {self}",
            result.len()
        );
        let expect = |(index, got): (usize, f64)| {
            ensure!(got == want(index), Internal, "element {index}: got {got}, want {}: {self}", want(index));
            Ok(())
        };
        result.into_iter().enumerate().try_for_each(expect)
    }
}

/// e4m3 ones with five blocks of K and three of N. Every block's scales differ.
fn block_scaled([m, n, k]: [usize; 3]) -> Quantized {
    let scale_a = |index: usize| ((index % 5 + 1) * (1 + index / 5 % 2)) as f64;
    let scale_b = |index: usize| (1 + index / 3 + 5 * (index % 3)) as f64;
    Quantized::of(vec![
        ("a", Operand::dense(E4M3, &[m, k], ONES)),
        ("b", Operand { strides: vec![1, k as isize], ..Operand::dense(E4M3, &[k, n], ONES) }),
        ("scale_a", Operand::dense(F32, &[m, 5], Values::Each(scale_a))),
        ("scale_b", Operand::dense(F32, &[5, 3], Values::Each(scale_b))),
    ])
}

fn each_block_meets_its_own_scales(suite: &Suite) -> Result<()> {
    let want = |index: usize| [7040.0, 16640.0, 26240.0][index % 384 / 128] * (1 + index / 384 % 2) as f64;
    block_scaled([256, 384, 640]).expect(suite, 256 * 384, want)
}

fn a_partial_block_has_scales_of_its_own(suite: &Suite) -> Result<()> {
    let want = |index: usize| [5440.0, 13440.0, 21440.0][index % 320 / 128] * (1 + index / 320 % 2) as f64;
    block_scaled([6, 320, 576]).expect(suite, 6 * 320, want)
}

/// The gaps between the scales' rows hold NaN, and the last slice of a split K runs past its five blocks into them.
fn block_scales_lie_at_any_pitch(suite: &Suite) -> Result<()> {
    const M: usize = 261;
    let mut case = block_scaled([M, 320, 640]);
    (case.inputs[2].1.strides, case.inputs[3].1.strides) = (vec![1, M as isize + 2], vec![1, 7]);
    case.verify(&Suite { plan: Plan::default(), ..suite.clone() })?;
    ["tile=256x128x128,swap=no", "tile=128x224x128,swap=no,split=2", "tile=192x96x128,swap=yes,split=3"]
        .into_iter()
        .try_for_each(|plan| {
            case.verify(&Suite { plan: format!("atom=wgmma,{plan}").parse()?, ..suite.clone() }).map(drop)
        })
}

/// The bits of either number stand for another in the other type.
fn the_two_kinds_of_fp8_keep_their_own_values(suite: &Suite) -> Result<()> {
    [[E5M2, E4M3], [E4M3, E5M2]].into_iter().try_for_each(|[a, b]| {
        let inputs = vec![
            ("a", Operand::dense(a, &[24, 96], Values::All(3.0))),
            ("b", Operand::dense(b, &[96, 72], Values::All(0.5))),
            ("scale_a", Operand::dense(F32, &[1, 1], ONES)),
            ("scale_b", Operand::dense(F32, &[1, 1], ONES)),
        ];
        Quantized::of(inputs).expect(suite, 24 * 72, |_| 144.0)
    })
}

/// Each span holds 0, a half and the whole of the type's largest number, times a power of two of its own.
fn activations_are_scaled_by_their_own_spans(suite: &Suite) -> Result<()> {
    const M: usize = 5;
    let cases = [
        (E4M3, 448.0, 300, 128),
        (E4M3, 448.0, 512, 128),
        (E5M2, 57344.0, 300, 300),
        (I8, 127.0, 2056, 2056),
        (E4M3, 448.0, 14336, 14336),
        (E4M3, 448.0, 20008, 20008),
    ];
    cases.into_iter().try_for_each(|(dtype, largest, k, span): (_, f64, usize, usize)| {
        let code = |index: usize| [0.0, (largest / 2.0).floor(), -largest][index % k % 3];
        let scale = |row: usize, span: usize| 0.5_f64.powi((row + 2 * span) as i32);
        let x: Vec<_> =
            (0..M * k).map(|index| (code(index) * scale(index / k, index % k / span)) as f32).collect();
        let x = warploom::Tensor::from_slice(&suite.device, &x, [M, k])?.to_dtype(BF16)?;
        let (codes, spans) = (Operand::dense(dtype, &[M, k], Values::Poison), k.div_ceil(span));
        let scales =
            Operand { strides: vec![1, M as isize], ..Operand::dense(F32, &[M, spans], Values::Poison) };
        let (mut of_codes, mut of_scales) =
            (codes.buffer()?.to_device(&suite.device)?, scales.buffer()?.to_device(&suite.device)?);
        warploom::quantize_activations(&x, codes.view_mut(&mut of_codes)?, scales.view_mut(&mut of_scales)?)?;
        compare(codes.view(&of_codes)?, code)?;
        compare(scales.view(&of_scales)?, |index| scale(index / spans, index % spans))?;
        codes.check_surroundings(of_codes.to_device(&Device::cpu())?)?;
        scales.check_surroundings(of_scales.to_device(&Device::cpu())?)
    })
}

/// Each row holds its 16 whole numbers from `-row` up, eight times over. So its scale is 1 and its zero point `row`.
fn zero_points_are_subtracted_as_stored(suite: &Suite) -> Result<()> {
    let weight = Values::Each(|index| (index % 16) as f64 - (index / 128) as f64);
    [F16, BF16].into_iter().try_for_each(|dtype| {
        let inputs = vec![
            ("a", Operand::dense(dtype, &[1, 128], ONES)),
            ("b", Operand::dense(dtype, &[16, 128], weight)),
        ];
        let mut case = Quantized::of(inputs);
        case.format = Some(Quantization::INT4.zero_points(true));
        case.expect(suite, 16, |row| 128.0 * (7.5 - row as f64))
    })
}

/// Rows of ones, of which group `g` meets a weight of `g + 1`. `rows` is how many each group must get.
fn expect_groups(suite: &Suite, m: usize, ends: &[i32], rows: &[usize]) -> Result<()> {
    const N: usize = 24;
    let weights =
        Operand::dense(BF16, &[ends.len(), 128, N], Values::Each(|index| (index / (128 * N) + 1) as f64));
    let weights = Operand { strides: vec![128 * N as isize, 1, 128], ..weights };
    let mut case = Quantized::of(vec![("a", Operand::dense(BF16, &[m, 128], ONES)), ("b", weights)]);
    case.ends = Some(ends.to_vec());
    let groups: Vec<_> = rows.iter().enumerate().flat_map(|(group, &rows)| vec![group; rows]).collect();
    case.expect(suite, groups.len() * N, |index| 128.0 * (groups[index / N] + 1) as f64)
}

fn a_group_smaller_than_a_tile_keeps_its_own_weight(suite: &Suite) -> Result<()> {
    expect_groups(suite, 19, &[16, 19], &[16, 3])
}

fn empty_groups_are_passed_over(suite: &Suite) -> Result<()> {
    expect_groups(suite, 3268, &[162, 162, 2739, 3185, 3185, 3268], &[162, 0, 2577, 446, 0, 83])?;
    expect_groups(suite, 20, &[0; 6], &[0; 6])?;
    expect_groups(suite, 0, &[0; 6], &[0; 6])
}

/// An offset that decreases leaves its group empty, even where it is the first of a lane's share of the index.
fn each_of_many_groups_is_found_among_empty_ones(suite: &Suite) -> Result<()> {
    [17, 64, 130, 200].into_iter().try_for_each(|count: usize| {
        let size =
            |group| if group == count / 2 { 70 } else { usize::from(group % 23 == 5 || group + 1 == count) };
        let rows: Vec<_> = (0..count).map(size).collect();
        let end = |group: usize| {
            if rows[group] == 0 && group.is_multiple_of(4) {
                -1
            } else {
                rows[..=group].iter().sum::<usize>() as i32
            }
        };
        let ends: Vec<_> = (0..count).map(end).collect();
        expect_groups(suite, rows.iter().sum::<usize>() + 3, &ends, &rows)
    })
}

fn rows_in_no_group_are_left_alone(suite: &Suite) -> Result<()> {
    expect_groups(suite, 48, &[16, 32], &[16, 16])
}

fn offsets_that_decrease_or_overrun_stay_in_bounds(suite: &Suite) -> Result<()> {
    expect_groups(suite, 48, &[-7, 20, 5, 30, i32::MAX, 40], &[0, 20, 0, 10, 18, 0])
}
