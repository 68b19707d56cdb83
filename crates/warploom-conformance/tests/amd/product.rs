//! Products of small integers whose every line has a guard band, for any back end. Only the lines are ever touched,
//! so they may lie gigabytes apart.

use warploom::DType::{self, BF16, F16, F32};
use warploom_core::random::Random;
use warploom_core::{Activation, Binary, Matrix, Node, Problem, element};
use warploom_driver::{Allocation, Backend, Loaded, Stream};
use warploom_gemm::Plan;
use warploom_kernel::{Atom, Program, Target, emit};

/// The direct epilogue, and the staged one with its tile over the operands' and beside them.
pub(crate) const STORES: [&str; 3] = ["store=direct", "store=staged,alias=yes", "store=staged,alias=no"];

/// A NaN in every floating-point type.
const POISON: u8 = 0xFF;

#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub problem: Problem,
    /// The choices that are not left to the planner.
    pub choices: String,
}

impl Product {
    pub(crate) fn dense(dtype: DType, size: [u64; 3], choices: &str) -> Self {
        Self { problem: Problem::dense(dtype, &[], size), choices: choices.into() }
    }

    /// A product for one atom, with random ragged sizes, layouts, output type and grid of waves.
    pub(crate) fn ragged(atom: &Atom, store: &str, seed: u64) -> Self {
        let (mut random, [m, n, k]) = (Random::new(seed), atom.shape);
        // With sizes that end in the middle of a vector, loads are narrow and stores are cut.
        let unit = random.pick(&[1, 16]);
        let size = [90, 150, 200].map(|most| (17 + random.below(most)).next_multiple_of(unit));
        let [tall, wide, teams] = random.pick(&[[2, 2, 1], [1, 4, 1], [2, 1, 2], [1, 2, 2], [1, 1, 1]]);
        let [rows, columns] =
            [m, n].map(|side| side * random.pick(if side * teams > 32 { &[1] } else { &[1, 2] }));
        let depth = random.pick(&[64, 128]) / atom.input.bytes();
        let tile = format!("{}x{}x{}", tall * rows, wide * columns, depth.max(teams * k));
        let choices = format!("shape={m}x{n}x{k},tile={tile},warps={tall}x{wide}x{teams},{store}");
        let mut product = Self::dense(atom.input, size, &format!("atom={},{choices}", atom.family));

        let Problem { a, b, output, .. } = &mut product.problem;
        if atom.input.is_float() {
            output.dtype = random.pick(&[F32, F16, BF16]);
        }
        for (matrix, [rows, columns]) in [(a.data_mut(), [0, 2]), (b.data_mut(), [1, 2]), (output, [0, 1])] {
            // The problem holds the transpose of B.
            let is_row_major = (random.below(4) > 0) != (rows == 1);
            let line = size[if is_row_major { columns } else { rows }] + 1;
            let pitch = line.next_multiple_of(random.pick(&[1, 16, 16])) as i64 * random.pick(&[1, 1, 1, -1]);
            matrix.strides = if is_row_major { [pitch, 1] } else { [1, pitch] };
            matrix.alignment = if pitch % 16 == 0 { 16 } else { matrix.dtype.bytes() };
        }
        product
    }

    /// Products that reach past 32 bits of offset: from tile to tile, in both directions, and within one tile.
    pub(crate) fn far() -> [Self; 3] {
        [(1100, 1 << 21), (1100, -1 << 21), (3, (1 << 30) + 64)].map(|(m, pitch)| {
            let mut product = Self::dense(F16, [m, 24, 16], "");
            (product.problem.a.data_mut().strides[0], product.problem.output.strides[0]) = (pitch, pitch);
            product.problem.b.data_mut().alignment = 16;
            product
        })
    }

    /// The same with A, and B, contiguous along K or not.
    pub(crate) fn along_k(mut self, [a, b]: [bool; 2]) -> Self {
        let Problem { m, n, k, compute, .. } = self.problem;
        if !a {
            *self.problem.a.data_mut() = Matrix::dense(compute, &[], [k, m]).transposed();
        }
        if b {
            *self.problem.b.data_mut() = Matrix::dense(compute, &[], [n, k]);
        }
        self
    }

    /// The same with a bias and GELU, to be compiled and not run.
    pub(crate) fn fused(mut self) -> Self {
        let Problem { operands, epilogue, output, .. } = &mut self.problem;
        operands.push(Matrix { strides: [0, 1], ..output.clone() });
        let (sum, bias) = (epilogue.result(), epilogue.push(Node::Operand(0)));
        let biased = epilogue.push(Node::Binary(Binary::Add, sum, bias));
        epilogue.push(Node::Activate(Activation::Gelu, biased));
        self
    }

