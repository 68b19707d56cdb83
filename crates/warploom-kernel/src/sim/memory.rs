//! Simulated memory. Pages come into being when they are first touched, so a huge allocation costs little.

use warploom_core::{Result, ensure, error};

use super::headroom::Headroom;
use super::history::History;

/// The bytes of a [`Chunk`]. No aligned access crosses one.
pub(super) const CHUNK: u64 = 16;
const PAGE_CHUNKS: usize = 512;
/// What a page takes of the host's memory before any access to it is recorded.
const PAGE_BYTES: u64 = (PAGE_CHUNKS * size_of::<Chunk>()) as u64;
/// Each allocation has a window of addresses to itself, so that a stray pointer hits nothing.
const WINDOW_BITS: u32 = 42;
/// Where an allocation starts in its window: aligned no better than promised, and where 32 bits soon overflow.
const START: u64 = (1 << 40) - 256;

/// 16 aligned bytes, and what has been done to them.
#[derive(Clone)]
pub(super) struct Chunk {
    data: u128,
    /// A bit for each byte that has been written.
    pub initialised: u16,
    pub history: History,
}

impl Chunk {
    /// All ones are a NaN in every floating-point type.
    const POISON: Self = Self { data: u128::MAX, initialised: 0, history: History::EMPTY };
    const ZERO: Self = Self { data: 0, initialised: u16::MAX, history: History::EMPTY };

    /// The bits of `bytes` bytes from `first` on, for [`Self::initialised`] and the like.
    #[inline]
    pub(super) fn span(first: u32, bytes: u32) -> u16 {
        (((1_u32 << bytes) - 1) << first) as u16
    }

    #[inline]
    pub(super) fn get(&self, first: u32, bytes: u32) -> u128 {
        (self.data >> (8 * first)) & (u128::MAX >> (128 - 8 * bytes))
    }

    #[inline]
    pub(super) fn set(&mut self, first: u32, bytes: u32, value: u128) {
        let bits = (u128::MAX >> (128 - 8 * bytes)) << (8 * first);
        self.data = self.data & !bits | (value << (8 * first)) & bits;
        self.initialised |= Self::span(first, bytes);
    }
}

/// An allocation, or a block's shared memory.
pub(super) struct Region {
    pub bytes: u64,
    /// Whether kernels may only read it.
    pub is_protected: bool,
    pages: Vec<Option<Box<[Chunk]>>>,
    /// What the pages that are not there hold.
    blank: Chunk,
}

impl Region {
    pub(super) fn new(bytes: u64) -> Self {
        Self {
            bytes,
            is_protected: false,
            pages: vec![None; Self::page_count(bytes) as usize],
            blank: Chunk::POISON,
        }
    }

    fn page_count(bytes: u64) -> u64 {
        bytes.div_ceil(CHUNK * PAGE_CHUNKS as u64)
    }

    /// The host's bytes that [`Self::chunk`] would allocate for `offset`.
    #[inline]
    pub(super) fn growth_at(&self, offset: u64) -> u64 {
        if self.pages[(offset / CHUNK) as usize / PAGE_CHUNKS].is_some() { 0 } else { PAGE_BYTES }
    }

    /// Whether `bytes` bytes at `offset` lie within it.
    #[inline]
    pub(super) fn holds(&self, offset: i64, bytes: u64) -> bool {
        offset >= 0 && offset as u64 + bytes <= self.bytes
    }

    /// Makes it uninitialised again, for another block, but keeps the host's memory.
    pub(super) fn forget(&mut self) {
        for chunk in self.pages.iter_mut().flatten().flatten() {
            (chunk.data, chunk.initialised) = (Chunk::POISON.data, 0);
            chunk.history.clear();
        }
    }

    /// The chunk that holds the byte at an offset within the region.
    #[inline]
    pub(super) fn chunk(&mut self, offset: u64) -> &mut Chunk {
        let index = (offset / CHUNK) as usize;
        let page = &mut self.pages[index / PAGE_CHUNKS];
        &mut page.get_or_insert_with(|| vec![self.blank.clone(); PAGE_CHUNKS].into())[index % PAGE_CHUNKS]
    }
}

/// A simulated device's global memory.
#[derive(Default)]
pub struct Memory {
    windows: Vec<Option<Region>>,
    /// Counts launches, so that a chunk can tell that its history is out of date.
    pub(super) launch: u32,
    pub(super) headroom: Headroom,
}

