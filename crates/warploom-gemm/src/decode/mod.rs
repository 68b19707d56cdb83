//! From packed codes to weights, as a format's record says: here a vector at a time in f32, in `pairs` two at a
//! time in 16 bits, and in `bytes` four at a time in e4m3.

pub(crate) mod bytes;
mod pairs;

use warploom_core::quantized::Values;
use warploom_core::{Code, DType, Sidecar};
use warploom_kernel::{Type, Value};

use crate::tile::Window;
pub(crate) use pairs::{Factors, Pairs};

/// In all four bytes of a word.
const BYTES: u32 = 0x0101_0101;

/// Some neighbouring codes' share of each [`Sidecar`] that their weight has, as stored. Subscales start at bit 0.
#[derive(Clone, Default)]
pub(crate) struct Stored<'k>([Vec<Value<'k>>; 4]);

impl<'k> Stored<'k> {
    /// Gives it the `words` of `sidecar`.
    pub(crate) fn set(&mut self, sidecar: Sidecar, words: Vec<Value<'k>>) {
        self.0[sidecar as usize] = words;
    }

    fn first(&self, sidecar: Sidecar) -> Option<Value<'k>> {
        self.0[sidecar as usize].first().copied()
    }

    /// The group's scale, of `scale_type`, and its minimum if `code` has one, as f32.
    pub(crate) fn scale_and_minimum(&self, code: Code, scale_type: DType) -> (Value<'k>, Option<Value<'k>>) {
        let number = |dtype, word: Value<'k>| word.builder().unpack(dtype, &[word], 1)[0];
        let scale = number(scale_type, self.first(Sidecar::Scales).expect("every weight has scales"));
        let minimum = self.first(Sidecar::Zeros).filter(|_| code.has_minimums());
        (scale, minimum.map(|word| number(DType::F16, word)))
    }

    /// A group's `scale` and `minimum` times their subscales, if `code` has any, for code number `index`.
    pub(crate) fn subscaled(
        &self,
        code: Code,
        (scale, minimum): (Value<'k>, Option<Value<'k>>),
        index: u32,
    ) -> (Value<'k>, Option<Value<'k>>) {
        let Some((level, word)) = code.record().subscales.zip(self.first(Sidecar::Subscales)) else {
            return (scale, minimum);
        };
        let (bits, first) = (level.stored_bits(), level.place(index as usize));
        let field = |bit: u32| {
            let field = (word >> bit) & ((1 << bits) - 1);
            word.builder().unpack(level.dtype, &[field], 1)[0].to(Type::F32)
        };
        (scale * field(first), minimum.map(|minimum| minimum * field(first + bits)))
    }
}

/// Starts to load a vector's share of `sidecar`, which holds `dtype`, from `row` of the matrix at `window`. The vector
/// starts at step `depth` of K, in number `group` of the groups.
pub(crate) fn fetch<'k>(
    code: Code,
    (sidecar, dtype): (Sidecar, DType),
    window: Window<'k>,
    [row, depth, group]: [Value<'k>; 3],
) -> Vec<Value<'k>> {
    if matches!(sidecar, Sidecar::Scales | Sidecar::Zeros) {
        return window.moved([row, group]).load([0, 0], dtype.bytes());
    }
    let length = code.depth(sidecar, 0) as u32;
    let (window, bytes) = (window.moved([row, depth / length]), dtype.bytes() * code.vector() / length);
    let skipped = depth % length / code.vector() * bytes;
    window.at(window.address([0, 0]) + skipped.to(Type::I64), window.room).load([0, 0], bytes)
}

/// The weights of one vector, whose low plane is four `words`, in f32. `of_group` are its scale and any minimum. The
/// weights are not yet rounded to their scale's type.
pub(crate) fn vector<'k>(
    code: Code,
    of_group: (Value<'k>, Option<Value<'k>>),
    words: &[Value<'k>],
    stored: &Stored<'k>,
) -> Vec<Value<'k>> {
    let k = words[0].builder();
    let zero = stored.first(Sidecar::Zeros).filter(|_| !code.has_minimums());
    let zero = zero.unwrap_or(k.constant(Type::U32, u32::from(code.default_zero())));
    let field = |words: &[Value<'k>], bit: u32, bits: u32| {
        (words[bit as usize / 32] >> (bit % 32)) & ((1 << bits) - 1)
    };
    let weight = |index: u32| {
        let (byte, bit) = code.place(index as usize);
        let mut bits = field(words, byte as u32 * 8 + bit, code.low_bits());
        if code.high_bits() > 0 {
            let plane = &stored.0[Sidecar::HighBits as usize];
            bits = bits | field(plane, code.high_place(index as usize), code.high_bits()) << code.low_bits();
        }
        let (value, (scale, minimum)) = (value(code, bits, zero), stored.subscaled(code, of_group, index));
        minimum.map_or_else(|| value * scale, |minimum| value.mul_add(scale, minimum))
    };
    (0..code.vector()).map(weight).collect()
}

/// The f32 that a code's `bits` stand for, under an integer `zero` point.
fn value<'k>(code: Code, bits: Value<'k>, zero: Value<'k>) -> Value<'k> {
    // 2^23 more than a small integer, which spares the slow unit that converts.
    let (k, raised) = (bits.builder(), |integer: Value<'k>| (integer | 0x4B00_0000).bitcast(Type::F32));
    match code.record().values {
        Values::Integers(_) => raised(bits) - raised(zero),
        Values::Table(table) => {
            let [a, b, c, d] = table_words(table).map(|word| k.constant(Type::U32, word));
            let [is_odd, is_late] = [4, 8].map(|bit| (bits & bit).ne(0));
            let word = is_late.select(is_odd.select(d, c), is_odd.select(b, a));
            raised((word >> ((bits & 3) * 8)) & 0xFF) - raised(k.constant(Type::U32, TABLE_ZERO))
        }
        Values::Floats(_) if code.bits() == 8 => k.unpack(DType::E4M3, &[bits], 1)[0],
        Values::Floats(_) => {
            let (sign, magnitude) = ((bits & 8) << 28, bits & 7);
            let below_one = magnitude * 0.5_f32.to_bits();
            (magnitude.lt(2).select(below_one, (magnitude + 252) << 22) | sign).bitcast(Type::F32)
        }
    }
}

/// A table's entries are looked up as u8 with this zero point.
const TABLE_ZERO: u32 = 128;

fn table_words(table: &[i8; 16]) -> [u32; 4] {
    let entries = table.map(|entry| (i32::from(entry) + TABLE_ZERO as i32) as u8);
    std::array::from_fn(|word| u32::from_le_bytes(entries.as_chunks().0[word]))
}
