//! Devices that we lack, as their drivers describe them.

use warploom_kernel::emit;

use super::*;
use crate::vulkan::facts::{AMD, APPLE, Facts, INTEL, NVIDIA};

/// A GPU of `vendor` with what kernels need and no more, whose subgroups may have `lanes` lanes.
fn plain(vendor: u32, [least, most]: [u32; 2]) -> Facts {
    let mut facts = Facts::default();
    let (limits, features) = (&mut facts.properties.limits, &mut facts.features);
    (limits.max_compute_work_group_invocations, limits.max_compute_work_group_size) = (1024, [1024; 3]);
    (limits.max_compute_shared_memory_size, limits.max_push_constants_size) = (32 << 10, 128);
    features.core.shader_int64 = vk::TRUE;
    (features.v11.storage_buffer16_bit_access, features.v12.storage_buffer8_bit_access) =
        (vk::TRUE, vk::TRUE);
    facts.v12.shader_rounding_mode_rte_float32 = vk::TRUE;
    facts.v12.shader_signed_zero_inf_nan_preserve_float32 = vk::TRUE;
    (facts.properties.vendor_id, facts.v11.subgroup_size) = (vendor, most);
    (facts.v13.min_subgroup_size, facts.v13.max_subgroup_size) = (least, most);
    facts
}

#[test]
fn a_gpu_without_f16_is_usable_and_its_modules_never_mention_f16() {
    for facts in [plain(NVIDIA, [32; 2]), plain(AMD, [64; 2])] {
        let target = target::describe(&facts).unwrap();
        assert!(facts.missing().is_empty() && !target.has(Capability::F16Conversions));
        let k = Builder::new("halves", &target, 64);
        for dtype in [DType::F16, DType::E4M3, DType::E5M2] {
            k.store(
                Space::Global,
                DType::F16,
                k.tensor(1),
                k.load(Space::Global, dtype, k.tensor(0), true),
                true,
            );
        }
        let module = words(&emit::emit(&k.finish(1).unwrap().kernel, &target).unwrap());
        // `OpCapability Float16`, and any `OpExecutionMode` of four words for a width of 16.
        assert!(!module.windows(2).any(|words| words == [2 << 16 | 17, 9]));
        assert!(!module.windows(4).any(|words| words[0] == 4 << 16 | 16 && words[3] == 16));
    }
}

#[test]
fn under_moltenvk_only_apple_s_gpus_are_trusted_to_keep_their_subgroup_size() {
    let macs = [(INTEL, [8, 32], (8, true)), (AMD, [32, 64], (32, true)), (APPLE, [4, 32], (32, false))];
    for (vendor, lanes, want) in macs {
        let mut facts = plain(vendor, lanes);
        facts.v12.driver_id = vk::DriverId::MOLTENVK;
        let target = target::describe(&facts).unwrap();
        assert_eq!((target.hardware.warp_size, target::spirv_features(&facts).wider_subgroups), want);
    }
}

#[test]
fn a_gpu_under_mesa_s_driver_for_nvidia_is_not_said_to_have_been_tested() {
    for (driver, want) in [(vk::DriverId::NVIDIA_PROPRIETARY, true), (vk::DriverId::MESA_NVK, false)] {
        let mut facts = plain(NVIDIA, [32; 2]);
        facts.v12.driver_id = driver;
        assert_eq!(facts.has_run_on_hardware(), want);
    }
}
