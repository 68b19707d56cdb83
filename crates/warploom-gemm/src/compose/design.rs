//! A plan resolved against a problem and a target: every part's spec, or the reason why the plan is illegal.

use warploom_core::{Error, Result};
use warploom_kernel::{Capability, Target};

use super::resources::{SharedMemory, Warps};
use crate::auxiliary::{FinalReduction, Repack, SplitKFinish, SplitPlanes};
use crate::epilogue::EpilogueSpec;
use crate::load::{self, LoadSpec};

use crate::mma::{self, MmaSpec};
use crate::pipeline::{KLoop, KLoopSpec};
use crate::plan::{AtomKind, Loading, Plan, Schedule};
use crate::problem::{Gemm, Scratch};
use crate::reduce::{self, PartialsSpec, ReduceSpec};
use crate::schedule::ScheduleSpec;
use crate::stage::{self, InputStrips, Ring, StageLayout};

/// The phases in which a design is sized, in order. No choice for one can cure an earlier one's refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Operands,
    Mma,
    Load,
    Schedule,
    Epilogue,
    Resources,
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub phase: Phase,
    pub error: Error,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// Everything about a program but its code.
#[derive(Clone, Debug)]
pub(crate) struct Design {
    pub plan: Plan,
    /// The kernels before and after the main one, and the scratch memory that joins them.
    pub repacks: Vec<Repack>,
    pub planes: Vec<SplitPlanes>,
    pub repair: Option<Box<Design>>,
    pub split_k: Option<SplitKFinish>,
    pub reductions: Vec<FinalReduction>,
    pub scratch: Scratch,
    /// The first side whose repack or planes must be made. A panel may find those of side 0 in place.
    pub first_copied: usize,
    /// What the main kernel computes, and its parts.
    pub gemm: Gemm,
    pub schedule: ScheduleSpec,
    pub stages: StageLayout,
    pub load: LoadSpec,
    pub mma: MmaSpec,
    pub reduce: ReduceSpec,
    pub partials: Option<PartialsSpec>,
    pub epilogue: EpilogueSpec,
    pub k_loop: KLoopSpec,
    pub memory: SharedMemory,
    pub warps: Warps,
}

impl Design {
    /// Sizes `gemm` on `target` under `plan`. `custom` is whether the caller gives the accumulate step.
    pub(crate) fn new(gemm: &Gemm, target: &Target, plan: &Plan, custom: bool) -> Result<Self, Refusal> {
        let gemm = if plan.swap { gemm.clone().transposed() } else { gemm.clone() };
        let mut phase = Phase::Operands;
        let design = Self::size(gemm, target, plan, custom, (Scratch::default(), None), &mut phase);
        design.and_then(Self::with_reductions).map_err(|error| Refusal { phase, error })
    }

    /// The design of `panel`, a part of the product that this one is for, with scratch memory after `scratch`.
    pub(super) fn of_panel(&self, panel: Gemm, target: &Target, scratch: Scratch) -> Result<Self> {
        let repair = self.repair.as_ref().map(|repair| repair.plan);
        Self::size(panel, target, &self.plan, false, (scratch, repair), &mut Phase::Operands)
    }

