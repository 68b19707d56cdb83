//! Gated products, in which each output element takes two sums: one with the gate's weight and one with up's.
//!
//! The two weights share one side of the stage. Each warp's share of that side is a run of the gate's rows and then
//! the same rows of up, so the main loop is the plain one and each pair of sums meets in one thread. A plan's tile
//! counts the sums, and so is twice as long on that side as the tile of the output.

use warploom_core::{Result, ensure};
use warploom_kernel::Value;

use crate::job::Job;
use crate::product::Geometry;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gating {
    pub side: usize,
    /// The rows of one weight that lie together in a stage.
    pub run: u32,
}

impl Gating {
    pub(crate) fn new(job: &Job, geometry: &Geometry) -> Result<Option<Self>> {
        let Some(side) = job.gated_side() else { return Ok(None) };
        let (span, unit) = (geometry.span[side], [geometry.bands.step, geometry.bands.grain][side]);
        ensure!(
            span.is_multiple_of(2 * unit),
            Unsupported,
            "a warp's {span} sums along {} do not halve into gate and up in pieces of {unit}. \
             Use a larger tile or fewer warps.",
            ["M", "N"][side]
        );
        Ok(Some(Self { side, run: span / 2 }))
    }

    /// Refuses a loader that moves so many rows at once, if they could be of both weights.
    pub(crate) fn check_rows(self, rows: u32, way_out: &str) -> Result<()> {
        ensure!(
            self.run.is_multiple_of(rows),
            Unsupported,
            "gate and up take turns every {} rows of the stage, but this loader moves {rows} at once. {way_out}",
            self.run
        );
        Ok(())
    }

    /// Whether a row of the stage is up's, and which row of the weight's tile it is.
    pub(crate) fn source<'k>(self, row: Value<'k>) -> (Value<'k>, Value<'k>) {
        ((row / self.run % 2).ne(0), row / (2 * self.run) * self.run + row % self.run)
    }
}
