//! An open GPU, real or simulated, and the programs that are loaded on it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use warploom_core::Problem;
use warploom_driver::{Backend, Cache, Loaded};
use warploom_gemm::{faster_alike, weight_of};
use warploom_kernel::Program;

use crate::matmul::{Signature, Warm, WarmSiblings};
use crate::store::Store;
use crate::{Plan, Result, Target};

/// Enough for every M that a server meets on a few weights. A forgotten program keeps its compiled kernels.
const KEPT_PROGRAMS: usize = 4096;

/// A back end and what is kept for it. Like the driver's own context, it lasts as long as the process.
pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) target: Target,
    pub(crate) store: Store,
    /// By problem and fixed choices.
    programs: Cache<(Problem, Plan), Chosen>,
    /// The same programs, by the products that were lowered to those problems.
    pub(crate) calls: Cache<Signature, Arc<Warm>>,
    pub(crate) siblings: Cache<Vec<Signature>, Arc<WarmSiblings>>,
}

/// A product's program, loaded on its device.
pub(crate) struct Ready {
    pub(crate) plan: warploom_gemm::Plan,
    pub(crate) program: Loaded<'static>,
}

/// The program that runs for a product, and whether that is only the best of its weight's kernel set.
#[derive(Clone)]
struct Chosen {
    ready: Arc<Ready>,
    is_shared: bool,
}

impl fmt::Debug for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.plan)
    }
}

fn is_simulated(name: &str) -> bool {
    name.starts_with("sim:")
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
        let gpu = Self::new(name, open()?, Store::usual_folder());
        gpus.push(gpu);
        Ok(gpu)
    }

    pub(crate) fn new(
        name: String,
        backend: Box<dyn Backend>,
        cache: Result<std::path::PathBuf>,
    ) -> &'static Self {
        // A simulator is slow anyway, and should leave no files.
        let sets =
            cache.as_ref().ok().filter(|_| !is_simulated(&name)).map(|cache| cache.join("kernel-sets"));
        let store = Store::new(cache, &*backend);
        let (target, programs) = (Target::new(backend.target().clone(), sets), Cache::new(KEPT_PROGRAMS));
        let (calls, siblings) = (Cache::new(KEPT_PROGRAMS), Cache::new(KEPT_PROGRAMS));
        Box::leak(Box::new(Self { name, backend, target, store, programs, calls, siblings }))
    }

    /// The program for a problem under the `fixed` choices, which is planned and compiled if it is new.
    pub(crate) fn ready(&'static self, problem: &Problem, fixed: &Plan) -> Result<Arc<Ready>> {
        let key = (problem.clone(), fixed.clone());
        Ok(self.programs.get_or_make(&key, || self.choose(problem, fixed, false))?.ready)
    }

    /// As [`ready`](Self::ready), which from now on gives the fastest program for these very sizes that has the same bits.
    pub(crate) fn prepared(&'static self, problem: &Problem, fixed: &Plan) -> Result<Arc<Ready>> {
        let (key, choose) = ((problem.clone(), fixed.clone()), || self.choose(problem, fixed, true));
        match self.programs.get_or_make(&key, choose)? {
            Chosen { ready, is_shared: false } => Ok(ready),
            _ => Ok(choose()?.ready).inspect(|ready| self.prefer(problem, fixed, ready.clone())),
        }
    }

    /// The tuned program, or else the planner's. One that `is_prepared` may leave its weight's kernel set.
    fn choose(&'static self, problem: &Problem, fixed: &Plan, is_prepared: bool) -> Result<Chosen> {
        self.admit(problem)?;
        // Building checks the plan, which another release may have tuned, or a person edited.
        if let Some(ready) = self.store.find(problem, fixed).and_then(|plan| self.build(problem, plan).ok()) {
            return Ok(Chosen { ready, is_shared: false });
        }
        let plan = self.target.plan(problem, fixed)?;
        let has_set = *fixed == Plan::default() && weight_of(problem).is_some();
        let own = (has_set && is_prepared).then(|| faster_alike(problem, &self.target.0, &plan)).flatten();
        Ok(Chosen { ready: self.build(problem, own.unwrap_or(plan))?, is_shared: has_set && !is_prepared })
    }

    /// Refuses what the simulator would take hours over.
    pub(crate) fn admit(&self, problem: &Problem) -> Result<()> {
        if is_simulated(&self.name) { crate::matmul::fits_simulator(problem) } else { Ok(()) }
    }

    /// Makes [`ready`](Self::ready) give this program from now on.
    pub(crate) fn prefer(&self, problem: &Problem, fixed: &Plan, ready: Arc<Ready>) {
        self.programs.insert((problem.clone(), fixed.clone()), Chosen { ready, is_shared: false });
        self.calls.clear();
    }

    /// Builds a plan's program, and compiles those of its kernels that are new.
    pub(crate) fn build(&'static self, problem: &Problem, plan: warploom_gemm::Plan) -> Result<Arc<Ready>> {
        self.load(plan, &warploom_gemm::build(problem, self.backend.target(), &plan)?)
    }

    pub(crate) fn load(&'static self, plan: warploom_gemm::Plan, program: &Program) -> Result<Arc<Ready>> {
        Ok(Arc::new(Ready { plan, program: Loaded::new(&*self.backend, program)? }))
    }
}
