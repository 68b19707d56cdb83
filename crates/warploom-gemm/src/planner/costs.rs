//! What one tile of a design costs its core, whatever the number of rows and however the work is divided.
//!
//! Times are in cycles. The constants here and in `feed`, `traffic` and `model` were fitted to timings on an H100.

use warploom_kernel::{Capability, Family, Target};

use super::feed::Feed;
use crate::Plan;
use crate::design::Design;
use crate::epilogue::expression_cycles;
use crate::job::Job;
use crate::plan::{AtomKind, Loading, Schedule, Store};
use crate::tile::gcd;

/// Bytes a cycle through a core's shared memory.
const SHARED_FEED: f64 = 128.0;
/// The share of a stage's filling that delays its reading.
const FILLING: f64 = 0.195;
/// How much asynchronous multiplies and their reads of shared memory delay each other.
const SHARED_FRICTION: f64 = 0.145;
/// A step's time if its registers spill, over that if they do not.
const SPILLING: f64 = 5.0;
/// The least that an asynchronous step takes, and that each of its atoms adds.
const LEAST_STEP: f64 = 140.0;
const LEAST_ATOM: f64 = 16.5;
/// The load on memory of writing pieces that start within a sector, and of writing across the output's lines.
const WRITE_ASKEW: f64 = 1.39;
const WRITE_ACROSS: f64 = 1.22;
/// An epilogue's start, and its bytes a cycle through the copy engine, by eight warps' shifted stores, and for a
/// slice's sums.
const EPILOGUE: f64 = 24.9;
const BOX_RATE: f64 = 56.5;
const SHIFTED_RATE: f64 = 23.8;
const SUMS_RATE: f64 = 69.8;
/// What each box of a warp adds to that.
const BOX_START: f64 = 47.7;
/// The factors on the copy engine's time for boxes whose lines are half as long as the cache's, are shorter still,
/// straddle cache lines, or straddle sectors too.
const BOX_HALF: f64 = 1.21;
const BOX_SHORT: f64 = 1.94;
const BOX_STRADDLED: f64 = 1.31;
const BOX_ASKEW: f64 = 1.84;

#[derive(Clone, Debug)]
pub(super) struct Costs {
    pub plan: Plan,
    pub machine: Machine,
    /// A core's time for a step's multiplies, with a block alone on it and with all of the plan's blocks.
    pub busy: [f64; 2],
    /// The same at the peak rate.
    pub math: f64,
    pub feeds: [Feed; 2],
    /// A whole tile's way out as results and as a slice's sums, and its expression with the waits in that.
    pub storing: f64,
    pub sums_storing: f64,
    pub expression: f64,
    /// For each row: the bytes of operands that are read, the load of writing the output, and the bytes of sums.
    pub operands: f64,
    pub output: f64,
    pub sums: f64,
}

/// What the model needs of a target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    pub hertz: f64,
    /// Device memory's nominal bytes a cycle.
    pub bandwidth: f64,
    pub cores: u32,
    pub overlaps_launches: bool,
}

/// Two things at once take as long as the longer, and so much more if they are alike.
pub(super) fn overlap(a: f64, b: f64, friction: f64) -> f64 {
    let (longer, shorter) = if a > b { (a, b) } else { (b, a) };
    if shorter > 0.0 { longer + friction * shorter * (shorter / longer).powi(2) } else { longer }
}

/// Multiply-adds by one core in one cycle, with the design's product.
pub(super) fn rate(design: &Design, target: &Target) -> f64 {
    let hardware = &target.hardware;
    f64::from(match (&design.geometry.atom, design.wants.dtype) {
        (Some(atom), _) => atom.rate,
        (None, dtype) if dtype.bytes() == 8 => hardware.f64_rate,
        (None, dtype) if dtype.bytes() == 1 && target.has(Capability::Dot4) => 2 * hardware.f32_rate,
        (None, dtype) if !dtype.is_float() => hardware.f32_rate / 2,
        (None, _) => hardware.f32_rate,
    })
}

