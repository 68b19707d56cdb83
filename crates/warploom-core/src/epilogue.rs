//! The graph that turns each full sum into output elements: what back ends are given.
//!
//! Users write an [`Expr`](crate::expression::Expr), which is compiled to this.

use crate::{Activation, DType, Extra, Matrix, Reduction, Scatter};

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

/// One step of an [`Epilogue`]. Its inputs have its own type, except that [`Node::FromIndex`],
/// [`Node::Element`] and [`Node::RowSum`] take indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The full sum over K. In a gated product, that is the gate.
    Sum,
    /// The full sum with up's weight, the second part of a [gated](crate::Arrangement::Gated) operand.
    Up,
    /// This element of [`Problem::operands`](crate::Problem::operands)`[index]`.
    Operand(usize),
    /// The sum that [`Epilogue::partners`]`[index]` names, in another column of this row.
    Partner(usize),
    /// The element of [`Epilogue::tables`]`[index]` at a row and a column, or 0 if it has none there.
    Element(usize, [NodeId; 2]),
    /// The sum of a row of [`Epilogue::tables`]`[index]`, in an order that the plan fixes, or 0 if it has no such row.
    RowSum(usize, NodeId),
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
    /// The derivative of either GELU, of SiLU or of the sigmoid.
    Slope(Activation, NodeId),
    /// The value that an output of this type would hold. The type is neither i64 nor TF32.
    Round(DType, NodeId),
}

impl Node {
    /// This node with each of its inputs replaced by what `replace` gives for it, in order.
    #[must_use]
    pub fn map_inputs(self, mut replace: impl FnMut(NodeId) -> NodeId) -> Self {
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
    fn needs_floats(self) -> bool {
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

/// One of the sums of another column of an element's row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Partner {
    /// Whether it is that column's [`Node::Up`], and not its [`Node::Sum`].
    pub is_up: bool,
    /// The way there. Each step is a distance in columns, within a run of twice that length. Every such run divides N.
    pub distances: Vec<u32>,
}

impl Partner {
    /// The column that is the partner of `column`.
    pub fn column(&self, column: u64) -> u64 {
        let step = |column: u64, distance: u64| match column / distance % 2 {
            0 => column + distance,
            _ => column - distance,
        };
        self.distances.iter().map(|&distance| distance.into()).fold(column, step)
    }
}

/// A tensor whose elements the epilogue reads by index. It keeps its axes when the product is transposed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// Its layout. It shares no memory with an output.
    pub matrix: Matrix,
    /// Its rows and columns. A vector is one row.
    pub shape: [u64; 2],
}

/// The fewest columns that all `runs` divide, or `u64::MAX` if that is more.
pub fn common_multiple(runs: impl Iterator<Item = u64>) -> u64 {
    runs.fold(1, |all, run| (all / num_integer::gcd(all, run)).saturating_mul(run))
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
    /// How the first output's values are joined, if it is a reduction.
    pub reduction: Option<Reduction>,
    /// What each [`Node::Partner`] stands for.
    pub partners: Vec<Partner>,
    /// What each [`Node::Element`] and [`Node::RowSum`] reads.
    pub tables: Vec<Table>,
}

impl Default for Epilogue {
    /// The bare sum.
    fn default() -> Self {
        Self {
            nodes: vec![Node::Sum],
            is_index: vec![false],
            result: NodeId(0),
            extras: Vec::new(),
            scatter: None,
            reduction: None,
            partners: Vec::new(),
            tables: Vec::new(),
        }
    }
}

impl Epilogue {
    /// Adds a node that is no index, and makes it the result.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.result = self.intern(node, false);
        self.result
    }

    /// Finds `node`, or appends it. `is_index` is whether it is evaluated in i64.
    pub fn intern(&mut self, node: Node, is_index: bool) -> NodeId {
        let found = self.steps().find(|&(id, known)| known == node && self.is_index(id) == is_index);
        found.map(|(id, _)| id).unwrap_or_else(|| {
            self.nodes.push(node);
            self.is_index.push(is_index);
            NodeId(self.nodes.len() as u32 - 1)
        })
    }

