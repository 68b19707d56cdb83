//! Refusing a GPU to a forked process.
//!
//! A child inherits a driver's state but not its threads, so a call there may hang, crash, or disturb the parent's
//! work. Every call is therefore refused, and what the child drops is left alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use warploom_core::{Result, ensure};
use warploom_kernel::{Program, Target};

use crate::{Backend, Bindings, Description, Executable, Stream};

/// A flag, since asking for the process's number would cost each launch a system call.
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Notes that this process has started a driver, which its children must then keep away from.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        static WATCHING: std::sync::Once = std::sync::Once::new();
        extern "C" fn in_child() {
            IS_CHILD.store(true, Relaxed);
        }
        // SAFETY: the handler only stores a flag, which is allowed straight after a fork.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

pub(crate) fn expect_no_fork() -> Result<()> {
    ensure!(
        !IS_CHILD.load(Relaxed),
        Device,
        "this process was forked after its parent had started a GPU's driver, so it cannot use a GPU. Fork first, or \
         start the process anew, as Python's multiprocessing does with \"spawn\"."
    );
    Ok(())
}

/// A back end or an executable that serves only the process that made it.
pub(crate) struct Guarded<T: ?Sized>(Option<Box<T>>);

impl<T: ?Sized> Guarded<T> {
    pub(crate) fn new(inner: Box<T>) -> Self {
        watch();
        Self(Some(inner))
    }

    fn unchecked(&self) -> &T {
        self.0.as_ref().expect("it is taken only on being dropped")
    }

    fn checked(&self) -> Result<&T> {
        expect_no_fork().map(|()| self.unchecked())
    }
}

impl<T: ?Sized> Drop for Guarded<T> {
    fn drop(&mut self) {
        if IS_CHILD.load(Relaxed) {
            std::mem::forget(self.0.take());
        }
    }
}

#[deny(clippy::missing_trait_methods)]
impl Backend for Guarded<dyn Backend> {
    fn description(&self) -> &Description {
        self.unchecked().description()
    }

    fn target(&self) -> &Target {
        self.unchecked().target()
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Guarded::new(self.checked()?.prepare(program)?)))
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.checked()?.allocate(bytes, stream)
    }

    fn allocate_scratch(&self, bytes: u64, stream: Stream) -> Result<u64> {
        self.checked()?.allocate_scratch(bytes, stream)
    }

    unsafe fn free(&self, address: u64, stream: Stream) {
        if let Ok(backend) = self.checked() {
            // SAFETY: passed on to the caller.
            unsafe { backend.free(address, stream) }
        }
    }

    fn allocated_bytes(&self) -> Result<Option<u64>> {
        self.checked()?.allocated_bytes()
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.checked()?.upload(address, bytes, stream) }
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], stream: Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.checked()?.download(address, bytes, stream) }
    }

    unsafe fn clear(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.checked()?.clear(address, bytes, stream) }
    }

    fn is_captured(&self, stream: Stream) -> Result<bool> {
        self.checked()?.is_captured(stream)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.checked()?.synchronize(stream)
    }

    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.checked()?.time(stream, work)
    }
}

impl Executable for Guarded<dyn Executable> {
    unsafe fn launch(&mut self, bindings: &Bindings, stream: Stream) -> Result<()> {
        expect_no_fork()?;
        // SAFETY: passed on to the caller.
        self.0.iter_mut().try_for_each(|executable| unsafe { executable.launch(bindings, stream) })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::{Allocation, Api, Loaded};

    #[test]
    fn a_forked_child_is_refused_and_its_parent_goes_on() {
        let backend = Guarded::new(crate::simulate("sm_80").unwrap());
        let (memory, program) =
            (Allocation::new(&backend, 64, Stream(0)), Loaded::new(&backend, &Program::default()));
        let program = program.unwrap();
        // SAFETY: the program has no launches.
        let launch = || unsafe { program.launch(&[], &[], None, Stream(0)) };
        // SAFETY: the child takes no lock but the allocator's, which a fork leaves usable, and never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(memory);
            let outcomes = [launch(), backend.allocate(1, Stream(0)).map(drop), Api::Cuda.open(0).map(drop)];
            let are_refused =
                outcomes.iter().all(|it| it.as_ref().is_err_and(|why| why.to_string().contains("fork")));
            // SAFETY: there are no preconditions.
            unsafe { libc::_exit(i32::from(!are_refused)) };
        }
        let mut status = -1;
        // SAFETY: it writes one integer.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, launch()), (0, Ok(())));
    }
}
