//! Borrowing `ndarray`'s arrays.

use ndarray::{ArrayView, ArrayViewMut, Axis, Dimension};
use warploom_core::ensure;

use crate::device::CPU;
use crate::{Element, Error, Result, TensorView, TensorViewMut};

/// Borrows the elements without a copy, in any order of axes, reversed or broadcast.
///
/// A view with gaps is refused, since someone else may be writing to them. Borrow the whole array, and
/// [`narrow`](TensorView::narrow) that.
///
/// ```
/// use ndarray::{Array2, array};
/// use warploom::{Matmul, TensorView, TensorViewMut};
///
/// let a = array![[1.0_f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
/// let mut gram = Array2::<f32>::zeros((2, 2));
/// let (left, right) = (TensorView::try_from(a.view())?, TensorView::try_from(a.t())?);
/// Matmul::new(left, right).run_into(TensorViewMut::try_from(gram.view_mut())?)?;
/// assert_eq!(gram, a.dot(&a.t()));
/// # Ok::<(), warploom::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for TensorView<'a> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        refuse_gaps(array.view())?;
        // SAFETY: the array is borrowed for `'a`, and its elements fill their span.
        unsafe { Self::from_raw_parts(&CPU, array.as_ptr().cast(), T::DTYPE, array.shape(), array.strides()) }
    }
}

/// Borrows the elements without a copy, to write to. A view with gaps is refused.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for TensorViewMut<'a> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        refuse_gaps(array.view())?;
        // SAFETY: the array is borrowed exclusively for `'a`, and its elements fill their span.
        unsafe {
            Self::from_raw_parts(&CPU, array.as_mut_ptr().cast(), T::DTYPE, array.shape(), array.strides())
        }
    }
}

fn refuse_gaps<T, D: Dimension>(mut array: ArrayView<T, D>) -> Result<()> {
    for axis in (0..array.ndim()).map(Axis) {
        if array.stride_of(axis) == 0 && !array.is_empty() {
            array.collapse_axis(axis, 0);
        }
    }
    ensure!(
        array.is_empty() || array.as_slice_memory_order().is_some(),
        Invalid,
        "an array with strides {:?} has gaps, which are not its to lend; borrow the whole array and narrow that",
        array.strides()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use ndarray::{Slice, array};

    use super::*;

    #[test]
    fn reversed_and_broadcast_arrays_are_borrowed_but_gaps_are_not() {
        let array = array![[1, 2, 3], [4, 5, 6]];
        let reversed = array.slice_axis(Axis(1), Slice::new(0, None, -1));
        let borrowed = TensorView::try_from(reversed.broadcast((2, 2, 3)).unwrap()).unwrap();
        assert_eq!(borrowed.to_vec::<i32>().unwrap(), [3, 2, 1, 6, 5, 4].repeat(2));
        assert!(TensorView::try_from(array.column(1)).unwrap_err().to_string().contains("gaps"));
    }
}
