//! A stand-in for the driver. It keeps contexts, the order of streams and the size of a pool as `cuda.h` describes
//! them, and fails on request. Each thread has a machine of its own.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::cuda::driver::{
    ArgumentBytes, Attribute, Driver, ERROR_OUT_OF_MEMORY, Handle, LaunchConfig, SUCCESS, Status,
};

pub(super) const MEMORY_BYTES: u64 = 16 << 30;

/// The device's primary context, a green one of it, another of its own, and one of another device.
pub(super) const PRIMARY: Handle = Handle(1);
pub(super) const GREEN: Handle = Handle(2);
pub(super) const PRIVATE: Handle = Handle(3);
pub(super) const ELSEWHERE: Handle = Handle(4);

const ERROR_INVALID_VALUE: Status = 1;
const ERROR_NOT_SUPPORTED: Status = 801;

#[derive(Default)]
pub(super) struct Machine {
    pub major: c_int,
    pub version: c_int,
    pub has_pools: bool,
    pub largest_cluster: c_int,
    /// What compiling and launching return.
    pub compile: Status,
    pub launch: Status,
    /// The thread's stack of contexts.
    pub contexts: Vec<Handle>,
    pub captured: Option<Handle>,
    /// The context that was current at each piece of work, whose number is its place here.
    pub work: Vec<Handle>,
    /// For each stream and each event, the work that it comes after.
    streams: HashMap<(usize, usize), BTreeSet<usize>>,
    pub events: HashMap<usize, BTreeSet<usize>>,
    /// The size of each allocation by its address, and the device's memory that they and the pool take.
    pub allocations: HashMap<u64, u64>,
    pub reserved: u64,
    threshold: u64,
    handles: usize,
}

thread_local! {
    static MACHINE: RefCell<Machine> = RefCell::default();
}

pub(super) fn machine<T>(look: impl FnOnce(&mut Machine) -> T) -> T {
    MACHINE.with_borrow_mut(look)
}

impl Machine {
    fn current(&self) -> Handle {
        self.contexts.last().copied().unwrap_or_default()
    }

    /// The work that the next on `stream` comes after. Each context has default streams of its own.
    pub(super) fn stream(&mut self, stream: Handle) -> &mut BTreeSet<usize> {
        let owner = if stream.0 <= 2 { self.current().0 } else { 0 };
        self.streams.entry((owner, stream.0)).or_default()
    }

    /// Queues a piece of work, and gives its number.
    pub(super) fn queue(&mut self, stream: Handle) -> usize {
        let number = self.work.len();
        self.work.push(self.current());
        self.stream(stream).insert(number);
        number
    }

    fn used(&self) -> u64 {
        self.allocations.values().sum()
    }

    fn handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    fn allocate(&mut self, address: *mut u64, bytes: usize) -> Status {
        if self.used() + bytes as u64 > MEMORY_BYTES {
            return ERROR_OUT_OF_MEMORY;
        }
        let fresh = (self.handle() as u64) << 40;
        self.allocations.insert(fresh, bytes as u64);
        self.reserved = self.reserved.max(self.used());
        answer(address, fresh)
    }
}

fn answer<T>(place: *mut T, value: T) -> Status {
    // SAFETY: the driver's caller gives room for the answer.
    unsafe { place.write(value) };
    SUCCESS
}

