//! The time that a program should take, from its tile's costs and from what the cores share: the cache and memory.
//!
//! Times are in cycles, but for the results.

use super::costs::{Costs, overlap};
use super::division::Division;
use crate::Plan;
use crate::job::Job;
use crate::plan::Loading;
use crate::scheduler::resident_clusters;

/// From one kernel's end to the next one's first multiply, what a cluster adds, and what it adds to share a core.
const LAUNCH: f64 = 2570.0;
const CLUSTER_LAUNCH: f64 = 415.0;
const SHARED_LAUNCH: f64 = 2040.0;
/// What is added where kernels cannot overlap, in seconds.
const SERIAL_LAUNCH: f64 = 1.8e-6;
/// From a block's start to its first multiply, when it takes another's place.
const BLOCK_START: f64 = 2620.0;
/// From a load's issue to its data, by the copy engine, by multicast and by threads.
const LATENCY: f64 = 790.0;
const MULTICAST_LATENCY: f64 = 1700.0;
const THREAD_LATENCY: f64 = 534.0;
/// The copy engine's time for a line that lies past an edge. Writing its zeros is slower than loading.
const EMPTY_LINE: f64 = 3.61;
/// What a line that an edge cuts adds to that time, and to its load on the cache.
const CUT_LINE: f64 = 0.839;
const CUT_LOAD: f64 = 2.63;
/// Bytes a cycle into one core.
const CORE_FEED: f64 = 107.0;
/// The cache's bandwidth over device memory's.
const CACHE_SPEEDUP: f64 = 9.69;
/// The bytes a cycle that the cache gives from a piece of 16 KiB. Few slices of it hold a small piece.
const HOT_SPOT: f64 = 34900.0;
/// The share of the nominal bandwidth at which memory is read.
const READING: f64 = 0.917;
/// The extra load on memory if many blocks each ask for the same line, and if many clusters do.
const REREADING: f64 = 0.164;
const CLUSTERS_REREADING: f64 = 0.319;
/// The load of a factor that the cache is told to drop.
const PASSING: f64 = 0.955;
/// The share of a line's time in a core that multicast does not divide.
const UNSHARED: f64 = 0.101;
/// The shares of a tile's store that delay the multiplies, when it is deferred and when another crew takes over.
const DEFERRED: f64 = 0.668;
const HANDED_OVER: f64 = 0.222;
/// The time of a tile that fills the registers, and so leaves few stages and no way to hide its store.
const OVERSIZED: f64 = 1.1;
/// The bytes a cycle of a meeting in a cluster.
const MEETING_RATE: f64 = 10.0;
/// The start of a repack.
const REPACK: f64 = 1720.0;
/// That of the kernel that adds slices, its share of the bandwidth, and what each slice adds.
const ADDING_UP: f64 = 707.0;
const ADDING: f64 = 0.483;
const SLICE: f64 = 91.8;
/// Energy, as the time in which a core may spend it: for each cycle of multiplies, for each byte through a stage
/// and from the cache, and for each cycle of device memory.
const MATH_ENERGY: f64 = 0.541;
const STAGE_ENERGY: f64 = 0.00478;
const CACHE_ENERGY: f64 = 0.0021;
const MEMORY_ENERGY: f64 = 0.124;
/// How much two things delay each other: issue and cache, loads and multiplies, latency, stores, memory, and power.
const CACHE_FRICTION: f64 = 0.537;
const FEED_FRICTION: f64 = 0.061;
const LATENCY_FRICTION: f64 = 0.0532;
const STORE_FRICTION: f64 = 0.474;
const MEMORY_FRICTION: f64 = 0.287;
const POWER_FRICTION: f64 = 0.133;
/// The share of a kernel's start and end during which memory is idle.
const IDLE: f64 = 0.933;

/// Seconds spent on each thing that may bound a program.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The busiest core's work, and the traffic to device memory. They overlap.
    pub cores: f64,
    pub memory: f64,
    /// Launches, first loads and last stores, and the kernels before and after the main one.
    pub fixed: f64,
    /// All of it, which is infinite for a plan that would take more cores than it may.
    pub total: f64,
    /// The tiles that the busiest core takes.
    pub waves: f64,
}

