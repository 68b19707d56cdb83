//! Working memory that each thread keeps between calls, because fresh pages cost more than packing them.

use std::cell::RefCell;

use bytemuck::Pod;

pub(crate) const CACHE_LINE: usize = 64;

thread_local! {
    static MEMORY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Memory with stale contents, handed out from the front.
pub(crate) struct Scratch<'a>(&'a mut [u8]);

impl<'a> Scratch<'a> {
    /// Lends this thread's memory, grown to `bytes`, unless the host has none to spare.
    pub(crate) fn with<R>(bytes: usize, body: impl FnOnce(Scratch) -> R) -> Option<R> {
        MEMORY.with_borrow_mut(|memory| {
            if memory.len() < bytes + CACHE_LINE {
                *memory = bytemuck::try_zeroed_vec(bytes + CACHE_LINE).ok()?;
            }
            let misalignment = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
            Some(body(Scratch(&mut memory[misalignment..][..bytes])))
        })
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
