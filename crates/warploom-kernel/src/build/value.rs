//! Values, with Rust's operators.

use std::ops;

use warploom_core::DType;

use super::Builder;
use crate::ir::{Binary, Comparison, Expr, Unary, ValueId, eval};
use crate::{Capability, Type};

/// An immutable value in each thread of a kernel. A Rust number beside it takes its type.
#[derive(Clone, Copy)]
pub struct Value<'k> {
    pub(super) builder: &'k Builder,
    pub(super) id: ValueId,
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Value<'_> {}
    impl Sealed for bool {}
    impl Sealed for f64 {}
}

/// A [`Value`], or a Rust number or `bool` that stands for a constant.
pub trait Operand<'k>: sealed::Sealed + Copy {
    /// The value. A number takes the type that its place wants.
    #[doc(hidden)]
    #[track_caller]
    fn to_value(self, builder: &'k Builder, wanted: Type) -> Value<'k>;
}

impl<'k> Operand<'k> for Value<'k> {
    fn to_value(self, _: &'k Builder, _: Type) -> Value<'k> {
        self
    }
}

impl<'k> Operand<'k> for bool {
    fn to_value(self, builder: &'k Builder, _: Type) -> Value<'k> {
        builder.bits(Type::Bool, self.into())
    }
}

impl<'k> Operand<'k> for f64 {
    fn to_value(self, builder: &'k Builder, wanted: Type) -> Value<'k> {
        let ty = if wanted.is_float() { wanted } else { Type::F64 };
        builder.bits(ty, eval::from_float(ty, self))
    }
}

macro_rules! integer_operands {
    ($($integer:ty),*) => {$(
        impl sealed::Sealed for $integer {}
        impl<'k> Operand<'k> for $integer {
            fn to_value(self, builder: &'k Builder, wanted: Type) -> Value<'k> {
                if wanted.is_float() {
                    return (self as f64).to_value(builder, wanted);
                }
                let fits = wanted.is_integer() && eval::to_integer(wanted, self as u64 & wanted.mask()) == self as i128;
                builder.require(fits, format_args!("{self} is no {wanted}"));
                builder.bits(wanted, self as u64)
            }
        }
    )*};
}
integer_operands!(i32, u32, i64, u64);

impl<'k> Value<'k> {
    /// The value's type.
    pub fn ty(self) -> Type {
        self.builder.state.borrow().kernel.type_of(self.id)
    }

    /// The builder that made it.
    pub fn builder(self) -> &'k Builder {
        self.builder
    }

    /// Whether the two are one and the same value, not merely equal when the kernel runs.
    #[doc(hidden)]
    pub fn is(self, other: Self) -> bool {
        self.id == other.id
    }

    /// Its bits, if it is a constant or folds to one.
    #[doc(hidden)]
    pub fn as_constant(self) -> Option<u64> {
        self.builder.state.borrow().kernel.constant(self.id)
    }

    /// The nearest number of type `ty`. Integers wrap; a float becomes a 32-bit integer by saturating.
    #[track_caller]
    pub fn to(self, ty: Type) -> Self {
        let (k, from) = (self.builder, self.ty());
        if from == Type::Bool && ty != Type::Bool {
            return self.select(k.constant(ty, 1), 0);
        }
        let possible = ty != Type::Bool && !(from.is_float() && ty.is_integer() && ty.bits() == 64);
        k.require(possible || from == ty, format_args!("{from} does not convert to {ty}"));
        k.pure(ty, Expr::Convert(self.id))
    }

    /// This value's bits, read as `ty`, which has the same width.
    #[track_caller]
    pub fn bitcast(self, ty: Type) -> Self {
        self.builder
            .require(self.ty().bits() == ty.bits(), format_args!("{} is not as wide as {ty}", self.ty()));
        self.builder.pure(ty, Expr::Bitcast(self.id))
    }

    /// Its bits as one word, or as the low and the high one.
    #[track_caller]
    pub fn to_words(self) -> Vec<Self> {
        if self.ty().bits() != 64 {
            return vec![self.bitcast(Type::U32)];
        }
        let k = self.builder;
        vec![k.pure(Type::U32, Expr::Split(self.id, 0)), k.pure(Type::U32, Expr::Split(self.id, 1))]
    }

    /// The 64-bit value of type `ty` whose low word is this one, and whose high word is `high`.
    #[track_caller]
    pub fn join(self, high: impl Operand<'k>, ty: Type) -> Self {
        let k = self.builder;
        k.require(ty.bits() == 64, format_args!("two words do not make a {ty}"));
        k.pure(ty, Expr::Join(k.word(self), k.word(high)))
    }

    /// `then` where this `bool` holds, else `otherwise`.
    #[track_caller]
    pub fn select(self, then: Self, otherwise: impl Operand<'k>) -> Self {
        let (k, ty) = (self.builder, then.ty());
        k.pure(
            ty,
            Expr::Select(k.typed(Type::Bool, self).id, k.typed(ty, then).id, k.typed(ty, otherwise).id),
        )
    }

    /// `self * factor + addend`, rounded once if they are floats.
    #[track_caller]
    pub fn mul_add(self, factor: impl Operand<'k>, addend: impl Operand<'k>) -> Self {
        let (k, ty) = (self.builder, self.ty());
        if !ty.is_float() {
            return self * factor + addend;
        }
        k.pure(ty, Expr::Fma(self.id, k.typed(ty, factor).id, k.typed(ty, addend).id))
    }

    /// `self * factor + addend` on each half of these words, read as f16 or bf16 and rounded once.
    #[doc(hidden)]
    #[track_caller]
    pub fn pair_mul_add(self, dtype: DType, factor: impl Operand<'k>, addend: impl Operand<'k>) -> Self {
        let k = self.builder;
        if !k.require(
            matches!(dtype, DType::F16 | DType::BF16),
            format_args!("a word holds no pair of {dtype}"),
        ) {
            return self;
        }
        k.pure(Type::U32, Expr::PairFma(dtype, k.word(self), k.word(factor), k.word(addend)))
    }

    /// The two e4m3 in `half` 0 (low) or 1 (high) of this word, as a word of two f16.
    #[doc(hidden)]
    #[track_caller]
    pub fn widen_e4m3(self, half: u32) -> Self {
        let k = self.builder;
        k.require(half < 2, format_args!("a word has no half {half}"));
        k.pure(Type::U32, Expr::WidenE4m3(k.word(self), half % 2))
    }

    /// `dp4a`: this sum plus the dot product of the four bytes of `a` and of `b`, which are signed if the sum is `i32`.
    #[track_caller]
    pub fn add_dot4(self, a: Self, b: Self) -> Self {
        let (k, ty) = (self.builder, self.ty());
        k.require(matches!(ty, Type::I32 | Type::U32), format_args!("bytes are not summed in {ty}"));
        let (a, b) = (k.typed(Type::U32, a), k.typed(Type::U32, b));
        if k.target.has(Capability::Dot4) {
            return k.pure(ty, Expr::Dot4(a.id, b.id, self.id));
        }
        let byte = |word: Self, index: u32| (word.bitcast(ty) << (24 - 8 * index)) >> 24;
        (0..4).fold(self, |sum, index| byte(a, index).mul_add(byte(b, index), sum))
    }

    /// The word that starts `shift % 32` bits into this one and runs on into `high`.
    #[doc(hidden)]
    #[track_caller]
    pub fn funnel_shift(self, high: Self, shift: impl Operand<'k>) -> Self {
        let k = self.builder;
        k.pure(Type::U32, Expr::FunnelShift(k.word(self), k.word(high), k.word(shift)))
    }

    /// Four bytes of this word, which has bytes 0 to 3, and of `high`. Each nibble in the low half of `picks` names
    /// one, or with 8 added asks for eight copies of its top bit.
    #[doc(hidden)]
    #[track_caller]
    pub fn permute(self, high: impl Operand<'k>, picks: impl Operand<'k>) -> Self {
        let k = self.builder;
        k.pure(Type::U32, Expr::Permute(k.word(self), k.word(high), k.word(picks)))
    }

    /// The smaller of this and `other`. A NaN loses to a number.
    #[track_caller]
    pub fn min(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The larger of this and `other`. A NaN loses to a number.
    #[track_caller]
    pub fn max(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// The smaller of this and `other`, or NaN if either is.
    #[doc(hidden)]
    #[track_caller]
    pub fn min_or_nan(self, other: impl Operand<'k>) -> Self {
        self.extreme(Binary::Min, Binary::MinOrNan, other)
    }

    /// The larger of this and `other`, or NaN if either is.
    #[doc(hidden)]
    #[track_caller]
    pub fn max_or_nan(self, other: impl Operand<'k>) -> Self {
        self.extreme(Binary::Max, Binary::MaxOrNan, other)
    }

    /// The operation `or_nan`, which is built from a comparison where the target has only its `plain` form.
    #[track_caller]
    fn extreme(self, plain: Binary, or_nan: Binary, other: impl Operand<'k>) -> Self {
        let other = other.to_value(self.builder, self.ty());
        match self.ty() {
            Type::F32 if self.builder.target.has(Capability::NanExtremes) => self.binary(or_nan, other),
            Type::F32 | Type::F64 => {
                let wins = if plain == Binary::Min { other.lt(self) } else { other.gt(self) };
                (wins | other.ne(other)).select(other, self)
            }
            _ => self.binary(plain, other),
        }
    }

    /// An integer as the sum of a value and a constant, which is as much of it as is known to be one.
    #[doc(hidden)]
    pub fn split_constant(self) -> (Self, u64) {
        let (id, constant) = self.builder.state.borrow().split(self.id);
        (Self { id, ..self }, constant)
    }

    /// The bits that may be set in it, as far as is known, and so also a bound on it as an unsigned number.
    #[doc(hidden)]
    pub fn possible_bits(self) -> u64 {
        self.builder.state.borrow().ones(self.id)
    }

    /// `self == other`.
    #[track_caller]
    pub fn eq(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Equal, other)
    }

    /// `self != other`.
    #[track_caller]
    pub fn ne(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::NotEqual, other)
    }

    /// `self < other`.
    #[track_caller]
    pub fn lt(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Less, other)
    }

