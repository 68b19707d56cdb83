//! Strided matrices in borrowed bytes. Their bounds are checked once, when they are made.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use warploom_core::{DType, HostMatrix, HostMatrixMut, Matrix, Result, ensure};

/// A matrix to read. Every element lies in memory that nothing writes during `'a`.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    first: *const u8,
    dtype: DType,
    shape: [usize; 2],
    /// In bytes.
    strides: [isize; 2],
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// Rows of `dtype` that start `pitch` elements apart.
    pub(crate) fn of_rows<T: bytemuck::Pod>(
        dtype: DType,
        elements: &'a [T],
        shape: [usize; 2],
        pitch: usize,
    ) -> Self {
        let size = dtype.bytes() as usize;
        assert!(((shape[0] - 1) * pitch + shape[1]) * size <= size_of_val(elements));
        let strides = [pitch, 1].map(|stride| (stride * size).cast_signed());
        Self { first: elements.as_ptr().cast(), dtype, shape, strides, borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Whether each row's elements are adjacent and in order.
    #[inline(always)]
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.strides[1] == self.dtype.bytes() as isize
    }

    /// Whether each row is one element, repeated.
    #[inline(always)]
    pub(crate) fn has_constant_rows(&self) -> bool {
        self.strides[1] == 0
    }

    #[inline(always)]
    pub(crate) fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        Self { shape: [columns, rows], strides: [across, down], ..self }
    }

    #[inline(always)]
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        Self { first: self.address(rows.start, columns.start), shape: [rows.len(), columns.len()], ..self }
    }

    /// Where an element would be. For prefetching, it may lie outside the view.
    #[inline(always)]
    pub(crate) fn address(&self, row: usize, column: usize) -> *const u8 {
        let step = |index: usize, stride| index.cast_signed().wrapping_mul(stride);
        self.first.wrapping_offset(step(row, self.strides[0]).wrapping_add(step(column, self.strides[1])))
    }

    /// The bytes of `count` elements of a row. More than one need dense rows.
    #[inline(always)]
    pub(crate) fn run(&self, row: usize, column: usize, count: usize) -> &'a [u8] {
        let (start, bytes) = self.checked_run(row, column, count);
        // SAFETY: these bytes are elements of the view.
        unsafe { std::slice::from_raw_parts(start, bytes) }
    }

    #[inline(always)]
    fn checked_run(&self, row: usize, column: usize, count: usize) -> (*const u8, usize) {
        assert!(row < self.shape[0] && column < self.shape[1] && count <= self.shape[1] - column);
        assert!(count == 1 || self.has_dense_rows());
        (self.address(row, column), count * self.dtype.bytes() as usize)
    }
}

/// A matrix whose elements only this thread may touch during `'a`.
pub(crate) struct ViewMut<'a>(View<'a>);

impl<'a> ViewMut<'a> {
    /// One row of `count` elements at the start of `words`.
    pub(crate) fn of_row(dtype: DType, words: &'a mut [u64], count: usize) -> Self {
        let size = dtype.bytes() as usize;
        assert!(count * size <= size_of_val(words));
        let (first, strides) = (words.as_mut_ptr().cast_const().cast(), [size.cast_signed(); 2]);
        Self(View { first, dtype, shape: [1, count], strides, borrow: PhantomData })
    }

    #[inline(always)]
    pub(crate) fn as_view(&self) -> View<'_> {
        self.0
    }

    /// As [`View::run`].
    #[inline(always)]
    pub(crate) fn run(&mut self, row: usize, column: usize, count: usize) -> &mut [u8] {
        let (start, bytes) = self.0.checked_run(row, column, count);
        // SAFETY: these bytes are elements of the view, whose pointer came from a mutable borrow.
        unsafe { std::slice::from_raw_parts_mut(start.cast_mut(), bytes) }
    }
}

/// A batch of matrices to read.
pub(crate) struct Batch<'a> {
    first: View<'a>,
    /// The size and the stride in bytes of each batch axis, outermost first.
    axes: Vec<(usize, isize)>,
}

// SAFETY: it stands for a `&[u8]`, or within an `Output` for memory that threads take in disjoint parts.
unsafe impl Sync for Batch<'_> {}

impl<'a> Batch<'a> {
    pub(crate) fn new(
        name: &str,
        matrix: &Matrix,
        batch: &[u64],
        shape: [u64; 2],
        data: HostMatrix<'a>,
    ) -> Result<Self> {
        Self::over(name, matrix, batch, shape, data.bytes, data.origin)
    }

