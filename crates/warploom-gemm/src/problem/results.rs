//! What an epilogue reads and writes, as kernels see it.
//!
//! A kernel's tiles follow one matrix of results, [`Gemm::output`]. That is the first of the caller's results that is
//! neither scattered nor reduced. All the others are *extras*.

use warploom_core::{DType, Epilogue, NodeId, Problem, Reduction, Scatter, Slot, Stored};
use warploom_kernel::{Address, Buffer, Precision};

use super::lower::bind;
use super::{Gemm, Tensor};

/// What is done to the accumulators.
#[derive(Clone, Debug)]
pub(crate) struct EpilogueOp {
    /// The expression, of which only the nodes, the partners and the result count. Its rows and columns are the
    /// caller's, even in a transposed product.
    pub graph: Epilogue,
    pub dtype: DType,
    /// How quotients are found, and the functions that take their coarse forms.
    pub precision: Precision,
    pub coarse: Vec<NodeId>,
    /// The tensors that it reads in place, such as a bias, and by index.
    pub inputs: Vec<Tensor>,
    pub tables: Vec<Tensor>,
    /// Where the elements of [`Gemm::output`] go.
    pub placement: Placement,
    pub extras: Vec<Extra>,
    /// In a panel, where it starts in the whole product: along the kernel's M and N, and in matrices.
    pub origin: [u64; 3],
}

/// An output beside the first.
#[derive(Clone, Debug)]
pub(crate) struct Extra {
    pub node: NodeId,
    pub tensor: Tensor,
    pub placement: Placement,
    pub reduction: Option<Reduction>,
    /// The rows and columns of values that are reduced to one element of `tensor`.
    pub patch: [u32; 2],
}

/// Where an output's elements go. Unless that is their own place, its tensor has only a likely layout, and no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Own,
    Scattered(AddressMap),
    /// Every result is a reduction.
    Nowhere,
}

/// An address map, and the memory that it places elements in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddressMap {
    pub scatter: Scatter,
    pub address: Address,
    pub alignment: u32,
}

impl EpilogueOp {
    /// The epilogue of `problem`, and the output that its kernels' tiles follow.
    pub(super) fn new(problem: &Problem) -> (Self, Tensor) {
        let tensor = |slot| bind(problem, slot).expect("the problem has the tensor");
        let by_rows = |tensor: Tensor| Tensor {
            size: [problem.m, problem.n],
            strides: [problem.n.next_multiple_of(128) as i64, 1],
            batch_strides: vec![0; problem.batch.len()],
            alignment: 128,
            ..tensor
        };
        let extra = |(Stored { node, reduction, scatter, .. }, slot)| {
            let tensor @ Tensor { address, alignment, .. } = tensor(slot);
            let placement = scatter.map_or(Placement::Own, |scatter| {
                Placement::Scattered(AddressMap { scatter, address, alignment })
            });
            let tensor = if scatter.is_some() { by_rows(tensor) } else { tensor };
            Extra { node, tensor, placement, reduction, patch: [1; 2] }
        };
        let slots = [Slot::Output].into_iter().chain((0..).map(Slot::Extra));
        let mut extras: Vec<_> = problem.results().zip(slots).map(extra).collect();
        let matrices = extras.iter().enumerate().filter(|(_, extra)| extra.reduction.is_none());
        let first = match matrices.min_by_key(|(_, extra)| extra.placement != Placement::Own) {
            Some((index, _)) => extras.remove(index),
            None => Extra {
                tensor: by_rows(extras[0].tensor.clone()),
                placement: Placement::Nowhere,
                ..extras[0]
            },
        };
        let mut graph = problem.epilogue.clone();
        graph.set_result(first.node);
        let epilogue = Self {
            coarse: graph
                .steps()
                .zip(problem.coarse_nodes())
                .filter(|(_, it)| *it)
                .map(|((id, _), _)| id)
                .collect(),
            graph,
            dtype: problem.epilogue_type(),
            precision: if problem.has_narrow_outputs() { Precision::Coarse } else { Precision::Full },
            inputs: (0..problem.operands.len()).map(Slot::EpilogueOperand).map(tensor).collect(),
            tables: (0..problem.epilogue.tables.len()).map(Slot::Table).map(tensor).collect(),
            placement: first.placement,
            extras,
            origin: [0; 3],
        };
        (epilogue, first.tensor)
    }

    /// The epilogue that stores the results of `graph`, which reads nothing but the accumulators of `dtype`, to the
    /// output and to `extras`.
    pub(super) fn bare(graph: Epilogue, dtype: DType, extras: Vec<Extra>) -> Self {
        let (coarse, inputs, tables) = Default::default();
        let (precision, placement) = (Precision::Full, Placement::Own);
        Self { graph, dtype, precision, coarse, inputs, tables, placement, extras, origin: [0; 3] }
    }

    /// Its inputs and its further outputs, whose rows and columns are the product's.
    pub(super) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.inputs.iter_mut().chain(self.extras.iter_mut().map(|extra| &mut extra.tensor))
    }

    /// All of its tensors.
    pub(super) fn all_tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.inputs
            .iter_mut()
            .chain(&mut self.tables)
            .chain(self.extras.iter_mut().map(|extra| &mut extra.tensor))
    }
}

impl Gemm {
    /// Each result that is stored element by element, and its output.
    pub(crate) fn stored(&self) -> impl Iterator<Item = (NodeId, &Tensor)> {
        let extras = self.epilogue.extras.iter().filter(|extra| extra.reduction.is_none());
        let first = (self.epilogue.graph.result(), &self.output);
        [first].into_iter().chain(extras.map(|extra| (extra.node, &extra.tensor)))
    }

    /// Where the elements of each [stored](Self::stored) result go.
    pub(crate) fn placements(&self) -> impl Iterator<Item = Placement> {
        let extras = self.epilogue.extras.iter().filter(|extra| extra.reduction.is_none());
        [self.epilogue.placement].into_iter().chain(extras.map(|extra| extra.placement))
    }

    /// Whether the elements of the output go to their own rows and columns.
    pub(crate) fn places_output(&self) -> bool {
        self.epilogue.placement == Placement::Own
    }

    /// The buffers in which address maps scatter elements.
    pub(crate) fn scattered_buffers(&self) -> Vec<Buffer> {
        let buffer = |placement| {
            if let Placement::Scattered(map) = placement { Some(map.address.buffer) } else { None }
        };
        self.placements().filter_map(buffer).collect()
    }

    /// The accumulators that make one element of the output: two in a gated product.
    pub(crate) fn branches(&self) -> u32 {
        self.operands[0].branches() * self.operands[1].branches()
    }

    /// How many times the epilogue's nodes and outputs read the node `id`.
    pub(crate) fn uses(&self, id: NodeId) -> usize {
        let EpilogueOp { graph, extras, placement, .. } = &self.epilogue;
        let outputs = extras
            .iter()
            .map(|extra| extra.node)
            .chain((*placement != Placement::Nowhere).then(|| graph.result()));
        graph
            .nodes()
            .iter()
            .flat_map(|node| node.inputs())
            .chain(outputs)
            .filter(|&input| input == id)
            .count()
    }
}
