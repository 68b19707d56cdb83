//! The device's one queue. Each command waits for the one before it, as on a stream.

use std::collections::VecDeque;
use std::time::Duration;

use ash::vk;
use warploom_core::Result;

use super::adapter::Adapter;
use super::context::{Checked, Context};

/// What runs a command, which decides the barriers around it.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Compute,
    Transfer,
    /// The host, reading once it has waited.
    Host,
}

impl Stage {
    /// Its flag, and how it reads and writes.
    fn flags(self) -> (vk::PipelineStageFlags, vk::AccessFlags, vk::AccessFlags) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Pipeline};
        match self {
            Self::Compute => (Pipeline::COMPUTE_SHADER, Access::SHADER_READ, Access::SHADER_WRITE),
            Self::Transfer => (Pipeline::TRANSFER, Access::TRANSFER_READ, Access::TRANSFER_WRITE),
            Self::Host => (Pipeline::HOST, Access::HOST_READ, Access::empty()),
        }
    }
}

/// Commands that are submitted together.
struct Batch {
    commands: vk::CommandBuffer,
    /// What must live until they complete.
    kept: Vec<Box<dyn Send>>,
    /// How long its dispatches are estimated to take.
    load: Duration,
}

pub(super) struct Queue {
    device: &'static ash::Device,
    handle: vk::Queue,
    pool: vk::CommandPool,
    /// Counts the batches that have completed.
    progress: vk::Semaphore,
    pub submitted: u64,
    /// The last batches that were submitted and are not known to be complete, oldest first.
    pending: VecDeque<Batch>,
    recording: Option<Batch>,
    spare: Vec<vk::CommandBuffer>,
    last_stage: Stage,
    /// How many callers want commands gathered in one batch.
    pub holds: usize,
    /// The longest that a batch should take by its estimate. A system resets a GPU that spends 2 s on one, as amdgpu
    /// and Windows do, and the estimates know little of the device, least of an integrated one.
    pub batch_limit: Duration,
}

impl Queue {
    /// How far the host may run ahead of the device, in batches.
    const DEPTH: u64 = 256;

    pub(super) fn new(context: &'static Context, adapter: &Adapter) -> Result<Self> {
        let device = &context.device;
        let flags = vk::CommandPoolCreateFlags::TRANSIENT | vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(adapter.family).flags(flags);
        let mut timeline = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device was opened with one queue of this family, and with timeline semaphores.
        let (handle, pool, progress) = unsafe {
            (
                device.get_device_queue(adapter.family, 0),
                device.create_command_pool(&pool, None).checked("make a command pool")?,
                device.create_semaphore(&semaphore, None).checked("make a semaphore")?,
            )
        };
        Ok(Self {
            device,
            handle,
            pool,
            progress,
            submitted: 0,
            pending: VecDeque::new(),
            recording: None,
            spare: Vec::new(),
            last_stage: Stage::Transfer,
            holds: 0,
            batch_limit: Duration::from_millis(if adapter.facts.is_discrete() { 100 } else { 20 }),
        })
    }

    /// Where to record a command of that stage, which then sees all that earlier ones did.
    pub(super) fn next(&mut self, stage: Stage) -> Result<vk::CommandBuffer> {
        let commands = self.commands()?;
        let ((before, _, written), (after, reads, writes)) = (self.last_stage.flags(), stage.flags());
        let barrier = vk::MemoryBarrier::default().src_access_mask(written).dst_access_mask(reads | writes);
        // SAFETY: the command buffer is recording.
        unsafe {
            self.device.cmd_pipeline_barrier(
                commands,
                before,
                after,
                Default::default(),
                &[barrier],
                &[],
                &[],
            )
        };
        if !matches!(stage, Stage::Host) {
            self.last_stage = stage;
        }
        Ok(commands)
    }

    /// The command buffer that is recording.
    pub(super) fn commands(&mut self) -> Result<vk::CommandBuffer> {
        if let Some(batch) = &self.recording {
            return Ok(batch.commands);
        }
        self.retire(self.submitted.saturating_sub(Self::DEPTH))?;
        let request =
            vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
        let commands = match self.spare.pop() {
            Some(commands) => commands,
            None => {
                // SAFETY: only this queue uses the pool.
                unsafe { self.device.allocate_command_buffers(&request) }.checked("make a command buffer")?[0]
            }
        };
        let once = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the command buffer is new or complete.
        unsafe { self.device.begin_command_buffer(commands, &once) }.checked("record commands")?;
        self.recording = Some(Batch { commands, kept: Vec::new(), load: Duration::ZERO });
        Ok(commands)
    }

    /// Where to record a dispatch that is estimated to take `time`: in a new batch, if the one that is recording would
    /// pass the limit with it.
    pub(super) fn with_room_for(&mut self, time: Duration) -> Result<vk::CommandBuffer> {
        let load = self.recording.as_ref().map_or(Duration::ZERO, |batch| batch.load);
        if !load.is_zero() && load.saturating_add(time) > self.batch_limit {
            self.submit()?;
        }
        let commands = self.commands()?;
        self.recording.iter_mut().for_each(|batch| batch.load = batch.load.saturating_add(time));
        Ok(commands)
    }

    /// Drops a value once all commands so far have completed.
    pub(super) fn keep(&mut self, value: impl Send + 'static) {
        if let Some(last) = self.recording.as_mut().or(self.pending.back_mut()) {
            last.kept.push(Box::new(value));
        }
    }

    /// Starts the commands so far, unless they are being gathered.
    pub(super) fn start(&mut self) -> Result<()> {
        if self.holds == 0 { self.submit() } else { Ok(()) }
    }

    /// Runs the commands so far, and waits for them.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.submit()?;
        self.retire(self.submitted)
    }

    fn submit(&mut self) -> Result<()> {
        let Some(batch) = self.recording.take() else { return Ok(()) };
        let (commands, signal, count) = ([batch.commands], [self.progress], [self.submitted + 1]);
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&count);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .signal_semaphores(&signal)
            .push_next(&mut timeline);
        // SAFETY: the command buffer is recording, and `&mut self` is the only way to the queue.
        let sent = unsafe {
            (self.device.end_command_buffer(batch.commands))
                .and_then(|()| self.device.queue_submit(self.handle, &[info], vk::Fence::null()))
        };
        if sent.is_ok() {
            self.submitted += 1;
            self.pending.push_back(batch);
        } else {
            // Earlier batches may still use what this one was keeping.
            self.keep(batch.kept);
        }
        sent.checked("submit commands")
    }

    /// Waits until `least` batches have completed, and recycles all that have.
    fn retire(&mut self, least: u64) -> Result<()> {
        let (semaphores, values) = ([self.progress], [least]);
        let wait = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is a timeline, and the batch that signals that value has been submitted.
        let completed = unsafe {
            self.device
                .wait_semaphores(&wait, u64::MAX)
                .and_then(|()| self.device.get_semaphore_counter_value(self.progress))
        };
        let running = self.submitted.saturating_sub(completed.checked("finish its work")?) as usize;
        let done = self.pending.len().saturating_sub(running);
        self.spare.extend(self.pending.drain(..done).map(|batch| batch.commands));
        Ok(())
    }
}
