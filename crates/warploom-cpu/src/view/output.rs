//! Outputs that many threads write at once: in tiles that each is handed once, or atomically.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicU8, Ordering};

use warploom_core::{DType, HostMatrixMut, Matrix, Result, ensure};

use super::{Batch, SeriesMut, ViewMut};
use crate::cut::Cut;
use crate::threads::Queue;

/// Batches of one shape to write, which hand out each of their tiles once.
pub(crate) struct Output<'a> {
    batches: Vec<Batch<'a>>,
    shape: [usize; 2],
    count: usize,
    /// The size of the last batch axis that is longer than 1.
    last_axis: usize,
}

/// One tile of every batch of an [`Output`], and where it lies.
pub(crate) struct Tile<'a> {
    /// Counts tiles by matrix, then by row, then by column.
    pub index: usize,
    /// Its first matrix, and how many it spans.
    pub batch: usize,
    pub span: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Whether the last tile that this thread took had the same matrices and rows, and the same matrices and columns.
    pub repeats: [bool; 2],
    outputs: &'a [Batch<'a>],
}

impl Tile<'_> {
    /// Those of the tile's rows that belong to a group, whose index takes the batch's place.
    pub(crate) fn of_group(&mut self, group: usize, rows: &Range<usize>) -> Tile<'_> {
        let rows = self.rows.start.max(rows.start)..self.rows.end.min(rows.end);
        Tile { batch: group, rows, columns: self.columns.clone(), repeats: [false; 2], ..*self }
    }

    /// Some of the tile's rows and columns in one of the batches.
    pub(crate) fn block(&mut self, output: usize, [rows, columns]: [Range<usize>; 2]) -> ViewMut<'_> {
        let matrix = self.outputs[output].matrix(self.batch);
        ViewMut(matrix.part(self.rows.clone(), self.columns.clone()).part(rows, columns))
    }

    /// The whole tile in one of the batches.
    pub(crate) fn series(&mut self, output: usize) -> SeriesMut<'_> {
        SeriesMut(
            self.outputs[output].series(self.batch, self.span).part(self.rows.clone(), self.columns.clone()),
        )
    }
}

impl<'a> Output<'a> {
    pub(crate) fn new(
        batch: &[u64],
        shape: [u64; 2],
        outputs: Vec<(&Matrix, HostMatrixMut<'a>)>,
    ) -> Result<Self> {
        let elements = batch.iter().chain(&shape).try_fold(1_u64, |all, &size| all.checked_mul(size));
        let borrow = |(matrix, data): (&Matrix, HostMatrixMut)| {
            let bytes = std::ptr::from_mut(data.bytes);
            let matrices = Batch::over("the output", matrix, batch, shape, bytes, data.origin)?;
            let fits = elements
                .is_some_and(|elements| elements <= bytes.len() as u64 / u64::from(matrix.dtype.bytes()));
            ensure!(
                fits,
                Invalid,
                "elements of the output share an address; give it strides that keep them apart"
            );
            Ok(matrices)
        };
        let batches = outputs.into_iter().map(borrow).collect::<Result<_>>()?;
        Ok(Self {
            batches,
            shape: shape.map(|size| size as usize),
            count: batch.iter().product::<u64>() as usize,
            last_axis: batch.iter().rfind(|&&size| size > 1).map_or(1, |&size| size as usize),
        })
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Cuts each matrix into blocks of at most `block`, and those into tiles of at most `tile`. They span up to `span`
    /// matrices along the last batch axis, and are to be dealt to `threads` threads.
    pub(crate) fn tiles(&mut self, Cut { block, tile, .. }: Cut, span: usize, threads: usize) -> Tiles<'_> {
        let blocks = [0, 1].map(|axis| self.shape[axis].div_ceil(block[axis]));
        let within = [0, 1].map(|axis| block[axis].div_ceil(tile[axis]));
        let counts = [self.last_axis.div_ceil(span), blocks[0], blocks[1], within[0], within[1]];
        let count = self.count / self.last_axis * counts.iter().product::<usize>();
        // Where the strides do not show that elements are distinct, one taker gets every tile.
        let takers = if count > 1 && self.batches.iter().all(Batch::is_nested) { MAX_TAKES } else { 1 };
        let (steps, share) = ([span, block[0], block[1], tile[0], tile[1]], count.div_ceil(takers).max(1));
        Tiles {
            output: self,
            steps,
            counts,
            count,
            share,
            shares: Queue::new(count.div_ceil(share), threads),
        }
    }
}

impl Batch<'_> {
    /// Whether each axis steps over all that the axes with shorter strides span.
    fn is_nested(&self) -> bool {
        let Batch { first, axes } = self;
        let axes = axes.iter().copied().chain(first.shape.into_iter().zip(first.strides));
        let mut axes: Vec<_> =
            axes.filter(|&(size, _)| size > 1).map(|(size, stride)| (stride.unsigned_abs(), size)).collect();
        axes.sort_unstable();
        let nest =
            |span, &(stride, size): &(usize, usize)| (stride >= span).then(|| span + stride * (size - 1));
        axes.iter().try_fold(first.dtype.bytes() as usize, nest).is_some()
    }
}

