//! Every weight format's record: quantised, dequantised and multiplied.

use warploom::DType::{BF16, E4M3, F16, F32, I32, I64};
use warploom::{Device, Matmul, Plan, Quantization, QuantizedView, QuantizedWeight, Result, Tensor};
use warploom_core::ensure;

use super::ranges::{DECODERS, about};
use crate::Suite;
use crate::case::compare;
use crate::operand::numbers;
use crate::quantized::Quantized;

super::rows![
    every_format_is_quantised_and_dequantised_as_on_the_host,
    every_format_is_multiplied_by_each_decoder,
    a_row_shorter_than_a_group_keeps_every_level_of_its_scales,
    every_format_takes_a_random_product_and_plan,
    an_interleaved_gate_and_up_are_multiplied_by_each_decoder,
    a_nan_among_fp8_codes_spoils_only_its_own_column,
    activations_that_e4m3_holds_lose_nothing_by_being_rounded,
    rounded_activations_take_a_random_product_and_plan,
];

impl Suite {
    /// Runs `test` on every format, with a number that differs between formats and between devices.
    fn for_formats(&self, test: impl Fn(Quantization, usize) -> Result<()>) -> Result<()> {
        let with_zeros =
            [Quantization::INT4.group_size(32), Quantization::INT8].map(|it| Ok(it.zero_points(true)));
        let first: usize = self.device.to_string().bytes().map(usize::from).sum();
        Quantization::names().map(str::parse).chain(with_zeros).zip(first..).try_for_each(
            |(format, number)| {
                let format = format?;
                test(format, number).map_err(|failure| about(&format!("{format:?}"), &failure))
            },
        )
    }
}

/// K ends inside a run and inside a group, and the chosen rows are in both matrices or in neither.
fn every_format_is_quantised_and_dequantised_as_on_the_host(suite: &Suite) -> Result<()> {
    const K: usize = 300;
    const ROWS: [f64; 5] = [7.0, -1.0, 0.0, 10.0, 4.0];
    suite.for_formats(|format, number| {
        let plain = Tensor::random(&Device::cpu(), [BF16, F32, F16][number % 3], [2, 5, K], number as u64)?;
        let on_host = QuantizedWeight::new(&plain, format)?;
        let weight = QuantizedWeight::new(&plain.to_device(&suite.device)?, format)?;
        let [ours, theirs] =
            [&weight, &on_host].map(|it| Ok((it.view().description(), it.view().data().to_bytes()?)));
        ensure!(ours? == (theirs as Result<_>)?, Internal, "{weight:?} is not the host's {on_host:?}");

        let want = numbers(on_host.dequantize()?.view())?;
        compare(weight.dequantize()?.view(), |index| want[index])?;
        let rows = suite.tensor([I32, I64][number % 2], &[ROWS.len()], |index| ROWS[index])?;
        let mut chosen = suite.tensor(plain.dtype(), &[ROWS.len(), K], |_| f64::NAN)?;
        weight.view().dequantize_into(Some(rows.view()), &mut chosen)?;
        let source = |index: usize| Some(ROWS[index / K]).filter(|row| (0.0..10.0).contains(row));
        compare(chosen.view(), |index| source(index).map_or(0.0, |row| want[row as usize * K + index % K]))
    })
}

/// The reference reads the codes by itself, and the product with the dequantised weight ties it to `dequantize`.
fn every_format_is_multiplied_by_each_decoder(suite: &Suite) -> Result<()> {
    let cpu = Device::cpu();
    suite.for_formats(|format, number| {
        let weight = QuantizedWeight::new(&Tensor::random(&cpu, BF16, [24, 608], number as u64)?, format)?;
        let x = Tensor::random(&cpu, F32, [3, 608], 1)?;
        let mut plain = Tensor::zeros(&cpu, F32, weight.shape())?;
        weight.view().dequantize_into(None, &mut plain)?;
        Matmul::quantized(&x, &weight).check(&Matmul::new(&x, plain.t()).run()?)?;

        let weight = weight.to_device(&suite.device)?;
        [BF16, F16].into_iter().try_for_each(|dtype| {
            let x = x.to_dtype(dtype)?.to_device(&suite.device)?;
            suite
                .results(
                    &Matmul::quantized(&x, &weight).out_dtype(F32),
                    &DECODERS[usize::from(dtype == F16)..2],
                )
                .map(drop)
        })
    })
}

/// Each format's sidecars alternate between the two, and the last tile ends inside a box of them.
fn an_interleaved_gate_and_up_are_multiplied_by_each_decoder(suite: &Suite) -> Result<()> {
    suite.for_formats(|format, number| {
        let weight =
            QuantizedWeight::new(&Tensor::random(&suite.device, BF16, [150, 288], number as u64)?, format)?;
        let x = Tensor::random(&suite.device, BF16, [3, 288], 1)?;
        let product = Matmul::quantized(&x, &weight).epilogue("gate - 2 * up".parse()?).interleaved(true);
        suite.results(&product.out_dtype(F32), &DECODERS[..2]).map(drop)
    })
}

