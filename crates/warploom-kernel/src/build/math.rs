//! Functions of floats, built from the few that every target has. Each is within about 1e-6 in f32 and 1e-13 in
//! f64, of the larger of 1 and its result.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::Value;
use crate::ir::Unary;
use crate::{Capability, Type};

/// A polynomial for `-ln(erfc x) / x` from 0 to 6, from its highest power down. It is the minimax fit for the error in
/// `erfc x` itself, which is 6e-17 before rounding.
#[rustfmt::skip]
const ERFC_EXPONENT: [f64; 21] = [
    -1.4386552973644072e-13, 6.078841905015042e-12, -1.197825246932646e-10, 1.4614418772717784e-9,
    -1.234650847442301e-8, 7.633211482659289e-8, -3.541656985582409e-7, 1.2311705422520173e-6,
    -3.057944511298204e-6, 4.39441475368072e-6, 1.9291626485753604e-6, -2.8612841505784122e-5,
    6.383764767430048e-5, 2.617515874609798e-5, -0.0005902267275085894, 0.0016962315777957076,
    -0.00020919908187823474, -0.01912844650268216, 0.10277260326739851, 0.6366197723687751,
    1.1283791670954981,
];

/// How accurate a function must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Nearly as accurate as its type.
    Full,
    /// An f32 may err by 2^-11, where the target is faster so.
    Coarse,
}

impl Value<'_> {
    /// The magnitude of a float.
    #[track_caller]
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The square root.
    #[track_caller]
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// `1 / self`, within a few units in the last place.
    #[track_caller]
    pub fn recip(self) -> Self {
        if self.ty() == Type::F64 {
            self.builder.constant(Type::F64, 1) / self
        } else {
            self.unary(Unary::Reciprocal)
        }
    }

    /// 2 to the power of this f32. A subnormal result may be zero.
    #[doc(hidden)]
    #[track_caller]
    pub fn exp2(self) -> Self {
        self.unary(Unary::Exp2)
    }

    /// `e` to this power.
    #[track_caller]
    pub fn exp(self) -> Self {
        if self.ty() != Type::F64 {
            return (self * LOG2_E).exp2();
        }
        // eˣ = 2ⁿ · eʳ with |r| ≤ ln 2 / 2. The power is applied in two halves, so that it may overflow or underflow.
        const LN_2_TAIL: f64 = 2.319_046_813_846_299_6e-17;
        let x = self.max(-800.0).min(800.0);
        let n = (x * LOG2_E).to(Type::I32);
        let r = n.to(Type::F64).mul_add(-LN_2_TAIL, n.to(Type::F64).mul_add(-LN_2, x));
        let series = r.polynomial((0..=13).rev().map(|power| factorial(power).recip()));
        let power =
            |n: Self| self.builder.constant(Type::U32, 0).join((n + 1023).to(Type::U32) << 20, Type::F64);
        self.eq(self).select(series * power(n >> 1) * power(n - (n >> 1)), self)
    }

    /// The natural logarithm.
    #[track_caller]
    pub fn ln(self) -> Self {
        let ty = self.ty();
        // Subnormal numbers are scaled up first.
        let tiny = self.lt(if ty == Type::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() });
        let (x, scale) = (tiny.select(self * 2_f64.powi(64), self), tiny.to(ty) * 64.0);
        if ty != Type::F64 {
            return (x.unary(Unary::Log2) - scale) * LN_2;
        }
        // x = 2ⁿ · m with m from √½ to √2.
        const HIGH_WORD_OF_ROOT_HALF: u32 = 0x3FE6_A09E;
        let words = x.to_words();
        let n = (words[1] - HIGH_WORD_OF_ROOT_HALF).to(Type::I32) >> 20;
        let m = words[0].join(words[1] - (n.to(Type::U32) << 20), ty);
        let s = (m - 1.0) / (m + 1.0);
        let series = ln_series(s, 11);
        let finite = (n.to(ty) - scale).mul_add(LN_2, series * s);
        let special = self.ne(0.0).select(self.gt(0.0).select(self, f64::NAN), f64::NEG_INFINITY);
        (self.gt(0.0) & self.lt(f64::INFINITY)).select(finite, special)
    }

    /// This number to the power of `exponent`, with the special cases of C's `pow`. Its relative error grows with the
    /// logarithm of the result.
    #[track_caller]
    pub fn pow(self, exponent: Self) -> Self {
        let (k, ty, size) = (self.builder, self.ty(), self.abs());
        let mut logarithm = size.ln();
        if ty != Type::F64 {
            // Near 1 the hardware's logarithm has only an absolute bound, which a large exponent would magnify.
            let s = (size - 1.0) * (size + 1.0).recip();
            logarithm = (size.gt(0.5) & size.lt(2.0)).select(ln_series(s, 7) * s, logarithm);
        }
        let is_one = exponent.eq(0.0) | self.eq(1.0) | (size.eq(1.0) & exponent.eq(exponent));
        let magnitude = is_one.select(k.constant(ty, 1), (exponent * logarithm).exp());
        let is_odd = exponent.is_whole() & !(exponent * 0.5).is_whole();
        let has_sign = self.to_words().last().expect("a float has a word").ge(1_u32 << 31);
        let is_complex = self.lt(0.0) & size.lt(f64::INFINITY) & !exponent.is_whole();
        is_complex.select(k.constant(ty, f64::NAN), (has_sign & is_odd).select(-magnitude, magnitude))
    }

    /// Whether this float is an integer or infinite. It reads bits, since a compiler may undo an added power of two.
    fn is_whole(self) -> Self {
        let (bits, fraction, bias) =
            if self.ty() == Type::F64 { (Type::U64, 52, 1023) } else { (Type::U32, 23, 127) };
        let size = self.abs().bitcast(bits);
        let exponent = (size >> fraction).to(Type::U32).max(bias).min(bias + fraction) - bias;
        let below_point = (size << (bits.bits() - fraction)) << exponent;
        self.eq(0.0) | (self.abs().ge(1.0) & below_point.eq(0))
    }

    /// The hyperbolic tangent.
    #[track_caller]
    pub fn tanh(self, precision: Precision) -> Self {
        if self.is_coarse(precision) {
            return self.unary(Unary::FastTanh);
        }
        // Near zero the closed form cancels, and the series is short.
        let (square, reach) = (self * self, if self.ty() == Type::F64 { 0.01 } else { 0.2 });
        let series = square
            .mul_add(-17.0 / 315.0, 2.0 / 15.0)
            .mul_add(square, -1.0 / 3.0)
            .mul_add(square * self, self);
        self.abs().lt(reach).select(series, ((self * 2.0).exp() + 1.0).recip().mul_add(-2.0, 1.0))
    }

    /// `1 / (1 + exp(-self))`.
    #[track_caller]
    pub fn sigmoid(self, precision: Precision) -> Self {
        if self.is_coarse(precision) {
            return (self * 0.5).tanh(precision).mul_add(0.5, 0.5);
        }
        ((-self).exp() + 1.0).recip()
    }

    /// The error function.
    #[track_caller]
    pub fn erf(self) -> Self {
        let (k, ty) = (self.builder, self.ty());
        let x = self.abs().min(6.0);
        let magnitude = if ty == Type::F64 {
            // Near zero the difference from 1 cancels, and the Taylor series is short.
            let term =
                |n: u32| (-1.0_f64).powi(n as i32) * FRAC_2_SQRT_PI / (factorial(n) * f64::from(2 * n + 1));
            let series = (x * x).polynomial((0..7).rev().map(term)) * x;
            x.lt(0.125).select(series, -(-x * x.polynomial(ERFC_EXPONENT)).exp() + 1.0)
        } else {
            // Abramowitz and Stegun, formula 7.1.26; near zero, where that cancels, the Taylor series.
            let t = x.mul_add(0.327_591_1, 1.0).recip();
            let terms = [-1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
            let tail =
                terms.into_iter().fold(k.constant(ty, 1.061_405_429), |sum, term| sum.mul_add(t, term));
            let series = (x * x).mul_add(0.1, -1.0 / 3.0).mul_add(x * x, 1.0) * (x * FRAC_2_SQRT_PI);
            x.lt(0.125).select(series, (-(tail * t)).mul_add((-(x * x)).exp(), 1.0))
        };
        self.lt(0.0).select(-magnitude, self.gt(0.0).select(magnitude, self))
    }

    /// The polynomial in this float that has these `coefficients`, from that of the highest power down.
    #[track_caller]
    fn polynomial(self, coefficients: impl IntoIterator<Item = f64>) -> Self {
        let constants = coefficients.into_iter().map(|it| self.builder.constant(self.ty(), it));
        constants.reduce(|sum, next| sum.mul_add(self, next)).expect("a polynomial has a coefficient")
    }

    fn is_coarse(self, precision: Precision) -> bool {
        precision == Precision::Coarse
            && self.ty() == Type::F32
            && self.builder.target.has(Capability::FastTanh)
    }
}

