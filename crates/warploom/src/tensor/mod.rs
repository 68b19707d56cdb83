//! The owned tensor. [`view`] has the borrowed ones.

mod copy;
mod element;
mod layout;
#[cfg(feature = "ndarray")]
mod ndarray;
mod region;
mod view;

use std::fmt;

use warploom_driver::Allocation;

use crate::{DType, Device, Result};
pub use element::Element;
pub(crate) use layout::{Layout, MAX_RANK};
pub(crate) use region::{Region, zeroed};
pub use view::{TensorView, TensorViewMut};

/// Row-major elements that own their memory on a [`Device`].
///
/// It may be dropped while a product that uses it is still running: the memory is released afterwards.
///
/// ```
/// use warploom::{DType, Device, Tensor};
///
/// let tensor = Tensor::from_slice(&Device::cpu(), &[0.5_f32, 1.5, 300.0], [3])?;
/// assert_eq!(tensor.to_dtype(DType::I8)?.to_vec::<i8>()?, [0, 2, 127]);
/// # Ok::<(), warploom::Error>(())
/// ```
pub struct Tensor {
    device: Device,
    address: u64,
    layout: Layout,
    _memory: Memory,
}

#[expect(dead_code, reason = "memory is reached by its address, and held only to be released")]
enum Memory {
    Host(Vec<u8>),
    Gpu(Allocation<'static>),
}

/// A cache line, so that no vector load of a row straddles two.
const HOST_ALIGNMENT: usize = 64;

impl Tensor {
    /// Copies row-major elements to a device. [`TensorView::from_slice`] borrows them instead.
    pub fn from_slice<T: Element>(
        device: &Device,
        elements: &[T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        Self::from_bytes(device, bytemuck::cast_slice(elements), T::DTYPE, shape)
    }

    /// Copies row-major elements, given as native-endian bytes, to a device.
    pub fn from_bytes(
        device: &Device,
        bytes: &[u8],
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let layout = Layout::dense(dtype, shape.as_ref())?;
        layout.expect_bytes(bytes.len())?;
        let mut tensor = Self::uninitialised(device, layout)?;
        tensor.view_mut().copy_from_bytes(bytes)?;
        Ok(tensor)
    }

    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let tensor = Self::uninitialised(device, Layout::dense(dtype, shape.as_ref())?)?;
        if let (Some(gpu), bytes @ 1..) = (device.gpu, tensor.layout.bytes()) {
            // SAFETY: this is the whole of a new allocation.
            unsafe { gpu.backend.clear(tensor.address, bytes as u64, device.stream)? };
        }
        Ok(tensor)
    }

    /// Standard normals, or small integers for an integer type. A seed gives the same values everywhere.
    pub fn random(device: &Device, dtype: DType, shape: impl AsRef<[usize]>, seed: u64) -> Result<Self> {
        let mut tensor = Self::zeros(&Device::cpu(), dtype, shape)?;
        warploom_core::random::fill(dtype, seed, tensor.as_bytes_mut()?);
        if device.is_cpu() { Ok(tensor) } else { tensor.to_device(device) }
    }

    /// Memory for a dense layout. On the CPU it is zeroed, which fresh pages are anyway.
    pub(crate) fn uninitialised(device: &Device, layout: Layout) -> Result<Self> {
        let (address, memory) = match device.gpu {
            Some(gpu) => {
                let allocation = Allocation::new(&*gpu.backend, layout.bytes() as u64, device.stream)?;
                (allocation.address(), Memory::Gpu(allocation))
            }
            None => {
                let mut bytes = zeroed::<u8>(layout.bytes() + HOST_ALIGNMENT)?;
                let address = bytes.as_mut_ptr().expose_provenance().next_multiple_of(HOST_ALIGNMENT);
                (address as u64, Memory::Host(bytes))
            }
        };
        Ok(Self { device: device.clone(), address, layout, _memory: memory })
    }

    /// Where the elements are.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    fn region(&self) -> Region<'_> {
        Region { device: Some(&self.device), address: self.address, layout: self.layout }
    }

    /// Borrows the elements.
    pub fn view(&self) -> TensorView<'_> {
        TensorView(self.region())
    }

    /// Borrows the elements, to write to.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        TensorViewMut(self.region())
    }

    /// Borrows the elements with the last two axes exchanged.
    pub fn t(&self) -> TensorView<'_> {
        self.view().t()
    }

    /// The elements of a tensor on the CPU.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// The elements of a tensor on the CPU, to write to.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut().into_slice()
    }

    /// The bytes of a tensor on the CPU.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.view().as_bytes()
    }

    /// The bytes of a tensor on the CPU, to write to.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.view_mut().into_bytes()
    }

    /// See [`TensorView::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// See [`TensorView::to_bytes`].
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.view().to_bytes()
    }

    /// See [`TensorView::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.view().to_device(device)
    }

    /// See [`TensorView::to_dtype`].
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        self.view().to_dtype(dtype)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region().debug("Tensor", f)
    }
}
