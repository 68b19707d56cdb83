//! The part of HIP's C interface that is used. It is the same in HIP 6 and 7.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::sync::LazyLock;

use warploom_core::{Error, ErrorKind, Result, ensure};

use super::rocm;
use crate::library::{self, call, functions, text};

/// A stream, an event, a pool, a module or a function.
pub(super) type Handle = usize;
type Status = c_int;

const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
pub(super) const HOST_TO_DEVICE: c_uint = 1;
pub(super) const DEVICE_TO_HOST: c_uint = 2;
pub(super) const POOL_RELEASE_THRESHOLD: c_uint = 4;
pub(super) const CAPTURE_MODE_RELAXED: c_uint = 2;

functions! {
    /// AMD's runtime.
    struct Hip, after "hip";

    fn Init(flags: c_uint) -> Status;
    fn GetErrorString(status: Status) -> *const c_char;

    fn GetDeviceCount(count: *mut c_int) -> Status;
    fn GetDevicePropertiesR0600(properties: *mut Properties, device: c_int) -> Status;
    fn GetDevice(device: *mut c_int) -> Status;
    fn SetDevice(device: c_int) -> Status;

    fn MemPoolCreate(pool: *mut Handle, properties: *const PoolProperties) -> Status;
    fn MemPoolSetAttribute(pool: Handle, attribute: c_uint, value: *mut c_void) -> Status;
    fn MallocFromPoolAsync(address: *mut *mut c_void, bytes: usize, pool: Handle, stream: Handle) -> Status;
    fn FreeAsync(address: *mut c_void, stream: Handle) -> Status;
    fn MemcpyWithStream(to: *mut c_void, from: *const c_void, bytes: usize, kind: c_uint, stream: Handle) -> Status;
    fn MemsetAsync(address: *mut c_void, value: c_int, bytes: usize, stream: Handle) -> Status;

    fn StreamSynchronize(stream: Handle) -> Status;
    fn StreamIsCapturing(stream: Handle, state: *mut c_uint) -> Status;
    fn ThreadExchangeStreamCaptureMode(mode: *mut c_uint) -> Status;

    fn EventCreate(event: *mut Handle) -> Status;
    fn EventDestroy(event: Handle) -> Status;
    fn EventRecord(event: Handle, stream: Handle) -> Status;
    fn EventSynchronize(event: Handle) -> Status;
    fn EventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) -> Status;

    fn ModuleLoadData(module: *mut Handle, code: *const c_void) -> Status;
    fn ModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) -> Status;
    fn ModuleLaunchKernel(
        function: Handle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status;
}

impl Hip {
    /// The newest release first. PyTorch's wheels may hold a copy whose name has no number.
    pub(super) const LIBRARIES: [&str; 3] = if cfg!(windows) {
        ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"]
    } else {
        ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]
    };

    /// The initialised runtime, or why there is none.
    pub(super) fn get() -> Result<&'static Self> {
        static HIP: LazyLock<Result<Hip>> = LazyLock::new(|| {
            // SAFETY: the table follows the library's header.
            let hip = unsafe { Hip::load(&Hip::LIBRARIES, &rocm::folders()) }.map_err(rocm::unusable)?;
            // SAFETY: the flags must be zero.
            unsafe { call!(hip, Init(0)) }?;
            Ok(hip)
        });
        HIP.as_ref().map_err(Error::clone)
    }

    /// Refuses to go on if the process has a second runtime, whose pointers and streams mean nothing to ours.
    pub(super) fn expect_alone() -> Result<()> {
        ensure!(
            library::count_loaded(&Self::LIBRARIES) <= 1,
            Device,
            "this process holds two releases of the HIP runtime, which cannot share memory. Import PyTorch before \
             Warploom first uses a GPU, so that both use PyTorch's."
        );
        Ok(())
    }

    pub(super) fn check(&self, function: &str, status: Status) -> Result<()> {
        let (kind, advice) = match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => (ErrorKind::OutOfMemory, ""),
            NO_DEVICE => {
                (ErrorKind::Device, ". Check that there is an AMD GPU and that this user may open it.")
            }
            _ => (ErrorKind::Device, ""),
        };
        // SAFETY: HIP has a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.GetErrorString)(status)) }.to_string_lossy();
        Err(Error::new(kind, format!("hip{function} failed with status {status}: {cause}{advice}")))
    }

    pub(super) fn device_count(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, GetDeviceCount(&mut count)) }?;
        Ok(count)
    }

    pub(super) fn properties(&self, device: c_int) -> Result<Properties> {
        // SAFETY: the record is plain numbers, and as large as HIP's.
        unsafe {
            let mut properties = std::mem::zeroed();
            call!(self, GetDevicePropertiesR0600(&mut properties, device))?;
            Ok(properties)
        }
    }
}

/// `hipMemPoolProps`.
#[repr(C, align(8))]
pub(super) struct PoolProperties {
    allocation_type: c_uint,
    shared_handles: c_uint,
    location_type: c_uint,
    device: c_int,
    rest: [u8; 72],
}

impl PoolProperties {
    /// Pinned memory on a device, which no other process shares.
    pub(super) fn of(device: c_int) -> Self {
        Self { allocation_type: 1, shared_handles: 0, location_type: 1, device, rest: [0; 72] }
    }
}

/// `hipDeviceProp_tR0600`, without the names of the fields that are not read.
#[repr(C)]
pub(super) struct Properties {
    name: [u8; 256],
    _identity: [u8; 32],
    pub memory_bytes: u64,
    _block_limits: [u8; 92],
    /// Compute units, or on RDNA pairs of them.
    pub multiprocessors: c_int,
    _has_timeout: c_int,
    pub is_integrated: c_int,
    _features: [u8; 760],
    architecture: [u8; 256],
    _rest: [u8; 56],
}

const _: () = assert!(offset_of!(Properties, multiprocessors) == 388);
const _: () = assert!(offset_of!(Properties, architecture) == 1160 && size_of::<Properties>() == 1472);

impl Properties {
    pub(super) fn model(&self) -> String {
        text(&self.name)
    }

    /// The processor with its settings, such as `gfx942:sramecc+:xnack-`.
    pub(super) fn architecture(&self) -> String {
        text(&self.architecture)
    }
}
