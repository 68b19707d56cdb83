//! What a launch asks of the things that its cores share: the cache and device memory.

use super::costs::overlap;
use super::model::Run;
use crate::plan::Loading;

/// The copy engine's time for a line that lies past an edge. Writing its zeros is slower than loading.
const EMPTY_LINE: f64 = 2.73;
/// The share of a line's load on the cache that an empty one has, and what an edge adds to one that it cuts.
const EMPTY_LOAD: f64 = 0.66;
const CUT_LOAD: f64 = 0.555;
/// The cache's bandwidth over device memory's, and the neighbourhoods of cores that each ask it for a line once.
const CACHE_SPEEDUP: f64 = 2.51;
const NEIGHBOURHOODS: f64 = 5.26;
/// The bytes a cycle that the cache gives from a piece of 16 KiB, which few of its slices hold, and the power by
/// which that grows with the piece.
const HOT_SPOT: f64 = 5300.0;
const HOT_POWER: f64 = 0.77;

/// The share of the idle cores that count as running once some twins are, since the slowest core sets the pace.
const CROWDING: f64 = 0.757;
/// The factor on the time of loads if both sides are shared, and so each block waits for three others.
const SQUARE: f64 = 1.17;
/// How much the copy engine and the cache delay each other.
const CACHE_FRICTION: f64 = 0.56;
/// The shares of the nominal bandwidth at which memory is read and written.
const READING: f64 = 0.963;
const WRITING: f64 = 1.0;
/// The extra load on memory if many blocks each ask for the same line, and if many clusters do.
const REREADING: f64 = 0.0728;
const CLUSTERS_REREADING: f64 = 0.073;
/// The load of a factor that the cache is told to drop.
const PASSING: f64 = 0.89;

/// What loads ask in one step of one block: time in its core, and in the cache for each block that is running.
pub(super) struct Demand {
    /// The lines of zeros.
    pub empty: f64,
    issue: f64,
    cache: f64,
}

impl Run<'_> {
    /// The rows of one side's factor.
    pub(super) fn stored_rows(&self, side: usize) -> f64 {
        if side == usize::from(self.plan.swap) { self.rows } else { self.size[side] as f64 }
    }

    /// The clusters along M and N of one matrix that run at once. The scheduler makes them as square as it can.
    fn wave(&self) -> [f64; 2] {
        let Self { plan, across, .. } = self;
        let running = self.cores / f64::from(plan.cluster());
        let [tall, wide] = [0, 1].map(|axis| f64::from(plan.tile[axis] * plan.multicast[axis]));
        let columns = (running / (running * wide / tall).sqrt().min(across[0] as f64)).min(across[1] as f64);
        [(running / columns).min(across[0] as f64), columns].map(|clusters| clusters.max(1.0))
    }

    /// The share of a side's lines that lie past an edge. In one wave, the tile at the edge sets the pace.
    fn empty_share(&self, side: usize) -> f64 {
        let Self { plan, size, across, .. } = self;
        if plan.loader != Loading::Tma || !self.costs.feeds[side].along_k {
            return 0.0;
        }
        let box_rows = u64::from(plan.tile[side] / plan.multicast[1 - side]).max(1);
        let edge = (size[side].next_multiple_of(box_rows) - size[side]) as f64 / box_rows as f64;
        let average = edge / (across[side] * u64::from(plan.multicast[0] * plan.multicast[1])) as f64;
        average + (edge - average) / self.waves
    }

    /// One side's demand, if so many clusters of a wave read each of its tiles.
    fn side_demand(&self, side: usize, readers: f64) -> Demand {
        let (Self { plan, size, steps, .. }, feed) = (self, &self.costs.feeds[side]);
        let (sharers, empty) = (f64::from(plan.multicast[1 - side]), self.empty_share(side));
        let issue = feed.lines * ((1.0 - empty) * feed.issue + empty * EMPTY_LINE);

        let filled = (size[side] as f64 / f64::from(plan.tile[side])).min(1.0);
        let depth = (size[2] as f64 / (steps * f64::from(plan.tile[2] * plan.split))).min(1.0);
        let inside = (filled * feed.pieces).ceil() / feed.pieces * if feed.along_k { 1.0 } else { depth };
        let along = size[if feed.along_k { 2 } else { side }];
        let cut =
            if along.is_multiple_of(feed.length) { 0.0 } else { 1.0 / along.div_ceil(feed.length) as f64 };
        let bytes = feed.lines * feed.width * (inside + EMPTY_LOAD * (1.0 - inside)) * (1.0 + cut * CUT_LOAD);

        // Blocks land on cores in no useful order, so a tile's readers meet in a neighbourhood by chance.
        let asking = NEIGHBOURHOODS * (1.0 - (1.0 - NEIGHBOURHOODS.recip()).powf(readers));
        // The answer to a multicast goes to its own cluster alone.
        let apart = if sharers > 1.0 { 1.0 } else { feed.apart };
        let asked = apart + (1.0 - apart) * asking / readers;
        let distinct = (self.tiles.min(self.cores) / sharers / readers).max(1.0);
        let in_flight = feed.bytes * filled * depth * steps.min(plan.stages.into()) * distinct;
        let spot = HOT_SPOT * (in_flight.max(1.0) / 16384.0).powf(HOT_POWER);
        let cache =
            bytes * asked * (feed.load / (self.costs.machine.bandwidth * CACHE_SPEEDUP) + spot.recip());
        Demand { empty: feed.lines * empty, issue: issue / sharers, cache: cache / sharers }
    }

    pub(super) fn demand(&self) -> Demand {
        let [tall, wide] = self.wave();
        let (a, b) = (self.side_demand(0, wide), self.side_demand(1, tall));
        Demand { empty: a.empty + b.empty, issue: a.issue + b.issue, cache: a.cache + b.cache }
    }

    /// Whether some of so many running cores are twins. Blocks without a cluster take one of each two cores first.
    pub(super) fn has_twins(&self, running: f64) -> bool {
        2.0 * running > self.cores
    }

    /// The time in which one step's tiles come in, while so many cores are running.
    pub(super) fn incoming(&self, demand: &Demand, running: f64) -> f64 {
        let has_twins = self.has_twins(running);
        let crowd = if has_twins { running + CROWDING * (self.cores - running) } else { running };
        let arriving = self.costs.arriving() * if has_twins || self.plan.cluster() > 1 { 2.0 } else { 1.0 };
        let sharing = if self.plan.multicast.contains(&1) { 1.0 } else { SQUARE };
        overlap(demand.issue, demand.cache * crowd, CACHE_FRICTION).max(arriving) * sharing
    }

    /// The time of all traffic to device memory.
    pub(super) fn memory(&self) -> f64 {
        let Self { plan, costs, rows, .. } = self;
        let read = |side: usize| {
            let (feed, readers) = (&costs.feeds[side], self.across[1 - side] as f64);
            let rereading = if plan.cluster() > 1 { CLUSTERS_REREADING } else { REREADING };
            let load = if feed.may_pass && readers == 1.0 {
                PASSING
            } else {
                1.0 + rereading * (1.0 - readers.recip())
            };
            feed.read * self.stored_rows(side) * load
        };
        ((read(0) + read(1) + costs.operands * rows) / READING + costs.output * rows / WRITING)
            / costs.machine.bandwidth
    }
}
