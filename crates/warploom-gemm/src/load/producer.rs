//! The producer's loop in a warp-specialised kernel: it keeps the ring full.

use warploom_core::Result;
use warploom_kernel::{Builder, Type, Value, Variable};

use super::ThreadLoader;
use super::tma::{TmaLoader, box_rows};
use crate::math::oriented;
use crate::plan::Plan;
use crate::problem::Gemm;
use crate::schedule::{OutputTile, Scheduler, Stationary, Work, await_previous_kernel};
use crate::stage::{Ring, Stage, StageLayout, Stages};
use crate::tile::{BoxView, SharedTile};

#[derive(Clone, Copy, Debug)]
pub(crate) struct TmaProducerSpec {
    /// The stored rows in a box of each operand.
    box_rows: [u32; 2],
    /// The steps of K that are prefetched to L2 while the previous kernel runs.
    prefetch_steps: u32,
    /// The stages of a constant operand that are loaded while the previous kernel runs.
    early_stages: u32,
    /// The operand that stays in the ring, if the product's sizes allow that.
    may_stay: Option<usize>,
}

impl TmaProducerSpec {
    pub(super) fn new(gemm: &Gemm, plan: &Plan, stages: &StageLayout) -> Result<Self> {
        // TMA serves its copies in order. So where codes are not most of a stage, a full ring of them would delay
        // the other operand, and the first multiply, by up to a microsecond. Where they are two thirds, a K that is
        // longer than the ring makes up for that.
        let [codes, other] = stages.tiles.map(|tile| tile.layout.bytes());
        let is_long = gemm.size[2] > u64::from(stages.count * plan.tile[2] * plan.split);
        let are_most = codes > 2 * other || codes == 2 * other && is_long;
        let delays = stages.code_scales.is_some() && plan.blocks == 1 && !are_most;
        Ok(Self {
            box_rows: [box_rows(stages, 0, plan.multicast[1])?, box_rows(stages, 1, plan.multicast[0])?],
            prefetch_steps: if plan.overlap { plan.warm.into() } else { 0 },
            early_stages: if delays { stages.count.min(2) } else { stages.count },
            may_stay: Stationary::side(gemm, plan),
        })
    }
}

/// The one thread that keeps TMA a ring's length ahead of the consumers.
pub(crate) struct TmaProducer<'a, 'k> {
    k: &'k Builder,
    spec: TmaProducerSpec,
    gemm: &'a Gemm,
    scheduler: &'a Scheduler<'k>,
    ring: &'a Ring<'k>,
    stages: Stages<'k>,
    loaders: [TmaLoader<'k>; 2],
}

impl<'a, 'k> TmaProducer<'a, 'k> {
    pub(crate) fn new(
        spec: TmaProducerSpec,
        gemm: &'a Gemm,
        scheduler: &'a Scheduler<'k>,
        ring: &'a Ring<'k>,
        stages: Stages<'k>,
    ) -> Self {
        let loaders = [0, 1].map(|side| TmaLoader::new(gemm, scheduler, stages, side, spec.box_rows[side]));
        Self { k: stages.tiles[0].builder(), spec, gemm, scheduler, ring, stages, loaders }
    }

    /// Hints that the operands' tensor maps will be needed.
    pub(crate) fn prefetch_maps(&self) {
        self.loaders.iter().for_each(TmaLoader::prefetch_maps);
    }

    /// Brings the weight of the block's likely first tile in groups as far as L2, while the groups are not yet known.
    pub(crate) fn prefetch_likely_group(&self) {
        let Some((work, side)) = self.scheduler.likely_first() else { return };
        let steps = work.k_steps.min(self.k.argument(self.spec.prefetch_steps).named("group_prefetch_steps"));
        self.k.for_range(0, steps, |step| self.loaders[side].prefetch(&work, step));
    }

    /// Loads every stage of every unit of work of this block.
    pub(crate) fn run(&self) {
        let Self { k, scheduler, ring, stages: Stages { layout, .. }, .. } = *self;
        let loaded = k.variable(Type::U32, 0);
        self.start(&scheduler.expected_work(scheduler.first()), loaded);
        let input = |index: usize| &self.gemm.epilogue.inputs[index];
        let view = |index, tile: &SharedTile| {
            BoxView::new(k, input(index), &self.gemm.batch, tile, tile.layout.rows)
        };
        let inputs: Vec<_> =
            layout.inputs.strips.iter().map(|strip| view(strip.input, &strip.tile)).collect();
        let produce = |bytes: Value<'k>, load: &dyn Fn(Stage<'k>)| {
            let stage = ring.current();
            ring.acquire(stage);
            ring.commit(stage, bytes);
            load(stage);
            ring.advance();
        };
        scheduler.for_each(|item| {
            let work = scheduler.work(item);
            let (loads, bytes) = self.loads_of(item);
            k.for_range(loaded.get(), work.k_steps, |step| {
                produce(bytes, &|stage| {
                    (0..2).for_each(|side| k.when(loads[side], || self.load(side, &work, step, stage)))
                });
            });
            for strip in 0..layout.inputs.count {
                produce(k.constant(Type::U32, layout.inputs.tma_bytes()), &|stage| {
                    self.load_strip(&inputs, &work.tile, strip, stage)
                });
            }
            loaded.set(0);
        });
        ring.close();
    }

