//! What a block takes of a core: its shared memory, its warps and their registers.

use warploom_core::{Result, ensure};
use warploom_kernel::{Barrier, Builder, Capability, Target, Value};

use crate::Plan;
use crate::epilogue::Outlet;
use crate::plan::{Loading, Schedule};
use crate::product::Geometry;
use crate::tile::Format;

/// The places in shared memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    /// The size of a stage, and where B's tile starts in it.
    pub stage: u32,
    tile_b: u32,
    /// The scales of the first stage, and the size of one stage's. They lie apart, as they need less alignment.
    scales: (u32, u32),
    epilogue: u32,
    barriers: u32,
    pub total: u32,
}

/// The addresses of those places.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'k> {
    /// Each side's tile in the first stage.
    pub tiles: [Value<'k>; 2],
    scales: Value<'k>,
    memory: Memory,
    pub epilogue: Value<'k>,
    /// Two transaction barriers for each stage, and two for sums that meet in a cluster.
    pub ring_barriers: Barrier<'k>,
    pub meeting_barriers: Barrier<'k>,
}

impl<'k> Shared<'k> {
    /// The scales that go with the stage so many bytes past the first.
    pub(crate) fn scales(&self, stage: Value<'k>) -> Value<'k> {
        self.scales + stage / self.memory.stage * self.memory.scales.1
    }
}

/// A block's warps, the multiplying ones first, and their registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Warps {
    /// Those in one crew, in all crews, and in all.
    pub crew: u32,
    pub multiplying: u32,
    pub total: u32,
    /// The registers that a multiplying thread needs for data alone, and all that it may have.
    pub needed: u32,
    pub allowed: u32,
    /// Those of the needed ones that loaded or finished tiles take.
    pub held: u32,
    /// The registers of a loading thread, if it gives up the rest.
    pub loader_budget: Option<u32>,
}

fn ring_barrier_count(plan: &Plan) -> u32 {
    if plan.loader == Loading::Tma { 2 * plan.stages } else { 0 }
}

/// The bytes that each of so many blocks on a core may have.
pub(crate) fn shared_limit(target: &Target, blocks: u32) -> u32 {
    let hardware = &target.hardware;
    let reserved = hardware.shared_per_sm.saturating_sub(hardware.shared_per_block).min(1024);
    (hardware.shared_per_sm / blocks).saturating_sub(reserved).min(hardware.shared_per_block)
}

impl Memory {
    pub(crate) fn new(
        plan: &Plan,
        target: &Target,
        formats: &[Format; 2],
        scale_bytes: u32,
        outlet: &Outlet,
    ) -> Result<Self> {
        let least = if plan.loader == Loading::Tma { 128 } else { 16 };
        let alignment = formats.iter().map(|format| format.layout.alignment()).fold(least, u32::max);
        let [tile_b, b_bytes] = formats.map(|format| format.layout.bytes().next_multiple_of(alignment));
        let stage = tile_b + b_bytes;
        let with = |stages: u32| {
            let ring = stage.saturating_mul(stages).min(1 << 30);
            let epilogue =
                if plan.alias || outlet.bytes() == 0 { 0 } else { ring.next_multiple_of(outlet.alignment()) };
            let used = ring.max(epilogue + outlet.bytes());
            let scales = (if scale_bytes == 0 { used } else { used.next_multiple_of(128) }, scale_bytes);
            let barriers = scales.0 + stages * scale_bytes;
            let count =
                ring_barrier_count(&Plan { stages, ..*plan }) + 2 * u32::from(plan.cluster_split() > 1);
            Self { stage, tile_b, scales, epilogue, barriers, total: barriers + count * Barrier::BYTES }
        };
        let (memory, limit) = (with(plan.stages), shared_limit(target, plan.blocks));
        let way_out = || match (1..plan.stages).rev().find(|&stages| with(stages).total <= limit) {
            Some(stages) => format!("Use {stages} stages or fewer."),
            None => "Use a smaller tile.".into(),
        };
        let [m, n, k] = plan.tile;
        ensure!(
            memory.total <= limit,
            Unsupported,
            "tile {m}x{n}x{k} with {} stages needs {} bytes of shared memory; {} has {limit} for each of {} blocks a core. {}",
            plan.stages,
            memory.total,
            target.name,
            plan.blocks,
            way_out()
        );
        Ok(memory)
    }

