//! Producers: from an operand in global memory to its tile in a stage, by threads or by TMA.

mod clamp;
mod dequantize;
mod prefetch;
mod producer;
mod scales;
mod tasks;
mod threads;
mod tma;
mod windows;

use warploom_core::{DType, Result};
use warploom_kernel::{Capability, Target};

pub(crate) use prefetch::prefetch_by_threads;
pub(crate) use producer::{TmaProducer, TmaProducerSpec, produce_with_threads};
pub(crate) use tasks::ThreadLoadSpec;
pub(crate) use threads::{Stream, ThreadLoader};
pub(crate) use tma::{is_streamed, most_sharers};

use crate::plan::{Loading, Plan};
use crate::problem::{Gemm, Operand, Requirements, is_fp8, same_bits};
use crate::stage::StageLayout;
use crate::tile::check_mappable;

#[derive(Clone, Debug)]
pub(crate) enum LoadSpec {
    /// Threads load each operand, through registers or by asynchronous copies.
    Threads([ThreadLoadSpec; 2]),
    Tma(TmaProducerSpec),
}

impl LoadSpec {
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, target: &Target, stages: &StageLayout) -> Result<Self> {
        let ([a, b], [tall, wide]) = (plan.loaders.0, plan.multicast);
        require!(
            (a == 0) == (b == 0),
            "loaders={a}+{b}: either both operands have producer warps of their own, or neither"
        );
        require!(
            a == 0 || target.has(Capability::NamedBarriers),
            "producer warps need named barriers, which {} lacks. Use loaders=0.",
            target.name
        );
        if plan.loader == Loading::Tma {
            let is_legal = tall.is_power_of_two() && wide.is_power_of_two();
            require!(is_legal, "multicast takes powers of two, not {tall}x{wide}");
            let (is_able, name) =
                (plan.multicast == [1; 2] || target.has(Capability::Multicast), &target.name);
            require!(is_able, "{name} has no multicast in hardware. Use multicast=1x1.");
            windows::check(gemm, stages.k_tile)?;
            return TmaProducerSpec::new(gemm, plan, stages).map(Self::Tma);
        }
        require!(plan.multicast == [1; 2], "multicast needs loader=tma");
        let of = |side| ThreadLoadSpec::new(gemm, plan, target, stages, side);
        Ok(Self::Threads([of(0)?, of(1)?]))
    }

    /// The registers that loading takes from each multiplying thread, as far as ptxas needs them not to spill.
    pub(crate) fn registers(&self, gemm: &Gemm, plan: &Plan, stages: &StageLayout) -> u32 {
        let (Self::Threads(specs), Loading::Sync) = (self, plan.loader) else { return 0 };
        let dtype = |side: usize| gemm.operands[side].data().dtype;
        // All fills but the first wait in registers while the next step's are fetched.
        let held = |side: usize| specs[side].layout.slot_count() * (2 * specs[side].fills - 1);
        let fetched = |side: usize| held(side) * dtype(side).bytes() / 4;
        let widens = |side: usize| is_fp8(dtype(side)) && stages.tiles[side].dtype.bytes() == 2;
        let converting = if gemm.has_codes() { 48 } else { 32 * u32::from(widens(0) || widens(1)) };
        converting + if plan.is_warp_specialized() { 0 } else { fetched(0) + fetched(1) }
    }
}

/// The type and the contiguous axis in which the plan's loader puts `operand` of `gemm` into a stage, or why it
/// cannot meet `requirements` on the kernel's `side`. None of this depends on the tile.
pub(crate) fn staged_as(
    gemm: &Gemm,
    plan: &Plan,
    target: &Target,
    requirements: Requirements,
    (side, operand): (usize, &Operand),
) -> Result<(DType, usize)> {
    let (data, name, wanted) = (operand.data(), operand.name(), requirements.dtype_for(operand.data().dtype));
    let axis = if plan.transpose { requirements.axis } else { data.axis() };
    require!(
        plan.loader == Loading::Tma || !gemm.is_sum(),
        "TMA brings the terms of this sum. Use loader=tma."
    );
    if operand.codes().is_some() {
        check_codes(operand, plan, target, wanted, side)?;
        return Ok((if plan.loader == Loading::Tma { DType::U8 } else { wanted }, axis));
    }
    let dtype = if plan.loader == Loading::Sync { wanted } else { data.dtype };
    require!(
        requirements.widens || same_bits(dtype, wanted),
        "{name} is {dtype} and is multiplied as {wanted}; only loader=sync or a repack converts it"
    );
    // Any atom takes its A from registers, into which lanes read whole words from anywhere in a stage.
    let is_read_by_lanes = side == 0 && plan.loader == Loading::Tma && wanted.bytes() == 4;
    require!(
        requirements.transposes || is_read_by_lanes || axis == requirements.axis,
        "this atom reads {wanted} only along K, and {name} is not contiguous along K. Use transpose=yes or a repack."
    );
    match plan.loader {
        Loading::Sync => {}
        Loading::Async => {
            let (is_able, widest) =
                (target.has(Capability::AsyncCopies), widest_vector(operand, plan, axis) * dtype.bytes());
            require!(is_able, "{} has no async copies. Use loader=sync.", target.name);
            require!(
                widest >= 4,
                "an async copy moves 4 bytes or more, but {name} allows {widest}. Use loader=sync."
            );
        }
        Loading::Tma => {
            require!(
                gemm.k_ends().is_none() || axis == 0,
                "{name} is contiguous along K, where TMA cannot stop at a group's end. Use another loader, or a repack."
            );
            check_mappable(name, data, target, "Use another loader, or a repack.")?;
            let is_plain = !plan.transpose && plan.loaders.0 == [0; 2] && plan.vector.0 == [1; 2];
            require!(is_plain, "loader=tma takes no transpose, loaders or vector. Use another loader.");
        }
    }
    Ok((dtype, axis))
}

/// Threads dequantise codes to `wanted` on their way to the stage. TMA brings them as they are, for the consumers.
fn check_codes(operand: &Operand, plan: &Plan, target: &Target, wanted: DType, side: usize) -> Result<()> {
    let (data, way_out) = (operand.data(), "Use loader=sync.");
    let is_packed = data.axis() == 1 && data.widest_whole_vector() == 16;
    require!(is_packed, "each row of codes must be contiguous and start on 16 bytes");
    require!(plan.loader != Loading::Async, "async copies do not dequantise. {way_out}");
    if plan.loader == Loading::Sync {
        return Ok(());
    }
    require!(
        side == 0 && wanted.bytes() <= 2 && target.has(Capability::PairArithmetic),
        "with loader=tma the weight is dequantised as the A of a 16-bit atom, which takes swap=yes. {way_out}"
    );
    require!(!plan.transpose, "loader=tma takes no transpose. {way_out}");
    for scales in &operand.stored_sidecars() {
        require!(scales.axis() == 0, "TMA needs the scales of a group side by side. {way_out}");
        check_mappable("a group's scales", scales, target, way_out)?;
    }
    Ok(())
}

/// The most elements of `operand` that a thread can load at once, for a stage that is contiguous along `axis`.
fn widest_vector(operand: &Operand, plan: &Plan, axis: usize) -> u32 {
    let data = operand.data();
    if plan.loader == Loading::Async && axis != data.axis() { 1 } else { data.widest_whole_vector() }
}
