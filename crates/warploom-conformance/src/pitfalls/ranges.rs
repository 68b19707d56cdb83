//! The ends of each type's range: quantising, scaling and decoding, from subnormals to NaN.

use warploom::DType::{self, BF16, E4M3, E5M2, F16, F32, I8, I32};
use warploom::{Device, Error, ErrorKind, Expr, Matmul, Quantization, QuantizedWeight, Result, Tensor};
use warploom_core::element::{self, Limits};
use warploom_core::ensure;
use warploom_core::random::Random;

use crate::case::compare;
use crate::operand::numbers;
use crate::{Scale, Suite};

super::rows![
    a_tiny_weight_meets_f16_activations,
    a_tiny_f16_weight_survives_quantising,
    weights_of_any_size_are_quantised_and_multiplied,
    tiny_activations_meet_4_bit_weights,
    a_nan_survives_quantising_activations,
    a_row_that_is_not_gathered_keeps_its_nan_to_itself,
    activations_of_any_size_are_quantised,
    scales_of_any_size_cancel,
    subnormal_operands_count_in_full,
    rows_in_no_group_are_zeros_in_a_new_result,
];

impl Suite {
    /// A row-major tensor on the device, of each `value` of an index, rounded to `dtype`.
    pub(super) fn tensor(
        &self,
        dtype: DType,
        shape: &[usize],
        mut value: impl FnMut(usize) -> f64,
    ) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(&Device::cpu(), dtype, shape)?;
        let elements = tensor.as_bytes_mut()?.chunks_exact_mut(dtype.bytes() as usize).enumerate();
        elements.for_each(|(index, bytes)| element::write_f64(dtype, value(index), bytes));
        tensor.to_device(&self.device)
    }

    /// Runs `product` under each of `plans` that suits it here, and holds each result to the reference's bound. Matrix
    /// instructions that are known to flush subnormals are left out.
    pub(super) fn results(&self, product: &Matmul, plans: &[&str]) -> Result<Vec<Vec<f64>>> {
        let (mut results, exact) =
            (Vec::new(), if self.device.flushes_subnormals() { "atom=fma," } else { "" });
        for plan in [""].iter().chain(plans) {
            let checked = product.clone().plan(format!("{exact}{plan}").parse()?).run().and_then(|result| {
                product.check(&result)?;
                numbers(result.view())
            });
            match checked {
                Err(refusal) if refusal.kind() == ErrorKind::Unsupported && !plan.is_empty() => {}
                checked => {
                    results.push(checked.map_err(|failure| about(&format!("plan {plan:?}"), &failure))?)
                }
            }
        }
        Ok(results)
    }

    /// As [`results`](Self::results), and every element must be within the share `error` of `want`.
    fn expect_about(&self, product: &Matmul, plans: &[&str], want: f64, error: f64) -> Result<()> {
        for got in self.results(product, plans)?.concat() {
            ensure!((got / want - 1.0).abs() <= error, Internal, "got {got:e}, want {want:e}");
        }
        Ok(())
    }

    /// Runs `test` for some seeds: `few` where a driver is slow to compile, and more elsewhere.
    fn for_seeds(&self, few: u64, test: impl Fn(&mut Random) -> Result<()>) -> Result<()> {
        let count = few
            * match self.scale {
                _ if self.device.is_cpu() => 50,
                Scale::Small if !self.is_emulated => 1,
                _ => 3,
            };
        // Each device takes its own seeds.
        let first = 1000 * self.device.to_string().bytes().map(u64::from).sum::<u64>();
        (first..first + count).try_for_each(|seed| {
            test(&mut Random::new(seed)).map_err(|failure| about(&format!("seed {seed}"), &failure))
        })
    }

    /// The magnitude below which the device may take an f32 as zero, as a Vulkan driver may.
    pub(super) fn flushed_below(&self) -> f64 {
        if self.device.to_string().starts_with("vulkan") { f32::MIN_POSITIVE.into() } else { 0.0 }
    }

    /// The smallest magnitude of `dtype` that must count.
    pub(super) fn smallest(&self, dtype: DType) -> f64 {
        Limits::of(dtype).smallest.max(self.flushed_below())
    }
}

pub(super) fn about(subject: &str, failure: &Error) -> Error {
    Error::new(failure.kind(), format!("{subject}: {failure}"))
}

