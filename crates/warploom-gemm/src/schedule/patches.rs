//! Compact patches of tiles for the SMs of a GPC.
//!
//! A GPC asks L2 only once for a row that several of its SMs load at about the same time. An idle device deals blocks
//! without clusters out GPC by GPC, so sixteen consecutive items share one. Small tiles are bound by L2, and take up to
//! a quarter less time if those sixteen form a patch than if they form a column. Under dependent launch, blocks go
//! wherever an SM comes free, and only about three stay together.

use warploom_kernel::Target;

use crate::plan::{Loading, Plan};
use crate::problem::Gemm;

/// The SMs in most of an H100's GPCs.
pub(crate) const GPC_SMS: u32 = 16;

/// What decides the height of a band whose consecutive items form patches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patches {
    /// The rows of the patch whose tiles of A and B have the fewest bytes.
    ideal_height: f32,
    /// The most columns of items whose tiles of B stay in L2. Each band reads all of B.
    cached_columns: u64,
    sms: u32,
}

impl Patches {
    /// The patches of `plan` for `gemm`, unless its blocks are of a kind for which they were not seen to pay.
    pub(super) fn new(gemm: &Gemm, plan: &Plan, target: &Target) -> Option<Self> {
        let [a, b] = [0, 1].map(|side| {
            let [rows, depth] = gemm.stored_extent(plan.tile, side);
            u64::from(rows * depth * gemm.operands[side].data().dtype.bytes())
        });
        (plan.loader == Loading::Tma && plan.blocks == 1 && !gemm.is_shallow()).then(|| Self {
            ideal_height: (GPC_SMS as f32 * b as f32 / a as f32).sqrt(),
            cached_columns: u64::from(target.hardware.l2_bytes / 4) / (b * gemm.k_steps(plan)).max(1),
            sms: target.hardware.sm_count,
        })
    }

    /// The height of a band in a matrix of `rows` by `columns` items, which clusters of `cluster` blocks take. `None` for
    /// clusters, which are dealt to the GPCs in turn, and where each of these low bands would read B from DRAM again.
    pub(crate) fn band_height(self, [rows, columns]: [u64; 2], cluster: u32) -> Option<u64> {
        // Bands are equally high. One that is too high loses less than one that is too low, under dependent launch.
        let bands = ((rows as f32 / self.ideal_height + 0.2) as u64).max(1);
        // If a patch spans all columns anyway, the few blocks that read a tile of A had best be neighbours.
        let spans_all = columns as f32 * self.ideal_height <= GPC_SMS as f32 + 1.0;
        let is_read_once = rows * columns <= self.sms.into() || columns <= self.cached_columns;
        (cluster == 1 && is_read_once).then_some(if spans_all { 1 } else { rows.div_ceil(bands) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_square_tiles_form_a_square_unless_the_matrix_is_narrower_or_b_would_leave_l2() {
        let patches = Patches { ideal_height: 4.0, cached_columns: 20, sms: 132 };
        let heights =
            [[16, 8], [6, 22], [32, 4], [40, 20], [40, 21]].map(|tiles| patches.band_height(tiles, 1));
        assert_eq!(heights, [Some(4), Some(6), Some(1), Some(4), None]);
        assert_eq!(patches.band_height([16, 8], 2), None);
    }
}
