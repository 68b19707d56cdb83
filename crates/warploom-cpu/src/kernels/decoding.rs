//! The kernel for a few rows of A and a quantised weight, whose codes are decoded in registers as they stream by.

use warploom_core::DType;

use super::{Division, Finish, Kernel};
use crate::decode::Scales;
use crate::interrupt::Interrupt;
use crate::operand::{Operand, Reuse};
use crate::pack::Packer;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::MAX_LANES;
use crate::view::{View, pieces};

/// How many columns are summed before they are finished.
const COLUMNS: usize = 1024;
/// The sums from one row to the next. The padding keeps neighbours in different sets of the cache.
const PITCH: usize = COLUMNS + MAX_LANES;

/// K is whole runs of codes.
pub(super) struct Decoding {
    pub packer: Packer,
    /// The most rows that a tile has.
    pub rows: usize,
}

impl Decoding {
    /// The steps in a slice of `k`.
    fn depth(&self, k: usize) -> usize {
        k.min(if self.rows <= 5 { 16384 } else { 4096 })
    }

    /// How many rows are multiplied for a tile of `m`. A lone row is summed in another order, so a tile that has one
    /// row of several gets a second, of zeros.
    fn padded_rows(&self, m: usize) -> usize {
        m.max(self.rows.min(2))
    }
}

impl Kernel for Decoding {
    fn granule(&self) -> [usize; 2] {
        [self.rows, MAX_LANES]
    }

    fn division(&self, _: [usize; 2], k: usize) -> Option<Division> {
        (self.depth(k) == k).then(|| Division::of_columns(2 * MAX_LANES))
    }

    fn scratch_bytes(&self, [m, _]: [usize; 2], k: usize) -> usize {
        let row = self.packer.bytes(self.depth(k)) + CACHE_LINE + PITCH * size_of::<f32>();
        self.padded_rows(m) * row + Scales::bytes(self.depth(k))
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let ([m, k], [n, _], packer) = (a.shape(), b.shape(), self.packer);
        let (height, pitch) = (self.padded_rows(m), packer.bytes(self.depth(k)) + CACHE_LINE);
        let (rows, sums) = (scratch.take::<u8>(height * pitch), scratch.take::<f32>(height * PITCH));
        let mut scales = Scales::new(self.depth(k), &mut scratch);
        rows[m * pitch..].fill(0);
        for columns in pieces(n, COLUMNS) {
            let is_packed = a.reuse() == Reuse::Packed || (self.depth(k) == k && columns.start > 0);
            sums.chunks_exact_mut(PITCH)
                .for_each(|row| row[..columns.len().next_multiple_of(MAX_LANES)].fill(0.0));
            for slice in pieces(k, self.depth(k)) {
                let b = b.part(columns.clone(), slice.clone());
                if !is_packed {
                    if a.part(0..m, slice.clone()).load_checked(packer, rows, pitch) {
                        interrupt.request_retry();
                    }
                    let codes = b.codes().expect("the weight is quantised");
                    for row in rows.chunks_exact_mut(pitch).take(m) {
                        codes.arrange(packer, self.rows, &mut row[..packer.bytes(slice.len())]);
                    }
                }
                if interrupt.should_stop() {
                    return;
                }
                for vector in pieces(columns.len(), MAX_LANES) {
                    let codes =
                        b.part(vector.clone(), 0..slice.len()).codes().expect("the weight is quantised");
                    let scales = scales.load(packer, &codes);
                    codes.multiply(
                        packer,
                        self.rows,
                        &scales,
                        (rows, pitch),
                        (&mut sums[vector.start..], PITCH),
                    );
                }
            }
            finish([0, columns.start], View::of_rows(DType::F32, sums, [m, columns.len()], PITCH));
        }
    }
}
