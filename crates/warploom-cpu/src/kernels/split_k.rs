//! Split-K, for a few rows and a B that is dense along N. Threads that divided N would each read short pieces of B's
//! rows.
//!
//! The shape alone decides the splits, and their sums are added in order, so the number of threads changes no bit.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use warploom_core::{DType, Result, memory};

use super::{Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::operand::Operand;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, MAX_LANES, vectorized};
use crate::threads::Queue;
use crate::view::View;

const MOST_SPLITS: usize = 8;
/// A split has at least this many steps for each row of A, so that its sums are much smaller than its part of B.
const SHORTEST: usize = 96;
/// A wider output gives each thread long pieces anyway.
const WIDEST: usize = 8192;
/// A smaller B is not worth the second pass.
const FEWEST_ELEMENTS: usize = 1 << 20;
/// One thread adds up this much.
const FEW_BYTES: usize = 24 << 10;

/// The sums of each split of one matrix.
pub(crate) struct SplitK {
    set: InstructionSet,
    sums: DType,
    shape: [usize; 2],
    splits: usize,
    /// The columns that a thread takes at a time, where there are more threads than splits.
    width: usize,
    /// Rows of sums for each split of the first run of columns, and then for the next. Their words align them.
    partials: Vec<Mutex<Vec<u64>>>,
    queue: Queue,
}

impl SplitK {
    /// Room for the splits of a product of that shape among `threads` threads, if it pays to split it.
    pub(crate) fn new(
        set: InstructionSet,
        sums: DType,
        [m, n, k]: [usize; 3],
        threads: usize,
    ) -> Result<Option<Self>> {
        let Some(splits) = (k / (SHORTEST * m)).min(MOST_SPLITS).checked_ilog2().map(|level| 1 << level)
        else {
            return Ok(None);
        };
        if splits == 1 || n > WIDEST || n.saturating_mul(k) < FEWEST_ELEMENTS {
            return Ok(None);
        }
        // Enough pieces that the threads' shares differ by a quarter at most.
        let is_even =
            |across: &usize| (across * splits).is_multiple_of(threads) || across * splits >= 4 * threads;
        let width = n.div_ceil((1..).find(is_even).unwrap_or(1)).next_multiple_of(MAX_LANES);
        let (count, words) =
            (splits * n.div_ceil(width), m * width * sums.bytes() as usize / size_of::<u64>());
        // The thread that fills one is the first to touch it, so its lines do not have to leave this one's cache.
        let room = |_| {
            let mut partial = Vec::new();
            partial.try_reserve_exact(words).map_err(|_| memory::exhausted::<u64>(words))?;
            Ok(Mutex::new(partial))
        };
        let (partials, queue) = ((0..count).map(room).collect::<Result<_>>()?, Queue::new(count, threads));
        Ok(Some(Self { set, sums, shape: [m, n], splits, width, partials, queue }))
    }

    /// Takes splits of the whole matrices `a` and `b` until none is left, and multiplies them by `kernel`. Any number
    /// of threads may call this at once, each with its number as `home`.
    pub(crate) fn compute(
        &self,
        kernel: &dyn Kernel,
        [a, b]: [Operand; 2],
        home: usize,
        mut scratch: Scratch,
        interrupt: &Interrupt,
    ) {
        let ([m, n], k) = (self.shape, a.shape()[1]);
        let boundary =
            |split: usize| k.min((split * k.div_ceil(self.splits)).next_multiple_of(MAX_LANES / 2));
        for index in self.queue.take(home) {
            let (left, split) = (index / self.splits * self.width, index % self.splits);
            let steps = boundary(split)..boundary(split + 1);
            let mut partial = self.partials[index].lock().unwrap_or_else(PoisonError::into_inner);
            partial.resize(m * self.width * self.sums.bytes() as usize / size_of::<u64>(), 0);
            let (a, b) = (a.part(0..m, steps.clone()), b.part(left..n.min(left + self.width), steps));
            let keep =
                &mut |corner, sums: View| sums.copy_into(cast_slice_mut(&mut partial), corner, self.width);
            kernel.multiply(a, b, scratch.reborrow(), interrupt, keep);
        }
    }

    /// What adds up the splits, once they are all computed.
    pub(crate) fn into_kernel(self) -> Partials {
        let Self { set, sums, shape: [rows, _], splits, width, partials, .. } = self;
        let partials = partials.into_iter().map(|it| it.into_inner().unwrap_or_else(PoisonError::into_inner));
        Partials { set, sums, rows, splits, width, partials: partials.collect() }
    }
}

/// The kernel that adds up the splits of a [`SplitK`], whose fields it has.
pub(crate) struct Partials {
    set: InstructionSet,
    sums: DType,
    rows: usize,
    splits: usize,
    width: usize,
    partials: Vec<Vec<u64>>,
}

impl Partials {
    /// Whether one thread fetches all the sums from the others' caches sooner than they could be set to share that.
    pub(crate) fn are_few(&self) -> bool {
        self.partials.len() * size_of_val(&self.partials[0][..]) <= FEW_BYTES
    }

    /// Sets the rows of `totals` to the sums of some `columns` of the `splits`.
    fn add_up<T: Number>(&self, splits: &[Vec<u64>], columns: Range<usize>, totals: &mut [u8]) {
        let totals = &mut cast_slice_mut::<_, T>(totals)[..self.rows * columns.len()];
        totals.fill(T::default());
        vectorized!(
            self.set,
            for split in splits {
                for (totals, sums) in
                    totals.chunks_mut(columns.len()).zip(cast_slice::<_, T>(split).chunks(self.width))
                {
                    for (total, &sum) in totals.iter_mut().zip(&sums[columns.clone()]) {
                        *total = total.plus(sum);
                    }
                }
            }
        );
    }
}

impl Kernel for Partials {
    fn granule(&self) -> [usize; 2] {
        [self.rows, MAX_LANES]
    }

    fn scratch_bytes(&self, [m, n]: [usize; 2], _: usize) -> usize {
        Scratch::bytes::<u8>(m * n * self.sums.bytes() as usize)
    }

    fn multiply(&self, _: Operand, b: Operand, mut scratch: Scratch, _: &Interrupt, finish: Finish) {
        let (tile, totals) = (b.rows(), scratch.take::<u8>(self.scratch_bytes([self.rows, b.shape()[0]], 0)));
        for run in tile.start / self.width..tile.end.div_ceil(self.width) {
            let (left, splits) = (run * self.width, &self.partials[run * self.splits..][..self.splits]);
            let columns = tile.start.saturating_sub(left)..self.width.min(tile.end - left);
            match self.sums {
                DType::F32 => self.add_up::<f32>(splits, columns.clone(), totals),
                DType::F64 => self.add_up::<f64>(splits, columns.clone(), totals),
                DType::I64 => self.add_up::<i64>(splits, columns.clone(), totals),
                _ => self.add_up::<i32>(splits, columns.clone(), totals),
            }
            let totals = View::of_rows(self.sums, totals, [self.rows, columns.len()], columns.len());
            finish([0, left + columns.start - tile.start], totals);
        }
    }
}
