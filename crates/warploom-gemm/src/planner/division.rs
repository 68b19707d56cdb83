//! How a tiling's work is divided among blocks. The model weighs these choices without sizing a design for each.

use super::costs::Costs;
use super::search::Search;
use crate::plan::Reduce;
use crate::plan::{PartialPlan, Plan};
use crate::schedule::resident_clusters;

const MULTICASTS: [[u32; 2]; 8] = [[1, 1], [2, 1], [1, 2], [2, 2], [4, 1], [1, 4], [4, 2], [2, 4]];
const SPLITS: [u32; 12] = [2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 64];

/// The keys of a plan that say which blocks share loads, and which share a tile's K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Division {
    pub multicast: [u32; 2],
    pub split: u32,
    pub reduce: Reduce,
}

impl Division {
    pub(super) fn of(&Plan { multicast, split, reduce, .. }: &Plan) -> Self {
        Self { multicast, split, reduce }
    }

    /// The division that stands for all that run on one kernel. The planner weighs multicast only where it is an
    /// argument, and the number of slices in a workspace always is one.
    pub(super) fn kernel(self) -> Self {
        let split = if self.reduce == Reduce::Global { self.split.min(2) } else { self.split };
        Self { multicast: [1; 2], split, ..self }
    }

    pub(super) fn applied(self, plan: &Plan) -> Plan {
        Plan { multicast: self.multicast, split: self.split, reduce: self.reduce, ..*plan }
    }
}

impl Search<'_> {
    /// The divisions worth weighing for `tiling` and `rows` rows, the tiling's own first.
    pub(super) fn divisions(&self, tiling: &Costs, rows: u64) -> Vec<Division> {
        let (plan, own) = (&tiling.plan, Division::of(&tiling.plan));
        let size = self.size_with(plan, rows);
        let tiles = [0, 1].map(|axis| size[axis].div_ceil(plan.tile[axis].into()));
        // L2 keeps up with aligned rows for a large tile, and a short K does not repay a cluster's start.
        let is_aligned =
            (0..2).all(|side| plan.repack[side] || self.operand(plan, side).data().row_alignment() >= 128);
        let keeps_up = is_aligned && (plan.tile[0] * plan.tile[1] >= 128 * 192 || size[2] <= 1024);
        let shares = !keeps_up && self.fixed.multicast.is_none();
        let suits = |blocks: &[u32; 2]| {
            let most = |axis: usize| tiles[axis].min(tiling.loads[1 - axis].most_sharers.into());
            // Eight blocks start slowly and strand SMs, which only a long K on misaligned rows repays.
            let largest = if !is_aligned && size[2] >= 2048 { 8 } else { 4 };
            let fits = blocks[0] * blocks[1] <= self.gemm.sms.min(largest);
            *blocks == own.multicast
                || shares && fits && (0..2).all(|axis| u64::from(blocks[axis]) <= most(axis))
        };
        let multicasts = || MULTICASTS.into_iter().filter(suits);

        // Slices bring the blocks up to about the SMs.
        let all = self.gemm.batch_count().saturating_mul(tiles[0] * tiles[1]).max(1);
        let room = u64::from(self.gemm.sms * plan.blocks) / all;
        let most = room.min(size[2] / u64::from(2 * plan.tile[2]));
        let may_split = self.fixed.split.is_none()
            && !(plan.pingpong
                || self.custom
                || self.gemm.batch_invariant
                || self.gemm.grouped_axis().is_some())
            && (!plan.persistent || self.gemm.sms < self.target.hardware.sm_count);
        let is_worthwhile =
            |&split: &u32| split != own.split && may_split && (most / 3 + 1..=most).contains(&split.into());
        let is_allowed = |reduce| self.fixed.reduce.is_none_or(|fixed| fixed == reduce);

        let mut divisions = vec![own];
        for split in SPLITS.into_iter().filter(is_worthwhile).chain([own.split]) {
            // Clusters of four leave some SMs idle, and a second wave of slices would gain nothing.
            let fits = |multicast: &[u32; 2]| {
                let clusters: u64 = (0..2).map(|axis| tiles[axis].div_ceil(multicast[axis].into())).product();
                let resident =
                    resident_clusters(self.gemm.sms, &Plan { multicast: *multicast, split: 1, ..*plan });
                split == own.split || self.gemm.batch_count() * clusters * u64::from(split) <= resident.into()
            };
            let in_workspace = multicasts().filter(fits).filter(|_| is_allowed(Reduce::Global));
            let in_workspace =
                in_workspace.map(|multicast| Division { multicast, split, reduce: Reduce::Global });
            let fits_cluster = (2..=self.target.hardware.max_cluster).contains(&split)
                && !plan.planes
                && own.multicast == [1; 2]
                && !plan.persistent
                && is_allowed(Reduce::Cluster);
            let in_cluster = fits_cluster.then_some(Division { split, reduce: Reduce::Cluster, ..own });
            divisions.extend(in_workspace.chain(in_cluster).filter(|&division| division != own));
        }
        divisions
    }

    /// The whole plan that is `plan` with `division`, if there is one. Its epilogue and its stages may differ.
    pub(super) fn divided(&self, plan: &Plan, division: Division) -> Option<Plan> {
        if division == Division::of(plan) {
            return Some(*plan);
        }
        let PartialPlan { store, defer, alias, ahead, stages, warm, lead, .. } = self.fixed;
        let store = store.or((division.split == plan.split).then_some(plan.store));
        let fixed = PartialPlan {
            store,
            defer,
            alias,
            ahead,
            stages,
            warm,
            lead,
            ..(&division.applied(plan)).into()
        };
        Some(Search { fixed, ..*self }.tilings().ok()?.first()?.plan)
    }
}
