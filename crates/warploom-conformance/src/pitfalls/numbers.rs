//! Arithmetic and the epilogue.

use warploom::DType::{BF16, E4M3, F16, F32, F64, I8, I32, U8};
use warploom::{Activation, ErrorKind, Expr, Matmul, Quantization, QuantizedWeight, Result, Tensor};
use warploom_core::ensure;

use crate::case::{Case, compare};
use crate::hard::Lines;
use crate::operand::{Operand, Values, numbers};
use crate::{Scale, Suite};

super::rows![
    an_empty_sum_still_meets_the_epilogue,
    beta_zero_ignores_nan_in_the_addend,
    alpha_zero_ignores_nan_in_the_operands,
    sums_of_f16_are_kept_in_f32,
    signed_bytes_multiply_as_signed,
    integer_sums_wrap,
    a_remainder_has_the_sign_of_its_divisor,
    a_thin_f64_product_keeps_every_term,
    f32_is_not_rounded_to_tf32,
    a_permutation_or_a_diagonal_of_f32_is_exact,
    f32_gives_the_same_bits_every_time,
    fp8_sums_keep_their_small_terms,
    each_gelu_is_the_one_named,
    a_batch_invariant_row_ignores_its_neighbours,
    serial_slices_give_the_bits_of_a_split,
    a_batch_invariant_row_of_a_long_sum_ignores_their_number,
];

fn an_empty_sum_still_meets_the_epilogue(suite: &Suite) -> Result<()> {
    let mut case = Case::ones(F16, &[], [2, 2, 0]);
    (case.addend, case.beta) = (Some(Operand::dense(F16, &[2, 2], Values::All(1.0))), 2.0);
    case.expect(suite, |_| 2.0)?;
    case.bias = Some(Operand::dense(F32, &[2], Values::Each(|column| [-5.0, 1.0][column])));
    case.activation = Some(Activation::Relu);
    case.expect(suite, |index| [0.0, 3.0][index % 2])
}

fn beta_zero_ignores_nan_in_the_addend(suite: &Suite) -> Result<()> {
    let case = Case { beta: 0.0, ..Case::ones(BF16, &[], [5, 8, 16]) };
    Case { adds_in_place: true, ..case.clone() }.expect(suite, |_| 16.0)?;
    Case { addend: Some(Operand::dense(BF16, &[5, 8], Values::Poison)), ..case }.expect(suite, |_| 16.0)
}

fn alpha_zero_ignores_nan_in_the_operands(suite: &Suite) -> Result<()> {
    let mut case = Case { alpha: 0.0, ..Case::ones(BF16, &[], [5, 8, 16]) };
    case.a.values = Values::Poison;
    case.addend = Some(Operand::dense(BF16, &[5, 8], Values::Each(|index| index as f64)));
    case.expect_of_each_atom(suite, |index| index as f64)
}

fn sums_of_f16_are_kept_in_f32(suite: &Suite) -> Result<()> {
    let mut case = Case::ones(F16, &[], [8, 8, 1024]);
    (case.a.values, case.b.values) =
        (Values::All(16.0), Values::Each(|index| if index < 512 * 8 { 16.0 } else { -16.0 }));
    case.expect_of_each_atom(suite, |_| 0.0)?;
    (case.b.values, case.output.dtype) = (Values::All(16.0), F32);
    case.expect_of_each_atom(suite, |_| 262_144.0)
}

fn signed_bytes_multiply_as_signed(suite: &Suite) -> Result<()> {
    let mut case = Case::ones(I8, &[], [16, 16, 32]);
    (case.a.values, case.b.values, case.b.strides) = (Values::All(-1.0), Values::All(2.0), vec![1, 32]);
    case.expect_of_each_atom(suite, |_| -64.0)
}

fn integer_sums_wrap(suite: &Suite) -> Result<()> {
    let case = Case::ones(I32, &[], [3, 5, 3]).with(|case| case.a.values = Values::All(f64::from(1 << 30)));
    case.expect(suite, |_| -f64::from(1 << 30))
}

