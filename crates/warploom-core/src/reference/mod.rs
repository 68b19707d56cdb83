//! Checks a product against a naive evaluation in f64, or in exact wrapping integers.
//!
//! Each value is carried with the interval in which a back end that keeps the contract must land. An element
//! passes if it lies between the interval's two ends, each rounded to the output's type. `docs/numerics.md`
//! derives the bound. No back end shares this arithmetic.

mod activations;
mod functions;
mod graph;
mod interval;
mod operands;
mod reduction;
mod report;
mod sum;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use crate::random::Random;
use crate::{
    DType, Groups, HostInputs, HostMatrix, Matrix, OperandId, Partner, Problem, Reduction, Result, Scalar,
    Scatter, Slot, Stored, element, error, memory,
};
use graph::Leaves;
use interval::Interval;
use reduction::Folded;
pub use report::Report;
use terms::SumReader;

/// Which elements [`check`] compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every element.
    All,
    /// Every element of a small product. Of a large one, the four edges and where scattered rows and columns cross,
    /// in the first and last matrices of the batch and a few between. Reducing a whole matrix takes all of it.
    Sampled,
}

/// What a device's matrix instructions do with a subnormal f16 or bf16 operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subnormals {
    /// It is multiplied as it is.
    Kept,
    /// It is taken as zero, as on gfx90a.
    Flushed,
}

/// Up to this many multiplies, sampling takes everything.
const MOST_UNSAMPLED: u64 = 1 << 25;
/// How many rows and columns cross in a sample, and how many rows of A are decoded at once.
const SAMPLED: u64 = 64;
/// Long rows are decoded fewer at a time, so that they have about this many elements together.
const ELEMENTS_AT_ONCE: u64 = 1 << 22;
/// How many matrices are sampled between a batch's first and last.
const SAMPLED_MATRICES: u64 = 2;

/// Compares `output` with the reference.
///
/// # Errors
///
/// [`Internal`](crate::ErrorKind::Internal) names the first element outside its bound. The host may also lack the
/// memory for one row of an operand in f64.
///
/// # Panics
///
/// If an operand is `None`. For an addend in place, pass a copy of the output as it was before the product.
pub fn check(
    problem: &Problem,
    inputs: &HostInputs,
    output: HostMatrix,
    coverage: Coverage,
) -> Result<Report> {
    check_all(problem, inputs, &[output], coverage, Subnormals::Kept)
}

/// Compares all `outputs` of `problem`, in order, with the reference. `subnormals` says how the device that computed
/// them treats those. It fails and panics as [`check`] does.
pub fn check_all(
    problem: &Problem,
    inputs: &HostInputs,
    outputs: &[HostMatrix],
    coverage: Coverage,
    subnormals: Subnormals,
) -> Result<Report> {
    let mut checker = Checker {
        problem,
        inputs,
        outputs,
        subnormals,
        coarse: problem.coarse_nodes(),
        folds: HashMap::new(),
        report: Report::default(),
    };
    if problem.is_empty() {
        return checker.empty_reductions().map(|()| checker.report);
    }
    let (m, n, k) = (problem.m, problem.n, problem.whole_k());
    if problem.is_grouped() {
        return checker.groups(coverage).map(|()| checker.report);
    }
    let work = [m, n, k.max(16)].into_iter().fold(problem.batch_count(), u64::saturating_mul);
    if coverage == Coverage::All || work <= MOST_UNSAMPLED {
        for batch in 0..problem.batch_count() {
            checker.crossings(batch, 0..m, 0..n)?;
        }
        return Ok(checker.report);
    }
    let mut random = Random::new(work);
    let mut reductions = problem.results().filter_map(|result| result.reduction);
    let needs_all = reductions.any(|reduction| reduction.span == [None; 2]);
    for batch in
        ends(problem.batch_count()).chain(between(problem.batch_count(), SAMPLED_MATRICES, &mut random))
    {
        if needs_all {
            checker.crossings(batch, 0..m, 0..n)?;
            continue;
        }
        checker.sample(batch, 0..m, &mut random)?;
    }
    Ok(checker.report)
}

/// The first and last indices below `size`.
fn ends(size: u64) -> impl Iterator<Item = u64> + Clone {
    [0, size - 1].into_iter().take(size.min(2) as usize)
}

/// One index from each of up to `count` equal stretches between the [`ends`] of `size`.
fn between(size: u64, count: u64, random: &mut Random) -> std::vec::IntoIter<u64> {
    let inner = size.saturating_sub(2);
    let count = count.min(inner);
    let start = |stretch: u64| 1 + stretch * inner / count;
    let indices: Vec<_> = (0..count).map(|i| start(i) + random.below(start(i + 1) - start(i))).collect();
    indices.into_iter()
}

