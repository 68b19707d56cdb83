//! A tensor's type, shape and strides, apart from its memory.

use std::ops::Range;

use warploom_core::{ensure, error};

use crate::{DType, Result};

/// The most axes that a tensor may have. A fixed limit keeps views `Copy` and warm calls off the heap.
pub(crate) const MAX_RANK: usize = 8;

/// Where a tensor's elements lie around its first. Its size and its span, in bytes, both fit an `isize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    rank: usize,
    sizes: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl Layout {
    pub(crate) fn new(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let mut layout = Self::dense(dtype, shape)?;
        ensure!(
            shape.len() == strides.len(),
            Invalid,
            "shape {shape:?} and strides {strides:?} differ in length"
        );
        layout.strides[..shape.len()].copy_from_slice(strides);
        let span = layout.axes().try_fold(1_usize, |span, (size, stride)| {
            span.checked_add(size.saturating_sub(1).checked_mul(stride.unsigned_abs())?)
        });
        let fits = span.is_some_and(|span| span <= isize::MAX as usize / layout.element_bytes());
        ensure!(fits, Invalid, "shape {shape:?} with strides {strides:?} spans more than any memory");
        Ok(layout)
    }

    /// The row-major layout with no gaps.
    pub(crate) fn dense(dtype: DType, shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(
            rank <= MAX_RANK,
            Unsupported,
            "a tensor has {rank} axes, and at most {MAX_RANK} are supported"
        );
        let mut layout = Self { dtype, rank, sizes: [1; MAX_RANK], strides: [0; MAX_RANK] };
        let mut count = 1_usize;
        for (axis, &size) in shape.iter().enumerate().rev() {
            (layout.sizes[axis], layout.strides[axis]) = (size, count as isize);
            count = count.saturating_mul(size.max(1));
        }
        let fits = count <= isize::MAX as usize / layout.element_bytes();
        ensure!(fits, OutOfMemory, "a tensor of {dtype} with shape {shape:?} is larger than any memory");
        Ok(layout)
    }

    /// The row-major layout that has this type and shape.
    pub(crate) fn packed(&self) -> Self {
        Self::dense(self.dtype, self.shape()).expect("every layout's size fits")
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }

    pub(crate) fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// Each axis's size and stride, outermost first.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    pub(crate) fn element_bytes(&self) -> usize {
        self.dtype.bytes() as usize
    }

    pub(crate) fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size of the elements, without any gaps.
    pub(crate) fn bytes(&self) -> usize {
        self.count() * self.element_bytes()
    }

    /// The bytes from the lowest element to the end of the highest, counted from the first.
    pub(crate) fn span(&self) -> Range<isize> {
        if self.count() == 0 {
            return 0..0;
        }
        let (low, high) = self.axes().fold((0, 1), |(low, high), (size, stride)| {
            let reach = (size - 1) as isize * stride;
            (low + reach.min(0), high + reach.max(0))
        });
        low * self.element_bytes() as isize..high * self.element_bytes() as isize
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.count() == 0 || self.run().0 == 0
    }

    /// How many axes lie outside the innermost row-major ones, and how many elements those hold.
    fn run(&self) -> (usize, usize) {
        let (mut outer, mut count) = (self.rank, 1);
        for (size, stride) in self.axes().rev() {
            if size != 1 && stride != count as isize {
                break;
            }
            (outer, count) = (outer - 1, count * size);
        }
        (outer, count)
    }

    /// The byte ranges of adjacent elements, in row-major order and counted from the first element.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<isize>> {
        let (outer, count) = self.run();
        let bytes = self.element_bytes() as isize;
        (0..self.count() / count.max(1)).map(move |mut index| {
            let mut first = 0;
            for axis in (0..outer).rev() {
                first += (index % self.sizes[axis]) as isize * self.strides[axis];
                index /= self.sizes[axis];
            }
            first * bytes..(first + count as isize) * bytes
        })
    }

    /// This layout with the last two axes exchanged, if there are two.
    pub(crate) fn transposed(mut self) -> Self {
        if let Some(row) = self.rank.checked_sub(2) {
            self.sizes.swap(row, row + 1);
            self.strides.swap(row, row + 1);
        }
        self
    }

    /// The layout of a `range` of one `axis`, and the offset of that range in elements.
    pub(crate) fn narrowed(mut self, axis: usize, range: Range<usize>) -> Result<(Self, isize)> {
        let fits = self.shape().get(axis).is_some_and(|&size| range.start <= range.end && range.end <= size);
        ensure!(fits, Invalid, "shape {:?} has no range {range:?} along axis {axis}", self.shape());
        self.sizes[axis] = range.len();
        Ok((self, if self.count() == 0 { 0 } else { range.start as isize * self.strides[axis] }))
    }

    /// The layout whose axes have these sizes and strides, which reach only elements of this one.
    fn with_axes(self, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut layout = Self { rank: 0, sizes: [1; MAX_RANK], strides: [0; MAX_RANK], ..self };
        for axis in axes {
            (layout.sizes[layout.rank], layout.strides[layout.rank]) = axis;
            layout.rank += 1;
        }
        layout
    }

    /// This layout with its axis `order[i]` as axis `i`.
    pub(crate) fn permuted(self, order: &[usize]) -> Result<Self> {
        let is_order = order.len() == self.rank && (0..self.rank).all(|axis| order.contains(&axis));
        ensure!(is_order, Invalid, "{order:?} does not name each axis of shape {:?} once", self.shape());
        Ok(self.with_axes(order.iter().map(|&axis| (self.sizes[axis], self.strides[axis]))))
    }

    /// The layout of the slice at `index` along `axis`, and the offset of that slice in elements.
    pub(crate) fn selected(self, axis: usize, index: usize) -> Result<(Self, isize)> {
        let fits = self.shape().get(axis).is_some_and(|&size| index < size);
        ensure!(fits, Invalid, "shape {:?} has no index {index} along axis {axis}", self.shape());
        let (_, offset) = self.narrowed(axis, index..index + 1)?;
        Ok((self.with_axes(self.axes().take(axis).chain(self.axes().skip(axis + 1))), offset))
    }

    /// This layout with a new axis of one element in front of `axis`.
    pub(crate) fn unsqueezed(self, axis: usize) -> Result<Self> {
        let refusal =
            || error!(Invalid, "shape {:?} takes a new axis at 0 to {}, not {axis}", self.shape(), self.rank);
        let (before, after) = self.shape().split_at_checked(axis).ok_or_else(refusal)?;
        let mut shape = [1; MAX_RANK + 1];
        shape[..axis].copy_from_slice(before);
        shape[axis + 1..=self.rank].copy_from_slice(after);
        self.reshaped(&shape[..=self.rank])
    }

    /// The same elements, in the same row-major order, under another shape.
    pub(crate) fn reshaped(self, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::dense(self.dtype, shape)?;
        ensure!(layout.count() == self.count(), Invalid, "cannot reshape {:?} to {shape:?}", self.shape());
        if self.is_contiguous() {
            return Ok(layout);
        }
        // From the inside out, each new axis takes its share of a run of evenly spaced elements. A run grows by the
        // next old axis only if that continues it.
        let mut old = self.axes().rev().filter(|&(size, _)| size > 1);
        let (mut left, mut stride) = (1_usize, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while !left.is_multiple_of(size) {
                let next = old
                    .next()
                    .filter(|&(_, next)| left == 1 || Some(next) == (left as isize).checked_mul(stride));
                let (next_size, next_stride) = next.ok_or_else(|| {
                    let (from, strides) = (self.shape(), self.strides());
                    error!(Invalid, "shape {from:?} with strides {strides:?} is not contiguous where {shape:?} needs it; copy it with to_device")
                })?;
                (left, stride) = (left * next_size, if left == 1 { next_stride } else { stride });
            }
            layout.strides[axis] = stride;
            left /= size;
            stride = stride.checked_mul(size as isize).unwrap_or(0);
        }
        Ok(layout)
    }

    /// Any selection of these row-major elements that starts `offset` into them.
    pub(crate) fn restrided(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        self.expect_contiguous()?;
        let layout = Self::new(self.dtype, shape, strides)?;
        let (span, first) = (layout.span(), offset as i128 * self.element_bytes() as i128);
        ensure!(
            first + span.start as i128 >= 0 && first + span.end as i128 <= self.bytes() as i128,
            Invalid,
            "shape {shape:?} with strides {strides:?} from element {offset} does not fit in {} elements",
            self.count()
        );
        Ok(layout)
    }

    pub(crate) fn expect_contiguous(&self) -> Result<()> {
        self.is_contiguous().then_some(()).ok_or_else(|| {
            let (shape, strides) = (self.shape(), self.strides());
            error!(
                Invalid,
                "shape {shape:?} with strides {strides:?} is not contiguous; copy it with to_device"
            )
        })
    }

    /// Refuses a buffer that is not exactly the size of the elements.
    pub(crate) fn expect_bytes(&self, bytes: usize) -> Result<()> {
        ensure!(
            bytes == self.bytes(),
            Invalid,
            "shape {:?} needs {} elements of {} ({} bytes), but {bytes} bytes were given",
            self.shape(),
            self.count(),
            self.dtype,
            self.bytes()
        );
        Ok(())
    }

    /// Whether each axis steps clear of all those with smaller strides, which keeps the elements distinct.
    pub(crate) fn is_one_to_one(&self) -> bool {
        let mut axes: [_; MAX_RANK] =
            std::array::from_fn(|axis| (self.strides[axis].unsigned_abs(), self.sizes[axis]));
        let axes = &mut axes[..self.rank];
        axes.sort_unstable();
        let mut steps = axes.iter().filter(|(_, size)| *size > 1);
        let reach =
            steps.try_fold(0, |reach, &(stride, size)| (stride > reach).then(|| reach + stride * (size - 1)));
        reach.is_some() || self.count() == 0
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} with strides {:?}", self.dtype, self.shape(), self.strides())
    }
}
