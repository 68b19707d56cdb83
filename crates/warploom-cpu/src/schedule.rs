//! Sets the threads to the tiles of the output.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use warploom_core::{Problem, Result, ensure};

use crate::cut::{Cut, matrices, tile_scratch, waiting_bytes, work};
use crate::epilogue::{Epilogue, Results, Slot, Sums};
use crate::interrupt::Interrupt;
use crate::job::{Job, Outputs};
use crate::kernels::{Choice, Kernel, Partials, SplitK, small};
use crate::micro::release_registers;
use crate::operand::Reuse;
use crate::pack::Packer;
use crate::reduction::{self, Shares};
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, with_isa};
use crate::threads::Threads;
use crate::view::View;
use crate::view::output::{Output, Tile, Tiles};

/// The scratch memory of all threads together.
const TOTAL_SCRATCH: usize = 48 << 20;
/// Beyond this, a thread's sums no longer stay in its share of the last cache.
const THREAD_SCRATCH: usize = 6 << 20;
/// The multiply-adds that pay for waking a thread.
const THREAD_WORK: usize = 1 << 21;

pub(crate) fn run(set: InstructionSet, job: &Job, Outputs { mut tiled, reduced }: Outputs) -> Result<()> {
    let problem = &*job.problem;
    let shares = reduced.iter().map(|&(reduction, _)| Shares::new(reduction, problem));
    let shares = shares.collect::<Result<Vec<_>>>()?;
    if problem.is_empty() {
        // Only the reductions have a result.
    } else if small::suits_directly(problem) {
        run_small(set, job, &mut tiled)?;
    } else {
        // The bf16 instructions take subnormals as zero, and planes overflow early. Such numbers are rare, so the
        // product is tried with those, and runs again without if it meets one. That must not read what the first try
        // wrote, or make a row depend on the others.
        let can_retry = !problem.options.batch_invariant && job.operands.iter().all(Option::is_some);
        for can_retry in [can_retry, false] {
            let interrupt = Interrupt::new();
            run_tiles(Choice { set, can_retry }, job, &mut tiled, &shares, &interrupt)?;
            if !interrupt.needs_retry() {
                break;
            }
        }
    }
    for ((_, mut output), shares) in reduced.into_iter().zip(shares) {
        with_isa!(set, |isa| shares.finish(isa, problem.epilogue_type(), &mut output));
    }
    Ok(())
}

fn run_small(set: InstructionSet, job: &Job, output: &mut Output) -> Result<()> {
    let Problem { m, n, k, .. } = *job.problem;
    let ((shape, span), k) = (small::tile([m, n, k].map(|size| size as usize)), k as usize);
    let packer = Packer { set, element: job.problem.sum_type() };
    let workers = Workers::for_problem(&job.problem);
    workers.visit(
        &output.tiles(Cut::whole(shape), span, workers.count),
        small::SCRATCH_BYTES,
        &Interrupt::new(),
        &|mut tile, scratch| {
            let a = job.a.stored.series(tile.batch, tile.span).part(tile.rows.clone(), 0..k);
            let b = job.b.stored.series(tile.batch, tile.span).part(tile.columns.clone(), 0..k);
            small::multiply(packer, a, b, tile.series(0), scratch);
        },
    )
}

fn run_tiles(
    choice: Choice,
    job: &Job,
    output: &mut Output,
    shares: &[Shares],
    interrupt: &Interrupt,
) -> Result<()> {
    let (problem, k) = (&*job.problem, job.problem.k as usize);
    let (kernel, workers) = (&*choice.kernel(job, problem.m as usize), Workers::for_problem(problem));
    let split = if shares.is_empty() { split_k(choice.set, job, kernel, workers, interrupt)? } else { None };
    let (kernel, workers) = match &split {
        Some(split) => (split as _, if split.are_few() { Workers::ALONE } else { workers }),
        None => (kernel, workers),
    };
    let epilogue = with_isa!(choice.set, |isa| Epilogue::new(isa, job));
    let cut @ Cut { tile: shape, .. } = match shares {
        [] => workers.cut(problem, kernel),
        _ => Cut::whole([0, 1].map(|axis| reduction::tile(problem)[axis].min(output.shape()[axis]))),
    };
    // Each group has the kernel for its own rows.
    let tile_bytes = match &job.groups {
        None => tile_scratch(problem, kernel, shape) + cut.shared_bytes,
        Some(groups) => {
            let sizes = groups.iter().map(|rows| rows.len()).filter(|&rows| rows > 0);
            let bytes =
                |rows| tile_scratch(problem, &*choice.kernel(job, rows), [rows.min(shape[0]), shape[1]]);
            sizes.map(bytes).max().unwrap_or(0)
        }
    };

    let compute = |tile: Tile, kernel: &dyn Kernel, mut scratch: Scratch| {
        let (slots, size) = (scratch.take(epilogue.slots()), [tile.rows.len(), tile.columns.len()]);
        let [of_a, of_b] = [0, 1].map(|axis| match (cut.shares()[axis], tile.repeats[axis]) {
            (false, _) => Reuse::None,
            (true, false) => Reuse::Keep,
            (true, true) => Reuse::Packed,
        });
        let a = job.a.matrix(tile.batch).part(tile.rows.clone(), 0..k).with_reuse(of_a);
        let b = job.b.matrix(tile.batch).part(tile.columns.clone(), 0..k).with_reuse(of_b);
        // All of the tile's sums with one weight, to wait for those with the other or for their partners.
        let keep = |a, b, kept: &mut [u8], scratch: Scratch| {
            kernel.multiply(a, b, scratch, interrupt, &mut |corner, sums| {
                sums.copy_into(kept, corner, size[1])
            });
        };
        // The kernel's scratch starts at the same place for every tile that may repeat an operand.
        let room = waiting_bytes(problem, if job.groups.is_some() { size } else { shape });
        let (dtype, kept) = (problem.sum_type(), scratch.take::<u8>(room));
        let (kept_up, kept) =
            kept.split_at_mut(usize::from(problem.is_gated()) * size[0] * size[1] * dtype.bytes() as usize);
        let up = job.up.as_ref().map(|up| {
            keep(a, up.matrix(tile.batch).part(tile.columns.clone(), 0..k), kept_up, scratch.reborrow());
            View::of_rows(dtype, kept_up, size, size[1])
        });
        let a = if up.is_some() && of_a == Reuse::Keep { a.with_reuse(Reuse::Packed) } else { a };
        let mut results = Results { tile, partials: shares.iter().map(Shares::start).collect() };
        let mut finish = |[top, left]: [usize; 2], sums: View| {
            let place = [top..top + sums.shape()[0], left..left + sums.shape()[1]];
            let up = up.map(|up| up.part(place[0].clone(), place[1].clone()));
            epilogue.apply(&Sums { place, sums, up }, &mut results, slots);
        };
        if problem.epilogue.partners.is_empty() {
            kernel.multiply(a, b, scratch, interrupt, &mut finish);
        } else {
            keep(a, b, kept, scratch);
            finish([0, 0], View::of_rows(dtype, kept, size, size[1]));
        }
        for (shares, partial) in shares.iter().zip(&results.partials) {
            shares.keep(&results.tile, partial);
        }
    };
    let scratch_bytes = Scratch::bytes::<Slot>(epilogue.slots()) + tile_bytes;
    workers.visit(&output.tiles(cut, 1, workers.count), scratch_bytes, interrupt, &|mut tile, mut scratch| {
        let Some(groups) = &job.groups else { return compute(tile, kernel, scratch) };
        let first = groups.partition_point(|rows| rows.end <= tile.rows.start);
        let last = groups.partition_point(|rows| rows.start < tile.rows.end);
        for group in (first..last).filter(|&group| !groups[group].is_empty()) {
            let kernel = choice.kernel(job, groups[group].len());
            compute(tile.of_group(group, &groups[group]), &*kernel, scratch.reborrow());
        }
    })
}

