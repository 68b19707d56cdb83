//! Epilogues: from a warp's accumulators to the output.
//!
//! A warp cuts its accumulators into equal *subtiles*. Each may be restaged into a layout that suits the output and
//! may pass through a split-K reduction. It then goes through the expression, is rounded once, and is stored.

mod activations;
mod deferred;
mod exchange;
mod expression;
mod fetch;
mod fold;
mod functions;
mod index;
mod pace;
mod partner;
mod ranged;
mod reduction;
mod row;
mod row_sum;
mod scatter;
mod share;
mod shifted;
mod slots;
mod spec;
mod store;
mod streamed;
mod table;
mod tma_store;

use warploom_kernel::{Barrier, Builder, Space, Type, Value, Variable};

pub(crate) use deferred::Deferred;
use exchange::Exchange;
pub(crate) use expression::Expression;
use expression::{Inputs, Words};
use fetch::Fetcher;
pub(crate) use fold::{Total, fold, identity};

pub(crate) use partner::partner_column;
pub(crate) use reduction::Reductions;
use row::Row;
pub(crate) use row::is_row;
use slots::Staging;
pub(crate) use spec::EpilogueSpec;
pub(crate) use store::Stores;

use crate::mma::{Accumulators, Mma, Warp};
use crate::plan::Store;
use crate::problem::{Gemm, SIZE_LIMIT};
use crate::reduce::{Reducer, WarpReducer};
use crate::schedule::OutputTile;
use crate::stage::Stages;
use crate::tile::{Cells, Element};

/// One warp's epilogue.
pub(crate) struct Epilogue<'k> {
    k: &'k Builder,
    spec: &'k EpilogueSpec,
    gemm: &'k Gemm,
    warp: Warp<'k>,
    /// This warp's own shared memory.
    staging: Value<'k>,
    exchange: Exchange<'k>,
    reducer: Option<WarpReducer<'k>>,
    expression: Expression<'k>,
    reductions: Reductions<'k>,
    stores: Stores<'k>,
    /// If inputs come ahead under ping-pong, what fetches them.
    fetcher: Option<Fetcher<'k>>,
    /// If they come through the ring, the index of the stage with the current tile's first strip.
    strips: Option<Variable<'k>>,
}

/// A tile that is about to be finished, with the inputs whose loads have started.
pub(crate) struct Finishing<'a, 'k> {
    tile: &'a OutputTile<'k>,
    /// Each input that is loaded as one row, and all inputs of the first subtile.
    rows: Vec<Option<Row<'k>>>,
    first: Option<Inputs<'a, 'k>>,
    /// The inputs of the warp's only subtile, if they were evaluated early.
    early: Option<Inputs<'a, 'k>>,
    /// Whether no multiplies follow in this block.
    is_last: Value<'k>,
}

impl<'k> Epilogue<'k> {
    /// The epilogue of `warp`. `memory` is the address of the spec's shared memory, and `mbarriers` its first mbarrier.
    pub(crate) fn new(
        spec: &'k EpilogueSpec,
        gemm: &'k Gemm,
        warp: Warp<'k>,
        (memory, mbarriers): (Value<'k>, Barrier<'k>),
        reducer: &Reducer<'k>,
    ) -> Self {
        let (k, staging) = (warp.k, memory + warp.index * spec.slots.total_bytes());
        let exchange = Exchange {
            memory: memory + spec.slot_bytes(),
            words: spec.exchanged_words,
            threads: spec.threads(),
        };
        let expression = Expression::new(k, gemm)
            .in_layout(&spec.layout)
            .throttled(spec.pace.is_some_and(|pace| pace.throttles));
        let reductions = Reductions::new(gemm, spec, exchange);
        let reducer = reducer.for_warp(warp);
        let policy = (spec.store == Store::Tma).then(|| k.cache_policy(spec.eviction, "epilogue_eviction"));
        let slots = Staging { address: staging, policy };
        let stores = Stores::new(spec, &expression, slots);
        let fetcher = (!spec.fetched.is_empty()).then(|| {
            let corners =
                (0..spec.subtiles).map(|at| spec.corner(&warp, k.constant(Type::U32, at))).collect();
            Fetcher::new(spec, gemm, slots, corners, mbarriers.nth(warp.index * spec.subtiles))
        });
        let strips = (warp.stages.layout.inputs.count > 0).then(|| k.variable(Type::U32, 0));
        Self {
            k,
            spec,
            gemm,
            warp,
            staging,
            exchange,
            reducer,
            expression,
            reductions,
            stores,
            fetcher,
            strips,
        }
    }

