//! Accumulators, each one vector, and the MFMA and WMMA intrinsics.

use warploom_core::{DType, Result};

use super::text::{Operand, scalar, suffix, vector};
use super::{Emitter, unsupported};
use crate::ir::{FragmentId, OperandSource, ValueId};
use crate::target::Generation;
use crate::{Atom, Family, Layout, Role, Type};

impl Emitter<'_> {
    /// The slots of an accumulator, and their type.
    fn slots(&self, accumulator: FragmentId) -> (u32, &'static str) {
        let atom = &self.kernel.fragments[accumulator.index()].atom;
        (slot_count(atom, Role::Accumulator), scalar(Type::holding(atom.input)))
    }

    pub(super) fn accumulator_type(&self, accumulator: FragmentId) -> String {
        let (count, ty) = self.slots(accumulator);
        vector(count, ty)
    }

    pub(super) fn fill(&mut self, accumulator: FragmentId, value: ValueId) {
        let filled = match self.kernel.constant(value) {
            Some(0) => Operand::zero(self.accumulator_type(accumulator)),
            _ => self.function.gather(&vec![self.value(value); self.slots(accumulator).0 as usize]),
        };
        self.set(accumulator, filled);
    }

    pub(super) fn get_slot(&mut self, accumulator: FragmentId, slot: u32) -> Operand {
        self.function.extract(&self.get(accumulator), slot, self.slots(accumulator).1)
    }

    pub(super) fn set_slot(&mut self, accumulator: FragmentId, slot: u32, value: ValueId) {
        let changed = self.function.insert(&self.get(accumulator), slot, &self.value(value));
        self.set(accumulator, changed);
    }

    pub(super) fn multiply(&mut self, accumulator: FragmentId, operands: [&OperandSource; 2]) -> Result<()> {
        let atom = &self.kernel.fragments[accumulator.index()].atom;
        let addend = self.get(accumulator);
        let [OperandSource::Words(a), OperandSource::Words(b)] = operands else {
            return Err(unsupported(operands));
        };
        // The atoms' layouts assume this order.
        let operands = if self.generation == Some(Generation::Rdna3) { [a, b] } else { [b, a] };
        let ty = operand_type(atom);
        let operands = operands.map(|words| {
            let words = self.data(words, 4 * words.len() as u32);
            self.function.cast("bitcast", &words, &ty)
        });
        let product = match atom.family {
            Family::Mfma => self.mfma(atom, &operands, &addend),
            _ => self.wmma(atom, &operands, &addend),
        };
        self.set(accumulator, product);
        Ok(())
    }

    fn mfma(&mut self, atom: &Atom, [first, second]: &[Operand; 2], addend: &Operand) -> Operand {
        // The batched instruction is named for one of its blocks, so every name is square.
        let [size, _, k] = atom.shape;
        // Each generation's new instructions were named differently from the last one's.
        let (accumulator, input) = match (atom.input, slot_count(atom, Role::A)) {
            (DType::F16, 4) => ("f32", "f16"),
            (DType::F16, _) => ("f32", ".f16"),
            (DType::BF16, 4) => ("f32", "bf16.1k"),
            (DType::BF16, _) => ("f32", ".bf16"),
            (DType::I8, 4) => ("i32", "i8"),
            (DType::I8, _) => ("i32", ".i8"),
            _ => ("f32", "f32"),
        };
        let name = format!("amdgcn.mfma.{accumulator}.{size}x{size}x{k}{input}");
        // No broadcast among blocks, and no permutation of lanes.
        let plain = &Operand::word(0);
        self.function.call(&addend.ty, &name, &[first, second, addend, plain, plain, plain])
    }

    fn wmma(&mut self, atom: &Atom, [first, second]: &[Operand; 2], addend: &Operand) -> Operand {
        let types = format!("{}.{}", suffix(&addend.ty), suffix(&first.ty));
        if atom.input.is_float() {
            let name = format!("amdgcn.wmma.f32.16x16x16.{}.{types}", atom.input);
            return self.function.call(&addend.ty, &name, &[first, second, addend]);
        }
        let (signed, clamp) = (&Operand::new("i1", atom.input == DType::I8), &Operand::new("i1", false));
        let name = format!("amdgcn.wmma.i32.16x16x16.iu8.{types}");
        self.function.call(&addend.ty, &name, &[signed, first, signed, second, addend, clamp])
    }
}

fn slot_count(atom: &Atom, role: Role) -> u32 {
    atom.layout(role).map_or(0, Layout::slot_count)
}

/// The type in which an atom's intrinsic takes a lane's part of an operand.
fn operand_type(atom: &Atom) -> String {
    match (atom.input, atom.family, slot_count(atom, Role::A)) {
        (DType::F32, _, slots) => vector(slots, "float"),
        (DType::F16, _, slots) => vector(slots, "half"),
        (DType::BF16, Family::Mfma, 8) => vector(8, "bfloat"),
        (DType::BF16, _, slots) => vector(slots, "i16"),
        (_, Family::Mfma, 8) => "i64".into(),
        (_, _, bytes) => vector(bytes / 4, "i32"),
    }
}