    /// Sizes all kernels but the last one of any reductions, for `plain`, which is already transposed if `plan` swaps.
    /// A panel must follow the `repair` plan of its whole product. Leaves the phase that it has reached in `phase`.
    fn size(
        plain: Gemm,
        target: &Target,
        plan: &Plan,
        custom: bool,
        (mut scratch, repair): (Scratch, Option<Plan>),
        phase: &mut Phase,
    ) -> Result<Self> {
        check_custom(plan, custom)?;
        let plain =
            plan.has_8_bit_atom().then(|| plain.with_rounded_activations()).flatten().unwrap_or(plain);
        let plain = plain.with_terms_on(plan.tile[2]);
        let (gemm, splits, plain) = match plan.planes {
            true => plain.in_planes(&mut scratch).map(|(gemm, splits)| (gemm, splits, Some(plain)))?,
            false => (plain, Vec::new(), None),
        };
        require!(
            !plan.planes || plan.repack == [false; 2],
            "planes are already aligned copies. Use repack=no."
        );
        let requirements = mma::requirements(plan.atom, target, gemm.compute, custom)?;
        let (gemm, copies) = gemm.repacked(plan.repack, requirements, &mut scratch)?;
        let repacks = copies.into_iter().map(Repack::new).collect::<Result<_>>()?;
        let planes = splits
            .into_iter()
            .map(|split| SplitPlanes::new(split, target, &mut scratch))
            .collect::<Result<_>>()?;

        *phase = Phase::Schedule;
        let (mut main, split_k) = Self::with_finish(gemm, target, plan, custom, &mut scratch, phase)?;

        *phase = Phase::Mma;
        let k = u64::from(main.schedule.k_steps) * u64::from(plan.tile[2] * plan.split);
        let redone =
            plain.map(|plain| main.gemm.with_marks(&plain, plan.tile, k, &mut scratch)).transpose()?;
        let repairing = |gemm| match repair {
            Some(plan) => Self::of_kernel(gemm, target, &plan, false, &mut Phase::Operands),
            None => Self::repairing(&gemm, target, plan),
        };
        let repair = redone.map(repairing).transpose()?.map(Box::new);
        *phase = Phase::Epilogue;
        // Panels would each have a last wave of their own, and so other bits.
        require!(
            !plan.streamk || scratch.bytes == 0,
            "stream-K takes no product that repacks an operand or ends in a second kernel. Use streamk=no."
        );
        let lanes = target.hardware.warp_size;
        let room = |sums| PartialsSpec::new(&main.gemm, plan, &main.mma, sums, lanes, &mut scratch);
        let partials = main.schedule.partial_sums.map(room).transpose()?;
        Ok(Self { repacks, planes, repair, split_k, partials, scratch, ..main })
    }

    /// The main kernel for `gemm`, and the kernel that runs the epilogue if that one does not. That is so if K is split
    /// through a workspace, and if a thread cannot reach its partners.
    fn with_finish(
        gemm: Gemm,
        target: &Target,
        plan: &Plan,
        custom: bool,
        scratch: &mut Scratch,
        phase: &mut Phase,
    ) -> Result<(Self, Option<SplitKFinish>)> {
        // The tiles that repair planes have other shapes than the main kernel's.
        let is_alone = !plan.has_workspace() && (!plan.planes || gemm.epilogue.graph.partners.is_empty());
        let gemm = match is_alone {
            true => match Self::of_kernel(gemm, target, plan, custom, phase)? {
                main if main.epilogue.finds_partners() => return Ok((main, None)),
                main => main.gemm,
            },
            false => gemm,
        };
        require!(
            plan.has_workspace() || gemm.grouped_axis().is_none(),
            "a grouped product's tiles must hold its partners, so they cannot be nested, and twice each distance must \
             divide a tile's columns. Use a power of two up to 64, or a product for each group."
        );
        let (sliced, finish) =
            SplitKFinish::new(gemm, if plan.has_workspace() { plan.split } else { 1 }, scratch)?;
        Ok((Self::of_kernel(sliced, target, plan, custom, phase)?, Some(finish)))
    }

    /// Whether every kernel that runs the epilogue can reduce each run of `length` cells along `axis` by itself.
    pub(super) fn can_reduce(&self, axis: usize, length: u32) -> bool {
        match &self.split_k {
            Some(finish) => finish.can_reduce(axis, length),
            None => self
                .repair
                .iter()
                .map(|repair| &**repair)
                .chain([self])
                .all(|it| it.epilogue.can_reduce(axis, length)),
        }
    }

    /// Makes the kernels that run the epilogue store partial results of its reductions, for a last kernel to finish.
    fn with_reductions(mut self) -> Result<Self> {
        let gemm = self.split_k.as_ref().map_or(&self.gemm, |finish| &finish.gemm);
        if gemm.epilogue.extras.iter().all(|extra| extra.reduction.is_none()) {
            return Ok(self);
        }
        let (mut gemm, mut scratch) = (gemm.clone(), self.scratch);
        self.reductions = FinalReduction::all(
            &mut gemm,
            |_| true,
            |axis, length| self.can_reduce(axis, length),
            &mut scratch,
        )?;
        *self.split_k.as_mut().map_or(&mut self.gemm, |finish| &mut finish.gemm) = gemm;
        self.scratch = scratch;
        if let Some(repair) = &mut self.repair {
            repair.gemm.epilogue.extras.clone_from(&self.gemm.epilogue.extras);
        }
        Ok(self)
    }

