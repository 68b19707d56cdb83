//! The kernel for block-scaled operands. Another multiplies each block of K as it is stored, and this one scales those
//! sums.

use warploom_core::{BlockScales, DType};

use super::{Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::operand::Operand;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, vectorized};
use crate::stored::Stored;
use crate::view::{View, pieces};

const DEPTH: usize = BlockScales::DEPTH as usize;

pub(super) struct BlockScaled {
    set: InstructionSet,
    inner: Box<dyn Kernel>,
    /// How many columns are taken through the whole of K at a time.
    columns: usize,
}

impl BlockScaled {
    pub(super) fn new(set: InstructionSet, inner: Box<dyn Kernel>, rows: usize) -> Self {
        // Memory paces a few rows, and a block is too short a piece of B's rows to fetch alone.
        Self { set, inner, columns: if rows <= 8 { 64 } else { usize::MAX } }
    }
}

impl Kernel for BlockScaled {
    fn granule(&self) -> [usize; 2] {
        self.inner.granule()
    }

    fn scratch_bytes(&self, tile @ [m, n]: [usize; 2], k: usize) -> usize {
        Scratch::bytes::<f32>(m * n)
            + Scratch::bytes::<f64>(m + n)
            + self.inner.scratch_bytes(tile, k.min(DEPTH))
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let [n, k] = b.shape();
        for columns in pieces(n, self.columns.min(n)) {
            let finish = &mut |sums: View| finish([0, columns.start], sums);
            self.multiply_columns(a, b.part(columns.clone(), 0..k), scratch.reborrow(), interrupt, finish);
        }
    }
}

impl BlockScaled {
    /// Takes some columns through the whole of K.
    fn multiply_columns(
        &self,
        a: Operand,
        b: Operand,
        mut scratch: Scratch,
        interrupt: &Interrupt,
        finish: &mut dyn FnMut(View),
    ) {
        let ([m, k], [n, _]) = (a.shape(), b.shape());
        let sums = scratch.take::<f32>(m * n);
        let (a_scales, b_scales) = scratch.take::<f64>(m + n).split_at_mut(m);
        sums.fill(0.0);
        for block in pieces(k, DEPTH) {
            if interrupt.should_stop() {
                return;
            }
            let (a, b) = (a.part(0..m, block.clone()), b.part(0..n, block));
            a.load_block_scales(a_scales);
            b.load_block_scales(b_scales);
            self.inner.multiply(a, b, scratch.reborrow(), interrupt, &mut |[top, left], partial| {
                let (sums, scales) = (&mut sums[top * n + left..], [&a_scales[top..], &b_scales[left..]]);
                match partial.dtype() {
                    DType::F32 => vectorized!(self.set, promote::<f32>(partial, scales, sums, n)),
                    _ => vectorized!(self.set, promote::<i32>(partial, scales, sums, n)),
                }
            });
        }
        finish(View::of_rows(DType::F32, sums, [m, n], n));
    }
}

/// Adds one block's scaled sums to rows of `sums`. In f64 the scales cannot overflow before they cancel.
#[inline(always)]
fn promote<S: Stored>(partial: View, [a_scales, b_scales]: [&[f64]; 2], sums: &mut [f32], pitch: usize) {
    let [rows, columns] = partial.shape();
    for (row, a_scale) in a_scales[..rows].iter().enumerate() {
        let partial = &partial.run(row, 0, columns).as_chunks::<4>().0[..columns];
        let (sums, b_scales) = (&mut sums[row * pitch..][..columns], &b_scales[..columns]);
        for column in 0..columns {
            sums[column] += (S::read::<f64>(&partial[column]) * (a_scale * b_scales[column])) as f32;
        }
    }
}
