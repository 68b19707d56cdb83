//! Compiled kernels, and programs of them.

use std::ffi::CString;
use std::io::Cursor;
use std::sync::Arc;

use ash::vk;
use warploom_core::{Result, ensure, error};
use warploom_kernel::emit::{self, ArgumentLayout};
use warploom_kernel::{Kernel, Launch, Target};

use super::Shared;
use super::context::{Checked, Context, lock};
use super::queue::{Queue, Stage};
use crate::{Bindings, Executable, Stream};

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
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module.checked(&action)?)
            .name(&name);
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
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

/// A program's launches, each with its pipeline.
pub(super) struct Dispatches {
    pub shared: &'static Shared,
    pub launches: Vec<(Launch, Arc<Pipeline>)>,
}

impl Executable for Dispatches {
    unsafe fn launch(&mut self, bindings: &Bindings, _: Stream) -> Result<()> {
        let queue = &mut lock(&self.shared.state).queue;
        for (launch, pipeline) in &self.launches {
            let pushed = self.arguments(queue, launch, &pipeline.arguments, bindings)?;
            let (Context { device, layout, max_dispatch, .. }, commands) =
                (pipeline.context, queue.next(Stage::Compute)?);
            let stage = vk::ShaderStageFlags::COMPUTE;
            // SAFETY: the command buffer is recording, the constants fit the layout, and each dispatch is within the
            // device's limit. The caller vouches for the addresses.
            unsafe {
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.handle);
                device.cmd_push_constants(commands, *layout, stage, 0, &pushed);
                for first in (0..launch.blocks).step_by(*max_dispatch as usize) {
                    if first > 0 {
                        device.cmd_push_constants(commands, *layout, stage, 0, &first.to_le_bytes());
                    }
                    device.cmd_dispatch(commands, (launch.blocks - first).min(*max_dispatch), 1, 1);
                }
            }
            queue.keep(Arc::clone(pipeline));
        }
        queue.start()
    }
}

impl Dispatches {
    /// The push constants of a launch's first dispatch. Arguments that do not fit are sent ahead of it.
    fn arguments(
        &self,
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
            let (Shared { context, spilled, .. }, commands) = (self.shared, queue.next(Stage::Transfer)?);
            // SAFETY: the command buffer is recording, and the arguments are whole words that fit the buffer.
            unsafe {
                context.device.cmd_update_buffer(
                    commands,
                    spilled.handle,
                    spilled.offset(spilled.address()),
                    &bytes,
                )
            };
            bytes = spilled.address().to_le_bytes().into();
        }
        Ok([&0_u32.to_le_bytes()[..], &launch.blocks.to_le_bytes(), &bytes].concat())
    }
}
