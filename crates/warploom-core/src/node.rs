//! The operations of which an epilogue's graph is made.

use crate::{Activation, DType};

/// Names a node of an [`Epilogue`](crate::Epilogue).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// The node's index in [`Epilogue::nodes`](crate::Epilogue::nodes).
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One of an element's coordinates in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Position {
    /// The index of the element's matrix in the flattened batch.
    Batch,
    /// The element's row.
    Row,
    /// The element's column.
    Column,
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// `-x`. Integers wrap.
    Negate,
    /// The magnitude. Integers wrap.
    Abs,
    /// `eˣ` of a float.
    Exp,
    /// The natural logarithm of a float.
    Log,
    /// The square root of a float.
    Sqrt,
    /// The error function of a float.
    Erf,
    /// The sine of an angle in radians.
    Sin,
    /// The cosine of an angle in radians.
    Cos,
}

/// A function of two numbers. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// `x + y`.
    Add,
    /// `x - y`.
    Subtract,
    /// `x * y`.
    Multiply,
    /// `x / y`, of floats.
    Divide,
    /// `x` to the power of `y`, of floats, with the special cases of C's `pow`.
    Power,
    /// The quotient of integers, rounded down, or 0 if `y` is 0.
    FloorDivide,
    /// The remainder of integers, with the sign of `y`, or 0 if `y` is 0.
    Remainder,
    /// The smaller, or NaN if either is.
    Min,
    /// The larger, or NaN if either is.
    Max,
    /// 1 if `x < y`, else 0.
    Less,
    /// 1 if `x <= y`, else 0.
    LessOrEqual,
    /// 1 if `x == y`, else 0.
    Equal,
    /// 1 if `x != y`, as it is for a NaN, else 0.
    NotEqual,
}

/// One step of an [`Epilogue`](crate::Epilogue). Its inputs have its own type, except that [`Node::FromIndex`],
/// [`Node::Element`] and [`Node::RowSum`] take indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The accumulator, once all of K is in it. In a gated product, that of the gate.
    Sum,
    /// The accumulator of the up projection, whose weight is a [gated](crate::Arrangement::Gated) operand's second part.
    Up,
    /// This element of [`Problem::operands`](crate::Problem::operands)`[index]`.
    Operand(usize),
    /// The sum that [`Epilogue::partners`](crate::Epilogue::partners)`[index]` names, in another column of this row.
    Partner(usize),
    /// The element of [`Epilogue::tables`](crate::Epilogue::tables)`[index]` at a row and a column, or 0 if it has none there.
    Element(usize, [NodeId; 2]),
    /// The sum of a row of [`Epilogue::tables`](crate::Epilogue::tables)`[index]`, in an order that the plan fixes, or 0 if it has no such row.
    RowSum(usize, NodeId),
    /// A scalar that is bound at each launch.
    Scalar {
        /// The scalar's index among the launch's scalars.
        index: usize,
        /// Whether it is a [`Scalar::Float`](crate::Scalar::Float).
        float: bool,
    },
    /// A whole constant.
    Integer(i64),
    /// The bits of an f64 constant.
    Float(u64),
    /// A coordinate. Always an index.
    Position(Position),
    /// An index as a number of the epilogue's type.
    FromIndex(NodeId),
    /// A function of one node.
    Unary(Unary, NodeId),
    /// A function of two nodes.
    Binary(Binary, NodeId, NodeId),
    /// The second node where the first is not zero, else the third.
    Select(NodeId, NodeId, NodeId),
    /// One of [`Activation::UNGATED`].
    Activate(Activation, NodeId),
    /// The derivative of either GELU, of SiLU or of the sigmoid.
    Slope(Activation, NodeId),
    /// The value that an output of this type would hold. The type is neither i64 nor TF32.
    Round(DType, NodeId),
}

impl Node {
    /// This node with each of its inputs replaced by what `replace` gives for it, in order.
    #[must_use]
    pub(crate) fn map_inputs(self, mut replace: impl FnMut(NodeId) -> NodeId) -> Self {
        match self {
            Self::Sum | Self::Up | Self::Operand(_) | Self::Partner(_) | Self::Scalar { .. } => self,
            Self::Integer(_) | Self::Float(_) | Self::Position(_) => self,
            Self::Element(table, place) => Self::Element(table, place.map(replace)),
            Self::RowSum(table, row) => Self::RowSum(table, replace(row)),
            Self::FromIndex(x) => Self::FromIndex(replace(x)),
            Self::Unary(function, x) => Self::Unary(function, replace(x)),
            Self::Binary(function, x, y) => Self::Binary(function, replace(x), replace(y)),
            Self::Select(condition, x, y) => Self::Select(replace(condition), replace(x), replace(y)),
            Self::Activate(activation, x) => Self::Activate(activation, replace(x)),
            Self::Slope(activation, x) => Self::Slope(activation, replace(x)),
            Self::Round(dtype, x) => Self::Round(dtype, replace(x)),
        }
    }

    /// The nodes that it reads, in order.
    pub fn inputs(self) -> impl Iterator<Item = NodeId> {
        let (mut inputs, mut count) = ([NodeId(0); 3], 0);
        _ = self.map_inputs(|input| {
            (inputs[count], count) = (input, count + 1);
            input
        });
        inputs.into_iter().take(count)
    }

    /// Whether it has no meaning in integers.
    pub(crate) fn needs_floats(self) -> bool {
        match self {
            Self::Scalar { float, .. } => float,
            Self::Float(_) | Self::Slope(..) | Self::Binary(Binary::Divide | Binary::Power, ..) => true,
            Self::Unary(function, _) => !matches!(function, Unary::Negate | Unary::Abs),
            Self::Activate(activation, _) => activation != Activation::Relu,
            Self::Round(dtype, _) => dtype.is_float(),
            _ => false,
        }
    }

    /// Whether it can be negative where no sum and no operand is.
    pub(crate) fn may_be_negative(self) -> bool {
        matches!(
            self,
            Self::Scalar { .. }
                | Self::Integer(..0)
                | Self::Unary(Unary::Negate, _)
                | Self::Binary(Binary::Subtract, ..)
        )
    }
}