    pub(crate) fn allocate<'k>(&self, k: &'k Builder, plan: &Plan, outlet: &Outlet) -> Shared<'k> {
        let Self { stage, tile_b, scales, epilogue, barriers, total } = *self;
        let stages = k.shared_at("stages", 0, stage * plan.stages);
        let place = |name, offset, bytes| if bytes == 0 { stages } else { k.shared_at(name, offset, bytes) };
        let ring_barriers = Barrier::at(place("barriers", barriers, total - barriers));
        Shared {
            tiles: [stages, stages + tile_b],
            scales: place("scales", scales.0, barriers - scales.0),
            memory: *self,
            epilogue: place("epilogue", epilogue, outlet.bytes()),
            ring_barriers,
            meeting_barriers: ring_barriers.nth(ring_barrier_count(plan)),
        }
    }
}

impl Warps {
    /// `held` is the registers that loaded or finished tiles take beside the product's own.
    pub(crate) fn new(plan: &Plan, target: &Target, geometry: &Geometry, held: u32) -> Result<Self> {
        let hardware = &target.hardware;
        // The driver reads an opaque fragment ahead only as registers come free.
        let reads_ahead = plan.schedule == Schedule::Prefetch && geometry.bands.layout.is_some();
        let (crew, copies) = (plan.warps.iter().product(), 1 + u32::from(reads_ahead));
        let (multiplying, needed) =
            (crew * plan.crews(), geometry.sum_registers + copies * geometry.piece_registers + held);
        // A core has four register files, and deals its warps out to them.
        let share = |warps: u32| {
            hardware.registers_per_sm
                / hardware.warp_size
                / warps.saturating_mul(plan.blocks).min(1 << 20).next_multiple_of(4)
                / 8
                * 8
        };
        let total = multiplying + if plan.loader == Loading::Tma { 1 } else { plan.loaders.0.iter().sum() };
        let allowed = share(total).min(hardware.registers_per_thread);
        let mut warps = Self { crew, multiplying, total, needed, allowed, held, loader_budget: None };
        let may_trade =
            target.has(Capability::RegisterBudgets) && plan.loader == Loading::Tma && plan.blocks == 1;
        if may_trade && multiplying % 4 == 0 && needed + 48 > allowed && allowed < 232 {
            // Budgets are set by whole groups of four warps, out of what the block was launched with.
            let total = multiplying + 4;
            let left = |budget: u32| {
                ((share(total) * total).saturating_sub(4 * budget) / multiplying / 8 * 8).min(240)
            };
            let budget = if needed + 56 <= left(40) { 40 } else { 24 };
            if left(budget) > allowed {
                warps = Self { total, allowed: left(budget), loader_budget: Some(budget), ..warps };
            }
        }
        let threads = warps.total.saturating_mul(hardware.warp_size);
        ensure!(
            threads <= hardware.max_threads && threads * plan.blocks <= hardware.threads_per_sm,
            Unsupported,
            "{} blocks of {threads} threads do not fit {}, which takes {} in a block and {} on a core. Use fewer warps.",
            plan.blocks,
            target.name,
            hardware.max_threads,
            hardware.threads_per_sm
        );
        // One instruction's sum must also fit what the block was launched with, or it does not assemble.
        let (spare, in_one) = match &geometry.atom {
            Some(atom) if atom.completes_later() => (26, atom.shape[0] * atom.shape[1] / atom.threads),
            _ => (8 + needed / 10 * hardware.register_overhead / 10, 0),
        };
        ensure!(
            needed + spare <= warps.allowed && in_one + spare <= share(warps.total),
            Unsupported,
            "a thread needs about {} registers, and with {} blocks of {threads} threads {} leaves it {}. \
             Use a smaller tile or more warps.",
            needed + spare,
            plan.blocks,
            target.name,
            if in_one + spare > share(warps.total) { share(warps.total) } else { warps.allowed }
        );
        Ok(warps)
    }
}
