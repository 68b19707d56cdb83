//! The cycles that a block spends on a tile's epilogue.

use warploom_core::{Activation, Binary, Fold, Node, Reduction, Unary};
use warploom_kernel::{Precision, Target};

use super::constants::Constants;
use super::costs::{SHARED_RATE, when};
use crate::compose::Design;
use crate::epilogue::is_row;
use crate::math::gcd;
use crate::plan::Store;
use crate::problem::{EpilogueOp, Placement, Tensor};
use crate::stage::can_come_ahead;

/// The fewest registers that an epilogue takes beside its data.
const SPARE_REGISTERS: u32 = 16;

/// The time for the expression of a whole tile and for the outputs that lanes store beside the plan's own store, with
/// its waits for inputs. A deferred store hides none of it.
pub(super) fn expression(design: &Design, target: &Target, c: &Constants) -> f64 {
    let Design { plan, gemm, epilogue, .. } = design;
    let EpilogueOp { inputs, tables, .. } = &gemm.epilogue;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / epilogue.branches);
    let rate = f64::from(target.hardware.f32_rate) * (f64::from(plan.consumer_warps()) / 4.0).min(1.0);

    // An access takes a cycle for each cache line that a warp's lanes touch.
    let accesses = |tensor: &Tensor| {
        let side_by_side = epilogue.layout.threads.iter().filter(|digit| digit.step[1 - tensor.axis()] == 0);
        let lanes: u32 = side_by_side.map(|digit| digit.size).product();
        cells / f64::from(lanes * epilogue.layout.run(tensor.axis()).min(tensor.widest_vector()))
    };
    let is_early = |input| plan.ahead && can_come_ahead(input, target) || is_row(input, epilogue, target);
    let loaded = || inputs.iter().filter(|input| !is_early(input));
    let loading: f64 = loaded().filter(|input| !input.strides.contains(&0)).map(accesses).sum();
    let store = |(index, ((_, output), placement))| match placement {
        Placement::Own if index > 0 && !epilogue.is_staged(index) => accesses(output),
        Placement::Scattered(_) => cells / if plan.swap { 8.0 } else { 32.0 },
        _ => 0.0,
    };
    let storing: f64 = gemm.stored().zip(gemm.placements()).enumerate().map(store).sum();

    // Inputs are loaded a subtile ahead, but a table's elements only once their indices are known.
    let waits = match () {
        () if !tables.is_empty() => epilogue.subtiles,
        () if loaded().next().is_none() => 0,
        () if plan.store == Store::Direct && !plan.defer => 1,
        // Matrices come from DRAM, which takes longer than a subtile does.
        () if loading > 0.0 => epilogue.subtiles,
        () => epilogue.subtiles.min(4),
    };
    let waits = waits + spilled_inputs(design, loaded());
    cells * arithmetic(design) / rate + loading + storing + c.input_latency * f64::from(waits)
}

/// How many of a thread's loads of `inputs` find no register in a tile of `design`. A load that is spilled is waited for at
/// once, so each takes its whole latency.
fn spilled_inputs<'a>(
    Design { epilogue, warps, .. }: &Design,
    inputs: impl Iterator<Item = &'a Tensor>,
) -> u32 {
    let registers = |input: &Tensor| {
        let (layout, axis) = (&epilogue.layout, input.axis());
        let together = layout.run(axis).min(input.widest_whole_vector());
        // Each stored row has an address of its own.
        let rows: u32 =
            layout.slots.iter().filter(|digit| digit.step[axis] == 0).map(|digit| digit.size).product();
        layout.slot_count() / together * (together * input.dtype.bytes()).div_ceil(4) + 2 * rows
    };
    let subtile: u32 = inputs.filter(|input| !input.strides.contains(&0)).map(registers).sum();
    // The next subtile's loads are in flight too.
    let in_flight = subtile * epilogue.subtiles.min(2);
    in_flight.saturating_sub(warps.allowed.saturating_sub(warps.needed - warps.held + SPARE_REGISTERS))
}

/// Roughly how many instructions the epilogue of `design` takes for one element.
fn arithmetic(Design { plan, gemm, .. }: &Design) -> f64 {
    let EpilogueOp { graph, precision, coarse, extras, .. } = &gemm.epilogue;
    // In a swapped product, a thread's neighbouring cells lie in different rows, and share no load and no store. So
    // many accesses take more registers than there are, and wait for each other.
    let apart = if plan.swap { 20.0 } else { 1.0 };
    let node = |(id, node)| match node {
        Node::Element(..) if !graph.is_index(id) => 2.0 * apart,
        // A thread's cells share most of their indices.
        _ if graph.is_index(id) => 0.1,
        _ => instructions(node, *precision, coarse.contains(&id)),
    };
    let reduction = |reduction: Reduction| match (reduction.fold, reduction.span[0]) {
        (Fold::LogSumExp, Some(1)) => 5.0,
        // A thread has only a few cells of each column, so nearly all of the work is joining threads' logarithms.
        (Fold::LogSumExp, _) => 100.0,
        _ => 1.3,
    };
    let scattered = gemm.placements().filter(|placement| matches!(placement, Placement::Scattered(_)));
    graph.steps().map(node).sum::<f64>()
        + extras.iter().filter_map(|extra| extra.reduction).map(reduction).sum::<f64>()
        + 3.0 * apart * scattered.count() as f64
}

