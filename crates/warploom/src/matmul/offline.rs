//! Planning for a target, with no device and no data.

use warploom_core::Problem;
use warploom_kernel::Program;

use super::Matmul;
use crate::{Candidate, EmittedKernel, Plan, Result, Target, TensorView};

impl Matmul<'_> {
    /// The problem that [`run`](Self::run) would solve.
    pub(crate) fn problem(&self) -> Result<Problem> {
        Ok(self.lower(&self.fresh_output()?)?.problem)
    }

    /// The legal plans on `target` that agree with [`plan`](Self::plan), best first.
    pub fn plans(&self, target: &Target) -> Result<Vec<Candidate>> {
        self.plans_for(target, TensorView(self.fresh_output()?))
    }

    /// As [`plans`](Self::plans), for an output with the type, strides and alignment of this one.
    pub fn plans_for<'o>(
        &self,
        target: &Target,
        output: impl Into<TensorView<'o>>,
    ) -> Result<Vec<Candidate>> {
        let found = warploom_gemm::plans(&self.lower(&output.into().0)?.problem, &target.0, &self.plan.0)?;
        Ok(found.iter().map(|it| Candidate { plan: Plan::whole(&it.plan), estimate: it.estimate }).collect())
    }

    /// The plan that would run on `target`, its resources, its bound and the runners-up, as text for people.
    pub fn explain(&self, target: &Target) -> Result<String> {
        Ok(warploom_gemm::explain(&self.problem()?, &target.0, &self.plan.0)?.to_string())
    }

    /// The kernels that would run on `target`, in order.
    pub fn emit(&self, target: &Target) -> Result<Vec<EmittedKernel>> {
        self.program(target)?.launches.iter().map(|launch| EmittedKernel::of(launch, target)).collect()
    }

    /// The launches that [`run`](Self::run) would make on `target`.
    pub(crate) fn program(&self, target: &Target) -> Result<Program> {
        Ok(self.planned(&self.problem()?, target)?.1)
    }

    /// The plan and the launches for this product, lowered to that problem.
    pub(super) fn planned(&self, problem: &Problem, Target(target): &Target) -> Result<(Plan, Program)> {
        let plan = warploom_gemm::plan(problem, target, &self.plan.0)?;
        Ok((Plan::whole(&plan), warploom_gemm::build(problem, target, &plan)?))
    }
}
