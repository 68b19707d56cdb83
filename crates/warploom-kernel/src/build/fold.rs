//! Folding and sharing of pure expressions as they are built.
//!
//! Integer expressions keep their constant term outermost, as `x + c`. Unrolled code then shares each `x`, and
//! accesses take `c` as their immediate offset. Knowing which bits of `x` may be set lets `c` out through the
//! divisions, remainders and XORs of layouts and swizzles too.

use super::{Facts, State};
use crate::Type;
use crate::ir::{Binary, Comparison, Expr, Op, Special, ValueId, ValueInfo, eval};

impl State {
    pub(super) fn constant(&mut self, ty: Type, bits: u64) -> ValueId {
        let bits = bits & ty.mask();
        if let Some(&known) = self.constants.get(&(ty, bits)) {
            return known;
        }
        let id = self.define(ValueInfo { ty, constant: Some(bits) }, Facts { definition: None, ones: bits });
        self.constants.insert((ty, bits), id);
        id
    }

    /// The value of an expression, which is computed here only if nothing simpler or earlier gives it.
    #[track_caller]
    pub(super) fn fold(&mut self, ty: Type, expr: Expr) -> ValueId {
        let mut constant = true;
        expr.for_each_operand(|operand| constant &= self.kernel.constant(operand).is_some());
        let operand = |value| (self.kernel.type_of(value), self.ones(value));
        if let Some(bits) = constant.then(|| eval::evaluate(&expr, ty, operand)).flatten() {
            return self.constant(ty, bits);
        }
        let simpler = match expr {
            Expr::Binary(op, a, b) if !ty.is_float() => self.integer(ty, op, a, b),
            Expr::Compare(Comparison::Less, a, b) => {
                let below = self.is_non_negative(a) && self.is_non_negative(b);
                let always = self.kernel.constant(b).is_some_and(|limit| below && self.ones(a) < limit);
                always.then(|| self.constant(ty, 1))
            }
            Expr::Select(_, a, b) if a == b => Some(a),
            Expr::Select(test, a, b) => self.kernel.constant(test).map(|test| if test != 0 { a } else { b }),
            Expr::Convert(a) | Expr::Bitcast(a) if self.kernel.type_of(a) == ty => Some(a),
            Expr::Convert(a) if ty.is_integer() && self.is_non_negative(a) => match self.split_exactly(a) {
                Some((x, c)) => {
                    let x = self.fold(ty, Expr::Convert(x));
                    Some(self.with_constant(ty, Binary::Add, x, c))
                }
                None => None,
            },
            Expr::Bitcast(a) => match self.facts[a.index()].definition {
                Some(Expr::Bitcast(original)) => Some(self.fold(ty, Expr::Bitcast(original))),
                _ => None,
            },
            Expr::Split(a, word) => match self.facts[a.index()].definition {
                Some(Expr::Join(low, high)) => Some(if word == 0 { low } else { high }),
                _ => None,
            },
            _ => None,
        };
        match simpler {
            Some(value) => value,
            None => self.compute(ty, expr),
        }
    }

    #[track_caller]
    fn compute(&mut self, ty: Type, expr: Expr) -> ValueId {
        if let Some(&earlier) = self.computed.get(&(ty, expr)) {
            return earlier;
        }
        let ones = self.possible_ones(ty, expr) & ty.mask();
        if ones == 0 {
            return self.constant(ty, 0);
        }
        let id = self.define(ValueInfo { ty, constant: None }, Facts { definition: Some(expr), ones });
        self.push(Op::Pure(expr), vec![id]);
        self.computed.insert((ty, expr), id);
        id
    }

    /// `value` as `x + c`, where the constant `c` may be zero.
    pub(super) fn split(&self, value: ValueId) -> (ValueId, u64) {
        self.by_constant(Binary::Add, value).unwrap_or((value, 0))
    }

    /// `value` as `x + c`, if `c` is not zero and the sum cannot wrap.
    fn split_exactly(&self, value: ValueId) -> Option<(ValueId, u64)> {
        let most = self.kernel.type_of(value).mask() / 2;
        self.by_constant(Binary::Add, value).filter(|&(x, c)| self.ones(x).saturating_add(c) <= most)
    }

    /// `value` as `x` and the constant `c`, if it is defined as the operation `wanted` on those.
    fn by_constant(&self, wanted: Binary, value: ValueId) -> Option<(ValueId, u64)> {
        match self.facts[value.index()].definition {
            Some(Expr::Binary(op, x, c)) if op == wanted => Some((x, self.kernel.constant(c)?)),
            _ => None,
        }
    }

    /// The bits that may be set in `value`.
    pub(super) fn ones(&self, value: ValueId) -> u64 {
        self.facts[value.index()].ones
    }

    /// Whether `value` is an integer that cannot be negative.
    fn is_non_negative(&self, value: ValueId) -> bool {
        let ty = self.kernel.type_of(value);
        ty.is_integer() && (!ty.is_signed() || self.ones(value) <= ty.mask() / 2)
    }

