//! Barriers, fences, and the other ways in which threads and kernels agree.

use std::ops::Range;

use super::{Builder, Operand, Value};
use crate::Type;
use crate::ir::Op;

/// An mbarrier: 8 aligned bytes of shared memory that count arrivals and bytes, phase after phase.
#[derive(Clone, Copy)]
pub struct Barrier<'k> {
    pub(super) address: Value<'k>,
    remote: bool,
}

impl<'k> Barrier<'k> {
    /// The arrivals that a phase can count.
    pub(crate) const ARRIVALS: Range<u64> = 1..1 << 20;
    /// The size and alignment of an mbarrier.
    pub const BYTES: u32 = 8;

    /// The mbarrier at the shared `address`.
    pub fn at(address: Value<'k>) -> Self {
        Self { address, remote: false }
    }

    /// The barrier that lies `index` barriers further on.
    #[track_caller]
    pub fn nth(self, index: impl Operand<'k>) -> Self {
        Self { address: self.address + self.address.builder.typed(Type::U32, index) * Self::BYTES, ..self }
    }

    /// The mbarrier at this one's address in the cluster's block number `rank`. Arriving there can release a buffer
    /// that has been read, but does not publish writes, which would take a cluster-wide fence.
    #[doc(hidden)]
    #[track_caller]
    pub fn in_block(self, rank: impl Operand<'k>) -> Self {
        Self { address: self.address.builder.in_block(self.address, rank), remote: true }
    }

    /// Starts phase 0. Each phase ends when `arrivals` threads have arrived and all expected bytes have come.
    #[track_caller]
    pub fn init(self, arrivals: impl Operand<'k>) {
        let k = self.local();
        let arrivals = k.typed(Type::U32, arrivals);
        if let Some(count) = arrivals.as_constant() {
            k.require(
                Self::ARRIVALS.contains(&count),
                format_args!("a barrier cannot count {count} arrivals"),
            );
        }
        k.effect(Op::InitBarrier { barrier: k.word(self.address), arrivals: arrivals.id });
    }

    /// Counts one arrival for each thread that calls it.
    #[track_caller]
    pub fn arrive(self) {
        let k = self.address.builder;
        k.effect(Op::Arrive { barrier: k.word(self.address), bytes: None, remote: self.remote });
    }

    /// Arrives, and makes this phase wait for `bytes` more from TMA loads.
    #[track_caller]
    pub fn arrive_expecting(self, bytes: impl Operand<'k>) {
        let k = self.local();
        k.effect(Op::Arrive { barrier: k.word(self.address), bytes: Some(k.word(bytes)), remote: false });
    }

    /// Waits for the end of the phase whose number has `parity`, 0 or 1. On a fresh barrier, parity 1 passes at once.
    #[track_caller]
    pub fn wait(self, parity: impl Operand<'k>) {
        self.acquire(parity, false);
    }

    /// Waits for the end of the phase of `parity`, and acquires what other blocks' [`Builder::store_async`] wrote in
    /// it.
    #[doc(hidden)]
    #[track_caller]
    pub fn wait_for_peers(self, parity: impl Operand<'k>) {
        self.acquire(parity, true);
    }

    #[track_caller]
    fn acquire(self, parity: impl Operand<'k>, cluster_scope: bool) {
        let k = self.local();
        k.effect(Op::WaitBarrier { barrier: k.word(self.address), parity: k.word(parity), cluster_scope });
    }

    #[track_caller]
    fn local(self) -> &'k Builder {
        self.address.builder.require(!self.remote, "a thread can only arrive at another block's barrier");
        self.address.builder
    }
}

impl Builder {
    /// Waits for every thread of the block to reach this very barrier, and orders their accesses to memory.
    #[track_caller]
    pub fn barrier(&self) {
        self.effect(Op::BlockBarrier);
    }

    /// Waits for every lane of the warp, and orders their accesses to memory.
    #[track_caller]
    pub fn warp_barrier(&self) {
        self.effect(Op::WarpBarrier);
    }