/// Each sum is its column modulo 120. Unsigned ones are divided in i64, and signed ones in i32. NVIDIA's Vulkan driver
/// goes wrong under the second plan, unless the quotient is hidden from it.
fn a_remainder_has_the_sign_of_its_divisor(suite: &Suite) -> Result<()> {
    const N: usize = 304;
    for dtype in [U8, I8] {
        let a = Operand::dense(dtype, &[220, 8], Values::Each(|index| f64::from(index % 8 == 0)));
        let b = Operand::dense(dtype, &[8, N], Values::Each(|index| (index % N % 120) as f64));
        let (of_a, of_b) = (a.buffer()?.to_device(&suite.device)?, b.buffer()?.to_device(&suite.device)?);
        let product = Matmul::new(a.view(&of_a)?, b.view(&of_b)?).epilogue("i8(acc % -3)".parse::<Expr>()?);
        for plan in ["", "atom=fma,tile=128x128x32,warps=2x2x1,store=staged,persistent=yes"] {
            match product.clone().plan(plan.parse()?).run() {
                Err(refusal) if refusal.kind() == ErrorKind::Unsupported && !plan.is_empty() => {}
                remainders => compare(remainders?.view(), |index| [0.0, -2.0, -1.0][index % N % 3])?,
            }
        }
    }
    Ok(())
}

