//! Puts operands of any type and strides into the words that a [micro-kernel](crate::micro) reads.

use bytemuck::cast_slice_mut;
use warploom_core::DType;

use crate::copy;
use crate::number::Number;
use crate::scratch::CACHE_LINE;
use crate::sign_flip::SignFlip;
use crate::simd::{InstructionSet, MAX_LANES, Simd, lanes, prefetch_far, vectorized, with_isa};
use crate::view::{View, pieces};

/// Packs to one type of element.
#[derive(Clone, Copy)]
pub(crate) struct Packer {
    pub set: InstructionSet,
    /// F32, F64, I32, I64 or BF16, or I8 or U8 for bytes, which are copied as they are.
    pub element: DType,
}

/// Where the words of K go: in panels side by side, each with a row for each word.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The bytes from one row of a panel to the next.
    pub pitch: usize,
    /// The columns of a panel, a power of two, and the bytes from one panel to the next. Words of several steps need 16
    /// columns or more.
    pub width: usize,
    pub stride: usize,
}

impl Layout {
    /// One panel of any width, whose rows are `pitch` bytes apart.
    pub(crate) fn rows(pitch: usize) -> Self {
        Self { pitch, width: 1 << (usize::BITS - 1), stride: 0 }
    }

    /// The first byte of a `column`'s word of 4 bytes in a `row`.
    #[inline(always)]
    fn place(self, row: usize, column: usize) -> usize {
        (column >> self.width.trailing_zeros()) * self.stride
            + row * self.pitch
            + 4 * (column & (self.width - 1))
    }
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
                self.interleave(
                    source.part(rows.clone(), steps.clone()).transposed(),
                    0,
                    stage,
                    Layout::rows(stage_pitch),
                );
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

