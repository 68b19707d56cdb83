//! The ways to compute one tile's sums, and the choice among them.

mod block_scaled;
mod decoding;
mod few_rows;
mod packed;
mod panels;
pub(crate) mod small;
mod split_k;
mod thin;
mod transposed;
mod unpacking;

use warploom_core::{BlockScales, DType, Problem};

use crate::decode::{self, RUN};
use crate::interrupt::Interrupt;
use crate::job::Job;
use crate::micro::{self, MicroKernel, Types};
use crate::operand::Operand;
use crate::pack::Packer;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{InstructionSet, MAX_LANES};
use crate::view::View;
use block_scaled::BlockScaled;
use decoding::Decoding;
use few_rows::FewRows;
use packed::Packed;
use small::Small;
pub(crate) use split_k::SplitK;
use thin::Thin;
use transposed::Transposed;
use unpacking::Unpacking;

/// Takes a block of full sums, with the position of its first element in the tile.
pub(crate) type Finish<'a> = &'a mut dyn FnMut([usize; 2], View);

/// A way to compute one tile's sums. An element's bits do not depend on how the output is cut into tiles.
pub(crate) trait Kernel: Sync {
    /// Tiles start at multiples of this shape. Its width is a multiple of 16, so only the last tile of a row has columns
    /// that fill no vector.
    fn granule(&self) -> [usize; 2];

    /// How many tiles each thread should get at least. More even out the threads' pace, but reuse less.
    fn tiles_per_thread(&self) -> usize;

    /// Whether threads read B faster if they divide K than if they divide N.
    fn prefers_split_k(&self) -> bool {
        false
    }

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize;

    /// Multiplies each row of `a` by each row of `b`, and gives every sum to `finish`, unless it is interrupted.
    fn multiply(&self, a: Operand, b: Operand, scratch: Scratch, interrupt: &Interrupt, finish: Finish);
}

/// What decides the kernel, beside the job.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub set: InstructionSet,
    /// Whether the product can be [abandoned](Interrupt::abandon) and run again, should an operand hold a subnormal bf16.
    pub can_retry: bool,
}

impl Choice {
    /// The kernel for matrices or groups of `rows` rows.
    pub(crate) fn kernel(self, job: &Job, rows: usize) -> Box<dyn Kernel> {
        let k = job.problem.k as usize;
        if !job.problem.is_block_scaled() {
            return self.unscaled(job, rows, k);
        }
        let inner = self.unscaled(job, rows, k.min(BlockScales::DEPTH as usize));
        Box::new(BlockScaled::new(self.set, inner, rows))
    }

