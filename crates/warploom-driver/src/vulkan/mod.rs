//! Any vendor's GPU, through Vulkan 1.3. The loader is opened at run time; without it there are no devices.
//!
//! A device has one queue, so streams are ignored. Kernels reach memory by buffer device addresses.

mod adapter;
mod context;
mod facts;
mod memory;
mod pipeline;
mod queue;
mod target;
#[cfg(test)]
mod tests;
mod timer;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;
use warploom_core::{Error, ErrorKind, Result, ensure, error};
use warploom_kernel::{Launch, Program, Target};

use adapter::{Adapter, Loader};
use context::Context;
use memory::{Buffer, Pool};
use pipeline::{Dispatches, MOST_ARGUMENT_BYTES, Pipeline, Step};
use queue::{Queue, Stage};
use timer::{Clock, Timer};

use crate::{Backend, Cache, Description, Executable, Stream, lock};

/// The most bytes that one copy moves between host and device.
const STAGING_BYTES: usize = 16 << 20;
const CACHED_PIPELINES: usize = 1024;

pub(crate) fn list() -> Vec<Description> {
    Loader::get().and_then(Loader::adapters).iter().flatten().flatten().map(describe).collect()
}

/// What each device lacks that cannot run kernels.
pub(crate) fn obstacles() -> Vec<Error> {
    Loader::get().and_then(Loader::adapters).into_iter().flatten().filter_map(Result::err).collect()
}

pub(crate) fn open(index: usize) -> Result<Box<dyn Backend>> {
    let absent = |why: String| error!(Device, "vulkan:{index} is absent: {why}");
    let adapters = Loader::get().and_then(Loader::adapters).map_err(|why| absent(why.to_string()))?;
    let adapter = adapters.iter().flatten().nth(index).ok_or_else(|| {
        let count = format!("the number of usable Vulkan devices is {}", adapters.iter().flatten().count());
        absent(
            adapters
                .iter()
                .filter_map(|adapter| adapter.as_ref().err())
                .fold(count, |all, why| format!("{all}; {why}")),
        )
    })?;
    Ok(Box::new(Vulkan::open(adapter)?))
}

fn describe(adapter: &Adapter) -> Description {
    let kind = adapter.facts.properties.device_type;
    Description {
        model: adapter.facts.model(),
        target: target::NAME.into(),
        memory_bytes: adapter.memory_bytes(),
        is_software: adapter.facts.is_software(),
        is_integrated: kind == vk::PhysicalDeviceType::INTEGRATED_GPU,
        has_run_on_hardware: adapter.facts.has_run_on_hardware(),
    }
}

struct Vulkan {
    description: Description,
    target: Target,
    clock: Clock,
    pipelines: Cache<u128, Arc<Pipeline>>,
    shared: &'static Shared,
}

/// What a device shares with its programs. It is never dropped, since commands may be running.
struct Shared {
    context: &'static Context,
    /// Where arguments go that do not fit the push constants.
    indirect_arguments: Buffer,
    state: Mutex<State>,
}

struct State {
    queue: Queue,
    pool: Pool,
    /// No command uses it while the lock is free.
    staging: Buffer,
}

impl Vulkan {
    fn open(adapter: &Adapter) -> Result<Self> {
        let target = target::describe(&adapter.facts)?;
        let context = Context::open(adapter, target.hardware.warp_size)?;
        let state = Mutex::new(State {
            queue: Queue::new(context, adapter)?,
            pool: Pool::new(adapter.memory_bytes()),
            staging: Buffer::on_host(context, STAGING_BYTES as u64)?,
        });
        let indirect_arguments = Buffer::on_device(context, MOST_ARGUMENT_BYTES as u64)?;
        Ok(Self {
            description: describe(adapter),
            target,
            clock: Clock::of(adapter),
            pipelines: Cache::new(CACHED_PIPELINES),
            shared: Box::leak(Box::new(Shared { context, indirect_arguments, state })),
        })
    }

