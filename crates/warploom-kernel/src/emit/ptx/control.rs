//! Blocks, branches and loops.

use std::fmt;

use warploom_core::Result;

use super::register::{Class, Register};
use super::{Guard, Writer};
use crate::ir::{Access, Binary, Block, Expr, Op, ValueId};

/// The most instructions that all threads run so that some of them need not branch.
const MOST_SPECULATED: usize = 6;

#[derive(Clone, Copy)]
pub(super) struct Label(u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$L{}", self.0)
    }
}

/// Whether a block is one instruction that can be predicated, after a few that any thread may run.
///
/// Tensor copies are not among them: ptxas needs the branch after `elect.sync` to see that one lane runs them.
fn is_simple(block: &Block) -> bool {
    let Some((last, before)) = block.instructions.split_last() else { return false };
    let harmless = |op: &Op| match op {
        Op::Pure(Expr::Binary(Binary::Divide | Binary::Remainder, ..)) => false,
        op => matches!(op, Op::Pure(_) | Op::Get(_)),
    };
    let predicable = matches!(
        last.op,
        Op::Set(..) | Op::Store(Access { mask: None, .. }, _) | Op::CopyAsync { .. } | Op::Arrive { .. }
    );
    predicable
        && before.len() <= MOST_SPECULATED
        && before.iter().all(|instruction| harmless(&instruction.op))
}

impl Writer<'_> {
    pub(super) fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels)
    }

    pub(super) fn place(&mut self, label: Label) {
        self.body += &format!("{label}:\n");
    }

    pub(super) fn block(&mut self, block: &Block) -> Result<()> {
        let mark = self.registers.enter();
        if let Some(role) = block.role {
            self.body += &format!("\t// {}\n", role.escape_default());
        }
        self.instructions(block, Guard::ALWAYS)?;
        self.registers.leave(mark);
        Ok(())
    }

    fn instructions(&mut self, block: &Block, guard: Guard) -> Result<()> {
        block.instructions.iter().try_for_each(|instruction| self.operation(instruction, guard))
    }

    pub(super) fn branch(&mut self, condition: ValueId, then: &Block, otherwise: &Block) -> Result<()> {
        let condition = self.register(condition);
        if otherwise.instructions.is_empty() && is_simple(then) {
            return self.instructions(then, Guard(Some(condition)));
        }
        let mut next = self.label();
        ptx!(self, "@!{condition} bra {next}");
        self.block(then)?;
        if !otherwise.instructions.is_empty() {
            let end = self.label();
            ptx!(self, "bra {end}");
            self.place(std::mem::replace(&mut next, end));
            self.block(otherwise)?;
        }
        self.place(next);
        Ok(())
    }

    pub(super) fn for_loop(&mut self, index: ValueId, range: [ValueId; 3], body: &Block) -> Result<()> {
        let [first, limit, _] = range.map(|bound| self.kernel.constant(bound));
        let always_entered = first.zip(limit).is_some_and(|(first, limit)| first < limit);
        let [start, end, step] = range.map(|bound| self.operand(bound));
        let index = self.define(index);
        let test = |writer: &mut Self| writer.compute(Class::Pred, "setp.lt.u32", &[&index, &end]);
        ptx!(self, "mov.u32 {index}, {start}");
        let entered = (!always_entered).then(|| test(self));
        self.repeat(entered, |writer| {
            writer.block(body)?;
            ptx!(writer, "add.u32 {index}, {index}, {step}");
            Ok(test(writer))
        })
    }

    pub(super) fn while_loop(&mut self, test: &Block, condition: ValueId, body: &Block) -> Result<()> {
        let test = |writer: &mut Self| -> Result<Register> {
            writer.block(test)?;
            Ok(writer.register(condition))
        };
        let entered = test(self)?;
        self.repeat(Some(entered), |writer| writer.block(body).and_then(|()| test(writer)))
    }

    /// A loop that tests at its bottom, so that each round takes one branch.
    fn repeat(
        &mut self,
        entered: Option<Register>,
        round: impl FnOnce(&mut Self) -> Result<Register>,
    ) -> Result<()> {
        let (top, exit) = (self.label(), self.label());
        if let Some(entered) = entered {
            ptx!(self, "@!{entered} bra {exit}");
        }
        self.place(top);
        ptx!(self, ".pragma \"nounroll\"");
        let again = round(self)?;
        ptx!(self, "@{again} bra {top}");
        self.place(exit);
        Ok(())
    }
}
