//! From a word of codes to its weights, two at a time in f16 or bf16.
//!
//! Field `p` of a word's low half and of its high half are neighbours along K, the *pair* `p`. An integer
//! code becomes a float in one of two ways:
//!
//! - The *subnormal conversion* reads its bits as they are. As bf16, a number `c` below 256 is `c·2^-133`. So the int4
//!   weight `(c - 8)·s`, over 2^17, is the one multiply-add `(c·2^-133)·(s·2^116) - s·2^-14`. That needs bf16's range.
//! - The *magic-number conversion* puts them in the fraction of a power of two. As f16, `0x6400 | c` is `1024 + c`, from
//!   which one instruction takes 1024 and the zero point, and another scales.

use warploom_core::quantized::{Minifloat, Values};
use warploom_core::{Code, DType};
use warploom_kernel::{Builder, Operand, Type, Value};

use super::{BYTES, TABLE_ZERO};
use crate::problem::Codes;

/// In both halves of a word.
const BOTH: u32 = 0x0001_0001;
const SIGNS: u32 = 0x8000 * BOTH;

/// The subnormal conversion gives the weights over 2 to this power. Up to 23, that loses no normal f32 from a sum.
const SHIFT: i32 = 17;

/// Decodes pairs, each rounded once from the exact result of factors in the same type.
#[derive(Clone, Copy)]
pub(crate) struct Pairs<'k> {
    code: Code,
    dtype: DType,
    stored_scale: DType,
    /// Whether it takes the subnormal conversion, under which only a bounded scale neither overflows nor makes a subnormal
    /// weight.
    is_subnormal: bool,
    /// The magnitudes of the format's table, if it has one, four to a word.
    table: Option<[Value<'k>; 4]>,
    /// The [magic number](Self::magic_number) for whole bytes, if it takes that conversion.
    magic: Option<Value<'k>>,
}

/// What some pairs of one row share. The floats are in both halves of a word, and [lifted](Pairs::lifted).
#[derive(Clone, Copy)]
pub(crate) struct Factors<'k> {
    pub scale: Value<'k>,
    pub minimum: Option<Value<'k>>,
    /// An integer, if the weight stores zero points.
    pub zero: Option<Value<'k>>,
}

impl<'k> Pairs<'k> {
    /// The decoder to `dtype` of `codes` with scales of `stored_scale`.
    pub(crate) fn new(k: &'k Builder, codes: Codes, stored_scale: DType, dtype: DType) -> Self {
        // Odd lanes take a word's bytes from a second copy of it. That hides from ptxas that it is a constant, which it
        // would move to a register again for every permutation.
        let in_register = |word| k.constant(Type::U32, word).permute(word, k.lane() % 2 * 0x4444 + 0x3210);
        Self::with(codes.code, [stored_scale, dtype], dtype == DType::BF16 && codes.bounded, in_register)
    }

    /// The decoder of `code` from scales of `stored_scale` to `dtype`. `hold` makes the constants that its permutations
    /// take.
    fn with(
        code: Code,
        [stored_scale, dtype]: [DType; 2],
        is_subnormal: bool,
        hold: impl Fn(u32) -> Value<'k>,
    ) -> Self {
        let table = magnitudes(code).map(|words| words.map(&hold));
        let pairs = Self { code, dtype, stored_scale, is_subnormal, table, magic: None };
        Self { magic: (!is_subnormal).then(|| hold(pairs.magic_number(0))), ..pairs }
    }

    /// What the accumulators must be multiplied by, unless that is 1.
    pub(crate) fn correction(self) -> Option<f64> {
        self.is_subnormal.then(|| 2_f64.powi(SHIFT))
    }

    /// The power of two by which [`Factors::scale`] exceeds the scale. f16 might otherwise hold it only as a subnormal.
    /// The subnormal conversion has its own power for nothing where the scale passes through f32 anyway.
    fn lift(self) -> i32 {
        match self.dtype {
            DType::F16 if self.stored_scale != DType::F16 => self.code.top_exponent(),
            _ if self.is_subnormal && !self.code.is_rounded() => self.exponent_gap() - SHIFT,
            _ => 0,
        }
    }

