//! Puts operands of any type and strides into the words that a [micro-kernel](crate::micro) reads.

use bytemuck::cast_slice_mut;
use warploom_core::DType;

use crate::copy;
use crate::number::Number;
use crate::scratch::CACHE_LINE;
use crate::simd::{self, InstructionSet, MAX_LANES, Simd, prefetch_far, vectorized, with_isa};
use crate::view::{View, pieces};

/// Packs to one type of element.
#[derive(Clone, Copy)]
pub(crate) struct Packer {
    pub set: InstructionSet,
    /// F32, F64, I32, I64 or BF16, or I8 or U8 for bytes, which are copied as they are.
    pub element: DType,
}

/// How many columns are converted at a time where they take a second step.
const STAGED_COLUMNS: usize = 64;

impl Packer {
    /// The bytes of this number of `elements`.
    pub(crate) fn bytes(self, elements: usize) -> usize {
        elements * self.element.bytes() as usize
    }

    pub(crate) fn word_bytes(self) -> usize {
        self.bytes(1).max(4)
    }

    /// The steps of K in a word.
    pub(crate) fn word_steps(self) -> usize {
        self.word_bytes() / self.bytes(1)
    }

    /// Whether elements of `dtype` need no conversion.
    pub(crate) fn keeps(self, dtype: DType) -> bool {
        match dtype {
            DType::TF32 => self.element == DType::F32,
            DType::I8 | DType::U8 => self.bytes(1) == 1,
            _ => self.element == dtype,
        }
    }

    /// Converts `source` into rows `pitch` bytes apart. It may write on to the end of each row's last cache line.
    pub(crate) fn rows(self, source: View, target: &mut [u8], pitch: usize) {
        let [rows, depth] = source.shape();
        if source.has_dense_rows() || !source.transposed().has_dense_rows() || rows <= 2 {
            return self.convert(source, target, pitch);
        }
        let mut stage = [0_u64; CACHE_LINE * STAGED_COLUMNS / 8];
        let (stage, stage_pitch) = (cast_slice_mut(&mut stage), STAGED_COLUMNS * self.word_bytes());
        for steps in pieces(depth, CACHE_LINE / self.bytes(1)) {
            for rows in pieces(rows, STAGED_COLUMNS) {
                self.interleave(source.part(rows.clone(), steps.clone()).transposed(), 0, stage, stage_pitch);
                let target = &mut target[rows.start * pitch + self.bytes(steps.start)..];
                let shape = [steps.len().div_ceil(self.word_steps()), rows.len()];
                self.transpose(stage, stage_pitch, shape, target, pitch);
            }
        }
    }

    /// Converts `source` into rows `pitch` bytes apart, quickly if its own rows are dense.
    pub(crate) fn convert(self, source: View, target: &mut [u8], pitch: usize) {
        fn load<T: Number>(set: InstructionSet, source: View, target: &mut [u8], pitch: usize) {
            with_isa!(set, |isa| copy::load::<_, T>(
                isa,
                source,
                cast_slice_mut(target),
                pitch / size_of::<T>()
            ));
        }
        match self.element {
            DType::F32 => load::<f32>(self.set, source, target, pitch),
            DType::F64 => load::<f64>(self.set, source, target, pitch),
            DType::I32 => load::<i32>(self.set, source, target, pitch),
            DType::I64 => load::<i64>(self.set, source, target, pitch),
            _ if self.keeps(source.dtype()) => {
                with_isa!(self.set, |isa| copy::bytes(isa, source, target, pitch))
            }
            _ => with_isa!(self.set, |isa| copy::load_bf16(isa, source, cast_slice_mut(target), pitch / 2)),
        }
    }

    /// Turns `source`, which has a dense row for each step of K, into rows of words `pitch` bytes apart. Bytes are xored with
    /// `flip`.
    pub(crate) fn interleave(self, source: View, flip: u8, target: &mut [u8], pitch: usize) {
        match self.word_steps() {
            1 => self.convert(source, target, pitch),
            4 => vectorized!(self.set, interleave::<4, 1>(source, flip, target, pitch)),
            _ if self.keeps(source.dtype()) => {
                vectorized!(self.set, interleave::<2, 2>(source, 0, target, pitch))
            }
            _ => {
                let mut stage = [0_u16; MAX_LANES * STAGED_COLUMNS];
                for steps in pieces(source.shape()[0], MAX_LANES) {
                    for columns in pieces(source.shape()[1], STAGED_COLUMNS) {
                        let part = source.part(steps.clone(), columns.clone());
                        self.convert(part, cast_slice_mut(&mut stage), self.bytes(STAGED_COLUMNS));
                        let staged = View::of_rows(self.element, &stage, part.shape(), STAGED_COLUMNS);
                        self.interleave(
                            staged,
                            0,
                            &mut target[steps.start / 2 * pitch + 4 * columns.start..],
                            pitch,
                        );
                    }
                }
            }
        }
    }