impl Costs {
    /// The least time in which a step's tiles come in.
    fn arriving(&self) -> f64 {
        (self.feeds[0].bytes + self.feeds[1].bytes) / CORE_FEED
    }

    /// A time that no division beats, which is quick to find. It is infinite for a tiling that makes no sense for so
    /// many rows, which is then weighed only for want of others.
    pub(super) fn floor(&self, job: &Job, rows: u64) -> f64 {
        let (plan, size, cores) = (&self.plan, job.size_with(rows, self.plan.swap), f64::from(job.cores));
        let along = |axis: usize| size[axis].div_ceil(plan.tile[axis].into()) as f64;
        let tiles = job.batch_count() as f64 * along(0) * along(1);
        let is_half_empty =
            (0..2).any(|axis| u64::from(plan.tile[axis]) >= (2 * size[axis]).max([128, 32][axis]));
        let is_idle = plan.pingpong && tiles <= cores;
        if job.ends.is_some() {
            return 0.0;
        } else if is_half_empty || is_idle {
            return f64::INFINITY;
        }

        let may_split = 2.0 * tiles <= cores * f64::from(plan.blocks) || plan.split > 1;
        let waves = if may_split { tiles / cores } else { (tiles / cores).ceil() };
        (LAUNCH + waves * along(2) * self.busy[0].min(self.busy[1]).max(self.arriving())) / self.machine.hertz
    }

    /// The time with so many rows in place of the job's, and with the work divided so.
    pub(super) fn estimate(&self, job: &Job, division: Division, rows: u64) -> Estimate {
        Run::new(self, job, division.applied(&self.plan), rows).estimate()
    }
}

/// One launch of a plan.
struct Run<'a> {
    costs: &'a Costs,
    job: &'a Job,
    plan: Plan,
    /// The kernel's M, N and K, the caller's M, and the clusters along M and N.
    size: [u64; 3],
    rows: f64,
    across: [u64; 2],
    /// All blocks' tiles, the cores that they can use, the tiles of the busiest, and the steps in a tile.
    tiles: f64,
    cores: f64,
    waves: f64,
    steps: f64,
}

/// What loads ask in one step of one block: time in its core, and in the cache for each block that is running.
struct Demand {
    issue: f64,
    cache: f64,
}

impl<'a> Run<'a> {
    fn new(costs: &'a Costs, job: &'a Job, plan: Plan, rows: u64) -> Self {
        let size = job.size_with(rows, plan.swap);
        let extent = [0, 1].map(|axis| u64::from(plan.tile[axis] * plan.multicast[axis]));
        let across = [0, 1].map(|axis| size[axis].div_ceil(extent[axis]).max(1));
        let items = match job.likely_items(rows, usize::from(plan.swap), extent, across) {
            Some(items) => items as f64,
            None => job.batch_count() as f64 * across[0] as f64 * across[1] as f64,
        };
        let tiles = items.max(1.0) * f64::from(plan.multicast[0] * plan.multicast[1] * plan.split);
        let cores = f64::from(resident_clusters(job, &plan) * plan.cluster()) / f64::from(plan.blocks);
        let steps = size[2].div_ceil((plan.tile[2] * plan.split).into()).max(1) as f64;
        Self {
            costs,
            job,
            plan,
            size,
            rows: rows as f64,
            across,
            tiles,
            cores,
            waves: (tiles / cores).ceil(),
            steps,
        }
    }

    /// The blocks on the busiest core at once.
    fn together(&self) -> f64 {
        self.waves.min(self.plan.blocks.into())
    }

    /// The rows of one side's factor.
    fn stored_rows(&self, side: usize) -> f64 {
        if side == usize::from(self.plan.swap) { self.rows } else { self.size[side] as f64 }
    }

