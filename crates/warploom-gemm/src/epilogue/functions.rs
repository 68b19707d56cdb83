//! What each function of an expression does to a thread's numbers.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use warploom_core::{Activation, Binary, DType, Fold, Unary};
use warploom_kernel::{Builder, Precision, Type, Value};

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
    let ty = x.ty();
    match function {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Power => x.pow(y),
        Binary::FloorDivide => floor_divide(x, y).0,
        Binary::Remainder => floor_divide(x, y).1,
        // A target's own minimum and maximum drop a NaN.
        Binary::Min if ty.is_float() => (y.lt(x) | y.ne(y)).select(y, x),
        Binary::Max if ty.is_float() => (y.gt(x) | y.ne(y)).select(y, x),
        Binary::Min => x.min(y),
        Binary::Max => x.max(y),
        Binary::Less => x.lt(y).to(ty),
        Binary::LessOrEqual => x.le(y).to(ty),
        Binary::Equal => x.eq(y).to(ty),
        Binary::NotEqual => x.ne(y).to(ty),
    }
}

/// A correctly rounded quotient takes a branch and ten instructions, and a narrow output does not show its last bits.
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

/// The quotient of `x` and `y` rounded down, and the remainder, or zeros for a divisor of zero.
fn floor_divide<'k>(x: Value<'k>, y: Value<'k>) -> (Value<'k>, Value<'k>) {
    let ty = x.ty();
    let is_shift = |divisor: &u64| divisor.is_power_of_two() && divisor.ilog2() < ty.bits() - 1;
    if let Some(divisor) = y.as_constant().filter(is_shift) {
        return (x >> divisor.ilog2(), x & (divisor - 1));
    }
    // Targets leave a division by zero undefined, and that of the least number by -1.
    let divides = y.ne(0);
    if !ty.is_signed() {
        let safe = divides.select(y, 1);
        return (divides.select(x / safe, 0), x % safe);
    }
    let truncated = (divides & y.ne(-1)).select(x / (divides & y.ne(-1)).select(y, 1), x * y);
    let rest = divides.select(x - truncated * y, 0);
    let rounded_up = rest.ne(0) & (rest ^ y).lt(0);
    (rounded_up.select(truncated - 1, truncated), rounded_up.select(rest + y, rest))
}

/// Either `form` of GELU, from `half` of its argument.
pub(super) fn gelu(form: Activation, half: Value<'_>, precision: Precision) -> Value<'_> {
    let odd = if form == Activation::GeluTanh {
        let slope = FRAC_2_PI.sqrt();
        (half * (half * half).mul_add(8.0 * 0.044715 * slope, 2.0 * slope)).tanh(precision)
    } else {
        (half * SQRT_2).erf()
    };
    half.mul_add(odd, half)
}

pub(super) fn activate(activation: Activation, x: Value<'_>, precision: Precision) -> Value<'_> {
    match activation {
        Activation::Relu => (!x.lt(0)).select(x, 0),
        Activation::Gelu | Activation::GeluTanh => gelu(activation, x * 0.5, precision),
        Activation::Silu => x * x.sigmoid(precision),
        Activation::Sigmoid => x.sigmoid(precision),
        Activation::Tanh => x.tanh(precision),
        _ => unreachable!("a graph spells {activation} out"),
    }
}

/// The value that an output of `dtype` would hold for `x`.
pub(super) fn round(dtype: DType, x: Value<'_>) -> Value<'_> {
    // Every value is an f64 already, and a target need not have them.
    if dtype == DType::F64 {
        return x;
    }
    x.builder().unpack(dtype, &x.builder().pack(dtype, &[x]), 1)[0].to(x.ty())
}

/// Combines `x` and `y`, two numbers of a reduction.
pub(crate) fn fold<'k>(how: Fold, x: Value<'k>, y: Value<'k>) -> Value<'k> {
    binary(how.function(), x, y)
}

/// The result of reducing no numbers of type `ty`.
pub(crate) fn identity(k: &Builder, how: Fold, ty: Type) -> Value<'_> {
    match how {
        Fold::Max if ty.is_float() => k.constant(ty, f64::NEG_INFINITY),
        Fold::Max if ty.is_signed() => k.constant(ty, -1_i64 << (ty.bits() - 1)),
        Fold::Min if ty.is_float() => k.constant(ty, f64::INFINITY),
        Fold::Min => k.constant(ty, u64::MAX >> (64 - ty.bits() + u32::from(ty.is_signed()))),
        _ => k.constant(ty, 0),
    }
}
