//! Elements as they are stored, packed in words, and as they are computed with.

use warploom_core::DType;

use super::{Builder, Value};
use crate::ir::Expr;
use crate::{Capability, Type};

impl Builder {
    /// The first `count` elements of `dtype` in `words`, each in the type that [holds](Type::holding) it.
    #[track_caller]
    pub fn unpack<'k>(&'k self, dtype: DType, words: &[Value<'k>], count: u32) -> Vec<Value<'k>> {
        let (ty, bytes) = (Type::holding(dtype), dtype.bytes());
        let fits = u64::from(count) * u64::from(bytes) <= 4 * words.len() as u64;
        if !self.require(fits, format_args!("{} words do not hold {count} elements of {dtype}", words.len()))
        {
            return vec![self.constant(ty, 0); count.min(1 << 16) as usize];
        }
        let words: Vec<_> = self.words(words).into_iter().map(|id| Value { builder: self, id }).collect();
        let element = |index: u32| {
            let (at, shift) = ((index * bytes / 4) as usize, index * bytes % 4 * 8);
            let word = words[at];
            let half = |word: Value<'k>, half: u32| match self.target.has(Capability::F16Conversions) {
                true => self.pure(ty, Expr::Widen(word.id, half)),
                false => from_f16(word >> (16 * half)),
            };
            match dtype {
                DType::F64 | DType::I64 => word.join(words[at + 1], ty),
                DType::F16 => half(word, shift / 16),
                DType::BF16 => if shift == 0 { word << 16 } else { word & 0xFFFF_0000_u32 }.bitcast(ty),
                DType::E5M2 => half((word >> shift) << 8, 0),
                DType::E4M3 if self.target.has(Capability::NarrowFp8) => {
                    half(word.widen_e4m3(shift / 16), shift / 8 % 2)
                }
                DType::E4M3 => {
                    // As an f16 these bits stand for the number over 256, subnormal or not.
                    let (sign, magnitude) = ((word >> shift) & 0x80, (word >> shift) & 0x7F);
                    magnitude.ne(0x7F).select(half(sign << 8 | magnitude << 7, 0) * 256.0, f64::NAN)
                }
                DType::I8 => (word << (24 - shift)).bitcast(ty) >> 24,
                DType::U8 => (word >> shift) & 0xFF,
                _ => word.bitcast(ty),
            }
        };
        (0..count).map(element).collect()
    }

    /// Rounds each of `numbers` once to `dtype`, and packs those in words. Floats round to nearest even; fp8 and
    /// integers saturate, and NaN becomes integer 0.
    #[track_caller]
    pub fn pack<'k>(&'k self, dtype: DType, numbers: &[Value<'k>]) -> Vec<Value<'k>> {
        let (zero, mut numbers) = (self.constant(Type::F32, 0), numbers.to_vec());
        for number in &mut numbers {
            *number = self.number(*number);
            let is_possible = dtype != DType::I64 || !number.ty().is_float();
            self.require(is_possible, format_args!("{} does not convert to i64", number.ty()));
        }
        let word = |numbers: &[Value<'k>]| {
            let single = |index: usize| numbers.get(index).map_or(zero, |&number| to_odd_f32(number));
            let instruction =
                if dtype == DType::F16 { Capability::F16Conversions } else { Capability::NarrowBf16 };
            if dtype.bytes() == 2 && self.target.has(instruction) {
                return self.pure(Type::U32, Expr::Narrow(dtype, single(0).id, single(1).id));
            }
            if dtype.bytes() == 1 && dtype.is_float() && self.target.has(Capability::NarrowFp8) {
                let pair =
                    |first| self.pure(Type::U32, Expr::Narrow(dtype, single(first).id, single(first + 1).id));
                return if numbers.len() > 2 { pair(0).permute(pair(2), 0x5410) } else { pair(0) };
            }
            let element = |index: usize| match dtype {
                DType::F16 => to_f16(single(index)),
                DType::BF16 => to_bf16(single(index)),
                DType::E4M3 => to_fp8(single(index), 3, 7, 448.0),
                DType::E5M2 => to_fp8(single(index), 2, 15, 57344.0),
                DType::I8 => saturate(numbers[index], Type::I32).clamp(-128, 127).bitcast(Type::U32) & 0xFF,
                _ => saturate(numbers[index], Type::U32).min(255),
            };
            let shifted = |index: usize| element(index) << (8 * dtype.bytes() * index as u32);
            (1..numbers.len()).fold(element(0), |word, index| word | shifted(index))
        };
        match dtype.bytes() {
            bytes @ (1 | 2) => numbers.chunks(4 / bytes as usize).map(word).collect(),
            _ => {
                numbers.iter().flat_map(|&number| saturate(number, Type::holding(dtype)).to_words()).collect()
            }
        }
    }
}

impl Value<'_> {
    fn clamp(self, least: i32, most: i32) -> Self {
        self.max(least).min(most)
    }
}

