//! The memory that is packed or swept next. The inner loop asks for it a line at a time, so that it arrives while
//! the multiplies run. One core of a server reads memory slowly enough for that to matter.

use crate::scratch::CACHE_LINE;
use crate::view::View;

/// The cache lines in a stretch.
pub(crate) const STRETCH_LINES: usize = 16;
const STRETCH_BYTES: usize = STRETCH_LINES * CACHE_LINE;

/// The addresses of a matrix's stretches, in the order in which it lies in memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stretches {
    /// The current row or column, whichever is dense, and the bytes to the next.
    line: usize,
    pitch: usize,
    /// The stretches in each of those, the ones given of the current one, and all that are left.
    per_line: usize,
    given: usize,
    left: usize,
}

impl Stretches {
    /// A matrix that is dense along neither axis has none.
    pub(crate) fn of(matrix: View) -> Self {
        let Some(lines) = [matrix, matrix.transposed()].into_iter().find(View::has_dense_rows) else {
            return Self::default();
        };
        let ([count, length], line) = (lines.shape(), lines.address(0, 0).addr());
        let per_line = (length * lines.dtype().bytes() as usize).div_ceil(STRETCH_BYTES);
        Self {
            line,
            pitch: lines.address(1, 0).addr().wrapping_sub(line),
            per_line,
            given: 0,
            left: count * per_line,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.left
    }

    /// The next one's address, which is good only for prefetching.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<*const u8> {
        self.left = self.left.checked_sub(1)?;
        if self.given == self.per_line {
            (self.line, self.given) = (self.line.wrapping_add(self.pitch), 0);
        }
        self.given += 1;
        Some(std::ptr::without_provenance(self.line + (self.given - 1) * STRETCH_BYTES))
    }
}
