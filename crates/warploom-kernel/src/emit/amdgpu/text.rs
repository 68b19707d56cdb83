//! LLVM's syntax: typed operands, and a function that grows one instruction at a time.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use crate::Type;
use crate::ir::eval;

/// LLVM's name for a type.
pub(super) fn scalar(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "i1",
        Type::I32 | Type::U32 => "i32",
        Type::I64 | Type::U64 => "i64",
        Type::F32 => "float",
        Type::F64 => "double",
    }
}

/// The type of `count` elements: a vector, unless there is one.
pub(super) fn vector(count: u32, element: &str) -> String {
    if count == 1 { element.into() } else { format!("<{count} x {element}>") }
}

/// A type as it is spelt in the name of an overloaded intrinsic.
pub(super) fn suffix(ty: &str) -> String {
    match ty.trim_matches(['<', '>']).split_once(" x ") {
        Some((count, element)) => format!("v{count}{}", suffix(element)),
        None => ty.replace("half", "f16").replace("float", "f32").replace("double", "f64"),
    }
}

/// A register or a constant. It prints with its type.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Operand {
    pub ty: String,
    pub name: String,
}

impl Operand {
    pub(super) fn new(ty: impl Into<String>, name: impl Display) -> Self {
        Self { ty: ty.into(), name: name.to_string() }
    }

    pub(super) fn word(bits: u32) -> Self {
        Self::new("i32", bits as i32)
    }

    pub(super) fn zero(ty: impl Into<String>) -> Self {
        Self::new(ty, "zeroinitializer")
    }

    pub(super) fn constant(ty: Type, bits: u64) -> Self {
        let name = match ty {
            Type::Bool => (bits != 0).to_string(),
            Type::I32 | Type::U32 => (bits as i32).to_string(),
            Type::I64 | Type::U64 => (bits as i64).to_string(),
            // LLVM's decimals need a point, which the likes of 1e30 and NaN lack.
            Type::F32 | Type::F64 => match format!("{:?}", eval::to_float(ty, bits)) {
                decimal if decimal.contains('.') => decimal,
                _ => format!("bitcast (i{} {bits} to {})", ty.bits(), scalar(ty)),
            },
        };
        Self::new(scalar(ty), name)
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ty, self.name)
    }
}

/// A basic block.
#[derive(Clone, Copy)]
pub(super) struct Label(usize);

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%b{}", self.0)
    }
}

/// A phi node, which can take inputs after the code that follows it is written.
pub(super) struct Phi {
    pub result: Operand,
    line: usize,
}

pub(super) struct Function {
    lines: Vec<String>,
    declarations: BTreeSet<String>,
    labels: usize,
    current: Label,
}

impl Function {
    pub(super) fn new() -> Self {
        Self { lines: vec!["b0:".into()], declarations: BTreeSet::new(), labels: 0, current: Label(0) }
    }

    /// The declarations of the intrinsics that it calls, and its body.
    pub(super) fn finish(mut self) -> (String, String) {
        self.run("ret void");
        (self.declarations.into_iter().collect(), self.lines.join("\n") + "\n")
    }

    /// Appends an instruction that has no result.
    pub(super) fn run(&mut self, instruction: impl Display) {
        self.lines.push(format!("  {instruction}"));
    }

    /// Appends an instruction whose result has that type.
    pub(super) fn compute(&mut self, ty: &str, instruction: impl Display) -> Operand {
        let result = Operand::new(ty, format_args!("%t{}", self.lines.len()));
        self.run(format_args!("{} = {instruction}", result.name));
        result
    }

    pub(super) fn binary(&mut self, opcode: &str, a: &Operand, b: impl Display) -> Operand {
        self.compute(&a.ty, format_args!("{opcode} {a}, {b}"))
    }

    pub(super) fn compare(&mut self, how: &str, a: &Operand, b: impl Display) -> Operand {
        self.compute("i1", format_args!("{how} {a}, {b}"))
    }

