//! Borrowed tensors.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use warploom_core::{Matrix, ensure, error};

use super::copy::copy;
use super::element::{self, Element};
use super::layout::Layout;
use super::region::{Region, zeroed};
use crate::device::CPU;
use crate::{DType, Device, Error, Result, Tensor};

/// Borrowed elements with any shape of up to 8 axes and any strides, zero and negative ones too.
///
/// ```
/// use warploom::TensorView;
///
/// let stored = [1, 2, 3, 4, 5, 6];
/// let matrix = TensorView::from_slice(&stored, [2, 3])?;
/// assert_eq!(matrix.t().to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
/// assert_eq!(matrix.narrow(1, 1..3)?.to_vec::<i32>()?, [2, 3, 5, 6]);
/// assert_eq!(matrix.select(1, 2)?.to_vec::<i32>()?, [3, 6]);
/// assert_eq!(matrix.unsqueeze(0)?.permute([2, 0, 1])?.shape(), [3, 1, 2]);
/// assert_eq!(matrix.as_strided([2, 2], [0, -1], 5)?.to_vec::<i32>()?, [6, 5, 6, 5]);
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct TensorView<'a>(pub(crate) Region<'a>);

/// Borrowed elements that may be written, such as a product's output.
pub struct TensorViewMut<'a>(pub(crate) Region<'a>);

/// The methods that both kinds of view have.
macro_rules! view_methods {
    ($view:ident) => {
        impl $view<'_> {
            /// The elements' type.
            pub fn dtype(&self) -> DType {
                self.0.layout.dtype
            }

            /// The size of each axis, outermost first.
            pub fn shape(&self) -> &[usize] {
                self.0.layout.shape()
            }

            /// How many elements lie between neighbours along each axis.
            pub fn strides(&self) -> &[isize] {
                self.0.layout.strides()
            }

            /// Whether the elements lie in row-major order with no gaps.
            pub fn is_contiguous(&self) -> bool {
                self.0.layout.is_contiguous()
            }

            /// Exchanges the last two axes. A vector stays as it is.
            #[must_use]
            pub fn t(self) -> Self {
                Self(self.0.moved(self.0.layout.transposed(), 0))
            }

            /// Keeps a range of one axis.
            pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
                self.0.narrowed(axis, range).map(Self)
            }

            /// Keeps one `index` of an `axis`, and drops that axis.
            pub fn select(self, axis: usize, index: usize) -> Result<Self> {
                let (layout, offset) = self.0.layout.selected(axis, index)?;
                Ok(Self(self.0.moved(layout, offset)))
            }

            /// Reorders the axes: axis `i` of the result is axis `order[i]` of this view.
            pub fn permute(self, order: impl AsRef<[usize]>) -> Result<Self> {
                Ok(Self(self.0.moved(self.0.layout.permuted(order.as_ref())?, 0)))
            }

            /// Inserts an axis of one element, which becomes number `axis`. A product broadcasts such a batch axis.
            pub fn unsqueeze(self, axis: usize) -> Result<Self> {
                Ok(Self(self.0.moved(self.0.layout.unsqueezed(axis)?, 0)))
            }

            /// Gives the elements another shape, in the same row-major order and never with a copy. Any axis can be
            /// split. Axes can be joined where no gap lies between them.
            pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
                Ok(Self(self.0.moved(self.0.layout.reshaped(shape.as_ref())?, 0)))
            }

            /// Selects from a contiguous view by any strides, starting `offset` elements into it.
            pub fn as_strided(
                self,
                shape: impl AsRef<[usize]>,
                strides: impl AsRef<[isize]>,
                offset: usize,
            ) -> Result<Self> {
                let layout = self.0.layout.restrided(shape.as_ref(), strides.as_ref(), offset)?;
                Ok(Self(self.0.moved(layout, offset as isize)))
            }
        }

        impl fmt::Debug for $view<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.debug(stringify!($view), f)
            }
        }
    };
}

view_methods!(TensorView);
view_methods!(TensorViewMut);

