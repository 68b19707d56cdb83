//! NVIDIA's GPUs, through the driver alone.

mod context;
mod device;
mod driver;
mod event;
mod launch;
mod memory;
#[cfg(test)]
mod tests;

use std::time::Duration;

use warploom_core::{Error, ErrorKind, Result, ensure, error};
use warploom_kernel::{Launch, Program, Target};

use self::context::{Context, Entered};
use self::device::Device;
use self::driver::{Driver, Handle};
use self::event::Event;
use self::launch::{Function, Step, Steps};
use self::memory::Memory;
use crate::library::{self, call};
use crate::pool::{Allocator, Pool};
use crate::{Backend, Cache, Description, Executable, Stream};

pub(crate) fn list() -> Vec<Description> {
    let described =
        Driver::get().and_then(|driver| Device::all(driver)?.into_iter().map(Device::describe).collect());
    described.unwrap_or_default()
}

/// Why the driver does not start, if it is installed.
pub(crate) fn obstacle() -> Option<Error> {
    Driver::get().err().filter(|_| library::count_loaded(&[Driver::LIBRARY]) > 0)
}

pub(crate) fn open(index: usize) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Cuda::open(Driver::get()?, index)?))
}

/// Compiles PTX for a CUDA device into the driver's cache on disk, where other processes find it. The driver
/// compiles one kernel at a time in each process, so this is the way to use many of the host's cores.
pub fn precompile_ptx(index: usize, ptx: Vec<u8>) -> Result<()> {
    launch::load_module(Context::of(device_at(Driver::get()?, index)?)?, ptx).map(drop)
}

fn device_at(driver: &'static Driver, index: usize) -> Result<Device> {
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
    pool: Pool<Memory>,
    /// By fingerprint. No module is ever unloaded, so a kernel that was forgotten would be loaded a second time.
    functions: Cache<u128, Function>,
}

impl Cuda {
    fn open(driver: &'static Driver, index: usize) -> Result<Self> {
        let device = device_at(driver, index)?;
        let (description, mut target, context) = (device.describe()?, device.target()?, Context::of(device)?);
        if target.hardware.max_cluster > 1 {
            // Plans without clusters run anywhere.
            target.limit_clusters(launch::largest_cluster(context, &target).unwrap_or(1));
        }
        let pool = Pool::new(Memory::new(context, device, device.has_pools())?, description.memory_bytes)?;
        Ok(Self { context, description, target, pool, functions: Cache::unbounded() })
    }

    /// Calls `allocate` for `bytes`, and gives the device's numbers if it has too few.
    fn within_memory(&self, bytes: u64, allocate: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let Description { model, memory_bytes, .. } = &self.description;
        let too_many =
            || error!(OutOfMemory, "{model} cannot spare {bytes} of its {memory_bytes} bytes of memory");
        // The driver would find that out by mapping all that it has, or in a graph, only when that is launched.
        if bytes > *memory_bytes {
            return Err(too_many());
        }
        allocate().map_err(|error| if error.kind() == ErrorKind::OutOfMemory { too_many() } else { error })
    }

    /// Enters the context for something that waits for the stream. Tried on a captured stream, that would spoil
    /// the graph, or leave it holding a host address that it outlives.
    fn enter_to_wait(&self, stream: Stream, action: &str) -> Result<Entered> {
        let entered = self.context.enter_relaxed(stream)?;
        let is_captured = self.context.is_captured(stream)?;
        ensure!(!is_captured, Invalid, "cannot {action} on a stream while it is captured into a graph");
        Ok(entered)
    }

    /// Waits for `stream`, in a context that [`Self::enter_to_wait`] has entered, and gives back idle memory.
    fn wait(&self, stream: Stream) -> Result<()> {
        self.pool.release_deferred(stream);
        // SAFETY: whoever named the stream vouched for it.
        unsafe { call!(self.context.driver, cuStreamSynchronize(Handle(stream.0)))? };
        self.pool.allocator.trim()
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
            Ok(Step::new(
                self.functions.get_or_make(&launch.kernel.fingerprint(), compile)?,
                launch,
                &self.target,
            ))
        };
        Ok(Box::new(Steps {
            context: self.context,
            steps: program.launches.iter().map(step).collect::<Result<_>>()?,
        }))
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.within_memory(bytes, || self.pool.allocate_tensor(bytes, stream))
    }

    fn allocate_scratch(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.within_memory(bytes, || self.pool.allocator.allocate(bytes, stream))
    }

    unsafe fn free(&self, address: u64, stream: Stream) {
        // SAFETY: passed on to the caller.
        unsafe { self.pool.free(address, stream) }
    }

    fn allocated_bytes(&self) -> Result<Option<u64>> {
        self.pool.allocator.used_bytes().map(Some)
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.enter_to_wait(stream, "copy from the host")?);
        // SAFETY: the caller vouches for the range. Pinned bytes are read later, so this waits until they have been.
        unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), Handle(stream.0)))?
        };
        self.wait(stream)
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], stream: Stream) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.enter_to_wait(stream, "copy to the host")?);
        // SAFETY: the caller vouches for the range, and the bytes stay borrowed until the copy has ended.
        unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), Handle(stream.0)))?
        };
        self.wait(stream)
    }

    unsafe fn clear(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        let _entered = self.context.enter_relaxed(stream)?;
        // SAFETY: passed on to the caller.
        unsafe { call!(self.context.driver, cuMemsetD8Async(address, 0, bytes as usize, Handle(stream.0))) }
    }

    fn is_captured(&self, stream: Stream) -> Result<bool> {
        self.context.is_captured(stream)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        let _entered = self.enter_to_wait(stream, "wait")?;
        self.wait(stream)
    }

    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let now = || {
            let _entered = self.enter_to_wait(stream, "time work")?;
            Event::record_time(self.context.driver, stream)
        };
        let start = now()?;
        work()?;
        let end = now()?;
        let _entered = self.enter_to_wait(stream, "time work")?;
        self.wait(stream)?;
        end.since(&start)
    }
}
