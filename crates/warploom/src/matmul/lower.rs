//! From NumPy's shapes to a [`Problem`].

use warploom_core::{Epilogue, Matrix, Node, Problem, Scalar, ensure, error};

use super::call::{Call, Source};
use super::{Matmul, Role};
use crate::tensor::{Layout, MAX_RANK, Region};
use crate::{DType, Result};

/// The sizes of a product, and which of M and N its output has an axis for.
struct Sizes {
    batch: Vec<u64>,
    m: Option<usize>,
    n: Option<usize>,
    k: usize,
}

impl Sizes {
    fn of(a: &[usize], b: &[usize]) -> Result<Self> {
        let refusal = |why: &str| error!(Invalid, "cannot multiply shapes {a:?} and {b:?}: {why}");
        let (a_batch, m, k) = match *a {
            [] => return Err(refusal("A has no axes")),
            [k] => (&[][..], None, k),
            [ref batch @ .., m, k] => (batch, Some(m), k),
        };
        let (b_batch, rows, n) = match *b {
            [] => return Err(refusal("B has no axes")),
            [k] => (&[][..], k, None),
            [ref batch @ .., k, n] => (batch, k, Some(n)),
        };
        if k != rows {
            let hint = if n == Some(k) { "; B would fit if transposed" } else { "" };
            return Err(refusal(&format!("A has {k} columns and B has {rows} rows{hint}")));
        }
        let size = |batch: &[usize], from_end: usize| {
            batch.iter().rev().nth(from_end).map_or(1, |&size| size as u64)
        };
        let broadcast = |axis| match (size(a_batch, axis), size(b_batch, axis)) {
            (1, size) | (size, 1) => Ok(size),
            (left, right) if left == right => Ok(left),
            (left, right) => Err(refusal(&format!("batches of {left} and {right} do not broadcast"))),
        };
        let batch = (0..a_batch.len().max(b_batch.len())).rev().map(broadcast).collect::<Result<_>>()?;
        Ok(Self { batch, m, n, k })
    }

    fn output(&self, dtype: DType) -> Result<Layout> {
        let (mut shape, mut rank) = ([0; MAX_RANK], 0);
        for size in self.batch.iter().map(|&size| size as usize).chain(self.m).chain(self.n) {
            shape[rank] = size;
            rank += 1;
        }
        Layout::dense(dtype, &shape[..rank])
    }

    /// `region` as a batch of matrices. `sizes` has `None` for an axis that a vector lacks, and any other axis
    /// that is missing or of size 1 is broadcast.
    fn matrix(&self, region: &Region, sizes: [Option<usize>; 2]) -> Matrix {
        let mut axes = region.layout.axes().rev();
        let mut stride = |wanted: usize| {
            axes.next().filter(|&(size, _)| size == wanted).map_or(0, |(_, stride)| stride as i64)
        };
        let column = sizes[1].map(&mut stride);
        let row = sizes[0].map(&mut stride);
        let mut batch_strides: Vec<_> = self.batch.iter().rev().map(|&size| stride(size as usize)).collect();
        batch_strides.reverse();
        // A vector is planned as the one line of a matrix that holds more.
        let across = |size: Option<usize>, stride: Option<i64>| {
            stride.map_or(1, |stride| stride.wrapping_mul(size.unwrap_or(1) as i64))
        };
        let strides = [row.unwrap_or(across(sizes[1], column)), column.unwrap_or(across(sizes[0], row))];
        Matrix { dtype: region.layout.dtype, strides, batch_strides, alignment: alignment(region) }
    }
}

/// As [`Matrix::alignment`] has it. Only the CPU, which does not mind, ever sees less than an element's.
pub(super) fn alignment(region: &Region) -> u32 {
    (1 << (region.address | u64::from(Matrix::MAX_ALIGNMENT)).trailing_zeros())
        .max(region.layout.dtype.bytes())
}

