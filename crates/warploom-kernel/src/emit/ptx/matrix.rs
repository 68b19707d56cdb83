//! `mma.sync` and `wgmma`.

use warploom_core::{DType, Result, error};

use super::register::{list, vector};
use super::{Guard, Writer};
use crate::ir::{FactorSource, FragmentId, ValueId};
use crate::{Atom, Family, Major};

/// The types of an atom's sum and of its factors. Unsigned bytes are summed as signed, which wraps the same.
fn types(atom: &Atom) -> (&'static str, String) {
    match atom.input {
        DType::I8 => ("s32", "s8".into()),
        DType::U8 => ("s32", "u8".into()),
        DType::F64 => ("f64", "f64".into()),
        input => ("f32", input.to_string()),
    }
}

impl Writer<'_> {
    pub(super) fn fill(&mut self, sum: FragmentId, value: ValueId) {
        for slot in self.sums[sum.index()].clone() {
            self.write(Guard::ALWAYS, slot, value);
        }
    }

    pub(super) fn multiply(
        &mut self,
        sum: FragmentId,
        a: &FactorSource,
        b: &FactorSource,
        keep: Option<ValueId>,
    ) -> Result<()> {
        let atom = &self.kernel.fragments[sum.index()].atom;
        let ([m, n, k], (sum_type, input)) = (atom.shape, types(atom));
        let mut operands =
            vec![vector(&self.sums[sum.index()]), self.factor(atom, a)?, self.factor(atom, b)?];
        let opcode = match atom.family {
            Family::Mma => {
                operands.push(vector(&self.sums[sum.index()]));
                format!("mma.sync.aligned.m{m}n{n}k{k}.row.col.{sum_type}.{input}.{input}.{sum_type}")
            }
            Family::Wgmma => {
                operands.extend(self.wgmma_flags(atom, [a, b], keep));
                format!("wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{sum_type}.{input}.{input}")
            }
            _ => return Err(error!(Invalid, "PTX has no atom {atom}")),
        };
        ptx!(self, "{opcode} {}", list(&operands));
        Ok(())
    }

    fn factor(&mut self, atom: &Atom, factor: &FactorSource) -> Result<String> {
        Ok(match factor {
            FactorSource::Words(words) if atom.input == DType::F64 => {
                vector(&words.chunks(2).map(|pair| self.join(pair[0], pair[1])).collect::<Vec<_>>())
            }
            FactorSource::Words(words) => self.vector(words),
            FactorSource::Shared { descriptor, .. } => self.register(*descriptor).to_string(),
            FactorSource::Fragment(_) => return Err(error!(Invalid, "PTX has no atom {atom}")),
        })
    }

    /// Whether to keep the sum; for floats, the factors' signs; for 16-bit floats, which tiles to transpose.
    fn wgmma_flags(
        &mut self,
        atom: &Atom,
        factors: [&FactorSource; 2],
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
        for factor in factors {
            if let (FactorSource::Shared { major, .. }, 2) = (factor, atom.input.bytes()) {
                flags.push(u8::from(*major == Major::Outer).to_string());
            }
        }
        flags
    }
}
