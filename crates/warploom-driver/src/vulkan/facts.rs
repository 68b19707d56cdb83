//! What a driver reports of a physical device, as data.

use ash::vk;

use super::adapter::Features;

/// PCI's numbers for the makers of GPUs.
pub(super) const NVIDIA: u32 = 0x10DE;
pub(super) const AMD: u32 = 0x1002;
pub(super) const INTEL: u32 = 0x8086;
pub(super) const APPLE: u32 = 0x106B;

#[derive(Clone, Default)]
pub(super) struct Facts {
    pub properties: vk::PhysicalDeviceProperties,
    pub v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    pub v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    pub v13: vk::PhysicalDeviceVulkan13Properties<'static>,
    pub features: Features,
    /// The cooperative matrices that a subgroup multiplies without saturating: the shape, the type of A and B, and
    /// that of the accumulators.
    pub matrices: Vec<([u32; 3], [vk::ComponentTypeKHR; 2])>,
    /// The counts of SMs and compute units that two makers' extensions give.
    pub nvidia: Option<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>>,
    pub amd: Option<vk::PhysicalDeviceShaderCoreProperties2AMD<'static>>,
}

impl Facts {
    pub(super) fn model(&self) -> String {
        model(&self.properties)
    }

    pub(super) fn is_discrete(&self) -> bool {
        self.properties.device_type == vk::PhysicalDeviceType::DISCRETE_GPU
    }

    /// Only NVIDIA's own driver has been tried, and not Mesa's for the same GPUs.
    pub(super) fn has_run_on_hardware(&self) -> bool {
        self.v12.driver_id == vk::DriverId::NVIDIA_PROPRIETARY
    }

    pub(super) fn is_software(&self) -> bool {
        self.properties.device_type == vk::PhysicalDeviceType::CPU
    }

    /// What modules need beyond that which Vulkan 1.3 promises, and the device lacks.
    pub(super) fn missing(&self) -> Vec<&'static str> {
        let (Features { core, v11, v12, .. }, floats) = (&self.features, &self.v12);
        let needs = [
            ("shaderInt64", core.shader_int64),
            ("storageBuffer8BitAccess", v12.storage_buffer8_bit_access),
            ("storageBuffer16BitAccess", v11.storage_buffer16_bit_access),
            ("shaderRoundingModeRTEFloat32", floats.shader_rounding_mode_rte_float32),
            ("shaderSignedZeroInfNanPreserveFloat32", floats.shader_signed_zero_inf_nan_preserve_float32),
        ];
        needs.into_iter().filter(|&(_, has)| has == vk::FALSE).map(|(name, _)| name).collect()
    }

    /// Whether it has f16, rounds that to nearest even, and keeps its NaN and infinity.
    pub(super) fn has_ieee_f16(&self) -> bool {
        let floats = &self.v12;
        self.features.v12.shader_float16
            & floats.shader_rounding_mode_rte_float16
            & floats.shader_signed_zero_inf_nan_preserve_float16
            == vk::TRUE
    }

    /// Whether it has f64, rounds that to nearest even, and keeps its NaN and infinity.
    pub(super) fn has_ieee_f64(&self) -> bool {
        let floats = &self.v12;
        self.features.core.shader_float64
            & floats.shader_rounding_mode_rte_float64
            & floats.shader_signed_zero_inf_nan_preserve_float64
            == vk::TRUE
    }

    /// Whether a pipeline can choose the size of its subgroups.
    pub(super) fn can_size_subgroups(&self) -> bool {
        self.v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
    }

    /// Whether subgroups may have another size than `subgroupSize`, against Vulkan's promise. Metal chooses a size for
    /// each kernel, which MoltenVK cannot override, and which is always 32 only on Apple's own GPUs.
    pub(super) fn has_varying_subgroups(&self) -> bool {
        self.v12.driver_id == vk::DriverId::MOLTENVK
            && self.properties.vendor_id != APPLE
            && !self.can_size_subgroups()
    }
}

pub(super) fn model(properties: &vk::PhysicalDeviceProperties) -> String {
    properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into()
}
