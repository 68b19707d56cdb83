//! The second kernel that the peer needs for an epilogue that it does not fuse.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use warploom::{Activation, Result};
use warploom_core::error;
use warploom_kernel::{Buffer, Builder, Precision, Program, Space, Target, Type, Value};

use crate::suite::Problem;

const THREADS: u32 = 256;

/// Applies the epilogue with one vector of 16 bytes for each thread, where the rows allow that. Its buffers are the
/// bare product, the bias, the addend and the output.
pub(super) fn program(problem: &Problem, target: &Target) -> Result<Program> {
    let too_large = || error!(Unsupported, "the output is too large for the element-wise kernel");
    let (dtype, columns) = (problem.dtype.output_type(), problem.columns());
    let width = (16 / dtype.bytes()).min(1 << columns.trailing_zeros().min(4));
    let (bytes, per_row) = (width * dtype.bytes(), columns / width as usize);
    let vectors = i32::try_from(problem.batch * problem.m * per_row).map_err(|_| too_large())? as u32;
    let precision = if dtype.bytes() <= 2 { Precision::Coarse } else { Precision::Full };

    let k = Builder::new("epilogue", target, THREADS);
    let [product, bias, add, output] = [0, 1, 2, 3].map(|index| k.pointer(Buffer::Bound(index)));
    let index = k.block() * THREADS + k.thread();
    let (inside, per_row) = (index.lt(k.argument(vectors)), k.argument(per_row as u32));
    let offset = |vector| Value::to(vector, Type::I64) * bytes;
    let (row, column) = (index / per_row, index % per_row);
    let load = |base, vector| {
        k.unpack(dtype, &k.load_words(Space::ReadOnly, base + offset(vector), bytes, inside), width)
    };
    let sums = |column| {
        let vector = row * per_row * (1 + u32::from(problem.gated)) + column;
        let terms = [problem.add.then(|| load(add, vector)), problem.bias.then(|| load(bias, column))];
        let plus = |sums: Vec<_>, terms: Vec<_>| {
            sums.into_iter().zip(terms).map(|(x, y): (Value, _)| x + y).collect()
        };
        terms.into_iter().flatten().fold(load(product, vector), plus)
    };
    let mut results = sums(column);
    if let Some(activation) = problem.activation {
        results = results.into_iter().map(|x| activate(activation, x, precision)).collect::<Result<_>>()?;
    }
    if problem.gated {
        results = results.into_iter().zip(sums(column + per_row)).map(|(gate, up)| gate * up).collect();
    }
    k.store_words(Space::Global, output + offset(index), bytes, &k.pack(dtype, &results), inside);
    Ok(Program { launches: vec![k.finish(vectors.div_ceil(THREADS))?], scratch_bytes: 0 })
}

fn activate(activation: Activation, x: Value, precision: Precision) -> Result<Value> {
    Ok(match activation {
        Activation::Relu => x.max(0),
        Activation::Gelu => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1),
        Activation::GeluTanh => {
            x * 0.5 * ((x * FRAC_2_PI.sqrt() * (x * x * 0.044715 + 1)).tanh(precision) + 1)
        }
        Activation::Silu => x * x.sigmoid(precision),
        Activation::Sigmoid => x.sigmoid(precision),
        Activation::Tanh => x.tanh(precision),
        _ => return Err(error!(Unsupported, "the peer has no {activation}")),
    })
}
