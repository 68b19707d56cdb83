//! Rust's operators on expressions, and its numbers as expressions.

use std::ops;

use super::{Expr, Operation};
use crate::{Binary, Unary};

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self::leaf(Operation::Integer(value))
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self::leaf(Operation::Float(value.to_bits()))
    }
}

impl From<i32> for Expr {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<f32> for Expr {
    fn from(value: f32) -> Self {
        f64::from(value).into()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),+) => {$(
        operators!(@ $trait $method $function: [T: Into<Expr>] Expr, T);
        operators!(@ $trait $method $function: [T: Into<Expr>] &Expr, T);
        operators!(@ $trait $method $function: [] f64, Expr);
        operators!(@ $trait $method $function: [] f64, &Expr);
        operators!(@ $trait $method $function: [] i64, Expr);
        operators!(@ $trait $method $function: [] i64, &Expr);
    )+};
    (@ $trait:ident $method:ident $function:ident: [$($generics:tt)*] $left:ty, $right:ty) => {
        impl<$($generics)*> ops::$trait<$right> for $left {
            type Output = Expr;

            fn $method(self, other: $right) -> Expr {
                Expr::from(self).binary(Binary::$function, other)
            }
        }
    };
}
operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder);

impl ops::Neg for Expr {
    type Output = Expr;

    fn neg(self) -> Expr {
        match self.terms.last().map(|term| &term.operation) {
            Some(&Operation::Integer(value)) => value.wrapping_neg().into(),
            Some(&Operation::Float(bits)) => (-f64::from_bits(bits)).into(),
            _ => self.unary(Unary::Negate),
        }
    }
}

impl ops::Not for Expr {
    type Output = Expr;

    /// 1 where this is zero, else 0.
    fn not(self) -> Expr {
        self.equals(0)
    }
}