/// Computes the splits of K, if the product is one matrix by one weight, and its `kernel` prefers that.
fn split_k(
    set: InstructionSet,
    job: &Job,
    kernel: &dyn Kernel,
    workers: Workers,
    interrupt: &Interrupt,
) -> Result<Option<Partials>> {
    let problem = &*job.problem;
    if !kernel.prefers_split_k()
        || problem.batch_count() > 1
        || problem.is_grouped()
        || problem.b.parts.len() > 1
    {
        return Ok(None);
    }
    let shape @ [m, n, k] = [problem.m, problem.n, problem.k].map(|size| size as usize);
    let Some(split) = SplitK::new(set, problem.sum_type(), shape, workers.count)? else { return Ok(None) };
    workers.run(usize::MAX, kernel.scratch_bytes([m, n], k), interrupt, &|scratch| {
        split.compute(
            kernel,
            [job.a.matrix(0), job.b.matrix(0)],
            workers.threads.index(),
            scratch,
            interrupt,
        );
    })?;
    Ok(Some(split.into_kernel()))
}

/// The threads that are worth waking for a product.
#[derive(Clone, Copy)]
struct Workers {
    threads: Threads,
    count: usize,
}

impl Workers {
    const ALONE: Self = Self { threads: Threads::None, count: 1 };

    fn for_problem(problem: &Problem) -> Self {
        let each = work([problem.m as usize, problem.n as usize], problem.k as usize);
        let useful = (matrices(problem) as f64 * each / THREAD_WORK as f64) as usize;
        let threads = if useful > 1 { Threads::current() } else { Threads::None };
        Self { threads, count: useful.clamp(1, threads.count()) }
    }

    /// The cut with which they finish first.
    fn cut(self, problem: &Problem, kernel: &dyn Kernel) -> Cut {
        Cut::quickest(problem, kernel, self.count, THREAD_SCRATCH.min(TOTAL_SCRATCH / self.threads.count()))
    }

    /// Has one of the threads visit each of the `tiles` with so much scratch, unless the product is interrupted.
    fn visit(
        self,
        tiles: &Tiles,
        scratch_bytes: usize,
        interrupt: &Interrupt,
        visit: &(dyn Fn(Tile, Scratch) + Sync),
    ) -> Result<()> {
        self.run(tiles.count(), scratch_bytes, interrupt, &|mut scratch| {
            tiles.drain(self.threads.index(), |tile| {
                visit(tile, scratch.reborrow());
                if interrupt.should_stop() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        })
    }

    /// Has up to `most` of the threads call `drain`, each with its own scratch. Each call goes on until no work is
    /// left.
    fn run(
        self,
        most: usize,
        scratch_bytes: usize,
        interrupt: &Interrupt,
        drain: &(dyn Fn(Scratch) + Sync),
    ) -> Result<()> {
        // A thread that finds no memory leaves the work to the others.
        let has_begun = AtomicBool::new(false);
        let work = || {
            Scratch::with(scratch_bytes, |scratch| {
                // The threads all read this line, so it is written as seldom as can be.
                if !has_begun.load(Relaxed) {
                    has_begun.store(true, Relaxed);
                }
                drain(scratch);
                release_registers();
            });
        };
        self.threads.run_and_wait(self.count.min(most), &work, &|| _ = interrupt.should_stop());
        ensure!(
            has_begun.into_inner(),
            OutOfMemory,
            "the host has no memory for {scratch_bytes} bytes of scratch"
        );
        interrupt.outcome()
    }
}
