//! Pure operations. None carries a fast-math flag, so LLVM contracts nothing.

use warploom_core::{DType, Result};

use super::text::{Operand, scalar, suffix, vector};
use super::{Emitter, unsupported};
use crate::Type;
use crate::ir::{Binary, Comparison, Expr, Special, Unary, ValueId};
use crate::target::Generation;

/// Where an HSA dispatch packet holds the grid's size in threads.
const GRID_SIZE_OFFSET: u32 = 12;

impl Emitter<'_> {
    pub(super) fn expr(&mut self, expr: &Expr, ty: Type) -> Result<Operand> {
        let values = &self.values;
        let value = |id: ValueId| &values[id.index()];
        let (f, result) = (&mut self.function, scalar(ty));
        Ok(match *expr {
            Expr::Parameter(index) => {
                Operand::new(result, format_args!("%p.{}", self.kernel.parameter_names[index]))
            }
            Expr::Special(special) => self.special(special),
            Expr::Unary(op, a) => self.unary(op, ty, &self.value(a))?,
            Expr::Binary(op, a, b) => self.binary(op, ty, a, b),
            Expr::Compare(how, a, b) => {
                f.compare(predicate(how, self.kernel.type_of(a)), value(a), &value(b).name)
            }
            Expr::Select(condition, a, b) => f.select(value(condition), value(a), value(b)),
            Expr::Fma(a, b, c) => self.overloaded("fma", &[a, b, c].map(|id| self.value(id))),
            Expr::Dot4(a, b, c) => self.dot4(ty, [a, b, c]),
            Expr::Convert(a) => self.convert(a, ty),
            Expr::Bitcast(a) => f.cast("bitcast", value(a), result),
            Expr::Join(low, high) => {
                let words = f.gather(&[value(low).clone(), value(high).clone()]);
                f.cast("bitcast", &words, result)
            }
            Expr::Split(a, word) => {
                let words = f.cast("bitcast", value(a), "<2 x i32>");
                f.extract(&words, word, result)
            }
            Expr::Narrow(dtype, low, high) => {
                let pair = f.gather(&[value(low).clone(), value(high).clone()]);
                let narrow = if dtype == DType::F16 { "half" } else { "bfloat" };
                let pair = f.cast("fptrunc", &pair, &vector(2, narrow));
                f.cast("bitcast", &pair, result)
            }
            Expr::Widen(word, half) => {
                let pair = f.cast("bitcast", value(word), "<2 x half>");
                let half = f.extract(&pair, half, "half");
                f.cast("fpext", &half, result)
            }
            Expr::FunnelShift(low, high, shift) => {
                self.overloaded("fshr", &[high, low, shift].map(|id| self.value(id)))
            }
            Expr::WidenE4m3(..) | Expr::PairFma(..) | Expr::Permute(..) | Expr::InBlock(..) => {
                return Err(unsupported(expr));
            }
        })
    }

    /// Calls an intrinsic whose result has its arguments' type.
    fn overloaded(&mut self, name: &str, arguments: &[Operand]) -> Operand {
        let ty = &arguments[0].ty;
        self.function.call(ty, &format!("{name}.{}", suffix(ty)), &Vec::from_iter(arguments))
    }

    fn special(&mut self, special: Special) -> Operand {
        let f = &mut self.function;
        match special {
            Special::Thread => f.call("i32", "amdgcn.workitem.id.x", &[]),
            Special::Warp => {
                let thread = self.special(Special::Thread);
                let warp = self.function.binary("udiv", &thread, self.kernel.warp_size);
                self.function.call("i32", "amdgcn.readfirstlane", &[&warp])
            }
            Special::Block => f.call("i32", "amdgcn.workgroup.id.x", &[]),
            Special::Blocks => {
                let packet = f.call("ptr addrspace(4)", "amdgcn.dispatch.ptr", &[]);
                let field =
                    f.compute(&packet.ty, format_args!("getelementptr i8, {packet}, i32 {GRID_SIZE_OFFSET}"));
                let threads = f.compute("i32", format_args!("load i32, {field}, align 4"));
                f.binary("udiv", &threads, self.kernel.threads)
            }
            // Shared addresses are offsets into the one array.
            Special::SharedBase => Operand::word(0),
        }
    }

    fn unary(&mut self, op: Unary, ty: Type, a: &Operand) -> Result<Operand> {
        let name = match op {
            Unary::Negate if ty.is_float() => {
                return Ok(self.function.compute(&a.ty, format_args!("fneg {a}")));
            }
            Unary::Negate => return Ok(self.function.binary("mul", a, -1)),
            Unary::Not => return Ok(self.function.binary("xor", a, -1)),
            Unary::Abs => "fabs",
            Unary::Sqrt => "sqrt",
            Unary::Exp2 => "amdgcn.exp2",
            Unary::Log2 => "amdgcn.log",
            Unary::Reciprocal => "amdgcn.rcp",
            Unary::FastTanh => return Err(unsupported(op)),
        };
        Ok(self.overloaded(name, std::slice::from_ref(a)))
    }

    fn binary(&mut self, op: Binary, ty: Type, left: ValueId, right: ValueId) -> Operand {
        let (a, mut b) = (self.value(left), self.value(right));
        let constant = self.kernel.constant(right);
        let pick = |float, signed, unsigned| by_type(ty, [float, signed, unsigned]);
        let opcode = match op {
            Binary::Add => pick("fadd", "add", "add"),
            Binary::Subtract => pick("fsub", "sub", "sub"),
            Binary::Multiply => pick("fmul", "mul", "mul"),
            Binary::Divide => pick("fdiv", "sdiv", "udiv"),
            Binary::Remainder => pick("frem", "srem", "urem"),
            Binary::Min => return self.overloaded(pick("minnum", "smin", "umin"), &[a, b]),
            Binary::Max => return self.overloaded(pick("maxnum", "smax", "umax"), &[a, b]),
            Binary::MinOrNan => return self.overloaded("minimum", &[a, b]),
            Binary::MaxOrNan => return self.overloaded("maximum", &[a, b]),
            Binary::And => "and",
            Binary::Or => "or",
            Binary::Xor => "xor",
            Binary::ShiftLeft => "shl",
            Binary::ShiftRight if ty.is_signed() => "ashr",
            Binary::ShiftRight => "lshr",
        };
        match op {
            // A masked lane may shift by anything, which LLVM would turn to poison. The hardware masks for free.
            Binary::ShiftLeft | Binary::ShiftRight => {
                b = match constant {
                    Some(bits) => Operand::constant(Type::U32, bits % u64::from(ty.bits())),
                    None => {
                        let bits = self.function.binary("and", &b, ty.bits() - 1);
                        self.function.cast("zext", &bits, &a.ty)
                    }
                };
            }
            Binary::Divide | Binary::Remainder
                if ty.is_integer() && constant.is_none_or(|bits| bits == 0 || bits == ty.mask()) =>
            {
                b = self.safe_divisor(ty, &a, &b);
            }
            _ => {}
        }
        self.function.binary(opcode, &a, &b.name)
    }

    /// 1 where LLVM leaves the division undefined: by zero, and of the least integer by -1, which then wraps.
    fn safe_divisor(&mut self, ty: Type, dividend: &Operand, divisor: &Operand) -> Operand {
        let f = &mut self.function;
        let mut undefined = f.compare("icmp eq", divisor, 0);
        if ty.is_signed() {
            let least = f.compare("icmp eq", dividend, i64::MIN >> (64 - ty.bits()));
            let negates = f.compare("icmp eq", divisor, -1);
            let overflows = f.binary("and", &least, &negates.name);
            undefined = f.binary("or", &undefined, &overflows.name);
        }
        f.select(&undefined, &Operand::constant(ty, 1), divisor)
    }

    fn convert(&mut self, value: ValueId, to: Type) -> Operand {
        let (from, a) = (self.kernel.type_of(value), self.value(value));
        let widens = to.bits() > from.bits();
        let opcode = match (from.is_float(), to.is_float()) {
            (true, false) => {
                let whole = self.overloaded("roundeven", &[a]);
                let opcode = if to.is_signed() { "fptosi" } else { "fptoui" };
                let name = format!("{opcode}.sat.{}.{}", scalar(to), suffix(&whole.ty));
                return self.function.call(scalar(to), &name, &[&whole]);
            }
            (false, true) if from.is_signed() => "sitofp",
            (false, true) => "uitofp",
            _ if widens => by_type(from, ["fpext", "sext", "zext"]),
            _ => by_type(from, ["fptrunc", "trunc", "trunc"]),
        };
        self.function.cast(opcode, &a, scalar(to))
    }

    fn dot4(&mut self, ty: Type, operands: [ValueId; 3]) -> Operand {
        let [a, b, c] = &operands.map(|id| self.value(id));
        let (signed, clamp) = (&Operand::new("i1", true), &Operand::new("i1", false));
        if !ty.is_signed() {
            self.function.call("i32", "amdgcn.udot4", &[a, b, c, clamp])
        } else if self.generation >= Some(Generation::Rdna3) {
            self.function.call("i32", "amdgcn.sudot4", &[signed, a, signed, b, c, clamp])
        } else {
            self.function.call("i32", "amdgcn.sdot4", &[a, b, c, clamp])
        }
    }
}

fn predicate(how: Comparison, ty: Type) -> &'static str {
    let choices = match how {
        Comparison::Equal => ["fcmp oeq", "icmp eq", "icmp eq"],
        Comparison::NotEqual => ["fcmp une", "icmp ne", "icmp ne"],
        Comparison::Less => ["fcmp olt", "icmp slt", "icmp ult"],
        Comparison::LessOrEqual => ["fcmp ole", "icmp sle", "icmp ule"],
    };
    by_type(ty, choices)
}

fn by_type(ty: Type, [float, signed, unsigned]: [&'static str; 3]) -> &'static str {
    match ty {
        Type::F32 | Type::F64 => float,
        Type::I32 | Type::I64 => signed,
        Type::Bool | Type::U32 | Type::U64 => unsigned,
    }
}
