//! Lets a dot product of bytes take a B of either signedness.

use bytemuck::cast_slice_mut;
use warploom_core::DType;

use crate::scratch::CACHE_LINE;
use crate::simd::{Bits, InstructionSet, Simd, Words, total, vectorized};

/// A dot product of bytes is chosen for A's signedness, and fixes B's. Where B has the other, its top bits are flipped,
/// which moves its values by 128, and each row's sums then need a *compensation* of 128 times the total of that row of
/// A.
#[derive(Clone, Copy)]
pub(crate) struct SignFlip {
    set: InstructionSet,
    /// The types that the micro-kernel takes.
    elements: [DType; 2],
}

impl SignFlip {
    pub(crate) const MASK: u8 = 0x80;

    /// The flip, if any, that makes a B of `dtype` one of a micro-kernel's `elements`.
    pub(crate) fn of(set: InstructionSet, elements: [DType; 2], dtype: DType) -> Option<Self> {
        (elements[1].bytes() == 1 && elements[1] != dtype).then_some(Self { set, elements })
    }

    pub(crate) fn apply(self, b: &mut [u8]) {
        vectorized!(
            self.set,
            for byte in b {
                *byte ^= Self::MASK;
            }
        );
    }

    /// Adds to each of the `compensations` the share of a slice of its row of A. The `rows` are `pitch` bytes apart,
    /// and their `length` is padded with zeros to whole cache lines.
    pub(crate) fn add_compensations(
        self,
        rows: &[u8],
        pitch: usize,
        length: usize,
        compensations: &mut [i32],
    ) {
        let bias = if self.elements[0] == DType::I8 { Self::MASK } else { 0 };
        let (length, rate) =
            (length.next_multiple_of(CACHE_LINE), if self.elements[1] == DType::U8 { -128 } else { 128 });
        vectorized!(self.set, |isa| for (row, compensation) in rows.chunks(pitch).zip(compensations) {
            let total = sum_bytes(isa, &row[..length], bias) - i32::from(bias) * length as i32;
            *compensation = compensation.wrapping_add(total * rate);
        });
    }

    /// Adds each of the `compensations` to the first `columns` of its row of `sums`, which are `pitch` sums apart.
    pub(crate) fn compensate(self, compensations: &[i32], sums: &mut [u8], columns: usize, pitch: usize) {
        let rows = cast_slice_mut::<_, i32>(sums).chunks_mut(pitch).zip(compensations);
        vectorized!(
            self.set,
            for (row, &compensation) in rows {
                for sum in &mut row[..columns] {
                    *sum = sum.wrapping_add(compensation);
                }
            }
        );
    }
}

/// The sum of `bytes`, which are whole vectors, each xored with `bias` and taken as unsigned.
#[inline(always)]
fn sum_bytes<I: Bits>(isa: I, bytes: &[u8], bias: u8) -> i32 {
    let mut sums = [isa.splat(0_i32)];
    // Each half of a word can add up this many pairs of bytes.
    for vectors in bytes.chunks(128 * size_of::<Words<I>>()) {
        let mut halves = isa.splat(0_i32);
        for vector in vectors.chunks_exact(size_of::<Words<I>>()) {
            let words = isa.xor(bytemuck::pod_read_unaligned(vector), u32::from_ne_bytes([bias; 4]));
            halves = Simd::<i32>::add(
                isa,
                halves,
                Simd::<i32>::add(isa, isa.and(words, 0x00ff_00ff), isa.and(isa.right(words, 8), 0x00ff_00ff)),
            );
        }
        sums[0] = Simd::<i32>::add(
            isa,
            sums[0],
            Simd::<i32>::add(isa, isa.and(halves, 0xffff), isa.right(halves, 16)),
        );
    }
    total(cast_slice_mut(&mut sums))
}
