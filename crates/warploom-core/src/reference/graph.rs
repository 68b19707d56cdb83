//! The epilogue of one element, with the sum's interval carried through each node.

use super::reduction::{Folded, identity};
use super::sum::wrap;
use super::{Interval, Value, activations, functions};
use crate::{Binary, DType, Fold, Node, NodeId, Problem, Scalar, Unary, element};

/// What the leaves of the graph stand for at one element.
pub(super) struct Leaves<'a> {
    pub sum: Value,
    pub up: Option<Value>,
    pub partners: Vec<Value>,
    /// In the order of [`Position`](crate::Position).
    pub position: [u64; 3],
    pub operand: &'a dyn Fn(usize) -> Scalar,
    /// A table's element by its indices, which may lie outside it.
    pub element: &'a dyn Fn(usize, [i64; 2]) -> Scalar,
    pub scalars: &'a [Scalar],
}

/// Sets `values` to that of every node, of which the `coarse` ones may take their coarse forms.
pub(super) fn evaluate(problem: &Problem, coarse: &[bool], leaves: &Leaves, values: &mut Vec<Value>) {
    use Value::{Exact, Within};
    let epilogue_type = problem.epilogue_type();
    values.clear();
    for (id, node) in problem.epilogue.steps() {
        let dtype = if problem.epilogue.is_index(id) { DType::I64 } else { epilogue_type };
        let at = |id: NodeId| values[id.index()];
        let number = |scalar| match scalar {
            Scalar::Integer(integer) if !dtype.is_float() => Exact(wrap(dtype, integer)),
            Scalar::Float(float) if dtype == DType::F64 => Within(Interval::exact(float)),
            _ => Within(Interval::exact(scalar.to_f64()).rounded(dtype)),
        };
        let converted =
            |value| if let Exact(integer) = value { number(Scalar::Integer(integer)) } else { value };
        let value = match node {
            Node::Sum => converted(leaves.sum),
            Node::Up => converted(leaves.up.expect("the product is gated")),
            Node::Operand(index) => number((leaves.operand)(index)),
            Node::Partner(index) => converted(leaves.partners[index]),
            Node::Element(table, indices) => match indices.map(at) {
                [Exact(row), Exact(column)] => number((leaves.element)(table, [row, column])),
                _ => unreachable!("indices are integers"),
            },
            Node::RowSum(table, row) => {
                let Exact(row) = at(row) else { unreachable!("indices are integers") };
                let term = |column| Folded::of(number((leaves.element)(table, [row, column as i64])));
                let terms = (0..problem.epilogue.tables[table].shape[1]).map(term);
                let sum = terms.reduce(|sum, term| sum.join(term, Fold::Sum, dtype));
                sum.map_or(identity(Fold::Sum, dtype), |sum| sum.finish(Fold::Sum, dtype))
            }
            Node::Scalar { index, .. } => number(leaves.scalars[index]),
            Node::Integer(value) => number(Scalar::Integer(value)),
            Node::Float(bits) => number(Scalar::Float(f64::from_bits(bits))),
            Node::Position(position) => Exact(leaves.position[position as usize] as i64),
            Node::FromIndex(x) => converted(at(x)),
            Node::Unary(function, x) => match at(x) {
                Exact(x) if function == Unary::Negate || x < 0 => Exact(wrap(dtype, x.wrapping_neg())),
                Exact(x) => Exact(x),
                Within(x) => Within(functions::unary(dtype, function, x)),
            },
            Node::Binary(function, x, y) => binary(dtype, function, at(x), at(y)),
            Node::Select(condition, x, y) => match [condition, x, y].map(at) {
                [Within(condition), Within(x), Within(y)] => Within(functions::select(condition, x, y)),
                [Exact(0), _, y] => y,
                [_, x, _] => x,
            },
            Node::Activate(activation, x) => match at(x) {
                // Any other activation makes the epilogue run in floats.
                Exact(x) => Exact(x.max(0)),
                Within(x) => Within(activations::activate(dtype, activation, x, coarse[id.index()])),
            },
            Node::Slope(activation, x) => match at(x) {
                Exact(_) => unreachable!("a slope makes the epilogue run in floats"),
                Within(x) => Within(activations::slope(dtype, activation, x, coarse[id.index()])),
            },
            Node::Round(to, x) => match at(x) {
                Exact(x) => number(element::round(to, Scalar::Integer(x))),
                Within(x) => Within(functions::round(dtype, to, x)),
            },
        };
        values.push(value);
    }
}

pub(super) fn binary(dtype: DType, function: Binary, x: Value, y: Value) -> Value {
    let (x, y) = match (x, y) {
        (Value::Exact(x), Value::Exact(y)) => (i128::from(x), i128::from(y)),
        (Value::Within(x), Value::Within(y)) => {
            return Value::Within(functions::binary(dtype, function, x, y));
        }
        _ => unreachable!("a node's inputs have one type"),
    };
    let quotient = || (x * y.signum()).div_euclid(y.abs());
    let exact = match function {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide | Binary::Power => unreachable!("it makes the epilogue run in floats"),
        Binary::FloorDivide | Binary::Remainder if y == 0 => 0,
        Binary::FloorDivide => quotient(),
        Binary::Remainder => x - quotient() * y,
        Binary::Min => x.min(y),
        Binary::Max => x.max(y),
        Binary::Less => (x < y).into(),
        Binary::LessOrEqual => (x <= y).into(),
        Binary::Equal => (x == y).into(),
        Binary::NotEqual => (x != y).into(),
    };
    Value::Exact(wrap(dtype, exact as i64))
}
