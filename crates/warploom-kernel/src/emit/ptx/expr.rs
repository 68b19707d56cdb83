//! Pure expressions.

use warploom_core::DType;

use super::Writer;
use super::register::{Class, Operand, Register, list, vector};
use crate::Type;
use crate::ir::{Binary, Comparison, Expr, Special, Unary, ValueId};

/// The type's name on an instruction that does arithmetic.
fn suffix(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "pred",
        Type::I32 => "s32",
        Type::U32 => "u32",
        Type::I64 => "s64",
        Type::U64 => "u64",
        Type::F32 => "f32",
        Type::F64 => "f64",
    }
}

/// Division of any `u32` by a constant, as `(n * factor + addend) >> shift` in 64 bits.
struct Reciprocal {
    factor: u64,
    addend: u64,
    shift: u32,
}

impl Reciprocal {
    /// The divisor is no power of two. Its reciprocal, rounded to 32 bits, errs little enough in one of the two
    /// directions; if that is downwards, it multiplies `n + 1`.
    fn of(divisor: u64) -> Self {
        let shift = 32 + divisor.ilog2();
        let (below, rest) = ((1 << shift) / divisor, (1 << shift) % divisor);
        if divisor - rest <= 1 << divisor.ilog2() {
            Self { factor: below + 1, addend: 0, shift }
        } else {
            Self { factor: below, addend: below, shift }
        }
    }
}

