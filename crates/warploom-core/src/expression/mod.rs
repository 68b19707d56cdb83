//! Epilogues as users write them: built with operators or parsed from text, and compiled to a graph.

mod compile;
mod functions;
mod lex;
mod operators;
mod parse;
pub mod random;
mod results;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use crate::{Activation, Binary, DType, Fold, Per, Position, Reduction, Unary};
pub use compile::{Binding, Compiled, Read};
pub use results::Output;

/// The most distinct names, numbers and operations in an expression.
const MAX_TERMS: usize = 256;
/// The largest exponent that is multiplied out.
const MAX_EXPONENT: i64 = 8;

/// What a product does with each of its sums, fused into its kernel. `docs/epilogues.md` is the reference.
///
/// Build one with operators and methods, or parse it from text; the two spell the same expressions. An
/// expression has at most 256 distinct names, numbers and operations, and a product refuses a larger one.
///
/// ```
/// # use warploom_core::{Per, expression::Expr};
/// let biased = Expr::acc() + Expr::named("bias");
/// let with_norms = biased.clone().also((&biased * &biased).sum(Per::Row));
/// assert_eq!("h = acc + bias; h, row_sum(h * h)".parse(), Ok(with_norms));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Expr {
    /// Distinct, each after its inputs, and the whole expression last. Empty once there are too many.
    terms: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Term {
    operation: Operation,
    /// The indices of earlier terms, as many as the operation takes.
    inputs: [Option<u8>; 3],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Acc,
    Position(Position),
    Name(Cow<'static, str>),
    /// Of the named tensor, by one index or two.
    Element(Cow<'static, str>),
    /// Of one row of the named tensor.
    RowSum(Cow<'static, str>),
    Partner(u32),
    Integer(i64),
    Float(u64),
    Unary(Unary),
    Binary(Binary),
    Select,
    Activate(Activation),
    Slope(Activation),
    Cast(DType),
    Half(Half),
    Reduce(Reduction),
    Scatter,
    /// Some results, and more after them.
    Also,
}

/// One of the two sets of columns of a gated product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    /// The columns that the activation is usually applied to.
    Gate,
    /// The columns that are paired with the gate's.
    Up,
}

impl Expr {
    fn leaf(operation: Operation) -> Self {
        Self { terms: vec![Term { operation, inputs: [None; 3] }] }
    }

    /// `operation` of this expression and the others. What they have in common is kept once.
    fn apply<const N: usize>(mut self, operation: Operation, others: [Expr; N]) -> Self {
        let mut inputs = [None; 3];
        let merged = (|| {
            inputs[0] = Some(self.terms.len().checked_sub(1)? as u8);
            for (input, other) in inputs[1..].iter_mut().zip(others) {
                *input = Some(self.merge(other)?);
            }
            self.intern(Term { operation, inputs })
        })();
        if merged.is_none() {
            self.terms.clear();
        }
        self
    }

    /// Takes in the terms of `other`, and gives the index of its last.
    fn merge(&mut self, other: Expr) -> Option<u8> {
        let mut indices = Vec::with_capacity(other.terms.len());
        for Term { operation, inputs } in other.terms {
            let inputs = inputs.map(|input| input.map(|input| indices[usize::from(input)]));
            indices.push(self.intern(Term { operation, inputs })?);
        }
        indices.pop()
    }

    fn intern(&mut self, term: Term) -> Option<u8> {
        let index = self.terms.iter().position(|known| *known == term).unwrap_or_else(|| {
            self.terms.push(term);
            self.terms.len() - 1
        });
        (index < MAX_TERMS).then_some(index as u8)
    }

    /// This expression with `sum` in place of the bare product.
    #[doc(hidden)]
    pub fn of_sum(&self, sum: &Expr) -> Self {
        let (mut result, mut indices) = (Self { terms: Vec::new() }, Vec::new());
        for Term { operation, inputs } in &self.terms {
            let inputs = inputs.map(|input| input.map(|input| indices[usize::from(input)]));
            let index = match operation {
                Operation::Acc => result.merge(sum.clone()),
                _ => result.intern(Term { operation: operation.clone(), inputs }),
            };
            let Some(index) = index else { return Self { terms: Vec::new() } };
            indices.push(index);
        }
        result
    }

    fn unary(self, function: Unary) -> Self {
        self.apply(Operation::Unary(function), [])
    }

    fn binary(self, function: Binary, other: impl Into<Expr>) -> Self {
        self.apply(Operation::Binary(function), [other.into()])
    }

    fn reduce(self, fold: Fold, per: Per) -> Self {
        self.apply(Operation::Reduce(Reduction::new(fold, per)), [])
    }

    /// The bare product.
    pub fn acc() -> Self {
        Self::leaf(Operation::Acc)
    }

    /// The tensor or the scalar that the product is given under this name.
    pub fn named(name: impl Into<Cow<'static, str>>) -> Self {
        Self::leaf(Operation::Name(name.into()))
    }

    /// The element at `index` of the vector that the product is given under `name`, or 0 outside it. The index is made
    /// of coordinates and integers. In text it is `name[index]`.
    pub fn element(name: impl Into<Cow<'static, str>>, index: impl Into<Expr>) -> Self {
        index.into().apply(Operation::Element(name.into()), [])
    }

    /// The element at `row` and `column` of the matrix that the product is given under `name`, or 0 outside it. The
    /// indices are made of coordinates and integers. In text it is `name[row, column]`.
    pub fn matrix_element(
        name: impl Into<Cow<'static, str>>,
        row: impl Into<Expr>,
        column: impl Into<Expr>,
    ) -> Self {
        row.into().apply(Operation::Element(name.into()), [column.into()])
    }

    /// The sum of `row` of the matrix that the product is given under `name`, or 0 if it has no such row. The index is
    /// made of coordinates and integers. In text it is `sum(name[row])`.
    pub fn sum_of_row(name: impl Into<Cow<'static, str>>, row: impl Into<Expr>) -> Self {
        row.into().apply(Operation::RowSum(name.into()), [])
    }

    /// This expression in the column that is `distance` away, within each run of `2 * distance` columns. Such runs must
    /// divide the output's columns.
    pub fn partner(self, distance: u32) -> Self {
        self.apply(Operation::Partner(distance), [])
    }

    /// The element's row in the output.
    pub fn row() -> Self {
        Self::leaf(Operation::Position(Position::Row))
    }

    /// The element's column in the output.
    pub fn column() -> Self {
        Self::leaf(Operation::Position(Position::Column))
    }

    /// The index of the element's matrix in the flattened batch.
    pub fn batch() -> Self {
        Self::leaf(Operation::Position(Position::Batch))
    }

    /// The magnitude.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// `e` to this power.
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    /// The natural logarithm.
    pub fn log(self) -> Self {
        self.unary(Unary::Log)
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The error function.
    pub fn erf(self) -> Self {
        self.unary(Unary::Erf)
    }

    /// One over the square root.
    pub fn rsqrt(self) -> Self {
        1_i64 / self.sqrt()
    }

    /// The sine of an angle in radians.
    pub fn sin(self) -> Self {
        self.unary(Unary::Sin)
    }

    /// The cosine of an angle in radians.
    pub fn cos(self) -> Self {
        self.unary(Unary::Cos)
    }

    /// This to the power of `exponent`. An integer constant from 1 to 8 is multiplied out, which keeps integers exact.
    pub fn pow(self, exponent: impl Into<Expr>) -> Self {
        let exponent = exponent.into();
        match exponent.terms[..] {
            [Term { operation: Operation::Integer(count @ 1..=MAX_EXPONENT), .. }] => {
                (1..count).fold(self.clone(), |power, _| power * &self)
            }
            _ => self.binary(Binary::Power, exponent),
        }
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Self {
        self.activate(Activation::Tanh)
    }

    /// `activation` of this expression.
    pub fn activate(self, activation: Activation) -> Self {
        match activation {
            Activation::Swiglu => self.clone().gate().activate(Activation::Silu) * self.up(),
            Activation::Geglu => self.clone().gate().activate(Activation::Gelu) * self.up(),
            _ => self.apply(Operation::Activate(activation), []),
        }
    }

    /// The derivative of `activation` here. A product refuses that of a gated one, which has two arguments.
    pub fn slope(self, activation: Activation) -> Self {
        match activation {
            // As in PyTorch, a gradient passes a NaN.
            Activation::Relu => self.le(0).select(0, 1),
            Activation::Tanh => (self * 2.0).slope(Activation::Sigmoid) * 4.0,
            _ => self.apply(Operation::Slope(activation), []),
        }
    }

    /// The smaller of this and `other`, or NaN if either is.
    pub fn min(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The larger of this and `other`, or NaN if either is.
    pub fn max(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// `self.max(low).min(high)`.
    pub fn clamp(self, low: impl Into<Expr>, high: impl Into<Expr>) -> Self {
        self.max(low).min(high)
    }

    /// The quotient of two integers, rounded down as `%` has it, or 0 if `divisor` is 0.
    pub fn floor_div(self, divisor: impl Into<Expr>) -> Self {
        self.binary(Binary::FloorDivide, divisor)
    }

    /// 1 where `self < other`, else 0.
    pub fn lt(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::Less, other)
    }

    /// 1 where `self <= other`, else 0.
    pub fn le(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::LessOrEqual, other)
    }

    /// 1 where `self > other`, else 0.
    pub fn gt(self, other: impl Into<Expr>) -> Self {
        other.into().lt(self)
    }

    /// 1 where `self >= other`, else 0.
    pub fn ge(self, other: impl Into<Expr>) -> Self {
        other.into().le(self)
    }

    /// 1 where `self == other`, else 0.
    pub fn equals(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::Equal, other)
    }

    /// 1 where `self != other`, else 0.
    pub fn differs(self, other: impl Into<Expr>) -> Self {
        self.binary(Binary::NotEqual, other)
    }

    /// 1 where neither is zero, else 0.
    pub fn and(self, other: impl Into<Expr>) -> Self {
        self.select(other.into().differs(0), 0)
    }

    /// 0 where both are zero, else 1.
    pub fn or(self, other: impl Into<Expr>) -> Self {
        self.select(1, other.into().differs(0))
    }

    /// `then` where this is not zero, else `otherwise`. In text it is `where`.
    pub fn select(self, then: impl Into<Expr>, otherwise: impl Into<Expr>) -> Self {
        self.apply(Operation::Select, [then.into(), otherwise.into()])
    }

    /// Rounds to `dtype`, which is neither i64 nor TF32. Around a whole result, it sets that output's type.
    pub fn cast(self, dtype: DType) -> Self {
        self.apply(Operation::Cast(dtype), [])
    }

    /// This expression in the gate's columns. Using it makes the product gated, which halves its columns.
    pub fn gate(self) -> Self {
        self.apply(Operation::Half(Half::Gate), [])
    }

    /// This expression in the columns that are paired with the gate's.
    pub fn up(self) -> Self {
        self.apply(Operation::Half(Half::Up), [])
    }

    /// An epilogue with this one's results, and then `other` as a further output.
    pub fn also(self, other: impl Into<Expr>) -> Self {
        self.apply(Operation::Also, [other.into()])
    }

    /// The sum of this expression `per` row, column, matrix or head. A reduction is a whole result.
    pub fn sum(self, per: Per) -> Self {
        self.reduce(Fold::Sum, per)
    }

    /// The minimum of this expression `per` row, column, matrix or head. A reduction is a whole result.
    pub fn smallest(self, per: Per) -> Self {
        self.reduce(Fold::Min, per)
    }

    /// The maximum of this expression `per` row, column, matrix or head. A reduction is a whole result.
    pub fn largest(self, per: Per) -> Self {
        self.reduce(Fold::Max, per)
    }

    /// The largest magnitude of this expression `per` row, column, matrix or head. A reduction is a whole result.
    pub fn absmax(self, per: Per) -> Self {
        self.abs().reduce(Fold::AbsMax, per)
    }

    /// `log(sum(exp(self)))`, `per` row, column, matrix or head. No finite value makes it overflow. A reduction is a
    /// whole result.
    pub fn logsumexp(self, per: Per) -> Self {
        self.reduce(Fold::LogSumExp, per)
    }

    /// Stores this result `offset` elements into a contiguous output, where `valid` is not zero and the
    /// output reaches that far. Both are integers, and no two stored elements may have the same offset.
    pub fn scatter(self, offset: impl Into<Expr>, valid: impl Into<Expr>) -> Self {
        self.apply(Operation::Scatter, [offset.into(), valid.into()])
    }
}

/// `; did you mean ..?` if one of the candidates is close to `name`.
fn suggestion<S: AsRef<str>>(name: &str, candidates: impl IntoIterator<Item = S>) -> Option<String> {
    let distance = |other: &S| strsim::osa_distance(&name.to_lowercase(), &other.as_ref().to_lowercase());
    let nearest = candidates.into_iter().min_by_key(distance)?;
    (distance(&nearest) <= name.chars().count().div_ceil(3))
        .then(|| format!("; did you mean {:?}?", nearest.as_ref()))
}
