//! Strided matrices in borrowed bytes. Their bounds are checked once, when they are made.

pub(crate) mod output;
mod series;

use std::marker::PhantomData;
use std::ops::Range;

use warploom_core::{DType, HostMatrix, Matrix, Result, ensure};

use crate::simd::prefetch_far;
pub(crate) use series::{Series, SeriesMut};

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

    /// The first `length` bytes of a dense `row`.
    #[inline(always)]
    pub(crate) fn first_bytes(&self, row: usize, length: usize) -> &'a [u8] {
        let is_within = self.has_dense_rows() & (length <= self.shape[1] * self.dtype.bytes() as usize);
        assert!(is_within & (row < self.shape[0]));
        // SAFETY: these bytes are elements of the view.
        unsafe { std::slice::from_raw_parts(self.address(row, 0), length) }
    }

    /// Fills `values` from successive dense rows of bytes, from `top` on, at byte `start` of each. It prefetches the
    /// same bytes that are `ahead` rows further on, if any.
    #[inline(always)]
    pub(crate) fn read_down<V: bytemuck::Pod>(
        &self,
        top: usize,
        start: usize,
        ahead: Option<usize>,
        values: &mut [V],
    ) {
        let [rows, columns] = self.shape;
        assert!(
            top <= rows
                && values.len() <= rows - top
                && start <= columns
                && size_of::<V>() <= columns - start
        );
        assert!(self.strides[1] == 1);
        let mut address = self.address(top, start);
        for value in values {
            if let Some(rows) = ahead {
                prefetch_far(address.wrapping_offset(rows.cast_signed().wrapping_mul(self.strides[0])));
            }
            // SAFETY: these bytes are elements of the view.
            *value = unsafe { address.cast::<V>().read_unaligned() };
            address = address.wrapping_offset(self.strides[0]);
        }
    }

    /// Copies dense rows to the row and column at `corner` of `target`, whose rows are `pitch` elements apart.
    pub(crate) fn copy_into(&self, target: &mut [u8], [top, left]: [usize; 2], pitch: usize) {
        for row in 0..self.shape[0] {
            let (bytes, first) = (self.run(row, 0, self.shape[1]), (top + row) * pitch + left);
            target[first * self.dtype.bytes() as usize..][..bytes.len()].copy_from_slice(bytes);
        }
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
    /// Adjacent rows at the start of `words`.
    pub(crate) fn of_rows(dtype: DType, words: &'a mut [u64], shape: [usize; 2]) -> Self {
        let size = dtype.bytes() as usize;
        assert!(shape[0] * shape[1] * size <= size_of_val(words));
        let (first, strides) =
            (words.as_mut_ptr().cast_const().cast(), [shape[1] * size, size].map(usize::cast_signed));
        Self(View { first, dtype, shape, strides, borrow: PhantomData })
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
    /// The size and the stride in bytes of each batch axis that is longer than 1, outermost first.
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
        let mut strides = [0; 2];
        for (axis, (&size, &stride)) in
            batch.iter().chain(&shape).zip(matrix.batch_strides.iter().chain(&matrix.strides)).enumerate()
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
            match axis.checked_sub(batch.len()) {
                Some(axis) => strides[axis] = stride as isize,
                None if size != 1 => axes.push((size as usize, stride as isize)),
                None => {}
            }
        }
        let (length, empty) = (bytes.len(), shape.contains(&0));
        let covered = empty || (0 <= low && high <= length as i128);
        ensure!(covered, Invalid, "{name} spans bytes {low} to {high}, but its buffer holds {length}");
        let first = bytes.cast::<u8>().wrapping_add(origin);
        let shape = shape.map(|size| size as usize);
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

    /// `count` matrices from `index` on, along the last batch axis.
    pub(crate) fn series(&self, index: usize, count: usize) -> Series<'a> {
        let (size, step) = self.axes.last().copied().unwrap_or((1, 0));
        assert!(index % size + count <= size);
        Series { first: self.matrix(index), step, count }
    }
}

/// `0..length` in pieces of at most `step`.
#[inline(always)]
pub(crate) fn pieces(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}
