//! One cluster of blocks: its state, the turns that its warps take, and the dispatch of their operations.

use std::cell::Cell;
use std::rc::Rc;

use super::Setup;
use super::access::Place;
use super::barrier::{ClusterGate, Gate};
use super::code::{Action, Code};
use super::counters::Counters;
use super::history::Record;
use super::matrix::FragmentState;
use super::memory::{Memory, Region};
use super::order::{self, Agent, Clock, Knowledge, Queue, Stamp};
use super::report::{Fault, Log, Outcome};
use super::transaction::TransactionBarrier;
use super::warp::{Lanes, Warp, map};
use crate::ir::{Expr, Op, Special, ValueId};
use crate::{Launch, Target};

/// The first address of shared memory. It is not zero, so that a kernel which forgets to add it fails.
pub(super) const SHARED_BASE: u32 = 1024;
/// A cluster address has its block's rank, plus one, from this bit up.
pub(super) const RANK_SHIFT: u32 = 24;
/// The steps after which a warp lets the others run, in case it is spinning on something that they write.
const TURN: u64 = 1 << 16;

/// What all clusters of a launch have in common.
pub(super) struct Grid<'a> {
    pub code: &'a Code<'a>,
    pub launch: &'a Launch,
    pub target: &'a Target,
    pub setup: &'a Setup<'a>,
    /// The bits of each argument.
    pub bits: Vec<u64>,
    pub scratch: u64,
    pub is_dependent: bool,
    /// The registers of a cluster's warps. Those of constants are set once and for all.
    files: Vec<Vec<Cell<u64>>>,
}

impl<'a> Grid<'a> {
    pub(super) fn new(
        code: &'a Code<'a>,
        launch: &'a Launch,
        target: &'a Target,
        setup: &'a Setup<'a>,
        bits: Vec<u64>,
        scratch: u64,
    ) -> Self {
        let (kernel, size) = (code.kernel, code.kernel.warp_size as usize);
        let mut file = vec![Cell::new(0); code.register_count * size];
        for (value, info) in kernel.values.iter().enumerate().filter(|(value, _)| code.is_used[*value]) {
            if let Some(bits) = info.constant {
                file[code.registers[value] as usize * size..][..size].fill(Cell::new(bits));
            }
        }
        let files = vec![file; (launch.cluster * kernel.threads) as usize / size];
        Self { code, launch, target, setup, bits, scratch, is_dependent: kernel.is_dependent(), files }
    }
}

/// Whether a warp goes on to its next step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Next,
    /// It tries the step again at its next turn.
    Retry,
    /// It stays at the step until another warp moves it on.
    Park,
}

/// A warp between its turns.
pub(super) struct WarpState {
    pub step: usize,
    pub lanes: Lanes,
    pub is_parked: bool,
    saved: Vec<Lanes>,
    pub fragments: Vec<FragmentState>,
    /// The step of its latest fence of multiplies.
    pub last_fence: usize,
    /// The registers that each of its threads may use.
    pub budget: u32,
}

pub(super) struct BlockState<'a> {
    pub shared: &'a mut Region,
    /// The block's barrier, then the named ones.
    pub gates: [Gate; 16],
    /// The registers that its warpgroups have given up.
    pub spare_registers: u32,
    /// The latest access by each agent that the block does not wait for by itself before it ends.
    pub guests: Vec<Option<(Record, Place)>>,
}

pub(super) struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    /// The index in the grid of the block of rank 0.
    pub first_block: u32,
    pub memory: &'a mut Memory,
    pub log: &'a mut Log,
    pub counters: &'a mut Option<Counters>,
    pub blocks: Vec<BlockState<'a>>,
    pub warps: Vec<WarpState>,
    pub threads: Vec<Knowledge>,
    pub gate: ClusterGate,
    pub barriers: Vec<TransactionBarrier>,
    pub next_agent: Agent,
    steps_left: u64,
}

impl<'a> Cluster<'a> {
    pub(super) fn new(
        grid: &'a Grid<'a>,
        first_block: u32,
        memory: &'a mut Memory,
        shared: &'a mut [Region],
        log: &'a mut Log,
        counters: &'a mut Option<Counters>,
    ) -> Self {
        let kernel = grid.code.kernel;
        let ranks = 0..grid.launch.cluster as usize;
        shared.iter_mut().for_each(Region::forget);
        let block =
            |shared| BlockState { shared, gates: Default::default(), spare_registers: 0, guests: Vec::new() };
        let threads = |rank| {
            let mut clock = Clock::default();
            clock.learn(Stamp::start_of(rank));
            std::iter::repeat_n(Knowledge::new(Rc::new(clock)), kernel.threads as usize)
        };
        let share = grid.target.hardware.registers_per_core / kernel.threads / kernel.blocks_per_core;
        let warp = |_| WarpState {
            step: 0,
            lanes: Lanes::all(kernel.warp_size as usize),
            is_parked: false,
            saved: Vec::new(),
            fragments: vec![FragmentState::default(); kernel.fragments.len()],
            last_fence: 0,
            budget: share.min(256) / 8 * 8,
        };
        Self {
            grid,
            first_block,
            memory,
            log,
            counters,
            blocks: shared.iter_mut().map(block).collect(),
            warps: grid.files.iter().map(warp).collect(),
            threads: ranks.clone().flat_map(threads).collect(),
            gate: ClusterGate::new(grid.files.len()),
            barriers: Vec::new(),
            next_agent: Stamp::start_of(ranks.end).agent,
            steps_left: grid.setup.step_limit,
        }
    }

