//! Each node of the epilogue as a plain loop over a block, for floats and for integers.

use warploom_core::{Activation, Binary, Unary};

use crate::functions::{self, Float};
use crate::number::Number;
use crate::simd::MAX_LANES;

/// What the epilogue does with a type. The slices all have one length.
pub(crate) trait Arithmetic: Number + PartialOrd {
    /// Where a search for the largest starts.
    const LEAST: Self;
    /// Where a search for the smallest starts.
    const GREATEST: Self;

    fn unary(function: Unary, x: &[Self], result: &mut [Self]);
    /// Subtracts, divides or takes powers. The other functions of two numbers are the same for every type.
    fn typed_binary(function: Binary, x: &[Self], y: &[Self], result: &mut [Self]);
    fn activate(activation: Activation, x: &[Self], result: &mut [Self]);

    fn slope(activation: Activation, _: &[Self], _: &mut [Self]) {
        unreachable!("the slope of {activation} makes the epilogue run in floats")
    }

    /// The logarithm of the sum of the exponentials of `values`.
    fn log_sum_exp(_values: &[Self]) -> Self {
        unreachable!("logsumexp makes the epilogue run in floats")
    }

    /// The larger, or NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }

    /// The smaller, or NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

/// Sets each result to an expression of the inputs' elements. A closure might not be inlined.
macro_rules! map {
    ($result:ident = |$x:ident| $value:expr) => {
        for (result, &$x) in $result.iter_mut().zip($x) {
            *result = $value;
        }
    };
    ($result:ident = |$x:ident, $y:ident| $value:expr) => {
        for (result, (&$x, &$y)) in $result.iter_mut().zip($x.iter().zip($y)) {
            *result = $value;
        }
    };
}

#[inline(always)]
pub(crate) fn binary<T: Arithmetic>(function: Binary, x: &[T], y: &[T], result: &mut [T]) {
    let (no, yes) = (T::default(), T::from_i64(1));
    match function {
        Binary::Add => map!(result = |x, y| x.plus(y)),
        Binary::Multiply => map!(result = |x, y| x.times(y)),
        Binary::Min => map!(result = |x, y| x.smaller(y)),
        Binary::Max => map!(result = |x, y| x.larger(y)),
        Binary::Less => map!(result = |x, y| if x < y { yes } else { no }),
        Binary::LessOrEqual => map!(result = |x, y| if x <= y { yes } else { no }),
        Binary::Equal => map!(result = |x, y| if x == y { yes } else { no }),
        Binary::NotEqual => map!(result = |x, y| if x != y { yes } else { no }),
        Binary::Subtract | Binary::Divide | Binary::Power | Binary::FloorDivide | Binary::Remainder => {
            T::typed_binary(function, x, y, result)
        }
    }
}

#[inline(always)]
pub(crate) fn select<T: Arithmetic>([condition, x, y]: [&[T]; 3], result: &mut [T]) {
    for ((result, &condition), (&x, &y)) in result.iter_mut().zip(condition).zip(x.iter().zip(y)) {
        *result = if condition != T::default() { x } else { y };
    }
}

#[inline(always)]
fn activate_floats<T: Float>(activation: Activation, x: &[T], result: &mut [T]) {
    match activation {
        Activation::Relu => map!(result = |x| functions::at_least(x, 0.0)),
        Activation::Gelu => map!(result = |x| x * functions::normal_distribution(x)),
        Activation::GeluTanh => map!(result = |x| functions::gelu_tanh(x)),
        Activation::Silu => map!(result = |x| x * functions::sigmoid(x)),
        Activation::Sigmoid => map!(result = |x| functions::sigmoid(x)),
        Activation::Tanh => map!(result = |x| functions::tanh(x)),
        _ => unreachable!("a graph spells the gated activations out"),
    }
}

#[inline(always)]
fn slope_of_floats<T: Float>(activation: Activation, x: &[T], result: &mut [T]) {
    match activation {
        Activation::Gelu => map!(result = |x| functions::gelu_slope(x)),
        Activation::GeluTanh => map!(result = |x| functions::gelu_tanh_slope(x)),
        Activation::Silu => map!(result = |x| functions::sigmoid(x) + x * functions::sigmoid_slope(x)),
        Activation::Sigmoid => map!(result = |x| functions::sigmoid_slope(x)),
        _ => unreachable!("a graph spells the slope of {activation} out"),
    }
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Arithmetic for $type {
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;

            #[inline(always)]
            fn unary(function: Unary, x: &[Self], result: &mut [Self]) {
                match function {
                    Unary::Negate => map!(result = |x| -x),
                    Unary::Abs => map!(result = |x| x.abs()),
                    Unary::Exp => map!(result = |x| functions::full_range_exp(x)),
                    Unary::Log => map!(result = |x| x.ln()),
                    Unary::Sqrt => map!(result = |x| x.sqrt()),
                    Unary::Erf => map!(result = |x| functions::erf(x)),
                    Unary::Sin => map!(result = |x| x.sin()),
                    Unary::Cos => map!(result = |x| x.cos()),
                }
            }

            #[inline(always)]
            fn typed_binary(function: Binary, x: &[Self], y: &[Self], result: &mut [Self]) {
                match function {
                    Binary::Subtract => map!(result = |x, y| x - y),
                    Binary::Divide => map!(result = |x, y| x / y),
                    Binary::Power => map!(result = |x, y| x.powf(y)),
                    _ => unreachable!("only integers have {function:?}"),
                }
            }

            #[inline(always)]
            fn activate(activation: Activation, x: &[Self], result: &mut [Self]) {
                activate_floats(activation, x, result);
            }

            #[inline(always)]
            fn slope(activation: Activation, x: &[Self], result: &mut [Self]) {
                slope_of_floats(activation, x, result);
            }

            #[inline(always)]
            fn log_sum_exp(values: &[Self]) -> Self {
                // A finite shift keeps an infinity from meeting itself.
                let shift = values.iter().copied().fold(Self::MIN, Self::max).min(Self::MAX);
                let mut lanes = [0.0; MAX_LANES];
                for values in values.chunks(MAX_LANES) {
                    for (lane, value) in lanes.iter_mut().zip(values) {
                        *lane += functions::full_range_exp(value - shift);
                    }
                }
                shift + lanes.iter().sum::<Self>().ln()
            }
        }
    )+};
}
floats!(f32, f64);