fn factorial(n: u32) -> f64 {
    (1..=n).map(f64::from).product()
}

/// `ln(m) / s` for `s = (m - 1) / (m + 1)`, from the first `terms` of the series of `ln m = 2 atanh s`.
#[track_caller]
fn ln_series(s: Value<'_>, terms: u32) -> Value<'_> {
    (s * s).polynomial((0..terms).rev().map(|term| 2.0 / f64::from(2 * term + 1)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::eval;
    use crate::{Builder, Target};

    #[test]
    fn functions_meet_their_stated_accuracy() {
        type Pair = (fn(Value<'_>) -> Value<'_>, fn(f64) -> f64);
        let pairs: [Pair; 5] = [
            (|x| x.erf(), libm::erf),
            (|x| x.exp(), f64::exp),
            (|x| x.ln(), f64::ln),
            (|x| x.tanh(Precision::Full), f64::tanh),
            (|x| x.sigmoid(Precision::Full), |x| 1.0 / (1.0 + (-x).exp())),
        ];
        let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
        let edges =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e-40, 1e-310, 0.0099, 0.199, 1000.0, -1000.0];
        for x in (-300..=300).map(|step| f64::from(step) / 37.0).chain(edges) {
            for (ty, bound) in [(Type::F32, 1e-6), (Type::F64, 1e-13)] {
                let x = eval::to_float(ty, eval::from_float(ty, x));
                for (index, (ours, exact)) in pairs.iter().enumerate() {
                    let (got, want) =
                        (eval::to_float(ty, ours(k.constant(ty, x)).as_constant().unwrap()), exact(x));
                    let close = (got - want).abs() <= bound * want.abs().max(1.0);
                    assert!(
                        close || got == want || got.is_nan() && want.is_nan(),
                        "{index} of {x} in {ty}: {got}"
                    );
                }
            }
        }
    }
}
