//! Main loops: who loads, who multiplies, and how they keep step.

mod batches;
mod lockstep;
mod ring;
mod roles;
mod schedule;
mod stagger;

use warploom_core::{Result, ensure};

pub(crate) use lockstep::in_lockstep;
pub(crate) use roles::with_roles;
pub(crate) use stagger::{check_lead, lead_between_tiles};

use crate::Plan;
use crate::plan::Loading;

/// The named barriers: two for each stage of a ring, one for a crew, and one for each crew's turn.
const RING_BARRIERS: u32 = 1;
pub(crate) const CREW_BARRIER: u32 = 13;
const TURN_BARRIERS: u32 = 14;

pub(crate) fn check_ring(plan: &Plan) -> Result<()> {
    let most =
        if plan.has_roles() && plan.loader != Loading::Tma { (CREW_BARRIER - RING_BARRIERS) / 2 } else { 32 };
    ensure!(
        plan.stages <= most,
        Unsupported,
        "this ring has barriers for {most} stages, not {}",
        plan.stages
    );
    Ok(())
}
