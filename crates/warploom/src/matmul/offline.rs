//! Planning for a target, with no device and no data.

use warploom_core::Problem;
use warploom_kernel::Program;

use super::Matmul;
use crate::{Candidate, EmittedKernel, Plan, Result, Target, TensorView};

impl Matmul<'_> {
    /// The problem that [`run`](Self::run) would solve.
    #[doc(hidden)]
    pub fn problem(&self) -> Result<Problem> {
        self.problem_for(TensorView(self.fresh_output()?))
    }

    /// The problem that [`run_into`](Self::run_into) would solve for an output like `output`.
    #[doc(hidden)]
    pub fn problem_for<'o>(&self, output: impl Into<TensorView<'o>>) -> Result<Problem> {
        Ok(self.lower(&output.into().0)?.problem)
    }

    /// The planner's candidates on `target` that agree with [`plan`](Self::plan), best first. All are legal.
    pub fn plans(&self, target: &Target) -> Result<Vec<Candidate>> {
        self.expect_no_step("list of plans; ask for the best one")?;
        let found = warploom_gemm::plans(&self.problem()?, &target.0, &self.settings.plan.0)?;
        Ok(found.iter().map(|it| Candidate { plan: Plan::whole(&it.plan), estimate: it.estimate }).collect())
    }

    /// The first of the [`plans`](Self::plans), which is much quicker to find than all.
    pub fn best_plan(&self, target: &Target) -> Result<Plan> {
        self.best_plan_for(target, TensorView(self.fresh_output()?))
    }

    /// The planner's choice for a call that is prepared or captured, which may leave its weight's kernel set.
    #[doc(hidden)]
    pub fn prepared_candidate(&self, target: &Target) -> Result<Candidate> {
        let problem = self.problem()?;
        let plan = target.prepared_plan(&problem, &self.settings.plan)?;
        Ok(Candidate {
            plan: Plan::whole(&plan),
            estimate: warploom_gemm::estimate(&problem, &target.0, &plan)?,
        })
    }

    /// As [`best_plan`](Self::best_plan), for an output with the type, strides and alignment of this one.
    #[doc(hidden)]
    pub fn best_plan_for<'o>(&self, target: &Target, output: impl Into<TensorView<'o>>) -> Result<Plan> {
        let problem = self.problem_for(output)?;
        match self.step {
            Some(_) => Ok(self.planned(&problem, target)?.0),
            None => Ok(Plan::whole(&target.plan(&problem, &self.settings.plan)?)),
        }
    }

    /// The plan that would run on `target`, its resources, its bound and the runners-up, as text for people.
    pub fn explain(&self, target: &Target) -> Result<String> {
        self.expect_no_step("explanation; ask for its best plan")?;
        warploom_gemm::explain(&self.problem()?, &target.0, &self.settings.plan.0)
    }

    /// The kernels that would run on `target`, each once, in the order of their first launch.
    pub fn emit(&self, target: &Target) -> Result<Vec<EmittedKernel>> {
        self.emit_for(target, TensorView(self.fresh_output()?))
    }

    /// As [`emit`](Self::emit), for an output with the type, strides and alignment of this one.
    #[doc(hidden)]
    pub fn emit_for<'o>(
        &self,
        target: &Target,
        output: impl Into<TensorView<'o>>,
    ) -> Result<Vec<EmittedKernel>> {
        let (_, program) = self.planned(&self.problem_for(output)?, target)?;
        Ok(EmittedKernel::all_of(&program, target)?.0)
    }

    /// The launches that [`run`](Self::run) would make on `target`.
    pub(crate) fn program(&self, target: &Target) -> Result<Program> {
        Ok(self.planned(&self.problem()?, target)?.1)
    }

    /// The plan and the launches for this product, lowered to that problem.
    pub(super) fn planned(&self, problem: &Problem, target: &Target) -> Result<(Plan, Program)> {
        if let Some(step) = &self.step {
            let (plan, program) =
                warploom_gemm::build_with(problem, &target.0, &self.settings.plan.0, &*step.0)?;
            return Ok((Plan::whole(&plan), program));
        }
        let plan = target.plan(problem, &self.settings.plan)?;
        Ok((Plan::whole(&plan), warploom_gemm::build(problem, &target.0, &plan)?))
    }
}