impl Writer<'_> {
    pub(super) fn expression(&mut self, expr: Expr, result: ValueId) {
        let ty = self.kernel.type_of(result);
        let name = suffix(ty);
        let register = match expr {
            Expr::Parameter(_) => return,
            Expr::Special(special) => self.special(special),
            Expr::Unary(op, a) => self.unary(op, ty, a),
            Expr::Binary(op, a, b) => self.binary(op, ty, a, b),
            Expr::Compare(how, a, b) => self.compare(how, a, b),
            Expr::Select(condition, a, b) if ty == Type::Bool => {
                let chosen = self.apply(ty, "mov.pred", &[b]);
                ptx!(self, "@{} mov.pred {chosen}, {}", self.register(condition), self.register(a));
                chosen
            }
            Expr::Select(condition, a, b) => self.apply(ty, &format!("selp.{name}"), &[a, b, condition]),
            Expr::Fma(a, b, c) => self.apply(ty, &format!("fma.rn.{name}"), &[a, b, c]),
            Expr::PairFma(dtype, a, b, c) => {
                let pairs = [a, b, c].map(|pair| self.register(pair));
                self.compute(Class::B32, &format!("fma.rn.{dtype}x2"), &[&list(&pairs)])
            }
            Expr::Dot4(a, b, c) => self.apply(ty, &format!("dp4a.{name}.{name}"), &[a, b, c]),
            Expr::Convert(a) => self.convert(ty, a),
            Expr::Bitcast(a) => self.register(a),
            Expr::Join(low, high) => self.join(low, high),
            Expr::Split(a, word) => self.halves(a, Class::B32)[word as usize],
            Expr::Narrow(dtype, low, high) => self.narrow(dtype, low, high),
            Expr::Widen(word, half) => {
                let half = self.halves(word, Class::B16)[half as usize];
                self.compute(Class::B32, "cvt.f32.f16", &[&half])
            }
            Expr::WidenE4m3(word, half) => {
                self.require_fp8_conversions();
                let half = self.halves(word, Class::B16)[half as usize];
                self.compute(Class::B32, "cvt.rn.f16x2.e4m3x2", &[&half])
            }
            Expr::FunnelShift(low, high, shift) => self.apply(ty, "shf.r.wrap.b32", &[low, high, shift]),
            Expr::Permute(low, high, picks) => self.permute(low, high, picks),
            Expr::InBlock(address, rank) => {
                let (address, rank) = (self.register(address), self.operand(rank));
                self.compute(Class::B32, "mapa.shared::cluster.u32", &[&address, &rank])
            }
        };
        self.registers.bind(result, register);
    }

    /// Writes `opcode` on `values`, with a new register of type `ty` as its result.
    fn apply(&mut self, ty: Type, opcode: &str, values: &[ValueId]) -> Register {
        let operands: Vec<_> = values.iter().map(|&value| self.operand(value)).collect();
        self.compute(ty.into(), opcode, &[&list(&operands)])
    }

    fn special(&mut self, special: Special) -> Register {
        let source = match special {
            Special::Warp => return self.warp.expect("the prologue saw it used"),
            Special::Thread => "%tid.x",
            Special::Block => "%ctaid.x",
            Special::Blocks => "%nctaid.x",
            Special::SharedBase => "$shared",
        };
        self.compute(Class::B32, "mov.u32", &[&source])
    }

    fn unary(&mut self, op: Unary, ty: Type, a: ValueId) -> Register {
        let name = suffix(ty);
        let opcode = match op {
            Unary::Negate if ty.is_integer() => &format!("neg.s{}", ty.bits()),
            Unary::Negate => &format!("neg.{name}"),
            Unary::Not => &format!("not.{}", Class::from(ty)),
            Unary::Abs => &format!("abs.{name}"),
            Unary::Sqrt => &format!("sqrt.rn.{name}"),
            Unary::Exp2 => "ex2.approx.ftz.f32",
            Unary::Log2 => "lg2.approx.ftz.f32",
            Unary::Reciprocal => "rcp.approx.ftz.f32",
            Unary::FastTanh => "tanh.approx.f32",
        };
        self.apply(ty, opcode, &[a])
    }

    fn binary(&mut self, op: Binary, ty: Type, a: ValueId, b: ValueId) -> Register {
        if let (Binary::Divide | Binary::Remainder, Type::U32, Some(divisor @ 1..)) =
            (op, ty, self.kernel.constant(b))
            && !divisor.is_power_of_two()
        {
            return self.divide(op, a, divisor);
        }
        if let (Binary::Multiply, Type::I64 | Type::U64) = (op, ty)
            && let Some(product) = self.widening_product(a, b)
        {
            return product;
        }
        if let (Binary::Or, Type::U32, Some(Expr::Binary(Binary::And, word, mask))) =
            (op, ty, self.registers.definition(a))
            && self.kernel.constant(mask).and(self.kernel.constant(b)).is_some()
        {
            // An instruction has room for one constant, and ptxas would take two instructions to spare a register.
            let operands = [word, mask, b].map(|value| self.operand(value));
            return self.compute(Class::B32, "lop3.b32", &[&list(&operands), &"0xEA"]);
        }
        let (name, class) = (suffix(ty), Class::from(ty));
        // An explicit rounding keeps ptxas from contracting a product and a sum.
        let rounding = if ty.is_float() { ".rn" } else { "" };
        let opcode = match op {
            Binary::Add => format!("add{rounding}.{name}"),
            Binary::Subtract => format!("sub{rounding}.{name}"),
            Binary::Multiply => format!("mul{}.{name}", if ty.is_float() { ".rn" } else { ".lo" }),
            Binary::Divide => format!("div{rounding}.{name}"),
            Binary::Remainder => format!("rem.{name}"),
            Binary::Min => format!("min.{name}"),
            Binary::Max => format!("max.{name}"),
            Binary::MinOrNan => format!("min.NaN.{name}"),
            Binary::MaxOrNan => format!("max.NaN.{name}"),
            Binary::And => format!("and.{class}"),
            Binary::Or => format!("or.{class}"),
            Binary::Xor => format!("xor.{class}"),
            Binary::ShiftLeft => format!("shl.{class}"),
            Binary::ShiftRight => format!("shr.{name}"),
        };
        self.apply(ty, &opcode, &[a, b])
    }

    /// A 64-bit product in one instruction, if both factors are words of one type. Most offsets are.
    fn widening_product(&mut self, a: ValueId, b: ValueId) -> Option<Register> {
        let word = |value| match self.registers.definition(value)? {
            Expr::Convert(word) => Some((word, self.kernel.type_of(word))).filter(|(_, ty)| ty.bits() == 32),
            _ => None,
        };
        let (a, ty) = word(a)?;
        let opcode = format!("mul.wide.{}", suffix(ty));
        if let Some(small @ ..=0x7FFF_FFFF) = self.kernel.constant(b) {
            let a = self.register(a);
            return Some(self.compute(Class::B64, &opcode, &[&a, &small]));
        }
        let (b, _) = word(b).filter(|&(_, other)| other == ty)?;
        Some(self.apply(Type::U64, &opcode, &[a, b]))
    }

    /// The quotient or remainder of `dividend` by the constant `divisor`, by its reciprocal. ptxas would spend some
    /// twenty instructions on it, as if it did not know the divisor.
    fn divide(&mut self, op: Binary, dividend: ValueId, divisor: u64) -> Register {
        let (dividend, Reciprocal { factor, addend, shift }) =
            (self.register(dividend), Reciprocal::of(divisor));
        let product = self.compute(Class::B64, "mad.wide.u32", &[&dividend, &factor, &addend]);
        let shifted = self.compute(Class::B64, "shr.u64", &[&product, &shift]);
        let quotient = self.compute(Class::B32, "cvt.u32.u64", &[&shifted]);
        if op == Binary::Divide {
            return quotient;
        }
        let negated = Operand::Constant(Type::I32, divisor.wrapping_neg() & Type::I32.mask());
        self.compute(Class::B32, "mad.lo.s32", &[&quotient, &negated, &dividend])
    }

    fn compare(&mut self, how: Comparison, a: ValueId, b: ValueId) -> Register {
        let ty = self.kernel.type_of(a);
        let relation = match how {
            Comparison::Equal => "eq",
            Comparison::NotEqual if ty.is_float() => "neu",
            Comparison::NotEqual => "ne",
            Comparison::Less => "lt",
            Comparison::LessOrEqual => "le",
        };
        self.apply(Type::Bool, &format!("setp.{relation}.{}", suffix(ty)), &[a, b])
    }

    fn convert(&mut self, to: Type, value: ValueId) -> Register {
        let (from, source) = (self.kernel.type_of(value), self.register(value));
        let rounding = match (from.is_float(), to.is_float()) {
            (false, false) if from.bits() == to.bits() => return source,
            (false, false) => "",
            (true, true) if to == Type::F64 => "",
            (_, true) => ".rn",
            (true, false) => ".rni",
        };
        let result =
            self.compute(to.into(), &format!("cvt{rounding}.{}.{}", suffix(to), suffix(from)), &[&source]);
        if from == Type::F64 && to.is_integer() {
            // Unlike an f32, an f64 that is NaN converts to the sign bit.
            let is_nan = self.compute(Class::Pred, "setp.nan.f64", &[&source, &source]);
            return self.compute(Class::B32, "selp.b32", &[&0, &result, &is_nan]);
        }
        result
    }

    pub(super) fn join(&mut self, low: ValueId, high: ValueId) -> Register {
        let words = self.vector(&[low, high]);
        self.compute(Class::B64, "mov.b64", &[&words])
    }

    /// The low and the high half of a value, in registers of that class.
    fn halves(&mut self, value: ValueId, class: Class) -> [Register; 2] {
        let halves = [class; 2].map(|class| self.registers.fresh(class));
        ptx!(
            self,
            "mov.b{} {}, {}",
            self.kernel.type_of(value).bits(),
            vector(&halves),
            self.register(value)
        );
        halves
    }

    /// Writes `prmt`, or a `mov` if `picks` copies one half of `low` into both. ptxas folds such a broadcast into the
    /// instruction that reads it, but only if it is written as a move.
    fn permute(&mut self, low: ValueId, high: ValueId, picks: ValueId) -> Register {
        let Some(half) =
            [0x1010, 0x3232].iter().position(|&twice| self.kernel.constant(picks) == Some(twice))
        else {
            return self.apply(Type::U32, "prmt.b32", &[low, high, picks]);
        };
        let half = self.halves(low, Class::B16)[half];
        self.compute(Class::B32, "mov.b32", &[&vector(&[half; 2])])
    }

    fn require_fp8_conversions(&mut self) {
        self.require_version(if self.sm < 90 { 81 } else { 78 });
    }

    fn narrow(&mut self, dtype: DType, low: ValueId, high: ValueId) -> Register {
        let [low, high] = [low, high].map(|number| self.register(number));
        if dtype.bytes() == 1 {
            self.require_fp8_conversions();
            let pair = self.compute(Class::B16, &format!("cvt.rn.satfinite.{dtype}x2.f32"), &[&high, &low]);
            return self.compute(Class::B32, "cvt.u32.u16", &[&pair]);
        }
        if self.sm >= 80 {
            return self.compute(Class::B32, &format!("cvt.rn.{dtype}x2.f32"), &[&high, &low]);
        }
        let halves = [low, high].map(|number| self.compute(Class::B16, "cvt.rn.f16.f32", &[&number]));
        self.compute(Class::B32, "mov.b32", &[&vector(&halves)])
    }
}

#[cfg(test)]
mod tests {
    use super::Reciprocal;

    #[test]
    fn a_reciprocal_divides_exactly_up_to_the_largest_word() {
        let most = u64::from(u32::MAX);
        let divisors = (3..5000).chain([most / 2, most / 2 + 2, most / 3, most - 1, most]);
        for divisor in divisors.filter(|divisor| !divisor.is_power_of_two()) {
            let Reciprocal { factor, addend, shift } = Reciprocal::of(divisor);
            assert!(factor <= most);
            let last = most / divisor * divisor;
            for n in [0, 1, divisor - 1, divisor, last - 1, last, most] {
                assert_eq!((n * factor + addend) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
