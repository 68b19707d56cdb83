//! An epilogue's reductions. The kernel that runs the epilogue reduces each *patch* of values to a partial result in
//! scratch memory. A last kernel reduces those in a fixed order, so no atomic is needed.

use warploom_core::{DType, Fold, Reduction, Result};
use warploom_kernel::{Builder, Launch, Space, Target, Type, Value};

use super::elementwise::share_grid;
use crate::epilogue::{Total, fold, identity};
use crate::math::oriented;
use crate::problem::{Gemm, SIZE_LIMIT, Scratch, Tensor};
use crate::schedule::{BatchIndex, Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::View;

/// The neighbouring results that one block takes if each has many terms. Its loads then fill whole lines.
const RESULTS_A_BLOCK: u32 = 32;
/// The loads that a thread has in flight.
const UNROLL: u32 = 8;
/// The most cells that a patch has along either axis.
const LONGEST_PATCH: u32 = 256;

/// The second pass of one reduction, which joins the partial results that the epilogue stored.
#[derive(Clone, Debug)]
pub(crate) struct FinalReduction {
    how: Fold,
    batch: Vec<u64>,
    partial: Tensor,
    output: Tensor,
    /// The axis along which neighbouring threads take neighbouring results.
    dense: usize,
    /// The partial results in each result, along each axis.
    terms: [u32; 2],
    /// The results of one matrix, and of all.
    results: [u32; 2],
    /// Whether the order of the terms must not depend on the number of results.
    keeps_order: bool,
}

impl FinalReduction {
    /// Whether `reduction` in `gemm` must store every value as a partial result of its own. A larger patch would
    /// depend on the tile, and so on M, which must not change the bits of a batch-invariant row.
    pub(crate) fn keeps_order(gemm: &Gemm, reduction: Reduction) -> bool {
        gemm.batch_invariant && reduction.span[gemm.row_axis()].is_some()
    }

    /// Makes `gemm` store partial results for each of its reductions that `is_wanted`. Their patches are as large as
    /// `can_reduce` allows, which gets an axis and a length. A head that is one patch is stored at once, and leaves
    /// nothing to do.
    pub(crate) fn all(
        gemm: &mut Gemm,
        is_wanted: impl Fn(Reduction) -> bool,
        can_reduce: impl Fn(usize, u32) -> bool,
        scratch: &mut Scratch,
    ) -> Result<Vec<Self>> {
        let (size, matrices, mut all) = (gemm.output.size, gemm.batch_count(), Vec::new());
        for index in 0..gemm.epilogue.extras.len() {
            let Some(reduction) = gemm.epilogue.extras[index].reduction.filter(|&it| is_wanted(it)) else {
                continue;
            };
            let (keeps_order, extra) = (Self::keeps_order(gemm, reduction), &mut gemm.epilogue.extras[index]);
            extra.patch = [0, 1].map(|axis| {
                let divides =
                    |length: &u32| reduction.span[axis].is_none_or(|span| span.is_multiple_of(*length));
                let mut lengths = (2..=LONGEST_PATCH).rev().filter(divides);
                lengths.find(|&length| !keeps_order && can_reduce(axis, length)).unwrap_or(1)
            });
            if extra.patch.map(Some) == reduction.span {
                continue;
            }
            let patches = [0, 1].map(|axis| size[axis].div_ceil(extra.patch[axis].into()));
            let terms = [0, 1].map(|axis| {
                reduction.span[axis].map_or(patches[axis], |span| (span / extra.patch[axis]).into())
            });
            let results: u64 = reduction.shape(size).iter().product();
            let results = [results, results.saturating_mul(matrices)];
            let count = (terms[0] * terms[1]).max(results[0]).max(results[1]);
            require!(count < SIZE_LIMIT, "{count} partial results are too many to count in 31 bits");
            let dense = usize::from(reduction.span[0] != Some(1));
            let partial = scratch.take("patch_results", gemm.epilogue.dtype, &gemm.batch, patches, dense)?;
            let output = std::mem::replace(&mut extra.tensor, partial.clone());
            let (batch, [terms, results]) =
                (gemm.batch.clone(), [terms, results].map(|it| it.map(|count| count as u32)));
            all.push(Self {
                how: reduction.fold,
                batch,
                partial,
                output,
                dense,
                terms,
                results,
                keeps_order,
            });
        }
        all.retain(|it| it.results[1] > 0);
        Ok(all)
    }

    /// One launch for `all` of a program's reductions.
    pub(crate) fn launch(all: &[Self], target: &Target) -> Result<Launch> {
        let k = Builder::new("reduce", target, reducing_threads(target));
        let shared = k.shared("totals", reducing_threads(target) * all[0].partial.dtype.bytes(), 16);
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        let count = |it: &Self| it.results[1].div_ceil(it.width(target));
        let blocks = share_grid(&k, all, count, |reduction, block| reduction.run(block, shared));
        k.finish(blocks)
    }

    /// The results that a block takes on `target`. Where results are few, more threads share each. Where terms are few,
    /// a block takes enough results for each thread to have a term.
    fn width(&self, target: &Target) -> u32 {
        if self.keeps_order {
            return RESULTS_A_BLOCK;
        }
        let filling = reducing_threads(target) / (self.terms[0] * self.terms[1]).next_power_of_two();
        filling.max(RESULTS_A_BLOCK).min(self.results[1].next_power_of_two())
    }

    /// The work of the block with index `block` in this reduction. Threads a result's width apart share that result.
    fn run<'k>(&self, block: Value<'k>, shared: Value<'k>) {
        let (k, how, dense) = (block.builder(), self.how, self.dense);
        let (partial, output) = (View::new(k, &self.partial), View::new(k, &self.output));
        let shift = k.argument(self.width(k.target()).ilog2()).named("results_shift");
        let (width, height) =
            (k.constant(Type::U32, 1) << shift, k.constant(Type::U32, reducing_threads(k.target())) >> shift);
        let results = Divisor::new(k, "results_in_line", self.output.size[dense].max(1) as u32);
        let index = block * width + (k.thread() & (width - 1));
        let exists = index.lt(k.argument(self.results[1]).named("results"));
        let (batch, within) = BatchIndex::new(k, &self.batch, self.results[0]).split(index);
        let (row, in_row) = results.divide(within);
        let (result, across) =
            (oriented(dense, in_row, row), Divisor::new(k, "terms_across", self.terms[1].max(1)));
        let first = [result[0] * k.argument(self.terms[0]).named("terms_down"), result[1] * across.value];
        let (destination, source) = (output.window(&batch, result), partial.window(&batch, first));

        let (dtype, count) = (self.partial.dtype, k.argument(self.terms[0] * self.terms[1]).named("terms"));
        let total = k.variable(Type::holding(dtype), identity(k, how, Type::holding(dtype)));
        k.for_step(k.thread() >> shift, exists.select(count, 0), height * UNROLL, |start| {
            let term = |index: u32| {
                let term = start + height * index;
                let address = source.moved(across.divide(term).into()).address([0, 0]);
                (term.lt(count), vec![(k.load(Space::Global, dtype, address, term.lt(count)), None)])
            };
            let mut some = Total::new(how);
            some.add(&Vec::from_iter((0..UNROLL).map(term)));
            total.set(fold(how, total.get(), some.result()));
        });

        let total = fold_columns(how, dtype, total.get(), width, shared);
        let is_first = k.thread().lt(width) & exists;
        k.store(Space::Global, output.dtype, destination.address([0, 0]), total, is_first);
    }
}

/// The threads in a block of the reducing kernel. At this size, a thread's loads for a usual reduction are all in
/// flight at once.
fn reducing_threads(target: &Target) -> u32 {
    1 << target.hardware.max_threads.min(512).ilog2()
}

/// Reduces `value` over the threads that lie a multiple of `width` apart, into the first of them.
fn fold_columns<'k>(
    how: Fold,
    dtype: DType,
    value: Value<'k>,
    width: Value<'k>,
    shared: Value<'k>,
) -> Value<'k> {
    let k = value.builder();
    let (own, total) = (shared + k.thread() * dtype.bytes(), k.variable(value.ty(), value));
    for half in (0..reducing_threads(k.target()).ilog2()).rev().map(|bits| 1_u32 << bits) {
        k.when(width.le(half), || {
            k.store(Space::Shared, dtype, own, total.get(), k.thread().ge(half) & k.thread().lt(2 * half));
            k.barrier();
            total.set(fold(
                how,
                total.get(),
                k.load(Space::Shared, dtype, own + half * dtype.bytes(), k.thread().lt(half)),
            ));
        });
    }
    total.get()
}
