//! A program on its device, ready for any thread and any stream.

use std::sync::Mutex;

use warploom_core::Result;
use warploom_kernel::Program;

use crate::{Allocation, Backend, Bindings, Executable, Stream, lock};

/// An [`Executable`] that finds its own scratch memory, and that threads may share.
pub struct Loaded<'a> {
    backend: &'a dyn Backend,
    executable: Mutex<Box<dyn Executable>>,
    scratch_bytes: u64,
}

impl<'a> Loaded<'a> {
    /// Compiles `program` for a back end.
    pub fn new(backend: &'a dyn Backend, program: &Program) -> Result<Self> {
        Ok(Self {
            backend,
            executable: Mutex::new(backend.prepare(program)?),
            scratch_bytes: program.scratch_bytes,
        })
    }

    /// How much scratch memory a launch needs.
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }

    /// Queues the program. If it needs scratch memory and `scratch` is `None`, some is allocated and released
    /// around the launch, in the stream's order. So no other stream or thread can share it, and a graph that
    /// captures the launch owns it.
    ///
    /// # Safety
    ///
    /// As for [`Executable::launch`].
    pub unsafe fn launch(
        &self,
        buffers: &[u64],
        scalars: &[u64],
        scratch: Option<u64>,
        stream: Stream,
    ) -> Result<()> {
        let needs_own = scratch.is_none() && self.scratch_bytes > 0;
        let own =
            needs_own.then(|| Allocation::scratch(self.backend, self.scratch_bytes, stream)).transpose()?;
        let scratch = scratch.or(own.as_ref().map(Allocation::address)).unwrap_or(0);
        let mut executable = lock(&self.executable);
        // SAFETY: the scratch memory outlasts the launch in the stream's order; the rest is the caller's promise.
        unsafe { executable.launch(&Bindings { buffers, scalars, scratch }, stream) }
    }
}
