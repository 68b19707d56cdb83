//! Checks a product against a naive evaluation in f64, or in exact wrapping integers.
//!
//! Each value is carried with the interval in which a back end that keeps the contract must land. An element
//! passes if it lies between the interval's two ends, each rounded to the output's type. `docs/numerics.md`
//! derives the bound. No back end shares this arithmetic.

mod graph;
mod interval;
mod sum;
#[cfg(test)]
mod tests;

use std::fmt;

use crate::random::Random;
use crate::{Error, HostInputs, HostMatrix, Matrix, Problem, Scalar, element, error};
use interval::Interval;
use sum::Line;

/// Which elements [`check`] compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every one.
    All,
    /// Every one of a small product. Of a large one, the four edges and a grid of scattered rows and columns,
    /// in the first and last matrices of the batch and a few between.
    Sampled,
}

/// What a passed [`check`] saw.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    /// How many elements were compared.
    pub checked: u64,
    /// The largest distance from the reference, the output's rounding included.
    pub max_error: f64,
    /// The largest fraction of its bound that an element used: at most 1.
    pub max_fraction_of_bound: f64,
}

/// An element outside its bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mismatch {
    /// The matrix's index in the flattened batch.
    pub batch: u64,
    /// The element's row.
    pub row: u64,
    /// The element's column.
    pub column: u64,
    /// What the output holds.
    pub got: Scalar,
    /// The reference's value, before the output's rounding if that is a float's.
    pub want: Scalar,
    /// How far from `want` the output may lie, on the side where it does.
    pub bound: f64,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, row, column, got, want, bound } = self;
        write!(f, "batch {batch}, row {row}, column {column}: got {got}, want {want} within {bound:.3e}")
    }
}

impl std::error::Error for Mismatch {}

impl From<Mismatch> for Error {
    fn from(mismatch: Mismatch) -> Self {
        error!(Internal, "the result is wrong at {mismatch}")
    }
}

/// Up to this many multiplies, sampling takes everything.
const SMALL: u64 = 1 << 25;
/// How many rows and columns cross in a sample's grid, and how many rows of A are decoded at once.
const LINES: u64 = 64;
/// How many matrices are sampled between a batch's first and last.
const MATRICES: u64 = 2;

/// Compares `output` with the reference, and stops at the first element outside its bound.
///
/// # Panics
///
/// If an operand is `None`. For an addend in place, pass a copy of the output as it was before the product.
pub fn check(
    problem: &Problem,
    inputs: &HostInputs,
    output: HostMatrix,
    coverage: Coverage,
) -> Result<Report, Mismatch> {
    let mut checker = Checker { problem, inputs, output, report: Report::default() };
    if problem.is_empty() {
        return Ok(checker.report);
    }
    let Problem { m, n, k, .. } = *problem;
    let work = [m, n, k.max(16)].into_iter().fold(problem.batch_count(), u64::saturating_mul);
    if coverage == Coverage::All || work <= SMALL {
        for batch in 0..problem.batch_count() {
            checker.grid(batch, 0..m, 0..n)?;
        }
        return Ok(checker.report);
    }
    let mut random = Random::new(work);
    for batch in ends(problem.batch_count()).chain(between(problem.batch_count(), MATRICES, &mut random)) {
        checker.grid(batch, ends(m), 0..n)?;
        checker.grid(batch, 1..m - 1, ends(n))?;
        checker.grid(batch, between(m, LINES, &mut random), between(n, LINES, &mut random))?;
    }
    Ok(checker.report)
}

/// The first and last indices below `size`.
fn ends(size: u64) -> impl Iterator<Item = u64> + Clone {
    [0, size - 1].into_iter().take(size.min(2) as usize)
}

/// One index from each of up to `count` equal stretches between the [`ends`].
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

struct Checker<'a> {
    problem: &'a Problem,
    inputs: &'a HostInputs<'a>,
    output: HostMatrix<'a>,
    report: Report,
}

impl<'a> Checker<'a> {
    /// Checks the elements where `rows` cross `columns`.
    fn grid(
        &mut self,
        batch: u64,
        rows: impl Iterator<Item = u64>,
        columns: impl Iterator<Item = u64> + Clone,
    ) -> Result<(), Mismatch> {
        let Self { problem, inputs, .. } = *self;
        let a = self.reader(&problem.a, inputs.a, batch);
        let b = self.reader(&problem.b, inputs.b, batch);
        let output = self.reader(&problem.output, self.output, batch);
        let operands: Vec<_> = std::iter::zip(&problem.operands, &inputs.operands)
            .map(|(matrix, data)| self.reader(matrix, data.expect("a copy of the old output"), batch))
            .collect();

        let mut rows = rows.map(|row| (row, Line::new(problem, |k| a(row, k)))).peekable();
        while rows.peek().is_some() {
            let block: Vec<_> = rows.by_ref().take(LINES as usize).collect();
            for column in columns.clone() {
                let b_line = Line::new(problem, |k| b(k, column));
                for &(row, ref a_line) in &block {
                    let sum = sum::dot(problem, a_line, &b_line);
                    let value = graph::evaluate(problem, sum, |i| operands[i](row, column), inputs.scalars);
                    let got = output(row, column);
                    let mismatch = |(want, bound)| Mismatch { batch, row, column, got, want, bound };
                    self.compare(got, value).map_err(mismatch)?;
                }
            }
        }
        Ok(())
    }

    /// Reads one matrix of the batch by row and column.
    fn reader(
        &self,
        matrix: &'a Matrix,
        data: HostMatrix<'a>,
        batch: u64,
    ) -> impl Fn(u64, u64) -> Scalar + use<'a> {
        let first = matrix.batch_offset(&self.problem.batch, batch);
        move |row, column| {
            let offset = first + row as i64 * matrix.strides[0] + column as i64 * matrix.strides[1];
            let start = data.origin as i64 + offset * i64::from(matrix.dtype.bytes());
            element::read(matrix.dtype, &data.bytes[start as usize..])
        }
    }

    /// Counts `got` in the report, or returns what was wanted and its bound.
    fn compare(&mut self, got: Scalar, value: Value) -> Result<(), (Scalar, f64)> {
        let stored = |value| element::round(self.problem.output.dtype, value);
        self.report.checked += 1;
        let interval = match value {
            Value::Exact(integer) => {
                let want = stored(Scalar::Integer(integer));
                return if got == want { Ok(()) } else { Err((want, 0.0)) };
            }
            Value::Within(interval) => interval,
        };
        let Interval { want, low, high } = interval;
        let got = got.to_f64();
        let [low, high] = [low, high].map(|end| stored(Scalar::Float(end)).to_f64());
        if interval.is_unbounded() || (got.is_nan() && low.is_nan()) {
            return Ok(());
        }
        let bound = (if got < want { low } else { high } - want).abs();
        if !(low..=high).contains(&got) {
            return Err((Scalar::Float(want), bound));
        }
        let error = (got - want).abs();
        if error.is_finite() && error > 0.0 {
            self.report.max_error = self.report.max_error.max(error);
            self.report.max_fraction_of_bound = self.report.max_fraction_of_bound.max(error / bound);
        }
        Ok(())
    }
}
