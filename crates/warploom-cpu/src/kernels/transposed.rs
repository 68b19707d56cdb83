//! The kernel for a moderate number of rows of A and a B whose rows run along K, as a linear layer's do.
//!
//! It computes the tile's transpose. So A, which is small, is what gets transposed into panels, and stays in L2. B
//! streams by once, a strip of rows at a time, and is at most copied or decoded into L1 on its way.

use warploom_core::DType;

use super::panels::{Panels, kept_bytes};
use super::{Division, Finish, Kernel};
use crate::decode::Scales;
use crate::interrupt::Interrupt;
use crate::micro::{A_PITCH, MicroKernel, STREAMS, Sweep};
use crate::operand::{Operand, Reuse};
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::sign_flip::SignFlip;
use crate::simd::{InstructionSet, MAX_LANES};
use crate::view::{View, pieces};

/// With more rows, transposing B costs little beside the multiplies.
pub(super) const MAX_ROWS: usize = 256;
/// How much of A is packed at a time, unless all of it is.
const PACKED_BYTES: usize = 384 << 10;
/// AMX reads B where it lies if a step of K takes no more than this in all the rows of A.
const IN_PLACE_BYTES: usize = 128;
/// How many columns are transposed back and finished at a time.
const FINISHED: usize = 128;

pub(super) struct Transposed {
    micro: &'static MicroKernel,
    packer: Packer,
    panels: Panels,
    sums: DType,
    /// The rows of B in a strip: the micro-kernel's tallest tile, in whole sets of the decoder's streams.
    strip: usize,
}

impl Transposed {
    /// `micro` takes B as its first operand, and A as its second.
    pub(super) fn new(set: InstructionSet, micro: &'static MicroKernel, sums: DType) -> Self {
        let strip = micro.tallest().next_multiple_of(STREAMS);
        Self { micro, packer: micro.packer(set), panels: Panels::new(set, micro), sums, strip }
    }

    /// The bytes of a slice of `a`, and how many of its slices are packed at once.
    fn slices(&self, a: Operand) -> (usize, usize) {
        let [m, k] = a.shape();
        let (bytes, all) = (self.panels.bytes(m, k), k.div_ceil(self.panels.depth()));
        let most = if a.reuse() == Reuse::None { (PACKED_BYTES / bytes).max(1) } else { all };
        (bytes, all.div_ceil(all.div_ceil(most)))
    }

    /// The words from one column's sums to the next's.
    fn pitch(&self, m: usize) -> usize {
        m.next_multiple_of(self.micro.tile[1].max(MAX_LANES)) + CACHE_LINE / self.packer.word_bytes()
    }

    /// The words of a tile's transposed sums, and of those that are being finished.
    fn sum_words(&self, [m, n]: [usize; 2]) -> [usize; 2] {
        [(n + self.strip + MAX_LANES) * self.pitch(m), m * (FINISHED + MAX_LANES)]
    }
}

impl Kernel for Transposed {
    fn granule(&self) -> [usize; 2] {
        [self.micro.tile[1], MAX_LANES]
    }

    fn division(&self, [m, _]: [usize; 2], k: usize) -> Option<Division> {
        let shared_bytes = self.panels.bytes(m, k) * k.div_ceil(self.panels.depth());
        (shared_bytes <= kept_bytes()).then_some(Division { axis: 1, finest: 2 * MAX_LANES, shared_bytes })
    }

    fn unevenness(&self) -> f64 {
        self.micro.unevenness()
    }

