//! The flags for a user's own epilogue, for gating and for gathered rows.

use std::num::ParseFloatError;
use std::str::FromStr;

use clap::Args;
use warploom::{DType, Expr, Matmul, Result, TensorView};
use warploom_core::Scalar;

use crate::operand::{Operand, Source};

#[derive(Args, Clone)]
#[command(next_help_heading = "Your own epilogue")]
pub(crate) struct EpilogueFlags {
    /// An expression of acc, the bare product, as in "30 * tanh((acc + bias) / 30)"
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["bias", "add", "alpha", "activation"])]
    epilogue: Option<Expr>,
    /// Names an array or a number for --epilogue
    #[arg(long = "operand", value_name = "NAME=FILE", requires = "epilogue")]
    operands: Vec<Named>,
    /// In a gated product, the weight of up; B is then the gate's alone
    #[arg(long, value_name = "FILE")]
    up: Option<Source>,
    /// In a gated product, B's even columns are the gate, instead of its first half
    #[arg(long, conflicts_with = "up")]
    interleaved: bool,
    /// The indices of the rows of A to multiply
    #[arg(long, value_name = "FILE")]
    rows: Option<Source>,
}

#[derive(Clone)]
struct Named(String, Given);

#[derive(Clone)]
enum Given {
    Number(Scalar),
    Array(Source),
}

/// Reads a number. A whole one stays an integer, since an f64 does not hold every i64.
pub(crate) fn number(text: &str) -> Result<Scalar, ParseFloatError> {
    text.trim().parse().map(Scalar::Integer).or_else(|_| text.trim().parse().map(Scalar::Float))
}

impl FromStr for Named {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write NAME=FILE or NAME=NUMBER")?;
        let given = number(value).map(Given::Number).or_else(|_| value.parse().map(Given::Array))?;
        Ok(Self(name.trim().into(), given))
    }
}

/// What an array is to a product.
pub(crate) enum Role<'f> {
    Named(&'f str),
    Up,
    Rows,
}

impl Role<'_> {
    /// Gives the product that array. `weight` applies `--transpose-b` to an array that is laid out like B.
    pub(crate) fn bind<'a>(
        &self,
        matmul: Matmul<'a>,
        array: TensorView<'a>,
        weight: impl Fn(TensorView<'a>) -> TensorView<'a>,
    ) -> Matmul<'a> {
        match self {
            Self::Named(name) => matmul.operand(name, array),
            Self::Up => matmul.up(weight(array)),
            Self::Rows => matmul.gather_rows(array),
        }
    }
}

impl EpilogueFlags {
    /// Reads the headers of its arrays. `weight` opens the second weight as B is opened.
    pub(crate) fn open(
        &self,
        open: impl Fn(&Source) -> Result<Operand>,
        weight: impl Fn(&Source) -> Result<Operand>,
    ) -> Result<Vec<(Role<'_>, Operand)>> {
        let mut arrays = Vec::new();
        for Named(name, given) in &self.operands {
            if let Given::Array(source) = given {
                arrays.push((Role::Named(name), open(source)?));
            }
        }
        if let Some(up) = &self.up {
            arrays.push((Role::Up, weight(up)?));
        }
        if let Some(rows) = &self.rows {
            arrays.push((Role::Rows, Operand::open(rows, DType::U32, None)?));
        }
        Ok(arrays)
    }

    /// The arrays that the expression may read.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.operands
            .iter()
            .filter_map(|Named(_, given)| if let Given::Array(source) = given { Some(source) } else { None })
    }

    /// The indices of the results that have address maps.
    pub(crate) fn scattered(&self) -> Result<Vec<usize>> {
        self.epilogue.as_ref().map_or(Ok(Vec::new()), Expr::scattered)
    }

    pub(crate) fn is_gated(&self) -> bool {
        self.epilogue.as_ref().is_some_and(Expr::is_gated)
    }

    /// Gives the product everything but the arrays.
    pub(crate) fn apply<'a>(&self, matmul: Matmul<'a>) -> Matmul<'a> {
        let matmul =
            self.epilogue.iter().cloned().fold(matmul.interleaved(self.interleaved), Matmul::epilogue);
        self.operands.iter().fold(matmul, |matmul, Named(name, given)| match *given {
            Given::Number(Scalar::Integer(number)) => matmul.integer(name, number),
            Given::Number(Scalar::Float(number)) => matmul.scalar(name, number),
            Given::Array(_) => matmul,
        })
    }
}
