//! Devices and their streams.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use warploom::Device;

use crate::status::{WarploomStatus, guard};
use crate::{create, given, release, text};

/// The CPU, a GPU or a simulated GPU, and the stream on which work for it is queued.
pub struct WarploomDevice(pub(crate) Device);

/// Opens "auto", "cpu", "cuda[:N]", "vulkan[:N]", "hip[:N]" or "sim:TARGET". A GPU's work goes to its default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_device_open(
    name: *const c_char,
    result: Option<&mut MaybeUninit<*mut WarploomDevice>>,
) -> WarploomStatus {
    create(result, || Device::open(text(name, "name")?).map(WarploomDevice))
}

/// A new handle to `device`, whose work is queued on the caller's CUstream, cudaStream_t or hipStream_t. The stream
/// belongs to the device's primary context, and outlives the handle and whatever is made with it. Null is the default
/// stream, and other kinds of device ignore it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_device_with_stream(
    device: Option<&WarploomDevice>,
    stream: *mut c_void,
    result: Option<&mut MaybeUninit<*mut WarploomDevice>>,
) -> WarploomStatus {
    create(result, || Ok(WarploomDevice(given(device, "device")?.0.with_stream(stream))))
}

/// Waits for the work queued on the device's stream so far, and reports its failure.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_device_synchronize(device: Option<&WarploomDevice>) -> WarploomStatus {
    guard(|| given(device, "device")?.0.synchronize())
}

/// Releases the handle. The device stays open, with its compiled kernels, until the process ends.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_device_free(device: Option<Box<WarploomDevice>>) {
    release(device);
}
