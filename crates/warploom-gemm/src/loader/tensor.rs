//! The loader that hands whole boxes to the copy engine (TMA), which fills in zeros past the edges.

use warploom_core::{Result, ensure};
use warploom_kernel::{Barrier, Eviction, Swizzle, TensorMap, Type, Value};

use crate::Plan;
use crate::kernel::Context;
use crate::scheduler::Work;
use crate::tile::{BoxView, Format, oriented};

/// The lines in one box of a side's tile. The blocks that share the tile each load as many boxes.
pub(crate) fn box_lines(plan: &Plan, format: &Format, side: usize) -> Result<u32> {
    let (layout, sharers) = (&format.layout, plan.multicast[1 - side]);
    let boxes = layout.lines.div_ceil(TensorMap::MAX_BOX).next_multiple_of(sharers);
    let lines = layout.lines / boxes;
    let period = if layout.swizzle == Swizzle::None { 128 } else { layout.alignment() };
    ensure!(
        layout.width.is_multiple_of(16) && layout.width / format.dtype.bytes() <= TensorMap::MAX_BOX,
        Unsupported,
        "TMA writes lines of up to 256 elements in multiples of 16 bytes, not {} bytes. Use another tile.",
        layout.width
    );
    ensure!(
        lines * boxes == layout.lines && (boxes == 1 || (lines * layout.pitch).is_multiple_of(period)),
        Unsupported,
        "{} lines of {} bytes do not make {boxes} equal boxes that start on {period} bytes. Use another tile.",
        layout.lines,
        layout.pitch
    );
    Ok(lines)
}

pub(crate) struct TensorLoader<'k> {
    side: usize,
    view: BoxView<'k>,
    format: Format,
    /// The tile's address in the first stage.
    tile: Value<'k>,
    box_lines: u32,
    /// The lines that this block loads, and the first of them.
    share: (u32, Value<'k>),
    /// The mask of the ranks that share the tile, if any do.
    ranks: Option<Value<'k>>,
}

impl<'k> TensorLoader<'k> {
    pub(crate) fn new(context: &Context<'k>, side: usize) -> Self {
        let Context { k, design, shared, .. } = *context;
        let (job, format, tile, rank) =
            (&design.job, design.formats[side], shared.tiles[side], context.scheduler.rank());
        let [tall, wide] = design.plan.multicast;
        // Ranks count down M first. Blocks in one row share A, and blocks in one column share B.
        let (sharers, distance) = if side == 0 { (wide, tall) } else { (tall, 1) };
        let place = rank / distance % sharers;
        let pattern: u32 = (0..sharers).map(|sharer| 1 << (sharer * distance)).sum();
        let lines = format.layout.lines / sharers;
        let eviction = if design.streams(side) { Eviction::First } else { Eviction::Normal };
        let box_lines = design.box_lines[side];
        Self {
            side,
            view: BoxView::new(k, &job.factors[side], &job.batch, &format, box_lines, eviction),
            format,
            tile,
            box_lines,
            share: (lines, place * lines),
            ranks: (sharers > 1).then(|| k.constant(Type::U32, pattern) << (rank - place * distance)),
        }
    }

    /// A hint to fetch the tensor map.
    pub(crate) fn prepare(&self) {
        self.view.map.prefetch();
    }

    /// Starts to load the tile at so much K into the slice to a stage, counting its bytes off the barrier.
    pub(crate) fn load(&self, work: &Work<'k>, depth: Value<'k>, stage: Value<'k>, barrier: Barrier<'k>) {
        for (coordinates, offset) in self.boxes(work, depth) {
            self.view.map.load(&coordinates, self.tile + stage + offset, barrier, self.ranks);
        }
    }

    /// The coordinates of each of this block's boxes, and its place in the tile.
    fn boxes(&self, work: &Work<'k>, depth: Value<'k>) -> Vec<(Vec<Value<'k>>, Value<'k>)> {
        let (Format { dtype, axis, layout }, (lines, first)) = (self.format, self.share);
        let corner = [work.corner[self.side], work.start + depth];
        let mut boxes = Vec::new();
        for panel in 0..layout.panels {
            for line in (0..lines).step_by(self.box_lines as usize).map(|line| first + line) {
                let at = oriented(
                    axis,
                    corner[axis] + panel * layout.width / dtype.bytes(),
                    corner[1 - axis] + line,
                );
                boxes.push((
                    self.view.coordinates(&work.batch, at),
                    line * layout.pitch + panel * layout.panel_bytes(),
                ));
            }
        }
        boxes
    }
}
