//! What the driver says of a device before it is opened.

use std::ffi::c_int;

use warploom_core::{Result, ensure};
use warploom_kernel::{Capability, Target};

use super::driver::{Attribute, Driver};
use crate::Description;
use crate::library::{call, text};

/// The first release with `st.async`, by which the blocks of a cluster exchange their accumulators.
const CUDA_12_1: c_int = 12_010;

#[derive(Clone, Copy)]
pub(super) struct Device {
    pub driver: &'static Driver,
    pub handle: c_int,
}

/// The target whose code runs on that compute capability. The driver compiles PTX for any later architecture,
/// except that `sm_90a` is for 9.0 alone.
fn nearest_target(major: u32, minor: u32) -> Option<&'static str> {
    Some(match (major, minor) {
        (12.., _) => "sm_120",
        (10.., _) => "sm_100",
        (9, 0) => "sm_90a",
        (9, _) | (8, 9..) => "sm_89",
        (8, 6..) => "sm_86",
        (8, _) => "sm_80",
        (7, 5..) => "sm_75",
        _ => return None,
    })
}

impl Device {
    pub(super) fn all(driver: &'static Driver) -> Result<Vec<Self>> {
        let (mut count, mut handle) = (0, 0);
        // SAFETY: it writes one integer.
        unsafe { call!(driver, cuDeviceGetCount(&mut count))? };
        let device = |ordinal| {
            // SAFETY: it writes one integer.
            unsafe { call!(driver, cuDeviceGet(&mut handle, ordinal)) }.map(|()| Self { driver, handle })
        };
        (0..count).map(device).collect()
    }

    /// The device's `attribute`, or zero if the driver does not say.
    fn attribute(self, attribute: Attribute) -> u32 {
        let mut value = 0;
        // SAFETY: it writes one integer, or nothing.
        unsafe { (self.driver.cuDeviceGetAttribute)(&mut value, attribute, self.handle) };
        value.try_into().unwrap_or(0)
    }

    /// Whether the driver can allocate in a stream's order.
    pub(super) fn has_pools(self) -> bool {
        self.attribute(Attribute::HasPools) != 0
    }

    fn compute_capability(self) -> (u32, u32) {
        (self.attribute(Attribute::Major), self.attribute(Attribute::Minor))
    }

    pub(super) fn describe(self) -> Result<Description> {
        let (mut name, mut bytes) = ([0_u8; 256], 0);
        // SAFETY: each writes within the room that it is given.
        unsafe {
            call!(self.driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle))?;
            call!(self.driver, cuDeviceTotalMem_v2(&mut bytes, self.handle))?;
        }
        let (major, minor) = self.compute_capability();
        let target = nearest_target(major, minor).map_or_else(|| format!("sm_{major}{minor}"), str::to_owned);
        Ok(Description {
            model: text(&name),
            has_run_on_hardware: target == "sm_90a",
            target,
            memory_bytes: bytes as u64,
            is_software: false,
            is_integrated: self.attribute(Attribute::IsIntegrated) != 0,
        })
    }

    /// The nearest architecture with this device's own limits.
    pub(super) fn target(self) -> Result<Target> {
        let (major, minor) = self.compute_capability();
        let name = nearest_target(major, minor).unwrap_or_default();
        ensure!(
            !name.is_empty(),
            Unsupported,
            "CUDA kernels need compute capability 7.5 or later, and this device has {major}.{minor}. Use Vulkan."
        );
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self.driver, cuDriverGetVersion(&mut version))? };
        // Any driver that loads takes the PTX of the other cards that it knows.
        ensure!(
            name != "sm_90a" || version >= CUDA_12_1,
            Device,
            "CUDA kernels for this device need NVIDIA's driver 530 or later. Update the driver, or use Vulkan."
        );
        let mut target = Target::named(name)?;
        let hardware = &mut target.hardware;
        // Memory moves on both edges of its clock.
        let bus_bytes = u64::from(self.attribute(Attribute::MemoryBusBits) / 8);
        let bandwidth = 2 * u64::from(self.attribute(Attribute::MemoryKilohertz)) * bus_bytes / 1_000_000;
        // The driver gives the highest clock, which a card that multiplies at its power limit does not hold.
        let megahertz = (self.attribute(Attribute::ClockKilohertz) / 1000).min(hardware.megahertz);
        for (limit, reported) in [
            (&mut hardware.sm_count, self.attribute(Attribute::SmCount)),
            (&mut hardware.threads_per_sm, self.attribute(Attribute::ThreadsPerSm)),
            (&mut hardware.shared_per_block, self.attribute(Attribute::SharedPerBlock)),
            (&mut hardware.shared_per_sm, self.attribute(Attribute::SharedPerSm)),
            (&mut hardware.l2_bytes, self.attribute(Attribute::L2Bytes)),
            (&mut hardware.bandwidth, bandwidth as u32),
            (&mut hardware.megahertz, megahertz),
        ] {
            if reported != 0 {
                *limit = reported;
            }
        }
        if self.attribute(Attribute::HasClusters) == 0 {
            target.limit_clusters(1);
        }
        if !self.has_pools() {
            // Signals lie in scratch memory, which would keep ordinary products out of graphs here.
            target.capabilities.remove(&Capability::Signals);
        }
        Ok(target)
    }
}