    fn scratch_bytes(&self, tile @ [m, _]: [usize; 2], k: usize) -> usize {
        let (slice_bytes, steps) = (self.panels.bytes(m, k), k.min(self.panels.depth()));
        // Fewer rows may have more slices packed at once.
        let packed = (slice_bytes * k.div_ceil(steps)).min(PACKED_BYTES.max(slice_bytes));
        let bytes = |words| Scratch::bytes::<u8>(words * self.packer.word_bytes());
        self.panels.stage_bytes(k)
            + Scales::bytes(steps)
            + Scratch::bytes::<i32>(m)
            + Scratch::bytes::<u8>(packed)
            + bytes(self.strip * A_PITCH)
            + self.sum_words(tile).map(bytes).iter().sum::<usize>()
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], packer) = (a.shape(), b.shape(), self.packer);
        let (word, depth, pitch) = (packer.word_bytes(), self.panels.depth(), self.pitch(m));
        let (slice_bytes, slices) = self.slices(a);
        let mut stage = self.panels.stage(k, &mut scratch);
        let mut scales = Scales::new(k.min(depth), &mut scratch);
        let (compensations, packed_a) = (scratch.take::<i32>(m), scratch.take::<u8>(slices * slice_bytes));
        let strip = scratch.take::<u8>(self.strip * A_PITCH * word);
        let [sums, finished] = self.sum_words([m, n]).map(|words| scratch.take::<u8>(words * word));
        let [of_b, of_a] = self.micro.elements;
        let flip = SignFlip::of(packer.set, [of_a, of_b], b.dtype());
        // AMX reads a strip's rows side by side, which the processor's own prefetcher follows faster than ours would
        // ask. A copy in L1 only pays if many panels meet it.
        let may_stay = self.micro.is_amx
            && !self.micro.has_planes
            && packer.keeps(b.dtype())
            && b.in_place().is_some()
            && packer.bytes(m) <= IN_PLACE_BYTES;
        let is_packed = a.reuse() == Reuse::Packed;
        if !is_packed {
            compensations.fill(0);
        }

        for block in pieces(k, slices * depth) {
            let slices = || pieces(block.len(), depth).map(|it| block.start + it.start..block.start + it.end);
            for (slice, panels) in slices().zip(packed_a.chunks_exact_mut(slice_bytes)).filter(|_| !is_packed)
            {
                let a = a.part(0..m, slice);
                if packer.would_flush(a.dtype(), self.panels.pack(a, None, &mut stage, panels)) {
                    interrupt.request_retry();
                }
                if let Some(flip) = flip {
                    let (pitch, length) = (stage.pitch, a.shape()[1]);
                    a.stage(packer, &mut stage, &mut |rows, staged| {
                        flip.add_compensations(staged, pitch, length, &mut compensations[rows]);
                    });
                }
            }
            let mut done = 0;
            for columns in pieces(n, self.strip) {
                if interrupt.should_stop() {
                    return;
                }
                let next = b.part(columns.clone(), block.clone()).following(self.strip);
                let mut prefetcher = if may_stay { Prefetcher::default() } else { next.prefetcher() };
                prefetcher.spread(self.micro.beats([columns.len(), m, self.panels.words(block.len())]));
                for (slice, panels) in slices().zip(packed_a.chunks_exact(slice_bytes)) {
                    let b = b.part(columns.clone(), slice.clone());
                    let is_whole =
                        columns.len().is_multiple_of(MAX_LANES) && slice.len().is_multiple_of(CACHE_LINE);
                    let in_place = b.in_place().filter(|_| may_stay && is_whole);
                    let (rows, b_pitch) = in_place.unwrap_or_else(|| {
                        let load =
                            |strip: &mut [u8]| b.load_strip(packer, flip, &mut scales, strip, A_PITCH * word);
                        if self.panels.pack_rows(b, strip, load) {
                            interrupt.request_retry();
                        }
                        (strip, A_PITCH * word)
                    });
                    (self.micro.sweep)(Sweep {
                        a: rows,
                        a_pitch: b_pitch,
                        panels,
                        shape: [columns.len(), m, self.panels.words(slice.len())],
                        sums: &mut sums[columns.start * pitch * word..],
                        pitch,
                        is_fresh: slice.start == 0,
                        prefetchers: [&mut Prefetcher::default(), &mut prefetcher],
                    });
                    if in_place.and(b.plain()).is_some_and(|b| packer.rows_would_flush(b)) {
                        interrupt.request_retry();
                    }
                }
                while block.end == k && done < n && n.min(done + FINISHED) <= columns.end {
                    let (count, across) = (FINISHED.min(n - done), FINISHED + MAX_LANES);
                    let sums = &sums[done * pitch * word..];
                    packer.transpose(sums, pitch * word, [count, m], finished, across * word);
                    flip.inspect(|flip| flip.compensate(compensations, finished, count, across));
                    if !self.panels.restore([m, count], finished, across) {
                        interrupt.request_retry();
                    }
                    finish([0, done], View::of_rows(self.sums, finished, [m, count], across));
                    done += count;
                }
            }
        }
    }
}
