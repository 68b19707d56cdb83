//! An open GPU, real or simulated, and the programs that are loaded on it.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use warploom_core::Problem;
use warploom_driver::{Backend, Cache, Loaded};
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
    /// The weights whose kernel sets were warmed up, after which no call but `prepare` may wait for the compiler.
    warmed_up: Mutex<HashSet<Problem>>,
    /// The `programs`, by the products that were lowered to their problems.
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
pub(crate) struct Chosen {
    pub(crate) ready: Arc<Ready>,
    pub(crate) is_shared: bool,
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
        let warmed_up = Mutex::default();
        Box::leak(Box::new(Self { name, backend, target, store, programs, warmed_up, calls, siblings }))
    }

    /// The program for a problem under the `fixed` choices, which is planned and compiled if it is new.
    pub(crate) fn ready(&'static self, problem: &Problem, fixed: &Plan) -> Result<Arc<Ready>> {
        Ok(self.chosen(problem, fixed)?.ready)
    }

    /// [`ready`](Self::ready)'s program, and whether a product of fixed size might get a faster one.
    pub(crate) fn chosen(&'static self, problem: &Problem, fixed: &Plan) -> Result<Chosen> {
        self.programs.get_or_make(&(problem.clone(), fixed.clone()), || self.choose(problem, fixed, false))
    }

    /// The program for a call that a graph captures, and so fixes the size of: the [`prepared`](Self::prepared) one, unless
    /// the weight was [warmed up](Self::note_warm_up).
    pub(crate) fn captured(&'static self, problem: &Problem, fixed: &Plan) -> Result<Arc<Ready>> {
        let is_warmed_up =
            |weight| self.warmed_up.lock().unwrap_or_else(PoisonError::into_inner).contains(&weight);
        if fixed.weight_of(problem).is_some_and(is_warmed_up) {
            self.ready(problem, fixed)
        } else {
            self.prepared(problem, fixed)
        }
    }

    /// Notes that the kernel set of `weight` is compiled, and that captured calls must make do with it.
    pub(crate) fn note_warm_up(&self, weight: Problem) {
        self.warmed_up.lock().unwrap_or_else(PoisonError::into_inner).insert(weight);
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
        let plan =
            if is_prepared { Target::prepared_plan } else { Target::plan }(&self.target, problem, fixed)?;
        Ok(Chosen {
            ready: self.build(problem, plan)?,
            is_shared: !is_prepared && fixed.weight_of(problem).is_some(),
        })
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
