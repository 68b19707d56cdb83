//! A problem as kernels see it: every matrix with its address, and the batch in as few axes as it takes.

use warploom_core::OperandId::{A, B};
use warploom_core::{DType, Epilogue, Matrix, NodeId, Problem, Reduction, Result, Slot, ensure};
use warploom_kernel::{Address, Buffer, Capability, Precision, Target};

use crate::quantized::Quantized;
use crate::tile::oriented;

/// Sizes and counts of tiles are below this, so that kernels index with signed 32-bit numbers.
pub(crate) const SIZE_LIMIT: u64 = (1 << 31) - (1 << 21);

/// Long lines in scratch memory start on whole cache lines, which the copy engine reads much faster than less.
const SCRATCH_PITCH: u64 = 128;

/// A batch of matrices in global memory.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub dtype: DType,
    pub address: Address,
    pub size: [u64; 2],
    /// In elements. The caller's are zero along an axis of size 1.
    pub strides: [i64; 2],
    pub batch_strides: Vec<i64>,
    /// A power of two that divides the first element's address.
    pub alignment: u32,
}

impl Tensor {
    pub(crate) fn bound(index: usize, matrix: &Matrix, size: [u64; 2]) -> Self {
        Self {
            dtype: matrix.dtype,
            address: Buffer::Bound(index).into(),
            size,
            strides: [0, 1].map(|axis| if size[axis] > 1 { matrix.strides[axis] } else { 0 }),
            batch_strides: matrix.batch_strides.clone(),
            alignment: matrix.alignment,
        }
    }

    /// The tensor in `slot`, if `problem` has one.
    pub(crate) fn of(problem: &Problem, slot: Slot) -> Option<Self> {
        Some(Self::bound(problem.binding(slot)?, problem.matrix(slot)?, problem.shape(slot)))
    }

    /// Takes room at the end of scratch memory for one matrix for each index of `batch`, with lines along `axis`.
    /// An axis of the batch that has size 1 is broadcast.
    pub(crate) fn scratch(
        used: &mut u64,
        dtype: DType,
        batch: &[u64],
        size: [u64; 2],
        axis: usize,
    ) -> Result<Self> {
        let bytes = u64::from(dtype.bytes());
        let line = (size[axis] * bytes).max(16);
        let pitch = line.next_multiple_of(SCRATCH_PITCH).min(line.next_power_of_two()) / bytes;
        let mut elements = pitch.saturating_mul(size[1 - axis]);
        let mut batch_strides = vec![0; batch.len()];
        for (stride, &count) in batch_strides.iter_mut().zip(batch).rev().filter(|(_, count)| **count > 1) {
            *stride = elements as i64;
            elements = elements.saturating_mul(count);
        }
        ensure!(elements < 1 << 40, Unsupported, "{elements} elements are too many for scratch memory");
        let address = Address { buffer: Buffer::Scratch, offset: *used as i64 };
        *used += (elements * bytes).next_multiple_of(SCRATCH_PITCH);
        let strides = oriented(axis, 1, pitch as i64);
        Ok(Self { dtype, address, size, strides, batch_strides, alignment: SCRATCH_PITCH as u32 })
    }

    /// The same with each line reaching to the end of its last 16 bytes, as a line in scratch memory may.
    pub(crate) fn with_whole_vectors(mut self) -> Self {
        let axis = self.axis();
        self.size[axis] = self.size[axis].next_multiple_of((16 / self.dtype.bytes()).into());
        self
    }

    fn transpose(&mut self) {
        self.size.reverse();
        self.strides.reverse();
    }

    /// The axis along which its lines run: the contiguous one, or else the one with the shorter stride.
    pub(crate) fn axis(&self) -> usize {
        let distance = |axis: usize| match (self.strides[axis].unsigned_abs(), self.size[axis]) {
            (1, _) => (1, 0),
            (_, 0 | 1) => (1, 1),
            (0, _) => (u64::MAX, 0),
            (stride, _) => (stride, 0),
        };
        usize::from(distance(1) <= distance(0))
    }

    /// Whether a line's elements lie side by side, in order.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.strides[self.axis()] == 1 || self.size[self.axis()] <= 1
    }

    /// The largest power of two, up to 128, that divides the address of every line.
    pub(crate) fn line_alignment(&self) -> u32 {
        let strides = self.batch_strides.iter().chain([&self.strides[1 - self.axis()]]);
        let all = strides.fold(0, |all, stride| all | stride.wrapping_mul(self.dtype.bytes().into()));
        1 << (all | i64::from(self.alignment)).trailing_zeros()
    }

    /// The most elements that an aligned access can move at once.
    pub(crate) fn widest_vector(&self) -> u32 {
        if self.is_contiguous() { self.line_alignment().min(16) / self.dtype.bytes() } else { 1 }
    }

    /// The same, if no vector may reach past the end of its line.
    pub(crate) fn widest_whole_vector(&self) -> u32 {
        1 << (self.size[self.axis()] | u64::from(self.widest_vector())).trailing_zeros()
    }
}

