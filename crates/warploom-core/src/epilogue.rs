//! The graph that turns each full sum into output elements: what back ends are given.
//!
//! Users write an [`Expr`](crate::expression::Expr), which is compiled to this.

use crate::{Activation, DType, Matrix};

/// A node's place in its [`Epilogue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// The node's index in [`Epilogue::nodes`].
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
    /// `eˣ`, of a float, as are the rest.
    Exp,
    /// The natural logarithm.
    Log,
    /// The square root.
    Sqrt,
    /// The error function.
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
    /// What that leaves, with the sign of `y`, or 0 if `y` is 0.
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

/// One step of an [`Epilogue`]. Its inputs have its own type, except that of [`Node::FromIndex`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The full sum over K. In a gated product, that is the gate.
    Sum,
    /// The full sum with up's weight, the second part of a [gated](crate::Arrangement::Gated) operand.
    Up,
    /// This element of [`Problem::operands`](crate::Problem::operands)`[index]`.
    Operand(usize),
    /// A scalar that is bound at each launch.
    Scalar {
        /// The scalar's place among the launch's scalars.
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
    /// The value that an output of this type would hold. The type is neither i64 nor TF32.
    Round(DType, NodeId),
}

impl Node {
    /// This node with `new` of each of its inputs in that input's place.
    fn with_inputs(self, new: impl Fn(NodeId) -> NodeId) -> Self {
        match self {
            Self::Sum | Self::Up | Self::Operand(_) | Self::Position(_) => self,
            Self::Scalar { .. } | Self::Integer(_) | Self::Float(_) => self,
            Self::FromIndex(x) => Self::FromIndex(new(x)),
            Self::Unary(function, x) => Self::Unary(function, new(x)),
            Self::Binary(function, x, y) => Self::Binary(function, new(x), new(y)),
            Self::Select(condition, x, y) => Self::Select(new(condition), new(x), new(y)),
            Self::Activate(activation, x) => Self::Activate(activation, new(x)),
            Self::Round(dtype, x) => Self::Round(dtype, new(x)),
        }
    }

    /// Whether it has no meaning in integers.
    fn needs_floats(self) -> bool {
        match self {
            Self::Scalar { float, .. } => float,
            Self::Float(_) | Self::Binary(Binary::Divide | Binary::Power, ..) => true,
            Self::Unary(function, _) => !matches!(function, Unary::Negate | Unary::Abs),
            Self::Activate(activation, _) => activation != Activation::Relu,
            Self::Round(dtype, _) => dtype.is_float(),
            _ => false,
        }
    }

    /// Whether it can be negative where no sum and no operand is.
    fn may_be_negative(self) -> bool {
        matches!(
            self,
            Self::Scalar { .. }
                | Self::Integer(..0)
                | Self::Unary(Unary::Negate, _)
                | Self::Binary(Binary::Subtract, ..)
        )
    }
}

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
}

/// How a reduction joins two numbers.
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
}

impl Fold {
    /// The function that joins two numbers.
    pub fn function(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max | Self::AbsMax => Binary::Max,
            Self::Min => Binary::Min,
        }
    }
}

/// Many elements joined into one, in the epilogue's type and in an order that the plan fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// How they are joined.
    pub fold: Fold,
    /// Which of them are.
    pub per: Per,
}

impl Reduction {
    /// This reduction in the transposed product, where rows and columns are exchanged.
    #[must_use]
    pub fn transposed(self) -> Self {
        let per = match self.per {
            Per::Row => Per::Column,
            Per::Column => Per::Row,
            Per::Matrix => Per::Matrix,
        };
        Self { per, ..self }
    }

    /// The shape of the result for an `[m, n]` output, with 1 for an axis that is reduced.
    pub fn shape(self, [m, n]: [u64; 2]) -> [u64; 2] {
        [if self.per == Per::Row { m } else { 1 }, if self.per == Per::Column { n } else { 1 }]
    }
}

/// An output beside the first. It shares no memory with anything else.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extra {
    /// What is stored, or reduced.
    pub node: NodeId,
    /// M x N, or of its reduction's [shape](Reduction::shape).
    pub matrix: Matrix,
    /// How the node's values are joined first.
    pub reduction: Option<Reduction>,
}

/// An address map, which takes the place of the first output's strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// The index that says how many elements past the output's first this one goes.
    pub offset: NodeId,
    /// The index that is zero where an element is not to be stored.
    pub valid: NodeId,
    /// How many elements the output has. Nothing is stored at an offset outside them.
    pub extent: u64,
}

