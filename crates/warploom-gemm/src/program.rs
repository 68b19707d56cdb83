//! From a plan to the launches that carry it out.

use warploom_core::{Problem, Result};
use warploom_kernel::{Program, Target};

use crate::design::Design;
use crate::job::Job;
use crate::planner::custom_design;
use crate::product::Confined;
use crate::{Accumulate, PartialPlan, Plan, kernel, reduction, repack};

/// The program for a product. It binds A, B, the output, the [other inputs](Problem::further_inputs) and any further
/// outputs, in that order, and the epilogue's scalars. A plan that does not suit the problem or the target is
/// refused with the reason.
pub fn build(problem: &Problem, target: &Target, plan: &Plan) -> Result<Program> {
    let design =
        Design::new(&Job::new(problem, target)?, target, plan, false).map_err(|refusal| refusal.error)?;
    assemble(problem, &design, target, None)
}

/// Plans and builds a product with an accumulate step of the caller's own.
pub fn build_with(
    problem: &Problem,
    target: &Target,
    fixed: &PartialPlan,
    step: &dyn Accumulate,
) -> Result<(Plan, Program)> {
    let design = custom_design(problem, target, fixed)?;
    Ok((design.plan, assemble(problem, &design, target, Some(&Confined(step)))?))
}

fn assemble(
    problem: &Problem,
    design: &Design,
    target: &Target,
    step: Option<&dyn Accumulate>,
) -> Result<Program> {
    let mut launches = Vec::new();
    if !problem.is_empty() {
        launches.extend((!design.repacks.is_empty()).then(|| repack::launch(&design.repacks, target)));
        launches.push(kernel::launch(design, target, step));
        launches.extend(design.slices.as_ref().map(|slices| slices.launch(target)));
    }
    // A reduction of no elements still has a result.
    launches.extend((!design.totals.is_empty()).then(|| reduction::launch(&design.totals, target)));
    Ok(Program {
        launches: launches.into_iter().collect::<Result<_>>()?,
        scratch_bytes: design.scratch_bytes,
    })
}