    /// Whether each operand is loaded for `item`, and the bytes that a stage then waits for.
    fn loads_of(&self, item: Value<'k>) -> ([Value<'k>; 2], Value<'k>) {
        let (k, layout) = (self.k, self.stages.layout);
        let (mut loads, bytes) =
            ([k.constant(Type::Bool, true); 2], k.constant(Type::U32, layout.tma_bytes()));
        let Some(side) = self.spec.may_stay else { return (loads, bytes) };
        let loading_items = self.scheduler.spec.stationary.map_or(u32::MAX, |it| it.loading_items);
        loads[side] = item.lt(k.argument(loading_items).named("loading_items"));
        (loads, loads[side].select(bytes, bytes - layout.tiles[side].layout.bytes()))
    }

    /// Does what it can of `work`, the block's first, before the previous kernel ends, and then waits for that.
    /// Sets `loaded` to the number of steps that are in the ring.
    fn start(&self, work: &Work<'k>, loaded: Variable<'k>) {
        let Self { k, ring, stages: Stages { layout, .. }, .. } = *self;
        if self.gemm.k_ends().is_some() {
            // The previous kernel may be writing the groups' ends, which say what to load.
            return await_previous_kernel(k);
        }
        // Any operand may be brought as far as L2, which later writes still reach.
        let prefetch = |side: usize, from: u32| {
            let is_first = self.scheduler.prefetches(work, side);
            let steps = is_first
                .select(work.k_steps.min(k.argument(self.spec.prefetch_steps).named("prefetch_steps")), 0);
            k.for_range(from, steps, |step| self.loaders[side].prefetch(work, step));
        };
        let Some(constant) = self.gemm.operands.iter().position(|operand| operand.constant) else {
            (0..2).for_each(|side| prefetch(side, 0));
            return await_previous_kernel(k);
        };
        let count = work.k_steps.min(k.argument(self.spec.early_stages).named("early_stages"));
        k.for_range(0, count, |step| {
            ring.commit(ring.stage(step), layout.tma_bytes());
            self.load(constant, work, step, ring.stage(step));
        });
        prefetch(1 - constant, 0);
        prefetch(constant, layout.count);
        await_previous_kernel(k);
        k.for_range(0, count, |step| self.load(1 - constant, work, step, ring.stage(step)));
        ring.skip(count);
        loaded.set(count);
    }

    fn load(&self, side: usize, work: &Work<'k>, step: Value<'k>, stage: Stage<'k>) {
        self.loaders[side].load(work, step, stage.offset, self.ring.full(stage));
    }

    /// Starts to load strip number `index` of the epilogue's inputs at `tile` to `stage`, through their `views`.
    fn load_strip(&self, views: &[BoxView<'k>], tile: &OutputTile<'k>, index: u32, stage: Stage<'k>) {
        let (inputs, full) = (&self.stages.layout.inputs, self.ring.full(stage));
        for (strip, view) in inputs.strips.iter().zip(views) {
            let SharedTile { dtype, axis, layout } = strip.tile;
            for panel in 0..layout.panels {
                let [down, across] = oriented(axis, panel * layout.width / dtype.bytes(), 0);
                let at = [tile.corner[0] + (index * inputs.rows + down), tile.corner[1] + across];
                let place =
                    self.stages.tiles[0] + stage.offset + (strip.offset + panel * layout.panel_bytes());
                view.map.load(&view.coordinates(&tile.batch, at), place, full, None);
            }
        }
    }
}

/// The loop of the producer warps that run `loader`. `for_async_proxy` is whether `wgmma` reads what they write.
pub(crate) fn produce_with_threads<'k>(
    k: &'k Builder,
    loader: &ThreadLoader<'k>,
    scheduler: &Scheduler<'k>,
    ring: &Ring<'k>,
    for_async_proxy: bool,
) {
    await_previous_kernel(k);
    scheduler.for_each(|item| {
        let work = scheduler.work(item);
        let stream = loader.start(&work);
        k.for_range(0, work.k_steps, |_| {
            let stage = ring.current();
            ring.acquire(stage);
            stream.fill(stage.offset);
            if loader.spec.asynchronous {
                k.commit_copies();
                k.wait_copies(0);
            }
            if for_async_proxy {
                k.fence_proxy();
            }
            ring.commit(stage, 0);
            ring.advance();
        });
    });
    ring.close();
}