    fn demand(&self, side: usize) -> Demand {
        let (Self { plan, size, across, steps, .. }, feed) = (self, &self.costs.feeds[side]);
        let sharers = f64::from(plan.multicast[1 - side]);
        let filled = (size[side] as f64 / f64::from(plan.tile[side])).min(1.0);
        let depth = (size[2] as f64 / (steps * f64::from(plan.tile[2] * plan.split))).min(1.0);

        // A box that reaches past an edge has empty lines. In one wave its tile sets the pace.
        let box_rows = u64::from(plan.tile[side] / plan.multicast[1 - side]).max(1);
        let spare = if feed.along_k { size[side].next_multiple_of(box_rows) - size[side] } else { 0 };
        let edge = spare as f64 / box_rows as f64;
        let average = edge / (across[side] * u64::from(plan.multicast[side])) as f64 / sharers;
        let shallow =
            if feed.along_k && plan.split == 1 { 0.0 } else { (1.0 - depth) * f64::from(plan.split) };
        let empty = (average + (edge - average) / self.waves + shallow).min(1.0);
        let along = size[if feed.along_k { 2 } else { side }];
        let cut =
            if along.is_multiple_of(feed.length) { 0.0 } else { 1.0 / along.div_ceil(feed.length) as f64 };
        let zeros = if plan.loader == Loading::Tma { empty * EMPTY_LINE } else { 0.0 };
        let issue = feed.lines * ((1.0 - empty) * (feed.issue + cut * CUT_LINE) + zeros);

        let lines =
            feed.lines * (filled * feed.pieces).ceil() / feed.pieces * if feed.along_k { 1.0 } else { depth };
        let distinct =
            (self.tiles.min(self.cores) / sharers / (across[1 - side] as f64).min(self.cores.sqrt()))
                .max(1.0);
        let in_flight = feed.bytes * filled * depth * steps.min(plan.stages.into()) * distinct;
        let rates =
            [self.costs.machine.bandwidth * CACHE_SPEEDUP, HOT_SPOT * (in_flight.max(1.0) / 16384.0).sqrt()];
        let cache = lines * feed.load * (1.0 + cut * CUT_LOAD) * (rates[0].recip() + rates[1].recip());
        Demand { issue: issue * (UNSHARED + (1.0 - UNSHARED) / sharers), cache: cache / sharers }
    }

    /// A core's time for one step of one block, while so many cores are running.
    fn step(&self, [a, b]: &[Demand; 2], running: f64) -> f64 {
        let (Self { plan, costs, .. }, together) = (self, self.together());
        let crowding = (1.0 - together.recip()) / (1.0 - f64::from(plan.blocks).recip()).max(0.5);
        let busy = costs.busy[0] + (costs.busy[1] - costs.busy[0]) * crowding;
        let incoming =
            overlap(a.issue + b.issue, (a.cache + b.cache) * running, CACHE_FRICTION).max(costs.arriving());
        let latency = match plan.multicast {
            _ if plan.loader != Loading::Tma => THREAD_LATENCY,
            [1, 1] => LATENCY,
            _ => MULTICAST_LATENCY,
        };
        let (stages, refills) = (f64::from(plan.stages), self.steps * self.waves >= plan.stages.into());
        let in_flight = if plan.overwrites_its_stage() { 1.0 } else { (stages - 1.0).max(0.6) };
        let waiting = if refills { (latency + incoming) / (in_flight * together) } else { 0.0 };
        overlap(overlap(busy, incoming, FEED_FRICTION), waiting, LATENCY_FRICTION)
    }

    fn has_slices(&self) -> bool {
        self.plan.split > self.plan.cluster_split()
    }

    /// A block's time for a tile's expression, and for the rest of its epilogue.
    fn ending(&self) -> [f64; 2] {
        let (Self { plan, costs, .. }, parties) = (self, f64::from(self.plan.cluster_split()));
        let meeting =
            if parties > 1.0 { 4.0 * f64::from(plan.tile[0] * plan.tile[1]) / MEETING_RATE } else { 0.0 };
        let storing = if self.has_slices() { costs.sums_storing } else { costs.storing };
        [costs.expression / parties, storing / parties + meeting]
    }

