//! The rows that meet in a sum: those of its terms end to end, or one group's share of them.

use std::ops::Range;

use super::Subnormals;
use super::operands::OperandReader;
use super::sum::{FP8_RUN, Row};
use crate::{Arrangement, Format, Operand, OperandId, Part, Problem, Result, Rows, Scalar, Slot, Term};

/// Each further term of `problem` as a product of its own.
pub(super) fn products(problem: &Problem) -> Vec<Problem> {
    let product = |Term { k, parts }: &Term| {
        let [a, b] = parts.each_ref().map(|parts| Operand {
            parts: parts.iter().cloned().map(Part::plain).collect(),
            arrangement: if parts.len() > 1 { Arrangement::Gated } else { Arrangement::Single },
            format: Format::Plain,
            rows: Rows::default(),
            constant: false,
        });
        Problem { k: *k, a, b, terms: Vec::new(), ..problem.clone() }
    };
    problem.terms.iter().map(product).collect()
}

/// One operand in every term.
pub(super) struct SumReader<'a, R> {
    first: OperandReader<'a, R>,
    further: Vec<OperandReader<'a, R>>,
    /// Each term starts on a multiple of this.
    run: usize,
    /// The steps that are summed over, if groups divide K.
    steps: Option<Range<u64>>,
}

impl<'a, R: Fn(u64, u64) -> Scalar> SumReader<'a, R> {
    /// `terms` are the [`products`] of `problem`, and `open` gives the reader of each slot that `problem` has. With
    /// `steps`, only those are read.
    pub(super) fn new(
        problem: &'a Problem,
        terms: &'a [Problem],
        (id, steps): (OperandId, Option<Range<u64>>),
        subnormals: Subnormals,
        open: impl Fn(Slot) -> Option<R>,
    ) -> Self {
        let further = terms.iter().enumerate().map(|(index, term)| {
            let in_term =
                |slot| if let Slot::Data(id, part) = slot { open(Slot::Term(index, id, part)) } else { None };
            OperandReader::new(term, id, subnormals, in_term)
        });
        let run = if problem.is_fp8() { FP8_RUN } else { 1 };
        Self {
            further: further.collect(),
            first: OperandReader::new(problem, id, subnormals, open),
            run,
            steps,
        }
    }

    /// The numbers that are multiplied for the output's row (for A) or column (for B) `index`, in each part.
    pub(super) fn rows(&self, index: u64) -> Result<Vec<Row>> {
        let mut rows = self.first.rows(index)?;
        for term in &self.further {
            rows.iter_mut().zip(term.rows(index)?).for_each(|(row, more)| append(row, more, self.run));
        }
        self.steps.iter().for_each(|steps| rows.iter_mut().for_each(|row| keep(row, steps)));
        Ok(rows)
    }
}

/// Keeps only `steps` of `row`.
fn keep(row: &mut Row, steps: &Range<u64>) {
    fn cut<T>(numbers: &mut Vec<T>, steps: &Range<u64>) {
        numbers.truncate(steps.end as usize);
        numbers.drain(..numbers.len().min(steps.start as usize));
    }
    match row {
        Row::Integers(numbers) => cut(numbers, steps),
        Row::Floats(row) => {
            [&mut row.values, &mut row.errors].into_iter().for_each(|numbers| cut(numbers, steps))
        }
    }
}

/// Puts `more` after `row`, from a multiple of `run` on.
fn append(row: &mut Row, more: Row, run: usize) {
    match (row, more) {
        (Row::Integers(row), Row::Integers(more)) => row.extend(more),
        (Row::Floats(row), Row::Floats(more)) => {
            let start = row.values.len().next_multiple_of(run);
            for (numbers, more) in [(&mut row.values, more.values), (&mut row.errors, more.errors)] {
                if !more.is_empty() {
                    numbers.resize(start, 0.0);
                    numbers.extend(more);
                }
            }
            row.are_whole &= more.are_whole;
        }
        _ => unreachable!("all terms have one type of sum"),
    }
}
