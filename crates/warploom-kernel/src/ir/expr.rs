//! Operations that depend on their operands alone, so may be folded, shared and dropped.

use warploom_core::DType;

use super::ValueId;

/// A pure operation with one result. Operands have the result's type unless stated. Integers wrap, and each
/// floating-point operation rounds by itself, to nearest even: an emitter must not let them be contracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    /// The value of the kernel's parameter of that index.
    Parameter(usize),
    Special(Special),
    Unary(Unary, ValueId),
    Binary(Binary, ValueId, ValueId),
    /// Two numbers of one type give a `bool`. Only `NotEqual` holds for a NaN.
    Compare(Comparison, ValueId, ValueId),
    /// The second operand where the first, a `bool`, holds; else the third.
    Select(ValueId, ValueId, ValueId),
    /// `a * b + c` in floating point, rounded once.
    Fma(ValueId, ValueId, ValueId),
    /// `a * b + c` on each half of three words, read as f16 or bf16. Subnormal numbers keep their values.
    PairFma(DType, ValueId, ValueId, ValueId),
    /// `c` plus the four products of the bytes of the words `a` and `b`, which are signed if `c` is `i32`.
    Dot4(ValueId, ValueId, ValueId),
    /// Any number to any other. Integers extend by their own sign or are cut. A float becomes the nearest
    /// integer, ties to even, saturating, with NaN as 0; that integer has 32 bits.
    Convert(ValueId),
    /// The operand's bits as another type of the same width.
    Bitcast(ValueId),
    /// The 64-bit value whose low and high words these are.
    Join(ValueId, ValueId),
    /// Word 0 (low) or 1 (high) of a 64-bit value.
    Split(ValueId, u32),
    /// Two `f32`, rounded to nearest even as f16 or bf16, in the low and high halves of a word. As fp8 they saturate,
    /// and are its two lowest bytes.
    Narrow(DType, ValueId, ValueId),
    /// Half 0 (low) or 1 (high) of a word, read as f16, as an `f32`.
    Widen(ValueId, u32),
    /// Half 0 (low) or 1 (high) of a word, read as two e4m3, as a word of two f16.
    WidenE4m3(ValueId, u32),
    /// The low word of `(high:low) >> (shift % 32)`, given as low, high, shift.
    FunnelShift(ValueId, ValueId, ValueId),
    /// Four of the eight bytes of two words, each picked by a nibble of the third operand's low half. A nibble of 8 or
    /// more gives eight copies of the top bit of the byte that its other bits pick.
    Permute(ValueId, ValueId, ValueId),
    /// The cluster address of a shared address in the block of the given rank.
    InBlock(ValueId, ValueId),
}

/// What a thread knows of its place. All are `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Special {
    /// The index in the block: `warp * warp size + lane`.
    Thread,
    /// The warp's index in the block, in a form that the target's compiler knows to be uniform.
    Warp,
    /// The block's index in the grid. Its rank in its cluster is this modulo the cluster's size.
    Block,
    /// The number of blocks in the grid.
    Blocks,
    /// The first address of the block's shared memory, a multiple of 1024.
    SharedBase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Negate,
    /// Of an integer or a `bool`.
    Not,
    /// Of a float, as are the rest.
    Abs,
    Sqrt,
    /// Of an `f32`, within a few units in the last place, as are `Log2` and `Reciprocal`. Subnormal numbers may
    /// count as zero.
    Exp2,
    Log2,
    Reciprocal,
    /// Of an `f32`, with a relative error of up to 2^-11.
    FastTanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Subtract,
    Multiply,
    /// Integers round towards zero. Dividing one by zero gives any value, but does not trap.
    Divide,
    /// Of integers, with the dividend's sign.
    Remainder,
    /// The smaller. Of two floats of which one is NaN, it is the other.
    Min,
    /// The larger. Of two floats of which one is NaN, it is the other.
    Max,
    /// The smaller of two `f32`, or NaN if either is.
    MinOrNan,
    /// The larger of two `f32`, or NaN if either is.
    MaxOrNan,
    /// Of integers or `bool`s, as are `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// By a `u32` below the type's width.
    ShiftLeft,
    /// By a `u32` below the type's width. A signed integer keeps its sign.
    ShiftRight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
}

impl Expr {
    /// Visits the values that it reads, in order.
    pub(crate) fn for_each_operand(&self, mut visit: impl FnMut(ValueId)) {
        match *self {
            Self::Parameter(_) | Self::Special(_) => {}
            Self::Unary(_, a)
            | Self::Convert(a)
            | Self::Bitcast(a)
            | Self::Split(a, _)
            | Self::Widen(a, _)
            | Self::WidenE4m3(a, _) => {
                visit(a);
            }
            Self::Binary(_, a, b)
            | Self::Compare(_, a, b)
            | Self::Join(a, b)
            | Self::Narrow(_, a, b)
            | Self::InBlock(a, b) => [a, b].into_iter().for_each(visit),
            Self::Select(a, b, c)
            | Self::Fma(a, b, c)
            | Self::PairFma(_, a, b, c)
            | Self::Dot4(a, b, c)
            | Self::Permute(a, b, c)
            | Self::FunnelShift(a, b, c) => {
                [a, b, c].into_iter().for_each(visit);
            }
        }
    }
}
