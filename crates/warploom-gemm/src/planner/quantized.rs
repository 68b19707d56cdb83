//! The options that are particular to quantised weights and promoted accumulators.

use warploom_core::Result;
use warploom_kernel::{Capability, Family};

use super::costs::Costs;
use super::search::Search;
use super::tilings::is_wgmma;
use crate::math::gcd;
use crate::pipeline::NARROW_TILE;
use crate::plan::{AtomKind, Loading, PartialPlan, Plan};
use crate::problem::{BLOCK, PLANE_RUN};

/// The cycles that rounding activations adds to a repack's start. On an H100, products of 64 to 512 rows took 1 to 4.4 µs
/// longer than the model said without it. It is the upper end, since a tie should go to the more accurate plan.
pub(super) const ROUNDING_START: f64 = 7500.0;

impl Search<'_> {
    /// The `plain` tilings, and those that round the activations if the product and the fixed choices allow any.
    pub(super) fn and_with_rounded_activations(&self, plain: Result<Vec<Costs>>) -> Result<Vec<Costs>> {
        let atom = AtomKind::Matrix(Family::Wgmma);
        let is_free =
            self.fixed.atom.is_none_or(|fixed| fixed == atom) && self.target.has(Capability::AsyncMultiplies);
        let Some(gemm) = self.gemm.with_rounded_activations().filter(|_| is_free) else { return plain };
        let (fixed, patience) =
            (PartialPlan { atom: Some(atom), ..self.fixed }, if plain.is_ok() { 0 } else { self.patience });
        match (plain, Search { gemm: &gemm, fixed, patience, ..*self }.tilings_as_it_is()) {
            (Ok(plain), Ok(rounded)) => Ok([plain, rounded].concat()),
            (Err(_), Ok(rounded)) => Ok(rounded),
            (plain, Err(_)) => plain,
        }
    }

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
        is_wgmma(plan) && (self.decodes_fragments(plan) || self.promotes(plan) || self.transposes_a(plan))
    }

    /// Whether `plan` dequantises under multiplies that are long enough to hide a deferred store too.
    pub(super) fn stores_while_decoding(&self, plan: &Plan) -> bool {
        let is_wide = plan.tile[1] > 128 && plan.warps[2] == 1 && plan.serial == 1;
        is_wgmma(plan) && self.decodes_fragments(plan) && !self.promotes(plan) && is_wide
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
        if self.decodes_fragments(plan) && self.promotes(plan) {
            tiles = tiles.into_iter().map(|[m, n, _]| [m, n, BLOCK]).collect();
        } else if self.decodes_fragments(plan) {
            // A stage of codes is small, so it can be deep while there are few tokens.
            // Groups are many short tiles in a row, which DRAM serves fastest in the longest pieces.
            let deepest = if self.gemm.grouped_axis().is_some() { 1024 } else { 512 };
            let needed = self.gemm.size[2].next_power_of_two().clamp(64, deepest) as u32;
            let deepen = |[m, n, _]: [u32; 3]| {
                let shallow = (n > 128).then_some(64);
                let depths = [128, 256, 512, 1024]
                    .into_iter()
                    .filter(move |&k| k == 128 || k * (m / 4 + n) <= 96 * 256);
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
        // A wide tile has two warpgroups, or the three of 192 rows. Four would each dequantise for too few columns.
        let most = if n <= NARROW_TILE || m == 192 && is_wgmma(plan) { 16 } else { 8 };
        let tall = (m / 16 / self.gemm.operands[1].branches()).clamp(1, most);
        let may_slice = tall == 4 || tall == 8 && n <= 16;
        let suits = |&slices: &u32| slices == 1 || may_slice && tall * slices <= most && k >= 128 * slices;
        [1, 2, 4].into_iter().filter(suits).map(|slices| [tall, 1, slices]).collect()
    }

    /// A longer inner step reads each scale less often, and takes more registers. Wide multiplies take two in a stage, so
    /// that each is dequantised under the one before.
    pub(super) fn decoding_kstep(&self, plan: &Plan) -> u32 {
        let (is_roomy, slice) =
            (is_wgmma(plan) && plan.tile[0] == 16 * plan.warps[0], plan.tile[2] / plan.warps[2]);
        let is_wide = is_roomy && plan.tile[1] > NARROW_TILE && !self.promotes(plan);
        let halves = is_wide && slice.is_multiple_of(2 * self.gemm.code_run());
        gcd(if halves { slice / 2 } else { slice }, if is_roomy { 128 } else { 64 })
    }
}
