//! The graph that turns each full sum into output elements: what back ends are given.
//!
//! Users write an [`Expr`](crate::expression::Expr), which is compiled to this.

use crate::{Binary, DType, Extra, Matrix, Node, NodeId, Position, Reduction, Scatter};

/// One of the sums of another column of an element's row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Partner {
    /// Whether it is that column's [`Node::Up`], and not its [`Node::Sum`].
    pub is_up: bool,
    /// The `d` of each nested `partner(x, d)` that leads to the column, outermost first. Each `2 * d` divides N.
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

/// The least common multiple of `runs`, saturating at `u64::MAX`.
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

    /// Adds the index of the column that a [`Partner`] with `distances` is in. It is written as a sum of mixed-radix
    /// digits, so that a kernel can tell that adjacent columns stay adjacent.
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

    /// Each node with its id, after its inputs.
    pub fn steps(&self) -> impl Iterator<Item = (NodeId, Node)> {
        (0..).map(NodeId).zip(self.nodes.iter().copied())
    }

    /// Whether the node `id` is an index, and so is evaluated in i64.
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

    /// Whether the only output is the bare product, neither scattered nor reduced.
    pub fn is_identity(&self) -> bool {
        self.nodes.len() == 1 && self.extras.is_empty() && self.places_first()
    }

    /// Whether the first output is M x N, with each element in its own row and column.
    pub fn places_first(&self) -> bool {
        self.scatter.is_none() && self.reduction.is_none()
    }

    /// The smallest multiple of `unit` such that a column and its [`Partner`]s always lie in one aligned run of that
    /// many columns.
    pub fn partner_period(&self, unit: u64) -> u64 {
        let distances = self.partners.iter().flat_map(|partner| &partner.distances);
        common_multiple(distances.map(|&distance| 2 * u64::from(distance)).chain([unit]))
    }

    /// Adapts the epilogue of a batch of one-row matrices to the single product that has those rows: what read the
    /// batch index now reads the row.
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