    /// Turns `source`, which has a dense row for each step of K, into rows of words. Bytes are xored with `flip`.
    pub(crate) fn interleave(self, source: View, flip: u8, target: &mut [u8], layout: Layout) {
        let [depth, columns] = source.shape();
        match self.word_steps() {
            4 => vectorized!(self.set, interleave::<4, 1>(source, flip, target, layout)),
            2 if self.keeps(source.dtype()) => {
                vectorized!(self.set, interleave::<2, 2>(source, 0, target, layout))
            }
            // Memory is read along its dense axis, a few long rows at a time.
            1 => {
                for steps in pieces(depth, MAX_LANES / 2) {
                    for (panel, columns) in pieces(columns, layout.width).enumerate() {
                        let target = &mut target[panel * layout.stride + steps.start * layout.pitch..];
                        self.convert(source.part(steps.clone(), columns), target, layout.pitch);
                    }
                }
            }
            _ => {
                let mut stage = [0_u16; MAX_LANES * STAGED_COLUMNS];
                for steps in pieces(depth, MAX_LANES) {
                    for columns in pieces(columns, STAGED_COLUMNS) {
                        let part = source.part(steps.clone(), columns.clone());
                        self.convert(part, cast_slice_mut(&mut stage), self.bytes(STAGED_COLUMNS));
                        let staged = View::of_rows(self.element, &stage, part.shape(), STAGED_COLUMNS);
                        self.interleave(
                            staged,
                            0,
                            &mut target[layout.place(steps.start / 2, columns.start)..],
                            layout,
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
        let halves = || View::of_rows(dtype, packed, [1, packed.len() / 2], 0);
        dtype == DType::BF16 && !packed.is_empty() && self.rows_would_flush(halves())
    }

    /// As [`would_flush`](Self::would_flush), for dense `rows` as they are stored.
    pub(crate) fn rows_would_flush(self, rows: View) -> bool {
        (self.element, rows.dtype()) == (DType::BF16, DType::BF16)
            && vectorized!(self.set, has_subnormal(rows))
    }

    /// Copies the dense rows of `source`, which need no conversion, `pitch` bytes apart and padded with zeros to whole
    /// cache lines. In the same pass it applies the `flip`, and finds whether they [would flush](Self::would_flush).
    pub(crate) fn copy_rows(
        self,
        source: View,
        flip: Option<SignFlip>,
        target: &mut [u8],
        pitch: usize,
    ) -> bool {
        let mask = flip.map_or(0, |_| SignFlip::MASK);
        match self.element {
            DType::BF16 => vectorized!(self.set, copy_rows::<true>(source, 0, target, pitch)),
            _ => vectorized!(self.set, copy_rows::<false>(source, mask, target, pitch)),
        }
    }
}

/// Orders the `bits` of bf16 so that the subnormals come first: without its sign, and less one, zero is the largest.
#[inline(always)]
fn rank(bits: u16) -> u16 {
    (bits << 1).wrapping_sub(1)
}

const LEAST_NORMAL_RANK: u16 = 0xff;

#[inline(always)]
fn has_subnormal(rows: View) -> bool {
    let mut least = u16::MAX;
    for row in 0..rows.shape()[0] {
        for &bytes in rows.run(row, 0, rows.shape()[1]).as_chunks().0 {
            least = least.min(rank(u16::from_ne_bytes(bytes)));
        }
    }
    least < LEAST_NORMAL_RANK
}

#[inline(always)]
fn copy_rows<const IS_BF16: bool>(source: View, mask: u8, target: &mut [u8], pitch: usize) -> bool {
    type Line = [u16; CACHE_LINE / 2];
    let ([rows, columns], mask) = (source.shape(), u16::from_ne_bytes([mask; 2]));
    let mut least: Line = [u16::MAX; _];
    macro_rules! copy {
        ($line:expr, $target:expr) => {
            let mut line: Line = bytemuck::cast($line);
            for lane in 0..line.len() {
                if IS_BF16 {
                    least[lane] = least[lane].min(rank(line[lane]));
                }
                line[lane] ^= mask;
            }
            $target = bytemuck::cast(line);
        };
    }
    for row in 0..rows {
        let (lines, rest) = source.run(row, 0, columns).as_chunks::<CACHE_LINE>();
        let targets = target[row * pitch..].as_chunks_mut::<CACHE_LINE>().0;
        for (target, &line) in targets.iter_mut().zip(lines) {
            copy!(line, *target);
        }
        if !rest.is_empty() {
            let mut last = [0; CACHE_LINE];
            last[..rest.len()].copy_from_slice(rest);
            copy!(last, targets[lines.len()]);
        }
    }
    IS_BF16 && least.into_iter().fold(u16::MAX, u16::min) < LEAST_NORMAL_RANK
}

/// Puts `STEPS` rows of elements of `BYTES` side by side. A last word's missing steps are zeros before the flip.
#[inline(always)]
fn interleave<const STEPS: usize, const BYTES: usize>(
    source: View,
    flip: u8,
    target: &mut [u8],
    layout: Layout,
) {
    /// Addresses are worked out once for this many columns.
    const RUN: usize = 4 * MAX_LANES;
    let ([depth, columns], flip) = (source.shape(), u32::from_ne_bytes([flip; 4]));
    let ahead = source.address(8 * STEPS, 0).addr().wrapping_sub(source.address(0, 0).addr());
    let places = [0, 1, 2, 3].map(|vector| layout.place(0, vector * MAX_LANES));
    for (index, steps) in pieces(depth, STEPS).enumerate() {
        let mut rows: [&[[u8; BYTES]]; STEPS] = [&[]; STEPS];
        for (step, row) in (steps.start..).zip(&mut rows) {
            *row = &source.run(step.min(depth - 1), 0, columns).as_chunks().0[..columns];
        }
        let kept = u32::MAX >> ((STEPS - steps.len()) * BYTES * 8);
        macro_rules! write_vector {
            ($rows:expr, $column:expr, $target:expr) => {
                let mut words = [0; MAX_LANES];
                for (step, row) in $rows.iter().enumerate() {
                    let elements = &row[$column..][..MAX_LANES];
                    words = lanes!(|lane| words[lane] | field(elements[lane], step));
                }
                let words = lanes!(|lane| (words[lane] & kept ^ flip).to_le());
                $target[..CACHE_LINE].copy_from_slice(bytemuck::bytes_of(&words));
            };
        }
        for run in 0..columns / RUN {
            let mut runs = [&[[0; BYTES]; RUN]; STEPS];
            for step in 0..STEPS {
                runs[step] = &rows[step].as_chunks().0[run];
                for line in 0..BYTES {
                    prefetch_far(
                        runs[step].as_ptr().wrapping_byte_add(ahead).wrapping_byte_add(line * CACHE_LINE),
                    );
                }
            }
            let target = &mut target[layout.place(index, run * RUN)..];
            for (vector, place) in places.into_iter().enumerate() {
                write_vector!(runs, vector * MAX_LANES, target[place..]);
            }
        }
        for column in (columns / RUN * RUN..columns / MAX_LANES * MAX_LANES).step_by(MAX_LANES) {
            write_vector!(rows, column, target[layout.place(index, column)..]);
        }
        for column in columns / MAX_LANES * MAX_LANES..columns {
            let word: u32 = rows.iter().enumerate().map(|(step, row)| field(row[column], step)).sum();
            target[layout.place(index, column)..][..4].copy_from_slice(&(word & kept ^ flip).to_le_bytes());
        }
    }
}

/// An `element` in the place of a word that its `step` has.
#[inline(always)]
fn field<const BYTES: usize>(element: [u8; BYTES], step: usize) -> u32 {
    let bits =
        if BYTES == 1 { element[0].into() } else { u16::from_ne_bytes([element[0], element[BYTES - 1]]) };
    u32::from(bits) << (step * BYTES * 8)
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
            isa.transpose(&mut square);
            for (row, vector) in columns.zip(&square) {
                target[row * pitch + top * size_of::<T>()..][..size]
                    .copy_from_slice(bytemuck::bytes_of(vector));
            }
        }
    }
}
