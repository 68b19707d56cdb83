//! Proves that no accumulator is read or written while an asynchronous multiply may still be writing it.
//!
//! Besides being a race, such an access makes ptxas wait after every multiply of the kernel.

use std::collections::BTreeMap;
use std::panic::Location;

use warploom_core::{Result, error};

use super::{Block, FragmentId, Kernel, Op};

/// For each accumulator that may be in flight, the fewest groups that have been closed since its latest multiply, and
/// that multiply's line.
type InFlight = BTreeMap<FragmentId, (u32, &'static Location<'static>)>;

pub(super) fn check(kernel: &Kernel) -> Result<()> {
    let left = follow(kernel, &kernel.body, InFlight::new())?;
    left.values().next().map_or(Ok(()), |(_, at)| {
        Err(error!(Invalid, "{at}: the kernel may end with this multiply in flight. Commit it and wait."))
    })
}

fn follow(kernel: &Kernel, block: &Block, mut state: InFlight) -> Result<InFlight> {
    for instruction in &block.instructions {
        match &instruction.op {
            Op::Multiply { accumulator, .. }
                if kernel.fragments[accumulator.index()].atom.is_asynchronous =>
            {
                state.insert(*accumulator, (0, instruction.at));
            }
            Op::CommitMultiplies => state.values_mut().for_each(|(closed, _)| *closed += 1),
            Op::WaitMultiplies(pending) => state.retain(|_, (closed, _)| *closed <= *pending),
            Op::Fill(accumulator, _) | Op::GetSlot(accumulator, _) | Op::SetSlot(accumulator, ..) => {
                if let Some((_, multiply)) = state.get(accumulator) {
                    let at = instruction.at;
                    return Err(error!(
                        Invalid,
                        "{at}: an accumulator is used while the multiply at {multiply} may be in flight. \
                         Commit it and wait first."
                    ));
                }
            }
            Op::If { then, otherwise, .. } => {
                state = either(follow(kernel, then, state.clone())?, follow(kernel, otherwise, state)?);
            }
            op @ (Op::For { .. } | Op::While { .. }) => loop {
                let mut next = state.clone();
                for inner in op.blocks() {
                    next = either(follow(kernel, inner, next.clone())?, next);
                }
                if next == state {
                    break;
                }
                state = next;
            },
            _ => {}
        }
    }
    Ok(state)
}

fn either(mut one: InFlight, other: InFlight) -> InFlight {
    for (accumulator, closed) in other {
        one.entry(accumulator).and_modify(|least| *least = closed.min(*least)).or_insert(closed);
    }
    one
}
