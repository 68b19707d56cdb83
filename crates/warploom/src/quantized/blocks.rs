//! GGML's blocks, in which GGUF files and candle keep quantised weights. Their bits move to Warploom's layout, and no
//! number changes.

use half::f16;
use warploom_core::{Code, ensure, error};
use warploom_cpu::Unpacked;

use super::{Encoding, Quantization, QuantizedWeight};
use crate::{DType, Result};

/// Bit fields of equal width, which fill `bytes` bytes of a block from `start` on. Each run of `stride` bytes holds
/// `stride` consecutive numbers in its lowest fields, the next ones in the fields above those, and so on.
#[derive(Clone, Copy)]
struct Fields {
    start: usize,
    bytes: usize,
    stride: usize,
    bits: usize,
}

const fn at(start: usize, bytes: usize, stride: usize, bits: usize) -> Fields {
    Fields { start, bytes, stride, bits }
}

/// Fills `numbers`, which are zeros, from `block`. Each of the `planes` has the bits above those of the one before it.
fn join(block: &[u8], planes: &[Fields], numbers: &mut [u8]) {
    let mut shift = 0;
    for &Fields { start, bytes, stride, bits } in planes {
        let runs = block[start..][..bytes].chunks_exact(stride).zip(numbers.chunks_mut(stride * 8 / bits));
        for (bytes, numbers) in runs {
            for (field, numbers) in numbers.chunks_mut(stride).enumerate() {
                for (number, byte) in numbers.iter_mut().zip(bytes) {
                    *number |= (byte >> (field * bits) & u8::MAX >> (8 - bits)) << shift;
                }
            }
        }
        shift += bits;
    }
}

/// The layout of one format's block, which holds one group of codes.
pub(crate) struct Block {
    code: Code,
    bytes: usize,
    /// The offset of the block's scale. Any minimum follows the scale.
    scale: usize,
    codes: &'static [Fields],
}

#[rustfmt::skip]
static BLOCKS: [Block; 13] = [
    Block { code: Code::Q4_0,  bytes: 18,  scale: 0,   codes: &[at(2, 16, 16, 4)] },
    Block { code: Code::Q4_1,  bytes: 20,  scale: 0,   codes: &[at(4, 16, 16, 4)] },
    Block { code: Code::Q5_0,  bytes: 22,  scale: 0,   codes: &[at(6, 16, 16, 4), at(2, 4, 1, 1)] },
    Block { code: Code::Q5_1,  bytes: 24,  scale: 0,   codes: &[at(8, 16, 16, 4), at(4, 4, 1, 1)] },
    Block { code: Code::Q8_0,  bytes: 34,  scale: 0,   codes: &[at(2, 32, 32, 8)] },
    Block { code: Code::Q2K,   bytes: 84,  scale: 80,  codes: &[at(16, 64, 32, 2)] },
    Block { code: Code::Q3K,   bytes: 110, scale: 108, codes: &[at(32, 64, 32, 2), at(0, 32, 32, 1)] },
    Block { code: Code::Q4K,   bytes: 144, scale: 0,   codes: &[at(16, 128, 32, 4)] },
    Block { code: Code::Q5K,   bytes: 176, scale: 0,   codes: &[at(48, 128, 32, 4), at(16, 32, 32, 1)] },
    Block { code: Code::Q6K,   bytes: 210, scale: 208, codes: &[at(0, 128, 64, 4), at(128, 64, 32, 2)] },
    Block { code: Code::Iq4Nl, bytes: 18,  scale: 0,   codes: &[at(2, 16, 16, 4)] },
    Block { code: Code::Iq4Xs, bytes: 136, scale: 0,   codes: &[at(8, 128, 16, 4)] },
    Block { code: Code::E2M1,  bytes: 17,  scale: 0,   codes: &[at(1, 16, 16, 4)] },
];

