//! The general kernel: operands are converted and packed for the caches, and a micro-kernel multiplies them.
//!
//! For each slice of K, a block of B is packed to stay in L2, and a few rows of A at a time sweep across it from L1.
//! Each element is summed in the order of K, one slice after another.

use warploom_core::DType;

use super::panels::{Panels, kept_bytes};
use super::{Division, Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::micro::{A_PITCH, DEPTH, MicroKernel, Sweep};
use crate::operand::{Operand, Reuse};
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::sign_flip::SignFlip;
use crate::simd::{InstructionSet, MAX_LANES, l2_bytes};
use crate::view::{View, pieces};

/// At least this many rows of A are packed at a time.
const ROWS_AT_ONCE: usize = 48;

pub(super) struct Packed {
    micro: &'static MicroKernel,
    packer: Packer,
    panels: Panels,
    sums: DType,
    /// The bytes of a word, and of a sum.
    word: usize,
    /// The steps in a slice of K.
    depth: usize,
    block_columns: usize,
    /// Whether A is the smaller operand by far.
    has_few_rows: bool,
}

/// How a tile's scratch is divided.
struct Sizes {
    /// The rows of A that stay packed, which are all of them only if a further block of B needs them.
    a_rows: usize,
    b_words: usize,
    sum_rows: usize,
    sum_pitch: usize,
}

impl Packed {
    /// For about `rows` rows, which change no bit of a sum.
    pub(super) fn new(set: InstructionSet, micro: &'static MicroKernel, sums: DType, rows: usize) -> Self {
        let packer = micro.packer(set);
        let word = packer.word_bytes();
        // With few rows, the next block arrives while this one is still in use, and L2 must hold both.
        let (has_few_rows, panels) = (rows <= 256, Panels::new(set, micro));
        let words = l2_bytes() / word / if has_few_rows { 4 } else { 2 };
        Self {
            micro,
            packer,
            depth: panels.depth(),
            panels,
            sums,
            word,
            block_columns: words / DEPTH,
            has_few_rows,
        }
    }

    /// The bytes of `m` packed rows of A for every slice of `k`.
    fn bytes_of_a(&self, m: usize, k: usize) -> usize {
        m.next_multiple_of(self.micro.tile[0]) * A_PITCH * k.div_ceil(self.depth) * self.word
    }

    /// The bytes of `n` packed columns of B for the whole of `k`.
    fn bytes_of_b(&self, n: usize, k: usize) -> usize {
        n.next_multiple_of(self.micro.tile[1]) * self.panels.words(k) * self.word
    }

    fn sizes(&self, [m, n]: [usize; 2], k: usize) -> Sizes {
        let [height, width] = self.micro.tile;
        let (m, n) = (m.next_multiple_of(height), n.next_multiple_of(width));
        let block_columns = n.min(self.block_columns);
        // A single slice's sums are finished at once, so every strip of rows can use the same memory.
        let [sum_rows, sum_columns] = if k > self.depth { [m, n] } else { [height, block_columns] };
        Sizes {
            a_rows: if block_columns < n { m } else { m.min(self.rows_at_once()) },
            b_words: self.panels.words(k.min(self.depth)) * block_columns,
            sum_rows,
            sum_pitch: sum_columns + CACHE_LINE / self.word,
        }
    }

    /// How many rows of A are packed at a time.
    fn rows_at_once(&self) -> usize {
        ROWS_AT_ONCE.next_multiple_of(self.micro.tile[0])
    }

    /// Packs a slice of some rows of A, and adds to their `compensations` for the `flip`.
    fn pack_a(
        &self,
        a: Operand,
        flip: Option<SignFlip>,
        target: &mut [u8],
        compensations: &mut [i32],
        interrupt: &Interrupt,
    ) {
        let pitch = A_PITCH * self.word;
        if self.panels.pack_rows(a, target, |target| a.load_checked(self.packer, target, pitch)) {
            interrupt.request_retry();
        }
        flip.inspect(|flip| flip.add_compensations(target, pitch, a.shape()[1], compensations));
    }
}

impl Kernel for Packed {
    fn granule(&self) -> [usize; 2] {
        [self.micro.tile[0], MAX_LANES]
    }

    fn division(&self, [m, n]: [usize; 2], k: usize) -> Option<Division> {
        let division = match self.has_few_rows {
            // Narrow tiles read B in short pieces, which only AMX's uneven pace makes up for. Nor does AMX need
            // compensations.
            true => self.micro.is_amx.then(|| Division {
                axis: 1,
                finest: 4 * MAX_LANES,
                shared_bytes: self.bytes_of_a(m, k),
            }),
            false => (n <= self.block_columns).then(|| Division {
                axis: 0,
                finest: self.rows_at_once(),
                shared_bytes: self.bytes_of_b(n, k),
            }),
        };
        division.filter(|it| (1..=kept_bytes()).contains(&it.shared_bytes))
    }

    fn unevenness(&self) -> f64 {
        self.micro.unevenness()
    }

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize {
        let Sizes { a_rows, b_words, sum_rows, sum_pitch } = self.sizes(tile, k);
        let bytes = |words| Scratch::bytes::<u8>(words * self.word);
        self.panels.stage_bytes(k)
            + Scratch::bytes::<i32>(tile[0])
            + bytes(a_rows * A_PITCH)
            + bytes(b_words)
            + bytes(sum_rows * sum_pitch)
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], [height, _]) = (a.shape(), b.shape(), self.micro.tile);
        let Sizes { a_rows, b_words, sum_rows, sum_pitch: pitch } = self.sizes([m, n], k);
        let (word, a_pitch, at_once) = (self.word, A_PITCH * self.word, self.rows_at_once());
        let mut stage = self.panels.stage(k, &mut scratch);
        let [keeps_a, keeps_b] = [a, b].map(|operand| operand.reuse() != Reuse::None);
        let [has_a, has_b] = [a, b].map(|operand| operand.reuse() == Reuse::Packed);
        // What is kept comes first, where no tile's size moves it.
        let kept_a = keeps_a.then(|| scratch.take::<u8>(self.bytes_of_a(m, k)));
        let all_of_b = scratch.take::<u8>(if keeps_b { self.bytes_of_b(n, k) } else { b_words * word });
        let (a_rows, all_of_a) =
            kept_a.map_or_else(|| (a_rows, scratch.take(a_rows * a_pitch)), |kept| (m, kept));
        let (sums, compensations) = (scratch.take::<u8>(sum_rows * pitch * word), scratch.take::<i32>(m));
        let flip = SignFlip::of(self.packer.set, self.micro.elements, b.dtype());
        compensations.fill(0);

        let block_columns = n.div_ceil(n.div_ceil(self.block_columns)).next_multiple_of(self.micro.tile[1]);
        // With K = 0 there is still one slice, whose sums are zero.
        let slices = pieces(k.max(1), self.depth).map(|slice| slice.start..slice.end.min(k));
        let mut blocks = slices
            .flat_map(|slice| pieces(n, block_columns).map(move |columns| (columns, slice.clone())))
            .peekable();
        while let Some((columns, slice)) = blocks.next() {
            let packed_a = &mut all_of_a[usize::from(keeps_a) * self.bytes_of_a(m, slice.start)..];
            let panels = &mut all_of_b[usize::from(keeps_b) * self.bytes_of_b(n, slice.start)..];
            let block = b.part(columns.clone(), slice.clone());
            if !has_b && self.packer.would_flush(b.dtype(), self.panels.pack(block, flip, &mut stage, panels))
            {
                interrupt.request_retry();
            }
            if interrupt.should_stop() {
                return;
            }
            let mut next_b = match blocks.peek() {
                Some((columns, slice)) if !has_b => b.part(columns.clone(), slice.clone()).prefetcher(),
                None if keeps_a => b.part(0..n, 0..k.min(self.depth)).following(block_columns).prefetcher(),
                _ => Prefetcher::default(),
            };
            // The rows of A that are packed first after this block's.
            let later_a = match blocks.peek() {
                Some((columns, slice)) => {
                    (columns.start == 0).then(|| a.part(0..m.min(at_once), slice.clone()))
                }
                None => keeps_b.then(|| a.part(0..m, 0..k.min(self.depth)).following(at_once)),
            };
            let (mut next_a, words) = (Prefetcher::default(), self.panels.words(slice.len()));
            let beats = |rows: usize| self.micro.beats([rows, columns.len(), words]);
            for rows in pieces(m, height) {
                if rows.start % at_once == 0 && k > 0 && !has_a {
                    let [these, next] = [0, 1].map(|index| {
                        m.min(rows.start + index * at_once)..m.min(rows.start + (index + 1) * at_once)
                    });
                    next_a = if columns.start == 0 {
                        // Packed just before their first use, these rows are still in the cache for it.
                        let (target, compensations) = (
                            &mut packed_a[rows.start % a_rows * a_pitch..],
                            &mut compensations[these.clone()],
                        );
                        self.pack_a(
                            a.part(these.clone(), slice.clone()),
                            flip,
                            target,
                            compensations,
                            interrupt,
                        );
                        later_a
                            .filter(|_| next.is_empty())
                            .unwrap_or(a.part(next, slice.clone()))
                            .prefetcher()
                    } else {
                        let next = &packed_a[next.start * a_pitch..next.end * a_pitch];
                        Prefetcher::of(View::of_rows(DType::U8, next, [1, next.len()], next.len()))
                    };
                    next_a.spread(beats(these.len()));
                }
                next_b.spread_late(beats(m - rows.start));
                let sums =
                    &mut sums[if k > self.depth { (rows.start * pitch + columns.start) * word } else { 0 }..];
                (self.micro.sweep)(Sweep {
                    a: &packed_a[rows.start % a_rows * a_pitch..],
                    a_pitch,
                    panels,
                    shape: [rows.len(), columns.len(), words],
                    sums,
                    pitch,
                    is_fresh: slice.start == 0,
                    prefetchers: [&mut next_a, &mut next_b],
                });
                if slice.end == k {
                    flip.inspect(|flip| {
                        flip.compensate(&compensations[rows.clone()], sums, columns.len(), pitch)
                    });
                    if !self.panels.restore([rows.len(), columns.len()], sums, pitch) {
                        interrupt.request_retry();
                    }
                    let sums = View::of_rows(self.sums, sums, [rows.len(), columns.len()], pitch);
                    finish([rows.start, columns.start], sums);
                }
            }
        }
    }
}
