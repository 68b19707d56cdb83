//! The cycles that one tile of a design costs its SM, whatever the number of rows and however the work is divided.

use std::sync::Arc;

use warploom_kernel::{Capability, Family, Target};

use super::constants::Constants;
use super::expression::expression_cycles;
use super::load_cost::LoadCost;
use crate::compose::Design;
use crate::load::LoadSpec;
use crate::math::gcd;
use crate::pipeline::KLoop;
use crate::plan::Plan;
use crate::plan::{AtomKind, Loading, Schedule, Store};
use crate::problem::Gemm;

/// Bytes a cycle through an SM's shared memory.
const SHARED_RATE: f64 = 128.0;

#[derive(Clone, Debug)]
pub(super) struct Costs {
    pub plan: Plan,
    pub k_loop: KLoop,
    pub machine: Machine,
    pub constants: Arc<Constants>,
    /// An SM's time for a step's MMAs, with one block on it and with all of the plan's blocks.
    pub busy: [f64; 2],
    /// The time of a step's MMAs at the peak rate.
    pub math: f64,
    pub loads: [LoadCost; 2],
    /// The time to store a tile as results and to the workspace, and to evaluate its epilogue's expression.
    pub storing: f64,
    pub workspace_storing: f64,
    pub expression: f64,
    /// For each of the caller's rows, the bytes of the epilogue's inputs, of the output, and of a slice's workspace.
    pub inputs: f64,
    pub output: f64,
    pub workspace: f64,
}

/// What the model needs of a target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    pub hertz: f64,
    /// DRAM's nominal bytes a cycle.
    pub bandwidth: f64,
    pub sms: u32,
    pub overlaps_launches: bool,
}

/// The time of `a` and `b` at once: the longer, and up to `penalty` times the shorter as the two come close.
pub(super) fn overlap(a: f64, b: f64, penalty: f64) -> f64 {
    let (longer, shorter) = if a > b { (a, b) } else { (b, a) };
    if shorter > 0.0 { longer + penalty * shorter * (shorter / longer).powi(2) } else { longer }
}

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

impl Costs {
    /// The costs of `design`, which was made from `gemm`, by the constants `c`.
    pub(super) fn new(gemm: &Gemm, design: &Design, target: &Target, c: &Arc<Constants>) -> Self {
        let (plan, hardware, rows) = (design.plan, &target.hardware, gemm.rows().max(1) as f64);
        let (hertz, cells) =
            (f64::from(hardware.megahertz) * 1e6, gemm.size[1] as f64 * gemm.batch_count() as f64);
        let machine = Machine {
            hertz,
            bandwidth: f64::from(hardware.bandwidth) * 1e9 / hertz,
            sms: hardware.sm_count,
            overlaps_launches: target.has(Capability::DependentLaunch),
        };
        let is_misaligned = written_alignment(design) < 32 && plan.store != Store::Shifted;
        let [working, waiting] = expression_cycles(design, target);
        let writing = if is_misaligned { c.write_misaligned } else { 1.0 }
            * if design.gemm.output.axis() == 0 { c.write_transposed } else { 1.0 };
        Self {
            plan,
            k_loop: design.k_loop.kind,
            machine,
            constants: c.clone(),
            busy: [1, plan.blocks].map(|together| busy(design, target, c, together.into())),
            loads: [0, 1].map(|side| LoadCost::new(gemm, design, target, c, side)),
            storing: storing(design, target, c),
            workspace_storing: c.epilogue_start
                + f64::from(plan.tile[0] * plan.tile[1] * gemm.compute.sum_type().bytes())
                    / c.workspace_store_rate,
            math: plan.tile.map(f64::from).iter().product::<f64>() / rate(design, target),
            expression: working * f64::from(plan.cluster_split()) + waiting,
            inputs: gemm.epilogue.inputs.iter().map(|operand| gemm.footprint(operand)).sum::<f64>() / rows,
            output: gemm.footprint(&gemm.output) / rows * writing,
            workspace: cells * f64::from(gemm.compute.sum_type().bytes()),
        }
    }
}

