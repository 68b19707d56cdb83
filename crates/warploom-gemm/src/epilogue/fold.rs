//! How a thread joins the numbers of a reduction.

use warploom_core::Fold;
use warploom_kernel::{Builder, Type, Value};

use super::functions::binary;

/// A number of a reduction, and a factor of it that the addition can take along.
pub(crate) type Term<'k> = (Value<'k>, Option<Value<'k>>);

/// The result of reducing no numbers of type `ty`.
pub(crate) fn identity(k: &Builder, how: Fold, ty: Type) -> Value<'_> {
    match how {
        Fold::Max | Fold::LogSumExp if ty.is_float() => k.constant(ty, f64::NEG_INFINITY),
        Fold::Max if ty.is_signed() => k.constant(ty, -1_i64 << (ty.bits() - 1)),
        Fold::Min if ty.is_float() => k.constant(ty, f64::INFINITY),
        Fold::Min => k.constant(ty, u64::MAX >> (64 - ty.bits() + u32::from(ty.is_signed()))),
        _ => k.constant(ty, 0),
    }
}

/// Combines `x` and `y`, two numbers or partial results of a reduction. It does not matter which is which.
pub(crate) fn fold<'k>(how: Fold, x: Value<'k>, y: Value<'k>) -> Value<'k> {
    how.function().map(|function| binary(function, x, y)).unwrap_or_else(|| {
        // Two equal infinities have no difference.
        let gap = x.ne(y).select(-(x - y).abs(), 0.0);
        x.max(y) + (gap.exp() + 1.0).ln()
    })
}

/// A thread's numbers of one reduction so far.
#[derive(Clone, Copy)]
pub(crate) struct Total<'k> {
    how: Fold,
    /// The result of the numbers so far, if there are any. For logsumexp it is the sum of `exp(x - shift)`.
    value: Option<Value<'k>>,
    /// For logsumexp, the largest number so far. It is kept finite, so that no infinity is subtracted from itself.
    shift: Option<Value<'k>>,
}

impl<'k> Total<'k> {
    pub(crate) fn new(how: Fold) -> Self {
        Self { how, value: None, shift: None }
    }

    /// Takes in the terms of those `runs` whose flags hold, in order. How terms are cut into runs changes no bit.
    pub(crate) fn add(&mut self, runs: &[(Value<'k>, Vec<Term<'k>>)]) {
        let (how, first) = (self.how, runs[0].1[0].0);
        let (k, ty) = (first.builder(), first.ty());
        let chain =
            |start: Option<Value<'k>>, none, step: &dyn Fn(Option<Value<'k>>, Term<'k>) -> Value<'k>| {
                runs.iter().fold(start, |before, (counts, terms)| {
                    let after = terms.iter().fold(before, |total, &term| Some(step(total, term)))?;
                    Some(counts.select(after, before.unwrap_or(none)))
                })
            };
        if how != Fold::LogSumExp {
            self.value =
                chain(self.value, identity(k, how, ty), &|total, (x, factor)| match (total, factor) {
                    (Some(total), Some(factor)) => x.mul_add(factor, total),
                    (Some(total), None) => fold(how, total, x),
                    (None, _) => factor.map_or(x, |factor| x * factor),
                });
            return;
        }
        let largest = if ty == Type::F64 { f64::MAX } else { f32::MAX.into() };
        let least = self.shift.unwrap_or(k.constant(ty, -largest));
        let shift = chain(Some(least), least, &|top, (x, _)| x.max(top.unwrap_or(least)))
            .unwrap_or(least)
            .min(largest);
        let earlier = self.value.map(|sum| sum * (least - shift).exp());
        let add = |sum: Option<Value<'k>>, (x, _): Term<'k>| {
            sum.into_iter().fold((x - shift).exp(), |x, sum| sum + x)
        };
        (self.value, self.shift) = (chain(earlier, k.constant(ty, 0), &add), Some(shift));
    }

    /// The partial result of its numbers, of which there is at least one run.
    pub(crate) fn result(self) -> Value<'k> {
        let value = self.value.expect("a total has taken in some terms");
        self.shift.map_or(value, |shift| shift + value.ln())
    }
}
