//! Judging one element against its interval, and the tally of those that passed.

use super::{Interval, Value};
use crate::{DType, Scalar, element};

/// What a passed [`check`](super::check) saw.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    /// How many elements were compared.
    pub checked: u64,
    /// The largest distance from the reference, the output's rounding included.
    pub max_error: f64,
    /// The largest fraction of its bound that an element used: at most 1.
    pub max_fraction_of_bound: f64,
}

impl Report {
    /// Counts `got`, an element of `dtype`, if it is within the bound of `value`. Otherwise it returns what was wanted,
    /// and the bound.
    pub(super) fn count(&mut self, dtype: DType, got: Scalar, value: Value) -> Result<(), (Scalar, f64)> {
        let stored = |value| element::round(dtype, value);
        self.checked += 1;
        let interval = match value {
            Value::Exact(integer) => {
                let want = stored(Scalar::Integer(integer));
                return if got == want { Ok(()) } else { Err((want, 0.0)) };
            }
            Value::Within(interval) => interval,
        };
        let Interval { want, low, high } = interval;
        let got = got.to_f64();
        let [low, high] = [low, high].map(|end| stored(Scalar::Float(end)).to_f64());
        if interval.is_unbounded() || (got.is_nan() && low.is_nan()) {
            return Ok(());
        }
        let bound = (if got < want { low } else { high } - want).abs();
        if !(low..=high).contains(&got) {
            return Err((Scalar::Float(want), bound));
        }
        let error = (got - want).abs();
        if error.is_finite() && error > 0.0 {
            self.max_error = self.max_error.max(error);
            self.max_fraction_of_bound = self.max_fraction_of_bound.max(error / bound);
        }
        Ok(())
    }
}
