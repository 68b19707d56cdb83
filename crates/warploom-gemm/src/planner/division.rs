//! How a tiling's work is divided among blocks. The model weighs these choices without sizing a design for each.

use super::costs::Costs;
use super::model::Run;
use super::search::Search;
use super::tilings::{is_f64_by_tma, is_wgmma};
use crate::pipeline::KLoop;
use crate::plan::{PartialPlan, Plan, Reduce};
use crate::problem::Gemm;
use crate::reduce::check_order;
use crate::schedule::{ScheduleSpec, resident_clusters};

const MULTICASTS: [[u32; 2]; 8] = [[1, 1], [2, 1], [1, 2], [2, 2], [4, 1], [1, 4], [4, 2], [2, 4]];
const SPLITS: [u32; 19] = [2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512];

/// The keys of a plan that say which blocks share loads, which share a tile's K, and how they are dealt to the SMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Division {
    pub multicast: [u32; 2],
    pub split: u32,
    pub reduce: Reduce,
    pub spread: bool,
    pub overlap: bool,
    pub streamk: bool,
}

impl Division {
    pub(super) fn of(&Plan { multicast, split, reduce, spread, overlap, streamk, .. }: &Plan) -> Self {
        Self { multicast, split, reduce, spread, overlap, streamk }
    }

    /// The division that stands for all that run on one kernel. The planner weighs multicast only where it is an
    /// argument, and the number of slices in a workspace always is one.
    pub(super) fn kernel(self) -> Self {
        let split = if self.reduce == Reduce::Global { self.split.min(2) } else { self.split };
        Self { multicast: [1; 2], split, spread: false, overlap: true, ..self }
    }

    pub(super) fn applied(self, plan: &Plan) -> Plan {
        let Self { multicast, split, reduce, spread, overlap, streamk } = self;
        Plan { multicast, split, reduce, spread, overlap, streamk, ..*plan }
    }
}

/// Whether stream-K is weighed for `plan`. It has been timed only with `wgmma`, and with f64 that TMA loads.
pub(super) fn may_stream(gemm: &Gemm, plan: &Plan) -> bool {
    (is_wgmma(plan) || is_f64_by_tma(gemm, plan))
        && plan.persistent
        && !plan.pingpong
        && !plan.planes
        && (!plan.ahead || !is_wgmma(plan))
        && plan.serial == 1
        && plan.repack == [false; 2]
}

