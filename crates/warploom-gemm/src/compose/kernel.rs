//! The main kernel: each part built from its spec, and joined.

use warploom_core::Result;
use warploom_kernel::{Barrier, Builder, Capability, Launch, Target, Type, Value};

use super::Design;
use crate::epilogue::{Deferred, Epilogue};
use crate::load::{
    LoadSpec, ThreadLoadSpec, ThreadLoader, TmaProducer, prefetch_by_threads, produce_with_threads,
};
use crate::mma::{Accumulate, Mma, Warp};
use crate::pipeline::{ConsumerLoop, KLoop, LockstepLoop};
use crate::problem::Part;
use crate::reduce::{Partials, Reducer, SerialSlices};
use crate::schedule::{OutputTile, Scheduler, TileMarks, Work, await_previous_kernel, let_next_kernel_start};
use crate::stage::{Ring, Stages, Vote};

/// The kernel of `design`, called `name`. `step` is the caller's accumulate step, if any.
pub(super) fn launch(
    name: &str,
    design: &Design,
    target: &Target,
    step: Option<&dyn Accumulate>,
) -> Result<Launch> {
    let Design { plan, gemm, .. } = design;
    let k = Builder::new(name, target, design.warps.total * target.hardware.warp_size);
    k.set_cluster(plan.cluster());
    k.set_blocks_per_core(plan.blocks);
    for operand in gemm.operands.iter().filter(|operand| operand.constant) {
        // Block scales change with the activations, so the promise covers only those of codes.
        let scales = operand.parts.iter().flat_map(Part::sidecars).filter(|_| operand.codes().is_some());
        let terms = operand.terms.iter().flat_map(|term| &term.parts);
        let tensors = operand.parts.iter().map(|part| &part.data).chain(scales).chain(terms);
        tensors.for_each(|tensor| k.promise_constant(tensor.address.buffer));
    }
    let kernel = Kernel::new(&k, design, step);
    match &design.load {
        LoadSpec::Threads(loads) if !plan.is_warp_specialized() => kernel.in_lockstep(loads),
        _ => kernel.warp_specialized(),
    }
    drop(kernel);
    let launch = k.finish(design.schedule.clusters * plan.cluster())?;
    let (most_per_sm, is_dependent) = (design.schedule.most_per_sm, launch.is_dependent && plan.overlap);
    Ok(Launch { written_once: gemm.scattered_buffers(), most_per_sm, is_dependent, ..launch })
}

/// What all of a block's warps share.
struct Kernel<'k> {
    k: &'k Builder,
    design: &'k Design,
    step: Option<&'k dyn Accumulate>,
    scheduler: Scheduler<'k>,
    stages: Stages<'k>,
    mbarriers: Barrier<'k>,
    epilogue_memory: Value<'k>,
    reducer: Reducer<'k>,
    /// If the product is in planes or repairs one, its marks. In planes, also the consumer's vote on them.
    marks: Option<TileMarks<'k>>,
    vote: Option<Vote<'k>>,
}

impl<'k> Kernel<'k> {
    fn new(k: &'k Builder, design: &'k Design, step: Option<&'k dyn Accumulate>) -> Self {
        let Design { stages: layout, memory, epilogue, reduce, .. } = design;
        let first = k.shared_at("stages", 0, layout.bytes * layout.count);
        let place = |name, offset, bytes| if bytes == 0 { first } else { k.shared_at(name, offset, bytes) };
        let mbarriers = Barrier::at(place("barriers", memory.mbarriers, memory.vote - memory.mbarriers));
        let stages =
            Stages::new(layout, first, || place("scales", memory.scales, memory.mbarriers - memory.scales));
        let epilogue_memory = place("epilogue", memory.epilogue, epilogue.bytes() + reduce.bytes);
        let (buffer, full) =
            ((epilogue_memory, epilogue.bytes()), mbarriers.nth(layout.count * layout.mbarriers()));
        let index_memory = memory.groups.map(|offset| place("groups", offset, design.schedule.index_bytes));
        let scheduler = Scheduler::new(k, &design.schedule, &design.gemm, index_memory);
        let reducer = Reducer { spec: *reduce, rank: scheduler.cluster.rank, buffer, full };
        let marks = design.gemm.marks.as_ref().map(|marks| TileMarks::new(k, marks));
        let vote = design
            .mma
            .in_planes
            .then(|| Vote::new(&design.plan, place("vote", memory.vote, Vote::bytes(&design.plan))));
        Self { k, design, step, scheduler, stages, mbarriers, epilogue_memory, reducer, marks, vote }
    }