/// An SM's time for one step of one block, while `together` blocks share the SM.
fn busy(design: &Design, target: &Target, c: &Constants, together: f64) -> f64 {
    let Design { plan, gemm, mma, stages, warps, .. } = design;
    let elements = |side: usize| {
        if let LoadSpec::Threads(specs) = &design.load { specs[side].layout.slot_count() } else { 0 }
    };
    let ([m, n, k], lanes) = (plan.tile.map(f64::from), f64::from(target.hardware.warp_size));
    let math = m * n * k / rate(design, target) + super::quantized::cycles(design, c);
    let staged = stages.tiles.map(|tile| f64::from(tile.layout.bytes()));
    let read = match mma.atom() {
        Some(atom) if atom.completes_later() => {
            staged[0] * n / f64::from(atom.shape[1]) + staged[1] * m / f64::from(atom.shape[0])
        }
        Some(_) => staged[0] * f64::from(plan.warps[1]) + staged[1] * f64::from(plan.warps[0]),
        // Lanes that read the same vector share the read, in pairs.
        None => {
            f64::from(mma.tile.fragment_registers * mma.inner_steps * plan.consumer_warps()) * 2.0 * lanes
        }
    };

    // Each scheduler issues one instruction a cycle, and each warp far fewer.
    let accesses = |side: usize| {
        let transposes =
            stages.tiles[side].axis != gemm.operands[side].data().axis() && plan.loader == Loading::Sync;
        f64::from(elements(side))
            * (c.load_issue / f64::from(plan.vector.0[side])
                + if transposes { c.transpose_issue } else { 0.0 })
    };
    let loading = if plan.loader == Loading::Tma { 0.0 } else { accesses(0) + accesses(1) };
    let each = loading
        + f64::from(mma.tile.fragment_registers * mma.inner_steps) / c.fragment_registers
        + c.step_issue;
    let (issue, active) =
        (each * f64::from(plan.consumer_warps()) / 4.0, f64::from(plan.consumer_warps()) * together);
    let time = match mma.atom() {
        Some(atom) if atom.completes_later() => {
            let shared = (read + c.wgmma_filling * (staged[0] + staged[1])) / SHARED_RATE;
            let least = (c.wgmma_step + c.wgmma_atom * f64::from(mma.inner_steps * mma.tile.blocks.count[0]))
                / together;
            overlap(math, shared, c.wgmma_shared_penalty).max(least)
        }
        atom => {
            let filling = (0..2).map(|side| staged[side] * passes(design, side)).sum::<f64>();
            let shared = (read + filling) / SHARED_RATE;
            let wait =
                if plan.schedule == Schedule::Prefetch { c.prefetched_wait } else { c.unprefetched_wait };
            let exposed = (4.0 / active).max(1.0) * (1.0 + wait / active);
            let issue = issue * if atom.is_some() { c.mma_issue_share } else { 1.0 };
            let time = overlap(math + issue, shared, c.shared_penalty) * exposed;
            time.max(c.warp_interval * each / together) + c.step_barrier / together
        }
    };
    // A load of a word or less of narrow elements takes a register, an address and a mask. Too many of those spill.
    let is_narrow = |&side: &usize| {
        let bytes = gemm.operands[side].data().dtype.bytes();
        plan.loader != Loading::Tma && bytes < 4 && plan.vector.0[side] * bytes <= 4
    };
    let narrow: u32 = (0..2).filter(is_narrow).map(|side| elements(side) / plan.vector.0[side]).sum();
    if narrow > 0 && warps.needed + 4 * narrow + 24 > warps.allowed {
        return c.spilling * time;
    }
    let loads: u32 = (0..2).map(|side| elements(side) / plan.vector.0[side]).sum();
    // Beside `mma`, whole vectors that wait in registers take about twice as many again on their way to the stage.
    let is_whole = |side: usize| plan.vector.0[side] * gemm.operands[side].data().dtype.bytes() == 16;
    let is_staging =
        plan.atom == AtomKind::Matrix(Family::Mma) && plan.loader == Loading::Sync && (0..2).all(is_whole);
    let spare = 24 + if is_staging { 2 * warps.held } else { 0 };
    let is_cramped = warps.needed + spare > warps.allowed || plan.loader != Loading::Tma && loads > 40;
    // One warp to a scheduler cannot hide the fetching of a loop too long for the instruction cache.
    let is_long =
        mma.atom().is_none() && mma.tile.accumulator_registers * mma.inner_steps >= 2048 && active <= 4.0;
    if is_cramped || is_long { c.cramped * time } else { time }
}

/// How often the tile of operand `side` passes through shared memory on its way to a stage. Where that memory is
/// also L1, as is assumed beside opaque atoms, a load into registers passes in and out of it first.
fn passes(Design { plan, gemm, mma, .. }: &Design, side: usize) -> f64 {
    let operand = gemm.operands[side].data();
    let row_bytes = [plan.tile[side], plan.tile[2]][operand.axis()] * operand.dtype.bytes();
    match mma.atom() {
        Some(atom) if atom.is_opaque() => 2.0 + (SHARED_RATE / f64::from(row_bytes)).max(1.0),
        _ => 1.0,
    }
}

/// The alignment in bytes of each run of the output that a warp stores at once.
fn written_alignment(Design { plan, gemm, epilogue, .. }: &Design) -> u32 {
    let (axis, bytes) = (gemm.output.axis(), gemm.output.dtype.bytes());
    let run = if plan.store == Store::Tma || plan.store == Store::Staged {
        epilogue.extent[axis]
    } else {
        plan.tile[axis]
    };
    gcd(run * bytes, gemm.output.row_alignment())
}

/// A block's time from the end of a whole tile's expression to its last store, as if K were not split.
fn storing(design: &Design, target: &Target, c: &Constants) -> f64 {
    let Design { plan, gemm, epilogue, .. } = design;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / epilogue.branches);
    let (bytes, axis) = (f64::from(gemm.output.dtype.bytes()), gemm.output.axis());
    let accesses = cells
        / f64::from(epilogue.layout.run(axis).min(gemm.output.widest_vector()) * target.hardware.warp_size);
    let storing = match plan.store {
        Store::Tma => {
            let short = match epilogue.extent[axis] * gemm.output.dtype.bytes() {
                ..64 => c.tma_store_short,
                64..128 => c.tma_store_half,
                _ => 1.0,
            };
            let straddling = match (written_alignment(design), gemm.output.row_alignment()) {
                (..32, _) => c.tma_store_misaligned,
                (_, ..128) => c.tma_store_straddling,
                _ => 1.0,
            };
            cells * bytes / c.tma_store_rate * short * straddling
                + c.tma_store_start * f64::from(epilogue.subtiles)
        }
        Store::Shifted => {
            cells * bytes / c.shifted_store_rate * (8.0 / f64::from(design.plan.consumer_warps())).cbrt()
        }
        Store::Staged => {
            cells * (bytes / c.thread_store_rate + 8.0 / SHARED_RATE) + accesses * c.staged_store_access
        }
        Store::Direct => (cells * bytes / c.thread_store_rate).max(accesses * c.direct_store_access),
    };
    let slices = f64::from(plan.warps[2]);
    let reduction = if slices > 1.0 { c.sliced_k_start + slices * cells * 8.0 / SHARED_RATE } else { 0.0 };
    c.epilogue_start + storing + reduction
}
