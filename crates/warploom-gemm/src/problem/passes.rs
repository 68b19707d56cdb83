//! Passes that turn a product into the one that the main kernel computes.

use warploom_core::{Code, DType, Epilogue, Node, Reduction, Result, error};

use super::{EpilogueOp, Extra, Format, Gemm, Operand, Part, Placement, RUN, Scratch, Tensor, is_fp8};

/// What the multiplying instructions ask of their operands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Requirements {
    /// The type that is multiplied, and whether narrower ones can be widened to it as they are read.
    pub dtype: DType,
    pub widens: bool,
    /// The contiguous axis that is read fastest, and whether a tile with the other can be read at all.
    pub axis: usize,
    pub transposes: bool,
}

impl Requirements {
    /// The type in which an operand that holds `stored` is multiplied.
    pub(crate) fn dtype_for(self, stored: DType) -> DType {
        if is_fp8(self.dtype) && is_fp8(stored) { stored } else { self.dtype }
    }
}

/// A copy that must be made before the main kernel runs.
#[derive(Clone, Debug)]
pub(crate) struct Repacked {
    pub from: Tensor,
    pub to: Tensor,
    /// The side of the product that it is on.
    pub side: usize,
    /// The sizes of the copy's batch.
    pub batch: Vec<u64>,
    /// For each row of the copy, and for each column, its index in the original.
    pub gather: Option<Tensor>,
    pub k_order: Option<Tensor>,
    /// If the copy rounds activations: its scale for each row, and the format of the codes that it meets.
    pub rounding: Option<(Tensor, Code)>,
}

impl Gemm {
    /// The same product as `outputᵀ = operands[1] · operands[0]ᵀ`.
    pub(crate) fn transposed(mut self) -> Self {
        self.operands.reverse();
        self.size.swap(0, 1);
        self.epilogue.tensors_mut().chain([&mut self.output]).for_each(Tensor::transpose);
        for extra in &mut self.epilogue.extras {
            extra.reduction = extra.reduction.map(Reduction::transposed);
        }
        self
    }

    /// The product that reads the `chosen` operands from aligned copies which meet `requirements`, and those copies.
    pub(crate) fn repacked(
        mut self,
        chosen: [bool; 2],
        requirements: Requirements,
        scratch: &mut Scratch,
    ) -> Result<(Self, Vec<Repacked>)> {
        let is_copied = chosen.contains(&true);
        require!(
            !(is_copied && self.is_sum()),
            "the terms of this sum are read where they lie. Use repack=no."
        );
        let mut copies = Vec::new();
        for (side, is_chosen) in chosen.into_iter().enumerate() {
            if is_chosen {
                copies.extend(self.repack(side, requirements, scratch)?);
            } else if let Some(reason) = self.operands[side].repack_reason() {
                return Err(error!(
                    Unsupported,
                    "{reason}, which takes a repack. Leave repack to the planner."
                ));
            }
        }
        Ok((self, copies))
    }

    /// Replaces each part of the operand on `side` by a copy, all in one layout.
    fn repack(&mut self, side: usize, needs: Requirements, scratch: &mut Scratch) -> Result<Vec<Repacked>> {
        let (gather, k_order) =
            (self.operands[side].rows.gather.take(), self.operands[side].rows.k_order.take());
        let operand = &self.operands[side];
        let (data, has_codes) = (operand.data(), operand.codes().is_some());
        let met = self.operands[1 - side].codes().filter(|_| matches!(operand.format, Format::Rounded));
        let is_alone = !matches!(self.operands[1 - side].format, Format::Rounded);
        require!(
            is_alone,
            "beside rounded activations, the weight is not repacked. Leave repack to the planner."
        );
        let columns = data.size[1].next_multiple_of(met.map_or(1, |_| RUN.into()));
        let size = [gather.as_ref().unwrap_or(data).size[0], columns];
        require!(!size.contains(&0), "{} is empty, so there is nothing to repack", operand.name());
        let axis = if has_codes
            || met.is_some()
            || gather.is_some()
            || k_order.is_some()
            || operand.rows.group_ends.is_some()
        {
            1
        } else if self.k_ends().is_some() {
            0
        } else if needs.transposes && needs.axis == 1 && data.is_contiguous() && size[data.axis()] >= 16 {
            // Matrix atoms read such a tile as fast either way, and FMAs do not.
            data.axis()
        } else {
            needs.axis
        };
        let dtype = if needs.widens || has_codes { data.dtype } else { needs.dtype_for(data.dtype) };
        let mut batch = self.batch_of(data);
        for other in operand.parts[1..].iter().map(|part| &part.data).chain(&gather).chain(&k_order) {
            batch.iter_mut().zip(self.batch_of(other)).for_each(|(size, other)| *size = other.max(*size));
        }
        let copy = |part: &mut Part| {
            let to = scratch.take("copy", dtype, &batch, size, axis)?.with_whole_vectors();
            let from = part.data.clone();
            part.data = Tensor { name: from.name, ..to.clone() };
            let mut rounding = None;
            if let Some(codes) = met {
                let scales = scratch.take("a_scales", DType::F32, &batch, [size[0], 1], 0)?;
                rounding = Some((part.scales.insert(scales).clone(), codes.code));
            }
            Ok(Repacked {
                rounding,
                from,
                to,
                side,
                batch: batch.clone(),
                gather: gather.clone(),
                k_order: k_order.clone(),
            })
        };
        self.operands[side].constant = false;
        self.operands[side].parts.iter_mut().map(copy).collect()
    }

    /// The product that stores the bare accumulators of each of `slices` ranges of K, as a new outermost axis of the
    /// batch. Also gives where it stores them: one tensor, or in a gated product the gate's and up's.
    pub(crate) fn split(&self, slices: u32, scratch: &mut Scratch) -> Result<(Self, Vec<Tensor>)> {
        let (dtype, batch) = (self.accumulator_type(), [&[slices.into()], &self.batch[..]].concat());
        let mut operands = self.operands.clone();
        operands.iter_mut().for_each(Operand::broadcast_outermost);
        let partials = (0..operands[0].branches() * operands[1].branches())
            .map(|_| scratch.take("partial", dtype, &batch, self.output.size, self.output.axis()))
            .collect::<Result<Vec<_>>>()?;
        let mut output = partials[0].clone().with_whole_vectors();
        let (mut graph, mut extras) = (Epilogue::default(), Vec::new());
        if let Some(up) = partials.get(1) {
            let gate = std::mem::replace(&mut output, up.clone().with_whole_vectors());
            extras.push(Extra {
                node: graph.result(),
                tensor: gate,
                placement: Placement::Own,
                reduction: None,
                patch: [1; 2],
            });
            graph.push(Node::Up);
        }
        let epilogue = EpilogueOp::bare(graph, dtype, extras);
        Ok((Self { batch, operands, output, epilogue, marks: None, ..*self }, partials))
    }
}