impl Costs {
    /// The costs of a design for the `job` as the caller gave it.
    pub(super) fn new(job: &Job, design: &Design, target: &Target) -> Self {
        let (plan, hardware, rows) = (design.plan, &target.hardware, job.rows().max(1) as f64);
        let (hertz, cells) =
            (f64::from(hardware.megahertz) * 1e6, job.size[1] as f64 * job.batch_count() as f64);
        let machine = Machine {
            hertz,
            bandwidth: f64::from(hardware.bandwidth) * 1e9 / hertz,
            cores: hardware.sm_count,
            overlaps_launches: target.has(Capability::DependentLaunch),
        };
        let is_askew = written_alignment(design) < 32 && plan.store != Store::Shifted;
        let [working, waiting] = expression_cycles(design, target);
        let writing = if is_askew { WRITE_ASKEW } else { 1.0 }
            * if design.job.output.axis() == 0 { WRITE_ACROSS } else { 1.0 };
        Self {
            plan,
            machine,
            busy: [1, plan.blocks].map(|together| busy(design, target, together.into())),
            feeds: [0, 1].map(|side| Feed::new(job, design, target, side)),
            storing: storing(design, target),
            sums_storing: EPILOGUE
                + f64::from(plan.tile[0] * plan.tile[1] * job.compute.sum_type().bytes()) / SUMS_RATE,
            math: plan.tile.map(f64::from).iter().product::<f64>() / rate(design, target),
            expression: working * f64::from(plan.cluster_split()) + waiting,
            operands: job.operands.iter().map(|operand| job.footprint(operand)).sum::<f64>() / rows,
            output: job.footprint(&job.output) / rows * writing,
            sums: cells * f64::from(job.compute.sum_type().bytes()),
        }
    }
}

/// A core's time for one step of one block, with so many blocks on it.
fn busy(design: &Design, target: &Target, together: f64) -> f64 {
    let Design { plan, job, geometry, formats, warps, .. } = design;
    let ([m, n, k], lanes) = (plan.tile.map(f64::from), f64::from(target.hardware.warp_size));
    let math = m * n * k / rate(design, target) + super::quantized::cycles(design);
    let staged = formats.map(|format| f64::from(format.layout.bytes()));
    let read = match &geometry.atom {
        Some(atom) if atom.completes_later() => {
            staged[0] * n / f64::from(atom.shape[1]) + staged[1] * m / f64::from(atom.shape[0])
        }
        Some(_) => staged[0] * f64::from(plan.warps[1]) + staged[1] * f64::from(plan.warps[0]),
        // Lanes that read the same vector share the read, in pairs.
        None => f64::from(geometry.piece_registers * geometry.depth * warps.crew) * 2.0 * lanes,
    };

    // Each scheduler issues one instruction a cycle, and each warp far fewer.
    let accesses = |side: usize| {
        let turned = formats[side].axis != job.factors[side].axis() && plan.loader == Loading::Sync;
        f64::from(design.tasks[side].slot_count())
            * (6.0 / f64::from(plan.vector.0[side]) + if turned { 1.0 } else { 0.0 })
    };
    let loading = if plan.loader == Loading::Tma { 0.0 } else { accesses(0) + accesses(1) };
    let each = loading + f64::from(geometry.piece_registers * geometry.depth) / 3.0 + 20.0;
    let (issue, active) = (each * f64::from(warps.crew) / 4.0, f64::from(warps.crew) * together);
    let time = match &geometry.atom {
        Some(atom) if atom.completes_later() => {
            let shared = (read + FILLING * (staged[0] + staged[1])) / SHARED_FEED;
            let least =
                (LEAST_STEP + LEAST_ATOM * f64::from(geometry.depth * geometry.bands.count)) / together;
            overlap(math, shared, SHARED_FRICTION).max(least)
        }
        atom => {
            let filling = (0..2).map(|side| staged[side] * passes(design, side)).sum::<f64>();
            let shared = (read + filling) / SHARED_FEED;
            let hidden = if plan.schedule == Schedule::Prefetch { 1.0 } else { 2.5 };
            let exposed = (4.0 / active).max(1.0) * (1.0 + 0.5 * hidden / active);
            let time = overlap(math + issue * if atom.is_some() { 0.4 } else { 1.0 }, shared, 0.1) * exposed;
            // A warp's own instructions come no closer than every few cycles.
            time.max(4.0 * each / together) + 40.0 / together
        }
    };
    // A load of a word or less of narrow elements takes a register, an address and a mask. Too many of those spill.
    let is_narrow = |&side: &usize| {
        let bytes = job.factors[side].dtype.bytes();
        plan.loader != Loading::Tma && bytes < 4 && plan.vector.0[side] * bytes <= 4
    };
    let narrow: u32 =
        (0..2).filter(is_narrow).map(|side| design.tasks[side].slot_count() / plan.vector.0[side]).sum();
    if narrow > 0 && warps.needed + 4 * narrow + 24 > warps.allowed {
        return SPILLING * time;
    }
    let loads: u32 = (0..2).map(|side| design.tasks[side].slot_count() / plan.vector.0[side]).sum();
    // Beside `mma`, whole vectors that wait in registers take about twice as many again on their way to the stage.
    let is_whole = |side: usize| plan.vector.0[side] * job.factors[side].dtype.bytes() == 16;
    let is_staging =
        plan.atom == AtomKind::Matrix(Family::Mma) && plan.loader == Loading::Sync && (0..2).all(is_whole);
    let spare = 24 + if is_staging { 2 * warps.held } else { 0 };
    let is_cramped = warps.needed + spare > warps.allowed || plan.loader != Loading::Tma && loads > 40;
    // One warp to a scheduler cannot hide the fetching of a loop too long for the instruction cache.
    let is_long = geometry.atom.is_none() && geometry.sum_registers * geometry.depth >= 2048 && active <= 4.0;
    if is_cramped || is_long { 1.5 * time } else { time }
}