impl Search<'_> {
    /// The divisions worth weighing for `tiling` and `rows` rows, the tiling's own first if it is one.
    pub(super) fn divisions(&self, tiling: &Costs, rows: u64) -> Vec<Division> {
        let (plan, own) = (&tiling.plan, Division::of(&tiling.plan));
        let size = self.gemm.size_with(rows, plan.swap);
        let tiles = [0, 1].map(|axis| size[axis].div_ceil(plan.tile[axis].into()));
        let rows_lie_on = |bytes| {
            (0..2).all(|side| plan.repack[side] || self.operand(plan, side).data().row_alignment() >= bytes)
        };
        let is_aligned = rows_lie_on(128);
        // A block whose epilogue waits for DRAM holds its whole cluster up, which only rows that straddle sectors repay.
        let is_held_up = plan.pingpong && tiling.further != [0.0; 2] && rows_lie_on(32);
        // Over several waves, L2 keeps up with a large tile's whole cache lines, and a short K does not repay a cluster's
        // start. Neither holds while an epilogue streams further matrices through L2.
        let (cells, waves) = (
            plan.tile[0] * plan.tile[1],
            self.gemm.batch_count().saturating_mul(tiles[0] * tiles[1]).div_ceil(self.gemm.sms.into()),
        );
        let is_large =
            cells >= 128 * 192 && waves > 1 && tiling.loads.iter().all(|load| load.unshared == 0.0);
        let keeps_up = is_aligned && tiling.further == [0.0; 2] && (is_large || size[2] <= 1024);
        let shares = !keeps_up && self.fixed.multicast.is_none();
        let suits = |blocks: &[u32; 2]| {
            let most = |axis: usize| tiles[axis].min(tiling.loads[1 - axis].most_sharers.into());
            // Eight blocks start slowly and strand SMs, which only misaligned rows repay.
            let largest = if is_aligned { 4 } else { 8 };
            // A warp that promotes holds a stage until the next is full, so a wider cluster's blocks wait for each other.
            let largest = if is_held_up || tiling.k_loop == KLoop::Promoting { 2 } else { largest };
            let fits = blocks[0] * blocks[1] <= self.gemm.sms.min(largest);
            *blocks == own.multicast
                || shares && fits && (0..2).all(|axis| u64::from(blocks[axis]) <= most(axis))
        };
        let multicasts = || MULTICASTS.into_iter().filter(suits);

        // Slices bring a panel's blocks up to about the SMs.
        let panels = Run::new(tiling, self.gemm, *plan, rows).panels().iter().product::<f64>() as u64;
        let undivided = Run::new(tiling, self.gemm, Plan { multicast: [1; 2], split: 1, ..*plan }, rows);
        let all = (undivided.tiles as u64 / panels).max(1);
        let room = u64::from(self.gemm.sms * plan.blocks) / all;
        let most = room.min(size[2] / u64::from(2 * plan.tile[2]));
        let is_idle = !plan.pingpong && (!plan.persistent || self.gemm.sms < self.target.hardware.sm_count);
        let may_split = is_idle
            && plan.serial == 1
            && self.fixed.split.is_none()
            && !self.custom
            && !self.gemm.batch_invariant;
        let is_worthwhile =
            |&split: &u32| split != own.split && may_split && (most / 3 + 1..=most).contains(&split.into());
        let is_allowed = |division: &Division| {
            let plan = &division.applied(plan);
            *division != own
                && self.fixed.reduce.is_none_or(|fixed| fixed == division.reduce)
                && check_order(self.gemm, plan).is_ok()
                && ScheduleSpec::new(self.gemm, plan, self.target, false).is_ok()
        };

        let given = Some(self.invariant_split()).filter(|&split| split > plan.serial).unwrap_or(own.split);
        let mut divisions = Vec::from_iter((own.split == given).then_some(own));
        for split in SPLITS.into_iter().filter(is_worthwhile).chain([given]) {
            // Clusters of four leave some SMs idle, and a second wave of slices would gain nothing.
            let fits = |multicast: &[u32; 2]| {
                let clusters: u64 = (0..2).map(|axis| tiles[axis].div_ceil(multicast[axis].into())).product();
                let resident =
                    resident_clusters(self.gemm.sms, &Plan { multicast: *multicast, split: 1, ..*plan });
                split == given
                    || self.gemm.batch_count() * clusters / panels * u64::from(split) <= resident.into()
            };
            let in_workspace = |multicast| Division { multicast, split, reduce: Reduce::Global, ..own };
            // Clusters of other sizes pack the GPCs too unevenly for the model of small blocks.
            let packs = tiling.widened.is_none() || split.is_power_of_two() || split == given;
            let in_cluster =
                ((2..=self.target.hardware.max_cluster).contains(&split) && !plan.planes && packs)
                    .then_some(Division { split, reduce: Reduce::Cluster, ..own });
            divisions
                .extend(multicasts().filter(fits).map(in_workspace).chain(in_cluster).filter(is_allowed));
        }
        if self.fixed.streamk.is_none() && !own.streamk && may_stream(self.gemm, plan) {
            let gains = |division: &Division| {
                let run = Run::new(tiling, self.gemm, division.applied(plan), rows);
                (run.shares().helpers > 0 || run.further_waves() > 0.0) && is_allowed(division)
            };
            let streamed = divisions.iter().map(|&division| Division { streamk: true, ..division });
            divisions.extend(Vec::from_iter(streamed.filter(gains)));
        }
        if self.fixed.overlap.is_none() {
            let may_wait =
                |division: &&Division| Run::new(tiling, self.gemm, division.applied(plan), rows).may_wait();
            let waiting =
                divisions.iter().filter(may_wait).map(|&division| Division { overlap: false, ..division });
            divisions.extend(Vec::from_iter(waiting));
        }
        if self.fixed.spread.is_none() && undivided.prefetches_by_threads() {
            let may_pile =
                |division: &&Division| Run::new(tiling, self.gemm, division.applied(plan), rows).may_pile();
            let spread =
                divisions.iter().filter(may_pile).map(|&division| Division { spread: true, ..division });
            divisions.extend(Vec::from_iter(spread));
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
        let whole = (&division.applied(plan)).into();
        let fixed = PartialPlan { store, defer, alias, ahead, stages, warm, lead, ..whole };
        Some(Search { fixed, ..*self }.tilings().ok()?.first()?.plan)
    }
}
