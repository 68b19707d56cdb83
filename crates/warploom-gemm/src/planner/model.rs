//! The time that a program should take, from its tile's costs and from what the cores share: the cache and memory.
//!
//! Times are in cycles, but for the results.

use super::costs::{Costs, Feed, overlap};
use super::division::Division;
use crate::job::Job;
use crate::plan::Loading;
use crate::scheduler::resident_clusters;
use crate::tile::oriented;

/// From one kernel's end to the next one's first multiply, what a cluster adds, and what it adds to share a core.
const LAUNCH: f64 = 2100.0;
const CLUSTER_LAUNCH: f64 = 480.0;
const SHARED_LAUNCH: f64 = 2300.0;
/// What is added where kernels cannot overlap, in seconds.
const SERIAL_LAUNCH: f64 = 1.8e-6;
/// From a block's start to its first multiply, when it takes another's place.
const BLOCK_START: f64 = 2000.0;
/// From a load's issue to its data, by the copy engine and by threads.
const LATENCY: f64 = 1300.0;
const THREAD_LATENCY: f64 = 690.0;
/// The copy engine's time for a line that lies past an edge. Writing its zeros is slower than loading.
const EMPTY_LINE: f64 = 4.7;
/// What a line that an edge cuts adds to that time, and to its load on the cache.
const CUT_LINE: f64 = 0.94;
const CUT_LOAD: f64 = 2.3;
/// Bytes a cycle into one core, and what multicast adds to a step.
const CORE_FEED: f64 = 64.0;
const MULTICAST_STEP: f64 = 3.2;
/// The cache's bandwidth over device memory's.
const CACHE_SPEEDUP: f64 = 9.8;
/// The bytes a cycle that the cache gives from a piece of 16 KiB. Few slices of it hold a small piece.
const HOT_SPOT: f64 = 15000.0;
/// The shares of the nominal bandwidth at which memory is read and written.
const READING: f64 = 0.866;
const WRITING: f64 = 1.0;
/// The extra load on memory if many blocks each ask for the same line of the larger factor.
const REREADING: f64 = 0.33;
/// The load of a factor that the cache is told to drop.
const PASSING: f64 = 0.858;
/// The share of a line's time in a core that multicast does not divide.
const UNSHARED: f64 = 0.052;
/// The shares of a tile's store that delay the multiplies, when it is deferred and when another crew takes over.
const DEFERRED: f64 = 0.622;
const HANDED_OVER: f64 = 0.11;
/// The start of a meeting in a cluster, and its bytes a cycle.
const MEETING: f64 = 72.0;
const MEETING_RATE: f64 = 8.5;
/// The start of a repack, and its share of the bandwidth.
const REPACK: f64 = 1700.0;
const REPACKING: f64 = 0.985;
/// The same for the kernel that adds slices, and what each slice adds.
const ADDING_UP: f64 = 770.0;
const ADDING: f64 = 0.793;
const SLICE: f64 = 120.0;
/// How much two things delay each other: issue and cache, loads and multiplies, latency, stores, and memory.
const CACHE_FRICTION: f64 = 0.605;
const FEED_FRICTION: f64 = 0.12;
const LATENCY_FRICTION: f64 = 0.038;
const STORE_FRICTION: f64 = 0.517;
const MEMORY_FRICTION: f64 = 0.33;
/// The share of a kernel's start and end during which memory is idle.
const IDLE: f64 = 0.98;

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

/// What one side's loads ask in one step of one block.
#[derive(Default)]
struct Demand {
    /// Time in its core, and in the cache for each block that is running.
    issue: f64,
    cache: f64,
}

