//! Deals numbered items of work to threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each thread has a stretch of the items, and takes from the others' only once its own is used up.
///
/// So a thread reads on where it left off, and from one product to the next it finds its part of the operands and of
/// the output in its own L2. Fetching a line from another core's takes about as long as from memory.
pub(crate) struct Queue {
    count: usize,
    /// The next item of each stretch.
    cursors: Vec<Cursor>,
}

/// Each has a pair of cache lines to itself, since processors fetch those together.
#[repr(align(128))]
struct Cursor(AtomicUsize);

impl Queue {
    /// `count` items for `threads` threads.
    pub(crate) fn new(count: usize, threads: usize) -> Self {
        let cursors =
            (0..threads).map(|stretch| Cursor(AtomicUsize::new(start(stretch, count, threads)))).collect();
        Self { count, cursors }
    }

    /// The items that thread number `home` gets. Each goes to one caller only.
    pub(crate) fn take(&self, home: usize) -> impl Iterator<Item = usize> {
        let threads = self.cursors.len();
        (home..home + threads).flat_map(move |stretch| {
            let stretch = stretch % threads;
            let end = start(stretch + 1, self.count, threads);
            let advance = move |item| (item < end).then_some(item + 1);
            std::iter::from_fn(move || self.cursors[stretch].0.fetch_update(Relaxed, Relaxed, advance).ok())
        })
    }
}

/// The first of `count` items that is in this `stretch`, of one for each of the `threads`.
fn start(stretch: usize, count: usize, threads: usize) -> usize {
    (stretch * count).div_ceil(threads)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_takes_its_own_items_and_then_all_that_are_left() {
        let queue = Queue::new(7, 3);
        assert_eq!(Vec::from_iter(queue.take(0).take(2)), [0, 1]);
        assert_eq!(Vec::from_iter(queue.take(4)), [3, 4, 5, 6, 2]);
        assert_eq!(queue.take(2).next(), None);
    }
}
