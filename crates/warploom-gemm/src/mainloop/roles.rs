//! The main loop in which some warps only load and the others only multiply.

use warploom_kernel::{Type, Value};

use super::TURN_BARRIERS;
use super::batches::Batches;
use super::ring::{Ring, Stage};
use super::schedule::Multiplier;
use super::stagger::Stagger;
use crate::epilogue::{Deferred, Epilogue, Meeting, StripLoader};
use crate::kernel::{Context, await_previous_kernel, let_next_kernel_start};
use crate::loader::{TensorLoader, ThreadLoader};
use crate::plan::Loading;
use crate::product::Seat;
use crate::scheduler::Work;

pub(crate) fn with_roles(context: &Context<'_>) {
    let Context { k, design, .. } = context;
    let (plan, warps, warp, ring) = (&design.plan, design.warps, k.warp(), Ring::new(context));
    let copy_engine =
        (plan.loader == Loading::Tma).then(|| [0, 1].map(|side| TensorLoader::new(context, side)));
    if let Some(loaders) = &copy_engine {
        k.when(warp.eq(warps.multiplying), || {
            k.when(k.elect(), || {
                loaders.iter().for_each(TensorLoader::prepare);
                ring.init(warps.crew);
            });
        });
        let in_cluster = || {
            k.cluster_arrive_relaxed();
            k.cluster_wait();
        };
        k.if_else(context.cluster.sharers().gt(1), in_cluster, || k.barrier());
    }
    Meeting::prepare(context);
    match is_late(context) {
        Some(is_late) => k.when(!is_late, || let_next_kernel_start(k)),
        None => let_next_kernel_start(k),
    }
    let load = || {
        k.name_role("loader");
        warps.loader_budget.inspect(|&registers| k.lower_registers(registers));
        match &copy_engine {
            Some(loaders) => k.when(warp.eq(warps.multiplying), || {
                k.when(k.elect(), || load_boxes(context, &ring, loaders))
            }),
            None => k.if_else(
                warp.lt(warps.multiplying + plan.loaders.0[0]),
                || load_vectors(context, &ring, 0, warps.multiplying),
                || load_vectors(context, &ring, 1, warps.multiplying + plan.loaders.0[0]),
            ),
        }
    };
    let multiply = || {
        k.name_role("multiplier");
        warps.loader_budget.inspect(|_| k.raise_registers(warps.allowed));
        Crew::new(context, &ring, warp).run();
    };
    k.if_else(warp.ge(warps.multiplying), load, multiply);
}

/// Whether the next kernel may start only once the one before this has ended, if that can matter. Where a core has
/// room for two blocks and this kernel takes one, an earlier start would pair up one kernel's blocks on few cores.
fn is_late<'k>(Context { k, design, .. }: &Context<'k>) -> Option<Value<'k>> {
    (design.grid_tiles.is_some() && design.plan.blocks > 1)
        .then(|| k.blocks().le(k.argument(design.job.cores)))
}

