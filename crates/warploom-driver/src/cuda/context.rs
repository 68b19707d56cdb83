//! The driver's state on the calling thread, which belongs to the application and is left as it was found.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;

use warploom_core::Result;

use super::device::Device;
use super::driver::{CAPTURE_MODE_RELAXED, Driver, Handle};
use super::event::Event;
use crate::Stream;
use crate::library::call;

/// A device's primary context: the one that CUDA's runtime uses, so that frameworks' pointers and streams are
/// good in it. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub driver: &'static Driver,
    device: c_int,
    handle: Handle,
}

/// While this lives, a context in which Warploom's kernels and memory are good is current on this thread.
pub(super) struct Entered {
    driver: &'static Driver,
    pushed: bool,
    /// The handle that names one stream in the caller's context and another in ours, which follow each other.
    bridged: Option<Stream>,
    capture_mode: Option<c_uint>,
    this_thread: PhantomData<*const ()>,
}

impl Context {
    pub(super) fn of(Device { driver, handle: device }: Device) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Self { driver, device, handle })
    }

    /// Makes the primary context current, for what must outlive the caller's: modules and pools.
    pub(super) fn enter_primary(self) -> Result<Entered> {
        self.switch(self.current()? != self.handle)?.relaxed()
    }

    /// Prepares to queue work on `stream`, in order with what the caller queues there.
    ///
    /// The default streams' handles mean those of the current context. A green context shares the primary one's
    /// modules, so the work stays in it, on its SMs. Any other context of this device is left for the primary one,
    /// and events order the two contexts' streams on the way in and out.
    pub(super) fn enter(self, stream: Stream) -> Result<Entered> {
        let current = self.current()?;
        if current == self.handle || current == Handle::default() || self.current_device()? != self.device {
            return self.switch(current != self.handle);
        }
        if self.is_green()? {
            return self.switch(false);
        }
        let theirs = stream.is_default().then(|| Event::record(self.driver, stream)).transpose()?;
        let mut entered = self.switch(true)?;
        if let Some(theirs) = theirs {
            theirs.precede(stream)?;
            entered.bridged = Some(stream);
        }
        Ok(entered)
    }

    /// [Enters](Self::enter) the context for `stream` in the relaxed capture mode, which all work but a launch needs.
    pub(super) fn enter_relaxed(self, stream: Stream) -> Result<Entered> {
        self.enter(stream)?.relaxed()
    }

    /// Whether `stream` is being captured into a graph.
    pub(super) fn is_captured(self, stream: Stream) -> Result<bool> {
        let (mut capture, _entered) = (0, self.enter(stream)?);
        // SAFETY: it writes one integer.
        unsafe { call!(self.driver, cuStreamIsCapturing(Handle(stream.0), &mut capture))? };
        Ok(capture != 0)
    }

    fn switch(self, pushed: bool) -> Result<Entered> {
        if pushed {
            // SAFETY: the context is retained for good.
            unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle))? };
        }
        Ok(Entered {
            driver: self.driver,
            pushed,
            bridged: None,
            capture_mode: None,
            this_thread: PhantomData,
        })
    }

    fn current(self) -> Result<Handle> {
        let mut current = Handle::default();
        // SAFETY: it writes one handle.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current))? };
        Ok(current)
    }

    fn current_device(self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self.driver, cuCtxGetDevice(&mut device))? };
        Ok(device)
    }

    /// Whether the current context is a green one.
    fn is_green(self) -> Result<bool> {
        let (Some(query), mut green) = (self.driver.cuStreamGetGreenCtx, Handle::default()) else {
            return Ok(false);
        };
        // SAFETY: it writes one handle.
        self.driver.check("cuStreamGetGreenCtx", unsafe { query(Handle::default(), &mut green) })?;
        Ok(green != Handle::default())
    }
}

impl Entered {
    /// Sets this thread's capture mode to relaxed, until it leaves the context.
    ///
    /// While any thread captures a graph, the driver by default refuses calls that might synchronise, and spoils that
    /// graph. Ours do not touch a captured stream unless they can be captured.
    fn relaxed(mut self) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        self.capture_mode = Some(mode);
        Ok(self)
    }
}

/// These calls fail only if the device has, which the next call that can report it will.
impl Drop for Entered {
    fn drop(&mut self) {
        let ours = self.bridged.map(|stream| (stream, Event::record(self.driver, stream)));
        // SAFETY: these undo what this thread did on entering.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
            }
        }
        if let Some((stream, Ok(ours))) = ours {
            _ = ours.precede(stream);
        }
    }
}