    #[track_caller]
    fn with_constant(&mut self, ty: Type, op: Binary, x: ValueId, c: u64) -> ValueId {
        let c = self.constant(ty, c);
        self.fold(ty, Expr::Binary(op, x, c))
    }

    /// Simplifies an operation on integers or `bool`s, of which at most one is a constant.
    #[track_caller]
    fn integer(&mut self, ty: Type, op: Binary, a: ValueId, b: ValueId) -> Option<ValueId> {
        use Binary::{Add, And, Max, Min, Multiply, Or, Subtract, Xor};
        if let Some(c) = self.kernel.constant(b) {
            return self.integer_by_constant(ty, op, a, c);
        }
        if self.kernel.constant(a).is_some() && matches!(op, Add | Multiply | Min | Max | And | Or | Xor) {
            return Some(self.fold(ty, Expr::Binary(op, b, a)));
        }
        let ((x, mut c), (y, mut d)) = (self.split(a), self.split(b));
        if op == Xor {
            // Only the part of a constant that lies above all of the other side's bits is left alone by it.
            let (low_c, low_d) = (c & up_to(self.ones(b)), d & up_to(self.ones(a)));
            (c, d) = if low_c == c { (0, d - low_d) } else { (c - low_c, 0) };
        }
        let outer = match op {
            Subtract | Xor if a == b => return Some(self.constant(ty, 0)),
            Add | Xor if (c, d) != (0, 0) => c.wrapping_add(d),
            Subtract if (c, d) != (0, 0) => c.wrapping_sub(d),
            _ => return None,
        };
        let (x, y) = match op {
            Xor => (self.with_constant(ty, Subtract, a, c), self.with_constant(ty, Subtract, b, d)),
            _ => (x, y),
        };
        let inner = self.fold(ty, Expr::Binary(op, x, y));
        Some(self.with_constant(ty, Add, inner, outer))
    }

    #[track_caller]
    fn integer_by_constant(&mut self, ty: Type, op: Binary, a: ValueId, c: u64) -> Option<ValueId> {
        use Binary::*;
        let non_negative = self.is_non_negative(a) && (!ty.is_signed() || c <= ty.mask() / 2);
        Some(match op {
            Add | Subtract | Or | Xor | ShiftLeft | ShiftRight if c == 0 => a,
            Multiply | Divide if c == 1 => a,
            And if self.ones(a) & !c == 0 => a,
            Min if non_negative && self.ones(a) <= c => a,
            Or if c == ty.mask() => self.constant(ty, c),
            Subtract => self.with_constant(ty, Add, a, c.wrapping_neg()),
            Add => {
                let (x, d) = self.by_constant(Add, a)?;
                self.with_constant(ty, Add, x, c.wrapping_add(d))
            }
            ShiftLeft if c < 64 => self.with_constant(ty, Multiply, a, 1 << c),
            Multiply => {
                if let Some((x, d)) = self.by_constant(Multiply, a) {
                    return Some(self.with_constant(ty, Multiply, x, c.wrapping_mul(d)));
                }
                let (x, d) = self.by_constant(Add, a)?;
                let scaled = self.with_constant(ty, Multiply, x, c);
                self.with_constant(ty, Add, scaled, c.wrapping_mul(d))
            }
            Divide | Remainder if non_negative && c != 0 => self.divide(ty, op, a, c),
            _ => return None,
        })
    }

    /// The quotient or remainder of `a`, which is not negative, by `divisor`. ptxas would divide even by two.
    #[track_caller]
    fn divide(&mut self, ty: Type, op: Binary, a: ValueId, divisor: u64) -> ValueId {
        let quotient = op == Binary::Divide;
        let part = |c: u64| if quotient { c / divisor } else { c % divisor };
        if self.ones(a) < divisor {
            return if quotient { self.constant(ty, 0) } else { a };
        }
        if let Some((x, c)) = self.split_exactly(a) {
            let most_left =
                if divisor.is_power_of_two() { self.ones(x) & (divisor - 1) } else { divisor - 1 };
            if most_left + c % divisor < divisor {
                let x = self.with_constant(ty, op, x, divisor);
                return self.with_constant(ty, Binary::Add, x, part(c));
            }
        }
        if let Some((x, c)) = self.by_constant(Binary::Multiply, a)
            && c % divisor == 0
            && self.ones(x).saturating_mul(c) <= ty.mask() / 2
        {
            return self.with_constant(ty, Binary::Multiply, x, part(c));
        }
        let (op, operand) = match (divisor.is_power_of_two(), quotient) {
            (true, true) => (Binary::ShiftRight, self.constant(Type::U32, divisor.ilog2().into())),
            (true, false) => (Binary::And, self.constant(ty, divisor - 1)),
            (false, _) => (op, self.constant(ty, divisor)),
        };
        self.compute(ty, Expr::Binary(op, a, operand))
    }

