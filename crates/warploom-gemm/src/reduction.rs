//! Reductions. The kernel that runs the epilogue joins each small *patch* of values, and stores that partial result
//! in scratch memory. A last kernel joins the partial results in a fixed order, so no atomic is needed.

use warploom_core::{DType, Fold, Per, Reduction, Result, ensure};
use warploom_kernel::{Builder, Launch, Space, Target, Type, Value};

use crate::elementwise::block_threads;
use crate::epilogue::{fold, identity};
use crate::job::{Job, SIZE_LIMIT, Tensor};
use crate::kernel::{await_previous_kernel, let_next_kernel_start};
use crate::scheduler::{BatchIndex, Divisor};
use crate::tile::View;

/// The neighbouring results that one block takes, so that its loads fill whole sectors.
const RESULTS_A_BLOCK: u32 = 8;
/// The loads that a thread has in flight.
const UNROLL: u32 = 4;

/// What is left of one reduction once the epilogue has run.
#[derive(Clone, Debug)]
pub(crate) struct Totals {
    reduction: Reduction,
    batch: Vec<u64>,
    partial: Tensor,
    output: Tensor,
    /// In one matrix: the results that a block takes, the blocks, and the partial results in each result.
    width: u32,
    blocks: u32,
    terms: u32,
}

impl Totals {
    /// Makes the job store partial results for each of its reductions, of patches no larger than `most`.
    pub(crate) fn of(job: &mut Job, most: [u32; 2], scratch_bytes: &mut u64) -> Result<Vec<Self>> {
        let (size, matrices, mut all) = (job.output.size, job.batch_count(), Vec::new());
        for extra in &mut job.extras {
            let Some(reduction) = extra.reduction else { continue };
            extra.patch = match reduction.per {
                // M has a say in the tile, and so in the patch.
                Per::Row if job.batch_invariant => [1, 1],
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
            ensure!(
                count < SIZE_LIMIT,
                Unsupported,
                "{count} partial results are too many to count in 31 bits"
            );
            let axis = usize::from(reduction.per != Per::Row);
            let partial = Tensor::scratch(scratch_bytes, job.epilogue_type, &job.batch, patches, axis)?;
            let output = std::mem::replace(&mut extra.tensor, partial.clone());
            let (batch, blocks, terms) = (job.batch.clone(), blocks as u32, terms as u32);
            all.push(Self { reduction, batch, partial, output, width, blocks, terms });
        }
        all.retain(|totals| totals.all_blocks() > 0);
        Ok(all)
    }

    fn all_blocks(&self) -> u32 {
        self.blocks * self.batch.iter().product::<u64>() as u32
    }

    /// The work of one block. Its threads stand in columns, one for each of its results.
    fn join<'k>(&self, block: Value<'k>, shared: Value<'k>) {
        let (k, Reduction { fold: how, per }) = (block.builder(), self.reduction);
        let (partial, output) = (View::new(k, &self.partial), View::new(k, &self.output));
        let (batch, block) = BatchIndex::new(k, &self.batch, self.blocks).split(block);
        let (result, zero) = (block * self.width + k.thread() % self.width, k.constant(Type::U32, 0));
        let columns = Divisor::new(k, self.partial.size[1].max(1) as u32);
        let place = |term: Value<'k>| match per {
            Per::Row => [result, term],
            Per::Column => [term, result],
            _ => columns.divide(term).into(),
        };

        let (dtype, height) = (self.partial.dtype, block_threads(k.target()) / self.width);
        let none = identity(k, how, Type::holding(dtype));
        let total = k.variable(none.ty(), none);
        k.for_step(k.thread() / self.width, k.argument(self.terms), UNROLL * height, |first| {
            let term = |index: u32| {
                let window = partial.window(&batch, place(first + index * height));
                let inside = window.contains([0, 0]);
                inside.select(k.load(Space::Global, dtype, window.address([0, 0]), inside), none)
            };
            let terms: Vec<_> = (0..UNROLL).map(term).collect();
            total.set(terms.into_iter().fold(total.get(), |total, term| fold(how, total, term)));
        });

        let total = join_columns(how, dtype, total.get(), self.width, shared);
        let window = output.window(&batch, place(zero));
        let is_first = k.thread().lt(self.width) & window.contains([0, 0]);
        k.store(Space::Global, output.dtype, window.address([0, 0]), total, is_first);
    }
}

/// Joins the values of the threads that lie a multiple of `width` apart, in the first of them.
fn join_columns<'k>(how: Fold, dtype: DType, value: Value<'k>, width: u32, shared: Value<'k>) -> Value<'k> {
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

/// One launch for all of a program's reductions.
pub(crate) fn launch(all: &[Totals], target: &Target) -> Result<Launch> {
    let k = Builder::new("reduce", target, block_threads(target));
    let shared = k.shared("totals", block_threads(target) * all[0].partial.dtype.bytes(), 16);
    let_next_kernel_start(&k);
    await_previous_kernel(&k);
    let mut blocks = 0_u32;
    for totals in all {
        let block = k.block() - k.argument(blocks);
        k.when(block.lt(k.argument(totals.all_blocks())), || totals.join(block, shared));
        blocks = blocks.saturating_add(totals.all_blocks());
    }
    k.finish(blocks)
}