/// A magnitude from `least` to `most`, uniform in its exponent, except that half of all are at one end.
pub(super) fn magnitude(random: &mut Random, least: f64, most: f64) -> f64 {
    let share = uniform(random).abs();
    let near_ends = [least * (12.0 * share).exp2(), most];
    let between = least * (most / least).powf(share);
    random.pick(&[between, between, near_ends[0], near_ends[1]]).min(most)
}

/// A number from -1 to 1.
pub(super) fn uniform(random: &mut Random) -> f64 {
    f64::from(random.bits() as i32) / -f64::from(i32::MIN)
}

/// Codes are decoded by a loader's threads, or else in the registers of the warps that multiply.
pub(super) const DECODERS: &[&str] = &["loader=sync", "loader=tma"];

fn a_tiny_weight_meets_f16_activations(suite: &Suite) -> Result<()> {
    for (x, weight) in [(100.0, 1e-5), (100.0, 1e-3), (1e-3, 1e6)] {
        let (want, x) = (1024.0 * x * weight, suite.tensor(F16, &[16, 1024], |_| x)?);
        let weight = QuantizedWeight::new(&suite.tensor(F32, &[16, 1024], |_| weight)?, Quantization::FP8)?;
        ensure!(Matmul::quantized(&x, &weight).output_dtype() == F16, Internal, "the result is not f16");
        suite.expect_about(&Matmul::quantized(&x, &weight).out_dtype(F32), &DECODERS[1..], want, 1e-3)?;
    }
    Ok(())
}

fn a_tiny_f16_weight_survives_quantising(suite: &Suite) -> Result<()> {
    let weight = QuantizedWeight::new(&suite.tensor(F16, &[16, 128], |_| 1e-5)?, Quantization::FP8)?;
    let x = suite.tensor(F16, &[4, 128], |_| 1.0)?;
    suite.expect_about(&Matmul::quantized(&x, &weight).out_dtype(F32), DECODERS, 128e-5, 1.0 / 16.0)
}

/// Each weight must come back within what the search for its scale may clip, and the product must be within its bound.
fn weights_of_any_size_are_quantised_and_multiplied(suite: &Suite) -> Result<()> {
    const SHAPE: [usize; 2] = [16, 128];
    // Each format, with the share of a row's largest magnitude by which a weight may move.
    let formats = [
        (Quantization::INT4, 3.0 / 10.0),
        (Quantization::INT4.zero_points(true), 3.0 / 17.0),
        (Quantization::INT8, 3.0 / 130.0),
        (Quantization::INT8.zero_points(true), 3.0 / 257.0),
        (Quantization::FP8, 1.0 / 9.0),
        (Quantization::MXFP4, 1.0 / 4.0),
    ];
    suite.for_seeds(12, |random| {
        let ((format, share), of_weight, of_x) = (
            random.pick(&formats),
            random.pick(&[F16, BF16, F32]),
            random.pick(&[F16, F16, BF16, BF16, F32]),
        );
        let (limits, least) = (Limits::of(of_weight), suite.smallest(of_weight));
        // Half of the weights are near f16's range, where the choice of a type to decode in changes.
        let (least, most) = random.pick(&[(least, limits.largest), (1e-7, 6e4)]);
        let (size, has_small_row) = (magnitude(random, least, most), random.below(4) == 0);
        let row_size = |row| if row == 3 && has_small_row { size * 1e-6 } else { size };
        let weight = suite.tensor(of_weight, &SHAPE, |index| {
            row_size(index / SHAPE[1]) * if index % 32 < 2 { [1.0, -1.0][index % 2] } else { uniform(random) }
        })?;
        let quantized = QuantizedWeight::new(&weight, format)?;
        let subject = format!("{of_x} by {quantized:?} of {size:e}");
        let pairs = numbers(weight.view())?.into_iter().zip(numbers(quantized.dequantize()?.view())?);
        for (index, (was, is)) in pairs.enumerate() {
            // An MXFP4 weight is rounded to bf16, whatever its own type. A group whose scale is flushed is lost.
            let floor =
                limits.smallest.max(Limits::of(BF16).smallest * f64::from(format == Quantization::MXFP4));
            let floor = floor.max(512.0 * suite.flushed_below());
            let bound = row_size(index / SHAPE[1]) * (share + 2.0 * limits.epsilon()) + 2.0 * floor;
            ensure!((was - is).abs() <= bound, Internal, "{subject}: {was:e} became {is:e}");
        }
        // The sums stay within f32's range. Where subnormals may be flushed, no scale is one.
        let x_size = (1.0 / size).clamp(Limits::of(of_x).smallest_normal * 64.0, Limits::of(of_x).largest);
        let x = suite.tensor(of_x, &[5, SHAPE[1]], |_| x_size * uniform(random))?;
        if row_size(3) / 1e6 >= suite.flushed_below() {
            let product = Matmul::quantized(&x, &quantized).out_dtype(F32);
            suite.results(&product, &DECODERS[1..]).map_err(|failure| about(&subject, &failure))?;
        }
        Ok(())
    })
}

