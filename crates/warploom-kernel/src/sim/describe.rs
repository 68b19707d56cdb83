//! Putting a cluster's state into the words of a finding.

use super::access::{Actor, Home, Place};
use super::cluster::Cluster;
use super::history::{Effect, Record};
use super::memory::Memory;
use super::report::{Event, Fault, Finding, Outcome, Stopped};
use super::warp::Warp;
use crate::ir::{Expr, FragmentId, FragmentType, Op};
use crate::{Argument, Space};

/// What people call an operation.
pub(super) fn operation_name(op: &Op) -> &'static str {
    match op {
        Op::Pure(Expr::Special(_)) => "index query",
        Op::Pure(_) | Op::Get(_) | Op::Set(..) | Op::GetSlot(..) | Op::SetSlot(..) => "arithmetic",
        Op::If { .. } => "branch",
        Op::For { .. } | Op::While { .. } => "loop",
        Op::Load(_) => "load",
        Op::Store(..) | Op::BufferStore { .. } => "store",
        Op::AtomicAdd(..) => "atomic add",
        Op::LoadMatrices { .. } | Op::LoadFragment(_) => "matrix load",
        Op::StoreMatrices { .. } | Op::StoreFragment(_) => "matrix store",
        Op::Shuffle { .. } => "shuffle",
        Op::Elect => "election",
        Op::CopyAsync { .. } => "asynchronous copy",
        Op::CommitCopies => "commit of copies",
        Op::WaitCopies(_) => "wait for copies",
        Op::PrefetchTensorMap(_) | Op::PrefetchBox { .. } => "prefetch",
        Op::TensorLoad { .. } => "tensor load",
        Op::TensorStore(_) => "tensor store",
        Op::CommitStores => "commit of stores",
        Op::WaitStores(_) => "wait for stores",
        Op::FenceProxy => "proxy fence",
        Op::WarpBarrier => "warp barrier",
        Op::BlockBarrier => "block barrier",
        Op::NamedBarrier { .. } => "named barrier",
        Op::ClusterArrive { .. } => "arrival at the cluster",
        Op::ClusterWait => "wait for the cluster",
        Op::InitBarrier { .. } => "barrier initialisation",
        Op::FenceBarrierInit => "barrier initialisation fence",
        Op::Arrive { .. } => "arrival",
        Op::WaitBarrier { .. } => "wait for a phase",
        Op::StoreAsync { .. } => "asynchronous store",
        Op::LaunchDependents => "launch of dependents",
        Op::WaitForPrevious => "wait for earlier kernels",
        Op::RegisterBudget { .. } => "register budget",
        Op::Fill(..) => "fill",
        Op::Multiply { .. } => "multiply",
        Op::FenceMultiplies => "multiply fence",
        Op::CommitMultiplies => "commit of multiplies",
        Op::WaitMultiplies(_) => "wait for multiplies",
    }
}

