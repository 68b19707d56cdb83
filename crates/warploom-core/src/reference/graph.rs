//! The epilogue of one element, with the sum's interval carried through each node.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::sum::wrap;
use super::{Interval, Value};
use crate::element::power_of_two;
use crate::{Activation, DType, Node, NodeId, Problem, Scalar};

pub(super) fn evaluate(
    problem: &Problem,
    sum: Value,
    operand: impl Fn(usize) -> Scalar,
    scalars: &[Scalar],
) -> Value {
    if problem.epilogue.is_identity() {
        return sum;
    }
    let dtype = problem.epilogue_type();
    let leaf = |scalar| match scalar {
        Scalar::Integer(integer) if !dtype.is_float() => Value::Exact(wrap(dtype, integer)),
        _ => Value::Within(Interval::exact(scalar.to_f64()).rounded(dtype)),
    };
    let binary = |x, y, integers: fn(i64, i64) -> i64, floats| match (x, y) {
        (Value::Exact(x), Value::Exact(y)) => Value::Exact(wrap(dtype, integers(x, y))),
        (Value::Within(x), Value::Within(y)) => Value::Within(x.combine(y, floats).rounded(dtype)),
        _ => unreachable!("every node has the epilogue's type"),
    };
    let mut values: Vec<Value> = Vec::with_capacity(problem.epilogue.nodes().len());
    for node in problem.epilogue.nodes() {
        let at = |id: NodeId| values[id.index()];
        let value = match *node {
            Node::Sum => match sum {
                Value::Exact(integer) => leaf(Scalar::Integer(integer)),
                Value::Within(_) => sum,
            },
            Node::Operand(index) => leaf(operand(index)),
            Node::Scalar { index, .. } => leaf(scalars[index]),
            Node::Add(x, y) => binary(at(x), at(y), i64::wrapping_add, |x, y| x + y),
            Node::Multiply(x, y) => binary(at(x), at(y), i64::wrapping_mul, |x, y| x * y),
            Node::Activate(activation, x) => match at(x) {
                // Any other activation makes the epilogue run in floats.
                Value::Exact(x) => Value::Exact(x.max(0)),
                Value::Within(x) => Value::Within(activate(problem, activation, x)),
            },
        };
        values.push(value);
    }
    values[problem.epilogue.result().index()]
}

fn activate(problem: &Problem, activation: Activation, x: Interval) -> Interval {
    if x.want.is_nan() {
        return x;
    }
    let function = |x| exact(activation, x);
    let reach = x.low.abs().max(x.high.abs());
    // Where the function is least, and by how much it multiplies an error in its inner tanh or erf.
    let (trough, gain) = match activation {
        Activation::Relu => (0.0, 0.0),
        Activation::Gelu => (-0.751_791_524_693_564_5, reach / 2.0),
        Activation::GeluTanh => (-0.752_461_422_071_016_3, reach / 2.0),
        Activation::Silu => (-1.278_464_542_761_074, reach / 2.0),
        Activation::Sigmoid => (0.0, 0.5),
        Activation::Tanh => (0.0, 1.0),
    };
    let want = function(x.want);
    // The product of -∞ and a vanishing gate is NaN as written, and 0 in the limit.
    if x.is_unbounded() || want.is_nan() {
        return Interval::unbounded(want);
    }
    let dtype = problem.epilogue_type();
    let accuracy = match dtype {
        DType::F64 => 2e-13,
        // `tanh.approx` errs by 2⁻¹¹ of its result, which is below both 1 and its argument.
        _ if problem.output.dtype.bytes() <= 2 => 2e-6 + power_of_two(-11) * reach.min(1.0),
        _ => 2e-6,
    };
    let extremes = [x.low, x.high, x.low.max(trough).min(x.high)].map(function);
    Interval::spanning(want, extremes).widen(gain * accuracy).rounded(dtype)
}

fn exact(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
    }
}
