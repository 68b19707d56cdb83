//! The formats whose elements stand for other numbers: block-scaled operands, and weights packed as codes.

mod records;
pub mod search;
mod storage;

pub use records::{Code, Minifloat, Offset, Record, Scales, Subscales, Values};
pub use storage::Storage;

use crate::element::{self, power_of_two};
use crate::{DType, OperandId, Slot};

/// Scales for blocks of an operand. The products of each [`DEPTH`](Self::DEPTH) steps of K are summed, multiplied by
/// both operands' scales, and added to an f32 accumulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockScales {
    /// How many stored rows share a scale: 1 or 128.
    pub span: u64,
}

impl BlockScales {
    /// The length of a block along K.
    pub const DEPTH: u64 = 128;
}

/// A tensor of a quantised weight other than its codes' low bits. Each has a row for each of the weight's, and a column
/// for every [`Packing::depth`] steps of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sidecar {
    /// A scale for each group.
    Scales,
    /// A zero point or a minimum for each group, as the format's [`Offset`] says.
    Zeros,
    /// A u32 of [subscales](Subscales::place) for every 64 codes.
    Subscales,
    /// A u32 or an i64 of [high bits](Code::high_place) for each vector of the low plane.
    HighBits,
}

impl Sidecar {
    /// All, in the order in which they are stored and bound.
    pub const ALL: [Self; 4] = [Self::Scales, Self::Zeros, Self::Subscales, Self::HighBits];

    /// The slot of this tensor of `part` of the operand `id`.
    pub fn slot(self, id: OperandId, part: usize) -> Slot {
        [Slot::Scales, Slot::Zeros, Slot::Subscales, Slot::HighBits][self as usize](id, part)
    }
}

impl Subscales {
    /// The steps of K whose subscales make one little-endian word: a byte for every 16.
    pub const DEPTH: u64 = 64;

    /// The width of a stored subscale.
    pub const fn stored_bits(self) -> u32 {
        if self.bits <= 4 { 4 } else { 8 }
    }

    /// The lowest bit, in its word, of the subscale for step `k`. Any subminimum follows that.
    pub const fn place(self, k: usize) -> u32 {
        (k % Self::DEPTH as usize) as u32 / self.span * self.span / 2
    }

    /// The number that the lowest of `bits` stand for.
    #[inline]
    pub fn value(self, bits: u32) -> f32 {
        element::read_f64(self.dtype, &[bits as u8 & u8::MAX >> (8 - self.stored_bits())]) as f32
    }
}

impl Code {
    /// A row of codes is padded to a multiple of this many, or of a [vector](Self::vector) if that is longer.
    pub const RUN: u64 = 32;

    /// The width of a code.
    #[inline]
    pub const fn bits(self) -> u32 {
        self.low_bits() + self.high_bits()
    }

    /// A code's bits in the low plane, which is the operand's data.
    #[inline]
    pub const fn low_bits(self) -> u32 {
        self.record().planes[0]
    }

    /// A code's bits in the high plane, which is a [`Sidecar`].
    #[inline]
    pub const fn high_bits(self) -> u32 {
        self.record().planes[1]
    }

    /// The codes in 16 bytes of the low plane.
    #[inline]
    pub const fn vector(self) -> u32 {
        128 / self.low_bits()
    }

    /// A row is padded to a multiple of this many codes, with those of finite numbers.
    pub const fn run(self) -> u64 {
        if self.vector() as u64 > Self::RUN { self.vector() as u64 } else { Self::RUN }
    }

    /// The exponent of the codes' largest binade, or more: every [value](Self::value) is below twice 2 to this power.
    pub const fn top_exponent(self) -> i32 {
        match self.record().values {
            Values::Integers(_) if self.bits() < 4 => 3,
            Values::Integers(_) => self.bits() as i32 - 1,
            Values::Table(_) => 6,
            Values::Floats(float) => float.largest.ilog2() as i32,
        }
    }

    /// The zero point of a weight that stores none.
    #[inline]
    pub const fn default_zero(self) -> u8 {
        if let Values::Integers(zero) = self.record().values { zero } else { 0 }
    }

    /// Whether each group has a minimum.
    #[inline]
    pub const fn has_minimums(self) -> bool {
        matches!(self.record().offset, Offset::Minimum)
    }

    /// Whether a weight is rounded to its scale's type, as these formats' packages have it. The others' are f32.
    #[inline]
    pub const fn is_rounded(self) -> bool {
        matches!(self.record().scales, Scales::Chosen | Scales::PowersOfTwo)
    }

    /// The type to which a weight is rounded under scales of `scale_type`.
    pub const fn weight_type(self, scale_type: DType) -> DType {
        if self.is_rounded() { scale_type } else { DType::F32 }
    }

    /// The type of `sidecar` in a weight with scales of `scale_type`, and zero points if `has_zeros`, if it has that.
    pub fn sidecar_type(self, sidecar: Sidecar, scale_type: DType, has_zeros: bool) -> Option<DType> {
        match sidecar {
            Sidecar::Scales => Some(scale_type),
            Sidecar::Zeros if self.has_minimums() => Some(DType::F16),
            Sidecar::Zeros => has_zeros.then_some(DType::U8),
            Sidecar::Subscales => self.record().subscales.map(|_| DType::U32),
            Sidecar::HighBits => match self.high_bits() * self.vector() {
                0 => None,
                32 => Some(DType::U32),
                _ => Some(DType::I64),
            },
        }
    }

