//! The epilogue's expression at a thread's cells, and the one rounding that follows it.

use warploom_core::{Activation, Binary, Node, NodeId, Position};
use warploom_kernel::{Builder, Capability, Layout, Precision, Type, Value, Variable};

use super::index::narrowed;
use super::row_sum::row_sums;
use super::table::Table;
use super::{Reductions, activations, functions, pace};
use crate::math::oriented;
use crate::problem::{BATCH_AXIS, Gemm};
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

/// The largest power of two in a panel's origin that its kernel depends on.
const ORIGIN_ALIGNMENT: u64 = 256;

#[derive(Clone)]
pub(crate) struct Expression<'k> {
    pub(super) k: &'k Builder,
    pub(super) gemm: &'k Gemm,
    pub(super) inputs: Vec<View<'k>>,
    tables: Vec<Table<'k>>,
    /// For each node, its value if it is a scalar, and whether it is a product that its one user can add in one step.
    scalars: Vec<Option<Value<'k>>>,
    fuses: Vec<bool>,
    /// The sizes of the batch's axes but the first, if the expression counts matrices.
    inner_batch: Vec<Value<'k>>,
    /// Where this panel starts, if it is one: along M and N, and in matrices.
    origin: [Value<'k>; 2],
    first_matrix: Value<'k>,
    /// The arguments of the activations that are throttled, each with a zero that the compiler cannot see.
    throttled: Vec<(NodeId, Value<'k>)>,
    /// The bits in which the indices of the lanes differ whose cells lie in the same rows, and that may share a row's sum.
    row_sharers: Vec<u32>,
}

/// A thread's cells of a tile, with each input's elements there, which may still be on their way.
#[derive(Clone)]
pub(crate) struct Inputs<'a, 'k> {
    pub tile: &'a OutputTile<'k>,
    pub cells: Cells<'k>,
    pub(super) elements: Vec<Vec<Element<'k>>>,
    /// By cell and then by node, the values that were found before the accumulators, if any were.
    early: Option<Vec<Vec<Option<Value<'k>>>>>,
}

impl Inputs<'_, '_> {
    /// Whether they were loaded before the multiplies, and so are all at hand.
    pub(super) fn are_early(&self) -> bool {
        self.early.is_some()
    }
}

/// For each [stored](Gemm::stored) result, its rounded elements at a thread's cells, packed in the cells' order.
pub(crate) type Words<'k> = Vec<Vec<Value<'k>>>;

/// The values of the nodes at some cells, as far as they have been needed.
struct Evaluation<'a, 'k> {
    expression: &'a Expression<'k>,
    inputs: &'a Inputs<'a, 'k>,
    accumulators: &'a [Value<'k>],
    /// By cell, and then by node.
    known: Vec<Vec<Option<Value<'k>>>>,
}

impl<'k> Expression<'k> {
    pub(crate) fn new(k: &'k Builder, gemm: &'k Gemm) -> Self {
        let (graph, [.., first_matrix]) = (&gemm.epilogue.graph, gemm.epilogue.origin);
        let scalar = |(id, node)| match node {
            Node::Scalar { index, .. } => Some(k.scalar(index, type_of(gemm, id))),
            _ => None,
        };
        let fuses = |(id, node)| {
            matches!(node, Node::Binary(Binary::Multiply, ..))
                && type_of(gemm, id).is_float()
                && gemm.uses(id) == 1
        };
        let counts = |position| graph.nodes().contains(&Node::Position(position));
        let inner_batch = gemm.batch.iter().skip(1).filter(|_| counts(Position::Batch));
        let origin = |axis: usize| {
            let origin = gemm.epilogue.origin[axis];
            let unit = 1_u32 << (origin | ORIGIN_ALIGNMENT).trailing_zeros();
            match counts(oriented(gemm.row_axis(), Position::Row, Position::Column)[axis]) {
                true => k.argument(origin as u32 / unit).named(format!("panel_origin{axis}")) * unit,
                false => k.constant(Type::U32, 0),
            }
        };
        Self {
            k,
            gemm,
            inputs: gemm.epilogue.inputs.iter().map(|input| View::broadcasting(k, input)).collect(),
            tables: gemm.epilogue.tables.iter().map(|table| Table::new(k, table)).collect(),
            scalars: graph.steps().map(scalar).collect(),
            fuses: graph.steps().map(fuses).collect(),
            inner_batch: inner_batch.map(|&size| k.argument(size as u32).named("batch_size")).collect(),
            origin: [0, 1].map(origin),
            throttled: Vec::new(),
            first_matrix: match counts(Position::Batch) {
                true => k.wide_argument(first_matrix as i64).named(format!("panel_origin{BATCH_AXIS}")),
                false => k.constant(Type::I64, 0),
            },
            row_sharers: Vec::new(),
        }
    }

