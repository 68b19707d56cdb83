//! `mma.sync` and `wgmma`.

use warploom_core::{DType, Result, error};

use super::register::{list, vector};
use super::{Guard, Writer};
use crate::ir::{FragmentId, Op, OperandSource, ValueId};
use crate::{Atom, Family, Kernel, Major};

/// The types of an atom's accumulator and of its operands. Unsigned bytes are summed as signed, which wraps the same.
fn types(atom: &Atom) -> (&'static str, String) {
    match atom.input {
        DType::I8 => ("s32", "s8.s8".into()),
        DType::U8 => ("s32", "u8.u8".into()),
        DType::F64 => ("f64", "f64.f64".into()),
        input => ("f32", format!("{input}.{}", atom.b_input)),
    }
}

/// The accumulator that `op` of `kernel` writes, and whether it is a `wgmma` that may drop what that held, but has A in
/// registers or decides only as it runs.
fn written(kernel: &Kernel, op: &Op) -> Option<(FragmentId, bool)> {
    match op {
        Op::Multiply { accumulator, a, keep, .. } => {
            let has_words = matches!(a, OperandSource::Words(_));
            Some((*accumulator, keep.is_some_and(|keep| has_words || kernel.constant(keep).is_none())))
        }
        Op::Fill(accumulator, _) | Op::SetSlot(accumulator, ..) => Some((*accumulator, false)),
        _ => None,
    }
}

impl Writer<'_> {
    /// Before a loop, zeroes the accumulators that [such a `wgmma`](written) is the first to write there. That
    /// instruction is told to ignore their values, but ptxas 12.1 to 12.8 defines them itself, between the fence and
    /// the multiply, and then waits after every multiply of the kernel (C7515).
    pub(super) fn define_accumulators(&mut self, op: &Op) {
        let mut writes = Vec::from_iter(written(self.kernel, op));
        let is_loop = matches!(op, Op::For { .. } | Op::While { .. });
        if is_loop {
            op.blocks()
                .for_each(|block| block.walk(&mut |inner| writes.extend(written(self.kernel, &inner.op))));
        }
        for (accumulator, needs_zeros) in writes {
            if !std::mem::replace(&mut self.is_defined[accumulator.index()], true) && is_loop && needs_zeros {
                for slot in self.accumulators[accumulator.index()].clone() {
                    ptx!(self, "mov.b32 {slot}, 0");
                }
            }
        }
    }

    pub(super) fn fill(&mut self, accumulator: FragmentId, value: ValueId) {
        for slot in self.accumulators[accumulator.index()].clone() {
            self.write(Guard::ALWAYS, slot, value);
        }
    }

    pub(super) fn multiply(
        &mut self,
        accumulator: FragmentId,
        a: &OperandSource,
        b: &OperandSource,
        keep: Option<ValueId>,
    ) -> Result<()> {
        let atom = &self.kernel.fragments[accumulator.index()].atom;
        let ([m, n, k], (sum_type, inputs)) = (atom.shape, types(atom));
        let mut operands = vec![
            vector(&self.accumulators[accumulator.index()]),
            self.mma_operand(atom, a)?,
            self.mma_operand(atom, b)?,
        ];
        let opcode = match atom.family {
            Family::Mma => {
                operands.push(vector(&self.accumulators[accumulator.index()]));
                format!("mma.sync.aligned.m{m}n{n}k{k}.row.col.{sum_type}.{inputs}.{sum_type}")
            }
            Family::Wgmma => {
                operands.extend(self.wgmma_flags(atom, [a, b], keep));
                format!("wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{sum_type}.{inputs}")
            }
            _ => return Err(error!(Invalid, "PTX has no atom {atom}")),
        };
        ptx!(self, "{opcode} {}", list(&operands));
        Ok(())
    }

    fn mma_operand(&mut self, atom: &Atom, source: &OperandSource) -> Result<String> {
        Ok(match source {
            OperandSource::Words(words) if atom.input == DType::F64 => {
                vector(&words.chunks(2).map(|pair| self.join(pair[0], pair[1])).collect::<Vec<_>>())
            }
            OperandSource::Words(words) => self.vector(words),
            OperandSource::Shared { descriptor, .. } => self.register(*descriptor).to_string(),
            OperandSource::Fragment(_) => return Err(error!(Invalid, "PTX has no atom {atom}")),
        })
    }

    /// Whether to keep the accumulator; for floats, the operands' signs; for 16-bit floats, which tiles to transpose.
    fn wgmma_flags(
        &mut self,
        atom: &Atom,
        sources: [&OperandSource; 2],
        keep: Option<ValueId>,
    ) -> Vec<String> {
        let keep = keep.map_or("1".into(), |keep| match self.kernel.constant(keep) {
            Some(keep) => keep.to_string(),
            None => self.register(keep).to_string(),
        });
        let mut flags = vec![keep];
        if atom.input.is_float() {
            flags.push("1, 1".into());
        }
        for source in sources {
            if let (OperandSource::Shared { major, .. }, 2) = (source, atom.input.bytes()) {
                flags.push(u8::from(*major == Major::Outer).to_string());
            }
        }
        flags
    }
}
