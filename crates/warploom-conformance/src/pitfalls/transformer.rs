//! What a transformer block asks of an epilogue, at the sizes and under the plans that it meets.

use warploom::DType::{BF16, F16, F32, F64, I32, I64};
use warploom::{Device, Expr, Matmul, Quantization, QuantizedWeight, Result, Tensor};

use super::ranges::about;
use crate::Suite;
use crate::case::compare;
use crate::operand::numbers;

super::rows![
    every_bf16_argument_of_an_activation_or_its_slope_is_within_one_unit,
    logsumexp_neither_overflows_nor_loses_an_infinity,
    an_index_outside_an_operand_reads_zero,
    rotary_embedding_writes_a_cache_at_a_position_on_the_device,
    partners_are_found_with_a_quantised_weight_and_in_groups,
    reductions_of_a_training_step_are_right_on_ragged_edges,
];

/// Small whole numbers that differ from their neighbours.
fn varied(index: usize) -> f64 {
    (index * index % 11) as f64 - 5.0
}

/// Runs `text` after `product` under the planner's plan and on Hopper under each of `plans` too, and checks it.
fn check_under(suite: &Suite, product: &Matmul, text: &str, plans: &[&str]) -> Result<()> {
    let product = product.clone().epilogue(text.parse::<Expr>()?);
    let is_hopper = suite.device.target().is_some_and(|target| target.to_string() == "sm_90a");
    for plan in [""].iter().chain(plans.iter().filter(|_| is_hopper)) {
        let planned = if plan.is_empty() { product.clone() } else { product.clone().plan(plan.parse()?) };
        let checked = planned.run_all().and_then(|results| product.check_all(&results));
        checked.map_err(|failure| about(&format!("{text} under {plan:?}"), &failure))?;
    }
    Ok(())
}

fn every_bf16_argument_of_an_activation_or_its_slope_is_within_one_unit(suite: &Suite) -> Result<()> {
    /// What f32's own `1 + erf(x)` loses in the negative tail.
    const FLOOR: f64 = 1e-7;
    let argument = |bits: usize| f64::from(f32::from_bits((bits as u32) << 16));
    let functions = ["gelu", "gelu_tanh", "gelu_slope", "gelu_tanh_slope", "tanh", "silu", "silu_slope"];
    let results = |suite: &Suite, dtype, output: &str| {
        let (zeros, x) =
            (suite.tensor(dtype, &[256, 8], |_| 0.0)?, suite.tensor(BF16, &[256, 256], argument)?);
        let text = functions.map(|function| format!("{output}({function}(x))")).join(", ");
        Matmul::new(&zeros, zeros.t()).operand("x", &x).epilogue(text.parse()?).run_all()
    };
    let exact = results(&Suite::new(&Device::cpu()), F64, "f64")?;
    for ((function, got), want) in functions.iter().zip(results(suite, BF16, "bf16")?).zip(exact) {
        for (bits, (got, want)) in numbers(got.view())?.into_iter().zip(numbers(want.view())?).enumerate() {
            let (x, unit) = (argument(bits), 2_f64.powf(want.abs().log2().floor() - 7.0));
            // A driver may flush subnormal results.
            let allowed = unit.max(if x < -4.5 { FLOOR } else { f32::MIN_POSITIVE.into() });
            let is_right = (got - want).abs() <= allowed || got.is_nan() && x.is_nan() || x.is_infinite();
            warploom_core::ensure!(is_right, Internal, "{function}({x:e}) is {got:e}, not {want:e}");
        }
    }
    Ok(())
}

fn logsumexp_neither_overflows_nor_loses_an_infinity(suite: &Suite) -> Result<()> {
    const N: usize = 300;
    let (most, inf) = (f64::from(f32::MAX), f64::INFINITY);
    // Each row's usual value, the one in column 170, and its result.
    let rows = [
        [most, most, most],
        [-most, most, most],
        [-most, -most, -most],
        [1e30, 3e30, 3e30],
        [-inf, -7.0, -7.0],
    ];
    let rows =
        [&rows[..], &[[-inf, -inf, -inf], [0.0, inf, inf], [inf, inf, inf], [-1e4, 1e4, 1e4]]].concat();
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|value| f64::from(value as f32))).collect();
    let x = suite.tensor(F32, &[rows.len(), N], |at| rows[at / N][usize::from(at % N == 170)])?;
    let (a, b) = (suite.tensor(BF16, &[rows.len(), 8], |_| 0.0)?, suite.tensor(BF16, &[N, 8], |_| 0.0)?);
    let product = Matmul::new(&a, b.t()).operand("x", &x);
    compare(product.clone().epilogue("row_logsumexp(x)".parse()?).run()?.view(), |row| rows[row][2])?;
    check_under(
        suite,
        &product,
        "acc, row_logsumexp(where(column == 5, inf - inf, x)), column_logsumexp(x)",
        &[],
    )
}

