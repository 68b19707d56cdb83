//! A sum of products whose terms no kernel can take together, as a chain that passes its partial sums through scratch
//! memory.

use warploom_core::{Place, Problem, Result};
use warploom_kernel::{Address, Buffer, Program, Target};

use crate::compose::program;
use crate::plan::{PartialPlan, Plan};
use crate::planner;
use crate::problem::{Gemm, is_chained};

/// The program that computes `problem` on `target`. It binds the problem's [matrices](Problem::matrices) in their
/// order, and the epilogue's scalars. A `plan` that does not suit the problem or the target is refused with the reason.
///
/// Where a sum takes a kernel for each term, `plan` is that of the last, and the planner chooses the others.
pub fn build(problem: &Problem, target: &Target, plan: &Plan) -> Result<Program> {
    if !is_chained(problem, target) {
        return program(&Gemm::new(problem, target)?, target, plan, None);
    }
    let (bytes, links) = (problem.partial_bytes(), problem.chain());
    require!(bytes < 1 << 40, "{bytes} bytes of partial sums are too many for scratch memory");
    // The partial sums come first in scratch memory, and then what each link needs for itself.
    let after = |parts: usize| parts as u64 * bytes.next_multiple_of(Program::SCRATCH_ALIGNMENT);
    let in_scratch = |parts| Address { buffer: Buffer::Scratch, offset: after(parts) as i64 };
    let (parts, mut programs) = (problem.b.parts.len(), Vec::new());
    for (number, link) in (1..).zip(&links) {
        let plan = match number == links.len() {
            true => *plan,
            false => planner::plan(&link.problem, target, &PartialPlan::default())?,
        };
        let places: Vec<_> = link.problem.slots().map(|slot| link.place(slot)).collect();
        let place = |buffer| match buffer {
            Buffer::Bound(index) => match places[index] {
                Place::Given(slot) => Buffer::Bound(problem.binding(slot).expect("the sum has it")).into(),
                Place::Partial(part) => in_scratch(part),
            },
            Buffer::Scratch => in_scratch(parts),
        };
        let program = build(&link.problem, target, &plan)?.rebound(place, 0);
        programs.push(Program { scratch_bytes: after(parts) + program.scratch_bytes, ..program });
    }
    Ok(Program::in_turn(programs))
}
