//! Buffers, and the pool that finds them by address and reuses them.

use std::collections::BTreeMap;

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use gpu_allocator::{AllocationError, MemoryLocation};
use warploom_core::{Error, Result, ensure, error};

use super::context::{Checked, Context};
use crate::lock;
use crate::pool::{Idle, idle_limit};

/// What divides every buffer's address and size.
const ALIGNMENT: u64 = 256;

/// A buffer with its memory. It must outlive the commands that use it.
pub(super) struct Buffer {
    context: &'static Context,
    pub handle: vk::Buffer,
    memory: Allocation,
    /// The address of its byte at offset 0.
    base: u64,
    /// The usable bytes from [`Self::address`] on.
    bytes: u64,
}

impl Buffer {
    /// Memory that kernels reach by its address.
    pub(super) fn on_device(context: &'static Context, bytes: u64) -> Result<Self> {
        // Vulkan aligns offsets within an allocation, but promises little of its address.
        let most = (context.max_buffer - ALIGNMENT) / ALIGNMENT * ALIGNMENT;
        ensure!(
            bytes <= most,
            Unsupported,
            "{bytes} bytes are more than this Vulkan device takes in one buffer, which is {most}. Split the tensor."
        );
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut buffer = Self::new(context, bytes + ALIGNMENT, usage, MemoryLocation::GpuOnly)?;
        let info = vk::BufferDeviceAddressInfo::default().buffer(buffer.handle);
        // SAFETY: the buffer is bound, and was made for this.
        (buffer.base, buffer.bytes) = (unsafe { context.device.get_buffer_device_address(&info) }, bytes);
        // Lavapipe reports success when the host has refused it the memory, and gives the address -1.
        buffer.base.checked_add(bytes + ALIGNMENT).ok_or_else(|| too_little_memory(bytes))?;
        Ok(buffer)
    }

    /// Coherent memory of the host, for copies in either direction.
    pub(super) fn on_host(context: &'static Context, bytes: u64) -> Result<Self> {
        Self::new(context, bytes, vk::BufferUsageFlags::empty(), MemoryLocation::GpuToCpu)
    }

    fn new(
        context: &'static Context,
        bytes: u64,
        usage: vk::BufferUsageFlags,
        location: MemoryLocation,
    ) -> Result<Self> {
        let (device, action) = (&context.device, format!("allocate {bytes} bytes"));
        let usage = usage | vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        // SAFETY: the size is not zero, and is within the device's limit.
        let handle =
            unsafe { device.create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None) };
        let mut buffer =
            Self { context, handle: handle.checked(&action)?, memory: Allocation::default(), base: 0, bytes };
        let request = AllocationCreateDesc {
            name: "",
            // SAFETY: the buffer is live.
            requirements: unsafe { device.get_buffer_memory_requirements(buffer.handle) },
            location,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        };
        let memory = lock(&context.allocator).allocate(&request);
        buffer.memory = memory.map_err(|why| match why {
            AllocationError::OutOfMemory => too_little_memory(bytes),
            _ => error!(Device, "Vulkan could not {action}: {why}"),
        })?;
        // SAFETY: the memory meets the buffer's requirements, and lives as long.
        unsafe { device.bind_buffer_memory(buffer.handle, buffer.memory.memory(), buffer.memory.offset()) }
            .checked(&action)?;
        Ok(buffer)
    }

    /// The aligned address of a buffer on the device.
    pub(super) fn address(&self) -> u64 {
        self.base.next_multiple_of(ALIGNMENT)
    }

    /// The offset of an address within it.
    pub(super) fn offset(&self, address: u64) -> u64 {
        address - self.base
    }

    /// The bytes of a buffer on the host.
    pub(super) fn mapped(&mut self) -> Result<&mut [u8]> {
        self.memory
            .mapped_slice_mut()
            .ok_or_else(|| error!(Internal, "a Vulkan staging buffer is not mapped"))
    }
}

fn too_little_memory(bytes: u64) -> Error {
    error!(OutOfMemory, "the Vulkan device has too little memory to allocate {bytes} bytes")
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: no command that is yet to complete uses it.
        unsafe { self.context.device.destroy_buffer(self.handle, None) };
        // This fails only for memory of another allocator.
        _ = lock(&self.context.allocator).free(std::mem::take(&mut self.memory));
    }
}

/// The device's buffers. The queue runs one command after another, so a released buffer can be given out again at
/// once, even while earlier commands still use it.
pub(super) struct Pool {
    live: BTreeMap<u64, Buffer>,
    idle: Idle<Buffer>,
    idle_limit: u64,
}

impl Pool {
    /// The pool of a device that has `memory_bytes`.
    pub(super) fn new(memory_bytes: u64) -> Self {
        Self { live: BTreeMap::new(), idle: Idle::default(), idle_limit: idle_limit(memory_bytes) }
    }

    /// A released buffer of `bytes` or a little more.
    pub(super) fn reuse(&mut self, bytes: u64) -> Option<Buffer> {
        self.idle.reuse(bytes).map(|(_, buffer)| buffer)
    }

    /// Takes charge of a buffer, and gives its address.
    pub(super) fn insert(&mut self, buffer: Buffer) -> u64 {
        let address = buffer.address();
        self.live.insert(address, buffer);
        address
    }

    /// Releases the buffer at `address`, and gives the older ones that are past the limit. However large it is, it
    /// stays until the next [`trim`](Self::trim), since it may be scratch memory that the next launch wants again.
    pub(super) fn release(&mut self, address: u64) -> Vec<Buffer> {
        let excess = self.trim();
        if let Some(buffer) = self.live.remove(&address) {
            self.idle.push(buffer.bytes, buffer);
        }
        excess
    }

    /// Gives up the released buffers that are past the limit.
    pub(super) fn trim(&mut self) -> Vec<Buffer> {
        self.idle.trim(self.idle_limit)
    }

    /// Gives up every released buffer.
    pub(super) fn take_idle(&mut self) -> Vec<Buffer> {
        self.idle.trim(0)
    }

    /// The buffer that holds a range, and the range's offset in it.
    pub(super) fn locate(&self, address: u64, bytes: u64) -> Result<(vk::Buffer, u64)> {
        let holder = self
            .live
            .range(..=address)
            .next_back()
            .filter(|&(start, buffer)| address - start + bytes <= buffer.bytes);
        let (_, buffer) =
            holder.ok_or_else(|| error!(Invalid, "no Vulkan buffer holds {bytes} bytes at {address:#x}"))?;
        Ok((buffer.handle, buffer.offset(address)))
    }
}