/// The shortest way to decode makes every weight much smaller, and makes up for that in the finished sum.
fn tiny_activations_meet_4_bit_weights(suite: &Suite) -> Result<()> {
    let weight = QuantizedWeight::new(&suite.tensor(BF16, &[64, 128], |_| -8.0 / 64.0)?, Quantization::INT4)?;
    let size = 2_f64.powi(-116);
    let x = suite.tensor(BF16, &[8, 128], |_| size)?;
    suite.expect_about(&Matmul::quantized(&x, &weight), DECODERS, -16.0 * size, 0.0)
}

/// The codes and the scales of `x`, with a scale for each of the `spans` of a row.
fn quantized(suite: &Suite, x: &Tensor, dtype: DType, spans: usize) -> Result<(Tensor, Tensor)> {
    let mut codes = suite.tensor(dtype, x.shape(), |_| 7.0)?;
    let mut scales = suite.tensor(F32, &[spans, x.shape()[0]], |_| 7.0)?;
    warploom::quantize_activations(x, &mut codes, scales.view_mut().t())?;
    Ok((codes, scales))
}

fn a_nan_survives_quantising_activations(suite: &Suite) -> Result<()> {
    const K: usize = 256;
    let special = [(K + 5, f64::NAN), (3 * K - 1, f64::NEG_INFINITY)];
    let x =
        suite.tensor(F32, &[4, K], |index| special.iter().find(|it| it.0 == index).map_or(1.0, |it| it.1))?;
    for (dtype, spans) in [(I8, 1), (I8, 2), (E4M3, 2)] {
        let (codes, scales) = quantized(suite, &x, dtype, spans)?;
        let (b, one) = (suite.tensor(dtype, &[8, K], |_| 1.0)?, suite.tensor(F32, &[], |_| 1.0)?);
        let result = Matmul::new(&codes, b.t()).scales(scales.t(), &one).run()?;
        for (index, got) in numbers(result.view())?.into_iter().enumerate() {
            let is_right = if matches!(index / 8, 1 | 2) { got.is_nan() } else { got == K as f64 };
            ensure!(is_right, Internal, "row {} of {dtype} in {spans} spans gave {got}", index / 8);
        }
    }
    let (_, scales) = quantized(suite, &suite.tensor(F32, &[3, 0], |_| 0.0)?, I8, 1)?;
    compare(scales.view(), |_| 1.0)
}

/// The indices past either end stand for rows of zeros, which have no scales.
fn a_row_that_is_not_gathered_keeps_its_nan_to_itself(suite: &Suite) -> Result<()> {
    let x = suite.tensor(F32, &[3, 256], |index| if index / 256 == 1 { 1.0 } else { f64::NAN })?;
    let ((codes, scales), b) = (quantized(suite, &x, E4M3, 2)?, suite.tensor(E4M3, &[8, 256], |_| 1.0)?);
    let (rows, one) =
        (suite.tensor(I32, &[3], |row| [-1.0, 1.0, 3.0][row])?, suite.tensor(F32, &[], |_| 1.0)?);
    let result = Matmul::new(&codes, b.t()).scales(scales.t(), &one).gather_rows(&rows).run()?;
    compare(result.view(), |index| [0.0, 256.0, 0.0][index / 8])
}