    /// The power of two by which the subnormal conversion's codes, read as bf16, fall short of their values.
    fn exponent_gap(self) -> i32 {
        if let Values::Floats(float) = self.code.record().values { 127 - float.bias } else { 133 }
    }

    /// An f32 `scale` and `minimum`, each times the power of two that [`Factors`] holds it with.
    pub(crate) fn lifted(
        self,
        (scale, minimum): (Value<'k>, Option<Value<'k>>),
    ) -> (Value<'k>, Option<Value<'k>>) {
        let by = |number: Value<'k>, power: i32| if power == 0 { number } else { number * 2_f64.powi(power) };
        (
            by(scale, self.lift()),
            minimum.map(|minimum| by(minimum, if self.is_subnormal { -SHIFT } else { 0 })),
        )
    }

    /// A `stored` scale that has no subscales, as [`Factors::scale`].
    pub(crate) fn scale(self, stored: Value<'k>) -> Value<'k> {
        if self.stored_scale == self.dtype {
            return stored * BOTH;
        }
        let k = stored.builder();
        k.pack(self.dtype, &[self.lifted((k.unpack(self.stored_scale, &[stored], 1)[0], None)).0; 2])[0]
    }

    /// `factors` with a scale of NaN if any code in `words` is NaN, which [`weights`](Self::weights) in bf16 takes for
    /// a number. Each sum with those codes is NaN either way, and this takes fewer instructions.
    pub(crate) fn propagating_nans(self, factors: Factors<'k>, words: &[Value<'k>]) -> Factors<'k> {
        if !self.code.value(u8::MAX >> (8 - self.code.bits()), 0).is_nan() || self.dtype == DType::F16 {
            return factors;
        }
        // Only a NaN carries into its sign, or on into the next code.
        let carries = words.iter().map(|&word| (word + BYTES) ^ word).reduce(|all, it| all | it);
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

