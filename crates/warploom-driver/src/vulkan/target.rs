//! A physical device as a planner sees it.
//!
//! Limits and matrix shapes are the driver's. Vulkan reports no speeds, so those are typical of the vendor, scaled
//! by the number of SMs where an extension gives it. They only rank plans.

use ash::vk::{self, ComponentTypeKHR as Component, ShaderFloatControlsIndependence as Independence};
use warploom_core::{DType, Result};
use warploom_kernel::{Atom, Capability, Hardware, Isa, SpirvFeatures, Target};

use super::adapter::{Adapter, Bfloat16Features};

pub(super) const NAME: &str = "vulkan";
pub(super) const NVIDIA: u32 = 0x10DE;
const INTEL: u32 = 0x8086;

/// The most push constants that are used: what Vulkan 1.4 promises.
const MOST_PUSH_BYTES: u32 = 256;

pub(super) fn describe(adapter: &Adapter) -> Result<Target> {
    let typical = Target::named(NAME)?.hardware;
    let (estimate, half_rate) = estimate(adapter, typical);
    let (limits, warp_size) = (&adapter.properties.limits, warp_size(adapter));
    let subgroups =
        if adapter.can_size_subgroups() { adapter.v13.max_compute_workgroup_subgroups } else { u32::MAX };
    let max_threads = (limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]))
        .min(subgroups.saturating_mul(warp_size));
    // Arrays of every width must fit.
    let shared_per_block = limits.max_compute_shared_memory_size / 16 * 16;
    let hardware = Hardware {
        warp_size,
        max_threads,
        shared_per_block,
        threads_per_sm: estimate.threads_per_sm.max(max_threads),
        shared_per_sm: estimate.shared_per_sm.max(shared_per_block),
        ..estimate
    };
    Ok(Target {
        name: NAME.into(),
        isa: Isa::Spirv(spirv_features(adapter)),
        hardware,
        capabilities: capabilities(adapter).collect(),
        atoms: atoms(adapter, warp_size, half_rate).collect(),
    })
}

/// The narrowest subgroups leave each lane the most registers. Below 8 lanes they would idle the vector units.
fn warp_size(adapter: &Adapter) -> u32 {
    if adapter.can_size_subgroups() {
        adapter.v13.min_subgroup_size.max(8).min(adapter.v13.max_subgroup_size)
    } else {
        adapter.v11.subgroup_size
    }
}

pub(super) fn spirv_features(adapter: &Adapter) -> SpirvFeatures {
    let (shared, floats) = (&adapter.features.shared, &adapter.v12);
    let aliased = shared.workgroup_memory_explicit_layout
        & shared.workgroup_memory_explicit_layout8_bit_access
        & shared.workgroup_memory_explicit_layout16_bit_access;
    let subnormals = [
        floats.shader_denorm_preserve_float16,
        floats.shader_denorm_preserve_float32,
        floats.shader_denorm_preserve_float64,
    ]
    .map(|kept| kept == vk::TRUE);
    SpirvFeatures {
        aliased_shared: aliased == vk::TRUE,
        wider_subgroups: false,
        subnormals: tied(subnormals, floats.denorm_behavior_independence),
        push_bytes: adapter.properties.limits.max_push_constants_size.min(MOST_PUSH_BYTES),
    }
}

/// For which of f16, f32 and f64 a mode can be asked, where a device wants some widths to have the same one.
fn tied([half, single, double]: [bool; 3], independence: Independence) -> [bool; 3] {
    match independence {
        Independence::ALL => [half, single, double],
        Independence::TYPE_32_ONLY => [half && double, single, half && double],
        _ => [half && single && double; 3],
    }
}

fn capabilities(adapter: &Adapter) -> impl Iterator<Item = Capability> {
    let doubles = adapter.features.core.shader_float64
        & adapter.v12.shader_rounding_mode_rte_float64
        & adapter.v12.shader_signed_zero_inf_nan_preserve_float64;
    let shuffles = adapter.v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE);
    [
        (Capability::F64, doubles == vk::TRUE),
        (Capability::F16Conversions, true),
        (Capability::Dot4, true),
        (Capability::Shuffles, shuffles),
    ]
    .into_iter()
    .filter_map(|(capability, has)| has.then_some(capability))
}

/// The largest matrix of each type. f32 operands are left out, as a driver may round them.
fn atoms(adapter: &Adapter, warp_size: u32, half_rate: u32) -> impl Iterator<Item = Atom> {
    let (matrices, features) = (adapter.matrices(), &adapter.features);
    let bfloat16 = Component::from_raw(Bfloat16Features::ENUMERANT);
    let types = [
        (DType::F16, [Component::FLOAT16, Component::FLOAT32], vk::TRUE),
        (DType::BF16, [bfloat16, Component::FLOAT32], features.bfloat16.matrices),
        (DType::I8, [Component::SINT8, Component::SINT32], features.v12.shader_int8),
        (DType::U8, [Component::UINT8, Component::UINT32], features.v12.shader_int8),
    ];
    types.into_iter().filter(|&(.., enabled)| enabled == vk::TRUE).filter_map(
        move |(input, components, _)| {
            let shapes = matrices.iter().filter(|row| row.1 == components).map(|row| row.0);
            let shape = shapes.max_by_key(|shape| shape.iter().product::<u32>())?;
            Some(Atom::cooperative(input, shape, warp_size, 2 * half_rate / input.bytes()))
        },
    )
}

/// The figures that no limit gives, and an SM's multiply-adds of f16 matrices in one cycle.
fn estimate(adapter: &Adapter, typical: Hardware) -> (Hardware, u32) {
    let with_sms = |sm_count: u32, bandwidth_per_sm: u32| {
        let sm_count = sm_count.max(1);
        Hardware {
            sm_count,
            bandwidth: sm_count * bandwidth_per_sm,
            l2_bytes: sm_count * (384 << 10),
            ..typical
        }
    };
    if let Some(nvidia) = adapter.extension(ash::nv::shader_sm_builtins::NAME) {
        let vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV {
            shader_sm_count: sm_count,
            shader_warps_per_sm: warps,
            ..
        } = nvidia;
        let threads_per_sm = 32 * warps;
        // Among GPUs with matrix units, only those for data centres hold 64 warps on an SM.
        return if warps >= 64 {
            let card = with_sms(sm_count, 24);
            (
                Hardware { threads_per_sm, shared_per_sm: 164 << 10, megahertz: 1750, f64_rate: 32, ..card },
                1280,
            )
        } else {
            (Hardware { threads_per_sm, ..with_sms(sm_count, 9) }, 256)
        };
    }
    if let Some(amd) = adapter.extension(ash::amd::shader_core_properties2::NAME) {
        let vk::PhysicalDeviceShaderCoreProperties2AMD { active_compute_unit_count: sm_count, .. } = amd;
        return (
            Hardware {
                threads_per_sm: 1024,
                shared_per_sm: 64 << 10,
                f32_rate: 64,
                ..with_sms(sm_count, 10)
            },
            256,
        );
    }
    let small = match adapter.properties.device_type {
        vk::PhysicalDeviceType::DISCRETE_GPU => with_sms(32, 14),
        vk::PhysicalDeviceType::CPU => {
            with_sms(std::thread::available_parallelism().map_or(1, |n| n.get() as u32), 8)
        }
        _ => with_sms(8, 10),
    };
    let registers_per_thread =
        if adapter.properties.vendor_id == INTEL { 128 } else { typical.registers_per_thread };
    (Hardware { threads_per_sm: 1024, shared_per_sm: 64 << 10, registers_per_thread, ..small }, 512)
}