/// Functions of the driver, each of which has the thread's machine as `$m`.
macro_rules! functions {
    ($m:ident; $(fn $name:ident $(<$($generic:ident),*>)? ($($argument:tt: $ty:ty),*) $body:block)*) => {$(
        extern "system" fn $name $(<$($generic),*>)? ($($argument: $ty),*) -> Status {
            machine(|#[allow(unused_variables)] $m| $body)
        }
    )*};
}

functions! {
    m;
    fn one<A>(_: A) { SUCCESS }
    fn two<A, B>(_: A, _: B) { SUCCESS }
    fn three<A, B, C>(_: A, _: B, _: C) { SUCCESS }
    fn twelve<A, B, C, D, E, F, G, H, I, J, K, L>(
        _: A, _: B, _: C, _: D, _: E, _: F, _: G, _: H, _: I, _: J, _: K, _: L
    ) { SUCCESS }

    fn version(version: *mut c_int) { answer(version, m.version) }
    fn count(count: *mut c_int) { answer(count, 1) }
    fn memory(bytes: *mut usize, _: c_int) { answer(bytes, MEMORY_BYTES as usize) }
    fn attribute(value: *mut c_int, attribute: Attribute, _: c_int) {
        answer(value, match attribute {
            Attribute::Major => m.major,
            Attribute::HasPools => m.has_pools.into(),
            Attribute::HasClusters => (m.major >= 9).into(),
            _ => 0,
        })
    }

    fn retain(context: *mut Handle, _: c_int) { answer(context, PRIMARY) }
    fn current(context: *mut Handle) { answer(context, m.current()) }
    fn current_device(device: *mut c_int) { answer(device, (m.current() == ELSEWHERE).into()) }
    fn green(_: Handle, green: *mut Handle) { answer(green, Handle((m.current() == GREEN).into())) }
    fn push(context: Handle) { m.contexts.push(context); SUCCESS }
    fn pop(context: *mut Handle) { answer(context, m.contexts.pop().unwrap()) }

    fn create_pool<A, B>(_: A, _: B) { if m.has_pools { SUCCESS } else { ERROR_NOT_SUPPORTED } }
    // SAFETY: the one attribute that is set is a 64-bit number.
    fn set_threshold(_: Handle, _: c_uint, bytes: *mut u64) { m.threshold = unsafe { *bytes }; SUCCESS }
    fn pool_use(_: Handle, _: c_uint, bytes: *mut u64) { answer(bytes, m.used()) }
    fn allocate(address: *mut u64, bytes: usize) { m.allocate(address, bytes) }
    fn free(address: u64) { m.reserved -= m.allocations.remove(&address).unwrap(); SUCCESS }
    fn allocate_async(address: *mut u64, bytes: usize, _: Handle, stream: Handle) {
        m.queue(stream);
        m.allocate(address, bytes)
    }
    fn free_async(address: u64, stream: Handle) {
        m.queue(stream);
        m.allocations.remove(&address).map_or(ERROR_INVALID_VALUE, |_| SUCCESS)
    }
    fn transfer<A, B>(_: A, _: B, _: usize, stream: Handle) { m.queue(stream); SUCCESS }

    fn synchronize(_: Handle) {
        if m.has_pools {
            m.reserved = m.reserved.min(m.threshold).max(m.used());
        }
        SUCCESS
    }
    fn is_capturing(stream: Handle, state: *mut c_uint) { answer(state, (m.captured == Some(stream)).into()) }
    fn create_event(event: *mut Handle, _: c_uint) { answer(event, Handle(m.handle())) }
    fn record(event: Handle, stream: Handle) {
        let before = m.stream(stream).clone();
        m.events.insert(event.0, before);
        SUCCESS
    }
    fn wait_event(stream: Handle, event: Handle, _: c_uint) {
        let before = m.events[&event.0].clone();
        m.stream(stream).extend(before);
        SUCCESS
    }
    fn destroy_event(event: Handle) { m.events.remove(&event.0); SUCCESS }

    fn compile(_: *mut Handle, _: *const c_char, _: c_uint, _: *mut c_uint, values: *mut *mut c_void) {
        let log = b"line 7: bad operand\nline 9: more";
        // SAFETY: the first option's value is the log, which is much longer.
        unsafe { (*values).cast::<u8>().copy_from(log.as_ptr(), log.len()) };
        // A module that another context loaded would die with it.
        if m.current() == PRIMARY { m.compile } else { ERROR_INVALID_VALUE }
    }
    fn largest_cluster(blocks: *mut c_int, _: Handle, _: *const LaunchConfig) { answer(blocks, m.largest_cluster) }
    fn launch(config: *const LaunchConfig, _: Handle, _: *mut *mut ArgumentBytes, _: *mut *mut c_void) {
        // SAFETY: the caller gives a configuration.
        m.queue(unsafe { (*config).stream });
        if [PRIMARY, GREEN].contains(&m.current()) { m.launch } else { ERROR_INVALID_VALUE }
    }
}

pub(super) static DRIVER: Driver = Driver {
    cuInit: one,
    cuDriverGetVersion: version,
    cuGetErrorString: two,
    cuDeviceGetCount: count,
    cuDeviceGet: two,
    cuDeviceGetName: three,
    cuDeviceGetAttribute: attribute,
    cuDeviceTotalMem_v2: memory,
    cuDevicePrimaryCtxRetain: retain,
    cuCtxGetCurrent: current,
    cuCtxGetDevice: current_device,
    cuCtxPushCurrent_v2: push,
    cuCtxPopCurrent_v2: pop,
    cuMemAlloc_v2: allocate,
    cuMemFree_v2: free,
    cuMemPoolCreate: create_pool,
    cuMemPoolSetAttribute: set_threshold,
    cuMemPoolGetAttribute: pool_use,
    cuMemAllocFromPoolAsync: allocate_async,
    cuMemFreeAsync: free_async,
    cuMemcpyHtoDAsync_v2: transfer,
    cuMemcpyDtoHAsync_v2: transfer,
    cuMemsetD8Async: transfer,
    cuStreamSynchronize: synchronize,
    cuStreamWaitEvent: wait_event,
    cuStreamIsCapturing: is_capturing,
    cuThreadExchangeStreamCaptureMode: one,
    cuEventCreate: create_event,
    cuEventRecord: record,
    cuEventSynchronize: one,
    cuEventElapsedTime: three,
    cuEventDestroy_v2: destroy_event,
    cuModuleLoadDataEx: compile,
    cuModuleGetFunction: three,
    cuFuncSetAttribute: three,
    cuOccupancyMaxPotentialClusterSize: largest_cluster,
    cuLaunchKernelEx: launch,
    cuTensorMapEncodeTiled: twelve,
    cuStreamGetGreenCtx: Some(green),
};
