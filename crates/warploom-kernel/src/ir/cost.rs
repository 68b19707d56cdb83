//! A coarse estimate of how long a launch takes, for drivers that must keep their submissions short.
//!
//! It follows one thread through the kernel, with the launch's arguments, to learn how often each counted loop runs.
//! Both sides of every branch count, and a loop whose bounds come from memory or from a variable counts once. Nothing
//! overlaps and no load hits a cache, so it errs on the slow side.

use std::time::Duration;

use super::{Access, Block, Expr, Instruction, Op, Special, Type, ValueId, eval};
use crate::{Argument, Hardware, Launch, Space};

impl Launch {
    /// Estimates how much time each block adds to this launch on `hardware`, where `bits` gives an argument's value.
    pub fn block_time(&self, hardware: &Hardware, bits: impl Fn(&Argument) -> u64) -> Duration {
        let arguments: Vec<_> = self.arguments.iter().map(bits).collect();
        let cycles_of = |block| {
            let known = self.kernel.values.iter().map(|value| value.constant).collect();
            Walker { launch: self, hardware, arguments: &arguments, block, known }.cycles(&self.kernel.body)
        };
        // Where the blocks' loops differ, as in a triangle, the longest is at one end.
        let cycles = cycles_of(0).max(cycles_of(self.blocks - 1)) * f64::from(self.kernel.threads);
        let per_second = f64::from(hardware.sm_count) * f64::from(hardware.megahertz) * 1e6;
        Duration::try_from_secs_f64(cycles / per_second).unwrap_or(Duration::MAX).max(Duration::from_nanos(1))
    }
}

/// Thread 0 of one block.
struct Walker<'a> {
    launch: &'a Launch,
    hardware: &'a Hardware,
    arguments: &'a [u64],
    block: u32,
    /// The bits of each value that depends on no load and no variable. In a loop, they are those of its first round.
    known: Vec<Option<u64>>,
}

impl Walker<'_> {
    /// The thread's share of the cycles that its SM spends on `block`.
    fn cycles(&mut self, block: &Block) -> f64 {
        block.instructions.iter().map(|instruction| self.instruction(instruction)).sum()
    }

    fn instruction(&mut self, Instruction { op, results, .. }: &Instruction) -> f64 {
        let (kernel, hardware) = (&self.launch.kernel, self.hardware);
        let simple = 1.0 / f64::from(hardware.f32_rate);
        match *op {
            Op::Pure(expr) => {
                let ty = kernel.type_of(results[0]);
                self.known[results[0].index()] = self.evaluate(expr, ty);
                if ty == Type::F64 { 1.0 / f64::from(hardware.f64_rate) } else { simple }
            }
            Op::Get(_) | Op::Set(..) | Op::GetSlot(..) | Op::SetSlot(..) | Op::AssertUniform { .. } => 0.0,
            Op::For { index, start, end, step, ref body } => {
                let [start, end, step] = [start, end, step].map(|bound| self.known[bound.index()]);
                self.known[index.index()] = start;
                let rounds = || Some(end?.saturating_sub(start?).div_ceil(step?.max(1)));
                rounds().unwrap_or(1) as f64 * (self.cycles(body) + simple)
            }
            Op::Load(Access { space: Space::Global | Space::ReadOnly, bytes, .. })
            | Op::Store(Access { space: Space::Global, bytes, .. }, _) => {
                let per_cycle = 1e3 * f64::from(hardware.bandwidth) / f64::from(hardware.megahertz);
                f64::from(bytes * hardware.sm_count) / per_cycle
            }
            Op::Multiply { accumulator, .. } => {
                let atom = &kernel.fragments[accumulator.index()].atom;
                f64::from(atom.shape.iter().product::<u32>()) / f64::from(atom.rate * atom.threads)
            }
            _ => simple + op.blocks().map(|inner| self.cycles(inner)).sum::<f64>(),
        }
    }

    fn evaluate(&self, expr: Expr, ty: Type) -> Option<u64> {
        match expr {
            Expr::Parameter(index) => Some(self.arguments[index] & ty.mask()),
            Expr::Special(Special::Block) => Some(self.block.into()),
            Expr::Special(Special::Blocks) => Some(self.launch.blocks.into()),
            Expr::Special(_) => Some(0),
            _ => {
                let mut is_known = true;
                expr.for_each_operand(|operand| is_known &= self.known[operand.index()].is_some());
                let operand =
                    |id: ValueId| (self.launch.kernel.type_of(id), self.known[id.index()].unwrap_or(0));
                is_known.then(|| eval::evaluate(&expr, ty, operand))?
            }
        }
    }
}
