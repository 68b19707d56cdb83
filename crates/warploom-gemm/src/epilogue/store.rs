//! Stores: from a chunk's rounded elements to the output, as a few tasks that may be run one at a time.

use warploom_kernel::{Builder, Eviction, Type, Value};

use super::ranged::Ranged;
use super::shifted::Shifted;
use super::{Expression, Scattered};
use crate::design::Design;
use crate::plan::Store;
use crate::scheduler::Work;
use crate::tile::{BoxView, Cells, Element, Format, View};

pub(super) struct Sink<'k> {
    k: &'k Builder,
    design: &'k Design,
    way: Way<'k>,
}

enum Way<'k> {
    /// Each lane writes its own cells, masked by a predicate.
    Lanes(View<'k>),
    Ranged(Ranged<'k>),
    /// Each warp stages a box and hands it to the copy engine, so no warp waits for another.
    Boxes {
        view: BoxView<'k>,
        format: Format,
        staging: Value<'k>,
        /// For the lanes to write a box that reaches past its group, where the copy engine would not stop.
        lanes: Option<View<'k>>,
        /// Whether the output is most of the traffic and cannot stay in the cache, so should not drive the factors out.
        is_large: Value<'k>,
    },
    Shifted(Shifted<'k>),
    Scattered(Scattered<'k>),
}

impl<'k> Sink<'k> {
    pub(super) fn new(design: &'k Design, staging: Value<'k>, expression: &Expression<'k>) -> Self {
        let (k, job, outlet) = (staging.builder(), &design.job, &design.outlet);
        if let Some(scattered) = Scattered::new(k, job, expression) {
            return Self { k, design, way: Way::Scattered(scattered) };
        }
        let way = match (design.plan.store, outlet.rounded) {
            (Store::Tma, Some(format)) => {
                let view =
                    BoxView::new(k, &job.output, &job.batch, &format, format.layout.rows, Eviction::Normal);
                k.when(k.thread().eq(0), || view.map.prefetch());
                let is_large =
                    job.is_shallow() && job.footprint(&job.output) > k.target().hardware.l2_bytes.into();
                Way::Boxes {
                    view,
                    format,
                    staging,
                    is_large: k.argument(is_large.into()).ne(0),
                    lanes: job.ends.as_ref().map(|_| View::new(k, &job.output)),
                }
            }
            (_, Some(format)) => {
                Way::Shifted(Shifted::new(View::new(k, &job.output), format, staging, outlet.extent))
            }
            (_, None) => Ranged::new(k, &job.output, &design.plan)
                .map_or_else(|| Way::Lanes(View::new(k, &job.output)), Way::Ranged),
        };
        Self { k, design, way }
    }

    /// The tasks that store one chunk.
    pub(super) fn tasks(&self) -> u32 {
        if let Way::Shifted(shifted) = &self.way { shifted.tasks() } else { 1 }
    }

    /// Runs a task for the warp's chunk of that number in this tile. Chunks and tasks come in order.
    pub(super) fn run(
        &self,
        number: u32,
        task: u32,
        work: &Work<'k>,
        cells: &Cells<'k>,
        words: &[Value<'k>],
    ) {
        let (k, outlet) = (self.k, &self.design.outlet);
        let elements = Element::split(self.design.job.output.dtype, words, cells.offsets.len());
        match &self.way {
            Way::Lanes(view) => view.store(work.window(view), cells, &elements),
            Way::Ranged(ranged) => ranged.store(work, cells, &elements),
            Way::Boxes { view, format, staging, lanes, is_large } => {
                let buffer = *staging + number % outlet.buffers * outlet.buffer_bytes();
                // The copy engine may still be reading this buffer, and if the last tile ended on it, only just began.
                let alternates =
                    number > 0 || outlet.parties == 1 && outlet.chunks.is_multiple_of(outlet.buffers);
                if self.design.plan.persistent || number >= outlet.buffers {
                    k.wait_stores(if alternates { outlet.buffers - 1 } else { 0 });
                    k.warp_barrier();
                }
                format.write(
                    buffer,
                    &Cells { corner: [k.constant(Type::U32, 0); 2], ..cells.clone() },
                    &elements,
                );
                k.fence_proxy();
                k.warp_barrier();
                let at = [0, 1].map(|axis| work.corner[axis] + cells.corner[axis]);
                let is_inside = |(axis, end): (usize, _)| (at[axis] + outlet.extent[axis]).le(end);
                let is_whole = work.end.map_or(k.constant(Type::Bool, true), is_inside);
                k.when(k.elect(), || {
                    let coordinates = view.coordinates(&work.batch, at);
                    let store = |eviction| view.map.evicting(eviction).store(&coordinates, buffer);
                    k.when(is_whole, || {
                        k.if_else(*is_large, || store(Eviction::First), || store(Eviction::Normal))
                    });
                    k.commit_stores();
                });
                if let Some(view) = lanes {
                    k.when(!is_whole, || view.store(work.window(view), cells, &elements));
                }
            }
            Way::Shifted(shifted) => shifted.run(task, work, cells, &elements),
            Way::Scattered(scattered) => scattered.store(work, cells, &elements),
        }
    }

    /// Waits until the stores have finished with shared memory.
    pub(super) fn drain(&self) {
        if let Way::Boxes { .. } = self.way {
            self.k.wait_stores(0);
        }
    }
}