    /// `self <= other`.
    #[track_caller]
    pub fn le(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::LessOrEqual, other)
    }

    /// `self > other`.
    #[track_caller]
    pub fn gt(self, other: impl Operand<'k>) -> Self {
        self.builder.typed(self.ty(), other).lt(self)
    }

    /// `self >= other`.
    #[track_caller]
    pub fn ge(self, other: impl Operand<'k>) -> Self {
        self.builder.typed(self.ty(), other).le(self)
    }

    #[track_caller]
    fn compare(self, how: Comparison, other: impl Operand<'k>) -> Self {
        let k = self.builder;
        k.require(self.ty() != Type::Bool, "only numbers are compared");
        k.pure(Type::Bool, Expr::Compare(how, self.id, k.typed(self.ty(), other).id))
    }

    #[track_caller]
    pub(super) fn unary(self, op: Unary) -> Self {
        let ty = self.ty();
        let defined = match op {
            Unary::Negate => ty != Type::Bool,
            Unary::Not => !ty.is_float(),
            Unary::Abs | Unary::Sqrt => ty.is_float(),
            Unary::Exp2 | Unary::Log2 | Unary::Reciprocal | Unary::FastTanh => ty == Type::F32,
        };
        self.builder.require(defined, format_args!("{op:?} is not defined for {ty}"));
        self.builder.pure(ty, Expr::Unary(op, self.id))
    }

    #[track_caller]
    fn binary(self, op: Binary, other: impl Operand<'k>) -> Self {
        use Binary::*;
        let (k, ty) = (self.builder, self.ty());
        let (defined, other_type) = match op {
            Add | Subtract | Multiply | Divide | Min | Max => (ty != Type::Bool, ty),
            MinOrNan | MaxOrNan => (ty == Type::F32, ty),
            Remainder => (ty.is_integer(), ty),
            And | Or | Xor => (!ty.is_float(), ty),
            ShiftLeft | ShiftRight => (ty.is_integer(), Type::U32),
        };
        let other = k.typed(other_type, other);
        if !k.require(defined, format_args!("{op:?} is not defined for {ty}")) {
            return self;
        }
        if let (ShiftLeft | ShiftRight, Some(bits)) = (op, other.as_constant()) {
            k.require(bits < ty.bits().into(), format_args!("{ty} cannot be shifted by {bits} bits"));
        }
        k.pure(ty, Expr::Binary(op, self.id, other.id))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident,)*) => {$(
        impl<'k, T: Operand<'k>> ops::$trait<T> for Value<'k> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}
operators! {
    Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight,
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.unary(Unary::Negate)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
