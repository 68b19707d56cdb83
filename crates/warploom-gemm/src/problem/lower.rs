//! From the caller's [`Problem`] to a [`Gemm`].

use warploom_core::{DType, Format as Stored, OperandId, Options, Problem, Result, Slot};
use warploom_kernel::{Capability, Target};

use super::terms::USUAL_STAGE;
use super::{Codes, EpilogueOp, Format, Gemm, Operand, Part, Rows, SIZE_LIMIT, Tensor, Term, is_chained};

impl Gemm {
    /// Refuses a `problem` that no kernel on `target` could compute. Of a sum that [`is_chained`], this is the last link.
    pub(crate) fn new(problem: &Problem, target: &Target) -> Result<Self> {
        if is_chained(problem, target) {
            return Self::new(&problem.chain().pop().expect("a chain has links").problem, target);
        }
        let &Problem { m, n, k, .. } = problem;
        let compute = if problem.is_fp8() { problem.b.data().dtype } else { problem.compute };
        check_types(problem, target)?;
        problem.expect_weight_in_b()?;
        let operands = OperandId::BOTH.map(|id| Operand::new(problem, id));
        let (rows, columns) = (m.max(operands[0].data().size[0]), n * u64::from(operands[1].branches()));
        let fits = rows.max(columns).max(problem.whole_k()) < SIZE_LIMIT;
        require!(fits, "{rows}x{columns}x{k}: on a GPU, sizes are below {SIZE_LIMIT}");
        let longest = problem.epilogue.tables.iter().flat_map(|table| table.shape).fold(0, u64::max);
        require!(
            longest < SIZE_LIMIT,
            "an indexed operand has an axis of {longest}: on a GPU, sizes are below {SIZE_LIMIT}"
        );
        let (epilogue, output) = EpilogueOp::new(problem);
        let sms = target.hardware.sm_count;
        let mut gemm = Self {
            batch: problem.batch.clone(),
            size: [m, columns, k],
            compute,
            operands,
            output,
            epilogue,
            marks: None,
            batch_invariant: problem.options.batch_invariant,
            may_round: super::rounded::may_round(problem),
            sms: problem.options.core_limit.unwrap_or(sms).clamp(1, sms),
            scratch_limit: problem.options.scratch_limit.unwrap_or(Options::SCRATCH_LIMIT),
            sibling_columns: problem.options.sibling_columns,
        };
        gemm.allow_for_groups();
        gemm.allow_for_k_groups();
        gemm.merge_batch_axes();
        Ok(gemm.with_terms_on(USUAL_STAGE))
    }

    fn allow_for_groups(&mut self) {
        if self.grouped_axis().is_none() {
            return;
        }
        self.size[0] = self.rows_of_a_matrix(self.size[0]);
        // An earlier kernel may be writing the ranges, which say what to load.
        self.operands.iter_mut().for_each(|operand| operand.constant = false);
        let by_rows = [&mut self.operands[0].parts[0].data, &mut self.output];
        for tensor in self.epilogue.tensors_mut().chain(by_rows).filter(|tensor| tensor.axis() == 0) {
            // A group may start at any row.
            tensor.alignment = tensor.dtype.bytes();
        }
    }

    fn allow_for_k_groups(&mut self) {
        if self.k_ends().is_none() {
            return;
        }
        self.size[2] = self.size[2].div_ceil(self.batch_count().max(1));
        for operand in &mut self.operands {
            operand.constant = false;
            for data in operand.parts.iter_mut().map(|part| &mut part.data).filter(|data| data.axis() == 1) {
                // A group may start and end at any step.
                data.alignment = data.dtype.bytes();
            }
        }
    }

