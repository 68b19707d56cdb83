//! A problem turned the way that the kernels like, and bound to its data.

use std::borrow::Cow;

use warploom_core::{Axis, HostInputs, HostMatrixMut, Node, Problem, Reduction, Result, Scalar, ensure};

use crate::gather::side_input;
use crate::view::{Batch, Output, Scattered};

/// Everything that the threads share.
pub(crate) struct Job<'a> {
    pub problem: Cow<'a, Problem>,
    pub a: Batch<'a>,
    pub b: Batch<'a>,
    /// The second weight, beside B.
    pub up: Option<Batch<'a>>,
    /// `None` stands for the output.
    pub operands: Vec<Option<Batch<'a>>>,
    pub scalars: &'a [Scalar],
    /// The first output, if it has an address map.
    pub scattered: Option<Scattered<'a>>,
}

/// What is written by row and column.
pub(crate) struct Outputs<'a> {
    /// Those of M x N, in order.
    pub tiled: Output<'a>,
    pub reduced: Vec<(Reduction, Output<'a>)>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(
        problem: &'a Problem,
        inputs: &HostInputs<'a>,
        outputs: Vec<HostMatrixMut<'a>>,
    ) -> Result<(Self, Outputs<'a>)> {
        check_bindings(problem, inputs, outputs.len())?;
        let mut problem = Cow::Borrowed(problem);
        let (mut a, mut b) = (("A", inputs.a), ("B", inputs.b));
        if is_better_transposed(&problem) {
            (problem, a, b) = (Cow::Owned(problem.transposed()), b, a);
        }
        let Problem { m, n, k, ref batch, ref epilogue, .. } = *problem;

        let (mut tiled, mut reduced, mut scattered) = (Vec::new(), Vec::new(), None);
        for (index, data) in outputs.into_iter().enumerate() {
            let extra = index.checked_sub(1).map(|index| &epilogue.extras[index]);
            match (extra.map(|extra| (&extra.matrix, extra.reduction)), epilogue.scatter) {
                (None, None) => tiled.push((&problem.output, data)),
                (None, Some(scatter)) => {
                    scattered = Some(Scattered::new(problem.output.dtype, scatter.extent, data)?)
                }
                (Some((matrix, None)), _) => tiled.push((matrix, data)),
                (Some((matrix, Some(reduction))), _) => {
                    reduced.push((
                        reduction,
                        Output::new(batch, reduction.shape([m, n]), vec![(matrix, data)])?,
                    ));
                }
            }
        }
        let tiled = Output::new(batch, [m, n], tiled)?;

        let operand = |(matrix, data): (_, &Option<_>)| {
            data.map(|data| Batch::new("an operand", matrix, batch, [m, n], data)).transpose()
        };
        let up = problem
            .up
            .as_ref()
            .map(|up| Batch::new("up", &up.matrix, batch, [k, n], side_input(inputs, problem.up_input())?));
        let job = Self {
            a: Batch::new(a.0, &problem.a, batch, [m, k], a.1)?,
            b: Batch::new(b.0, &problem.b, batch, [k, n], b.1)?,
            up: up.transpose()?,
            operands: problem.operands.iter().zip(&inputs.operands).map(operand).collect::<Result<_>>()?,
            scalars: inputs.scalars,
            scattered,
            problem,
        };
        Ok((job, Outputs { tiled, reduced }))
    }
}

fn check_bindings(problem: &Problem, inputs: &HostInputs, outputs: usize) -> Result<()> {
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
    let wanted = 1 + problem.epilogue.extras.len();
    ensure!(
        outputs == wanted,
        Invalid,
        "the epilogue has {wanted} results, but {outputs} outputs were given"
    );
    Ok(())
}

/// Vectors run along N, so N should be long enough to fill them, and then the output's dense axis.
fn is_better_transposed(problem: &Problem) -> bool {
    const SHORT: u64 = 16;
    if let Some(up) = &problem.up {
        return up.axis == Axis::Row;
    }
    // Turning would change the order of a row's reduction with M.
    if problem.epilogue.extras.iter().any(|extra| extra.reduction.is_some()) {
        return false;
    }
    let [down, across] = problem.output.strides.map(i64::unsigned_abs);
    if problem.m.min(problem.n) <= SHORT { problem.n < problem.m } else { down < across }
}
