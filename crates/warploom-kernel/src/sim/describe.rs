//! Putting a cluster's state into the words of a finding.

use super::cluster::Cluster;
use super::place::{Place, RegionId};
use super::report::{Event, Fault, Finding, Outcome, Stopped};
use super::warp::{Site, Warp};
use crate::ir::{FragmentId, FragmentType, Op};
use crate::{Argument, Barrier};

/// A thread that a finding names, with the memory that it touches, if any. It becomes an [`Event`].
#[derive(Clone, Copy)]
pub(super) struct Witness {
    site: Site,
    place: Option<Place>,
}

impl Site {
    #[inline]
    pub(super) fn at(self, place: Place) -> Witness {
        Witness { site: self, place: Some(place) }
    }
}

impl From<Site> for Witness {
    fn from(site: Site) -> Self {
        Self { site, place: None }
    }
}

/// A warp's first running lane speaks for it.
impl From<&Warp<'_>> for Witness {
    fn from(warp: &Warp) -> Self {
        warp.site(warp.lanes.iter().next().unwrap_or(0)).into()
    }
}

/// What people call an operation.
pub(super) fn operation_name(op: &Op) -> &'static str {
    match op {
        Op::Pure(_) | Op::Get(_) | Op::Set(..) | Op::GetSlot(..) | Op::SetSlot(..) => "arithmetic",
        Op::FragmentLength(_) | Op::GetElement(..) | Op::SetElement(..) => "map of a matrix",
        Op::AssertUniform { .. } => "matrix operation",
        Op::If { .. } => "branch",
        Op::For { .. } | Op::While { .. } => "loop",
        Op::Load(_) => "load",
        Op::Store(..) | Op::BufferStore { .. } => "store",
        Op::AtomicAdd(..) => "atomic add",
        Op::LoadMatrices { .. } | Op::LoadFragment(_) => "matrix load",
        Op::StoreMatrices { .. } | Op::StoreFragment(_) => "matrix store",
        Op::Shuffle { .. } => "shuffle",
        Op::Elect => "election",
        Op::Clock | Op::SleepUntil(_) | Op::CachePolicy(_) => "hint",
        Op::CopyAsync { .. } => "asynchronous copy",
        Op::CommitCopies => "commit of copies",
        Op::WaitCopies(_) => "wait for copies",
        Op::Prefetch(_) | Op::PrefetchTensorMap(_) | Op::PrefetchBox { .. } => "prefetch",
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
        Op::Signal(_) => "signal",
        Op::AwaitSignal(_) => "wait for a signal",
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
    /// Notes a fault that the kernel can run on from, unless the same lines have shown it before.
    #[cold]
    pub(super) fn report(&mut self, fault: Fault, witnesses: &[Witness], message: &str) -> Outcome {
        let line = |index: usize| self.grid.code.steps[witnesses[index].site.step()].instruction.at;
        if !self.log.is_new(fault, [line(0), line(witnesses.len() - 1)]) {
            return Ok(());
        }
        self.log.add(self.finding(fault, message, witnesses))
    }

    /// Ends the run.
    #[cold]
    pub(super) fn fail(
        &mut self,
        fault: Fault,
        witness: impl Into<Witness>,
        message: impl AsRef<str>,
    ) -> Stopped {
        self.fail_among(fault, &[witness.into()], message.as_ref())
    }

    #[cold]
    pub(super) fn fail_among(&mut self, fault: Fault, witnesses: &[Witness], message: &str) -> Stopped {
        self.log.stop(self.finding(fault, message, witnesses))
    }

    #[cold]
    pub(super) fn out_of_bounds(&mut self, site: Site, place: Place, bytes: u32) -> Stopped {
        let extent = match place.region {
            RegionId::Global(window) => self.memory.region(window).map(|region| (region.bytes, "allocation")),
            RegionId::Shared(rank) => {
                self.blocks.get(rank).map(|block| (block.shared.bytes, "shared memory"))
            }
        };
        let message = match extent {
            Some((size, what)) => {
                format!("{bytes} bytes at {} lie outside the {what} of {size} bytes", place.offset)
            }
            None => "the address points to no memory".into(),
        };
        self.fail(Fault::OutOfBounds, site.at(place), message)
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
        stuck.dedup_by_key(|warp| (warp.rank, warp.step));
        let events = stuck.iter().map(|warp| self.wait_event(warp)).collect();
        self.log.stop(Finding::new(Fault::Deadlock, &self.grid.code.kernel.name, message, events))
    }

    fn wait_event(&mut self, warp: &Warp) -> Event {
        let (mut witness, lane) = (Witness::from(warp), warp.lanes.first());
        let block = &self.blocks[warp.rank];
        let barrier = |id: usize| {
            let barrier = &block.barriers[id];
            format!("{} of {} threads have come", barrier.arrivals.len() * warp.size, barrier.needed)
        };
        let reason = match warp.instruction().op {
            Op::BlockBarrier => barrier(0),
            Op::NamedBarrier { id, .. } => barrier(warp.get(id, lane) as usize),
            Op::ClusterWait => format!("{} warps have not arrived", self.stragglers(warp)),
            Op::RegisterBudget { registers, .. } => {
                let (had, spare) = (self.warps[warp.index].budget, block.spare_registers);
                format!("from {had} to {registers} a thread, with {spare} spare in the block")
            }
            Op::Multiply { .. } => "the rest of the warpgroup has not come".into(),
            Op::WaitBarrier { barrier, .. } => {
                let place = Place::shared(warp.get(barrier, lane), warp.rank);
                witness.place = Some(place);
                self.barrier_at(place).map_or_else(String::new, |index| self.mbarriers[index].shortfall())
            }
            _ => return self.event(witness),
        };
        let mut event = self.event(witness);
        event.operation += &format!(" ({reason})");
        event
    }

    /// Whether the accesses there go on after the thread has passed it.
    pub(super) fn is_asynchronous(&self, site: Site) -> bool {
        matches!(
            self.grid.code.steps[site.step()].instruction.op,
            Op::CopyAsync { .. }
                | Op::TensorLoad { .. }
                | Op::TensorStore(_)
                | Op::StoreAsync { .. }
                | Op::Multiply { .. }
        )
    }

    fn finding(&self, fault: Fault, message: &str, witnesses: &[Witness]) -> Finding {
        let events = witnesses.iter().map(|&witness| self.event(witness)).collect();
        Finding::new(fault, &self.grid.code.kernel.name, message.into(), events)
    }

    fn event(&self, Witness { site, place }: Witness) -> Event {
        let (threads, step) = (self.grid.code.kernel.threads, &self.grid.code.steps[site.step()]);
        let block = site.first_block + site.thread() as u32 / threads;
        let (buffer, byte) = place.map_or((None, 0), |place| {
            let (name, start) = self.buffer(place, block);
            (Some(name), place.offset - start)
        });
        Event {
            block,
            thread: site.thread() as u32 % threads,
            role: step.role,
            operation: operation_name(&step.instruction.op).into(),
            buffer,
            byte,
            element: byte.div_euclid(self.element_bytes(&step.instruction.op).into()),
            at: step.instruction.at,
        }
    }

    /// What that block of the grid calls the buffer at a place, and the offset at which the buffer starts.
    fn buffer(&self, place: Place, block: u32) -> (String, i64) {
        let RegionId::Shared(rank) = place.region else { return self.global_buffer(place) };
        let ((name, start), owner) = (self.shared_buffer(place.offset), self.first_block + rank as u32);
        (if owner == block { name } else { format!("block {owner}'s {name}") }, start)
    }

    /// Several bound buffers may lie in one allocation. This takes the nearest that starts at or before the place.
    fn global_buffer(&self, Place { region, offset }: Place) -> (String, i64) {
        let setup = self.grid.setup;
        let starts = setup.buffers.iter().map(|&address| Place::global(address)).enumerate();
        let nearest = starts
            .filter(|(_, start)| start.region == region)
            .min_by_key(|(_, start)| (start.offset > offset, start.offset.abs_diff(offset)));
        let Some((index, start)) = nearest else {
            return (if region == self.grid.scratch { "scratch" } else { "global memory" }.into(), 0);
        };
        (setup.names.get(index).map_or_else(|| format!("buffer {index}"), ToString::to_string), start.offset)
    }

    fn shared_buffer(&self, offset: i64) -> (String, i64) {
        let buffers = self.grid.code.kernel.shared.iter();
        let holders: Vec<_> = buffers
            .filter(|buffer| (0..buffer.bytes.into()).contains(&(offset - i64::from(buffer.offset))))
            .collect();
        let names: Vec<_> = holders.iter().map(|buffer| buffer.name.as_str()).collect();
        holders.first().map_or(("shared memory".into(), 0), |first| (names.join("/"), first.offset.into()))
    }

    /// The size of what an operation counts as one element.
    fn element_bytes(&self, op: &Op) -> u32 {
        let fragment = |id: FragmentId| -> &FragmentType { &self.grid.code.kernel.fragments[id.index()] };
        match op {
            Op::Load(access) | Op::Store(access, _) | Op::AtomicAdd(access, _) => access.bytes,
            Op::CopyAsync { shared, .. } => shared.bytes,
            Op::BufferStore { bytes, .. } => *bytes,
            Op::StoreAsync { words, .. } => 4 * words.len() as u32,
            Op::LoadMatrices { .. } | Op::StoreMatrices { .. } => 2,
            Op::LoadFragment(access) | Op::StoreFragment(access) => {
                let FragmentType { atom, role } = fragment(access.fragment);
                atom.dtype(*role).bytes()
            }
            Op::Multiply { accumulator, .. } => fragment(*accumulator).atom.input.bytes(),
            Op::TensorLoad { copy, .. } | Op::TensorStore(copy) => {
                match &self.grid.launch.arguments[copy.map] {
                    Argument::TensorMap(map) => map.element_bytes,
                    _ => 1,
                }
            }
            _ => Barrier::BYTES,
        }
    }
}
