//! Picks the kernel, cuts the output into tiles, and sets the threads to them.

use warploom_core::{DType, Problem};

use crate::epilogue::Epilogue;
use crate::job::Job;
use crate::packed::Packed;
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::thin::{self, Thin};
use crate::threads::Threads;
use crate::view::{Output, View};

/// A way to compute one tile's sums. An element's bits do not depend on where its tile starts or ends.
pub(crate) trait Kernel: Sync {
    /// Tiles are best a multiple of this shape.
    fn granule(&self) -> [usize; 2];

    /// How many tiles each thread should get at least. More even out the threads' pace, but reuse less.
    fn tiles_per_thread(&self) -> usize;

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize;

    /// Multiplies, and gives each block of full sums to `finish` with the position of its first element.
    fn multiply(&self, a: View, b: View, scratch: Scratch, finish: &mut dyn FnMut([usize; 2], View));
}

/// The scratch memory of all threads together.
const TOTAL_SCRATCH: usize = 48 << 20;
/// Beyond this, a thread's sums no longer stay in its share of the last cache.
const THREAD_SCRATCH: usize = 6 << 20;
/// The multiply-adds that pay for waking a thread.
const THREAD_WORK: usize = 1 << 21;
/// Fetching and packing an element, or finishing one, takes about as long as this many multiply-adds.
const ELEMENT_WORK: usize = 24;

pub(crate) fn run<I: Isa>(isa: I, job: &Job, output: Output) {
    let problem = &*job.problem;
    let is_thin = thin::suits(problem, job.b.matrix(0));
    let bytes = problem.a.dtype.bytes() == 1 && problem.b.dtype.bytes() == 1;
    let sums = problem.sum_type();
    let kernel: &dyn Kernel = match sums {
        DType::F32 if is_thin => &Thin::<I, f32>::new(isa, sums),
        DType::F64 if is_thin => &Thin::<I, f64>::new(isa, sums),
        DType::I64 if is_thin => &Thin::<I, i64>::new(isa, sums),
        _ if is_thin => &Thin::<I, i32>::new(isa, sums),
        DType::F32 => &Packed::<I, f32, f32>::new(isa, sums),
        DType::F64 => &Packed::<I, f64, f64>::new(isa, sums),
        DType::I64 => &Packed::<I, i64, i64>::new(isa, sums),
        _ if bytes => &Packed::<I, f32, i32>::new(isa, sums),
        _ => &Packed::<I, i32, i32>::new(isa, sums),
    };
    run_tiles(job, output, kernel, &Epilogue::new(isa, job));
}

fn run_tiles(job: &Job, mut output: Output, kernel: &dyn Kernel, epilogue: &Epilogue) {
    let k = job.problem.k as usize;
    let (threads, shape) = cut(&job.problem, kernel);
    let tiles = output.tiles(shape);
    let scratch_bytes = epilogue.scratch_bytes() + kernel.scratch_bytes(shape, k);
    let work = || {
        Scratch::with(scratch_bytes, |mut scratch| {
            let values = scratch.take(epilogue.scratch_bytes());
            tiles.drain(|mut tile| {
                let a = job.a.matrix(tile.batch).part(tile.rows.clone(), 0..k);
                let b = job.b.matrix(tile.batch).part(0..k, tile.columns.clone());
                kernel.multiply(a, b, scratch.reborrow(), &mut |at, sums| {
                    epilogue.apply(&mut tile, at, sums, values)
                });
            });
        });
    };
    threads.0.run(threads.1.min(tiles.count()), &work);
}

/// The work of one tile, in multiply-adds.
fn work([rows, columns]: [usize; 2], k: usize) -> f64 {
    let [rows, columns, k] = [rows, columns, k].map(|size| size as f64);
    rows * columns * k + ELEMENT_WORK as f64 * ((rows + columns) * k + rows * columns)
}

/// The threads worth waking, and the shape of tile with which they finish first.
fn cut(problem: &Problem, kernel: &dyn Kernel) -> ((Threads, usize), [usize; 2]) {
    let (size, k, batch) =
        ([problem.m as usize, problem.n as usize], problem.k as usize, problem.batch_count() as usize);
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
    while kernel.scratch_bytes(shape(parts), k) > budget {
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
