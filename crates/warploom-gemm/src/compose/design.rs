//! A plan resolved against a problem and a target: every part's spec, or the reason why the plan is illegal.

use warploom_core::{Error, Result};
use warploom_kernel::{Capability, Target};

use super::resources::{SharedMemory, Warps};
use crate::auxiliary::{FinalReduction, Repack, SplitKFinish};
use crate::epilogue::EpilogueSpec;
use crate::load::{self, LoadSpec};
use crate::mma::{self, MmaSpec};
use crate::pipeline::{KLoop, KLoopSpec};
use crate::plan::{AtomKind, Loading, Plan};
use crate::problem::{Gemm, Scratch};
use crate::reduce::{self, ReduceSpec};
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
    pub split_k: Option<SplitKFinish>,
    pub reductions: Vec<FinalReduction>,
    pub scratch: Scratch,
    /// What the main kernel computes, and its parts.
    pub gemm: Gemm,
    pub schedule: ScheduleSpec,
    pub stages: StageLayout,
    pub load: LoadSpec,
    pub mma: MmaSpec,
    pub reduce: ReduceSpec,
    pub epilogue: EpilogueSpec,
    pub k_loop: KLoopSpec,
    pub memory: SharedMemory,
    pub warps: Warps,
}

impl Design {
    /// Sizes `gemm` on `target` under `plan`. `custom` is whether the caller gives the accumulate step.
    pub(crate) fn new(gemm: &Gemm, target: &Target, plan: &Plan, custom: bool) -> Result<Self, Refusal> {
        let mut phase = Phase::Operands;
        Self::size(gemm.clone(), target, plan, custom, &mut phase).map_err(|error| Refusal { phase, error })
    }

    /// Leaves the phase that it has reached in `phase`.
    fn size(gemm: Gemm, target: &Target, plan: &Plan, custom: bool, phase: &mut Phase) -> Result<Self> {
        let (gemm, mut scratch) = (if plan.swap { gemm.transposed() } else { gemm }, Scratch::default());
        check_custom(plan, custom)?;
        let requirements = mma::requirements(plan.atom, target, gemm.compute, custom)?;
        let (gemm, copies) = gemm.repacked(plan.repack, requirements, &mut scratch)?;
        let repacks = copies.into_iter().map(Repack::new).collect::<Result<_>>()?;
        let staged_as = |side| load::staged_as(&gemm, plan, target, requirements, side);
        let staged = [staged_as(0)?, staged_as(1)?];

        *phase = Phase::Mma;
        let atom = mma::atom_of(plan, target, gemm.compute)?;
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
        let (mut gemm, mut split_k) = match plan.has_workspace() {
            true => SplitKFinish::new(gemm, plan.split, &mut scratch)
                .map(|(sliced, finish)| (sliced, Some(finish)))?,
            false => (gemm, None),
        };
        let any_multicast =
            target.has(Capability::Multicast) && stages.by_tma && mma.is_asynchronous() && !kind.alternates();
        let schedule = ScheduleSpec::new(&gemm, plan, target, any_multicast)?;

        *phase = Phase::Epilogue;
        let epilogue = EpilogueSpec::new(&gemm, plan, target, &mma.tile.blocks)?;
        let per_lane = epilogue.branches * epilogue.layout.slot_count();
        let reduce = ReduceSpec::new(plan, target, epilogue.subtiles, per_lane, gemm.accumulator_type());
        let reductions = match &mut split_k {
            Some(finish) => finish.reductions(&mut scratch)?,
            None => FinalReduction::all(&mut gemm, epilogue.patch(target), &mut scratch)?,
        };

        *phase = Phase::Resources;
        Ring::check(plan)?;
        let memory = SharedMemory::new(plan, target, &stages, &epilogue, &reduce)?;
        if plan.ahead {
            stages.inputs = InputStrips::new(&gemm, plan, target, stages.bytes, epilogue.extent[0])?;
        }
        let warps =
            Warps::new(plan, target, &mma, load.registers(&gemm, plan, &stages) + epilogue.held_registers)?;
        let has_spare_registers = warps.needed + warps.held <= warps.allowed;
        let k_loop = KLoopSpec::new(kind, plan, &mma, target.hardware.warp_size, has_spare_registers)?;
        let plan = *plan;
        Ok(Self {
            plan,
            repacks,
            split_k,
            reductions,
            scratch,
            gemm,
            schedule,
            stages,
            load,
            mma,
            reduce,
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
        !custom || is_plain && plan.split == 1 && plan.warps[2] == 1 && !plan.swap,
        "an accumulate step of one's own takes atom=fma and loader=sync, with no repack, swap, split or warps along K"
    );
    Ok(())
}
