//! Sums of products in one kernel. The terms lie end to end along K, each from a whole stage on, and only the producer
//! knows where one ends.

use warploom_core::{DType, OperandId, Problem, Slot};
use warploom_kernel::{Capability, Target, TensorMap};

use super::lower::bind;
use super::{Gemm, Operand, Tensor};

/// The most tensor maps of further terms, which leaves room among a kernel's parameters for the epilogue's.
const MOST_MAPS: usize = 12;

/// The K of a usual stage, to which terms are padded until a plan says otherwise.
pub(super) const USUAL_STAGE: u32 = 64;

/// An operand's matrices in a further term of the sum.
#[derive(Clone, Debug)]
pub(crate) struct Term {
    /// One for each of the operand's parts.
    pub parts: Vec<Tensor>,
    /// Where it starts along the kernel's K.
    pub start: u64,
}

/// Whether `problem` is a sum that takes a kernel for each term on `target`. One kernel takes terms of 16 bits that TMA
/// can bring into the same stages.
pub(crate) fn is_chained(problem: &Problem, target: &Target) -> bool {
    if problem.terms.is_empty() {
        return false;
    }
    let is_operand = |slot: &Slot| matches!(slot, Slot::Data(..) | Slot::Term(..));
    let slots: Vec<_> = problem.slots().filter(is_operand).collect();
    let suits = |&slot: &Slot| {
        let tensor = bind(problem, slot)?;
        let first = bind(problem, Slot::Data(slot.operand()?, 0))?;
        let is_alike = tensor.dtype == problem.compute && tensor.axis() == first.axis();
        (is_alike && !tensor.size.contains(&0) && tensor.has_tma_strides()).then_some(())
    };
    let is_tileable = |weight: Operand| {
        // Across K, a box holds only one branch of a gated tile, and the tiles for a narrow weight are one box wide.
        let is_too_narrow = weight.branches() > 1 && weight.data().axis() == 0 && problem.n <= 64;
        weight.repack_reason().is_none() && !is_too_narrow
    };
    // Whether TMA can read A depends on M, since a lone row has no pitch. A batch-invariant row's bits must not.
    let is_single = target.has(Capability::Tma)
        && matches!(problem.compute, DType::F16 | DType::BF16)
        && !problem.options.batch_invariant
        && slots.len() <= MOST_MAPS + 2
        && problem.batch.len() + 2 <= TensorMap::MAX_AXES
        && is_tileable(Operand::new(problem, OperandId::B))
        && slots.iter().all(|slot| suits(slot).is_some());
    !is_single
}

impl Term {
    /// The further terms of the operand `id` of `problem`, not yet placed along K.
    pub(super) fn all(problem: &Problem, id: OperandId) -> Vec<Self> {
        let term = |index| {
            let parts = (0..).map_while(|part| bind(problem, Slot::Term(index, id, part)));
            Self { parts: parts.collect(), start: 0 }
        };
        (0..problem.terms.len()).map(term).collect()
    }
}

impl Gemm {
    /// Whether it has further terms.
    pub(crate) fn is_sum(&self) -> bool {
        !self.operands[0].terms.is_empty()
    }

    /// This product with each further term starting on a multiple of `stage` along K.
    pub(crate) fn with_terms_on(mut self, stage: u32) -> Self {
        for operand in self.operands.iter_mut().filter(|operand| !operand.terms.is_empty()) {
            let mut end = operand.data().size[1];
            for term in &mut operand.terms {
                term.start = end.next_multiple_of(stage.into());
                end = term.start + term.parts[0].size[1];
            }
            self.size[2] = end;
        }
        self
    }
}
