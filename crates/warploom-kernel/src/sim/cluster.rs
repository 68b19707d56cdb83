//! One cluster of blocks: its state, and the turns that its warps take.

use std::rc::Rc;

use super::access::OutlivingAccesses;
use super::barrier::{BLOCK_BARRIERS, BlockBarrier, ClusterBarrier};
use super::counters::Counters;
use super::fragment::FragmentState;
use super::grid::Grid;
use super::mbarrier::Mbarrier;
use super::memory::{Memory, Region};
use super::order::{Agents, Clock, Stamp, ThreadClock};
use super::report::{Fault, Log, Outcome};
use super::signal::Signals;
use super::warp::{Lanes, Warp};
use super::warpgroup;

/// The steps after which a warp lets the others run, in case it is spinning on something that they write.
const TIME_SLICE: u64 = 1 << 16;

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
    lanes: Lanes,
    pub is_parked: bool,
    /// The lanes that entered each open branch and loop, outermost first.
    pub entered: Vec<Lanes>,
    /// The lanes that have set each variable.
    pub assigned: Vec<Lanes>,
    pub fragments: Vec<FragmentState>,
    /// The step of its latest fence of multiplies.
    pub last_fence: usize,
    /// The registers that each of its threads may use.
    pub budget: u32,
}

pub(super) struct BlockState<'a> {
    pub shared: &'a mut Region,
    /// The block's barrier, then the named ones.
    pub barriers: [BlockBarrier; BLOCK_BARRIERS],
    /// The registers that its warpgroups have given up.
    pub spare_registers: u32,
    pub outliving: OutlivingAccesses,
}

pub(super) struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    /// The index in the grid of the block of rank 0.
    pub first_block: u32,
    pub memory: &'a mut Memory,
    pub signals: &'a mut Signals,
    pub log: &'a mut Log,
    pub counters: Option<&'a mut Counters>,
    pub blocks: Vec<BlockState<'a>>,
    pub warps: Vec<WarpState>,
    pub threads: Vec<ThreadClock>,
    pub cluster_barrier: ClusterBarrier,
    pub mbarriers: Vec<Mbarrier>,
    pub agents: Agents,
    steps_left: u64,
}

impl<'a> Cluster<'a> {
    /// `shared` has a region for each block, in which the previous cluster may have left anything.
    pub(super) fn new(
        grid: &'a Grid<'a>,
        first_block: u32,
        memory: &'a mut Memory,
        shared: &'a mut [Region],
        signals: &'a mut Signals,
        log: &'a mut Log,
        counters: Option<&'a mut Counters>,
    ) -> Self {
        let (kernel, blocks) = (grid.code.kernel, shared.len());
        let block = |shared: &'a mut Region| {
            shared.forget();
            BlockState {
                shared,
                barriers: Default::default(),
                spare_registers: 0,
                outliving: OutlivingAccesses::default(),
            }
        };
        let warp = |_| WarpState {
            step: 0,
            lanes: Lanes::all(kernel.warp_size as usize),
            is_parked: false,
            entered: Vec::new(),
            assigned: vec![Lanes::NONE; kernel.variables.len()],
            fragments: vec![FragmentState::default(); kernel.fragments.len()],
            last_fence: 0,
            budget: warpgroup::first_budget(kernel, grid.target),
        };
        let threads = |rank| {
            let mut clock = Clock::default();
            clock.learn(Stamp::start_of(rank));
            std::iter::repeat_n(ThreadClock::new(Rc::new(clock)), kernel.threads as usize)
        };
        Self {
            grid,
            first_block,
            memory,
            signals,
            log,
            counters,
            blocks: shared.iter_mut().map(block).collect(),
            warps: grid.files.iter().map(warp).collect(),
            threads: (0..blocks).flat_map(threads).collect(),
            cluster_barrier: ClusterBarrier::new(grid.files.len()),
            mbarriers: Vec::new(),
            agents: Agents::new(blocks),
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
        self.end_signals()?;
        self.check_outliving_ended()
    }

    pub(super) fn has_ended(&self, index: usize) -> bool {
        self.warps[index].step == self.grid.code.steps.len()
    }

    /// A warp as it was at the end of its last turn.
    pub(super) fn warp(&self, index: usize) -> Warp<'a> {
        let (code, WarpState { step, lanes, .. }) = (&self.grid.code, &self.warps[index]);
        let size = code.kernel.warp_size as usize;
        Warp {
            code,
            file: &self.grid.files[index],
            first_block: self.first_block,
            rank: index * size / code.kernel.threads as usize,
            index,
            size,
            step: *step,
            lanes: *lanes,
        }
    }

    /// Lets the warps that are parked with the running one go on.
    pub(super) fn move_on(&mut self, warp: &Warp, warps: impl IntoIterator<Item = usize>) -> Flow {
        for index in warps.into_iter().filter(|&index| index != warp.index) {
            self.warps[index].step += 1;
            self.warps[index].is_parked = false;
        }
        Flow::Next
    }

    fn take_turn(&mut self, index: usize) -> Outcome {
        if self.warps[index].is_parked {
            return Ok(());
        }
        let (mut warp, turn_ends) = (self.warp(index), self.steps_left.saturating_sub(TIME_SLICE));
        while warp.step < warp.code.steps.len() {
            if self.steps_left == 0 {
                let message = format!("a cluster ran past the limit of {} steps", self.grid.setup.step_limit);
                return Err(self.fail(Fault::StepLimit, &warp, message));
            }
            let flow = self.step(&mut warp)?;
            if flow != Flow::Next {
                self.warps[index].is_parked = flow == Flow::Park;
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
}
