//! The cycles that an SM's own units spend on one step along K (MMAs, other instructions and shared memory), and
//! around the K loop.

use warploom_kernel::{Capability, Family, Target};

use super::constants::Constants;
use super::costs::{SHARED_RATE, overlap, when};
use super::decoding_cost;
use super::fma_cost;
use crate::compose::Design;
use crate::load::LoadSpec;
use crate::math::gcd;
use crate::pipeline::KLoop;
use crate::plan::{AtomKind, Loading, Staging};

/// The multiply-adds by one SM in one cycle, with the atom or the FMAs of `design`.
pub(super) fn rate(design: &Design, target: &Target) -> f64 {
    let hardware = &target.hardware;
    f64::from(match (design.mma.atom(), design.mma.dtype) {
        (Some(atom), _) if design.mma.in_planes => atom.rate / 3,
        (Some(atom), _) => atom.rate,
        (None, dtype) if dtype.bytes() == 8 => hardware.f64_rate,
        (None, dtype) if dtype.bytes() == 1 && target.has(Capability::Dot4) => 2 * hardware.f32_rate,
        (None, dtype) if !dtype.is_float() => hardware.f32_rate / 2,
        (None, _) => hardware.f32_rate,
    })
}

/// An SM's time for one step of one block, with that block alone on it and with all of the plan's blocks.
pub(super) fn busy(design: &Design, target: &Target, c: &Constants) -> [f64; 2] {
    let Design { plan, mma, stages, .. } = design;
    let ([m, n, k], warps) = (plan.tile.map(f64::from), f64::from(plan.consumer_warps()));
    let along_k = stages.tiles.map(|tile| tile.axis as f64);
    let staged = [0, 1].map(|side| f64::from(stages.tiles[side].layout.bytes() * plan.fills.0[side]));
    let slowness = 1.0 + when(mma.atom().is_none(), c.fma_along_k * (along_k[0] + along_k[1]));
    let math =
        m * n * k / rate(design, target) * slowness + decoding_cost::added(design, c) + promoting(design, c);
    let fragments = f64::from(mma.tile.fragment_registers * mma.inner_steps);
    let [a, b] = [0, 1].map(|side| ThreadLoads::new(design, c, side));
    let (loading, accessing) = (a.issue + b.issue, (a.accessing + b.accessing) * warps);

    // Three multiplies read two planes.
    let passes = if mma.in_planes { 1.5 } else { 1.0 };
    let read = |side: usize| match mma.atom() {
        Some(atom) if atom.is_asynchronous => {
            passes * staged[side] * [n, m][side] / f64::from(atom.shape[1 - side])
        }
        Some(_) => staged[side] * f64::from(plan.warps[1 - side]),
        None => fma_cost::reading(design, target.hardware.warp_size, c, side),
    };
    let reading = (read(0) + read(1)) * if plan.stage == Staging::Plain { c.bank_conflicts } else { 1.0 };
    // `ldmatrix` transposes only 16-bit elements. Lanes read any others that lie across K one at a time.
    let gathered = |side: usize| {
        let bytes = f64::from(stages.tiles[side].dtype.bytes());
        when(mma.atom().is_some() && bytes != 2.0, (1.0 - along_k[side]) * read(side) / bytes / 32.0 / warps)
    };
    let gathering = c.across_k_issue * (gathered(0) + gathered(1));
    let widening = when(
        mma.atom().is_none() && stages.tiles[0].dtype.bytes() < mma.dtype.bytes(),
        c.convert_issue * fragments,
    );
    let instructions = loading
        + gathering
        + widening
        + fragments / c.fragment_registers
        + if mma.atom().is_some() { c.step_issue } else { c.fma_step_issue };
    // Spills go to memory in every step, which no gain from a larger tile repays.
    let crowding = |most: u32| (f64::from(design.warps.needed) / f64::from(most)).max(1.0).powi(8);
    let is_conflicted = plan.stage == Staging::Swizzled && mma.dtype.bytes() == 8;
    let penalty = target.hardware.spill_free_registers.map_or(1.0, crowding)
        * if is_conflicted { c.wide_conflicts } else { 1.0 };
    [1.0, plan.blocks.into()].map(|together| {
        let active = warps * together;
        let time = if mma.is_asynchronous() {
            let shared = (reading + c.wgmma_filling * (staged[0] + staged[1])) / SHARED_RATE + accessing;
            let least = c.wgmma_step + c.wgmma_atom * f64::from(mma.inner_steps * mma.tile.blocks.count[0]);
            let is_alone = active <= f64::from(mma.tile.warpgroup);
            let multiplying = overlap(math, shared, c.wgmma_shared_penalty);
            overlap(multiplying, decoding_cost::of_a_warp(design, c) / together, c.lagging_penalty)
                .max(least / together)
                + loading * c.wgmma_thread_loads / together
                + when(mma.in_planes, if is_alone { c.planes_lone_pause } else { c.planes_stage_pause })
        } else {
            // Each of an SM's four schedulers issues one instruction a cycle, and each warp far fewer.
            let [share, beside, waiting] = match mma.atom() {
                Some(_) => [c.mma_issue_share, c.shared_penalty, 1.0],
                None => [1.0, c.fma_shared_penalty, c.fma_wait],
            };
            let issue = instructions * warps / 4.0 * share;
            let shared = (reading + staged[0] * a.passes + staged[1] * b.passes) / SHARED_RATE + accessing;
            let wait = if plan.schedule.reads_ahead() { c.prefetched_wait } else { c.unprefetched_wait };
            let time = overlap(math + issue, shared, beside)
                * (4.0 / active).max(1.0)
                * (1.0 + waiting * wait / active);
            let barrier = when(design.k_loop.kind != KLoop::Carrying, c.step_barrier);
            time.max(c.warp_interval * instructions / together) + barrier / together
        };
        let of_fmas = mma.atom().map_or_else(|| fma_cost::slowness(design, c, active), |_| 1.0);
        time * penalty * of_fmas * starvation(design, c, [a, b], active)
    })
}

