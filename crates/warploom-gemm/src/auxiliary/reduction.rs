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

/// The most neighbouring results that one block takes. Its loads then fill whole lines.
const RESULTS_A_BLOCK: u32 = 32;
/// The loads that a thread has in flight.
const UNROLL: u32 = 8;
/// No kernel's patch is longer.
const LONGEST_PATCH: u32 = 256;

/// What is left of one reduction once the epilogue has run.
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
    /// The results that a block takes, and the blocks for one matrix.
    width: u32,
    blocks: u32,
}

impl FinalReduction {
    /// Whether each value of `reduction` in `gemm` is a partial result by itself. M has a say in the tile, and so in any
    /// larger patch, which a batch-invariant row's bits must not show.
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
            // Where results are few, more threads share each.
            let width = if keeps_order {
                RESULTS_A_BLOCK
            } else {
                results.next_power_of_two().min(RESULTS_A_BLOCK.into()) as u32
            };
            let blocks = results.div_ceil(width.into());
            let count = (terms[0] * terms[1]).max(results).max(blocks.saturating_mul(matrices));
            require!(count < SIZE_LIMIT, "{count} partial results are too many to count in 31 bits");
            let dense = usize::from(reduction.span[0] != Some(1));
            let partial = scratch.take("patch_results", gemm.epilogue.dtype, &gemm.batch, patches, dense)?;
            let output = std::mem::replace(&mut extra.tensor, partial.clone());
            let (batch, blocks, terms) = (gemm.batch.clone(), blocks as u32, terms.map(|terms| terms as u32));
            all.push(Self { how: reduction.fold, batch, partial, output, dense, terms, width, blocks });
        }
        all.retain(|it| it.all_blocks() > 0);
        Ok(all)
    }

    /// One launch for `all` of a program's reductions.
    pub(crate) fn launch(all: &[Self], target: &Target) -> Result<Launch> {
        let k = Builder::new("reduce", target, block_threads(target));
        let shared = k.shared("totals", block_threads(target) * all[0].partial.dtype.bytes(), 16);
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        let blocks = share_grid(&k, all, Self::all_blocks, |reduction, block| reduction.run(block, shared));
        k.finish(blocks)
    }

    fn all_blocks(&self) -> u32 {
        self.blocks * self.batch.iter().product::<u64>() as u32
    }

    /// The work of number `block` of its blocks. Its threads stand in columns, one for each of its results.
    fn run<'k>(&self, block: Value<'k>, shared: Value<'k>) {
        let (k, how, dense) = (block.builder(), self.how, self.dense);
        let (partial, output) = (View::new(k, &self.partial), View::new(k, &self.output));
        let (batch, block) = BatchIndex::new(k, &self.batch, self.blocks).split(block);
        let shift = k.argument(self.width.ilog2()).named("results_shift");
        let (width, height) =
            (k.constant(Type::U32, 1) << shift, k.constant(Type::U32, block_threads(k.target())) >> shift);
        let results = Divisor::new(k, "results_in_line", self.output.size[dense].max(1) as u32);
        let (line, in_line) = results.divide(block * width + (k.thread() & (width - 1)));
        let (result, across) =
            (oriented(dense, in_line, line), Divisor::new(k, "terms_across", self.terms[1].max(1)));
        let first = [result[0] * k.argument(self.terms[0]).named("terms_down"), result[1] * across.value];
        let (destination, source) = (output.window(&batch, result), partial.window(&batch, first));

        let (dtype, count) = (self.partial.dtype, k.argument(self.terms[0] * self.terms[1]).named("terms"));
        let total = k.variable(Type::holding(dtype), identity(k, how, Type::holding(dtype)));
        k.for_step(
            k.thread() >> shift,
            destination.contains([0, 0]).select(count, 0),
            height * UNROLL,
            |start| {
                let term = |index: u32| {
                    let term = start + height * index;
                    let address = source.moved(across.divide(term).into()).address([0, 0]);
                    (term.lt(count), vec![(k.load(Space::Global, dtype, address, term.lt(count)), None)])
                };
                let mut some = Total::new(how);
                some.add(&Vec::from_iter((0..UNROLL).map(term)));
                total.set(fold(how, total.get(), some.result()));
            },
        );

        let total = fold_columns(how, dtype, total.get(), width, shared);
        let is_first = k.thread().lt(width) & destination.contains([0, 0]);
        k.store(Space::Global, output.dtype, destination.address([0, 0]), total, is_first);
    }
}

/// The threads in a block. With so many, a thread's loads for a usual reduction are all in flight at once.
fn block_threads(target: &Target) -> u32 {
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
    for half in (0..block_threads(k.target()).ilog2()).rev().map(|bits| 1_u32 << bits) {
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