/// The nearest number of a type, where `to` would wrap an integer.
fn saturate(number: Value<'_>, ty: Type) -> Value<'_> {
    match (number.ty(), ty) {
        (Type::I32, Type::U32) => number.max(0),
        (Type::U32, Type::I32) => number.min(i32::MAX),
        (Type::I64, Type::I32) => number.clamp(i32::MIN, i32::MAX),
        (Type::I64, Type::U32) => number.max(0).min(u32::MAX),
        _ => number,
    }
    .to(ty)
}

/// An f32 that rounds to any narrower type as the number itself would: an inexact one has its last bit set.
fn to_odd_f32(number: Value<'_>) -> Value<'_> {
    match number.ty() {
        Type::F32 => number,
        Type::F64 => {
            let nearest = number.to(Type::F32);
            let (back, bits) = (nearest.to(Type::F64).abs(), nearest.bitcast(Type::U32));
            let towards_zero = bits - back.gt(number.abs()).to(Type::U32);
            (towards_zero | back.ne(number.abs()).to(Type::U32)).bitcast(Type::F32)
        }
        ty => {
            // Past `bits` bits, the low ones matter only in whether they are all zero. 13 to 24 bits are left.
            let steps = [(24, 8), (32, 20), (44, 32), (56, 44)].into_iter().filter(|step| step.0 < ty.bits());
            let shortened = steps.fold(number, |shortened, (bits, dropped): (u32, u32)| {
                let most = 1_i64 << bits;
                let is_short = number.le(most) & if ty.is_signed() { number.ge(-most) } else { number.ge(0) };
                let sticky = (number & ((1_i64 << dropped) - 1)).ne(0).to(ty) << dropped;
                is_short.select(shortened, ((number >> dropped) << dropped) | sticky)
            });
            shortened.to(Type::F32)
        }
    }
}

/// The f32 that equals the f16 in the low half of `word`.
fn from_f16(word: Value<'_>) -> Value<'_> {
    let (sign, magnitude) = ((word & 0x8000) << 16, word & 0x7FFF);
    let subnormal = (magnitude.to(Type::F32) * 2_f64.powi(-24)).bitcast(Type::U32);
    let normal = (magnitude << 13) + ((127 - 15) << 23);
    let finite = magnitude.lt(0x400).select(subnormal, normal);
    (magnitude.lt(0x7C00).select(finite, normal | 0x7F80_0000) | sign).bitcast(Type::F32)
}

fn to_f16(number: Value<'_>) -> Value<'_> {
    // The code after the largest finite one is infinity's.
    let code = small_float_code(number.abs().min(65536.0), 10, 15);
    number.eq(number).select(code | ((number.bitcast(Type::U32) >> 16) & 0x8000), 0x7FFF)
}

fn to_bf16(number: Value<'_>) -> Value<'_> {
    number.eq(number).select(round_off(number.bitcast(Type::U32), 16), 0x7FFF)
}

fn to_fp8(number: Value<'_>, fraction_bits: u32, bias: u32, largest: f64) -> Value<'_> {
    let code = small_float_code(number.abs().min(largest), fraction_bits, bias);
    number.eq(number).select(code | ((number.bitcast(Type::U32) >> 24) & 0x80), 0x7F)
}

/// The bits of the nearest number to an f32 `magnitude` in a format with `fraction_bits` and an exponent's `bias`.
fn small_float_code(magnitude: Value<'_>, fraction_bits: u32, bias: u32) -> Value<'_> {
    let normal =
        round_off(magnitude.bitcast(Type::U32), 23 - fraction_bits) - ((127 - bias) << fraction_bits);
    let subnormal = (magnitude * f64::from(1 << (bias - 1 + fraction_bits))).to(Type::U32);
    magnitude.lt(f64::from(1 << (bias - 1)).recip()).select(subnormal, normal)
}

/// Drops a word's low bits, rounding to nearest even.
fn round_off(bits: Value<'_>, dropped: u32) -> Value<'_> {
    (bits + ((bits >> dropped) & 1) + ((1_u32 << (dropped - 1)) - 1)) >> dropped
}

#[cfg(test)]
mod tests {
    use warploom_core::random::Random;
    use warploom_core::{Scalar, element};

    use super::*;
    use crate::Target;
    use crate::ir::eval;

    const NARROW: [DType; 6] = [DType::F16, DType::BF16, DType::E4M3, DType::E5M2, DType::I8, DType::U8];

    /// On constants, the builder folds each conversion to its result. sm_75 rounds to bf16 in software.
    fn builder() -> Builder {
        Builder::new("test", &Target::named("sm_75").unwrap(), 32)
    }

    fn same(a: f64, b: f64) -> bool {
        a == b || a.is_nan() && b.is_nan()
    }

    #[test]
    fn every_byte_unpacks_as_on_the_host_from_every_place() {
        let k = builder();
        for (dtype, byte) in NARROW.into_iter().flat_map(|dtype| (0..=255).map(move |byte| (dtype, byte))) {
            let bytes = [byte, 0x3C, !byte, byte ^ 0x5A];
            let word = k.constant(Type::U32, u32::from_le_bytes(bytes));
            let elements = bytes.chunks(dtype.bytes() as usize);
            for (got, stored) in k.unpack(dtype, &[word], 4 / dtype.bytes()).into_iter().zip(elements) {
                let got = eval::to_float(Type::F64, got.to(Type::F64).as_constant().unwrap());
                assert!(same(got, element::read_f64(dtype, stored)), "{dtype} {stored:?}");
            }
        }
    }

    #[test]
    fn without_the_instructions_every_f16_and_every_tie_converts_as_on_the_host() {
        let mut target = Target::named("vulkan").unwrap();
        target.capabilities.remove(&Capability::F16Conversions);
        let k = Builder::new("test", &target, 32);
        for bits in 0..=u16::MAX {
            let want = half::f16::from_bits(bits).to_f32();
            let word = k.constant(Type::U32, u32::from(bits) << 16 | 0x5A5A);
            let got = k.unpack(DType::F16, &[word], 2)[1].as_constant().unwrap() as u32;
            assert!(got == want.to_bits() || want.is_nan() && f32::from_bits(got).is_nan(), "{bits:#x}");

            let next = half::f16::from_bits(bits.wrapping_add(1)).to_f32().clamp(-65536.0, 65536.0);
            let tie = want.midpoint(next);
            for number in [want, tie.next_down(), tie, tie.next_up()] {
                let word = k.pack(DType::F16, &[k.constant(Type::F32, f64::from(number))])[0];
                let (got, want) = (word.as_constant().unwrap(), half::f16::from_f32(number));
                assert_eq!(got, if want.is_nan() { 0x7FFF } else { want.to_bits().into() }, "{number:e}");
            }
        }
    }

    #[test]
    fn a_long_integer_just_past_a_tie_rounds_away_from_it() {
        let k = builder();
        for (bits, sign) in (9..63).flat_map(|bits| [(bits, 1), (bits, -1)]) {
            // bf16 keeps 7 bits after the first.
            let (power, tie) = (1_i64 << bits, 1 << (bits - 8));
            for (number, want) in [(power + tie, power), (power + tie + 1, power + 2 * tie)] {
                let word = k.pack(DType::BF16, &[k.constant(Type::I64, sign * number)])[0];
                let got = element::read_f64(DType::BF16, &word.as_constant().unwrap().to_le_bytes()[..2]);
                assert_eq!(got, (sign * want) as f64, "{number:#x}");
            }
        }
    }

    #[test]
    fn packing_rounds_once_as_on_the_host() {
        let (k, mut random) = (builder(), Random::new(2));
        let mut numbers = vec![0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e300, 464.0, 61440.0];
        for _ in 0..1500 {
            // Ties of every narrow type, and numbers that only a second rounding would make ties.
            let short = random.below(8192) as f64 - 4096.0;
            let nudge = [1.0, 1.0 + 1e-12, 1.0 - 1e-12][random.below(3) as usize];
            numbers.push((short * nudge * 2_f64.powi(random.below(48) as i32 - 28)).max(-1e30));
        }
        for (dtype, &number) in NARROW.into_iter().flat_map(|dtype| numbers.iter().map(move |n| (dtype, n))) {
            for ty in [Type::F64, Type::F32, Type::I32, Type::U32] {
                let value = k.constant(Type::F64, number).to(ty);
                let exact = eval::to_float(Type::F64, value.to(Type::F64).as_constant().unwrap());
                let word = k.pack(dtype, &[value])[0].as_constant().unwrap().to_le_bytes();
                let got = element::read_f64(dtype, &word[..dtype.bytes() as usize]);
                assert!(
                    same(got, element::round(dtype, Scalar::Float(exact)).to_f64()),
                    "{exact} as {ty} to {dtype} gave {got}"
                );
            }
        }
    }
}
