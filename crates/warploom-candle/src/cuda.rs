//! candle's CUDA storage. Only pointers and the stream's handle cross over, so the two `cudarc`s need not agree.

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage, Error, Result};

use crate::storage::{Elements, with_elements};

pub(crate) fn device(device: &CudaDevice) -> Result<warploom::Device> {
    let stream = device.cuda_stream();
    let ours =
        warploom::Device::open(&format!("cuda:{}", stream.context().ordinal())).map_err(Error::wrap)?;
    // SAFETY: the stream is of this device, and the tensors keep it alive while the product is queued.
    Ok(unsafe { ours.with_stream(stream.cu_stream().cast()) })
}

pub(crate) fn elements(storage: &CudaStorage) -> Result<Elements<'_>> {
    with_elements!(CudaStorageSlice, &storage.slice, |slice| {
        let (start, guard) = slice.device_ptr(slice.stream());
        Elements::new(start as _, guard)
    })
}

pub(crate) fn elements_mut<'a>(storage: &'a mut CudaStorage, stream: &'a CudaStream) -> Result<Elements<'a>> {
    with_elements!(CudaStorageSlice, &mut storage.slice, |slice| {
        let (start, guard) = slice.device_ptr_mut(stream);
        Elements::new(start as _, guard)
    })
}