/// Roughly how many instructions `node` takes for one element. A special function counts as several. `precision` is
/// that of quotients, and `is_coarse` whether the node takes a coarse form.
fn instructions(node: Node, precision: Precision, is_coarse: bool) -> f64 {
    match node {
        Node::Sum | Node::Up | Node::Partner(_) | Node::Position(_) => 0.0,
        Node::Scalar { .. } | Node::Integer(_) | Node::Float(_) => 0.0,
        Node::Operand(_) => 0.5,
        Node::RowSum(..) => 16.0,
        Node::Activate(Activation::Relu, _) => 2.0,
        Node::Activate(..) if is_coarse => 8.0,
        Node::Slope(..) if is_coarse => 10.0,
        Node::Activate(Activation::Gelu, _)
        | Node::Slope(Activation::Gelu, _)
        | Node::Unary(Unary::Erf, _) => 24.0,
        Node::Unary(Unary::Sin | Unary::Cos, _) | Node::Binary(Binary::Power, ..) => 50.0,
        Node::Activate(Activation::Silu | Activation::Sigmoid, _) => 8.0,
        Node::Activate(..) | Node::Slope(..) => 16.0,
        Node::Binary(Binary::Divide, ..) if precision == Precision::Coarse => 2.0,
        Node::Unary(Unary::Exp | Unary::Log | Unary::Sqrt, _) | Node::Binary(Binary::Divide, ..) => 10.0,
        _ => 1.0,
    }
}

/// The alignment in bytes of each run of the output that a warp stores at once.
pub(super) fn written_alignment(Design { plan, gemm, epilogue, .. }: &Design) -> u32 {
    let (axis, bytes) = (gemm.output.axis(), gemm.output.dtype.bytes());
    let run = if matches!(plan.store, Store::Tma | Store::Staged) {
        epilogue.extent[axis]
    } else {
        plan.tile[axis]
    };
    gcd(run * bytes, gemm.output.row_alignment())
}

/// How much worse than whole cache lines the rows of the subtiles of `design` stream. Each halving doubles the requests,
/// and leaves each line open for twice as long.
pub(super) fn narrowness(Design { plan, gemm, epilogue, .. }: &Design) -> f64 {
    let row = f64::from(epilogue.extent[gemm.output.axis()] * gemm.output.dtype.bytes());
    when(plan.store == Store::Tma, ((128.0 / row).max(1.0).powi(2) - 1.0) / 4.0)
}

/// A block's time from the end of a whole tile's expression to its last store, as if K were not split.
pub(super) fn storing(design: &Design, target: &Target, c: &Constants) -> f64 {
    let Design { plan, gemm, epilogue, .. } = design;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / epilogue.branches);
    let is_staged = |index| if index == 0 { gemm.places_output() } else { epilogue.is_staged(index) };
    let staged = gemm.stored().enumerate().filter(|(index, _)| is_staged(*index));
    let (bytes, axis) = (f64::from(gemm.output.dtype.bytes()), gemm.output.axis());
    let outputs = staged.map(|(_, (_, output))| f64::from(output.dtype.bytes())).sum::<f64>() / bytes;
    let accesses = cells
        / f64::from(epilogue.layout.run(axis).min(gemm.output.widest_vector()) * target.hardware.warp_size);
    let [warps, slices] = [plan.consumer_warps(), plan.warps[2]].map(f64::from);
    let storing = match plan.store {
        Store::Tma => {
            let short = if f64::from(epilogue.extent[axis]) * bytes < 64.0 { c.tma_store_short } else { 1.0 };
            let slowness = short * if written_alignment(design) < 32 { c.tma_store_misaligned } else { 1.0 };
            cells * bytes / c.tma_store_rate * slowness + c.tma_store_start * f64::from(epilogue.subtiles)
        }
        Store::Shifted => cells * bytes / c.shifted_store_rate * (8.0 / warps).cbrt(),
        Store::Staged => {
            cells * (bytes / c.thread_store_rate + 8.0 / SHARED_RATE) + accesses * c.staged_access
        }
        Store::Direct => (cells * bytes / c.thread_store_rate).max(accesses * c.direct_access),
    };
    outputs * storing + when(slices > 1.0, c.sliced_k_start + slices * cells * 8.0 / SHARED_RATE)
}