    /// This expression, evaluating only a few coarse activations at a time if `throttles`.
    pub(super) fn throttled(mut self, throttles: bool) -> Self {
        let epilogue = &self.gemm.epilogue;
        for id in epilogue.coarse.iter().filter(|_| throttles) {
            if let Node::Activate(Activation::Gelu | Activation::GeluTanh, x)
            | Node::Slope(Activation::Gelu | Activation::GeluTanh, x) = epilogue.graph.nodes()[id.index()]
            {
                self.throttled.push((x, self.k.argument(0).named("zero")));
            }
        }
        self
    }

    /// This expression in a warp that holds its cells in `layout`. A batch-invariant row is summed in one order, whatever
    /// the layout.
    pub(super) fn in_layout(self, layout: &Layout) -> Self {
        let may_share = self.k.target().has(Capability::Shuffles) && !self.gemm.batch_invariant;
        let bits = (0..layout.thread_count().ilog2()).rev().map(|place| 1 << place);
        let shares = |bit: &u32| may_share && layout.origin(*bit)[self.gemm.row_axis()] == 0;
        Self { row_sharers: bits.filter(shares).collect(), ..self }
    }

    /// Starts to load the inputs at `cells` of `tile`.
    pub(crate) fn load<'a>(&self, tile: &'a OutputTile<'k>, cells: Cells<'k>) -> Inputs<'a, 'k> {
        self.load_unless(tile, cells, |_, _| None)
    }

    /// Like [`Self::load`], but takes an input from `at_hand`, which gets its index, wherever that has it.
    pub(super) fn load_unless<'a>(
        &self,
        tile: &'a OutputTile<'k>,
        cells: Cells<'k>,
        at_hand: impl Fn(usize, &Cells<'k>) -> Option<Vec<Element<'k>>>,
    ) -> Inputs<'a, 'k> {
        let load = |(index, view): (usize, &View<'k>)| {
            at_hand(index, &cells).unwrap_or_else(|| view.load(tile.window(view), &cells))
        };
        Inputs { tile, elements: self.inputs.iter().enumerate().map(load).collect(), cells, early: None }
    }

    /// `inputs`, with what is looked up in tables and all that follows from it without the accumulators. Warps skip that
    /// unless it `is_needed`. Nothing else is evaluated yet, since waiting for a plain input would delay the multiplies.
    pub(super) fn evaluate_early<'a>(&self, inputs: Inputs<'a, 'k>, is_needed: Value<'k>) -> Inputs<'a, 'k> {
        let graph = &self.gemm.epilogue.graph;
        let is_late = graph.depends_on(|node| matches!(node, Node::Sum | Node::Up | Node::Partner(_)));
        let looks_up = graph.depends_on(|node| matches!(node, Node::Element(..) | Node::RowSum(..)));
        let hold = |(id, node): (NodeId, Node)| {
            // Indices are quick to work out again, and only then is it known how those of neighbouring cells differ.
            let is_kept = !graph.is_index(id) || matches!(node, Node::Element(..));
            let is_held = is_kept && looks_up[id.index()] && !is_late[id.index()];
            is_held.then(|| self.k.variable(type_of(self.gemm, id), 0))
        };
        let held =
            Vec::from_iter(inputs.cells.offsets.iter().map(|_| Vec::from_iter(graph.steps().map(hold))));
        self.k.when(is_needed, || {
            let mut evaluation = self.evaluation(&inputs, &[]);
            for (id, _) in graph.steps() {
                for (cell, variables) in held.iter().enumerate() {
                    variables[id.index()].inspect(|variable| variable.set(evaluation.value(id, cell)));
                }
            }
        });
        let known = held.iter().map(|variables| variables.iter().map(|it| it.map(Variable::get)).collect());
        Inputs { early: Some(known.collect()), ..inputs }
    }

    fn evaluation<'a>(
        &'a self,
        inputs: &'a Inputs<'a, 'k>,
        accumulators: &'a [Value<'k>],
    ) -> Evaluation<'a, 'k> {
        let nothing = || vec![vec![None; self.scalars.len()]; inputs.cells.offsets.len()];
        Evaluation {
            expression: self,
            inputs,
            accumulators,
            known: inputs.early.clone().unwrap_or_else(nothing),
        }
    }

    /// The results at the cells of `inputs`: gives those that are stored, and adds the others to `reductions`. There is
    /// one of `accumulators` for each cell, then as many for up in a gated product, and as many for each partner. A whole
    /// warp calls it together.
    pub(crate) fn apply(
        &self,
        inputs: &Inputs<'_, 'k>,
        accumulators: &[Value<'k>],
        reductions: &Reductions<'k>,
    ) -> Words<'k> {
        let nodes: Vec<_> = self.gemm.stored().map(|(node, _)| node).chain(reductions.nodes()).collect();
        let results = self.evaluate(inputs, accumulators, &nodes);
        let (stored, reduced) = results.split_at(self.gemm.stored().count());
        reductions.add(inputs.tile, &inputs.cells, reduced);
        self.gemm
            .stored()
            .zip(stored)
            .map(|((_, output), values)| self.k.pack(output.dtype, values))
            .collect()
    }

    /// For each of `nodes`, its value at each cell of `inputs`. Indices need no `accumulators`.
    pub(super) fn evaluate(
        &self,
        inputs: &Inputs<'_, 'k>,
        accumulators: &[Value<'k>],
        nodes: &[NodeId],
    ) -> Vec<Vec<Value<'k>>> {
        let (count, mut results) = (inputs.cells.offsets.len(), vec![Vec::new(); nodes.len()]);
        let mut evaluation = self.evaluation(inputs, accumulators);
        // Cell by cell, so that few values are alive at once.
        for cell in 0..count {
            for &(x, zero) in
                self.throttled.iter().filter(|_| cell >= pace::IN_FLIGHT && !accumulators.is_empty())
            {
                let argument =
                    pace::after(evaluation.value(x, cell), results[0][cell - pace::IN_FLIGHT], zero);
                evaluation.known[cell][x.index()] = Some(argument);
            }
            for (values, &node) in results.iter_mut().zip(nodes) {
                values.push(evaluation.value(node, cell));
            }
        }
        results
    }

    /// The index that `position` is at number `cell` of the cells of `inputs`.
    fn position(
        &self,
        position: Position,
        Inputs { tile, cells, .. }: &Inputs<'_, 'k>,
        cell: usize,
    ) -> Value<'k> {
        let axis = match position {
            Position::Row => self.gemm.row_axis(),
            Position::Column => 1 - self.gemm.row_axis(),
            Position::Batch => {
                let Some((&first, inner)) = tile.batch.split_first() else { return self.first_matrix };
                let digits = inner.iter().zip(&self.inner_batch);
                return digits.fold(first, |index, (&digit, &size)| index * size + digit).to(Type::I64)
                    + self.first_matrix;
            }
        };
        // All of a thread's cells share one value, and stating its 31 bits lets it be divided in 32.
        let (first, offset) = (self.origin[axis] + tile.corner[axis] + cells.origin()[axis]).split_constant();
        (first & i32::MAX.cast_unsigned()).to(Type::I64) + offset + cells.offsets[cell][axis]
    }
}

