//! Unpacks any weight format from its [`Record`] into bytes, with one of the weight's rows in each lane of a vector.
//!
//! The sidecars are stored that way already, so a scale is one lane of a load. Only the low plane is transposed, while
//! it is still packed.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice_mut, pod_read_unaligned};
use warploom_core::quantized::{Record, Values};
use warploom_core::{BlockScales, Code, DType};

use super::Codes;
use super::factors::Sidecar;
use crate::prefetcher::Prefetcher;
use crate::simd::{Bits, Floats, InstructionSet, MAX_LANES, Simd, Words, unrolled, vectorized};
use crate::view::View;

/// The steps of K in a block. Rounded activations have a scale for as many.
pub(crate) const BLOCK: usize = BlockScales::DEPTH as usize;
/// The steps in a *part*, which is four words. No fewer share a scale.
pub(crate) const PART: usize = 16;
pub(crate) const PARTS: usize = BLOCK / PART;
/// The blocks that are unpacked at a time, and their steps.
pub(crate) const BLOCKS: usize = 8;
pub(crate) const RUN_STEPS: usize = BLOCKS * BLOCK;
const CODES: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
const EACH_BYTE: u32 = 0x0101_0101;

/// An element for each of the weight's rows.
pub(crate) type Lanes<T> = [T; MAX_LANES];

/// One of the vectors that lie end to end in `lanes`.
#[inline(always)]
pub(crate) fn load<V: Pod, T: Pod>(lanes: &Lanes<T>, vector: usize) -> V {
    pod_read_unaligned(&bytes_of(lanes)[vector * size_of::<V>()..][..size_of::<V>()])
}

/// The reverse of [`load`].
#[inline(always)]
pub(crate) fn store<V: Pod, T: Pod>(lanes: &mut Lanes<T>, vector: usize, value: V) {
    cast_slice_mut(lanes)[vector * size_of::<V>()..][..size_of::<V>()].copy_from_slice(bytes_of(&value));
}

/// The step of a part that a `byte` of a `word` holds. This is the order of a row of 8-bit codes.
pub(crate) const fn step_of(word: usize, byte: usize) -> usize {
    word * 2 + byte % 2 * 8 + byte / 2
}

/// The bytes of a block of K.
#[repr(C, align(64))]
pub(crate) struct Block(pub [[Lanes<u32>; 4]; PARTS]);

impl Block {
    pub(crate) const ZEROS: Self = Self([[[0; _]; _]; _]);

    /// The weights in one `byte` of `words` of signed bytes, whose span has `scales` and `offsets`.
    #[inline(always)]
    pub(crate) fn weights<I: Bits>(
        isa: I,
        words: Words<I>,
        byte: usize,
        [scales, offsets]: [Floats<I>; 2],
    ) -> Floats<I> {
        let values = isa.to_floats(isa.right_signed(isa.left(words, 24 - 8 * byte as u32), 24));
        Simd::<f32>::mul_add(isa, values, scales, offsets)
    }
}

/// What decides the instructions that unpack a block. As constants, these leave the loop with no branch and few
/// registers.
pub(crate) trait Form {
    /// The bits in the two planes.
    const LOW: usize;
    const HIGH: usize;
    /// As [`Unpacker::is_in_order`].
    const IS_IN_ORDER: bool;
    const HAS_TABLE: bool;
}

pub(crate) struct FormOf<const LOW: usize, const HIGH: usize, const IS_IN_ORDER: bool, const HAS_TABLE: bool>;

impl<const LOW: usize, const HIGH: usize, const IS_IN_ORDER: bool, const HAS_TABLE: bool> Form
    for FormOf<LOW, HIGH, IS_IN_ORDER, HAS_TABLE>
{
    const LOW: usize = LOW;
    const HIGH: usize = HIGH;
    const IS_IN_ORDER: bool = IS_IN_ORDER;
    const HAS_TABLE: bool = HAS_TABLE;
}

