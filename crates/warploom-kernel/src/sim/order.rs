//! Happens-before, by vector clocks.
//!
//! Every access is stamped with an *agent* and that agent's epoch. A thread is an agent, whose epoch advances when
//! it signals others. So are the queues of its asynchronous operations, whose epochs are their groups, and so is an
//! mbarrier, whose epochs are its phases. An access is ordered before whatever a thread does once that
//! thread's [`ThreadClock`] has reached the stamp.

use std::rc::Rc;

/// An index into a [`Clock`].
pub(super) type Agent = u32;

/// A moment in the life of an agent. Epochs count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stamp {
    pub agent: Agent,
    pub epoch: u32,
}

impl Stamp {
    /// What nothing in the kernel comes after.
    pub(super) const NEVER: Self = Self { agent: 0, epoch: 1 };
    /// The end of the stream's earlier kernels.
    pub(super) const EARLIER_KERNELS: Self = Self { agent: 1, epoch: 1 };

    /// The start of the cluster's block of that rank.
    pub(super) fn start_of(rank: usize) -> Self {
        Self { agent: 2 + rank as Agent, epoch: 1 }
    }
}

/// Hands out the agents after those of the fixed [`Stamp`]s, as they are needed.
pub(super) struct Agents {
    next: Agent,
}

impl Agents {
    /// For a cluster of `blocks` blocks.
    pub(super) fn new(blocks: usize) -> Self {
        Self { next: Stamp::start_of(blocks).agent }
    }

    pub(super) fn fresh(&mut self) -> Agent {
        self.next += 1;
        self.next - 1
    }
}

/// How far an agent is known to have come.
#[derive(Clone, Copy, Default)]
struct Progress {
    seen: u32,
    /// The last epoch that a proxy fence has followed.
    fenced: u32,
}

impl Progress {
    #[inline]
    fn join(&mut self, other: Self) {
        *self = Self { seen: self.seen.max(other.seen), fenced: self.fenced.max(other.fenced) };
    }
}

/// What is known of each agent.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<Progress>);

impl Clock {
    #[inline]
    fn get(&self, agent: Agent) -> Progress {
        self.0.get(agent as usize).copied().unwrap_or_default()
    }

    fn raise(&mut self, agent: Agent, to: Progress) {
        self.0.resize(self.0.len().max(agent as usize + 1), Progress::default());
        self.0[agent as usize].join(to);
    }

    pub(super) fn learn(&mut self, stamp: Stamp) {
        self.raise(stamp.agent, Progress { seen: stamp.epoch, fenced: 0 });
    }

    pub(super) fn knows(&self, stamp: Stamp) -> bool {
        self.get(stamp.agent).seen >= stamp.epoch
    }

    pub(super) fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), Progress::default());
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            ours.join(*theirs);
        }
    }
}

/// The agents that work for one thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    /// The thread itself, whose accesses are complete at once.
    Own,
    Copies,
    Stores,
    /// Shared by the threads of a warpgroup.
    Multiplies,
}

#[derive(Clone, Copy, Default)]
struct QueueState {
    /// None until it has made an access, which keeps clocks short.
    agent: Option<Agent>,
    /// The groups that have been closed.
    closed: u32,
    progress: Progress,
}

/// All that is ordered before a thread's next operation. What it knows of its own agents is kept apart, so that
/// the lanes of a warp can share one clock.
#[derive(Clone)]
pub(super) struct ThreadClock {
    clock: Rc<Clock>,
    queues: [QueueState; 4],
}

impl ThreadClock {
    pub(super) fn new(clock: Rc<Clock>) -> Self {
        let mut queues = [QueueState::default(); 4];
        queues[Queue::Own as usize].progress.seen = 1;
        Self { clock, queues }
    }

    /// The stamp of an access made now through that queue. `agent` is asked only the first time.
    #[inline]
    pub(super) fn stamp(&mut self, queue: Queue, agent: impl FnOnce() -> Agent) -> Stamp {
        let state = &mut self.queues[queue as usize];
        Stamp { agent: *state.agent.get_or_insert_with(agent), epoch: state.closed + 1 }
    }

    #[inline]
    fn own(&self, agent: Agent) -> Progress {
        self.queues
            .iter()
            .find(|queue| queue.agent == Some(agent))
            .map(|queue| queue.progress)
            .unwrap_or_default()
    }

    #[inline]
    pub(super) fn knows(&self, Stamp { agent, epoch }: Stamp) -> bool {
        self.clock.get(agent).seen >= epoch || self.own(agent).seen >= epoch
    }

    /// Whether a proxy fence lies between the stamp and now.
    pub(super) fn knows_fenced(&self, Stamp { agent, epoch }: Stamp) -> bool {
        self.clock.get(agent).fenced >= epoch || self.own(agent).fenced >= epoch
    }

    pub(super) fn learn(&mut self, stamp: Stamp) {
        if !self.knows(stamp) {
            Rc::make_mut(&mut self.clock).learn(stamp);
        }
    }

    pub(super) fn commit(&mut self, queue: Queue) {
        self.queues[queue as usize].closed += 1;
    }

    pub(super) fn wait(&mut self, queue: Queue, pending: u32) {
        let QueueState { closed, progress, .. } = &mut self.queues[queue as usize];
        progress.seen = progress.seen.max(closed.saturating_sub(pending));
    }

    /// Sets the thread's later accesses apart from those that others may now learn of.
    fn tick(&mut self) {
        let own = &mut self.queues[Queue::Own as usize];
        own.closed += 1;
        own.progress.seen += 1;
    }
}

/// Adds all that the threads know to a clock.
pub(super) fn release<'a>(threads: impl Iterator<Item = &'a mut ThreadClock>, into: &mut Clock) {
    // Neighbours often share a clock, which is then joined only once.
    let mut joined = std::ptr::null();
    for thread in threads {
        if joined != Rc::as_ptr(&thread.clock) {
            joined = Rc::as_ptr(&thread.clock);
            into.join(&thread.clock);
        }
        for queue in &thread.queues {
            if let Some(agent) = queue.agent {
                into.raise(agent, queue.progress);
            }
        }
        thread.tick();
    }
}

/// Edits the threads' clocks, once for each run of neighbours that share one.
pub(super) fn update<'a>(threads: impl Iterator<Item = &'a mut ThreadClock>, edit: impl Fn(&mut Clock)) {
    let mut last: Option<(Rc<Clock>, Rc<Clock>)> = None;
    for thread in threads {
        let (old, new) = last.take().filter(|(old, _)| Rc::ptr_eq(old, &thread.clock)).unwrap_or_else(|| {
            let mut new = Clock::clone(&thread.clock);
            edit(&mut new);
            (thread.clock.clone(), Rc::new(new))
        });
        thread.clock = new.clone();
        last = Some((old, new));
    }
}

/// Gives the threads a clock into which they have just been released.
pub(super) fn adopt<'a>(threads: impl Iterator<Item = &'a mut ThreadClock>, clock: &Rc<Clock>) {
    threads.for_each(|thread| thread.clock = clock.clone());
}

/// Puts a proxy fence after all that the threads know.
pub(super) fn fence<'a>(threads: impl Iterator<Item = &'a mut ThreadClock>) {
    let mut threads: Vec<_> = threads.collect();
    for thread in &mut threads {
        thread.queues.iter_mut().for_each(|queue| queue.progress.fenced = queue.progress.seen);
        thread.tick();
    }
    update(threads.into_iter(), |clock| {
        clock.0.iter_mut().for_each(|progress| progress.fenced = progress.seen)
    });
}
