//! Split-K through scratch memory. The main kernel stores each slice's sums as one more matrix of the batch. A second
//! kernel adds them in order, and runs the epilogue once on the full sums.

use warploom_core::{Epilogue, Result};
use warploom_kernel::{Builder, Launch, Target, Type};

use crate::elementwise::{Vectors, block_threads};
use crate::epilogue::Expression;
use crate::job::{Job, Tensor};
use crate::kernel::{await_previous_kernel, let_next_kernel_start};
use crate::tile::{Element, View};

#[derive(Clone, Debug)]
pub(crate) struct Slices {
    /// The whole job, of which this kernel does the epilogue.
    job: Job,
    count: u32,
    /// The sums, with the slice as the first axis of their batch.
    partial: Tensor,
    vectors: Vectors,
}

impl Slices {
    /// Makes the job store its bare sums for each of so many slices.
    pub(crate) fn new(job: &mut Job, count: u32, scratch_bytes: &mut u64) -> Result<Self> {
        let (whole, sum_type, axis) = (job.clone(), job.compute.sum_type(), job.output.axis());
        job.batch.insert(0, count.into());
        job.factors.iter_mut().for_each(|factor| factor.batch_strides.insert(0, 0));
        let partial = Tensor::scratch(scratch_bytes, sum_type, &job.batch, whole.output.size, axis)?;
        job.output = partial.clone().with_whole_vectors();
        (job.operands, job.epilogue, job.epilogue_type) = (Vec::new(), Epilogue::default(), sum_type);
        let vectors = Vectors::new(whole.batch.clone(), whole.output.size, axis, 16 / sum_type.bytes())?;
        Ok(Self { job: whole, count, partial, vectors })
    }

    pub(crate) fn launch(&self, target: &Target) -> Result<Launch> {
        let k = Builder::new("add_slices", target, block_threads(target));
        let (partial, output) = (View::new(&k, &self.partial), View::new(&k, &self.job.output));
        let expression = Expression::new(&k, &self.job);
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        self.vectors.each(k.block(), output.axis, |work, cells| {
            let slice = |slice: u32| {
                let batch = [&[k.constant(Type::U32, slice)], &work.batch[..]].concat();
                partial.read(partial.window(&batch, work.corner), cells)
            };
            let mut sums = slice(0);
            for next in 1..self.count {
                sums.iter_mut().zip(slice(next)).for_each(|(sum, more)| *sum = *sum + more);
            }
            let words = expression.apply(work, cells, sums);
            let elements = Element::split(output.dtype, &words, cells.offsets.len());
            output.store(output.window(&work.batch, work.corner), cells, &elements);
        });
        k.finish(self.vectors.blocks(target))
    }
}
