//! Pure operations. Where SPIR-V leaves undefined what the IR defines, the difference is made up here.

use rspirv::dr::Operand;
use rspirv::spirv::{Capability, Decoration, GlslStd450Op as Glsl, Op, PackedVectorFormat, Word};
use warploom_core::DType;

use super::Emitter;
use super::module::{Ty, WORD};
use crate::Type;
use crate::ir::{Binary, Comparison, Expr, Special, Unary, ValueId, eval};

impl Emitter<'_> {
    /// The result, of type `ty`. `None` if no Vulkan target has the operation.
    pub(super) fn expression(&mut self, expr: Expr, ty: Type) -> Option<Word> {
        Some(match expr {
            Expr::Parameter(index) => self.parameter(index, ty),
            Expr::Special(special) => self.special(special),
            Expr::Unary(op, a) => self.unary(op, ty, a)?,
            Expr::Binary(op, a, b) if ty.is_float() => self.float_binary(op, ty, a, b)?,
            Expr::Binary(op, a, b) => self.integer_binary(op, ty, a, b),
            Expr::Compare(how, a, b) => self.apply(comparison(how, self.kernel.type_of(a)), ty, [a, b]),
            Expr::Select(condition, a, b) => self.apply(Op::Select, ty, [condition, a, b]),
            Expr::Fma(a, b, c) => {
                let result = self.call(Glsl::Fma, ty, [a, b, c]);
                self.uncontracted(result)
            }
            Expr::Dot4(a, b, c) => self.dot4(ty, [a, b, c]),
            Expr::Convert(a) => self.convert(a, ty),
            Expr::Bitcast(a) if self.kernel.type_of(a).is_float() == ty.is_float() => self.value(a),
            Expr::Bitcast(a) => self.apply(Op::Bitcast, ty, [a]),
            Expr::Join(low, high) => {
                let pair = self.module.vector(WORD, 2);
                let words = self.apply(Op::CompositeConstruct, pair, [low, high]);
                self.module.op(Op::Bitcast, ty, &[words])
            }
            Expr::Split(a, word) => {
                let pair = self.module.vector(WORD, 2);
                let words = self.apply(Op::Bitcast, pair, [a]);
                self.module.extract(WORD, words, word)
            }
            // Unlike PackHalf2x16, a conversion obeys the module's rounding mode.
            Expr::Narrow(DType::F16, low, high) => {
                let [singles, halves] = [32, 16].map(|bits| self.module.vector(Ty::Float(bits), 2));
                let wide = self.apply(Op::CompositeConstruct, singles, [low, high]);
                let narrow = self.resize(halves, wide);
                let word = self.module.op(Op::Bitcast, WORD, &[narrow]);
                // NVIDIA's driver drops a narrowing that is widened again even when told not to.
                self.disguised(Type::U32, word)
            }
            Expr::Widen(word, half) => {
                let halves = self.module.vector(Ty::Float(16), 2);
                let pair = self.apply(Op::Bitcast, halves, [word]);
                let narrow = self.module.extract(Ty::Float(16), pair, half);
                self.resize(ty.into(), narrow)
            }
            Expr::FunnelShift(low, high, shift) => self.funnel_shift([low, high, shift]),
            Expr::Narrow(..)
            | Expr::WidenE4m3(..)
            | Expr::PairFma(..)
            | Expr::Permute(..)
            | Expr::InBlock(..) => return None,
        })
    }

    fn apply<const N: usize>(&mut self, op: Op, ty: impl Into<Ty>, operands: [ValueId; N]) -> Word {
        let operands = self.values(operands);
        self.module.op(op, ty, &operands)
    }

    fn call<const N: usize>(&mut self, function: Glsl, ty: Type, arguments: [ValueId; N]) -> Word {
        let arguments = self.values(arguments);
        self.module.call(function, ty, &arguments)
    }

    fn uncontracted(&mut self, result: Word) -> Word {
        self.module.decorate(result, Decoration::NoContraction, []);
        result
    }

    /// Floats of another width. Unless told, a driver may drop a narrowing that is widened again.
    fn resize(&mut self, ty: Ty, floats: Word) -> Word {
        let result = self.module.op(Op::FConvert, ty, &[floats]);
        self.uncontracted(result)
    }

    /// A copy of `integer` that the driver's optimiser cannot see through.
    fn disguised(&mut self, ty: Type, integer: Word) -> Word {
        // No grid has 2^31 blocks. Their sign is spread over the word, or the driver would still know its upper half.
        let blocks = self.special(Special::Blocks);
        let word = self.module.word_op(Op::ShiftRightArithmetic, blocks, 31);
        let zero = if ty.bits() == 64 { self.module.op(Op::SConvert, ty, &[word]) } else { word };
        self.module.op(Op::BitwiseOr, ty, &[integer, zero])
    }

    fn float(&mut self, ty: Type, number: f64) -> Word {
        self.module.constant(ty, eval::from_float(ty, number))
    }

    fn unary(&mut self, op: Unary, ty: Type, a: ValueId) -> Option<Word> {
        Some(match op {
            Unary::Negate => self.apply(if ty.is_float() { Op::FNegate } else { Op::SNegate }, ty, [a]),
            Unary::Not => self.apply(if ty == Type::Bool { Op::LogicalNot } else { Op::Not }, ty, [a]),
            Unary::Abs => self.call(Glsl::FAbs, ty, [a]),
            Unary::Sqrt => self.call(Glsl::Sqrt, ty, [a]),
            Unary::Exp2 => self.call(Glsl::Exp2, ty, [a]),
            Unary::Log2 => self.call(Glsl::Log2, ty, [a]),
            Unary::Reciprocal => {
                let operands = [self.float(ty, 1.0), self.value(a)];
                self.module.op(Op::FDiv, ty, &operands)
            }
            Unary::FastTanh => return None,
        })
    }

    fn float_binary(&mut self, op: Binary, ty: Type, a: ValueId, b: ValueId) -> Option<Word> {
        let op = match op {
            Binary::Add => Op::FAdd,
            Binary::Subtract => Op::FSub,
            Binary::Multiply => Op::FMul,
            Binary::Divide => Op::FDiv,
            Binary::Min => return Some(self.call(Glsl::NMin, ty, [a, b])),
            Binary::Max => return Some(self.call(Glsl::NMax, ty, [a, b])),
            _ => return None,
        };
        let result = self.apply(op, ty, [a, b]);
        Some(self.uncontracted(result))
    }

    fn integer_binary(&mut self, op: Binary, ty: Type, a: ValueId, b: ValueId) -> Word {
        let (signed, logical) = (ty.is_signed(), ty == Type::Bool);
        let op = match op {
            Binary::Add => Op::IAdd,
            Binary::Subtract => Op::ISub,
            Binary::Multiply => Op::IMul,
            Binary::Divide if signed => {
                // Where NVIDIA's driver can follow a quotient, what is left of the dividend may come out wrong.
                let quotient = self.divide(Op::UDiv, ty, a, b);
                return self.disguised(ty, quotient);
            }
            Binary::Divide => return self.divide(Op::UDiv, ty, a, b),
            Binary::Remainder => return self.divide(Op::UMod, ty, a, b),
            Binary::Min | Binary::MinOrNan => {
                return self.call(if signed { Glsl::SMin } else { Glsl::UMin }, ty, [a, b]);
            }
            Binary::Max | Binary::MaxOrNan => {
                return self.call(if signed { Glsl::SMax } else { Glsl::UMax }, ty, [a, b]);
            }
            Binary::And if logical => Op::LogicalAnd,
            Binary::Or if logical => Op::LogicalOr,
            Binary::Xor if logical => Op::LogicalNotEqual,
            Binary::And => Op::BitwiseAnd,
            Binary::Or => Op::BitwiseOr,
            Binary::Xor => Op::BitwiseXor,
            Binary::ShiftLeft => Op::ShiftLeftLogical,
            Binary::ShiftRight if signed => Op::ShiftRightArithmetic,
            Binary::ShiftRight => Op::ShiftRightLogical,
        };
        self.apply(op, ty, [a, b])
    }

    /// Divides magnitudes, since Vulkan leaves undefined a zero divisor, an overflow, and a negative remainder.
    /// With `OpSDiv`, NVIDIA's driver also gets the quotient or the rest of a negative i64 wrong.
    fn divide(&mut self, op: Op, ty: Type, a: ValueId, b: ValueId) -> Word {
        let may_be_zero = self.kernel.constant(b).is_none_or(|divisor| divisor == 0);
        let ([a, b], m) = (self.values([a, b]), &mut self.module);
        let [dividend, mut divisor] =
            [a, b].map(|number| if ty.is_signed() { m.call(Glsl::SAbs, ty, &[number]) } else { number });
        if may_be_zero {
            let one = m.constant(ty, 1);
            divisor = m.call(Glsl::UMax, ty, &[divisor, one]);
        }
        let magnitude = m.op(op, ty, &[dividend, divisor]);
        if !ty.is_signed() {
            return magnitude;
        }
        let (sign, zero) =
            (if op == Op::UDiv { m.op(Op::BitwiseXor, ty, &[a, b]) } else { a }, m.constant(ty, 0));
        let (is_negative, negated) =
            (m.op(Op::SLessThan, Ty::Bool, &[sign, zero]), m.op(Op::SNegate, ty, &[magnitude]));
        m.op(Op::Select, ty, &[is_negative, negated, magnitude])
    }

    fn dot4(&mut self, ty: Type, operands: [ValueId; 3]) -> Word {
        let ([a, b, addend], m) = (self.values(operands), &mut self.module);
        m.require(Capability::DotProduct);
        m.require(Capability::DotProductInput4x8BitPacked);
        let packed = Operand::PackedVectorFormat(PackedVectorFormat::PackedVectorFormat4x8Bit);
        let sum = m.op_with(if ty.is_signed() { Op::SDot } else { Op::UDot }, ty, &[a, b], &[packed]);
        m.op(Op::IAdd, ty, &[sum, addend])
    }

    fn convert(&mut self, a: ValueId, to: Type) -> Word {
        let from = self.kernel.type_of(a);
        let op = match (from.is_float(), to.is_float()) {
            (true, true) => {
                let number = self.value(a);
                return self.resize(to.into(), number);
            }
            (true, false) => return self.round_to_integer(a, to),
            (false, true) if from.is_signed() => Op::ConvertSToF,
            (false, true) => Op::ConvertUToF,
            (false, false) if from.bits() == to.bits() => return self.value(a),
            (false, false) if from.is_signed() => Op::SConvert,
            (false, false) => Op::UConvert,
        };
        self.apply(op, to, [a])
    }

    /// Converts only a number that is in range, as anything else is undefined.
    fn round_to_integer(&mut self, a: ValueId, to: Type) -> Word {
        let from = self.kernel.type_of(a);
        let (op, least, most) = if to.is_signed() {
            (Op::ConvertFToS, i32::MIN.into(), i32::MAX as u32)
        } else {
            (Op::ConvertFToU, 0.0, u32::MAX)
        };
        let [zero, least, limit] = [0.0, least, f64::from(most) + 1.0].map(|number| self.float(from, number));
        let whole = self.round_even(a, from);
        let m = &mut self.module;
        let (fits, raised) =
            (m.op(Op::FOrdLessThan, Ty::Bool, &[whole, limit]), m.call(Glsl::NMax, from, &[whole, least]));
        let safe = m.op(Op::Select, from, &[fits, raised, zero]);
        let (converted, most) = (m.op(op, to, &[safe]), m.word(most));
        let overflows = m.op(Op::FOrdGreaterThanEqual, Ty::Bool, &[whole, limit]);
        m.op(Op::Select, to, &[overflows, most, converted])
    }

    /// The nearest whole number, or beyond 2⁵¹ some other large one.
    fn round_even(&mut self, a: ValueId, ty: Type) -> Word {
        if ty != Type::F64 {
            return self.call(Glsl::RoundEven, ty, [a]);
        }
        // Without AVX-512, lavapipe's `RoundEven` takes the f64 1.5 to 1. This number's last place is 1, so adding it
        // rounds.
        let shifter = self.float(ty, 1.5 * 2_f64.powi(52));
        [Op::FAdd, Op::FSub].into_iter().fold(self.value(a), |number, op| {
            let result = self.module.op(op, ty, &[number, shifter]);
            self.uncontracted(result)
        })
    }

    /// The high word moves in two steps, since a shift by 32 is undefined.
    fn funnel_shift(&mut self, operands: [ValueId; 3]) -> Word {
        let ([low, high, shift], m) = (self.values(operands), &mut self.module);
        let down = m.word_op(Op::BitwiseAnd, shift, 31);
        let (up, doubled) = (m.word_op(Op::BitwiseXor, down, 31), m.word_op(Op::ShiftLeftLogical, high, 1));
        let parts = [
            m.op(Op::ShiftRightLogical, WORD, &[low, down]),
            m.op(Op::ShiftLeftLogical, WORD, &[doubled, up]),
        ];
        m.op(Op::BitwiseOr, WORD, &parts)
    }
}

fn comparison(how: Comparison, ty: Type) -> Op {
    let [float, signed, unsigned] = match how {
        Comparison::Equal => [Op::FOrdEqual, Op::IEqual, Op::IEqual],
        Comparison::NotEqual => [Op::FUnordNotEqual, Op::INotEqual, Op::INotEqual],
        Comparison::Less => [Op::FOrdLessThan, Op::SLessThan, Op::ULessThan],
        Comparison::LessOrEqual => [Op::FOrdLessThanEqual, Op::SLessThanEqual, Op::ULessThanEqual],
    };
    match ty {
        Type::F32 | Type::F64 => float,
        Type::I32 | Type::I64 => signed,
        Type::Bool | Type::U32 | Type::U64 => unsigned,
    }
}