    pub(crate) fn plan(&self, target: &Target) -> Plan {
        let plan = warploom_gemm::plan(&self.problem, target, &self.choices.parse().unwrap());
        plan.unwrap_or_else(|refusal| panic!("{}: {refusal}\n{self:?}", target.name))
    }

    pub(crate) fn program(&self, target: &Target) -> Program {
        warploom_gemm::build(&self.problem, target, &self.plan(target)).unwrap()
    }

    /// The LLVM IR of the kernel that multiplies.
    pub(crate) fn text(&self, target: &Target) -> String {
        let main = self.program(target).launches.into_iter().find(|launch| launch.kernel.name() == "gemm");
        String::from_utf8(emit::emit(&main.unwrap().kernel, target).unwrap()).unwrap()
    }

    /// Runs it, and compares every byte of the output and of its guard bands.
    pub(crate) fn check(&self, backend: &dyn Backend) {
        let (Problem { m, n, k, a, b, output, .. }, target) = (&self.problem, backend.target());
        let (a, b) = (a.data(), &b.data().transposed());
        let centre = if a.dtype == DType::U8 { 0 } else { 3 };
        let factor = |side: u64, [row, column]: [u64; 2]| {
            Random::new(side << 40 | row << 20 | column).below(7) as i64 - centre
        };
        let sum = |[row, column]: [u64; 2]| {
            Some((0..*k).map(|term| factor(0, [row, term]) * factor(1, [term, column])).sum())
        };
        let tensors = [(a, [*m, *k]), (b, [*k, *n]), (output, [*m, *n])];
        let [a, b, output] = tensors.map(|(matrix, size)| Lines::new(backend, matrix, size));
        a.fill(|at| Some(factor(0, at)));
        b.fill(|at| Some(factor(1, at)));
        output.fill(|_| None);

        let blame = || format!("{} {}\n{:?}", target.name, self.plan(target), self.problem);
        let loaded = Loaded::new(backend, &self.program(target)).unwrap();
        // SAFETY: each allocation holds its matrix.
        let outcome =
            unsafe { loaded.launch(&[a.first, b.first, output.first], &[], None, Stream::default()) };
        outcome.unwrap_or_else(|fault| panic!("{fault}\n{}", blame()));
        for (line, (address, want)) in (-1..).zip(output.lines(sum)) {
            let mut got = vec![0; want.len()];
            // SAFETY: the line lies in the allocation.
            unsafe { backend.download(address, &mut got, Stream::default()) }.unwrap();
            let wrong = got.iter().zip(&want).position(|(got, want)| got != want);
            assert_eq!(wrong, None, "that byte of line {line} is wrong: {}", blame());
        }
    }
}

/// A matrix in a back end's memory, with one more line before it and one after.
struct Lines<'a> {
    backend: &'a dyn Backend,
    dtype: DType,
    /// The axis along which its lines run, and the bytes from one to the next.
    axis: usize,
    pitch: i64,
    size: [u64; 2],
    first: u64,
    _memory: Allocation<'a>,
}

impl<'a> Lines<'a> {
    /// The most bytes of a line's guard band.
    const BAND: u64 = 256;

    fn new(backend: &'a dyn Backend, matrix: &Matrix, size: [u64; 2]) -> Self {
        let (dtype, axis) = (matrix.dtype, usize::from(matrix.strides[1] == 1));
        let (pitch, lines) = (matrix.strides[1 - axis] * i64::from(dtype.bytes()), size[1 - axis]);
        let memory = Allocation::new(backend, (lines + 2) * pitch.unsigned_abs(), Stream::default()).unwrap();
        let first = memory.address() + pitch.unsigned_abs() * if pitch < 0 { lines } else { 1 };
        Self { backend, dtype, axis, pitch, size, first, _memory: memory }
    }

    /// Each line's address and bytes, with poison outside the matrix and where there is no value.
    fn lines(&self, value: impl Fn([u64; 2]) -> Option<i64>) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let (bytes, lines, length) =
            (self.dtype.bytes(), self.size[1 - self.axis] as i64, self.size[self.axis]);
        (-1..=lines).map(move |line| {
            let with_band = self.pitch.unsigned_abs().min(length * u64::from(bytes) + Self::BAND);
            let mut data = vec![POISON; with_band as usize];
            let inside = if (0..lines).contains(&line) { 0..length } else { 0..0 };
            for (index, place) in inside.zip(data.chunks_mut(bytes as usize)) {
                let at = if self.axis == 1 { [line as u64, index] } else { [index, line as u64] };
                value(at).inspect(|&number| element::write_f64(self.dtype, number as f64, place));
            }
            (self.first.wrapping_add_signed(line * self.pitch), data)
        })
    }

    fn fill(&self, value: impl Fn([u64; 2]) -> Option<i64>) {
        for (address, data) in self.lines(value) {
            // SAFETY: the line lies in the allocation.
            unsafe { self.backend.upload(address, &data, Stream::default()) }.unwrap();
        }
    }
}
