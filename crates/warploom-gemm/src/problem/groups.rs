//! Grouped products, in which each matrix of the batch has its own range of the caller's rows. The ranges are on
//! the device, so the host plans for their likely sizes.

use super::{Gemm, Tensor};

impl Gemm {
    /// For each matrix of the batch, the end of its range of K, if groups divide that.
    pub(crate) fn k_ends(&self) -> Option<&Tensor> {
        self.operands.iter().find_map(|operand| operand.rows.k_ends.as_ref())
    }

    /// The kernel's axis that the groups divide, if there are any.
    pub(crate) fn grouped_axis(&self) -> Option<usize> {
        self.operands.iter().position(|operand| operand.rows.group_ends.is_some())
    }

    /// The rows that a tile is planned for, out of `rows` in all: those of a large group, if there are groups.
    pub(crate) fn rows_of_a_matrix(&self, rows: u64) -> u64 {
        if self.grouped_axis().is_some() { self.likely_rows(rows)[3] } else { rows }
    }

    /// The tiles of height `tile_rows` that cover `rows` once they are divided among the groups. That is an estimate for
    /// `persistent` blocks, which count them. Others must be launched for the most that there can be.
    pub(crate) fn grouped_tiles(&self, rows: u64, tile_rows: u64, persistent: bool) -> u64 {
        if !persistent {
            return ((rows + rows.min(self.batch_count()) * (tile_rows - 1)) / tile_rows).max(1);
        }
        let sampled: u64 = self.likely_rows(rows).iter().map(|rows| rows.div_ceil(tile_rows)).sum();
        ((sampled as f64 * self.likely_groups(rows) / 4.0).ceil() as u64).max(1)
    }

    /// The standard deviation of the number of those tiles, as a share of that number.
    pub(crate) fn grouped_tiles_variation(&self, rows: u64, tile_rows: u64) -> f64 {
        let tiles = self.likely_rows(rows).map(|rows| rows.div_ceil(tile_rows) as f64);
        let mean = tiles.iter().sum::<f64>() / 4.0;
        let variance = tiles.iter().map(|tiles| (tiles - mean).powi(2)).sum::<f64>() / 4.0;
        (variance / self.likely_groups(rows).max(1.0)).sqrt() / mean.max(1.0)
    }

    /// How many groups get any of `rows`, if those are dealt out at random.
    pub(crate) fn likely_groups(&self, rows: u64) -> f64 {
        let groups = self.batch_count().max(1) as f64;
        groups * (1.0 - (-(rows as f64) / groups).exp())
    }

    /// Four typical sizes of a group that has any rows, ascending, if `rows` are dealt out at random but not quite fairly.
    fn likely_rows(&self, rows: u64) -> [u64; 4] {
        let mean = rows as f64 / self.likely_groups(rows).max(1.0);
        let spread = mean.sqrt().max(mean / 8.0);
        [-1.5, -0.4, 0.4, 1.5].map(|deviations| ((mean + deviations * spread).ceil() as u64).max(1).min(rows))
    }
}
