//! The kernel for floating matrices that are too small or too narrow to be worth packing.
//!
//! Each row of the output is one or two masked vectors. Where there is no epilogue, a whole series of matrices
//! is multiplied in one loop.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice_mut, pod_read_unaligned};
use warploom_core::{DType, Format, Problem, Rows};

use super::{Finish, Kernel};
use crate::copy;
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::operand::Operand;
use crate::pack::Packer;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{Simd, prefetch, total, unrolled, with_isa, with_rows};
use crate::view::{Series, SeriesMut, View, ViewMut, pieces};

/// The largest M, N and K of operands that have to be converted or transposed first.
const SIDE: usize = 32;
const DEPTH: usize = 64;
/// No sum is longer. The other kernels add in slices, which loses less.
const LONGEST: u64 = 8192;
/// About how many elements of A, B and the output make a tile.
const TILE_ELEMENTS: usize = 1 << 14;
/// How many bytes ahead a tall A and its output are prefetched.
const AHEAD: usize = 4096;

fn has_plain_floats(problem: &Problem) -> bool {
    [&problem.a, &problem.b].iter().all(|it| it.format == Format::Plain && it.rows == Rows::default())
        && problem.sum_type().is_float()
        && problem.k > 0
        && !problem.options.batch_invariant
}

/// Whether [`Small`] takes the problem's matrices.
pub(super) fn suits(problem: &Problem) -> bool {
    problem.m.max(problem.n) <= SIDE as u64 && problem.k <= DEPTH as u64 && has_plain_floats(problem)
}

/// Whether [`multiply`] can and should write the problem's output itself.
pub(crate) fn suits_directly(problem: &Problem) -> bool {
    let Problem { m, n, k, ref output, .. } = *problem;
    let is_dense = |stride| n == 1 || stride == 1;
    let is_short = (m <= 8 && k <= 16) || (m <= 4 && n <= 16 && k <= LONGEST);
    let is_sum = |dtype: DType| dtype.sum_type() == problem.sum_type() && dtype.bytes() >= 4;
    let needs_no_stage = ((n <= SIDE as u64 && k <= DEPTH as u64)
        || (is_short && is_dense(problem.b.data().strides[0])))
        && is_dense(output.strides[1])
        && [problem.a.data(), problem.b.data(), output].iter().all(|matrix| is_sum(matrix.dtype))
        && has_plain_floats(problem);
    (needs_no_stage || suits(problem)) && problem.epilogue.is_identity() && !problem.is_gated()
}

/// The shape of a tile for [`multiply`], and how many matrices it spans.
pub(crate) fn tile([m, n, k]: [usize; 3]) -> ([usize; 2], usize) {
    let columns = n.min(1024);
    let rows = m.min((TILE_ELEMENTS / (k + columns)).max(8));
    ([rows, columns], (TILE_ELEMENTS / ((rows + columns) * k + rows * columns)).max(1))
}

/// Room for converted matrices of A, of B or of the output.
const STAGE_BYTES: usize = SIDE * DEPTH * size_of::<f64>();
/// The scratch that [`multiply`] takes.
pub(crate) const SCRATCH_BYTES: usize = 3 * STAGE_BYTES;

/// Multiplies each matrix of `a` by its transposed partner in `b`, in the packer's element, and rounds into `output`.
pub(crate) fn multiply(packer: Packer, a: Series, b: Series, mut output: SeriesMut, mut scratch: Scratch) {
    match packer.element {
        DType::F32 => {
            with_isa!(packer.set, |isa| staged::<_, f32>(isa, packer, [a, b], &mut output, &mut scratch))
        }
        _ => with_isa!(packer.set, |isa| staged::<_, f64>(isa, packer, [a, b], &mut output, &mut scratch)),
    }
}

