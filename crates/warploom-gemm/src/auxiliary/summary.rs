//! What must be known of a row of f32 to scale it for planes, and to write its [record](RowRecord).

use warploom_kernel::{Type, Value};

use crate::problem::RowRecord;

/// Below this, after scaling, the planes no longer hold 23 bits of an element. They lose up to 2^-36 of it, which
/// meets at most 2^15, so each such element needs `FLOOR_OF_TINY` in `Σ|a||b|` for its loss to stay within 2^-23.
const TINY: f64 = 1.0 / 8192.0;
const FLOOR_OF_TINY: f64 = 4.0;

/// A row with fewer non-zeros is always repaired, so that identities and permutations stay exact.
const SPARSE: u32 = 32;

/// The bits of an f32 that the high plane does not hold, and the one above them, which marks a number with a fraction.
const WIDE: u32 = 0x1FFF;
const FRACTION: u32 = WIDE + 1;

type Fold = for<'k> fn(Value<'k>, Value<'k>) -> Value<'k>;
const MAX: Fold = |a, b| a.max(b);
const SUM: Fold = |a, b| a + b;
const UNION: Fold = |a, b| a | b;

/// Four words about some elements of one row, which are all zero for none: the bits of the largest magnitude, the
/// negated bits of the smallest that is not zero, the count of non-zeros, and their [`WIDE`] and [`FRACTION`] bits.
///
/// As integers, the bits of magnitudes are in order, with infinity and NaN above all.
#[derive(Clone, Copy)]
pub(super) struct Summary<'k>(pub [Value<'k>; 4]);

impl<'k> Summary<'k> {
    /// How each word of two summaries is merged, and each of two [tallies](Self::tally).
    pub(super) const FOLDS: [Fold; 4] = [MAX, MAX, SUM, UNION];
    pub(super) const TALLY_FOLDS: [Fold; 3] = [SUM, SUM, UNION];

    /// The summary of the one element `x`.
    pub(super) fn of(x: Value<'k>) -> Self {
        let bits = x.abs().bitcast(Type::U32);
        Self([bits, -bits, bits.min(1), (bits & WIDE) | ((!is_whole(x)).to(Type::U32) * FRACTION)])
    }

    pub(super) fn merge(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| Self::FOLDS[word](self.0[word], other.0[word])))
    }

    pub(super) fn largest(&self) -> Value<'k> {
        self.0[0]
    }

    /// The power of two that brings a row's `largest` magnitude, given as its bits, into [2^14, 2^15).
    pub(super) fn scale(largest: Value<'k>) -> Value<'k> {
        ((shift(largest) + 127) << 23).bitcast(Type::F32)
    }

    /// These elements' non-zeros, a bound on how many are tiny beside their row's `largest`, and their kinds.
    pub(super) fn tally(&self, largest: Value<'k>) -> [Value<'k>; 3] {
        let [_, smallest, non_zeros, kinds] = self.0;
        let has_tiny = ((-smallest).bitcast(Type::F32) * Self::scale(largest)).lt(TINY);
        [non_zeros, has_tiny.select(non_zeros, 0), kinds]
    }

    /// The record of a row on `side`, from its `largest` magnitude and the tally of all its elements.
    ///
    /// No element meets the floor of a sparse row, nor that of one with an infinity or a NaN. A row of zeros is exact
    /// with any finite row.
    pub(super) fn record(
        largest: Value<'k>,
        [non_zeros, tiny, kinds]: [Value<'k>; 3],
        side: usize,
    ) -> RowRecord<'k> {
        let k = largest.builder();
        let number = |number: f64| k.constant(Type::F32, number);
        let floor = non_zeros
            .lt(SPARSE)
            .select(number(RowRecord::UNREACHABLE_FLOOR), tiny.to(Type::F32) * FLOOR_OF_TINY);
        let floor = non_zeros.eq(0).select(number(RowRecord::FLOOR_OF_ZEROS), floor);
        let floor = (largest >> 23).eq(255).select(number(f64::INFINITY), floor);
        let whole = (kinds & WIDE | tiny).ne(0).select(k.constant(Type::U32, 3), 1 << side);
        RowRecord::new(shift(largest), floor, (kinds & FRACTION).eq(0).select(whole, 0))
    }
}

/// The exponent of [`Summary::scale`].
fn shift(largest: Value<'_>) -> Value<'_> {
    (-(largest >> 23).to(Type::I32) + 141).min(126)
}

fn is_whole(x: Value<'_>) -> Value<'_> {
    // From here on an f32 has no fraction, so adding this rounds a smaller magnitude to a whole number.
    const WHOLE: f64 = (1 << 23) as f64;
    x.abs().ge(WHOLE) | (x.abs() + WHOLE - WHOLE).eq(x.abs())
}
