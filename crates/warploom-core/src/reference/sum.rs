//! One sum over K, and how far a back end's may lie from it.

use std::iter::zip;

use super::{Interval, Value};
use crate::element::power_of_two;
use crate::{DType, Operand, Problem, Scalar};

/// fp8 units sum this many products in few bits before the partial sum is added in f32.
const FP8_RUN: usize = 128;

/// A row of A or a column of B.
pub(super) enum Line {
    Integers(Vec<i64>),
    Floats { values: Vec<f64>, whole: bool },
}

impl Line {
    pub(super) fn new(problem: &Problem, element: impl Fn(u64) -> Scalar) -> Self {
        let elements = (0..problem.k).map(element);
        if !problem.sum_type().is_float() {
            return Self::Integers(elements.map(|x| x.bits(DType::I64) as i64).collect());
        }
        let values: Vec<_> = elements.map(Scalar::to_f64).collect();
        // Scaled factors may be whole though the stored ones, which are summed first, are not.
        Self::Floats {
            whole: !problem.is_block_scaled() && values.iter().all(|&x| x == x as i64 as f64),
            values,
        }
    }
}

/// Reduces an integer to the range of a sum's type.
pub(super) fn wrap(dtype: DType, value: i64) -> i64 {
    match dtype {
        DType::I32 => (value as i32).into(),
        DType::U32 => (value as u32).into(),
        _ => value,
    }
}

pub(super) fn dot(problem: &Problem, a: &Line, b: &Line) -> Value {
    match (a, b) {
        (Line::Integers(a), Line::Integers(b)) => {
            let sum = zip(a, b).fold(0_i64, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)));
            Value::Exact(wrap(problem.sum_type(), sum))
        }
        (Line::Floats { values: a, whole: a_whole }, Line::Floats { values: b, whole: b_whole }) => {
            Value::Within(
                float_dot(problem.compute, a, b, *a_whole && *b_whole).widen(scaling_error(problem, a, b)),
            )
        }
        _ => unreachable!("both lines come from one problem"),
    }
}

/// `whole` says that every factor is an integer, so that sums which fit the significand are exact.
fn float_dot(compute: DType, a: &[f64], b: &[f64], whole: bool) -> Interval {
    let (sum, magnitude) =
        zip(a, b).fold((0.0, 0.0), |(sum, all), (a, b)| (sum + a * b, all + (a * b).abs()));
    // No partial sum, in any order, exceeds the sum of the positive products or that of the negative ones.
    let peak = f64::midpoint(magnitude, f64::abs(sum));
    let (step, smallest, largest) = match compute {
        // Twice the rounding error, because the reference's own sum is no better.
        DType::F64 => (power_of_two(-52), f64::MIN_POSITIVE, f64::MAX),
        DType::F32 => (power_of_two(-24), f32::MIN_POSITIVE.into(), f32::MAX.into()),
        // Tensor cores truncate.
        _ => (power_of_two(-23), f32::MIN_POSITIVE.into(), f32::MAX.into()),
    };
    let steps = a.len() as f64 + 2.0;
    let summing = if whole && peak * step <= 0.5 { 0.0 } else { steps * (step * peak + smallest) };
    let narrowing = match compute {
        DType::TF32 => zip(a, b).map(|(&a, &b)| tf32_error(a, b)).sum(),
        DType::E4M3 | DType::E5M2 => {
            zip(a.chunks(FP8_RUN), b.chunks(FP8_RUN)).map(|(a, b)| fp8_error(a, b, whole)).sum()
        }
        _ => 0.0,
    };
    let error = summing + narrowing;
    let may_overflow =
        if peak.is_finite() { peak + error > largest } else { a.iter().chain(b).all(|x| x.is_finite()) };
    if may_overflow { Interval::unbounded(sum) } else { Interval::exact(sum).widen(error) }
}

/// What the products lose in being scaled, or in a weight's being rounded to A's type instead of its own.
fn scaling_error(problem: &Problem, a: &[f64], b: &[f64]) -> f64 {
    let rounding = |dtype| match dtype {
        DType::BF16 => power_of_two(-8),
        DType::F16 => power_of_two(-11),
        _ => power_of_two(-24),
    };
    let codes_of =
        |operand: &Operand| operand.format.packing().zip(operand.parts[0].scales.as_ref().map(|it| it.dtype));
    let codes = codes_of(&problem.b);
    let (relative, absolute) = match codes {
        None if problem.is_block_scaled() => (3.0 * rounding(DType::F32), 0.0),
        Some((packing, own)) if problem.compute.promote(own) != problem.compute => {
            let compute = problem.compute;
            // A scale that is subnormal in f16 loses up to 2⁻²⁵, which a code multiplies by less than 2^(bits + 1).
            let subnormal = power_of_two(packing.code.bits() as i32 - 24);
            let meets_f16 = own == DType::F16 || compute == DType::F16;
            (1.01 * (rounding(own) + 2.0 * rounding(compute)), if meets_f16 { subnormal } else { 0.0 })
        }
        _ => return 0.0,
    };
    zip(a, b).map(|(a, b)| a.abs() * (b.abs() * relative + absolute)).sum()
}

/// What one product loses if each factor is truncated or rounded to 10 fraction bits.
fn tf32_error(a: f64, b: f64) -> f64 {
    let loss = |x: f64| if x.to_bits().trailing_zeros() >= 52 - 10 { 0.0 } else { power_of_two(-10) };
    (a * b).abs() * ((1.0 + loss(a)) * (1.0 + loss(b)) - 1.0)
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
    // Each instruction of 32 products also truncates the partial sum, on the way in and on the way out.
    let carried = 2 * a.len().div_ceil(32);
    zip(a, b).map(|(a, b)| (a * b).abs().min(unit)).sum::<f64>() + carried as f64 * unit
}
