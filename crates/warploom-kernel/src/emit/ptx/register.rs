//! Where values live, and how instructions name them.

use std::fmt::{self, Display};

use super::{Guard, Writer};
use crate::ir::{Expr, Op, ValueId, eval};
use crate::{Kernel, Type};

/// A kind of register. They are untyped, so a bit cast costs no instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Pred,
    B16,
    B32,
    B64,
}

impl Class {
    const ALL: [Self; 4] = [Self::Pred, Self::B16, Self::B32, Self::B64];

    fn prefix(self) -> &'static str {
        ["%p", "%h", "%r", "%d"][self as usize]
    }
}

impl From<Type> for Class {
    fn from(ty: Type) -> Self {
        match ty.bits() {
            1 => Self::Pred,
            32 => Self::B32,
            _ => Self::B64,
        }
    }
}

impl Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["pred", "b16", "b32", "b64"][*self as usize])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Register {
    class: Class,
    number: u32,
}

impl Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.class.prefix(), self.number)
    }
}

/// A register or an immediate.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    Constant(Type, u64),
}

impl Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register(register) => register.fmt(f),
            Self::Constant(Type::F32, bits) => write!(f, "0f{bits:08X}"),
            Self::Constant(Type::F64, bits) => write!(f, "0d{bits:016X}"),
            Self::Constant(ty, bits) => match eval::to_integer(ty, bits) {
                small @ -0xFFFFF..=0xFFFFF => small.fmt(f),
                _ => write!(f, "{bits:#X}"),
            },
        }
    }
}

/// The registers in use, and the values in them. It prints as their declarations.
pub(super) struct Registers {
    counts: [u32; 4],
    homes: Vec<Option<Register>>,
    /// The expression behind each pure value.
    definitions: Vec<Option<Expr>>,
    /// The parameters that the open blocks have read. Each is read where a block first uses it, so that it holds
    /// no register through the loops that come before.
    read: Vec<ValueId>,
}

impl Registers {
    pub(super) fn new(kernel: &Kernel) -> Self {
        let mut definitions = vec![None; kernel.values.len()];
        kernel.body.walk(&mut |instruction| {
            if let Op::Pure(expr) = instruction.op {
                definitions[instruction.results[0].index()] = Some(expr);
            }
        });
        Self { counts: [0; 4], homes: vec![None; kernel.values.len()], definitions, read: Vec::new() }
    }

    pub(super) fn definition(&self, value: ValueId) -> Option<Expr> {
        self.definitions[value.index()]
    }

    pub(super) fn fresh(&mut self, class: Class) -> Register {
        let count = &mut self.counts[class as usize];
        *count += 1;
        Register { class, number: *count - 1 }
    }

    /// Says that a value is in a register that nothing changes while the value is visible.
    pub(super) fn bind(&mut self, value: ValueId, register: Register) {
        self.homes[value.index()] = Some(register);
    }

    /// Opens a block, and gives what [`Self::leave`] needs to close it.
    pub(super) fn enter(&self) -> usize {
        self.read.len()
    }

    pub(super) fn leave(&mut self, mark: usize) {
        self.read.drain(mark..).for_each(|parameter| self.homes[parameter.index()] = None);
    }
}

impl Display for Registers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut used = Class::ALL.into_iter().zip(self.counts).filter(|(_, count)| *count > 0);
        used.try_for_each(|(class, count)| writeln!(f, "\t.reg .{class} {}<{count}>;", class.prefix()))
    }
}

/// Items with commas between them.
pub(super) fn list(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// A vector operand.
pub(super) fn vector(registers: &[Register]) -> String {
    format!("{{{}}}", list(registers))
}

impl Writer<'_> {
    /// A new register for a value that the next instruction defines.
    pub(super) fn define(&mut self, value: ValueId) -> Register {
        let register = self.registers.fresh(self.kernel.type_of(value).into());
        self.registers.bind(value, register);
        register
    }

    /// Writes `opcode result, operands..` with a new register as the result.
    pub(super) fn compute(&mut self, class: Class, opcode: &str, operands: &[&dyn Display]) -> Register {
        let result = self.registers.fresh(class);
        ptx!(self, "{opcode} {result}, {}", list(operands));
        result
    }

    /// A value, as an immediate if it is a constant number.
    pub(super) fn operand(&mut self, value: ValueId) -> Operand {
        match (self.kernel.type_of(value), self.kernel.constant(value)) {
            (Type::Bool, _) | (_, None) => Operand::Register(self.register(value)),
            (ty, Some(bits)) => Operand::Constant(ty, bits),
        }
    }

    /// A value, for a place that takes no immediate.
    pub(super) fn register(&mut self, value: ValueId) -> Register {
        let ty = self.kernel.type_of(value);
        let class = Class::from(ty);
        if let Some(bits) = self.kernel.constant(value) {
            return self.compute(class, &format!("mov.{class}"), &[&Operand::Constant(ty, bits)]);
        }
        if let Some(home) = self.registers.homes[value.index()] {
            return home;
        }
        let Some(Expr::Parameter(index)) = self.registers.definition(value) else {
            unreachable!("the verifier saw {value:?} defined before its use")
        };
        let home = self.define(value);
        self.registers.read.push(value);
        ptx!(self, "ld.param.{class} {home}, [${}]", self.kernel.parameter_names[index]);
        home
    }

    pub(super) fn vector(&mut self, values: &[ValueId]) -> String {
        vector(&values.iter().map(|&value| self.register(value)).collect::<Vec<_>>())
    }

    /// Copies a mutable register to a value.
    pub(super) fn read(&mut self, value: ValueId, source: Register) {
        ptx!(self, "mov.{} {}, {source}", source.class, self.define(value));
    }

    /// Copies a value to a mutable register.
    pub(super) fn write(&mut self, guard: Guard, destination: Register, value: ValueId) {
        ptx!(self, "{guard}mov.{} {destination}, {}", destination.class, self.operand(value));
    }
}
