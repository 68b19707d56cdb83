//! The store in which each warp stages a box and hands it to TMA, so that no warp waits for another.

use warploom_kernel::{Builder, Type};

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
        let Self { k, spec, .. } = *self;
        let slot = self.staging.address + spec.slots.of_output(number, self.index);
        self.await_slot(number);
        let in_box = Cells { corner: [k.constant(Type::U32, 0); 2], ..cells.clone() };
        self.staged.write(slot, &in_box, elements);
        k.fence_proxy();
        k.warp_barrier();
        let at = [0, 1].map(|axis| tile.corner[axis] + cells.corner[axis]);
        let is_inside = |(axis, end): (usize, _)| (at[axis] + spec.extent[axis]).le(end);
        let is_whole = tile.end.map_or(k.constant(Type::Bool, true), is_inside);
        k.when(k.elect(), || {
            let coordinates = self.view.coordinates(&tile.batch, at);
            k.when(is_whole, || self.staging.hinted(&self.view).store(&coordinates, slot));
            k.commit_stores();
        });
        if let Some(view) = &self.lanes {
            k.when(!is_whole, || view.store(tile.window(view), cells, elements));
        }
    }

    /// Waits until nothing reads the slot that this output takes in the warp's subtile `number`.
    fn await_slot(&self, number: u32) {
        let Self { k, spec: spec @ EpilogueSpec { slots, .. }, .. } = *self;
        let earlier = number * slots.outputs + self.index;
        if slots.is_in_place() {
            k.warp_barrier();
        } else if spec.persistent || earlier >= slots.for_outputs {
            // If the last tile did not end on the last slot, TMA may have only just begun to read the first.
            let goes_round =
                !spec.is_reduced && (spec.subtiles * slots.outputs).is_multiple_of(slots.for_outputs);
            k.wait_stores(if earlier > 0 || goes_round { slots.for_outputs - 1 } else { 0 });
            k.warp_barrier();
        }
    }
}
