//! The names that the text form knows.

use std::ops::RangeInclusive;

use super::{Expr, Operation, Term};
use crate::{Activation, DType, Per};

/// The names that stand for a value, and the keywords.
pub(super) const WORDS: [&str; 10] =
    ["acc", "gate", "up", "row", "column", "batch", "inf", "and", "or", "not"];

pub(super) fn value(name: &str) -> Option<Expr> {
    Some(match name {
        "acc" => Expr::acc(),
        "gate" => Expr::acc().gate(),
        "up" => Expr::acc().up(),
        "row" => Expr::row(),
        "column" => Expr::column(),
        "batch" => Expr::batch(),
        "inf" => f64::INFINITY.into(),
        _ => return None,
    })
}

/// How an epilogue spells the function that NumPy or PyTorch calls `name`, if it has one.
pub(super) fn equivalent(name: &str) -> Option<String> {
    let ours = match name {
        "maximum" | "fmax" => "max(x, y)",
        "minimum" | "fmin" => "min(x, y)",
        "power" => "pow(x, y)",
        "square" => "x ** 2",
        _ => {
            let cast = name.parse().map(|dtype: DType| dtype.to_string());
            let known = cast.or_else(|_| name.parse().map(|it: Activation| it.to_string().replace('-', "_")));
            return known.ok().map(|name| name + "(x)");
        }
    };
    Some(ours.into())
}

/// Reduces an expression to one number per row, column, matrix or head.
type Reducer = fn(Expr, Per) -> Expr;

#[derive(Clone, Copy)]
pub(super) enum Function {
    One(fn(Expr) -> Expr),
    Two(fn(Expr, Expr) -> Expr),
    Three(fn(Expr, Expr, Expr) -> Expr),
    Activate(Activation),
    Slope(Activation),
    Cast(DType),
    Reduce(Reducer, Per),
    ReduceHeads(Reducer),
    Partner,
    SumOfRow,
    Scatter,
}

impl Function {
    /// Every function, with its name.
    pub(super) fn all() -> impl Iterator<Item = (String, Self)> {
        use Function::*;
        let plain = [
            ("abs", One(Expr::abs)),
            ("exp", One(Expr::exp)),
            ("log", One(Expr::log)),
            ("sqrt", One(Expr::sqrt)),
            ("rsqrt", One(Expr::rsqrt)),
            ("erf", One(Expr::erf)),
            ("sin", One(Expr::sin)),
            ("cos", One(Expr::cos)),
            ("pow", Two(Expr::pow)),
            ("gate", One(Expr::gate)),
            ("up", One(Expr::up)),
            ("min", Two(Expr::min)),
            ("max", Two(Expr::max)),
            ("clamp", Three(Expr::clamp)),
            ("where", Three(Expr::select)),
            ("partner", Partner),
            ("sum", SumOfRow),
            ("scatter", Scatter),
        ];
        let spelled = |activation: Activation| activation.to_string().replace('-', "_");
        let activations = Activation::with_gated().map(move |it| (spelled(it), Activate(it)));
        let slopes = Activation::UNGATED.iter().map(move |&it| (spelled(it) + "_slope", Slope(it)));
        let casts = DType::ALL.iter().map(|&dtype| (dtype.to_string(), Cast(dtype)));
        let reducers: [(_, Reducer); 5] = [
            ("sum", Expr::sum),
            ("min", Expr::smallest),
            ("max", Expr::largest),
            ("absmax", Expr::absmax),
            ("logsumexp", Expr::logsumexp),
        ];
        let reductions = reducers.into_iter().flat_map(|(name, reducer)| {
            [
                ("row", Reduce(reducer, Per::Row)),
                ("column", Reduce(reducer, Per::Column)),
                ("total", Reduce(reducer, Per::Matrix)),
                ("head", ReduceHeads(reducer)),
            ]
            .map(|(per, function)| (format!("{per}_{name}"), function))
        });
        let plain = plain.into_iter().map(|(name, function)| (name.to_owned(), function));
        plain.chain(activations).chain(slopes).chain(casts).chain(reductions)
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::all().find(|(known, _)| known == name).map(|(_, function)| function)
    }

    /// How many arguments it takes.
    pub(super) fn arity(self) -> RangeInclusive<usize> {
        match self {
            Self::Two(_) | Self::ReduceHeads(_) | Self::Partner => 2..=2,
            Self::Three(_) => 3..=3,
            Self::Scatter => 2..=3,
            _ => 1..=1,
        }
    }

    /// What it asks of its arguments beside their number, as words that follow its name.
    pub(super) fn requirement(self) -> &'static str {
        match self {
            Self::SumOfRow => {
                " takes one row of an operand, as in sum(squares[row]); row_sum reduces the product's own"
            }
            _ => "'s second argument counts columns, and is a constant such as 64",
        }
    }

    /// Applies it to `arguments`, of which one that is left out is 1. Gives `None` if they do not meet its
    /// [requirement](Self::requirement).
    pub(super) fn call(self, arguments: Vec<Expr>) -> Option<Expr> {
        let mut arguments = arguments.into_iter();
        let mut next = || arguments.next().unwrap_or_else(|| 1.into());
        let columns = |count: Expr| match count.terms[..] {
            [Term { operation: Operation::Integer(count @ 1..), .. }] => u32::try_from(count).ok(),
            _ => None,
        };
        Some(match self {
            Self::One(function) => function(next()),
            Self::Two(function) => function(next(), next()),
            Self::Three(function) => function(next(), next(), next()),
            Self::Activate(activation) => next().activate(activation),
            Self::Slope(activation) => next().slope(activation),
            Self::Cast(dtype) => next().cast(dtype),
            Self::Reduce(function, per) => function(next(), per),
            Self::ReduceHeads(function) => function(next(), Per::Head(columns(next())?)),
            Self::Partner => next().partner(columns(next())?),
            Self::SumOfRow => {
                let mut row = next();
                let Term { operation, inputs: [_, None, _] } = row.terms.last_mut()? else { return None };
                let Operation::Element(name) = operation else { return None };
                *operation = Operation::RowSum(std::mem::take(name));
                row
            }
            Self::Scatter => next().scatter(next(), next()),
        })
    }
}