    fn over(
        name: &str,
        matrix: &Matrix,
        batch: &[u64],
        shape: [u64; 2],
        bytes: *const [u8],
        origin: usize,
    ) -> Result<Self> {
        let (ranks, element) = ([matrix.batch_strides.len(), batch.len()], i128::from(matrix.dtype.bytes()));
        ensure!(
            ranks[0] == ranks[1],
            Invalid,
            "{name} has {} batch strides for {} batch axes",
            ranks[0],
            ranks[1]
        );
        let (mut low, mut high, mut axes) = (origin as i128, origin as i128 + element, Vec::new());
        for (&size, &stride) in
            batch.iter().chain(&shape).zip(matrix.batch_strides.iter().chain(&matrix.strides))
        {
            ensure!(
                isize::try_from(size).is_ok(),
                Invalid,
                "{name} has an axis of {size}, too long for this machine"
            );
            // The stride of an axis of size 1 means nothing, and this value makes the axis count as dense.
            let stride = if size > 1 { i128::from(stride) * element } else { element };
            let reach = stride.saturating_mul(i128::from(size) - 1);
            (low, high) = (low.saturating_add(reach.min(0)), high.saturating_add(reach.max(0)));
            axes.push((size as usize, stride as isize));
        }
        let (length, empty) = (bytes.len(), shape.contains(&0));
        let covered = empty || (0 <= low && high <= length as i128);
        ensure!(covered, Invalid, "{name} spans bytes {low} to {high}, but its buffer holds {length}");
        let [(rows, down), (columns, across)] = [axes[batch.len()], axes[batch.len() + 1]];
        axes.truncate(batch.len());
        let first = bytes.cast::<u8>().wrapping_add(origin);
        let (shape, strides) = ([rows, columns], [down, across]);
        Ok(Self { first: View { first, dtype: matrix.dtype, shape, strides, borrow: PhantomData }, axes })
    }

    /// One matrix. The last batch axis changes fastest as `index` grows.
    pub(crate) fn matrix(&self, mut index: usize) -> View<'a> {
        let mut first = self.first.first;
        for &(size, stride) in self.axes.iter().rev() {
            first = first.wrapping_offset((index % size).cast_signed().wrapping_mul(stride));
            index /= size;
        }
        View { first, ..self.first }
    }
}

/// Batches of one shape to write, which hand out each of their tiles once.
pub(crate) struct Output<'a> {
    batches: Vec<Batch<'a>>,
    shape: [usize; 2],
    count: usize,
}

/// One tile of every batch of an [`Output`], and where it lies.
pub(crate) struct Tile<'a> {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    outputs: &'a [Batch<'a>],
}

impl Tile<'_> {
    /// Those of the tile's rows that belong to a group, whose index takes the batch's place.
    pub(crate) fn of_group(&mut self, group: usize, rows: &Range<usize>) -> Tile<'_> {
        let rows = self.rows.start.max(rows.start)..self.rows.end.min(rows.end);
        Tile { batch: group, rows, columns: self.columns.clone(), outputs: self.outputs }
    }

    /// Some of the tile's rows and columns in one of the batches.
    pub(crate) fn block(&mut self, output: usize, [rows, columns]: [Range<usize>; 2]) -> ViewMut<'_> {
        let matrix = self.outputs[output].matrix(self.batch);
        ViewMut(matrix.part(self.rows.clone(), self.columns.clone()).part(rows, columns))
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
        })
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Cuts each matrix into tiles of at most `shape`.
    pub(crate) fn tiles(&mut self, shape: [usize; 2]) -> Tiles<'_> {
        let grid = [0, 1].map(|axis| self.shape[axis].div_ceil(shape[axis]));
        let count = self.count * grid[0] * grid[1];
        // Where the strides do not show that elements are distinct, one taker gets every tile.
        let takers = if self.batches.iter().all(Batch::is_nested) { MAX_TAKES } else { 1 };
        Tiles { output: self, shape, grid, count, share: count.div_ceil(takers), next: AtomicUsize::new(0) }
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
    shape: [usize; 2],
    grid: [usize; 2],
    count: usize,
    share: usize,
    next: AtomicUsize,
}

impl Tiles<'_> {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Takes tiles and visits them until none is left. Any number of threads may call this at once.
    pub(crate) fn drain(&self, mut visit: impl FnMut(Tile)) {
        let take = |first| (first < self.count).then_some(first + self.share);
        while let Ok(first) = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            for index in first..self.count.min(first + self.share) {
                let batch = index / (self.grid[0] * self.grid[1]);
                let [rows, columns] = [(0, index / self.grid[1]), (1, index)].map(|(axis, index)| {
                    let start = index % self.grid[axis] * self.shape[axis];
                    start..self.output.shape[axis].min(start + self.shape[axis])
                });
                // The counter gives each tile to one thread, and `visit` cannot keep it.
                visit(Tile { batch, rows, columns, outputs: &self.output.batches });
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

/// `0..length` in pieces of at most `step`.
#[inline(always)]
pub(crate) fn pieces(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}
