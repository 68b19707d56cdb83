//! The part of the CUDA driver API that Warploom uses, as `cuda.h` declares it from release 12.0 on.
//!
//! It is declared here, and not taken from a crate of bindings, because Cargo would unify that crate's choice of
//! CUDA release and of linking with the choices of the application around us.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;
use std::sync::LazyLock;

use warploom_core::{Error, ErrorKind, Result, error};

use crate::library::{call, functions};

/// A context, module, function, stream, event or pool.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Handle(pub usize);

/// A `CUresult`.
pub(super) type Status = c_int;

pub(super) const SUCCESS: Status = 0;
pub(super) const ERROR_OUT_OF_MEMORY: Status = 2;
pub(super) const ERROR_NOT_INITIALIZED: Status = 3;
pub(super) const ERROR_INVALID_PTX: Status = 218;
pub(super) const ERROR_UNSUPPORTED_PTX_VERSION: Status = 222;

/// A `CUdevice_attribute`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attribute {
    ClockKilohertz = 13,
    SmCount = 16,
    IsIntegrated = 18,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    L2Bytes = 38,
    ThreadsPerSm = 39,
    Major = 75,
    Minor = 76,
    SharedPerSm = 81,
    SharedPerBlock = 97,
    HasPools = 115,
    HasClusters = 120,
}

pub(super) const CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_uint = 8;
pub(super) const JIT_ERROR_LOG: c_uint = 5;
pub(super) const JIT_ERROR_LOG_BYTES: c_uint = 6;
pub(super) const POOL_RELEASE_THRESHOLD: c_uint = 4;
pub(super) const POOL_USED_BYTES: c_uint = 7;

/// A `CUmemPoolProps`.
#[repr(C)]
pub(super) struct PoolProperties {
    allocation_type: c_uint,
    handle_types: c_uint,
    location_type: c_uint,
    device: c_int,
    reserved: [u64; 9],
}

impl PoolProperties {
    /// Ordinary memory of that device.
    pub(super) fn of(device: c_int) -> Self {
        Self { allocation_type: 1, handle_types: 0, location_type: 1, device, reserved: [0; 9] }
    }
}

/// A `CUlaunchAttribute`.
#[repr(C)]
pub(super) struct LaunchAttribute {
    id: c_uint,
    value: [u64; 8],
}

impl LaunchAttribute {
    /// Lets a kernel start before the stream's previous one ends.
    pub(super) const DEPENDENT: Self = Self { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };

    /// Clusters of `blocks` blocks along x, and one along y and z. Each extent takes 32 bits.
    pub(super) fn cluster(blocks: u32) -> Self {
        Self { id: 4, value: [u64::from(blocks) | 1 << 32, 1, 0, 0, 0, 0, 0, 0] }
    }
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUtensorMap`, which is also room for any other argument.
#[repr(C, align(128))]
#[derive(Clone, Copy, Default)]
pub(super) struct ArgumentBytes(pub [u64; 16]);

functions! {
    /// NVIDIA's driver.
    struct Driver, after "";

    fn cuInit(flags: c_uint) -> Status;
    fn cuDriverGetVersion(version: *mut c_int) -> Status;
    fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status;

    fn cuDeviceGetCount(count: *mut c_int) -> Status;
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> Status;
    fn cuDeviceGetName(name: *mut c_char, bytes: c_int, device: c_int) -> Status;
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: Attribute, device: c_int) -> Status;
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> Status;

    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int) -> Status;
    fn cuCtxGetCurrent(context: *mut Handle) -> Status;
    fn cuCtxGetDevice(device: *mut c_int) -> Status;
    fn cuCtxPushCurrent_v2(context: Handle) -> Status;
    fn cuCtxPopCurrent_v2(context: *mut Handle) -> Status;

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> Status;
    fn cuMemFree_v2(address: u64) -> Status;
    fn cuMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties) -> Status;
    fn cuMemPoolSetAttribute(pool: Handle, attribute: c_uint, value: *mut u64) -> Status;
    fn cuMemPoolGetAttribute(pool: Handle, attribute: c_uint, value: *mut u64) -> Status;
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle, stream: Handle) -> Status;
    fn cuMemFreeAsync(address: u64, stream: Handle) -> Status;
    fn cuMemcpyHtoDAsync_v2(address: u64, source: *const u8, bytes: usize, stream: Handle) -> Status;
    fn cuMemcpyDtoHAsync_v2(destination: *mut u8, address: u64, bytes: usize, stream: Handle) -> Status;
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle) -> Status;

    fn cuStreamSynchronize(stream: Handle) -> Status;
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) -> Status;
    fn cuStreamIsCapturing(stream: Handle, state: *mut c_uint) -> Status;
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) -> Status;

    fn cuEventCreate(event: *mut Handle, flags: c_uint) -> Status;
    fn cuEventRecord(event: Handle, stream: Handle) -> Status;
    fn cuEventSynchronize(event: Handle) -> Status;
    fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) -> Status;
    fn cuEventDestroy_v2(event: Handle) -> Status;

    fn cuModuleLoadDataEx(
        module: *mut Handle,
        image: *const c_char,
        option_count: c_uint,
        options: *mut c_uint,
        values: *mut *mut c_void,
    ) -> Status;
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) -> Status;
    fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int) -> Status;
    fn cuOccupancyMaxPotentialClusterSize(blocks: *mut c_int, function: Handle, config: *const LaunchConfig) -> Status;
    fn cuLaunchKernelEx(
        config: *const LaunchConfig,
        function: Handle,
        arguments: *mut *mut ArgumentBytes,
        extra: *mut *mut c_void,
    ) -> Status;
    fn cuTensorMapEncodeTiled(
        map: *mut ArgumentBytes,
        element_type: c_uint,
        axes: c_uint,
        base: u64,
        sizes: *const u64,
        strides: *const u64,
        box_sizes: *const u32,
        element_strides: *const u32,
        interleave: c_uint,
        swizzle: c_uint,
        promotion: c_uint,
        fill: c_uint,
    ) -> Status;

    optional fn cuStreamGetGreenCtx(stream: Handle, green: *mut Handle) -> Status;
}

impl Driver {
    pub(super) const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

    /// The initialised driver, or why this machine has none.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| {
            // SAFETY: the table follows the library's header.
            let driver = unsafe { Driver::load(&[Driver::LIBRARY], &[]) }.map_err(|why| {
                error!(Device, "CUDA needs NVIDIA's driver, release 525 or later, but {why}")
            })?;
            // SAFETY: there are no preconditions.
            unsafe { call!(driver, cuInit(0)) }.map(|()| driver)
        });
        DRIVER.as_ref().map_err(Error::clone)
    }

    pub(super) fn check(&self, function: &str, status: Status) -> Result<()> {
        let kind = match status {
            SUCCESS => return Ok(()),
            ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            ERROR_INVALID_PTX => ErrorKind::Internal,
            _ => ErrorKind::Device,
        };
        let mut text = null();
        // SAFETY: the driver leaves null or points to a static string.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let advice = match status {
            ERROR_UNSUPPORTED_PTX_VERSION => ". Update NVIDIA's driver.",
            ERROR_NOT_INITIALIZED => ". A process that was forked after CUDA had started cannot use it.",
            _ => "",
        };
        let message =
            format!("{function} failed with CUDA error {status}: {}{advice}", text.to_string_lossy());
        Err(Error::new(kind, message))
    }
}