/// One thread keeps the copy engine a ring's length ahead of the multiplies.
fn load_boxes<'k>(context: &Context<'k>, ring: &Ring<'k>, loaders: &[TensorLoader<'k>; 2]) {
    let Context { k, design, scheduler, .. } = context;
    let (plan, bytes) = (&design.plan, design.copied_bytes());
    let load = |side: usize, work: &Work<'k>, step: Value<'k>, stage: Stage<'k>| {
        ring.counter(stage)
            .inspect(|&counter| loaders[side].load(work, step * plan.tile[2], stage.offset, counter));
    };
    // A constant factor's first stages are loaded while the previous kernel is still running.
    let early = design.job.constant.iter().position(|&constant| constant);
    let ahead = k.variable(Type::U32, 0);
    let work = scheduler.work(scheduler.first());
    // Any factor may be brought as far as the cache, which later writes still reach. One block does that for all
    // that read a tile.
    let warm = |side: usize, from: u32| {
        let warms = scheduler.starts_at_once() & work.corner[1 - side].eq(0);
        let steps = warms.select(scheduler.steps.min(k.argument(plan.warm.into())), 0);
        k.for_range(from, steps, |step| loaders[side].warm(&work, step * plan.tile[2]));
    };
    if let Some(side) = early {
        let count = scheduler.steps.min(design.early_stages());
        k.for_range(0, count, |step| {
            ring.commit(ring.stage(step), bytes);
            load(side, &work, step, ring.stage(step));
        });
        warm(1 - side, 0);
        warm(side, plan.stages);
        await_previous_kernel(k);
        k.for_range(0, count, |step| load(1 - side, &work, step, ring.stage(step)));
        ring.skip(count);
        ahead.set(count);
    } else {
        (0..2).for_each(|side| warm(side, 0));
        await_previous_kernel(k);
    }
    let strips = StripLoader::new(context);
    scheduler.for_each(k.constant(Type::U32, 0), 1, |item| {
        let work = scheduler.work(item);
        k.for_range(ahead.get(), scheduler.steps, |step| {
            let stage = ring.current();
            ring.acquire(stage);
            ring.commit(stage, bytes);
            (0..2).for_each(|side| load(side, &work, step, stage));
            ring.advance();
        });
        for strip in 0..design.strips.count {
            let stage = ring.current();
            ring.acquire(stage);
            ring.commit(stage, design.strips.bytes());
            ring.counter(stage).inspect(|&counter| strips.load(&work, strip, stage.offset, counter));
            ring.advance();
        }
        ahead.set(0);
    });
    ring.close();
}

/// The warps from `first_warp` on load one side.
fn load_vectors<'k>(context: &Context<'k>, ring: &Ring<'k>, side: usize, first_warp: u32) {
    let Context { k, design, scheduler, .. } = context;
    let loader = ThreadLoader::new(context, side, k.thread() - first_warp * k.target().hardware.warp_size);
    await_previous_kernel(k);
    scheduler.for_each(k.constant(Type::U32, 0), 1, |item| {
        let stream = loader.start(&scheduler.work(item), scheduler.steps);
        k.for_range(0, scheduler.steps, |_| {
            let stage = ring.current();
            ring.acquire(stage);
            stream.fill(stage.offset);
            if design.plan.loader == Loading::Async {
                k.commit_copies();
                k.wait_copies(0);
            }
            if design.geometry.is_asynchronous() {
                k.fence_proxy();
            }
            ring.commit(stage, 0);
            ring.advance();
        });
    });
    ring.close();
}

/// The warps that multiply one tile together.
struct Crew<'a, 'k> {
    context: &'a Context<'k>,
    ring: &'a Ring<'k>,
    warp: Value<'k>,
    index: Value<'k>,
    multiplier: Multiplier<'k>,
    epilogue: Epilogue<'k>,
}

impl<'a, 'k> Crew<'a, 'k> {
    fn new(context: &'a Context<'k>, ring: &'a Ring<'k>, warp: Value<'k>) -> Self {
        let (design, seat) = (context.design, Seat::new(context.design, warp));
        let index = warp / design.warps.crew % design.plan.crews();
        Self {
            context,
            ring,
            warp,
            index,
            multiplier: Multiplier::new(context, seat),
            epilogue: Epilogue::new(context, seat, warp),
        }
    }

    fn run(&self) {
        let Context { k, design, scheduler, .. } = self.context;
        let deferred = design.plan.defer.then(|| Deferred::new(self.context, &self.epilogue));
        self.ring.open();
        if design.plan.pingpong {
            self.ring.skip(self.index * scheduler.steps);
            k.when(self.index.eq(1), || self.pass_turn());
        }
        await_previous_kernel(k);
        is_late(self.context).inspect(|&is_late| k.when(is_late, || let_next_kernel_start(k)));
        scheduler.for_each(self.index, design.plan.crews(), |item| {
            self.multiplier.product.start(&|| scheduler.work(item));
            let (product, work) = (&*self.multiplier.product, scheduler.work(item));
            let rows = self.epilogue.load_rows(&work);
            let last_stage = self.multiply_tile(item, deferred.as_ref());
            // The last multiplies hide the wait for the epilogue's first operands.
            let tile = self.epilogue.begin(&work, rows);
            last_stage.inspect(|&stage| self.release(stage, 0));
            self.with_strips(|| match &deferred {
                Some(deferred) => deferred.hold(product, &tile),
                None => self.epilogue.run(product, tile),
            });
        });
        deferred.inspect(Deferred::flush);
        self.epilogue.drain();
    }

