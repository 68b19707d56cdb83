//! The general kernel: operands are converted and packed for the caches, and a micro-kernel multiplies them.
//!
//! For each slice of K, a block of B is packed to stay in L2, and a few rows of A at a time sweep across it from L1. Each
//! element is summed in the order of K, one slice after another.

use std::ops::Range;

use warploom_core::DType;

use super::{Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::micro::{A_PITCH, DEPTH, MicroKernel, Sweep};
use crate::operand::{Operand, Stage};
use crate::pack::{Packer, SignFlip};
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{InstructionSet, MAX_LANES};
use crate::upcoming::Stretches;
use crate::view::{View, pieces};

/// The size of a packed block of B.
const BLOCK_BYTES: usize = 512 << 10;
/// At least this many rows of A are packed at a time.
const ROWS_AT_ONCE: usize = 48;

pub(super) struct Packed {
    micro: &'static MicroKernel,
    packer: Packer,
    sums: DType,
    /// The bytes of a word, and of a sum.
    word: usize,
    /// The steps in a slice of K.
    depth: usize,
    block_columns: usize,
}

/// How a tile's scratch is divided.
struct Sizes {
    a_rows: usize,
    b_words: usize,
    sum_rows: usize,
    sum_pitch: usize,
    stage_rows: usize,
}

impl Packed {
    pub(super) fn new(set: InstructionSet, micro: &'static MicroKernel, sums: DType) -> Self {
        let packer = micro.packer(set);
        let word = packer.word_bytes();
        let (depth, block_columns) = (DEPTH * packer.word_steps(), BLOCK_BYTES / (DEPTH * word));
        Self { micro, packer, sums, word, depth, block_columns }
    }

    /// The words that hold `steps` steps of K, with their padding.
    fn words(&self, steps: usize) -> usize {
        steps.div_ceil(self.packer.word_steps()).next_multiple_of(self.micro.word_granule)
    }

    fn sizes(&self, [m, n]: [usize; 2], k: usize) -> Sizes {
        let [height, width] = self.micro.tile;
        let (m, n) = (m.next_multiple_of(height), n.next_multiple_of(width));
        let block_columns = n.min(self.block_columns);
        // A single slice's sums are finished at once, so every strip of rows can use the same memory.
        let [sum_rows, sum_columns] = if k > self.depth { [m, n] } else { [height, block_columns] };
        Sizes {
            a_rows: m,
            b_words: self.words(k.min(self.depth)) * block_columns,
            sum_rows,
            sum_pitch: sum_columns + CACHE_LINE / self.word,
            stage_rows: width.min(MAX_LANES),
        }
    }

    /// Packs a block of B as panels, and gives them.
    fn pack_b<'p>(
        &self,
        b: Operand,
        flip: Option<SignFlip>,
        stage: &mut Stage,
        panels: &'p mut [u8],
    ) -> &'p [u8] {
        let ([columns, depth], width, packer) = (b.shape(), self.micro.tile[1], self.packer);
        let (words, pitch) = (self.words(depth), width * self.word);
        let panels = &mut panels[..columns.div_ceil(width) * words * pitch];
        if depth == 0 {
            return panels;
        }
        let place =
            |column: usize, word: usize| (column / width * words + word) * pitch + column % width * self.word;
        // Sums beyond the edge are dropped, but stale subnormals there would slow or stop the product.
        panels[place(columns / width * width, 0)..].fill(0);
        if let Some(steps) = b.plain().map(View::transposed).filter(View::has_dense_rows) {
            let (word_steps, mask) = (packer.word_steps(), flip.map_or(0, |_| SignFlip::MASK));
            // Memory is read along its dense axis, a few long rows at a time.
            for slab in pieces(depth, 8 * word_steps) {
                for (columns, panel) in pieces(columns, width).zip(panels.chunks_exact_mut(words * pitch)) {
                    let target = &mut panel[slab.start / word_steps * pitch..];
                    packer.interleave(steps.part(slab.clone(), columns), mask, target, pitch);
                }
            }
            for panel in panels.chunks_exact_mut(words * pitch) {
                panel[depth.div_ceil(word_steps) * pitch..].fill(0);
            }
        } else {
            let stage_pitch = stage.pitch;
            b.stage(packer, stage, &mut |columns, staged| {
                let (filled, rest) = staged.split_at_mut(columns.len() * stage_pitch);
                flip.inspect(|flip| flip.apply(filled));
                rest.fill(0);
                let target = &mut panels[place(columns.start, 0)..];
                packer.transpose(staged, stage_pitch, [columns.len(), words], target, pitch);
            });
        }
        panels
    }

    /// Packs a slice of some rows of A, and adds to their `debts` for the `flip`.
    fn pack_a(
        &self,
        a: Operand,
        flip: Option<SignFlip>,
        target: &mut [u8],
        debts: &mut [i32],
        interrupt: &Interrupt,
    ) {
        let pitch = A_PITCH * self.word;
        a.load(self.packer, target, pitch);
        for (row, debt) in target.chunks(pitch).zip(debts) {
            let row = &row[..self.packer.bytes(a.shape()[1])];
            *debt = debt.wrapping_add(flip.map_or(0, |flip| flip.debt(row)));
            if self.packer.would_flush(a.dtype(), row) {
                interrupt.abandon();
            }
        }
    }
}

