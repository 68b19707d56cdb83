//! Division by numbers that are known only at launch.

use warploom_kernel::{Builder, Type, Value};

/// A divisor that is not a constant. Dividends are below 2^31.
#[derive(Clone, Copy)]
pub(crate) struct Divisor<'k> {
    pub value: Value<'k>,
    /// The multiplier and the shift by which it is applied, if the host knows it.
    reciprocal: Option<[Value<'k>; 2]>,
}

impl<'k> Divisor<'k> {
    /// The kernel argument `name`, which has that `value`.
    pub(crate) fn new(k: &'k Builder, name: &str, value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        let multiplier = (1_u64 << shift).div_ceil(value.into()) as u32;
        let value = k.argument(value).named(name);
        let part = |number, part| k.argument(number).named(format!("{}_{part}", value.name()));
        Self { value, reciprocal: Some([part(multiplier, "multiplier"), part(shift, "shift")]) }
    }

    /// A `value` that only the device knows, and that takes some twenty instructions to divide by.
    pub(super) fn of(value: Value<'k>) -> Self {
        Self { value, reciprocal: None }
    }

    /// The quotient and the remainder of `dividend`.
    pub(crate) fn divide(self, dividend: Value<'k>) -> (Value<'k>, Value<'k>) {
        let quotient = match self.reciprocal {
            Some([multiplier, shift]) => {
                ((dividend.to(Type::U64) * multiplier.to(Type::U64)) >> shift).to(Type::U32)
            }
            None => dividend / self.value,
        };
        (quotient, dividend - quotient * self.value)
    }

    /// `other` where `condition` holds, and otherwise this divisor.
    pub(super) fn or_if(self, condition: Value<'k>, other: Self) -> Self {
        let value = condition.select(other.value, self.value);
        let either = |(own, other): ([Value<'k>; 2], [Value<'k>; 2])| {
            [0, 1].map(|at| condition.select(other[at], own[at]))
        };
        Self { value, reciprocal: self.reciprocal.zip(other.reciprocal).map(either) }
    }
}

/// Splits a flat index into one for each axis of a batch, and one within a matrix.
pub(crate) struct BatchIndex<'k>(Vec<Divisor<'k>>);

impl<'k> BatchIndex<'k> {
    /// For `per_matrix` indices in each matrix of `batch`.
    pub(crate) fn new(k: &'k Builder, batch: &[u64], per_matrix: u32) -> Self {
        let inner = batch.iter().skip(1).map(|&size| size as u32).chain([per_matrix]);
        Self(inner.take(batch.len()).map(|size| Divisor::new(k, "batch_divisor", size)).collect())
    }

    /// The batch's indices, outermost first, and what is left of `index` within the matrix.
    pub(crate) fn split(&self, index: Value<'k>) -> (Vec<Value<'k>>, Value<'k>) {
        let (mut rest, mut digits) = (index, Vec::new());
        for divisor in self.0.iter().rev() {
            let (quotient, digit) = divisor.divide(rest);
            digits.push(digit);
            rest = quotient;
        }
        digits.push(rest);
        let within = digits.remove(0);
        digits.reverse();
        (digits, within)
    }
}
