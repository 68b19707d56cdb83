//! Grouped products, in which each matrix of the batch has its own range of the caller's rows. The ranges are on
//! the device, so the host plans for their likely sizes.

use super::Gemm;

impl Gemm {
    /// The kernel's axis that the groups divide, if there are any.
    pub(crate) fn grouped_axis(&self) -> Option<usize> {
        self.operands.iter().position(|operand| operand.rows.group_ends.is_some())
    }

    /// The rows that a tile is planned for, out of `rows` in all: those of a large group, if there are groups.
    pub(crate) fn rows_of_a_matrix(&self, rows: u64) -> u64 {
        if self.grouped_axis().is_some() { self.likely_rows(rows)[3] } else { rows }
    }

    /// Estimates how many tiles of height `tile_rows` cover `rows` once they are divided among the groups.
    pub(crate) fn likely_tiles(&self, rows: u64, tile_rows: u64) -> u64 {
        let sampled: u64 = self.likely_rows(rows).iter().map(|rows| rows.div_ceil(tile_rows)).sum();
        (sampled * self.batch_count()).div_ceil(4).max(1)
    }

    /// Four typical sizes of a group, ascending, if `rows` are dealt out at random but not quite fairly.
    fn likely_rows(&self, rows: u64) -> [u64; 4] {
        let mean = rows as f64 / self.batch_count().max(1) as f64;
        let spread = mean.sqrt().max(mean / 8.0);
        [-1.5, -0.4, 0.4, 1.5].map(|deviations| ((mean + deviations * spread).ceil() as u64).min(rows))
    }
}
