//! Seeded problems.

use warploom_core::DType::*;
use warploom_core::quantized::Scales;
use warploom_core::random::Random;
use warploom_core::{
    Activation, Binary, BlockScales, Code, DType, Extra, Fold, Format, Gather, Groups, Matrix, Node, Operand,
    Packing, Part, Per, Problem, Reduction, Sidecar,
};

/// Axes in either order, some padded, spaced, reversed or (if `input`) broadcast.
fn strided(random: &mut Random, dtype: DType, batch: &[u64], shape: [u64; 2], input: bool) -> Matrix {
    let mut span = random.pick(&[1, 1, 1, 1, 2]);
    let mut step = |size: u64, random: &mut Random| {
        let stride = span * random.pick(&[1, 1, 1, 1, 1, -1, i64::from(!input)]);
        span = span * size.max(1) as i64 + random.pick(&[0, 0, 3]);
        stride
    };
    let mut strides = [0; 2];
    for axis in random.pick(&[[0, 1], [1, 0]]) {
        strides[axis] = step(shape[axis], random);
    }
    let batch_strides = batch.iter().map(|&size| step(size, random)).collect();
    Matrix { dtype, strides, batch_strides, alignment: dtype.bytes() }
}

fn push_binary(problem: &mut Problem, leaf: Node, function: Binary) {
    let result = problem.epilogue.result();
    let leaf = problem.epilogue.push(leaf);
    problem.epilogue.push(Node::Binary(function, result, leaf));
}

pub(crate) fn add_operand(problem: &mut Problem, matrix: Matrix) {
    push_binary(problem, Node::Operand(problem.operands.len()), Binary::Add);
    problem.operands.push(matrix);
}

fn activate(problem: &mut Problem, activation: Activation) {
    problem.epilogue.push(Node::Activate(activation, problem.epilogue.result()));
}

/// Any types, strides and epilogue, at small sizes.
pub(crate) fn strided_problem(random: &mut Random) -> Problem {
    let batch = random.pick::<&[u64]>(&[&[], &[], &[], &[1], &[3], &[2, 3], &[0]]);
    let [m, n] = [(); 2].map(|()| random.pick(&[0, 1, 1, 2, 3, 5, 12, 15, 16, 17, 33, 65]));
    let k = random.pick(&[0, 1, 2, 15, 16, 17, 63, 256, 257, 530]);
    let mut problem = Problem::dense(random.pick(DType::ALL), batch, [m, n, k]);
    let mut types = [problem.compute, problem.compute, problem.output.dtype];
    for dtype in &mut types[1..] {
        let other = random.pick(DType::ALL);
        *dtype = random.pick(&[*dtype, other]);
    }
    problem.compute = types[0].promote(types[1]);
    *problem.a.data_mut() = strided(random, types[0], batch, [m, k], true);
    *problem.b.data_mut() = strided(random, types[1], batch, [k, n], true).transposed();
    problem.output = strided(random, types[2], batch, [m, n], false);
    problem.options.batch_invariant = random.below(4) == 0;
    for _ in 0..random.below(4) {
        let (dtype, index, output) = (random.pick(DType::ALL), random.pick(&[0, 1]), problem.output.clone());
        match random.below(4) {
            0 => push_binary(&mut problem, Node::Scalar { index, float: index == 1 }, Binary::Multiply),
            1 => add_operand(&mut problem, strided(random, dtype, batch, [m, n], true)),
            2 => add_operand(&mut problem, output),
            _ => activate(&mut problem, random.pick(Activation::UNGATED)),
        }
    }
    problem
}

pub(crate) fn with_layout(mut problem: Problem, [transpose_a, transpose_b]: [bool; 2]) -> Problem {
    if transpose_a {
        problem.a.data_mut().strides = [1, problem.m as i64];
    }
    if transpose_b {
        problem.b.data_mut().strides = [problem.k as i64, 1];
    }
    problem
}

/// `x Wᵀ` for a weight of `code`, with scales of the activations' `dtype` for each `group`, unless the format has its
/// own.
pub(crate) fn quantized(dtype: DType, code: Code, group: u64, batch: &[u64], [m, n, k]: [u64; 3]) -> Problem {
    let (scale_type, group) = match code.record().scales {
        Scales::F16(group) => (F16, group),
        Scales::PerRow => (F32, k.max(1).next_multiple_of(Code::RUN)),
        Scales::Chosen | Scales::PowersOfTwo => (dtype, group),
    };
    let [scales, zeros, subscales, high_bits] = Sidecar::ALL.map(|sidecar| {
        let shape = [k.div_ceil(code.depth(sidecar, group)), n];
        code.sidecar_type(sidecar, scale_type, false)
            .map(|dtype| Matrix::dense(dtype, batch, shape).transposed())
    });
    let part =
        Part { data: Matrix::dense(U8, batch, [n, code.row_bytes(k)]), scales, zeros, subscales, high_bits };
    let b = Operand::new(Format::Codes(Packing { code, group, bounded: true }), part);
    Problem { b, ..Problem::dense(dtype, batch, [m, n, k]) }
}

