//! Devices described as data, so that kernels can be planned and checked without them.

mod amd;
mod atom;
mod layout;
mod nvidia;
mod shared;
mod vulkan;

use std::collections::BTreeSet;
use std::sync::Arc;

use warploom_core::{Result, error};

pub(crate) use amd::Generation;
pub use atom::{Atom, Family, Role};
pub use layout::{Digit, Layout};
pub use shared::{SharedLayout, Swizzle};
pub use vulkan::SpirvFeatures;

/// A kind of device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// What users call it.
    pub name: String,
    /// The code that it takes.
    pub isa: Isa,
    /// Its limits and speeds.
    pub hardware: Hardware,
    /// What it can do beyond the portable operations.
    pub capabilities: BTreeSet<Capability>,
    /// Its matrix instructions.
    pub atoms: Arc<[Atom]>,
}

/// A form of code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// PTX text.
    Ptx {
        /// The compute capability, times ten. 90 stands for `sm_90a`.
        sm: u32,
    },
    /// A SPIR-V module for Vulkan.
    Spirv(SpirvFeatures),
    /// LLVM IR text for an AMD GPU.
    AmdGpu {
        /// The digits of the processor's name, read as hexadecimal: `0x90a` for gfx90a.
        gfx: u32,
    },
}

impl Hardware {
    /// The shared memory that each block takes of an SM beside its own.
    pub fn shared_overhead(&self) -> u32 {
        self.shared_per_sm.saturating_sub(self.shared_per_block).min(1024)
    }
}

/// A device's limits, and the speeds from which a planner estimates. On AMD's GPUs, read compute unit for SM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hardware {
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// Lanes in a warp, wave or subgroup: a power of two.
    pub warp_size: u32,
    /// The most threads in a block.
    pub max_threads: u32,
    /// The most blocks in a cluster; 1 without clusters.
    pub max_cluster: u32,
    /// The most blocks in a grid.
    pub max_blocks: u32,
    /// The most threads on an SM at once.
    pub threads_per_sm: u32,
    /// The most bytes of shared memory for a block.
    pub shared_per_block: u32,
    /// Bytes of shared memory on an SM. Each block also takes the difference from `shared_per_block`, up to 1 KiB.
    pub shared_per_sm: u32,
    /// The most 32-bit registers for a thread.
    pub registers_per_thread: u32,
    /// The percentage of registers that the compiler takes beyond those which hold a kernel's data.
    pub register_overhead: u32,
    /// The most registers that a thread's data can take before the compiler is likely to spill, if that comes well
    /// before the limit. A kernel that takes more still runs.
    pub spill_free_registers: Option<u32>,
    /// 32-bit registers on an SM.
    pub registers_per_sm: u32,
    /// Whether a product of ordinary size could outlast the time after which the system resets the device. Its driver
    /// then submits a grid in parts, which takes blocks that each do little of the work.
    pub has_watchdog: bool,
    /// The clock under load.
    pub megahertz: u32,
    /// Gigabytes a second from device memory.
    pub bandwidth: u32,
    /// Bytes of L2.
    pub l2_bytes: u32,
    /// f32 multiply-adds by one SM in one cycle, without its matrix unit.
    pub f32_rate: u32,
    /// f64 multiply-adds by one SM in one cycle, without its matrix unit.
    pub f64_rate: u32,
}

