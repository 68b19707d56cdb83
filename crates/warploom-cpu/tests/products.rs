//! Products on every instruction set that this machine has, checked against the reference.

use warploom_core::DType::*;
use warploom_core::random::{self, Random};
use warploom_core::reference::{self, Coverage};
use warploom_core::{
    Activation, Binary, DType, ErrorKind, HostInputs, HostMatrix, HostMatrixMut, Matrix, Node, Problem,
    Result, Scalar, Unary, element,
};
use warploom_cpu::{InstructionSet, run_with};

type Fill = fn(DType, u64, &mut [u8]);

/// A matrix at an odd address, amid bytes that read as NaN.
#[derive(Clone, PartialEq)]
struct Buffer {
    bytes: Vec<u8>,
    origin: usize,
    starts: Vec<usize>,
}

impl Buffer {
    fn new(matrix: &Matrix, batch: &[u64], shape: [u64; 2], seed: u64, fill: Fill) -> Self {
        const GUARD: i64 = 67;
        let size = matrix.dtype.bytes() as usize;
        let mut offsets = vec![0];
        for (&count, stride) in
            batch.iter().chain(&shape).zip(matrix.batch_strides.iter().chain(&matrix.strides))
        {
            let along = |first| (0..count as i64).map(move |i| first + i * stride * size as i64);
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        let origin = GUARD - offsets.iter().min().unwrap_or(&0);
        let starts: Vec<_> = offsets.iter().map(|offset| (origin + offset) as usize).collect();
        let mut bytes = vec![0xff; starts.iter().max().unwrap_or(&0) + GUARD as usize];
        let mut values = vec![0xff; starts.len() * size];
        fill(matrix.dtype, seed, &mut values);
        for (&start, value) in starts.iter().zip(values.chunks(size)) {
            bytes[start..][..size].copy_from_slice(value);
        }
        Self { bytes, origin: origin as usize, starts }
    }

    fn host(&self) -> HostMatrix<'_> {
        HostMatrix { bytes: &self.bytes, origin: self.origin }
    }

    fn set(&mut self, dtype: DType, values: impl IntoIterator<Item = f64>) {
        for (&start, value) in self.starts.iter().zip(values) {
            element::write_f64(dtype, value, &mut self.bytes[start..]);
        }
    }
}

/// A problem with its data. An operand laid out as the output is the output.
struct Case {
    problem: Problem,
    a: Buffer,
    b: Buffer,
    operands: Vec<Option<Buffer>>,
    scalars: Vec<Scalar>,
    output: Buffer,
}

impl Case {
    fn new(problem: Problem, fill: Fill) -> Self {
        let Problem { m, n, k, ref batch, .. } = problem;
        let operand =
            |matrix| (matrix != &problem.output).then(|| Buffer::new(matrix, batch, [m, n], 3, fill));
        let operands: Vec<_> = problem.operands.iter().map(operand).collect();
        let old_output = if operands.contains(&None) { fill } else { |_, _, _: &mut [u8]| () };
        Self {
            a: Buffer::new(problem.a.data(), batch, [m, k], 1, fill),
            b: Buffer::new(&problem.b.data().transposed(), batch, [k, n], 2, fill),
            output: Buffer::new(&problem.output, batch, [m, n], 4, old_output),
            scalars: vec![Scalar::Integer(-3), Scalar::Float(0.3)],
            operands,
            problem,
        }
    }

    fn inputs(&self) -> HostInputs<'_> {
        let operands = self.operands.iter().map(|operand| operand.as_ref().map(Buffer::host)).collect();
        HostInputs { a: self.a.host(), b: self.b.host(), operands, scalars: &self.scalars }
    }

    fn run(&self, set: InstructionSet) -> Result<Buffer> {
        let mut output = self.output.clone();
        let target = HostMatrixMut { bytes: &mut output.bytes, origin: output.origin };
        run_with(set, &self.problem, &self.inputs(), vec![target]).map(|()| output)
    }

    fn check(&self) {
        let mut inputs = self.inputs();
        inputs.operands.iter_mut().for_each(|operand| *operand = operand.or(Some(self.output.host())));
        for set in InstructionSet::available() {
            let mut output = self.run(set).unwrap();
            if let Err(mismatch) = reference::check(&self.problem, &inputs, output.host(), Coverage::Sampled)
            {
                panic!("{set:?}: {mismatch} in {:?}", self.problem);
            }
            for &start in &self.output.starts {
                output.bytes[start..][..self.problem.output.dtype.bytes() as usize].fill(0xff);
            }
            assert!(output.bytes.iter().all(|&byte| byte == 0xff), "{set:?} strayed in {:?}", self.problem);
        }
    }
}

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

fn add_operand(problem: &mut Problem, matrix: Matrix) {
    push_binary(problem, Node::Operand(problem.operands.len()), Binary::Add);
    problem.operands.push(matrix);
}

fn activate(problem: &mut Problem, activation: Activation) {
    problem.epilogue.push(Node::Activate(activation, problem.epilogue.result()));
}

