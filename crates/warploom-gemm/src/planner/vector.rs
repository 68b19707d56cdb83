//! The plan for a matrix times a vector. That only streams the matrix, mostly with no stages and so with no search.

use warploom_core::DType;

use super::search::{ATTEMPTS, Search};
use crate::compose::Unstaged;
use crate::math::oriented;
use crate::plan::Plan;

/// The K that a thread loads at once.
const DEPTH: u32 = 8;
/// The shortest row along K that repays the shuffles of a warp which shares it.
const LEAST_ROW: u64 = 256;
/// The fewest threads on each SM that keep DRAM busy, and the most steps that fewer take sooner than a split along K does.
const BUSY_THREADS: u64 = 384;
const MOST_STEPS: u64 = 4;
/// From this many bytes on, a misaligned matrix across K is read faster in the longer runs of a staged tile.
const STAGED_BYTES: f64 = 12e6;
/// The most outputs in such a tile.
const WIDEST_TILE: u64 = 256;

/// A thread's rows of the matrix, and the lanes and the warps that share their K.
type Sharing = [u32; 3];

/// The largest power of two up to both `count` and `most`, or else 1.
fn power_within(count: u64, most: u32) -> u32 {
    1 << count.clamp(1, most.into()).ilog2()
}

impl Search<'_> {
    /// The plan for a product of one row or one column, unless it is best planned as any other.
    pub(super) fn vector_plan(&self) -> Option<Plan> {
        let (gemm, [m, n], k) = (self.gemm, self.gemm.output.size, self.gemm.size[2]);
        let is_timed = self.is_pruned() && matches!(gemm.compute, DType::F32 | DType::TF32);
        if !is_timed || !self.may_go_unstaged() || m.min(n) != 1 || self.is_outer_product() {
            return None;
        }
        let (side, outputs) = (usize::from(n > 1), gemm.batch_count().saturating_mul(m * n));
        let matrix = gemm.operands[side].data();
        let is_along_k = matrix.axis() == 1;
        let [rows, lanes, warps] = match is_along_k {
            true => (k >= LEAST_ROW).then(|| self.sharing_along_k(outputs))?,
            false => self.sharing_across_k(outputs, matrix.widest_whole_vector().min(4)),
        };
        let [down, across] = oriented(side, rows, 1);
        let plan = Plan::unstaged([down, across, DEPTH], lanes, warps);
        Unstaged::new(gemm, &plan, self.target).ok()?;

        let sharers = u64::from(lanes * warps);
        let is_busy =
            (outputs / u64::from(rows.min(2))).saturating_mul(sharers) >= BUSY_THREADS * u64::from(gemm.sms);
        let is_cut_up = !is_along_k && matrix.row_alignment() < 32 && gemm.footprint(matrix) >= STAGED_BYTES;
        if !is_cut_up && (is_busy || k <= MOST_STEPS * sharers * u64::from(DEPTH)) {
            return Some(plan);
        }
        // The peer is at DRAM's limit here too, so the nearest plan of a kernel set would lose.
        let mut tilings = self.listed_tilings().filter(|_| !is_along_k)?;
        if is_cut_up && is_busy && outputs <= WIDEST_TILE * u64::from(gemm.sms) {
            // The stages of several blocks would leave the loads in flight too little of L1, which the model does not see.
            tilings.retain(|tiling| tiling.plan.blocks == 1);
        }
        self.plans(&tilings, ATTEMPTS).next()
    }

    /// How whole warps share each row of a matrix along K with `outputs` rows. Each takes two or three steps.
    fn sharing_along_k(&self, outputs: u64) -> Sharing {
        let (k, lanes) = (self.gemm.size[2], self.target.hardware.warp_size);
        let [rows, most_warps] = match () {
            () if outputs <= 3 * u64::from(self.gemm.sms) => [1, 16],
            () if k < 2 * LEAST_ROW => [4, 1],
            () => [2, 8],
        };
        [rows, lanes, power_within(2 * k / u64::from(3 * DEPTH * lanes), most_warps)]
    }

    /// How threads share a matrix across K that gives `outputs` results, and is read `vector` elements at a time. A block
    /// takes a cache line of each stored row, or as little as a sector if that leaves SMs idle.
    fn sharing_across_k(&self, outputs: u64, vector: u32) -> Sharing {
        let (steps, sms) = (self.gemm.size[2].div_ceil(DEPTH.into()), u64::from(self.gemm.sms));
        let columns = power_within(outputs / (sms * 6 / 7).max(1), 32).max(8);
        let lanes = power_within(steps, self.target.hardware.warp_size * vector / columns);
        let is_alone = vector == 1 && columns == 32 && outputs <= 32 * sms;
        let most_warps = if is_alone { 32 } else { (32 / vector).min(16) };
        [vector, lanes, power_within(steps / u64::from(lanes), most_warps)]
    }
}
