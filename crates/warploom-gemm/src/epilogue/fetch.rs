//! Epilogue inputs that each warp fetches for itself by TMA, a few subtiles ahead of their use.
//!
//! Under ping-pong the ring belongs to the other consumer while the epilogue runs, so the inputs cannot come through
//! it. Each of a warp's subtiles has an mbarrier, which goes through one phase a tile.

use warploom_kernel::{Barrier, Builder, Type, Value, Variable};

use super::EpilogueSpec;
use super::slots::Staging;
use crate::problem::Gemm;
use crate::schedule::OutputTile;
use crate::tile::{BoxView, Cells, Element, SharedTile};

pub(super) struct Fetcher<'k> {
    k: &'k Builder,
    spec: &'k EpilogueSpec,
    inputs: Vec<Fetched<'k>>,
    staging: Staging<'k>,
    /// Each subtile's corner in the block's tile.
    corners: Vec<[Value<'k>; 2]>,
    landed: Barrier<'k>,
    /// With slots for only one subtile's inputs, whether the next one's are prefetched to L2.
    prefetches: Option<Value<'k>>,
    /// The parity of the tiles that this warp has finished.
    parity: Variable<'k>,
}

struct Fetched<'k> {
    /// The input's index among the epilogue's.
    input: usize,
    staged: SharedTile,
    view: BoxView<'k>,
}

impl<'k> Fetcher<'k> {
    /// The fetcher of a warp with that `staging`, whose subtiles have `corners` and the mbarriers from `landed` on.
    pub(super) fn new(
        spec: &'k EpilogueSpec,
        gemm: &Gemm,
        staging: Staging<'k>,
        corners: Vec<[Value<'k>; 2]>,
        landed: Barrier<'k>,
    ) -> Self {
        let k = staging.address.builder();
        let fetched = |&(input, staged): &(usize, SharedTile)| {
            let view =
                BoxView::new(k, &gemm.epilogue.inputs[input], &gemm.batch, &staged, staged.layout.rows);
            Fetched { input, staged, view }
        };
        let inputs: Vec<_> = spec.fetched.iter().map(fetched).collect();
        k.when(k.elect(), || {
            inputs.iter().for_each(|input| input.view.map.prefetch());
            (0..spec.subtiles).for_each(|subtile| landed.nth(subtile).init(1));
            k.fence_barrier_init();
        });
        k.warp_barrier();
        let pace = spec.pace.filter(|_| spec.slots.depth == 1);
        let prefetches =
            pace.map(|pace| k.argument(u32::from(pace.outruns_dram())).named("prefetches_inputs").ne(0));
        Self { k, spec, inputs, staging, corners, landed, prefetches, parity: k.variable(Type::U32, 0) }
    }

    pub(super) fn has(&self, input: usize) -> bool {
        self.inputs.iter().any(|fetched| fetched.input == input)
    }

    /// Starts to fetch the first subtiles of `tile`.
    pub(super) fn start(&self, tile: &OutputTile<'k>) {
        let (k, slots) = (self.k, self.spec.slots);
        k.when(k.elect(), || {
            if slots.is_in_place() {
                k.wait_stores(0);
            }
            self.prefetch(tile, slots.depth);
            (0..slots.depth).for_each(|subtile| self.fetch(tile, subtile));
        });
    }

    /// Waits for `subtile`, and gives each input's index with its elements at the subtile's `cells`.
    pub(super) fn read(&self, subtile: u32, cells: &Cells<'k>) -> Vec<(usize, Vec<Element<'k>>)> {
        self.landed.nth(subtile).wait(self.parity.get());
        let read = |(fetched, index): (&Fetched<'k>, u32)| {
            let slot = self.staging.address + self.spec.slots.of_input(subtile, index);
            (fetched.input, fetched.staged.read(slot, &cells.at_origin()))
        };
        self.inputs.iter().zip(0..).map(read).collect()
    }

    /// In the one lane that runs `send`, which starts the stores of `subtile` of `tile`: refills the slots that are free.
    pub(super) fn refill(&self, tile: &OutputTile<'k>, subtile: u32, send: impl FnOnce()) {
        let (slots, subtiles) = (self.spec.slots, self.spec.subtiles);
        let next = subtile + slots.depth;
        self.prefetch(tile, next + 1);
        if !slots.is_in_place() && next < subtiles {
            self.fetch(tile, next);
        }
        send();
        if slots.is_in_place() && subtile > 0 && next <= subtiles {
            // TMA has had one subtile's time to read the stores before these.
            self.k.wait_stores(slots.outputs);
            self.fetch(tile, next - 1);
        }
    }

    /// Moves on to the mbarriers' next phase.
    pub(super) fn end_tile(&self) {
        self.parity.set(self.parity.get() ^ 1);
    }

    /// Starts to bring the inputs of `subtile` of `tile` as far as L2, if there is such a subtile and that pays.
    fn prefetch(&self, tile: &OutputTile<'k>, subtile: u32) {
        let Some(pays) = self.prefetches.filter(|_| subtile < self.spec.subtiles) else { return };
        self.k.when(pays, || {
            for Fetched { view, .. } in &self.inputs {
                self.staging.hinted(view).prefetch_box(&self.coordinates(view, tile, subtile));
            }
        });
    }

    fn coordinates(&self, view: &BoxView<'k>, tile: &OutputTile<'k>, subtile: u32) -> Vec<Value<'k>> {
        let corner = self.corners[subtile as usize];
        view.coordinates(&tile.batch, [0, 1].map(|axis| tile.corner[axis] + corner[axis]))
    }

    fn fetch(&self, tile: &OutputTile<'k>, subtile: u32) {
        let landed = self.landed.nth(subtile);
        landed.arrive_expecting(self.inputs.iter().map(|input| input.staged.layout.bytes()).sum::<u32>());
        for (Fetched { view, .. }, index) in self.inputs.iter().zip(0..) {
            let slot = self.staging.address + self.spec.slots.of_input(subtile, index);
            self.staging.hinted(view).load(&self.coordinates(view, tile, subtile), slot, landed, None);
        }
    }
}
