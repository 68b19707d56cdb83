//! K loops: in which order a tile's stages are loaded, waited for and multiplied.

mod alternating;
mod carrying;
mod dequantizing;
mod inner;
mod lockstep;
mod rotated;
mod specialized;
mod stagger;

use warploom_core::Result;

pub(crate) use dequantizing::NARROW_TILE;
use dequantizing::Overlaps;
pub(crate) use lockstep::LockstepLoop;
pub(crate) use specialized::ConsumerLoop;
pub(crate) use stagger::lead_between_tiles;

use crate::mma::MmaSpec;
use crate::plan::{Loading, Plan, Schedule};
use crate::problem::Gemm;

/// Every K loop. In the first four, all warps both load and multiply. The others are warp-specialised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KLoop {
    /// Load, barrier, multiply, barrier.
    SingleStage,
    /// One stage, and the next tile waiting in registers.
    RegisterStaged,
    /// The same with one batch of loads in each step, and multiplies that are carried over to the next.
    Rotated,
    /// A ring, in which the stage just read is refilled while the next is multiplied.
    Multistage,
    /// Consumers wait for a stage, multiply it and release it. Asynchronous multiplies run on into the next step.
    Specialized,
    /// The same for a synchronous atom, whose fragments are read ahead from one stage to the next.
    Carrying,
    /// Consumers dequantise or transpose each fragment of A while an asynchronous atom multiplies the one before.
    Dequantizing,
    /// Consumers decode a stage's codes to e4m3, and promote each asynchronous atom's accumulators by the codes' scales.
    Rounded,
    /// Consumers promote each asynchronous atom's accumulators as it completes.
    Promoting,
    /// Consumers promote the product of the high planes while an asynchronous atom multiplies the cross terms.
    Planes,
}

impl KLoop {
    /// The loop that `plan` takes with `mma`.
    pub(crate) fn of(plan: &Plan, mma: &MmaSpec) -> Result<Self> {
        let kind = match plan.stages {
            _ if plan.schedule == Schedule::Rotated => rotated::check(plan, mma).map(|()| Self::Rotated)?,
            _ if mma.is_asynchronous() && mma.dequantizes && mma.promotes => Self::Rounded,
            _ if mma.is_asynchronous() && (mma.dequantizes || mma.transposes) => Self::Dequantizing,
            _ if mma.is_asynchronous() && mma.in_planes => Self::Planes,
            _ if mma.is_asynchronous() && mma.promotes => Self::Promoting,
            _ if carrying::suits(plan, mma) => Self::Carrying,
            _ if plan.is_warp_specialized() => Self::Specialized,
            1 if plan.loader == Loading::Sync && plan.schedule == Schedule::Prefetch => Self::RegisterStaged,
            1 => Self::SingleStage,
            _ => Self::Multistage,
        };
        require!(
            !kind.alternates() || plan.loader == Loading::Tma && !plan.pingpong,
            "this atom takes turns with scaling, dequantising or transposing, which needs loader=tma and pingpong=no"
        );
        require!(!mma.in_planes || !plan.pingpong, "planes take one consumer. Use pingpong=no.");
        Ok(kind)
    }

    /// Whether the warps have work of their own between asynchronous multiplies.
    pub(crate) fn alternates(self) -> bool {
        matches!(self, Self::Dequantizing | Self::Rounded | Self::Promoting | Self::Planes)
    }

    /// Whether warpgroups can be made to take turns at the matrix unit under `plan`, by ping-pong or by a stagger.
    fn orders_warpgroups(self, plan: &Plan) -> bool {
        self == Self::Specialized && plan.loader == Loading::Tma
    }

    /// Refuses a `plan` whose scheduling this loop cannot follow.
    pub(crate) fn check_scheduling(self, plan: &Plan) -> Result<()> {
        require!(
            !plan.pingpong || self.orders_warpgroups(plan) && plan.persistent && plan.warps[2] == 1,
            "ping-pong needs loader=tma, persistent=yes and one warp along K"
        );
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct KLoopSpec {
    pub kind: KLoop,
    schedule: Schedule,
    /// The consumers that take tiles in turn, and the threads in each.
    pub consumers: u32,
    threads: u32,
    /// The steps by which the first warpgroup leads in a block's last tile, and in the others.
    lead: [u32; 2],
    /// Whether a producer may wait for the release of a tile's last stage.
    awaits_last_stage: bool,
    /// Whether there are registers to hold a second fetched tile.
    has_spare_registers: bool,
    /// What a dequantising loop overlaps.
    pub overlaps: Overlaps,
}

impl KLoopSpec {
    /// A thread has `spare` registers beside those of its data, of which fetched or finished tiles have `held`.
    pub(crate) fn new(
        kind: KLoop,
        (gemm, plan): (&Gemm, &Plan),
        mma: &MmaSpec,
        warp_size: u32,
        [spare, held]: [u32; 2],
    ) -> Result<Self> {
        let Plan { lead, stages, schedule, .. } = *plan;
        let has_warpgroups = mma.is_asynchronous() && plan.consumer_warps() > mma.tile.warpgroup;
        require!(
            lead == 0 || kind.orders_warpgroups(plan) && has_warpgroups && !plan.pingpong,
            "a lead needs loader=tma and one consumer of several warpgroups that multiply plain operands. Use lead=0."
        );
        require!(
            u32::from(lead) < stages,
            "the waiting warps hold a stage, so {stages} stages allow no lead of {lead}"
        );
        require!(
            !kind.alternates() || stages > 1,
            "this atom takes turns with scaling, dequantising or transposing, which needs 2 stages or more"
        );
        require!(
            !plan.defer || !kind.alternates() || kind == KLoop::Dequantizing,
            "this atom takes turns with scaling, which leaves no room for a deferred store. Use defer=no."
        );
        require!(
            !mma.in_planes || !plan.defer,
            "a marked tile has nothing to store. With planes, use defer=no."
        );
        let (threads, lead) = (plan.consumer_warps() * warp_size, [lead.into(), lead_between_tiles(plan)]);
        let awaits_last_stage = plan.persistent || plan.ahead || plan.serial > 1 || plan.multicast != [1; 2];
        let overlaps = if kind == KLoop::Dequantizing {
            Overlaps::new(gemm, plan, mma, spare)
        } else {
            Overlaps::default()
        };
        let has_spare_registers = spare >= held;
        Ok(Self {
            kind,
            schedule,
            consumers: plan.consumers(),
            threads,
            lead,
            awaits_last_stage,
            has_spare_registers,
            overlaps,
        })
    }
}
