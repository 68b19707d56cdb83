//! Epilogues: from a warp's sums to the output.
//!
//! A warp cuts its bands into equal *chunks*. Each chunk may be restaged into a layout that suits the output, may
//! meet the partial sums of other warps or blocks, goes through the expression, is rounded once, and is stored.

mod ahead;
mod cost;
mod deferred;
mod expression;
mod extra;
mod functions;
mod meeting;
mod outlet;
mod ranged;
mod row;
mod scatter;
mod shifted;
mod store;

use warploom_kernel::{Builder, Space, Type, Value};

use ahead::StripReader;
pub(crate) use ahead::{StripLoader, Strips, can_come_ahead};
pub(crate) use cost::expression_cycles;
pub(crate) use deferred::Deferred;
pub(crate) use expression::Expression;
use expression::Inputs;
pub(crate) use functions::{fold, identity};
pub(crate) use meeting::Meeting;
pub(crate) use outlet::Outlet;
use row::{Row, is_row};
pub(crate) use scatter::Scattered;
use store::Sink;

use crate::design::Design;
use crate::gating::Gating;
use crate::kernel::Context;
use crate::mainloop::CREW_BARRIER;
use crate::plan::Store;
use crate::product::{Product, Seat, Sums};
use crate::scheduler::Work;
use crate::tile::{Cells, Element};

pub(crate) struct Epilogue<'k> {
    k: &'k Builder,
    design: &'k Design,
    seat: Seat<'k>,
    /// This warp's own shared memory.
    staging: Value<'k>,
    meeting: Option<Meeting<'k>>,
    expression: Expression<'k>,
    strips: Option<StripReader<'k>>,
    sink: Sink<'k>,
}

/// Each operand at a tile, if it is loaded as one row.
pub(crate) struct Rows<'k>(Vec<Option<Row<'k>>>);

/// A tile that is about to be finished, with the operands whose loads have started.
pub(crate) struct Finishing<'a, 'k> {
    work: &'a Work<'k>,
    rows: Rows<'k>,
    first: Option<Inputs<'a, 'k>>,
}

impl<'k> Epilogue<'k> {
    /// The epilogue of the multiplying warp of that index.
    pub(crate) fn new(context: &Context<'k>, seat: Seat<'k>, warp: Value<'k>) -> Self {
        let Context { k, design, shared, .. } = *context;
        let staging = shared.epilogue + warp * design.outlet.bytes_a_warp();
        let expression = Expression::new(k, &design.job, &design.outlet.layout);
        Self {
            k,
            design,
            seat,
            staging,
            meeting: Meeting::new(context, seat),
            sink: Sink::new(design, staging, &expression),
            expression,
            strips: StripReader::new(context),
        }
    }

    /// Says which stage holds the first strip of the next tile's operands.
    pub(crate) fn find_strips_at(&self, stage: Value<'k>) {
        self.strips.inspect(|strips| strips.first.set(stage));
    }

    /// Starts to load a tile's rows, which take so few registers that a main loop may hold them.
    pub(crate) fn load_rows(&self, work: &Work<'k>) -> Rows<'k> {
        let Design { job, outlet, .. } = self.design;
        let (corner, columns) = (self.fixed_cells(0).corner, outlet.chunks_a_band * outlet.extent[1]);
        let row = |(operand, view)| {
            is_row(operand, outlet, self.k.target()).then(|| Row::load(view, work, corner, columns))
        };
        Rows(job.operands.iter().zip(&self.expression.operands).map(row).collect())
    }

    /// Starts to load the first chunk's operands, if [`Self::run`] goes chunk by chunk and they come from global
    /// memory. Multiplies that are still running then hide the wait.
    pub(crate) fn begin<'a>(&self, work: &'a Work<'k>, rows: Rows<'k>) -> Finishing<'a, 'k> {
        let (plan, tile) = (&self.design.plan, Finishing { work, rows, first: None });
        let leads = self.meeting.is_none() && plan.store != Store::Direct && !plan.defer && !plan.ahead;
        Finishing { first: leads.then(|| self.load(&tile, 0)), ..tile }
    }