    /// Keeps the stages that hold the epilogue's operands while it runs.
    fn with_strips(&self, finish: impl FnOnce()) {
        let take = |_| {
            let stage = self.ring.wait();
            self.ring.advance();
            stage.index
        };
        let stages: Vec<_> = (0..self.context.design.strips.count).map(take).collect();
        let Some(&first) = stages.first() else { return finish() };
        self.epilogue.find_strips_at(first);
        finish();
        // The copy engine refills what these lanes have read, and one of them releases for all.
        self.context.k.fence_proxy();
        self.context.k.warp_barrier();
        stages.into_iter().for_each(|stage| self.ring.release(stage));
    }

    /// Gives the stage that multiplies are still reading, if any are.
    fn multiply_tile(&self, item: Value<'k>, deferred: Option<&Deferred<'_, 'k>>) -> Option<Value<'k>> {
        let (Context { k, design, scheduler, .. }, ring) = (self.context, self.ring);
        if design.runs_in_batches() {
            Batches { context: self.context, ring, product: &*self.multiplier.product }.multiply_tile();
            return None;
        }
        let (plan, steps) = (&design.plan, scheduler.steps);
        if plan.pingpong {
            k.named_barrier(self.index + TURN_BARRIERS, self.turn_threads());
        }
        // Multiplies that complete later run on into the next step, so each step releases the stage before its own.
        let lags = design.geometry.is_asynchronous() && plan.stages > 1;
        let previous = k.variable(Type::U32, 0);
        let stagger = Stagger::new(self.context, self.warp, item);
        let step = |index: Value<'k>| {
            let first = index.as_constant() == Some(0);
            stagger.filter(|_| !first).inspect(|stagger| stagger.before(index));
            let stage = ring.wait();
            self.multiplier.run(stage.offset, k.constant(Type::Bool, !first), |_| {});
            if !lags {
                self.release(stage.index, 0);
            } else if !first {
                self.release(previous.get(), 1);
            }
            previous.set(stage.index);
            ring.advance();
        };
        let mut done = k.constant(Type::U32, 0);
        if design.geometry.is_asynchronous() {
            step(done);
            done = done + 1;
        }
        if let Some(deferred) = deferred {
            let turns = deferred.turns();
            k.for_range(0, turns, |turn| {
                deferred.take_turn(turn);
                k.when((done + turn).lt(steps), || step(done + turn));
            });
            done = done + turns;
        }
        k.for_range(done, steps, step);
        stagger.inspect(Stagger::after_last);
        if plan.pingpong {
            self.pass_turn();
            ring.skip(steps);
        }
        lags.then(|| previous.get())
    }

    /// Releases a stage once it has been read, which leaves so many groups of multiplies in flight.
    fn release(&self, stage: Value<'k>, in_flight: u32) {
        let Context { k, design, .. } = self.context;
        if design.geometry.is_asynchronous() {
            k.wait_multiplies(in_flight);
        } else if design.plan.loader == Loading::Tma {
            // Without the fence, the release can overtake slow reads and let the copy engine overwrite their data.
            k.fence_proxy();
            // One lane releases for all.
            k.warp_barrier();
        }
        self.ring.release(stage);
    }

    /// Lets the other crew multiply, while this one runs its epilogue.
    fn pass_turn(&self) {
        self.context.k.named_arrive((self.index ^ 1) + TURN_BARRIERS, self.turn_threads());
    }

    fn turn_threads(&self) -> u32 {
        self.context.design.warps.multiplying * self.context.k.target().hardware.warp_size
    }
}
