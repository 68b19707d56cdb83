//! What a case is built into, as a line of the lock and as a whole listing.

use std::fmt::Write;

use sha2::{Digest, Sha256};
use warploom_core::Result;
use warploom_gemm::{MinPlus, Plan};
use warploom_kernel::{Launch, Program, Target, emit};

use crate::case::Case;

pub(crate) struct Outcome {
    case: Case,
    target: Target,
    pub(crate) built: Result<Built>,
}

pub(crate) struct Built {
    plan: Plan,
    /// The planner's estimate. It makes none for an accumulate step of the caller's own.
    nanoseconds: u128,
    pub(crate) program: Program,
}

impl Outcome {
    pub(crate) fn of(case: &Case) -> Self {
        let target = Target::named(&case.target).unwrap();
        Self { built: build(case, &target), case: case.clone(), target }
    }

    /// The fields of the lock that follow the case's own. A refusal's words are free to change.
    pub(crate) fn summary(&self) -> String {
        let Ok(Built { plan, nanoseconds, program }) = &self.built else { return "refused".into() };
        let plan = Some(plan.to_string()).filter(|plan| *plan != self.case.fixed).unwrap_or_default();
        let mut line = format!("{plan}\t{nanoseconds}\t{}", program.scratch_bytes);
        for launch @ Launch { kernel, blocks, cluster, .. } in &program.launches {
            let is_named = kernel.parameter_names().iter().all(|name| !name.starts_with("parameter"));
            assert!(is_named, "{}: give each parameter a name: {:?}", self.case, kernel.parameter_names());
            let code = emit::emit(kernel, &self.target).unwrap();
            let [arguments, code] = [arguments(launch).into_bytes(), code].map(Sha256::digest);
            write!(line, "\t{} {blocks} {cluster} {arguments:.8x} {code:.12x}", kernel.name()).unwrap();
        }
        line
    }

    /// The case with each launch's arguments and code. SPIR-V is not text, so Warploom's IR stands in for it.
    pub(crate) fn listing(&self) -> String {
        let mut text = format!("{}\n", self.case);
        let Built { plan, program, .. } = match &self.built {
            Ok(built) => built,
            Err(refusal) => return format!("{text}{refusal}\n"),
        };
        writeln!(text, "{plan}").unwrap();
        for launch @ Launch { kernel, blocks, cluster, .. } in &program.launches {
            let code = String::from_utf8(emit::emit(kernel, &self.target).unwrap());
            let code = code.unwrap_or_else(|_| kernel.to_string());
            write!(text, "\n{blocks} blocks in clusters of {cluster}\n{}\n{code}", arguments(launch))
                .unwrap();
        }
        text
    }
}

fn build(case: &Case, target: &Target) -> Result<Built> {
    let (problem, fixed) = (case.problem().unwrap(), case.fixed.parse()?);
    if case.is_min_plus() {
        let (plan, program) = warploom_gemm::build_with(&problem, target, &fixed, &MinPlus)?;
        return Ok(Built { plan, nanoseconds: 0, program });
    }
    let plan = warploom_gemm::plan(&problem, target, &fixed)?;
    let nanoseconds = warploom_gemm::estimate(&problem, target, &plan)?.as_nanos();
    Ok(Built { plan, nanoseconds, program: warploom_gemm::build(&problem, target, &plan)? })
}

/// A line for each of a launch's arguments, and one for its promises about buffers.
fn arguments(Launch { arguments, constant_buffers, written_once, .. }: &Launch) -> String {
    let lines: String = arguments.iter().map(|argument| format!("{argument:?}\n")).collect();
    format!("{lines}constant: {constant_buffers:?}, written once: {written_once:?}\n")
}
