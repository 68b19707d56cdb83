//! The types in which sums and epilogues are computed.

use bytemuck::Pod;
use warploom_core::{DType, Scalar};

/// Conversions into a number are those of `as`, and integer arithmetic wraps.
pub(crate) trait Number: Pod + Default + Send + Sync {
    const DTYPE: DType;

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to_scalar(self) -> Scalar;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    fn from_scalar(value: Scalar) -> Self {
        match value {
            Scalar::Integer(value) => Self::from_i64(value),
            Scalar::Float(value) => Self::from_f64(value),
        }
    }
}

macro_rules! number {
    ($type:ty, $dtype:ident, $scalar:ident, $plus:path, $times:path) => {
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value as Self
            }

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::$scalar(self.into())
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    };
}

number!(f32, F32, Float, std::ops::Add::add, std::ops::Mul::mul);
number!(f64, F64, Float, std::ops::Add::add, std::ops::Mul::mul);
number!(i32, I32, Integer, i32::wrapping_add, i32::wrapping_mul);
number!(u32, U32, Integer, u32::wrapping_add, u32::wrapping_mul);
number!(i64, I64, Integer, i64::wrapping_add, i64::wrapping_mul);
