//! How the parts of one operand share its tile in a stage.
//!
//! In a gated product, each warp's share of the tile is a run of the gate's rows and then the same rows of up. So
//! the K loop is the plain one, and each pair of accumulators meets in one thread.

use warploom_core::Result;
use warploom_kernel::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Interleaving {
    /// The parts that take turns, and the rows of one that lie together.
    pub parts: u32,
    pub run: u32,
}

impl Interleaving {
    /// Divides a warp's `span` rows among `parts`, in runs that are multiples of `unit`.
    pub(crate) fn new(parts: u32, span: u32, unit: u32) -> Result<Self> {
        require!(
            parts == 1 || span.is_multiple_of(parts * unit),
            "a warp's {span} accumulators across the weight do not divide among {parts} weights in blocks of {unit}. \
             Use a larger tile or fewer warps."
        );
        Ok(Self { parts, run: span / parts })
    }

    /// Refuses a loader that moves `rows` at once, if those could be of two parts.
    pub(crate) fn check_rows(self, rows: u32, way_out: &str) -> Result<()> {
        let Self { parts, run } = self;
        require!(
            parts == 1 || run.is_multiple_of(rows),
            "the weights take turns every {run} rows of the stage, but this loader moves {rows} at once. {way_out}"
        );
        Ok(())
    }

    /// Which part `row` of the stage belongs to, and which row of that part's tile it is.
    pub(crate) fn source(self, row: Value<'_>) -> (PartIndex<'_>, Value<'_>) {
        let Self { parts, run } = self;
        let is_past = (1..parts).map(|part| (row / run % parts).ne(part - 1)).collect();
        (PartIndex(is_past), if parts == 1 { row } else { row / (parts * run) * run + row % run })
    }
}

/// A part's index, known only at run time. It holds whether the index differs from 0, from 1, and so on.
pub(crate) struct PartIndex<'k>(Vec<Value<'k>>);

impl<'k> PartIndex<'k> {
    /// This part's entry of `values`, which has one for each part.
    pub(crate) fn select(&self, values: &[Value<'k>]) -> Value<'k> {
        let earlier = self.0.iter().zip(values).rev();
        earlier.fold(values[self.0.len()], |later, (differs, &value)| differs.select(later, value))
    }

    /// Runs `body` with this part's entry of `items`, behind a branch for each part.
    pub(crate) fn branch<T>(&self, items: &[T], body: &impl Fn(&T)) {
        let Some((differs, rest)) = self.0.split_first() else { return body(&items[0]) };
        let later = || Self(rest.to_vec()).branch(&items[1..], body);
        differs.builder().if_else(*differs, later, || body(&items[0]));
    }
}
