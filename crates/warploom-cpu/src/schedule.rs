//! Picks the kernel, cuts the output into tiles, and sets the threads to them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use warploom_core::{DType, Problem, Reduction, Result, ensure};

use crate::epilogue::{Epilogue, Results, Slot, Sums};
use crate::interrupt::Interrupt;
use crate::job::{Job, Outputs};
use crate::packed::Packed;
use crate::reduction::{self, Partial};
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::thin::{self, Thin};
use crate::thin_coded::ThinCoded;
use crate::threads::Threads;
use crate::view::{Output, Tile, View};
use crate::weight::Weight;

/// A way to compute one tile's sums. An element's bits do not depend on how the output is cut into tiles.
pub(crate) trait Kernel: Sync {
    /// Tiles start at multiples of this shape, so only the last of a row has columns that fill no vector.
    fn granule(&self) -> [usize; 2];

    /// How many tiles each thread should get at least. More even out the threads' pace, but reuse less.
    fn tiles_per_thread(&self) -> usize;

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize;

    /// Multiplies, and gives each block of full sums to `finish` with the position of its first element.
    fn multiply(
        &self,
        a: View,
        b: Weight,
        scratch: Scratch,
        interrupt: &Interrupt,
        finish: &mut dyn FnMut([usize; 2], View),
    );
}

/// The scratch memory of all threads together.
const TOTAL_SCRATCH: usize = 48 << 20;
/// Beyond this, a thread's sums no longer stay in its share of the last cache.
const THREAD_SCRATCH: usize = 6 << 20;
/// The multiply-adds that pay for waking a thread.
const THREAD_WORK: usize = 1 << 21;
/// Fetching and packing an element, or finishing one, takes about as long as this many multiply-adds.
const ELEMENT_WORK: usize = 24;

/// The kernel for matrices or groups of so many rows.
fn kernel<'a, I: Isa + 'a>(isa: I, job: &Job, rows: usize) -> Box<dyn Kernel + 'a> {
    let problem = &*job.problem;
    let is_thin = [&job.b].into_iter().chain(&job.up).all(|b| thin::suits(problem, rows, b.matrix(0)));
    let bytes = problem.a.data().dtype.bytes() == 1 && problem.b.data().dtype.bytes() == 1;
    let sums = problem.sum_type();
    match sums {
        _ if is_thin && problem.b.format.packing().is_some() => Box::new(ThinCoded(isa)),
        DType::F32 if is_thin => Box::new(Thin::<I, f32>::new(isa, sums)),
        DType::F64 if is_thin => Box::new(Thin::<I, f64>::new(isa, sums)),
        DType::I64 if is_thin => Box::new(Thin::<I, i64>::new(isa, sums)),
        _ if is_thin => Box::new(Thin::<I, i32>::new(isa, sums)),
        DType::F32 => Box::new(Packed::<I, f32, f32>::new(isa, sums)),
        DType::F64 => Box::new(Packed::<I, f64, f64>::new(isa, sums)),
        DType::I64 => Box::new(Packed::<I, i64, i64>::new(isa, sums)),
        _ if bytes => Box::new(Packed::<I, f32, i32>::new(isa, sums)),
        _ => Box::new(Packed::<I, i32, i32>::new(isa, sums)),
    }
}

pub(crate) fn run<I: Isa>(isa: I, job: &Job, outputs: Outputs) -> Result<()> {
    let problem = &*job.problem;
    let for_small_groups = job.groups.as_ref().map(|_| kernel(isa, job, thin::MAX_ROWS));
    let kernels = (&*kernel(isa, job, problem.m as usize), for_small_groups.as_deref());
    let Outputs { tiled, reduced } = outputs;
    let reductions: Vec<_> = reduced.iter().map(|&(reduction, _)| reduction).collect();
    let partials = run_tiles(job, tiled, &reductions, kernels, &Epilogue::new(isa, job))?;
    for ((reduction, mut output), partials) in reduced.into_iter().zip(partials) {
        if !output.shape().contains(&0) {
            reduction::finish(isa, problem.epilogue_type(), reduction.fold, partials, &mut output);
        }
    }
    Ok(())
}

