//! A problem turned the way that the kernels like, and bound to its data.

use std::borrow::Cow;

use warploom_core::{HostInputs, HostMatrixMut, Matrix, Node, Problem, Result, Scalar, ensure};

use crate::view::{Batch, Output};

/// Everything that a product reads.
pub(crate) struct Job<'a> {
    pub problem: Cow<'a, Problem>,
    pub a: Batch<'a>,
    pub b: Batch<'a>,
    /// `None` stands for the output.
    pub operands: Vec<Option<Batch<'a>>>,
    pub scalars: &'a [Scalar],
}

impl<'a> Job<'a> {
    pub(crate) fn new(
        problem: &'a Problem,
        inputs: &HostInputs<'a>,
        output: HostMatrixMut<'a>,
    ) -> Result<(Self, Output<'a>)> {
        check_bindings(problem, inputs)?;
        let mut problem = Cow::Borrowed(problem);
        while can_fold_batch(&problem) {
            fold_batch(problem.to_mut());
        }
        let (mut a, mut b) = (("A", inputs.a), ("B", inputs.b));
        if is_better_transposed(&problem) {
            (problem, a, b) = (Cow::Owned(problem.transposed()), b, a);
        }
        let Problem { m, n, k, ref batch, .. } = *problem;
        let operand = |(matrix, data): (_, &Option<_>)| {
            data.map(|data| Batch::new("an operand", matrix, batch, [m, n], data)).transpose()
        };
        let output = Output::new(&problem.output, batch, [m, n], output)?;
        let job = Self {
            a: Batch::new(a.0, &problem.a, batch, [m, k], a.1)?,
            b: Batch::new(b.0, &problem.b, batch, [k, n], b.1)?,
            operands: problem.operands.iter().zip(&inputs.operands).map(operand).collect::<Result<_>>()?,
            scalars: inputs.scalars,
            problem,
        };
        Ok((job, output))
    }
}

fn check_bindings(problem: &Problem, inputs: &HostInputs) -> Result<()> {
    let (operands, scalars) = (inputs.operands.len().min(problem.operands.len()), inputs.scalars.len());
    for node in problem.epilogue.nodes() {
        match *node {
            Node::Operand(index) => {
                ensure!(index < operands, Invalid, "the epilogue reads operand {index}, but has {operands}")
            }
            Node::Scalar { index, .. } => {
                ensure!(index < scalars, Invalid, "the epilogue reads scalar {index}, but has {scalars}")
            }
            _ => {}
        }
    }
    Ok(())
}

/// Whether the last batch axis only continues the rows against one B, which is then packed once for all.
fn can_fold_batch(problem: &Problem) -> bool {
    let Some(&size) = problem.batch.last() else { return false };
    let continues = |matrix: &Matrix| {
        let after_rows = i128::from(matrix.strides[0]) * i128::from(problem.m);
        matrix.batch_strides.last().is_some_and(|&stride| problem.m == 1 || i128::from(stride) == after_rows)
    };
    problem.b.batch_strides.last() == Some(&0)
        && problem.m.checked_mul(size).is_some()
        && [&problem.a, &problem.output].into_iter().chain(&problem.operands).all(continues)
}

fn fold_batch(problem: &mut Problem) {
    for matrix in [&mut problem.a, &mut problem.output].into_iter().chain(&mut problem.operands) {
        if let Some(stride) = matrix.batch_strides.pop().filter(|_| problem.m == 1) {
            matrix.strides[0] = stride;
        }
    }
    problem.b.batch_strides.pop();
    problem.m *= problem.batch.pop().unwrap_or(1);
}

/// Vectors run along N, so N should be long enough to fill them, and then the output's dense axis.
fn is_better_transposed(problem: &Problem) -> bool {
    const SHORT: u64 = 16;
    let [down, across] = problem.output.strides.map(i64::unsigned_abs);
    if problem.m.min(problem.n) <= SHORT { problem.n < problem.m } else { down < across }
}
