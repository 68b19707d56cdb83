//! The epilogue's expression, and the one rounding that follows it.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use warploom_core::{Activation, Binary, Node};
use warploom_kernel::{Builder, Precision, Type, Value};

use crate::job::Job;
use crate::scheduler::Work;
use crate::tile::{Cells, View};

pub(crate) struct Expression<'k> {
    k: &'k Builder,
    job: &'k Job,
    ty: Type,
    operands: Vec<View<'k>>,
    /// For each node, its value if it is a scalar.
    scalars: Vec<Option<Value<'k>>>,
}

impl<'k> Expression<'k> {
    pub(crate) fn new(k: &'k Builder, job: &'k Job) -> Self {
        let ty = Type::holding(job.epilogue_type);
        let scalar = |node: &Node| {
            if let Node::Scalar { index, .. } = *node { Some(k.scalar(index, ty)) } else { None }
        };
        Self {
            k,
            job,
            ty,
            operands: job.operands.iter().map(|operand| View::broadcasting(k, operand)).collect(),
            scalars: job.epilogue.nodes().iter().map(scalar).collect(),
        }
    }

    /// The output's elements for the full sums at some cells of a tile, packed in the cells' order.
    pub(crate) fn apply(&self, work: &Work<'k>, cells: &Cells<'k>, sums: Vec<Value<'k>>) -> Vec<Value<'k>> {
        let read = |view: &View<'k>| view.read(view.window(&work.batch, work.corner), cells);
        let operands: Vec<_> = self.operands.iter().map(read).collect();
        let result = |(cell, sum)| self.evaluate(sum, |operand| operands[operand][cell]);
        self.k.pack(self.job.output.dtype, &sums.into_iter().enumerate().map(result).collect::<Vec<_>>())
    }

    /// The graph's result for one cell.
    fn evaluate(&self, sum: Value<'k>, operand: impl Fn(usize) -> Value<'k>) -> Value<'k> {
        let mut values: Vec<Value<'k>> = Vec::with_capacity(self.scalars.len());
        for (node, scalar) in self.job.epilogue.nodes().iter().zip(&self.scalars) {
            values.push(match *node {
                Node::Sum => sum.to(self.ty),
                Node::Operand(index) => operand(index).to(self.ty),
                Node::Scalar { .. } => scalar.expect("every scalar node has its parameter"),
                Node::Binary(Binary::Add, a, b) => values[a.index()] + values[b.index()],
                Node::Binary(Binary::Multiply, a, b) => values[a.index()] * values[b.index()],
                Node::Activate(activation, x) => self.activate(activation, values[x.index()]),
                _ => unreachable!("a job refuses other nodes"),
            });
        }
        values[self.job.epilogue.result().index()]
    }

    fn activate(&self, activation: Activation, x: Value<'k>) -> Value<'k> {
        let precision = if self.job.output.dtype.bytes() <= 2 { Precision::Coarse } else { Precision::Full };
        let gated = |odd: Value<'k>| (x * 0.5).mul_add(odd, x * 0.5);
        match activation {
            Activation::Relu => (!x.lt(0)).select(x, 0),
            Activation::Gelu => gated((x * FRAC_1_SQRT_2).erf()),
            Activation::GeluTanh => {
                let slope = FRAC_2_PI.sqrt();
                gated((x * (x * x).mul_add(0.044715 * slope, slope)).tanh(precision))
            }
            Activation::Silu => x * x.sigmoid(precision),
            Activation::Sigmoid => x.sigmoid(precision),
            Activation::Tanh => x.tanh(precision),
            _ => unreachable!("{activation} has no formula"),
        }
    }
}
