//! Values with the range that a back end's version of them may take.

use crate::DType;

/// The reference's value and the ends of what is legal. If `want` is NaN so are the ends, unless unbounded.
#[derive(Clone, Copy, Debug)]
pub(super) struct Interval {
    pub want: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub(super) fn exact(want: f64) -> Self {
        Self { want, low: want, high: want }
    }

    /// For a result that depends on the order of overflows: anything passes, NaN too.
    pub(super) fn unbounded(want: f64) -> Self {
        Self { want, low: f64::NEG_INFINITY, high: f64::INFINITY }
    }

    pub(super) fn is_unbounded(self) -> bool {
        self.low == f64::NEG_INFINITY && self.high == f64::INFINITY
    }

    /// The smallest interval around `want` and the candidates for its extremes.
    pub(super) fn spanning<const N: usize>(want: f64, extremes: [f64; N]) -> Self {
        if extremes.iter().any(|extreme| extreme.is_nan() != want.is_nan()) {
            return Self::unbounded(want);
        }
        let [low, high] = [f64::min, f64::max].map(|pick| extremes.into_iter().fold(want, pick));
        Self { want, low, high }
    }

    /// The range of a function that is monotonic in each argument while the other is fixed.
    pub(super) fn combine(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Self {
        let want = function(self.want, other.want);
        if self.is_unbounded() || other.is_unbounded() {
            return Self::unbounded(want);
        }
        let corners =
            [(self.low, other.low), (self.low, other.high), (self.high, other.low), (self.high, other.high)];
        Self::spanning(want, corners.map(|(x, y)| function(x, y)))
    }

    /// The range of a monotonic function.
    pub(super) fn map(self, function: impl Fn(f64) -> f64) -> Self {
        self.combine(Self::exact(0.0), |x, _| function(x))
    }

    pub(super) fn holds_zero(self) -> bool {
        self.low <= 0.0 && 0.0 <= self.high
    }

    /// Allows a magnitude below `tiny` to become zero.
    pub(super) fn flushed(self, tiny: f64) -> Self {
        let flush = |end: f64| if end.abs() < tiny { 0.0 } else { end };
        Self { low: self.low.min(flush(self.low)), high: self.high.max(flush(self.high)), ..self }
    }

    /// Allows a further relative error.
    pub(super) fn scale(self, error: f64) -> Self {
        let Self { want, low, high } = self;
        Self { want, low: low * (1.0 - error.copysign(low)), high: high * (1.0 + error.copysign(high)) }
    }

    /// Allows a further absolute error. Infinities and NaN are exact.
    pub(super) fn widen(self, error: f64) -> Self {
        if self.want.is_finite() {
            Self { low: self.low - error, high: self.high + error, ..self }
        } else {
            self
        }
    }

    /// Allows a rounding to f32 or f64 without demanding it, as a fused multiply-add skips one.
    pub(super) fn rounded(self, dtype: DType) -> Self {
        let Self { want, low, high } = self;
        match dtype {
            // The reference has itself rounded, and the unrounded value lies within one step of that.
            DType::F64 if want.is_finite() => Self { want, low: low.next_down(), high: high.next_up() },
            DType::F64 => self,
            _ => Self { want, low: low.min((low as f32).into()), high: high.max((high as f32).into()) },
        }
    }
}