/// Evaluates `$body` with `$form` naming the [`Form`] of an [`Unpacker`].
macro_rules! with_form {
    ($unpacker:expr, |$form:ident| $body:expr) => {
        with_form!($unpacker, $form, $body,
            2 + 0, true, false; 2 + 1, true, false; 4 + 1, true, false; 4 + 2, true, false; 8 + 0, true, false;
            4 + 0, false, false; 4 + 0, false, true; 4 + 0, true, true)
    };
    ($unpacker:expr, $form:ident, $body:expr, $($low:literal + $high:literal, $is_in_order:literal, $has_table:literal);+) => {
        match ($unpacker.code.record().planes, $unpacker.is_in_order(), $unpacker.has_table()) {
            $(([$low, $high], $is_in_order, $has_table) => {
                type $form = $crate::decode::FormOf<$low, $high, $is_in_order, $has_table>;
                $body
            })+
            form => unreachable!("no code has the form {form:?}"),
        }
    };
}
pub(crate) use with_form;

/// Turns the codes of one weight into [`Block`]s.
#[derive(Clone, Copy)]
pub(crate) struct Unpacker {
    pub code: Code,
    /// The steps that share a scale and an offset: 16, 32, 64 or 128.
    pub span: usize,
    /// Whether any offset may be other than zero.
    pub has_offsets: bool,
    /// The unsigned byte that stands for zero, and the largest one.
    zero: u8,
    pub largest: u8,
    /// The byte for each of the first 16 codes.
    table: [u8; 16],
    /// What a byte's unit stands for.
    pub unit: f32,
    is_signed: bool,
}

impl Unpacker {
    /// For unsigned bytes of `code` in groups of `group`, unless its values are too spread out for a byte.
    pub(crate) fn new(code: Code, group: usize, has_zeros: bool) -> Option<Self> {
        let Record { values, subscales, .. } = *code.record();
        let span = subscales.map_or(BLOCK.min(1 << group.trailing_zeros()), |it| it.span as usize);
        let (zero, largest) = (code.default_zero(), u8::MAX >> (8 - code.bits()));
        let plain = Self {
            code,
            span,
            has_offsets: has_zeros,
            zero,
            largest,
            table: CODES,
            unit: 1.0,
            is_signed: false,
        };
        let unit = match values {
            Values::Integers(_) => return Some(plain),
            Values::Table(_) => 1.0,
            Values::Floats(_) if code.bits() == 4 => code.value(1, 0),
            Values::Floats(_) => return None,
        };
        let wholes: [i8; 16] = CODES.map(|bits| (code.value(bits, 0) / unit) as i8);
        let zero = wholes.into_iter().min()?.unsigned_abs();
        let table = wholes.map(|whole| zero.wrapping_add_signed(whole));
        Some(Self { zero, largest: table.into_iter().max()?, table, unit: unit as f32, ..plain })
    }

    /// The unpacker of the same codes into signed bytes, whose zero is 0.
    pub(crate) fn signed(self) -> Self {
        Self { is_signed: true, table: self.table.map(|byte| byte.wrapping_sub(self.zero)), ..self }
    }

    /// The byte that stands for zero.
    #[inline(always)]
    pub(crate) fn zero(&self) -> i32 {
        if self.is_signed { 0 } else { self.zero.into() }
    }

    /// Whether each part of a block holds its own steps, as [`step_of`] has it. Otherwise two parts hold the low and
    /// the high halves of a run's bytes, which takes fewer instructions.
    #[inline(always)]
    pub(crate) fn is_in_order(&self) -> bool {
        self.is_signed || self.span == PART || self.code.record().planes != [4, 0]
    }

    /// Whether codes are looked up in the table. Those of 4 bits that are put in order always are, which saves a form.
    #[inline(always)]
    pub(crate) fn has_table(&self) -> bool {
        self.code.record().planes == [4, 0] && (self.is_in_order() || self.table != CODES)
    }