    /// Makes the first output store the node `result`.
    pub fn set_result(&mut self, result: NodeId) {
        self.result = result;
    }

    /// This epilogue with the node that `build` adds to a graph wherever it has `leaf`.
    pub(crate) fn replacing(&self, leaf: Node, build: impl Fn(&mut Self) -> NodeId) -> Self {
        let (mut graph, mut ids) = (Self::default(), Vec::<NodeId>::new());
        for (id, node) in self.steps() {
            let kept = node.map_inputs(|input| ids[input.index()]);
            ids.push(if node == leaf { build(&mut graph) } else { graph.intern(kept, self.is_index(id)) });
        }
        let new = |id: NodeId| ids[id.index()];
        let map = |map: Option<Scatter>| {
            map.map(|it| Scatter { offset: new(it.offset), valid: new(it.valid), ..it })
        };
        let extra =
            |extra: &Extra| Extra { node: new(extra.node), scatter: map(extra.scatter), ..extra.clone() };
        let (result, extras, scatter) =
            (new(self.result), self.extras.iter().map(extra).collect(), map(self.scatter));
        Self { nodes: graph.nodes, is_index: graph.is_index, result, extras, scatter, ..self.clone() }
    }

    /// Adds the index of the column that a [`Partner`] with `distances` is in. Its digits stay apart, so a kernel can tell
    /// that neighbours stay neighbours.
    pub(crate) fn partner_column(&mut self, distances: &[u32]) -> NodeId {
        use Binary::{Add, FloorDivide, Multiply, Remainder};
        let mut column = self.intern(Node::Position(Position::Column), true);
        for distance in distances.iter().map(|&distance| i64::from(distance)) {
            let mut apply = |steps: &[(Binary, i64)]| {
                steps.iter().fold(column, |x, &(function, number)| {
                    let number = self.intern(Node::Integer(number), true);
                    self.intern(Node::Binary(function, x, number), true)
                })
            };
            let run = apply(&[(FloorDivide, 2 * distance), (Multiply, 2 * distance)]);
            let half = apply(&[(FloorDivide, distance), (Add, 1), (Remainder, 2), (Multiply, distance)]);
            let within = apply(&[(Remainder, distance)]);
            let start = self.intern(Node::Binary(Add, run, half), true);
            column = self.intern(Node::Binary(Add, start, within), true);
        }
        column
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

    /// For each node, whether it or anything that it is computed from passes `test`.
    pub fn depends_on(&self, test: impl Fn(Node) -> bool) -> Vec<bool> {
        let mut depends: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for &node in &self.nodes {
            depends.push(test(node) || node.inputs().any(|input| depends[input.index()]));
        }
        depends
    }

    /// The node that the first output stores.
    pub fn result(&self) -> NodeId {
        self.result
    }

    /// Whether the sum itself is stored in its own place, and nothing else is.
    pub fn is_identity(&self) -> bool {
        self.nodes.len() == 1 && self.extras.is_empty() && self.places_first()
    }

    /// Whether the first output is M x N, with each element in its own row and column.
    pub fn places_first(&self) -> bool {
        self.scatter.is_none() && self.reduction.is_none()
    }

    /// The fewest columns in whose runs every [`Partner`] stays, and that are a multiple of `unit`.
    pub fn partner_period(&self, unit: u64) -> u64 {
        let distances = self.partners.iter().flat_map(|partner| &partner.distances);
        common_multiple(distances.map(|&distance| 2 * u64::from(distance)).chain([unit]))
    }

    /// Makes this the epilogue of a product whose rows are the matrices of this one's batch, of one row each.
    pub fn take_batch_as_rows(&mut self) {
        for node in &mut self.nodes {
            match node {
                Node::Position(Position::Row) => *node = Node::Integer(0),
                Node::Position(position @ Position::Batch) => *position = Position::Row,
                _ => {}
            }
        }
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

    /// This epilogue in the transposed product, where rows and columns are exchanged. It has no partners.
    pub(crate) fn transposed(&self) -> Self {
        assert!(self.partners.is_empty(), "a partner is in the same row");
        let mut graph = Self { reduction: self.reduction.map(Reduction::transposed), ..self.clone() };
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
