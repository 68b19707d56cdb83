//! Taking one barrier, wait or fence out of a program, to show what it protects.

use std::fmt::{self, Display, Formatter};
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use warploom_core::{Result, error};

use super::describe::operation_name;
use crate::ir::{Block, Instruction, Op, ValueId, ValueInfo};
use crate::{Program, Type};

/// A barrier, a wait or a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncPoint {
    /// What it is, for people.
    pub operation: &'static str,
    /// The line of Rust that built it.
    pub at: &'static Location<'static>,
}

impl Display for SyncPoint {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.operation, self.at.file(), self.at.line())
    }
}

fn is_sync(op: &Op) -> bool {
    matches!(
        op,
        Op::WarpBarrier
            | Op::BlockBarrier
            | Op::NamedBarrier { .. }
            | Op::ClusterWait
            | Op::WaitBarrier { .. }
            | Op::WaitCopies(_)
            | Op::WaitStores(_)
            | Op::WaitMultiplies(_)
            | Op::AwaitSignal(_)
            | Op::WaitForPrevious
            | Op::FenceProxy
            | Op::FenceBarrierInit
            | Op::FenceMultiplies
    )
}

/// A program's barriers, waits and fences, in the order in which its kernels print them.
pub fn sync_points(program: &Program) -> Vec<SyncPoint> {
    let mut points = Vec::new();
    for launch in &program.launches {
        launch.kernel.body.walk(&mut |Instruction { op, at, .. }| {
            points.extend(is_sync(op).then(|| SyncPoint { operation: operation_name(op), at }));
        });
    }
    points
}

/// The program without the one of its [`sync_points`] that has that index.
pub fn without_sync(program: &Program, index: usize) -> Result<Program> {
    let (mut mutant, mut to_skip) = (program.clone(), index);
    for launch in &mut mutant.launches {
        let mut kernel = crate::Kernel { fingerprint: OnceLock::new(), ..(*launch.kernel).clone() };
        let Some((block, position)) = find(&mut kernel.body, &mut to_skip) else { continue };
        let dropped = block.instructions.remove(position);
        if let Op::WaitForPrevious = dropped.op {
            // The kernel must still be started early, so the wait stays where no thread comes.
            let (condition, at) = (ValueId(kernel.values.len() as u32), dropped.at);
            kernel.values.push(ValueInfo { ty: Type::Bool, constant: Some(0) });
            let then = Block { role: None, instructions: vec![dropped] };
            let op = Op::If { condition, then, otherwise: Block::default() };
            block.instructions.insert(position, Instruction { op, results: Vec::new(), at });
        }
        launch.kernel = Arc::new(kernel);
        return Ok(mutant);
    }
    let count = index - to_skip;
    Err(error!(
        Invalid,
        "there are {count} barriers, waits and fences, counted from 0, so none is number {index}"
    ))
}

/// The block and the position of the sync point that follows `to_skip` others.
fn find<'b>(block: &'b mut Block, to_skip: &mut usize) -> Option<(&'b mut Block, usize)> {
    for position in 0..block.instructions.len() {
        let op = &block.instructions[position].op;
        let mut count = usize::from(is_sync(op));
        op.blocks().for_each(|inner| inner.walk(&mut |held| count += usize::from(is_sync(&held.op))));
        if *to_skip >= count {
            *to_skip -= count;
        } else if is_sync(op) {
            return Some((block, position));
        } else {
            return block.instructions[position].op.blocks_mut().find_map(|inner| find(inner, to_skip));
        }
    }
    None
}
