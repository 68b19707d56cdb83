//! Products over other operations than plus and times.

use warploom_kernel::{Builder, Type, Value};

/// The step that folds one element of A and one of B into an accumulator. Every value has the accumulators' type.
///
/// A step may only compute. One that touches memory, synchronises or takes an argument is refused.
pub trait Accumulate {
    /// The accumulator before the first term.
    fn identity<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k>;

    /// What stands for both elements past the end of K. A step on two of them must leave any accumulator as it is, as
    /// the identity does in a semiring.
    fn padding<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k> {
        self.identity(k, ty)
    }

    /// The accumulator `sum` with one more term, from the elements `a` and `b`.
    fn step<'k>(&self, sum: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k>;
}

/// A caller's step, kept to arithmetic. Safe code gives it, so it must not reach memory.
pub(crate) struct Confined<'a>(pub &'a dyn Accumulate);

impl Accumulate for Confined<'_> {
    fn identity<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k> {
        k.computed_by(ty, || self.0.identity(k, ty))
    }

    fn padding<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k> {
        k.computed_by(ty, || self.0.padding(k, ty))
    }

    fn step<'k>(&self, sum: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        sum.builder().computed_by(sum.ty(), || self.0.step(sum, a, b))
    }
}

/// `min(sum, a + b)`, which extends shortest paths. Infinity stands for no path, and among integers the largest.
#[derive(Clone, Copy, Debug, Default)]
pub struct MinPlus;

impl Accumulate for MinPlus {
    fn identity<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k> {
        match ty {
            Type::I32 => k.constant(ty, i32::MAX),
            Type::U32 => k.constant(ty, u32::MAX),
            _ => k.constant(ty, f64::INFINITY),
        }
    }

    fn step<'k>(&self, sum: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        let (ty, none) = (sum.ty(), self.identity(sum.builder(), sum.ty()));
        if ty.is_float() {
            return sum.min(a + b);
        }
        // Lengths saturate, and no path stays none beside a negative edge.
        let length = (a.to(Type::I64) + b.to(Type::I64)).min(none.to(Type::I64)).max(i32::MIN).to(ty);
        (a.eq(none) | b.eq(none)).select(sum, sum.min(length))
    }
}