    fn unscaled(self, job: &Job, rows: usize, k: usize) -> Box<dyn Kernel> {
        let (set, problem, types) = (self.set, &*job.problem, self.types(&job.problem));
        let sums = types.sums;
        let best =
            micro::candidates(set, types).find(|it| (it.is_quick)()).expect("every type has a micro-kernel");
        let packed = || Box::new(Packed::new(set, best, sums, rows));
        if let Some(kernel) = self.unpacking(job, rows, best).filter(|_| k > 0) {
            return Box::new(kernel);
        }
        // The other kernels sum in other orders.
        if problem.options.batch_invariant || k == 0 || job.b.matrix(0).is_unpacked() {
            return packed();
        }
        if small::suits(problem) {
            return Box::new(Small(Packer { set, element: sums }));
        }

        let weights = || [&job.b].into_iter().chain(&job.up).map(|b| b.matrix(0));
        let is_plain = weights().all(|b| b.plain().is_some());
        let runs_along_k = k > 1 && weights().all(|b| b.has_dense_rows());
        let runs_along_n = weights().all(|b| b.plain().is_some_and(|b| b.transposed().has_dense_rows()));
        let is_in_place = |micro: &MicroKernel| is_plain && micro.packer(set).keeps(types.operands[1]);
        let has_dots =
            |micro: &&MicroKernel| micro.dots.is_some() && ((micro.is_quick)() || is_in_place(micro));
        if runs_along_k && let Some(micro) = micro::candidates(set, types).find(has_dots) {
            let (packer, is_in_place) = (micro.packer(set), is_in_place(micro));
            // Summing each element's lanes costs about a third of packing a vector.
            let most = best.few_rows[usize::from(is_in_place)]
                .min(3 * packer.bytes(k) / CACHE_LINE)
                .max(thin::MAX_ROWS);
            let decoded =
                problem.b.format.packing().map_or(0, |packing| decode::most_rows(packer, packing.code));
            if rows <= most.min(decoded) && k.is_multiple_of(RUN) {
                return Box::new(Decoding { packer, rows });
            }
            // The thin kernel converts B in registers, once for each row.
            let is_thin = is_plain && sums.is_float() && rows <= if is_in_place { 1 } else { thin::MAX_ROWS };
            if rows <= most && !is_thin {
                return Box::new(FewRows::new(set, micro, sums, rows, is_in_place));
            }
        }
        if rows <= thin::MAX_ROWS && is_plain && (runs_along_k || runs_along_n) {
            return Box::new(Thin { set, sums, runs_along_k });
        }
        // The rows of A are padded to whole registers, which a weight that has to be decoded anyway makes up for less.
        let is_decoded = problem.b.format.packing().is_some();
        let streams = is_plain
            || (is_decoded
                && (best.tile[0] > MAX_LANES || rows.wrapping_neg() % best.lanes <= best.lanes / 2));
        if runs_along_k && streams && rows <= transposed::MAX_ROWS && 2 * rows <= problem.n as usize {
            let mut swapped = micro::candidates(set, Types { is_swapped: true, ..types });
            let micro = swapped.find(|it| (it.is_quick)()).expect("every type has a micro-kernel");
            return Box::new(Transposed::new(set, micro, sums));
        }
        packed()
    }

    /// The kernel that multiplies so many `rows` by unpacked codes, if it may and beats packing them for `best`.
    fn unpacking(self, job: &Job, rows: usize, best: &MicroKernel) -> Option<Unpacking> {
        let (packing, unpacker, options) =
            (job.problem.b.format.packing()?, job.b.unpacker?, job.problem.options);
        // Under unbounded scales a sum could overflow before it met A's scale.
        let may_round = options.activations == Some(DType::I8) && packing.bounded;
        // AMX multiplies many rows of bf16 faster than vectors do bytes.
        let is_outrun = best.tile[0] > MAX_LANES && rows > 64 && !options.batch_invariant;
        let rounding = micro::rounding(self.set, &unpacker).filter(|_| may_round && !is_outrun);
        let exact = (!packing.code.is_rounded() && !options.batch_invariant).then(|| micro::exact(self.set));
        let inner = rounding.or(exact).filter(|inner| rows <= inner.most_rows)?;
        Some(Unpacking::new(self.set, inner, unpacker, rows))
    }

    fn types(self, problem: &Problem) -> Types {
        let operands @ [a, b] = [problem.a.data().dtype, problem.b.data().dtype];
        let is_held = |dtype: DType| dtype.bytes() == 1 || (dtype == DType::BF16 && self.can_retry);
        let is_b_held = problem.b.format.packing().map_or(is_held(b), |packing| {
            let scales = problem.b.parts[0].scales.as_ref().map(|scales| scales.dtype);
            // A weight that its format leaves in f32 may be rounded to the product's type.
            let is_bf16 = match packing.code.is_rounded() {
                true => scales == Some(DType::BF16) && decode::has_bf16(),
                false => problem.compute == DType::BF16,
            };
            packing.bounded && is_bf16
        });
        Types {
            operands,
            sums: problem.compute.sum_type(),
            suit_bf16: is_held(a) && is_b_held,
            is_swapped: false,
        }
    }
}