/// Converts or transposes what is not as [`in_registers`] needs it, as many matrices at a time as the stages hold.
fn staged<I: Simd<T>, T: Number>(
    isa: I,
    packer: Packer,
    [a, b]: [Series; 2],
    output: &mut SeriesMut,
    scratch: &mut Scratch,
) {
    let (first_a, first_b, count) = (a.get(0), b.get(0), a.len());
    let ([m, k], [n, _]) = (first_a.shape(), first_b.shape());
    let is_a_ready = packer.keeps(first_a.dtype());
    let is_b_ready = packer.keeps(first_b.dtype())
        && (takes_dots(first_a, first_b) || first_b.transposed().has_dense_rows());
    let first_output = output.get(0);
    let is_output_ready =
        packer.keeps(first_output.as_view().dtype()) && first_output.as_view().has_dense_rows();
    if is_a_ready && is_b_ready && is_output_ready {
        return in_registers::<I, T>(isa, a, b, output.take(0..count));
    }
    let room = STAGE_BYTES / size_of::<T>();
    let largest = [(is_a_ready, m * k), (is_b_ready, k * n), (is_output_ready, m * n)]
        .map(|(is_ready, size)| if is_ready { 1 } else { size });
    let [stage_a, stage_b, stage_sums] = [(); 3].map(|()| scratch.take::<T>(STAGE_BYTES / size_of::<T>()));
    for matrices in pieces(count, room / largest.into_iter().max().unwrap_or(1)) {
        let (a, b) = (a.take(matrices.clone()), b.take(matrices.clone()));
        let a = if is_a_ready { a } else { load(isa, a, stage_a) };
        let b = if is_b_ready { b } else { load(isa, b.transposed(), stage_b).transposed() };
        let mut output = output.take(matrices.clone());
        if is_output_ready {
            in_registers::<I, T>(isa, a, b, output);
            continue;
        }
        let sums = &mut stage_sums[..matrices.len() * m * n];
        in_registers::<I, T>(isa, a, b, SeriesMut::of_dense(sums, [m, n]));
        match output.as_one_row() {
            Some(row) => copy::store(isa, sums, row),
            None => (0..)
                .zip(sums.chunks(m * n))
                .for_each(|(index, sums)| copy::store(isa, sums, output.get(index))),
        }
    }
}

/// Converts the matrices of `source` into dense ones in `stage`.
fn load<'a, I: Simd<T>, T: Number>(isa: I, source: Series, stage: &'a mut [T]) -> Series<'a> {
    let (first, count) = (source.get(0), source.len());
    let shape @ [rows, columns] = first.shape();
    let (step, source) = if source.is_constant() { (0, first.into()) } else { (rows * columns, source) };
    if let Some(row) = source.as_one_row() {
        copy::load(isa, row, stage, 0);
    } else if first.dtype() == T::DTYPE && source.len() > 4 {
        // The innermost loop is over matrices, as in `in_registers`.
        let source = source.of::<T>();
        for row in 0..rows {
            for column in 0..columns {
                for (index, target) in (0..source.len()).zip(stage.chunks_exact_mut(step)) {
                    target[row * columns + column] =
                        pod_read_unaligned(source.get(index).run(row, column, 1));
                }
            }
        }
    } else {
        for (index, target) in (0..source.len()).zip(stage.chunks_mut(rows * columns)) {
            copy::load(isa, source.get(index), target, columns);
        }
    }
    Series::of_dense(stage, shape, step, count)
}

/// Whether vectors should run along K, because one operand is a single row.
fn takes_dots(a: View, b: View) -> bool {
    let ([m, k], [n, _]) = (a.shape(), b.shape());
    m.min(n) == 1 && k >= 8 && a.has_dense_rows() && b.has_dense_rows()
}

fn in_registers<I: Simd<T>, T: Number>(isa: I, a: Series, b: Series, mut sums: SeriesMut) {
    let ([m, k], [n, _]) = (a.get(0).shape(), b.get(0).shape());
    macro_rules! vectorized {
        ($function:expr) => {
            isa.vectorize(
                #[inline(always)]
                move || {
                    // The innermost loop is over matrices, so that it works out no addresses, but only as many as L1
                    // holds.
                    for matrices in pieces(a.len(), 1 + 1024 / ((m + n) * k + m * n)) {
                        $function(isa, a.of::<T>(), b.of::<T>(), sums.of::<T>(), matrices);
                    }
                },
            )
        };
    }
    if takes_dots(a.get(0), b.get(0)) {
        return vectorized!(along_k::<I, T>);
    }
    // The tallest strips of rows, among those that overlap least to within a 64th.
    let height = if m <= 6 {
        m
    } else {
        (4..=6).rev().min_by_key(|&height| m.next_multiple_of(height) * 64 / m).unwrap_or(6)
    };
    with_rows!(height, at most 6, |ROWS| vectorized!(along_n::<I, T, ROWS>));
}

/// Multiplies strips of `ROWS` rows by up to two vectors of columns at a time.
#[inline(always)]
fn along_n<I: Simd<T>, T: Number, const ROWS: usize>(
    isa: I,
    a: Series,
    b: Series,
    mut sums: SeriesMut,
    matrices: Range<usize>,
) {
    for columns in pieces(b.get(0).shape()[0], 2 * I::LANES) {
        if columns.len() > I::LANES {
            strips::<I, T, ROWS, 2>(isa, [a, b], &mut sums, matrices.clone(), columns);
        } else {
            strips::<I, T, ROWS, 1>(isa, [a, b], &mut sums, matrices.clone(), columns);
        }
    }
}

