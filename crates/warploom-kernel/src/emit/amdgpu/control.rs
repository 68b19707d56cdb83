//! Branches and loops. Variables and fragments become SSA values, joined by phi nodes.

use std::collections::{BTreeMap, BTreeSet};

use warploom_core::Result;

use super::Emitter;
use super::text::{Label, Operand, Phi, scalar};
use crate::ir::{Block, FragmentId, Op, ValueId, VariableId};

/// A variable or a fragment of the IR, which are its only mutable state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Register {
    Variable(VariableId),
    Fragment(FragmentId),
}

impl From<VariableId> for Register {
    fn from(id: VariableId) -> Self {
        Self::Variable(id)
    }
}

impl From<FragmentId> for Register {
    fn from(id: FragmentId) -> Self {
        Self::Fragment(id)
    }
}

/// What each register that has been set holds at one point.
pub(super) type Registers = BTreeMap<Register, Operand>;

impl Emitter<'_> {
    pub(super) fn get(&self, register: impl Into<Register>) -> Operand {
        let register = register.into();
        self.registers.get(&register).cloned().unwrap_or_else(|| match register {
            Register::Variable(id) => Operand::zero(scalar(self.kernel.variables[id.index()])),
            Register::Fragment(id) => Operand::zero(self.accumulator_type(id)),
        })
    }

    pub(super) fn set(&mut self, register: impl Into<Register>, value: Operand) {
        self.registers.insert(register.into(), value);
    }

    pub(super) fn branch(&mut self, condition: ValueId, then: &Block, otherwise: &Block) -> Result<()> {
        let [first, second, end] = self.function.labels();
        self.function.branch_if(&self.value(condition), first, second);
        let before = self.registers.clone();

        self.function.enter(first);
        self.block(then)?;
        let after_first = self.written(&[then, otherwise]);
        let first = self.function.jump(end);

        self.registers = before;
        self.function.enter(second);
        self.block(otherwise)?;
        let second = self.function.jump(end);

        self.function.enter(end);
        for (register, value) in after_first {
            let phi = self.function.phi(&value, first);
            let joined = self.function.finish_phi(phi, &self.get(register), second);
            self.set(register, joined);
        }
        Ok(())
    }

    /// Runs `body` for each `index` of `range`, which is its start, end and step.
    pub(super) fn for_loop(&mut self, index: ValueId, range: [ValueId; 3], body: &Block) -> Result<()> {
        let [start, end, step] = range.map(|id| self.value(id));
        let [head] = self.function.labels();
        let entry = self.function.jump(head);
        self.function.enter(head);
        let counter = self.function.phi(&start, entry);
        let carried = self.carry(&[body], entry);

        self.values[index.index()] = counter.result.clone();
        let more = self.function.compare("icmp ult", &counter.result, &end.name);
        let next = self.function.binary("add", &counter.result, &step.name);
        let last = self.iterate(head, carried, &more, body)?;
        self.function.finish_phi(counter, &next, last);
        Ok(())
    }

    /// Runs `body` for as long as `test` makes `condition` true.
    pub(super) fn while_loop(&mut self, test: &Block, condition: ValueId, body: &Block) -> Result<()> {
        let [head] = self.function.labels();
        let entry = self.function.jump(head);
        self.function.enter(head);
        let carried = self.carry(&[test, body], entry);
        self.block(test)?;
        self.iterate(head, carried, &self.value(condition), body).map(drop)
    }

    /// Opens a phi node for each register that a loop's blocks write.
    fn carry(&mut self, blocks: &[&Block], entry: Label) -> Vec<(Register, Phi)> {
        let written = self.written(blocks);
        let open = |(register, value)| {
            let phi = self.function.phi(&value, entry);
            self.set(register, phi.result.clone());
            (register, phi)
        };
        written.into_iter().map(open).collect()
    }

    /// Emits a loop from its test on, and gives the basic block that jumps back to its head.
    fn iterate(
        &mut self,
        head: Label,
        carried: Vec<(Register, Phi)>,
        more: &Operand,
        body: &Block,
    ) -> Result<Label> {
        let [inside, end] = self.function.labels();
        self.function.branch_if(more, inside, end);
        let at_test = self.registers.clone();

        self.function.enter(inside);
        self.block(body)?;
        let last = self.function.jump_back(head);
        for (register, phi) in carried {
            self.function.finish_phi(phi, &self.get(register), last);
        }

        self.registers = at_test;
        self.function.enter(end);
        Ok(last)
    }

    /// The registers that some blocks write, with what they hold now.
    fn written(&self, blocks: &[&Block]) -> Registers {
        let mut written = BTreeSet::new();
        for block in blocks {
            block.walk(&mut |instruction| {
                written.extend(match instruction.op {
                    Op::Set(id, _) => Some(Register::Variable(id)),
                    Op::Fill(id, _) | Op::SetSlot(id, ..) | Op::Multiply { accumulator: id, .. } => {
                        Some(id.into())
                    }
                    _ => None,
                });
            });
        }
        written.into_iter().map(|register| (register, self.get(register))).collect()
    }
}
