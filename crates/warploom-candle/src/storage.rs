//! candle's devices, types and storage as Warploom's.

use std::ffi::c_void;

use candle_core::{CpuStorage, DType, Error, Layout, Result, Storage, bail};
use warploom::{TensorView, TensorViewMut};

const TYPES: [(DType, warploom::DType); 9] = [
    (DType::BF16, warploom::DType::BF16),
    (DType::F16, warploom::DType::F16),
    (DType::F32, warploom::DType::F32),
    (DType::F64, warploom::DType::F64),
    (DType::F8E4M3, warploom::DType::E4M3),
    (DType::U8, warploom::DType::U8),
    (DType::I32, warploom::DType::I32),
    (DType::U32, warploom::DType::U32),
    (DType::I64, warploom::DType::I64),
];

/// Evaluates `$body` with `$elements` bound to what a storage of any of those types holds.
macro_rules! with_elements {
    ($kind:ident, $storage:expr, |$elements:ident| $body:expr) => {
        with_elements!($kind, $storage, $elements, $body, BF16 F16 F32 F64 F8E4M3 U8 I32 U32 I64)
    };
    ($kind:ident, $storage:expr, $elements:ident, $body:expr, $($dtype:ident)+) => {
        match $storage {
            $($kind::$dtype($elements) => Ok($body),)+
            _ => candle_core::bail!("Warploom multiplies bf16, f16, f32, f64, f8e4m3, u8, i32, u32 and i64 only"),
        }
    };
}
#[cfg(feature = "cuda")]
pub(crate) use with_elements;

pub(crate) fn theirs(dtype: warploom::DType) -> Result<DType> {
    let found = TYPES.iter().find(|(_, ours)| *ours == dtype);
    found
        .map(|&(theirs, _)| theirs)
        .ok_or_else(|| Error::msg(format!("the result is {dtype}, which candle lacks")))
}

fn ours(dtype: DType) -> warploom::DType {
    TYPES.iter().find(|(theirs, _)| *theirs == dtype).expect("storage of other types is refused").1
}

pub(crate) fn device(device: &candle_core::Device) -> Result<warploom::Device> {
    match device {
        candle_core::Device::Cpu => Ok(warploom::Device::cpu()),
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => crate::cuda::device(device),
        _ => bail!(
            "the tensors are on {device:?}; warploom-candle runs on the CPU, and on CUDA with its cuda feature"
        ),
    }
}

/// Anything that is kept only to be dropped.
pub(crate) trait Guard {}

impl<T> Guard for T {}

/// The start of a borrowed storage.
pub(crate) struct Elements<'a> {
    start: *mut c_void,
    /// On a GPU, dropping this orders other streams after the work that has been queued by then.
    _guard: Box<dyn Guard + 'a>,
}

impl<'a> Elements<'a> {
    pub(crate) fn new(start: *mut c_void, guard: impl Guard + 'a) -> Self {
        Self { start, _guard: Box::new(guard) }
    }

    pub(crate) fn of(storage: &'a Storage) -> Result<Self> {
        match storage {
            Storage::Cpu(storage) => {
                with_elements!(CpuStorage, storage, |it| Self::new(it.as_ptr().cast_mut().cast(), ()))
            }
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::elements(storage),
            _ => unreachable!("other devices are refused"),
        }
    }

    pub(crate) fn of_mut(storage: &'a mut CpuStorage) -> Result<Self> {
        with_elements!(CpuStorage, storage, |it| Self::new(it.as_mut_ptr().cast(), ()))
    }

    /// The first element and the strides of a tensor in this storage.
    fn place(&self, dtype: DType, layout: &Layout) -> (*mut c_void, Vec<isize>) {
        let first = self.start.wrapping_byte_add(layout.start_offset() * dtype.size_in_bytes());
        (first, layout.stride().iter().map(|stride| stride.cast_signed()).collect())
    }

    /// The tensor whose storage this is. `device` is that of the storage.
    pub(crate) fn view<'v>(
        &'v self,
        device: &'v warploom::Device,
        dtype: DType,
        layout: &Layout,
    ) -> Result<TensorView<'v>> {
        let (first, strides) = self.place(dtype, layout);
        // SAFETY: a tensor's layout lies within its storage, which is locked for reading. candle frees a GPU's memory
        // in the order of the stream that the product is queued on.
        unsafe { TensorView::from_raw_parts(device, first, ours(dtype), layout.dims(), &strides) }
            .map_err(Error::wrap)
    }

    /// As [`view`](Self::view).
    ///
    /// # Safety
    ///
    /// The storage was borrowed mutably.
    pub(crate) unsafe fn view_mut<'v>(
        &'v mut self,
        device: &'v warploom::Device,
        dtype: DType,
        layout: &Layout,
    ) -> Result<TensorViewMut<'v>> {
        let (first, strides) = self.place(dtype, layout);
        // SAFETY: as in `view`, and nothing else reaches the storage.
        unsafe { TensorViewMut::from_raw_parts(device, first, ours(dtype), layout.dims(), &strides) }
            .map_err(Error::wrap)
    }
}
