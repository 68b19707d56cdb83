//! From a word of codes to its weights: one at a time in f32, or two at a time in 16 bits.
//!
//! Field `p` of a word's low half and of its high half are neighbours along K, the *pair* `p`.

use warploom_core::{Code, DType};
use warploom_kernel::{Type, Value};

use crate::problem::Codes;

/// In both halves of a word.
const BOTH: u32 = 0x0001_0001;

/// The shortest way to decode gives the weights over 2 to this power. Up to 23, that loses no normal f32 from a sum.
const SHIFT: i32 = 17;

/// One weight, before it is rounded to its scale's type. `scale` is an f32, and `zero` an integer.
pub(crate) fn weight<'k>(code: Code, bits: Value<'k>, scale: Value<'k>, zero: Value<'k>) -> Value<'k> {
    // 2^23 more than a small integer, which spares the slow unit that converts.
    let raised = |integer: Value<'k>| (integer | 0x4B00_0000).bitcast(Type::F32);
    match code {
        Code::Int4 | Code::Int8 => (raised(bits) - raised(zero)) * scale,
        Code::E2M1 => {
            let (sign, magnitude) = ((bits & 8) << 28, bits & 7);
            let below_one = magnitude * 0.5_f32.to_bits();
            (magnitude.lt(2).select(below_one, (magnitude + 252) << 22) | sign).bitcast(Type::F32) * scale
        }
        Code::E4M3 => bits.builder().unpack(DType::E4M3, &[bits], 1)[0] * scale,
    }
}

/// Decodes pairs to f16 or bf16, each rounded once from the exact product with a scale of that type.
#[derive(Clone, Copy)]
pub(crate) struct Pairs {
    code: Code,
    dtype: DType,
    stored_scale: DType,
    /// Whether one multiply-add does it all. Read as bf16, a small integer is itself times 2^-133, and a bounded
    /// scale times 2^116 neither overflows nor makes a subnormal weight.
    is_short: bool,
}

impl Pairs {
    pub(crate) fn new(codes: Codes, stored_scale: DType, has_zeros: bool, dtype: DType) -> Self {
        let is_short = codes.code == Code::Int4 && dtype == DType::BF16 && codes.bounded && !has_zeros;
        Self { code: codes.code, dtype, stored_scale, is_short }
    }

    /// What the accumulators must be multiplied by, unless that is 1.
    pub(crate) fn correction(self) -> Option<f64> {
        self.is_short.then(|| 2_f64.powi(SHIFT))
    }

    /// The power of two that moves from the codes to their scale, which f16 might otherwise hold only as a subnormal.
    fn lift(self) -> i32 {
        if self.dtype == DType::F16 && self.stored_scale != DType::F16 { self.code.top_exponent() } else { 0 }
    }

