//! The epilogue's expression at a thread's cells, and the one rounding that follows it.

use warploom_core::{Activation, Binary, Node, NodeId, Position};
use warploom_kernel::{Builder, Type, Value};

use super::{Reductions, functions};
use crate::math::oriented;
use crate::problem::{BATCH_AXIS, Gemm};
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

#[derive(Clone)]
pub(crate) struct Expression<'k> {
    pub(super) k: &'k Builder,
    pub(super) gemm: &'k Gemm,
    pub(super) inputs: Vec<View<'k>>,
    /// For each node, its value if it is a scalar.
    scalars: Vec<Option<Value<'k>>>,
    /// The sizes of the batch's axes but the first, if the expression counts matrices.
    inner_batch: Vec<Value<'k>>,

    /// Where this panel starts, if it is one: along M and N, and in matrices.
    origin: [Value<'k>; 3],
}

/// A thread's cells of a tile, with each input's elements there, which may still be on their way.
pub(crate) struct Inputs<'a, 'k> {
    pub tile: &'a OutputTile<'k>,
    pub cells: Cells<'k>,
    pub(super) elements: Vec<Vec<Element<'k>>>,
}

/// For each [stored](Gemm::stored) result, its rounded elements at a thread's cells, packed in the cells' order.
pub(crate) type Words<'k> = Vec<Vec<Value<'k>>>;

impl<'k> Expression<'k> {
    pub(crate) fn new(k: &'k Builder, gemm: &'k Gemm) -> Self {
        let scalar = |(id, node)| match node {
            Node::Scalar { index, .. } => Some(k.scalar(index, type_of(gemm, id))),
            _ => None,
        };

        let counts = |position| gemm.epilogue.graph.nodes().contains(&Node::Position(position));
        let inner_batch = gemm.batch.iter().skip(1).filter(|_| counts(Position::Batch));
        let positions = oriented(gemm.row_axis(), Position::Row, Position::Column);
        let origin = |axis: usize| match counts(*positions.get(axis).unwrap_or(&Position::Batch)) {
            true => k.wide_argument(gemm.epilogue.origin[axis] as i64).named(format!("panel_origin{axis}")),
            false => k.constant(Type::I64, 0),
        };
        Self {
            k,
            gemm,
            inputs: gemm.epilogue.inputs.iter().map(|input| View::broadcasting(k, input)).collect(),
            scalars: gemm.epilogue.graph.steps().map(scalar).collect(),
            inner_batch: inner_batch.map(|&size| k.argument(size as u32).named("batch_size")).collect(),

            origin: [0, 1, BATCH_AXIS].map(origin),
        }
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
        Inputs { tile, elements: self.inputs.iter().enumerate().map(load).collect(), cells }
    }

    /// The results at the cells of `inputs`: gives those that are stored, and adds the others to `reductions`. There is
    /// one of `accumulators` for each cell, and in a gated product then as many for up. A whole warp calls it together.
    pub(crate) fn apply(
        &self,
        inputs: &Inputs<'_, 'k>,
        accumulators: &[Value<'k>],
        reductions: &Reductions<'k>,
    ) -> Words<'k> {
        let reduced = self.gemm.epilogue.extras.iter().filter(|extra| extra.reduction.is_some());
        let nodes: Vec<_> =
            self.gemm.stored().map(|(node, _)| node).chain(reduced.map(|it| it.node)).collect();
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
        let mut results = vec![Vec::new(); nodes.len()];
        // Cell by cell, so that few values are alive at once.
        for cell in 0..inputs.cells.offsets.len() {
            let known = &mut vec![None; self.scalars.len()];
            for (values, &node) in results.iter_mut().zip(nodes) {
                values.push(self.value(node, inputs, accumulators, cell, known));
            }
        }
        results
    }

    fn value(
        &self,
        id: NodeId,
        inputs: &Inputs<'_, 'k>,
        accumulators: &[Value<'k>],
        cell: usize,
        known: &mut [Option<Value<'k>>],
    ) -> Value<'k> {
        if let Some(value) = known[id.index()] {
            return value;
        }
        let (k, ty, precision) = (self.k, type_of(self.gemm, id), self.gemm.epilogue.precision);
        let mut input = |id| self.value(id, inputs, accumulators, cell, known);
        let node = |id: NodeId| self.gemm.epilogue.graph.nodes()[id.index()];
        let value = match node(id) {
            Node::Sum => accumulators[cell].to(ty),
            Node::Up => accumulators[inputs.cells.offsets.len() + cell].to(ty),
            Node::Operand(index) => inputs.elements[index][cell].number(self.inputs[index].dtype).to(ty),
            Node::Scalar { .. } => self.scalars[id.index()].expect("every scalar node has its parameter"),
            Node::Integer(number) => k.constant(Type::I64, number).to(ty),
            Node::Float(bits) => k.constant(ty, f64::from_bits(bits)),
            Node::Position(position) => self.position(position, inputs, cell),
            Node::FromIndex(x) => input(x).to(ty),
            Node::Unary(function, x) => functions::unary(function, input(x)),
            Node::Binary(Binary::Divide, x, y) => functions::divide(input(x), input(y), precision),
            Node::Binary(function, x, y) => functions::binary(function, input(x), input(y)),
            Node::Select(condition, x, y) => input(condition).ne(0).select(input(x), input(y)),
            Node::Activate(activation, x) => match (activation, node(x)) {
                // Cells share the half of a bias, so half of the sum takes each of them one instruction, not two.
                (Activation::Gelu | Activation::GeluTanh, Node::Binary(Binary::Add, sum, bias)) => {
                    functions::gelu(activation, input(sum).mul_add(0.5, input(bias) * 0.5), precision)
                }
                _ => functions::activate(activation, input(x), precision),
            },
            Node::Round(dtype, x) => functions::round(dtype, input(x)),
        };
        *known[id.index()].insert(value)
    }

    fn position(&self, position: Position, inputs: &Inputs<'_, 'k>, cell: usize) -> Value<'k> {
        let Inputs { tile, cells, .. } = inputs;
        let axis = match position {
            Position::Row => self.gemm.row_axis(),
            Position::Column => 1 - self.gemm.row_axis(),
            Position::Batch => {
                let Some((&first, inner)) = tile.batch.split_first() else {
                    return self.origin[BATCH_AXIS];
                };
                let digits = inner.iter().zip(&self.inner_batch);
                return digits.fold(first, |index, (&digit, &size)| index * size + digit).to(Type::I64)
                    + self.origin[BATCH_AXIS];
            }
        };
        (tile.corner[axis] + cells.origin()[axis]).to(Type::I64)
            + self.origin[axis]
            + cells.offsets[cell][axis]
    }
}

fn type_of(gemm: &Gemm, id: NodeId) -> Type {
    if gemm.epilogue.graph.is_index(id) { Type::I64 } else { Type::holding(gemm.epilogue.dtype) }
}