impl Matmul<'_> {
    pub(super) fn compute_type(&self) -> DType {
        match self.a.layout.dtype.promote(self.b.layout.dtype) {
            DType::F32 if self.tf32 => DType::TF32,
            dtype => dtype,
        }
    }

    /// A placeholder for the output that [`run`](Self::run) would allocate.
    pub(super) fn fresh_output(&self) -> Result<Region<'static>> {
        Sizes::of(self.a.layout.shape(), self.b.layout.shape())?
            .output(self.output_dtype())
            .map(Region::placeholder)
    }

    pub(super) fn lower(&self, output: &Region) -> Result<Call> {
        let sizes = Sizes::of(self.a.layout.shape(), self.b.layout.shape())?;
        self.validate(&sizes.output(output.layout.dtype)?, &output.layout)?;
        let Sizes { m, n, k, .. } = sizes;
        let (epilogue, sources, scalars) = self.epilogue();
        let operand = |source: &Source| match *source {
            Source::Given(index) => sizes.matrix(&self.operands[index].1, [m, n]),
            Source::Output => sizes.matrix(output, [m, n]),
        };
        let mut problem = Problem {
            m: m.unwrap_or(1) as u64,
            n: n.unwrap_or(1) as u64,
            k: if self.alpha == 0.0 { 0 } else { k as u64 },
            compute: self.compute_type(),
            a: sizes.matrix(&self.a, [m, Some(k)]),
            b: sizes.matrix(&self.b, [Some(k), n]),
            output: sizes.matrix(output, [m, n]),
            operands: sources.iter().map(operand).collect(),
            epilogue,
            options: self.options,
            batch: sizes.batch,
        };
        fold_batch(&mut problem);
        Ok(Call { problem, plan: self.plan.clone(), sources, scalars })
    }

    fn validate(&self, wanted: &Layout, output: &Layout) -> Result<()> {
        let (shape, dtype) = (wanted.shape(), output.dtype);
        ensure!(
            output.shape() == shape,
            Invalid,
            "out has shape {:?}, but the product has {shape:?}",
            output.shape()
        );
        if let Some(asked) = self.out_dtype {
            ensure!(asked == dtype, Invalid, "out holds {dtype}, but out_dtype is {asked}");
        }
        ensure!(
            output.is_one_to_one(),
            Invalid,
            "out overlaps itself: it has shape {shape:?} and strides {:?}",
            output.strides()
        );
        for (role, operand) in &self.operands {
            let given = operand.layout.shape();
            let fits =
                given.iter().rev().zip(shape.iter().rev()).all(|(given, size)| given == size || *given == 1);
            ensure!(
                fits && given.len() <= shape.len(),
                Invalid,
                "{} has shape {given:?}, which does not broadcast to the output's {shape:?}",
                role.name()
            );
        }
        ensure!(
            self.options.core_limit != Some(0),
            Invalid,
            "the core limit is 0; a product needs at least 1"
        );
        Ok(())
    }

    /// The options as a graph, with where its operands come from and the values of its scalars.
    fn epilogue(&self) -> (Epilogue, Vec<Source>, Vec<Scalar>) {
        let (mut graph, mut sources, mut scalars) = (Epilogue::default(), Vec::new(), Vec::new());
        let mut scale = |graph: &mut Epilogue, factor: f64| {
            if factor != 1.0 && factor != 0.0 {
                let float = self.compute_type().is_float() || factor as i64 as f64 != factor;
                let value = graph.result();
                let scalar = graph.push(Node::Scalar { index: scalars.len(), float });
                graph.push(Node::Multiply(scalar, value));
                scalars.push(if float { Scalar::Float(factor) } else { Scalar::Integer(factor as i64) });
            }
        };
        scale(&mut graph, self.alpha);
        let given = |wanted| self.operands.iter().position(|(role, _)| *role == wanted).map(Source::Given);
        let addend = if self.adds_in_place { Some(Source::Output) } else { given(Role::Addend) };
        for (source, factor) in [(addend, self.beta), (given(Role::Bias), 1.0)] {
            if let Some(source) = source.filter(|_| factor != 0.0) {
                let sum = graph.result();
                graph.push(Node::Operand(sources.len()));
                sources.push(source);
                scale(&mut graph, factor);
                graph.push(Node::Add(sum, graph.result()));
            }
        }
        if let Some(activation) = self.activation {
            graph.push(Node::Activate(activation, graph.result()));
        }
        (graph, sources, scalars)
    }
}

/// Leaves as few batch axes as the strides allow. A batch that shares one B becomes more rows of one product,
/// which fills tiles that a linear layer's `[batch, 1, K]` input would leave almost empty.
fn fold_batch(problem: &mut Problem) {
    if problem.batch.is_empty() || problem.is_empty() {
        return;
    }
    let Problem { batch, m, a, b, output, operands, .. } = problem;
    let mut matrices: Vec<_> = [b, a, output].into_iter().chain(operands).collect();
    let follows = |outer: i64, size: u64, inner: i64| inner.checked_mul(size as i64) == Some(outer);
    for axis in (0..batch.len()).rev() {
        let joins = |size: u64| {
            matrices
                .iter()
                .all(|matrix| follows(matrix.batch_strides[axis], size, matrix.batch_strides[axis + 1]))
        };
        if batch[axis] == 1 || batch.get(axis + 1).is_some_and(|&size| joins(size)) {
            let size = batch.remove(axis);
            batch.get_mut(axis).into_iter().for_each(|inner| *inner *= size);
            matrices.iter_mut().for_each(|matrix| _ = matrix.batch_strides.remove(axis));
        }
    }
    let (b, rows) = matrices.split_first_mut().expect("B is first");
    let Some(last) = batch.len().checked_sub(1) else { return };
    let continues =
        |matrix: &&mut Matrix| *m == 1 || follows(matrix.batch_strides[last], *m, matrix.strides[0]);
    if b.batch_strides[last] == 0 && rows.iter().all(continues) {
        for matrix in rows {
            let stride = matrix.batch_strides.remove(last);
            matrix.strides[0] = if *m == 1 { stride } else { matrix.strides[0] };
        }
        b.batch_strides.remove(last);
        *m *= batch.remove(last);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TensorView;

    fn sizes(a: TensorView, b: &[usize]) -> (Vec<u64>, u64) {
        let matmul = Matmul::new(a, TensorView::placeholder(DType::F32, b).unwrap());
        let problem = matmul.lower(&matmul.fresh_output().unwrap()).unwrap().problem;
        (problem.batch, problem.m)
    }

    #[test]
    fn batches_fold_as_far_as_their_strides_allow() {
        let a = TensorView::placeholder(DType::F32, [2, 1, 3, 5, 7]).unwrap();
        assert_eq!(sizes(a, &[7, 4]), (vec![], 30));
        assert_eq!(sizes(a, &[2, 1, 3, 7, 4]), (vec![6], 5));
        assert_eq!(sizes(a, &[3, 7, 4]), (vec![2, 3], 5));
        assert_eq!(sizes(a, &[2, 1, 1, 7, 4]), (vec![2], 15));
        assert_eq!(sizes(a.narrow(3, 0..4).unwrap(), &[7, 4]), (vec![6], 4));
        assert_eq!(sizes(a.narrow(3, 4..5).unwrap(), &[7, 4]), (vec![], 6));
    }
}
