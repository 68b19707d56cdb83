//! The search for the scale under which a group of weights has the least squared error.
//!
//! It is written over [`Real`], so the host runs it on vectors and a kernel's builder records it. Both then make the
//! same f32 operations in the same order, and give the same codes.

use std::ops::{Add, Div, Mul, Sub};

use super::{Code, Minifloat, Scales, Values};
use crate::DType;
use crate::element::{Limits, power_of_two};

/// An f32, or several, or one in a kernel.
pub trait Real:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `number`, of the same kind as this one.
    fn constant(self, number: f64) -> Self;

    /// `then` where this is less than `other`, and else `otherwise`.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;

    /// The number whose bits are those of this one that are in `mask`.
    fn masked(self, mask: u32) -> Self;

    /// The integer that this one's bits make, without the lowest `dropped`.
    fn leading_bits(self, dropped: u32) -> Self;

    /// The nearest number from `least` to `most`. A NaN gives `least`.
    fn clamped(self, least: Self, most: Self) -> Self;

    /// The absolute value.
    #[inline(always)]
    fn magnitude(self) -> Self {
        self.masked(0x7FFF_FFFF)
    }

    /// The largest power of two that is no larger in magnitude, or `least` if that is larger.
    #[inline(always)]
    fn binade(self, least: f64) -> Self {
        self.masked(0x7F80_0000).clamped(self.constant(least), self.constant(f32::MAX.into()))
    }

    /// The nearest multiple of `spacing`, a power of two. Ties go to the even one.
    #[inline(always)]
    fn to_multiple(self, spacing: Self) -> Self {
        // The last place of this number is `spacing`, so adding it rounds.
        let shifter = spacing * self.constant(1.5 * power_of_two(23));
        self + shifter - shifter
    }
}

/// The scales that are tried, each as the steps by which it clips a group's largest magnitude. The first is
/// llama.cpp's for Q4_0, and wins ties. Groups of 32 do best near it, and larger ones with some clipping.
pub const STRETCHES: [f32; 16] =
    [0.0, -1.0, -0.8, -0.6, -0.4, -0.2, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0];

/// What a search depends on beside the weights.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    code: Code,
    has_zeros: bool,
    /// The limits of the type to which scales are rounded.
    scales: Limits,
    /// The largest weight that a code may stand for.
    largest: f64,
}

/// A group's quantisation levels: the weights that its codes stand for, under one scale and offset.
#[derive(Clone, Copy)]
pub struct Levels<R> {
    /// The scale.
    pub scale: R,
    /// The minimum, if the format has minimums, and else the zero point.
    pub offset: R,
    code: Code,
    inverse: R,
    /// The least and the largest value that may be used.
    ends: [R; 2],
}

impl Search {
    /// The search for `code`, with zero points if `has_zeros`, under scales of `scale_type`, for a weight of `dtype`.
    pub fn new(code: Code, has_zeros: bool, scale_type: DType, dtype: DType) -> Self {
        let largest = Limits::of(code.weight_type(scale_type)).largest.min(Limits::of(dtype).largest);
        // A quotient in f32 may round up, which must not let a weight overflow.
        let largest = largest.min(f32::MAX.next_down().into());
        Self { code, has_zeros, scales: Limits::of(scale_type), largest }
    }

