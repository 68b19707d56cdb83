//! Planning for a target, with no device and no data.

use warploom_core::{Problem, error};

use super::Matmul;
use crate::{Candidate, EmittedKernel, Result, Target, TensorView};

impl Matmul<'_> {
    /// The problem that [`run`](Self::run) would solve.
    pub(crate) fn problem(&self) -> Result<Problem> {
        Ok(self.lower(&self.fresh_output()?)?.problem)
    }

    /// The legal plans on `target` that agree with [`plan`](Self::plan), best first.
    pub fn plans(&self, target: &Target) -> Result<Vec<Candidate>> {
        self.problem()?;
        self.plans_for(target, TensorView(self.fresh_output()?))
    }

    /// As [`plans`](Self::plans), for an output with the type, strides and alignment of this one.
    pub fn plans_for<'o>(
        &self,
        target: &Target,
        output: impl Into<TensorView<'o>>,
    ) -> Result<Vec<Candidate>> {
        self.lower(&output.into().0)?;
        Err(error!(Unsupported, "this build has no plans for {target}"))
    }

    /// The plan that would run on `target`, its resources, its bound and the runners-up, as text for people.
    pub fn explain(&self, target: &Target) -> Result<String> {
        Err(error!(Unsupported, "this build has no plans for {target}"))
    }

    /// The kernels that would run on `target`, in order.
    pub fn emit(&self, target: &Target) -> Result<Vec<EmittedKernel>> {
        Err(error!(Unsupported, "this build has no plans for {target}"))
    }
}