/// An output beside the first.
#[derive(Clone, Debug)]
pub(crate) struct Extra {
    pub node: NodeId,
    pub tensor: Tensor,
    /// How values are joined, and the rows and columns of those that make one element of the tensor.
    pub reduction: Option<Reduction>,
    pub patch: [u32; 2],
}

/// `output = epilogue(a · bᵀ)` for each index of the batch.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    /// The batch's sizes, outermost first, each above 1.
    pub batch: Vec<u64>,
    /// M, N and K. On a gated side, the size counts the sums with both weights.
    pub size: [u64; 3],
    pub compute: DType,
    /// A as M x K and B as N x K.
    pub factors: [Tensor; 2],
    /// Which of them no earlier kernel is still writing.
    pub constant: [bool; 2],
    /// The second weight of a gated product, beside the caller's B.
    pub up: Option<Tensor>,
    /// Which rows of the caller's A are multiplied, if not all in order.
    pub gathered: Option<Tensor>,
    /// Where each matrix's rows end, if the batch is one of groups.
    pub ends: Option<Tensor>,
    pub quantized: Quantized,
    pub output: Tensor,
    pub extras: Vec<Extra>,
    pub operands: Vec<Tensor>,
    /// Its rows and columns are the caller's.
    pub epilogue: Epilogue,
    pub epilogue_type: DType,
    pub precision: Precision,
    /// Whether rows and columns are the caller's columns and rows.
    pub swapped: bool,
    /// Whether a row's bits must not depend on M.
    pub batch_invariant: bool,
    /// The cores that a persistent kernel may take.
    pub cores: u32,
}

impl Job {
    pub(crate) fn new(problem: &Problem, target: &Target) -> Result<Self> {
        let &Problem { m, n, k, compute, .. } = problem;
        check_types(problem, target)?;
        problem.expect_weight_in_b()?;
        let gather = problem.a.rows.gather.as_ref().filter(|_| m > 0 && k > 0);
        let (rows, sums) = (gather.map_or(m, |gather| gather.rows), n << u32::from(problem.is_gated()));
        ensure!(
            m.max(rows).max(sums).max(k) < SIZE_LIMIT,
            Unsupported,
            "{}x{sums}x{k}: on a GPU, sizes are below {SIZE_LIMIT}",
            m.max(rows)
        );
        let tensor = |slot| Tensor::of(problem, slot).expect("the problem has the tensor");
        let extra = |(index, extra): (usize, &warploom_core::Extra)| Extra {
            node: extra.node,
            tensor: tensor(Slot::Extra(index)),
            reduction: extra.reduction,
            patch: [1; 2],
        };
        let cores = target.hardware.sm_count;
        let mut job = Self {
            batch: problem.batch.clone(),
            size: [m, sums, k],
            compute,
            factors: [Tensor::bound(0, problem.a.data(), [rows, k]), tensor(Slot::Data(B, 0))],
            constant: [problem.a.constant, problem.b.constant],
            up: Tensor::of(problem, Slot::Data(B, 1)),
            gathered: gather.map(|_| tensor(Slot::Indices(A))),
            ends: None,
            quantized: Quantized::new(problem),
            output: tensor(Slot::Output),
            extras: problem.epilogue.extras.iter().enumerate().map(extra).collect(),
            operands: (0..problem.operands.len()).map(Slot::EpilogueOperand).map(tensor).collect(),
            epilogue: problem.epilogue.clone(),
            epilogue_type: problem.epilogue_type(),
            precision: if problem.allows_coarse_functions() { Precision::Coarse } else { Precision::Full },
            swapped: false,
            batch_invariant: problem.options.batch_invariant,
            cores: problem.options.core_limit.unwrap_or(cores).clamp(1, cores),
        };
        job.group(problem);
        job.merge_batch_axes();
        if let Some(up) = &mut job.up {
            // What a loader may assume of the gate's weight then holds for both.
            up.alignment = up.alignment.min(job.factors[1].alignment);
            job.factors[1].alignment = up.alignment;
        }
        Ok(job)
    }

