//! From a word of codes to its weights, two at a time in f16 or bf16.
//!
//! Field `p` of a word's low half and of its high half are neighbours along K, the *pair* `p`.

use warploom_core::quantized::{Minifloat, Values};
use warploom_core::{Code, DType};
use warploom_kernel::{Operand, Type, Value};

use super::{TABLE_ZERO, table_words};
use crate::problem::Codes;

/// In both halves of a word, and in all four bytes.
const BOTH: u32 = 0x0001_0001;
const BYTES: u32 = 0x0101_0101;
const SIGNS: u32 = 0x8000 * BOTH;

/// The short way to decode gives the weights over 2 to this power. Up to 23, that loses no normal f32 from a sum.
const SHIFT: i32 = 17;

/// Decodes pairs, each rounded once from the exact result of factors in the same type.
#[derive(Clone, Copy)]
pub(crate) struct Pairs {
    code: Code,
    dtype: DType,
    stored_scale: DType,
    /// Whether one multiply-add does it all. Read as bf16, a code's bits are its value times a tiny power of two, and
    /// a bounded scale times the inverse of that neither overflows nor makes a subnormal weight.
    is_short: bool,
}

/// What some pairs of one row share. The floats are in both halves of a word, and [lifted](Pairs::lifted).
#[derive(Clone, Copy)]
pub(crate) struct Factors<'k> {
    pub scale: Value<'k>,
    pub minimum: Option<Value<'k>>,
    /// An integer, if the weight stores zero points.
    pub zero: Option<Value<'k>>,
}

impl Pairs {
    /// The decoder to `dtype` of `codes` with scales of `stored_scale`, and stored zero points if `has_zeros`.
    pub(crate) fn new(codes: Codes, stored_scale: DType, has_zeros: bool, dtype: DType) -> Self {
        let is_short = dtype == DType::BF16 && codes.bounded && !has_zeros;
        Self { code: codes.code, dtype, stored_scale, is_short }
    }

    /// What the accumulators must be multiplied by, unless that is 1.
    pub(crate) fn correction(self) -> Option<f64> {
        self.is_short.then(|| 2_f64.powi(SHIFT))
    }

    /// The power of two by which [`Factors::scale`] exceeds the scale. f16 might otherwise hold it only as a subnormal.
    /// The short way has its own power for nothing where the scale passes through f32 anyway.
    fn lift(self) -> i32 {
        match self.dtype {
            DType::F16 if self.stored_scale != DType::F16 => self.code.top_exponent(),
            _ if self.is_short && !self.code.is_rounded() => self.deficit() - SHIFT,
            _ => 0,
        }
    }

    /// The power of two by which the short way's codes, read as bf16, fall short of their values.
    fn deficit(self) -> i32 {
        if let Values::Floats(float) = self.code.record().values { 127 - float.bias } else { 133 }
    }

