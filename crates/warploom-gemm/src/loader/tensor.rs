//! The loader that hands whole boxes to the copy engine (TMA), which fills in zeros past the edges.

use warploom_core::{Result, ensure};
use warploom_kernel::{Barrier, Eviction, Swizzle, Target, TensorMap, TensorMapHandle, Type, Value};

use crate::design::Design;
use crate::gating::Gating;
use crate::job::Job;
use crate::kernel::Context;
use crate::quantized::{GridLoader, ScaleLoader};
use crate::scheduler::Work;
use crate::tile::{BoxView, Format, gcd, oriented};

/// The lines in one box of a side's tile. The so many blocks that share the tile each load as many boxes.
pub(crate) fn box_lines(sharers: u32, format: &Format, gating: Option<Gating>) -> Result<u32> {
    let layout = &format.layout;
    let mut boxes = layout.rows.div_ceil(TensorMap::MAX_BOX).next_multiple_of(sharers);
    match gating {
        Some(gating) if format.axis == 0 => {
            gating.check_rows(layout.width / format.dtype.bytes(), "Use another tile.")?
        }
        Some(gating) => boxes *= layout.rows / gating.run / gcd(boxes, layout.rows / gating.run),
        None => {}
    }
    let lines = layout.rows / boxes;
    let period = if layout.swizzle == Swizzle::None { 128 } else { layout.alignment() };
    ensure!(
        layout.width.is_multiple_of(16) && layout.width / format.dtype.bytes() <= TensorMap::MAX_BOX,
        Unsupported,
        "TMA writes lines of up to 256 elements in multiples of 16 bytes, not {} bytes. Use another tile.",
        layout.width
    );
    ensure!(
        lines * boxes == layout.rows && (boxes == 1 || (lines * layout.pitch).is_multiple_of(period)),
        Unsupported,
        "{} lines of {} bytes do not make {boxes} equal boxes that start on {period} bytes. Use another tile.",
        layout.rows,
        layout.pitch
    );
    Ok(lines)
}

/// The most blocks, up to four, among which the same kernel can share a side's tile.
pub(crate) fn most_sharers(design: &Design, side: usize) -> u32 {
    let (format, gating) = (&design.formats[side], design.gating.filter(|gating| gating.side == side));
    let divides = |&sharers: &u32| box_lines(sharers, format, gating).is_ok();
    [4, 2].into_iter().filter(|_| design.takes_any_multicast()).find(divides).unwrap_or(1)
}

/// Whether a factor that so many clusters read is large and passes through the cache once. Lines that straddle the
/// cache's are read twice.
pub(crate) fn passes_once(job: &Job, side: usize, readers: u64, target: &Target) -> bool {
    let factor = &job.factors[side];
    readers == 1
        && job.ends.is_none()
        && factor.line_alignment() >= 128
        && job.batch_of(factor) == job.batch
        && job.footprint(factor) > f64::from(target.hardware.l2_bytes / 8)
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
    /// The first line of each box that this block may load, and whether it does.
    boxes: Vec<(Value<'k>, Value<'k>)>,
    /// Whether other blocks share the tile, and the mask of the ranks that do.
    is_shared: Value<'k>,
    ranks: Value<'k>,
}

impl<'k> TensorLoader<'k> {
    pub(crate) fn new(context: &Context<'k>, side: usize) -> Self {
        let Context { k, design, shared, cluster, .. } = *context;
        let (Design { job, plan, .. }, format) = (design, design.formats[side]);
        let gating = design.gating.filter(|gating| gating.side == side);
        let (share, lines) = (format.layout.rows / plan.multicast[1 - side], design.box_lines[side]);
        // A block that shares with nobody has the most boxes.
        let alone = box_lines(1, &format, gating).ok().filter(|_| design.takes_any_multicast());
        let count = alone.map_or(share / lines, |lines| format.layout.rows / lines);
        let (share, step) = (cluster.number(share), cluster.number(lines));
        let nth = |index: u32| {
            let is_own = if index == 0 { k.constant(Type::Bool, true) } else { (step * index).lt(share) };
            (cluster.place(1 - side) * share + step * index, is_own)
        };
        let view = |tensor| BoxView::new(k, tensor, &job.batch, &format, lines, Eviction::Normal);
        Self {
            side,
            view: view(&job.factors[side]),
            up: gating.zip(job.up.as_ref()).map(|(gating, up)| (gating, view(up))),
            grids: GridLoader::new(context, side),
            scales: ScaleLoader::new(context, side),
            size: k.argument(job.factors[side].size[0] as u32),
            is_passing: k
                .argument(passes_once(job, side, design.grid.tiles[1 - side].into(), k.target()).into())
                .ne(0),
            format,
            tile: shared.tiles[side],
            boxes: (0..count).map(nth).collect(),
            is_shared: cluster.span(1 - side).gt(1),
            ranks: cluster.ranks_sharing(side, plan.multicast),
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
        let load = |ranks| {
            self.each_box(work, depth, |map, at, offset| {
                map.load(at, self.tile + stage + offset, barrier, ranks)
            })
        };
        stage.builder().if_else(self.is_shared, || load(Some(self.ranks)), || load(None));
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
        let (k, Format { dtype, axis, layout }) = (depth.builder(), self.format);
        let one_box = |panel: u32, line: Value<'k>, eviction: Eviction| {
            let along = k.constant(Type::U32, panel * layout.width / dtype.bytes());
            let ([row, column], offset) =
                (oriented(axis, along, line), line * layout.pitch + panel * layout.panel_bytes());
            let visit = |view: &BoxView<'k>, row: Value<'k>| {
                // Nobody stores the sums of a box that lies past the edge, and any other is faster to load than its zeros.
                let row = work.corner[self.side] + row;
                let at = view.coordinates(&work.batch, [row.lt(self.size).select(row, 0), depth + column]);
                body(view.map.evicting(eviction), &at, offset);
            };
            match &self.up {
                None => visit(&self.view, row),
                Some((gating, up)) => {
                    let (is_up, row) = gating.source(row);
                    k.if_else(is_up, || visit(up, row), || visit(&self.view, row));
                }
            }
        };
        let all = |eviction| {
            for &(line, is_own) in &self.boxes {
                k.when(is_own, || (0..layout.panels).for_each(|panel| one_box(panel, line, eviction)));
            }
        };
        k.if_else(self.is_passing, || all(Eviction::First), || all(Eviction::Normal));
    }
}