/// Gives A and B a scale for each block of as many rows as `spans` says.
pub(crate) fn block_scaled(mut problem: Problem, spans: [u64; 2]) -> Problem {
    let blocks = problem.k.div_ceil(BlockScales::DEPTH);
    for ((operand, rows), span) in
        [(&mut problem.a, problem.m), (&mut problem.b, problem.n)].into_iter().zip(spans)
    {
        operand.format = Format::BlockScaled(BlockScales { span });
        operand.parts[0].scales = Some(Matrix::dense(F32, &problem.batch, [rows.div_ceil(span), blocks]));
    }
    problem.output.dtype = F32;
    problem
}

/// Gives `problem` a second weight like its first, and subtracts the product with that.
pub(crate) fn gated(mut problem: Problem) -> Problem {
    problem.b = problem.b.clone().gated(problem.b.parts[0].clone());
    push_binary(&mut problem, Node::Up, Binary::Subtract);
    problem
}

/// Adds an output that sums the results.
pub(crate) fn reduce(problem: &mut Problem, per: Per) {
    let reduction = Reduction::new(Fold::Sum, per);
    let matrix =
        Matrix::dense(problem.epilogue_type(), &problem.batch, reduction.shape([problem.m, problem.n]));
    problem.epilogue.extras.push(Extra {
        scatter: None,
        node: problem.epilogue.result(),
        matrix,
        reduction: Some(reduction),
    });
}

/// A model's layer of that `shape`: any format, and perhaps gathered, grouped, gated or reduced.
pub(crate) fn layer(random: &mut Random, shape @ [m, n, k]: [u64; 3]) -> Problem {
    let is_grouped = random.below(4) == 0;
    let batch: &[u64] = if is_grouped { &[4] } else { random.pick(&[&[][..], &[], &[2]]) };
    let layout = [random.below(4) == 0, random.below(4) != 0];
    let dense = |dtype| with_layout(Problem::dense(dtype, batch, shape), layout);
    let mut problem = match random.below(10) {
        0 => block_scaled(dense(random.pick(&[E4M3, E5M2, I8])), [(); 2].map(|()| random.pick(&[1, 128]))),
        1 | 2 => {
            let mut problem = dense(random.pick(&[I8, U8]));
            problem.b.data_mut().dtype = random.pick(&[I8, U8]);
            problem.compute = problem.compute.promote(problem.b.data().dtype);
            problem.output.dtype = problem.sum_type();
            problem
        }
        3 | 4 => dense(random.pick(&[BF16, BF16, F16, E4M3, F32, F64])),
        _ => {
            let code = random.pick(Code::ALL);
            let code = random.pick(&[
                code,
                code,
                code,
                code,
                code,
                Code::Int4,
                Code::Int4,
                Code::Int8,
                Code::E2M1,
                Code::E4M3,
            ]);
            let mut problem = quantized(
                random.pick(&[BF16, BF16, F16, F32]),
                code,
                random.pick(&[32, 96, 128, 384]),
                batch,
                shape,
            );
            let part = &mut problem.b.parts[0];
            if matches!(code, Code::Int4 | Code::Int8) && random.below(2) == 0 {
                part.zeros = part.scales.clone().map(|scales| Matrix { dtype: U8, ..scales });
            }
            problem.options.activations = (random.below(3) == 0).then_some(I8);
            let shared = Matrix { batch_strides: vec![0; batch.len()], ..Matrix::dense(I32, &[], [k, 1]) };
            problem.a.rows.order = (random.below(4) == 0).then_some(shared);
            problem
        }
    };
    if problem.sum_type() == F32 {
        problem.output.dtype = F32;
    }
    if random.below(4) == 0 {
        problem.a.rows.gather =
            Some(Gather { indices: Matrix::dense(I32, batch, [m, 1]), rows: m.div_ceil(2) });
    }
    if random.below(4) == 0 {
        problem = gated(problem);
    }
    if is_grouped {
        problem.a.rows.groups = Some(Groups { ends: Matrix::dense(I32, batch, [1, 1]) });
        problem.change_matrices(|slot, matrix| {
            use warploom_core::{OperandId::A, Slot};
            if matches!(slot, Slot::Data(A, _) | Slot::Scales(A, _) | Slot::Indices(A) | Slot::Output) {
                matrix.batch_strides.fill(0);
            }
        });
    } else if m * n > 0 && random.below(4) == 0 {
        reduce(&mut problem, random.pick(&[Per::Row, Per::Column, Per::Matrix]));
    }
    problem
}
