//! One step of one warp: control flow, and the dispatch of every other operation.

use super::cluster::{Cluster, Flow};
use super::code::Action;
use super::order::{self, Queue, Stamp};
use super::place::{self, SHARED_BASE};
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Warp, map};
use crate::ir::{Expr, Op, Special, ValueId, VariableId};

impl<'a> Cluster<'a> {
    pub(super) fn step(&mut self, warp: &mut Warp<'a>) -> Outcome<Flow> {
        let entered = &mut self.warps[warp.index].entered;
        let mut next = warp.step + 1;
        let mut narrow = |lanes: Lanes, exit| {
            if lanes.is_empty() {
                next = exit;
            }
            lanes
        };
        match warp.code.steps[warp.step].action {
            Action::Run => match self.operate(warp)? {
                Flow::Next => {}
                stay => return Ok(stay),
            },
            Action::Enter => entered.push(warp.lanes),
            Action::Leave => warp.lanes = entered.pop().expect("each Leave follows its Enter"),
            Action::Keep { condition, exit } => warp.lanes = narrow(warp.holding(condition), exit),
            Action::Flip { exit } => {
                warp.lanes = narrow(entered[entered.len() - 1].without(warp.lanes), exit)
            }
            Action::Start { index, start } => {
                map(warp.register_of(index), [warp.register_of(start)], |[start]| start)
            }
            Action::KeepBelow { index, end, exit } => {
                let (index, end) = (warp.register_of(index), warp.register_of(end));
                warp.lanes = narrow(warp.lanes.filter(|lane| index[lane] < end[lane]), exit);
            }
            Action::Advance { index, step } => {
                let index = warp.register_of(index);
                map(index, [index, warp.register_of(step)], |[index, step]| index.wrapping_add(step));
                if warp.lanes.iter().any(|lane| index[lane].get() > u32::MAX.into()) {
                    return Err(self.fail(Fault::Undefined, &*warp, "a loop's index passes 2^32"));
                }
            }
            Action::Repeat { top } => next = top,
        }
        warp.step = next;
        Ok(Flow::Next)
    }