/// A batch of tiny products is dealt in this many shares, so that threads do not fight over the counter.
const MAX_TAKES: usize = 1024;

/// The tiles that no thread has taken yet.
pub(crate) struct Tiles<'a> {
    output: &'a Output<'a>,
    /// A block's extent along the last batch axis, down and across, and then a tile's down and across.
    steps: [usize; 5],
    /// How many of each there are: of blocks in the output, and of tiles in a block.
    counts: [usize; 5],
    count: usize,
    share: usize,
    shares: Queue,
}

impl Tiles<'_> {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Takes tiles and visits them until none is left, or `visit` breaks off. Any number of threads may call this at
    /// once, each with its number as `home`.
    pub(crate) fn drain(&self, home: usize, mut visit: impl FnMut(Tile) -> ControlFlow<()>) {
        let (Output { batches, shape: [m, n], last_axis, .. }, mut last) = (self.output, None);
        for first in self.shares.take(home).map(|share| share * self.share) {
            for index in first..self.count.min(first + self.share) {
                let mut outer = index;
                let [left, top, block_left, block_top, matrix] = [4, 3, 2, 1, 0].map(|level| {
                    let start = outer % self.counts[level] * self.steps[level];
                    outer /= self.counts[level];
                    start
                });
                let [span, height, width, tile_height, tile_width] = self.steps;
                let rows = block_top + top..(block_top + height.min(top + tile_height)).min(*m);
                let columns = block_left + left..(block_left + width.min(left + tile_width)).min(*n);
                if rows.is_empty() || columns.is_empty() {
                    continue;
                }
                let (batch, span) = (outer * last_axis + matrix, span.min(last_axis - matrix));
                let starts = [[batch, rows.start], [batch, columns.start]];
                let repeats = last
                    .replace(starts)
                    .map_or([false; 2], |last| [0, 1].map(|axis| last[axis] == starts[axis]));
                // The queue gives each tile to one thread, and `visit` cannot keep it.
                if visit(Tile { index, batch, span, rows, columns, repeats, outputs: batches }).is_break() {
                    return;
                }
            }
        }
    }
}

/// An output that any thread may write anywhere in, so that a map with collisions does no harm.
pub(crate) struct Scattered<'a>(&'a [AtomicU8]);

impl<'a> Scattered<'a> {
    pub(crate) fn new(dtype: DType, extent: u64, data: HostMatrixMut<'a>) -> Result<Self> {
        let (wanted, length) = (extent.saturating_mul(dtype.bytes().into()), data.bytes.len());
        let fits = length.checked_sub(data.origin).is_some_and(|room| wanted <= room as u64);
        ensure!(
            fits,
            Invalid,
            "the output has {wanted} bytes from byte {}, but its buffer holds {length}",
            data.origin
        );
        let bytes = std::ptr::from_mut(&mut data.bytes[data.origin..][..wanted as usize]);
        // SAFETY: the two types have one layout, and the borrow is exclusive.
        Ok(Self(unsafe { &*(bytes as *const [AtomicU8]) }))
    }

    /// Stores an element, unless the offset lies outside the output.
    pub(crate) fn write(&self, offset: i64, element: &[u8]) {
        let place =
            usize::try_from(offset).ok().and_then(|offset| self.0.chunks_exact(element.len()).nth(offset));
        for (target, &byte) in place.unwrap_or_default().iter().zip(element) {
            target.store(byte, Ordering::Relaxed);
        }
    }
}