/// Adds multiples of some `columns` of B's rows, which take `VECTORS` vectors, to the accumulators of each strip.
#[inline(always)]
fn strips<I: Simd<T>, T: Number, const ROWS: usize, const VECTORS: usize>(
    isa: I,
    [a, b]: [Series; 2],
    sums: &mut SeriesMut,
    matrices: Range<usize>,
    columns: Range<usize>,
) {
    let ([m, k], size, mut top) = (a.get(0).shape(), size_of::<I::Vector>(), 0);
    while top < m {
        // A last strip overlaps the one before it.
        top = top.min(m - ROWS);
        if m > SIDE {
            for rows in [a.get(matrices.start), sums.get(matrices.start).as_view()] {
                let strip = rows.address(top, 0).addr()..rows.address(top + ROWS, 0).addr();
                for line in strip.step_by(CACHE_LINE).take(4 * ROWS) {
                    prefetch(std::ptr::without_provenance::<u8>(line.wrapping_add(AHEAD)));
                }
            }
        }
        for index in matrices.clone() {
            let (a, b, mut sums) = (a.get(index), b.get(index).transposed(), sums.get(index));
            let mut accumulators = [[I::Vector::zeroed(); VECTORS]; ROWS];
            for step in 0..k {
                let bytes = b.run(step, columns.start, columns.len());
                let mut b = [isa.load_partial(&bytes[(VECTORS - 1) * size..]); VECTORS];
                if VECTORS == 2 {
                    b[0] = pod_read_unaligned(&bytes[..size]);
                }
                for (row, accumulators) in accumulators.iter_mut().enumerate() {
                    let a = isa.splat(pod_read_unaligned(a.run(top + row, step, 1)));
                    for vector in 0..VECTORS {
                        accumulators[vector] = isa.mul_add(a, b[vector], accumulators[vector]);
                    }
                }
            }
            unrolled!(row in ROWS => {
                let (whole, last) = sums.run(top + row, columns.start, columns.len()).split_at_mut((VECTORS - 1) * size);
                whole.copy_from_slice(bytemuck::cast_slice(&[accumulators[row][0]][..VECTORS - 1]));
                isa.store_partial(accumulators[row][VECTORS - 1], last);
            });
        }
        top += ROWS;
    }
}

/// Takes the dot product of each pair of rows.
#[inline(always)]
fn along_k<I: Simd<T>, T: Number>(isa: I, a: Series, b: Series, mut sums: SeriesMut, matrices: Range<usize>) {
    let ([m, k], [n, _]) = (a.get(0).shape(), b.get(0).shape());
    for row in 0..m {
        for column in 0..n {
            for index in matrices.clone() {
                let sum: T = dot(isa, a.get(index).run(row, 0, k), b.get(index).run(column, 0, k));
                sums.get(index).run(row, column, 1).copy_from_slice(bytemuck::bytes_of(&sum));
            }
        }
    }
}

#[inline(always)]
fn dot<I: Simd<T>, T: Number>(isa: I, mut a: &[u8], mut b: &[u8]) -> T {
    let (size, mut four) = (size_of::<I::Vector>(), [I::Vector::zeroed(); 4]);
    while a.len() >= 4 * size {
        for accumulator in &mut four {
            let (x, y) = (pod_read_unaligned(&a[..size]), pod_read_unaligned(&b[..size]));
            (*accumulator, a, b) = (isa.mul_add(x, y, *accumulator), &a[size..], &b[size..]);
        }
    }
    let mut lanes = isa.add(isa.add(four[0], four[1]), isa.add(four[2], four[3]));
    while !a.is_empty() {
        let length = a.len().min(size);
        lanes = isa.mul_add(isa.load_partial(&a[..length]), isa.load_partial(&b[..length]), lanes);
        (a, b) = (&a[length..], &b[length..]);
    }
    total(cast_slice_mut(&mut [lanes]))
}

/// The same loops for small matrices of any floating type and with any epilogue.
pub(super) struct Small(pub Packer);

impl Kernel for Small {
    fn granule(&self) -> [usize; 2] {
        [SIDE; 2]
    }

    fn scratch_bytes(&self, _: [usize; 2], _: usize) -> usize {
        Scratch::bytes::<u64>(SIDE * SIDE) + SCRATCH_BYTES
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, _: &Interrupt, finish: Finish) {
        let [a, b] = [a, b].map(|operand| operand.plain().expect("this kernel suits the operands"));
        let (sums, shape) = (scratch.take::<u64>(SIDE * SIDE), [a.shape()[0], b.shape()[0]]);
        multiply(self.0, a.into(), b.into(), ViewMut::of_rows(self.0.element, sums, shape).into(), scratch);
        finish([0, 0], View::of_rows(self.0.element, sums, shape, shape[1]));
    }
}
