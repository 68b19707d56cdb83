//! Factors whose elements stand for other numbers: block-scaled ones, and weights packed as codes.
//!
//! Scales per tensor, row or column need nothing here: they are operands of the epilogue.

use crate::{DType, Matrix, element};

/// Scales for blocks of e4m3, e5m2 or i8 factors. The products of each [`DEPTH`](Self::DEPTH) steps of K are
/// summed, multiplied by both blocks' scales, and added to an f32 total. Blocks at the edges may be partial.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockScales {
    /// How many rows of A, and how many columns of B, share a scale: 1 or 128 each.
    pub span: [u64; 2],
    /// f32, with a row for each span of A's rows, before any are gathered, and a column for each block of K.
    pub a: Matrix,
    /// f32, with a row for each block of K and a column for each span of B's columns.
    pub b: Matrix,
    /// The same for the second weight of a gated product.
    pub up: Option<Matrix>,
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
    /// A line of codes is padded to a multiple of this many, with codes of finite numbers.
    pub const RUN: u64 = 32;

    /// The width of a code.
    pub const fn bits(self) -> u32 {
        match self {
            Self::Int4 | Self::E2M1 => 4,
            Self::Int8 | Self::E4M3 => 8,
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

    /// The length of a line of `k` codes: a multiple of 16.
    pub const fn line_bytes(self, k: u64) -> u64 {
        k.div_ceil(Self::RUN) * (Self::RUN / 8 * self.bits() as u64)
    }

    /// The byte of its line in which code `k` lies, and its lowest bit there.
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

    /// Code `k` of a line.
    #[inline]
    pub fn read(self, line: &[u8], k: usize) -> u8 {
        let (byte, shift) = self.place(k);
        line[byte] >> shift & u8::MAX >> (8 - self.bits())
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

/// What turns one weight's codes into numbers. Both have a row for each group of K and a column for each of B's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// f16, bf16 or f32.
    pub scales: Matrix,
    /// u8 zero points, each within the codes' range, in place of [`Code::default_zero`].
    pub zeros: Option<Matrix>,
}

/// B holds codes, and so does a second weight. A is f16, bf16 or f32, and the product is computed in its type.
///
/// B is then a u8 matrix of [`Code::line_bytes`] rows, whose columns are contiguous lines. A weight is its
/// scale times its code's [value](Code::value), rounded to the scale's type, as the formats' own packages have
/// it. If A's type does not hold that type, a back end may round the scale, the weight or both to A's instead.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// What the bits mean.
    pub code: Code,
    /// How many steps of K share a scale: a multiple of [`Code::RUN`]. The last group may be partial.
    pub group: u64,
    /// Whether every scale is known to be [moderate](Self::is_moderate), which allows a shorter way to decode.
    pub moderate: bool,
    /// B's scales and zero points.
    pub b: Grid,
    /// Those of the second weight, of the same types.
    pub up: Option<Grid>,
    /// K x 1 of i32, for a weight that was quantised in another order than A's: code `k` meets column `order[k]`
    /// of A, or zero if A has no such column.
    pub order: Option<Matrix>,
}

impl Packing {
    /// Whether a scale is zero, or its magnitude lies between 2⁻⁹⁰ and 2²⁷.
    pub fn is_moderate(scale: f64) -> bool {
        scale == 0.0 || (element::power_of_two(-90)..=element::power_of_two(27)).contains(&scale.abs())
    }
}