    /// Transposes `shape` words. It reads whole squares of a vector's lanes, and writes whole vectors.
    pub(crate) fn transpose(
        self,
        source: &[u8],
        source_pitch: usize,
        shape: [usize; 2],
        target: &mut [u8],
        pitch: usize,
    ) {
        // Shuffles keep any bits, so floats stand for every type.
        let (source, target) = ((source, source_pitch), (target, pitch));
        match self.word_bytes() {
            4 => vectorized!(self.set, |isa| transpose::<_, f32>(isa, source, shape, target)),
            _ => vectorized!(self.set, |isa| transpose::<_, f64>(isa, source, shape, target)),
        }
    }

    /// Whether `packed` elements of an operand of `dtype` hold a subnormal that the micro-kernel would take as zero.
    pub(crate) fn would_flush(self, dtype: DType, packed: &[u8]) -> bool {
        // Without its sign, and less one, zero is the largest number and the subnormals are the smallest.
        (self.element, dtype) == (DType::BF16, DType::BF16)
            && vectorized!(self.set, {
                let mut least = u16::MAX;
                for &bytes in packed.as_chunks().0 {
                    least = least.min((u16::from_ne_bytes(bytes) << 1).wrapping_sub(1));
                }
                least < 0xff
            })
    }
}

/// Puts `STEPS` rows of elements of `BYTES` side by side. A last word's missing steps are zeros before the flip.
#[inline(always)]
fn interleave<const STEPS: usize, const BYTES: usize>(
    source: View,
    flip: u8,
    target: &mut [u8],
    pitch: usize,
) {
    let [depth, columns] = source.shape();
    for (index, steps) in pieces(depth, STEPS).enumerate() {
        let words = &mut cast_slice_mut::<_, u32>(&mut target[index * pitch..][..4 * columns])[..columns];
        let mut rows: [&[[u8; BYTES]]; STEPS] = [&[]; STEPS];
        for (step, row) in (steps.start..).zip(&mut rows) {
            *row = &source.run(step.min(depth - 1), 0, columns).as_chunks().0[..columns];
            for line in (0..columns * BYTES).step_by(CACHE_LINE) {
                prefetch_far(source.address(step + 8 * STEPS, 0).wrapping_add(line));
            }
        }
        let (kept, flip) = (u32::MAX >> ((STEPS - steps.len()) * BYTES * 8), u32::from_ne_bytes([flip; 4]));
        for column in 0..columns {
            let mut word = 0;
            for (step, row) in rows.iter().enumerate() {
                let element = row[column];
                let bits = if BYTES == 1 {
                    element[0].into()
                } else {
                    u16::from_ne_bytes([element[0], element[BYTES - 1]])
                };
                word |= u32::from(bits) << (step * BYTES * 8);
            }
            words[column] = (word & kept ^ flip).to_le();
        }
    }
}

#[inline(always)]
fn transpose<I: Simd<T>, T: Number>(
    isa: I,
    (source, source_pitch): (&[u8], usize),
    [rows, columns]: [usize; 2],
    (target, pitch): (&mut [u8], usize),
) {
    let size = size_of::<I::Vector>();
    for top in (0..rows).step_by(I::LANES) {
        for columns in pieces(columns, I::LANES) {
            let mut square = [isa.splat(T::default()); MAX_LANES];
            for (lane, vector) in square[..I::LANES].iter_mut().enumerate() {
                let start = (top + lane) * source_pitch + columns.start * size_of::<T>();
                *vector = bytemuck::pod_read_unaligned(&source[start..][..size]);
            }
            simd::transpose::<I, T>(isa, &mut square);
            for (row, vector) in columns.zip(&square) {
                target[row * pitch + top * size_of::<T>()..][..size]
                    .copy_from_slice(bytemuck::bytes_of(vector));
            }
        }
    }
}

/// A dot product of bytes is chosen for A's signedness, and fixes B's. Where B has the other, its top bits are flipped, which
/// moves its values by 128, and each row of A then owes its sums 128 times its own total.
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

    /// What a slice of a `row` of A owes.
    pub(crate) fn debt(self, row: &[u8]) -> i32 {
        let bias = if self.elements[0] == DType::I8 { Self::MASK } else { 0 };
        let biased = vectorized!(self.set, {
            let mut total = 0;
            for &byte in row {
                total += i32::from(byte ^ bias);
            }
            total
        });
        (biased - i32::from(bias) * row.len() as i32) * if self.elements[1] == DType::U8 { -128 } else { 128 }
    }

    /// Adds each of the `debts` to the first `columns` of its row of `sums`, which are `pitch` sums apart.
    pub(crate) fn pay(self, debts: &[i32], sums: &mut [u8], columns: usize, pitch: usize) {
        let rows = cast_slice_mut::<_, i32>(sums).chunks_mut(pitch).zip(debts);
        vectorized!(
            self.set,
            for (row, &debt) in rows {
                for sum in &mut row[..columns] {
                    *sum = sum.wrapping_add(debt);
                }
            }
        );
    }
}
