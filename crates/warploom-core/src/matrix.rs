//! Strided matrices, without their sizes or their data.

use crate::DType;

/// Where a batch of matrices lies around its first element. The [`Problem`](crate::Problem) holds the sizes.
///
/// Strides count elements and may be zero or negative. The stride of an axis of size 1 means nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The stored type.
    pub dtype: DType,
    /// From one row to the next, and from one column to the next.
    pub strides: [i64; 2],
    /// One stride for each size in [`Problem::batch`](crate::Problem::batch).
    pub batch_strides: Vec<i64>,
    /// A power of two that divides the first element's address: at least the element's size, at most
    /// [`Matrix::MAX_ALIGNMENT`].
    pub alignment: u32,
}

impl Matrix {
    /// No plan gains from a larger alignment, so problems do not tell larger ones apart.
    pub const MAX_ALIGNMENT: u32 = 128;

    /// A fresh allocation of `[batch.., rows, columns]` in row-major order.
    pub fn dense(dtype: DType, batch: &[u64], [rows, columns]: [u64; 2]) -> Self {
        let stride =
            |axis: usize| batch[axis + 1..].iter().fold(rows * columns, |all, size| all * size) as i64;
        Self {
            dtype,
            strides: [columns as i64, 1],
            batch_strides: (0..batch.len()).map(stride).collect(),
            alignment: Self::MAX_ALIGNMENT,
        }
    }

    /// The matrix with its rows and columns exchanged.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self.clone() }
    }

    /// How many elements lie between the first of all and the first of one matrix. The last batch axis
    /// changes fastest as `index` grows.
    pub fn batch_offset(&self, batch: &[u64], mut index: u64) -> i64 {
        let mut offset = 0;
        for (size, stride) in batch.iter().zip(&self.batch_strides).rev() {
            offset += (index % size) as i64 * stride;
            index /= size;
        }
        offset
    }
}
