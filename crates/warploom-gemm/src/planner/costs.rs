//! The cycles that one tile of a design costs its SM, whatever the number of rows and however the work is divided.

use std::sync::Arc;

use warploom_kernel::{Capability, Digit, Target};

use super::constants::Constants;
use super::load_cost::LoadCost;
use super::widened_cost::WidenedCosts;
use super::{epilogue_cost, fma_cost, step_cost};
use crate::compose::Design;
use crate::pipeline::KLoop;
use crate::plan::{Plan, Store};
use crate::problem::Gemm;
use crate::schedule::Patches;

/// Bytes a cycle through an SM's shared memory.
pub(super) const SHARED_RATE: f64 = 128.0;

#[derive(Clone, Debug)]
pub(super) struct Costs {
    pub plan: Plan,
    pub k_loop: KLoop,
    /// Whether dequantised MMAs run on into the next stage.
    pub lags: bool,
    /// Whether a tile lacks its partners, so that even with K in one slice the epilogue has a kernel of its own.
    pub lacks_partners: bool,
    pub constants: Arc<Constants>,
    /// The target's clock, its SMs, DRAM's nominal bytes a cycle, and whether it has dependent launch.
    pub hertz: f64,
    pub sms: u32,
    pub bandwidth: f64,
    pub overlaps_launches: bool,
    /// About how many blocks an SM has room for, which may be more than the plan says.
    pub resident: f64,
    /// The registers of a thread's data.
    pub registers: f64,
    /// An SM's time for a step's MMAs, with one block on it and with all of the plan's blocks.
    pub busy: [f64; 2],
    /// The time of a step's MMAs at the peak rate.
    pub math: f64,
    /// The SM's time to issue a tile's instructions outside its K loop.
    pub around_loop: f64,
    /// The further costs of a kernel that widens f32 from async copies, which has a model of its own.
    pub widened: Option<WidenedCosts>,
    pub loads: [LoadCost; 2],
    pub patches: Option<Patches>,
    /// The time to store a tile as results and to the workspace, and to evaluate its epilogue's expression.
    pub storing: f64,
    pub workspace_storing: f64,
    pub expression: f64,
    /// For each of the caller's rows, the bytes of the epilogue's inputs, of the output, and of a slice's workspace.
    pub inputs: f64,
    pub output: f64,
    pub workspace: f64,
    /// For each of the caller's rows, the bytes of the matrices that the epilogue reads, and stores beside the first.
    pub further: [f64; 2],
    /// How much worse than whole cache lines the rows of its subtiles stream, from 0 up.
    pub narrowness: f64,
}

/// The time of `a` and `b` at once: the longer, and up to `penalty` times the shorter as the two come close.
pub(super) fn overlap(a: f64, b: f64, penalty: f64) -> f64 {
    let (longer, shorter) = if a > b { (a, b) } else { (b, a) };
    if shorter > 0.0 { longer + penalty * shorter * (shorter / longer).powi(2) } else { longer }
}

/// `amount` if `condition` holds, and otherwise zero.
pub(super) fn when(condition: bool, amount: f64) -> f64 {
    if condition { amount } else { 0.0 }
}

/// The factor on DRAM's time for the output of `design`, if threads write rows that start within a sector. Each store
/// ends in sectors that it fills only in part, and those at a tile's edge wait long for their other part.
fn writing_by_threads(design @ Design { plan, gemm, mma, epilogue, .. }: &Design, c: &Constants) -> f64 {
    let (output, axis) = (&gemm.output, gemm.output.axis());
    let vector = epilogue.layout.run(axis).min(output.widest_vector());
    let extended = |run: u32, digit: &Digit| {
        if *digit == Digit::along(axis, digit.size, run) { run * digit.size } else { run }
    };
    let [stores, tiles] = [epilogue.layout.threads.iter().fold(vector, extended), plan.tile[axis]]
        .map(|run| 128.0 / f64::from(run * output.dtype.bytes()));
    let in_turns =
        when(plan.store == Store::Staged && epilogue.extent[1] < mma.tile.span[1] && axis == 1, stores);
    let cut = 1.0 - f64::from(epilogue_cost::written_alignment(design)) / 32.0;
    let pieces = c.write_piece * stores.max(1.0).powi(2) + c.write_edge * tiles + c.write_turns * in_turns;
    (1.0 + cut * (pieces + when(plan.is_warp_specialized(), c.write_drift))).min(c.write_worst)
}

impl Costs {
    /// The costs of `design`, which was made from `gemm`, by the constants `c`.
    pub(super) fn new(gemm: &Gemm, design: &Design, target: &Target, c: &Arc<Constants>) -> Self {
        let (plan, hardware, rows) = (design.plan, &target.hardware, gemm.rows().max(1) as f64);
        let (hertz, bytes) =
            (f64::from(hardware.megahertz) * 1e6, f64::from(gemm.compute.sum_type().bytes()));
        let [m, n, k] = plan.tile.map(f64::from);
        let room = hardware.shared_per_sm / (design.memory.total + 1024);
        let registers = (design.warps.needed + 40) * design.warps.total * hardware.warp_size;
        let widened = WidenedCosts::new(design, target, c);
        let writing = match plan.store {
            _ if let Some(widened) = widened => widened.writing,
            _ if epilogue_cost::written_alignment(design) >= 32 => 1.0,
            Store::Shifted => {
                c.write_shifted
                    + c.write_shifted_edge * 128.0 / f64::from(plan.tile[1] * gemm.output.dtype.bytes())
            }
            Store::Direct | Store::Staged => writing_by_threads(design, c),
            _ => c.write_misaligned,
        } * if design.gemm.output.axis() == 0 { c.write_transposed } else { 1.0 };
        Self {
            plan,
            k_loop: design.k_loop.kind,
            lags: design.k_loop.overlaps.lags,
            lacks_partners: design.split_k.is_some() && !plan.has_workspace(),
            constants: c.clone(),
            hertz,
            sms: hardware.sm_count,
            bandwidth: f64::from(hardware.bandwidth) * 1e9 / hertz,
            overlaps_launches: target.has(Capability::DependentLaunch),
            resident: room.min((hardware.registers_per_sm / registers).max(plan.blocks)).into(),
            registers: design.warps.needed.into(),
            busy: widened.map_or_else(|| step_cost::busy(design, target, c), |it| [it.step; 2]),
            math: m * n * k / step_cost::rate(design, target),
            around_loop: step_cost::around_loop(design, c) + widened.map_or(0.0, |it| it.filling),
            widened,
            loads: [0, 1].map(|side| LoadCost::new(gemm, design, target, c, side)),
            patches: design.schedule.patches,
            storing: epilogue_cost::storing(design, target, c) + fma_cost::scattered_storing(design, c),
            workspace_storing: m * n * bytes / c.tma_store_rate,
            expression: epilogue_cost::expression(design, target, c),
            inputs: gemm.epilogue.inputs.iter().map(|input| gemm.footprint(input)).sum::<f64>() / rows,
            output: gemm.stored().map(|(_, output)| gemm.footprint(output)).sum::<f64>() / rows * writing,
            further: gemm.further_bytes().map(|bytes| bytes / rows),
            narrowness: epilogue_cost::narrowness(design),
            workspace: gemm.size[1] as f64 * gemm.batch_count() as f64 * bytes,
        }
    }
}