/// The quotient rounded down, and what it leaves.
fn floor_divide(x: i64, y: i64) -> (i64, i64) {
    if y == 0 {
        return (0, 0);
    }
    let (quotient, remainder) = (x.wrapping_div(y), x.wrapping_rem(y));
    if remainder != 0 && (remainder < 0) != (y < 0) {
        (quotient - 1, remainder + y)
    } else {
        (quotient, remainder)
    }
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Arithmetic for $type {
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;

            #[inline(always)]
            fn unary(function: Unary, x: &[Self], result: &mut [Self]) {
                match function {
                    Unary::Negate => map!(result = |x| x.wrapping_neg()),
                    Unary::Abs => map!(result = |x| if x > 0 || Self::MIN == 0 { x } else { x.wrapping_neg() }),
                    _ => unreachable!("{function:?} makes the epilogue run in floats"),
                }
            }

            #[inline(always)]
            fn typed_binary(function: Binary, x: &[Self], y: &[Self], result: &mut [Self]) {
                match function {
                    Binary::Subtract => map!(result = |x, y| x.wrapping_sub(y)),
                    Binary::FloorDivide => map!(result = |x, y| floor_divide(x.into(), y.into()).0 as Self),
                    Binary::Remainder => map!(result = |x, y| floor_divide(x.into(), y.into()).1 as Self),
                    _ => unreachable!("{function:?} makes the epilogue run in floats"),
                }
            }

            #[inline(always)]
            fn activate(activation: Activation, x: &[Self], result: &mut [Self]) {
                assert_eq!(activation, Activation::Relu, "any other activation makes the epilogue run in floats");
                map!(result = |x| x.max(0));
            }
        }
    )+};
}
integers!(i32, u32, i64);
