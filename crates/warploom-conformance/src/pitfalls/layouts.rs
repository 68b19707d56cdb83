//! Shapes, strides and addresses.

use warploom::DType::{BF16, F16, F32};
use warploom::{ErrorKind, Matmul, Result, Tensor, TensorView, TensorViewMut};
use warploom_core::ensure;

use crate::Suite;
use crate::case::{Case, compare};
use crate::choices::value_of;
use crate::operand::{Operand, Values};

super::rows![
    a_pipeline_reads_no_stage_past_k,
    unmasked_loads_stay_inside_the_operands,
    an_empty_sum_writes_zeros,
    an_empty_output_is_returned,
    any_one_pointer_may_be_misaligned,
    a_broadcast_batch_gives_each_product,
    an_operand_that_stays_in_the_ring_meets_each_matrix,
    lanes_transpose_tf32_that_lies_across_k,
    a_transposed_view_follows_its_strides,
    no_legal_view_is_refused,
    an_axis_of_one_element_may_have_any_stride,
    only_the_addend_may_alias_the_output,
    fragments_are_not_transposed,
    a_ragged_store_writes_its_tail_and_no_more,
    a_register_double_buffer_skips_no_row,
    a_vector_never_straddles_two_rows,
    a_cached_plan_is_not_used_where_it_is_illegal,
    a_tensor_may_be_dropped_while_it_is_read,
];

fn a_pipeline_reads_no_stage_past_k(suite: &Suite) -> Result<()> {
    // A fixed pitch keeps one plan legal for every K, and leaves NaNs right behind each row.
    let product = |k| {
        Case::ones(F16, &[], [8, 16, k]).with(|case| {
            case.a.strides[0] = 8192;
            case.output.dtype = F32;
        })
    };
    for Case { plan, .. } in product(4096).under_each(suite, &["atom", "loader"])? {
        let last_number = |key| value_of(&plan, key).and_then(|value| value.rsplit('x').next()?.parse().ok());
        let (step, depth) = (last_number("tile").unwrap_or(8), last_number("stages").unwrap_or(2));
        for k in (1..=2 * depth + 1).map(|steps: usize| steps * step).chain([104]) {
            Case { plan: plan.clone(), ..product(k) }.expect(suite, |_| k as f64)?;
        }
    }
    Ok(())
}

fn unmasked_loads_stay_inside_the_operands(suite: &Suite) -> Result<()> {
    let (m, n) = (24, 40);
    // One step or several, whole or cut, with A along K, across it, and with its rows in reverse.
    for (k, fills) in [(64, "2+1"), (192, "1+2"), (40, "1+2"), (168, "2+1")] {
        for strides in [[200, 1], [1, 32], [-200, 1]] {
            let mut case = Case::ones(F16, &[], [m, n, k]);
            (case.a.values, case.b.values, case.output.dtype) =
                (Values::Integers(1), Values::Integers(2), F32);
            case.a.strides = strides.to_vec();
            if !suite.device.is_cpu() {
                case.plan =
                    format!("schedule=rotated,tile=32x32x64,fills={fills},split=1,repack=no").parse()?;
            }
            case.verify(suite)?;
        }
    }
    Ok(())
}

fn an_empty_sum_writes_zeros(suite: &Suite) -> Result<()> {
    [F32, BF16]
        .into_iter()
        .try_for_each(|dtype| Case::ones(dtype, &[3], [2, 3, 0]).expect_of_each_atom(suite, |_| 0.0))
}

fn an_empty_output_is_returned(suite: &Suite) -> Result<()> {
    for (batch, m, n) in [(5, 0, 9), (5, 9, 0), (0, 3, 9)] {
        let zeros = |shape| Tensor::zeros(&suite.device, BF16, shape);
        let product = Matmul::new(&zeros([batch, m, 7])?, &zeros([batch, 7, n])?).run()?;
        ensure!(
            product.shape() == [batch, m, n] && product.to_bytes()?.is_empty(),
            Internal,
            "got {product:?}"
        );
    }
    Ok(())
}

fn any_one_pointer_may_be_misaligned(suite: &Suite) -> Result<()> {
    for (which, shift) in (0..4).flat_map(|which| [1, 2, 4].map(|shift| (which, shift))) {
        let mut case = Case::ones(F16, &[], [64, 64, 64]);
        let bias = case.bias.insert(Operand::dense(F16, &[64], Values::Each(|j| j as f64)));
        [&mut case.a, &mut case.b, bias, &mut case.output][which].shift = shift;
        case.expect(suite, |index| (64 + index % 64) as f64)?;
    }
    Ok(())
}