impl Kernel for Packed {
    fn granule(&self) -> [usize; 2] {
        [self.micro.tile[0], self.micro.tile[1].max(MAX_LANES)]
    }

    fn tiles_per_thread(&self) -> usize {
        1
    }

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize {
        let Sizes { a_rows, b_words, sum_rows, sum_pitch, stage_rows } = self.sizes(tile, k);
        let bytes = |words| Scratch::bytes::<u8>(words * self.word);
        Stage::bytes(self.packer, stage_rows, k.min(self.depth))
            + Scratch::bytes::<i32>(a_rows)
            + bytes(a_rows * A_PITCH)
            + bytes(b_words)
            + bytes(sum_rows * sum_pitch)
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], [height, width]) = (a.shape(), b.shape(), self.micro.tile);
        let Sizes { a_rows, b_words, sum_rows, sum_pitch: pitch, stage_rows } = self.sizes([m, n], k);
        let (word, a_pitch, at_once) =
            (self.word, A_PITCH * self.word, ROWS_AT_ONCE.next_multiple_of(height));
        let mut stage = Stage::new(self.packer, stage_rows, k.min(self.depth), &mut scratch);
        let debts = scratch.take::<i32>(a_rows);
        let [packed_a, panels, sums] =
            [a_rows * A_PITCH, b_words, sum_rows * pitch].map(|words| scratch.take::<u8>(words * word));
        let flip = SignFlip::of(self.packer.set, self.micro.elements, b.dtype());
        debts.fill(0);

        // With K = 0 there is still one slice, whose sums are zero.
        let slices = pieces(k.max(1), self.depth).map(|slice| slice.start..slice.end.min(k));
        let mut blocks = slices
            .flat_map(|slice| pieces(n, self.block_columns).map(move |columns| (columns, slice.clone())))
            .peekable();
        let stretches = |operand: Operand, rows: Range<usize>, slice: &Range<usize>| {
            operand.part(rows, slice.clone()).plain().map(Stretches::of).unwrap_or_default()
        };
        while let Some((columns, slice)) = blocks.next() {
            let panels = self.pack_b(b.part(columns.clone(), slice.clone()), flip, &mut stage, panels);
            if self.packer.would_flush(b.dtype(), panels) {
                interrupt.abandon();
            }
            if interrupt.should_stop() {
                return;
            }
            let next_b = blocks.peek().map(|(columns, slice)| stretches(b, columns.clone(), slice));
            let (mut next_a, mut next_b) = (Stretches::default(), next_b.unwrap_or_default());
            for rows in pieces(m, height) {
                if rows.start % at_once == 0 && k > 0 {
                    let [these, next] = [0, 1].map(|index| {
                        m.min(rows.start + index * at_once)..m.min(rows.start + (index + 1) * at_once)
                    });
                    next_a = if columns.start == 0 {
                        // Packed just before their first use, these rows are still in the cache for it.
                        let (target, debts) =
                            (&mut packed_a[rows.start * a_pitch..], &mut debts[these.clone()]);
                        self.pack_a(a.part(these, slice.clone()), flip, target, debts, interrupt);
                        stretches(a, next, &slice)
                    } else {
                        let next = &packed_a[next.start * a_pitch..next.end * a_pitch];
                        Stretches::of(View::of_rows(DType::U8, next, [1, next.len()], next.len()))
                    };
                }
                // The next block of B is asked for as late as can be, so that it stays in the cache.
                let tiles_left = (m - rows.end).div_ceil(height) * columns.len().div_ceil(width);
                let due = if tiles_left < next_b.len() { &mut next_b } else { &mut Stretches::default() };
                let sums =
                    &mut sums[if k > self.depth { (rows.start * pitch + columns.start) * word } else { 0 }..];
                (self.micro.sweep)(Sweep {
                    a: &packed_a[rows.start * a_pitch..],
                    panels,
                    shape: [rows.len(), columns.len(), self.words(slice.len())],
                    sums,
                    pitch,
                    is_fresh: slice.start == 0,
                    upcoming: [&mut next_a, due],
                });
                if slice.end == k {
                    flip.inspect(|flip| flip.pay(&debts[rows.clone()], sums, columns.len(), pitch));
                    let sums = View::of_rows(self.sums, sums, [rows.len(), columns.len()], pitch);
                    finish([rows.start, columns.start], sums);
                }
            }
        }
    }
}
