//! The formats whose elements stand for other numbers: block-scaled operands, and weights packed as codes.

use crate::DType;
use crate::element::{self, power_of_two};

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

/// What the bits of a packed weight mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// 0 to 15, less the zero point.
    Int4,
    /// 0 to 255, less the zero point.
    Int8,
    /// The 4-bit float of MXFP4.
    E2M1,
    /// [`DType::E4M3`].
    E4M3,
}

impl Code {
    /// A row of codes is padded to a multiple of this many, with codes of finite numbers.
    pub const RUN: u64 = 32;

    /// The width of a code.
    pub const fn bits(self) -> u32 {
        match self {
            Self::Int4 | Self::E2M1 => 4,
            Self::Int8 | Self::E4M3 => 8,
        }
    }

    /// The exponent of the codes' largest binade: every [value](Self::value) is below twice 2 to this power.
    pub const fn top_exponent(self) -> i32 {
        match self {
            Self::Int4 => 3,
            Self::Int8 => 7,
            Self::E2M1 => 2,
            Self::E4M3 => 8,
        }
    }

    /// The zero point of a weight that stores none. Floats never store one.
    pub const fn default_zero(self) -> u8 {
        match self {
            Self::Int4 => 8,
            Self::Int8 => 128,
            Self::E2M1 | Self::E4M3 => 0,
        }
    }

    /// The bytes in a row of `k` codes: a multiple of 16.
    pub const fn row_bytes(self, k: u64) -> u64 {
        k.div_ceil(Self::RUN) * (Self::RUN / 8 * self.bits() as u64)
    }

    /// The byte of its row in which code `k` lies, and its lowest bit there.
    ///
    /// Every 16 bytes are four little-endian words, of which word `q` holds the pairs `k = 8p + 2q + {0, 1}` that
    /// lane `q` of a quad gives to a matrix instruction. Pair `p` is field `p` of the word's low and high halves,
    /// so one shift and one mask make it two 16-bit numbers.
    pub const fn place(self, k: usize) -> (usize, u32) {
        let bits = self.bits() as usize;
        let (vector, k) = (k / (128 / bits), k % (128 / bits));
        let bit = k % 8 / 2 * 32 + k % 2 * 16 + k / 8 * bits;
        (vector * 16 + bit / 8, (bit % 8) as u32)
    }

    /// Code `k` of a packed `row`.
    #[inline]
    pub fn read(self, row: &[u8], k: usize) -> u8 {
        let (byte, shift) = self.place(k);
        self.field(row[byte], shift)
    }

    /// The code whose lowest bit is bit `shift` of `byte`.
    #[inline]
    pub(crate) fn field(self, byte: u8, shift: u32) -> u8 {
        byte >> shift & u8::MAX >> (8 - self.bits())
    }

    /// The number that a code stands for, before it is scaled.
    #[inline]
    pub fn value(self, code: u8, zero: u8) -> f64 {
        match self {
            Self::Int4 | Self::Int8 => f64::from(code) - f64::from(zero),
            Self::E2M1 => {
                let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
                if code & 8 == 0 { magnitude } else { -magnitude }
            }
            Self::E4M3 => element::read_f64(DType::E4M3, &[code]),
        }
    }
}

/// How an operand's rows are packed as codes, each row in [`Code::row_bytes`] bytes.
///
/// A weight is its scale times its code's [value](Code::value), rounded to the scale's type, as the formats' own
/// packages have it. If the product's type does not hold that type, a back end may round the scale, the weight or both
/// to the product's instead. The product's type must then have the range for that: each scale that is not zero, times 2
/// to the [`Code::top_exponent`], is normal in it, and no weight overflows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// What the bits mean.
    pub code: Code,
    /// How many steps of K share a scale: a multiple of [`Code::RUN`]. The last group may be partial.
    pub group: u64,
    /// Whether every scale is known to be [bounded](Self::is_bounded), which allows a shorter way to decode.
    pub bounded: bool,
}

impl Packing {
    /// Whether `scale` is zero, or at least 2⁻⁹⁰ in magnitude and keeps every weight of `code` below 2¹⁵.
    pub fn is_bounded(code: Code, scale: f64) -> bool {
        scale == 0.0 || (power_of_two(-90)..=power_of_two(14 - code.top_exponent())).contains(&scale.abs())
    }
}
