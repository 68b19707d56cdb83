//! Where everything of a quantised weight lies in its one array of bytes.

use super::{Code, Sidecar};
use crate::DType;

/// The layout of a quantised weight's bytes, which start with the low plane, row after row.
///
/// A sidecar is stored column after column, so the rows of a tile lie side by side, for TMA and for a CPU's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Storage {
    /// The format.
    pub code: Code,
    /// How many steps of K share a scale.
    pub group: usize,
    /// The number of matrices, N and K.
    pub shape: [usize; 3],
    /// The bytes from one row of the low plane to the next.
    pub row_pitch: usize,
    /// The first byte and the type of each [`Sidecar`] that the weight has.
    pub sidecars: [Option<(usize, DType)>; 4],
    /// The elements from one column of a sidecar to the next.
    pub column_pitch: usize,
    /// The first byte of K of i32 that give each code's column, if those are not in order.
    pub order: Option<usize>,
}

impl Storage {
    /// How many rows all its matrices have.
    pub fn rows(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// The type of its scales.
    pub fn scale_type(&self) -> DType {
        self.sidecars[Sidecar::Scales as usize].expect("every weight has scales").1
    }

    /// Whether it stores zero points.
    pub fn has_zeros(&self) -> bool {
        self.sidecars[Sidecar::Zeros as usize].is_some() && !self.code.has_minimums()
    }

    /// How many columns `sidecar` has, or would have.
    pub fn columns(&self, sidecar: Sidecar) -> usize {
        self.shape[2].div_ceil(self.code.depth(sidecar, self.group as u64) as usize)
    }

    /// The type of `sidecar`, if the weight has it, and the first byte of each of its elements for `row`, which counts
    /// through all the matrices.
    #[inline]
    pub fn places(
        &self,
        sidecar: Sidecar,
        row: usize,
    ) -> Option<(DType, impl Iterator<Item = usize> + use<>)> {
        let ((start, dtype), n, columns) =
            (self.sidecars[sidecar as usize]?, self.shape[1], self.columns(sidecar));
        let (size, pitch) = (dtype.bytes() as usize, self.column_pitch);
        let first = start + (row / n * columns * pitch + row % n) * size;
        Some((dtype, (0..columns).map(move |column| first + column * pitch * size)))
    }
}
