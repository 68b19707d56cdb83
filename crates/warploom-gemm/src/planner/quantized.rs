//! The options and the costs that are particular to packed weights and promoted sums.

use warploom_kernel::{Capability, Family};

use super::search::Search;
use crate::Plan;
use crate::design::Design;
use crate::plan::{AtomKind, Loading};
use crate::quantized::BLOCK;
use crate::tile::gcd;

/// An atom takes its A from registers no faster than if it had so many columns.
const LEAST_COLUMNS: f64 = 28.0;
/// The cycles to decode 8192 codes into fragments, and the pauses at the end of a batch and of a stage.
const DECODING: f64 = 35.2;
const BATCH_PAUSE: f64 = 231.0;
const STAGE_PAUSE: f64 = 163.0;

impl Search<'_> {
    /// Whether the warps could decode the weight into their fragments, were it the kernel's A.
    pub(super) fn may_decode_fragments(&self) -> bool {
        let is_able = [Capability::Tma, Capability::PairArithmetic].map(|it| self.target.has(it));
        self.job.quantized.coding.is_some() && is_able == [true; 2] && !self.job.batch_invariant
    }

    pub(super) fn decodes_fragments(&self, plan: &Plan) -> bool {
        self.job.quantized.coding.is_some() && plan.loader == Loading::Tma
    }

    pub(super) fn promotes(&self, plan: &Plan) -> bool {
        self.job.promotes(self.staged_type(plan))
    }

    /// Whether the warps have work of their own between asynchronous multiplies.
    pub(super) fn runs_in_batches(&self, plan: &Plan) -> bool {
        plan.atom == AtomKind::Matrix(Family::Wgmma) && (self.decodes_fragments(plan) || self.promotes(plan))
    }

    /// The tiles to weigh in place of those for plain factors.
    pub(super) fn quantized_tiles(&self, plan: &Plan, mut tiles: Vec<[u32; 3]>) -> Vec<[u32; 3]> {
        if self.promotes(plan) {
            tiles.iter_mut().for_each(|tile| tile[2] = tile[2].min(BLOCK));
        }
        if self.decodes_fragments(plan) {
            // A stage of codes is small, so it can be deep while there are few tokens.
            let needed = self.job.size[2].next_power_of_two().clamp(64, 512) as u32;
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

    /// Decoding needs many warps: one for each 16 rows of each weight, and teams along K if those are few.
    pub(super) fn decoding_warps(&self, plan: &Plan) -> Vec<[u32; 3]> {
        let [m, n, k] = plan.tile;
        let most = if n > 64 { 8 } else { 16 };
        let tall = (m / 16 / self.job.halves(1)).clamp(1, most);
        let suits = |&teams: &u32| teams == 1 || tall * teams <= most && k >= 128 * teams && tall == 4;
        [1, 2, 4].into_iter().filter(suits).map(|teams| [tall, 1, teams]).collect()
    }

    /// A longer inner step reads each scale less often, and takes more registers.
    pub(super) fn decoding_kstep(plan: &Plan) -> u32 {
        let is_roomy = plan.atom == AtomKind::Matrix(Family::Wgmma) && plan.tile[0] == 16 * plan.warps[0];
        gcd(plan.tile[2] / plan.warps[2], if is_roomy { 128 } else { 64 })
    }
}

/// A core's cycles to decode or promote one stage, beyond those of its multiplies. They were fitted on an H100.
pub(super) fn cycles(design: &Design) -> f64 {
    let Design { plan, job, geometry, .. } = design;
    let [m, n, k] = plan.tile.map(f64::from);
    let groups = f64::from(design.warps.crew / geometry.group);
    let decoding = match (0..2).find(|&side| job.coding(side).is_some()) {
        None => 0.0,
        Some(_) if design.grid_tiles.is_some() => {
            // Longer multiplies, and those of other groups of warps, hide the decoding and the pauses.
            let (batches, exposed) = (m * k / f64::from(64 * plan.kstep), (64.0 / n).min(1.0));
            let pauses = batches * BATCH_PAUSE / groups.powi(2) + STAGE_PAUSE / groups;
            m * k / 8192.0 * (4.0 * (LEAST_COLUMNS - n).max(0.0) + DECODING * exposed) + pauses * exposed
        }
        Some(side) => [m, n][side] * k / 20.0,
    };
    let promoting = match job.promotes(design.wants.dtype) {
        false => 0.0,
        true if geometry.is_asynchronous() && groups > 1.0 => 30.0 + m * n / 1024.0,
        // Nothing multiplies meanwhile.
        true => 80.0 + m * n / 64.0,
    };
    decoding + promoting
}