    /// Before the multiplies of `tile`, which may be the block's last: starts to load the inputs that are rows, which
    /// take few registers to hold.
    pub(crate) fn begin<'a>(&self, tile: &'a OutputTile<'k>, is_last: Value<'k>) -> Finishing<'a, 'k> {
        if self.spec.evaluates_early {
            let (cells, has_subtile) = self.own_cells();
            let early = Some(self.expression.evaluate_early(self.expression.load(tile, cells), has_subtile));
            return Finishing { tile, rows: Vec::new(), first: None, early, is_last };
        }
        let (corner, columns) = (self.fixed_cells(0).corner, self.spec.subtiles_across * self.spec.extent[1]);
        let row = |(input, view)| {
            is_row(input, self.spec, self.k.target()).then(|| Row::load(view, tile, corner, columns))
        };
        let rows = self.gemm.epilogue.inputs.iter().zip(&self.expression.inputs).map(row).collect();
        Finishing { tile, rows, first: None, early: None, is_last }
    }

    /// What starts to fetch the inputs of `tile` a few steps before its multiplies end, if warps fetch their own.
    pub(crate) fn fetch<'a>(&'a self, tile: &'a OutputTile<'k>) -> Option<impl Fn()> {
        self.fetcher.as_ref().map(|fetcher| move || fetcher.start(tile))
    }

    /// While the last multiplies run: starts to load the first subtile's inputs, if [`Self::run`] goes subtile by
    /// subtile and they come from global memory.
    pub(crate) fn prefetch(&self, tile: &mut Finishing<'_, 'k>) {
        let is_stepwise =
            self.reducer.is_none() && self.stores_each_subtile() && self.spec.held_subtiles == 0;
        tile.first = (is_stepwise && self.strips.is_none()).then(|| self.load(tile, 0));
    }

    /// Says that the stage with this `index` holds the first strip of the inputs that came ahead.
    pub(crate) fn find_strips_at(&self, index: Value<'k>) {
        self.strips.inspect(|first| first.set(index));
    }

    /// Finishes and stores `tile`, from the accumulators of `mma`.
    pub(crate) fn run(&self, mma: &Mma<'k>, mut tile: Finishing<'_, 'k>) {
        let (subtiles, place, first) = (0..self.spec.subtiles, tile.tile, tile.first.take());
        if self.spec.aliases_stages {
            // The epilogue reuses the stages' bytes, which a slower warp may still be reading.
            self.spec.consumers.barrier(self.k);
        }
        if let Some(reducer) = &self.reducer {
            let finish = |number, subtile, accumulators: Vec<_>| {
                let inputs =
                    tile.early.clone().unwrap_or_else(|| self.expression.load(place, self.cells(subtile)));
                let words = self.expression.apply(&inputs, &accumulators, &self.reductions);
                self.stores.all_of(number, &inputs, &words);
            };
            reducer.reduce(|subtile| self.accumulators(mma, subtile), finish);
        } else if self.stores_each_subtile() {
            // No load moves past a subtile's barriers. One subtile's lead hides the wait, and takes few registers.
            let load = |subtile| subtiles.contains(&subtile).then(|| self.load(&tile, subtile));
            let mut next = first.or_else(|| load(0));
            let loads = (0..).map_while(|at| Some((at, std::mem::replace(&mut next, load(at + 1))?)));
            if let Some(pace) = self.spec.pace {
                return self.stream(mma, pace, &tile, loads);
            }
            for (subtile, inputs) in loads {
                let words =
                    self.expression.apply(&inputs, &self.accumulators(mma, subtile), &self.reductions);
                self.stores.all_of(subtile, &inputs, &words);
            }
        } else {
            // All of the inputs' loads come before the first store, which they could not be moved past.
            let rounded: Vec<_> = subtiles.clone().map(|subtile| self.round(mma, &tile, subtile)).collect();
            subtiles
                .zip(rounded)
                .for_each(|(at, words)| self.stores.all(at, place, &self.fixed_cells(at), &words));
        }
    }

    /// Waits until the stores have finished with shared memory.
    pub(crate) fn drain(&self) {
        if self.spec.store == Store::Tma {
            self.k.wait_stores(0);
        }
    }

    /// Whether each subtile is stored before the next is begun.
    fn stores_each_subtile(&self) -> bool {
        self.spec.store != Store::Direct || !self.gemm.places_output()
    }

    /// The outputs' elements in `subtile` of `tile`.
    fn round(&self, mma: &Mma<'k>, tile: &Finishing<'_, 'k>, subtile: u32) -> Words<'k> {
        self.expression.apply(&self.load(tile, subtile), &self.accumulators(mma, subtile), &self.reductions)
    }

    /// Starts to fetch the inputs of `subtile` of `tile`, each from the nearest place that has it.
    fn load<'a>(&self, tile: &Finishing<'a, 'k>, subtile: u32) -> Inputs<'a, 'k> {
        if let Some(inputs) = &tile.early {
            return inputs.clone();
        }
        let start = self.spec.place(subtile)[1] * self.spec.extent[1];
        self.expression.load_unless(tile.tile, self.fixed_cells(subtile), |input, cells| {
            let in_row = tile.rows[input].as_ref().map(|row| row.read(cells, start));
            let is_fetched = self.fetcher.as_ref().is_some_and(|fetcher| fetcher.has(input));
            in_row.or_else(|| self.read_strip(input, cells)).or(is_fetched.then(Vec::new))
        })
    }

    /// The elements of input number `input` at `cells`, if it has come ahead.
    fn read_strip(&self, input: usize, cells: &Cells<'k>) -> Option<Vec<Element<'k>>> {
        let (Stages { layout, tiles, .. }, first) = (self.warp.stages, self.strips?);
        let strip = layout.inputs.strips.iter().find(|strip| strip.input == input)?;
        let ([top, left], rows) = (cells.corner, layout.inputs.rows);
        let stage = (first.get() + top / rows) % layout.count;
        let cells = Cells { corner: [top % rows, left], ..cells.clone() };
        Some(strip.tile.read(tiles[0] + stage * layout.bytes + strip.offset, &cells))
    }

    /// This lane's cells of the one subtile that its warp finishes, and whether it has one. If not, they lie past the edge.
    fn own_cells(&self) -> (Cells<'k>, Value<'k>) {
        let Some(subtile) = self.reducer.as_ref().map(WarpReducer::first_subtile) else {
            return (self.fixed_cells(0), self.k.constant(Type::Bool, true));
        };
        let (mut cells, axis) = (self.cells(subtile), self.gemm.row_axis());
        let has_subtile = subtile.lt(self.spec.subtiles);
        cells.corner[axis] = has_subtile.select(cells.corner[axis], SIZE_LIMIT as u32);
        (cells, has_subtile)
    }

    fn fixed_cells(&self, subtile: u32) -> Cells<'k> {
        self.cells(self.k.constant(Type::U32, subtile))
    }

    /// This lane's cells of `subtile`, within the block's tile of the output.
    fn cells(&self, subtile: Value<'k>) -> Cells<'k> {
        Cells::new(&self.spec.layout, self.k.lane(), self.spec.corner(&self.warp, subtile))
    }

    /// This lane's accumulators of one `branch` at its cells of `subtile`. Each block of them is taken from the row and
    /// the column of blocks that `source` gives, for an axis and the block's own index along it.
    fn blocks(
        &self,
        mma: &Mma<'k>,
        subtile: u32,
        branch: u32,
        source: impl Fn(usize, u32) -> u32,
    ) -> Vec<Value<'k>> {
        let (step, [row, column]) = (self.warp.spec.tile.blocks.step, self.spec.place(subtile));
        let skipped = self.warp.spec.interleavings.map(|rows| branch % rows.parts * rows.run);
        let [top, left] = [0, 1].map(|axis| skipped[axis] / step[axis]);
        let count = self.spec.extent[1] / step[1];
        let columns: Vec<_> =
            (column * count..(column + 1) * count).map(|block| left + source(1, block)).collect();
        let runs = columns.chunk_by(|before, next| before + 1 == *next);
        let parts = runs.map(|run| mma.accumulators(top + source(0, row), run[0]..run[0] + run.len() as u32));
        self.arrange(parts.reduce(Accumulators::followed_by).expect("a subtile has a block"))
    }

    /// One subtile's `accumulators` in the spec's layout.
    fn arrange(&self, accumulators: Accumulators<'k>) -> Vec<Value<'k>> {
        let (&Self { k, spec, staging, .. }, blocks) = (self, &self.warp.spec.tile.blocks);
        let (tile, corner) = match (&spec.restaged, &accumulators) {
            (Some(tile), _) => (tile, [k.constant(Type::U32, 0); 2]),
            (None, Accumulators::Registers(values)) => return values.clone(),
            (None, Accumulators::Opaque(_)) => unreachable!("a spec restages opaque accumulators"),
        };
        match accumulators {
            Accumulators::Registers(values) => {
                let cells =
                    blocks.cells(spec.extent[1] / blocks.step[1], corner).expect("registers have a layout");
                tile.write(staging, &cells, &Element::pack(tile.dtype, &values));
            }
            Accumulators::Opaque(fragments) => {
                for (fragment, column) in fragments.into_iter().zip(0..) {
                    let address = staging + tile.offset(corner, [0, column * blocks.step[1]]);
                    fragment.store(Space::Shared, address, tile.layout.pitch, tile.major());
                }
            }
        }
        k.warp_barrier();
        let elements = tile.read(staging, &Cells::new(&spec.layout, k.lane(), corner));
        if spec.subtiles * spec.sums() > 1 || spec.runs_on {
            // The next subtile overwrites what a slower lane may still be reading.
            k.warp_barrier();
        }
        elements.into_iter().map(|element| element.number(tile.dtype)).collect()
    }
}
