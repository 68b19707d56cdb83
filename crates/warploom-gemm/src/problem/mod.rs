//! A product as kernels see it: every matrix with its address, and the batch in as few axes as it takes.

mod cache;
mod groups;
mod lower;
mod operand;
mod panels;
mod passes;
mod planes;
mod results;
mod rounded;
mod tensor;
mod terms;

use warploom_core::{BlockScales, Code, DType};

pub(crate) use cache::Kept;
pub(crate) use operand::{Codes, Format, Operand, Part, Rows};
pub(crate) use panels::{BATCH_AXIS, panel_counts};
pub(crate) use passes::{Repacked, Requirements};
pub(crate) use planes::{LIFT, Marks, PLANE_RUN, PLANES_LEAST_K, RowRecord, Split};
pub(crate) use results::{AddressMap, EpilogueOp, Extra, Placement};
pub(crate) use tensor::{Scratch, Tensor};
pub(crate) use terms::{Term, is_chained};

use crate::plan::Plan;

/// Sizes and counts of tiles are below this, so that kernels index with signed 32-bit numbers.
pub(crate) const SIZE_LIMIT: u64 = (1 << 31) - (1 << 21);

/// The steps of K that share a block scale, and the most after which fp8 accumulators are promoted to f32.
pub(crate) const BLOCK: u32 = BlockScales::DEPTH as u32;

/// A group of packed codes is a multiple of this many steps of K.
pub(crate) const RUN: u32 = Code::RUN as u32;

/// What divides a batch-invariant product's slices of K, as most tiles' K does. Some codes take twice that.
const SLICE_UNIT: u64 = 128;

/// `output = epilogue(operands[0] · operands[1]ᵀ)` for each index of the batch.
#[derive(Clone, Debug)]
pub(crate) struct Gemm {
    /// The batch's sizes, outermost first, each above 1.
    pub batch: Vec<u64>,
    /// M, N and K. M and N count accumulators, so on a gated side they are twice the output's. Along a grouped
    /// axis, the size is that of a large group. K runs through all terms of a sum, and is the mean of any groups along it.
    pub size: [u64; 3],
    /// The type that is multiplied. One kind of fp8 stands for both, since a unit that takes one takes any mix.
    pub compute: DType,
    pub operands: [Operand; 2],
    pub output: Tensor,
    pub epilogue: EpilogueOp,
    /// Which tiles are left to FMAs. A product in planes writes them, and one that is not computes only those tiles.
    pub marks: Option<Marks>,
    /// Whether a row's bits must not depend on M.
    pub batch_invariant: bool,
    /// Whether a plan may [round](Self::with_rounded_activations) the activations.
    pub may_round: bool,
    /// The SMs that a persistent kernel may take.
    pub sms: u32,
    /// The bytes of scratch memory past which it is computed in panels.
    pub scratch_limit: u64,
    /// If it only stands for siblings, the columns of the narrowest, which [have tiles of their own](Self::tiles_with).
    pub sibling_columns: [u64; 3],
}

impl Gemm {
    /// The kernel's axis that runs along the caller's M.
    pub(crate) fn row_axis(&self) -> usize {
        self.operands[0].id as usize
    }

    /// Whether the output has no elements.
    pub(crate) fn is_empty(&self) -> bool {
        self.output.size.contains(&0) || self.batch.contains(&0)
    }

    /// The caller's M.
    pub(crate) fn rows(&self) -> u64 {
        self.output.size[self.row_axis()]
    }

    /// M, N and K of the kernel if the caller's M were `rows`, and the product were transposed if `swap`.
    pub(crate) fn size_with(&self, rows: u64, swap: bool) -> [u64; 3] {
        let (m, [_, n, k]) = (self.rows_of_a_matrix(rows), self.size);
        if swap { [n, m, k] } else { [m, n, k] }
    }

    /// The tiles of `extent` along each axis of a matrix with the [size](Self::size_with) for `rows` and `swap`.
    pub(crate) fn tiles_with(&self, rows: u64, swap: bool, extent: [u32; 2]) -> [u64; 2] {
        let size = self.size_with(rows, swap);
        [0, 1].map(|axis| {
            let narrow = if axis == usize::from(swap) { [0; 3] } else { self.sibling_columns };
            let rest = size[axis].saturating_sub(narrow.iter().sum());
            narrow.into_iter().chain([rest]).map(|length| length.div_ceil(extent[axis].into())).sum()
        })
    }

