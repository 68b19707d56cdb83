//! What a block takes of an SM: its shared memory, its warps and their registers.

use warploom_core::Result;
use warploom_kernel::{Barrier, Capability, Target};

use crate::epilogue::EpilogueSpec;
use crate::mma::MmaSpec;
use crate::plan::{Loading, Plan};
use crate::reduce::ReduceSpec;
use crate::schedule::ScheduleSpec;
use crate::stage::{StageLayout, Vote};

/// The offsets of a block's shared memory. The stages come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedMemory {
    /// The epilogue's buffers, and then the reducer's.
    pub(super) epilogue: u32,
    pub(super) scales: u32,
    /// The ring's mbarriers, then the reducer's, and then the epilogue's.
    pub(super) mbarriers: u32,
    /// The vote on whether a tile in planes is marked.
    pub(super) vote: u32,
    /// The buffers through which opaque accumulators reach known lanes.
    pub(super) exchange: u32,
    /// The index of many groups. It is not worth a stage, so without stream-K it gets only room that is left over.
    pub(super) groups: Option<u32>,
    pub total: u32,
}

/// The bytes of shared memory that each of `blocks` blocks on an SM of `target` may have.
pub(crate) fn shared_limit(target: &Target, blocks: u32) -> u32 {
    let hardware = &target.hardware;
    (hardware.shared_per_sm / blocks)
        .saturating_sub(hardware.shared_overhead())
        .min(hardware.shared_per_block)
}

/// The bytes that are set aside for mbarriers and alignment when the epilogue takes what the stages leave.
const SMALL_PARTS: u32 = 3 << 10;

impl SharedMemory {
    /// The bytes that `stages` leave for the epilogue of `plan`.
    pub(super) fn left_by(stages: &StageLayout, plan: &Plan, target: &Target) -> u32 {
        let ring = (stages.bytes + stages.scale_bytes()).saturating_mul(stages.count);
        shared_limit(target, plan.blocks).saturating_sub(ring).saturating_sub(SMALL_PARTS)
    }

    pub(super) fn new(
        plan: &Plan,
        target: &Target,
        stages: &StageLayout,
        epilogue: &EpilogueSpec,
        reduce: &ReduceSpec,
        (schedule, mma): (&ScheduleSpec, &MmaSpec),
    ) -> Result<Self> {
        let (after, scale_bytes) = (epilogue.bytes() + reduce.bytes, stages.scale_bytes());
        let (own, limit) = (reduce.mbarriers() + epilogue.mbarriers(), shared_limit(target, plan.blocks));
        let with = |count: u32| {
            let ring = stages.bytes.saturating_mul(count).min(1 << 30);
            let epilogue =
                if plan.alias || after == 0 { 0 } else { ring.next_multiple_of(epilogue.alignment) };
            let scales = ring.max(epilogue + after).next_multiple_of(if scale_bytes == 0 { 1 } else { 128 });
            let mbarriers = scales + count * scale_bytes;
            let vote = mbarriers + (count * stages.mbarriers() + own) * Barrier::BYTES;
            let voted = vote + if plan.planes { Vote::bytes(plan) } else { 0 };
            let exchange = voted.next_multiple_of(mma.exchange_bytes.clamp(1, 16));
            let (end, index) = (exchange + mma.exchange_bytes, schedule.index_bytes);
            let groups = (index > 0 && (plan.streamk || end + index <= limit)).then_some(end);
            Self {
                epilogue,
                scales,
                mbarriers,
                vote,
                exchange,
                groups,
                total: groups.map_or(end, |_| end + index),
            }
        };
        let (Plan { tile: [m, n, k], stages, blocks, .. }, name) = (*plan, &target.name);
        let memory @ Self { total, .. } = with(stages);
        let way_out = || match (1..stages).rev().find(|&fewer| with(fewer).total <= limit) {
            Some(fewer) => format!("Use {fewer} stages or fewer."),
            None => "Use a smaller tile.".into(),
        };
        require!(
            total <= limit,
            "tile {m}x{n}x{k} with {stages} stages needs {total} bytes of shared memory; {name} has {limit} for each \
             of {blocks} blocks on an SM. {}",
            way_out()
        );
        Ok(memory)
    }
}

/// A block's warps, the consumers' first, and their registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Warps {
    /// Those of all consumers, and all in the block.
    pub multiplying: u32,
    pub total: u32,
    /// The registers that a consumer's thread needs for data alone, and all that it may have.
    pub needed: u32,
    pub allowed: u32,
    /// Those of the needed ones that fetched or finished tiles take.
    pub held: u32,
    /// The registers of a producer's thread, if it gives the rest up to the consumers.
    pub producer_budget: Option<u32>,
}

impl Warps {
    /// `held` is the registers that fetched or finished tiles take beside those of `mma`.
    pub(super) fn new(plan: &Plan, target: &Target, mma: &MmaSpec, held: u32) -> Result<Self> {
        let (hardware, name, blocks, by_tma) =
            (&target.hardware, &target.name, plan.blocks, plan.loader == Loading::Tma);
        let (multiplying, needed) =
            (plan.consumer_warps() * plan.consumers(), mma.registers(plan.schedule) + held);
        // An SM has four register files, and deals its warps out to them.
        let share = |warps: u32| {
            let resident = warps.saturating_mul(blocks).min(1 << 20).next_multiple_of(4);
            hardware.registers_per_sm / hardware.warp_size / resident / 8 * 8
        };
        let total = multiplying + if by_tma { 1 } else { plan.loaders.0.iter().sum() };
        let allowed = share(total).min(hardware.registers_per_thread);
        let mut warps = Self { multiplying, total, needed, allowed, held, producer_budget: None };
        let may_trade = target.has(Capability::RegisterBudgets) && by_tma && blocks == 1;
        if may_trade && multiplying % 4 == 0 && needed + 48 > allowed && allowed < 232 {
            // Budgets are set by whole warpgroups, out of what the block was launched with.
            let total = multiplying + 4;
            let left = |budget: u32| {
                ((share(total) * total).saturating_sub(4 * budget) / multiplying / 8 * 8).min(240)
            };
            let budget = if needed + 56 <= left(40) { 40 } else { 24 };
            if left(budget) > allowed {
                warps = Self { total, allowed: left(budget), producer_budget: Some(budget), ..warps };
            }
        }
        let threads = warps.total.saturating_mul(hardware.warp_size);
        require!(
            threads <= hardware.max_threads && threads * blocks <= hardware.threads_per_sm,
            "{blocks} blocks of {threads} threads do not fit {name}, which takes {} in a block and {} on an SM. \
             Use fewer warps.",
            hardware.max_threads,
            hardware.threads_per_sm
        );
        // One instruction's accumulators must also fit what the block was launched with, or it does not assemble.
        let in_flight = mma.in_flight_registers();
        let spare = if in_flight.is_some() { 26 } else { 8 + needed / 10 * hardware.register_overhead / 10 };
        let least = (in_flight.unwrap_or(0) + spare).max(mma.least_registers());
        let assembles = least <= share(warps.total);
        require!(
            needed + spare <= warps.allowed && assembles,
            "a thread needs about {} registers, and with {blocks} blocks of {threads} threads {name} leaves it {}. \
             Use a smaller tile or more warps.",
            least.max(needed + spare),
            if assembles { warps.allowed } else { share(warps.total) }
        );
        Ok(warps)
    }
}