    pub(super) fn select(&mut self, condition: &Operand, then: &Operand, otherwise: &Operand) -> Operand {
        self.compute(&then.ty, format_args!("select {condition}, {then}, {otherwise}"))
    }

    /// Converts to a type, unless the operand has it.
    pub(super) fn cast(&mut self, opcode: &str, a: &Operand, ty: &str) -> Operand {
        if a.ty == ty { a.clone() } else { self.compute(ty, format_args!("{opcode} {a} to {ty}")) }
    }

    /// A vector of the elements, or the only one.
    pub(super) fn gather(&mut self, elements: &[Operand]) -> Operand {
        if let [only] = elements {
            return only.clone();
        }
        let empty = Operand::new(vector(elements.len() as u32, &elements[0].ty), "poison");
        (0..).zip(elements).fold(empty, |whole, (index, element)| self.insert(&whole, index, element))
    }

    pub(super) fn insert(&mut self, whole: &Operand, index: u32, element: &Operand) -> Operand {
        self.compute(&whole.ty, format_args!("insertelement {whole}, {element}, i32 {index}"))
    }

    pub(super) fn extract(&mut self, whole: &Operand, index: u32, ty: &str) -> Operand {
        if whole.ty == ty {
            return whole.clone();
        }
        self.compute(ty, format_args!("extractelement {whole}, i32 {index}"))
    }

    /// Calls the intrinsic `llvm.<name>`.
    pub(super) fn call(&mut self, ty: &str, name: &str, arguments: &[&Operand]) -> Operand {
        let call = self.declare(ty, name, arguments);
        self.compute(ty, call)
    }

    /// Calls an intrinsic that has no result.
    pub(super) fn call_void(&mut self, name: &str, arguments: &[&Operand]) {
        let call = self.declare("void", name, arguments);
        self.run(call);
    }

    fn declare(&mut self, ty: &str, name: &str, arguments: &[&Operand]) -> String {
        let types: Vec<_> = arguments.iter().map(|argument| argument.ty.as_str()).collect();
        self.declarations.insert(format!("declare {ty} @llvm.{name}({})\n", types.join(", ")));
        let arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        format!("call {ty} @llvm.{name}({})", arguments.join(", "))
    }

    /// Names `N` basic blocks, each to be entered once.
    pub(super) fn labels<const N: usize>(&mut self) -> [Label; N] {
        std::array::from_fn(|_| {
            self.labels += 1;
            Label(self.labels)
        })
    }

    /// Starts a basic block.
    pub(super) fn enter(&mut self, label: Label) {
        self.lines.push(format!("b{}:", label.0));
        self.current = label;
    }

    /// Ends the current basic block, and gives it.
    pub(super) fn jump(&mut self, to: Label) -> Label {
        self.run(format_args!("br label {to}"));
        self.current
    }

    /// Ends the current basic block with a jump to `then` or `otherwise`, as `condition` says, and gives it.
    pub(super) fn branch_if(&mut self, condition: &Operand, then: Label, otherwise: Label) -> Label {
        self.run(format_args!("br {condition}, label {then}, label {otherwise}"));
        self.current
    }

    /// Ends a loop's body, and gives its last basic block.
    pub(super) fn jump_back(&mut self, to: Label) -> Label {
        let id = to.0;
        self.declarations
            .insert(format!("!{id} = distinct !{{!{id}, !{{!\"llvm.loop.unroll.disable\"}}}}\n"));
        self.run(format_args!("br label {to}, !llvm.loop !{id}"));
        self.current
    }

    /// A phi node with its first input.
    pub(super) fn phi(&mut self, input: &Operand, from: Label) -> Phi {
        let line = self.lines.len();
        Phi {
            result: self.compute(&input.ty, format_args!("phi {} [{}, {from}]", input.ty, input.name)),
            line,
        }
    }

    /// Gives a phi node its other input.
    pub(super) fn finish_phi(&mut self, phi: Phi, input: &Operand, from: Label) -> Operand {
        self.lines[phi.line] += &format!(", [{}, {from}]", input.name);
        phi.result
    }
}
