//! The driver's state on the calling thread, which belongs to the application and is left as it was found.

use std::ffi::c_uint;
use std::marker::PhantomData;

use warploom_core::Result;

use super::device::Device;
use super::driver::{CAPTURE_MODE_RELAXED, Driver, Handle};
use crate::library::call;

/// A device's primary context: the one that CUDA's runtime uses, so that frameworks' pointers and streams are
/// good in it. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub driver: &'static Driver,
    handle: Handle,
}

/// While this lives, the context is current on this thread.
pub(super) struct Entered {
    driver: &'static Driver,
    pushed: bool,
    capture_mode: Option<c_uint>,
    this_thread: PhantomData<*const ()>,
}

impl Context {
    pub(super) fn of(Device { driver, handle: device }: Device) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Self { driver, handle })
    }

    /// Enough for a launch.
    pub(super) fn enter(self) -> Result<Entered> {
        let (driver, mut current) = (self.driver, Handle::default());
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current))? };
        let pushed = current != self.handle;
        if pushed {
            // SAFETY: the context is retained for good.
            unsafe { call!(driver, cuCtxPushCurrent_v2(self.handle))? };
        }
        Ok(Entered { driver, pushed, capture_mode: None, this_thread: PhantomData })
    }

    /// For all else. While any thread captures a graph, the driver by default refuses calls that might
    /// synchronise, and spoils that graph. Ours do not touch a captured stream unless they can be captured.
    pub(super) fn enter_relaxed(self) -> Result<Entered> {
        let (mut entered, mut mode) = (self.enter()?, CAPTURE_MODE_RELAXED);
        // SAFETY: it swaps one integer.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        entered.capture_mode = Some(mode);
        Ok(entered)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: these undo what this thread did on entering. They fail only if the driver has shut down.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
            }
        }
    }
}
