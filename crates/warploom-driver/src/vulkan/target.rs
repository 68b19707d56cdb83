//! A physical device as a planner sees it.
//!
//! Limits and matrix shapes are the driver's. Vulkan reports no speeds, so those are typical of the vendor, scaled
//! by the number of SMs where an extension gives it. They only rank plans.

use ash::vk::{self, ComponentTypeKHR as Component, ShaderFloatControlsIndependence as Independence};
use warploom_core::{DType, Result};
use warploom_kernel::{Atom, Capability, Hardware, Isa, SpirvFeatures, Target};

use super::adapter::Bfloat16Features;
use super::facts::{AMD, Facts, INTEL, NVIDIA};

pub(super) const NAME: &str = "vulkan";

/// The most push constants that are used: what Vulkan 1.4 promises.
const MOST_PUSH_BYTES: u32 = 256;

pub(super) fn describe(facts: &Facts) -> Result<Target> {
    let typical = Target::named(NAME)?.hardware;
    let (estimate, half_rate) = estimate(facts, typical);
    let (limits, warp_size) = (&facts.properties.limits, warp_size(facts));
    let subgroups =
        if facts.can_size_subgroups() { facts.v13.max_compute_workgroup_subgroups } else { u32::MAX };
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
        has_watchdog: !facts.is_discrete(),
        ..estimate
    };
    Ok(Target {
        name: NAME.into(),
        isa: Isa::Spirv(spirv_features(facts)),
        hardware,
        capabilities: capabilities(facts).collect(),
        atoms: atoms(facts, warp_size, half_rate).collect(),
    })
}

/// The narrowest subgroups leave each lane the most registers. Below 8 lanes they would idle the vector units.
fn warp_size(facts: &Facts) -> u32 {
    if facts.can_size_subgroups() {
        facts.v13.min_subgroup_size.max(8).min(facts.v13.max_subgroup_size)
    } else if facts.has_varying_subgroups() {
        // Whatever size the driver takes then holds whole warps.
        facts.v13.min_subgroup_size
    } else {
        facts.v11.subgroup_size
    }
}

pub(super) fn spirv_features(facts: &Facts) -> SpirvFeatures {
    let (shared, floats) = (&facts.features.shared, &facts.v12);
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
        wider_subgroups: facts.has_varying_subgroups(),
        subnormals: tied(subnormals, floats.denorm_behavior_independence),
        push_bytes: facts.properties.limits.max_push_constants_size.min(MOST_PUSH_BYTES),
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

fn capabilities(facts: &Facts) -> impl Iterator<Item = Capability> {
    let shuffles = facts.v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE);
    [
        (Capability::F64, facts.has_ieee_f64()),
        (Capability::F16Conversions, facts.has_ieee_f16()),
        (Capability::Dot4, true),
        (Capability::Shuffles, shuffles),
    ]
    .into_iter()
    .filter_map(|(capability, has)| has.then_some(capability))
}

/// The largest matrix of each type. f32 operands are left out, as a driver may round them.
fn atoms(facts: &Facts, warp_size: u32, half_rate: u32) -> impl Iterator<Item = Atom> {
    let (matrices, features) = (&facts.matrices, &facts.features);
    let bfloat16 = Component::from_raw(Bfloat16Features::ENUMERANT);
    let types = [
        (DType::F16, [Component::FLOAT16, Component::FLOAT32], facts.has_ieee_f16().into()),
        (DType::BF16, [bfloat16, Component::FLOAT32], features.bfloat16.matrices),
        (DType::I8, [Component::SINT8, Component::SINT32], features.v12.shader_int8),
        (DType::U8, [Component::UINT8, Component::UINT32], features.v12.shader_int8),
    ];
    types
        .into_iter()
        .filter(|&(.., enabled)| enabled == vk::TRUE && !facts.has_varying_subgroups())
        .filter_map(move |(input, components, _)| {
            let shapes = matrices.iter().filter(|row| row.1 == components).map(|row| row.0);
            let shape = shapes.max_by_key(|shape| shape.iter().product::<u32>())?;
            Some(Atom::cooperative(input, shape, warp_size, 2 * half_rate / input.bytes()))
        })
}

/// The figures that no limit gives, and an SM's multiply-adds of f16 matrices in one cycle.
fn estimate(facts: &Facts, typical: Hardware) -> (Hardware, u32) {
    let with_sms = |sm_count: u32, bandwidth_per_sm: u32| {
        let sm_count = sm_count.max(1);
        Hardware {
            sm_count,
            bandwidth: sm_count * bandwidth_per_sm,
            l2_bytes: sm_count * (384 << 10),
            ..typical
        }
    };
    if let Some(nvidia) = facts.nvidia {
        let (sm_count, threads_per_sm) = (nvidia.shader_sm_count, 32 * nvidia.shader_warps_per_sm);
        // Among GPUs with matrix units, only those for data centres hold 64 warps on an SM.
        if threads_per_sm < 2048 || facts.matrices.is_empty() {
            return (Hardware { threads_per_sm, ..with_sms(sm_count, 9) }, 256);
        }
        let card = with_sms(sm_count, 24);
        return (
            Hardware { threads_per_sm, shared_per_sm: 164 << 10, megahertz: 1750, f64_rate: 32, ..card },
            1280,
        );
    }
    let small = |hardware| Hardware { threads_per_sm: 1024, shared_per_sm: 64 << 10, ..hardware };
    if let Some(amd) = facts.amd {
        return (Hardware { f32_rate: 64, ..small(with_sms(amd.active_compute_unit_count, 10)) }, 256);
    }
    if facts.is_software() {
        // It builds each matrix instruction from hundreds of shuffles and gathers, which are slow to run, and can take
        // minutes to compile.
        let cores = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        return (small(with_sms(cores, 8)), typical.f32_rate / 16);
    }
    let hardware = small(if facts.is_discrete() { with_sms(32, 14) } else { with_sms(8, 10) });
    // Intel's and Apple's threads have 128 registers, of which Mesa's compilers take many for addresses and for loads
    // that they move ahead. Other makers' GPUs are taken to be like Apple's.
    let spill_free_registers = match facts.properties.vendor_id {
        NVIDIA | AMD => None,
        INTEL => Some(40),
        _ => Some(72),
    };
    (Hardware { spill_free_registers, ..hardware }, 512)
}
