//! Runs of small matrices.

use std::marker::PhantomData;
use std::ops::Range;

use super::{View, ViewMut};
use crate::number::Number;

/// Matrices of one layout that lie at equal steps, so that a loop over them only moves a pointer.
#[derive(Clone, Copy)]
pub(crate) struct Series<'a> {
    pub(super) first: View<'a>,
    /// In bytes.
    pub(super) step: isize,
    pub(super) count: usize,
}

impl<'a> From<View<'a>> for Series<'a> {
    fn from(first: View<'a>) -> Self {
        Self { first, step: 0, count: 1 }
    }
}

impl<'a> Series<'a> {
    /// `count` dense matrices in `elements`, which start `step` elements apart.
    pub(crate) fn of_dense<T: Number>(
        elements: &'a [T],
        shape: [usize; 2],
        step: usize,
        count: usize,
    ) -> Self {
        assert!((count - 1) * step + shape[0] * shape[1] <= elements.len());
        let first = View::of_rows(T::DTYPE, elements, shape, shape[1]);
        Self { first, step: (step * size_of::<T>()).cast_signed(), count }
    }

    /// Some of the matrices.
    pub(crate) fn take(self, matrices: Range<usize>) -> Self {
        assert!(matrices.end <= self.count);
        Self { first: self.get(matrices.start), count: matrices.len(), ..self }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { first: self.first.transposed(), ..self }
    }

    /// All their elements, if those are adjacent and in order.
    pub(crate) fn as_one_row(self) -> Option<View<'a>> {
        let View { shape: [rows, columns], strides: [down, across], .. } = self.first;
        let is_dense = self.first.has_dense_rows()
            && (rows == 1 || down == across * columns.cast_signed())
            && (self.count == 1 || self.step == across * (rows * columns).cast_signed());
        is_dense.then_some(View { shape: [1, self.count * rows * columns], ..self.first })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.count
    }

    /// Whether they are all one matrix.
    pub(crate) fn is_constant(&self) -> bool {
        self.step == 0
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> View<'a> {
        assert!(index < self.count);
        View {
            first: self.first.first.wrapping_offset(index.cast_signed().wrapping_mul(self.step)),
            ..self.first
        }
    }

    /// The same part of each.
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { first: self.first.part(rows, columns), ..self }
    }

    /// The same, with the size of its elements known to the compiler.
    #[inline(always)]
    pub(crate) fn of<T: Number>(self) -> Self {
        assert!(self.first.dtype.bytes() == T::DTYPE.bytes());
        Self { first: View { dtype: T::DTYPE, ..self.first }, ..self }
    }
}

/// A [`Series`] whose elements only this thread may touch during `'a`.
pub(crate) struct SeriesMut<'a>(pub(super) Series<'a>);

impl<'a> From<ViewMut<'a>> for SeriesMut<'a> {
    fn from(matrix: ViewMut<'a>) -> Self {
        Self(matrix.0.into())
    }
}

impl<'a> SeriesMut<'a> {
    /// The dense matrices that fill `elements`.
    pub(crate) fn of_dense<T: Number>(elements: &'a mut [T], shape: [usize; 2]) -> Self {
        let (first, step) = (elements.as_mut_ptr().cast_const().cast(), shape[0] * shape[1]);
        let strides = [shape[1], 1].map(|stride| (stride * size_of::<T>()).cast_signed());
        let first = View { first, dtype: T::DTYPE, shape, strides, borrow: PhantomData };
        Self(Series { first, step: (step * size_of::<T>()).cast_signed(), count: elements.len() / step })
    }

    /// As [`Series::take`].
    pub(crate) fn take(&mut self, matrices: Range<usize>) -> SeriesMut<'_> {
        SeriesMut(self.0.take(matrices))
    }

    /// As [`Series::as_one_row`].
    pub(crate) fn as_one_row(&mut self) -> Option<ViewMut<'_>> {
        self.0.as_one_row().map(ViewMut)
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, index: usize) -> ViewMut<'_> {
        ViewMut(self.0.get(index))
    }

    /// As [`Series::of`].
    #[inline(always)]
    pub(crate) fn of<T: Number>(&mut self) -> SeriesMut<'_> {
        SeriesMut(self.0.of::<T>())
    }
}
