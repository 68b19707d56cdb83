//! Block scales that TMA brings with each stage. A load from global memory takes longer than a thin tile's stage,
//! and costs a large tile a tenth of its speed.

use warploom_kernel::{SharedLayout, Target, TensorMap, Type, Value};

use super::BOX_ALIGNMENT;
use crate::math::oriented;
use crate::problem::{BLOCK, Operand, SIZE_LIMIT, Tensor};
use crate::tile::{SharedTile, is_mappable};

/// A box starts and ends on a multiple of this many scales along its contiguous axis.
const VECTOR: u32 = 4;

/// One operand's block scales in a stage: a box for each of its parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockScaleTile {
    pub tile: SharedTile,
    /// The operand's rows that share a scale.
    span: u32,
    parts: u32,
    /// The scales' pitch, if their stored rows do not start on 16 bytes. The tensor map then takes all as one row.
    joined: Option<u32>,
    /// The bytes before the first box.
    offset: u32,
}

impl BlockScaleTile {
    /// The boxes, from `offset` on, for a tile of `tile_rows` of `operand`, if tensor maps can describe its scales.
    pub(super) fn new(operand: &Operand, tile_rows: u32, target: &Target, offset: u32) -> Option<Self> {
        let (span, parts, first) =
            (operand.scale_span()?, operand.branches(), operand.parts[0].scales.as_ref()?);
        let (axis, extent) = (first.axis(), tile_rows / parts);
        let joined = (axis == 0 && first.row_alignment() < TensorMap::ALIGNMENT).then_some(first.strides[1]);
        let nests =
            operand.rows.group_ends.is_none() && (extent.is_multiple_of(span) || span.is_multiple_of(extent));
        let count = extent.div_ceil(span) + u32::from(!nests && span > 1);
        let slack = if nests && count.is_multiple_of(VECTOR) && joined.is_none() { 0 } else { VECTOR - 1 };
        let [rows, length] =
            if axis == 0 { [1, (count + slack).next_multiple_of(VECTOR)] } else { [count, VECTOR] };
        let tile = SharedTile { dtype: first.dtype, axis, layout: SharedLayout::padded(rows, 4 * length, 0) };
        let boxes = Self { tile, span, parts, joined: joined.map(u32::try_from).transpose().ok()?, offset };
        let suits = |scales: &Tensor| {
            let mapped = boxes.mapped(scales);
            scales.strides == first.strides && mapped.size[0] < SIZE_LIMIT && is_mappable(&mapped, target)
        };
        let fits = rows.max(length) <= TensorMap::MAX_BOX && operand.rows.scale_gather.is_none();
        (fits && operand.parts.iter().flat_map(|part| &part.scales).all(suits)).then_some(boxes)
    }

    /// One part's `scales` as its tensor map sees them.
    pub(crate) fn mapped(self, scales: &Tensor) -> Tensor {
        let ([rows, blocks], Some(pitch)) = (scales.size, self.joined) else { return scales.clone() };
        let stride = if rows > 1 { scales.strides[0] } else { 1 };
        Tensor { size: [rows + (blocks - 1) * u64::from(pitch), 1], strides: [stride, 0], ..scales.clone() }
    }

    /// The bytes from the start of a stage's scales to the box of `part`.
    pub(crate) fn offset(self, part: u32) -> u32 {
        self.offset + part * self.tile.layout.bytes().next_multiple_of(BOX_ALIGNMENT)
    }

    pub(super) fn bytes(self) -> u32 {
        self.offset(self.parts) - self.offset
    }

    pub(super) fn tma_bytes(self) -> u32 {
        self.parts * self.tile.layout.bytes()
    }

    /// For the tile that starts at `row` and at element `depth` of K: the tensor map's coordinates of its box, and the
    /// bytes from the start of that box to its first scale.
    pub(crate) fn corner<'k>(self, row: Value<'k>, depth: Value<'k>) -> ([Value<'k>; 2], Value<'k>) {
        let (k, axis, [row, block]) = (row.builder(), self.tile.axis, [row / self.span, depth / BLOCK]);
        let at = self.joined.map_or([row, block], |pitch| {
            [row + block * k.argument(pitch).named("scale_pitch"), k.constant(Type::U32, 0)]
        });
        (oriented(axis, at[axis] / VECTOR * VECTOR, at[1 - axis]), at[axis] % VECTOR * 4)
    }

    /// The bytes to add to those of [`Self::corner`] for the scale of `row` of `part`, in a tile from row `first` on.
    pub(crate) fn place<'k>(self, part: u32, first: Value<'k>, row: Value<'k>) -> Value<'k> {
        let pitch = if self.tile.axis == 0 { 4 } else { self.tile.layout.pitch };
        (row / self.span - first / self.span) * pitch + self.offset(part)
    }
}
