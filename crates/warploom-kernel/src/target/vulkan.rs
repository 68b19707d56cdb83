//! Vulkan devices. A live one describes itself; the named target stands for a common desktop GPU.

use warploom_core::DType::{self, BF16, F16, I8, U8};

use super::{Atom, Capability, Family, Hardware, Isa, Target};

pub(super) const NAME: &str = "vulkan";

/// Optional features that change how a kernel is written in SPIR-V, but not which kernels can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpirvFeatures {
    /// Shared memory may be seen as arrays of several types at once. Otherwise it is an array of words.
    pub aliased_shared: bool,
    /// The driver may run a kernel in subgroups of any multiple of its warp size, so a subgroup may hold several warps.
    pub wider_subgroups: bool,
    /// Whether a module may ask to keep subnormal f16, f32 and f64. Otherwise the driver chooses.
    pub subnormals: [bool; 3],
    /// Bytes of push constants. Arguments that need more are read from memory.
    pub push_bytes: u32,
}

impl Atom {
    /// A cooperative matrix that a subgroup of `threads` lanes multiplies.
    pub fn cooperative(input: DType, shape: [u32; 3], threads: u32, rate: u32) -> Self {
        Self::new(Family::Coopmat, shape, input, threads, [None, None, None], rate)
    }
}

pub(super) fn named(name: &str) -> Option<Target> {
    let hardware = Hardware {
        sm_count: 48,
        warp_size: 32,
        max_threads: 1024,
        max_cluster: 1,
        max_blocks: i32::MAX as u32,
        threads_per_sm: 1536,
        shared_per_block: 48 << 10,
        shared_per_sm: 100 << 10,
        registers_per_thread: 255,
        register_overhead: 0,
        registers_per_sm: 65536,
        spill_free_registers: None,
        has_watchdog: false,
        megahertz: 2000,
        bandwidth: 500,
        l2_bytes: 32 << 20,
        f32_rate: 128,
        f64_rate: 2,
    };
    let atom = |input: DType| Atom::cooperative(input, [16, 16, 32 / input.bytes()], 32, 512 / input.bytes());
    (name == NAME).then(|| Target {
        name: NAME.into(),
        isa: Isa::Spirv(SpirvFeatures {
            aliased_shared: true,
            wider_subgroups: false,
            subnormals: [true, false, false],
            push_bytes: 128,
        }),
        hardware,
        capabilities: [Capability::F64, Capability::F16Conversions, Capability::Dot4, Capability::Shuffles]
            .into(),
        atoms: [F16, BF16, I8, U8].map(atom).into(),
    })
}
