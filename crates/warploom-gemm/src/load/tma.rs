//! The loader that hands whole boxes to TMA, which fills in zeros past the edges.

use warploom_core::Result;
use warploom_kernel::{Barrier, Eviction, Swizzle, Target, TensorMap, TensorMapHandle, Type, Value};

use super::scales::ScaleLoader;
use super::windows;
use crate::math::{gcd, oriented};
use crate::problem::{Format, Gemm, Tensor, Term};
use crate::schedule::{OutputTile, Scheduler, Work};
use crate::stage::{StageLayout, Stages};
use crate::tile::{BoxView, SharedTile};

/// The stored rows in one box of the tile on `side`, if `sharers` blocks each load an equal number of its boxes.
pub(super) fn box_rows(stages: &StageLayout, side: usize, sharers: u32) -> Result<u32> {
    let (SharedTile { dtype, axis, layout }, interleaving) = (stages.tiles[side], stages.interleavings[side]);
    let mut boxes = layout.rows.div_ceil(TensorMap::MAX_BOX).next_multiple_of(sharers);
    if axis == 0 {
        interleaving.check_rows(layout.width / dtype.bytes(), "Use another tile.")?;
    } else if interleaving.parts > 1 {
        boxes *= layout.rows / interleaving.run / gcd(boxes, layout.rows / interleaving.run);
    }
    let rows = layout.rows / boxes;
    let period = if layout.swizzle == Swizzle::None { 128 } else { layout.alignment() };
    require!(
        layout.width.is_multiple_of(16) && layout.width / dtype.bytes() <= TensorMap::MAX_BOX,
        "TMA writes rows of up to 256 elements in multiples of 16 bytes, not {} bytes. Use another tile.",
        layout.width
    );
    require!(
        rows * boxes == layout.rows && (boxes == 1 || (rows * layout.pitch).is_multiple_of(period)),
        "{} rows of {} bytes do not make {boxes} equal boxes that start on {period} bytes. Use another tile.",
        layout.rows,
        layout.pitch
    );
    Ok(rows)
}

/// The most blocks, up to four, among which a multicast can divide the loading of the tile on `side`.
pub(crate) fn most_sharers(stages: &StageLayout, side: usize) -> u32 {
    [4, 2].into_iter().find(|&sharers| box_rows(stages, side, sharers).is_ok()).unwrap_or(1)
}

/// Whether the operand on `side` is large and passes through L2 once, if only one cluster reads each of its tiles.
/// Stored rows that straddle L2 lines are read twice.
pub(crate) fn is_streamed(gemm: &Gemm, side: usize, target: &Target) -> bool {
    let data = gemm.operands[side].data();
    gemm.grouped_axis() != Some(side)
        && data.row_alignment() >= 128
        && gemm.batch_of(data) == gemm.batch
        && gemm.footprint(data) > f64::from(target.hardware.l2_bytes / 8)
}

/// Loads one operand's tiles.
pub(super) struct TmaLoader<'k> {
    side: usize,
    stages: Stages<'k>,
    /// One for each part of the operand.
    views: Vec<BoxView<'k>>,
    /// For each further term of a sum, where it starts along K, and its views.
    terms: Vec<(Value<'k>, Vec<BoxView<'k>>)>,
    scales: Option<ScaleLoader<'k>>,
    format: Format,
    /// The operand's rows, and the cache policy with which they are loaded.
    size: Value<'k>,
    policy: Value<'k>,
    /// The first stored row of each box that this block may load, and whether it does.
    boxes: Vec<(Value<'k>, Value<'k>)>,
    /// Whether other blocks share the tile, and the mask of the ranks that do.
    is_shared: Value<'k>,
    ranks: Value<'k>,
}

impl<'k> TmaLoader<'k> {
    /// The loader of the operand on `side`, in boxes of `rows` stored rows.
    pub(super) fn new(
        gemm: &Gemm,
        scheduler: &Scheduler<'k>,
        stages: Stages<'k>,
        side: usize,
        rows: u32,
    ) -> Self {
        let (k, operand, cluster) = (stages.tiles[0].builder(), &gemm.operands[side], scheduler.cluster);
        let tile = &stages.layout.tiles[side];
        let share = tile.layout.rows / cluster.spec.multicast[1 - side];
        // A block that shares with nobody has the most boxes.
        let alone = box_rows(stages.layout, side, 1).ok().filter(|_| cluster.spec.is_dynamic);
        let count = alone.map_or(share / rows, |rows| tile.layout.rows / rows);
        let of = |what| format!("{}_{what}", operand.data().name);
        let (share, step) =
            (cluster.number(share).named(of("share")), cluster.number(rows).named(of("box_rows")));
        let nth = |index: u32| {
            let is_own = if index == 0 { k.constant(Type::Bool, true) } else { (step * index).lt(share) };
            (cluster.place(1 - side) * share + step * index, is_own)
        };
        let view = |data: &Tensor| {
            if gemm.k_ends().is_none() {
                return BoxView::new(k, data, &gemm.batch, tile, rows);
            }
            let (windows, count) = windows::windows(data, stages.layout.k_tile);
            BoxView::new(k, &windows, &[count], tile, rows)
        };
        let term = |Term { parts, start }: &Term| {
            (k.argument(*start as u32).named(of("term_start")), parts.iter().map(view).collect())
        };
        let is_read_once = scheduler.spec.tiles[1 - side] == 1 && is_streamed(gemm, side, k.target());
        let eviction = match gemm.kept(k.target()) {
            _ if is_read_once => Eviction::First,
            Some(kept) if kept.side == side => Eviction::Last,
            _ => Eviction::Normal,
        };
        Self {
            side,
            stages,
            views: operand.parts.iter().map(|part| view(&part.data)).collect(),
            terms: operand.terms.iter().map(term).collect(),
            scales: ScaleLoader::new(gemm, stages, side),
            format: operand.format,
            size: k.argument(operand.data().size[0] as u32).named(of("size0")),
            policy: k.cache_policy(eviction, of("eviction")),
            boxes: (0..count).map(nth).collect(),
            is_shared: cluster.span(1 - side).gt(1),
            ranks: cluster.ranks_sharing(side),
        }
    }