    /// Finishes and stores a tile.
    pub(crate) fn run(&self, product: &dyn Product<'k>, mut tile: Finishing<'_, 'k>) {
        let (k, chunks, work, first) = (self.k, 0..self.design.outlet.chunks, tile.work, tile.first.take());
        if self.design.plan.alias {
            // The epilogue reuses the stages' bytes, which a slower warp may still be reading.
            crew_barrier(k, self.design);
        }
        let store = |index: u32, cells: &Cells<'k>, words: &[Value<'k>]| {
            (0..self.sink.tasks()).for_each(|task| self.sink.run(index, task, work, cells, words));
        };
        if let Some(meeting) = &self.meeting {
            meeting.gather(
                |chunk| self.sums(product, chunk),
                |turn, chunk, sums| {
                    let inputs = self.expression.load(work, self.cells(chunk));
                    store(turn, &inputs.cells, &self.expression.apply(&inputs, &sums));
                },
            );
        } else if self.design.plan.store != Store::Direct {
            // No load moves past a chunk's barriers. One chunk's lead hides the wait, and takes few registers.
            let load = |chunk| chunks.contains(&chunk).then(|| self.load(&tile, chunk));
            let (mut chunk, mut next) = (0, first.or_else(|| load(0)));
            while let Some(inputs) = std::mem::replace(&mut next, load(chunk + 1)) {
                store(chunk, &inputs.cells, &self.expression.apply(&inputs, &self.sums(product, chunk)));
                chunk += 1;
            }
        } else {
            // All of the operands' loads come before the first store, which they could not be moved past.
            let rounded: Vec<_> = chunks.clone().map(|chunk| self.round(product, &tile, chunk)).collect();
            chunks.zip(rounded).for_each(|(chunk, words)| store(chunk, &self.fixed_cells(chunk), &words));
        }
    }

    /// Waits until the stores have finished with shared memory.
    pub(crate) fn drain(&self) {
        self.sink.drain();
    }

    /// A chunk's output elements, packed in the order of its cells.
    fn round(&self, product: &dyn Product<'k>, tile: &Finishing<'_, 'k>, chunk: u32) -> Vec<Value<'k>> {
        self.expression.apply(&self.load(tile, chunk), &self.sums(product, chunk))
    }

    /// Starts to fetch a chunk's operands, each from the nearest place that has it.
    fn load<'a>(&self, tile: &Finishing<'a, 'k>, chunk: u32) -> Inputs<'a, 'k> {
        let outlet = &self.design.outlet;
        let start = chunk % outlet.chunks_a_band * outlet.extent[1];
        self.expression.load_unless(tile.work, self.fixed_cells(chunk), |operand, cells| {
            let in_row = tile.rows.0[operand].as_ref().map(|row| row.read(cells, start));
            in_row.or_else(|| self.strips?.read(operand, cells))
        })
    }

    fn fixed_cells(&self, chunk: u32) -> Cells<'k> {
        self.cells(self.k.constant(Type::U32, chunk))
    }

    /// This lane's cells of a chunk, within the tile.
    fn cells(&self, chunk: Value<'k>) -> Cells<'k> {
        let (Design { outlet, job, .. }, Seat { corner, group_corner, .. }) = (self.design, self.seat);
        let [top, left] = [0, 1].map(|axis| match job.halves(axis) {
            1 => corner[axis],
            _ => corner[axis] - group_corner[axis] + group_corner[axis] / 2,
        });
        let (band, place) = (chunk / outlet.chunks_a_band, chunk % outlet.chunks_a_band);
        let corner = [top + band * self.design.geometry.bands.step, left + place * outlet.extent[1]];
        Cells::new(&outlet.layout, self.k.lane(), corner)
    }

    /// This lane's sums at those cells, and then up's in a gated product.
    fn sums(&self, product: &dyn Product<'k>, chunk: u32) -> Vec<Value<'k>> {
        let (outlet, bands) = (&self.design.outlet, &self.design.geometry.bands);
        let grains = outlet.extent[1] / bands.grain;
        let gate = [chunk / outlet.chunks_a_band, chunk % outlet.chunks_a_band * grains];
        let up = self.design.gating.map(|Gating { side, run }| {
            let mut up = gate;
            up[side] += run / [bands.step, bands.grain][side];
            up
        });
        let at = |[band, first]: [u32; 2]| self.arrange(product.sums(band, first..first + grains));
        [gate].into_iter().chain(up).flat_map(at).collect()
    }

    /// A chunk of sums in the outlet's layout.
    fn arrange(&self, sums: Sums<'k>) -> Vec<Value<'k>> {
        let (k, outlet, bands) = (self.k, &self.design.outlet, &self.design.geometry.bands);
        let grains = outlet.extent[1] / bands.grain;
        let (format, corner) = match (&outlet.restaged, &sums) {
            (Some(format), _) => (format, [k.constant(Type::U32, 0); 2]),
            (None, Sums::Values(values)) => return values.clone(),
            (None, Sums::Fragments(_)) => unreachable!("an outlet restages opaque sums"),
        };
        match (sums, bands.cells(grains, corner)) {
            (Sums::Values(values), Some(cells)) => {
                let elements = Element::split(format.dtype, &k.pack(format.dtype, &values), values.len());
                format.write(self.staging, &cells, &elements);
            }
            (Sums::Values(_), None) => unreachable!("sums in values have a layout"),
            (Sums::Fragments(fragments), _) => {
                for (fragment, grain) in fragments.into_iter().zip(0..) {
                    let address = self.staging + format.offset(corner, [0, grain * bands.grain]);
                    fragment.store(Space::Shared, address, format.layout.pitch, format.major());
                }
            }
        }
        k.warp_barrier();
        let elements = format.read(self.staging, &Cells::new(&outlet.layout, k.lane(), corner));
        if outlet.chunks * outlet.halves > 1 || self.design.plan.persistent && self.design.plan.has_roles() {
            // The next chunk overwrites what a slower lane may still be reading.
            k.warp_barrier();
        }
        elements.into_iter().map(|element| element.number(format.dtype)).collect()
    }
}

/// Waits for all of the block's multiplying warps.
#[track_caller]
fn crew_barrier(k: &Builder, design: &Design) {
    if design.plan.has_roles() {
        k.named_barrier(CREW_BARRIER, design.warps.crew * k.target().hardware.warp_size);
    } else {
        k.barrier();
    }
}
