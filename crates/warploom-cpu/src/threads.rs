//! Whose threads do the work.
//!
//! The caller waits only for helpers that have begun, and for no lock. So a helper that is slow to wake costs nothing,
//! and a forked child cannot hang on what one of its parent's threads held.

use std::any::Any;
use std::cell::Cell;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::float_mode::with_standard_floats;
use crate::interrupt;

/// How long a thread with nothing to do stays awake. Waking is slow, and often lands on the waker's own core.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// The rayon pool that the caller runs in.
    Callers,
    /// The caller and a pool of helpers.
    Own(&'static ThreadPool),
    /// The caller alone.
    None,
}

impl Threads {
    pub(crate) fn current() -> Self {
        // A forked child inherits a pool without its threads, as under Python's `multiprocessing`. So the pool is
        // kept with the process that started it.
        static POOL: AtomicPtr<(u32, Option<ThreadPool>)> = AtomicPtr::new(std::ptr::null_mut());
        if rayon::current_thread_index().is_some() {
            return Self::Callers;
        }
        let process = std::process::id();
        loop {
            let known = POOL.load(Ordering::Acquire);
            // SAFETY: what is published is never changed or freed.
            if let Some((_, pool)) = unsafe { known.as_ref() }.filter(|(owner, _)| *owner == process) {
                return pool.as_ref().map_or(Self::None, Self::Own);
            }
            let new = Box::into_raw(Box::new((process, start_helpers())));
            if POOL.compare_exchange(known, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread published first, so nothing else has this pointer.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    pub(crate) fn count(self) -> usize {
        match self {
            Self::Callers => rayon::current_num_threads(),
            Self::Own(pool) => pool.current_num_threads() + 1,
            Self::None => 1,
        }
    }

    /// Runs `work` on the calling thread, and on as many of `count - 1` helpers as arrive before it is over. Each call of
    /// `work` must therefore go on until nothing is left to take.
    pub(crate) fn run(self, count: usize, work: &(dyn Fn() + Sync)) {
        self.run_and_wait(count, work, &|| ());
    }

    /// As [`run`](Self::run), and calls `waiting` now and then while the caller has finished and a helper has not.
    pub(crate) fn run_and_wait(self, count: usize, work: &(dyn Fn() + Sync), waiting: &dyn Fn()) {
        match self {
            Self::Callers if count > 1 => rayon::in_place_scope(|scope| {
                share(count, work, waiting, |offer| scope.spawn(move |_| offer.take_up()));
            }),
            Self::Own(pool) if count > 1 => share(count, work, waiting, |offer| {
                pool.spawn(move || {
                    offer.take_up();
                    linger();
                });
            }),
            _ => with_standard_floats(work),
        }
    }
}

fn start_helpers() -> Option<ThreadPool> {
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
    let count = asked.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let pool =
        ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|index| format!("warploom-{index}"));
    (count > 1).then(|| pool.build().ok())?
}

/// Work that helpers may join until the caller withdraws it.
struct Offer {
    /// A helper holds the read lock while it works.
    work: RwLock<Option<&'static (dyn Fn() + Sync)>>,
    caller: Thread,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Offer {
    fn take_up(&self) {
        if let Ok(Some(work)) = self.work.try_read().as_deref() {
            self.keep_panic(|| with_standard_floats(work));
        }
        self.caller.unpark();
    }

    fn keep_panic(&self, body: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(body)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }

    /// Returns once no helper is working, or ever will.
    fn withdraw(&self, waiting: &dyn Fn()) {
        let start = Instant::now();
        while self.work.try_write().map(|mut work| *work = None).is_err() {
            // The others are usually nearly done.
            if start.elapsed() < PATIENCE {
                std::thread::yield_now();
            } else {
                self.keep_panic(waiting);
                std::thread::park_timeout(interrupt::PERIOD / 4);
            }
        }
    }
}

/// Offers `work` to `count - 1` helpers through `spawn`, and starts on it while they wake.
fn share(count: usize, work: &(dyn Fn() + Sync), waiting: &dyn Fn(), spawn: impl Fn(Arc<Offer>)) {
    // SAFETY: the offer is withdrawn before this returns, and nothing unwinds until then.
    let erased = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let offer = Arc::new(Offer {
        work: RwLock::new(Some(erased)),
        caller: std::thread::current(),
        panic: Mutex::new(None),
    });
    offer.keep_panic(|| {
        (1..count).for_each(|_| spawn(Arc::clone(&offer)));
        with_standard_floats(work);
    });
    offer.withdraw(waiting);
    let panic = offer.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

/// Keeps a helper awake for the next product, since products tend to come in runs.
fn linger() {
    thread_local! {
        static LINGERING: Cell<bool> = const { Cell::new(false) };
    }
    if LINGERING.replace(true) {
        return;
    }
    let mut idle_since = Instant::now();
    while idle_since.elapsed() < PATIENCE {
        match rayon::yield_now() {
            Some(rayon::Yield::Executed) => idle_since = Instant::now(),
            _ => std::thread::yield_now(),
        }
    }
    LINGERING.set(false);
}
