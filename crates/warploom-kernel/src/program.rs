//! Kernels with their launches: everything that a back end needs, as data.

use std::sync::Arc;

use warploom_core::{Result, ensure};

use crate::{Hardware, Kernel, Swizzle};

/// Launches that run in order on one stream.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The launches. There are none if there is nothing to do.
    pub launches: Vec<Launch>,
    /// The size of [`Buffer::Scratch`].
    pub scratch_bytes: u64,
}

/// One kernel on a one-dimensional grid.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What each block runs.
    pub kernel: Arc<Kernel>,
    /// The number of blocks, in whole clusters.
    pub blocks: u32,
    /// The blocks in a cluster; 1 if there are no clusters.
    pub cluster: u32,
    /// One for each of the kernel's parameters.
    pub arguments: Vec<Argument>,
    /// The buffers that no earlier kernel of the stream is still writing, by the caller's promise.
    pub constant_buffers: Vec<Buffer>,
    /// The buffers in which no byte may be stored twice.
    pub written_once: Vec<Buffer>,
    /// A hint that an SM should hold no more than this many blocks at once. Under dependent launch, blocks otherwise
    /// pile onto whichever SMs have room first.
    pub most_per_sm: Option<u32>,
    /// Whether its blocks may start before the stream's previous kernel ends. Only a kernel that
    /// [waits for that one](Kernel::is_dependent) may, and none must.
    pub is_dependent: bool,
}

impl Launch {
    /// The shared memory to launch a block with on `hardware`: the kernel's own, or as much more as keeps an SM to
    /// [`Self::most_per_sm`] blocks.
    pub fn reserved_shared_bytes(&self, hardware: &Hardware) -> u32 {
        let crowding = |most: u32| {
            (hardware.shared_per_sm / (most + 1) + 128).saturating_sub(hardware.shared_overhead())
        };
        self.most_per_sm.map_or(0, crowding).max(self.kernel.shared_bytes())
    }
}

/// What a parameter is bound to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A number known when the program was built, in the low bits.
    Bits(u64),
    /// One of the numbers that the caller gives at each run.
    Scalar(usize),
    /// A 64-bit address.
    Address(Address),
    /// A tensor map, which the back end encodes.
    TensorMap(TensorMap),
}

/// Global memory whose address is known only at each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// One of the addresses that the caller gives.
    Bound(usize),
    /// Uninitialised memory that is this run's alone, aligned to 256 bytes.
    Scratch,
}

/// A place in a [`Buffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// The buffer.
    pub buffer: Buffer,
    /// Bytes from the buffer's address.
    pub offset: i64,
}

impl From<Buffer> for Address {
    fn from(buffer: Buffer) -> Self {
        Self { buffer, offset: 0 }
    }
}

/// A strided tensor and the box in which TMA moves it. Axes are listed innermost first.
///
/// Loads read zeros outside the sizes. Stores are clipped to them, but along the first axis only to a multiple
/// of 16 bytes. In shared memory a box is dense, in the order of its axes, and then swizzled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorMap {
    /// The first element. It is aligned to 16 bytes and lies in an allocation, even if no box reaches it.
    pub base: Address,
    /// 1, 2, 4 or 8.
    pub element_bytes: u32,
    /// Elements along each axis.
    pub sizes: Vec<u64>,
    /// Bytes between neighbours along each axis but the first, which is contiguous.
    pub strides: Vec<u64>,
    /// Elements of the box along each axis.
    pub box_sizes: Vec<u32>,
    /// How the box's 16-byte chunks are permuted in shared memory.
    pub swizzle: Swizzle,
}

impl TensorMap {
    /// The most axes that a map may have.
    pub const MAX_AXES: usize = 5;
    /// The most elements that a box may have along one axis.
    pub const MAX_BOX: u32 = 256;
    /// What divides the base's address, each stride, and the first coordinate of a copy in bytes.
    pub const ALIGNMENT: u32 = 16;
    /// Strides are below this.
    pub const STRIDE_LIMIT: u64 = 1 << 40;

    /// The bytes that one copy moves.
    pub(crate) fn box_bytes(&self) -> u32 {
        self.box_sizes.iter().product::<u32>() * self.element_bytes
    }

    /// Refuses what the driver would, short of the base's alignment.
    pub(crate) fn validate(&self) -> Result<()> {
        let Self { sizes, strides, box_sizes, element_bytes, .. } = self;
        let axes = sizes.len();
        ensure!(
            (1..=Self::MAX_AXES).contains(&axes) && strides.len() == axes - 1 && box_sizes.len() == axes,
            Invalid,
            "a tensor map has 1 to 5 axes, and a stride for each but the first: {self:?}"
        );
        ensure!(matches!(element_bytes, 1 | 2 | 4 | 8), Invalid, "no element has {element_bytes} bytes");
        ensure!(
            sizes.iter().all(|size| (1..=1 << 32).contains(size))
                && box_sizes.iter().all(|size| (1..=Self::MAX_BOX).contains(size)),
            Invalid,
            "a tensor map's sizes are 1 to 2^32 and its box's 1 to 256, not {sizes:?} and {box_sizes:?}"
        );
        ensure!(
            strides.iter().all(|&stride| stride % 16 == 0 && stride < Self::STRIDE_LIMIT),
            Invalid,
            "a tensor map's strides are multiples of 16 bytes below 2^40, not {strides:?}"
        );
        let row = box_sizes[0] * element_bytes;
        ensure!(
            row % 16 == 0 && (self.swizzle == Swizzle::None || row == self.swizzle.bytes()),
            Invalid,
            "a box's row has {row} bytes; it needs a multiple of 16, and the swizzle's width if it has one"
        );
        Ok(())
    }
}
