//! A product whose groups divide K, as one product for each group.

use warploom_core::OperandId::{A, B};
use warploom_core::{HostInputs, HostMatrix, HostMatrixMut, Problem, Result, Slot, error};

use crate::job::ranges_of;
use crate::operand::bind;
use crate::{InstructionSet, run_with};

/// As [`run_with`], for a `problem` with groups along K.
pub(crate) fn run(
    set: InstructionSet,
    problem: &Problem,
    inputs: &HostInputs,
    mut outputs: Vec<HostMatrixMut>,
) -> Result<()> {
    let ends = bind("the groups' ends", Slot::KEnds(A), problem, inputs)?.expect("the problem has groups");
    for (group, steps) in (0..).zip(ranges_of(&ends, problem.batch_count(), problem.k)?) {
        let own = problem.of_k_group(group, steps.len() as u64);
        let moved = |slot, origin: usize| {
            let matrix = problem.matrix(slot).expect("a group has only the whole product's tensors");
            let first = if matches!(slot, Slot::Data(..)) && !steps.is_empty() { steps.start } else { 0 };
            let elements = matrix.batch_offset(&problem.batch, group) + first as i64 * matrix.strides[1];
            origin.wrapping_add_signed((elements * i64::from(matrix.dtype.bytes())) as isize)
        };
        let input =
            |slot| inputs.get(problem, slot).map(|it| HostMatrix { origin: moved(slot, it.origin), ..it });
        let data =
            |id| input(Slot::Data(id, 0)).ok_or_else(|| error!(Invalid, "no data was given for a factor"));
        let operands = own.further_inputs().map(input).collect();
        let inputs = HostInputs { a: data(A)?, b: data(B)?, operands, scalars: inputs.scalars };
        let slots = [Slot::Output].into_iter().chain((0..own.epilogue.extras.len()).map(Slot::Extra));
        let outputs = slots
            .zip(&mut outputs)
            .map(|(slot, it)| HostMatrixMut { origin: moved(slot, it.origin), bytes: it.bytes });
        run_with(set, &own, &inputs, outputs.collect())?;
    }
    Ok(())
}
