//! The verifier. The builder has checked each operation's types; this checks that
//!
//! - the block, the shared memory and the parameters fit the target;
//! - the target has every capability and atom that is used;
//! - no value is used outside the block that defines it;
//! - no register budget is one that the hardware lacks;
//! - no accumulator is touched while a multiply into it is in flight (see [`super::in_flight`]).

use warploom_core::{Result, ensure};

use super::{Block, Instruction, Kernel, Op, Type, ValueId, in_flight};
use crate::{Capability, Parameter, Target};

/// What CUDA and HIP take, padding included.
const PARAMETER_BYTES: usize = 4096;

pub(crate) fn verify(kernel: &Kernel, target: &Target) -> Result<()> {
    check_limits(kernel, target)?;
    let visible = kernel.values.iter().map(|value| value.constant.is_some()).collect();
    Scopes { kernel, target, visible }.block(&kernel.body, None)?;
    in_flight::check(kernel)
}

fn check_limits(kernel: &Kernel, target: &Target) -> Result<()> {
    let (at, name, hardware) = (kernel.at, &target.name, &target.hardware);
    ensure!(
        kernel.name.starts_with(|c: char| c.is_ascii_alphabetic())
            && kernel.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
        Invalid,
        "{at}: the kernel's name {:?} must be a letter followed by letters, digits and underscores",
        kernel.name
    );
    ensure!(
        (1..=hardware.max_threads).contains(&kernel.threads)
            && kernel.threads.is_multiple_of(kernel.warp_size),
        Unsupported,
        "{at}: a block of {} threads does not fit {name}, which takes multiples of {} up to {}",
        kernel.threads,
        kernel.warp_size,
        hardware.max_threads
    );
    ensure!(
        kernel.shared_bytes() <= hardware.shared_per_block,
        Unsupported,
        "{at}: the kernel needs {} bytes of shared memory; {name} has {}",
        kernel.shared_bytes(),
        hardware.shared_per_block
    );
    let end_of = |end: usize, parameter: &Parameter| match parameter {
        Parameter::TensorMap => end.next_multiple_of(64) + 128,
        Parameter::Value(ty) => {
            let bytes = ty.bits().div_ceil(8) as usize;
            end.next_multiple_of(bytes) + bytes
        }
    };
    ensure!(
        kernel.parameters.iter().fold(0, end_of) <= PARAMETER_BYTES,
        Unsupported,
        "{at}: {} parameters do not fit in {PARAMETER_BYTES} bytes. Pass the numbers in a tensor.",
        kernel.parameters.len()
    );
    for fragment in &kernel.fragments {
        ensure!(
            target.atoms.contains(&fragment.atom),
            Unsupported,
            "{at}: {name} has no atom {}",
            fragment.atom
        );
    }
    Ok(())
}

struct Scopes<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    visible: Vec<bool>,
}

impl Scopes<'_> {
    /// `last` is an instruction that reads its operands at the block's end.
    fn block(&mut self, block: &Block, last: Option<&Instruction>) -> Result<()> {
        for instruction in &block.instructions {
            self.supported(instruction)?;
            match &instruction.op {
                Op::While { test, body, .. } => {
                    self.block(test, Some(instruction))?;
                    self.block(body, None)?;
                }
                Op::For { index, body, .. } => {
                    self.operands(instruction)?;
                    self.show(&[*index], true);
                    self.block(body, None)?;
                    self.show(&[*index], false);
                }
                op => {
                    self.operands(instruction)?;
                    op.blocks().try_for_each(|inner| self.block(inner, None))?;
                }
            }
            self.show(&instruction.results, true);
        }
        last.map_or(Ok(()), |instruction| self.operands(instruction))?;
        block.instructions.iter().for_each(|instruction| self.show(&instruction.results, false));
        Ok(())
    }

    fn show(&mut self, values: &[ValueId], visible: bool) {
        values.iter().for_each(|value| self.visible[value.index()] = visible);
    }

    fn operands(&self, instruction: &Instruction) -> Result<()> {
        let mut visible = true;
        instruction.op.for_each_operand(|operand| visible &= self.visible[operand.index()]);
        ensure!(
            visible,
            Invalid,
            "{}: a value is used outside the branch or loop that made it. Carry it out in a variable.",
            instruction.at
        );
        Ok(())
    }

    fn supported(&self, Instruction { op, results, at }: &Instruction) -> Result<()> {
        let mut doubles = results.iter().any(|&result| self.kernel.type_of(result) == Type::F64);
        op.for_each_operand(|operand| doubles |= self.kernel.type_of(operand) == Type::F64);
        for capability in op.capability().into_iter().chain(doubles.then_some(Capability::F64)) {
            ensure!(
                self.target.has(capability),
                Unsupported,
                "{at}: {} lacks {capability:?}",
                self.target.name
            );
        }
        if let Op::RegisterBudget { registers, .. } = op {
            ensure!(
                (24..=256).contains(registers) && registers % 8 == 0,
                Invalid,
                "{at}: a register budget is a multiple of 8 from 24 to 256, not {registers}"
            );
        }
        Ok(())
    }
}
