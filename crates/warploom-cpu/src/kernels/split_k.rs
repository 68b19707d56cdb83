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
use crate::view::View;

const MOST_SPLITS: usize = 16;
/// A split has at least this many steps for each row of A, so that its sums are small beside its share of B.
const SHORTEST: usize = 48;
/// A wider output gives each thread long pieces anyway.
const WIDEST: usize = 8192;
/// A smaller B is not worth the second pass.
const FEWEST_ELEMENTS: usize = 1 << 18;

/// The sums of each split of one matrix. Once they are [computed](Self::compute), it is the kernel that adds them up.
pub(crate) struct SplitK {
    set: InstructionSet,
    sums: DType,
    shape: [usize; 2],
    /// Rows of sums for each split, in words that align them.
    partials: Vec<Mutex<Vec<u64>>>,
    next: AtomicUsize,
}

impl SplitK {
    /// Room for the splits of a product of that shape, if it pays to split it.
    pub(crate) fn new(set: InstructionSet, sums: DType, [m, n, k]: [usize; 3]) -> Result<Option<Self>> {
        let count = (k / (SHORTEST * m)).min(MOST_SPLITS) & !1;
        if count == 0 || n > WIDEST || n.saturating_mul(k) < FEWEST_ELEMENTS {
            return Ok(None);
        }
        let words = (m * n * sums.bytes() as usize).div_ceil(size_of::<u64>());
        let partials =
            (0..count).map(|_| memory::from_fn(words, |_| 0).map(Mutex::new)).collect::<Result<_>>()?;
        Ok(Some(Self { set, sums, shape: [m, n], partials, next: AtomicUsize::new(0) }))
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
        let ([m, n], k, count) = (self.shape, a.shape()[1], self.partials.len());
        let boundary = |split: usize| k.min((split * k.div_ceil(count)).next_multiple_of(MAX_LANES / 2));
        for split in
            std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed)).take_while(|&split| split < count)
        {
            let steps = boundary(split)..boundary(split + 1);
            let mut partial = self.partials[split].lock().unwrap_or_else(PoisonError::into_inner);
            let (a, b) = (a.part(0..m, steps.clone()), b.part(0..n, steps));
            let keep = &mut |corner, sums: View| sums.copy_into(cast_slice_mut(&mut partial), corner, n);
            kernel.multiply(a, b, scratch.reborrow(), interrupt, keep);
        }
    }

    fn add_up<T: Number>(&self, totals: &mut [u8]) {
        let totals = cast_slice_mut::<_, T>(totals);
        totals.fill(T::default());
        for partial in &self.partials {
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
        Scratch::bytes::<u8>(self.shape[0] * self.shape[1] * self.sums.bytes() as usize)
    }

    fn multiply(&self, _: Operand, _: Operand, mut scratch: Scratch, _: &Interrupt, finish: Finish) {
        let totals = scratch.take::<u8>(self.shape[0] * self.shape[1] * self.sums.bytes() as usize);
        match self.sums {
            DType::F32 => self.add_up::<f32>(totals),
            DType::F64 => self.add_up::<f64>(totals),
            DType::I64 => self.add_up::<i64>(totals),
            _ => self.add_up::<i32>(totals),
        }
        finish([0, 0], View::of_rows(self.sums, totals, self.shape, self.shape[1]));
    }
}
