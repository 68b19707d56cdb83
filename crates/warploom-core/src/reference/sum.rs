//! One sum over K, and how far a back end's may lie from it. `docs/numerics.md` states every allowance.

use std::iter::zip;

use super::{Interval, Value};
use crate::element::{Limits, power_of_two};
use crate::{BlockScales, DType, Problem};

/// fp8 units sum this many products in few bits before the partial sum is added in f32.
pub(super) const FP8_RUN: usize = 128;
/// The products of one fp8 instruction.
const FP8_INSTRUCTION: usize = 32;

/// The K numbers in one row of A or of B.
pub(super) enum Row {
    Integers(Vec<i64>),
    Floats(Floats),
}

#[derive(Default)]
pub(super) struct Floats {
    /// Decoded, and multiplied by their scales.
    pub values: Vec<f64>,
    /// Whether every one is stored as an integer, so that sums which fit the significand are exact.
    pub are_whole: bool,
    /// The scale of each block, if the operand is block-scaled.
    pub block_scales: Vec<f64>,
    /// How far a back end's number may lie from each, if it may decode them in another type or flush them.
    pub errors: Vec<f64>,
}

/// Reduces `value` to the range of `dtype`, a type of integer sums.
pub(super) fn wrap(dtype: DType, value: i64) -> i64 {
    match dtype {
        DType::I32 => (value as i32).into(),
        DType::U32 => (value as u32).into(),
        _ => value,
    }
}

/// The sum of the products of rows `a` and `b`.
pub(super) fn dot(problem: &Problem, a: &Row, b: &Row) -> Value {
    match (a, b) {
        (Row::Integers(a), Row::Integers(b)) => {
            let sum = zip(a, b).fold(0_i64, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)));
            Value::Exact(wrap(problem.sum_type(), sum))
        }
        (Row::Floats(a), Row::Floats(b)) => Value::Within(float_dot(problem, a, b)),
        _ => unreachable!("both rows come from one problem"),
    }
}

fn float_dot(problem: &Problem, a: &Floats, b: &Floats) -> Interval {
    let (terms, whole) = (|| zip(&a.values, &b.values), a.are_whole && b.are_whole);
    let (sum, magnitude) = terms().fold((0.0, 0.0), |(sum, all), (a, b)| (sum + a * b, all + (a * b).abs()));
    // No partial sum, in any order, exceeds the sum of the positive products or that of the negative ones.
    let peak = f64::midpoint(magnitude, f64::abs(sum));
    let (step, limits) = match problem.compute {
        // Twice the rounding error, because the reference's own sum is no better.
        DType::F64 => (power_of_two(-52), Limits::of(DType::F64)),
        DType::F32 => (power_of_two(-24), Limits::of(DType::F32)),
        // Tensor cores truncate.
        _ => (power_of_two(-23), Limits::of(DType::F32)),
    };
    let steps = a.values.len() as f64 + 2.0;
    let summing =
        if whole && peak * step <= 0.5 { 0.0 } else { steps * (step * peak + limits.smallest_normal) };
    let narrowing = match problem.compute {
        DType::TF32 => terms().map(|(&a, &b)| tf32_error(a, b)).sum(),
        _ if problem.is_fp8() => {
            let runs = zip(a.values.chunks(FP8_RUN), b.values.chunks(FP8_RUN));
            runs.map(|(a, b)| fp8_error(a, b, whole)).sum()
        }
        _ => 0.0,
    };
    let error = summing + narrowing + block_scaling_error(a, b) + operand_error(a, b) + operand_error(b, a);
    // An infinite term becomes NaN if the terms of the other sign overflow before they meet it.
    let opposed =
        || terms().map(|(a, b)| (-a * b * sum.signum()).max(0.0)).sum::<f64>() * (1.0 + steps * step);
    let may_overflow = match peak.is_finite() {
        true => peak + error > limits.largest,
        false => terms().all(|(a, b)| a.is_finite() && b.is_finite()) || opposed() > limits.largest,
    };
    let scales_overflow = zip(&a.block_scales, &b.block_scales).any(|(a, b)| (a * b).abs() > limits.largest);
    // An infinity or a NaN spoils the scale of the activations that are rounded with it.
    let is_spoilt = a.errors.contains(&f64::INFINITY);
    if may_overflow || scales_overflow || is_spoilt {
        Interval::unbounded(sum)
    } else {
        Interval::exact(sum).widen(error)
    }
}

/// What the products lose in three roundings to f32, one of which is that of the product of a block's two scales.
fn block_scaling_error(a: &Floats, b: &Floats) -> f64 {
    const DEPTH: usize = BlockScales::DEPTH as usize;
    let scales = zip(&a.block_scales, &b.block_scales).map(|(a, b)| (a * b).abs());
    let blocks = zip(a.values.chunks(DEPTH), b.values.chunks(DEPTH));
    let magnitudes = blocks.map(|(a, b)| zip(a, b).map(|(a, b)| (a * b).abs()).sum::<f64>());
    let rounding_of = |scale: f64| (power_of_two(-150) / scale).clamp(power_of_two(-24), 1.0);
    zip(scales, magnitudes).map(|(scale, all)| all * (rounding_of(scale) + 2.0 * power_of_two(-24))).sum()
}

/// What the products with `other` lose through the errors in `row`.
fn operand_error(row: &Floats, other: &Floats) -> f64 {
    zip(&other.values, &row.errors).map(|(x, error)| x.abs() * error).sum()
}

/// What the product of `a` and `b` loses if each is truncated or rounded to TF32.
fn tf32_error(a: f64, b: f64) -> f64 {
    let limits = Limits::of(DType::TF32);
    let loss = |x: f64| {
        let is_held = x.to_bits().trailing_zeros() >= 52 - 10 && (x / limits.smallest).fract() == 0.0;
        if is_held { 0.0 } else { limits.epsilon() * x.abs().max(limits.smallest_normal) }
    };
    a.abs() * loss(b) + loss(a) * (b.abs() + loss(b))
}

/// What one run loses if each term is truncated to 2⁻¹³ of the largest, which may be the partial sum.
fn fp8_error(a: &[f64], b: &[f64], whole: bool) -> f64 {
    let (mut prefix, mut low, mut high) = (0.0_f64, 0.0_f64, 0.0_f64);
    for (a, b) in zip(a, b) {
        prefix += a * b;
        (low, high) = (low.min(prefix), high.max(prefix));
    }
    // Every sum of consecutive products, a lone product too, is a difference of two prefixes.
    let unit = (high - low) * power_of_two(-13);
    if whole && unit <= 0.5 {
        return 0.0;
    }
    // Each instruction also truncates the partial sum, on the way in and on the way out.
    let carried = 2 * a.len().div_ceil(FP8_INSTRUCTION);
    zip(a, b).map(|(a, b)| (a * b).abs().min(unit)).sum::<f64>() + carried as f64 * unit
}