/// An SM's time for one tile's instructions outside its K loop. Only those of FMAs count, and the pauses between
/// serial slices.
pub(super) fn around_loop(design @ Design { plan, .. }: &Design, c: &Constants) -> f64 {
    let pause = c.serial_pause + f64::from(plan.tile[0] * plan.tile[1]) / c.serial_rate;
    let loading = || (0..2).map(|side| ThreadLoads::new(design, c, side).issue).sum();
    design.mma.atom().map_or_else(|| fma_cost::around_loop(design, c, loading()), |_| 0.0)
        + when(plan.serial > 1, f64::from(plan.serial) * pause)
}

/// What a thread does to load its share of one operand's tile. TMA leaves it nothing to do.
#[derive(Clone, Copy, Default)]
struct ThreadLoads {
    /// Its loads, the bytes in each, and whether those are a word or less of narrower elements.
    count: u32,
    bytes: u32,
    is_narrow: bool,
    /// Its instructions, and its warp's cycles in the load-store unit.
    issue: f64,
    accessing: f64,
    /// How often the tile passes through shared memory on its way to a stage.
    passes: f64,
}

impl ThreadLoads {
    fn new(Design { plan, gemm, mma, stages, load, .. }: &Design, c: &Constants, side: usize) -> Self {
        let LoadSpec::Threads(specs) = load else { return Self { passes: 1.0, ..Self::default() } };
        let (data, tile, vector) = (gemm.operands[side].data(), stages.tiles[side], plan.vector.0[side]);
        let (elements, bytes) =
            (specs[side].layout.slot_count() * specs[side].fills, vector * data.dtype.bytes());
        let (transposes, is_sync) = (tile.axis != data.axis(), plan.loader == Loading::Sync);
        let widens = tile.dtype.bytes() != data.dtype.bytes() && gemm.operands[side].codes().is_none();
        let each = |load: f64, element: f64| f64::from(elements) * (load / f64::from(vector) + element);
        let row_bytes = f64::from([plan.tile[side], plan.tile[2]][data.axis()] * data.dtype.bytes());
        // A load takes its turn at L1 for each stored row that a warp's lanes touch.
        let side_by_side = specs[side].layout.threads.iter().filter(|digit| digit.step[1 - data.axis()] == 0);
        let piece = side_by_side.map(|digit| digit.size).product::<u32>().min(32) * bytes;
        let straddles = data.row_alignment() < 32;
        let rows =
            f64::from(32 * bytes) / f64::from(piece.min(128)) * (1.0 + when(straddles, c.fma_row_misaligned));
        let [issue, access] = match mma.atom() {
            Some(_) => [c.load_issue, c.thread_access],
            None if is_sync => [c.fma_load_issue, c.fma_load_access + rows * c.fma_row_access],
            None => [c.fma_copy_issue, c.fma_copy_access + rows * c.fma_row_access],
        };
        Self {
            count: elements / vector,
            bytes,
            is_narrow: data.dtype.bytes() < 4 && bytes <= 4,
            issue: each(
                issue,
                when(transposes && is_sync, c.transpose_issue) + when(widens, c.convert_issue),
            ),
            accessing: each(access, when(transposes, c.transposing_access)),
            // Beside opaque atoms shared memory is taken to be L1 too, which a load into registers passes in and out of.
            passes: match mma.atom() {
                Some(atom) if atom.is_opaque() => 2.0 + (SHARED_RATE / row_bytes).max(1.0),
                _ => 1.0,
            },
        }
    }
}

