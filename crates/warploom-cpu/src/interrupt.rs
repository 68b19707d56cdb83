//! Stopping a long product at its caller's wish.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use warploom_core::{Result, ensure};

use crate::micro::release_registers;

/// How often the caller is asked. An answer can be slow: Python's waits for the interpreter's lock.
pub(crate) const PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Watch {
    /// Lives as long as the call of [`interruptible`] that set it.
    should_stop: &'static dyn Fn() -> bool,
    /// When to ask next. The clock starts with the first product.
    due: Option<Instant>,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Runs `body`, and lets `should_stop` end the CPU products that this thread runs meanwhile.
///
/// `should_stop` is called on this thread, about every 100 ms while a product runs, so a short `body` never calls
/// it. Once it returns true, the product fails with an `Interrupted` error, and its outputs are partly written.
/// Products on a GPU are not affected.
pub fn interruptible<R>(should_stop: impl Fn() -> bool, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Watch>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    // SAFETY: `Restore` removes the reference before the closure is dropped, also in a panic.
    let erased = unsafe { std::mem::transmute::<&dyn Fn() -> bool, &'static dyn Fn() -> bool>(&should_stop) };
    let _restore = Restore(WATCH.replace(Some(Watch { should_stop: erased, due: None })));
    body()
}

/// Whether one product is to stop. Its threads share this, and only the calling one asks the caller.
pub(crate) struct Interrupt {
    caller: usize,
    is_stopped: AtomicBool,
    needs_retry: AtomicBool,
}

impl Interrupt {
    /// For a product that this thread calls.
    pub(crate) fn new() -> Self {
        Self {
            caller: this_thread(),
            is_stopped: AtomicBool::new(false),
            needs_retry: AtomicBool::new(false),
        }
    }

    /// Whether to leave the rest of the work undone. Every thread asks at least every few milliseconds.
    pub(crate) fn should_stop(&self) -> bool {
        if !self.is_stopped.load(Relaxed) && self.caller == this_thread() && ask() {
            self.is_stopped.store(true, Relaxed);
        }
        self.is_stopped.load(Relaxed) || self.needs_retry()
    }

    /// Stops the product, to be run again without bf16 and planes, because a kernel met a number that is out of its
    /// range.
    pub(crate) fn request_retry(&self) {
        self.needs_retry.store(true, Relaxed);
    }

    pub(crate) fn needs_retry(&self) -> bool {
        self.needs_retry.load(Relaxed)
    }

    /// Fails if the caller stopped the product.
    pub(crate) fn outcome(&self) -> Result<()> {
        ensure!(
            !self.is_stopped.load(Relaxed),
            Interrupted,
            "the product was interrupted, and its output is incomplete"
        );
        Ok(())
    }
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    WATCH.with(|watch| std::ptr::from_ref(watch).addr())
}

/// Calls this thread's `should_stop`, if it has one and that is due.
fn ask() -> bool {
    // It is taken out meanwhile, since a signal handler may run a product of its own.
    let Some(mut watch) = WATCH.take() else { return false };
    let now = Instant::now();
    let is_due = now >= *watch.due.get_or_insert(now + PERIOD);
    if is_due {
        release_registers();
    }
    let stops = is_due && (watch.should_stop)();
    if is_due && !stops {
        watch.due = Some(Instant::now() + PERIOD);
    }
    WATCH.set(Some(watch));
    stops
}
