//! The memory that is packed or swept next. The inner loop asks for it at an even pace and in the order in which it
//! lies, so that it arrives while the multiplies run.

use crate::scratch::CACHE_LINE;
use crate::simd::prefetch_far;
use crate::view::View;

/// Asks for the cache lines of a matrix, a few at each *beat* of an inner loop.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prefetcher {
    /// The next address, and the end of its row or column, whichever is dense.
    next: usize,
    end: usize,
    /// The bytes of such a row, and from one to the next.
    length: usize,
    pitch: usize,
    lines: usize,
    /// The lines to ask for at each beat.
    pace: usize,
}

impl Prefetcher {
    /// A `matrix` that is dense along neither axis has none.
    pub(crate) fn of(matrix: View) -> Self {
        let Some(rows) = [matrix, matrix.transposed()].into_iter().find(View::has_dense_rows) else {
            return Self::default();
        };
        let ([count, columns], next) = (rows.shape(), rows.address(0, 0).addr());
        let pitch = rows.address(1, 0).addr().wrapping_sub(next);
        let (count, length) = match columns * rows.dtype().bytes() as usize {
            length if length == pitch => (1, count * length),
            length => (count, length),
        };
        // A row that starts within a line may end in one more.
        let lines = length.div_ceil(CACHE_LINE) + usize::from(!(next | pitch).is_multiple_of(CACHE_LINE));
        let length = lines * CACHE_LINE;
        Self { next, end: next.wrapping_add(length), length, pitch, lines: count * lines, pace: 0 }
    }

    /// Spreads the lines that are left over `beats` beats.
    pub(crate) fn spread(&mut self, beats: usize) {
        self.pace = self.lines.div_ceil(beats.max(1));
    }

    /// As [`spread`](Self::spread), but waits while there are more `beats` than lines. What arrives late stays in the
    /// cache.
    pub(crate) fn spread_late(&mut self, beats: usize) {
        self.spread(beats);
        self.pace *= usize::from(self.lines >= beats);
    }

    /// Asks for one beat's lines.
    #[inline(always)]
    pub(crate) fn beat(&mut self) {
        let count = self.pace.min(self.lines);
        if count == 0 {
            return;
        }
        let (mut next, mut end) = (self.next, self.end);
        for _ in 0..count {
            prefetch_far(std::ptr::without_provenance::<u8>(next));
            next = next.wrapping_add(CACHE_LINE);
            if next == end {
                end = end.wrapping_add(self.pitch);
                next = end.wrapping_sub(self.length);
            }
        }
        (self.next, self.end, self.lines) = (next, end, self.lines - count);
    }
}