fn an_index_outside_an_operand_reads_zero(suite: &Suite) -> Result<()> {
    // The table is the middle of a buffer of NaN.
    let inside = |at: usize| (1..4).contains(&(at / 24)) && (8..16).contains(&(at % 24));
    let buffer = suite.tensor(F16, &[5, 24], |at| if inside(at) { at as f64 } else { f64::NAN })?;
    let rows = [0.0, 2.0, 3.0, -1.0, 4294967296.0, -4294967295.0, 9.2e18, -9.2e18];
    let (i, zeros) = (suite.tensor(I64, &[8, 1], |at| rows[at])?, suite.tensor(F16, &[32, 8], |_| 0.0)?);
    let product = Matmul::new(zeros.view().narrow(0, 0..8)?, zeros.t())
        .operand("table", buffer.view().narrow(0, 1..4)?.narrow(1, 8..16)?)
        .operand("i", &i);
    compare(product.epilogue("table[i, column - 8]".parse()?).run()?.view(), |at| {
        if at / 32 < 2 && (8..16).contains(&(at % 32)) {
            (rows[at / 32] + 1.0) * 24.0 + (at % 32) as f64
        } else {
            0.0
        }
    })
}

fn rotary_embedding_writes_a_cache_at_a_position_on_the_device(suite: &Suite) -> Result<()> {
    const N: usize = 384;
    const K: usize = 256;
    let (w, bias) = (suite.tensor(BF16, &[N, K], varied)?, suite.tensor(BF16, &[N], varied)?);
    let angles = suite.tensor(BF16, &[140, 128], |at| varied(at) / 8.0)?;
    let decoding: &[_] = &[
        "swap=yes,tile=64x16x64",
        "swap=yes,tile=128x16x64,split=2,reduce=cluster",
        "split=2,reduce=global",
    ];
    let prefill: &[_] = &["tile=128x128x64,pingpong=yes", "atom=mma,tile=128x128x32,warps=2x2x1"];
    for (m, distance, plans) in
        [(3, 64, decoding), (16, 32, decoding), (1, 1, decoding), (130, 64, prefill), (70, 1, prefill)]
    {
        let (x, start) = (suite.tensor(BF16, &[m, K], varied)?, suite.tensor(I64, &[1], |_| 7.0)?);
        let product =
            Matmul::new(&x, w.t()).operand("bias", &bias).operand("angles", &angles).operand("start", &start);
        let text = format!(
            "h = acc + bias; at = start + row; c = column % 128
             turned = h * angles[at, c] + partner(h, {distance}) * angles[at + 1, c]
             cached = (column // 128 - 1) * {m} * 128 + (at - 7) * 128 + c
             turned, scatter(turned, cached, column >= 128), head_sum(turned * turned, 128)"
        );
        check_under(suite, &product, &text, plans)?;
        let (mut cache, text) = (
            Tensor::zeros(&suite.device, BF16, [3, 9, 128])?,
            "scatter(acc, (column // 128 * 9 + start + row) * 128 + column % 128, row < 2)",
        );
        let product = product.epilogue(text.parse()?);
        product.prepare_for_all([&cache])?.launch(
            &x,
            w.t(),
            &[bias.view(), angles.view(), start.view()],
            &mut cache,
        )?;
        product.check(&cache)?;
    }
    Ok(())
}

fn partners_are_found_with_a_quantised_weight_and_in_groups(suite: &Suite) -> Result<()> {
    let weight = QuantizedWeight::new(&suite.tensor(BF16, &[256, 256], varied)?, Quantization::INT4)?;
    let (x, experts) = (suite.tensor(BF16, &[5, 256], varied)?, suite.tensor(BF16, &[2, 256, 128], varied)?);
    let ends = suite.tensor(I32, &[2], |group| [2.0, 5.0][group])?;
    for distance in [1, 32, 64] {
        let text = format!("acc - 3 * partner(acc, {distance})");
        check_under(suite, &Matmul::quantized(&x, &weight), &text, &["split=2,reduce=cluster"])?;
        check_under(suite, &Matmul::new(&x, &experts).groups(&ends), &text, &[])?;
    }
    Ok(())
}

fn reductions_of_a_training_step_are_right_on_ragged_edges(suite: &Suite) -> Result<()> {
    let plans =
        ["tile=128x192x64,pingpong=yes", "tile=128x256x64,pingpong=no,stages=3", "swap=yes,tile=128x64x64"];
    for [m, n] in [[300, 200], [70, 448]] {
        let (x, w) =
            (suite.tensor(BF16, &[m, 64], |at| varied(at) / 8.0)?, suite.tensor(BF16, &[n, 64], varied)?);
        let h = suite.tensor(BF16, &[m, n], |at| varied(at) / 2.0)?;
        let product = Matmul::new(&x, w.t()).operand("h", &h).core_limit(1);
        // Past an edge the sums and the operands are zero, which these would not hide.
        for text in [
            "g = gelu_tanh_slope(h) * (acc + 1); g, column_sum(g), total_sum(g)",
            "row_logsumexp(acc - 50), row_sum((acc + h + 1) ** 2), head_max(acc, 8), column_min(abs(acc) + 1 / abs(h))",
        ] {
            check_under(suite, &product, text, &plans)?;
        }
    }
    Ok(())
}
