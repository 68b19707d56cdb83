//! The frame of the small kernels around the main one, in which each thread takes one vector of one matrix.

use warploom_core::Result;
use warploom_kernel::{Builder, Digit, Layout, Target, Type, Value};

use crate::math::oriented;
use crate::problem::SIZE_LIMIT;
use crate::schedule::{BatchIndex, Divisor, OutputTile};
use crate::tile::Cells;

/// A batch of matrices, cut into vectors along an axis.
#[derive(Clone, Debug)]
pub(crate) struct Vectors {
    batch: Vec<u64>,
    axis: usize,
    length: u32,
    /// The vectors along each axis of one matrix, and in all.
    counts: [u32; 2],
    total: u32,
}

/// The threads in a block of such a kernel.
pub(crate) fn block_threads(target: &Target) -> u32 {
    target.hardware.max_threads.min(256)
}

/// Gives each of `jobs` its `count` of the grid's blocks, to `run` with their indices. Returns the blocks in all.
pub(super) fn share_grid<'k, T>(
    k: &'k Builder,
    jobs: &[T],
    count: impl Fn(&T) -> u32,
    run: impl Fn(&T, Value<'k>),
) -> u32 {
    jobs.iter().fold(0, |before: u32, job| {
        let block = k.block() - k.argument(before).named("first_block");
        k.when(block.lt(k.argument(count(job)).named("blocks")), || run(job, block));
        before.saturating_add(count(job))
    })
}

impl Vectors {
    /// A `batch` of matrices of `size`, in vectors of `length` along `axis`.
    pub(crate) fn new(batch: Vec<u64>, size: [u64; 2], axis: usize, length: u32) -> Result<Self> {
        let counts =
            oriented(axis, size[axis].div_ceil(length.into()), size[1 - axis]).map(|count| count.max(1));
        let total =
            batch.iter().chain(&counts).fold(1_u64, |total, &count| total.saturating_mul(count.max(1)));
        require!(total < SIZE_LIMIT, "{total} vectors are too many to count in 31 bits");
        Ok(Self { batch, axis, length, counts: counts.map(|count| count as u32), total: total as u32 })
    }

    /// The vectors in all.
    pub(crate) fn count(&self) -> u32 {
        self.total
    }

    pub(crate) fn blocks(&self, target: &Target) -> u32 {
        self.total.div_ceil(block_threads(target))
    }

    /// Runs `body` with this thread's vector, if it has one in number `block` of the blocks. Neighbouring threads
    /// take neighbours along the axis `dense`.
    pub(crate) fn each<'k>(
        &self,
        block: Value<'k>,
        dense: usize,
        body: impl FnOnce(&OutputTile<'k>, &Cells<'k>),
    ) {
        let k: &Builder = block.builder();
        let (index, zero) = (block * block_threads(k.target()) + k.thread(), k.constant(Type::U32, 0));
        k.when(index.lt(k.argument(self.total).named("vectors")), || {
            let (place, layout) =
                (self.place(index, dense), Layout::new([], [Digit::along(self.axis, self.length, 1)]));
            body(&place, &Cells::new(&layout, zero, [zero; 2]));
        });
    }

    /// Where vector number `index` starts, if they are counted along the axis `dense` first.
    pub(crate) fn place<'k>(&self, index: Value<'k>, dense: usize) -> OutputTile<'k> {
        let k = index.builder();
        let (batch, within) = BatchIndex::new(k, &self.batch, self.counts[0] * self.counts[1]).split(index);
        let (outer, inner) = Divisor::new(k, "row_vectors", self.counts[dense]).divide(within);
        let mut corner = oriented(dense, inner, outer);
        corner[self.axis] = corner[self.axis] * self.length;
        OutputTile { batch, corner, end: None }
    }
}