fn a_broadcast_batch_gives_each_product(suite: &Suite) -> Result<()> {
    let (one, many) = (
        Operand::dense(F16, &[1, 32, 32], Values::Integers(1)),
        Operand::dense(F16, &[32, 32, 32], Values::Integers(2)),
    );
    let output = Operand::dense(F32, &[32, 32, 32], Values::Poison);
    Case::new(one.clone(), many.clone(), output.clone()).verify(suite)?;
    Case::new(Operand { strides: vec![1024, 1, 32], ..many }, one, output).verify(suite).map(drop)
}

fn an_operand_that_stays_in_the_ring_meets_each_matrix(suite: &Suite) -> Result<()> {
    // It stays with one tile or several, and with an SM to spare. It cannot if the stages or the SMs do not divide.
    let kinds = [
        ("swap=no,stages=4,multicast=1x1", [40, 24, 104], 2, true),
        ("swap=no,stages=2,multicast=1x1,pingpong=yes", [120, 16, 64], 9, true),
        ("swap=yes,stages=3,multicast=2x1", [32, 72, 136], 4, true),
        ("swap=no,stages=2,multicast=1x1,atom=mma", [120, 16, 128], 2, true),
        ("swap=no,stages=3,multicast=1x1", [120, 16, 128], 2, false),
        ("swap=no,stages=3,multicast=1x1", [120, 16, 64], 3, false),
    ];
    for (choices, [m, n, k], sms, stays) in kinds {
        let mut case = Case::new(
            Operand::dense(F16, &[1, m, k], Values::Integers(1)),
            Operand::dense(F16, &[19, k, n], Values::Integers(2)),
            Operand::dense(F32, &[19, m, n], Values::Poison),
        );
        case.core_limit = Some(sms);
        if let Some(target) = suite.device.target().filter(|target| target.to_string() == "sm_90a") {
            case.plan = format!("loader=tma,tile=64x32x64,persistent=yes,blocks=1,{choices}").parse()?;
            let explanation = case.explanation(&target)?;
            ensure!(explanation.contains("A stays in the ring") == stays, Internal, "{case}: {explanation}");
        }
        case.verify(suite)?;
    }
    Ok(())
}

fn lanes_transpose_tf32_that_lies_across_k(suite: &Suite) -> Result<()> {
    for choices in [
        "tile=64x32x32,stages=2",
        "tile=128x80x32,kstep=16,stages=3",
        "tile=128x80x32,persistent=yes,defer=yes",
    ] {
        let mut case = Case::new(
            Operand::dense(F32, &[88, 104], Values::Integers(1)),
            Operand::dense(F32, &[104, 200], Values::Integers(2)),
            Operand::dense(F32, &[88, 200], Values::Poison),
        );
        (case.tf32, case.core_limit) = (true, Some(2));
        if suite.device.target().is_some_and(|target| target.to_string() == "sm_90a") {
            case.plan = format!("atom=wgmma,loader=tma,swap=yes,repack=no,{choices}").parse()?;
        }
        case.verify(suite)?;
    }
    Ok(())
}

fn a_transposed_view_follows_its_strides(suite: &Suite) -> Result<()> {
    let stored = Tensor::from_slice(&suite.device, &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [6])?;
    let b = Tensor::from_slice(&suite.device, &[1.0_f32; 4], [2, 2])?;
    let product = Matmul::new(stored.view().as_strided([3, 2], [1, 3], 0)?, &b).run()?;
    compare(product.view(), |index| [5.0, 7.0, 9.0][index / 2])
}

fn no_legal_view_is_refused(suite: &Suite) -> Result<()> {
    for (m, k, strides, shift) in [(1, 2048, [16384, 1], 0), (64, 256, [1792, 1], 256), (20, 48, [0, 0], 0)] {
        let mut case = Case::ones(BF16, &[], [m, 16, k]);
        (case.a.strides, case.a.shift) = (strides.to_vec(), shift);
        if strides == [0, 0] {
            case.b.strides = strides.to_vec();
        }
        case.expect(suite, |_| k as f64)?;
    }
    Ok(())
}

fn an_axis_of_one_element_may_have_any_stride(suite: &Suite) -> Result<()> {
    for ([m, n, k], stride) in [([1, 24, 32], isize::MAX), ([24, 1, 32], isize::MIN), ([24, 16, 1], 1 << 62)]
    {
        let mut case = Case::ones(F16, &[1], [m, n, k]);
        for Operand { shape, strides, .. } in [&mut case.a, &mut case.b, &mut case.output] {
            strides.iter_mut().zip(shape).filter(|(_, size)| **size == 1).for_each(|(its, _)| *its = stride);
        }
        case.expect_of_each_atom(suite, |_| k as f64)?;
    }
    Ok(())
}