impl Block {
    /// The block of the format that GGUF calls `name`.
    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        BLOCKS.iter().find(|block| block.code.record().name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = BLOCKS.each_ref().map(|block| block.code.record().name.to_uppercase()).join(", ");
            error!(Unsupported, "blocks of {name} are not read; the types that are read are {known}")
        })
    }

    /// The encoding of a weight of `shape`, and the bytes that the blocks of one row take.
    pub(crate) fn encoding(&self, shape: &[usize]) -> Result<(Encoding, usize)> {
        let encoding = Encoding::new(Quantization::of(self.code), DType::F32, shape)?;
        let (k, length) = (encoding.sizes().2, self.length());
        ensure!(k.is_multiple_of(length), Invalid, "a row of {k} is not whole blocks of {length}");
        Ok((encoding, k / length * self.bytes))
    }

    fn length(&self) -> usize {
        Quantization::of(self.code).group.expect("a block is a group")
    }

    /// Fills `row` from its `blocks`.
    pub(crate) fn unpack(&self, blocks: &[u8], row: &mut Unpacked) {
        let (code, length) = (self.code, self.length());
        for (group, block) in blocks.chunks_exact(self.bytes).enumerate() {
            let codes = &mut row.codes[group * length..][..length];
            join(block, self.codes, codes);
            if code == Code::Q8_0 {
                codes.iter_mut().for_each(|code| *code ^= 0x80);
            }
            let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
            row.scales[group] =
                if code == Code::E2M1 { mxfp4_scale(block[0], codes) } else { half(self.scale) };
            let has_subscales = code.record().subscales.is_some();
            if code.has_minimums() {
                // The formats with subscales subtract theirs.
                row.zeros[group] = half(self.scale + 2) * if has_subscales { -1.0 } else { 1.0 };
            }
            if has_subscales {
                row.subscales[group * 16..][..16].copy_from_slice(&subscales(code, block));
            }
        }
    }
}

/// The scale of a block of MXFP4, from its `exponent`. A block whose `codes` are all zeros usually has the least
/// exponent, which would keep the whole weight from the faster kernels, so its scale becomes 0.
fn mxfp4_scale(exponent: u8, codes: &[u8]) -> f32 {
    if codes.iter().all(|code| code % 8 == 0) { 0.0 } else { from_e8m0(exponent) }
}

/// The power of two that a bare `exponent` (E8M0) stands for. A bf16 holds it exactly.
pub(crate) fn from_e8m0(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

/// The subscales in a `block` of 256 of `code`, as [`Unpacked::subscales`] has them.
fn subscales(code: Code, block: &[u8]) -> [u8; 16] {
    let centred = |planes: [Fields; 2]| {
        let mut numbers = [0; 16];
        join(block, &planes, &mut numbers);
        numbers.map(|number| number.wrapping_sub(32))
    };
    match code {
        Code::Q2K => std::array::from_fn(|span| block[span]),
        Code::Q3K => centred([at(96, 8, 8, 4), at(104, 4, 4, 2)]),
        Code::Q6K => std::array::from_fn(|span| block[192 + span]),
        Code::Iq4Xs => {
            let numbers = centred([at(4, 4, 1, 4), at(2, 2, 1, 2)]);
            std::array::from_fn(|byte| if byte % 2 == 0 { numbers[byte / 2] } else { 0 })
        }
        // Four scales and four minimums have 6 bits of a byte each. The other four of each are spread over the rest.
        _ => std::array::from_fn(|byte| {
            let (span, field) = (byte / 2, byte % 2);
            let first = block[4 + 4 * field + span % 4];
            if span < 4 { first & 63 } else { block[12 + span % 4] >> (4 * field) & 15 | first >> 6 << 4 }
        }),
    }
}

impl QuantizedWeight {
    /// The weight of `shape`, `[.., N, K]`, whose rows are these `blocks` of the GGML type called `kind`, such as
    /// `Q4_K`. It lies on the CPU and stands for f32, and its values are exactly those of the blocks.
    pub fn from_blocks(kind: &str, shape: impl AsRef<[usize]>, blocks: &[u8]) -> Result<Self> {
        let (block, shape) = (Block::named(kind)?, shape.as_ref());
        let (encoding, pitch) = block.encoding(shape)?;
        let (given, wanted) = (blocks.len(), encoding.rows() * pitch);
        ensure!(given == wanted, Invalid, "{kind} {shape:?} takes {wanted} bytes, not {given}");
        Self::from_rows(encoding, |row, unpacked| block.unpack(&blocks[row * pitch..][..pitch], unpacked))
    }
}
