//! A logical device, and its failures as typed errors.

use std::sync::Mutex;

use ash::prelude::VkResult;
use ash::vk;
use gpu_allocator::AllocationSizes;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use warploom_core::{Error, Result, error};
use warploom_kernel::SpirvFeatures;

use super::adapter::Adapter;
use super::target;

/// What every object of a device needs. It is never destroyed.
pub(super) struct Context {
    pub device: ash::Device,
    pub allocator: Mutex<Allocator>,
    /// The one layout of all pipelines: push constants, and no descriptors.
    pub layout: vk::PipelineLayout,
    pub features: SpirvFeatures,
    /// The size that pipelines ask of their subgroups, if they can.
    pub subgroup_size: Option<u32>,
    /// The most blocks in one dispatch.
    pub max_dispatch: u32,
    /// The most bytes in one buffer.
    pub max_buffer: u64,
}

impl Context {
    /// The sizes of the blocks of device and host memory from which small buffers are cut.
    const BLOCK_BYTES: [u64; 2] = [64 << 20, 32 << 20];

    pub(super) fn open(adapter: &Adapter, warp_size: u32) -> Result<&'static Self> {
        let facts = &adapter.facts;
        let (device, features) = (adapter.open()?, target::spirv_features(facts));
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: adapter.loader.instance.clone(),
            device: device.clone(),
            physical_device: adapter.handle,
            debug_settings: Default::default(),
            buffer_device_address: true,
            allocation_sizes: AllocationSizes::new(Self::BLOCK_BYTES[0], Self::BLOCK_BYTES[1]),
        })
        .map_err(|why| error!(Device, "Vulkan could not prepare the device's memory: {why}"))?;
        let range = vk::PushConstantRange {
            stage_flags: vk::ShaderStageFlags::COMPUTE,
            offset: 0,
            size: features.push_bytes,
        };
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(std::slice::from_ref(&range));
        // SAFETY: the range is within the device's limit.
        let layout =
            unsafe { device.create_pipeline_layout(&info, None) }.checked("make a pipeline layout")?;
        Ok(Box::leak(Box::new(Self {
            device,
            allocator: Mutex::new(allocator),
            layout,
            features,
            subgroup_size: facts.can_size_subgroups().then_some(warp_size),
            max_dispatch: facts.properties.limits.max_compute_work_group_count[0],
            max_buffer: facts.v11.max_memory_allocation_size.min(facts.v13.max_buffer_size),
        })))
    }
}

/// The result of a Vulkan call.
pub(super) trait Checked<T> {
    /// Turns a failure to do `action` into an error of the right kind.
    fn checked(self, action: &str) -> Result<T>;
}

impl<T> Checked<T> for VkResult<T> {
    fn checked(self, action: &str) -> Result<T> {
        self.map_err(|code| failure(code, action))
    }
}

fn failure(code: vk::Result, action: &str) -> Error {
    match code {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
            error!(OutOfMemory, "the Vulkan device has too little memory to {action}")
        }
        vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            error!(OutOfMemory, "the host has too little memory for Vulkan to {action}")
        }
        vk::Result::ERROR_DEVICE_LOST => {
            error!(
                Device,
                "the Vulkan device was lost, and could not {action}; only a new process can use it again"
            )
        }
        vk::Result::ERROR_INCOMPATIBLE_DRIVER => error!(Device, "no Vulkan driver is installed"),
        _ => error!(Device, "Vulkan could not {action}: {code:?}"),
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::ErrorKind;

    use super::*;

    #[test]
    fn running_out_of_memory_and_losing_the_device_are_told_apart() {
        let error = |code| VkResult::<()>::Err(code).checked("wait").unwrap_err();
        assert_eq!(error(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY).kind(), ErrorKind::OutOfMemory);
        assert_eq!(error(vk::Result::ERROR_OUT_OF_HOST_MEMORY).kind(), ErrorKind::OutOfMemory);
        let lost = error(vk::Result::ERROR_DEVICE_LOST);
        assert!(lost.kind() == ErrorKind::Device && lost.to_string().contains("lost"), "{lost}");
    }
}
