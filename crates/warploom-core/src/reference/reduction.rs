//! A reduction's value so far, and how far a back end's may lie from it in any order.

use super::functions::accuracy;
use super::{Interval, Value, graph};
use crate::element::{self, power_of_two};
use crate::{DType, Fold, Scalar};

#[derive(Clone, Copy)]
pub(super) struct Folded {
    value: Value,
    pub count: u64,
    /// No partial sum is larger.
    magnitude: f64,
}

impl Folded {
    pub(super) fn of(value: Value) -> Self {
        let magnitude = if let Value::Within(x) = value { x.low.abs().max(x.high.abs()) } else { 0.0 };
        Self { value, count: 1, magnitude }
    }

    pub(super) fn join(self, other: Self, fold: Fold, dtype: DType) -> Self {
        // The back end's own roundings are allowed for at the end, since their order is its own.
        let dtype = if dtype.is_float() { DType::F64 } else { dtype };
        let value = match (fold.function(), self.value, other.value) {
            (Some(function), x, y) => graph::binary(dtype, function, x, y),
            (None, Value::Within(x), Value::Within(y)) => Value::Within(x.combine(y, add_exponentials)),
            _ => unreachable!("logsumexp makes the epilogue run in floats"),
        };
        Self { value, count: self.count + other.count, magnitude: self.magnitude + other.magnitude }
    }

    pub(super) fn finish(self, fold: Fold, dtype: DType) -> Value {
        let (step, largest) = match dtype {
            DType::F64 => (power_of_two(-53), f64::MAX),
            _ => (power_of_two(-24), f32::MAX.into()),
        };
        match (self.value, fold) {
            (Value::Exact(x), Fold::AbsMax) => Value::Exact(x.max(0)),
            (Value::Within(x), Fold::Sum) if self.magnitude > largest => {
                Value::Within(Interval::unbounded(x.want))
            }
            (Value::Within(x), Fold::Sum) => {
                Value::Within(x.widen(self.count as f64 * step * self.magnitude))
            }
            (Value::Within(x), Fold::LogSumExp) => {
                // Each partial result is a logarithm, which is rounded and raised again.
                let size = if x.is_unbounded() { 0.0 } else { x.want.abs() };
                let (count, own) = (self.count as f64, 4.0 * accuracy(dtype));
                Value::Within(
                    x.widen((1.0 + count.ln()) * own + 2.0 * count * step * (1.0 + size)).rounded(dtype),
                )
            }
            (value, _) => value,
        }
    }
}

/// `log(exp(x) + exp(y))`.
fn add_exponentials(x: f64, y: f64) -> f64 {
    if x == y { x + std::f64::consts::LN_2 } else { x.max(y) + (-(x - y).abs()).exp().ln_1p() }
}

/// The reduction of no numbers of `dtype`.
pub(super) fn identity(fold: Fold, dtype: DType) -> Value {
    let number = match fold {
        Fold::Sum | Fold::AbsMax => 0.0,
        Fold::Max | Fold::LogSumExp => f64::NEG_INFINITY,
        Fold::Min => f64::INFINITY,
    };
    match element::round(dtype, Scalar::Float(number)) {
        Scalar::Integer(integer) => Value::Exact(integer),
        Scalar::Float(float) => Value::Within(Interval::exact(float)),
    }
}