    fn times(self, pair: Value<'k>, factor: impl Operand<'k>) -> Value<'k> {
        pair.pair_mul_add(self.dtype, factor, SIGNS)
    }

    /// The weights of pair `p` of `word`, which is this lane's of a vector whose high plane is `high`.
    pub(crate) fn weights(
        self,
        word: Value<'k>,
        high: &[Value<'k>],
        p: u32,
        factors: Factors<'k>,
    ) -> Value<'k> {
        let (k, dtype, Factors { scale, minimum, zero }) = (word.builder(), self.dtype, factors);
        let (centre, bits) = match self.code.record().values {
            Values::Integers(zero) => (u32::from(zero), self.code.bits()),
            Values::Table(_) => (TABLE_ZERO, 8),
            Values::Floats(float) if self.is_subnormal => {
                return self.times(self.placed(word, p, float), self.subnormal_factor(scale, 0));
            }
            Values::Floats(float) => return self.times(self.widened(word, p, float), scale),
        };
        let (fraction, excess) = (self.format().0, self.excess(p));
        let centred = |base: u32| {
            let zero = zero.unwrap_or(k.constant(Type::U32, centre)) * (BOTH << excess);
            self.integers(word, high, p, base).pair_mul_add(dtype, self.power(0), zero + (base | SIGNS))
        };
        if self.is_subnormal && zero.is_some() {
            return self.times(centred(0), self.subnormal_factor(scale, excess));
        } else if self.is_subnormal {
            // A centre that is a power of two times the scale is exact, so one multiply-add does it all.
            let centring =
                |power: u32| self.times(scale, self.power(power as i32 - SHIFT - self.lift()) | SIGNS);
            let offset =
                centre.checked_ilog2().map(centring).or(minimum).unwrap_or(k.constant(Type::U32, SIGNS));
            return self.integers(word, high, p, 0).pair_mul_add(
                dtype,
                self.subnormal_factor(scale, excess),
                offset,
            );
        }
        let values = if bits <= fraction {
            centred(self.magic_number(excess))
        } else {
            self.times(self.times(centred(0), self.power(126)), self.power(7))
        };
        minimum
            .map_or_else(|| self.times(values, scale), |minimum| values.pair_mul_add(dtype, scale, minimum))
    }

    /// The power of two in whose fraction a code that lies `excess` bits up counts as itself, over the scale's lift.
    fn magic_number(self, excess: u32) -> u32 {
        self.power((self.format().0 - excess) as i32 - self.lift())
    }

    /// What the subnormal conversion multiplies codes by under `scale`, if they lie `excess` bits too high.
    fn subnormal_factor(self, scale: Value<'k>, excess: u32) -> Value<'k> {
        match self.exponent_gap() - excess as i32 - SHIFT - self.lift() {
            0 => scale,
            power => self.times(scale, self.power(power)),
        }
    }

    /// How many bits up pair `p` is left in its halves. Masking a pair where it lies in its byte spares a shift,
    /// wherever the number that it is read as has room for a byte.
    fn excess(self, p: u32) -> u32 {
        let is_bare = matches!(self.code.record().values, Values::Integers(_)) && self.code.high_bits() == 0;
        if is_bare && (self.is_subnormal || self.dtype == DType::F16) {
            p * self.code.low_bits() % 8
        } else {
            0
        }
    }

    /// Pair `p` of `word` and `high` as two unsigned integers, each [some bits up](Self::excess) in the low byte of its
    /// half. The high bytes are those of `base`, which is 0 or the pair's magic number.
    fn integers(self, word: Value<'k>, high: &[Value<'k>], p: u32, base: u32) -> Value<'k> {
        let (k, record, excess) = (word.builder(), self.code.record(), self.excess(p));
        let [low_bits, high_bits] = record.planes;
        let (byte, shift) = (p * low_bits / 8, p * low_bits % 8);
        let fill = self.magic.filter(|_| base != 0).unwrap_or(k.constant(Type::U32, 0));
        let of_bytes = |bytes: Value<'k>, byte: u32| bytes.permute(fill, 0x5250 + byte * 0x0101);
        if let Some(table) = self.table {
            return of_bytes(look_up(table, word.permute(0, 0x20 + byte * 0x11)), p % 2);
        }
        if high_bits > 0 {
            // Each lane's bits follow those of the lane before it.
            let first = self.code.high_place((8 * shift / low_bits) as usize);
            let (plane, turn) =
                (high[first as usize / 32], k.lane() % 4 * high_bits + (first + 32 - low_bits) % 32);
            let upper = plane.funnel_shift(plane, turn) & ((((1 << high_bits) - 1) << low_bits) * BYTES);
            return of_bytes((word >> shift) & (((1 << low_bits) - 1) * BYTES) | upper, byte);
        }
        if low_bits == 8 {
            return of_bytes(word, byte);
        }
        (word >> (p * low_bits - excess)) & ((((1 << low_bits) - 1) * BOTH) << excess) | base
    }

    /// Pair `p` of the small floats in `word`, with each field in its place in a bf16.
    fn placed(self, word: Value<'k>, p: u32, float: Minifloat) -> Value<'k> {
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

    /// Pair `p` of the small floats in `word`, as numbers. Without an instruction for that, their fields go to the same
    /// places in the wider type, which keeps subnormal ones right, and a product makes up for the exponent's bias.
    fn widened(self, word: Value<'k>, p: u32, float: Minifloat) -> Value<'k> {
        let ((fraction, bias), bits) = (self.format(), self.code.bits());
        if (bits, self.dtype) == (8, DType::F16) {
            let numbers = word.permute(0, 0x3120).widen_e4m3(p);
            return if self.lift() == 0 { numbers } else { self.times(numbers, self.power(-self.lift())) };
        }
        let (from, up) = (p * bits, fraction - float.fraction);
        let moved = if up >= from { word << (up - from) } else { word >> (from - up) };
        let magnitudes = moved & ((((1 << (bits - 1)) - 1) * BOTH) << up);
        let signs = (word << (16 - bits - from)) & SIGNS;
        self.times(magnitudes | signs, self.power(bias - float.bias - self.lift()))
    }
}

/// The magnitudes of the entries in the table of `code`, if it has one, four to a word.
fn magnitudes(code: Code) -> Option<[u32; 4]> {
    let Values::Table(table) = code.record().values else { return None };
    let bytes = table.map(i8::unsigned_abs);
    Some(std::array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word])))
}

