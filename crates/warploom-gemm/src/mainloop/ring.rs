//! The ring of stages between loading and multiplying warps.
//!
//! Each stage has a barrier that says it is full and one that says it is empty: transaction barriers if the copy
//! engine fills it, and named barriers if threads do.

use warploom_kernel::{Barrier, Builder, Type, Value, Variable};

use super::RING_BARRIERS;
use crate::kernel::Context;
use crate::plan::Loading;

/// One role's way round the ring.
pub(super) struct Ring<'k> {
    k: &'k Builder,
    stages: u32,
    stage_bytes: u32,
    barriers: Barriers<'k>,
    index: Variable<'k>,
    /// The parity of the rounds that this role has finished.
    round: Variable<'k>,
}

#[derive(Clone, Copy)]
enum Barriers<'k> {
    /// With the number of blocks that fill each other's stages.
    Transaction {
        full: Barrier<'k>,
        empty: Barrier<'k>,
        sharers: Value<'k>,
    },
    Named {
        threads: u32,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Stage<'k> {
    pub index: Value<'k>,
    /// The bytes from the first stage.
    pub offset: Value<'k>,
}

impl<'k> Ring<'k> {
    pub(super) fn new(context: &Context<'k>) -> Self {
        let Context { k, design, shared, .. } = *context;
        let (plan, full) = (&design.plan, shared.ring_barriers);
        let barriers = match plan.loader {
            Loading::Tma => Barriers::Transaction {
                full,
                empty: full.nth(plan.stages),
                sharers: context.cluster.sharers(),
            },
            _ => Barriers::Named { threads: design.warps.total * k.target().hardware.warp_size },
        };
        let (index, round) = (k.variable(Type::U32, 0), k.variable(Type::U32, 0));
        Self { k, stages: plan.stages, stage_bytes: design.memory.stage, barriers, index, round }
    }

    /// Starts the transaction barriers, in one thread, for a crew of so many. A barrier of the block must follow.
    pub(super) fn init(&self, crew: u32) {
        if let Barriers::Transaction { full, empty, sharers } = self.barriers {
            for stage in 0..self.stages {
                full.nth(stage).init(1);
                empty.nth(stage).init(sharers * crew);
            }
            self.k.fence_barrier_init();
        }
    }

    pub(super) fn stage(&self, index: Value<'k>) -> Stage<'k> {
        Stage { index, offset: index * self.stage_bytes }
    }

    /// The stage that this role is at.
    pub(super) fn current(&self) -> Stage<'k> {
        self.stage(self.index.get())
    }

    pub(super) fn advance(&self) {
        let next = self.index.get() + 1;
        let wraps = next.eq(self.stages);
        self.index.set((!wraps).select(next, 0));
        self.round.set(self.round.get() ^ wraps.to(Type::U32));
    }

    /// Passes over so many stages, which another crew takes.
    pub(super) fn skip(&self, count: Value<'k>) {
        let next = self.index.get() + count;
        self.index.set(next % self.stages);
        self.round.set((self.round.get() + next / self.stages) % 2);
    }

    /// Waits until the current stage may be filled.
    pub(super) fn acquire(&self, stage: Stage<'k>) {
        match self.barriers {
            // In the first round this waits for the phase before the first, which counts as over.
            Barriers::Transaction { empty, .. } => empty.nth(stage.index).wait(self.round.get() ^ 1),
            Barriers::Named { threads } => {
                self.k.named_barrier(stage.index + RING_BARRIERS + self.stages, threads)
            }
        }
    }

    /// The barrier off which a stage's copies count their bytes.
    pub(super) fn counter(&self, stage: Stage<'k>) -> Option<Barrier<'k>> {
        if let Barriers::Transaction { full, .. } = self.barriers {
            Some(full.nth(stage.index))
        } else {
            None
        }
    }

    /// Says that a stage is full, or will be once the copy engine has brought so many bytes.
    pub(super) fn commit(&self, stage: Stage<'k>, bytes: u32) {
        match self.barriers {
            Barriers::Transaction { full, .. } => full.nth(stage.index).arrive_expecting(bytes),
            Barriers::Named { threads } => self.k.named_arrive(stage.index + RING_BARRIERS, threads),
        }
    }

    /// Waits until the current stage is full.
    pub(super) fn wait(&self) -> Stage<'k> {
        let stage = self.current();
        match self.barriers {
            Barriers::Transaction { full, .. } => full.nth(stage.index).wait(self.round.get()),
            Barriers::Named { threads } => self.k.named_barrier(stage.index + RING_BARRIERS, threads),
        }
        stage
    }

    /// Says that this warp has read all that it needs of a stage.
    pub(super) fn release(&self, index: Value<'k>) {
        let (k, lane) = (self.k, self.k.lane());
        match self.barriers {
            Barriers::Transaction { empty, sharers, .. } if sharers.as_constant() == Some(1) => {
                k.when(lane.eq(0), || empty.nth(index).arrive())
            }
            Barriers::Transaction { empty, sharers, .. } => {
                let remote = empty.in_block(lane & (sharers - 1)).nth(index);
                k.when(lane.lt(sharers), || remote.arrive());
            }
            Barriers::Named { threads } => k.named_arrive(index + RING_BARRIERS + self.stages, threads),
        }
    }

    /// The multiplying warps' first act. A named barrier has no phase before its first, so they release each stage.
    pub(super) fn open(&self) {
        if let Barriers::Named { .. } = self.barriers {
            (0..self.stages).for_each(|index| self.release(self.k.constant(Type::U32, index)));
        }
    }

    /// The loading warps' last act: to take the releases that are still to come, where those need a taker. Other
    /// blocks' releases must find this one still running.
    pub(super) fn close(&self) {
        let is_needed = match self.barriers {
            Barriers::Transaction { sharers, .. } => sharers.gt(1),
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