    fn possible_ones(&self, ty: Type, expr: Expr) -> u64 {
        let below = |count: u32| up_to(u64::from(count).saturating_sub(1));
        let (op, a, b) = match expr {
            _ if ty.is_float() => return u64::MAX,
            Expr::Special(Special::Thread) => return below(self.kernel.threads),
            Expr::Special(Special::Warp) => return below(self.kernel.threads / self.kernel.warp_size),
            Expr::Select(_, a, b) => return self.ones(a) | self.ones(b),
            Expr::Convert(a) if self.is_non_negative(a) => return self.ones(a),
            Expr::Binary(op, a, b) => (op, a, b),
            _ => return u64::MAX,
        };
        let (x, y, non_negative) =
            (self.ones(a), self.ones(b), self.is_non_negative(a) && self.is_non_negative(b));
        let multiple_of = |zeros: u32| u64::MAX.checked_shl(zeros).unwrap_or(0);
        match (op, self.kernel.constant(b)) {
            (Binary::And, _) => x & y,
            (Binary::Or | Binary::Xor, _) => x | y,
            (Binary::Add, _) if x & y == 0 => x | y,
            // Nothing is carried below the lowest bit that both may have.
            (Binary::Add, _) => up_to(x.saturating_add(y)) & (x | y | multiple_of((x & y).trailing_zeros())),
            (Binary::Multiply, Some(c)) if c.is_power_of_two() => x << c.ilog2(),
            (Binary::Multiply, _) => {
                up_to(x.saturating_mul(y)) & multiple_of(x.trailing_zeros() + y.trailing_zeros())
            }
            (Binary::ShiftRight, Some(c)) if non_negative => x >> (c % 64),
            (Binary::Divide, Some(c @ 1..)) if non_negative => up_to(x / c),
            (Binary::Remainder, Some(c @ 1..)) if non_negative => up_to(c - 1),
            (Binary::Min, _) if non_negative => up_to(x.min(y)),
            _ => u64::MAX,
        }
    }
}

/// The bits that numbers up to `most` may set.
fn up_to(most: u64) -> u64 {
    u64::MAX.checked_shr(most.leading_zeros()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use warploom_core::random::Random;

    use crate::ir::{Binary, Expr, Special, ValueId, eval};
    use crate::{Builder, SharedLayout, Swizzle, Target, Type, Value};

    fn builder() -> Builder {
        Builder::new("test", &Target::named("sm_80").unwrap(), 128)
    }

    fn run(k: &Builder, value: ValueId, thread: u64) -> u64 {
        let (info, facts) = {
            let state = k.state.borrow();
            (state.kernel.values[value.index()], state.facts[value.index()])
        };
        let operand = |id| (Value { builder: k, id }.ty(), run(k, id, thread));
        let bits = match facts.definition {
            None => info.constant.unwrap(),
            Some(Expr::Special(Special::Thread)) => thread,
            Some(expr) => eval::evaluate(&expr, info.ty, operand).unwrap(),
        };
        assert_eq!(bits & !facts.ones, 0, "a bit that was proved clear is set");
        bits
    }

    #[test]
    fn folding_keeps_the_value_of_random_index_expressions() {
        use Binary::*;
        let ops = [Add, Add, Add, Subtract, Multiply, Divide, Remainder, Min, Max, And, Or, Xor, Xor];
        let numbers = [0, 1, 2, 3, 4, 7, 8, 12, 16, 32, 48, 64, 96, 128, 1024, 1 << 31, u64::MAX - 15];
        let mut random = Random::new(1);
        let mut pick = |count: usize| random.below(count as u64) as usize;
        for round in 0..3000 {
            let (k, ty, thread) = (builder(), [Type::U32, Type::I32, Type::I64][round % 3], pick(128) as u64);
            let mut pool = vec![(k.thread().to(ty), thread)];
            for _ in 0..8 {
                let (op, number) = (ops[pick(ops.len())], numbers[pick(numbers.len())] & ty.mask());
                let (a, x) = pool[pool.len() - 1 - pick(pool.len().min(2))];
                let (b, y) = if pick(3) == 0 { pool[pick(pool.len())] } else { (k.bits(ty, number), number) };
                if y != 0 || !matches!(op, Divide | Remainder) {
                    pool.push((k.pure(ty, Expr::Binary(op, a.id, b.id)), eval::binary(op, ty, x, y)));
                }
            }
            for (value, want) in pool {
                assert_eq!(run(&k, value.id, thread), want, "round {round}");
                assert_eq!(run(&k, value.to(Type::I64).id, thread), eval::convert(ty, Type::I64, want));
            }
        }
    }

    #[test]
    fn swizzled_addresses_that_differ_by_whole_periods_share_their_base() {
        let (k, layout) = (builder(), SharedLayout::swizzled(64, 256, Swizzle::Bytes128));
        let split = |row: u32, byte: u32| {
            let offset = layout.offset(k.lane() % 16 + row, k.lane() / 16 * 16 + byte);
            k.state.borrow().split(offset.id)
        };
        assert_eq!(split(16, 32 + 128), (split(0, 32).0, 16 * 128 + 64 * 128));
    }
}