/// A node's value in the reference.
#[derive(Clone, Copy, Debug)]
enum Value {
    Exact(i64),
    Within(Interval),
}

/// An output's number, and a position in it.
type FoldKey = (usize, [u64; 3]);

struct Checker<'a> {
    problem: &'a Problem,
    inputs: &'a HostInputs<'a>,
    outputs: &'a [HostMatrix<'a>],
    subnormals: Subnormals,
    /// Which nodes may take their coarse forms.
    coarse: Vec<bool>,
    /// The reductions that are under way.
    folds: HashMap<FoldKey, Folded>,
    report: Report,
}

impl<'a> Checker<'a> {
    /// Checks the four edges of some `rows` of one matrix of the `batch`, and scattered elements between.
    fn sample(&mut self, batch: u64, rows: Range<u64>, random: &mut Random) -> Result<()> {
        let (count, n, shift) = (rows.end - rows.start, self.problem.n, |row| rows.start + row);
        self.crossings(batch, ends(count).map(shift), 0..n)?;
        self.crossings(batch, rows.start + 1..rows.end - 1, ends(n))?;
        self.crossings(batch, between(count, SAMPLED, random).map(shift), between(n, SAMPLED, random))
    }

    /// Each group's share of an axis of `size`, by the ends in `slot`.
    fn ranges(&self, slot: Slot, size: u64) -> impl Iterator<Item = Range<u64>> + use<'a> {
        let (problem, stored) =
            (self.problem, self.inputs.get(self.problem, slot).expect("the ends are no output"));
        let ends = problem.matrix(slot).expect("the problem has groups");
        let end = move |group| reader(problem, ends, stored, group)(0, 0).bits(DType::I64) as i64;
        Groups::rows((0..problem.batch_count()).map(end), size)
    }

    /// Of a large grouped product, samples the first and last groups that have rows, and the others' corners.
    fn groups(&mut self, coverage: Coverage) -> Result<()> {
        let Problem { m, n, k, .. } = *self.problem;
        let rows = self.ranges(Slot::Ends(OperandId::A), m);
        let mut groups = (0..).zip(rows).filter(|(_, rows)| !rows.is_empty()).peekable();
        let work = [n, k.max(16)].into_iter().fold(m, u64::saturating_mul);
        while let Some((group, rows)) = groups.next() {
            if coverage == Coverage::All || work <= MOST_UNSAMPLED {
                self.crossings(group, rows, 0..n)?;
            } else if rows.start == 0 || groups.peek().is_none() {
                self.sample(group, rows, &mut Random::new(work))?;
            } else {
                self.crossings(group, ends(rows.end - rows.start).map(|row| rows.start + row), ends(n))?;
            }
        }
        Ok(())
    }

    /// Checks the elements where `rows` cross `columns`.
    fn crossings(
        &mut self,
        batch: u64,
        rows: impl Iterator<Item = u64>,
        columns: impl Iterator<Item = u64> + Clone,
    ) -> Result<()> {
        let Self { problem, inputs, .. } = *self;
        let open = |slot| {
            let matrix = problem.matrix(slot)?;
            Some(reader(problem, matrix, inputs.get(problem, slot).expect("a copy of the old output"), batch))
        };
        let (terms, k_ends) = (terms::products(problem), Slot::KEnds(OperandId::A));
        let steps = problem.matrix(k_ends).and_then(|_| self.ranges(k_ends, problem.k).nth(batch as usize));
        let [a, b] = OperandId::BOTH
            .map(|id| SumReader::new(problem, &terms, (id, steps.clone()), self.subnormals, open));
        let operands: Vec<_> =
            (0..problem.operands.len()).map(Slot::EpilogueOperand).filter_map(open).collect();

        let tables: Vec<_> = (0..problem.epilogue.tables.len()).map(Slot::Table).filter_map(open).collect();
        let element = |table: usize, indices: [i64; 2]| {
            let ([row, column], [rows, columns]) =
                (indices.map(i64::cast_unsigned), problem.shape(Slot::Table(table)));
            if row < rows && column < columns { tables[table](row, column) } else { Scalar::Integer(0) }
        };

        let mut values = Vec::new();
        let (mut rows, at_once) =
            (rows.peekable(), ELEMENTS_AT_ONCE.div_ceil(problem.whole_k().max(1)).min(SAMPLED));
        while rows.peek().is_some() {
            let decode = |row| Ok((row, a.rows(row)?));
            let block: Vec<_> = rows.by_ref().take(at_once as usize).map(decode).collect::<Result<_>>()?;
            for column in columns.clone() {
                let b_rows = b.rows(column)?;
                let of_partner = |it: &Partner| Ok(b.rows(it.column(column))?.swap_remove(it.is_up.into()));
                let partners =
                    problem.epilogue.partners.iter().map(of_partner).collect::<Result<Vec<_>>>()?;
                for &(row, ref a_rows) in &block {
                    let up = || sum::dot(problem, &a_rows[a_rows.len() - 1], &b_rows[b_rows.len() - 1]);
                    let leaves = Leaves {
                        sum: sum::dot(problem, &a_rows[0], &b_rows[0]),
                        up: problem.is_gated().then(up),
                        partners: partners.iter().map(|b_row| sum::dot(problem, &a_rows[0], b_row)).collect(),
                        position: [batch, row, column],
                        operand: &|index| operands[index](row, column),
                        element: &element,
                        scalars: inputs.scalars,
                    };
                    graph::evaluate(problem, &self.coarse, &leaves, &mut values);
                    self.results(leaves.position, &values)?;
                }
            }
        }
        Ok(())
    }

    /// Checks that each reduction of an empty product holds the reduction of no numbers.
    fn empty_reductions(&mut self) -> Result<()> {
        let problem @ &Problem { m, n, .. } = self.problem;
        for (output, Stored { matrix, reduction, .. }) in problem.results().enumerate() {
            let Some(reduction @ Reduction { fold, .. }) = reduction else { continue };
            let ([rows, columns], value) =
                (reduction.shape([m, n]), reduction::identity(fold, problem.epilogue_type()));
            for index in
                0..problem.batch.iter().fold(rows * columns, |count, &size| count.saturating_mul(size))
            {
                let position @ [batch, row, column] =
                    [index / columns / rows, index / columns % rows, index % columns];
                let got = reader(problem, matrix, self.outputs[output], batch)(row, column);
                self.expect(output, matrix.dtype, position, got, value)?;
            }
        }
        Ok(())
    }

    /// Checks the element at a batch, row and column of each output, and each reduction that this element completes.
    fn results(&mut self, [batch, row, column]: [u64; 3], values: &[Value]) -> Result<()> {
        let problem @ &Problem { m, n, .. } = self.problem;
        for (output, Stored { node, matrix, reduction, scatter }) in problem.results().enumerate() {
            let (mut position, mut value) = ([batch, row, column], values[node.index()]);
            if let Some(reduction) = reduction {
                let ([rows, columns], dtype) = (reduction.shape([m, n]), problem.epilogue_type());
                position[1..].copy_from_slice(&reduction.place([row, column]));
                let join = |earlier: Folded| earlier.join(Folded::of(value), reduction.fold, dtype);
                let folded = self.folds.remove(&(output, position)).map_or(Folded::of(value), join);
                if folded.count < (m / rows) * (n / columns) {
                    let count = self.folds.len() + 1;
                    self.folds.try_reserve(1).map_err(|_| memory::exhausted::<(FoldKey, Folded)>(count))?;
                    self.folds.insert((output, position), folded);
                    continue;
                }
                value = folded.finish(reduction.fold, dtype);
            }
            let data @ HostMatrix { bytes, origin } = self.outputs[output];
            let got = match scatter {
                None => reader(problem, matrix, data, batch)(position[1], position[2]),
                Some(Scatter { offset, valid, extent }) => match [offset, valid].map(|id| values[id.index()])
                {
                    [Value::Exact(offset), Value::Exact(valid)] if valid != 0 && (offset as u64) < extent => {
                        element::read(
                            matrix.dtype,
                            &bytes[origin + offset as usize * matrix.dtype.bytes() as usize..],
                        )
                    }
                    _ => continue,
                },
            };
            self.expect(output, matrix.dtype, position, got, value)?;
        }
        Ok(())
    }

    fn expect(
        &mut self,
        output: usize,
        dtype: DType,
        [batch, row, column]: [u64; 3],
        got: Scalar,
        value: Value,
    ) -> Result<()> {
        self.report.count(dtype, got, value).map_err(|(want, bound)| {
            let output = if output > 0 { format!("output {output}, ") } else { String::new() };
            error!(
                Internal,
                "the result is wrong at {output}batch {batch}, row {row}, column {column}: got {got}, want {want} \
                 within {bound:.3e}"
            )
        })
    }
}

/// Reads `matrix` at index `batch` of the batch, by row and column.
fn reader<'a>(
    problem: &Problem,
    matrix: &'a Matrix,
    data: HostMatrix<'a>,
    batch: u64,
) -> impl Fn(u64, u64) -> Scalar + use<'a> {
    let first = matrix.batch_offset(&problem.batch, batch);
    move |row, column| {
        let offset = first + row as i64 * matrix.strides[0] + column as i64 * matrix.strides[1];
        let start = data.origin as i64 + offset * i64::from(matrix.dtype.bytes());
        element::read(matrix.dtype, &data.bytes[start as usize..])
    }
}
