//! An epilogue's reductions. The kernel that runs the epilogue reduces each small *patch* of values to a partial result
//! in scratch memory. A last kernel reduces those in a fixed order, so no atomic is needed.

use warploom_core::{DType, Fold, Per, Reduction, Result};
use warploom_kernel::{Builder, Launch, Space, Target, Type, Value};

use super::elementwise::{block_threads, share_grid};
use crate::epilogue::{fold, identity};
use crate::problem::{Gemm, SIZE_LIMIT, Scratch, Tensor};
use crate::schedule::{BatchIndex, Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::View;

/// The neighbouring results that one block takes, so that its loads fill whole sectors.
const RESULTS_A_BLOCK: u32 = 8;
/// The loads that a thread has in flight.
const UNROLL: u32 = 4;

/// What is left of one reduction once the epilogue has run.
#[derive(Clone, Debug)]
pub(crate) struct FinalReduction {
    reduction: Reduction,
    batch: Vec<u64>,
    partial: Tensor,
    output: Tensor,
    /// In one matrix: the results that a block takes, the blocks, and the partial results in each result.
    width: u32,
    blocks: u32,
    terms: u32,
}

impl FinalReduction {
    /// Makes `gemm` store partial results for each of its reductions, of patches no larger than `most`.
    pub(crate) fn all(gemm: &mut Gemm, most: [u32; 2], scratch: &mut Scratch) -> Result<Vec<Self>> {
        let (size, matrices, mut all) = (gemm.output.size, gemm.batch_count(), Vec::new());
        for extra in &mut gemm.epilogue.extras {
            let Some(reduction) = extra.reduction else { continue };
            extra.patch = match reduction.per {
                // M has a say in the tile, and so in the patch.
                Per::Row if gemm.batch_invariant => [1, 1],
                Per::Row => [1, most[1]],
                Per::Column => [most[0], 1],
                _ => most,
            };
            let patches = [0, 1].map(|axis| size[axis].div_ceil(extra.patch[axis].into()));
            let (width, results, terms) = match reduction.per {
                Per::Row => (RESULTS_A_BLOCK, patches[0], patches[1]),
                Per::Column => (RESULTS_A_BLOCK, patches[1], patches[0]),
                _ => (1, 1, patches[0] * patches[1]),
            };
            let blocks = results.div_ceil(width.into());
            let count = terms.max(blocks.saturating_mul(matrices));
            require!(count < SIZE_LIMIT, "{count} partial results are too many to count in 31 bits");
            let axis = usize::from(reduction.per != Per::Row);
            let partial = scratch.take("patch_results", gemm.epilogue.dtype, &gemm.batch, patches, axis)?;
            let output = std::mem::replace(&mut extra.tensor, partial.clone());
            let (batch, blocks, terms) = (gemm.batch.clone(), blocks as u32, terms as u32);
            all.push(Self { reduction, batch, partial, output, width, blocks, terms });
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
        let (k, Reduction { fold: how, per }) = (block.builder(), self.reduction);
        let (partial, output) = (View::new(k, &self.partial), View::new(k, &self.output));
        let (batch, block) = BatchIndex::new(k, &self.batch, self.blocks).split(block);
        let (result, zero) = (block * self.width + k.thread() % self.width, k.constant(Type::U32, 0));
        let columns = Divisor::new(k, "patch_columns", self.partial.size[1].max(1) as u32);
        let place = |term: Value<'k>| match per {
            Per::Row => [result, term],
            Per::Column => [term, result],
            _ => columns.divide(term).into(),
        };

        let (dtype, height) = (self.partial.dtype, block_threads(k.target()) / self.width);
        let none = identity(k, how, Type::holding(dtype));
        let total = k.variable(none.ty(), none);
        let (start, end) = (k.thread() / self.width, k.argument(self.terms).named("terms"));
        k.for_step(start, end, UNROLL * height, |first| {
            let term = |index: u32| {
                let window = partial.window(&batch, place(first + index * height));
                let inside = window.contains([0, 0]);
                inside.select(k.load(Space::Global, dtype, window.address([0, 0]), inside), none)
            };
            let terms: Vec<_> = (0..UNROLL).map(term).collect();
            total.set(terms.into_iter().fold(total.get(), |total, term| fold(how, total, term)));
        });

        let total = fold_columns(how, dtype, total.get(), self.width, shared);
        let window = output.window(&batch, place(zero));
        let is_first = k.thread().lt(self.width) & window.contains([0, 0]);
        k.store(Space::Global, output.dtype, window.address([0, 0]), total, is_first);
    }
}

/// Reduces `value` over the threads that lie a multiple of `width` apart, into the first of them.
fn fold_columns<'k>(how: Fold, dtype: DType, value: Value<'k>, width: u32, shared: Value<'k>) -> Value<'k> {
    let k = value.builder();
    let own = shared + k.thread() * dtype.bytes();
    let (mut value, mut threads) = (value, block_threads(k.target()));
    while threads > width {
        let half = threads / 2;
        k.store(Space::Shared, dtype, own, value, k.thread().ge(half) & k.thread().lt(threads));
        k.barrier();
        value =
            fold(how, value, k.load(Space::Shared, dtype, own + half * dtype.bytes(), k.thread().lt(half)));
        threads = half;
    }
    value
}