    /// Hints that the tensor maps will be needed, in the order in which they will.
    pub(super) fn prefetch_maps(&self) {
        self.views[0].map.prefetch();
        self.scales.iter().for_each(ScaleLoader::prefetch_maps);
        let further = self.terms.iter().flat_map(|(_, views)| views);
        self.views[1..].iter().chain(further).for_each(|view| view.map.prefetch());
    }

    /// Starts to load the tile for `step` of `work` to `stage`. Its bytes complete on the mbarrier `full`.
    pub(super) fn load(&self, work: &Work<'k>, step: Value<'k>, stage: Value<'k>, full: Barrier<'k>) {
        let (depth, tile) = (step * self.stages.layout.k_tile, self.stages.tiles[self.side]);
        self.scales.iter().for_each(|scales| scales.load(&work.tile, work.k_start + depth, stage, full));
        let load = |ranks| {
            self.each_box(work, depth, |map, at, offset| map.load(at, tile + stage + offset, full, ranks))
        };
        stage.builder().if_else(self.is_shared, || load(Some(self.ranks)), || load(None));
    }

    /// Hints that the tile for `step` of `work` should be brought into L2.
    pub(super) fn prefetch(&self, work: &Work<'k>, step: Value<'k>) {
        let depth = step * self.stages.layout.k_tile;
        self.scales.iter().for_each(|scales| scales.prefetch(&work.tile, work.k_start + depth));
        self.each_box(work, depth, |map, at, _| map.prefetch_box(at));
    }

    /// Runs `body` for each box of the tile `depth` elements into the K range of `work`: with its tensor map, its
    /// coordinates there, and its offset in the tile.
    fn each_box(
        &self,
        work: &Work<'k>,
        depth: Value<'k>,
        body: impl Fn(TensorMapHandle<'k>, &[Value<'k>], Value<'k>),
    ) {
        let depth = self.format.stored(work.k_start + depth);
        if let Some(end) = work.k_end {
            let [window, depth] = windows::place(depth, end, self.stages.layout.k_tile);
            let tile = OutputTile { batch: vec![window], ..work.tile };
            return self.each_box_of(&self.views, &tile, depth, body);
        }
        self.in_term(&self.terms, depth, &|views, depth| self.each_box_of(views, &work.tile, depth, &body));
    }

    /// Runs `body` with the views of the term that holds `depth`, the first or one of `terms`, and the depth in that term.
    fn in_term(
        &self,
        terms: &[(Value<'k>, Vec<BoxView<'k>>)],
        depth: Value<'k>,
        body: &dyn Fn(&[BoxView<'k>], Value<'k>),
    ) {
        let Some(((start, views), earlier)) = terms.split_last() else { return body(&self.views, depth) };
        let (in_last, in_earlier) = (|| body(views, depth - *start), || self.in_term(earlier, depth, body));
        depth.builder().if_else(depth.ge(*start), in_last, in_earlier);
    }

    /// [`Self::each_box`] for `tile` in the term with these `views`, `depth` stored elements into it.
    fn each_box_of(
        &self,
        views: &[BoxView<'k>],
        tile: &OutputTile<'k>,
        depth: Value<'k>,
        body: impl Fn(TensorMapHandle<'k>, &[Value<'k>], Value<'k>),
    ) {
        let k = depth.builder();
        let SharedTile { dtype, axis, layout } = self.stages.layout.tiles[self.side];
        let one_box = |panel: u32, first: Value<'k>| {
            let [row, column] =
                oriented(axis, k.constant(Type::U32, panel * layout.width / dtype.bytes()), first);
            let offset = first * layout.pitch + panel * layout.panel_bytes();
            let (part, row) = self.stages.layout.interleavings[self.side].source(row);
            part.branch(views, &|view| {
                // The results of a box past the edge are never stored, and any other box loads faster than zeros.
                let row = tile.corner[self.side] + row;
                let at = view.coordinates(&tile.batch, [row.lt(self.size).select(row, 0), depth + column]);
                body(view.map.evicting(self.policy), &at, offset);
            });
        };
        for &(first, is_own) in &self.boxes {
            k.when(is_own, || (0..layout.panels).for_each(|panel| one_box(panel, first)));
        }
    }
}
