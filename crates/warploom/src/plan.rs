//! Plans and targets: what a product's kernels are made of, and what they are made for.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use warploom_core::Problem;
use warploom_gemm::{KernelSet, PartialPlan};

use crate::kernel_sets::KernelSets;
use crate::{Error, Result};

/// A choice of parts for a GPU kernel, written as one word such as `atom=wgmma,tile=128x256x64,stages=4`.
///
/// A plan may fix only some choices, and leave the rest to the planner. The default fixes none.
///
/// ```
/// use warploom::{DType, Matmul, TensorView};
///
/// let a = TensorView::placeholder(DType::BF16, [4096, 4096])?;
/// let plan = Matmul::new(a, a.t()).plan("stages=3".parse()?).best_plan(&"sm_80".parse()?)?;
/// assert!(plan.to_string().starts_with("atom=mma") && plan.to_string().contains("stages=3"));
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Plan(pub(crate) PartialPlan);

impl Plan {
    /// The plan that makes all of these choices, as it reads back from its text.
    pub(crate) fn whole(plan: &warploom_gemm::Plan) -> Self {
        Self(plan.to_string().parse().expect("a plan's text parses"))
    }

    /// The weight in whose kernel set `problem` finds its plan under these fixed choices, if it has such a set.
    pub(crate) fn weight_of(&self, problem: &Problem) -> Option<Problem> {
        warploom_gemm::weight_of(problem).filter(|_| *self == Self::default())
    }
}

impl FromStr for Plan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A kind of GPU, such as `sm_90a`, `gfx942` or `vulkan`. Planning for one needs no such device. It also parses from
/// the name of the card that it describes, such as `H100`.
///
/// It remembers the plans of each weight that it has seen, so planning for another number of rows is quick.
///
/// ```
/// use warploom::{DType, Matmul, Target, TensorView};
///
/// let (target, a) = ("sm_90a".parse::<Target>()?, TensorView::placeholder(DType::BF16, [4096, 4096])?);
/// let kernels = Matmul::new(a, a.t()).emit(&target)?;
/// assert!(String::from_utf8_lossy(&kernels[0].code).contains("wgmma"));
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone)]
pub struct Target(pub(crate) warploom_kernel::Target, Arc<KernelSets>);

impl Target {
    /// `target`, with the folder in which it keeps kernel sets between processes.
    pub(crate) fn new(target: warploom_kernel::Target, kernel_sets: Option<PathBuf>) -> Self {
        Self(target, Arc::new(KernelSets::new(kernel_sets)))
    }

    /// The planner's choice. Products that differ only in their rows share one search.
    pub(crate) fn plan(&self, problem: &Problem, fixed: &Plan) -> Result<warploom_gemm::Plan> {
        warploom_gemm::plan_recalling(problem, &self.0, &fixed.0, |weight| self.kernel_set(weight))
    }

    /// The kernels among which all products with `weight` choose.
    /// As [`plan`](Self::plan), or the fastest plan for these very sizes that gives its bits.
    pub(crate) fn prepared_plan(&self, problem: &Problem, fixed: &Plan) -> Result<warploom_gemm::Plan> {
        let plan = self.plan(problem, fixed)?;
        Ok(fixed
            .weight_of(problem)
            .and_then(|_| warploom_gemm::faster_alike(problem, &self.0, &plan))
            .unwrap_or(plan))
    }

    pub(crate) fn kernel_set(&self, weight: &Problem) -> Result<Arc<KernelSet>> {
        self.1.of(weight, &self.0)
    }

    /// Each target's name.
    pub fn names() -> impl Iterator<Item = &'static str> {
        warploom_kernel::Target::names()
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        warploom_kernel::Target::named(name).map(|target| Self::new(target, None))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.name)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A legal plan for a product.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The plan, with every choice fixed.
    pub plan: Plan,
    /// How long the planner's model of the hardware expects it to take.
    pub estimate: Duration,
}

/// One of a product's kernels, as the driver would receive it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EmittedKernel {
    /// The entry point's name.
    pub name: String,
    /// PTX text, LLVM IR text or a SPIR-V binary, according to the target.
    pub code: Vec<u8>,
    /// The same kernel in Warploom's own IR, for reading. Its form may change between releases.
    pub ir: String,
}

impl EmittedKernel {
    pub(crate) fn of(launch: &warploom_kernel::Launch, target: &Target) -> Result<Self> {
        let kernel = &launch.kernel;
        let code = warploom_kernel::emit::emit(kernel, &target.0)?;
        Ok(Self { name: kernel.name().to_owned(), code, ir: kernel.to_string() })
    }

    /// Each distinct kernel of `program`, and for each launch the index of its kernel among those.
    pub(crate) fn all_of(
        program: &warploom_kernel::Program,
        target: &Target,
    ) -> Result<(Vec<Self>, Vec<usize>)> {
        let (mut kernels, mut indices, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        for launch in &program.launches {
            let identity = (launch.kernel.fingerprint(), launch.kernel.parameter_names());
            let index = *seen.entry(identity).or_insert(kernels.len());
            if index == kernels.len() {
                kernels.push(Self::of(launch, target)?);
            }
            indices.push(index);
        }
        Ok((kernels, indices))
    }
}
