//! The time that a program should take, from its tile's costs and from its traffic.
//!
//! Times are in cycles, but for the results.

use super::costs::{Costs, overlap};
use super::division::Division;
use super::traffic::Demand;
use crate::Plan;
use crate::job::Job;
use crate::mainloop::lead_between_tiles;
use crate::plan::{Loading, Store};
use crate::scheduler::resident_clusters;

/// From one kernel's end to the next one's first multiply, what multicast adds, and what it adds to share a core.
const LAUNCH: f64 = 2330.0;
const MULTICAST_LAUNCH: f64 = 111.0;
const SHARED_LAUNCH: f64 = 324.0;
/// What is added where kernels cannot overlap, in seconds.
const SERIAL_LAUNCH: f64 = 1.8e-6;
/// From a block's start to its first multiply, when it takes another's place.
const BLOCK_START: f64 = 2650.0;
/// From a load's issue to its data, by the copy engine, by multicast and by threads.
const LATENCY: f64 = 439.0;
const MULTICAST_LATENCY: f64 = 1420.0;
const THREAD_LATENCY: f64 = 534.0;
/// The stages that multiplying warps hold on average, so that no load is in flight to them.
const HELD: f64 = 1.36;
/// What a line of zeros takes from warps that decode, which need all of shared memory's time.
const ZEROING: f64 = 0.726;
/// The shares of a tile's store that delay the multiplies: when it is deferred, when its lanes then shift it, and
/// when another crew takes over.
const DEFERRED: f64 = 0.992;
const DEFERRED_SHIFTED: f64 = 1.91;
const HANDED_OVER: f64 = 0.415;
/// The share of a step that each step of a lead hides, and the most of a pause that a lead can.
const LEAD: f64 = 0.25;
const STAGGERED: f64 = 0.4;

