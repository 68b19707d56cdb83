//! What is asked: a product, a target, and the choices that are fixed.

use std::fmt;

use warploom::DType::{self, F32, I32, TF32};
use warploom::{Matmul, Quantization, QuantizedView, Result, TensorView};
use warploom_conformance::{Sample, Suite};
use warploom_core::Problem;

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) target: String,
    /// A [`Sample`], or a row as in `bench/suite.csv`.
    pub(crate) product: String,
    /// A plan, which may be partial or empty.
    pub(crate) fixed: String,
}

impl Case {
    pub(crate) fn new(target: &str, product: impl ToString, fixed: impl ToString) -> Self {
        Self { target: target.into(), product: product.to_string(), fixed: fixed.to_string() }
    }

    /// Reads the first three fields of a line of the lock.
    pub(crate) fn parse(line: &str) -> Self {
        let fields: Vec<_> = line.split('\t').collect();
        Self::new(fields[0], fields[1], fields[2])
    }

    /// Whether the product takes an accumulate step of the caller's own.
    pub(crate) fn is_min_plus(&self) -> bool {
        self.product.starts_with("min-plus")
    }

    pub(crate) fn problem(&self) -> Result<Problem> {
        match self.product.parse::<Sample>() {
            Ok(sample) => sample.problem(&simulated(&self.target)),
            Err(_) => row_problem(&self.product),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\t{}\t{}", self.target, self.product, self.fixed)
    }
}

/// The conformance suite for a simulated `target`.
pub(crate) fn simulated(target: &str) -> Suite {
    Suite::new(&format!("sim:{target}").parse().unwrap())
}

/// The product of a row of `group,batch,m,n,k,dtype,layout,epilogue`. Words in the group's name choose a weight's
/// format, block scales or experts.
fn row_problem(row: &str) -> Result<Problem> {
    let fields: Vec<_> = row.split(',').collect();
    let (is, layout) = (|word| fields[0].contains(word), fields[6].as_bytes());
    let [batch, m, n, k] = [1, 2, 3, 4].map(|field| fields[field].parse::<usize>().unwrap());
    let dtype: DType = fields[5].parse()?;
    let stored = if dtype == TF32 { F32 } else { dtype };
    let matrices = |dtype, batch, [rows, columns]: [usize; 2], layout| match layout {
        b'n' => TensorView::placeholder(dtype, [batch, rows, columns]),
        _ => TensorView::placeholder(dtype, [batch, columns, rows]).map(TensorView::t),
    };
    let a = match is("grouped") {
        true => TensorView::placeholder(stored, [m, k])?,
        false => matrices(stored, batch, [m, k], layout[0])?,
    };
    let formats = [
        ("int4", Quantization::INT4),
        ("int8", Quantization::INT8.group_size(64).zero_points(true)),
        ("mxfp4", Quantization::MXFP4),
        ("e4m3", Quantization::FP8),
    ];
    let mut matmul = match formats.into_iter().find(|(name, _)| is(name)) {
        Some((_, format)) => {
            let shape = [batch, n, k];
            let weight = QuantizedView::placeholder(format, dtype, &shape[usize::from(batch == 1)..])?;
            Matmul::quantized(a, weight).constant_weight(true)
        }
        None => Matmul::new(a, matrices(stored, batch, [k, n], layout[1])?).tf32(dtype == TF32),
    };
    if is("fp8") {
        let [of_a, of_b] = [[m, k / 128], [k / 128, n / 128]].map(|size| matrices(F32, 1, size, b't'));
        matmul = matmul.scales(of_a?, of_b?);
    }
    if is("grouped") {
        matmul = matmul.groups(TensorView::placeholder(I32, [batch])?);
    }
    for step in fields[7].split_terminator('+') {
        matmul = match step {
            "bias" => matmul.bias(TensorView::placeholder(stored, [n])?),
            "add" => matmul.add(TensorView::placeholder(stored, [m, n])?),
            activation => matmul.activation(activation.parse()?),
        };
    }
    matmul.problem()
}
