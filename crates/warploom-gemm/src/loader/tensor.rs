//! The loader that hands whole boxes to the copy engine (TMA), which fills in zeros past the edges.

use warploom_core::{Result, ensure};
use warploom_kernel::{Barrier, Eviction, Swizzle, Target, TensorMap, TensorMapHandle, Type, Value};

use crate::Plan;
use crate::gating::Gating;
use crate::job::Job;
use crate::kernel::Context;
use crate::quantized::{GridLoader, ScaleLoader};
use crate::scheduler::Work;
use crate::tile::{BoxView, Format, gcd, oriented};

/// The lines in one box of a side's tile. The blocks that share the tile each load as many boxes.
pub(crate) fn box_lines(plan: &Plan, format: &Format, side: usize, gating: Option<Gating>) -> Result<u32> {
    let (layout, sharers) = (&format.layout, plan.multicast[1 - side]);
    let mut boxes = layout.lines.div_ceil(TensorMap::MAX_BOX).next_multiple_of(sharers);
    match gating {
        Some(gating) if format.axis == 0 => {
            gating.check_rows(layout.width / format.dtype.bytes(), "Use another tile.")?
        }
        Some(gating) => boxes *= layout.lines / gating.run / gcd(boxes, layout.lines / gating.run),
        None => {}
    }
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

/// Whether a factor that so many clusters read is large and passes through the cache once. Lines that straddle the
/// cache's are read twice.
pub(crate) fn passes_once(job: &Job, side: usize, readers: u64, target: &Target) -> bool {
    let factor = &job.factors[side];
    readers == 1
        && job.ends.is_none()
        && factor.line_alignment() >= 128
        && job.batch_of(factor) == job.batch
        && job.footprint(factor) > f64::from(target.hardware.cache_bytes / 8)
}

pub(crate) struct TensorLoader<'k> {
    side: usize,
    view: BoxView<'k>,
    /// The second weight, if this side has one.
    up: Option<(Gating, BoxView<'k>)>,
    /// What loads the scales of codes, and block scales, with this side.
    grids: Option<GridLoader<'k>>,
    scales: Option<ScaleLoader<'k>>,
    /// The factor's rows, and whether the cache need not keep them.
    size: Value<'k>,
    is_passing: Value<'k>,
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

        let box_lines = design.box_lines[side];
        let view = |tensor| BoxView::new(k, tensor, &job.batch, &format, box_lines, Eviction::Normal);
        Self {
            side,
            view: view(&job.factors[side]),
            up: design
                .gating
                .filter(|gating| gating.side == side)
                .zip(job.up.as_ref())
                .map(|(gating, up)| (gating, view(up))),
            grids: GridLoader::new(context, side),
            scales: ScaleLoader::new(context, side),
            size: k.argument(job.factors[side].size[0] as u32),
            is_passing: k
                .argument(passes_once(job, side, design.grid.tiles[1 - side].into(), k.target()).into())
                .ne(0),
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
        self.grids.iter().for_each(GridLoader::prepare);
        self.scales.iter().for_each(ScaleLoader::prepare);
        self.up.iter().for_each(|(_, up)| up.map.prefetch());
    }

    /// Starts to load the tile at so much K into the slice to a stage, counting its bytes off the barrier.
    pub(crate) fn load(&self, work: &Work<'k>, depth: Value<'k>, stage: Value<'k>, barrier: Barrier<'k>) {
        self.grids.iter().for_each(|grids| grids.load(work, work.start + depth, stage, barrier));
        self.scales.iter().for_each(|scales| scales.load(work, work.start + depth, stage, barrier));
        self.each_box(work, depth, |map, at, offset| {
            map.load(at, self.tile + stage + offset, barrier, self.ranks)
        });
    }

    /// A hint to bring that tile into the cache.
    pub(crate) fn warm(&self, work: &Work<'k>, depth: Value<'k>) {
        self.each_box(work, depth, |map, at, _| map.prefetch_box(at));
    }

    /// Runs the body with each box's map, its coordinates there, and the bytes to it in the tile.
    fn each_box(
        &self,
        work: &Work<'k>,
        depth: Value<'k>,
        body: impl Fn(TensorMapHandle<'k>, &[Value<'k>], Value<'k>),
    ) {
        let depth = self.grids.as_ref().map_or(work.start + depth, |grids| grids.byte(work.start + depth));
        for ([row, column], offset) in self.boxes() {
            let visit = |view: &BoxView<'k>, row: Value<'k>| {
                // Nobody stores the sums of a box that lies past the edge, and any other is faster to load than its zeros.
                let row = work.corner[self.side] + row;
                let at = view.coordinates(&work.batch, [row.lt(self.size).select(row, 0), depth + column]);
                view.hinted(self.is_passing, |map| body(map, &at, offset));
            };
            match &self.up {
                None => visit(&self.view, row),
                Some((gating, up)) => {
                    let (is_up, row) = gating.source(row);
                    row.builder().if_else(is_up, || visit(up, row), || visit(&self.view, row));
                }
            }
        }
    }

    /// The coordinates of each of this block's boxes in the tile, and the bytes to it.
    fn boxes(&self) -> Vec<([Value<'k>; 2], Value<'k>)> {
        let (Format { dtype, axis, layout }, (lines, first)) = (self.format, self.share);
        let mut boxes = Vec::new();
        for panel in 0..layout.panels {
            let along = first.builder().constant(Type::U32, panel * layout.width / dtype.bytes());
            for line in (0..lines).step_by(self.box_lines as usize).map(|line| first + line) {
                boxes.push((oriented(axis, along, line), line * layout.pitch + panel * layout.panel_bytes()));
            }
        }
        boxes
    }
}
