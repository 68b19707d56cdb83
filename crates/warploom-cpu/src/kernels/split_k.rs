//! Split-K, for a few rows and a B that is dense along N. Threads that divided N would each read short pieces of B's rows.
//!
//! The shape alone decides the splits, and their sums are added in order, so the number of threads changes no bit.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use warploom_core::{DType, Result, memory};

use super::{Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::operand::Operand;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, MAX_LANES, vectorized};
use crate::view::{View, pieces};

const MOST_SPLITS: usize = 16;
/// A split has at least this many steps for each row of A, since one thread adds up what all the others summed.
const SHORTEST: usize = 192;
/// A wider output gives each thread long pieces anyway.
const WIDEST: usize = 8192;
/// A smaller B is not worth the second pass.
const FEWEST_ELEMENTS: usize = 1 << 18;

/// The sums of each split of one matrix. Once they are [computed](Self::compute), it is the kernel that adds them up.
pub(crate) struct SplitK {
    set: InstructionSet,
    sums: DType,
    shape: [usize; 2],
    splits: usize,
    /// The columns that a thread takes at a time, where there are more threads than splits.
    width: usize,
    /// Rows of sums for each split of the first run of columns, and then for the next. Their words align them.
    partials: Vec<Mutex<Vec<u64>>>,
    next: AtomicUsize,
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
        let room = |_| {
            memory::from_fn((m * width * sums.bytes() as usize).div_ceil(size_of::<u64>()), |_| 0)
                .map(Mutex::new)
        };
        let partials = (0..splits * n.div_ceil(width)).map(room).collect::<Result<_>>()?;
        Ok(Some(Self { set, sums, shape: [m, n], splits, width, partials, next: AtomicUsize::new(0) }))
    }

    /// Takes splits of the whole matrices `a` and `b` until none is left, and multiplies them by `kernel`. Any number of
    /// threads may call this at once.
    pub(crate) fn compute(
        &self,
        kernel: &dyn Kernel,
        [a, b]: [Operand; 2],
        mut scratch: Scratch,
        interrupt: &Interrupt,
    ) {
        let ([m, n], k) = (self.shape, a.shape()[1]);
        let boundary =
            |split: usize| k.min((split * k.div_ceil(self.splits)).next_multiple_of(MAX_LANES / 2));
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        for index in indices.take_while(|&index| index < self.partials.len()) {
            let (left, split) = (index / self.splits * self.width, index % self.splits);
            let steps = boundary(split)..boundary(split + 1);
            let mut partial = self.partials[index].lock().unwrap_or_else(PoisonError::into_inner);
            let (a, b) = (a.part(0..m, steps.clone()), b.part(left..n.min(left + self.width), steps));
            let keep =
                &mut |corner, sums: View| sums.copy_into(cast_slice_mut(&mut partial), corner, self.width);
            kernel.multiply(a, b, scratch.reborrow(), interrupt, keep);
        }
    }

    fn add_up<T: Number>(&self, partials: &[Mutex<Vec<u64>>], totals: &mut [u8]) {
        let totals = cast_slice_mut::<_, T>(totals);
        totals.fill(T::default());
        for partial in partials {
            let partial = partial.lock().unwrap_or_else(PoisonError::into_inner);
            vectorized!(
                self.set,
                for (total, &sum) in totals.iter_mut().zip(cast_slice::<_, T>(&partial)) {
                    *total = total.plus(sum);
                }
            );
        }
    }
}

impl Kernel for SplitK {
    fn granule(&self) -> [usize; 2] {
        [self.shape[0], self.shape[1].next_multiple_of(MAX_LANES)]
    }

    fn tiles_per_thread(&self) -> usize {
        1
    }

    fn scratch_bytes(&self, _: [usize; 2], _: usize) -> usize {
        Scratch::bytes::<u8>(self.shape[0] * self.width * self.sums.bytes() as usize)
    }

    fn multiply(&self, _: Operand, _: Operand, mut scratch: Scratch, _: &Interrupt, finish: Finish) {
        let [m, n] = self.shape;
        let totals = scratch.take::<u8>(m * self.width * self.sums.bytes() as usize);
        for (columns, partials) in pieces(n, self.width).zip(self.partials.chunks(self.splits)) {
            match self.sums {
                DType::F32 => self.add_up::<f32>(partials, totals),
                DType::F64 => self.add_up::<f64>(partials, totals),
                DType::I64 => self.add_up::<i64>(partials, totals),
                _ => self.add_up::<i32>(partials, totals),
            }
            finish([0, columns.start], View::of_rows(self.sums, totals, [m, columns.len()], self.width));
        }
    }
}
