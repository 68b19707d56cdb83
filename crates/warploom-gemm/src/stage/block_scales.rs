//! Block scales that TMA brings with each stage. A load from global memory takes longer than a thin tile's stage,
//! and costs a large tile a tenth of its speed.

use warploom_core::OperandId;
use warploom_kernel::{SharedLayout, Target, TensorMap, Type, Value};

use super::BOX_ALIGNMENT;
use crate::math::oriented;
use crate::problem::{BLOCK, Operand, SIZE_LIMIT, Tensor};
use crate::tile::{SharedTile, is_mappable};

/// A box starts and ends on a multiple of this many scales along its contiguous axis.
const VECTOR: u32 = 4;
/// The most boxes that one part's scales are worth.
const MOST_BOXES: u32 = 4;

/// One operand's block scales in a stage: some boxes for each of its parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockScaleTile {
    /// One box.
    pub tile: SharedTile,
    form: Form,
    /// The operand's rows that share a scale.
    span: u32,
    parts: u32,
    /// The boxes of one part.
    boxes: u32,
    /// Whether the scales of each even row and the next can be read as one, wherever the tile lies.
    pub in_pairs: bool,
    /// The bytes before the first box.
    offset: u32,
}

/// How a tensor map sees the scales. One that takes all their stored rows as a single row serves any `pitch`.
#[derive(Clone, Copy, Debug)]
enum Form {
    /// They lie along the operand's rows, and are one row to the map. A tile's boxes follow each other in it.
    AlongRows { pitch: u32 },
    /// They lie along K, in rows that start on 16 bytes. One box has a vector of each.
    AlongK,
    /// They lie along K, in other rows of `blocks`, and are one row to the map. Each has a box of two vectors.
    MisalignedAlongK { pitch: u32, blocks: u32 },
}

impl BlockScaleTile {
    /// The boxes, from `offset` on, for a tile of `tile_rows` of `operand`, if tensor maps can describe its scales.
    pub(crate) fn new(operand: &Operand, tile_rows: u32, target: &Target, offset: u32) -> Option<Self> {
        let (span, parts, first) =
            (operand.scale_span()?, operand.branches(), operand.parts[0].scales.as_ref()?);
        let (axis, extent) = (first.axis(), tile_rows / parts);
        let nests =
            operand.rows.group_ends.is_none() && (extent.is_multiple_of(span) || span.is_multiple_of(extent));
        let count = extent.div_ceil(span) + u32::from(!nests && span > 1);
        let pitch = u32::try_from(first.strides[1 - axis]).ok()?;
        let (form, boxes, [rows, length]) = if axis == 0 {
            let length = (count + VECTOR - 1).next_multiple_of(VECTOR);
            let boxes = length.div_ceil(TensorMap::MAX_BOX);
            let unit = if boxes > 1 { BOX_ALIGNMENT / 4 } else { VECTOR };
            (Form::AlongRows { pitch }, boxes, [1, length.div_ceil(boxes).next_multiple_of(unit)])
        } else if first.row_alignment() >= TensorMap::ALIGNMENT {
            (Form::AlongK, 1, [count, VECTOR])
        } else {
            (Form::MisalignedAlongK { pitch, blocks: first.size[1] as u32 }, count, [1, 2 * VECTOR])
        };
        let tile = SharedTile { dtype: first.dtype, axis, layout: SharedLayout::padded(rows, 4 * length, 0) };
        // The pitch of A's scales is likely to be M, on which no kernel depends.
        let in_pairs = operand.id == OperandId::B && span == 1 && axis == 0 && pitch.is_multiple_of(2);
        let staged = Self { tile, form, span, parts, boxes, in_pairs, offset };
        let suits = |scales: &Tensor| {
            let mapped = staged.mapped(scales);
            scales.strides == first.strides && mapped.size[axis] < SIZE_LIMIT && is_mappable(&mapped, target)
        };
        let fits = rows <= TensorMap::MAX_BOX && boxes <= MOST_BOXES && operand.rows.scale_gather.is_none();
        (fits && operand.parts.iter().flat_map(|part| &part.scales).all(suits)).then_some(staged)
    }

    /// One part's `scales` as its tensor map sees them.
    pub(crate) fn mapped(self, scales: &Tensor) -> Tensor {
        let (Form::AlongRows { pitch } | Form::MisalignedAlongK { pitch, .. }) = self.form else {
            return scales.clone();
        };
        let axis = self.tile.axis;
        let (length, rows) = (scales.size[axis], scales.size[1 - axis]);
        let size = oriented(axis, length + (rows - 1) * u64::from(pitch), 1);
        Tensor {
            size,
            strides: oriented(axis, if length > 1 { scales.strides[axis] } else { 1 }, 0),
            ..scales.clone()
        }
    }

    /// The bytes from one box to the next.
    fn box_pitch(self) -> u32 {
        self.tile.layout.bytes().next_multiple_of(BOX_ALIGNMENT)
    }

    /// The bytes from the start of a stage's scales to box number `index` of `part`.
    pub(crate) fn offset(self, part: u32, index: u32) -> u32 {
        self.offset + (part * self.boxes + index) * self.box_pitch()
    }

    pub(super) fn bytes(self) -> u32 {
        self.parts * self.boxes * self.box_pitch()
    }

    pub(super) fn tma_bytes(self) -> u32 {
        self.parts * self.boxes * self.tile.layout.bytes()
    }

    /// For the tile that starts at `row` and at element `depth` of K: the tensor map's coordinates of each of a part's
    /// boxes, and the bytes to add to each [`place`](Self::place).
    pub(crate) fn corners<'k>(self, row: Value<'k>, depth: Value<'k>) -> (Vec<[Value<'k>; 2]>, Value<'k>) {
        let (k, row, block) = (row.builder(), row / self.span, depth / BLOCK);
        let (zero, whole) = (k.constant(Type::U32, 0), |at: Value<'k>| at / VECTOR * VECTOR);
        match self.form {
            Form::AlongRows { pitch } => {
                let at = row + block * k.argument(pitch).named("scale_pitch");
                let corner = |index: u32| [whole(at) + index * (self.tile.layout.width / 4), zero];
                ((0..self.boxes).map(corner).collect(), at % VECTOR * 4)
            }
            Form::AlongK => (vec![[row, whole(block)]], block % VECTOR * 4),
            Form::MisalignedAlongK { pitch, blocks } => {
                // A slice of K may run past the last block, where another row's NaN must not meet its zeros.
                let exists = block.lt(k.argument(blocks).named("scale_blocks"));
                let pitch = k.argument(pitch).named("scale_pitch");
                let corner = |index: u32| {
                    [zero, exists.select(whole((row + index) * pitch) + whole(block), SIZE_LIMIT as u32)]
                };
                ((0..self.boxes).map(corner).collect(), block % VECTOR * 4)
            }
        }
    }

    /// The bytes from the start of a stage's scales to that of `row` of `part`, in a tile from row `first` on.
    pub(crate) fn place<'k>(self, part: u32, first: Value<'k>, row: Value<'k>) -> Value<'k> {
        let further = row / self.span - first / self.span;
        let within = match self.form {
            Form::AlongRows { .. } => further * 4,
            Form::AlongK => further * self.tile.layout.pitch,
            Form::MisalignedAlongK { pitch, .. } => {
                let start = row / self.span * row.builder().argument(pitch).named("scale_pitch");
                further * self.box_pitch() + start % VECTOR * 4
            }
        };
        within + self.offset(part, 0)
    }
}
