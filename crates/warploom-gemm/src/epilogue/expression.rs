//! The epilogue's expression at a thread's cells, and the one rounding that follows it.

use warploom_core::{Activation, Binary, Node, NodeId, Position};
use warploom_kernel::{Builder, Layout, Type, Value};

use super::extra::ExtraOutput;
use super::functions;
use crate::job::Job;
use crate::scheduler::Work;
use crate::tile::{Cells, Element, View};

#[derive(Clone)]
pub(crate) struct Expression<'k> {
    k: &'k Builder,
    job: &'k Job,
    pub(super) operands: Vec<View<'k>>,
    /// For each node, its value if it is a scalar.
    scalars: Vec<Option<Value<'k>>>,
    /// The sizes of the batch's axes but the first, if the expression counts matrices.
    inner_batch: Vec<Value<'k>>,
    extras: Vec<ExtraOutput<'k>>,
}

/// A thread's cells of a tile, with each operand's elements there, which may still be on their way.
pub(crate) struct Inputs<'a, 'k> {
    work: &'a Work<'k>,
    pub cells: Cells<'k>,
    operands: Vec<Vec<Element<'k>>>,
}

impl<'k> Expression<'k> {
    /// For a kernel whose warps hold their cells in that layout.
    pub(crate) fn new(k: &'k Builder, job: &'k Job, layout: &Layout) -> Self {
        let scalar = |(id, node)| match node {
            Node::Scalar { index, .. } => Some(k.scalar(index, type_of(job, id))),
            _ => None,
        };
        let counts_matrices = job.epilogue.nodes().contains(&Node::Position(Position::Batch));
        let inner_batch = job.batch.iter().skip(1).filter(|_| counts_matrices);
        Self {
            k,
            job,
            operands: job.operands.iter().map(|operand| View::broadcasting(k, operand)).collect(),
            scalars: job.epilogue.steps().map(scalar).collect(),
            inner_batch: inner_batch.map(|&size| k.argument(size as u32)).collect(),
            extras: job.extras.iter().map(|extra| ExtraOutput::new(k, job, extra, layout)).collect(),
        }
    }

    /// Starts to load the operands at some cells of a tile.
    pub(crate) fn load<'a>(&self, work: &'a Work<'k>, cells: Cells<'k>) -> Inputs<'a, 'k> {
        self.load_unless(work, cells, |_, _| None)
    }

    /// The same, but for the operands that `at_hand` gives by their index.
    pub(super) fn load_unless<'a>(
        &self,
        work: &'a Work<'k>,
        cells: Cells<'k>,
        at_hand: impl Fn(usize, &Cells<'k>) -> Option<Vec<Element<'k>>>,
    ) -> Inputs<'a, 'k> {
        let load = |(index, view): (usize, &View<'k>)| {
            at_hand(index, &cells).unwrap_or_else(|| view.load(work.window(view), &cells))
        };
        Inputs { work, operands: self.operands.iter().enumerate().map(load).collect(), cells }
    }

    /// The first output's elements, packed in the cells' order. There is a full sum for each cell, and in a gated product
    /// then as many for up. Any other outputs are stored at once. A whole warp calls it together.
    pub(crate) fn apply(&self, inputs: &Inputs<'_, 'k>, sums: &[Value<'k>]) -> Vec<Value<'k>> {
        let extras = self.job.extras.iter().map(|extra| extra.node);
        let nodes: Vec<_> = [self.job.epilogue.result()].into_iter().chain(extras).collect();
        let results = self.evaluate(inputs, sums, &nodes);
        self.extras
            .iter()
            .zip(&results[1..])
            .for_each(|(extra, values)| extra.store(inputs.work, &inputs.cells, values));
        self.k.pack(self.job.output.dtype, &results[0])
    }

    /// For each of those nodes, its value at each cell. Indices need no sums.
    pub(super) fn evaluate(
        &self,
        inputs: &Inputs<'_, 'k>,
        sums: &[Value<'k>],
        nodes: &[NodeId],
    ) -> Vec<Vec<Value<'k>>> {
        let mut results = vec![Vec::new(); nodes.len()];
        // Cell by cell, so that few values are alive at once.
        for cell in 0..inputs.cells.offsets.len() {
            let known = &mut vec![None; self.scalars.len()];
            for (values, &node) in results.iter_mut().zip(nodes) {
                values.push(self.value(node, inputs, sums, cell, known));
            }
        }
        results
    }

    fn value(
        &self,
        id: NodeId,
        inputs: &Inputs<'_, 'k>,
        sums: &[Value<'k>],
        cell: usize,
        known: &mut [Option<Value<'k>>],
    ) -> Value<'k> {
        if let Some(value) = known[id.index()] {
            return value;
        }
        let (k, ty) = (self.k, type_of(self.job, id));
        let mut input = |id| self.value(id, inputs, sums, cell, known);
        let node = |id: NodeId| self.job.epilogue.nodes()[id.index()];
        let value = match node(id) {
            Node::Sum => sums[cell].to(ty),
            Node::Up => sums[inputs.cells.offsets.len() + cell].to(ty),
            Node::Operand(index) => inputs.operands[index][cell].number(self.operands[index].dtype).to(ty),
            Node::Scalar { .. } => self.scalars[id.index()].expect("every scalar node has its parameter"),
            Node::Integer(number) => k.constant(Type::I64, number).to(ty),
            Node::Float(bits) => k.constant(ty, f64::from_bits(bits)),
            Node::Position(position) => self.position(position, inputs, cell),
            Node::FromIndex(x) => input(x).to(ty),
            Node::Unary(function, x) => functions::unary(function, input(x)),
            Node::Binary(Binary::Divide, x, y) => functions::divide(input(x), input(y), self.job.precision),
            Node::Binary(function, x, y) => functions::binary(function, input(x), input(y)),
            Node::Select(condition, x, y) => input(condition).ne(0).select(input(x), input(y)),
            Node::Activate(activation, x) => match (activation, node(x)) {
                // Cells share the half of a bias, so half of the sum takes each of them one instruction, not two.
                (Activation::Gelu | Activation::GeluTanh, Node::Binary(Binary::Add, sum, bias)) => {
                    functions::gelu(
                        activation,
                        input(sum).mul_add(0.5, input(bias) * 0.5),
                        self.job.precision,
                    )
                }
                _ => functions::activate(activation, input(x), self.job.precision),
            },
            Node::Round(dtype, x) => functions::round(dtype, input(x)),
        };
        *known[id.index()].insert(value)
    }

    fn position(
        &self,
        position: Position,
        Inputs { work, cells, .. }: &Inputs<'_, 'k>,
        cell: usize,
    ) -> Value<'k> {
        let axis = match position {
            Position::Row => usize::from(self.job.swapped),
            Position::Column => usize::from(!self.job.swapped),
            Position::Batch => {
                let Some((&first, inner)) = work.batch.split_first() else {
                    return self.k.constant(Type::I64, 0);
                };
                let digits = inner.iter().zip(&self.inner_batch);
                return digits.fold(first, |index, (&digit, &size)| index * size + digit).to(Type::I64);
            }
        };
        (work.corner[axis] + cells.origin()[axis]).to(Type::I64) + cells.offsets[cell][axis]
    }
}

fn type_of(job: &Job, id: NodeId) -> Type {
    if job.epilogue.is_index(id) { Type::I64 } else { Type::holding(job.epilogue_type) }
}