#[expect(unsafe_code, reason = "only foreign views can alias")]
fn only_the_addend_may_alias_the_output(suite: &Suite) -> Result<()> {
    let ones = || Tensor::from_slice(&suite.device, &[1.0_f32; 128], [8, 16]);
    let (other, mut shared) = (ones()?, ones()?);
    let (other, first) = (other.view().narrow(1, 0..8)?, shared.view_mut().view().as_ptr().cast::<f32>());
    // SAFETY: each block of eight columns lies within `shared`, which is reached through nothing else meanwhile.
    let block = |column| unsafe {
        TensorView::from_raw_parts(&suite.device, first.wrapping_add(column).cast(), F32, &[8, 8], &[16, 1])
    };
    // SAFETY: as above.
    let left = || unsafe {
        TensorViewMut::from_raw_parts(&suite.device, first.cast_mut().cast(), F32, &[8, 8], &[16, 1])
    };

    let plain = || Matmul::new(other, other);
    for matmul in [
        Matmul::new(block(0)?, other),
        Matmul::new(other, block(7)?),
        plain().add(block(0)?.t()),
        plain().bias(block(1)?),
    ] {
        let refusal =
            matmul.run_into(left()?).err().filter(|refusal| refusal.to_string().contains("overlaps"));
        ensure!(
            refusal.is_some(),
            Internal,
            "an output that overlaps an input of {matmul:?} was not refused"
        );
    }
    Matmul::new(block(8)?, other).add(block(0)?).run_into(left()?)?;
    compare(shared.view(), |index| if index % 16 < 8 { 9.0 } else { 1.0 })?;

    // An addend of one row looks like a bias, which any warp could otherwise read at any time.
    let one_row = Case::ones(F16, &[], [1, 200, 16]).with(|case| {
        (case.adds_in_place, case.output.values) = (true, Values::Each(|column| column as f64));
    });
    let cases = one_row.under_each(suite, &["atom", "swap"])?;
    cases.iter().try_for_each(|case| case.expect(suite, |column| 16.0 + column as f64))
}

fn fragments_are_not_transposed(suite: &Suite) -> Result<()> {
    let (counting, identity) =
        (Values::Each(|index| index as f64), Values::Each(|index| f64::from(index % 17 == 0)));
    for (a, b) in [(counting, identity), (identity, counting)] {
        let case = Case::ones(F16, &[], [16, 16, 16]).with(|case| (case.a.values, case.b.values) = (a, b));
        case.expect_of_each_atom(suite, |index| index as f64)?;
    }
    Ok(())
}

fn a_ragged_store_writes_its_tail_and_no_more(suite: &Suite) -> Result<()> {
    let case = Case::ones(F16, &[], [9, 100, 16])
        .with(|case| (case.b.strides[0], case.output.strides[0]) = (104, 104));
    case.under_each(suite, &["atom", "store"])?.iter().try_for_each(|case| case.expect(suite, |_| 16.0))
}

fn a_register_double_buffer_skips_no_row(suite: &Suite) -> Result<()> {
    let mut case = Case::ones(F32, &[], [20, 24, 40]);
    (case.a.values, case.b.values) = (Values::Integers(1), Values::Integers(2));
    for step in [1, 2, 4] {
        if !suite.device.is_cpu() {
            case.plan = format!("atom=fma,schedule=prefetch,kstep={step}").parse()?;
        }
        case.verify(suite)?;
    }
    Ok(())
}

fn a_vector_never_straddles_two_rows(suite: &Suite) -> Result<()> {
    let case = Case { plan: "atom=fma,tile=2x12x12,vector=8".parse()?, ..Case::ones(F16, &[], [24, 24, 24]) };
    let refusal = case.verify(suite).err().map(|refusal| refusal.kind());
    ensure!(
        refusal == Some(ErrorKind::Unsupported),
        Internal,
        "{} gave {refusal:?}, not a refusal",
        case.plan
    );
    Ok(())
}

fn a_cached_plan_is_not_used_where_it_is_illegal(suite: &Suite) -> Result<()> {
    for pitch in [128, 130] {
        Case::ones(F16, &[], [32, 32, 128])
            .with(|case| case.a.strides[0] = pitch)
            .expect(suite, |_| 128.0)?;
    }
    (64..69).try_for_each(|k| Case::ones(F16, &[], [1, 32, k]).expect(suite, |_| k as f64))
}

fn a_tensor_may_be_dropped_while_it_is_read(suite: &Suite) -> Result<()> {
    let filled = |value: f32| Tensor::from_slice(&suite.device, &[value; 32 * 32], [32, 32]);
    let b = filled(1.0)?;
    // Each A is released at once, and the next is likely to get its memory.
    let products =
        (0..4).map(|value| Matmul::new(&filled(value as f32)?, &b).run()).collect::<Result<Vec<_>>>()?;
    products
        .iter()
        .zip(0..)
        .try_for_each(|(product, value)| compare(product.view(), |_| f64::from(32 * value)))
}
