//! A sum of several products, as a chain of single ones.

use warploom_core::OperandId::{A, B};
use warploom_core::{
    HostInputs, HostMatrix, HostMatrixMut, Link, Place, Problem, Result, Slot, error, memory,
};

use crate::{InstructionSet, run_with};

/// As [`run_with`], for a `problem` with further terms.
pub(crate) fn run(
    set: InstructionSet,
    problem: &Problem,
    inputs: &HostInputs,
    outputs: Vec<HostMatrixMut>,
) -> Result<()> {
    let words = usize::try_from(problem.partial_bytes().div_ceil(8)).unwrap_or(usize::MAX);
    let new = |_| memory::from_fn(words, |_| 0_u64);
    let mut partials = problem.b.parts.iter().map(new).collect::<Result<Vec<_>>>()?;
    let mut links = problem.chain();
    let last = links.pop().expect("a chain ends with the epilogue");
    for link in links {
        let Place::Partial(part) = link.place(Slot::Output) else {
            unreachable!("only the last link has results")
        };
        let output = HostMatrixMut { bytes: bytemuck::cast_slice_mut(&mut partials[part]), origin: 0 };
        run_with(set, &link.problem, &inputs_of(&link, problem, inputs, &[])?, vec![output])?;
    }
    run_with(set, &last.problem, &inputs_of(&last, problem, inputs, &partials)?, outputs)
}

/// What `link` reads of the `inputs` of the whole sum `problem`. With no `partials`, it reads them from its own output.
fn inputs_of<'a>(
    link: &Link,
    problem: &Problem,
    inputs: &HostInputs<'a>,
    partials: &'a [Vec<u64>],
) -> Result<HostInputs<'a>> {
    let get = |slot| match link.place(slot) {
        Place::Given(slot) => inputs.get(problem, slot),
        Place::Partial(part) => {
            Some(HostMatrix { bytes: bytemuck::cast_slice(partials.get(part)?), origin: 0 })
        }
    };
    let data = |id| get(Slot::Data(id, 0)).ok_or_else(|| error!(Invalid, "no data was given for a term"));
    let operands = link.problem.further_inputs().map(get).collect();
    Ok(HostInputs { a: data(A)?, b: data(B)?, operands, scalars: inputs.scalars })
}
