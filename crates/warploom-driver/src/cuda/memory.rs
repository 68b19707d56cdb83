//! Stream-ordered memory. It comes from a pool of the driver's. Where the driver has none, as on vGPU and Windows TCC,
//! blocks from `cuMemAlloc` are reused, and events order each block's uses.

use std::collections::HashMap;
use std::sync::Mutex;

use warploom_core::{ErrorKind, Result, ensure};

use super::context::Context;
use super::device::Device;
use super::driver::{Handle, POOL_RELEASE_THRESHOLD, POOL_USED_BYTES, PoolProperties};
use super::event::Event;
use crate::library::call;
use crate::pool::{Allocator, Idle};
use crate::{Stream, lock};

pub(super) struct Memory {
    context: Context,
    source: Source,
}

enum Source {
    /// A pool of our own, so that the settings of the device's default pool stay the application's.
    Pool(Handle),
    Blocks(Mutex<Blocks>),
}

/// What `cuMemAlloc` has given.
#[derive(Default)]
struct Blocks {
    /// The size of each block in use, by its address.
    live: HashMap<u64, u64>,
    /// The address of each released block, and the end of the work that may still use it.
    idle: Idle<(u64, Event)>,
    release_threshold: u64,
}

impl Memory {
    pub(super) fn new(context: Context, device: Device, has_pools: bool) -> Result<Self> {
        if !has_pools {
            return Ok(Self { context, source: Source::Blocks(Mutex::default()) });
        }
        let (mut pool, _entered) = (Handle::default(), context.enter_primary()?);
        // SAFETY: it reads the properties, and writes one handle.
        unsafe { call!(context.driver, cuMemPoolCreate(&mut pool, &PoolProperties::of(device.handle)))? };
        Ok(Self { context, source: Source::Pool(pool) })
    }

    /// The bytes that are allocated and not yet released.
    pub(super) fn used_bytes(&self) -> Result<u64> {
        match &self.source {
            Source::Blocks(blocks) => Ok(lock(blocks).live.values().sum()),
            Source::Pool(pool) => {
                let (mut bytes, _entered) = (0, self.context.enter_primary()?);
                // SAFETY: that attribute is one 64-bit number.
                unsafe {
                    call!(self.context.driver, cuMemPoolGetAttribute(*pool, POOL_USED_BYTES, &mut bytes))?
                };
                Ok(bytes)
            }
        }
    }

    /// Gives back the idle memory past the release threshold, as a pool does by itself at a synchronisation.
    pub(super) fn trim(&self) -> Result<()> {
        let Source::Blocks(blocks) = &self.source else { return Ok(()) };
        let excess = {
            let blocks = &mut *lock(blocks);
            blocks.idle.trim(blocks.release_threshold.saturating_sub(blocks.live.values().sum()))
        };
        self.give_back(excess)
    }

    fn give_back(&self, blocks: Vec<(u64, Event)>) -> Result<()> {
        let _entered = self.context.enter_primary()?;
        blocks.into_iter().try_for_each(|(address, last_use)| {
            last_use.wait()?;
            // SAFETY: the block is released, and the work that used it has ended.
            unsafe { call!(self.context.driver, cuMemFree_v2(address)) }
        })
    }

    fn allocate_block(&self, blocks: &Mutex<Blocks>, bytes: u64, stream: Stream) -> Result<u64> {
        ensure!(
            !self.is_captured(stream)?,
            Unsupported,
            "this product needs scratch memory, which a graph cannot own on a device without memory pools. Give it \
             some with Matmul::scratch_from."
        );
        let reused = lock(blocks).idle.reuse(bytes);
        let (bytes, address) = match reused {
            Some((bytes, (address, last_use))) => last_use.precede(stream).map(|()| (bytes, address))?,
            None => (bytes, self.new_block(blocks, bytes)?),
        };
        lock(blocks).live.insert(address, bytes);
        Ok(address)
    }

    fn new_block(&self, blocks: &Mutex<Blocks>, bytes: u64) -> Result<u64> {
        self.trim()?;
        let (mut address, _entered) = (0, self.context.enter_primary()?);
        // SAFETY: it writes one address.
        let mut allocate =
            || unsafe { call!(self.context.driver, cuMemAlloc_v2(&mut address, bytes as usize)) };
        match allocate() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let idle = lock(blocks).idle.trim(0);
                self.give_back(idle).and_then(|()| allocate())?;
            }
            outcome => outcome?,
        }
        Ok(address)
    }
}

impl Allocator for Memory {
    fn is_captured(&self, stream: Stream) -> Result<bool> {
        self.context.is_captured(stream)
    }

    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64> {
        let (mut address, _entered) = (0, self.context.enter_relaxed(stream)?);
        match &self.source {
            Source::Blocks(blocks) => self.allocate_block(blocks, bytes, stream),
            // SAFETY: it writes one address.
            Source::Pool(pool) => unsafe {
                let stream = Handle(stream.0);
                call!(
                    self.context.driver,
                    cuMemAllocFromPoolAsync(&mut address, bytes as usize, *pool, stream)
                )?;
                Ok(address)
            },
        }
    }

    /// If this fails, the memory stays allocated, which harms no kernel.
    unsafe fn free(&self, address: u64, stream: Stream) {
        let (driver, Ok(_entered)) = (self.context.driver, self.context.enter_relaxed(stream)) else {
            return;
        };
        match &self.source {
            // SAFETY: passed on to the caller.
            Source::Pool(_) => _ = unsafe { (driver.cuMemFreeAsync)(address, Handle(stream.0)) },
            Source::Blocks(blocks) => {
                let blocks = &mut *lock(blocks);
                if let (Some(bytes), Ok(last_use)) =
                    (blocks.live.remove(&address), Event::record(driver, stream))
                {
                    blocks.idle.push(bytes, (address, last_use));
                }
            }
        }
    }

    fn set_release_threshold(&self, mut bytes: u64) -> Result<()> {
        match &self.source {
            Source::Blocks(blocks) => lock(blocks).release_threshold = bytes,
            Source::Pool(pool) => {
                let _entered = self.context.enter_primary()?;
                // SAFETY: that attribute is one 64-bit number.
                unsafe {
                    call!(
                        self.context.driver,
                        cuMemPoolSetAttribute(*pool, POOL_RELEASE_THRESHOLD, &mut bytes)
                    )?
                }
            }
        }
        Ok(())
    }
}