    pub(super) fn run(mut self) -> Outcome {
        (0..self.warps.len()).for_each(|index| self.warp(index).poison_fragments());
        while !(0..self.warps.len()).all(|index| self.has_ended(index)) {
            let before = self.steps_left;
            (0..self.warps.len()).try_for_each(|index| self.take_turn(index))?;
            if self.steps_left == before {
                return Err(self.deadlock());
            }
        }
        self.check_transactions_ended()?;
        self.check_guests_left()
    }

    pub(super) fn has_ended(&self, index: usize) -> bool {
        self.warps[index].step == self.grid.code.steps.len()
    }

    pub(super) fn warp(&self, index: usize) -> Warp<'a> {
        let (code, WarpState { step, lanes, .. }) = (self.grid.code, &self.warps[index]);
        let size = code.kernel.warp_size as usize;
        Warp { code, file: &self.grid.files[index], index, size, step: *step, lanes: *lanes }
    }

    pub(super) fn new_agent(&mut self) -> Agent {
        self.next_agent += 1;
        self.next_agent - 1
    }

    fn take_turn(&mut self, index: usize) -> Outcome {
        let mut warp = self.warp(index);
        let turn_ends = self.steps_left.saturating_sub(TURN);
        while warp.step < warp.code.steps.len() && !self.warps[index].is_parked {
            if self.steps_left == 0 {
                let message = format!("a cluster ran past the limit of {} steps", self.grid.setup.step_limit);
                return Err(self.fail(Fault::StepLimit, &warp, message));
            }
            let flow = self.step(&mut warp)?;
            self.warps[index].is_parked = flow == Flow::Park;
            if flow != Flow::Next {
                break;
            }
            self.steps_left -= 1;
            if self.steps_left == turn_ends {
                break;
            }
        }
        (self.warps[index].step, self.warps[index].lanes) = (warp.step, warp.lanes);
        Ok(())
    }

    fn step(&mut self, warp: &mut Warp<'a>) -> Outcome<Flow> {
        let saved = &mut self.warps[warp.index].saved;
        let mut next = warp.step + 1;
        let mut narrow = |lanes: Lanes, exit| {
            next = if lanes.is_empty() { exit } else { next };
            lanes
        };
        match warp.code.steps[warp.step].action {
            Action::Run => match self.operate(warp)? {
                Flow::Next => {}
                stay => return Ok(stay),
            },
            Action::Enter => saved.push(warp.lanes),
            Action::Leave => warp.lanes = saved.pop().expect("each Leave follows its Enter"),
            Action::Keep { condition, exit } => warp.lanes = narrow(warp.holding(condition), exit),
            Action::Flip { exit } => {
                warp.lanes = narrow(Lanes(saved[saved.len() - 1].0 ^ warp.lanes.0), exit)
            }
            Action::Start { index, start } => map(warp.row(index), [warp.row(start)], |[start]| start),
            Action::KeepBelow { index, end, exit } => {
                let (index, end) = (warp.row(index), warp.row(end));
                warp.lanes = narrow(warp.lanes.filter(|lane| index[lane] < end[lane]), exit);
            }
            Action::Advance { index, step } => {
                let index = warp.row(index);
                map(index, [index, warp.row(step)], |[index, step]| index.wrapping_add(step));
                if warp.lanes.iter().any(|lane| index[lane].get() > u32::MAX.into()) {
                    return Err(self.fail(Fault::Undefined, warp, "a loop's index passes 2^32".into()));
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
            let message =
                format!("only {} of a warp's {} lanes get here", warp.lanes.iter().count(), warp.size);
            return Err(self.fail(Fault::Divergence, warp, message));
        }
        match *op {
            Op::Pure(ref expr) => self.compute(warp, expr),
            Op::Get(variable) => map(warp.result(0), [warp.register(variable.index())], |[bits]| bits),
            Op::Set(variable, value) => warp.assign(warp.register(variable.index()), warp.row(value)),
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
                order::fence(running(&mut self.threads, warp));
            }

            Op::WarpBarrier => self.warp_barrier(warp),
            Op::BlockBarrier => return self.block_barrier(warp),
            Op::NamedBarrier { id, threads, wait } => return self.named_barrier(warp, id, threads, wait),
            Op::ClusterArrive { release } => self.cluster_arrive(warp, release)?,
            Op::ClusterWait => return Ok(self.cluster_wait(warp)),
            Op::InitBarrier { barrier, arrivals } => self.init_barrier(warp, barrier, arrivals)?,
            Op::FenceBarrierInit => self.fence_barrier_init(warp),
            Op::Arrive { barrier, bytes, remote } => self.arrive(warp, barrier, bytes, remote)?,
            Op::WaitBarrier { barrier, parity } => return self.wait_barrier(warp, barrier, parity),

            Op::PrefetchTensorMap(_) | Op::PrefetchBox { .. } | Op::LaunchDependents => {}
            Op::WaitForPrevious => {
                order::update(running(&mut self.threads, warp), |clock| clock.learn(Stamp::EARLIER_KERNELS));
            }
            Op::RegisterBudget { registers, increase } => return self.set_budget(warp, registers, increase),

            Op::Fill(fragment, value) => self.fill(warp, fragment, value)?,
            Op::GetSlot(fragment, slot) => self.get_slot(warp, fragment, slot),
            Op::SetSlot(fragment, slot, value) => self.set_slot(warp, fragment, slot, value),
            Op::LoadFragment(ref access) => self.move_fragment(warp, access, false)?,
            Op::StoreFragment(ref access) => self.move_fragment(warp, access, true)?,
            Op::Multiply { sum, ref a, ref b, keep } => return self.multiply(warp, sum, [a, b], keep),
            Op::FenceMultiplies => self.fence_multiplies(warp),
        }
        Ok(Flow::Next)
    }

    fn compute(&self, warp: &Warp, expr: &Expr) {
        let (kernel, out) = (warp.code.kernel, warp.result(0));
        let uniform = |bits: u64| out.iter().for_each(|cell| cell.set(bits));
        let first_thread = || (warp.thread(0) % kernel.threads as usize) as u64;
        match *expr {
            Expr::Parameter(index) => {
                uniform(self.grid.bits[index] & kernel.type_of(warp.instruction().results[0]).mask());
            }
            Expr::Special(Special::Thread) => {
                out.iter().zip(first_thread()..).for_each(|(cell, id)| cell.set(id))
            }
            Expr::Special(Special::Warp) => uniform(first_thread() / warp.size as u64),
            Expr::Special(Special::Block) => uniform(u64::from(self.first_block) + warp.rank() as u64),
            Expr::Special(Special::Blocks) => uniform(self.grid.launch.blocks.into()),
            Expr::Special(Special::SharedBase) => uniform(SHARED_BASE.into()),
            // The builder adds constant offsets afterwards, so the address alone may be below zero.
            Expr::InBlock(address, rank) => {
                map(out, [warp.row(address), warp.row(rank)], |[address, rank]| {
                    (address as u32).wrapping_add((rank.min(127) as u32 + 1) << RANK_SHIFT).into()
                })
            }
            _ => warp.compute(expr),
        }
    }

    fn shuffle(&mut self, warp: &Warp, value: ValueId, source: ValueId) -> Outcome {
        for lane in warp.lanes.iter() {
            let source = warp.get(source, lane);
            let Some(cell) = warp.row(value).get(source as usize) else {
                let message = format!("lane {lane} reads lane {source} of a warp of {}", warp.size);
                return Err(self.fail(Fault::Undefined, warp, message));
            };
            warp.result(0)[lane].set(cell.get());
        }
        Ok(())
    }

    fn commit(&mut self, warp: &Warp, queue: Queue) {
        running(&mut self.threads, warp).for_each(|thread| thread.commit(queue));
    }

    fn wait(&mut self, warp: &Warp, queue: Queue, pending: u32) {
        running(&mut self.threads, warp).for_each(|thread| thread.wait(queue, pending));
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

/// What each running lane of a warp knows.
pub(super) fn running<'t>(
    threads: &'t mut [Knowledge],
    warp: &Warp,
) -> impl Iterator<Item = &'t mut Knowledge> + use<'t> {
    let lanes = warp.lanes;
    let all = threads[warp.thread(0)..][..warp.size].iter_mut().enumerate();
    all.filter_map(move |(lane, thread)| lanes.has(lane).then_some(thread))
}

/// Whether all lanes of a warp must reach it together.
fn is_collective(op: &Op) -> bool {
    matches!(
        op,
        Op::Pure(Expr::Special(Special::Warp))
            | Op::LoadMatrices { .. }
            | Op::StoreMatrices { .. }
            | Op::Shuffle { .. }
            | Op::Elect
            | Op::WarpBarrier
            | Op::BlockBarrier
            | Op::NamedBarrier { .. }
            | Op::ClusterArrive { .. }
            | Op::ClusterWait
            | Op::RegisterBudget { .. }
            | Op::LoadFragment(_)
            | Op::StoreFragment(_)
            | Op::Multiply { .. }
            | Op::FenceMultiplies
            | Op::CommitMultiplies
            | Op::WaitMultiplies(_)
    )
}
