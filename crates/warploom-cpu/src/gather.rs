//! Copies the chosen rows of A side by side, which costs little beside multiplying them.

use warploom_core::{DType, Gather, HostInputs, HostMatrix, Matrix, Problem, Result, element, error};

use crate::view::Batch;

/// The same product with no gather, and the bytes of its A.
pub(crate) fn gather(problem: &Problem, gather: &Gather, inputs: &HostInputs) -> Result<(Problem, Vec<u8>)> {
    let Problem { m, k, ref batch, .. } = *problem;
    let indices = side_input(inputs, problem.gather_input())?;
    let indices = Batch::new("the row indices", &gather.indices, batch, [m, 1], indices)?;
    let source = Batch::new("A", &problem.a, batch, [gather.rows, k], inputs.a)?;

    let size = problem.a.dtype.bytes() as usize;
    let length = [m, k, size as u64].into_iter().fold(problem.batch_count(), u64::saturating_mul);
    let mut bytes = bytemuck::try_zeroed_vec(length.try_into().unwrap_or(usize::MAX))
        .map_err(|()| error!(OutOfMemory, "cannot allocate {length} bytes for the gathered rows"))?;
    for (place, target) in bytes.chunks_exact_mut((k as usize * size).max(1)).enumerate() {
        let (matrix, row) = (place / m as usize, place % m as usize);
        let index =
            element::read(gather.indices.dtype, indices.matrix(matrix).run(row, 0, 1)).bits(DType::I64);
        if index < gather.rows {
            let source = source.matrix(matrix);
            let run = if source.has_dense_rows() { k as usize } else { 1 };
            for (piece, target) in target.chunks_exact_mut(run * size).enumerate() {
                target.copy_from_slice(source.run(index as usize, piece * run, run));
            }
        }
    }
    let a = Matrix::dense(problem.a.dtype, batch, [m, k]);
    Ok((Problem { a, gather: None, ..problem.clone() }, bytes))
}

/// A side input that cannot be the output.
pub(crate) fn side_input<'a>(inputs: &HostInputs<'a>, index: usize) -> Result<HostMatrix<'a>> {
    inputs.operands.get(index).copied().flatten().ok_or_else(|| error!(Invalid, "input {index} is missing"))
}
