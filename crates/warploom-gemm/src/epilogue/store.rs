//! Stores: from a subtile's rounded elements to the output, as a few tasks that may be run one at a time.

use warploom_core::DType;
use warploom_kernel::{Builder, Eviction, Type, Value};

use super::ranged::Ranged;
use super::shifted::Shifted;
use super::{EpilogueSpec, Expression, Scattered};
use crate::plan::Store;
use crate::problem::Gemm;
use crate::schedule::OutputTile;
use crate::tile::{BoxView, Cells, Element, SharedTile, View};

pub(super) struct OutputStore<'k> {
    dtype: DType,
    way: Way<'k>,
}

enum Way<'k> {
    /// Each lane writes its own cells, masked by a predicate.
    Lanes(View<'k>),
    Ranged(Ranged<'k>),
    Tma(TmaStore<'k>),
    Shifted(Shifted<'k>),
    Scattered(Scattered<'k>),
}

impl<'k> OutputStore<'k> {
    /// The store for the results of `expression`, in a warp whose own shared memory is at `staging`.
    pub(super) fn new(spec: &'k EpilogueSpec, expression: &Expression<'k>, staging: Value<'k>) -> Self {
        let (k, gemm, output) = (expression.k, expression.gemm, &expression.gemm.output);
        let way = match (Scattered::new(expression), spec.store, spec.rounded) {
            (Some(scattered), ..) => Way::Scattered(scattered),
            (_, Store::Tma, Some(tile)) => Way::Tma(TmaStore::new(spec, gemm, tile, staging)),
            (.., Some(tile)) => Way::Shifted(Shifted::new(View::new(k, output), tile, staging, spec.extent)),
            _ => Ranged::new(k, output, spec.tile)
                .map_or_else(|| Way::Lanes(View::new(k, output)), Way::Ranged),
        };
        Self { dtype: output.dtype, way }
    }

    /// The number of tasks that store one subtile.
    pub(super) fn tasks(&self) -> u32 {
        if let Way::Shifted(shifted) = &self.way { shifted.tasks() } else { 1 }
    }

    /// Stores `words` at `cells` of `tile`. `number` counts the subtiles that this warp has stored of it before.
    pub(super) fn all(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>, words: &[Value<'k>]) {
        (0..self.tasks()).for_each(|task| self.run(number, task, tile, cells, words));
    }

    /// Runs one `task` of [`Self::all`]. Subtiles and tasks must come in order.
    pub(super) fn run(
        &self,
        number: u32,
        task: u32,
        tile: &OutputTile<'k>,
        cells: &Cells<'k>,
        words: &[Value<'k>],
    ) {
        let elements = Element::split(self.dtype, words, cells.offsets.len());
        match &self.way {
            Way::Lanes(view) => view.store(tile.window(view), cells, &elements),
            Way::Ranged(ranged) => ranged.store(tile, cells, &elements),
            Way::Tma(tma) => tma.store(number, tile, cells, &elements),
            Way::Shifted(shifted) => shifted.run(task, tile, cells, &elements),
            Way::Scattered(scattered) => scattered.store(tile, cells, &elements),
        }
    }

    /// Waits until the stores have finished with shared memory.
    pub(super) fn drain(&self) {
        if let Way::Tma(tma) = &self.way {
            tma.k.wait_stores(0);
        }
    }
}

/// Each warp stages a box and hands it to TMA, so no warp waits for another.
struct TmaStore<'k> {
    k: &'k Builder,
    spec: &'k EpilogueSpec,
    view: BoxView<'k>,
    staged: SharedTile,
    staging: Value<'k>,
    /// Whether the output is most of the traffic and cannot stay in L2, so should not drive the operands out.
    evicts_first: Value<'k>,
    /// For the lanes to write a box that reaches past its group, where TMA would not stop.
    lanes: Option<View<'k>>,
}

impl<'k> TmaStore<'k> {
    fn new(spec: &'k EpilogueSpec, gemm: &Gemm, staged: SharedTile, staging: Value<'k>) -> Self {
        let (k, output) = (staging.builder(), &gemm.output);
        let view = BoxView::new(k, output, &gemm.batch, &staged, staged.layout.rows);
        k.when(k.thread().eq(0), || view.map.prefetch());
        let is_large = gemm.is_shallow() && gemm.footprint(output) > k.target().hardware.l2_bytes.into();
        let evicts_first = k.argument(is_large.into()).named("out_evicts_first").ne(0);
        let lanes = gemm.grouped_axis().map(|_| View::new(k, output));
        Self { k, spec, view, staged, staging, evicts_first, lanes }
    }

    fn store(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let Self { k, spec, .. } = *self;
        let buffer = self.staging + number % spec.buffers * spec.buffer_bytes();
        if spec.persistent || number >= spec.buffers {
            // TMA may still be reading this buffer, and if the last tile ended on it, has only just begun.
            let alternates = number > 0 || !spec.is_reduced && spec.subtiles.is_multiple_of(spec.buffers);
            k.wait_stores(if alternates { spec.buffers - 1 } else { 0 });
            k.warp_barrier();
        }
        let in_box = Cells { corner: [k.constant(Type::U32, 0); 2], ..cells.clone() };
        self.staged.write(buffer, &in_box, elements);
        k.fence_proxy();
        k.warp_barrier();
        let at = [0, 1].map(|axis| tile.corner[axis] + cells.corner[axis]);
        let is_inside = |(axis, end): (usize, _)| (at[axis] + spec.extent[axis]).le(end);
        let is_whole = tile.end.map_or(k.constant(Type::Bool, true), is_inside);
        k.when(k.elect(), || {
            let coordinates = self.view.coordinates(&tile.batch, at);
            let store = |eviction| self.view.map.evicting(eviction).store(&coordinates, buffer);
            k.when(is_whole, || {
                k.if_else(self.evicts_first, || store(Eviction::First), || store(Eviction::Normal))
            });
            k.commit_stores();
        });
        if let Some(view) = &self.lanes {
            k.when(!is_whole, || view.store(tile.window(view), cells, elements));
        }
    }
}