    /// A core's time for a tile that another follows. The other crew or the other blocks fill the pause between them.
    fn tile(&self, multiplying: f64) -> f64 {
        let (plan, together, [expression, storing]) = (&self.plan, self.together(), self.ending());
        let alone = multiplying + expression + storing;
        if plan.pingpong {
            overlap(multiplying + HANDED_OVER * (expression + storing), alone / 2.0, STORE_FRICTION)
        } else if plan.defer {
            expression + overlap(multiplying + DEFERRED * storing, storing, STORE_FRICTION)
        } else {
            let oversized = if plan.tile[0] * plan.tile[1] > 128 * 256 { OVERSIZED } else { 1.0 };
            let alone =
                alone * oversized + if plan.persistent && plan.has_roles() { 0.0 } else { BLOCK_START };
            if together > 1.0 { overlap(multiplying, alone / together, STORE_FRICTION) } else { alone }
        }
    }

    /// The time of all traffic to device memory.
    fn memory(&self) -> f64 {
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
        ((read(0) + read(1) + costs.operands * rows) / READING + costs.output * rows)
            / costs.machine.bandwidth
    }

    /// The time in which the card may spend the work's energy. At its power limit it slows its clock to that.
    fn energy(&self, memory: f64) -> f64 {
        let Self { plan, costs, .. } = self;
        let side = |side: usize| {
            costs.feeds[side].bytes * (STAGE_ENERGY + CACHE_ENERGY / f64::from(plan.multicast[1 - side]))
        };
        let step = costs.math * MATH_ENERGY + side(0) + side(1);
        self.tiles * self.steps * step / f64::from(costs.machine.cores) + memory * MEMORY_ENERGY
    }

    /// The time of the kernels before and after the main one, if each launch adds so much.
    fn other_kernels(&self, launch: f64) -> f64 {
        let (costs, bandwidth) = (self.costs, self.costs.machine.bandwidth);
        let repacked: f64 = (0..2).map(|side| costs.feeds[side].repacked * self.stored_rows(side)).sum();
        let before = if repacked > 0.0 { launch + REPACK + repacked / bandwidth } else { 0.0 };
        let slices = f64::from(self.plan.split) * (SLICE + costs.sums * self.rows / ADDING / bandwidth);
        before + if self.has_slices() { launch + ADDING_UP + slices } else { 0.0 }
    }

    fn estimate(&self) -> Estimate {
        let (&Self { ref plan, job, tiles, cores, waves, steps, .. }, machine) = (self, &self.costs.machine);
        let serial = if machine.overlaps_launches { 0.0 } else { SERIAL_LAUNCH * machine.hertz };
        let clustered = if plan.cluster() > 1 { CLUSTER_LAUNCH } else { 0.0 };
        let shared = if plan.blocks > 1 && machine.overlaps_launches { SHARED_LAUNCH } else { 0.0 };
        let ends = LAUNCH + serial + clustered + shared + self.ending().iter().sum::<f64>();

        let (demands, memory, last) =
            ([self.demand(0), self.demand(1)], self.memory(), tiles - (waves - 1.0) * cores);
        let full =
            if waves > 1.0 { (waves - 1.0) * self.tile(steps * self.step(&demands, cores)) } else { 0.0 };
        let tail = steps * self.step(&demands, last);
        let main = overlap(full, memory * (1.0 - last / tiles), MEMORY_FRICTION)
            + overlap(tail + ends * (1.0 - IDLE), memory * last / tiles, MEMORY_FRICTION)
            + ends * IDLE;
        let others = self.other_kernels(serial);
        let total = overlap(main, self.energy(memory), POWER_FRICTION) + others;
        let is_greedy = job.cores < machine.cores && !plan.persistent && tiles > f64::from(job.cores);
        Estimate {
            cores: (full + tail) / machine.hertz,
            memory: memory / machine.hertz,
            fixed: (ends + others) / machine.hertz,
            total: if is_greedy { f64::INFINITY } else { total / machine.hertz },
            waves,
        }
    }
}
