//! Functions of floats, without branches or library calls, so that loops over them vectorise.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::number::Number;

pub(crate) trait Float:
    Number
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const FRACTION_BITS: u32;
    const EXPONENT_BIAS: u32;
    /// How many terms of its series give `exp(r) - 1` to the last bit, for `|r| ≤ ln 2 / 2`.
    const EXP_TERMS: usize;
    /// `(x + 4) exp(x²/2) Φ(-x)` as a polynomial in `(x - 4) / (x + 4)`, highest power first, interpolated at
    /// the Chebyshev points.
    const NORMAL_TAIL: &[f64];

    /// The number whose exponent field is the low bits of this one.
    fn low_bits_as_exponent(self) -> Self;
}

impl Float for f32 {
    const FRACTION_BITS: u32 = 23;
    const EXPONENT_BIAS: u32 = 127;
    const EXP_TERMS: usize = 7;
    const NORMAL_TAIL: &[f64] = &[
        -1.62616316e-4,
        1.29340123e-4,
        1.57575208e-3,
        -3.47619646e-3,
        -7.52125553e-3,
        6.03953134e-2,
        -0.186524184,
        0.387137559,
        -0.607896596,
        0.755285127,
    ];

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::from_bits(self.to_bits() << Self::FRACTION_BITS)
    }
}

impl Float for f64 {
    const FRACTION_BITS: u32 = 52;
    const EXPONENT_BIAS: u32 = 1023;
    const EXP_TERMS: usize = 13;
    const NORMAL_TAIL: &[f64] = &[
        6.217395078909852e-09,
        1.3106913086605072e-08,
        -5.4032965684329284e-08,
        -1.482790112196272e-07,
        2.2968739193729614e-07,
        1.0102147550242708e-06,
        -5.942479654395803e-07,
        -5.910616435543409e-06,
        6.973950566106094e-07,
        3.513997119097124e-05,
        -1.9015195484718013e-06,
        -0.0002310935344142271,
        0.00013334284648050589,
        0.0016308182142289592,
        -0.00347969218248778,
        -0.007540188944020115,
        0.06039657487910354,
        -0.1865218579606064,
        0.38713740074250236,
        -0.6078966419718805,
        0.7552851304157504,
    ];

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::from_bits(self.to_bits() << Self::FRACTION_BITS)
    }
}

/// Unlike `max`, this keeps a NaN.
#[inline(always)]
pub(crate) fn at_least<T: Float>(x: T, limit: f64) -> T {
    if x < T::from_f64(limit) { T::from_f64(limit) } else { x }
}

#[inline(always)]
fn at_most<T: Float>(x: T, limit: f64) -> T {
    if x > T::from_f64(limit) { T::from_f64(limit) } else { x }
}

/// A power of two and a small `rest` such that `exp(x) = power * (1 + rest)`.
#[inline(always)]
fn split_exp<T: Float>(x: T) -> (T, T) {
    // Few enough bits that its product with any exponent is exact.
    const LN_2_HIGH: f64 = 355.0 / 512.0;
    const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;
    let (number, bias) = (T::from_f64, f64::from(T::EXPONENT_BIAS));
    // At these limits the power is 0 and infinity.
    let x = at_most(at_least(x, -bias * LN_2), (bias + 1.0) * LN_2);
    // Adding this rounds to an integer, and leaves it biased in the low bits.
    let shifter = number((3_u64 << (T::FRACTION_BITS - 1)) as f64 + bias);
    let shifted = x * number(LOG2_E) + shifter;
    let exponent = shifted - shifter;
    let reduced = x - exponent * number(LN_2_HIGH) - exponent * number(LN_2_LOW);
    let mut rest = T::default();
    for &coefficient in INVERSE_FACTORIALS[1..=T::EXP_TERMS].iter().rev() {
        rest = (rest + number(coefficient)) * reduced;
    }
    (shifted.low_bits_as_exponent(), rest)
}

const INVERSE_FACTORIALS: [f64; 14] = {
    let (mut table, mut n) = ([1.0; 14], 1);
    while n < table.len() {
        table[n] = table[n - 1] / n as f64;
        n += 1;
    }
    table
};

/// Overflows and underflows a little early.
#[inline(always)]
fn exp<T: Float>(x: T) -> T {
    let (power, rest) = split_exp(x);
    power * (T::from_f64(1.0) + rest)
}

#[inline(always)]
pub(crate) fn full_range_exp<T: Float>(x: T) -> T {
    let root = exp(x * T::from_f64(0.5));
    root * root
}

#[inline(always)]
pub(crate) fn gelu_tanh<T: Float>(x: T) -> T {
    let scale = 2.0 * FRAC_2_PI.sqrt();
    x * sigmoid(x * (T::from_f64(scale) + T::from_f64(scale * 0.044715) * x * x))
}

#[inline(always)]
pub(crate) fn gelu_slope<T: Float>(x: T) -> T {
    normal_distribution(x) + x * exp(T::from_f64(-0.5) * x * x) * T::from_f64(FRAC_2_PI.sqrt() / 2.0)
}

#[inline(always)]
pub(crate) fn gelu_tanh_slope<T: Float>(x: T) -> T {
    // The slope is 0 or 1 long before this, and further out the square would overflow.
    let (x, scale) = (at_most(at_least(x, -100.0), 100.0), 2.0 * FRAC_2_PI.sqrt());
    let (linear, cubic) = (T::from_f64(scale), T::from_f64(scale * 0.044715) * x * x);
    let inner = x * (linear + cubic);
    sigmoid(inner) + x * sigmoid_slope(inner) * (linear + T::from_f64(3.0) * cubic)
}

#[inline(always)]
pub(crate) fn sigmoid_slope<T: Float>(x: T) -> T {
    let small = exp(if x > T::default() { -x } else { x });
    small / ((T::from_f64(1.0) + small) * (T::from_f64(1.0) + small))
}

#[inline(always)]
pub(crate) fn erf<T: Float>(x: T) -> T {
    let (number, square) = (T::from_f64, x * x);
    // Near zero the closed form cancels, and the series is short.
    let series =
        number(1.0) + square * (number(-1.0 / 3.0) + square * (number(0.1) - square * number(1.0 / 42.0)));
    let closed = number(2.0) * normal_distribution(x * number(SQRT_2)) - number(1.0);
    if square < number(1e-3) { x * number(FRAC_2_SQRT_PI) * series } else { closed }
}

#[inline(always)]
pub(crate) fn sigmoid<T: Float>(x: T) -> T {
    T::from_f64(1.0) / (T::from_f64(1.0) + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh<T: Float>(x: T) -> T {
    // Beyond 20 the result is 1 in either type. Forming `exp(2x) - 1` directly keeps small results accurate.
    let (power, rest) = split_exp(at_most(x + x, 40.0));
    let grown = power * rest + (power - T::from_f64(1.0));
    grown / (grown + T::from_f64(2.0))
}

/// Φ(x), the probability that a standard normal is below `x`.
#[inline(always)]
pub(crate) fn normal_distribution<T: Float>(x: T) -> T {
    let (number, negative) = (T::from_f64, x < T::default());
    let inverse = number(1.0) / (number(4.0) + if negative { -x } else { x });
    let variable = number(1.0) - number(8.0) * inverse;
    let mut polynomial = T::default();
    for &coefficient in T::NORMAL_TAIL {
        polynomial = polynomial * variable + number(coefficient);
    }
    let tail = polynomial * inverse * exp(number(-0.5) * x * x);
    if negative { tail } else { number(1.0) - tail }
}
