//! An open GPU, real or simulated.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use warploom_core::Problem;
use warploom_driver::{Backend, Cache, Loaded};

use crate::{Plan, Result};

/// Enough for every M that a server meets on a few weights. A forgotten program keeps its compiled kernels.
const KEPT_PROGRAMS: usize = 4096;

/// A back end and what is kept for it. Like the driver's own context, it lasts as long as the process.
pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(crate) backend: Box<dyn Backend>,
    programs: Cache<(Problem, Plan), Arc<Ready>>,
}

/// A product's program, loaded on its device.
pub(crate) struct Ready {
    pub(crate) plan: warploom_gemm::Plan,
    pub(crate) program: Loaded<'static>,
}

impl fmt::Debug for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.plan)
    }
}

impl Gpu {
    /// The GPU of this name, which is opened if nobody has asked for it before.
    pub(crate) fn named(
        name: String,
        open: impl FnOnce() -> Result<Box<dyn Backend>>,
    ) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut gpus = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.name == name) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self { name, backend: open()?, programs: Cache::new(KEPT_PROGRAMS) }));
        gpus.push(gpu);
        Ok(gpu)
    }

    /// The program for a problem under the `fixed` choices, which is planned and compiled if it is new.
    pub(crate) fn ready(&'static self, problem: &Problem, fixed: &Plan) -> Result<Arc<Ready>> {
        self.programs.get_or_make(&(problem.clone(), fixed.clone()), || {
            if self.name.starts_with("sim:") {
                crate::matmul::fits_simulator(problem)?;
            }
            let target = self.backend.target();
            let plan = warploom_gemm::plan(problem, target, &fixed.0)?;
            let program = Loaded::new(&*self.backend, &warploom_gemm::build(problem, target, &plan)?)?;
            Ok(Arc::new(Ready { plan, program }))
        })
    }
}
