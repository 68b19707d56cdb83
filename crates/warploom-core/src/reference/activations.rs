//! Each activation and its slope, over the whole of its argument's interval and with its own error allowed for.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2, TAU};

use super::Interval;
use super::functions::accuracy;
use crate::coarse::{COARSE_ERROR, COARSE_FLOOR};
use crate::{Activation, DType};

/// The factor of `x³` in GELU's tanh approximation.
const CUBIC: f64 = 0.044715;

/// The range of `activation` over `x` in `dtype`. `is_coarse` is whether it may take its coarse form.
pub(super) fn activate(dtype: DType, activation: Activation, x: Interval, is_coarse: bool) -> Interval {
    let reach = x.low.abs().max(x.high.abs());
    // Where the function is least, and by how much it multiplies an error in its inner tanh or erf.
    let (trough, gain) = match activation {
        Activation::Relu => (0.0, 0.0),
        Activation::Gelu => (-0.751_791_524_693_564_5, reach / 2.0),
        Activation::GeluTanh => (-0.752_461_422_071_016_3, reach / 2.0),
        Activation::Silu => (-1.278_464_542_761_074, reach / 2.0),
        Activation::Sigmoid => (0.0, 0.5),
        Activation::Tanh => (0.0, 1.0),
        Activation::Swiglu | Activation::Geglu => unreachable!("a graph spells these out"),
    };
    let range = over(x, [trough; 2], |x| exact(activation, x));
    // The formula makes NaN of minus infinity, and a coarse form zero.
    if is_coarse && range.want.is_nan() && !x.want.is_nan() {
        return Interval::unbounded(range.want);
    }
    coarsened(range, is_coarse).widen(gain * accuracy(dtype)).rounded(dtype)
}

/// The range of the slope of `activation` over `x` in `dtype`. `is_coarse` is whether it may take its coarse form.
pub(super) fn slope(dtype: DType, activation: Activation, x: Interval, is_coarse: bool) -> Interval {
    // The slope is greatest here, and least as far below zero.
    let peak = match activation {
        Activation::Gelu => SQRT_2,
        Activation::GeluTanh => 1.418_504_008_790_828,
        Activation::Silu => 2.399_357_280_515_467_5,
        _ => 0.0,
    };
    let range = over(x, [-peak, peak], |x| exact_slope(activation, x));
    // These formulas multiply an infinite argument by zero.
    if activation != Activation::Sigmoid && (x.low.is_infinite() || x.high.is_infinite()) {
        return Interval::unbounded(range.want);
    }
    coarsened(range, is_coarse).widen(2.0 * accuracy(dtype)).rounded(dtype)
}

/// The range over `x` of a `function` that turns only at `turns`.
fn over(x: Interval, turns: [f64; 2], function: impl Fn(f64) -> f64) -> Interval {
    if x.want.is_nan() {
        return x;
    }
    if x.is_unbounded() {
        return Interval::unbounded(function(x.want));
    }
    let [first, second] = turns.map(|turn| x.low.max(turn).min(x.high));
    Interval::spanning(function(x.want), [x.low, x.high, first, second].map(function))
}

fn coarsened(range: Interval, is_coarse: bool) -> Interval {
    if is_coarse { range.scale(COARSE_ERROR).widen(COARSE_FLOOR) } else { range }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn exact(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + CUBIC * x.powi(3))).tanh()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => sigmoid(x),
        Activation::Tanh => x.tanh(),
        Activation::Swiglu | Activation::Geglu => unreachable!("a graph spells these out"),
    }
}

fn exact_slope(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Gelu => libm::erfc(-x * FRAC_1_SQRT_2) / 2.0 + x * (-x * x / 2.0).exp() / TAU.sqrt(),
        Activation::GeluTanh => {
            // The slope is 0 or 1 long before this, and further out the square would overflow.
            let x = x.clamp(-100.0, 100.0);
            let tanh = (FRAC_2_PI.sqrt() * (x + CUBIC * x.powi(3))).tanh();
            (1.0 + tanh + x * (1.0 - tanh * tanh) * FRAC_2_PI.sqrt() * (1.0 + 3.0 * CUBIC * x * x)) / 2.0
        }
        Activation::Silu => sigmoid(x) * (1.0 + x * sigmoid(-x)),
        Activation::Sigmoid => sigmoid(x) * sigmoid(-x),
        _ => unreachable!("a graph spells the slope of {activation} out"),
    }
}
