//! The memory that is packed or swept next. The inner loop asks for it a cache line at a time, so that it arrives while
//! the multiplies run. One core of a server reads memory slowly enough for that to matter.

use crate::scratch::CACHE_LINE;
use crate::view::View;

/// The cache lines in a stretch.
pub(crate) const STRETCH_LINES: usize = 16;
const STRETCH_BYTES: usize = STRETCH_LINES * CACHE_LINE;

/// The addresses of a matrix's stretches, in the order in which it lies in memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stretches {
    /// The address of the current row or column, whichever is dense, and the bytes to the next.
    row: usize,
    pitch: usize,
    /// The stretches in each of those, the ones given of the current one, and all that are left.
    per_row: usize,
    given: usize,
    left: usize,
}

impl Stretches {
    /// A matrix that is dense along neither axis has none.
    pub(crate) fn of(matrix: View) -> Self {
        let Some(rows) = [matrix, matrix.transposed()].into_iter().find(View::has_dense_rows) else {
            return Self::default();
        };
        let ([count, length], row) = (rows.shape(), rows.address(0, 0).addr());
        let per_row = (length * rows.dtype().bytes() as usize).div_ceil(STRETCH_BYTES);
        Self {
            row,
            pitch: rows.address(1, 0).addr().wrapping_sub(row),
            per_row,
            given: 0,
            left: count * per_row,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.left
    }

    /// The addresses for one tile to prefetch: up to two of A's, which is needed first, and then B's. `idle` stands in for
    /// those that are not there.
    #[inline(always)]
    pub(crate) fn share<const COUNT: usize>(
        a: &mut Self,
        b: &mut Self,
        idle: *const u8,
    ) -> [*const u8; COUNT] {
        let mut addresses = [idle; COUNT];
        for (index, address) in addresses.iter_mut().enumerate() {
            let of_a = if index < 2 { a.take() } else { None };
            *address = of_a.or_else(|| b.take()).unwrap_or(idle);
        }
        addresses
    }

    #[inline(always)]
    fn take(&mut self) -> Option<*const u8> {
        self.left = self.left.checked_sub(1)?;
        if self.given == self.per_row {
            (self.row, self.given) = (self.row.wrapping_add(self.pitch), 0);
        }
        self.given += 1;
        Some(std::ptr::without_provenance(self.row + (self.given - 1) * STRETCH_BYTES))
    }
}
