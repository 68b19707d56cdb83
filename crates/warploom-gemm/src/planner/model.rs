//! The time that a program should take, from its tile's costs and from its traffic.
//!
//! Times are in cycles, except in an [`Estimate`].

use super::constants::Constants;
use super::costs::{Costs, overlap, when};
use super::division::{Division, may_stream};
use super::quantized::ROUNDING_START;
use super::traffic::Demand;
use crate::pipeline::{KLoop, lead_between_tiles};
use crate::plan::{AtomKind, Loading, Plan, Store};
use crate::problem::Gemm;
use crate::schedule::{FEW_GROUPS, Shares, Stationary, resident_clusters};

/// Seconds spent on each thing that may bound a program.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The busiest SM's work, and the traffic to DRAM. They overlap.
    pub sms: f64,
    pub memory: f64,
    /// Launches, first loads and last stores, and the kernels before and after the main one.
    pub fixed: f64,
    /// The whole time, which is infinite for a plan that would take more SMs than it may.
    pub total: f64,
    /// The tiles that the busiest SM takes.
    pub waves: f64,
}

/// The cycles of a main kernel: those of its busiest SM's work, those to start and end, and all.
pub(super) struct Times {
    pub sms: f64,
    pub ends: f64,
    pub main: f64,
}

impl Costs {
    /// A time in seconds that no division beats on `rows` rows. It is quick to find, and
    /// infinite for a tiling that makes no sense for that many, which is then weighed only for want of others.
    pub(super) fn floor(&self, gemm: &Gemm, rows: u64) -> f64 {
        let (plan, size, sms) = (&self.plan, gemm.size_with(rows, self.plan.swap), f64::from(gemm.sms));
        let along = |axis: usize| size[axis].div_ceil(plan.tile[axis].into()) as f64;
        let tiles = gemm.batch_count() as f64 * along(0) * along(1);
        let is_half_empty =
            (0..2).any(|axis| u64::from(plan.tile[axis]) >= (2 * size[axis]).max([128, 32][axis]));
        let is_idle = plan.pingpong && tiles <= sms;
        if gemm.grouped_axis().is_some() {
            return 0.0;
        } else if is_half_empty || is_idle {
            return f64::INFINITY;
        }

        let may_split =
            2.0 * tiles <= sms * f64::from(plan.blocks) || plan.split > 1 || may_stream(gemm, plan);
        let waves = if may_split { tiles / sms } else { (tiles / sms).ceil() };
        let (c, busy) = (&self.constants, along(2) * self.busy[0].min(self.busy[1]) + self.around_loop);
        let writing = self.output * rows as f64 / c.dram_write_share / self.bandwidth;
        (c.launch.min(c.prefetched_launch) + (waves * busy).max(writing)) / self.hertz
    }

    /// The time of this tiling under `division`, with `rows` in place of the M of `gemm`.
    pub(super) fn estimate(&self, gemm: &Gemm, division: Division, rows: u64) -> Estimate {
        Run::new(self, gemm, division.applied(&self.plan), rows).estimate()
    }
}

/// One launch of a plan.
pub(super) struct Run<'a> {
    pub costs: &'a Costs,
    pub c: &'a Constants,
    pub gemm: &'a Gemm,
    pub plan: Plan,
    /// The kernel's M, N and K, the caller's M, and the clusters along M and N.
    pub size: [u64; 3],
    pub rows: f64,
    pub across: [u64; 2],
    /// All blocks' tiles, the SMs that they can use, the tiles of the busiest, and the steps in a tile.
    pub tiles: f64,
    pub sms: f64,
    pub waves: f64,
    pub steps: f64,
    /// The operand that stays in the ring, if any does.
    pub stationary: Option<Stationary>,
}

