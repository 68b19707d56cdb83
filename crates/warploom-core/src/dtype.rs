//! Element types and the rules that relate them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, error};

/// The type of a matrix's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE double precision.
    F64,
    /// IEEE single precision.
    F32,
    /// Stored as [`F32`](Self::F32), but a product may keep only 10 bits of each fraction.
    TF32,
    /// IEEE half precision.
    F16,
    /// bfloat16: the upper half of an f32.
    BF16,
    /// 8-bit float with 4 exponent bits, no infinities and a largest value of 448 (`float8_e4m3fn`).
    E4M3,
    /// 8-bit float with 5 exponent bits and a largest finite value of 57344.
    E5M2,
    /// Signed byte.
    I8,
    /// Unsigned byte.
    U8,
    /// Signed 32-bit integer.
    I32,
    /// Unsigned 32-bit integer.
    U32,
    /// Signed 64-bit integer. Products of this type run only on the CPU.
    I64,
}

use DType::*;

impl DType {
    /// Every type.
    pub const ALL: &[DType] = &[F64, F32, TF32, F16, BF16, E4M3, E5M2, I8, U8, I32, U32, I64];

    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> u32 {
        match self {
            F64 | I64 => 8,
            F32 | TF32 | I32 | U32 => 4,
            F16 | BF16 => 2,
            E4M3 | E5M2 | I8 | U8 => 1,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, F64 | F32 | TF32 | F16 | BF16 | E4M3 | E5M2)
    }

    /// The type in which products of this type are summed.
    #[inline]
    pub const fn sum_type(self) -> DType {
        match self {
            F64 => F64,
            F32 | TF32 | F16 | BF16 | E4M3 | E5M2 => F32,
            I8 | I32 => I32,
            U8 | U32 => U32,
            I64 => I64,
        }
    }

    /// The type of a product's output, unless another is asked for.
    pub const fn output_type(self) -> DType {
        match self {
            F16 => F16,
            BF16 | E4M3 | E5M2 => BF16,
            F64 | F32 | TF32 | I8 | U8 | I32 | U32 | I64 => self.sum_type(),
        }
    }

    /// The smallest type that holds every value of both. As in NumPy, i64 with a float gives f64.
    pub fn promote(self, other: DType) -> DType {
        let by_size = [self, other, F16, BF16, I32, U32, F32, I64, F64];
        let integers = !self.is_float() && !other.is_float();
        let holds_both = |wide: &DType| wide.is_float() != integers && wide.holds(self) && wide.holds(other);
        by_size.into_iter().find(holds_both).unwrap_or(F64)
    }

    /// Whether every value of `narrow` is a value of this type.
    fn holds(self, narrow: DType) -> bool {
        self == narrow
            || match self {
                F64 => narrow != I64,
                F32 => matches!(narrow, TF32 | F16 | BF16 | E4M3 | E5M2 | I8 | U8),
                TF32 => matches!(narrow, F16 | BF16 | E4M3 | E5M2 | I8 | U8),
                F16 | BF16 => matches!(narrow, E4M3 | E5M2 | I8 | U8),
                I64 => !narrow.is_float(),
                I32 => matches!(narrow, I8 | U8),
                U32 => narrow == U8,
                E4M3 | E5M2 | I8 | U8 => false,
            }
    }

    /// The type's name, then its aliases.
    const fn names(self) -> &'static [&'static str] {
        match self {
            F64 => &["f64", "float64", "fp64", "double"],
            F32 => &["f32", "float32", "fp32", "float", "single"],
            TF32 => &["tf32", "tfloat32", "tensorfloat32"],
            F16 => &["f16", "float16", "fp16", "half"],
            BF16 => &["bf16", "bfloat16"],
            E4M3 => &["e4m3", "e4m3fn", "float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "f8_e4m3"],
            E5M2 => &["e5m2", "float8_e5m2", "fp8_e5m2", "f8_e5m2"],
            I8 => &["i8", "int8", "s8"],
            U8 => &["u8", "uint8"],
            I32 => &["i32", "int32", "s32"],
            U32 => &["u32", "uint32"],
            I64 => &["i64", "int64", "s64", "long"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // A module's name may come first, as in `torch.bfloat16`.
        let wanted = text.rsplit_once('.').map_or(text, |(_, name)| name).trim();
        let named = |dtype: &&DType| dtype.names().iter().any(|name| name.eq_ignore_ascii_case(wanted));
        Self::ALL.iter().find(named).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(DType::to_string).collect();
            error!(Invalid, "unknown type {text:?}; the types are {}", names.join(", "))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixed_types_promote_to_the_smallest_that_holds_both() {
        let cases = [
            (BF16, F16, F32),
            (E4M3, E5M2, F16),
            (E4M3, BF16, BF16),
            (I8, U8, I32),
            (I32, U32, I64),
            (I8, F16, F16),
            (I32, F32, F64),
            (I64, F16, F64),
            (TF32, F32, F32),
            (TF32, TF32, TF32),
        ];
        for (a, b, want) in cases {
            assert_eq!((a.promote(b), b.promote(a)), (want, want), "{a} with {b}");
        }
    }

    #[test]
    fn names_parse_in_any_case_and_by_alias() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string().to_uppercase().parse(), Ok(dtype));
        }
        assert_eq!(["Float32", "torch.bfloat16", " np.half"].map(str::parse), [F32, BF16, F16].map(Ok));
        assert!("f24".parse::<DType>().unwrap_err().to_string().contains("bf16"));
    }
}
