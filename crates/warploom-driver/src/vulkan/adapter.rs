//! The loader, and what each physical device offers.

use std::ffi::{CStr, CString, c_void};
use std::sync::OnceLock;

use ash::vk;
use warploom_core::{Result, ensure, error};

use super::context::Checked;
use super::facts::{self, Facts};

/// The process's connection to the drivers.
pub(super) struct Loader {
    pub entry: ash::Entry,
    pub instance: ash::Instance,
}

impl Loader {
    pub(super) fn get() -> Result<&'static Self> {
        static LOADER: OnceLock<Result<Loader>> = OnceLock::new();
        LOADER.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the library is the system's Vulkan loader, and it is never unloaded while in use.
        let entry = unsafe { ash::Entry::load() }
            .map_err(|why| error!(Device, "no Vulkan loader was found: {why}"))?;
        // SAFETY: the call takes no handles.
        let offered =
            unsafe { entry.enumerate_instance_extension_properties(None) }.checked("list extensions")?;
        // The loader hides layered drivers, such as the one for macOS, from those who do not ask.
        let layered = ash::khr::portability_enumeration::NAME;
        let application =
            vk::ApplicationInfo::default().engine_name(c"Warploom").api_version(vk::API_VERSION_1_3);
        let (mut info, names) =
            (vk::InstanceCreateInfo::default().application_info(&application), [layered.as_ptr()]);
        if offered.iter().any(|extension| extension.extension_name_as_c_str() == Ok(layered)) {
            info = info
                .enabled_extension_names(&names)
                .flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        // SAFETY: `info` borrows all that it points to.
        let instance = unsafe { entry.create_instance(&info, None) }.checked("start a driver")?;
        Ok(Self { entry, instance })
    }