impl<'a> Run<'a> {
    pub(super) fn new(costs: &'a Costs, gemm: &'a Gemm, plan: Plan, rows: u64) -> Self {
        let size = gemm.size_with(rows, plan.swap);
        let extent = [0, 1].map(|axis| plan.tile[axis] * plan.multicast[axis]);
        let across = gemm.tiles_with(rows, plan.swap, extent).map(|tiles| tiles.max(1));
        let items = match gemm.grouped_axis().map(|_| usize::from(plan.swap)) {
            Some(axis) => {
                gemm.grouped_tiles(rows, extent[axis].into(), plan.persistent) as f64
                    * across[1 - axis] as f64
            }
            None => gemm.batch_count() as f64 * across[0] as f64 * across[1] as f64,
        };
        let tiles = items.max(1.0) * f64::from(plan.multicast[0] * plan.multicast[1] * plan.split);
        let resident = resident_clusters(gemm.sms, &plan);
        let stationary = Stationary::new(gemm, &plan, across, resident);
        let clusters = stationary.map_or(resident, |it| it.clusters);
        let sms = f64::from(clusters * plan.cluster()) / f64::from(plan.blocks);
        let steps = gemm.k_steps(&plan) as f64;
        let plan = if steps < plan.stages.into() { Plan { lead: 0, ..plan } } else { plan };
        let (c, rows, waves) = (&costs.constants, rows as f64, (tiles / sms).ceil());
        Self { costs, c, gemm, plan, size, rows, across, tiles, sms, waves, steps, stationary }
    }

    /// How stream-K shares the last wave.
    pub(super) fn shares(&self) -> Shares {
        let Self { gemm, plan, tiles, .. } = self;
        Shares::new(gemm, plan, (tiles / f64::from(plan.cluster())) as u32, resident_clusters(gemm.sms, plan))
    }

    /// How many more waves than [`Self::waves`] groups take on average, or fewer if it is negative. Where their sizes lie
    /// near a multiple of the tile, the number of tiles is a matter of chance.
    pub(super) fn further_waves(&self) -> f64 {
        let Self { gemm, plan, rows, tiles, sms, waves, .. } = *self;
        if gemm.grouped_axis().is_none() || !plan.persistent {
            return 0.0;
        }
        let axis = usize::from(plan.swap);
        let chance =
            gemm.grouped_tiles_variation(rows as u64, (plan.tile[axis] * plan.multicast[axis]).into());
        // The mean of the ceiling, over a uniform spread with that deviation.
        let (mean, reach) = (tiles / sms, 3_f64.sqrt() * chance * tiles / sms);
        let integral = |x: f64| (x.floor() + 1.0) * (x - x.floor() / 2.0);
        when(
            reach > 0.0,
            (integral(mean + reach) - integral((mean - reach).max(0.0))) / (2.0 * reach) - waves,
        )
    }

    /// The blocks on the busiest SM at once.
    pub(super) fn together(&self) -> f64 {
        self.waves.min(self.plan.blocks.into())
    }

    /// Whether a tile's accumulators fill the registers, which leaves none for a fast epilogue.
    fn is_oversized(&self) -> bool {
        self.plan.tile[0] * self.plan.tile[1] > 128 * 256
    }

    /// An SM's time for one step of one block, while `running` SMs run.
    fn step(&self, demand: &Demand, running: f64) -> f64 {
        let (Self { plan, costs, c, .. }, together) = (self, self.together());
        let crowding = (1.0 - together.recip()) / (1.0 - f64::from(plan.blocks).recip()).max(0.5);

        let busy = costs.busy[0] + (costs.busy[1] - costs.busy[0]) * crowding;
        let incoming = self.incoming(demand, running);
        let (latency, penalty) = match plan.loader {
            Loading::Sync => (c.thread_latency, c.thread_latency_penalty),
            Loading::Async => (c.async_latency, c.thread_latency_penalty),
            Loading::Tma => {
                let unshared = costs.loads[0].unshared.max(costs.loads[1].unshared);
                (c.tma_latency + c.unshared_latency * unshared, c.latency_penalty)
            }
        };
        // The wait for a block's first stages is part of its start.
        let (stages, tiles) = (f64::from(plan.stages), if plan.persistent { self.waves } else { 1.0 });
        let refills = self.steps * tiles >= stages.max(2.0);

        // Registers hold one tile in flight, however many stages there are.
        let in_registers = plan.loader == Loading::Sync
            && matches!(costs.k_loop, KLoop::RegisterStaged | KLoop::Rotated | KLoop::Multistage);
        let in_flight =
            if in_registers { 1.0 } else { (stages - 1.0 - when(costs.lags, c.lagging_hold)).max(0.6) };
        let waiting = when(refills, (latency + incoming) / (in_flight * together));
        overlap(overlap(busy, incoming, c.load_penalty), waiting, penalty)
    }

