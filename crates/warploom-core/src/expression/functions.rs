//! The names that the text form knows.

use std::ops::RangeInclusive;

use super::Expr;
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

/// How to write what other languages have a function for.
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

#[derive(Clone, Copy)]
pub(super) enum Function {
    One(fn(Expr) -> Expr),
    Two(fn(Expr, Expr) -> Expr),
    Three(fn(Expr, Expr, Expr) -> Expr),
    Activate(Activation),
    Cast(DType),
    Reduce(fn(Expr, Per) -> Expr, Per),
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
            ("scatter", Scatter),
        ];
        let activations = Activation::with_gated().map(|it| (it.to_string().replace('-', "_"), Activate(it)));
        let casts = DType::ALL.iter().map(|&dtype| (dtype.to_string(), Cast(dtype)));
        let reductions =
            [("row", Per::Row), ("column", Per::Column), ("total", Per::Matrix)].map(|(name, per)| {
                [
                    ("sum", Reduce(Expr::sum, per)),
                    ("min", Reduce(Expr::smallest, per)),
                    ("max", Reduce(Expr::largest, per)),
                    ("absmax", Reduce(Expr::absmax, per)),
                ]
                .map(|(fold, function)| (format!("{name}_{fold}"), function))
            });
        let plain = plain.into_iter().map(|(name, function)| (name.to_owned(), function));
        plain.chain(activations).chain(casts).chain(reductions.into_iter().flatten())
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::all().find(|(known, _)| known == name).map(|(_, function)| function)
    }

    /// How many arguments it takes.
    pub(super) fn arity(self) -> RangeInclusive<usize> {
        match self {
            Self::Two(_) => 2..=2,
            Self::Three(_) => 3..=3,
            Self::Scatter => 2..=3,
            _ => 1..=1,
        }
    }

    /// Applies it. An argument that is left out is 1.
    pub(super) fn call(self, arguments: Vec<Expr>) -> Expr {
        let mut arguments = arguments.into_iter();
        let mut next = || arguments.next().unwrap_or_else(|| 1.into());
        match self {
            Self::One(function) => function(next()),
            Self::Two(function) => function(next(), next()),
            Self::Three(function) => function(next(), next(), next()),
            Self::Activate(activation) => next().activate(activation),
            Self::Cast(dtype) => next().cast(dtype),
            Self::Reduce(function, per) => function(next(), per),
            Self::Scatter => next().scatter(next(), next()),
        }
    }
}
