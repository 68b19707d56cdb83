//! What becomes of an epilogue's values: each is stored in its own place, placed by an address map, or reduced.

use crate::{Binary, Matrix, NodeId};

/// What a reduction gives one number for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Per {
    /// Each row: the result is `[.., M]`.
    Row,
    /// Each column: the result is `[.., N]`.
    Column,
    /// Each matrix of the batch: the result is `[..]`.
    Matrix,
    /// Each run of this many columns of a row, which must divide N: the result is `[.., M, N / columns]`.
    Head(u32),
}

/// How a reduction joins its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// By [`Binary::Add`], starting from zero.
    Sum,
    /// By [`Binary::Max`], starting from the least number of the type.
    Max,
    /// By [`Binary::Max`], starting from zero. The node is already a magnitude.
    AbsMax,
    /// By [`Binary::Min`], starting from the greatest number of the type.
    Min,
    /// Into the logarithm of the sum of their exponentials, starting from minus infinity. They are floats.
    LogSumExp,
}

impl Fold {
    /// The function that joins two numbers, if the language has one.
    pub fn function(self) -> Option<Binary> {
        match self {
            Self::Sum => Some(Binary::Add),
            Self::Max | Self::AbsMax => Some(Binary::Max),
            Self::Min => Some(Binary::Min),
            Self::LogSumExp => None,
        }
    }
}

/// Many elements joined into one, in the epilogue's type and in an order that the plan fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// How they are joined.
    pub fold: Fold,
    /// The rows and the columns that make one result. Each divides its axis, or is `None` for all of it.
    pub span: [Option<u32>; 2],
}

impl Reduction {
    /// The reduction by `fold` that gives one number `per` row, column, matrix or head.
    pub fn new(fold: Fold, per: Per) -> Self {
        let span = match per {
            Per::Row => [Some(1), None],
            Per::Column => [None, Some(1)],
            Per::Matrix => [None, None],
            Per::Head(columns) => [Some(1), Some(columns)],
        };
        Self { fold, span }
    }

    /// This reduction in the transposed product, where rows and columns are exchanged.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { span: [self.span[1], self.span[0]], ..self }
    }

    /// The shape of the result for a product of `size`, with 1 for an axis that is reduced whole.
    pub fn shape(self, size: [u64; 2]) -> [u64; 2] {
        [0, 1].map(|axis| self.span[axis].map_or(1, |span| size[axis].div_ceil(span.into())))
    }

    /// The row and column of the result that the element at `place` goes into.
    pub fn place(self, place: [u64; 2]) -> [u64; 2] {
        [0, 1].map(|axis| self.span[axis].map_or(0, |span| place[axis] / u64::from(span)))
    }
}

/// An address map, which takes the place of an output's strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// The index that says how many elements past the output's first this one goes.
    pub offset: NodeId,
    /// The index that is zero where an element is not to be stored.
    pub valid: NodeId,
    /// How many elements the output has. Nothing is stored at an offset outside them.
    pub extent: u64,
}

/// An output beside the first. It shares no memory with anything else.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extra {
    /// What is stored, or reduced.
    pub node: NodeId,
    /// M x N, or of its reduction's [shape](Reduction::shape). Under an address map, its strides are zero.
    pub matrix: Matrix,
    /// How the node's values are joined first.
    pub reduction: Option<Reduction>,
    /// Where its elements go, if not to their own row and column. A reduction has none.
    pub scatter: Option<Scatter>,
}

/// What any one output receives, be it the first or an [`Extra`].
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    /// What is stored, or reduced.
    pub node: NodeId,
    /// The output's layout. Under an address map, its strides are zero.
    pub matrix: &'a Matrix,
    /// How the node's values are reduced first, if they are.
    pub reduction: Option<Reduction>,
    /// The address map, if the elements do not go to their own row and column.
    pub scatter: Option<Scatter>,
}
