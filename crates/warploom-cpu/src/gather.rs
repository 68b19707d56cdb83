//! Copies A where it is gathered, scaled or to meet a packed weight, which costs little beside multiplying it.

use warploom_core::OperandId::A;
use warploom_core::{BlockScales, DType, HostInputs, Matrix, Operand, Problem, Result, Slot, element, error};

use crate::copy;
use crate::decode::{self, RUN};
use crate::simd::Processor;
use crate::view::{Batch, View};

/// The same product with a plain A that is not gathered, and that A's bytes. That of a quantised product holds f32, already scaled,
/// or in the order of a packed weight's decoded runs and padded to whole ones.
pub(crate) fn copy_a(
    processor: impl Processor,
    problem: &Problem,
    inputs: &HostInputs,
) -> Result<(Problem, Vec<u8>)> {
    let Problem { m, k, ref batch, .. } = *problem;
    let [rows, _] = problem.shape(Slot::Data(A, 0));
    let span = problem.a.format.scale_block().map_or(1, |[span, _]| span);
    let source = Batch::new("A", problem.a.data(), batch, [rows, k], inputs.a)?;
    let indices = bind("the row indices", Slot::Indices(A), problem, inputs)?;
    let scales = bind("A's scales", Slot::Scales(A, 0), problem, inputs)?;
    let order = bind("the order of K", Slot::Order(A), problem, inputs)?.map(|order| order.matrix(0));
    let order: Option<Vec<_>> = order.map(|order| (0..k as usize).map(|step| index(order, step)).collect());
    let places = problem.b.format.packing().map(|packing| decode::places(packing.code));

    let dtype = if problem.is_quantized() { DType::F32 } else { problem.a.data().dtype };
    let depth = if places.is_some() { k.next_multiple_of(RUN as u64) } else { k };
    let count = if problem.is_grouped() { 1 } else { problem.batch_count() };
    let length = [m, depth, dtype.bytes().into()].into_iter().fold(count, u64::saturating_mul);
    let mut bytes = bytemuck::try_zeroed_vec(length.try_into().unwrap_or(usize::MAX))
        .map_err(|()| error!(OutOfMemory, "cannot allocate {length} bytes for a copy of A"))?;
    let mut values = vec![0.0_f32; if problem.is_quantized() && length > 0 { k as usize } else { 0 }];
    for (place, target) in
        bytes.chunks_exact_mut((depth as usize * dtype.bytes() as usize).max(1)).enumerate()
    {
        let (matrix, row) = (place / m as usize, place % m as usize);
        let row = indices.as_ref().map_or(row, |indices| index(indices.matrix(matrix), row));
        if row as u64 >= rows {
            continue;
        }
        let source = source.matrix(matrix).part(row..row + 1, 0..k as usize);
        if !problem.is_quantized() {
            copy_bytes(source, target);
            continue;
        }
        copy::load(processor, source, &mut values, 0);
        if let Some(scales) = &scales {
            scale(&mut values, scales.matrix(matrix), row / span as usize);
        }
        if let Some(order) = &order {
            // A column that A lacks is zeros.
            values = order.iter().map(|&column| values.get(column).copied().unwrap_or(0.0)).collect();
        }
        match &places {
            None => target.copy_from_slice(bytemuck::cast_slice(&values)),
            Some(places) => arrange(&values, places, target),
        }
    }
    let mut a = Matrix::dense(dtype, batch, [m, depth]);
    if problem.is_grouped() {
        a.batch_strides.fill(0);
    }
    let mut a = Operand::plain(a);
    a.rows.groups.clone_from(&problem.a.rows.groups);
    Ok((Problem { a, k: depth, ..problem.clone() }, bytes))
}

/// One of a list of integers. A negative one comes out too large for anything.
pub(crate) fn index(list: View, place: usize) -> usize {
    element::read(list.dtype(), list.run(place, 0, 1)).bits(DType::I64).try_into().unwrap_or(usize::MAX)
}

fn copy_bytes(row: View, target: &mut [u8]) {
    let run = if row.has_dense_rows() { row.shape()[1] } else { 1 };
    for (piece, target) in target.chunks_exact_mut(run * row.dtype().bytes() as usize).enumerate() {
        target.copy_from_slice(row.run(0, piece * run, run));
    }
}

fn scale(values: &mut [f32], scales: View, row: usize) {
    for (block, values) in values.chunks_mut(BlockScales::DEPTH as usize).enumerate() {
        let scale = element::read_f64(scales.dtype(), scales.run(row, block, 1)) as f32;
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Puts each run of a row in the order of a decoded one.
fn arrange(values: &[f32], places: &[usize; RUN], target: &mut [u8]) {
    let runs = target.as_chunks_mut().0.as_chunks_mut::<RUN>().0;
    for (run, values) in runs.iter_mut().zip(values.chunks(RUN)) {
        for (&place, value) in places.iter().zip(values) {
            run[place] = value.to_ne_bytes();
        }
    }
}

/// The input in `slot`, if `problem` has one. Errors call it `name`. B's tensors come transposed, with K down their
/// rows, as the kernels read them.
pub(crate) fn bind<'a>(
    name: &str,
    slot: Slot,
    problem: &Problem,
    inputs: &HostInputs<'a>,
) -> Result<Option<Batch<'a>>> {
    let Some(matrix) = problem.matrix(slot) else { return Ok(None) };
    let data = inputs.get(problem, slot).ok_or_else(|| error!(Invalid, "no data was given for {name}"))?;
    let [rows, columns] = problem.shape(slot);
    match slot.operand() {
        Some(A) | None => Batch::new(name, matrix, &problem.batch, [rows, columns], data),
        Some(_) => Batch::new(name, &matrix.transposed(), &problem.batch, [columns, rows], data),
    }
    .map(Some)
}
