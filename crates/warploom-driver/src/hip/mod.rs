//! AMD GPUs, through ROCm's HIP runtime and its compiler library. Both are loaded at run time.

mod api;
mod comgr;
mod launch;
mod memory;
mod rocm;

use std::ffi::{CString, c_int, c_void};
use std::time::Duration;

use warploom_core::{Error, Result, ensure, error};
use warploom_kernel::{Kernel, Program, Target, emit};

use self::api::{Handle, Hip, Properties};
use self::comgr::Comgr;
use self::launch::Launches;
use self::memory::Memory;
use crate::library::{self, call};
use crate::pool::{Allocator, Pool};
use crate::{Backend, Cache, Description, Executable, Stream};

pub(crate) fn list() -> Vec<Description> {
    let Ok(hip) = Hip::get() else { return Vec::new() };
    let indices = 0..hip.device_count().unwrap_or(0);
    indices.map_while(|index| hip.properties(index).ok()).map(|properties| describe(&properties)).collect()
}

/// Why the runtime does not start, if it is installed.
pub(crate) fn obstacle() -> Option<Error> {
    Hip::get().err().filter(|_| library::count_loaded(&Hip::LIBRARIES) > 0)
}

pub(crate) fn open(index: usize) -> Result<Box<dyn Backend>> {
    let hip = Hip::get()?;
    Hip::expect_alone()?;
    let count = hip.device_count()?;
    ensure!(index < count as usize, Device, "there is no hip:{index}; HIP finds {count} devices");
    let context = Context { hip, index: index as c_int };
    let properties = hip.properties(context.index)?;
    let (description, architecture) = (describe(&properties), properties.architecture());

    let mut target = Target::amd(&description.target).ok_or_else(|| {
        error!(
            Device,
            "hip:{index} is a {architecture}; Warploom needs gfx900 or later. Try it through Vulkan."
        )
    })?;
    let units = if target.hardware.warp_size == 32 { 2 } else { 1 };
    target.hardware.sm_count = properties.multiprocessors.max(1) as u32 * units;
    let comgr = Comgr::get()?;
    comgr.require(&architecture)?;

    let (pool, functions) = (Pool::new(Memory::new(context)?, description.memory_bytes)?, Cache::unbounded());
    Ok(Box::new(Device { context, comgr, description, architecture, target, pool, functions }))
}

fn describe(properties: &Properties) -> Description {
    Description {
        model: properties.model(),
        target: properties.architecture().split(':').next().unwrap_or_default().into(),
        memory_bytes: properties.memory_bytes,
        is_software: false,
        is_integrated: properties.is_integrated != 0,
        has_run_on_hardware: false,
    }
}

/// HIP's calls act on their thread's current device, which belongs to whoever calls us.
#[derive(Clone, Copy)]
struct Context {
    hip: &'static Hip,
    index: c_int,
}

impl Context {
    /// Runs `work` with this device current, and restores the caller's.
    fn enter<T>(self, work: impl FnOnce(&Hip) -> Result<T>) -> Result<T> {
        let (hip, mut theirs) = (self.hip, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(hip, GetDevice(&mut theirs)) }?;
        if theirs == self.index {
            return work(hip);
        }
        // SAFETY: HIP checks the index.
        let switch = |index| unsafe { call!(hip, SetDevice(index)) };
        switch(self.index)?;
        let result = work(hip);
        switch(theirs).and(result)
    }

    /// Runs `work` with this device current, in the relaxed capture mode. While any thread captures a graph, HIP
    /// otherwise refuses calls that might synchronise, and spoils that graph.
    fn enter_relaxed<T>(self, work: impl FnOnce(&Hip) -> Result<T>) -> Result<T> {
        self.enter(|hip| {
            let mut mode = api::CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is to a local.
            let mut exchange = || unsafe { call!(hip, ThreadExchangeStreamCaptureMode(&mut mode)) };
            exchange()?;
            let result = work(hip);
            exchange().and(result)
        })
    }
}