    /// What is left of a `pause` in the MMAs, if the first warpgroup leads by `lead` steps of the length `step`.
    fn staggered(&self, pause: f64, lead: u32, step: f64) -> f64 {
        pause - (self.c.lead_limit * pause).min(self.c.lead_step * f64::from(lead) * step)
    }

    /// A block's time for a tile's expression, and for the rest of its epilogue.
    fn ending(&self) -> [f64; 2] {
        let (Self { plan, costs, c, .. }, peers) = (self, f64::from(self.plan.cluster_split()));
        let slices = 1.0 + when(plan.atom == AtomKind::Fma, c.cluster_slice * f64::from(plan.warps[2] - 1));
        let reduction = c.cluster_reduction_start
            + c.cluster_peer * peers
            + 4.0 * f64::from(plan.tile[0] * plan.tile[1]) * slices / c.cluster_reduction_rate;
        let storing = if self.plan.has_workspace() { costs.workspace_storing } else { costs.storing };
        [costs.expression / peers, storing / peers + when(peers > 1.0, reduction)]
    }

    /// An SM's time for a tile that another follows, if each K step takes `step`. The other ping-pong consumer or the
    /// other blocks fill the pause between the two.
    fn tile(&self, step: f64) -> f64 {
        let (plan, together, [expression, storing]) = (&self.plan, self.together(), self.ending());
        let (multiplying, lead, c) =
            (self.steps * step + self.costs.around_loop, lead_between_tiles(plan), self.c);
        if plan.pingpong {
            (multiplying + c.pingpong_store * storing).max((multiplying + expression + storing) / 2.0)
        } else if plan.defer {
            let exposed = if plan.store == Store::Shifted { c.deferred_shifted_store } else { 1.0 };
            let exposed = exposed * if self.costs.lags { c.lagging_deferral } else { 1.0 };
            let pause = self.staggered(expression + exposed * storing, lead, step);
            overlap(multiplying + pause, storing, c.store_penalty)
        } else {
            let oversized = if self.is_oversized() { c.oversized_tile } else { 1.0 };
            let starting = if plan.persistent && plan.is_warp_specialized() { 0.0 } else { c.block_start };
            let alone =
                (multiplying + self.staggered(expression + storing, lead, step)) * oversized + starting;
            if together > 1.0 { overlap(multiplying, alone / together, c.store_penalty) } else { alone }
        }
    }

    /// From a block's last load to its end: a step's MMAs and the epilogue. Where loads set the pace, the
    /// MMAs that a lead has put off come on top.
    fn last_pause(&self, step: f64, memory: f64) -> f64 {
        let (busy, lead) = (self.costs.busy[0], self.plan.lead);
        let idle = (1.0 - busy / step.max(memory / (self.waves * self.steps))).max(0.0);
        busy * (1.0 + f64::from(lead.saturating_sub(1)) * idle)
            + when(self.is_oversized(), self.c.oversized_ending)
            + self.staggered(self.ending().iter().sum(), lead.into(), step)
    }

    /// The time in which the card may spend the work's energy, with DRAM busy for `memory`. At its power limit it
    /// slows its clock to that.
    fn energy(&self, memory: f64) -> f64 {
        let Self { costs, c, .. } = self;
        let step =
            costs.math * c.energy_of_math + (costs.loads[0].bytes + costs.loads[1].bytes) * c.energy_of_stage;
        self.tiles * self.steps * step / f64::from(costs.sms) + memory * c.energy_of_dram
    }