/// How often a tile's bytes pass through a core's shared memory on their way to a stage. Where that memory is also
/// the first cache, as is assumed beside opaque atoms, a load into registers passes in and out of it first.
fn passes(Design { plan, job, geometry, .. }: &Design, side: usize) -> f64 {
    let factor = &job.factors[side];
    let line = [plan.tile[side], plan.tile[2]][factor.axis()] * factor.dtype.bytes();
    match &geometry.atom {
        Some(atom) if atom.is_opaque() => 2.0 + (SHARED_FEED / f64::from(line)).max(1.0),
        _ => 1.0,
    }
}

/// What divides the address of each piece of a line that a warp stores at once.
fn written_alignment(Design { plan, job, outlet, .. }: &Design) -> u32 {
    let (axis, bytes) = (job.output.axis(), job.output.dtype.bytes());
    let piece = if plan.store == Store::Tma || plan.store == Store::Staged {
        outlet.extent[axis]
    } else {
        plan.tile[axis]
    };
    gcd(piece * bytes, job.output.line_alignment())
}

/// A block's time from the end of a whole tile's expression to its last store, as if K were not split.
fn storing(design: &Design, target: &Target) -> f64 {
    let Design { plan, job, outlet, .. } = design;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / outlet.halves);
    let (bytes, axis) = (f64::from(job.output.dtype.bytes()), job.output.axis());
    let accesses = cells
        / f64::from(outlet.layout.run(axis).min(job.output.widest_vector()) * target.hardware.warp_size);
    let storing = match plan.store {
        Store::Tma => {
            let short = match outlet.extent[axis] * job.output.dtype.bytes() {
                ..64 => BOX_SHORT,
                64..128 => BOX_HALF,
                _ => 1.0,
            };
            let lying = match (written_alignment(design), job.output.line_alignment()) {
                (..32, _) => BOX_ASKEW,
                (_, ..128) => BOX_STRADDLED,
                _ => 1.0,
            };
            cells * bytes / BOX_RATE * short * lying + BOX_START * f64::from(outlet.chunks)
        }
        Store::Shifted => cells * bytes / SHIFTED_RATE * (8.0 / f64::from(design.warps.crew)).cbrt(),
        Store::Staged => cells * (bytes / 32.0 + 8.0 / SHARED_FEED) + accesses * 4.0,
        Store::Direct => (cells * bytes / 32.0).max(accesses * 8.0),
    };
    let teams = f64::from(plan.warps[2]);
    let meeting = if teams > 1.0 { 100.0 + teams * cells * 8.0 / SHARED_FEED } else { 0.0 };
    EPILOGUE + storing + meeting
}