    /// A `stored` scale as [`weights`](Self::weights) takes it: in the type that is multiplied, in both halves.
    pub(crate) fn scale(self, stored: Value<'_>) -> Value<'_> {
        if self.stored_scale == self.dtype {
            return stored * BOTH;
        }
        let (k, lift) = (stored.builder(), self.lift());
        let scale = k.unpack(self.stored_scale, &[stored], 1)[0];
        k.pack(self.dtype, &[if lift == 0 { scale } else { scale * 2_f64.powi(lift) }; 2])[0]
    }

    /// The bits of a number's fraction, and the bias of its exponent.
    fn format(self) -> (u32, i32) {
        if self.dtype == DType::BF16 { (7, 127) } else { (10, 15) }
    }

    /// A power of two, in both halves.
    fn power(self, exponent: i32) -> u32 {
        let (fraction, bias) = self.format();
        (((bias + exponent) as u32) << fraction) * BOTH
    }

    fn times<'k>(self, pair: Value<'k>, factor: impl warploom_kernel::Operand<'k>) -> Value<'k> {
        pair.pair_mul_add(self.dtype, factor, 0x8000 * BOTH)
    }

    /// The weights of pair `p` of `word`, given their [`scale`](Self::scale) and their integer `zero` point.
    pub(crate) fn weights<'k>(self, word: Value<'k>, p: u32, scale: Value<'k>, zero: Value<'k>) -> Value<'k> {
        let (dtype, bits, (fraction, _)) = (self.dtype, self.code.bits(), self.format());
        if self.is_short {
            // An odd pair is masked where it lies, which makes it 16 times as large.
            let codes = (word >> (p / 2 * 8)) & ((0xF * BOTH) << (p % 2 * 4));
            let offset = self.times(scale, self.power(3 - SHIFT) | (0x8000 * BOTH));
            let factor = self.times(scale, self.power(133 - p as i32 % 2 * 4 - SHIFT));
            return codes.pair_mul_add(dtype, factor, offset);
        }
        let codes = (word >> (p * bits)) & (((1 << bits) - 1) * BOTH);
        let values = match self.code {
            Code::Int4 | Code::Int8 if bits <= fraction => {
                // Where the fraction's last bit is worth a code's, an integer is its own fraction.
                let raised = self.power(fraction as i32 - self.lift());
                (codes | raised).pair_mul_add(dtype, self.power(0), zero * BOTH + (raised | (0x8000 * BOTH)))
            }
            Code::Int4 | Code::Int8 => {
                let lowered = self.times(zero * BOTH, self.power(126) | (0x8000 * BOTH));
                self.times(codes.pair_mul_add(dtype, self.power(126), lowered), self.power(7))
            }
            Code::E2M1 => self.widen(word >> (p * bits), 1, 1),
            Code::E4M3 => {
                let is_nan = ((codes & (0x7F * BOTH)) + BOTH) & (0x80 * BOTH);
                self.widen(codes, 3, 7) | (is_nan * 0xFF)
            }
        };
        self.times(values, scale)
    }

    /// Small floats from the low bits of each half. Their fields go to the same places in the wider type, which
    /// keeps subnormal ones right, and a product makes up for the exponent's bias.
    fn widen(self, codes: Value<'_>, own_fraction: u32, own_bias: i32) -> Value<'_> {
        let ((fraction, bias), sign) = (self.format(), self.code.bits() - 1);
        let magnitudes = (codes & (((1 << sign) - 1) * BOTH)) << (fraction - own_fraction);
        let signs = (codes << (15 - sign)) & (0x8000 * BOTH);
        self.times(magnitudes | signs, self.power(bias - own_bias - self.lift()))
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::{Code::*, DType::BF16, DType::F16, DType::F32, Scalar, element};
    use warploom_kernel::{Builder, Target};

    use super::*;

    /// On constants, the builder folds each decoding to its result.
    #[test]
    fn every_code_decodes_as_the_format_says_by_every_way() {
        let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
        let number = |value: Value<'_>| f64::from(f32::from_bits(value.as_constant().unwrap() as u32));
        let same = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan();
        let plain = [Int4, Int8, E2M1, E4M3].map(|code| [(code, F16, false), (code, BF16, false)]);
        for &(code, dtype, is_short) in plain.as_flattened().iter().chain(&[(Int4, BF16, true)]) {
            let (pairs, codes) = (Pairs { code, dtype, stored_scale: F32, is_short }, 1_u32 << code.bits());
            let round = |exact: f64| element::round(dtype, Scalar::Float(exact)).to_f64();
            let ends = if dtype == BF16 { [-90, 11] } else { [-14, 14].map(|top| top - code.top_exponent()) };
            let scales = [round(0.0123), round(-3.3), 2_f64.powi(ends[0]), -(2_f64.powi(ends[1]))];
            for (scale, zero) in scales.into_iter().zip([0, codes - 1, 3, 9]) {
                let zero = if is_short { 8 } else { zero };
                let (single, zero_point) = (k.constant(Type::F32, scale), k.constant(Type::U32, zero));
                for (low, p) in (0..codes).flat_map(|low| (0..16 / code.bits()).map(move |p| (low, p))) {
                    let (high, shift) = (codes - 1 - low, p * code.bits());
                    let others = !(((codes - 1) * BOTH) << shift);
                    let word = k.constant(Type::U32, (low | high << 16) << shift | others);
                    let both = pairs.weights(word, p, pairs.scale(single.bitcast(Type::U32)), zero_point);
                    for (bits, half) in [low, high].into_iter().zip(k.unpack(dtype, &[both], 2)) {
                        let want = code.value(bits as u8, zero as u8) * scale;
                        let alone = number(weight(code, k.constant(Type::U32, bits), single, zero_point));
                        let paired = number(half) * pairs.correction().unwrap_or(1.0);
                        assert!(same(alone, want), "{code:?} {bits}: {alone}, not {want}");
                        assert!(same(paired, round(want)), "{code:?} {bits} as {dtype}: {paired}");
                    }
                }
            }
        }
    }
}