impl Cluster<'_> {
    /// Notes a fault among some accesses, unless their lines have shown it before.
    #[cold]
    pub(super) fn report(&mut self, fault: Fault, accesses: &[(Record, Place)], message: &str) -> Outcome {
        let line = |index: usize| self.grid.code.steps[accesses[index].0.step as usize].instruction.at;
        if !self.log.is_new(fault, [line(0), line(accesses.len() - 1)]) {
            return Ok(());
        }
        let events = accesses.iter().map(|(record, place)| self.access_event(record, *place)).collect();
        self.log.add(self.finding(fault, message.into(), events))
    }

    /// The same for what warps do without touching memory.
    #[cold]
    pub(super) fn report_warps(&mut self, fault: Fault, warps: &[Warp], message: &str) -> Outcome {
        if !self.log.is_new(fault, [0, warps.len() - 1].map(|index| warps[index].instruction().at)) {
            return Ok(());
        }
        let events = warps.iter().map(|warp| self.warp_event(warp)).collect();
        self.log.add(self.finding(fault, message.into(), events))
    }

    /// Ends the run at a warp's step.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault, warp: &Warp, message: String) -> Stopped {
        self.fail_among(fault, &[*warp], message)
    }

    #[cold]
    pub(super) fn fail_among(&mut self, fault: Fault, warps: &[Warp], message: String) -> Stopped {
        let events = warps.iter().map(|warp| self.warp_event(warp)).collect();
        self.log.stop(self.finding(fault, message, events))
    }

    /// Ends the run at an access.
    #[cold]
    pub(super) fn fail_at(&mut self, fault: Fault, actor: &Actor, place: Place, message: String) -> Stopped {
        let event = self.access_event(&self.record(actor, place, 0, Effect::Read), place);
        self.log.stop(self.finding(fault, message, vec![event]))
    }

    #[cold]
    pub(super) fn out_of_bounds(&mut self, actor: &Actor, place: Place, bytes: u32) -> Stopped {
        let extent = match place.home {
            Home::Global(window) => self.memory.region(window).map(|region| (region.bytes, "allocation")),
            Home::Shared(rank) => self.blocks.get(rank).map(|block| (block.shared.bytes, "shared memory")),
        };
        let message = match extent {
            Some((size, what)) => {
                format!("{bytes} bytes at {} lie outside the {what} of {size} bytes", place.offset)
            }
            None => "the address points to no memory".into(),
        };
        self.fail_at(Fault::OutOfBounds, actor, place, message)
    }

    /// Ends the run with what the first warp at each step of each block is waiting for.
    #[cold]
    pub(super) fn deadlock(&mut self) -> Stopped {
        let mut stuck: Vec<_> = (0..self.warps.len())
            .filter(|&index| !self.has_ended(index))
            .map(|index| self.warp(index))
            .collect();
        let message =
            format!("{} warps wait for ever, and {} have ended", stuck.len(), self.warps.len() - stuck.len());
        stuck.dedup_by_key(|warp| (warp.rank(), warp.step));
        let events = stuck.iter().map(|warp| self.wait_event(warp)).collect();
        self.log.stop(self.finding(Fault::Deadlock, message, events))
    }

    fn wait_event(&mut self, warp: &Warp) -> Event {
        let (mut event, lane) = (self.warp_event(warp), warp.lanes.first());
        let block = &self.blocks[warp.rank()];
        let gate = |id: usize| {
            format!("{} of {} threads have come", block.gates[id].arrived, block.gates[id].needed)
        };
        let reason = match warp.instruction().op {
            Op::BlockBarrier => gate(0),
            Op::NamedBarrier { id, .. } => gate(warp.get(id, lane) as usize),
            Op::ClusterWait => format!("{} warps have not arrived", self.stragglers(warp)),
            Op::RegisterBudget { registers, .. } => {
                let had = self.warps[warp.index].budget;
                format!(
                    "from {had} to {registers} a thread, with {} spare in the block",
                    block.spare_registers
                )
            }
            Op::Multiply { .. } => "the rest of the warpgroup has not come".into(),
            Op::WaitBarrier { barrier, .. } => {
                let place = Place::new(Space::Shared, warp.get(barrier, lane), warp.rank());
                self.locate(&mut event, warp.step, place);
                self.barrier_at(place).map(|index| &self.barriers[index]).map_or_else(
                    String::new,
                    |barrier| {
                        format!(
                            "phase {} lacks {} arrivals and {} bytes",
                            barrier.phase, barrier.pending, barrier.balance
                        )
                    },
                )
            }
            _ => return event,
        };
        event.operation += &format!(" ({reason})");
        event
    }

    /// Whether a step's accesses go on after the thread has passed it.
    pub(super) fn is_asynchronous(&self, step: u32) -> bool {
        matches!(
            self.grid.code.steps[step as usize].instruction.op,
            Op::CopyAsync { .. }
                | Op::TensorLoad { .. }
                | Op::TensorStore(_)
                | Op::StoreAsync { .. }
                | Op::Multiply { .. }
        )
    }

    fn finding(&self, fault: Fault, message: String, events: Vec<Event>) -> Finding {
        Finding::new(fault, &self.grid.code.kernel.name, message, events)
    }

    fn event(&self, first_block: u32, thread: u32, step: usize) -> Event {
        let (threads, step) = (self.grid.code.kernel.threads, &self.grid.code.steps[step]);
        Event {
            block: first_block + thread / threads,
            thread: thread % threads,
            role: step.role,
            operation: operation_name(&step.instruction.op).into(),
            buffer: None,
            byte: 0,
            element: 0,
            at: step.instruction.at,
        }
    }

    fn warp_event(&self, warp: &Warp) -> Event {
        self.event(self.first_block, warp.thread(warp.lanes.iter().next().unwrap_or(0)) as u32, warp.step)
    }

    fn access_event(&self, record: &Record, place: Place) -> Event {
        let mut event = self.event(record.cluster, record.thread.into(), record.step as usize);
        self.locate(&mut event, record.step as usize, place);
        event
    }

    /// Fills in the buffer and the element.
    fn locate(&self, event: &mut Event, step: usize, place: Place) {
        let (name, start) = match place.home {
            Home::Global(window) => self.global_buffer(window, place.offset),
            Home::Shared(rank) => {
                let (name, start) = self.shared_buffer(place.offset);
                let owner = self.first_block + rank as u32;
                (if owner == event.block { name } else { format!("block {owner}'s {name}") }, start)
            }
        };
        (event.buffer, event.byte) = (Some(name), place.offset - start);
        event.element = event.byte.div_euclid(self.element_bytes(step).into());
    }

    /// The name and the start of the bound buffer that is nearest to a byte of an allocation.
    fn global_buffer(&self, window: usize, offset: i64) -> (String, i64) {
        let setup = self.grid.setup;
        let starts = setup.buffers.iter().map(|&address| Memory::split(address)).enumerate();
        let nearest = starts
            .filter(|(_, (its_window, _))| *its_window == window)
            .min_by_key(|(_, (_, start))| (*start > offset, start.abs_diff(offset)));
        match nearest {
            Some((index, (_, start))) => (
                setup.names.get(index).map_or_else(|| format!("buffer {index}"), |name| name.to_string()),
                start,
            ),
            None if Memory::split(self.grid.scratch).0 == window => ("scratch".into(), 0),
            None => ("global memory".into(), 0),
        }
    }

    fn shared_buffer(&self, offset: i64) -> (String, i64) {
        let buffers = self.grid.code.kernel.shared.iter();
        let holders: Vec<_> = buffers
            .filter(|buffer| (0..buffer.bytes.into()).contains(&(offset - i64::from(buffer.offset))))
            .collect();
        let names: Vec<_> = holders.iter().map(|buffer| buffer.name.as_str()).collect();
        holders.first().map_or(("shared memory".into(), 0), |first| (names.join("/"), first.offset.into()))
    }

    /// The size of what a step counts as one element.
    fn element_bytes(&self, step: usize) -> u32 {
        let fragment = |id: FragmentId| -> &FragmentType { &self.grid.code.kernel.fragments[id.index()] };
        match &self.grid.code.steps[step].instruction.op {
            Op::Load(access) | Op::Store(access, _) | Op::AtomicAdd(access, _) => access.bytes,
            Op::CopyAsync { shared, .. } => shared.bytes,
            Op::BufferStore { bytes, .. } => *bytes,
            Op::StoreAsync { words, .. } => 4 * words.len() as u32,
            Op::LoadMatrices { .. } | Op::StoreMatrices { .. } => 2,
            Op::LoadFragment(access) | Op::StoreFragment(access) => {
                let FragmentType { atom, role } = fragment(access.fragment);
                atom.dtype(*role).bytes()
            }
            Op::Multiply { sum, .. } => fragment(*sum).atom.input.bytes(),
            Op::TensorLoad { copy, .. } | Op::TensorStore(copy) => {
                match &self.grid.launch.arguments[copy.map] {
                    Argument::TensorMap(map) => map.element_bytes,
                    _ => 1,
                }
            }
            _ => crate::Barrier::BYTES,
        }
    }
}