/// With one atom to a warp, each multiply needs the one before it, across the main loop's iterations too.
fn a_thin_f64_product_keeps_every_term(suite: &Suite) -> Result<()> {
    let case = Case::ones(F64, &[], [32, 8, 256]).with(|case| case.b.strides = vec![1, 256]);
    for plan in
        ["", "atom=mma,tile=32x8x32,split=1", "atom=mma,tile=32x8x32,warps=2x1x1,schedule=prefetch,split=1"]
    {
        match (Case { plan: plan.parse()?, ..case.clone() }).expect(suite, |_| 256.0) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn f32_is_not_rounded_to_tf32(suite: &Suite) -> Result<()> {
    let case = Case::ones(F32, &[], [16, 16, 16]).with(|case| case.a.values = Values::All(65537.0));
    case.expect_of_each_atom(suite, |_| 16.0 * 65537.0)
}

/// Two f16 planes hold only 23 of an element's 24 bits.
fn a_permutation_or_a_diagonal_of_f32_is_exact(suite: &Suite) -> Result<()> {
    const K: usize = 160;
    fn dense(index: usize) -> f64 {
        1.0 + 2_f64.powi(-11) - (2 * index + 1) as f64 * 2_f64.powi(-23)
    }
    let mut case = Case::ones(F32, &[], [K, 40, K]);
    case.a.values = Values::Each(|index| f64::from(u8::from(index % K == (index / K * 7 + 3) % K)));
    case.b.values = Values::Each(dense);
    case.expect_of_each_atom(suite, |index| dense((index / 40 * 7 + 3) % K * 40 + index % 40))?;

    let mut case = Case::ones(F32, &[], [40, K, K]);
    case.a.values = Values::Each(dense);
    case.b.values = Values::Each(|index| if index % K == index / K { dense(index) } else { 0.0 });
    case.expect_of_each_atom(suite, |index| {
        f64::from(dense(index) as f32 * dense(index % K * (K + 1)) as f32)
    })
}

/// Most tiles are multiplied in planes where the device has them, and a few are repaired.
fn f32_gives_the_same_bits_every_time(suite: &Suite) -> Result<()> {
    let (size, runs) = if suite.scale == Scale::Full { (1500, 200) } else { (130, 2) };
    let case = Case::ones(F32, &[], [size; 3]).with(|case| {
        case.a.values = Values::Lines(Lines { odds: size as u64 / 3, ..Lines::with_sparse_rows(1) });
        case.b.values = Values::Normals(2);
    });
    let (first, [a, b]) =
        (case.verify(suite)?, [&case.a, &case.b].map(|it| it.buffer()?.to_device(&suite.device)));
    let (a, b) = (a?, b?);
    for run in 0..runs {
        let again = Matmul::new(case.a.view(&a)?, case.b.view(&b)?).run()?.to_bytes()?;
        ensure!(again == first.as_bytes()?, Internal, "run {run} gave other bits");
    }
    Ok(())
}

fn fp8_sums_keep_their_small_terms(suite: &Suite) -> Result<()> {
    let mut case = Case::ones(E4M3, &[], [8, 8, 4096]);
    case.a.values = Values::Each(|index| if index % 4096 == 0 { 256.0 } else { 0.25 });
    case.b.values = Values::Each(|index| if index < 8 { 256.0 } else { 0.25 });
    (case.b.strides, case.output.dtype) = (vec![1, 4096], F32);
    for case in case.under_each(suite, &["atom"])? {
        // The sum is 65791.94. A matrix unit may lose the 127 small terms that share the large one's block.
        let lowest = numbers(case.verify(suite)?.view())?.into_iter().fold(f64::INFINITY, f64::min);
        ensure!(lowest >= 65784.0, Internal, "got {lowest} under {}, want 65784 to 65792", case.plan);
    }
    Ok(())
}

fn each_gelu_is_the_one_named(suite: &Suite) -> Result<()> {
    for (activation, want) in [(Activation::Gelu, -0.004_049_69), (Activation::GeluTanh, -0.003_637_39)] {
        let case = Case { activation: Some(activation), ..Case::ones(F32, &[], [1, 1, 1]) };
        let got = numbers(case.with(|case| case.b.values = Values::All(-3.0)).verify(suite)?.view())?[0];
        ensure!((got - want).abs() < 2e-6, Internal, "{activation}(-3) is {want}, not {got}");
    }
    Ok(())
}

fn a_batch_invariant_row_ignores_its_neighbours(suite: &Suite) -> Result<()> {
    let (n, k) = if suite.scale == Scale::Full { (3072, 4096) } else { (16, 256) };
    for (dtype, is_linear) in [(BF16, true), (BF16, false), (F32, true)] {
        // Every A has the same row, first or last.
        let row_among = |m: usize, is_last: bool| {
            let mut case = Case { batch_invariant: true, ..Case::ones(dtype, &[], [m, n, k]) };
            let rows = if is_last { Values::RotatedNormals(1) } else { Values::Normals(1) };
            // An f32 output shows differences that bf16 would round away.
            (case.a.values, case.b.values, case.output.dtype) = (rows, Values::Normals(2), F32);
            if is_linear {
                case.b.strides = vec![1, k as isize];
            }
            let row = if is_last { m - 1 } else { 0 };
            case.verify(suite)?.view().narrow(0, row..row + 1)?.to_bytes()
        };
        let alone = row_among(1, false)?;
        for (m, is_last) in [(4, true), (16, false), (64, true), (257, true)] {
            ensure!(
                row_among(m, is_last)? == alone,
                Internal,
                "a row of {dtype} has other bits among {m} than alone"
            );
        }
    }
    Ok(())
}

fn serial_slices_give_the_bits_of_a_split(suite: &Suite) -> Result<()> {
    // Opaque accumulators take no serial slices, and the CPU no plan.
    let bits = |slices: &str| {
        let plan =
            if suite.device.is_cpu() { String::new() } else { format!("atom=fma,warps=2x1x1,{slices}") };
        let mut case =
            Case { batch_invariant: true, plan: plan.parse()?, ..Case::ones(F32, &[], [9, 20, 700]) };
        (case.a.values, case.b.values) = (Values::Normals(1), Values::Normals(2));
        case.verify(suite)?.view().to_bytes()
    };
    ensure!(bits("serial=3")? == bits("split=3")?, Internal, "serial slices have other bits than a split");
    Ok(())
}

/// So long a K is split, and few rows take other tiles, sides and reductions than many do.
fn a_batch_invariant_row_of_a_long_sum_ignores_their_number(suite: &Suite) -> Result<()> {
    const K: usize = 7168;
    let (n, counts): (_, &[usize]) =
        if suite.scale == Scale::Full { (1024, &[9, 64, 200, 700, 3000]) } else { (8, &[40]) };
    let weight = Tensor::random(&suite.device, BF16, [n, K], 1)?;
    let codes = QuantizedWeight::new(&weight, Quantization::INT4)?;
    let rows = Tensor::random(&suite.device, BF16, [counts[counts.len() - 1], K], 2)?;
    for is_quantized in [false, true] {
        let first_of = |m: usize| {
            let a = rows.view().narrow(0, 0..m)?;
            let product =
                if is_quantized { Matmul::quantized(a, &codes) } else { Matmul::new(a, weight.t()) };
            product.batch_invariant(true).out_dtype(F32).run()?.view().narrow(0, 0..1)?.to_bytes()
        };
        let alone = first_of(1)?;
        for &m in counts {
            ensure!(first_of(m)? == alone, Internal, "a row has other bits among {m} than alone");
        }
    }
    Ok(())
}