    /// An f32 `scale` and `minimum`, each times the power of two that [`Factors`] holds it with.
    pub(crate) fn lifted<'k>(
        self,
        (scale, minimum): (Value<'k>, Option<Value<'k>>),
    ) -> (Value<'k>, Option<Value<'k>>) {
        let by = |number: Value<'k>, power: i32| if power == 0 { number } else { number * 2_f64.powi(power) };
        (by(scale, self.lift()), minimum.map(|minimum| by(minimum, if self.is_short { -SHIFT } else { 0 })))
    }

    /// A `stored` scale that has no subscales, as [`Factors::scale`].
    pub(crate) fn scale(self, stored: Value<'_>) -> Value<'_> {
        if self.stored_scale == self.dtype {
            return stored * BOTH;
        }
        let k = stored.builder();
        k.pack(self.dtype, &[self.lifted((k.unpack(self.stored_scale, &[stored], 1)[0], None)).0; 2])[0]
    }

    /// `factors` with a scale of NaN if any code in `words` is NaN, which [`weights`](Self::weights) takes for a number.
    /// Each sum with those codes is NaN either way, and this takes fewer instructions.
    pub(crate) fn minding_nans<'k>(self, factors: Factors<'k>, words: &[Value<'k>]) -> Factors<'k> {
        if !self.code.value(u8::MAX >> (8 - self.code.bits()), 0).is_nan() {
            return factors;
        }
        let carries = words.iter().map(|&word| (word & (0x7F * BYTES)) + BYTES).reduce(|all, it| all | it);
        let is_sound = (carries.expect("a group has codes") & (0x80 * BYTES)).eq(0);
        Factors { scale: is_sound.select(factors.scale, !SIGNS), ..factors }
    }

    /// The bits of a number's fraction, and the bias of its exponent.
    fn format(self) -> (u32, i32) {
        if self.dtype == DType::BF16 { (7, 127) } else { (10, 15) }
    }

    /// A power of two, in both halves.
    fn power(self, exponent: i32) -> u32 {
        let (fraction, bias) = self.format();
        match bias + exponent {
            biased @ 1.. => ((biased as u32) << fraction) * BOTH,
            biased => (1 << (fraction as i32 - 1 + biased)) * BOTH,
        }
    }

    fn times<'k>(self, pair: Value<'k>, factor: impl Operand<'k>) -> Value<'k> {
        pair.pair_mul_add(self.dtype, factor, SIGNS)
    }

    /// The weights of pair `p` of `word`, which is this lane's of a vector whose high plane is `high`.
    pub(crate) fn weights<'k>(
        self,
        word: Value<'k>,
        high: &[Value<'k>],
        p: u32,
        factors: Factors<'k>,
    ) -> Value<'k> {
        let (k, Factors { scale, minimum, zero }) = (word.builder(), factors);
        let (dtype, record, (fraction, _)) = (self.dtype, self.code.record(), self.format());
        let (centre, bits) = match record.values {
            Values::Integers(zero) => (u32::from(zero), self.code.bits()),
            Values::Table(_) => (TABLE_ZERO, 8),
            Values::Floats(float) if self.is_short => {
                return self.times(self.placed(word, p, float), self.short_factor(scale, 0));
            }
            Values::Floats(float) => {
                return self.times(self.widened(word >> (p * self.code.bits()), float), scale);
            }
        };
        let (codes, excess) = self.integers(word, high, p);
        if self.is_short {
            let centring =
                |power: u32| self.times(scale, self.power(power as i32 - SHIFT - self.lift()) | SIGNS);
            let offset = centre.checked_ilog2().map(centring).or(minimum);
            let factor = self.short_factor(scale, excess);
            return codes.pair_mul_add(dtype, factor, offset.unwrap_or(k.constant(Type::U32, SIGNS)));
        }
        let zero = zero.unwrap_or(k.constant(Type::U32, centre));
        let values = if bits <= fraction {
            // Where the fraction's last bit is worth a code's, an integer is its own fraction.
            let raised = self.power(fraction as i32 - self.lift());
            (codes | raised).pair_mul_add(dtype, self.power(0), zero * BOTH + (raised | SIGNS))
        } else {
            let lowered = self.times(zero * BOTH, self.power(126) | SIGNS);
            self.times(codes.pair_mul_add(dtype, self.power(126), lowered), self.power(7))
        };
        minimum
            .map_or_else(|| self.times(values, scale), |minimum| values.pair_mul_add(dtype, scale, minimum))
    }

    /// What the short way multiplies codes by under `scale`, if they lie `excess` bits too high.
    fn short_factor(self, scale: Value<'_>, excess: u32) -> Value<'_> {
        match self.deficit() - excess as i32 - SHIFT - self.lift() {
            0 => scale,
            power => self.times(scale, self.power(power)),
        }
    }

    /// Pair `p` of `word` and `high` as two unsigned integers, and how many bits up they lie in their halves.
    fn integers<'k>(self, word: Value<'k>, high: &[Value<'k>], p: u32) -> (Value<'k>, u32) {
        let (k, record) = (word.builder(), self.code.record());
        let [low_bits, high_bits] = record.planes;
        let (byte, shift) = (p * low_bits / 8, p * low_bits % 8);
        let of_bytes = |bytes: Value<'k>, byte: u32| bytes.permute(0, 0x4240 + byte * 0x0101);
        if let Values::Table(table) = record.values {
            let [low, high] = [word, word >> 16].map(|indices| look_up(table, indices));
            return (of_bytes(low.permute(high, 0x5410 + p / 2 * 0x2222), p % 2), 0);
        }
        if high_bits > 0 {
            // Each lane's bits follow those of the lane before it.
            let first = self.code.high_place((8 * shift / low_bits) as usize);
            let (plane, turn) =
                (high[first as usize / 32], k.lane() % 4 * high_bits + (first + 32 - low_bits) % 32);
            let upper = plane.funnel_shift(plane, turn) & ((((1 << high_bits) - 1) << low_bits) * BYTES);
            return (of_bytes((word >> shift) & (((1 << low_bits) - 1) * BYTES) | upper, byte), 0);
        }
        if low_bits == 8 {
            return (of_bytes(word, byte), 0);
        }
        // The short way masks a pair where it lies in its byte, and divides the scale instead.
        let excess = if self.is_short { shift } else { 0 };
        ((word >> (p * low_bits - excess)) & ((((1 << low_bits) - 1) * BOTH) << excess), excess)
    }

    /// Pair `p` of the small floats in `word`, with each field in its place in a bf16.
    fn placed(self, word: Value<'_>, p: u32, float: Minifloat) -> Value<'_> {
        let (bits, up) = (self.code.bits(), self.format().0 - float.fraction);
        let spread = if bits == 8 {
            word.permute(0, 0xA280 + p * 0x1111) << up
        } else {
            // One product makes two copies: one with the magnitude in its place, and one with the sign.
            let shift = p % 2 * 4;
            ((word >> (p / 2 * 8)) & ((0xF * BOTH) << shift)) * ((1 << up | 1 << 12) >> shift)
        };
        spread & (SIGNS | ((((1 << (bits - 1)) - 1) * BOTH) << up))
    }

    /// Small floats from the low bits of each half of `codes`. Their fields go to the same places in the wider type, which
    /// keeps subnormal ones right, and a product makes up for the exponent's bias.
    fn widened(self, codes: Value<'_>, float: Minifloat) -> Value<'_> {
        let ((fraction, bias), sign) = (self.format(), self.code.bits() - 1);
        let magnitudes = (codes & (((1 << sign) - 1) * BOTH)) << (fraction - float.fraction);
        let signs = (codes << (15 - sign)) & SIGNS;
        self.times(magnitudes | signs, self.power(bias - float.bias - self.lift()))
    }
}

/// The entries of `table` for the four codes in the low half of `indices`. A permutation picks among only 8 bytes.
fn look_up<'k>(table: &[i8; 16], indices: Value<'k>) -> Value<'k> {
    let [a, b, c, d] = table_words(table).map(|word| indices.builder().constant(Type::U32, word));
    let [early, late] = [(a, b), (c, d)].map(|(first, second)| first.permute(second, indices & 0x7777));
    early.permute(late, (indices >> 1) & 0x4444 | 0x3210)
}

#[cfg(test)]
mod tests {
    use warploom_core::DType::{BF16, F16, F32};
    use warploom_core::quantized::Offset;
    use warploom_core::{Scalar, element};
    use warploom_kernel::{Builder, Target};

    use super::*;

    /// On constants, the builder folds each decoding to its result. A high plane depends on the lane, so it does not fold.
    #[test]
    fn every_code_decodes_as_its_record_says_under_scales_at_the_ends_of_their_range() {
        let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
        let number = |value: Value<'_>| f64::from(f32::from_bits(value.as_constant().unwrap() as u32));
        let ways = [(F16, false), (BF16, false), (BF16, true)];
        let codes = Code::ALL.iter().filter(|code| code.high_bits() == 0);
        for (code, (dtype, is_short)) in codes.flat_map(|&code| ways.map(|way| (code, way))) {
            let (pairs, count) = (Pairs { code, dtype, stored_scale: F32, is_short }, 1_u32 << code.bits());
            let round = |exact: f64| element::round(dtype, Scalar::Float(exact)).to_f64();
            let top = code.top_exponent();
            let ends = if dtype == BF16 { [-90, 14 - top] } else { [-14 - top, 14 - top] };
            let scales = [round(0.0123), round(-3.3), 2_f64.powi(ends[0]), -(2_f64.powi(ends[1]))];
            for (scale, zero) in scales.into_iter().zip([0, count - 1, 3, 9]) {
                let zero = (code.record().offset == Offset::ZeroPoint && !is_short).then_some(zero);
                let minimum = code.has_minimums().then(|| round(-1.7 * scale));
                let single = |number: f64| k.constant(Type::F32, number);
                let (lifted, lifted_minimum) = pairs.lifted((single(scale), minimum.map(single)));
                let both = |number| k.pack(dtype, &[number; 2])[0];
                let zero_point = zero.map(|zero| k.constant(Type::U32, zero));
                let factors =
                    Factors { scale: both(lifted), minimum: lifted_minimum.map(both), zero: zero_point };
                for (low, p) in (0..count).flat_map(|low| (0..16 / code.bits()).map(move |p| (low, p))) {
                    let (high, shift) = (count - 1 - low, p * code.bits());
                    let others = 0xEEEE_EEEE & !(((count - 1) * BOTH) << shift);
                    let word = k.constant(Type::U32, (low | high << 16) << shift | others);
                    let weights = pairs.weights(word, &[], p, pairs.minding_nans(factors, &[word]));
                    let values = [low, high]
                        .map(|bits| code.value(bits as u8, zero.map_or(code.default_zero(), |it| it as u8)));
                    for (value, half) in values.into_iter().zip(k.unpack(dtype, &[weights], 2)) {
                        let (got, want) = (
                            number(half) * pairs.correction().unwrap_or(1.0),
                            value * scale + minimum.unwrap_or(0.0),
                        );
                        let is_right = if values.iter().any(|it| it.is_nan()) {
                            got.is_nan()
                        } else {
                            got == round(want)
                        };
                        assert!(is_right, "{code:?} {value} by {scale} as {dtype}: {got}, not {want}");
                    }
                }
            }
        }
    }
}
