//! The main loop in which every warp both loads and multiplies, with one block barrier a stage.

use warploom_kernel::{Type, Value};

use super::schedule::Multiplier;
use crate::epilogue::{Epilogue, Meeting};
use crate::kernel::{Context, await_previous_kernel, let_next_kernel_start};
use crate::loader::{Stream, ThreadLoader};
use crate::plan::Loading;
use crate::product::Seat;

pub(crate) fn in_lockstep(context: &Context<'_>) {
    let Context { k, design, scheduler, .. } = context;
    let seat = Seat::new(design, k.warp());
    let loaders = [0, 1].map(|side| ThreadLoader::new(context, side, k.thread()));
    let (multiplier, epilogue) = (Multiplier::new(context, seat), Epilogue::new(context, seat, k.warp()));
    Meeting::prepare(context);
    let_next_kernel_start(k);
    await_previous_kernel(k);
    scheduler.for_each(k.constant(Type::U32, 0), 1, |item| {
        let work = scheduler.work(item);
        let streams = loaders.each_ref().map(|loader| loader.start(&work, scheduler.steps));
        let main_loop = MainLoop { context, multiplier: &multiplier, streams };
        multiplier.product.start(&|| work.clone());
        match design.plan.stages {
            1 if design.plan.overwrites_its_stage() => main_loop.overwriting(),
            1 => main_loop.one_stage(),
            _ => main_loop.ring(),
        }
        epilogue.run(&*multiplier.product, epilogue.begin(&work, epilogue.load_rows(&work)));
        if design.plan.persistent {
            // The next tile's first loads go to memory that a slower warp may still be using.
            epilogue.drain();
            k.barrier();
        }
    });
    if !design.plan.persistent {
        epilogue.drain();
    }
}

struct MainLoop<'a, 'k> {
    context: &'a Context<'k>,
    multiplier: &'a Multiplier<'k>,
    streams: [Stream<'a, 'k>; 2],
}

impl<'k> MainLoop<'_, 'k> {
    fn one_stage(&self) {
        let k = self.context.k;
        let stage = k.constant(Type::U32, 0);
        k.for_range(0, self.context.scheduler.steps, |step| {
            self.fill(stage);
            self.publish(0);
            self.multiplier.run(stage, step.gt(0), |_| {});
            self.finish_reading();
            k.barrier();
        });
    }

    /// For a tile so large that only one stage fits. The next tile waits in registers, and is written as soon as
    /// every warp has read this one, which leaves the last inner step's multiplies to cover both barriers.
    fn overwriting(&self) {
        let Context { k, design, scheduler, .. } = self.context;
        let (stage, warps) = (k.constant(Type::U32, 0), &design.warps);
        // Compilers start a load before the store that frees its registers, which takes a second set. Without room
        // for one, a tile is fetched only in the step that writes it.
        let looks_ahead = warps.needed + warps.held <= warps.allowed;
        let prime = || self.streams.iter().for_each(Stream::prime);
        self.fill(stage);
        if looks_ahead {
            prime();
        }
        k.barrier();
        let overwrite = |meanwhile: &mut dyn FnMut()| {
            k.barrier();
            for stream in &self.streams {
                match looks_ahead {
                    true => (0..stream.tasks()).for_each(|task| stream.refill(task, stage)),
                    false => stream.flush(stage),
                }
            }
            meanwhile();
            k.barrier();
            stage
        };
        let carried = self.multiplier.carry(stage);
        k.for_range(0, scheduler.steps, |step| {
            if !looks_ahead {
                prime();
            }
            match &carried {
                Some(carried) => self.multiplier.run_carried(stage, carried, |_| {}, overwrite),
                None => {
                    self.multiplier.run(stage, step.gt(0), |_| {});
                    overwrite(&mut || {});
                }
            }
        });
    }

    /// While one stage is multiplied, the one before it is refilled. Tiles past the slice's end load as zeros.
    fn ring(&self) {
        let Context { k, design, scheduler, .. } = self.context;
        let (stages, bytes) = (design.plan.stages, design.memory.stage);
        (0..stages - 1).for_each(|stage| self.fill(k.constant(Type::U32, stage * bytes)));
        self.streams.iter().for_each(Stream::prime);
        self.publish(stages - 2);
        let (reading, writing) = (k.variable(Type::U32, 0), k.variable(Type::U32, (stages - 1) * bytes));
        let carried = self.multiplier.carry(k.constant(Type::U32, 0));
        k.for_range(0, scheduler.steps, |step| {
            let (stage, free) = (reading.get(), writing.get());
            let refill = |inner| self.refill(inner, free);
            let turn = || {
                self.finish_reading();
                self.publish(stages - 2);
                writing.set(stage);
                reading.set(stage.ne((stages - 1) * bytes).select(stage + bytes, 0));
                reading.get()
            };
            match &carried {
                Some(carried) => self.multiplier.run_carried(stage, carried, refill, |_| turn()),
                None => {
                    self.multiplier.run(stage, step.gt(0), refill);
                    turn();
                }
            }
        });
        if self.copies() && stages > 2 {
            // Zeros are still on their way to memory that is about to be reused or given up.
            k.wait_copies(0);
        }
    }

    fn copies(&self) -> bool {
        self.context.design.plan.loader == Loading::Async
    }

    fn fill(&self, stage: Value<'k>) {
        self.streams.iter().for_each(|stream| stream.fill(stage));
        if self.copies() {
            self.context.k.commit_copies();
        }
    }

    /// An inner step's share of the loads. They are dealt over the first half of a stage, to be done by its end.
    fn refill(&self, inner: u32, stage: Value<'k>) {
        let (inner, shares) = (inner as usize, self.context.design.geometry.depth.div_ceil(2) as usize);
        for stream in &self.streams {
            let tasks = (0..stream.tasks()).filter(|task| task * shares / stream.tasks() == inner);
            tasks.for_each(|task| stream.refill(task, stage));
        }
        if self.copies() && inner + 1 == shares {
            self.context.k.commit_copies();
        }
    }

    fn finish_reading(&self) {
        if self.context.design.geometry.is_asynchronous() {
            self.context.k.wait_multiplies(0);
        }
    }

    /// Makes all but the latest so many filled stages visible to every warp.
    fn publish(&self, pending: u32) {
        let k = self.context.k;
        if self.copies() {
            k.wait_copies(pending);
        }
        if self.context.design.geometry.is_asynchronous() {
            k.fence_proxy();
        }
        k.barrier();
    }
}