    /// Every physical device, or why it cannot run kernels.
    pub(super) fn adapters(&'static self) -> Result<Vec<Result<Adapter>>> {
        // SAFETY: the instance is live.
        let handles = unsafe { self.instance.enumerate_physical_devices() }.checked("list devices")?;
        Ok(handles.into_iter().map(|handle| Adapter::query(self, handle)).collect())
    }
}

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`, which is newer than `ash`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Bfloat16Features {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    scalars: vk::Bool32,
    dot_products: vk::Bool32,
    pub matrices: vk::Bool32,
}

impl Bfloat16Features {
    const NAME: &CStr = c"VK_KHR_shader_bfloat16";
    /// The extension's first enumerant, which is both its structure's type and its component type.
    pub(super) const ENUMERANT: i32 = 1_000_141_000;
}

impl Default for Bfloat16Features {
    fn default() -> Self {
        let s_type = vk::StructureType::from_raw(Self::ENUMERANT);
        Self { s_type, p_next: std::ptr::null_mut(), scalars: 0, dot_products: 0, matrices: 0 }
    }
}

// SAFETY: the structure has the specification's layout, and that lets it extend this one.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Bfloat16Features {}

/// The features that modules may use. None of the structures is linked to another.
#[derive(Clone, Copy, Default)]
pub(super) struct Features {
    pub core: vk::PhysicalDeviceFeatures,
    pub v11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub v12: vk::PhysicalDeviceVulkan12Features<'static>,
    pub v13: vk::PhysicalDeviceVulkan13Features<'static>,
    pub shared: vk::PhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR<'static>,
    pub matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    pub bfloat16: Bfloat16Features,
}

impl Features {
    const SHARED: &CStr = ash::khr::workgroup_memory_explicit_layout::NAME;
    const MATRICES: &CStr = ash::khr::cooperative_matrix::NAME;
    /// The extensions that are enabled wherever they are offered.
    const EXTENSIONS: [&CStr; 4] =
        [Self::SHARED, Self::MATRICES, Bfloat16Features::NAME, ash::khr::portability_subset::NAME];

    /// Passes the structures that the device knows as one chain, and gives them back unlinked.
    fn linked<T>(
        mut self,
        extensions: &[CString],
        use_chain: impl FnOnce(&mut vk::PhysicalDeviceFeatures2) -> T,
    ) -> (Self, T) {
        let has = |name: &CStr| extensions.iter().any(|offered| **offered == *name);
        let mut chain = vk::PhysicalDeviceFeatures2::default().features(self.core);
        chain = chain.push_next(&mut self.v11).push_next(&mut self.v12).push_next(&mut self.v13);
        if has(Self::SHARED) {
            chain = chain.push_next(&mut self.shared);
        }
        if has(Self::MATRICES) {
            chain = chain.push_next(&mut self.matrices);
        }
        if has(Bfloat16Features::NAME) {
            chain = chain.push_next(&mut self.bfloat16);
        }
        let result = use_chain(&mut chain);
        self.core = chain.features;
        let Self { v11, v12, v13, shared, matrices, bfloat16, .. } = &mut self;
        [v11.p_next, v12.p_next, v13.p_next, shared.p_next, matrices.p_next, bfloat16.p_next] =
            [std::ptr::null_mut(); 6];
        (self, result)
    }
}

/// A physical device that can run kernels.
pub(super) struct Adapter {
    pub loader: &'static Loader,
    pub handle: vk::PhysicalDevice,
    pub facts: Facts,
    extensions: Vec<CString>,
    /// A family of queues that computes, and does not draw if there is such a one; and the bits of its timestamps.
    pub family: u32,
    pub timestamp_bits: u32,
}

impl Adapter {
    fn query(loader: &'static Loader, handle: vk::PhysicalDevice) -> Result<Self> {
        let instance = &loader.instance;
        // SAFETY: the handle is this instance's.
        let (properties, offered, families) = unsafe {
            (
                instance.get_physical_device_properties(handle),
                instance.enumerate_device_extension_properties(handle).checked("list extensions")?,
                instance.get_physical_device_queue_family_properties(handle),
            )
        };
        let model = facts::model(&properties);
        let (major, minor) =
            (vk::api_version_major(properties.api_version), vk::api_version_minor(properties.api_version));
        ensure!(
            (major, minor) >= (1, 3),
            Device,
            "{model} has Vulkan {major}.{minor}, not 1.3; update its driver"
        );
        // Beside graphics, an NVIDIA SM has only 48 KiB of shared memory for all of its blocks.
        let (family, queues) = (0..)
            .zip(families)
            .filter(|(_, queues)| {
                queues.queue_flags.contains(vk::QueueFlags::COMPUTE) && queues.timestamp_valid_bits > 0
            })
            .min_by_key(|(_, queues)| queues.queue_flags.contains(vk::QueueFlags::GRAPHICS))
            .ok_or_else(|| error!(Device, "{model} has no compute queue with timestamps"))?;
        let extensions: Vec<_> = offered
            .iter()
            .filter_map(|extension| Some(extension.extension_name_as_c_str().ok()?.into()))
            .collect();
        // SAFETY: the chain has only structures that the device knows.
        let query = |chain: &mut vk::PhysicalDeviceFeatures2| unsafe {
            instance.get_physical_device_features2(handle, chain)
        };
        let features = Features::default().linked(&extensions, query).0;
        let facts = Facts { properties, features, ..Facts::default() };
        let mut adapter =
            Self { loader, handle, facts, extensions, family, timestamp_bits: queues.timestamp_valid_bits };
        adapter.facts = Facts {
            v11: adapter.extra(),
            v12: adapter.extra(),
            v13: adapter.extra(),
            matrices: adapter.matrices(),
            nvidia: adapter.extension(ash::nv::shader_sm_builtins::NAME),
            amd: adapter.extension(ash::amd::shader_core_properties2::NAME),
            properties,
            features,
        };
        let missing = adapter.facts.missing();
        ensure!(missing.is_empty(), Device, "{model} lacks {}", missing.join(", "));
        Ok(adapter)
    }

    /// The properties of an extension, if the device has it.
    fn extension<T: Default + vk::ExtendsPhysicalDeviceProperties2>(&self, name: &CStr) -> Option<T> {
        self.extensions.iter().any(|offered| **offered == *name).then(|| self.extra())
    }

    fn extra<T: Default + vk::ExtendsPhysicalDeviceProperties2>(&self) -> T {
        let mut extra = T::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut extra);
        // SAFETY: the handle is this instance's, and callers ask only for what the device knows.
        unsafe { self.loader.instance.get_physical_device_properties2(self.handle, &mut chain) };
        extra
    }

    /// The size of the largest heap on the device.
    pub(super) fn memory_bytes(&self) -> u64 {
        // SAFETY: the handle is this instance's.
        let memory = unsafe { self.loader.instance.get_physical_device_memory_properties(self.handle) };
        let local = memory
            .memory_heaps_as_slice()
            .iter()
            .filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        local.map(|heap| heap.size).max().unwrap_or(0)
    }

    fn matrices(&self) -> Vec<([u32; 3], [vk::ComponentTypeKHR; 2])> {
        if self.facts.features.matrices.cooperative_matrix == vk::FALSE {
            return Vec::new();
        }
        let functions =
            ash::khr::cooperative_matrix::Instance::new(&self.loader.entry, &self.loader.instance);
        // SAFETY: the device has the extension.
        let found = unsafe { functions.get_physical_device_cooperative_matrix_properties(self.handle) };
        (found.iter().flatten())
            .filter(|row| row.scope == vk::ScopeKHR::SUBGROUP && row.saturating_accumulation == vk::FALSE)
            .filter(|row| row.a_type == row.b_type && row.c_type == row.result_type)
            .map(|row| ([row.m_size, row.n_size, row.k_size], [row.a_type, row.c_type]))
            .collect()
    }

    /// Makes a logical device with one queue.
    pub(super) fn open(&self) -> Result<ash::Device> {
        // Only what modules use is enabled: other features, robust accesses above all, can slow them down.
        let mut features = Features {
            shared: self.facts.features.shared,
            bfloat16: self.facts.features.bfloat16,
            ..Features::default()
        };
        features.core = features.core.shader_int64(true);
        features.v11 = features.v11.storage_buffer16_bit_access(true);
        features.v12 =
            features.v12.buffer_device_address(true).vulkan_memory_model(true).timeline_semaphore(true);
        features.v12 = features.v12.storage_buffer8_bit_access(true);
        features.v13 = features.v13.subgroup_size_control(true).compute_full_subgroups(true);
        features.v13 = features.v13.shader_integer_dot_product(true).maintenance4(true);
        features.core.shader_float64 = self.facts.features.core.shader_float64;
        features.core.shader_int16 = self.facts.features.core.shader_int16;
        features.v12.shader_float16 = self.facts.features.v12.shader_float16;
        features.v12.shader_int8 = self.facts.features.v12.shader_int8;
        features.matrices.cooperative_matrix = self.facts.features.matrices.cooperative_matrix;

        let wanted = self.extensions.iter().filter(|name| Features::EXTENSIONS.contains(&name.as_c_str()));
        let names: Vec<_> = wanted.map(|name| name.as_ptr()).collect();
        let queues =
            [vk::DeviceQueueCreateInfo::default().queue_family_index(self.family).queue_priorities(&[1.0])];
        let create = |chain: &mut vk::PhysicalDeviceFeatures2| {
            let info =
                vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&names);
            // SAFETY: `info` borrows all that it points to, and asks only for what the device offers.
            unsafe { self.loader.instance.create_device(self.handle, &info.push_next(chain), None) }
        };
        features.linked(&self.extensions, create).1.checked("open the device")
    }
}
