//! The store in which each warp stages a box and hands it to TMA, so that no warp waits for another.

use warploom_kernel::{Builder, Type, Value};

use super::EpilogueSpec;
use super::slots::Staging;
use crate::problem::{Gemm, Tensor};
use crate::schedule::OutputTile;
use crate::tile::{BoxView, Cells, Element, SharedTile, View};

pub(super) struct TmaStore<'k> {
    k: &'k Builder,
    spec: &'k EpilogueSpec,
    view: BoxView<'k>,
    staged: SharedTile,
    staging: Staging<'k>,
    /// This output's index among those that pass through the slots.
    index: u32,
    /// For the lanes to write a box that reaches past its group, where TMA would not stop.
    lanes: Option<View<'k>>,
}

impl<'k> TmaStore<'k> {
    /// The store to `output`, which is number `index` of those that are `staged` in the slots of `staging`.
    pub(super) fn new(
        spec: &'k EpilogueSpec,
        gemm: &Gemm,
        (index, output): (u32, &Tensor),
        staged: SharedTile,
        staging: Staging<'k>,
    ) -> Self {
        let k = staging.address.builder();
        let view = BoxView::new(k, output, &gemm.batch, &staged, staged.layout.rows);
        k.when(k.thread().eq(0), || view.map.prefetch());

        let lanes = gemm.grouped_axis().map(|_| View::new(k, output));
        Self { k, spec, view, staged, staging, index, lanes }
    }

    /// Stores `elements` at `cells` of `tile`. `number` counts the subtiles that this warp has stored of it before.
    pub(super) fn store(
        &self,
        number: u32,
        tile: &OutputTile<'k>,
        cells: &Cells<'k>,
        elements: &[Element<'k>],
    ) {
        let k = self.k;
        self.await_slots(number, 1);
        self.stage(number, tile, cells, elements);
        k.fence_proxy();
        k.warp_barrier();
        k.when(k.elect(), || self.send(number, tile, cells));
    }

    /// Waits until nothing reads the slots of `count` outputs, from this one on, for the warp's subtile `number`.
    pub(super) fn await_slots(&self, number: u32, count: u32) {
        let Self { k, spec: spec @ EpilogueSpec { slots, .. }, .. } = *self;
        let earlier = number * slots.outputs + self.index;
        if slots.is_in_place() {
            k.warp_barrier();
        } else if spec.persistent || earlier + count > slots.for_outputs {
            // If the last tile did not end on the last slot, TMA may have only just begun to read the first.
            let goes_round =
                !spec.is_reduced && (spec.subtiles * slots.outputs).is_multiple_of(slots.for_outputs);
            k.wait_stores(if earlier > 0 || goes_round { slots.for_outputs - count } else { 0 });
            k.warp_barrier();
        }
    }

    /// Writes `elements`, which are at `cells` of `tile`, to their slot for the warp's subtile `number`.
    pub(super) fn stage(
        &self,
        number: u32,
        tile: &OutputTile<'k>,
        cells: &Cells<'k>,
        elements: &[Element<'k>],
    ) {
        self.staged.write(self.slot(number), &cells.at_origin(), elements);
        if let Some(view) = &self.lanes {
            self.k.when(!self.is_whole(tile, cells), || view.store(tile.window(view), cells, elements));
        }
    }

    /// In one lane, after a proxy fence: starts to store the warp's subtile `number`, which has `cells` of `tile`.
    pub(super) fn send(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>) {
        let at =
            self.view.coordinates(&tile.batch, [0, 1].map(|axis| tile.corner[axis] + cells.corner[axis]));
        self.k.when(self.is_whole(tile, cells), || {
            self.staging.hinted(&self.view).store(&at, self.slot(number))
        });
        self.k.commit_stores();
    }

    fn slot(&self, number: u32) -> Value<'k> {
        self.staging.address + self.spec.slots.of_output(number, self.index)
    }

    /// Whether the subtile with `cells` of `tile` ends within its group.
    fn is_whole(&self, tile: &OutputTile<'k>, cells: &Cells<'k>) -> Value<'k> {
        let is_inside = |(axis, end): (usize, _)| {
            (tile.corner[axis] + cells.corner[axis] + self.spec.extent[axis]).le(end)
        };
        tile.end.map_or(self.k.constant(Type::Bool, true), is_inside)
    }
}