/// The factor on a step that lacks registers beside its `loads`, or starves `active` warps of instructions.
fn starvation(design: &Design, c: &Constants, loads: [ThreadLoads; 2], active: f64) -> f64 {
    let (Design { plan, mma, warps, .. }, count) = (design, loads[0].count + loads[1].count);
    let lacks = |registers: u32| registers > 0 && warps.needed + 24 + registers > warps.allowed;
    // A narrow load takes a register, an address and a mask, and async copies keep their addresses.
    let narrow: u32 = loads.iter().filter(|load| load.is_narrow).map(|load| load.count).sum();
    let has_many_copies = plan.loader == Loading::Async && mma.atom().is_some() && count > 32;
    if lacks(4 * narrow) || has_many_copies && lacks(2 * count) {
        return c.spilling;
    } else if plan.loader == Loading::Async && count > 12 && lacks(count / 2)
        || has_many_copies && lacks(3 * count)
    {
        return c.async_spilling;
    }
    // Beside `mma`, whole vectors that wait in registers take about twice as many again on their way to the stage.
    let is_staging = plan.atom == AtomKind::Matrix(Family::Mma) && plan.loader == Loading::Sync;
    let staging = if is_staging && loads.iter().all(|load| load.bytes == 16) { 2 * warps.held } else { 0 };
    // One warp to a scheduler cannot hide the fetching of a loop too long for the instruction cache.
    let is_long = mma.atom().is_none() && mma.tile.accumulator_registers * mma.inner_steps >= 2048;
    let is_cramped = warps.needed + 24 + staging > warps.allowed || count > 40 || is_long && active <= 4.0;
    // Beside FMAs a load into registers keeps its address in two more, and a copy in about one.
    let spilling = match (mma.atom(), plan.loader) {
        (None, Loading::Sync) => {
            when(count > 8 && mma.tile.accumulator_registers >= 64 && lacks(2 * count), c.address_spilling)
        }
        (None, _) => {
            c.copy_spilling * f64::from((warps.needed + 24 + count).saturating_sub(warps.allowed).min(count))
                / 16.0
        }
        _ => 0.0,
    };
    spilling + if is_cramped { c.cramped } else { 1.0 }
}

/// The cycles to promote the accumulators of one stage of `design`, beyond those of its MMAs.
fn promoting(Design { plan, gemm, mma, .. }: &Design, c: &Constants) -> f64 {
    let [m, n, _] = plan.tile;
    let is_hidden = mma.is_asynchronous() && plan.consumer_warps() > mma.tile.warpgroup;
    let cells = f64::from(m * n);
    let adding = if is_hidden { c.hidden_promotion + cells / c.hidden_rate } else { cells / c.exposed_rate };
    // A scale for each column costs about as much as one for each run of 16. Each 128 rows apply them anew.
    let runs = gemm.operands[1].scale_span().map_or(0, |span| n / gcd(if span > 1 { span } else { 16 }, n));
    let third = when(plan.consumer_warps() == 3 * mma.tile.warpgroup, c.third_promoter);
    let lone = when(is_hidden && mma.tile.fragments == [1; 2], cells / c.lone_promotion_rate);
    let pauses = when(!mma.in_planes && !mma.dequantizes, third + lone);
    when(mma.promotes, adding + pauses + c.promotion_block * f64::from(runs * (m / 128).max(1)))
}
