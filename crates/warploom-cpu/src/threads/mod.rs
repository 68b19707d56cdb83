//! Whose threads do the work.
//!
//! Outside OpenMP, the caller waits only for helpers that have begun, and for no lock. So a helper that is slow to wake
//! costs nothing, and a forked child cannot hang on what one of its parent's threads held.

mod openmp;
mod queue;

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
use openmp::OpenMp;
pub use openmp::use_openmp_of;
pub(crate) use queue::Queue;

/// How long a thread with nothing to do stays awake. Waking is slow, and often lands on the waker's own core.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// The rayon pool that the caller runs in.
    Callers,
    /// The team of another library's OpenMP.
    Lent(&'static OpenMp),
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
        if let Some(runtime) = OpenMp::of(process) {
            return Self::Lent(runtime);
        }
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
            Self::Lent(runtime) => runtime.count(),
            Self::Own(pool) => pool.current_num_threads() + 1,
            Self::None => 1,
        }
    }

    /// The number of the calling thread among these. It is the same in every product.
    pub(crate) fn index(self) -> usize {
        match self {
            Self::Callers => rayon::current_thread_index().unwrap_or(0),
            Self::Lent(runtime) => runtime.index(),
            Self::Own(pool) => pool.current_thread_index().map_or(0, |index| index + 1),
            Self::None => 0,
        }
    }

    /// Runs `work` on the calling thread, and on as many of `count - 1` helpers as arrive before it is over. Each call
    /// of `work` must therefore go on until nothing is left to take.
    pub(crate) fn run(self, count: usize, work: &(dyn Fn() + Sync)) {
        self.run_and_wait(count, work, &|| ());
    }

    /// As [`run`](Self::run), and calls `waiting` now and then while the caller has finished and a helper has not.
    pub(crate) fn run_and_wait(self, count: usize, work: &(dyn Fn() + Sync), waiting: &(dyn Fn() + Sync)) {
        if count <= 1 {
            return with_standard_floats(work);
        }
        // SAFETY: each way ends with `lead`, which withdraws the offer, and nothing unwinds until then.
        let erased = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
        let offer = Arc::new(Offer {
            work: RwLock::new(Some(erased)),
            caller: std::thread::current(),
            panic: Mutex::new(None),
        });
        let spawn_and_lead = |spawn: &dyn Fn(Arc<Offer>)| {
            offer.keep_panic(|| (1..count).for_each(|_| spawn(Arc::clone(&offer))));
            offer.lead(work, waiting);
        };
        match self {
            Self::Callers => rayon::in_place_scope(|scope| {
                spawn_and_lead(&|offer| scope.spawn(move |_| offer.take_up()));
            }),
            Self::Lent(runtime) => runtime.on_each(&|index| match index {
                0 => offer.lead(work, waiting),
                _ if index < count => offer.take_up(),
                _ => {}
            }),
            Self::Own(pool) => spawn_and_lead(&|offer| {
                pool.spawn(move || {
                    offer.take_up();
                    linger();
                });
            }),
            Self::None => offer.lead(work, waiting),
        }
        let panic = offer.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

/// The number of threads that the environment asks for.
fn asked_count() -> Option<NonZero<usize>> {
    std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok()
}

fn start_helpers() -> Option<ThreadPool> {
    let count = asked_count().or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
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

    /// Does the caller's share of `work`, and returns once no helper is working, or ever will.
    fn lead(&self, work: &dyn Fn(), waiting: &dyn Fn()) {
        self.keep_panic(|| with_standard_floats(work));
        let start = Instant::now();
        while self.work.try_write().map(|mut work| *work = None).is_err() {
            // The others are usually nearly done.
            if start.elapsed() < PATIENCE {
                pause(start);
            } else {
                self.keep_panic(waiting);
                std::thread::park_timeout(interrupt::PERIOD / 4);
            }
        }
    }
}

/// Lets a moment pass in a wait that began at `start`. On a busy machine, yielding loses the core for milliseconds, so
/// only a long wait does.
fn pause(start: Instant) {
    if start.elapsed() < PATIENCE / 4 { std::hint::spin_loop() } else { std::thread::yield_now() }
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
            _ => pause(idle_since),
        }
    }
    LINGERING.set(false);
}
