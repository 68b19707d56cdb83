//! Whose threads do the work.

use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// The rayon pool that the caller runs in.
    Callers,
    Own(&'static ThreadPool),
    /// The system refused to start any.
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
        let pool = ThreadPoolBuilder::new().thread_name(|index| format!("warploom-{index}")).build();
        pool.map_or(Self::None, |pool| Self::Own(Box::leak(Box::new(pool))))
    }

    pub(crate) fn count(self) -> usize {
        match self {
            Self::Callers => rayon::current_num_threads(),
            Self::Own(pool) => pool.current_num_threads(),
            Self::None => 1,
        }
    }

    /// Runs `work` on `count` threads at once. The caller is one, so the work starts while the others wake.
    pub(crate) fn run<'a>(self, count: usize, work: &'a (dyn Fn() + Sync)) {
        let share = |scope: &rayon::Scope<'a>| {
            (1..count).for_each(|_| scope.spawn(|_| work()));
            work();
        };
        match self {
            Self::Callers if count > 1 => rayon::in_place_scope(share),
            Self::Own(pool) if count > 1 => pool.in_place_scope(share),
            _ => work(),
        }
    }
}