    /// Fills `blocks` with the steps of `codes` from `first` on, which starts a block, and gives `prefetcher` a beat
    /// for each.
    pub(crate) fn unpack(
        &self,
        set: InstructionSet,
        codes: &Codes,
        first: usize,
        blocks: &mut [Block],
        prefetcher: &mut Prefetcher,
    ) {
        with_form!(self, |F| vectorized!(set, |isa| {
            let mut planes = self.planes::<_, F>(isa, codes);
            for (index, block) in (first / BLOCK..).zip(blocks) {
                prefetcher.beat();
                for lanes in 0..MAX_LANES / planes.lanes() {
                    planes.read::<false>(
                        index,
                        lanes,
                        self.is_signed,
                        #[inline(always)]
                        |part, words| {
                            for (target, words) in block.0[part].iter_mut().zip(words) {
                                store(target, lanes, words);
                            }
                        },
                    );
                }
            }
        }));
    }

    /// What reads the planes of `codes`, which have the form `F`.
    #[inline(always)]
    pub(crate) fn planes<'a, I: Bits, F: Form>(&self, isa: I, codes: &Codes<'a>) -> Planes<'a, I, F> {
        let high = Sidecar::new(codes.high_bits.unwrap_or(codes.scales));
        Planes { isa, unpacker: *self, low: codes.bytes, high, form: PhantomData }
    }
}

/// The planes of up to [`MAX_LANES`] rows of a weight. Lanes beyond the last row mean nothing.
pub(crate) struct Planes<'a, I, F> {
    isa: I,
    unpacker: Unpacker,
    low: View<'a>,
    high: Sidecar<'a>,
    form: PhantomData<F>,
}

impl<I: Bits, F: Form> Planes<'_, I, F> {
    /// The parts in one of the low plane's vectors of 16 bytes.
    const FIELDS: usize = 8 / F::LOW;

    #[inline(always)]
    fn lanes(&self) -> usize {
        I::WORDS
    }

    /// Shows `visit` each part of a `block` and its words, for one vector of `lanes`. `is_signed` is the unpacker's,
    /// and best a constant. If it `FETCHES_AHEAD`, it asks for the same block of the next rows.
    #[inline(always)]
    pub(crate) fn read<const FETCHES_AHEAD: bool>(
        &mut self,
        block: usize,
        lanes: usize,
        is_signed: bool,
        mut visit: impl FnMut(usize, [Words<I>; 4]),
    ) {
        // A block of a row is `LOW` of the low plane's vectors, and a square is `per_square` of those.
        let per_square = I::WORDS / 4;
        for square in 0..F::LOW.div_ceil(per_square) {
            let first = square * per_square;
            let words = transposed(
                self.isa,
                self.low,
                lanes * I::WORDS,
                16 * (block * F::LOW + first),
                FETCHES_AHEAD && (16 * first) % 64 == 0,
            );
            unrolled!(vector, per_square.min(F::LOW), {
                let high = self.high_words(block * F::LOW + first + vector, lanes);
                let parts = self.parts(words.as_chunks().0[vector], high);
                for (part, codes) in parts.into_iter().enumerate().take(Self::FIELDS) {
                    visit((first + vector) * Self::FIELDS + part, self.bytes(codes, is_signed));
                }
            }, 0 1 2 3);
        }
    }

    /// The codes of each part in the `low` words of a vector, completed by its `high` ones.
    #[inline(always)]
    fn parts(&self, low: [Words<I>; 4], high: [Words<I>; 2]) -> [[Words<I>; 4]; 4] {
        let (isa, mut parts) = (self.isa, [low; 4]);
        if !F::IS_IN_ORDER {
            for word in 0..4 {
                parts[0][word] = field::<I, F>(isa, low[word], high, 0, word);
                parts[1][word] = field::<I, F>(isa, low[word], high, 1, word);
            }
            return parts;
        }
        // A field's even bytes are in the first half of the vector's steps, and its odd ones in the second.
        for pair in 0..Self::FIELDS / 2 {
            for word in 0..4 {
                let x = field::<I, F>(isa, low[word], high, 2 * pair, word);
                let y = field::<I, F>(isa, low[word], high, 2 * pair + 1, word);
                parts[pair][word] = isa.or(isa.and(x, 0x00ff_00ff), isa.left(isa.and(y, 0x00ff_00ff), 8));
                parts[Self::FIELDS / 2 + pair][word] =
                    isa.or(isa.and(isa.right(x, 8), 0x00ff_00ff), isa.and(y, 0xff00_ff00));
            }
        }
        parts
    }

    /// The bytes for a part's `codes`.
    #[inline(always)]
    fn bytes(&self, mut codes: [Words<I>; 4], is_signed: bool) -> [Words<I>; 4] {
        let Self { isa, unpacker, .. } = *self;
        if F::HAS_TABLE {
            for words in &mut codes {
                *words = isa.look_up_bytes(unpacker.table, *words);
            }
        } else if F::IS_IN_ORDER && is_signed {
            // No byte is more than 127 above the zero, so nothing carries.
            let lift = isa.splat(((128 - u32::from(unpacker.zero)) * EACH_BYTE).cast_signed());
            for words in &mut codes {
                *words = isa.xor(Simd::<i32>::add(isa, *words, lift), 128 * EACH_BYTE);
            }
        }
        codes
    }

    /// The one or two words of high bits for a `vector` of the low plane, in one vector of `lanes`.
    #[inline(always)]
    fn high_words(&mut self, vector: usize, lanes: usize) -> [Words<I>; 2] {
        let (size, none) = (4 * I::WORDS, Words::<I>::zeroed());
        if const { F::HIGH == 0 } || vector >= self.high.columns.shape()[0] {
            return [none; 2];
        }
        if const { F::HIGH * 128 / F::LOW == 32 } {
            return [pod_read_unaligned(&self.high.read::<u32>(vector)[lanes * size..][..size]), none];
        }
        let (first, second) = self.high.read::<u64>(vector)[2 * lanes * size..][..2 * size].split_at(size);
        self.isa.unzip_words(pod_read_unaligned(first), pod_read_unaligned(second))
    }
}

