//! The slices into which a batch-invariant product cuts K. They depend on N and K alone.
//!
//! Few rows spread them over blocks, to keep memory busy. Many rows take them one after the other in one block.

use super::search::Search;
use crate::plan::PartialPlan;

/// The numbers of slices, each with the shortest slice that repays it. More than a cluster holds take a second kernel.
const SLICES: [(u32, u64); 10] = [
    (2, 256),
    (3, 256),
    (4, 384),
    (5, 512),
    (6, 768),
    (8, 768),
    (16, 2048),
    (32, 2048),
    (64, 2048),
    (128, 2048),
];

/// The columns of the weight that a block takes if there are few rows.
const FEW_ROWS_COLUMNS: u64 = 64;

impl Search<'_> {
    /// The slices of a batch-invariant product whose choices are all left to the planner, or else 1. They are the fewest
    /// with which a few rows keep memory busy, which takes over half of the SMs, or all to dequantise.
    pub(super) fn invariant_split(&self) -> u32 {
        let (gemm, [_, n, k], hardware) = (self.gemm, self.gemm.size, &self.target.hardware);
        let is_whole = || gemm.grouped_axis().is_none() && gemm.k_ends().is_none();
        let is_free = gemm.batch_invariant && self.fixed == PartialPlan::default() && !self.custom;
        if !is_free || !is_whole() || hardware.max_cluster == 1 {
            return 1;
        }
        let (sms, tiles) = (u64::from(hardware.sm_count), n.div_ceil(FEW_ROWS_COLUMNS));
        let [unsplit, enough] =
            if gemm.has_codes() { [90, 90] } else { [42, 58] }.map(|percent| sms * percent / 100);
        let suits = |&(slices, least): &(u32, u64)| {
            k >= u64::from(slices) * least && gemm.invariant_slice(slices) * u64::from(slices - 1) < k
        };
        let counts = SLICES.into_iter().filter(suits).map(|(slices, _)| slices);
        if gemm.has_codes() && tiles > 2 * sms {
            // Even wide tiles fill a wave, so stream-K's relay can even them out.
            return 1;
        } else if gemm.has_codes() && 2 * tiles > sms {
            return evening_slices(counts, tiles, sms);
        }
        let counts = counts.filter(|&slices| u64::from(slices) * tiles <= sms);
        // Many rows pay for any slices, but little for more of them.
        let lacks = |slices: u32| u64::from(slices) * tiles < if slices == 1 { unsplit } else { enough };
        counts.fold(1, |fewer, more| if lacks(fewer) { more } else { fewer })
    }

    /// The numbers of slices that one block may take one after the other.
    pub(super) fn serial_slices(&self) -> Vec<u32> {
        let mut counts = vec![1, self.invariant_split()];
        counts.dedup();
        counts
    }
}

/// The fewest slices, 1 or one of `counts`, with which `tiles` narrow tiles or half as many wide ones fill their last wave
/// on `sms` SMs well. Dequantising is bound by the SMs, and a relay needs more than one wave.
fn evening_slices(counts: impl Iterator<Item = u32>, tiles: u64, sms: u64) -> u32 {
    let fills = |slices: u32, percent: u64| {
        let blocks = [tiles, tiles.div_ceil(2)].map(|tiles| tiles * u64::from(slices));
        blocks.iter().any(|blocks| 100 * blocks >= percent * blocks.next_multiple_of(sms))
    };
    let mut counts = counts.take_while(|&slices| slices <= 8 && !fills(1, 75));
    counts.find(|&slices| fills(slices, 85)).unwrap_or(1)
}