struct Device {
    context: Context,
    comgr: &'static Comgr,
    description: Description,
    /// What to compile for: the processor with its settings.
    architecture: String,
    target: Target,
    pool: Pool<Memory>,
    /// By fingerprint. Their modules are never unloaded, since a launch or a graph may still refer to them.
    functions: Cache<u128, Handle>,
}

impl Device {
    /// Runs `work`, which waits for `stream`. A graph cannot hold that, so a captured stream refuses the `action`.
    fn enter_to_wait<T>(
        &self,
        stream: Stream,
        action: &str,
        work: impl FnOnce(&Hip) -> Result<T>,
    ) -> Result<T> {
        self.context.enter_relaxed(|hip| {
            let is_captured = self.pool.allocator.is_captured(stream)?;
            ensure!(!is_captured, Invalid, "cannot {action} on a stream while it is captured into a graph");
            self.pool.release_deferred(stream);
            work(hip)
        })
    }

    fn load(&self, kernel: &Kernel) -> Result<Handle> {
        let code = self.comgr.compile(&emit::emit(kernel, &self.target)?, &self.architecture)?;
        let name = CString::new(kernel.name()).unwrap_or_default();
        let (mut module, mut function) = (0, 0);
        // SAFETY: the code is a whole code object, and stays live as long as its module.
        self.context.enter_relaxed(|hip| unsafe {
            call!(hip, ModuleLoadData(&mut module, code.leak().as_ptr().cast()))?;
            call!(hip, ModuleGetFunction(&mut function, module, name.as_ptr()))
        })?;
        Ok(function)
    }
}

impl Backend for Device {
    fn description(&self) -> &Description {
        &self.description
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        Hip::expect_alone()?;
        let function =
            |kernel: &Kernel| self.functions.get_or_make(&kernel.fingerprint(), || self.load(kernel));
        Ok(Box::new(Launches::new(self.context, program, function)?))
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.pool.allocate_tensor(bytes, stream)
    }

    fn allocate_scratch(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.pool.allocator.allocate(bytes, stream)
    }

    unsafe fn free(&self, address: u64, stream: Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.pool.free(address, stream) }
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        let (to, from) = (address as *mut c_void, bytes.as_ptr().cast());
        // SAFETY: the caller's promise. The copy has ended when the call returns.
        self.enter_to_wait(stream, "copy from the host", |hip| unsafe {
            call!(hip, MemcpyWithStream(to, from, bytes.len(), api::HOST_TO_DEVICE, stream.0))
        })
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], stream: Stream) -> Result<()> {
        let (to, from) = (bytes.as_mut_ptr().cast(), address as *const c_void);
        // SAFETY: as for `upload`.
        self.enter_to_wait(stream, "copy to the host", |hip| unsafe {
            call!(hip, MemcpyWithStream(to, from, bytes.len(), api::DEVICE_TO_HOST, stream.0))
        })
    }

    unsafe fn clear(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        let start = address as *mut c_void;
        // SAFETY: the caller's promise.
        self.context.enter(|hip| unsafe { call!(hip, MemsetAsync(start, 0, bytes as usize, stream.0)) })
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: HIP checks the stream.
        self.enter_to_wait(stream, "wait", |hip| unsafe { call!(hip, StreamSynchronize(stream.0)) })
    }

    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.enter_to_wait(stream, "time work", |hip| {
            let (start, end) = (Event::new(hip)?, Event::new(hip)?);
            start.record(stream)?;
            work()?;
            end.record(stream)?;
            end.since(&start)
        })
    }
}

struct Event<'a> {
    hip: &'a Hip,
    handle: Handle,
}

impl<'a> Event<'a> {
    fn new(hip: &'a Hip) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(hip, EventCreate(&mut handle)) }?;
        Ok(Self { hip, handle })
    }

    fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.hip, EventRecord(self.handle, stream.0)) }
    }

    /// Waits for this event, and gives the time from an earlier one.
    fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is to a local.
        unsafe {
            call!(self.hip, EventSynchronize(self.handle))?;
            call!(self.hip, EventElapsedTime(&mut milliseconds, earlier.handle, self.handle))?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: this value is the event's only owner.
        unsafe { (self.hip.EventDestroy)(self.handle) };
    }
}
