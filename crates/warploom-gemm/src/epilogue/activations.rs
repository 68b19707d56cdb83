//! The activations and their slopes, each in a full-precision form and, where that is slow, a coarse one for narrow
//! outputs.
//!
//! Below zero, GELU and its slope fall off as a Gaussian does, so their logarithms are nearly polynomials. A coarse
//! form takes 2 to the power of such a polynomial in `a = |x|`, which keeps its error relative however small the result
//! is.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

use warploom_core::Activation;
use warploom_kernel::{Precision, Type, Value};

/// Minimax fits to one kind of GELU's negative side, lowest power first.
struct Tail {
    /// `gelu(-a) = -a · 2^value(a)`.
    value: [f64; 5],
    /// `gelu'(-a) = (root - a) · 2^slope(a)`.
    slope: [f64; 5],
    root: f64,
}

/// The fits for the exact GELU. Their relative error is within 1.2e-3 up to `a = 5`.
const ERF: Tail = Tail {
    value: [-1.001_660_8, -1.132_743_8, -0.491_810_35, -0.032_029_4, 0.001_970_841_6],
    slope: [-0.590_173_59, -0.361_335_55, -0.604_996_08, -0.020_409_608, 0.001_429_803_5],
    root: 0.751_791_52,
};

/// The fits for GELU's tanh approximation. Their relative errors are within 1.1e-3 and 1.75e-3 up to `a = 4.5`.
const TANH: Tail = Tail {
    value: [-1.000_889_3, -1.130_252_7, -0.514_966_38, -0.002_803_397_7, -0.007_246_799_1],
    slope: [-0.592_207_01, -0.345_703_62, -0.659_986_5, 0.028_248_615, -0.009_818_943_9],
    root: 0.752_461_42,
};

/// From this size of argument on, every slope is 0 or 1, and every fit's power is zero.
const SATURATED: f64 = 16.0;

/// `activation` of `x`.
pub(super) fn activate(activation: Activation, x: Value<'_>, precision: Precision) -> Value<'_> {
    match (activation, tail(activation, precision)) {
        (_, Some(tail)) => {
            let a = x.abs().min_or_nan(SATURATED);
            (-a).mul_add(power(a, tail.value), x.max(0.0))
        }
        (Activation::Relu, _) => (!x.lt(0)).select(x, 0),
        (Activation::Gelu, _) => (x * 0.5).mul_add((x * FRAC_1_SQRT_2).erf(), x * 0.5),
        (Activation::GeluTanh, _) => x * tanh_distribution(x),
        (Activation::Silu, _) => x * x.sigmoid(Precision::Full),
        (Activation::Sigmoid, _) => x.sigmoid(Precision::Full),
        (Activation::Tanh, _) => x.tanh(precision),
        _ => unreachable!("a graph spells {activation} out"),
    }
}

/// The derivative of `activation` at `x`.
pub(super) fn slope(activation: Activation, x: Value<'_>, precision: Precision) -> Value<'_> {
    match (activation, tail(activation, precision)) {
        (_, Some(tail)) => {
            // Above zero the slope is one less that at `-x`. A fit that ends by falling needs no limit.
            let a = if tail.slope[4] < 0.0 { x.abs() } else { x.abs().min(SATURATED) };
            let step = x.gt(0.0).to(Type::F32);
            step.mul_add(-2.0 * tail.root, x + tail.root).mul_add(power(a, tail.slope), step)
        }
        (Activation::Gelu, _) => {
            let density = (x * x * -0.5).exp() * (FRAC_2_PI.sqrt() / 2.0);
            x.mul_add(density, (x * FRAC_1_SQRT_2).erf().mul_add(0.5, 0.5))
        }
        (Activation::GeluTanh, _) => {
            let (x, [linear, cubic]) = (x.min_or_nan(SATURATED).max_or_nan(-SATURATED), tanh_terms());
            let share = tanh_distribution(x);
            (x * (x * x).mul_add(3.0 * cubic, linear)).mul_add((-share).mul_add(share, share), share)
        }
        (Activation::Silu, _) => {
            // A gradient usually needs SiLU itself too, which shares all but the last two steps.
            let share = x.sigmoid(Precision::Full);
            (x * share).mul_add(-share + 1.0, share)
        }
        (Activation::Sigmoid, _) => {
            let small = (-x.abs()).exp();
            let share = (small + 1.0).recip();
            small * share * share
        }
        _ => unreachable!("a graph spells the slope of {activation} out"),
    }
}

/// The fits that make the coarse form of `activation`, if it has them and `precision` allows it.
fn tail(activation: Activation, precision: Precision) -> Option<&'static Tail> {
    match (activation, precision) {
        (Activation::Gelu, Precision::Coarse) => Some(&ERF),
        (Activation::GeluTanh, Precision::Coarse) => Some(&TANH),
        _ => None,
    }
}

/// 2 to the power of the polynomial in `a` with `terms`.
fn power(a: Value<'_>, [terms @ .., highest]: [f64; 5]) -> Value<'_> {
    terms
        .into_iter()
        .rev()
        .fold(a.builder().constant(Type::F32, highest), |sum, term| a.mul_add(sum, term))
        .exp2()
}

/// The factors of `x` and `x³` in the argument of the sigmoid that GELU's tanh approximation amounts to.
fn tanh_terms() -> [f64; 2] {
    [1.0, 0.044715].map(|factor| 2.0 * FRAC_2_PI.sqrt() * factor)
}

/// `gelu_tanh(x) / x`.
fn tanh_distribution(x: Value<'_>) -> Value<'_> {
    let [linear, cubic] = tanh_terms();
    let scaled = |factor: f64| x * (x * x).mul_add(factor * cubic, factor * linear);
    (if x.ty() == Type::F32 { scaled(-LOG2_E).exp2() } else { scaled(-1.0).exp() } + 1.0).recip()
}
