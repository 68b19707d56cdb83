//! Each function of floats, over the whole of its arguments' intervals and with its own error allowed for.

use super::Interval;
use crate::element::{self, Limits};
use crate::{Binary, DType, Scalar, Unary};

/// How far a function may err.
pub(super) fn accuracy(dtype: DType) -> f64 {
    if dtype == DType::F64 { 2e-13 } else { 2e-6 }
}

/// One unit in the last place of 1, and the size below which `exp` and `pow` may give zero.
fn resolution(dtype: DType) -> (f64, f64) {
    let limits = Limits::of(dtype);
    (limits.epsilon(), limits.smallest_normal)
}

pub(super) fn unary(dtype: DType, function: Unary, x: Interval) -> Interval {
    let ((unit, tiny), accuracy) = (resolution(dtype), accuracy(dtype));
    match function {
        Unary::Negate => x.map(|x| -x),
        Unary::Abs if x.holds_zero() && !x.is_unbounded() => Interval { low: 0.0, ..x.map(f64::abs) },
        Unary::Abs => x.map(f64::abs),
        // The argument is first scaled to base 2, which rounds.
        Unary::Exp => x.scale(2.0 * unit).map(libm::exp).scale(accuracy).flushed(tiny),
        Unary::Log => x.map(libm::log).scale(accuracy).widen(accuracy),
        Unary::Sqrt => x.map(f64::sqrt).scale(4.0 * unit),
        Unary::Erf => x.map(libm::erf).widen(accuracy),
        Unary::Sin => wave(x, libm::sin).widen(accuracy),
        Unary::Cos => wave(x, libm::cos).widen(accuracy),
    }
    .rounded(dtype)
}

/// The range over `x` of `function`, a sine or a cosine, whose slope is at most 1.
fn wave(x: Interval, function: fn(f64) -> f64) -> Interval {
    let want = function(x.want);
    if !(x.low.is_finite() && x.high.is_finite()) {
        return if x.low < x.high { Interval::unbounded(want) } else { Interval::exact(want) };
    }
    let reach = (x.want - x.low).max(x.high - x.want);
    Interval { want, low: (want - reach).max(-1.0), high: (want + reach).min(1.0) }
}

/// The range of `x` to the power of `y` in `dtype`.
fn power(dtype: DType, x: Interval, y: Interval) -> Interval {
    let corners @ Interval { want, .. } = x.combine(y, libm::pow);
    // A negative number has powers only at whole exponents, and the sign of a zero is not kept track of.
    if corners.is_unbounded() || (x.low < 0.0 && y.low < y.high) || (x.holds_zero() && y.low < 0.0) {
        return Interval::unbounded(want);
    }
    let at_zero = if x.holds_zero() { libm::pow(0.0, y.high) } else { want };
    let Interval { low, high, .. } = Interval::spanning(want, [corners.low, corners.high, at_zero]);
    let error = |end: f64| match end.is_finite() && end != 0.0 {
        true => end.abs() * accuracy(dtype) * (1.0 + end.abs().ln().abs()),
        false => 0.0,
    };
    Interval { want, low: low - error(low), high: high + error(high) }
        .flushed(resolution(dtype).1)
        .rounded(dtype)
}

pub(super) fn binary(dtype: DType, function: Binary, x: Interval, y: Interval) -> Interval {
    let limits = Limits::of(dtype);
    let unless_nan = |pick: fn(f64, f64) -> f64| {
        x.combine(y, |x, y| if x.is_nan() || y.is_nan() { f64::NAN } else { pick(x, y) })
    };
    let test = |holds: fn(&f64, &f64) -> bool| x.combine(y, |x, y| holds(&x, &y).into());
    let truth = |value: Interval| {
        if value.is_unbounded() { Interval { low: 0.0, high: 1.0, ..value } } else { value }
    };
    let may_meet = x.low <= y.high && y.low <= x.high;
    match function {
        Binary::Add => x.combine(y, |x, y| x + y).rounded(dtype),
        Binary::Subtract => x.combine(y, |x, y| x - y).rounded(dtype),
        Binary::Multiply => x.combine(y, |x, y| x * y).rounded(dtype),
        // The sign of a zero is not kept track of.
        Binary::Divide if y.holds_zero() => Interval::unbounded(x.want / y.want),
        Binary::Divide => x.combine(y, |x, y| x / y).scale(4.0 * limits.epsilon()).rounded(dtype),
        Binary::Power => power(dtype, x, y),
        Binary::Min => unless_nan(f64::min),
        Binary::Max => unless_nan(f64::max),
        Binary::Less => truth(test(f64::lt)),
        Binary::LessOrEqual => truth(test(f64::le)),
        Binary::Equal if may_meet => Interval { high: 1.0, ..truth(test(f64::eq)) },
        Binary::Equal => truth(test(f64::eq)),
        Binary::NotEqual if may_meet => Interval { low: 0.0, ..truth(test(f64::ne)) },
        Binary::NotEqual => truth(test(f64::ne)),
        Binary::FloorDivide | Binary::Remainder => unreachable!("only integers are divided so"),
    }
}

pub(super) fn select(condition: Interval, then: Interval, otherwise: Interval) -> Interval {
    let want = if condition.want == 0.0 { otherwise.want } else { then.want };
    if !condition.holds_zero() {
        then
    } else if condition.low == condition.high {
        otherwise
    } else if then.is_unbounded() || otherwise.is_unbounded() {
        Interval::unbounded(want)
    } else {
        Interval::spanning(want, [then.low, then.high, otherwise.low, otherwise.high])
    }
}

pub(super) fn round(dtype: DType, to: DType, x: Interval) -> Interval {
    x.map(|x| element::round(to, Scalar::Float(x)).to_f64()).rounded(dtype)
}
