//! The kernel that unpacks a quantised weight into L1, 16 of its rows and a few blocks of K at a time, and passes all
//! of A by.
//!
//! It takes activations that may be rounded to bytes, however many rows they have, and a few rows otherwise.

use bytemuck::{cast_slice, cast_slice_mut};
use warploom_core::DType;

use super::{Division, Finish, Kernel};
use crate::decode::{BLOCK, BLOCKS, Block, Factors, Lanes, RUN_STEPS, Unpacker};
use crate::interrupt::Interrupt;
use crate::micro::{BlockKernel, Blocks};
use crate::operand::{Operand, Reuse};
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, MAX_LANES};
use crate::view::{View, pieces};

/// How much of A is kept prepared, in L2.
const PREPARED_BYTES: usize = 448 << 10;
/// The most rows of A that pass by at once, so that their slices of K stay long.
const ROWS: usize = 160;
/// How many columns are finished at a time.
const FINISHED: usize = 128;

pub(super) struct Unpacking {
    set: InstructionSet,
    inner: &'static BlockKernel,
    unpacker: Unpacker,
    rows: usize,
}

impl Unpacking {
    /// For at most `rows` rows.
    pub(super) fn new(
        set: InstructionSet,
        inner: &'static BlockKernel,
        unpacker: Unpacker,
        rows: usize,
    ) -> Self {
        let unpacker = if inner.is_signed { unpacker.signed() } else { unpacker };
        Self { set, inner, unpacker, rows }
    }

    /// How many of `m` rows pass by at once, and how many blocks of `k` are prepared for them.
    fn pass(&self, m: usize, k: usize) -> [usize; 2] {
        let rows = m.div_ceil(m.div_ceil(ROWS)).next_multiple_of(8).min(m);
        let (blocks, most) = (k.div_ceil(BLOCK), PREPARED_BYTES / (4 * rows * self.inner.words));
        [rows, blocks.div_ceil(blocks.div_ceil(most))]
    }

    /// Prepares a slice of the rows of A, by block and then by row.
    fn prepare(&self, a: Operand, stage: &mut [[f32; BLOCK]], target: &mut [u32]) {
        let ([m, k], packer) = (a.shape(), Packer { set: self.set, element: DType::F32 });
        let pitch = m * self.inner.words;
        for row in 0..m {
            for steps in pieces(k, RUN_STEPS) {
                let blocks = &mut stage[..steps.len().div_ceil(BLOCK)];
                a.part(row..row + 1, steps.clone()).load(
                    packer,
                    cast_slice_mut(blocks),
                    packer.bytes(RUN_STEPS),
                );
                blocks.as_flattened_mut()[steps.len()..].fill(0.0);
                let target = &mut target[steps.start / BLOCK * pitch + row * self.inner.words..];
                (self.inner.prepare)(&self.unpacker, blocks, target, pitch);
            }
        }
    }
}

impl Kernel for Unpacking {
    fn granule(&self) -> [usize; 2] {
        [self.rows.min(8 * MAX_LANES), MAX_LANES]
    }

    fn division(&self, [m, _]: [usize; 2], k: usize) -> Option<Division> {
        (self.pass(m, k) == [m, k.div_ceil(BLOCK)]).then(|| Division::of_columns(2 * MAX_LANES))
    }

    fn scratch_bytes(&self, [m, n]: [usize; 2], k: usize) -> usize {
        let rows = m.min(ROWS);
        Scratch::bytes::<f32>(RUN_STEPS)
            + Scratch::bytes::<u8>(PREPARED_BYTES.min(4 * rows * self.inner.words * k.div_ceil(BLOCK)))
            + Scratch::bytes::<Lanes<f32>>(rows * n.div_ceil(MAX_LANES))
            + Scratch::bytes::<f32>(rows * FINISHED)
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], words) = (a.shape(), b.shape(), self.inner.words);
        let [height, depth] = self.pass(m, k);
        let (stage, prepared) = (scratch.take(BLOCKS), scratch.take::<u32>(height * depth * words));
        let sums = scratch.take::<Lanes<f32>>(height * n.div_ceil(MAX_LANES));
        let finished = scratch.take::<[Lanes<f32>; FINISHED / MAX_LANES]>(height);
        let (mut blocks, mut factors) = ([Block::ZEROS; BLOCKS], Factors::ZEROS);
        for (rows, slice) in
            pieces(m, height).flat_map(|rows| pieces(k, depth * BLOCK).map(move |it| (rows.clone(), it)))
        {
            if a.reuse() != Reuse::Packed {
                self.prepare(a.part(rows.clone(), slice.clone()), stage, prepared);
            }
            for (columns, sums) in pieces(n, MAX_LANES).zip(sums.chunks_mut(rows.len())) {
                if columns.start.is_multiple_of(FINISHED) && interrupt.should_stop() {
                    return;
                }
                if slice.start == 0 {
                    sums.fill([0.0; MAX_LANES]);
                }
                let codes = b.part(columns.clone(), slice.clone()).codes().expect("the weight is quantised");
                let (fused, mut prefetcher) =
                    (self.inner.multiply_row.filter(|_| rows.len() == 1), Prefetcher::default());
                if fused.is_none() {
                    prefetcher = b.part(columns.clone(), slice.clone()).following(MAX_LANES).prefetcher();
                    prefetcher.spread(2 * slice.len().div_ceil(BLOCK));
                }
                for some in pieces(slice.len().div_ceil(BLOCK), BLOCKS) {
                    let (first, blocks) = (slice.start + some.start * BLOCK, &mut blocks[..some.len()]);
                    factors.load(self.set, &self.unpacker, &codes, first);
                    if fused.is_none() {
                        self.unpacker.unpack(self.set, &codes, first, blocks, &mut prefetcher);
                    }
                    let a = &prepared[some.start * rows.len() * words..][..some.len() * rows.len() * words];
                    let work = Blocks {
                        unpacker: &self.unpacker,
                        factors: &factors,
                        a,
                        sums,
                        prefetcher: &mut prefetcher,
                    };
                    match fused {
                        Some(multiply_row) => multiply_row(work, &codes, first / BLOCK),
                        None => (self.inner.multiply)(work, blocks),
                    }
                }
                if slice.end < k {
                    continue;
                }
                for (row, sums) in finished.iter_mut().zip(sums) {
                    row[columns.start % FINISHED / MAX_LANES] = *sums;
                }
                if columns.end.is_multiple_of(FINISHED) || columns.end == n {
                    let left = columns.start / FINISHED * FINISHED;
                    let finished: &[f32] = cast_slice(finished);
                    finish(
                        [rows.start, left],
                        View::of_rows(DType::F32, finished, [rows.len(), columns.end - left], FINISHED),
                    );
                }
            }
        }
    }
}