    fn device(&self) -> &'static ash::Device {
        &self.shared.context.device
    }

    /// Copies between two buffers, each given with an offset, and waits until the host can see the result.
    fn copy(
        &self,
        queue: &mut Queue,
        from: (vk::Buffer, u64),
        to: (vk::Buffer, u64),
        size: u64,
    ) -> Result<()> {
        let region = vk::BufferCopy { src_offset: from.1, dst_offset: to.1, size };
        // SAFETY: the command buffer is recording, and each range lies in a live buffer of its own.
        unsafe { self.device().cmd_copy_buffer(queue.next(Stage::Transfer)?, from.0, to.0, &[region]) };
        queue.next(Stage::Host)?;
        queue.finish()
    }
}

impl Backend for Vulkan {
    fn description(&self) -> &Description {
        &self.description
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let load = |launch: &Launch| {
            let compile =
                || Pipeline::compile(self.shared.context, &launch.kernel, &self.target).map(Arc::new);
            Ok(Step::new(launch, self.pipelines.get_or_make(&launch.kernel.fingerprint(), compile)?))
        };
        Ok(Box::new(Dispatches {
            shared: self.shared,
            hardware: self.target.hardware,
            steps: program.launches.iter().map(load).collect::<Result<_>>()?,
        }))
    }

    fn allocate(&self, bytes: u64, _: Stream) -> Result<u64> {
        let memory = self.description.memory_bytes;
        ensure!(
            bytes <= memory,
            OutOfMemory,
            "{bytes} bytes are more than the Vulkan device's memory of {memory}"
        );
        let State { queue, pool, .. } = &mut *lock(&self.shared.state);
        let create = || Buffer::on_device(self.shared.context, bytes);
        let buffer = match pool.reuse(bytes).map_or_else(create, Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                queue.keep(pool.take_idle());
                queue.finish()?;
                create()
            }
            other => other,
        };
        Ok(pool.insert(buffer?))
    }

    unsafe fn free(&self, address: u64, _: Stream) {
        let State { queue, pool, .. } = &mut *lock(&self.shared.state);
        queue.keep(pool.release(address));
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], _: Stream) -> Result<()> {
        let State { queue, pool, staging } = &mut *lock(&self.shared.state);
        for (piece, address) in bytes.chunks(STAGING_BYTES).zip((address..).step_by(STAGING_BYTES)) {
            let size = piece.len() as u64;
            staging.mapped()?[..piece.len()].copy_from_slice(piece);
            self.copy(queue, (staging.handle, 0), pool.locate(address, size)?, size)?;
        }
        Ok(())
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], _: Stream) -> Result<()> {
        let State { queue, pool, staging } = &mut *lock(&self.shared.state);
        for (piece, address) in bytes.chunks_mut(STAGING_BYTES).zip((address..).step_by(STAGING_BYTES)) {
            let size = piece.len() as u64;
            self.copy(queue, pool.locate(address, size)?, (staging.handle, 0), size)?;
            piece.copy_from_slice(&staging.mapped()?[..piece.len()]);
        }
        queue.keep(pool.trim());
        Ok(())
    }

    unsafe fn clear(&self, address: u64, bytes: u64, _: Stream) -> Result<()> {
        let State { queue, pool, .. } = &mut *lock(&self.shared.state);
        let whole_words = bytes.max(1).next_multiple_of(4);
        let (buffer, offset) = pool.locate(address, whole_words)?;
        // SAFETY: the command buffer is recording, and the range is whole words of a live buffer.
        unsafe {
            self.device().cmd_fill_buffer(queue.next(Stage::Transfer)?, buffer, offset, whole_words, 0)
        };
        queue.start()
    }

    fn synchronize(&self, _: Stream) -> Result<()> {
        let State { queue, pool, .. } = &mut *lock(&self.shared.state);
        queue.keep(pool.trim());
        queue.finish()
    }

    /// Gathers the work in few command buffers, so that the time that the host takes to record it does not count.
    fn time(&self, _: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let timer = Arc::new(Timer::new(self.device())?);
        {
            let queue = &mut lock(&self.shared.state).queue;
            // SAFETY: the command buffer is recording, under the lock.
            unsafe { timer.start(queue.commands()?) };
            queue.keep(Arc::clone(&timer));
            queue.holds += 1;
        }
        let outcome = work();
        let queue = &mut lock(&self.shared.state).queue;
        queue.holds -= 1;
        // SAFETY: as above.
        unsafe { timer.stop(queue.commands()?) };
        queue.keep(Arc::clone(&timer));
        queue.finish().and(outcome).and_then(|()| timer.elapsed(self.clock))
    }
}