    /// The loader of the operand on `side`, for number `thread` among the threads that load it.
    fn loader(&self, specs: &'k [ThreadLoadSpec; 2], side: usize, thread: Value<'k>) -> ThreadLoader<'k> {
        let gemm = &self.design.gemm;
        let padding = self.step.map(|custom| custom.padding(self.k, Type::holding(gemm.compute)));
        ThreadLoader::new(&specs[side], &gemm.operands[side], self.stages, thread, padding)
    }

    /// The multiplies and the epilogue of `warp`.
    fn consumer(&self, warp: Warp<'k>) -> (Mma<'k>, Epilogue<'k>) {
        let Design { gemm, epilogue, reduce, mma, .. } = self.design;
        let (offset, bytes) = (self.design.memory.exchange, mma.exchange_bytes);
        let exchange = (bytes > 0).then(|| self.k.shared_at("exchange", offset, bytes));
        let memory = (self.epilogue_memory, self.reducer.full.nth(reduce.mbarriers()));
        let mma = Mma::new(warp, gemm, self.step, exchange);
        (mma, Epilogue::new(epilogue, gemm, warp, memory, &self.reducer))
    }

    /// Whether `tile`, whose K loop has ended in `mma`, goes on to its epilogue. One in planes may be marked instead.
    fn passes_guard(&self, mma: &Mma<'k>, tile: &OutputTile<'k>) -> Value<'k> {
        let (Some(fails), Some(vote), Some(marks)) = (mma.join_planes(tile), &self.vote, &self.marks) else {
            return self.k.constant(Type::Bool, true);
        };
        let is_marked = vote.any(fails);
        marks.set(tile, is_marked);
        !is_marked
    }

    /// Every warp both loads and multiplies.
    fn in_lockstep(&self, loads: &'k [ThreadLoadSpec; 2]) {
        let Self { k, design, .. } = *self;
        let warp = Warp::new(&design.mma, self.stages, k.warp());
        let loaders = [0, 1].map(|side| self.loader(loads, side, k.thread()));
        let (mma, epilogue) = self.consumer(warp);
        let slices = SerialSlices::new(k, &design.gemm, &design.plan);
        self.reducer.init();
        if design.plan.warm > 0 && k.target().has(Capability::DependentLaunch) {
            let first = self.scheduler.expected_work(self.scheduler.first());
            prefetch_by_threads(&design.gemm, &design.plan, &self.scheduler, &first);
        }
        await_previous_kernel(k);
        // Not before: several kernels' blocks would wait on the SMs at once, and pile onto those that have room first.
        let_next_kernel_start(k);
        self.scheduler.index_groups();
        self.scheduler.for_each(|item| {
            let work = self.scheduler.work(item);
            let repaired = self.marks.as_ref().filter(|_| !design.mma.in_planes);
            k.when(repaired.map_or(k.constant(Type::Bool, true), |marks| marks.covers(&work.tile)), || {
                slices.run(&mma, &work, |slice| {
                    LockstepLoop::run(&design.k_loop, &loaders, &mma, slice);
                    // The next slice's first loads go to stages that a slower warp may still be reading.
                    slices.are_several().then(|| k.barrier());
                });
                k.when(self.passes_guard(&mma, &work.tile), || {
                    let mut tile = epilogue.begin(&work.tile, self.scheduler.is_last(&work));
                    epilogue.prefetch(&mut tile);
                    epilogue.run(&mma, tile);
                });
            });
            epilogue.drain();
            if design.plan.persistent {
                // The next tile's first loads go to memory that a slower warp may still be using.
                k.barrier();
            }
        });
    }

    /// The first warps consume, and the others produce.
    fn warp_specialized(&self) {
        let Self { k, design: design @ Design { plan, warps, .. }, ref scheduler, .. } = *self;
        let (warp, sharers) = (k.warp(), scheduler.cluster.sharers());
        let ring = Ring::new(&design.stages, self.mbarriers, sharers, warps.total * k.warp_size());
        let in_one_thread = |body: &dyn Fn()| k.when(warp.eq(warps.multiplying), || k.when(k.elect(), body));
        let branch = |produce: &dyn Fn()| {
            self.reducer.init();
            k.when(!self.starts_next_late(), || let_next_kernel_start(k));
            scheduler.index_groups();
            let producer = || {
                // `warploom check --json` reports the roles by these names.
                k.name_role("loader");
                warps.producer_budget.inspect(|&registers| k.lower_registers(registers));
                produce();
            };
            k.if_else(warp.ge(warps.multiplying), producer, || self.consume(&ring, warp));
        };
        match &design.load {
            LoadSpec::Tma(spec) => {
                let producer = TmaProducer::new(*spec, &design.gemm, scheduler, &ring, self.stages);
                in_one_thread(&|| {
                    producer.prefetch_maps();
                    ring.init(plan.consumer_warps());
                });
                let in_cluster = || {
                    k.cluster_arrive_relaxed();
                    k.cluster_wait();
                };
                k.if_else(sharers.gt(1), in_cluster, || k.barrier());
                if design.gemm.grouped_axis().is_some() {
                    in_one_thread(&|| producer.prefetch_likely_group());
                }
                branch(&|| in_one_thread(&|| producer.run()));
            }
            LoadSpec::Threads(loads) => branch(&|| {
                let first = [warps.multiplying, warps.multiplying + plan.loaders.0[0]];
                let produce = |side: usize| {
                    let loader = self.loader(loads, side, k.thread() - first[side] * k.warp_size());
                    produce_with_threads(k, &loader, scheduler, &ring, design.mma.is_asynchronous());
                };
                k.if_else(warp.lt(first[1]), || produce(0), || produce(1));
            }),
        }
    }

    /// The whole life of the consumer warp number `warp`.
    fn consume(&self, ring: &Ring<'k>, warp: Value<'k>) {
        let Self { k, design: design @ Design { k_loop: spec, warps, .. }, ref scheduler, .. } = *self;
        k.name_role("multiplier");
        warps.producer_budget.inspect(|_| k.raise_registers(warps.allowed));
        // Under this loop, ptxas would spill the place in the ring if the producer's had the same variables.
        let own = (spec.kind == KLoop::Carrying).then(|| ring.anew());
        let (ring, warp) = (own.as_ref().unwrap_or(ring), Warp::new(&design.mma, self.stages, warp));
        let index = warp.index / design.plan.consumer_warps() % spec.consumers;
        let (mma, epilogue) = self.consumer(warp);
        let deferred = Deferred::new(&epilogue, design.schedule.k_steps);
        let partials = design.partials.as_ref().map(|spec| Partials::new(spec, scheduler.cluster, &mma));
        let k_loop = ConsumerLoop { k, spec, stages: &design.stages, scheduler, ring, mma: &mma, index };
        let slices = SerialSlices::new(k, &design.gemm, &design.plan);
        k_loop.open();
        await_previous_kernel(k);
        k.when(self.starts_next_late(), || let_next_kernel_start(k));
        scheduler.for_every(index, spec.consumers, |item| {
            mma.clear();
            let work = scheduler.work(item);
            mma.start(&work);
            let mut tile = epilogue.begin(&work.tile, self.scheduler.is_last(&work));
            let multiply = |part: &Work<'k>| k_loop.run(part, deferred.as_ref(), epilogue.fetch(&work.tile));
            let handover = || partials.as_ref().zip(scheduler.handover(&work));
            if let Some((partials, (resumes, sum))) =
                handover().and_then(|(partials, it)| Some((partials, it.resumed?)))
            {
                k.when(resumes, || partials.resume(sum));
            }
            let last_stage = if slices.are_several() {
                slices.run(&mma, &work, |slice| {
                    mma.clear();
                    mma.start(slice);
                    multiply(slice).inspect(|&stage| k_loop.release(stage, 0));
                });
                None
            } else {
                multiply(&work)
            };
            let passes = self.passes_guard(&mma, &work.tile);
            // The last multiplies hide the wait for the epilogue's first inputs.
            epilogue.prefetch(&mut tile);
            last_stage.inspect(|&stage| k_loop.release(stage, 0));
            k_loop.with_inputs(|first_strip| {
                first_strip.inspect(|&stage| epilogue.find_strips_at(stage));
                let finish = || match &deferred {
                    Some(deferred) => deferred.hold(&mma, &tile),
                    None => epilogue.run(&mma, tile),
                };
                let Some((partials, handover)) = handover() else {
                    return k.when(passes, finish);
                };
                let help = || {
                    partials.give(handover.given);
                    if handover.resumed.is_some() {
                        partials.announce([handover.given, handover.given + 1]);
                    }
                    deferred.iter().for_each(Deferred::forget);
                };
                k.if_else(handover.gives, help, || {
                    handover.taken.inspect(|&sums| partials.take(sums));
                    finish();
                });
            });
        });
        deferred.inspect(Deferred::flush);
        partials.zip(scheduler.given()).inspect(|(partials, given)| partials.announce(*given));
        epilogue.drain();
    }

    /// Whether the next kernel may start only once the one before this has ended. Where an SM has room for two blocks
    /// of a dequantising kernel and this one takes one, an earlier start would pair up one kernel's blocks on few SMs.
    fn starts_next_late(&self) -> Value<'k> {
        let Self { k, design: Design { plan, gemm, mma, .. }, .. } = *self;
        if mma.dequantizes && plan.blocks > 1 {
            k.blocks().le(k.argument(gemm.sms).named("sm_count"))
        } else {
            k.constant(Type::Bool, false)
        }
    }
}
