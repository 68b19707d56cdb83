//! The kernel for a few rows of A and a B whose rows run along K. It takes dot products, so B is never transposed.
//!
//! Four rows of B at a time are read where they lie, or else converted or decoded once into L1, and all of A passes by
//! them. So each further row of A costs its own multiplies and no more.

use warploom_core::DType;

use super::{Division, Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::micro::{DOTS_DEPTH, DOTS_PITCH, Dots, MicroKernel, STREAMS};
use crate::operand::{Operand, Stage};
use crate::pack::Packer;
use crate::scratch::Scratch;
use crate::sign_flip::SignFlip;
use crate::simd::{InstructionSet, MAX_LANES};
use crate::view::{View, pieces};

/// How many columns are summed before they are finished.
const COLUMNS: usize = 512;
/// The sums from one row to the next. The padding keeps neighbours in different sets of the cache.
const PITCH: usize = COLUMNS + MAX_LANES;

/// Up to this many rows, B is read about once.
const ONE_PASS: usize = 6;
/// How many bytes ahead it is then prefetched.
const AHEAD: usize = 2048;
/// The bytes of a row in a slice of K otherwise.
const SHORT_SLICE: usize = 4096;

pub(super) struct FewRows {
    packer: Packer,
    elements: [DType; 2],
    dots: fn(Dots),
    sums: DType,
    rows: usize,
    /// The steps in a slice of K.
    depth: usize,
}

impl FewRows {
    /// For at most `rows` rows, and a B that `is_in_place` or else has to be staged.
    pub(super) fn new(
        set: InstructionSet,
        micro: &MicroKernel,
        sums: DType,
        rows: usize,
        is_in_place: bool,
    ) -> Self {
        // Long slices keep memory busy, and short ones keep B in L1 for a further pass of rows.
        let bytes = if is_in_place && rows <= ONE_PASS { DOTS_DEPTH } else { SHORT_SLICE };
        let (packer, dots) = (micro.packer(set), micro.dots.expect("the micro-kernel has the loop"));
        Self { packer, elements: micro.elements, dots, sums, rows, depth: bytes / packer.bytes(1) }
    }
}

impl Kernel for FewRows {
    fn granule(&self) -> [usize; 2] {
        [self.rows, MAX_LANES]
    }

    fn division(&self, [m, _]: [usize; 2], _: usize) -> Option<Division> {
        // Each tile loads A again.
        Some(Division::of_columns(2 * m * MAX_LANES))
    }

    fn scratch_bytes(&self, [m, _]: [usize; 2], k: usize) -> usize {
        Stage::bytes(self.packer, STREAMS, k.min(self.depth))
            + Scratch::bytes::<i32>(m)
            + m * (DOTS_PITCH + PITCH * self.packer.word_bytes())
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], packer, word) = (a.shape(), b.shape(), self.packer, self.packer.word_bytes());
        let mut stage = Stage::new(packer, STREAMS, k.min(self.depth), &mut scratch);
        let compensations = scratch.take::<i32>(m);
        let [rows, sums] = [DOTS_PITCH, PITCH * word].map(|pitch| scratch.take::<u8>(m * pitch));
        let flip = SignFlip::of(packer.set, self.elements, b.dtype());
        for columns in pieces(n, COLUMNS) {
            compensations.fill(0);
            for row in sums.chunks_exact_mut(PITCH * word) {
                row[..columns.len().next_multiple_of(STREAMS) * word].fill(0);
            }
            for slice in pieces(k, self.depth) {
                if interrupt.should_stop() {
                    return;
                }
                let length = packer.bytes(slice.len());
                if a.part(0..m, slice.clone()).load_checked(packer, rows, DOTS_PITCH) {
                    interrupt.request_retry();
                }
                flip.inspect(|flip| flip.add_compensations(rows, DOTS_PITCH, length, compensations));
                let mut multiply = |first: usize, stretch, streams: [&[u8]; STREAMS], upcoming| {
                    let (flip, sums) = (flip.map_or(0, |_| SignFlip::MASK), &mut sums[first * word..]);
                    (self.dots)(Dots {
                        a: rows,
                        b: streams,
                        flip,
                        sums,
                        strides: [PITCH, stretch],
                        upcoming,
                    });
                    if streams.into_iter().any(|row| packer.would_flush(b.dtype(), row)) {
                        interrupt.request_retry();
                    }
                };
                // A stream that has run out repeats the last row.
                let b = b.part(columns.clone(), slice.clone());
                if let Some(b) = b.plain().filter(|b| packer.keeps(b.dtype())) {
                    // Each takes a stretch of adjacent rows, so that in a dense B it seldom jumps.
                    let stretch = columns.len().div_ceil(STREAMS);
                    for first in 0..stretch {
                        let rows =
                            [0, 1, 2, 3].map(|stream| (first + stream * stretch).min(columns.len() - 1));
                        let upcoming = rows.map(|row| match self.rows <= ONE_PASS {
                            true => b.address(row, 0).wrapping_add(AHEAD),
                            false => b.address(row + 1, 0),
                        });
                        multiply(first, stretch, rows.map(|row| b.run(row, 0, slice.len())), upcoming);
                    }
                } else {
                    let pitch = stage.pitch;
                    b.stage(packer, &mut stage, &mut |these, staged| {
                        let streams = std::array::from_fn(|stream| {
                            &staged[stream.min(these.len() - 1) * pitch..][..length]
                        });
                        multiply(these.start, 1, streams, [staged.as_ptr(); STREAMS]);
                    });
                }
            }
            flip.inspect(|flip| flip.compensate(compensations, sums, columns.len(), PITCH));
            finish([0, columns.start], View::of_rows(self.sums, sums, [m, columns.len()], PITCH));
        }
    }
}
