//! NVIDIA's GPUs, through the driver alone.

mod context;
mod device;
mod driver;
mod launch;
#[cfg(test)]
mod tests;

use std::time::Duration;

use warploom_core::{Error, ErrorKind, Result, ensure, error};
use warploom_kernel::{Launch, Program, Target};

use self::context::{Context, Entered};
use self::device::Device;
use self::driver::{Driver, Handle, POOL_RELEASE_THRESHOLD, POOL_USED_BYTES, PoolProperties};
use self::launch::{Function, Step, Steps};
use crate::library::call;
use crate::{Backend, Cache, Description, Executable, Stream};

/// More kernels than a process is likely to use. One that is forgotten stays loaded, and is compiled again.
const KEPT_KERNELS: usize = 8192;

pub(crate) fn list() -> Vec<Description> {
    let described =
        Driver::get().and_then(|driver| Device::all(driver)?.into_iter().map(Device::describe).collect());
    described.unwrap_or_default()
}

pub(crate) fn open(index: usize) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Cuda::open(Driver::get()?, index)?))
}

/// Compiles PTX for a CUDA device into the driver's cache on disk, where other processes find it. The driver
/// compiles one kernel at a time in each process, so this is the way to use many cores.
pub fn precompile_ptx(index: usize, ptx: Vec<u8>) -> Result<()> {
    launch::load_module(Context::of(numbered(Driver::get()?, index)?)?, ptx).map(drop)
}

fn numbered(driver: &'static Driver, index: usize) -> Result<Device> {
    let devices = Device::all(driver)?;
    let count = devices.len();
    devices
        .get(index)
        .copied()
        .ok_or_else(|| error!(Device, "there is no cuda:{index}; the driver offers {count}"))
}

struct Cuda {
    context: Context,
    description: Description,
    target: Target,
    /// Our own, so that the settings of the device's default pool stay the application's.
    pool: Handle,
    functions: Cache<u128, Function>,
}

impl Cuda {
    fn open(driver: &'static Driver, index: usize) -> Result<Self> {
        let device = numbered(driver, index)?;
        let (description, target, context) = (device.describe()?, device.target()?, Context::of(device)?);
        let (mut pool, mut kept_bytes, _entered) = (Handle::default(), u64::MAX, context.enter_relaxed()?);
        // By default a pool gives its free memory back at each synchronisation, and the next call must map it again.
        // SAFETY: the pointers are to values of the types that the driver expects.
        unsafe {
            call!(driver, cuMemPoolCreate(&mut pool, &PoolProperties::of(device.handle)))?;
            call!(driver, cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &mut kept_bytes))?;
        }
        Ok(Self { context, description, target, pool, functions: Cache::new(KEPT_KERNELS) })
    }

    /// Enters the context for something that waits for the stream. Tried on a captured stream, that would spoil
    /// the graph, or leave it holding a host address that it outlives.
    fn enter_to_wait(&self, stream: Stream, action: &str) -> Result<Entered> {
        let (entered, mut capture) = (self.context.enter_relaxed()?, 0);
        // SAFETY: it writes one integer.
        unsafe { call!(self.context.driver, cuStreamIsCapturing(Handle(stream.0), &mut capture))? };
        ensure!(capture == 0, Invalid, "cannot {action} on a stream while it is captured into a graph");
        Ok(entered)
    }
}

impl Backend for Cuda {
    fn description(&self) -> &Description {
        &self.description
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let step = |launch: &Launch| {
            let compile = || Function::compile(self.context, &launch.kernel, &self.target);
            Ok(Step::new(self.functions.get_or_make(&launch.kernel.fingerprint(), compile)?, launch))
        };
        Ok(Box::new(Steps {
            context: self.context,
            steps: program.launches.iter().map(step).collect::<Result<_>>()?,
        }))
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        let Description { model, memory_bytes, .. } = &self.description;
        let too_many =
            || error!(OutOfMemory, "{model} cannot spare {bytes} of its {memory_bytes} bytes of memory");
        // The driver would find that out by mapping all that it has, or in a graph, only when that is launched.
        if bytes > *memory_bytes {
            return Err(too_many());
        }
        let (mut address, _entered) = (0, self.context.enter_relaxed()?);
        // SAFETY: it writes one address.
        unsafe {
            call!(
                self.context.driver,
                cuMemAllocFromPoolAsync(&mut address, bytes as usize, self.pool, Handle(stream.0))
            )
        }
        .map_err(|error: Error| if error.kind() == ErrorKind::OutOfMemory { too_many() } else { error })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64, stream: Stream) {
        if let Ok(_entered) = self.context.enter_relaxed() {
            // SAFETY: passed on to the caller. If it fails, the memory stays allocated, which harms no kernel.
            unsafe { (self.context.driver.cuMemFreeAsync)(address, Handle(stream.0)) };
        }
    }

    fn allocated_bytes(&self) -> Result<Option<u64>> {
        let (mut bytes, _entered) = (0, self.context.enter_relaxed()?);
        // SAFETY: that attribute is one 64-bit number.
        unsafe { call!(self.context.driver, cuMemPoolGetAttribute(self.pool, POOL_USED_BYTES, &mut bytes))? };
        Ok(Some(bytes))
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.enter_to_wait(stream, "copy from the host")?);
        // SAFETY: the caller vouches for the range. Pinned bytes are read later, so this waits until they have been.
        unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), Handle(stream.0)))?;
            call!(driver, cuStreamSynchronize(Handle(stream.0)))
        }
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], stream: Stream) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.enter_to_wait(stream, "copy to the host")?);
        // SAFETY: the caller vouches for the range, and the bytes stay borrowed until the copy has ended.
        unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), Handle(stream.0)))?;
            call!(driver, cuStreamSynchronize(Handle(stream.0)))
        }
    }

    unsafe fn clear(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: passed on to the caller.
        unsafe { call!(self.context.driver, cuMemsetD8Async(address, 0, bytes as usize, Handle(stream.0))) }
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter_to_wait(stream, "wait")?;
        // SAFETY: whoever named the stream vouched for it.
        unsafe { call!(self.context.driver, cuStreamSynchronize(Handle(stream.0))) }
    }

    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Event::record(self, stream)?;
        work()?;
        let end = Event::record(self, stream)?;
        self.synchronize(stream)?;
        let (mut milliseconds, _entered) = (0.0, self.context.enter_relaxed()?);
        // SAFETY: both events have happened.
        unsafe {
            call!(self.context.driver, cuEventElapsedTime(&mut milliseconds, start.handle, end.handle))?
        };
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

/// A point in a stream's work, with the time at which the device reached it.
struct Event {
    driver: &'static Driver,
    handle: Handle,
}

impl Event {
    fn record(cuda: &Cuda, stream: Stream) -> Result<Self> {
        let (driver, _entered) = (cuda.context.driver, cuda.enter_to_wait(stream, "time work")?);
        let mut handle = Handle::default();
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuEventCreate(&mut handle, 0))? };
        let event = Self { driver, handle };
        // SAFETY: whoever named the stream vouched for it.
        unsafe { call!(driver, cuEventRecord(handle, Handle(stream.0))) }.map(|()| event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        unsafe { (self.driver.cuEventDestroy_v2)(self.handle) };
    }
}