    pub(super) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let operands = self.operands.iter_mut().flat_map(Operand::tensors_mut);
        operands.chain(self.epilogue.all_tensors_mut()).chain([&mut self.output])
    }

    /// Drops batch axes of size 1, and joins neighbours that every tensor steps through evenly.
    fn merge_batch_axes(&mut self) {
        for axis in (0..self.batch.len()).rev() {
            let inner = self.batch.get(axis + 1).map(|&size| size as i64);
            let is_even = |strides: &[i64]| {
                inner.is_some_and(|size| strides[axis] == strides[axis + 1].wrapping_mul(size))
            };
            if self.batch[axis] == 1 || self.tensors_mut().all(|tensor| is_even(&tensor.batch_strides)) {
                let size = self.batch.remove(axis);
                self.tensors_mut().for_each(|tensor| _ = tensor.batch_strides.remove(axis));
                if let Some(inner) = self.batch.get_mut(axis) {
                    *inner = inner.saturating_mul(size);
                }
            }
        }
    }
}

impl Operand {
    /// Leaves out whatever an empty product would not read. Zero times any scale counts as zero.
    pub(super) fn new(problem: &Problem, id: OperandId) -> Self {
        let (Problem { m, k, .. }, operand, bind) = (problem, &problem[id], |slot| bind(problem, slot));
        let (is_read, has_rows) = (*m > 0 && *k > 0, problem.shape(Slot::Data(OperandId::A, 0))[0] > 0);
        let format = match operand.format {
            Stored::BlockScaled(scales) if *k > 0 && has_rows => {
                Format::BlockScaled { span: scales.span as u32 }
            }
            Stored::Codes(packing) if *k > 0 => {
                // Every tile divides the size that stands for a whole row.
                let group_size = if packing.group >= *k { 1 << 31 } else { packing.group as u32 };
                Format::Codes(Codes { code: packing.code, group_size, bounded: packing.bounded })
            }
            _ => Format::Plain,
        };
        let of_format = |slot| bind(slot).filter(|_| !matches!(format, Format::Plain));
        // What a loader may assume of one part must hold for all.
        let alignment = operand.parts.iter().map(|part| part.data.alignment).min();
        let part = |index| {
            let mut data = Tensor { alignment: alignment?, ..bind(Slot::Data(id, index))? };
            if operand.rows.gather.is_some() && !is_read {
                data = Tensor::bound(data.name, id as usize, operand.data(), [*m, *k]);
            }
            Some(Part::new(data, |sidecar| of_format(sidecar.slot(id, index))))
        };
        let rows = Rows {
            gather: bind(Slot::Indices(id)).filter(|_| is_read),
            scale_gather: of_format(Slot::Indices(id)),
            group_ends: bind(Slot::Ends(id)),
            k_ends: bind(Slot::KEnds(id)),
            k_order: bind(Slot::Order(id)).filter(|_| is_read),
        };
        let parts = (0..operand.parts.len()).filter_map(part).collect();
        let (terms, arrangement, constant) = (Term::all(problem, id), operand.arrangement, operand.constant);
        Self { id, parts, terms, arrangement, format, rows, constant }
    }
}

/// The tensor in `slot` of `problem`, if it has one.
pub(super) fn bind(problem: &Problem, slot: Slot) -> Option<Tensor> {
    Some(Tensor::bound(slot.name(), problem.binding(slot)?, problem.matrix(slot)?, problem.shape(slot)))
}

fn check_types(problem: &Problem, target: &Target) -> Result<()> {
    let outputs = || problem.results().map(|result| result.matrix);
    let floats_to_i64 =
        outputs().any(|output| output.dtype == DType::I64) && problem.epilogue_type().is_float();
    require!(problem.compute != DType::I64 && !floats_to_i64, "i64 products run only on the CPU");
    let tables = problem.epilogue.tables.iter().map(|table| &table.matrix);
    let doubles =
        problem.operands.iter().chain(tables).chain(outputs()).any(|matrix| matrix.dtype == DType::F64);
    let supported = target.has(Capability::F64) || !(doubles || problem.compute == DType::F64);
    require!(supported, "{} has no f64. Use f32, or the CPU.", target.name);
    Ok(())
}