/// The entries of the table with these [`magnitudes`], plus [`TABLE_ZERO`], for the four codes in the low half of
/// `indices`.
///
/// A permutation picks among only 8 bytes. It takes a code's fourth bit as a request for the sign of the byte, and a
/// magnitude's is zero. So the magnitudes of each half of the table are looked up with zeros for the other half's codes.
fn look_up<'k>([a, b, c, d]: [Value<'k>; 4], indices: Value<'k>) -> Value<'k> {
    c.permute(d, indices ^ 0x8888) - a.permute(b, indices) + TABLE_ZERO * BYTES
}

#[cfg(test)]
mod tests {
    use warploom_core::DType::{BF16, F16, F32};
    use warploom_core::quantized::Offset;
    use warploom_core::{Scalar, element};
    use warploom_kernel::Target;

    use super::*;

    /// On constants, the builder folds each decoding to its result. A high plane depends on the lane, so it does not fold.
    #[test]
    fn every_code_decodes_as_its_record_says_under_scales_at_the_ends_of_their_range() {
        let k = Builder::new("test", &Target::named("sm_90a").unwrap(), 32);
        let number = |value: Value<'_>| f64::from(f32::from_bits(value.as_constant().unwrap() as u32));
        let ways = [(F16, false), (BF16, false), (BF16, true)];
        let codes = Code::ALL.iter().filter(|code| code.high_bits() == 0);
        for (code, (dtype, is_subnormal)) in codes.flat_map(|&code| ways.map(|way| (code, way))) {
            let (pairs, count) = (
                Pairs::with(code, [F32, dtype], is_subnormal, |word| k.constant(Type::U32, word)),
                1_u32 << code.bits(),
            );
            let round = |exact: f64| element::round(dtype, Scalar::Float(exact)).to_f64();
            let top = code.top_exponent();
            let ends = if dtype == BF16 { [-90, 14 - top] } else { [-14 - top, 14 - top] };
            let scales = [round(0.0123), round(-3.3), 2_f64.powi(ends[0]), -(2_f64.powi(ends[1]))];
            let zeros = [0, count - 1, 3, 9].map(Some).into_iter().chain([None; 4]);
            for (scale, zero) in scales.into_iter().cycle().zip(zeros) {
                let zero = zero.filter(|_| code.record().offset == Offset::ZeroPoint);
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
                    let weights = pairs.weights(word, &[], p, pairs.propagating_nans(factors, &[word]));
                    let values = [low, high]
                        .map(|bits| code.value(bits as u8, zero.map_or(code.default_zero(), |it| it as u8)));
                    for (value, half) in values.into_iter().zip(k.unpack(dtype, &[weights], 2)) {
                        let (got, want) = (
                            number(half) * pairs.correction().unwrap_or(1.0),
                            value * scale + minimum.unwrap_or(0.0),
                        );
                        // A NaN may spread to its neighbour, which is in the same sums.
                        let is_right =
                            got == round(want) || got.is_nan() && values.iter().any(|it| it.is_nan());
                        assert!(is_right, "{code:?} {value} by {scale} as {dtype}: {got}, not {want}");
                    }
                }
            }
        }
    }
}
