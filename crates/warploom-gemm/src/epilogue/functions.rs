//! What each function of an expression does to a thread's numbers.

use warploom_core::{Binary, DType, Unary};
use warploom_kernel::{Precision, Type, Value};

use super::index::{floor_divide, less, less_or_equal};

pub(super) fn unary(function: Unary, x: Value<'_>) -> Value<'_> {
    match function {
        Unary::Negate => -x,
        Unary::Abs if x.ty().is_float() => x.abs(),
        Unary::Abs => x.lt(0).select(-x, x),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Erf => x.erf(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
    }
}

pub(super) fn binary<'k>(function: Binary, x: Value<'k>, y: Value<'k>) -> Value<'k> {
    match function {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Power => x.pow(y),
        Binary::FloorDivide => floor_divide(x, y).0,
        Binary::Remainder => floor_divide(x, y).1,
        Binary::Min => x.min_or_nan(y),
        Binary::Max => x.max_or_nan(y),
        _ => compare(function, x, y).expect("the other functions compare").to(x.ty()),
    }
}

/// Whether `function` holds of `x` and `y`, if it is a comparison.
pub(super) fn compare<'k>(function: Binary, x: Value<'k>, y: Value<'k>) -> Option<Value<'k>> {
    match function {
        Binary::Less => Some(less(x, y)),
        Binary::LessOrEqual => Some(less_or_equal(x, y)),
        Binary::Equal => Some(x.eq(y)),
        Binary::NotEqual => Some(x.ne(y)),
        _ => None,
    }
}

/// `x / y`, by a reciprocal if `precision` allows. A correctly rounded quotient takes a branch and ten instructions,
/// and a narrow output does not show its last bits.
pub(super) fn divide<'k>(x: Value<'k>, y: Value<'k>, precision: Precision) -> Value<'k> {
    if precision == Precision::Full {
        return x / y;
    }
    // A reciprocal flushes a subnormal divisor to zero, and also the subnormal result of a huge one.
    let factor = |exponent| x.builder().constant(Type::F32, 2_f64.powi(exponent));
    let scale = y.abs().gt(factor(100)).select(factor(-64), y.abs().lt(factor(-100)).select(factor(64), 1.0));
    if scale.as_constant() == Some(1_f32.to_bits().into()) {
        return x * y.recip();
    }
    x * (y * scale).recip() * scale
}

/// The value that an output of `dtype` would hold for `x`.
pub(super) fn round(dtype: DType, x: Value<'_>) -> Value<'_> {
    // Every value is an f64 already, and a target need not have them.
    if dtype == DType::F64 {
        return x;
    }
    x.builder().unpack(dtype, &x.builder().pack(dtype, &[x]), 1)[0].to(x.ty())
}