impl<'a> TensorView<'a> {
    /// Borrows row-major elements on the CPU, without a copy.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(elements), T::DTYPE, shape)
    }

    /// Borrows row-major elements on the CPU, without a copy. They are native-endian and need no alignment.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        host_region(bytes, dtype, shape.as_ref()).map(Self)
    }

    /// Borrows another library's memory. `first` points to the element whose indices are all zero, and strides
    /// count elements. To work on that library's stream, take `device` from [`Device::with_stream`].
    ///
    /// # Safety
    ///
    /// The view's span, from its lowest element to its highest with any gaps, lies within one initialised
    /// allocation on `device`. For `'a`, and until the work queued on the view has ended, that stays live and
    /// others do not write the elements, nor on the CPU the gaps.
    pub unsafe fn from_raw_parts(
        device: &'a Device,
        first: *const c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        foreign_region(device, first, Layout::new(dtype, shape, strides)?).map(Self)
    }

    /// A row-major tensor with no data and no device, for which a product can be planned but not run.
    pub fn placeholder(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self(Region::placeholder(Layout::dense(dtype, shape.as_ref())?)))
    }

    /// Where the elements are. A placeholder is nowhere.
    pub fn device(&self) -> Option<&'a Device> {
        self.0.device
    }

    /// The address of the first element on its device.
    pub fn as_ptr(&self) -> *const c_void {
        std::ptr::with_exposed_provenance(self.0.address as usize)
    }

    /// The elements of a contiguous view on the CPU.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        element::expect::<T>(self.dtype())?;
        bytemuck::try_cast_slice(self.as_bytes()?).map_err(|_| misaligned(T::DTYPE))
    }

    /// The bytes of a contiguous view on the CPU.
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        self.0.expect_host_and_contiguous()?;
        Ok(self.0.host().bytes)
    }

    /// Copies the elements to the host in row-major order, once the work queued on them has ended.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        element::expect::<T>(self.dtype())?;
        let mut elements = zeroed(self.0.layout.count())?;
        self.0.read(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// Copies elements of any type to the host as row-major bytes, once the work queued on them has ended.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.0.layout.bytes())?;
        self.0.read(&mut bytes)?;
        Ok(bytes)
    }

    /// A contiguous copy on any device. One on this view's own GPU and stream is queued, and does not pass the host.
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        if self.0.device.is_some_and(|own| own == device && own.stream == device.stream) {
            let mut copy = Tensor::uninitialised(device, self.0.layout.packed())?;
            copy.view_mut().copy_from(self)?;
            return Ok(copy);
        }
        if device.is_cpu() {
            let mut copy = Tensor::uninitialised(device, self.0.layout.packed())?;
            self.0.read(copy.as_bytes_mut()?)?;
            return Ok(copy);
        }
        self.with_host_bytes(|bytes| Tensor::from_bytes(device, bytes, self.dtype(), self.shape()))
    }

    /// A contiguous copy of another type on the same device, converted by the host.
    ///
    /// Each element is rounded once, to nearest even. The fp8 types and the integers saturate.
    pub fn to_dtype(&self, dtype: DType) -> Result<Tensor> {
        let device = self.0.device()?;
        let mut converted = Tensor::zeros(&CPU, dtype, self.shape())?;
        let target = converted.as_bytes_mut()?;
        self.with_host_bytes(|source| {
            warploom_core::element::convert(self.dtype(), source, dtype, target);
            Ok(())
        })?;
        if device.is_cpu() { Ok(converted) } else { converted.to_device(device) }
    }

    pub(crate) fn with_host_bytes<R>(&self, work: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        if self.0.device()?.is_cpu() && self.is_contiguous() {
            work(self.as_bytes()?)
        } else {
            work(&self.to_bytes()?)
        }
    }
}

impl<'a> TensorViewMut<'a> {
    /// Borrows row-major elements on the CPU, without a copy.
    pub fn from_slice<T: Element>(elements: &'a mut [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice_mut(elements), T::DTYPE, shape)
    }

