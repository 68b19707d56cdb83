//! Copies of tensors in a simulator's memory of their own, so that checking needs no device.

use warploom_core::ensure;
use warploom_kernel::Program;
use warploom_kernel::sim::{self, Memory, Report, Setup};

use crate::tensor::{Layout, Region, zeroed};
use crate::{DType, Result, Target, TensorView, TensorViewMut};

/// The most bytes that a simulation's tensors may have together. Each costs about ten of the host's.
pub(crate) const MOST_BYTES: u64 = 1 << 27;

/// A copy is misaligned as its original is, up to the alignment that every fresh tensor has.
const KEPT_ALIGNMENT: u64 = 64;

/// Refuses tensors of `bytes` bytes in all, if that is past the limit.
pub(crate) fn expect_room(bytes: u64) -> Result<()> {
    let most = MOST_BYTES >> 20;
    ensure!(
        bytes <= MOST_BYTES,
        Unsupported,
        "the tensors are too large to simulate. Use {most} MiB or less in all."
    );
    Ok(())
}

#[derive(Default)]
pub(crate) struct Replica {
    memory: Memory,
    bytes: u64,
}

impl Replica {
    /// The address of `bytes` uninitialised bytes.
    pub(crate) fn allocate(&mut self, bytes: u64) -> Result<u64> {
        self.bytes = self.bytes.saturating_add(bytes);
        expect_room(self.bytes)?;
        self.memory.allocate(bytes)
    }

    /// Zeroes the allocation at an address.
    pub(crate) fn clear(&mut self, address: u64) {
        self.memory.clear(address);
    }

    /// Copies all the bytes that a tensor spans, and gives the address of its first element.
    pub(crate) fn copy(&mut self, region: &Region) -> Result<u64> {
        let span = region.span();
        let (skipped, length) = (span.start % KEPT_ALIGNMENT, span.end - span.start);
        let start = self.allocate(skipped + length)? + skipped;
        let layout = Layout::dense(DType::U8, &[length as usize])?;
        let bytes = TensorView(Region { address: span.start, layout, ..*region });
        bytes.with_host_bytes(|bytes| self.memory.write(start, bytes))?;
        Ok(start + (region.address - span.start))
    }

    /// The same for a tensor that kernels may only read.
    pub(crate) fn copy_input(&mut self, region: &Region) -> Result<u64> {
        self.copy(region).inspect(|&address| self.memory.protect(address))
    }

    /// Overwrites a contiguous tensor with what lies at an address.
    pub(crate) fn copy_back(&mut self, address: u64, tensor: &mut TensorViewMut) -> Result<()> {
        let mut bytes = zeroed(tensor.0.layout.bytes())?;
        self.memory.read(address, &mut bytes)?;
        tensor.copy_from_bytes(&bytes)
    }

    /// Runs a program on the named buffers, and counts its traffic.
    pub(crate) fn run(
        &mut self,
        program: &Program,
        target: &Target,
        names: &[&str],
        buffers: &[u64],
        scalars: &[u64],
    ) -> Result<Report> {
        let setup = Setup { names, counts_traffic: true, ..Setup::new(buffers, scalars) };
        sim::run(program, &target.0, &mut self.memory, &setup)
    }
}
