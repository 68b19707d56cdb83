//! Device memory that is allocated and released in a stream's order, of which only so much is kept idle.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread::ThreadId;

use warploom_core::{Result, ensure};

use crate::{Stream, lock};

/// The most released bytes that a device of `memory_bytes` keeps for later allocations once its work has ended.
pub(crate) fn idle_limit(memory_bytes: u64) -> u64 {
    (memory_bytes / 16).min(1 << 30)
}

/// CUDA's or HIP's stream-ordered allocator.
pub(crate) trait Allocator {
    /// Whether `stream` is being captured into a graph.
    fn is_captured(&self, stream: Stream) -> Result<bool>;

    /// The address of `bytes` bytes for the work queued on `stream` from now on.
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<u64>;

    /// Releases the allocation at `address` after the work queued on `stream` so far.
    ///
    /// # Safety
    ///
    /// `address` came from [`allocate`](Self::allocate), and no later work uses it.
    unsafe fn free(&self, address: u64, stream: Stream);

    /// From now on, a synchronisation gives idle memory back while more than `bytes` are held, in use or idle.
    fn set_release_threshold(&self, bytes: u64) -> Result<()>;
}

/// An [`Allocator`] whose release threshold follows the memory in use, and that keeps tensors out of graphs.
///
/// A graph may own a launch's scratch memory, which it allocates and releases at each replay. It cannot own a tensor's:
/// that would have no memory before the first replay, and the second would fail.
pub(crate) struct Pool<A> {
    pub allocator: A,
    idle_limit: u64,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// The size of each live tensor, by its address, and the sum of those sizes.
    tensors: HashMap<u64, u64>,
    tensor_bytes: u64,
    threshold: u64,
    /// Tensors that were dropped while their stream was captured, which cannot release them until that has ended.
    deferred: Vec<(Queue, u64)>,
}

/// A stream, and for the per-thread handle, the thread whose stream it is.
#[derive(Clone, Copy, PartialEq)]
struct Queue(Stream, Option<ThreadId>);

impl Queue {
    fn of(stream: Stream) -> Self {
        Self(stream, (stream == Stream::PER_THREAD).then(|| std::thread::current().id()))
    }
}

impl<A: Allocator> Pool<A> {
    /// The pool of a device that has `memory_bytes`.
    pub(crate) fn new(allocator: A, memory_bytes: u64) -> Result<Self> {
        let pool = Self { allocator, idle_limit: idle_limit(memory_bytes), ledger: Mutex::default() };
        pool.update_threshold(&mut lock(&pool.ledger))?;
        Ok(pool)
    }

    /// Memory for a tensor, which may outlive any launch.
    pub(crate) fn allocate_tensor(&self, bytes: u64, stream: Stream) -> Result<u64> {
        ensure!(
            !self.allocator.is_captured(stream)?,
            Invalid,
            "cannot allocate a tensor on a stream while it is captured into a graph. Allocate the output before the \
             capture, and compute into it."
        );
        self.release_deferred(stream);
        let address = self.allocator.allocate(bytes, stream)?;
        let mut ledger = lock(&self.ledger);
        ledger.tensors.insert(address, bytes);
        ledger.tensor_bytes += bytes;
        // The allocation is good whatever the threshold is.
        _ = self.update_threshold(&mut ledger);
        Ok(address)
    }

    /// Releases a tensor's memory, or scratch memory that came straight from the allocator.
    ///
    /// # Safety
    ///
    /// As for [`Allocator::free`].
    pub(crate) unsafe fn free(&self, address: u64, stream: Stream) {
        let mut ledger = lock(&self.ledger);
        if let Some(bytes) = ledger.tensors.remove(&address) {
            ledger.tensor_bytes -= bytes;
            _ = self.update_threshold(&mut ledger);
            // The question fails for the default stream while one that waits for it is captured.
            if self.allocator.is_captured(stream) != Ok(false) {
                return ledger.deferred.push((Queue::of(stream), address));
            }
        }
        drop(ledger);
        // SAFETY: passed on to the caller.
        unsafe { self.allocator.free(address, stream) }
    }

    /// Releases the tensors that were dropped during a capture of `stream`, which must have ended.
    pub(crate) fn release_deferred(&self, stream: Stream) {
        for (_, address) in
            lock(&self.ledger).deferred.extract_if(.., |(queue, _)| *queue == Queue::of(stream))
        {
            // SAFETY: its owner has given it up, on this stream.
            unsafe { self.allocator.free(address, stream) }
        }
    }

    /// Sets the release threshold to the tensors' bytes plus the idle limit.
    ///
    /// The threshold counts the memory in use too, so a fixed one would leave nothing idle beside a large model, and
    /// every launch after a synchronisation would map its scratch memory again. It moves in steps, to spare calls.
    fn update_threshold(&self, ledger: &mut Ledger) -> Result<()> {
        let step = (self.idle_limit / 8).max(1);
        let threshold = ledger.tensor_bytes / step * step + self.idle_limit;
        if std::mem::replace(&mut ledger.threshold, threshold) == threshold {
            return Ok(());
        }
        self.allocator.set_release_threshold(threshold)
    }
}

/// Released blocks with their sizes, oldest first, for back ends whose driver has no pool.
pub(crate) struct Idle<T>(Vec<(u64, T)>);

impl<T> Default for Idle<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Idle<T> {
    /// More blocks than this are not worth searching.
    const MOST_BLOCKS: usize = 64;

    pub(crate) fn push(&mut self, bytes: u64, block: T) {
        self.0.push((bytes, block));
    }

    /// Takes the latest block of `bytes` or a little more, and gives it with its size.
    pub(crate) fn reuse(&mut self, bytes: u64) -> Option<(u64, T)> {
        let fitting = bytes..=bytes.saturating_add(256 + bytes / 4);
        let index = self.0.iter().rposition(|(size, _)| fitting.contains(size))?;
        Some(self.0.remove(index))
    }

    /// Takes the oldest blocks, until the rest have `limit` bytes or fewer.
    pub(crate) fn trim(&mut self, limit: u64) -> Vec<T> {
        let mut held = 0;
        let kept = self.0.iter().rev().take(Self::MOST_BLOCKS).take_while(|(bytes, _)| {
            held += bytes;
            held <= limit
        });
        let excess = self.0.len() - kept.count();
        self.0.drain(..excess).map(|(_, block)| block).collect()
    }
}