    fn operate(&mut self, warp: &Warp<'a>) -> Outcome<Flow> {
        let op = &warp.instruction().op;
        if !warp.is_whole() && is_collective(op) {
            let message = format!("only {} of a warp's {} lanes get here", warp.lanes.count(), warp.size);
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        match *op {
            Op::Pure(ref expr) => self.compute(warp, expr),
            Op::Get(variable) => self.get(warp, variable)?,
            Op::Set(variable, value) => self.set(warp, variable, value),
            Op::If { .. } | Op::For { .. } | Op::While { .. } => unreachable!("control flow is flattened"),

            Op::Load(ref access) => self.load(warp, access)?,
            Op::Store(ref access, ref words) => self.store(warp, access, words)?,
            Op::AtomicAdd(ref access, value) => self.atomic_add(warp, access, value)?,
            Op::BufferStore { base, size, offset, bytes, ref words } => {
                self.buffer_store(warp, [base, size, offset], bytes, words)?;
            }
            Op::LoadMatrices { address, offset, transposed } => {
                self.load_matrices(warp, address, offset, transposed)?;
            }
            Op::StoreMatrices { address, offset, transposed, ref words } => {
                self.store_matrices(warp, address, offset, transposed, words)?;
            }
            Op::Shuffle { value, lane } => self.shuffle(warp, value, lane)?,
            Op::Elect => (0..warp.size).for_each(|lane| warp.result(0)[lane].set((lane == 0).into())),

            Op::CopyAsync { ref shared, ref global, valid } => {
                self.copy_async(warp, shared, global, valid)?
            }
            Op::TensorLoad { ref copy, barrier, multicast } => {
                self.tensor_load(warp, copy, barrier, multicast)?
            }
            Op::TensorStore(ref copy) => self.tensor_store(warp, copy)?,
            Op::StoreAsync { address, barrier, ref words } => {
                self.store_async(warp, address, barrier, words)?
            }
            Op::CommitCopies => self.commit(warp, Queue::Copies),
            Op::CommitStores => self.commit(warp, Queue::Stores),
            Op::CommitMultiplies => self.commit(warp, Queue::Multiplies),
            Op::WaitCopies(pending) => self.wait(warp, Queue::Copies, pending),
            Op::WaitStores(pending) => self.wait(warp, Queue::Stores, pending),
            Op::WaitMultiplies(pending) => self.wait(warp, Queue::Multiplies, pending),
            Op::FenceProxy => {
                self.fence_barrier_init(warp);
                order::fence(warp.running(&mut self.threads));
            }

            Op::WarpBarrier => self.warp_barrier(warp),
            Op::BlockBarrier => return self.block_barrier(warp),
            Op::NamedBarrier { id, threads, wait } => return self.named_barrier(warp, id, threads, wait),
            Op::ClusterArrive { release } => self.cluster_arrive(warp, release)?,
            Op::ClusterWait => return Ok(self.cluster_wait(warp)),
            Op::InitBarrier { barrier, arrivals } => self.init_barrier(warp, barrier, arrivals)?,
            Op::FenceBarrierInit => self.fence_barrier_init(warp),
            Op::Arrive { barrier, bytes, remote } => self.arrive(warp, barrier, bytes, remote)?,
            Op::WaitBarrier { barrier, parity, cluster_scope } => {
                return self.wait_barrier(warp, barrier, parity, cluster_scope);
            }

            Op::Signal(address) => self.signal(warp, address)?,
            Op::AwaitSignal(address) => self.await_signal(warp, address)?,

            Op::Clock | Op::CachePolicy(_) => warp.lanes.iter().for_each(|lane| warp.result(0)[lane].set(0)),
            Op::PrefetchTensorMap(_) | Op::PrefetchBox { .. } | Op::SleepUntil(_) | Op::LaunchDependents => {}
            Op::Prefetch(_) => {}
            Op::WaitForPrevious => {
                order::update(warp.running(&mut self.threads), |clock| clock.learn(Stamp::EARLIER_KERNELS));
            }
            Op::RegisterBudget { registers, increase } => return self.set_budget(warp, registers, increase),

            Op::Fill(fragment, value) => self.fill(warp, fragment, value)?,
            Op::GetSlot(fragment, slot) => self.get_slot(warp, fragment, slot)?,
            Op::SetSlot(fragment, slot, value) => self.set_slot(warp, fragment, slot, value),
            Op::FragmentLength(fragment) => {
                let slots = warp.fragment(fragment).len() / warp.size;
                warp.result(0).iter().for_each(|cell| cell.set(slots as u64));
            }
            Op::GetElement(fragment, index) => self.get_element(warp, fragment, index)?,
            Op::SetElement(fragment, index, value) => self.set_element(warp, fragment, index, value),
            Op::AssertUniform { ref values, alignment } => self.assert_uniform(warp, values, alignment)?,
            Op::LoadFragment(ref access) => self.load_fragment(warp, access)?,
            Op::StoreFragment(ref access) => self.store_fragment(warp, access)?,
            Op::Multiply { accumulator, ref a, ref b, keep } => {
                return self.multiply(warp, accumulator, [a, b], keep);
            }
            Op::FenceMultiplies => self.fence_multiplies(warp),
        }
        Ok(Flow::Next)
    }

    /// Computes what depends on the launch and on where the warp runs, and leaves the rest to the warp.
    fn compute(&self, warp: &Warp, expr: &Expr) {
        let kernel = warp.code.kernel;
        let uniform = |bits: u64| warp.result(0).iter().for_each(|cell| cell.set(bits));
        let first_thread = || (warp.thread(0) - warp.rank * kernel.threads as usize) as u64;
        match *expr {
            Expr::Parameter(index) => {
                uniform(self.grid.bits[index] & kernel.type_of(warp.instruction().results[0]).mask());
            }
            Expr::Special(Special::Thread) => {
                warp.result(0).iter().zip(first_thread()..).for_each(|(cell, thread)| cell.set(thread));
            }
            Expr::Special(Special::Warp) => uniform(first_thread() / warp.size as u64),
            Expr::Special(Special::Block) => uniform(u64::from(self.first_block) + warp.rank as u64),
            Expr::Special(Special::Blocks) => uniform(self.grid.launch.blocks.into()),
            Expr::Special(Special::SharedBase) => uniform(SHARED_BASE.into()),
            Expr::InBlock(address, rank) => {
                let rows = [warp.register_of(address), warp.register_of(rank)];
                map(warp.result(0), rows, |[address, rank]| place::in_block(address, rank));
            }
            _ => warp.compute(expr),
        }
    }

    /// A variable that was made in a branch has no value in the lanes that did not take it.
    #[inline]
    fn get(&mut self, warp: &Warp, variable: VariableId) -> Outcome {
        map(warp.result(0), [warp.register(variable.index())], |[bits]| bits);
        let unset = warp.lanes.without(self.warps[warp.index].assigned[variable.index()]);
        if unset.is_empty() {
            return Ok(());
        }
        self.report(
            Fault::Uninitialised,
            &[warp.site(unset.first()).into()],
            "a variable is read before it is set",
        )
    }

    #[inline]
    fn set(&mut self, warp: &Warp, variable: VariableId, value: ValueId) {
        warp.assign(warp.register(variable.index()), warp.register_of(value));
        let assigned = &mut self.warps[warp.index].assigned[variable.index()];
        *assigned = assigned.union(warp.lanes);
    }

    fn shuffle(&mut self, warp: &Warp, value: ValueId, source: ValueId) -> Outcome {
        for lane in warp.lanes.iter() {
            let source = warp.get(source, lane);
            let Some(cell) = warp.register_of(value).get(source as usize) else {
                let message = format!("lane {lane} reads lane {source} of a warp of {}", warp.size);
                return Err(self.fail(Fault::Undefined, warp, message));
            };
            warp.result(0)[lane].set(cell.get());
        }
        Ok(())
    }

    fn commit(&mut self, warp: &Warp, queue: Queue) {
        warp.running(&mut self.threads).for_each(|thread| thread.commit(queue));
    }

    fn wait(&mut self, warp: &Warp, queue: Queue, pending: u32) {
        warp.running(&mut self.threads).for_each(|thread| thread.wait(queue, pending));
    }

    fn assert_uniform(&mut self, warp: &Warp, values: &[(ValueId, &str)], alignment: u32) -> Outcome {
        for &(value, name) in values {
            if !self.uniform(&[*warp], value, name)?.is_multiple_of(alignment.into()) {
                return Err(self.fail(
                    Fault::Misaligned,
                    warp,
                    format!("{name} is not a multiple of {alignment} bytes"),
                ));
            }
        }
        Ok(())
    }

    /// The value that all running lanes of the warps must agree on.
    pub(super) fn uniform(&mut self, warps: &[Warp], value: ValueId, what: &str) -> Outcome<u64> {
        let bits = warps[0].get(value, warps[0].lanes.first());
        match warps.iter().find(|warp| warp.lanes.iter().any(|lane| warp.get(value, lane) != bits)) {
            Some(warp) => Err(self.fail(Fault::Divergence, warp, format!("the lanes disagree on {what}"))),
            None => Ok(bits),
        }
    }
}

/// Whether all lanes of a warp must reach it together.
fn is_collective(op: &Op) -> bool {
    matches!(
        op,
        Op::LoadMatrices { .. }
            | Op::StoreMatrices { .. }
            | Op::Shuffle { .. }
            | Op::Elect
            | Op::WarpBarrier
            | Op::BlockBarrier
            | Op::NamedBarrier { .. }
            | Op::ClusterArrive { .. }
            | Op::ClusterWait
            | Op::AwaitSignal(_)
            | Op::RegisterBudget { .. }
            | Op::AssertUniform { .. }
            | Op::LoadFragment(_)
            | Op::StoreFragment(_)
            | Op::Multiply { .. }
            | Op::FenceMultiplies
            | Op::CommitMultiplies
            | Op::WaitMultiplies(_)
    )
}
