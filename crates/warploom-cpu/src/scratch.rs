//! Working memory that each thread keeps between calls, because fresh pages cost more than packing them.

use std::cell::Cell;

use bytemuck::Pod;

pub(crate) const CACHE_LINE: usize = 64;

thread_local! {
    static MEMORY: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Memory with stale contents, handed out from the front.
pub(crate) struct Scratch<'a>(&'a mut [u8]);

impl<'a> Scratch<'a> {
    /// Lends this thread's memory, grown to `bytes`, unless the host has none to spare.
    pub(crate) fn with<R>(bytes: usize, body: impl FnOnce(Scratch) -> R) -> Option<R> {
        // It is taken out meanwhile, since a signal handler may run a product of its own.
        let mut memory = MEMORY.take();
        if memory.len() < bytes + CACHE_LINE {
            drop(memory);
            memory = bytemuck::try_zeroed_vec(bytes + CACHE_LINE).ok()?;
        }
        let misalignment = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let result = body(Scratch(&mut memory[misalignment..][..bytes]));
        MEMORY.set(memory);
        Some(result)
    }

    /// How many bytes [`take`](Self::take) uses up.
    pub(crate) const fn bytes<T>(count: usize) -> usize {
        (count * size_of::<T>()).next_multiple_of(CACHE_LINE)
    }

    /// Splits off `count` elements that start on a cache line.
    pub(crate) fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let taken = self.0.split_off_mut(..Self::bytes::<T>(count)).expect("the scratch was sized for this");
        bytemuck::cast_slice_mut(&mut taken[..count * size_of::<T>()])
    }

    /// What is left, to be split afresh.
    pub(crate) fn reborrow(&mut self) -> Scratch<'_> {
        Scratch(self.0)
    }
}