    /// Borrows row-major elements on the CPU, without a copy. They are native-endian and need no alignment.
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        host_region(std::ptr::from_mut(bytes), dtype, shape.as_ref()).map(Self)
    }

    /// Borrows another library's memory, to write to.
    ///
    /// # Safety
    ///
    /// As for [`TensorView::from_raw_parts`], and what others must not write they must not read either. The
    /// elements are writable.
    ///
    /// A product's inputs may alias them: it refuses any overlap, except that of an addend in place.
    pub unsafe fn from_raw_parts(
        device: &'a Device,
        first: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        foreign_region(device, first, Layout::new(dtype, shape, strides)?).map(Self)
    }

    /// The same elements, to read.
    pub fn view(&self) -> TensorView<'_> {
        TensorView(self.0)
    }

    /// The same elements for a shorter time, so that this view outlasts a method that takes one by value.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        TensorViewMut(self.0)
    }

    /// Overwrites the elements with those of a view of the same type and shape, with any strides, on any device.
    ///
    /// Within one GPU this is a kernel, which is queued on the stream and can be captured in a graph.
    ///
    /// ```
    /// use warploom::{DType, Device, Tensor};
    ///
    /// let device = Device::best()?;
    /// let mut cache = Tensor::zeros(&device, DType::I32, [2, 3])?;
    /// let new = Tensor::from_slice(&device, &[7, 8], [2])?;
    /// cache.view_mut().select(1, 2)?.copy_from(&new)?;
    /// assert_eq!(cache.to_vec::<i32>()?, [0, 0, 7, 0, 0, 8]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn copy_from<'s>(&mut self, source: impl Into<TensorView<'s>>) -> Result<()> {
        let (source, layout, device) = (source.into(), self.0.layout, self.0.device()?);
        let (dtype, shape) = (source.dtype(), source.shape());
        let fits = (dtype, shape) == (layout.dtype, layout.shape());
        ensure!(
            fits,
            Invalid,
            "the source is {dtype} {shape:?}, but the target is {} {:?}",
            layout.dtype,
            layout.shape()
        );
        ensure!(
            layout.is_one_to_one(),
            Invalid,
            "the target is {layout}, so some of its elements may be one"
        );
        if source.0.device()? == device {
            // SAFETY: this view is the only way to its elements.
            unsafe { copy(&self.0, &source.0) }
        } else if device.is_cpu() && self.is_contiguous() {
            source.0.read(self.view_mut().into_bytes()?)
        } else if device.is_cpu() || self.is_contiguous() {
            source.with_host_bytes(|bytes| self.copy_from_bytes(bytes))
        } else {
            // One upload and a kernel cost less than an upload for each row.
            self.copy_from(source.to_device(device)?.view())
        }
    }

    /// Overwrites the elements with those given in row-major order.
    pub fn copy_from_slice<T: Element>(&mut self, elements: &[T]) -> Result<()> {
        element::expect::<T>(self.dtype())?;
        self.copy_from_bytes(bytemuck::cast_slice(elements))
    }

    /// Overwrites elements of any type with these row-major `bytes`.
    pub fn copy_from_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        // SAFETY: this view is the only way to its elements.
        unsafe { self.0.write(bytes) }
    }

    /// The elements of a contiguous view on the CPU, to write to.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        element::expect::<T>(self.dtype())?;
        bytemuck::try_cast_slice_mut(self.into_bytes()?).map_err(|_| misaligned(T::DTYPE))
    }

    /// The bytes of a contiguous view on the CPU, to write to.
    pub fn into_bytes(self) -> Result<&'a mut [u8]> {
        self.0.expect_host_and_contiguous()?;
        // SAFETY: this view was the only way to its elements, which fill their span.
        Ok(unsafe { self.0.host_mut() }.bytes)
    }
}

impl Region<'_> {
    /// As aligned as a fresh allocation.
    pub(crate) fn placeholder(layout: Layout) -> Self {
        Self { device: None, address: Matrix::MAX_ALIGNMENT.into(), layout }
    }
}

fn misaligned(dtype: DType) -> Error {
    error!(Invalid, "the elements are not aligned for {dtype}; copy them with to_vec")
}

fn host_region(bytes: *const [u8], dtype: DType, shape: &[usize]) -> Result<Region<'static>> {
    let layout = Layout::dense(dtype, shape)?;
    layout.expect_bytes(bytes.len())?;
    Ok(Region { device: Some(&CPU), address: bytes.expose_provenance() as u64, layout })
}

fn foreign_region(device: &Device, first: *const c_void, layout: Layout) -> Result<Region<'_>> {
    let (address, dtype) = (first.expose_provenance() as u64, layout.dtype);
    if layout.count() > 0 {
        ensure!(address != 0, Invalid, "a tensor of shape {:?} has a null pointer", layout.shape());
        let is_aligned = device.is_cpu() || address.is_multiple_of(dtype.bytes().into());
        ensure!(is_aligned, Invalid, "the address {address:#x} on {device} is not aligned for {dtype}");
    }
    Ok(Region { device: Some(device), address, layout })
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&TensorView<'a>> for TensorView<'a> {
    fn from(view: &TensorView<'a>) -> Self {
        *view
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl<'a> From<&'a mut TensorViewMut<'_>> for TensorViewMut<'a> {
    fn from(view: &'a mut TensorViewMut<'_>) -> Self {
        Self(view.0)
    }
}
