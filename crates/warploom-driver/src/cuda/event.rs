//! Points in a stream's work.

use std::ffi::c_uint;
use std::time::Duration;

use warploom_core::Result;

use super::driver::{Driver, EVENT_DISABLE_TIMING, Handle};
use crate::Stream;
use crate::library::call;

/// The end of the work that a stream had been given when this was made, in the context that was current then.
pub(super) struct Event {
    driver: &'static Driver,
    handle: Handle,
}

impl Event {
    /// An event for ordering work.
    pub(super) fn record(driver: &'static Driver, stream: Stream) -> Result<Self> {
        Self::with_flags(driver, stream, EVENT_DISABLE_TIMING)
    }

    /// An event that also notes when the device reaches it.
    pub(super) fn record_time(driver: &'static Driver, stream: Stream) -> Result<Self> {
        Self::with_flags(driver, stream, 0)
    }

    fn with_flags(driver: &'static Driver, stream: Stream, flags: c_uint) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuEventCreate(&mut handle, flags))? };
        let event = Self { driver, handle };
        // SAFETY: whoever named the stream vouched for it.
        unsafe { call!(driver, cuEventRecord(handle, Handle(stream.0))) }.map(|()| event)
    }

    /// Makes the later work of `stream`, in the current context, wait for this event.
    pub(super) fn precede(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is live, and whoever named the stream vouched for it.
        unsafe { call!(self.driver, cuStreamWaitEvent(Handle(stream.0), self.handle, 0)) }
    }

    /// Makes the host wait for this event.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.driver, cuEventSynchronize(self.handle)) }
    }

    /// The time from `start` to this event. The device must have reached both.
    pub(super) fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        unsafe { call!(self.driver, cuEventElapsedTime(&mut milliseconds, start.handle, self.handle))? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle, and the driver keeps an event that a stream still waits for.
        unsafe { (self.driver.cuEventDestroy_v2)(self.handle) };
    }
}