    pub(crate) fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let inputs =
            self.factors.iter_mut().chain(&mut self.up).chain(&mut self.gathered).chain(&mut self.operands);
        let inputs = inputs.chain(&mut self.ends).chain(self.quantized.tensors());
        inputs.chain([&mut self.output]).chain(self.extras.iter_mut().map(|extra| &mut extra.tensor))
    }

    /// Drops axes of size 1, and joins neighbours that every tensor steps through evenly.
    fn merge_batch_axes(&mut self) {
        for axis in (0..self.batch.len()).rev() {
            let inner = self.batch.get(axis + 1).map(|&size| size as i64);
            let even = |strides: &[i64]| {
                inner.is_some_and(|size| strides[axis] == strides[axis + 1].wrapping_mul(size))
            };
            if self.batch[axis] == 1 || self.tensors().all(|tensor| even(&tensor.batch_strides)) {
                let size = self.batch.remove(axis);
                self.tensors().for_each(|tensor| _ = tensor.batch_strides.remove(axis));
                if let Some(inner) = self.batch.get_mut(axis) {
                    *inner = inner.saturating_mul(size);
                }
            }
        }
    }

    /// Makes it the transposed product.
    pub(crate) fn swap(&mut self) {
        self.size.swap(0, 1);
        self.factors.reverse();
        self.constant.reverse();
        self.operands.iter_mut().chain([&mut self.output]).for_each(Tensor::transpose);
        for Extra { tensor, reduction, .. } in &mut self.extras {
            tensor.transpose();
            *reduction = reduction.map(Reduction::transposed);
        }
        self.swapped = !self.swapped;
    }

    /// The caller's M.
    pub(crate) fn rows(&self) -> u64 {
        self.output.size[usize::from(self.swapped)]
    }

    /// M, N and K of a kernel for this job, as the caller gave it but with so many rows.
    pub(crate) fn size_with(&self, rows: u64, swap: bool) -> [u64; 3] {
        let (m, [_, n, k]) = (self.rows_of_a_matrix(rows), self.size);
        if swap { [n, m, k] } else { [m, n, k] }
    }

    /// Whether K is so short that the time goes into writing the output.
    pub(crate) fn is_shallow(&self) -> bool {
        self.size[2] * u64::from(self.compute.bytes()) <= 512
    }

    /// The side that has two weights, if one has.
    pub(crate) fn gated_side(&self) -> Option<usize> {
        self.up.as_ref().map(|_| usize::from(!self.swapped))
    }

    /// The sums along one side for each output element.
    pub(crate) fn halves(&self, side: usize) -> u32 {
        1 + u32::from(self.gated_side() == Some(side))
    }

    /// The output's buffer, if an address map places its elements.
    pub(crate) fn scattered_buffer(&self) -> Option<Buffer> {
        self.epilogue.scatter.map(|_| self.output.address.buffer)
    }

    /// Why no loader can read a factor where it lies, if none can.
    pub(crate) fn needs_repack(&self, side: usize) -> Option<&'static str> {
        let factor = &self.factors[side];
        let differs =
            |up: &Tensor| (up.strides, &up.batch_strides) != (factor.strides, &factor.batch_strides);
        if side == usize::from(self.swapped) {
            let reordered =
                self.quantized.order.as_ref().map(|_| "the weight takes the columns of A in its own order");
            self.gathered.as_ref().map(|_| "the rows of A are gathered").or(reordered)
        } else {
            let is_read = !factor.size.contains(&0);
            self.up.as_ref().filter(|up| is_read && differs(up)).map(|_| "gate and up have different strides")
        }
    }

    pub(crate) fn batch_count(&self) -> u64 {
        self.batch.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The batch's sizes, with 1 where a tensor is broadcast.
    pub(crate) fn batch_of(&self, tensor: &Tensor) -> Vec<u64> {
        self.batch
            .iter()
            .zip(&tensor.batch_strides)
            .map(|(&size, &stride)| if stride == 0 { 1 } else { size })
            .collect()
    }

    /// The bytes of a tensor's distinct elements.
    pub(crate) fn footprint(&self, tensor: &Tensor) -> f64 {
        let is_stepped = |(_, stride): &(_, &i64)| **stride != 0;
        let sizes =
            self.batch.iter().zip(&tensor.batch_strides).chain(tensor.size.iter().zip(&tensor.strides));
        sizes.filter(is_stepped).map(|(&size, _)| size as f64).product::<f64>()
            * f64::from(tensor.dtype.bytes())
    }

    /// What the caller calls a factor.
    pub(crate) fn name(&self, side: usize) -> &'static str {
        ["A", "B"][side ^ usize::from(self.swapped)]
    }
}

fn check_types(problem: &Problem, target: &Target) -> Result<()> {
    let outputs = || problem.epilogue.extras.iter().map(|extra| &extra.matrix).chain([&problem.output]);
    let floats_to_i64 =
        outputs().any(|output| output.dtype == DType::I64) && problem.epilogue_type().is_float();
    ensure!(problem.compute != DType::I64 && !floats_to_i64, Unsupported, "i64 products run only on the CPU");
    let doubles = problem.operands.iter().chain(outputs()).any(|matrix| matrix.dtype == DType::F64);
    let supported = target.has(Capability::F64) || !(doubles || problem.compute == DType::F64);
    ensure!(supported, Unsupported, "{} has no f64. Use f32, or the CPU.", target.name);
    Ok(())
}
