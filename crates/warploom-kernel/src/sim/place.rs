//! What an address points to.

use super::memory::{CHUNK, Memory};
use crate::Space;

/// The first address of shared memory. It is not zero, so that a kernel which forgets to add it fails.
pub(super) const SHARED_BASE: u32 = 1024;
/// A cluster address has its block's rank, plus one, from this bit up.
const RANK_SHIFT: u32 = 24;
/// Larger ranks count as this one, which no cluster has, so that they cannot wrap round to one that it has.
const LAST_RANK: u64 = 127;

/// A byte of memory, or a place outside it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub region: RegionId,
    pub offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RegionId {
    /// The allocation in that window of global memory.
    Global(usize),
    /// The shared memory of the block of that rank.
    Shared(usize),
}

impl Place {
    /// What an address means to the block of that rank.
    #[inline]
    pub(super) fn new(space: Space, address: u64, rank: usize) -> Self {
        match (space, address as u32) {
            (Space::Global | Space::ReadOnly, _) => Self::global(address),
            (Space::Cluster, address) if address >> RANK_SHIFT != 0 => {
                Self::shared((address % (1 << RANK_SHIFT)).into(), (address >> RANK_SHIFT) as usize - 1)
            }
            _ => Self::shared(address, rank),
        }
    }

    #[inline]
    pub(super) fn global(address: u64) -> Self {
        let (window, offset) = Memory::split(address);
        Self { region: RegionId::Global(window), offset }
    }

    /// Only the low word counts, since shared addresses wrap.
    #[inline]
    pub(super) fn shared(address: u64, rank: usize) -> Self {
        Self { region: RegionId::Shared(rank), offset: i64::from(address as u32) - i64::from(SHARED_BASE) }
    }

    /// Which byte of its chunk it is.
    #[inline]
    pub(super) fn in_chunk(self) -> u32 {
        (self.offset as u64 % CHUNK) as u32
    }

    /// The first of some bytes of its chunk, which are given as a bit each.
    pub(super) fn first_of(self, bytes: u16) -> Self {
        Self { offset: self.offset - i64::from(self.in_chunk()) + i64::from(bytes.trailing_zeros()), ..self }
    }
}

/// The cluster address of a shared address in the block of that rank.
pub(super) fn in_block(address: u64, rank: u64) -> u64 {
    // The builder adds constant offsets afterwards, so the address alone may be below zero.
    (address as u32).wrapping_add((rank.min(LAST_RANK) as u32 + 1) << RANK_SHIFT).into()
}
