//! What a launch asks of the things that its SMs share: L2 and DRAM.

use super::costs::{overlap, when};
use super::model::Run;
use crate::plan::Loading;
use crate::schedule::Shares;

/// What the loads of one step of one block ask for.
pub(super) struct Demand {
    /// The time for the block's own SM to request its rows and to receive all of its tiles, and L2's time for each block
    /// that is running.
    issue: f64,
    receive: f64,
    l2: f64,
}

impl Run<'_> {
    /// How much along M or N is read of the kernel's operand `side`. The weight of an empty group is not.
    pub(super) fn stored_rows(&self, side: usize) -> f64 {
        let Self { gemm, plan, rows, .. } = *self;
        let read = gemm
            .grouped_axis()
            .map_or(1.0, |_| gemm.likely_groups(rows as u64) / gemm.batch_count().max(1) as f64);
        if side == usize::from(plan.swap) { rows } else { self.size[side] as f64 * read }
    }

    /// The clusters along M and N of one matrix that run at once. Unless bands are cut to a patch, they form a square.
    fn wave(&self) -> [f64; 2] {
        let Self { plan, across, .. } = self;
        let running = self.sms / f64::from(plan.cluster());
        let [tall, wide] = [0, 1].map(|axis| f64::from(plan.tile[axis] * plan.multicast[axis]));
        let height = self.band_height().map_or((running * wide / tall).sqrt(), |height| height as f64);
        let columns = (running / height.min(across[0] as f64)).min(across[1] as f64);
        [(running / columns).min(across[0] as f64), columns].map(|clusters| clusters.max(1.0))
    }

    /// The rows of items in a band, if those are cut to a GPC's patch.
    pub(super) fn band_height(&self) -> Option<u64> {
        let patches = self.costs.patches.filter(|_| self.gemm.grouped_axis().is_none());
        patches?.band_height(self.across, self.plan.cluster())
    }

    /// The blocks that read one tile of A, and one of B, among consecutive blocks that land in one GPC, if a band is
    /// `height` items high.
    fn neighbours(&self, height: f64) -> [f64; 2] {
        let Self { plan, across, c, .. } = self;
        if plan.cluster() > 1 || self.costs.patches.is_none() {
            return [1.0; 2];
        }
        let (together, columns) =
            (if plan.overlap { c.gpc_neighbours } else { c.idle_gpc_neighbours }, across[1] as f64);
        let rows = together.min(height * (1.0 + (together - 1.0) / (height * columns)));
        [together / rows, together / (1.0 + (together - 1.0) / height).min(columns)]
    }

    /// The share of operand `side` that lies past an edge. In one wave, the tile at the edge sets the pace.
    fn empty_share(&self, side: usize) -> f64 {
        let Self { plan, size, across, .. } = self;
        if plan.loader != Loading::Tma || !self.costs.loads[side].along_k {
            return 0.0;
        }
        let box_rows = u64::from(plan.tile[side] / plan.multicast[1 - side]).max(1);
        let edge = (size[side].next_multiple_of(box_rows) - size[side]) as f64 / box_rows as f64;
        let average = edge / (across[side] * u64::from(plan.multicast[0] * plan.multicast[1])) as f64;
        average + (edge - average) / self.waves
    }

    /// The share of the blocks that are at a place of their own in K. In stream-K's relay, some take a whole tile between
    /// two parts of tiles.
    fn out_of_step(&self) -> f64 {
        when(
            self.plan.streamk && self.gemm.batch_invariant,
            2.0 * (self.tiles / self.sms).fract() / self.waves,
        )
    }

    /// The demand of operand `side`, if `readers` clusters of a wave load each of its tiles, `neighbours` at a time in one
    /// GPC.
    fn side_demand(&self, side: usize, readers: f64, neighbours: f64) -> Demand {
        let (Self { plan, size, steps, c, .. }, load) = (self, &self.costs.loads[side]);
        let (sharers, empty) = (f64::from(plan.multicast[1 - side]), self.empty_share(side));
        let issue = load.rows * ((1.0 - empty) * load.issue + empty * c.tma_zero_row);

        let filled = (size[side] as f64 / f64::from(plan.tile[side])).min(1.0);
        let depth = (size[2] as f64 / (steps * f64::from(plan.tile[2] * plan.split))).min(1.0);

        let along = size[if load.along_k { 2 } else { side }];
        let cut =
            if along.is_multiple_of(load.length) { 0.0 } else { 1.0 / along.div_ceil(load.length) as f64 };
        let bytes = load.rows * load.width * (1.0 + cut * c.l2_cut_row);

        // Readers that are not neighbours meet in a GPC by chance.
        let asking = c.l2_askers * (1.0 - (1.0 - c.l2_askers.recip()).powf((readers / neighbours).max(1.0)));
        // The answer to a multicast goes to its own cluster alone.
        let unshared = if sharers > 1.0 { 1.0 } else { load.unshared.max(self.out_of_step()) };
        let asked = unshared + (1.0 - unshared) * asking / readers;
        let distinct = (self.tiles.min(self.sms) / sharers / readers).max(1.0);
        let in_flight = load.bytes * filled * depth * steps.min(plan.stages.into()) * distinct;
        let spot = c.l2_hot_rate * (in_flight.max(1.0) / 16384.0).powf(c.l2_hot_power);
        let l2 = bytes * asked * (load.l2 / (self.costs.bandwidth * c.l2_speedup) + spot.recip());
        // All blocks queue for the same few lines if the matrices of a batch share the tile.
        let queueing = when(load.is_shared, c.l2_shared_tile / self.across[side] as f64);
        let loading =
            self.stationary.filter(|it| it.side == side).map(|it| it.loading_items * plan.cluster());
        let share = loading.map_or(1.0, |tiles| (f64::from(tiles) / self.tiles).min(1.0));
        let l2 = l2.max(queueing) * if sharers > 1.0 { c.l2_multicast } else { 1.0 };
        Demand {
            issue: issue * share / sharers,
            receive: load.rows * load.receive * share,
            l2: l2 * share / sharers,
        }
    }

    pub(super) fn demand(&self) -> Demand {
        let [tall, wide] = self.wave();
        let neighbours = self.neighbours(self.band_height().map_or(tall, |height| height as f64));
        let (a, b) = (self.side_demand(0, wide, neighbours[0]), self.side_demand(1, tall, neighbours[1]));
        Demand { issue: a.issue + b.issue, receive: a.receive + b.receive, l2: a.l2 + b.l2 }
    }

    /// Whether some TPC runs both its SMs, while `running` SMs run. Blocks without a cluster take one of each first.
    pub(super) fn fills_a_tpc(&self, running: f64) -> bool {
        2.0 * running > self.sms
    }

    /// The time in which one step's tiles come in, while `running` SMs run.
    pub(super) fn incoming(&self, demand: &Demand, running: f64) -> f64 {
        let (fills_a_tpc, c) = (self.fills_a_tpc(running), self.c);
        let crowd = if fills_a_tpc { running + c.l2_crowding * (self.sms - running) } else { running };

        let [tall, wide] = self.plan.multicast;
        let square = if tall.min(wide) == 1 { 1.0 } else { c.square_multicast };
        let sharing = square + when(tall * wide >= 8, c.largest_multicast);
        overlap(demand.issue, demand.l2 * crowd, c.l2_penalty).max(demand.receive) * sharing
    }

    /// The time by which the epilogue's further matrices delay the loads of the tiles that follow, which take `busy`.
    pub(super) fn interference(&self, busy: f64) -> f64 {
        let Self { plan, costs, rows, c, .. } = self;
        let [inputs, outputs] = costs.further.map(|bytes| (bytes * rows / costs.bandwidth).min(busy));
        let share =
            when(!plan.pingpong, c.further_exposed) + when(plan.multicast == [1; 2], c.further_unshared);
        let streamed = when(inputs + outputs > 0.0, inputs + costs.output * rows / costs.bandwidth).min(busy);
        let narrow = c.further_narrow * costs.narrowness * streamed * streamed / busy.max(1.0);
        c.further_input * inputs + share * (inputs + outputs) + narrow
    }

    /// The time in which DRAM delivers again what stream-K's helpers load under `shares`. They are in step neither with
    /// the owners nor with each other, so L2 has often dropped their rows.
    pub(super) fn rereading(&self, shares: &Shares) -> f64 {
        let Self { plan, costs, steps, c, .. } = self;
        let bytes = |side: usize| costs.loads[side].bytes * f64::from(plan.multicast[side]);
        let helped = f64::from(shares.helpers) * (steps - f64::from(shares.saved));
        c.stream_k_rereading * helped * (bytes(0) + bytes(1)) / costs.bandwidth
    }

    /// The time of all traffic to DRAM.
    pub(super) fn memory(&self) -> f64 {
        let Self { costs, rows, c, .. } = self;
        let read = |side: usize| {
            let (load, readers) = (&costs.loads[side], self.across[1 - side] as f64);

            let factor = if load.may_evict_first && readers == 1.0 { c.dram_evict_first } else { 1.0 };
            load.read * self.stored_rows(side) * (factor + c.dram_rereading * (1.0 - readers.recip()))
        };
        let reading = (read(0) + read(1) + costs.inputs * rows) / c.dram_read_share;
        (reading + costs.output * rows / c.dram_write_share) / costs.bandwidth
    }
}