/// Cores come in twins that share a path. If both run, each gets half as much of memory as a lone core, and they
/// end last: what that adds, and the share of their steps that is left when the lone ones end.
const UNFAIR_START: f64 = 362.0;
const UNFAIR_STEPS: f64 = 0.443;
/// The time of a tile that fills the registers, and so leaves few stages and no way to hide its store.
const OVERSIZED: f64 = 1.07;
/// The bytes a cycle of a meeting in a cluster.
const MEETING_RATE: f64 = 10.4;
/// The start of a repack.
const REPACK: f64 = 2110.0;
/// That of the kernel that adds slices, its share of the bandwidth, and what each slice adds.
const ADDING_UP: f64 = 1200.0;
const ADDING: f64 = 0.529;
const SLICE: f64 = 76.8;
/// Energy, as the time in which a core may spend it: for each cycle of multiplies, for each byte through a stage,
/// and for each cycle of device memory. These come from sustained runs.
const MATH_ENERGY: f64 = 0.68;
const STAGE_ENERGY: f64 = 0.009;
const MEMORY_ENERGY: f64 = 0.1;
/// How much the power limit counts. A long stream of products meets it in full, and a burst not at all.
const POWER: f64 = 0.35;
/// How much two things delay each other: loads and multiplies, latency, stores, and memory.
const FEED_FRICTION: f64 = 0.0791;
const LATENCY_FRICTION: f64 = 0.0709;
const STORE_FRICTION: f64 = 0.0757;
const MEMORY_FRICTION: f64 = 0.219;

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
    pub(super) fn arriving(&self) -> f64 {
        self.feeds[0].arrival + self.feeds[1].arrival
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

/// What is left of a pause in the multiplies, if the first warpgroup leads by so many steps of that length.
fn staggered(pause: f64, lead: u32, step: f64) -> f64 {
    pause - (STAGGERED * pause).min(LEAD * f64::from(lead) * step)
}

/// One launch of a plan.
pub(super) struct Run<'a> {
    pub costs: &'a Costs,
    job: &'a Job,
    pub plan: Plan,
    /// The kernel's M, N and K, the caller's M, and the clusters along M and N.
    pub size: [u64; 3],
    pub rows: f64,
    pub across: [u64; 2],
    /// All blocks' tiles, the cores that they can use, the tiles of the busiest, and the steps in a tile.
    pub tiles: f64,
    pub cores: f64,
    pub waves: f64,
    pub steps: f64,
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
        let plan = if steps < plan.stages.into() { Plan { lead: 0, ..plan } } else { plan };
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

    /// A core's time for one step of one block, while so many cores are running.
    fn step(&self, demand: &Demand, running: f64) -> f64 {
        let (Self { plan, costs, .. }, together) = (self, self.together());
        let crowding = (1.0 - together.recip()) / (1.0 - f64::from(plan.blocks).recip()).max(0.5);
        let zeroing = if self.job.quantized.coding.is_some() { ZEROING * demand.empty } else { 0.0 };
        let busy = costs.busy[0] + (costs.busy[1] - costs.busy[0]) * crowding + zeroing;
        let incoming = self.incoming(demand, running);
        let latency = match plan.multicast {
            _ if plan.loader != Loading::Tma => THREAD_LATENCY,
            [1, 1] => LATENCY,
            _ => MULTICAST_LATENCY,
        };
        let (stages, refills) = (f64::from(plan.stages), self.steps * self.waves >= plan.stages.into());
        let held = if plan.has_roles() { HELD } else { 1.0 };
        let in_flight = if plan.overwrites_its_stage() { 1.0 } else { (stages - held).max(0.6) };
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
    fn tile(&self, step: f64) -> f64 {
        let (plan, together, [expression, storing]) = (&self.plan, self.together(), self.ending());
        let (multiplying, lead) = (self.steps * step, lead_between_tiles(plan));
        if plan.pingpong {
            overlap(
                multiplying + HANDED_OVER * storing,
                (multiplying + expression + storing) / 2.0,
                STORE_FRICTION,
            )
        } else if plan.defer {
            let exposed = if plan.store == Store::Shifted { DEFERRED_SHIFTED } else { DEFERRED };
            overlap(
                multiplying + staggered(expression + exposed * storing, lead, step),
                storing,
                STORE_FRICTION,
            )
        } else {
            let oversized = if plan.tile[0] * plan.tile[1] > 128 * 256 { OVERSIZED } else { 1.0 };
            let starting = if plan.persistent && plan.has_roles() { 0.0 } else { BLOCK_START };
            let alone = (multiplying + staggered(expression + storing, lead, step)) * oversized + starting;
            if together > 1.0 { overlap(multiplying, alone / together, STORE_FRICTION) } else { alone }
        }
    }

    /// From a block's last load to its end: a step's multiplies and the epilogue. Where loads set the pace, the
    /// multiplies that a lead has put off come on top.
    fn last_pause(&self, step: f64, memory: f64) -> f64 {
        let (busy, lead) = (self.costs.busy[0], self.plan.lead);
        let idle = (1.0 - busy / step.max(memory / (self.waves * self.steps))).max(0.0);
        busy * (1.0 + f64::from(lead.saturating_sub(1)) * idle)
            + staggered(self.ending().iter().sum(), lead.into(), step)
    }

    /// The time in which the card may spend the work's energy. At its power limit it slows its clock to that.
    fn energy(&self, memory: f64) -> f64 {
        let costs = self.costs;
        let step = costs.math * MATH_ENERGY + (costs.feeds[0].bytes + costs.feeds[1].bytes) * STAGE_ENERGY;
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
        let sharing = if plan.multicast == [1; 2] { 0.0 } else { MULTICAST_LAUNCH };
        let crowding = if plan.blocks > 1 && machine.overlaps_launches { SHARED_LAUNCH } else { 0.0 };

        let (demand, memory, last) = (self.demand(), self.memory(), tiles - (waves - 1.0) * cores);
        let full = if waves > 1.0 { (waves - 1.0) * self.tile(self.step(&demand, cores)) } else { 0.0 };
        let step = self.step(&demand, last);
        let tail = steps * step;
        let unfair = if self.has_twins(last) {
            UNFAIR_START + memory * cores / 2.0 / tiles + UNFAIR_STEPS * tail
        } else {
            0.0
        };
        let ends = LAUNCH + serial + sharing + crowding + self.last_pause(step, memory);
        let main = overlap(full, memory * (1.0 - last / tiles), MEMORY_FRICTION)
            + overlap(tail, memory * last / tiles, MEMORY_FRICTION).max(unfair)
            + ends;
        let others = self.other_kernels(serial);
        let total = main + POWER * (self.energy(memory) - main).max(0.0) + others;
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
