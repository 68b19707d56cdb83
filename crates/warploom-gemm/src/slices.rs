//! Split-K through scratch memory. The main kernel stores each slice's sums as one more matrix of the batch. A second
//! kernel adds them in order, and runs the epilogue once on the full sums.

use warploom_core::{Epilogue, Node, Result};
use warploom_kernel::{Builder, Launch, Layout, Target, Type, Value};

use crate::elementwise::{Vectors, block_threads};
use crate::epilogue::{Expression, Scattered};
use crate::job::{Extra, Job, Tensor};
use crate::kernel::{await_previous_kernel, let_next_kernel_start};
use crate::reduction::Totals;
use crate::scheduler::Work;
use crate::tile::{Cells, Element, View, oriented};

/// The slices whose loads are in flight together.
const AT_ONCE: u32 = 8;

#[derive(Clone, Debug)]
pub(crate) struct Slices {
    /// The whole job, of which this kernel does the epilogue.
    job: Job,
    count: u32,
    /// The sums, and up's in a gated product, with the slice as the first axis of their batch.
    partials: Vec<Tensor>,
    vectors: Vectors,
}

impl Slices {
    /// Makes the job store its bare sums for each of so many slices.
    pub(crate) fn new(job: &mut Job, count: u32, scratch_bytes: &mut u64) -> Result<Self> {
        let (whole, sum_type, axis) = (job.clone(), job.sum_type(), job.output.axis());
        job.batch.insert(0, count.into());
        let inputs = job.factors.iter_mut().chain(&mut job.up).chain(job.quantized.tensors());
        inputs.for_each(|input| input.batch_strides.insert(0, 0));
        let mut partials = Vec::new();
        for _ in 0..=usize::from(job.up.is_some()) {
            partials.push(Tensor::scratch(scratch_bytes, sum_type, &job.batch, whole.output.size, axis)?);
        }
        (job.operands, job.extras, job.epilogue_type) = (Vec::new(), Vec::new(), sum_type);
        (job.output, job.epilogue) = (partials[0].clone().with_whole_vectors(), Epilogue::default());
        if let Some(up) = partials.get(1) {
            let gate = std::mem::replace(&mut job.output, up.clone().with_whole_vectors());
            job.extras.push(Extra {
                node: job.epilogue.result(),
                tensor: gate,
                reduction: None,
                patch: [1; 2],
            });
            job.epilogue.push(Node::Up);
        }
        let vectors = Vectors::new(whole.batch.clone(), whole.output.size, axis, 16 / sum_type.bytes())?;
        Ok(Self { job: whole, count, partials, vectors })
    }

    /// Prepares the whole job's reductions. A patch is one thread's vector.
    pub(crate) fn totals(&mut self, scratch_bytes: &mut u64) -> Result<Vec<Totals>> {
        let patch = oriented(self.job.output.axis(), 16 / self.partials[0].dtype.bytes(), 1);
        Totals::of(&mut self.job, patch, scratch_bytes)
    }

    /// The count is an argument, so one kernel serves every split.
    fn add_up<'k>(&self, partials: &[View<'k>], work: &Work<'k>, cells: &Cells<'k>) -> Vec<Value<'k>> {
        let k = work.start.builder();
        let (count, sum_type) = (k.argument(self.count), Type::holding(self.job.sum_type()));
        let sums: Vec<_> =
            (0..partials.len() * cells.offsets.len()).map(|_| k.variable(sum_type, 0)).collect();
        let read = |slice: Value<'k>| -> Vec<_> {
            let batch = [&[slice], &work.batch[..]].concat();
            let of = |partial: &View<'k>| {
                let mut window = partial.window(&batch, work.corner);
                window.room = window.room.map(|room| slice.lt(count).select(room, 0));
                partial.read(window, cells)
            };
            partials.iter().flat_map(of).collect()
        };
        k.for_step(0, count, AT_ONCE, |first| {
            let slices: Vec<_> = (0..AT_ONCE).map(|next| read(first + next)).collect();
            for slice in slices {
                sums.iter().zip(slice).for_each(|(sum, term)| sum.set(sum.get() + term));
            }
        });
        sums.iter().map(|sum| sum.get()).collect()
    }

    pub(crate) fn launch(&self, target: &Target) -> Result<Launch> {
        let k = Builder::new("add_slices", target, block_threads(target));
        let partials: Vec<_> = self.partials.iter().map(|partial| View::new(&k, partial)).collect();
        let (output, expression) =
            (View::new(&k, &self.job.output), Expression::new(&k, &self.job, &Layout::default()));
        let scattered = Scattered::new(&k, &self.job, &expression);
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        self.vectors.each(k.block(), output.axis, |work, cells| {
            let sums = self.add_up(&partials, work, cells);
            let words = expression.apply(&expression.load(work, cells.clone()), &sums);
            let elements = Element::split(output.dtype, &words, cells.offsets.len());
            match &scattered {
                Some(scattered) => scattered.store(work, cells, &elements),
                None => output.store(output.window(&work.batch, work.corner), cells, &elements),
            }
        });
        Ok(Launch { written_once: self.job.scattered_buffer(), ..k.finish(self.vectors.blocks(target))? })
    }
}