/// An expression graph, in which each node refers to earlier ones only, and what is stored of it.
///
/// A node is an *index*, which is evaluated in i64, or else is evaluated in
/// [`Problem::epilogue_type`](crate::Problem::epilogue_type). What is stored is no index, and is rounded once to
/// its output's type: to nearest even, saturating for fp8 and integers, with NaN as integer 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    nodes: Vec<Node>,
    is_index: Vec<bool>,
    result: NodeId,
    /// The outputs after the first.
    pub extras: Vec<Extra>,
    /// Where the first output's elements go, if not to their own row and column.
    pub scatter: Option<Scatter>,
}

impl Default for Epilogue {
    /// The bare sum.
    fn default() -> Self {
        let (nodes, is_index) = (vec![Node::Sum], vec![false]);
        Self { nodes, is_index, result: NodeId(0), extras: Vec::new(), scatter: None }
    }
}

impl Epilogue {
    /// Adds a node that is no index, and makes it the result.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.result = self.intern(node, false);
        self.result
    }

    /// Finds a node, or appends it.
    pub(crate) fn intern(&mut self, node: Node, is_index: bool) -> NodeId {
        let found = self.steps().find(|&(id, known)| known == node && self.is_index(id) == is_index);
        found.map(|(id, _)| id).unwrap_or_else(|| {
            self.nodes.push(node);
            self.is_index.push(is_index);
            NodeId(self.nodes.len() as u32 - 1)
        })
    }

    pub(crate) fn set_result(&mut self, result: NodeId) {
        self.result = result;
    }

    /// This epilogue with the node that `build` adds to a graph wherever it has `leaf`.
    pub(crate) fn replacing(&self, leaf: Node, build: impl Fn(&mut Self) -> NodeId) -> Self {
        let (mut graph, mut ids) = (Self::default(), Vec::<NodeId>::new());
        for (id, node) in self.steps() {
            let kept = node.with_inputs(|input| ids[input.index()]);
            ids.push(if node == leaf { build(&mut graph) } else { graph.intern(kept, self.is_index(id)) });
        }
        let new = |id: NodeId| ids[id.index()];
        Self {
            result: new(self.result),
            extras: self
                .extras
                .iter()
                .map(|extra| Extra { node: new(extra.node), ..extra.clone() })
                .collect(),
            scatter: self.scatter.map(|it| Scatter { offset: new(it.offset), valid: new(it.valid), ..it }),
            ..graph
        }
    }

    /// The nodes, each after its inputs.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Each node with its place, after its inputs.
    pub fn steps(&self) -> impl Iterator<Item = (NodeId, Node)> {
        (0..).map(NodeId).zip(self.nodes.iter().copied())
    }

    /// Whether a node is evaluated in i64.
    pub fn is_index(&self, id: NodeId) -> bool {
        self.is_index[id.index()]
    }

    /// The node that the first output stores.
    pub fn result(&self) -> NodeId {
        self.result
    }

    /// Whether the sum itself is stored in its own place, and nothing else is.
    pub fn is_identity(&self) -> bool {
        self.nodes.len() == 1 && self.extras.is_empty() && self.scatter.is_none()
    }

    /// The type in which the epilogue runs, given the types of the `accumulators` and of its `operands`.
    pub(crate) fn dtype(
        &self,
        accumulators: DType,
        mut operands: impl Iterator<Item = DType> + Clone,
    ) -> DType {
        let any = |test: fn(Node) -> bool| self.nodes.iter().copied().any(test);
        let is_signed = |dtype| !matches!(dtype, DType::U8 | DType::U32);
        if !accumulators.is_float() && (any(Node::needs_floats) || operands.clone().any(DType::is_float)) {
            DType::F32
        } else if !is_signed(accumulators) && (any(Node::may_be_negative) || operands.any(is_signed)) {
            DType::I64
        } else {
            accumulators
        }
    }

    /// This epilogue in the transposed product, where rows and columns are exchanged.
    pub(crate) fn transposed(&self) -> Self {
        let mut graph = self.clone();
        for node in &mut graph.nodes {
            match node {
                Node::Position(position @ Position::Row) => *position = Position::Column,
                Node::Position(position @ Position::Column) => *position = Position::Row,
                _ => {}
            }
        }
        for Extra { matrix, reduction, .. } in &mut graph.extras {
            *matrix = matrix.transposed();
            *reduction = reduction.map(Reduction::transposed);
        }
        graph
    }
}
