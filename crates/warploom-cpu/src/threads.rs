//! Whose threads do the work.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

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
        // A forked child inherits a pool without its threads, as under Python's `multiprocessing`, and would
        // wait for ever on rayon's global one. So the pool is kept with the process that started it.
        static POOL: Mutex<Option<(u32, Threads)>> = Mutex::new(None);
        if rayon::current_thread_index().is_some() {
            return Self::Callers;
        }
        let (process, mut pool) = (std::process::id(), POOL.lock().unwrap_or_else(PoisonError::into_inner));
        pool.take_if(|&mut (owner, _)| owner != process);
        pool.get_or_insert_with(|| (process, Self::start())).1
    }

    fn start() -> Self {
        let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
        let count = asked.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        if count == 1 {
            return Self::None;
        }
        let pool =
            ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|index| format!("warploom-{index}"));
        pool.build().map_or(Self::None, |pool| Self::Own(Box::leak(Box::new(pool))))
    }

    pub(crate) fn count(self) -> usize {
        match self {
            Self::Callers => rayon::current_num_threads(),
            Self::Own(pool) => pool.current_num_threads() + 1,
            Self::None => 1,
        }
    }

    /// Runs `work` on `count` threads at once. The caller is one, so the work starts while the others wake.
    pub(crate) fn run(self, count: usize, work: &(dyn Fn() + Sync)) {
        let busy = &AtomicUsize::new(count - 1);
        match self {
            Self::Callers if count > 1 => rayon::in_place_scope(|scope| share(scope, busy, work)),
            Self::Own(pool) if count > 1 => {
                pool.in_place_scope(|scope| share(scope, busy, work));
                (1..count).for_each(|_| pool.spawn(linger));
            }
            _ => work(),
        }
    }
}

/// How long a thread with nothing to do stays awake. Waking is slow, and often lands on the waker's own core.
const PATIENCE: Duration = Duration::from_millis(1);

fn share<'a>(scope: &rayon::Scope<'a>, busy: &'a AtomicUsize, work: &'a (dyn Fn() + Sync)) {
    for _ in 0..busy.load(Ordering::Relaxed) {
        scope.spawn(move |_| {
            work();
            busy.fetch_sub(1, Ordering::Relaxed);
        });
    }
    work();
    // The end of the scope puts this thread to sleep, though the others are usually nearly done.
    let start = Instant::now();
    while busy.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE {
        std::thread::yield_now();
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
