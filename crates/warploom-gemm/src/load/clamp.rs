//! Loads that clamp their row to the matrix's last, and so need no predicates.
//!
//! A mask costs a comparison and the zeroing of its registers, in every step. But rows past an edge only reach
//! accumulators that are never stored, so they may as well repeat the last row. Each vector then lies at a fixed 32-bit
//! offset from the tile's corner, whose address all threads share, and a step computes no address but that one.

use warploom_kernel::{Type, Value};

use crate::plan::Plan;
use crate::problem::Gemm;
use crate::tile::{View, Window};

/// How one operand's loads repeat its last row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clamp {
    /// The rows in one vector.
    rows: u32,
    /// Whether a step may reach past the end of K, from where on it must load zeros.
    masks_k: bool,
}

impl Clamp {
    /// The clamp for the operand on `side` of `gemm` under `plan`, unless offsets within its tile could leave 32 bits.
    pub(super) fn new(gemm: &Gemm, plan: &Plan, side: usize) -> Option<Self> {
        let (data, extent) = (gemm.operands[side].data(), gemm.stored_extent(plan.tile, side));
        let span = |axis: usize| u32::try_from(data.strides[axis]).ok()?.checked_mul(extent[axis]);
        span(0)?.checked_add(span(1)?)?.checked_mul(data.dtype.bytes())?;
        // The number of slices is an argument, so no kernel can count on where they end.
        let is_cut = plan.slices() > 1 || gemm.k_ends().is_some();
        let masks_k = is_cut || data.size[1] < gemm.k_steps(plan) * u64::from(extent[1]);
        let rows = if data.axis() == 0 { plan.vector.0[side] } else { 1 };
        (data.size[0] > 0).then_some(Self { rows, masks_k })
    }

    /// The window at the vector in `row` and `along` elements past `column`, in the tile of `view` at `corner`. The
    /// corner's row must be inside the edge.
    pub(super) fn window<'k>(
        self,
        view: &View<'k>,
        corner: Window<'k>,
        [row, column]: [Value<'k>; 2],
        along: u32,
    ) -> Window<'k> {
        let (strides, all) =
            (view.strides.map(|it| it.to(Type::U32)), row.builder().constant(Type::I32, i32::MAX));
        // Vectors of one stored row share their offset, and differ in the instruction's constant.
        let constant = if strides[1].as_constant().is_some() { along } else { 0 };
        let last = (corner.room[0] - self.rows).to(Type::U32);
        let offset = row.min(last) * strides[0] + (column + (along - constant)) * strides[1];
        let left = if self.masks_k { corner.room[1] - column.to(Type::I32) - along } else { all };
        corner.at(corner.address([0, constant]) + offset.to(Type::I64), [all, left])
    }
}