impl Costs {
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
        let arriving = (self.feeds[0].bytes + self.feeds[1].bytes) / CORE_FEED;
        let may_split = 2.0 * tiles <= cores * f64::from(plan.blocks) || plan.split > 1;
        let waves = if may_split { tiles / cores } else { (tiles / cores).ceil() };
        (LAUNCH + waves * along(2) * self.busy[0].min(self.busy[1]).max(arriving)) / self.machine.hertz
    }

    /// The time with so many rows in place of the job's, and with the work divided so.
    pub(super) fn estimate(&self, job: &Job, division: Division, rows: u64) -> Estimate {
        let (plan, machine) = (division.applied(&self.plan), &self.machine);
        let size = job.size_with(rows, plan.swap);
        let extent = [0, 1].map(|axis| u64::from(plan.tile[axis] * plan.multicast[axis]));
        let across = [0, 1].map(|axis| size[axis].div_ceil(extent[axis]).max(1));
        let items = job.likely_items(rows, usize::from(plan.swap), extent, across);
        let items = items
            .map_or(job.batch_count() as f64 * across[0] as f64 * across[1] as f64, |items| items as f64);
        let tiles = items * f64::from(plan.multicast[0] * plan.multicast[1] * plan.split);
        let cores = f64::from(resident_clusters(job, &plan) * plan.cluster()) / f64::from(plan.blocks);
        let waves = (tiles / cores).ceil().max(1.0);
        let together = waves.min(plan.blocks.into());
        let steps = job.size[2].div_ceil((plan.tile[2] * plan.split).into()).max(1) as f64;
        let (stages, is_boxed) = (f64::from(plan.stages), plan.loader == Loading::Tma);

        let stored = oriented(usize::from(plan.swap), rows as f64, job.size[1] as f64);
        let (mut demand, mut read) = (Demand::default(), 0.0);
        for (side, feed) in self.feeds.iter().enumerate() {
            let (tile, sharers) = (f64::from(plan.tile[side]), f64::from(plan.multicast[1 - side]));
            // A box that reaches past an edge has empty lines. In one wave its tile sets the pace.
            let box_rows = u64::from(plan.tile[side] / plan.multicast[1 - side]).max(1);
            let edge = if feed.along_k {
                (size[side].next_multiple_of(box_rows) - size[side]) as f64 / box_rows as f64
            } else {
                0.0
            };
            let average = edge / (across[side] * u64::from(plan.multicast[side])) as f64 / sharers;
            let depth = (job.size[2] as f64 / (steps * f64::from(plan.tile[2] * plan.split))).min(1.0);
            let shallow =
                if feed.along_k && plan.split == 1 { 0.0 } else { (1.0 - depth) * f64::from(plan.split) };
            let empty = (average + (edge - average) / waves + shallow).min(1.0);
            let along = if feed.along_k { job.size[2] } else { size[side] };
            let cut = if along.is_multiple_of(feed.length) {
                0.0
            } else {
                1.0 / along.div_ceil(feed.length) as f64
            };
            let issue = (1.0 - empty) * (feed.issue + cut * CUT_LINE)
                + if is_boxed { empty * EMPTY_LINE } else { 0.0 };
            demand.issue += feed.lines * issue * (UNSHARED + (1.0 - UNSHARED) / sharers);

            let Feed { lines, bytes, along_k, load, pieces, .. } = *feed;
            let filled = (size[side] as f64 / tile).min(1.0);
            let load = load * lines * (filled * pieces).ceil() / pieces * if along_k { 1.0 } else { depth };
            let readers = across[1 - side] as f64;
            let distinct = (tiles.min(cores) / sharers / readers.min(12.0)).max(1.0);
            let window = bytes * filled * depth * steps.min(stages) * distinct;
            let slowness = 1.0 / (machine.bandwidth * CACHE_SPEEDUP)
                + 1.0 / (HOT_SPOT * (window.max(1.0) / 16384.0).sqrt());
            demand.cache += load * (1.0 + cut * CUT_LOAD) / sharers * slowness;
            read += feed.read
                * stored[side]
                * match feed.may_pass && readers == 1.0 {
                    true => PASSING,
                    false => 1.0 + REREADING * (1.0 - 1.0 / readers),
                };
        }
        let busy = self.busy[0]
            + (self.busy[1] - self.busy[0]) * (1.0 - 1.0 / together)
                / (1.0 - 1.0 / f64::from(plan.blocks)).max(0.5);
        let step = |running: f64| {
            let arriving = (self.feeds[0].bytes + self.feeds[1].bytes) / CORE_FEED;
            let shared = if plan.multicast == [1; 2] { 0.0 } else { MULTICAST_STEP };
            let incoming =
                overlap(demand.issue, demand.cache * running, CACHE_FRICTION).max(arriving) + shared;
            let latency = if is_boxed { LATENCY } else { THREAD_LATENCY };
            let refills = if steps * waves >= stages {
                (latency + incoming) / ((stages - 1.0).max(0.6) * together)
            } else {
                0.0
            };
            overlap(overlap(busy, incoming, FEED_FRICTION), refills, LATENCY_FRICTION)
        };

        let (parties, in_scratch) = (f64::from(plan.cluster_split()), plan.split > plan.cluster_split());
        let cells = f64::from(plan.tile[0] * plan.tile[1]);
        let meeting = if parties > 1.0 { MEETING + 4.0 * cells / MEETING_RATE } else { 0.0 };
        let widening = if in_scratch && self.plan.split == 1 { 2.0 } else { 1.0 };
        let (storing, expression) = (self.storing * widening / parties + meeting, self.expression / parties);
        // Between tiles, one block's pause is filled by the other crew, or by the other blocks on its core.
        let (multiplying, ending) = (steps * step(cores), storing + expression);
        let tile = if plan.pingpong {
            overlap(multiplying + HANDED_OVER * ending, (multiplying + ending) / 2.0, STORE_FRICTION)
        } else if plan.defer {
            expression + overlap(multiplying + DEFERRED * storing, storing, STORE_FRICTION)
        } else {
            let alone =
                multiplying + ending + if plan.persistent && plan.has_roles() { 0.0 } else { BLOCK_START };
            if together > 1.0 { overlap(multiplying, alone / together, STORE_FRICTION) } else { alone }
        };

        let (rows, last) = (rows as f64, tiles - (waves - 1.0) * cores);
        let memory =
            ((read + self.operands * rows) / READING + self.output * rows / WRITING) / machine.bandwidth;
        let serial = if machine.overlaps_launches { 0.0 } else { SERIAL_LAUNCH * machine.hertz };
        let launch = LAUNCH
            + serial
            + if plan.cluster() > 1 { CLUSTER_LAUNCH } else { 0.0 }
            + if plan.blocks > 1 { SHARED_LAUNCH } else { 0.0 };
        let (body, tail, ends) = ((waves - 1.0) * tile, steps * step(last), launch + ending);
        let main = overlap(body, memory * (1.0 - last / tiles), MEMORY_FRICTION)
            + overlap(tail + ends * (1.0 - IDLE), memory * last / tiles, MEMORY_FRICTION)
            + ends * IDLE;

        let repacked: f64 = (0..2).map(|side| self.feeds[side].repacked * stored[side]).sum();
        let before =
            if repacked > 0.0 { REPACK + serial + repacked / REPACKING / machine.bandwidth } else { 0.0 };
        let slices = f64::from(plan.split) * (SLICE + self.sums * rows / ADDING / machine.bandwidth);
        let after = if in_scratch { ADDING_UP + serial + slices } else { 0.0 };
        let is_greedy = job.cores < machine.cores && !plan.persistent && tiles > f64::from(job.cores);
        Estimate {
            cores: (body + tail) / machine.hertz,
            memory: memory / machine.hertz,
            fixed: (ends + before + after) / machine.hertz,
            total: if is_greedy { f64::INFINITY } else { (main + before + after) / machine.hertz },
            waves,
        }
    }
}
