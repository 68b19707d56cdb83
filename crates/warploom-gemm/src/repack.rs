//! The kernel that copies factors which no fast loader can read to scratch memory: aligned, in the type and along
//! the axis that the product takes, and with zeros up to the end of each line's last vector.

use warploom_core::{Result, ensure};
use warploom_kernel::{Builder, Launch, Space, Target, Type, Value};

use crate::elementwise::{Vectors, block_threads};
use crate::job::{Job, Tensor};
use crate::kernel::{await_previous_kernel, let_next_kernel_start};
use crate::loader::{Wants, same_bits};
use crate::scheduler::Work;
use crate::tile::{Cells, Element, View, Window, oriented, shift_down};

#[derive(Clone, Debug)]
pub(crate) struct Repack {
    pub from: Tensor,
    pub to: Tensor,
    vectors: Vectors,
}

impl Repack {
    /// Makes the job read one factor from a copy.
    pub(crate) fn new(job: &mut Job, side: usize, wants: Wants, scratch_bytes: &mut u64) -> Result<Self> {
        let from = job.factors[side].clone();
        ensure!(
            !from.size.contains(&0),
            Unsupported,
            "{} is empty, so there is nothing to repack",
            job.name(side)
        );
        let keeps_axis = wants.turns && from.is_contiguous() && from.size[from.axis()] >= 16;
        let axis = if keeps_axis { from.axis() } else { wants.axis };
        let (dtype, batch) = (if wants.widens { from.dtype } else { wants.dtype }, job.batch_of(&from));
        let to = Tensor::scratch(scratch_bytes, dtype, &batch, from.size, axis)?.with_whole_vectors();
        job.factors[side] = to.clone();
        job.constant[side] = false;
        Ok(Self { vectors: Vectors::new(batch, to.size, axis, 16 / dtype.bytes())?, from, to })
    }

    fn copy<'k>(&self, block: Value<'k>) {
        let k = block.builder();
        let (from, to) = (View::new(k, &self.from), View::new(k, &self.to));
        let is_plain = from.axis == to.axis && self.from.is_contiguous() && same_bits(from.dtype, to.dtype);
        self.vectors.each(block, from.axis, |work, cells| {
            let (source, target) =
                (from.window(&work.batch, work.corner), to.window(&work.batch, work.corner));
            let store =
                |words: &[Value<'k>]| k.store_words(Space::Global, target.address([0, 0]), 16, words, true);
            if !is_plain {
                return store(&self.gather(source, cells));
            }
            let by_elements = || store(&self.gather(source, cells));
            k.if_else(
                self.is_interior(work, source),
                || store(&shifted_vector(source.address([0, 0]))),
                by_elements,
            );
        });
    }

    /// Whether a whole vector of the line lies on either side of this one.
    fn is_interior<'k>(&self, work: &Work<'k>, source: Window<'k>) -> Value<'k> {
        let (axis, length) = (self.to.axis(), 16 / self.to.dtype.bytes());
        work.corner[axis].gt(0) & source.contains(oriented(axis, 2 * length - 1, 0))
    }

    /// A vector read element by element, with zeros past the edge.
    fn gather<'k>(&self, source: Window<'k>, cells: &Cells<'k>) -> Vec<Value<'k>> {
        let (from, to) = (self.from.dtype, self.to.dtype);
        let load = |&offset| Element::split(from, &source.load(offset, from.bytes()), 1)[0];
        let elements: Vec<_> = cells.offsets.iter().map(load).collect();
        if same_bits(from, to) {
            return Element::join(to, &elements);
        }
        let numbers: Vec<_> =
            elements.iter().map(|element| element.number(from).to(Type::holding(to))).collect();
        cells.lane[0].builder().pack(to, &numbers)
    }
}

/// The 16 bytes at any address, from the two aligned vectors that they lie in.
fn shifted_vector(address: Value<'_>) -> Vec<Value<'_>> {
    let (k, aligned) = (address.builder(), address & -16);
    shift_down(
        [aligned, aligned + 16].map(|at| k.load_words(Space::Global, at, 16, true)),
        address.to(Type::U32) % 16,
    )
}

/// One launch for all of a program's repacks.
pub(crate) fn launch(repacks: &[Repack], target: &Target) -> Result<Launch> {
    let k = Builder::new("repack", target, block_threads(target));
    await_previous_kernel(&k);
    let mut blocks = 0;
    for repack in repacks {
        let (block, count) = (k.block() - k.argument(blocks), repack.vectors.blocks(target));
        k.when(block.lt(k.argument(count)), || repack.copy(block));
        blocks += count;
    }
    // Not before: the main kernel's waiting blocks would take the room of this one's.
    let_next_kernel_start(&k);
    k.finish(blocks)
}
