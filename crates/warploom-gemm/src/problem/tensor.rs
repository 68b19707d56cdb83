//! Matrices in global memory: the caller's, and those in scratch memory.

use warploom_core::{DType, Matrix, Result};
use warploom_kernel::{Address, Buffer, TensorMap};

use crate::math::oriented;

/// Long rows in scratch memory start on whole L2 lines, which TMA reads much faster than parts of them.
const SCRATCH_PITCH: u64 = 128;

/// A batch of matrices in global memory. A *stored row* runs along its [contiguous axis](Self::axis).
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// What a kernel's parameters for it are called.
    pub name: &'static str,
    pub dtype: DType,
    pub address: Address,
    pub size: [u64; 2],
    /// In elements. Those of a caller's tensor are zero along an axis of size 1.
    pub strides: [i64; 2],
    pub batch_strides: Vec<i64>,
    /// A power of two that divides the first element's address.
    pub alignment: u32,
}

impl Tensor {
    /// The launch's buffer number `index`, laid out as `matrix`.
    pub(crate) fn bound(name: &'static str, index: usize, matrix: &Matrix, size: [u64; 2]) -> Self {
        Self {
            name,
            dtype: matrix.dtype,
            address: Buffer::Bound(index).into(),
            size,
            strides: [0, 1].map(|axis| if size[axis] > 1 { matrix.strides[axis] } else { 0 }),
            batch_strides: matrix.batch_strides.clone(),
            alignment: matrix.alignment,
        }
    }

    /// Extends each stored row to a multiple of 16 bytes, for which a tensor in scratch memory has room.
    pub(crate) fn with_whole_vectors(mut self) -> Self {
        let axis = self.axis();
        self.size[axis] = self.size[axis].next_multiple_of((16 / self.dtype.bytes()).into());
        self
    }

    pub(super) fn transpose(&mut self) {
        self.size.reverse();
        self.strides.reverse();
    }

    /// The contiguous axis, or else the one with the shorter stride.
    pub(crate) fn axis(&self) -> usize {
        let distance = |axis: usize| match (self.strides[axis].unsigned_abs(), self.size[axis]) {
            (1, _) => (1, 0),
            (_, 0 | 1) => (1, 1),
            (0, _) => (u64::MAX, 0),
            (stride, _) => (stride, 0),
        };
        usize::from(distance(1) <= distance(0))
    }

    /// Whether the elements of a stored row lie side by side, in order.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.strides[self.axis()] == 1 || self.size[self.axis()] <= 1
    }

    /// The largest power of two, up to 128, that divides the address of every stored row.
    pub(crate) fn row_alignment(&self) -> u32 {
        let strides = self.batch_strides.iter().chain([&self.strides[1 - self.axis()]]);
        let all = strides.fold(0, |all, stride| all | stride.wrapping_mul(self.dtype.bytes().into()));
        1 << (all | i64::from(self.alignment)).trailing_zeros()
    }

    /// Whether its stored rows are contiguous, start on 16 bytes and advance, as those of a tensor map must.
    pub(crate) fn has_tma_strides(&self) -> bool {
        let (across, limit) =
            (1 - self.axis(), (TensorMap::STRIDE_LIMIT / u64::from(self.dtype.bytes())) as i64);
        let rows_advance = self.size[across] == 1 || (1..limit).contains(&self.strides[across]);
        let batch_advances = self.batch_strides.iter().all(|stride| (0..limit).contains(stride));
        self.is_contiguous() && rows_advance && batch_advances && self.row_alignment() >= TensorMap::ALIGNMENT
    }

    /// The most elements that an aligned access can move at once.
    pub(crate) fn widest_vector(&self) -> u32 {
        if self.is_contiguous() { self.row_alignment().min(16) / self.dtype.bytes() } else { 1 }
    }

    /// The most elements in an aligned access that never reaches past the end of a stored row.
    pub(crate) fn widest_whole_vector(&self) -> u32 {
        1 << (self.size[self.axis()] | u64::from(self.widest_vector())).trailing_zeros()
    }
}

/// The memory through which a program's kernels pass tensors to each other.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scratch {
    pub bytes: u64,
}

impl Scratch {
    /// Takes room for a matrix of `size`, contiguous along `axis`, for each index of `batch`. An axis of `batch` that
    /// has size 1 is broadcast.
    pub(crate) fn take(
        &mut self,
        name: &'static str,
        dtype: DType,
        batch: &[u64],
        size: [u64; 2],
        axis: usize,
    ) -> Result<Tensor> {
        let bytes = u64::from(dtype.bytes());
        let row = (size[axis] * bytes).max(16);
        let pitch = row.next_multiple_of(SCRATCH_PITCH).min(row.next_power_of_two()) / bytes;
        let mut elements = pitch.saturating_mul(size[1 - axis]);
        let mut batch_strides = vec![0; batch.len()];
        for (stride, &count) in batch_strides.iter_mut().zip(batch).rev().filter(|(_, count)| **count > 1) {
            *stride = elements as i64;
            elements = elements.saturating_mul(count);
        }
        require!(elements < 1 << 40, "{elements} elements are too many for scratch memory");
        let address = Address { buffer: Buffer::Scratch, offset: self.bytes as i64 };
        self.bytes += (elements * bytes).next_multiple_of(SCRATCH_PITCH);
        let strides = oriented(axis, 1, pitch as i64);
        Ok(Tensor { name, dtype, address, size, strides, batch_strides, alignment: SCRATCH_PITCH as u32 })
    }
}