    /// Those of the [`STRETCHES`] that give different scales.
    pub fn stretches(&self) -> &'static [f32] {
        if self.code.record().scales == Scales::PowersOfTwo { &STRETCHES[..2] } else { &STRETCHES }
    }

    /// The levels to try for `stretch`, on a group whose weights reach `below` under zero and `above` over it. Their
    /// scale is NaN unless both are finite and within the format's range.
    #[inline(always)]
    pub fn trial<R: Real>(&self, [below, above]: [R; 2], stretch: R) -> Levels<R> {
        let number = |number: f64| stretch.constant(number);
        let (zero, one, record) = (number(0.0), number(1.0), self.code.record());
        let (peak, steps) =
            (below.if_less(above, above, below), number(f64::from((1 << self.code.bits()) - 1)));
        let is_centred = !self.has_zeros && !self.code.has_minimums();
        let exact = match record.values {
            Values::Integers(_) if !is_centred => below / (steps + stretch) + above / (steps + stretch),
            Values::Integers(centre) => peak / (number(centre.into()) + stretch),
            Values::Table(table) => peak / (number(-f64::from(table[0])) * (one + stretch * number(0.125))),
            // The MX specification's scale puts the peak in the codes' last binade. Twice that clips nothing.
            Values::Floats(_) if record.scales == Scales::PowersOfTwo => {
                let lifted = peak.if_less(one, number(power_of_two(32)), one);
                let top = number(power_of_two(-self.code.top_exponent()));
                (peak * lifted).binade(0.0) * stretch.if_less(zero, top + top, top) / lifted
            }
            Values::Floats(float) => peak / (number(float.largest.into()) * (one - stretch * number(0.125))),
        };
        let size = zero.if_less(peak, self.rounded(exact), zero);
        // There is one more negative integer than there are positive ones, and it goes to the peak.
        let is_signed = is_centred && !matches!(record.values, Values::Floats(_));
        let scale = if is_signed { below.if_less(above, zero - size, size) } else { size };
        let half = stretch * number(0.5);
        let offset = match () {
            () if self.has_zeros => (below / size - half).clamped(zero, steps).to_multiple(one),
            () if self.code.has_minimums() => {
                let depth = below - size * half;
                zero - zero.if_less(depth, self.rounded(depth), zero)
            }
            () => number(self.code.default_zero().into()),
        };
        let poison = below * zero + above * zero;
        let reach = size.if_less(offset.magnitude(), offset.magnitude(), size);
        self.levels(number(self.scales.largest).if_less(reach, number(f64::NAN), scale + poison), offset)
    }

    /// The positive number `exact` in the scales' type. A subnormal one is rounded up, or most of a group could be
    /// clipped.
    #[inline(always)]
    fn rounded<R: Real>(&self, exact: R) -> R {
        let (Limits { smallest, smallest_normal, .. }, number) = (self.scales, |it: f64| exact.constant(it));
        let raise = number((0.49 * smallest).max(f32::from_bits(1).into()));
        let raised = exact.if_less(number(smallest_normal), exact + raise, exact);
        if smallest == f32::from_bits(1).into() {
            return raised;
        }
        // Rounding takes room above a number and below it.
        let unit = raised.if_less(number(1.0), number(power_of_two(32)), number(power_of_two(-32)));
        let spacing = raised.binade(smallest_normal) * unit * number(self.scales.epsilon());
        let rounded = (raised * unit).to_multiple(spacing) / unit;
        rounded.if_less(number(smallest), number(smallest), rounded)
    }

    /// The levels of a group that has this `scale`, and this minimum or zero point as its `offset`.
    #[inline(always)]
    pub fn levels<R: Real>(&self, scale: R, offset: R) -> Levels<R> {
        let number = |number: f64| scale.constant(number);
        let mut levels =
            Levels { scale, offset, code: self.code, inverse: number(1.0) / scale, ends: [scale; 2] };
        let steps = number(f64::from((1 << self.code.bits()) - 1));
        let [first, last] = match self.code.record().values {
            Values::Integers(_) if self.code.has_minimums() => [number(0.0), steps],
            Values::Integers(_) => [number(0.0) - offset, steps - offset],
            Values::Table(table) => [number(table[0].into()), number(table[15].into())],
            Values::Floats(Minifloat { largest, .. }) => {
                [number(-f64::from(largest)), number(largest.into())]
            }
        };
        let limit = (number(self.largest) / scale.magnitude()).clamped(number(0.0), number(1024.0));
        let (spacing, nearest) = (levels.spacing(limit), limit.to_multiple(levels.spacing(limit)));
        let reach = limit.if_less(nearest, nearest - spacing, nearest);
        levels.ends = [first.clamped(number(0.0) - reach, reach), last.clamped(number(0.0) - reach, reach)];
        levels
    }
}

impl<R: Real> Levels<R> {
    /// The distance between the values around `value`, unless they are a table's.
    #[inline(always)]
    fn spacing(&self, value: R) -> R {
        let Values::Floats(Minifloat { fraction, bias, .. }) = self.code.record().values else {
            return value.constant(1.0);
        };
        value.binade(power_of_two(1 - bias)) * value.constant(power_of_two(-(fraction as i32)))
    }

    /// The value that is nearest to `wanted`, or if `as_code` its code.
    #[inline(always)]
    fn nearest(&self, wanted: R, as_code: bool) -> R {
        let number = |number: f64| wanted.constant(number);
        if let Values::Table(table) = self.code.record().values {
            let result = |index: usize| number(if as_code { index as f64 } else { table[index].into() });
            let mut nearest = result(0);
            for index in 1..table.len() {
                let midpoint = number(f64::from(table[index - 1]).midpoint(table[index].into()));
                nearest = midpoint.if_less(wanted, result(index), nearest);
            }
            return nearest;
        }
        let within = wanted.clamped(self.ends[0], self.ends[1]);
        let value = within.to_multiple(self.spacing(within));
        match self.code.record().values {
            _ if !as_code => value,
            Values::Floats(Minifloat { fraction, bias, .. }) => {
                let (size, zero) = (value.magnitude(), number(0.0));
                let normal = size.leading_bits(23 - fraction) - number(f64::from((127 - bias) << fraction));
                let subnormal = size * number(power_of_two(bias - 1 + fraction as i32));
                size.if_less(number(power_of_two(1 - bias)), subnormal, normal)
                    + value.if_less(zero, number(f64::from(1 << (self.code.bits() - 1))), zero)
            }
            _ if self.code.has_minimums() => value,
            _ => value + self.offset,
        }
    }

    #[inline(always)]
    fn above_minimum(&self, weight: R) -> R {
        if self.code.has_minimums() { weight - self.offset } else { weight }
    }

    /// The square of the distance from `weight` to the nearest level, in units of the scale.
    #[inline(always)]
    pub fn error(&self, weight: R) -> R {
        let wanted = self.above_minimum(weight) * self.inverse;
        let distance = wanted - self.nearest(wanted, false);
        distance * distance
    }

    /// Converts a sum of [`error`](Self::error)s to a unit that all trials of a group share: the square of its largest
    /// magnitude, which is `below` or `above`.
    ///
    /// It is NaN where the scale has no finite inverse, so a trial wins only if it is *less* than the best so far.
    #[inline(always)]
    pub fn cost(&self, errors: R, [below, above]: [R; 2]) -> R {
        let share = self.scale / below.if_less(above, above, below);
        errors * share * share
    }

    /// The code of the level that is nearest to `weight`, as a whole number.
    #[inline(always)]
    pub fn encode(&self, weight: R) -> R {
        let zero = weight.constant(0.0);
        self.nearest(
            zero.if_less(self.scale.magnitude(), self.above_minimum(weight) / self.scale, zero),
            true,
        )
    }
}
