//! What the expression costs, for the planner's model.

use warploom_core::{Activation, Binary, Node, Unary};
use warploom_kernel::{Precision, Target};

use crate::compose::Design;
use crate::epilogue::is_row;
use crate::plan::Store;
use crate::problem::Tensor;
use crate::stage::can_come_ahead;

/// Cycles until a load of an operand returns, and the most chunks of a tile that each wait so long.
const LATENCY: f64 = 1000.0;
const WAITS: u32 = 4;

/// A block's cycles for the expression of one tile and for any further outputs: those in which it works, and those
/// in which it waits for operands. A deferred store hides neither.
pub(super) fn expression_cycles(design: &Design, target: &Target) -> [f64; 2] {
    let Design { plan, gemm, epilogue, .. } = design;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / epilogue.branches) / f64::from(plan.cluster_split());
    let nodes: f64 =
        gemm.epilogue.graph.nodes().iter().map(|&node| instructions(node, gemm.epilogue.precision)).sum();
    let reductions = gemm.epilogue.extras.iter().filter(|extra| extra.reduction.is_some()).count() as f64;
    let rate = f64::from(target.hardware.f32_rate) * (f64::from(plan.consumer_warps()) / 4.0).min(1.0);

    // An access takes a cycle for each line that a warp's lanes touch.
    let accesses = |tensor: &Tensor| {
        let axis = tensor.axis();
        let side_by_side = epilogue.layout.threads.iter().filter(|digit| digit.step[1 - axis] == 0);
        let lanes: u32 = side_by_side.map(|digit| digit.size).product();
        cells / f64::from(lanes * epilogue.layout.run(axis).min(tensor.widest_vector()))
    };
    let is_early =
        |operand| plan.ahead && can_come_ahead(operand, target) || is_row(operand, epilogue, target);
    let loaded = || gemm.epilogue.inputs.iter().filter(|operand| !is_early(operand));
    let is_whole = |tensor: &&Tensor| !tensor.strides.contains(&0);
    let waits = if plan.store == Store::Direct && !plan.defer { 1 } else { epilogue.subtiles.min(WAITS) };
    let waiting = loaded().next().map_or(0.0, |_| LATENCY * f64::from(waits));
    let stored =
        gemm.epilogue.extras.iter().filter(|extra| extra.reduction.is_none()).map(|extra| &extra.tensor);
    let accessing: f64 = loaded().filter(is_whole).chain(stored).map(accesses).sum();
    [cells * (nodes + 3.0 * reductions) / rate + accessing, waiting]
}

/// Roughly how many instructions a node takes for one cell. A special function counts as several.
fn instructions(node: Node, precision: Precision) -> f64 {
    match node {
        Node::Sum
        | Node::Up
        | Node::Scalar { .. }
        | Node::Integer(_)
        | Node::Float(_)
        | Node::Position(_) => 0.0,
        Node::Operand(_) => 0.5,
        Node::Activate(Activation::Relu, _) => 2.0,
        Node::Activate(Activation::Gelu, _) | Node::Unary(Unary::Erf, _) => 24.0,
        Node::Unary(Unary::Sin | Unary::Cos, _) | Node::Binary(Binary::Power, ..) => 50.0,
        Node::Activate(..) if precision == Precision::Coarse => 8.0,
        Node::Activate(..) => 20.0,
        Node::Binary(Binary::Divide, ..) if precision == Precision::Coarse => 2.0,
        Node::Unary(Unary::Exp | Unary::Log | Unary::Sqrt, _) | Node::Binary(Binary::Divide, ..) => 10.0,
        _ => 1.0,
    }
}
