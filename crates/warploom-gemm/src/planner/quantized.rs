//! The options that are particular to quantised weights and promoted accumulators.

use warploom_core::Code;
use warploom_core::quantized::Values;
use warploom_kernel::Capability;

use super::constants::Constants;
use super::search::Search;
use super::tilings::is_wgmma;
use crate::math::gcd;
use crate::plan::{AtomKind, Loading, Plan};
use crate::problem::{BLOCK, PLANE_RUN};

/// How many times as long as int4 a format takes to dequantise. Those that were not timed count as the one that takes
/// about as many instructions.
pub(super) fn decoding_factor(code: Code, c: &Constants) -> f64 {
    match (code.record().values, code.bits()) {
        (Values::Floats(_), 8) => c.fp8_decoding,
        (Values::Integers(_), 4) if code.is_rounded() => 1.0,
        (Values::Integers(_), 2 | 4 | 8) => c.int8_decoding,
        _ => c.mxfp4_decoding,
    }
}

impl Search<'_> {
    /// Whether the warps could decode the weight into their fragments, were it the kernel's A.
    pub(super) fn may_decode_fragments(&self) -> bool {
        let is_able = [Capability::Tma, Capability::PairArithmetic].map(|it| self.target.has(it));
        self.gemm.has_codes() && is_able == [true; 2]
    }

    pub(super) fn decodes_fragments(&self, plan: &Plan) -> bool {
        self.gemm.has_codes() && plan.loader == Loading::Tma
    }

    pub(super) fn promotes(&self, plan: &Plan) -> bool {
        self.gemm.promotes(self.staged_type(plan))
    }

    /// Whether the warps have work of their own between asynchronous MMAs.
    pub(super) fn alternates(&self, plan: &Plan) -> bool {
        is_wgmma(plan) && (self.decodes_fragments(plan) || self.promotes(plan))
    }

    /// The one K of a stage that a batch-invariant product may take if it is promoted, which rounds after each stage.
    pub(super) fn invariant_depth(&self, plan: &Plan) -> Option<u32> {
        let depth = if is_wgmma(plan) { BLOCK } else { 32 << u32::from(plan.atom != AtomKind::Fma) };
        (self.gemm.batch_invariant && self.promotes(plan) && !plan.planes).then_some(depth)
    }

    /// The tiles to weigh in place of `tiles`, which are those for plain operands.
    pub(super) fn quantized_tiles(&self, plan: &Plan, mut tiles: Vec<[u32; 3]>) -> Vec<[u32; 3]> {
        if plan.planes {
            tiles.retain(|tile| tile[0].is_multiple_of(32) && tile[1].is_multiple_of(32));
            tiles.iter_mut().for_each(|tile| tile[2] = tile[2].max(PLANE_RUN));
        }
        if self.promotes(plan) {
            let invariant = self.invariant_depth(plan);
            tiles.iter_mut().for_each(|tile| tile[2] = invariant.unwrap_or(tile[2].min(BLOCK)));
        }
        if self.decodes_fragments(plan) {
            // A stage of codes is small, so it can be deep while there are few tokens.
            let needed = self.gemm.size[2].next_power_of_two().clamp(64, 512) as u32;
            let deepen = |[m, n, _]: [u32; 3]| {
                let shallow = (n > 128).then_some(64);
                let depths =
                    [128, 256, 512].into_iter().filter(move |&k| k == 128 || k * (m / 4 + n) <= 96 * 256);
                shallow.into_iter().chain(depths).map(move |k| [m, n, k.min(needed)])
            };
            tiles = tiles.into_iter().filter(|tile| tile[0] >= 64).flat_map(deepen).collect();
        }
        tiles.sort_unstable_by(|a, b| b.cmp(a));
        tiles.dedup();
        tiles
    }

    /// Decoding needs many warps: one for each 16 rows of each weight, and sliced-K groups if those are few.
    pub(super) fn decoding_warps(&self, plan: &Plan) -> Vec<[u32; 3]> {
        let [m, n, k] = plan.tile;
        let most = if n > 64 { 8 } else { 16 };
        let tall = (m / 16 / self.gemm.operands[1].branches()).clamp(1, most);
        let suits = |&slices: &u32| slices == 1 || tall * slices <= most && k >= 128 * slices && tall == 4;
        [1, 2, 4].into_iter().filter(suits).map(|slices| [tall, 1, slices]).collect()
    }

    /// A longer inner step reads each scale less often, and takes more registers.
    pub(super) fn decoding_kstep(plan: &Plan) -> u32 {
        let is_roomy = is_wgmma(plan) && plan.tile[0] == 16 * plan.warps[0];
        gcd(plan.tile[2] / plan.warps[2], if is_roomy { 128 } else { 64 })
    }
}
