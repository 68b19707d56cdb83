//! The ring of stages between producer and consumer warps.
//!
//! Each stage has a barrier that says it is full and one that says it is empty: mbarriers if TMA fills it, and named
//! barriers if threads do.

use warploom_core::Result;
use warploom_kernel::{Barrier, Builder, Operand, Type, Value, Variable};

use super::StageLayout;
use super::barriers::{MOST_NAMED_STAGES, RING_BARRIERS};
use crate::plan::{Loading, Plan};

/// One thread's way round the ring.
pub(crate) struct Ring<'k> {
    k: &'k Builder,
    stages: u32,
    stage_bytes: u32,
    barriers: Barriers<'k>,
    index: Variable<'k>,
    /// The parity of the rounds that this thread has finished.
    round: Variable<'k>,
}

#[derive(Clone, Copy)]
enum Barriers<'k> {
    Mbarriers { full: Barrier<'k>, empty: Barrier<'k>, sharers: Value<'k> },
    Named { threads: u32 },
}

#[derive(Clone, Copy)]
pub(crate) struct Stage<'k> {
    pub index: Value<'k>,
    /// The bytes from the first stage.
    pub offset: Value<'k>,
}

impl<'k> Ring<'k> {
    /// The most stages in a ring with mbarriers.
    pub(crate) const MOST_STAGES: u32 = 32;

    /// Refuses a `plan` with more stages than there are barriers for.
    pub(crate) fn check(plan: &Plan) -> Result<()> {
        let is_named = plan.is_warp_specialized() && plan.loader != Loading::Tma;
        let (stages, most) = (plan.stages, if is_named { MOST_NAMED_STAGES } else { Self::MOST_STAGES });
        require!(stages <= most, "this ring has barriers for {most} stages, not {stages}");
        Ok(())
    }

    /// The ring of a block of `threads`, with any mbarriers from `first` on. `sharers` blocks fill its stages.
    pub(crate) fn new(layout: &StageLayout, first: Barrier<'k>, sharers: Value<'k>, threads: u32) -> Self {
        let (k, stages) = (sharers.builder(), layout.count);
        let barriers = match layout.by_tma {
            true => Barriers::Mbarriers { full: first, empty: first.nth(stages), sharers },
            false => Barriers::Named { threads },
        };
        let (index, round) = (k.variable(Type::U32, 0), k.variable(Type::U32, 0));
        Self { k, stages, stage_bytes: layout.bytes, barriers, index, round }
    }

    /// Another way round the same ring, from its start.
    pub(crate) fn anew(&self) -> Self {
        Self { index: self.k.variable(Type::U32, 0), round: self.k.variable(Type::U32, 0), ..*self }
    }

    /// Initialises the mbarriers, in one thread, for a consumer of `warps`. A barrier of the block must follow.
    pub(crate) fn init(&self, warps: u32) {
        if let Barriers::Mbarriers { full, empty, sharers } = self.barriers {
            for stage in 0..self.stages {
                full.nth(stage).init(1);
                empty.nth(stage).init(sharers * warps);
            }
            self.k.fence_barrier_init();
        }
    }

    pub(crate) fn stage(&self, index: Value<'k>) -> Stage<'k> {
        Stage { index, offset: index * self.stage_bytes }
    }

    /// The stage that this thread is at.
    pub(crate) fn current(&self) -> Stage<'k> {
        self.stage(self.index.get())
    }

    pub(crate) fn advance(&self) {
        let next = self.index.get() + 1;
        let wraps = next.eq(self.stages);
        self.index.set((!wraps).select(next, 0));
        self.round.set(self.round.get() ^ wraps.to(Type::U32));
    }

    /// Passes over `count` stages, which another consumer takes.
    pub(crate) fn skip(&self, count: Value<'k>) {
        let next = self.index.get() + count;
        self.index.set(next % self.stages);
        self.round.set((self.round.get() + next / self.stages) % 2);
    }

    /// Waits until `stage`, the current one, may be filled.
    pub(crate) fn acquire(&self, stage: Stage<'k>) {
        match self.barriers {
            // In the first round this waits for the phase before the first, which counts as over.
            Barriers::Mbarriers { empty, .. } => empty.nth(stage.index).wait(self.round.get() ^ 1),
            Barriers::Named { threads } => {
                self.k.named_barrier(stage.index + RING_BARRIERS + self.stages, threads)
            }
        }
    }

    /// The mbarrier on which TMA completes its copies to `stage`.
    pub(crate) fn full(&self, stage: Stage<'k>) -> Barrier<'k> {
        let Barriers::Mbarriers { full, .. } = self.barriers else { unreachable!("threads fill this ring") };
        full.nth(stage.index)
    }

    /// Says that `stage` is full, or will be once TMA has brought `bytes`.
    pub(crate) fn commit(&self, stage: Stage<'k>, bytes: impl Operand<'k>) {
        match self.barriers {
            Barriers::Mbarriers { full, .. } => full.nth(stage.index).arrive_expecting(bytes),
            Barriers::Named { threads } => self.k.named_arrive(stage.index + RING_BARRIERS, threads),
        }
    }

    /// Waits until the current stage is full.
    pub(crate) fn wait(&self) -> Stage<'k> {
        let stage = self.current();
        match self.barriers {
            Barriers::Mbarriers { full, .. } => full.nth(stage.index).wait(self.round.get()),
            Barriers::Named { threads } => self.k.named_barrier(stage.index + RING_BARRIERS, threads),
        }
        stage
    }

    /// Says that this warp has read all that it needs of the stage with that `index`.
    pub(crate) fn release(&self, index: Value<'k>) {
        let (k, lane) = (self.k, self.k.lane());
        match self.barriers {
            Barriers::Mbarriers { empty, sharers, .. } if sharers.as_constant() == Some(1) => {
                k.when(lane.eq(0), || empty.nth(index).arrive())
            }
            Barriers::Mbarriers { empty, sharers, .. } => {
                let remote = empty.in_block(lane & (sharers - 1)).nth(index);
                k.when(lane.lt(sharers), || remote.arrive());
            }
            Barriers::Named { threads } => k.named_arrive(index + RING_BARRIERS + self.stages, threads),
        }
    }

    /// A consumer's first act. A named barrier has no phase before its first, so the consumer releases each stage.
    pub(crate) fn open(&self) {
        if let Barriers::Named { .. } = self.barriers {
            (0..self.stages).for_each(|index| self.release(self.k.constant(Type::U32, index)));
        }
    }

    /// The producer's last act: to take the releases that are still to come, where those need a taker. Other
    /// blocks' releases must find this one still running.
    pub(crate) fn close(&self) {
        let is_needed = match self.barriers {
            Barriers::Mbarriers { sharers, .. } => sharers.gt(1),
            Barriers::Named { .. } => self.k.constant(Type::Bool, true),
        };
        self.k.when(is_needed, || {
            self.k.for_range(0, self.stages, |_| {
                self.acquire(self.current());
                self.advance();
            })
        });
    }
}
