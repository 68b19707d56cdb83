//! Numbers that are bound at each launch.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::DType;

/// The value of a run-time scalar such as alpha. Only its variant is part of a problem. Two are equal if their
/// variants and their bits are.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// Leaves an integer epilogue in integers.
    Integer(i64),
    /// Makes an integer epilogue run in f32.
    Float(f64),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => fmt::Debug::fmt(value, f),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Scalar {
    /// Whether it is an integer, and its bits.
    fn key(self) -> (bool, u64) {
        match self {
            Self::Integer(value) => (true, value.cast_unsigned()),
            Self::Float(value) => (false, value.to_bits()),
        }
    }

    /// The nearest f64.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The bits of this scalar in an epilogue that runs in `dtype`. Integers wrap.
    pub fn bits(self, dtype: DType) -> u64 {
        let (integer, float) = match self {
            Self::Integer(value) => (value, value as f64),
            Self::Float(value) => (value as i64, value),
        };
        match dtype.sum_type() {
            DType::F64 => float.to_bits(),
            DType::F32 => (float as f32).to_bits().into(),
            DType::I64 => integer as u64,
            _ => (integer as u32).into(),
        }
    }
}
