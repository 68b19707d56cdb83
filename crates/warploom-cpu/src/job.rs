//! A problem turned the way that the kernels like, and bound to its data.

use std::borrow::Cow;
use std::ops::Range;

use warploom_core::{
    Groups, HostInputs, HostMatrixMut, Matrix, Node, OperandId, Problem, Reduction, Result, Scalar, Slot,
    ensure,
};

use crate::gather::{bind, index};
use crate::view::{Batch, Output, Scattered};
use crate::weight::Weights;

/// Everything that the threads share.
pub(crate) struct Job<'a> {
    pub problem: Cow<'a, Problem>,
    pub a: Batch<'a>,
    pub b: Weights<'a>,
    /// The second weight, beside B.
    pub up: Option<Weights<'a>>,
    /// The rows of each matrix of the batch, if they are groups.
    pub groups: Option<Vec<Range<usize>>>,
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
        let (mut inputs, mut names) = (Cow::Borrowed(inputs), ["A", "B"]);
        if is_better_transposed(&problem) {
            inputs = Cow::Owned(HostInputs { a: inputs.b, b: inputs.a, ..inputs.into_owned() });
            (problem, names) = (Cow::Owned(problem.transposed()), ["B", "A"]);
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
        let tiled = match problem.a.rows.groups {
            None => Output::new(batch, [m, n], tiled)?,
            Some(_) => shared_by_groups([m, n], tiled)?,
        };

        let operand = |(matrix, data): (_, &Option<_>)| {
            data.map(|data| Batch::new("an operand", matrix, batch, [m, n], data)).transpose()
        };
        let job = Self {
            a: Batch::new(names[0], problem.a.data(), batch, [m, k], inputs.a)?,
            b: Weights::new(names[1], 0, &problem, &inputs)?,
            up: problem.is_gated().then(|| Weights::new("up", 1, &problem, &inputs)).transpose()?,
            groups: bind("the groups' ends", Slot::Ends(OperandId::A), &problem, &inputs)?
                .map(|ends| rows_of(&ends, &problem)),
            operands: problem.operands.iter().zip(&inputs.operands).map(operand).collect::<Result<_>>()?,
            scalars: inputs.scalars,
            scattered,
            problem,
        };
        Ok((job, Outputs { tiled, reduced }))
    }
}

/// Groups write different rows of one matrix, so the outputs are tiled as if there were no batch.
fn shared_by_groups<'a>(shape: [u64; 2], outputs: Vec<(&Matrix, HostMatrixMut<'a>)>) -> Result<Output<'a>> {
    let alone = |(matrix, data): (&Matrix, _)| (Matrix { batch_strides: Vec::new(), ..matrix.clone() }, data);
    let (matrices, data): (Vec<_>, Vec<_>) = outputs.into_iter().map(alone).unzip();
    Output::new(&[], shape, matrices.iter().zip(data).collect())
}

fn rows_of(ends: &Batch, problem: &Problem) -> Vec<Range<usize>> {
    let ends =
        (0..problem.batch_count() as usize).map(|group| index(ends.matrix(group), 0).cast_signed() as i64);
    Groups::rows(ends, problem.m).map(|rows| rows.start as usize..rows.end as usize).collect()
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
    if problem.is_quantized() || problem.is_grouped() || problem.is_gated() {
        return false;
    }
    // Turning would change the order of a row's reduction with M.
    if problem.epilogue.extras.iter().any(|extra| extra.reduction.is_some()) {
        return false;
    }
    let [down, across] = problem.output.strides.map(i64::unsigned_abs);
    if problem.m.min(problem.n) <= SHORT { problem.n < problem.m } else { down < across }
}