impl Memory {
    /// The most bytes that one allocation may have.
    pub const LARGEST_ALLOCATION: u64 = 1 << 38;

    /// The address of `bytes` uninitialised bytes, aligned to 256. Until they are written they read as all ones.
    pub fn allocate(&mut self, bytes: u64) -> Result<u64> {
        ensure!(
            bytes <= Self::LARGEST_ALLOCATION,
            OutOfMemory,
            "the simulator allocates up to 256 GiB, not {bytes} bytes"
        );
        self.headroom.take(Region::page_count(bytes) * size_of::<Option<Box<[Chunk]>>>() as u64)?;
        let window = self.windows.iter().position(Option::is_none).unwrap_or_else(|| {
            self.windows.push(None);
            self.windows.len() - 1
        });
        self.windows[window] = Some(Region::new(bytes));
        Ok(((window as u64) << WINDOW_BITS) + START)
    }

    /// The address of a new allocation that holds `bytes`.
    pub fn allocate_from(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.allocate(bytes.len() as u64)?;
        self.write(address, bytes).map(|()| address)
    }

    /// Releases the allocation at `address`.
    pub fn free(&mut self, address: u64) {
        if let Some(window) = self.windows.get_mut(Self::split(address).0) {
            *window = None;
        }
    }

    /// Makes it a finding for a kernel to write the allocation at `address`.
    pub fn protect(&mut self, address: u64) {
        if let Some(region) = self.region(Self::split(address).0) {
            region.is_protected = true;
        }
    }

    /// Zeroes the allocation at `address`.
    pub fn clear(&mut self, address: u64) {
        if let Some(region) = self.region(Self::split(address).0) {
            region.pages.iter_mut().filter(|page| page.is_some()).for_each(|page| *page = None);
            region.blank = Chunk::ZERO;
        }
    }

    /// The size of all the allocations together.
    pub fn allocated_bytes(&self) -> u64 {
        self.windows.iter().flatten().map(|region| region.bytes).sum()
    }

    /// Copies from the host.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.for_each_chunk(address, bytes.len(), |chunk, first, part| {
            let mut data = [0; CHUNK as usize];
            data[..part.len()].copy_from_slice(&bytes[part.clone()]);
            chunk.set(first, part.len() as u32, u128::from_le_bytes(data));
        })
    }

    /// Copies to the host.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.for_each_chunk(address, bytes.len(), |chunk, first, part| {
            let data = chunk.get(first, part.len() as u32).to_le_bytes();
            bytes[part.clone()].copy_from_slice(&data[..part.len()]);
        })
    }

    /// Visits each chunk of a range, with its first byte in the range and the part of the range that it holds.
    fn for_each_chunk(
        &mut self,
        address: u64,
        length: usize,
        mut visit: impl FnMut(&mut Chunk, u32, std::ops::Range<usize>),
    ) -> Result<()> {
        let (window, offset) = Self::split(address);
        let (region, headroom) = self.region_and_headroom(window);
        let region = region
            .filter(|region| region.holds(offset, length as u64))
            .ok_or_else(|| error!(Invalid, "{length} bytes at {address:#x} lie in no allocation"))?;
        let mut done = 0;
        while done < length {
            let offset = offset as u64 + done as u64;
            let end = length.min(done + (CHUNK - offset % CHUNK) as usize);
            headroom.take(region.growth_at(offset))?;
            visit(region.chunk(offset), (offset % CHUNK) as u32, done..end);
            done = end;
        }
        Ok(())
    }

    pub(super) fn begin_launch(&mut self) {
        self.launch = self.launch.wrapping_add(1);
    }

    /// An address's window, and its distance from where that window's allocation starts.
    #[inline]
    pub(super) fn split(address: u64) -> (usize, i64) {
        ((address >> WINDOW_BITS) as usize, (address % (1 << WINDOW_BITS)) as i64 - START as i64)
    }

    #[inline]
    pub(super) fn region(&mut self, window: usize) -> Option<&mut Region> {
        self.region_and_headroom(window).0
    }

    #[inline]
    pub(super) fn region_and_headroom(&mut self, window: usize) -> (Option<&mut Region>, &mut Headroom) {
        (self.windows.get_mut(window).and_then(Option::as_mut), &mut self.headroom)
    }
}
