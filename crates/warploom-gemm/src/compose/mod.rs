//! From a plan to the launches that carry it out. This is the only layer that knows every part.

mod design;
mod kernel;
mod resources;

use warploom_core::{Problem, Result};
use warploom_kernel::{Program, Target};

pub(crate) use design::{Design, Phase, Refusal};
pub(crate) use resources::shared_limit;

use crate::auxiliary::{FinalReduction, Repack};
use crate::mma::Accumulate;
use crate::plan::Plan;
use crate::problem::Gemm;

/// The program that computes `problem` on `target`. It binds the problem's [matrices](Problem::matrices) in their
/// order, and the epilogue's scalars. A `plan` that does not suit the problem or the target is refused with the reason.
pub fn build(problem: &Problem, target: &Target, plan: &Plan) -> Result<Program> {
    Design::new(&Gemm::new(problem, target)?, target, plan, false)?.program(problem, target, None)
}

impl Design {
    /// Emits the launches for `problem`, for which this is a design. `step` is the caller's accumulate step, if any.
    pub(crate) fn program(
        &self,
        problem: &Problem,
        target: &Target,
        step: Option<&dyn Accumulate>,
    ) -> Result<Program> {
        let mut launches = Vec::new();
        if !problem.is_empty() {
            launches.extend((!self.repacks.is_empty()).then(|| Repack::launch(&self.repacks, target)));
            launches.push(kernel::launch(self, target, step));
            launches.extend(self.split_k.as_ref().map(|finish| finish.launch(target)));
        }
        // A reduction of no elements still has a result.
        launches
            .extend((!self.reductions.is_empty()).then(|| FinalReduction::launch(&self.reductions, target)));
        let launches = launches.into_iter().collect::<Result<_>>()?;
        Ok(Program { launches, scratch_bytes: self.scratch.bytes })
    }
}