    /// The steps of K that a column of `sidecar` covers, where a `group` shares a scale.
    pub const fn depth(self, sidecar: Sidecar, group: u64) -> u64 {
        match sidecar {
            Sidecar::Scales | Sidecar::Zeros => group,
            Sidecar::Subscales => Subscales::DEPTH,
            Sidecar::HighBits => self.vector() as u64,
        }
    }

    /// The bytes in the low plane of a row of `k` codes: a multiple of 16.
    pub const fn row_bytes(self, k: u64) -> u64 {
        k.div_ceil(self.run()) * (self.run() / 8 * self.low_bits() as u64)
    }

    /// The byte of its row in which the low bits of code `k` lie, and the lowest of them there.
    ///
    /// Every 16 bytes are four little-endian words, of which word `q` holds the pairs `k = 8p + 2q + {0, 1}` that
    /// lane `q` of a quad gives to a matrix instruction. Pair `p` is field `p` of the word's low and high halves,
    /// so one shift and one mask make it two 16-bit numbers.
    #[inline]
    pub const fn place(self, k: usize) -> (usize, u32) {
        let (bits, length) = (self.low_bits() as usize, self.vector() as usize);
        let (vector, k) = (k / length, k % length);
        let bit = k % 8 / 2 * 32 + k % 2 * 16 + k / 8 * bits;
        (vector * 16 + bit / 8, (bit % 8) as u32)
    }

    /// The lowest of the high bits of code `k`, in its vector's element of the high plane.
    ///
    /// They lie in the same byte of a word as the low bits do in theirs. So one rotation and one mask complete four
    /// codes.
    #[inline]
    pub const fn high_place(self, k: usize) -> u32 {
        let (byte, shift) = self.place(k % self.vector() as usize);
        let bit = (shift / self.low_bits() * 4 + byte as u32 / 4) * self.high_bits();
        bit / 8 * 32 + byte as u32 % 4 * 8 + bit % 8
    }

    /// The low bits of code `k` of a packed `row`.
    #[inline]
    pub fn read(self, row: &[u8], k: usize) -> u8 {
        let (byte, shift) = self.place(k);
        self.field(row[byte], shift)
    }

    /// The high bits of code `k`, in their place in the code, given its vector's `element` of the high plane.
    #[inline]
    pub(crate) fn read_high(self, element: u64, k: usize) -> u8 {
        (((element >> self.high_place(k)) & ((1 << self.high_bits()) - 1)) << self.low_bits()) as u8
    }

    /// The low bits of a code that start at bit `shift` of `byte`.
    #[inline]
    pub(crate) fn field(self, byte: u8, shift: u32) -> u8 {
        byte >> shift & u8::MAX >> (8 - self.low_bits())
    }

    /// The number that `code` stands for under the zero point `zero`, before it is scaled.
    #[inline]
    pub fn value(self, code: u8, zero: u8) -> f64 {
        match self.record().values {
            Values::Integers(_) => f64::from(code) - f64::from(zero),
            Values::Table(table) => table[usize::from(code % 16)].into(),
            Values::Floats(Minifloat { fraction, bias, largest }) => {
                let sign = 1 << (self.bits() - 1);
                let binade = ((code & (sign - 1)) >> fraction).saturating_sub(1);
                let units = (code & (sign - 1)) - (binade << fraction);
                let magnitude =
                    f64::from(units) * power_of_two(1 - bias + i32::from(binade) - fraction as i32);
                let magnitude = if magnitude > largest.into() { f64::NAN } else { magnitude };
                if code & sign == 0 { magnitude } else { -magnitude }
            }
        }
    }

    /// What the value at step `k` is multiplied by and what is then added, given its group's `scale` and `minimum`, and
    /// the word of `subscales` that covers it.
    #[inline]
    pub fn factors(self, k: usize, [scale, minimum]: [f32; 2], subscales: u32) -> [f32; 2] {
        let Some(level) = self.record().subscales else { return [scale, minimum] };
        let bits = subscales >> level.place(k);
        let subminimum = if self.has_minimums() { level.value(bits >> level.stored_bits()) } else { 0.0 };
        [scale * level.value(bits), minimum * subminimum]
    }
}

/// How an operand's rows are packed as codes, each row's low plane in [`Code::row_bytes`] bytes.
///
/// A weight is what its [`Record`] says, rounded to [`Code::weight_type`]. If the product's type does not hold that
/// type, a back end may round the two [factors](Code::factors), the weight or all three to the product's instead. The
/// product's type must then have the range for that: no weight overflows it, and each factor that is not zero, times 2
/// to the [`Code::top_exponent`], is normal in it or exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// What the bits mean.
    pub code: Code,
    /// How many steps of K share a scale: a multiple of [`Code::RUN`]. The last group may be partial.
    pub group: u64,
    /// Whether every scale, times its subscales, is known to be [bounded](Self::is_bounded), and every minimum so
    /// multiplied to be at most 2¹⁴. That allows a shorter way to decode.
    pub bounded: bool,
}

impl Packing {
    /// Whether `scale` is zero, or at least 2⁻⁹⁰ in magnitude and keeps every weight of `code` below 2¹⁵.
    pub fn is_bounded(code: Code, scale: f64) -> bool {
        scale == 0.0 || (power_of_two(-90)..=power_of_two(14 - code.top_exponent())).contains(&scale.abs())
    }

    /// The steps of K that a column of `sidecar` covers.
    pub const fn depth(self, sidecar: Sidecar) -> u64 {
        self.code.depth(sidecar, self.group)
    }
}