    /// The time of the kernels before and after the main one, if each launch adds `launch`.
    fn other_kernels(&self, launch: f64) -> f64 {
        let (Self { costs, c, .. }, bandwidth) = (self, self.costs.bandwidth);
        let repacking = |side: usize| {
            let bytes = costs.loads[side].repacked * self.stored_rows(side);
            bytes * (1.0 + when(costs.loads[side].is_transposed, c.repack_transposed))
        };
        let repacked = repacking(0) + repacking(1);
        let start = if self.plan.atom == AtomKind::Fma { c.fma_repack_start } else { c.repack_start };
        let start = start + when(costs.k_loop == KLoop::Rounded, ROUNDING_START);
        let before = if repacked > 0.0 { launch + start + repacked / bandwidth } else { 0.0 };
        let slices = f64::from(self.plan.split)
            * (c.workspace_slice + costs.workspace * self.rows / c.workspace_share / bandwidth);
        let planes = if self.plan.planes { self.around_planes(launch, bandwidth) } else { 0.0 };
        // The kernel that finds the partners has no multiplies under which to load an index, and then what that selects.
        before
            + planes
            + when(costs.lacks_partners, 2.0 * c.input_latency)
            + when(self.plan.has_workspace() || costs.lacks_partners, launch + c.workspace_start + slices)
    }

    /// The times of the main kernel, which takes `start` to its first MMA and keeps DRAM busy for `memory`.
    fn times(&self, start: f64, memory: f64) -> Times {
        let &Self { ref plan, costs, tiles, sms, waves, steps, c, .. } = self;
        let (demand, last) = (self.demand(), tiles - (waves - 1.0) * sms);
        let full = if waves > 1.0 { (waves - 1.0) * self.tile(self.step(&demand, sms)) } else { 0.0 };
        let shares = self.shares();
        let helping = f64::from(shares.helpers * plan.cluster()) / f64::from(plan.blocks);
        let step = self.step(&demand, (last + helping).min(sms));
        let tail = (steps - f64::from(shares.saved)) * step * (1.0 + self.piling());
        // Stream-K makes little of a wave that chance adds, unless that is more than half full.
        let chance = self.further_waves() * steps * step * if plan.streamk { c.streamed_chance } else { 1.0 };
        // The SMs of a TPC share one path, so those that both run get half as much as a lone one, and end last.
        let unfair =
            when(self.fills_a_tpc(last), c.tpc_start + memory * sms / 2.0 / tiles + c.tpc_steps * tail);
        let ends = start + self.fma_ends() + costs.around_loop + self.last_pause(step, memory);
        let main = overlap(full, memory * (1.0 - last / tiles), c.dram_penalty)
            + overlap(tail, memory * last / tiles + self.rereading(&shares), c.dram_penalty).max(unfair)
            + self.interference(full)
            + chance
            + ends;
        let main = main * self.packing() + (full + tail) * self.fma_stalls();
        Times { sms: full + tail, ends, main }
    }

    fn estimate(&self) -> Estimate {
        let &Self { ref plan, costs, gemm, tiles, waves, c, .. } = self;
        let serial = when(!costs.overlaps_launches, c.serial_launch * costs.hertz);
        let walk =
            c.group_walk * gemm.batch_count().min(FEW_GROUPS) as f64 + when(plan.streamk, c.streamed_groups);
        let walk = when(gemm.grouped_axis().is_some(), walk);
        let (start, memory) = (self.launch() + serial + walk, self.memory());
        let Times { sms, ends, main } = match &costs.widened {
            Some(widened) => self.widened_times(widened, start, memory),
            None => self.times(start, memory),
        };
        let others = self.other_kernels(serial) + self.in_panels(main);
        let total = main + c.energy_weight * (self.energy(memory) - main).max(0.0) + others;
        let is_greedy = gemm.sms < costs.sms && !plan.persistent && tiles > f64::from(gemm.sms);
        Estimate {
            sms: sms / costs.hertz,
            memory: memory / costs.hertz,
            fixed: (ends + others) / costs.hertz,
            total: if is_greedy { f64::INFINITY } else { total / costs.hertz },
            waves,
        }
    }
}
