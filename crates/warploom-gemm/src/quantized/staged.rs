//! Block scales that the copy engine brings with each stage. A load from global memory takes longer than a thin
//! tile's stage, and costs a large tile a tenth of its speed.

use warploom_kernel::{Barrier, Eviction, SharedLayout, Target, TensorMap, Type, Value};

use super::{BLOCK, BOX_ALIGNMENT, Scaling};
use crate::Plan;
use crate::job::{Job, SIZE_LIMIT, Tensor};
use crate::kernel::Context;
use crate::resources::Shared;
use crate::scheduler::Work;
use crate::tile::{BoxView, Format, check_mappable, oriented};

/// A box starts and ends on a multiple of so many scales along its lines.
const VECTOR: u32 = 4;

/// The box of one side's scales, for each of its weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaleTile {
    format: Format,
    span: u32,
    weights: u32,
    /// If its lines do not start on 16 bytes, their pitch. The map then takes them all as one line.
    joined: Option<u32>,
    /// The bytes before the first box.
    offset: u32,
}

impl ScaleTile {
    /// Those of both sides, as far as tensor maps describe their scales.
    pub(super) fn of(job: &Job, scaling: &Scaling, plan: &Plan, target: &Target) -> [Option<Self>; 2] {
        let first = Self::new(job, scaling, plan, target, 0, 0);
        [first, Self::new(job, scaling, plan, target, 1, first.map_or(0, Self::bytes))]
    }

    fn new(
        job: &Job,
        scaling: &Scaling,
        plan: &Plan,
        target: &Target,
        side: usize,
        offset: u32,
    ) -> Option<Self> {
        let callers = side ^ usize::from(job.swapped);
        let (tensors, span, weights) = (&scaling.scales[callers], scaling.spans[callers], job.halves(side));
        let (axis, extent, is_aligned) =
            (tensors[0].axis(), plan.tile[side] / weights, job.grouped_axis() != Some(side));
        let joined = (axis == 0 && tensors[0].line_alignment() < TensorMap::ALIGNMENT)
            .then_some(tensors[0].strides[1]);
        let nests = is_aligned && (extent.is_multiple_of(span) || span.is_multiple_of(extent));
        let rows = extent.div_ceil(span) + u32::from(!nests && span > 1);
        let slack = if nests && rows.is_multiple_of(VECTOR) && joined.is_none() { 0 } else { VECTOR - 1 };
        let [lines, length] =
            if axis == 0 { [1, (rows + slack).next_multiple_of(VECTOR)] } else { [rows, VECTOR] };
        let format =
            Format { dtype: tensors[0].dtype, axis, layout: SharedLayout::padded(lines, 4 * length, 0) };
        let tile =
            Self { format, span, weights, joined: joined.map(u32::try_from).transpose().ok()?, offset };
        let is_mappable = |tensor: &Tensor| {
            let mapped = tile.mapped(tensor);
            tensor.strides == tensors[0].strides
                && mapped.size[0] < SIZE_LIMIT
                && check_mappable("", &mapped, target, "").is_ok()
        };
        let is_gathered = callers == 0 && scaling.gathered.is_some();
        (tensors.iter().all(is_mappable) && !is_gathered && lines.max(length) <= TensorMap::MAX_BOX)
            .then_some(tile)
    }

    /// One weight's scales as its map has them.
    fn mapped(self, tensor: &Tensor) -> Tensor {
        let ([rows, blocks], Some(pitch)) = (tensor.size, self.joined) else { return tensor.clone() };
        let stride = if rows > 1 { tensor.strides[0] } else { 1 };
        Tensor { size: [rows + (blocks - 1) * u64::from(pitch), 1], strides: [stride, 0], ..tensor.clone() }
    }

    fn pitch(self) -> u32 {
        self.format.layout.bytes().next_multiple_of(BOX_ALIGNMENT)
    }

    /// The room that its boxes take, and the bytes that are copied to it.
    pub(super) fn bytes(self) -> u32 {
        self.weights * self.pitch()
    }

    pub(super) fn copied_bytes(self) -> u32 {
        self.weights * self.format.layout.bytes()
    }

    /// The map's coordinates of the first scale of a tile that starts at that row and so much K.
    fn first<'k>(self, row: Value<'k>, depth: Value<'k>) -> [Value<'k>; 2] {
        let (k, [row, block]) = (row.builder(), [row / self.span, depth / BLOCK]);
        self.joined.map_or([row, block], |pitch| [row + block * k.argument(pitch), k.constant(Type::U32, 0)])
    }

    /// Those of its box, and the bytes from there to that scale.
    pub(super) fn corner<'k>(self, row: Value<'k>, depth: Value<'k>) -> ([Value<'k>; 2], Value<'k>) {
        let (at, axis) = (self.first(row, depth), self.format.axis);
        (oriented(axis, at[axis] / VECTOR * VECTOR, at[1 - axis]), at[axis] % VECTOR * 4)
    }

    /// The further bytes to the scale of one weight's row, in a tile that starts at `first`.
    pub(super) fn place<'k>(self, weight: u32, first: Value<'k>, row: Value<'k>) -> Value<'k> {
        let pitch = if self.format.axis == 0 { 4 } else { self.format.layout.pitch };
        (row / self.span - first / self.span) * pitch + (self.offset + weight * self.pitch())
    }
}

/// Loads the scales of both sides. It goes with the caller's A, which is never loaded early.
pub(crate) struct ScaleLoader<'k> {
    /// Each box's side, tile, weight and map.
    boxes: Vec<(usize, ScaleTile, u32, BoxView<'k>)>,
    shared: Shared<'k>,
}

impl<'k> ScaleLoader<'k> {
    pub(crate) fn new(context: &Context<'k>, side: usize) -> Option<Self> {
        let Context { k, design, shared, .. } = *context;
        let (job, mut boxes) = (&design.job, Vec::new());
        let scaling = job.quantized.scaling.as_ref().filter(|_| side == usize::from(job.swapped))?;
        for (side, tile) in (0..2).filter_map(|side| Some((side, design.scale_tiles[side]?))) {
            for (tensor, weight) in scaling.scales[side ^ usize::from(job.swapped)].iter().zip(0..) {
                let view = BoxView::new(
                    k,
                    &tile.mapped(tensor),
                    &job.batch,
                    &tile.format,
                    tile.format.layout.rows,
                    Eviction::Normal,
                );
                boxes.push((side, tile, weight, view));
            }
        }
        Some(Self { boxes, shared })
    }

    /// A hint to fetch the tensor maps.
    pub(crate) fn prepare(&self) {
        self.boxes.iter().for_each(|(.., view)| view.map.prefetch());
    }

    /// Starts to load those of the tile at so much K to a stage, counting their bytes off the barrier.
    pub(crate) fn load(&self, work: &Work<'k>, depth: Value<'k>, stage: Value<'k>, barrier: Barrier<'k>) {
        for (side, tile, weight, view) in &self.boxes {
            let at = view.coordinates(&work.batch, tile.corner(work.corner[*side], depth).0);
            view.map.load(
                &at,
                self.shared.scales(stage) + (tile.offset + weight * tile.pitch()),
                barrier,
                None,
            );
        }
    }
}
