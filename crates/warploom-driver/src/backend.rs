//! What every back end implements.
//!
//! All work is ordered by its [`Stream`], allocation and release included. That one rule makes it sound to drop
//! a tensor while a kernel reads it, keeps scratch memory private to one launch, and lets a graph capture it.

use std::time::Duration;

use warploom_core::Result;
use warploom_kernel::{Address, Argument, Buffer, Program, Target};

/// A queue of work: the driver's own handle, or zero for the default. Back ends with one queue ignore it.
///
/// The handle alone does not identify a queue: the per-thread stream has the same one on every thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    /// CUDA's and HIP's handle for each thread's own default stream.
    pub(crate) const PER_THREAD: Self = Self(2);

    /// Whether it is null, the legacy stream or the per-thread one, which mean a stream of the current context.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// What can be said of a device without opening it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// The maker's name for it.
    pub model: String,
    /// The name of the target for which its kernels are planned.
    pub target: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Whether the host's processor stands in for a GPU.
    pub is_software: bool,
    /// Whether it shares the host's memory, as the GPU in a laptop's processor does.
    pub is_integrated: bool,
    /// Whether Warploom's tests have passed on real hardware of this target, through this interface.
    pub has_run_on_hardware: bool,
}

/// One open device. Any thread may call any method, whatever the driver's state on that thread.
pub trait Backend: Send + Sync {
    /// What the device is.
    fn description(&self) -> &Description;

    /// What its kernels are planned for, with the limits that its driver reports.
    fn target(&self) -> &Target;

    /// Compiles a program's kernels and packs its arguments. It must work while a stream is captured.
    ///
    /// Programs share kernels, so keep compiled ones in a [`Cache`](crate::Cache) by their fingerprints.
    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>>;

    /// The address of `bytes` (more than zero) uninitialised bytes, aligned to 256, for work queued on `stream`
    /// from now on. When warm it must not synchronise. A stream that is captured into a graph refuses it.
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64>;

    /// [`allocate`](Self::allocate) for memory that is released again before the call that asks for it returns. A
    /// graph that captures the call owns that memory.
    fn allocate_scratch(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.allocate(bytes, stream)
    }

    /// Releases an allocation once the work queued on `stream` so far is done, without waiting for that.
    ///
    /// # Safety
    ///
    /// `address` came from this back end, and no later work uses it.
    unsafe fn free(&self, address: u64, stream: Stream);

    /// The bytes that are allocated and not yet released, if the back end can tell.
    fn allocated_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Copies to the device, after the work queued so far. `bytes` may be reused as soon as this returns.
    ///
    /// # Safety
    ///
    /// The range, which may start at any byte and is not empty, lies within one live allocation.
    unsafe fn upload(&self, address: u64, bytes: &[u8], stream: Stream) -> Result<()>;

    /// Waits for the work queued so far, and copies from the device.
    ///
    /// # Safety
    ///
    /// As for [`upload`](Self::upload).
    unsafe fn download(&self, address: u64, bytes: &mut [u8], stream: Stream) -> Result<()>;

    /// Zeroes the first `bytes` of an allocation.
    ///
    /// # Safety
    ///
    /// `address` is that of a live allocation of `bytes` bytes.
    unsafe fn clear(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        let zeros = vec![0; bytes.min(1 << 24) as usize];
        (0..bytes).step_by(zeros.len()).try_for_each(|done| {
            let piece = &zeros[..zeros.len().min((bytes - done) as usize)];
            // SAFETY: each piece lies within the caller's allocation.
            unsafe { self.upload(address + done, piece, stream) }
        })
    }

    /// Whether the work queued on `stream` is being captured into a graph, and not run.
    fn is_captured(&self, _stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// Waits for the work queued so far, and reports its failure.
    fn synchronize(&self, stream: Stream) -> Result<()>;

    /// Calls `work`, waits, and says how long the device took over what it queued on `stream`.
    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;
}

/// A program that is loaded on a device, with its arguments packed.
///
/// It may be dropped while its launches still run, or while a captured graph refers to its kernels.
pub trait Executable: Send {
    /// Queues the program's launches in order. It neither synchronises nor allocates device memory, and it
    /// encodes a tensor map again only if its address differs from the last launch's.
    ///
    /// # Safety
    ///
    /// `bindings` holds every buffer and scalar that the program names, and each buffer is live and as large and
    /// aligned as the program assumes until the launches end.
    unsafe fn launch(&mut self, bindings: &Bindings, stream: Stream) -> Result<()>;
}

/// What changes from one launch of a program to the next.
#[derive(Clone, Copy, Debug)]
pub struct Bindings<'a> {
    /// The address of each bound buffer. That of a buffer without elements means nothing.
    pub buffers: &'a [u64],
    /// The bits of each scalar.
    pub scalars: &'a [u64],
    /// The address of scratch memory that this launch has to itself, or zero if the program asks for none.
    pub scratch: u64,
}

impl Bindings<'_> {
    /// Where `address` lies in this launch.
    pub fn address(&self, address: &Address) -> u64 {
        let base = match address.buffer {
            Buffer::Bound(index) => self.buffers[index],
            Buffer::Scratch => self.scratch,
        };
        base.wrapping_add_signed(address.offset)
    }

    /// The argument's bits in this launch. For a tensor map, they are the address of its base.
    pub fn bits(&self, argument: &Argument) -> u64 {
        match argument {
            Argument::Bits(bits) => *bits,
            Argument::Scalar(index) => self.scalars[*index],
            Argument::Address(address) => self.address(address),
            Argument::TensorMap(map) => self.address(&map.base),
        }
    }
}

/// Device memory, released in its stream's order when dropped.
pub struct Allocation<'a> {
    backend: &'a dyn Backend,
    address: u64,
    stream: Stream,
}

impl<'a> Allocation<'a> {
    /// Allocates uninitialised bytes. Asking for none is allowed.
    pub fn new(backend: &'a dyn Backend, bytes: u64, stream: Stream) -> Result<Self> {
        Ok(Self { backend, address: backend.allocate(bytes.max(1), stream)?, stream })
    }

    /// Allocates the scratch memory of one launch.
    pub(crate) fn scratch(backend: &'a dyn Backend, bytes: u64, stream: Stream) -> Result<Self> {
        Ok(Self { backend, address: backend.allocate_scratch(bytes, stream)?, stream })
    }

    /// Where the memory starts.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        // SAFETY: the address came from this back end, and whoever uses it holds this value.
        unsafe { self.backend.free(self.address, self.stream) }
    }
}