impl<'k> Evaluation<'_, 'k> {
    /// The value of the node `id` at number `cell` of the cells.
    fn value(&mut self, id: NodeId, cell: usize) -> Value<'k> {
        if let Some(value) = self.known[cell][id.index()] {
            return value;
        }
        let Self { expression: expression @ &Expression { k, gemm, .. }, inputs, accumulators, .. } = *self;
        let (ty, node) = (type_of(gemm, id), |id: NodeId| gemm.epilogue.graph.nodes()[id.index()]);
        let sum = |number: usize| accumulators[number * inputs.cells.offsets.len() + cell].to(ty);
        let factors = |id: NodeId| match node(id) {
            Node::Binary(_, x, y) if expression.fuses[id.index()] => Some([x, y]),
            _ => None,
        };
        let precision = if gemm.epilogue.coarse.contains(&id) { Precision::Coarse } else { Precision::Full };
        let mut input = |id| self.value(id, cell);
        let value = match node(id) {
            Node::Sum => sum(0),
            Node::Up => sum(1),
            Node::Partner(index) => sum(gemm.branches() as usize + index),
            Node::Operand(index) => {
                inputs.elements[index][cell].number(expression.inputs[index].dtype).to(ty)
            }
            Node::Element(table, indices) => self.look_up(id, table, indices)[cell],
            Node::RowSum(table, row) => self.add_up(id, table, row)[cell],
            Node::Scalar { .. } => {
                expression.scalars[id.index()].expect("every scalar node has its parameter")
            }
            Node::Integer(number) => k.constant(Type::I64, number).to(ty),
            Node::Float(bits) => k.constant(ty, f64::from_bits(bits)),
            Node::Position(position) => expression.position(position, inputs, cell),
            Node::FromIndex(x) => narrowed(input(x)).to(ty),
            Node::Unary(function, x) => functions::unary(function, input(x)),
            Node::Binary(Binary::Divide, x, y) => {
                functions::divide(input(x), input(y), gemm.epilogue.precision)
            }
            Node::Binary(function, x, y) => match (function, factors(x), factors(y)) {
                (Binary::Add, Some([a, b]), _) => input(a).mul_add(input(b), input(y)),
                (Binary::Add, _, Some([a, b])) => input(a).mul_add(input(b), input(x)),
                _ => functions::binary(function, input(x), input(y)),
            },
            Node::Select(condition, x, y) => {
                self.holds(condition, cell).select(self.value(x, cell), self.value(y, cell))
            }
            Node::Activate(activation, x) => activations::activate(activation, input(x), precision),
            Node::Slope(activation, x) => activations::slope(activation, input(x), precision),
            Node::Round(dtype, x) => functions::round(dtype, input(x)),
        };
        *self.known[cell][id.index()].insert(value)
    }

    /// Whether the node `id` is not zero at number `cell` of the cells. A comparison says so without becoming a number.
    fn holds(&mut self, id: NodeId, cell: usize) -> Value<'k> {
        let gemm = self.expression.gemm;
        let comparison = match gemm.epilogue.graph.nodes()[id.index()] {
            // A narrower integer could wrap to zero.
            Node::FromIndex(x) if type_of(gemm, id).is_float() => return self.holds(x, cell),
            Node::Binary(function, x, y) => {
                functions::compare(function, self.value(x, cell), self.value(y, cell))
            }
            _ => None,
        };
        comparison.unwrap_or_else(|| self.value(id, cell).ne(0))
    }

    /// Evaluates the node `id`, which reads `table` at `indices`, at every cell, so that its loads are in flight together.
    fn look_up(&mut self, id: NodeId, table: usize, indices: [NodeId; 2]) -> Vec<Value<'k>> {
        let (Expression { gemm, tables, .. }, Inputs { tile, cells, .. }) = (self.expression, self.inputs);
        let [rows, columns] = indices.map(|index| self.everywhere(index));
        self.keep(id, tables[table].read(&tile.batch, cells, 1 - gemm.row_axis(), [&rows, &columns]))
    }

    /// Evaluates the node `id`, which is the sum of `row` of `table`, at every cell.
    fn add_up(&mut self, id: NodeId, table: usize, row: NodeId) -> Vec<Value<'k>> {
        let (Expression { gemm, tables, row_sharers, .. }, tile) = (self.expression, self.inputs.tile);
        let varies = |node| matches!(node, Node::Position(Position::Column) | Node::Operand(_));
        let sharers = if gemm.epilogue.graph.depends_on(varies)[row.index()] { &[][..] } else { row_sharers };
        let rows = self.everywhere(row);
        self.keep(id, row_sums(&tables[table].view, &tile.batch, &rows, type_of(gemm, id), sharers))
    }

    /// The value of the node `id` at each cell.
    fn everywhere(&mut self, id: NodeId) -> Vec<Value<'k>> {
        (0..self.known.len()).map(|cell| self.value(id, cell)).collect()
    }

    /// Takes `numbers` as the values of the node `id` at each cell, and gives them in its type.
    fn keep(&mut self, id: NodeId, numbers: Vec<Value<'k>>) -> Vec<Value<'k>> {
        let ty = type_of(self.expression.gemm, id);
        let keep =
            |(known, number): (&mut Vec<Option<_>>, Value<'k>)| *known[id.index()].insert(number.to(ty));
        self.known.iter_mut().zip(numbers).map(keep).collect()
    }
}

fn type_of(gemm: &Gemm, id: NodeId) -> Type {
    if gemm.epilogue.graph.is_index(id) { Type::I64 } else { Type::holding(gemm.epilogue.dtype) }
}
