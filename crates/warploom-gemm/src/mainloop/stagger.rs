//! Letting a crew's first warpgroup end each tile a few steps before the others.
//!
//! Warpgroups that take turns at the matrix unit all reach the epilogue together, and leave the unit idle. So the
//! others wait shortly before the end while the first takes the whole unit. Their last multiplies then hide its
//! epilogue, and its first of the next tile hide theirs.

use warploom_core::{Result, ensure};
use warploom_kernel::{Builder, Value};

use super::TURN_BARRIERS;
use crate::Plan;
use crate::design::Design;
use crate::kernel::Context;
use crate::plan::Loading;

pub(crate) fn check_lead(design: &Design) -> Result<()> {
    let Design { plan, geometry, warps, .. } = design;
    let has_groups = geometry.is_asynchronous() && warps.crew > geometry.group && !design.runs_in_batches();
    ensure!(
        plan.lead == 0 || has_groups && plan.loader == Loading::Tma && !plan.pingpong,
        Unsupported,
        "a lead needs loader=tma and one crew of several warpgroups that multiply plain factors. Use lead=0."
    );
    ensure!(
        u32::from(plan.lead) < plan.stages,
        Unsupported,
        "the waiting warps hold a stage, so {} stages allow no lead of {}",
        plan.stages,
        plan.lead
    );
    Ok(())
}

/// The lead in a tile that another follows, whose loads need some of the ring.
pub(crate) fn lead_between_tiles(plan: &Plan) -> u32 {
    plan.lead.min(2).into()
}

#[derive(Clone, Copy)]
pub(super) struct Stagger<'k> {
    k: &'k Builder,
    threads: u32,
    /// Whether this warp leads, and else the step before which it waits. None waits before the first.
    leads: Value<'k>,
    gate: Value<'k>,
}

impl<'k> Stagger<'k> {
    pub(super) fn new(context: &Context<'k>, warp: Value<'k>, item: Value<'k>) -> Option<Self> {
        let Context { k, design, scheduler, .. } = context;
        let plan = &design.plan;
        (plan.lead > 0).then(|| {
            // With fewer steps than stages, the leader could end the next tile too before the others came to wait.
            let (applies, is_first) = (scheduler.steps.ge(plan.stages), warp.lt(design.geometry.group));
            let lead = scheduler
                .is_last(item)
                .select(k.argument(plan.lead.into()), k.argument(lead_between_tiles(plan)));
            Self {
                k,
                threads: design.warps.crew * k.target().hardware.warp_size,
                leads: applies & is_first,
                gate: (applies & !is_first).select(scheduler.steps - lead, 0),
            }
        })
    }

    pub(super) fn before(&self, step: Value<'k>) {
        self.k.when(step.eq(self.gate), || self.k.named_barrier(TURN_BARRIERS, self.threads));
    }

    /// Lets the others go on, once the leader has started its last multiplies.
    pub(super) fn after_last(&self) {
        self.k.when(self.leads, || self.k.named_arrive(TURN_BARRIERS, self.threads));
    }
}
