//! Timing by the device's own clock.

use std::time::Duration;

use ash::vk;
use warploom_core::Result;

use super::adapter::Adapter;
use super::context::Checked;

/// How a queue's timestamps count.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    nanoseconds_per_tick: f64,
    /// The bits that count. They wrap.
    mask: u64,
}

impl Clock {
    pub(super) fn of(adapter: &Adapter) -> Self {
        let nanoseconds_per_tick = adapter.facts.properties.limits.timestamp_period.into();
        Self { nanoseconds_per_tick, mask: u64::MAX >> (64 - adapter.timestamp_bits) }
    }
}

/// A pair of timestamps. It must outlive the commands that write them.
pub(super) struct Timer {
    device: &'static ash::Device,
    queries: vk::QueryPool,
}

impl Timer {
    pub(super) fn new(device: &'static ash::Device) -> Result<Self> {
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(2);
        // SAFETY: the device is live.
        let queries = unsafe { device.create_query_pool(&info, None) }.checked("make a timer")?;
        Ok(Self { device, queries })
    }

    /// Records the start, which is when all earlier commands have completed.
    ///
    /// # Safety
    ///
    /// The command buffer is recording, and is the caller's alone.
    pub(super) unsafe fn start(&self, commands: vk::CommandBuffer) {
        // SAFETY: the caller's promise.
        unsafe {
            self.device.cmd_reset_query_pool(commands, self.queries, 0, 2);
            self.device.cmd_write_timestamp(
                commands,
                vk::PipelineStageFlags::BOTTOM_OF_PIPE,
                self.queries,
                0,
            );
        }
    }

    /// Records the end, which is when all earlier commands have completed.
    ///
    /// # Safety
    ///
    /// As for [`Self::start`], which came first.
    pub(super) unsafe fn stop(&self, commands: vk::CommandBuffer) {
        // SAFETY: the caller's promise.
        unsafe {
            self.device.cmd_write_timestamp(commands, vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.queries, 1)
        };
    }

    /// The time between the two, once both have been written.
    pub(super) fn elapsed(&self, clock: Clock) -> Result<Duration> {
        let mut ticks = [0_u64; 2];
        // SAFETY: the pool has two queries, and there is room for 64 bits of each.
        unsafe {
            self.device.get_query_pool_results(self.queries, 0, &mut ticks, vk::QueryResultFlags::TYPE_64)
        }
        .checked("read a timer")?;
        let ticks = ticks[1].wrapping_sub(ticks[0]) & clock.mask;
        Ok(Duration::from_nanos((ticks as f64 * clock.nanoseconds_per_tick) as u64))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the queue keeps a timer until its commands have completed.
        unsafe { self.device.destroy_query_pool(self.queries, None) };
    }
}
