//! An expression's results, and what they ask of the product's shape.

use super::{Expr, MAX_TERMS, Operation};
use crate::epilogue::common_multiple;
use crate::{DType, Reduction, Result, ensure};

/// The most results of an expression.
const MAX_RESULTS: usize = 8;

/// One of an expression's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Output {
    /// The type of the cast around it.
    pub dtype: Option<DType>,
    /// How its elements are joined.
    pub reduction: Option<Reduction>,
    /// The term that is stored or reduced.
    pub(super) term: usize,
    /// The terms of the offset and the valid flag.
    pub(super) scatter: Option<[usize; 2]>,
}

impl Output {
    /// Whether an address map places its elements.
    pub fn is_scattered(&self) -> bool {
        self.scatter.is_some()
    }
}

impl Expr {
    /// Whether it takes the product as a gate and an up half.
    #[doc(hidden)]
    pub fn is_gated(&self) -> bool {
        self.terms.iter().any(|term| matches!(term.operation, Operation::Half(_)))
    }

    /// The expression's results, in order.
    #[doc(hidden)]
    pub fn outputs(&self) -> Result<Vec<Output>> {
        ensure!(
            !self.terms.is_empty(),
            Invalid,
            "the epilogue has more than {MAX_TERMS} names, numbers and operations"
        );
        ensure!(
            self.runs().all(|(run, _)| run > 0),
            Invalid,
            "a partner's distance and a head's columns are at least 1"
        );
        let (mut outputs, mut pending) = (Vec::new(), vec![self.terms.len() - 1]);
        while let Some(term) = pending.pop() {
            match self.terms[term].operation {
                Operation::Also => pending.extend([self.input(term, 1), self.input(term, 0)]),
                _ => outputs.push(self.output(term)),
            }
            ensure!(
                outputs.len() <= MAX_RESULTS,
                Invalid,
                "the epilogue has more than {MAX_RESULTS} results"
            );
        }
        ensure!(
            !outputs.iter().any(|output| output.is_scattered() && output.reduction.is_some()),
            Invalid,
            "a reduction cannot be scattered"
        );
        Ok(outputs)
    }

    /// The indices of the results that have address maps.
    #[doc(hidden)]
    pub fn scattered(&self) -> Result<Vec<usize>> {
        Ok((0..)
            .zip(self.outputs()?)
            .filter(|(_, output)| output.is_scattered())
            .map(|(index, _)| index)
            .collect())
    }

    /// Refuses an output with `columns` columns, unless the runs of every partner and head divide them.
    #[doc(hidden)]
    pub fn expect_columns(&self, columns: u64) -> Result<()> {
        for (run, is_partner) in self.runs().filter(|&(run, _)| run > 0) {
            let fits = columns.is_multiple_of(run);
            ensure!(
                fits || !is_partner,
                Invalid,
                "partner(x, {}) would fall outside the output's {columns} columns, which must be a multiple of {run}",
                run / 2
            );
            ensure!(fits, Invalid, "heads of {run} columns do not divide the output's {columns}");
        }
        Ok(())
    }

    /// The fewest columns that [`expect_columns`](Self::expect_columns) takes.
    #[doc(hidden)]
    pub fn least_columns(&self) -> u64 {
        common_multiple(self.runs().map(|(run, _)| run.max(1)))
    }

    /// The width of each run of columns that must divide N, and whether it is that of a `partner` or else of a head.
    fn runs(&self) -> impl Iterator<Item = (u64, bool)> {
        self.terms.iter().filter_map(|term| match term.operation {
            Operation::Partner(distance) => Some((2 * u64::from(distance), true)),
            Operation::Reduce(reduction) => Some((reduction.span[1]?.into(), false)),
            _ => None,
        })
    }

    /// Peels off what says how the result in `term` is stored.
    fn output(&self, term: usize) -> Output {
        let mut output = Output { dtype: None, reduction: None, term, scatter: None };
        while output.reduction.is_none() {
            let input = |index| self.input(output.term, index);
            match self.terms[output.term].operation {
                Operation::Cast(dtype) if output.dtype.is_none() => output.dtype = Some(dtype),
                Operation::Scatter if output.scatter.is_none() => output.scatter = Some([input(1), input(2)]),
                Operation::Reduce(reduction) => output.reduction = Some(reduction),
                _ => break,
            }
            output.term = self.input(output.term, 0);
        }
        output
    }

    /// The term that is input number `index` of `term`.
    pub(super) fn input(&self, term: usize, index: usize) -> usize {
        self.terms[term].inputs[index].expect("a term has as many inputs as its operation").into()
    }
}