fn arbitrary(random: &mut Random) -> Problem {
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

fn with_layout(mut problem: Problem, [transpose_a, transpose_b]: [bool; 2]) -> Problem {
    if transpose_a {
        problem.a.data_mut().strides = [1, problem.m as i64];
    }
    if transpose_b {
        problem.b.data_mut().strides = [problem.k as i64, 1];
    }
    problem
}

fn on_threads<R: Send>(count: usize, body: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(body)
}

#[test]
fn arbitrary_shapes_strides_types_and_epilogues_match_the_reference() {
    let mut random = Random::new(1);
    for _ in 0..1500 {
        Case::new(arbitrary(&mut random), random.pick(&[random::fill, random::fill_integers])).check();
    }
}

#[test]
fn products_that_cross_every_block_are_exact() {
    let layouts = [[false, true], [true, false]];
    for (shape, dtype) in
        [([263, 530, 270], F32), ([19, 1100, 600], F64), ([2, 4200, 9], I8), ([3, 21, 8300], F16)]
    {
        for layout in layouts {
            Case::new(with_layout(Problem::dense(dtype, &[], shape), layout), random::fill_integers).check();
        }
    }
}

#[test]
fn a_batch_against_one_b_matches_the_reference() {
    for m in [1, 5] {
        let mut problem = Problem::dense(F32, &[2, 3], [m, 19, 7]);
        problem.b.data_mut().batch_strides = vec![0, 0];
        add_operand(
            &mut problem,
            Matrix { strides: [0, 1], batch_strides: vec![0, 0], ..Matrix::dense(F16, &[], [1, 19]) },
        );
        Case::new(problem, random::fill).check();
    }
}

#[test]
fn extreme_integers_are_exact_and_wrap() {
    for (dtype, value) in [(U8, 255.0), (I8, -128.0), (I32, 2e9), (U32, 4e9), (I64, -9e18)] {
        for m in [1, 5] {
            let mut case = Case::new(Problem::dense(dtype, &[], [m, 5, 140_001]), random::fill);
            case.a.set(dtype, std::iter::repeat(value));
            case.b.set(dtype, std::iter::repeat(value));
            case.check();
        }
    }
}

#[test]
fn functions_are_accurate_everywhere() {
    let extremes = [f64::NAN, f64::INFINITY, 1e300, 3e38, 1e13, 710.0, 709.5, 88.5, 87.5, 1e-9, 1e-42, 0.0];
    let values = extremes.into_iter().chain((0..2000).map(|i| f64::from(i) * 0.0123)).flat_map(|x| [x, -x]);
    for dtype in [F32, F64] {
        let sum = Problem::dense(dtype, &[], [1; 3]).epilogue.result();
        let functions = [Unary::Negate, Unary::Abs, Unary::Exp, Unary::Log, Unary::Sqrt, Unary::Erf];
        let activations = Activation::UNGATED.iter().map(|&activation| Node::Activate(activation, sum));
        for node in activations.chain(functions.map(|function| Node::Unary(function, sum))) {
            let mut problem = Problem::dense(dtype, &[], [1, values.clone().count() as u64, 1]);
            problem.epilogue.push(node);
            let mut case = Case::new(problem, random::fill);
            case.a.set(dtype, [1.0]);
            case.b.set(dtype, values.clone());
            case.check();
        }
    }
}

#[test]
fn the_number_of_threads_does_not_change_a_bit() {
    for (shape, layout) in
        [([130, 150, 600], [false; 2]), ([2, 1001, 700], [false; 2]), ([2, 1001, 700], [true; 2])]
    {
        let mut problem = with_layout(Problem::dense(F32, &[], shape), layout);
        activate(&mut problem, Activation::Gelu);
        let case = Case::new(problem, random::fill);
        for set in InstructionSet::available() {
            let [one, three, seven] = [1, 3, 7].map(|count| on_threads(count, || case.run(set).unwrap()));
            assert!(one == three && one == seven, "{set:?} {shape:?}");
        }
    }
}

#[test]
fn a_batch_invariant_row_does_not_depend_on_m() {
    for set in InstructionSet::available() {
        for n in [2, 70] {
            let first_rows = [1, 4, 16, 64, 257].map(|m| {
                let mut problem = with_layout(Problem::dense(F32, &[], [m, n, 600]), [false, true]);
                problem.options.batch_invariant = true;
                let output = Case::new(problem, random::fill).run(set).unwrap();
                output.bytes[output.origin..][..4 * n as usize].to_vec()
            });
            assert!(first_rows.iter().all(|row| row == &first_rows[0]), "{set:?}, N = {n}");
        }
    }
}

#[test]
fn an_output_whose_axes_interleave_is_right() {
    let mut problem = Problem::dense(F32, &[], [61, 67, 2000]);
    problem.output.strides = [67, 61];
    on_threads(3, || Case::new(problem, random::fill).check());
}

#[test]
fn data_that_does_not_fit_the_problem_is_refused() {
    let refusal = |damage: fn(&mut Case)| {
        let mut case = Case::new(Problem::dense(F32, &[], [20, 30, 4]), random::fill);
        damage(&mut case);
        let error = case.run(InstructionSet::best()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        error.to_string()
    };
    assert_eq!(
        refusal(|case| case.a.bytes.truncate(386)),
        "A spans bytes 67 to 387, but its buffer holds 386"
    );
    assert!(refusal(|case| case.problem.b.data_mut().strides[1] = i64::MIN).starts_with("B spans bytes -"));
    assert!(refusal(|case| case.output.origin += 100).starts_with("the output spans"));
    assert!(refusal(|case| _ = case.problem.epilogue.push(Node::Operand(0))).contains("operand 0"));
}
