//! A problem bound to its data, and transposed if that suits the kernels.

use std::borrow::Cow;
use std::ops::Range;

use warploom_core::{
    Groups, HostInputs, HostMatrixMut, Matrix, Node, OperandId, Problem, Reduction, Result, Scalar, Slot,
    Stored, ensure, error,
};

use crate::kernels::small;
use crate::operand::{Operands, bind, index};
use crate::view::Batch;
use crate::view::output::{Output, Scattered};

/// Everything that the threads share.
pub(crate) struct Job<'a> {
    pub problem: Cow<'a, Problem>,
    pub a: Operands<'a>,
    pub b: Operands<'a>,
    /// The second weight, beside B.
    pub up: Option<Operands<'a>>,
    /// The rows of each matrix of the batch, if they are groups.
    pub groups: Option<Vec<Range<usize>>>,
    /// `None` stands for the output.
    pub operands: Vec<Option<Batch<'a>>>,
    pub scalars: &'a [Scalar],
    pub tables: Vec<Batch<'a>>,
    /// The outputs that have address maps, in order.
    pub scattered: Vec<Scattered<'a>>,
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
        let mut a = Operands::new("A", (OperandId::A, 0), problem, inputs)?;
        let mut b = Operands::new("B", (OperandId::B, 0), problem, inputs)?;
        let up = problem
            .is_gated()
            .then(|| Operands::new("up", (OperandId::B, 1), problem, inputs))
            .transpose()?;
        let ends = bind("the groups' ends", Slot::Ends(OperandId::A), problem, inputs)?;
        let groups = ends.map(|ends| ranges_of(&ends, problem.batch_count(), problem.m)).transpose()?;
        let mut problem = Cow::Borrowed(problem);
        if is_better_transposed(&problem) {
            (problem, a, b) = (Cow::Owned(problem.transposed()), b, a);
        }
        let Problem { m, n, ref batch, ref epilogue, .. } = *problem;

        let (mut tiled, mut reduced, mut scattered) = (Vec::new(), Vec::new(), Vec::new());
        for (Stored { matrix, reduction, scatter, .. }, data) in problem.results().zip(outputs) {
            match (reduction, scatter) {
                (Some(reduction), _) => {
                    reduced.push((
                        reduction,
                        Output::new(batch, reduction.shape([m, n]), vec![(matrix, data)])?,
                    ));
                }
                (_, Some(scatter)) => scattered.push(Scattered::new(matrix.dtype, scatter.extent, data)?),
                _ => tiled.push((matrix, data)),
            }
        }
        let tiled = match problem.a.rows.groups {
            None => Output::new(batch, [m, n], tiled)?,
            Some(_) => shared_by_groups([m, n], tiled)?,
        };

        let operand = |(matrix, data): (_, &Option<_>)| {
            data.map(|data| Batch::new("an operand", matrix, batch, [m, n], data)).transpose()
        };
        let table = |index| {
            let table = bind("a table", Slot::Table(index), &problem, inputs)?;
            table.ok_or_else(|| error!(Invalid, "the epilogue's table {index} is missing"))
        };
        let job = Self {
            tables: (0..epilogue.tables.len()).map(table).collect::<Result<_>>()?,
            a,
            b,
            up,
            groups,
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

/// The share of an axis of `size` that each of `count` groups has, by their `ends`.
pub(crate) fn ranges_of(ends: &Batch, count: u64, size: u64) -> Result<Vec<Range<usize>>> {
    let (count, mut groups) = (count as usize, Vec::new());
    groups
        .try_reserve_exact(count)
        .map_err(|_| error!(OutOfMemory, "the host has no memory for {count} groups"))?;
    let ends = (0..count).map(|group| index(ends.matrix(group), 0).cast_signed() as i64);
    groups.extend(Groups::rows(ends, size).map(|rows| rows.start as usize..rows.end as usize));
    Ok(groups)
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
    if problem.is_quantized() || problem.is_grouped() || problem.is_gated() || small::suits_directly(problem)
    {
        return false;
    }
    // Transposing would change the order of a row's reduction with M, and a partner is in its own row.
    if problem.results().any(|result| result.reduction.is_some()) || !problem.epilogue.partners.is_empty() {
        return false;
    }
    let [down, across] = problem.output.strides.map(i64::unsigned_abs);
    if problem.m.min(problem.n) <= SHORT && problem.m != problem.n {
        problem.n < problem.m
    } else {
        down < across
    }
}