/// Gives every tile's share of each reduction.
fn run_tiles(
    job: &Job,
    mut output: Output,
    reductions: &[Reduction],
    (kernel, for_small_groups): (&dyn Kernel, Option<&dyn Kernel>),
    epilogue: &Epilogue,
) -> Result<Vec<Vec<Partial>>> {
    let (problem, k) = (&*job.problem, job.problem.k as usize);
    let mut partials = reductions.iter().map(|_| Vec::new()).collect::<Vec<_>>();
    if problem.is_empty() {
        return Ok(partials);
    }
    let ((threads, count), best) = cut(problem, kernel);
    let shape = if reductions.is_empty() {
        best
    } else {
        [0, 1].map(|axis| reduction::TILE[axis].min(output.shape()[axis]))
    };
    let (tiles, shared_partials) = (output.tiles(shape), Mutex::new(&mut partials));
    let small = for_small_groups.map_or(0, |kernel| kernel.scratch_bytes([thin::MAX_ROWS, shape[1]], k));
    let scratch_bytes =
        Scratch::bytes::<Slot>(epilogue.slots()) + tile_scratch(problem, kernel, shape) + small;
    // A thread that finds no memory leaves the tiles to the others.
    let is_done = AtomicBool::new(false);
    let interrupt = &Interrupt::new();
    let work = || {
        Scratch::with(scratch_bytes, |mut scratch| {
            is_done.store(true, Relaxed);
            let slots = scratch.take(epilogue.slots());
            let kept = scratch.take(kept_bytes(problem, shape));
            let mut compute = |tile: Tile, kernel: &dyn Kernel| {
                let a = job.a.matrix(tile.batch).part(tile.rows.clone(), 0..k);
                let b = job.b.matrix(tile.batch).part(0..k, tile.columns.clone());
                let up = job.up.as_ref().map(|up| up.matrix(tile.batch).part(0..k, tile.columns.clone()));
                let up =
                    up.map(|up| keep(kernel, problem.sum_type(), a, up, scratch.reborrow(), interrupt, kept));
                let partials = reductions.iter().map(|&reduction| Partial::new(reduction, &tile)).collect();
                let mut results = Results { tile, partials };
                kernel.multiply(a, b, scratch.reborrow(), interrupt, &mut |[top, left], sums| {
                    let place = [top..top + sums.shape()[0], left..left + sums.shape()[1]];
                    let up = up.map(|up| up.part(place[0].clone(), place[1].clone()));
                    epilogue.apply(&Sums { place, sums, up }, &mut results, slots);
                });
                for (index, partial) in results.partials.into_iter().enumerate() {
                    shared_partials.lock().unwrap_or_else(PoisonError::into_inner)[index].push(partial);
                }
            };
            tiles.drain(|mut tile| {
                if interrupt.should_stop() {
                    return;
                }
                let Some(groups) = &job.groups else { return compute(tile, kernel) };
                for (group, rows) in groups.iter().enumerate() {
                    let part = tile.of_group(group, rows);
                    if !part.rows.is_empty() {
                        compute(
                            part,
                            for_small_groups.filter(|_| rows.len() <= thin::MAX_ROWS).unwrap_or(kernel),
                        );
                    }
                }
            });
        });
    };
    threads.run_and_wait(count.min(tiles.count()), &work, &|| _ = interrupt.should_stop());
    interrupt.outcome()?;
    ensure!(is_done.into_inner(), OutOfMemory, "the host has no memory for {scratch_bytes} bytes of scratch");
    Ok(partials)
}

/// Multiplies into `kept`, where the sums with a second weight wait for those with the first.
fn keep<'a>(
    kernel: &dyn Kernel,
    dtype: DType,
    a: View,
    b: Weight,
    scratch: Scratch,
    interrupt: &Interrupt,
    kept: &'a mut [u8],
) -> View<'a> {
    let (shape, size) = ([a.shape()[0], b.shape()[1]], dtype.bytes() as usize);
    kernel.multiply(a, b, scratch, interrupt, &mut |[top, left], sums| {
        for row in 0..sums.shape()[0] {
            let bytes = sums.run(row, 0, sums.shape()[1]);
            kept[((top + row) * shape[1] + left) * size..][..bytes.len()].copy_from_slice(bytes);
        }
    });
    View::of_rows(dtype, kept, shape, shape[1])
}

fn kept_bytes(problem: &Problem, [rows, columns]: [usize; 2]) -> usize {
    if problem.is_gated() { rows * columns * problem.sum_type().bytes() as usize } else { 0 }
}

fn tile_scratch(problem: &Problem, kernel: &dyn Kernel, tile: [usize; 2]) -> usize {
    Scratch::bytes::<u8>(kept_bytes(problem, tile)) + kernel.scratch_bytes(tile, problem.k as usize)
}

/// The work of one tile, in multiply-adds.
fn work([rows, columns]: [usize; 2], k: usize) -> f64 {
    let [rows, columns, k] = [rows, columns, k].map(|size| size as f64);
    rows * columns * k + ELEMENT_WORK as f64 * ((rows + columns) * k + rows * columns)
}

/// The threads worth waking, and the shape of tile with which they finish first.
fn cut(problem: &Problem, kernel: &dyn Kernel) -> ((Threads, usize), [usize; 2]) {
    let (size, k) = ([problem.m as usize, problem.n as usize], problem.k as usize);
    let batch = if problem.is_grouped() { 1 } else { problem.batch_count() as usize };
    let useful = (batch as f64 * work(size, k) / THREAD_WORK as f64) as usize;
    let threads = if useful > 1 { Threads::current() } else { Threads::None };
    let count = useful.clamp(1, threads.count());
    let budget = THREAD_SCRATCH.min(TOTAL_SCRATCH / threads.count());

    let granule = kernel.granule();
    let side = |axis: usize, parts: usize| {
        size[axis].div_ceil(parts).next_multiple_of(granule[axis]).min(size[axis])
    };
    let shape = |parts: [usize; 2]| [side(0, parts[0]), side(1, parts[1])];
    // The fewest tiles that fit, found by cutting the longer side.
    let mut parts = [1, ((count - 1) * (kernel.tiles_per_thread() - 1)).div_ceil(batch) + 1];
    while tile_scratch(problem, kernel, shape(parts)) > budget {
        let tile = shape(parts);
        let Some(axis) = (0..2).filter(|&axis| tile[axis] > granule[axis]).max_by_key(|&axis| tile[axis])
        else {
            break;
        };
        parts[axis] += 1 + parts[axis] / 8;
    }
    // A few more may deal out more evenly.
    let time = |tile: &[usize; 2]| {
        let tiles = batch * size[0].div_ceil(tile[0]) * size[1].div_ceil(tile[1]);
        tiles.div_ceil(count) as f64 * work(*tile, k)
    };
    let finer = (0..count).flat_map(|down| (0..count.div_ceil(down + 1)).map(move |across| [down, across]));
    let shapes = finer.map(|[down, across]| shape([parts[0] + down, parts[1] + across]));
    ((threads, count), shapes.min_by(|x, y| time(x).total_cmp(&time(y))).unwrap_or(size))
}
