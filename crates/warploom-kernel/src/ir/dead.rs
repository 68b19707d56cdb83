//! Removal of instructions whose results nothing needs.

use super::{Block, Kernel, Op};

pub(crate) fn remove_dead_code(kernel: &mut Kernel) {
    sweep(&mut kernel.body, &mut vec![false; kernel.values.len()]);
}

/// Every use of a value comes after its definition, so one backward pass finds all that are live.
fn sweep(block: &mut Block, live: &mut [bool]) {
    let mut kept = Vec::with_capacity(block.instructions.len());
    while let Some(mut instruction) = block.instructions.pop() {
        if let Op::While { condition, .. } = instruction.op {
            live[condition.index()] = true;
        }
        instruction.op.blocks_mut().rev().for_each(|inner| sweep(inner, live));
        let needed = match instruction.op {
            Op::Pure(_) | Op::Get(_) | Op::GetSlot(..) | Op::Load(_) => {
                instruction.results.iter().any(|result| live[result.index()])
            }
            Op::If { .. } | Op::For { .. } => {
                instruction.op.blocks().any(|inner| !inner.instructions.is_empty())
            }
            _ => true,
        };
        if needed {
            instruction.op.for_each_operand(|operand| live[operand.index()] = true);
            kept.push(instruction);
        }
    }
    kept.reverse();
    block.instructions = kept;
}