fn a_row_shorter_than_a_group_keeps_every_level_of_its_scales(suite: &Suite) -> Result<()> {
    suite.for_formats(|format, number| {
        // The host's decoders take other paths at each of these, and a GPU's one.
        let lengths = if suite.device == Device::cpu() { &[1, 16, 17, 32, 33, 64, 128][..] } else { &[32] };
        lengths.iter().try_for_each(|&k| {
            let plain = Tensor::random(&suite.device, BF16, [16, k], number as u64)?;
            let (x, weight) =
                (Tensor::random(&suite.device, BF16, [2, k], 1)?, QuantizedWeight::new(&plain, format)?);
            let product = Matmul::quantized(&x, &weight).out_dtype(F32);
            product.check(&product.run()?).map(drop)
        })
    })
}

fn every_format_takes_a_random_product_and_plan(suite: &Suite) -> Result<()> {
    suite.for_formats(|format, number| {
        let mut cases = (100 * number as u64..).map(|seed| Quantized::random(suite, seed));
        let mut case = cases.find(|case| case.format.is_some() && case.ends.is_some() == (number % 3 == 0));
        case.iter_mut().try_for_each(|case| {
            case.format = Some(format);
            case.verify(suite).map(drop)
        })
    })
}

/// No quantiser writes such a code, but a checkpoint may hold one.
fn a_nan_among_fp8_codes_spoils_only_its_own_column(suite: &Suite) -> Result<()> {
    let sound = QuantizedWeight::new(&suite.tensor(BF16, &[16, 256], |_| 448.0)?, Quantization::FP8)?;
    let mut bytes = sound.view().data().to_bytes()?;
    (bytes[3 * 256 + 77], bytes[12 * 256 + 254]) = (0x7F, 0xFF);
    let data = Tensor::from_slice(&suite.device, &bytes, [bytes.len()])?;
    let weight = QuantizedView::from_data(&sound.view().description(), &data)?;
    let x = suite.tensor(BF16, &[1, 256], |_| 1.0)?;
    for result in suite.results(&Matmul::quantized(&x, weight).out_dtype(F32), DECODERS)? {
        let nans = Vec::from_iter((0..16).filter(|&column| result[column].is_nan()));
        ensure!(nans == [3, 12], Internal, "columns {nans:?} are NaN");
    }
    Ok(())
}

impl Suite {
    /// The choices that make a product round its activations, where this device can, and else none.
    fn rounding_plan(&self, atom_columns: u32) -> Result<Plan> {
        let is_hopper = self.device.target().is_some_and(|target| target.to_string() == "sm_90a");
        if is_hopper { format!("atom=wgmma,shape=64x{atom_columns}x32").parse() } else { Ok(Plan::default()) }
    }
}

/// Each row of x is small whole numbers and one 448, times a power of two of its own. Each group of the weight has all of
/// int4's values, times another. So every sum is exact, and any step of K that is out of its place shows.
fn activations_that_e4m3_holds_lose_nothing_by_being_rounded(suite: &Suite) -> Result<()> {
    let [m, n, k] = [21, 70, 360];
    let of_x = |row: usize, step: usize| {
        (if step == k - 1 { 448.0 } else { ((row + step * step) % 7 * 16) as f64 - 48.0 })
            / f64::from(1 << (row % 5))
    };
    let x = suite.tensor(BF16, &[m, k], |index| of_x(index / k, index % k))?;
    for (format, lowest) in
        [(Quantization::INT4, 8.0), (Quantization::INT4.zero_points(true), 3.0), (Quantization::FP8, 7.0)]
    {
        let of_weight = |row: usize, step: usize| {
            let value = ((row + step * 5 + step / 16) % 16) as f64 - lowest;
            (if format == Quantization::FP8 { value.min(7.0) } else { value })
                * f64::from(1 << ((row + step / 128) % 3))
        };
        let weight = QuantizedWeight::new(
            &suite.tensor(BF16, &[n, k], |index| of_weight(index / k, index % k))?,
            format,
        )?;
        let product =
            Matmul::quantized(&x, &weight).activations(E4M3).out_dtype(F32).plan(suite.rounding_plan(16)?);
        compare(product.run()?.view(), |index| {
            (0..k).map(|step| of_x(index / n, step) * of_weight(index % n, step)).sum()
        })
        .map_err(|failure| about(&format!("{format:?}"), &failure))?;
    }
    Ok(())
}

fn rounded_activations_take_a_random_product_and_plan(suite: &Suite) -> Result<()> {
    let formats = [Quantization::INT4, Quantization::FP8.whole_rows(), Quantization::INT4.zero_points(true)];
    let count = if suite.rounding_plan(8)? == Plan::default() { 1 } else { 12 };
    let cases = (0..).map(|seed| Quantized::random(suite, seed)).filter(|case| case.format.is_some());
    let mut rounded = 0;
    for (mut case, number) in cases.filter(|case| !case.is_shuffled).zip(0..count) {
        (case.format, case.activations) = (Some(formats[number % 3]), Some(E4M3));
        let plan = suite.rounding_plan([32, 128, 8, 64][number % 4])?;
        rounded += usize::from(case.verify_if_planned(&Suite { plan, ..suite.clone() })?.is_some());
    }
    // TMA cannot load the scales of halves that start anywhere.
    ensure!(2 * rounded >= count, Internal, "only {rounded} of {count} products had a plan that rounds");
    Ok(())
}
