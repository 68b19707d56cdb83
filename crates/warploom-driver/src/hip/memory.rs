//! Stream-ordered memory from a pool of HIP's.

use std::ffi::c_void;

use warploom_core::Result;

use super::Context;
use super::api::{Handle, POOL_RELEASE_THRESHOLD, PoolProperties};
use crate::Stream;
use crate::library::call;
use crate::pool::Allocator;

/// A pool of our own, so that the settings of the device's default pool stay the application's.
pub(super) struct Memory {
    context: Context,
    pool: Handle,
}

impl Memory {
    pub(super) fn new(context: Context) -> Result<Self> {
        let (mut pool, properties) = (0, PoolProperties::of(context.index));
        // SAFETY: the pointers are to locals of the types that HIP documents.
        context.enter_relaxed(|hip| unsafe { call!(hip, MemPoolCreate(&mut pool, &properties)) })?;
        Ok(Self { context, pool })
    }
}

impl Allocator for Memory {
    fn is_captured(&self, stream: Stream) -> Result<bool> {
        let mut capture = 0;
        // SAFETY: the pointer is to a local.
        self.context.enter(|hip| unsafe { call!(hip, StreamIsCapturing(stream.0, &mut capture)) })?;
        Ok(capture != 0)
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        let (mut address, bytes) = (std::ptr::null_mut(), bytes as usize);
        // SAFETY: the pointer is to a local.
        self.context.enter_relaxed(|hip| unsafe {
            call!(hip, MallocFromPoolAsync(&mut address, bytes, self.pool, stream.0))
        })?;
        Ok(address as u64)
    }

    unsafe fn free(&self, address: u64, stream: Stream) {
        let address = address as *mut c_void;
        // SAFETY: the caller's promise. If the device has failed, the next call that can report it will.
        _ = self.context.enter_relaxed(|hip| unsafe { call!(hip, FreeAsync(address, stream.0)) });
    }

    fn set_release_threshold(&self, mut bytes: u64) -> Result<()> {
        // SAFETY: that attribute is one 64-bit number.
        self.context.enter_relaxed(|hip| unsafe {
            call!(hip, MemPoolSetAttribute(self.pool, POOL_RELEASE_THRESHOLD, (&raw mut bytes).cast()))
        })
    }
}