/// The codes in a `field` of each byte of a vector's `word`, whose bits are `low`, completed from the `high` plane.
#[inline(always)]
fn field<I: Bits, F: Form>(
    isa: I,
    low: Words<I>,
    high: [Words<I>; 2],
    field: usize,
    word: usize,
) -> Words<I> {
    let bit = (4 * field + word) * F::HIGH;
    let high = isa.and(isa.right(high[bit / 8], bit as u32 % 8), ((1 << F::HIGH) - 1) * EACH_BYTE);
    isa.or(
        isa.and(isa.right(low, (field * F::LOW) as u32), ((1 << F::LOW) - 1) * EACH_BYTE),
        isa.left(high, F::LOW as u32),
    )
}

/// The square of words at byte `start` of the `rows` from `top` on, with a lane for each row. Past a row's end are
/// zeros.
#[inline(always)]
fn transposed<I: Bits>(
    isa: I,
    rows: View,
    top: usize,
    start: usize,
    fetches_ahead: bool,
) -> [Words<I>; MAX_LANES] {
    const SIZE: usize = 4 * MAX_LANES;
    #[cold]
    fn padded(rows: View, top: usize, start: usize, room: &mut [[u8; SIZE]; MAX_LANES]) {
        let [count, length] = rows.shape();
        for (row, target) in (top..).zip(room) {
            let bytes = rows
                .run(row.min(count - 1), 0, length)
                .get(start..length.min(start + SIZE))
                .unwrap_or_default();
            target[..bytes.len()].copy_from_slice(bytes);
        }
    }
    let mut room;
    let (rows, top, start) = if rows.shape()[0] == MAX_LANES && start + 4 * I::WORDS <= rows.shape()[1] {
        (rows, top, start)
    } else {
        room = [[0; SIZE]; MAX_LANES];
        padded(rows, top, start, &mut room);
        (View::of_rows(DType::U8, &room, [MAX_LANES, SIZE], SIZE), 0, 0)
    };
    let mut square = [Words::<I>::zeroed(); MAX_LANES];
    let ahead = fetches_ahead.then_some(MAX_LANES);
    rows.read_down(top, start, ahead, &mut square[..I::WORDS]);
    Simd::<i32>::transpose(isa, &mut square);
    square
}