    /// The rows and columns of the output that a block's `tile` of accumulators makes.
    pub(crate) fn output_extent(&self, tile: [u32; 3]) -> [u32; 2] {
        [0, 1].map(|side| tile[side] / self.operands[side].branches())
    }

    /// The extent of one operand's share of `tile`, in stored elements.
    pub(crate) fn stored_extent(&self, tile: [u32; 3], side: usize) -> [u32; 2] {
        [tile[side], self.operands[side].format.stored(tile[2])]
    }

    /// The K of each of `slices` slices that must not depend on the tile. The last ones read zeros past the end.
    pub(crate) fn invariant_slice(&self, slices: u32) -> u64 {
        self.size[2].div_ceil(slices.into()).next_multiple_of(SLICE_UNIT << u32::from(self.has_codes()))
    }

    /// The stages in a slice of K under `plan`.
    pub(crate) fn slice_steps(&self, plan: &Plan) -> u64 {
        let (slices, k_tile) = (plan.slices(), u64::from(plan.tile[2]));
        let steps = match self.batch_invariant && slices > 1 {
            true => self.invariant_slice(slices).div_ceil(k_tile),
            false => self.size[2].div_ceil(k_tile * u64::from(slices)),
        };
        steps.max(1)
    }

    /// The stages that a block takes for one tile under `plan`. The last of serial slices ends where K does.
    pub(crate) fn k_steps(&self, plan: &Plan) -> u64 {
        if plan.serial > 1 {
            self.size[2].div_ceil(plan.tile[2].into()).max(1)
        } else {
            self.slice_steps(plan)
        }
    }

    /// Whether K is so short that the time goes into writing the output.
    pub(crate) fn is_shallow(&self) -> bool {
        self.size[2] * u64::from(self.compute.bytes()) <= 512
    }

    /// Whether an operand holds packed codes.
    pub(crate) fn has_codes(&self) -> bool {
        self.operands.iter().any(|operand| operand.codes().is_some())
    }

    /// The steps of K in a run of packed codes, which no tile may cut, or 1 if there are no codes.
    pub(crate) fn code_run(&self) -> u32 {
        self.operands.iter().find_map(Operand::codes).map_or(1, |codes| codes.code.run() as u32)
    }

    /// Whether the operands have block scales. Either both have, or neither.
    pub(crate) fn is_block_scaled(&self) -> bool {
        self.operands[0].scale_span().is_some()
    }

    /// The type of the accumulators that leave the K loop.
    pub(crate) fn accumulator_type(&self) -> DType {
        if self.is_block_scaled() { DType::F32 } else { self.compute.sum_type() }
    }

    /// Whether accumulators are promoted to f32 after each stage, if the operands are multiplied as `dtype`.
    pub(crate) fn promotes(&self, dtype: DType) -> bool {
        self.is_block_scaled() || self.is_in_planes() || is_fp8(dtype)
    }

    pub(crate) fn batch_count(&self) -> u64 {
        self.batch.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The batch's sizes, with 1 where `tensor` is broadcast.
    pub(crate) fn batch_of(&self, tensor: &Tensor) -> Vec<u64> {
        let size = |(&size, &stride)| if stride == 0 { 1 } else { size };
        self.batch.iter().zip(&tensor.batch_strides).map(size).collect()
    }

    /// Whether all matrices of the batch have the whole of `tensor` in common.
    pub(crate) fn is_shared_by_batch(&self, tensor: &Tensor) -> bool {
        let is_whole = self.grouped_axis().is_none() && self.k_ends().is_none();
        is_whole && !self.batch.is_empty() && tensor.batch_strides.iter().all(|&stride| stride == 0)
    }

    /// The bytes of the distinct elements of `tensor`.
    pub(crate) fn footprint(&self, tensor: &Tensor) -> f64 {
        let sizes =
            self.batch.iter().zip(&tensor.batch_strides).chain(tensor.size.iter().zip(&tensor.strides));
        let elements: f64 = sizes.filter(|(_, stride)| **stride != 0).map(|(&size, _)| size as f64).product();
        elements * f64::from(tensor.dtype.bytes())
    }
}

pub(crate) fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::E4M3 | DType::E5M2)
}

/// Whether elements of type `a` are those of type `b`, bit for bit.
pub(crate) fn same_bits(a: DType, b: DType) -> bool {
    a == b || matches!((a, b), (DType::F32, DType::TF32) | (DType::TF32, DType::F32))
}
