//! How TMA stops where a group along K ends.
//!
//! TMA fills in zeros only past the edges of its map. So the map shows an operand as a batch of overlapping *windows*:
//! number `i` is the stage's worth of stored rows from row `i` on. A whole stage is one window. A group's last stage is
//! a box that hangs over the edge of a window, by the rows that the group lacks. Every window lies within the operand.

use warploom_core::Result;
use warploom_kernel::Value;

use crate::problem::{Gemm, Tensor};

/// Refuses stages of `k_tile` in which the windows of `gemm`'s operands would not reach every group along K.
pub(super) fn check(gemm: &Gemm, k_tile: u32) -> Result<()> {
    let depth = gemm.operands[0].data().size[1];
    require!(
        gemm.k_ends().is_none() || depth >= 2 * u64::from(k_tile),
        "TMA needs two stages of {k_tile} to stop where a group along K ends, but K is {depth}. Use another loader."
    );
    Ok(())
}

/// The windows of `k_tile` stored rows in `operand`, a matrix whose stored rows follow one another along K. Also gives
/// their number.
pub(super) fn windows(operand: &Tensor, k_tile: u32) -> (Tensor, u64) {
    let ([rows, depth], k_tile) = (operand.size, u64::from(k_tile));
    let batch_strides = vec![operand.strides[1]];
    (Tensor { size: [rows, k_tile], batch_strides, ..operand.clone() }, depth - k_tile + 1)
}

/// The window, and the signed row in it, at which a stage of `k_tile` holds the elements of K from `start` up to
/// `end` and otherwise zeros. The zeros come last, unless that would take a window before the first.
pub(super) fn place<'k>(start: Value<'k>, end: Value<'k>, k_tile: u32) -> [Value<'k>; 2] {
    let lacking = (start + k_tile).max(end) - end;
    let row = start.ge(lacking).select(lacking, -lacking);
    [start.ge(lacking).select(start - lacking, start), row]
}
