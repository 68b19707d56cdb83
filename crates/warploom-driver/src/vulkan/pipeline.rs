//! Compiled kernels, and programs of them.

use std::ffi::CString;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use warploom_core::{Result, ensure, error};
use warploom_kernel::emit::{self, ArgumentLayout};
use warploom_kernel::{Hardware, Isa, Kernel, Launch, Target};

use super::Shared;
use super::context::{Checked, Context};
use super::queue::{Queue, Stage};
use crate::{Bindings, Executable, Stream, lock};

/// The most bytes of arguments that a kernel may have: what one command can write to memory.
pub(super) const MOST_ARGUMENT_BYTES: usize = 1 << 16;

/// A compiled kernel. It must outlive its dispatches.
pub(super) struct Pipeline {
    context: &'static Context,
    handle: vk::Pipeline,
    arguments: ArgumentLayout,
}

impl Pipeline {
    pub(super) fn compile(context: &'static Context, kernel: &Kernel, target: &Target) -> Result<Self> {
        let (device, action) = (&context.device, format!("compile {}", kernel.name()));
        let arguments = ArgumentLayout::new(kernel, &context.features);
        let bytes = arguments.bytes();
        ensure!(
            bytes <= MOST_ARGUMENT_BYTES,
            Unsupported,
            "a kernel has {bytes} bytes of arguments; Vulkan takes {MOST_ARGUMENT_BYTES}"
        );
        let words = ash::util::read_spv(&mut Cursor::new(emit::emit(kernel, target)?))
            .map_err(|why| error!(Internal, "could not {action}: {why}"))?;
        let name =
            CString::new(kernel.name()).map_err(|why| error!(Internal, "could not {action}: {why}"))?;
        // SAFETY: the emitter writes valid modules that use only what the device was opened with.
        let module =
            unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None) };
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module.checked(&action)?)
            .name(&name);
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        let has_wider_subgroups = matches!(target.isa, Isa::Spirv(features) if features.wider_subgroups);
        if !has_wider_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        if let Some(lanes) = context.subgroup_size {
            size.required_subgroup_size = lanes;
            stage = stage.push_next(&mut size);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(context.layout);
        // SAFETY: the verifier has held the kernel to the device's limits, and a pipeline outlives its module.
        let created = unsafe {
            let created = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(stage.module, None);
            created
        };
        Ok(Self { context, handle: created.map_err(|(_, code)| code).checked(&action)?[0], arguments })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: the queue keeps a pipeline until its dispatches have completed.
        unsafe { self.context.device.destroy_pipeline(self.handle, None) };
    }
}

/// One launch of a program.
pub(super) struct Step {
    launch: Launch,
    pipeline: Arc<Pipeline>,
    /// How long each block adds to the launch, as estimated from the arguments of its first run.
    block_time: Option<Duration>,
}

impl Step {
    pub(super) fn new(launch: &Launch, pipeline: Arc<Pipeline>) -> Self {
        Self { launch: launch.clone(), pipeline, block_time: None }
    }
}

/// A program, ready to record.
pub(super) struct Dispatches {
    pub shared: &'static Shared,
    pub hardware: Hardware,
    pub steps: Vec<Step>,
}

impl Executable for Dispatches {
    /// A grid goes in several dispatches if the device limits their size, or if one would take too long for a batch.
    unsafe fn launch(&mut self, bindings: &Bindings, _: Stream) -> Result<()> {
        let (Self { shared, hardware, steps }, stage) = (self, vk::ShaderStageFlags::COMPUTE);
        let (Context { device, layout, max_dispatch, .. }, queue) =
            (shared.context, &mut lock(&shared.state).queue);
        for Step { launch, pipeline, block_time } in steps {
            let estimate = || launch.block_time(hardware, |argument| bindings.bits(argument));
            let block_time = *block_time.get_or_insert_with(estimate);
            // Fewer blocks than SMs would end no sooner.
            let in_batch = (queue.batch_limit.div_duration_f64(block_time) as u32).max(hardware.sm_count);
            let in_dispatch = in_batch.min(*max_dispatch);
            let mut pushed = push_constants(shared, queue, launch, &pipeline.arguments, bindings)?;
            queue.next(Stage::Compute)?;
            for first in (0..launch.blocks).step_by(in_dispatch as usize) {
                let blocks = in_dispatch.min(launch.blocks - first);
                let commands = queue.with_room_for(block_time.saturating_mul(blocks))?;
                pushed[..4].copy_from_slice(&first.to_le_bytes());
                // SAFETY: the command buffer is recording, the constants fit the layout, and the dispatch is within the
                // device's limit. The caller vouches for the addresses.
                unsafe {
                    device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.handle);
                    device.cmd_push_constants(commands, *layout, stage, 0, &pushed);
                    device.cmd_dispatch(commands, blocks, 1, 1);
                }
                queue.keep(Arc::clone(pipeline));
            }
        }
        queue.start()
    }
}

/// The push constants of a launch's first dispatch. Arguments that do not fit are sent ahead of it.
fn push_constants(
    shared: &Shared,
    queue: &mut Queue,
    launch: &Launch,
    layout: &ArgumentLayout,
    bindings: &Bindings,
) -> Result<Vec<u8>> {
    let mut bytes = vec![0; layout.bytes()];
    for (argument, range) in launch.arguments.iter().zip(&layout.ranges) {
        bytes[range.clone()].copy_from_slice(&bindings.bits(argument).to_le_bytes()[..range.len()]);
    }
    if layout.is_indirect {
        let (Shared { context, indirect_arguments, .. }, commands) = (shared, queue.next(Stage::Transfer)?);
        // SAFETY: the command buffer is recording, and the arguments are whole words that fit the buffer.
        unsafe {
            context.device.cmd_update_buffer(
                commands,
                indirect_arguments.handle,
                indirect_arguments.offset(indirect_arguments.address()),
                &bytes,
            )
        };
        bytes = indirect_arguments.address().to_le_bytes().into();
    }
    Ok([&0_u32.to_le_bytes()[..], &launch.blocks.to_le_bytes(), &bytes].concat())
}