    /// Waits until `threads` threads, in whole warps, have reached the barrier `id`, from 1 to 15, and orders their
    /// accesses to memory. They may come from different branches.
    #[track_caller]
    pub fn named_barrier<'k>(&'k self, id: impl Operand<'k>, threads: u32) {
        self.named(id, threads, true);
    }

    /// Arrives at the [named barrier](Self::named_barrier) `id`, of `threads` threads, without waiting.
    #[track_caller]
    pub fn named_arrive<'k>(&'k self, id: impl Operand<'k>, threads: u32) {
        self.named(id, threads, false);
    }

    #[track_caller]
    fn named<'k>(&'k self, id: impl Operand<'k>, threads: u32, wait: bool) {
        let id = self.typed(Type::U32, id);
        self.require(id.as_constant().is_none_or(|id| (1..16).contains(&id)), "named barriers are 1 to 15");
        let whole = threads > 0 && threads.is_multiple_of(self.target.hardware.warp_size);
        self.require(whole, format_args!("{threads} threads are not whole warps"));
        let block = self.state.borrow().kernel.threads;
        self.require(
            threads <= block,
            format_args!("a block of {block} threads cannot bring {threads} to a barrier"),
        );
        self.effect(Op::NamedBarrier { id: id.id, threads, wait });
    }

    /// Arrives at the cluster's barrier, and orders earlier accesses before those that follow the others' waits.
    #[track_caller]
    pub fn cluster_arrive(&self) {
        self.effect(Op::ClusterArrive { release: true });
    }

    /// Arrives at the cluster's barrier, ordering nothing but what [`Self::fence_barrier_init`] has.
    #[doc(hidden)]
    #[track_caller]
    pub fn cluster_arrive_relaxed(&self) {
        self.effect(Op::ClusterArrive { release: false });
    }

    /// Waits until all threads of the cluster have arrived.
    #[track_caller]
    pub fn cluster_wait(&self) {
        self.effect(Op::ClusterWait);
    }

    /// Makes the barriers that this thread has initialised visible to TMA and to the cluster.
    #[track_caller]
    pub fn fence_barrier_init(&self) {
        self.effect(Op::FenceBarrierInit);
    }

    /// Orders this thread's accesses to shared memory before later ones by TMA and by `wgmma`.
    #[track_caller]
    pub fn fence_proxy(&self) {
        self.effect(Op::FenceProxy);
    }

    /// Raises the signal that is the 8 aligned bytes at the global `address`, which need no clearing. One warp of a
    /// later cluster must [await](Self::await_signal) it.
    #[doc(hidden)]
    #[track_caller]
    pub fn signal<'k>(&'k self, address: Value<'k>) {
        self.effect(Op::Signal(self.typed(Type::I64, address).id));
    }

    /// Waits for the signal at the uniform `address` and lowers it. The whole warp does so, and may then read what was
    /// written before the signal was raised. It must come from an earlier cluster, since a later one may not start
    /// until this one ends.
    #[doc(hidden)]
    #[track_caller]
    pub fn await_signal<'k>(&'k self, address: Value<'k>) {
        self.effect(Op::AwaitSignal(self.typed(Type::I64, address).id));
    }

    /// Lets the stream's next kernel start.
    #[doc(hidden)]
    #[track_caller]
    pub fn launch_dependents(&self) {
        self.effect(Op::LaunchDependents);
    }

    /// Hints that the sector at the global `address` should be brought into L2, which earlier kernels' writes still
    /// reach.
    #[doc(hidden)]
    #[track_caller]
    pub fn prefetch<'k>(&'k self, address: Value<'k>) {
        self.effect(Op::Prefetch(self.typed(Type::I64, address).id));
    }

    /// Waits for the stream's earlier kernels. Until here, this one may run beside them.
    #[doc(hidden)]
    #[track_caller]
    pub fn wait_for_previous(&self) {
        self.effect(Op::WaitForPrevious);
    }

    /// Gives up this warpgroup's registers beyond `registers` a thread. It must come first in its branch.
    #[doc(hidden)]
    #[track_caller]
    pub fn lower_registers(&self, registers: u32) {
        self.effect(Op::RegisterBudget { registers, increase: false });
    }

    /// Waits until this warpgroup has `registers` registers a thread. It must come first in its branch.
    #[doc(hidden)]
    #[track_caller]
    pub fn raise_registers(&self, registers: u32) {
        self.effect(Op::RegisterBudget { registers, increase: true });
    }

    /// True in one lane of the warp, the same each time.
    #[doc(hidden)]
    #[track_caller]
    pub fn elect(&self) -> Value<'_> {
        self.produce(Op::Elect, Type::Bool, 1)[0]
    }

    /// The SM's count of cycles, which wraps. It is only for [`Self::sleep_until`].
    #[doc(hidden)]
    #[track_caller]
    pub fn clock(&self) -> Value<'_> {
        self.produce(Op::Clock, Type::U32, 1)[0]
    }

    /// A hint to leave the SM to other warps until [`Self::clock`] has passed `due`.
    #[doc(hidden)]
    #[track_caller]
    pub fn sleep_until<'k>(&'k self, due: Value<'k>) {
        self.effect(Op::SleepUntil(self.word(due)));
    }

    /// What `value` is in the warp's `lane`. All lanes must call it together.
    #[track_caller]
    pub fn shuffle<'k>(&'k self, value: Value<'k>, lane: impl Operand<'k>) -> Value<'k> {
        let (lane, mut words) = (self.word(lane), value.to_words());
        for word in &mut words {
            *word = self.produce(Op::Shuffle { value: self.word(*word), lane }, Type::U32, 1)[0];
        }
        if let [low, high] = words[..] { low.join(high, value.ty()) } else { words[0].bitcast(value.ty()) }
    }
}