/// A group of operations that not every target has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Capability {
    /// Double precision.
    F64,
    /// The dot product of four bytes.
    #[doc(hidden)]
    Dot4,
    /// Conversions between f16 and f32 in one instruction. Without them the builder uses integer arithmetic.
    #[doc(hidden)]
    F16Conversions,
    /// Rounding to bf16 in one instruction.
    #[doc(hidden)]
    NarrowBf16,
    /// Rounding to fp8 in one instruction, and widening e4m3 in one.
    #[doc(hidden)]
    NarrowFp8,
    /// Picking any four bytes of two words.
    #[doc(hidden)]
    Permute,
    /// Multiply-adds on two f16 or two bf16 in a word.
    #[doc(hidden)]
    PairArithmetic,
    /// A coarse hyperbolic tangent in one instruction.
    #[doc(hidden)]
    FastTanh,
    /// A minimum and a maximum of f32 that keep a NaN, in one instruction each.
    #[doc(hidden)]
    NanExtremes,
    /// Reading another lane's value.
    Shuffles,
    /// Stores that the hardware checks against a range.
    #[doc(hidden)]
    BufferStores,
    /// `ldmatrix`.
    #[doc(hidden)]
    LoadMatrices,
    /// `stmatrix`.
    #[doc(hidden)]
    StoreMatrices,
    /// `cp.async`: copies from global to shared memory that bypass the registers.
    AsyncCopies,
    /// TMA's copies of tiles between global and shared memory, with the proxy fence.
    Tma,
    /// TMA loads that the hardware delivers to several blocks of a cluster.
    #[doc(hidden)]
    Multicast,
    /// Barriers among some warps of a block.
    NamedBarriers,
    /// Mbarriers: barriers in shared memory that count arrivals and bytes.
    Mbarriers,
    /// Blocks that reach each other's shared memory.
    Clusters,
    /// Kernels that start before the previous one ends.
    #[doc(hidden)]
    DependentLaunch,
    /// Signals to a later block of the grid, on a device that starts blocks in order.
    #[doc(hidden)]
    Signals,
    /// Moving registers between the warpgroups of a block.
    #[doc(hidden)]
    RegisterBudgets,
    /// `wgmma`: matrix instructions of a warpgroup, which are asynchronous and read shared memory.
    AsyncMultiplies,
}

impl Target {
    /// The names that [`Target::named`] takes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        spellings().map(|[name, _]| name)
    }

    /// The target called `name`: an architecture or its typical card, as people write them (`sm_90a`, `SM90`, `H100`).
    pub fn named(name: &str) -> Result<Self> {
        let bare = |name: &str| {
            let name = name.to_ascii_lowercase().replace([' ', '_', '-'], "");
            name.trim().trim_end_matches(|letter| letter == 'a' && name.starts_with("sm")).to_owned()
        };
        let found = spellings().find(|known| known.map(bare).contains(&bare(name)));
        let describe = |[name, _]: [&str; 2]| {
            [nvidia::named, amd::named, vulkan::named].iter().find_map(|named| named(name))
        };
        found.and_then(describe).ok_or_else(|| {
            let names: Vec<_> = Self::names().collect();
            error!(Invalid, "unknown target {name:?}; the targets are {}", names.join(", "))
        })
    }

    /// Allows at most `blocks` in a cluster, as a device must that has only some of its GPU's SMs.
    pub fn limit_clusters(&mut self, blocks: u32) {
        self.hardware.max_cluster = blocks.clamp(1, self.hardware.max_cluster);
        if self.hardware.max_cluster == 1 {
            self.capabilities.retain(|has| !matches!(has, Capability::Clusters | Capability::Multicast));
        }
    }

    /// Whether it has `capability`.
    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

fn spellings() -> impl Iterator<Item = [&'static str; 2]> {
    nvidia::names().chain(amd::names()).chain([[vulkan::NAME; 2]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_known_layout_covers_its_operand_evenly() {
        for name in Target::names() {
            for atom in Target::named(name).unwrap().atoms.iter() {
                for role in [Role::A, Role::B, Role::Accumulator] {
                    let Some(layout) = atom.layout(role) else { continue };
                    assert_eq!(layout.thread_count(), atom.threads, "{name} {atom} {role:?}");
                    let copies = layout.copies(atom.extent(role));
                    assert!(
                        copies.is_some_and(|copies| copies == 1 || role != Role::Accumulator),
                        "{name} {atom} {role:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_name_is_taken_as_people_write_it_and_an_unknown_one_lists_the_known() {
        let typed = [" SM_90a", "sm90", "h100", "sm_100a", "rtx-4090", "MI300X"];
        let names = typed.map(|name| Target::named(name).unwrap().name);
        assert_eq!(names, ["sm_90a", "sm_90a", "sm_90a", "sm_100", "sm_89", "gfx942"]);
        assert!(Target::named("sm_70").unwrap_err().to_string().contains("sm_75"));
    }
}
