//! From a plan to the launches that carry it out. This is the only layer that knows every part.

mod design;
mod kernel;
mod panels;
mod repair;
mod resources;
mod unstaged;

use warploom_core::Result;
use warploom_kernel::{Program, Target};

pub(crate) use design::{Design, Phase, Refusal};
pub(crate) use repair::repaired_tile;
pub(crate) use resources::shared_limit;
pub(crate) use unstaged::Unstaged;

use crate::auxiliary::{FinalReduction, Repack, SplitPlanes};
use crate::mma::Accumulate;
use crate::plan::{Plan, Staging};
use crate::problem::Gemm;

/// The program that computes `gemm` under `plan`. `step` is the caller's accumulate step, if any.
pub(crate) fn program(
    gemm: &Gemm,
    target: &Target,
    plan: &Plan,
    step: Option<&dyn Accumulate>,
) -> Result<Program> {
    if plan.stage == Staging::None && step.is_none() {
        let kernel = Unstaged::new(gemm, plan, target)?;
        let launch = (!gemm.is_empty()).then(|| kernel.launch(target)).transpose()?;
        return Ok(Program { launches: launch.into_iter().collect(), scratch_bytes: 0 });
    }
    let (mut launches, mut scratch_bytes) = (Vec::new(), 0);
    for design in Design::new(gemm, target, plan, step.is_some())?.in_panels(gemm, target)? {
        let Design { repacks, planes, repair, split_k, reductions, .. } = &design;
        if !gemm.is_empty() {
            launches.extend(Repack::launch(repacks, design.first_copied, target));
            launches.extend(SplitPlanes::launches(planes, design.first_copied, target));
            launches.push(kernel::launch("gemm", &design, target, step));
            launches.extend(repair.as_ref().map(|repair| kernel::launch("repair", repair, target, None)));
            launches.extend(split_k.as_ref().map(|finish| finish.launch(target)));
        }
        // A reduction of no elements still has a result.
        launches.extend((!reductions.is_empty()).then(|| FinalReduction::launch(reductions, target)));
        scratch_bytes = design.scratch.bytes.max(scratch_bytes);
    }
    Ok(Program { launches: launches.into_iter().collect::<Result<_>>()?, scratch_bytes })
}
