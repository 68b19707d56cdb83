//! Sine and cosine of any finite float, without a branch or a table in memory.
//!
//! The hardware's own lose accuracy as the angle grows, and a rotary embedding's angles reach a million radians. So the
//! angle is first reduced in integers, by Payne and Hanek's method: its significand is multiplied by just those bits of
//! 1 / 2π that bear on the fraction of a turn.

use std::f64::consts::TAU;

use super::Value;
use crate::Type;

/// The bits of 1 / 2π, the most significant first, after 64 zeros before the point. They reach past the largest f64.
#[rustfmt::skip]
const TURNS_PER_RADIAN: [u32; 37] = [
    0, 0, 0x28BE_60DB, 0x9391_054A, 0x7F09_D5F4, 0x7D4D_3770, 0x36D8_A566, 0x4F10_E410,
    0x7F94_58EA, 0xF7AE_F158, 0x6DC9_1B8E, 0x9093_74B8, 0x0192_4BBA, 0x8274_6487, 0x3F87_7AC7, 0x2C4A_69CF,
    0xBA20_8D7D, 0x4BAE_D121, 0x3A67_1C09, 0xAD17_DF90, 0x4E64_758E, 0x60D4_CE7D, 0x2721_17E2, 0xEF7E_4A0E,
    0xC7FE_25FF, 0xF781_6603, 0xFBCB_C462, 0xD682_9B47, 0xDB4D_9FB3, 0xC9F2_C26D, 0xD3D1_8FD9, 0xA797_FA8B,
    0x5D49_EEB1, 0xFAF9_7C5E, 0xCF41_CE7D, 0xE294_A4BA, 0x9AFE_D7EC,
];

impl Value<'_> {
    /// The sine of this angle in radians, of any size.
    #[track_caller]
    pub fn sin(self) -> Self {
        let sine = self.abs().sine_after(0);
        self.lt(0.0).select(-sine, self.eq(0.0).select(self, sine))
    }

    /// The cosine of this angle in radians, of any size.
    #[track_caller]
    pub fn cos(self) -> Self {
        self.abs().sine_after(1)
    }

    /// The sine of this magnitude plus `quarters` quarters of a turn.
    #[track_caller]
    fn sine_after(self, quarters: u32) -> Self {
        let (k, ty, is_small) = (self.builder, self.ty(), self.lt(0.5));
        // The nearest quarter turn, and the signed rest, of at most an eighth.
        let turn = self.fraction_of_turn();
        let quadrant = is_small
            .select(k.constant(Type::U32, 0), ((turn + (1_u64 << 61)) >> 62).to(Type::U32))
            + quarters;
        let rest = is_small.select(self, (turn << 2).to(Type::I64).to(ty) * (TAU * 2_f64.powi(-66)));

        // Taylor's series, from the power `first` on, over that power.
        let series = |first: u32| {
            let coefficient = |term: u32| {
                (1..=first + 2 * term)
                    .fold(if term.is_multiple_of(2) { 1.0 } else { -1.0 }, |all, n| all / f64::from(n))
            };
            let last = if ty == Type::F64 { 8 } else { 4 };
            let highest = k.constant(ty, coefficient(last));
            (0..last).rev().fold(highest, |sum, term| sum.mul_add(rest * rest, coefficient(term)))
        };
        let unsigned = (quadrant & 1).ne(0).select(series(0), rest * series(1));
        self.lt(f64::INFINITY).select((quadrant & 2).ne(0).select(-unsigned, unsigned), f64::NAN)
    }

    /// What this magnitude of at least 1/2 exceeds whole turns by, as a `u64` in units of 2⁻⁶⁴ turns.
    #[track_caller]
    fn fraction_of_turn(self) -> Self {
        let (k, words) = (self.builder, self.to_words());
        // The bits of the fraction that lie in the top word, and the exponent field of a number whose last place is 1.
        let (top_bits, whole) = if words.len() == 2 { (20, 1023 + 52) } else { (23, 127 + 23) };
        let top = words[words.len() - 1];
        let significand = ((top & ((1_u32 << top_bits) - 1)) | (1_u32 << top_bits)).to(Type::U64);

        // Bits before the window give whole turns. A barrel shifter finds its words, and a funnel shift its bits.
        let (before, count) = ((top >> top_bits) + 63 - whole, 2 * words.len());
        let mut table = Vec::from(TURNS_PER_RADIAN.map(|word| k.constant(Type::U32, word)));
        for step in (0..3 * words.len()).rev().map(|level| 1 << level) {
            let moves = (before & (32 * step as u32)).ne(0);
            let moved = |index: usize| moves.select(table[(index + step).min(table.len() - 1)], table[index]);
            table = (0..count + step).map(moved).collect();
        }
        let window = |index: usize| table[index + 1].funnel_shift(table[index], !before & 31);
        let leading = window(1).join(window(0), Type::U64);
        let [low, _] = words[..] else { return significand * leading };
        let ([third, fourth], low) = ([2, 3].map(|index| window(index).to(Type::U64)), low.to(Type::U64));
        ((significand << 32) | low) * leading
            + significand * third
            + ((low * third) >> 32)
            + ((significand * fourth) >> 32)
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::random::Random;

    use super::*;
    use crate::ir::eval;
    use crate::{Builder, Target};

    /// On constants, the builder folds each function to its result.
    #[test]
    fn angles_of_every_exponent_are_reduced_exactly() {
        let mut random = Random::new(1);
        for (ty, exponents, bound) in [(Type::F32, -149..128, 3e-7), (Type::F64, -60..1024, 1e-15)] {
            for exponent in exponents {
                let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
                let angle =
                    f64::from_bits(random.bits() & !(0x7FF << 52) | 1023 << 52) * 2_f64.powi(exponent);
                let angle = eval::to_float(ty, eval::from_float(ty, angle));
                let value = k.constant(ty, angle);
                for (ours, want) in [(value.sin(), angle.sin()), (value.cos(), angle.cos())] {
                    let got = eval::to_float(ty, ours.as_constant().unwrap());
                    assert!((got - want).abs() <= bound, "{angle:e} in {ty}: {got}, not {want}");
                }
            }
        }
    }
}