/// Each row has a size of its own. The last few hold only zeros, a NaN, and an infinity.
fn activations_of_any_size_are_quantised(suite: &Suite) -> Result<()> {
    const M: usize = 24;
    suite.for_seeds(4, |random| {
        let (from, (k, span)) =
            (random.pick(&[F16, BF16, F32]), random.pick(&[(200, 128), (200, 200), (1100, 1100)]));
        let (to, share) = random.pick(&[(I8, 0.5 / 127.0), (E4M3, 1.0 / 16.0), (E5M2, 1.0 / 8.0)]);
        let least = suite.smallest(from).max(suite.flushed_below() * 1e6);
        let sizes: Vec<_> = (0..M).map(|_| magnitude(random, least, Limits::of(from).largest)).collect();
        let odd_one = random.below(k as u64) as usize;
        let x = suite.tensor(from, &[M, k], |index| match (M - index / k, index % k == odd_one) {
            (3, _) => 0.0,
            (2, true) => f64::NAN,
            (1, true) => f64::INFINITY,
            _ => sizes[index / k] * if index % k % span == 0 { -1.0 } else { uniform(random) },
        })?;
        let (codes, scales) = quantized(suite, &x, to, k.div_ceil(span))?;
        let [x, codes, scales] = [numbers(x.view())?, numbers(codes.view())?, numbers(scales.view())?];
        for (index, (was, code)) in x.into_iter().zip(codes).enumerate() {
            let (row, place) = (index / k, index % k / span);
            let is = code * scales[place * M + row];
            let is_right = match row >= M - 2 && place == odd_one / span {
                true => is.is_nan(),
                false => (was - is).abs() <= 1.01 * share * sizes[row] + Limits::of(from).smallest,
            };
            ensure!(
                is_right,
                Internal,
                "{was:e} of {from}, in a row of {:e}, became {is:e} in {to}",
                sizes[row]
            );
        }
        Ok(())
    })
}

/// One scale is huge and the other tiny, so a sum overflows or vanishes if it meets either alone.
fn scales_of_any_size_cancel(suite: &Suite) -> Result<()> {
    suite.for_seeds(6, |random| {
        let (dtype, code) = random.pick(&[(I8, 127.0), (E4M3, 448.0), (E4M3, 1.0 / 256.0), (E5M2, 57344.0)]);
        let (m, blocks, of_a) = (random.pick(&[1, 24]), random.pick(&[1, 2]), magnitude(random, 2e-38, 5e37));
        let (a, b) = (suite.tensor(dtype, &[m, 256], |_| code)?, suite.tensor(dtype, &[16, 256], |_| code)?);
        let scale_a = suite.tensor(F32, &[m, blocks], |_| of_a)?;
        let scale_b = suite.tensor(F32, &[blocks, 16], |_| 1.0 / of_a)?;
        let product = Matmul::new(&a, b.t()).scales(&scale_a, &scale_b).out_dtype(F32);
        let outcome = suite.expect_about(&product, &[], 256.0 * code * code, 1e-2);
        outcome.map_err(|failure| about(&format!("{dtype} in {blocks} blocks, scaled by {of_a:e}"), &failure))
    })
}

/// Some matrix instructions take a subnormal operand as zero, however large the number that it meets.
fn subnormal_operands_count_in_full(suite: &Suite) -> Result<()> {
    for (dtype, m) in [(F16, 32), (BF16, 32), (BF16, 1), (F32, 32), (E5M2, 32), (E4M3, 32)] {
        let (tiny, huge) =
            (3.0 * suite.smallest(dtype), Limits::of(dtype).largest.log2().floor().exp2() / 2.0);
        for [of_a, of_b] in [[tiny, huge], [huge, tiny]] {
            let (a, b) =
                (suite.tensor(dtype, &[m, 64], |_| of_a)?, suite.tensor(dtype, &[32, 64], |_| of_b)?);
            let outcome =
                suite.expect_about(&Matmul::new(&a, b.t()).out_dtype(F32), &[], 64.0 * tiny * huge, 0.0);
            outcome.map_err(|failure| {
                about(&format!("{m} rows of {of_a:e} by {of_b:e} in {dtype}"), &failure)
            })?;
        }
    }
    Ok(())
}

fn rows_in_no_group_are_zeros_in_a_new_result(suite: &Suite) -> Result<()> {
    let (a, b) = (suite.tensor(BF16, &[48, 64], |_| 1.0)?, suite.tensor(BF16, &[2, 64, 24], |_| 1.0)?);
    let ends = suite.tensor(I32, &[2], |group| [5.0, 19.0][group])?;
    // A device's pool hands this memory out again.
    drop([suite.tensor(BF16, &[48, 24], |_| 7.0)?, suite.tensor(BF16, &[48, 24], |_| 7.0)?]);
    let results =
        Matmul::new(&a, &b).groups(&ends).epilogue("acc + 1, acc + 1".parse::<Expr>()?).run_all()?;
    results.iter().try_for_each(|it| compare(it.view(), |index| if index / 24 < 19 { 65.0 } else { 0.0 }))
}