    /// The design of one kernel, which computes `gemm` as it is.
    pub(super) fn of_kernel(
        gemm: Gemm,
        target: &Target,
        plan: &Plan,
        custom: bool,
        phase: &mut Phase,
    ) -> Result<Self> {
        *phase = Phase::Operands;
        let requirements = mma::requirements(plan.atom, target, gemm.compute, custom)?;
        let staged_as =
            |side| load::staged_as(&gemm, plan, target, requirements, (side, &gemm.operands[side]));
        let staged = [staged_as(0)?, staged_as(1)?];

        *phase = Phase::Mma;
        let atom = mma::atom_of(plan, target, gemm.compute, staged.map(|(dtype, _)| dtype))?;
        let tiles = stage::operand_tiles(&gemm, plan, atom, staged)?;
        let mma = MmaSpec::new(&gemm, plan, target, atom, requirements.dtype, tiles)?;
        let kind = KLoop::of(plan, &mma)?;
        let mut stages =
            StageLayout::new(&gemm, plan, target, tiles, mma.interleavings, kind == KLoop::Promoting)?;

        *phase = Phase::Load;
        let load = LoadSpec::new(&gemm, plan, target, &stages)?;

        *phase = Phase::Schedule;
        kind.check_scheduling(plan)?;
        reduce::check_order(&gemm, plan)?;
        reduce::check_serial(&gemm, plan, &mma)?;
        let may_share =
            mma.is_asynchronous() && (!kind.alternates() || kind == KLoop::Promoting || mma.transposes);
        let any_multicast = target.has(Capability::Multicast) && stages.by_tma && may_share;
        let schedule = ScheduleSpec::new(&gemm, plan, target, any_multicast)?;

        *phase = Phase::Epilogue;
        let room = SharedMemory::left_by(&stages, plan, target);
        let epilogue = EpilogueSpec::new(&gemm, plan, target, &mma, schedule.k_steps, room)?;
        let per_lane = epilogue.sums() * epilogue.layout.slot_count();
        let reduce = ReduceSpec::new(plan, target, epilogue.subtiles, per_lane, gemm.accumulator_type());

        *phase = Phase::Resources;
        Ring::check(plan)?;
        let memory = SharedMemory::new(plan, target, &stages, &epilogue, &reduce, (&schedule, &mma))?;
        if plan.ahead && !plan.pingpong {
            stages.inputs = InputStrips::new(&gemm, plan, target, stages.bytes, epilogue.extent[0])?;
        }
        let warps =
            Warps::new(plan, target, &mma, load.registers(&gemm, plan, &stages) + epilogue.held_registers)?;
        let registers = [warps.allowed - warps.needed, warps.held];
        let k_loop = KLoopSpec::new(kind, (&gemm, plan), &mma, target.hardware.warp_size, registers)?;
        Ok(Self {
            plan: *plan,
            repacks: Vec::new(),
            planes: Vec::new(),
            repair: None,
            split_k: None,
            reductions: Vec::new(),
            scratch: Scratch::default(),
            first_copied: 0,
            gemm,
            schedule,
            stages,
            load,
            mma,
            reduce,
            partials: None,
            epilogue,
            k_loop,
            memory,
            warps,
        })
    }
}

fn check_custom(plan: &Plan, custom: bool) -> Result<()> {
    let is_plain = plan.atom == AtomKind::Fma && plan.loader == Loading::Sync && plan.repack == [false; 2];
    require!(
        !custom || is_plain && plan.slices() == 1 && plan.warps[2] == 1 && !plan.swap && !plan.planes,
        "an accumulate step of one's own takes atom=fma and loader=sync, with no repack, swap, split or warps along K"
    );
    require!(
        !custom || plan.schedule != Schedule::Rotated,
        "schedule=rotated starts by accumulating zeros, which a step of one's own may not ignore. Use another schedule."
    );
    Ok(())
}
