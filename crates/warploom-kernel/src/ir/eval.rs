//! What pure operations compute, on bits extended by zeros. Folding and the simulator share it.

use half::{bf16, f16};
use warploom_core::{DType, Scalar, element};

use super::{Binary, Comparison, Expr, Type, Unary, ValueId};

/// The result, of type `ty`, given each operand's type and bits. `None` if it depends on where the thread runs.
pub(crate) fn evaluate(expr: &Expr, ty: Type, operand: impl Fn(ValueId) -> (Type, u64)) -> Option<u64> {
    let bits = |value| operand(value).1;
    Some(match *expr {
        Expr::Parameter(_) | Expr::Special(_) | Expr::InBlock(..) => return None,
        Expr::Unary(op, a) => unary(op, ty, bits(a)),
        Expr::Binary(op, a, b) => binary(op, ty, bits(a), bits(b)),
        Expr::Compare(how, a, b) => compare(how, operand(a).0, bits(a), bits(b)).into(),
        Expr::Select(condition, a, b) => bits(if bits(condition) != 0 { a } else { b }),
        Expr::Fma(a, b, c) => fma(ty, bits(a), bits(b), bits(c)),
        Expr::PairFma(dtype, a, b, c) => pair_fma(dtype, [a, b, c].map(bits)),
        Expr::Dot4(a, b, c) => dot4(ty, bits(a), bits(b), bits(c)),
        Expr::Convert(a) => convert(operand(a).0, ty, bits(a)),
        Expr::Bitcast(a) => bits(a),
        Expr::Join(low, high) => bits(low) | bits(high) << 32,
        Expr::Split(a, word) => (bits(a) >> (32 * word)) & Type::U32.mask(),
        Expr::Narrow(dtype, low, high) => {
            narrow(dtype, bits(low)) | narrow(dtype, bits(high)) << (8 * dtype.bytes())
        }
        Expr::Permute(low, high, picks) => permute(bits(low) | bits(high) << 32, bits(picks)),
        Expr::Widen(word, half) => from_float(ty, f16::from_bits((bits(word) >> (16 * half)) as u16).into()),
        Expr::WidenE4m3(word, half) => widen_e4m3(bits(word) >> (16 * half)),
        Expr::FunnelShift(low, high, shift) => {
            ((bits(low) | bits(high) << 32) >> (bits(shift) % 32)) & Type::U32.mask()
        }
    })
}

/// The number that an integer's bits stand for.
#[inline]
pub(crate) fn to_integer(ty: Type, bits: u64) -> i128 {
    match ty {
        Type::I32 => (bits as i32).into(),
        Type::I64 => (bits as i64).into(),
        _ => bits.into(),
    }
}

/// The number that a float's bits stand for.
#[inline]
pub(crate) fn to_float(ty: Type, bits: u64) -> f64 {
    if ty == Type::F32 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) }
}

/// The bits of the nearest float. An f32 sum, product, quotient or root taken in f64 first rounds the same.
#[inline]
pub(crate) fn from_float(ty: Type, value: f64) -> u64 {
    if ty == Type::F32 { (value as f32).to_bits().into() } else { value.to_bits() }
}

/// In f64 the product is exact, and so is the sum unless its terms lie over 30 binades apart.
fn pair_fma(dtype: DType, words: [u64; 3]) -> u64 {
    let half = |shift: u32| {
        let [a, b, c] = words.map(|word| element::read_f64(dtype, &((word >> shift) as u16).to_le_bytes()));
        let mut bytes = [0; 2];
        element::write(dtype, Scalar::Float(a * b + c), &mut bytes);
        u64::from(u16::from_le_bytes(bytes)) << shift
    };
    half(0) | half(16)
}

fn unary(op: Unary, ty: Type, a: u64) -> u64 {
    let function: fn(f64) -> f64 = match op {
        Unary::Not => return !a & ty.mask(),
        Unary::Negate if ty.is_integer() => return a.wrapping_neg() & ty.mask(),
        Unary::Negate => |x| -x,
        Unary::Abs => f64::abs,
        Unary::Sqrt => f64::sqrt,
        Unary::Exp2 => f64::exp2,
        Unary::Log2 => f64::log2,
        Unary::Reciprocal => f64::recip,
        Unary::FastTanh => f64::tanh,
    };
    from_float(ty, function(to_float(ty, a)))
}

#[inline]
pub(crate) fn binary(op: Binary, ty: Type, a: u64, b: u64) -> u64 {
    let float = |function: fn(f64, f64) -> f64| from_float(ty, function(to_float(ty, a), to_float(ty, b)));
    let (x, y) = (to_integer(ty, a), to_integer(ty, b));
    let result = match op {
        Binary::Add if ty.is_float() => float(|x, y| x + y),
        Binary::Subtract if ty.is_float() => float(|x, y| x - y),
        Binary::Multiply if ty.is_float() => float(|x, y| x * y),
        Binary::Divide if ty.is_float() => float(|x, y| x / y),
        Binary::Min if ty.is_float() => float(f64::min),
        Binary::Max if ty.is_float() => float(f64::max),
        Binary::MinOrNan => float(|x, y| if x.is_nan() || y.is_nan() { f64::NAN } else { x.min(y) }),
        Binary::MaxOrNan => float(|x, y| if x.is_nan() || y.is_nan() { f64::NAN } else { x.max(y) }),
        Binary::Add => a.wrapping_add(b),
        Binary::Subtract => a.wrapping_sub(b),
        Binary::Multiply => a.wrapping_mul(b),
        Binary::Divide => x.checked_div(y).unwrap_or(-1) as u64,
        Binary::Remainder => x.checked_rem(y).unwrap_or(-1) as u64,
        Binary::Min => x.min(y) as u64,
        Binary::Max => x.max(y) as u64,
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::ShiftLeft => a << (b % 64),
        Binary::ShiftRight => (x >> (b % 64)) as u64,
    };
    result & ty.mask()
}

#[inline]
fn compare(how: Comparison, ty: Type, a: u64, b: u64) -> bool {
    let order = if ty.is_float() {
        to_float(ty, a).partial_cmp(&to_float(ty, b))
    } else {
        Some(to_integer(ty, a).cmp(&to_integer(ty, b)))
    };
    match how {
        Comparison::Equal => order.is_some_and(|order| order.is_eq()),
        Comparison::NotEqual => order.is_none_or(|order| order.is_ne()),
        Comparison::Less => order.is_some_and(|order| order.is_lt()),
        Comparison::LessOrEqual => order.is_some_and(|order| order.is_le()),
    }
}

#[inline]
fn fma(ty: Type, a: u64, b: u64, c: u64) -> u64 {
    if ty == Type::F32 {
        let [a, b, c] = [a, b, c].map(|bits| f32::from_bits(bits as u32));
        a.mul_add(b, c).to_bits().into()
    } else {
        f64::from_bits(a).mul_add(f64::from_bits(b), f64::from_bits(c)).to_bits()
    }
}

#[inline]
fn dot4(ty: Type, a: u64, b: u64, c: u64) -> u64 {
    let byte = |word: u64, index: u32| {
        let byte = (word >> (8 * index)) as u8;
        if ty.is_signed() { i64::from(byte as i8) } else { i64::from(byte) }
    };
    c.wrapping_add_signed((0..4).map(|index| byte(a, index) * byte(b, index)).sum()) & ty.mask()
}

#[inline]
pub(crate) fn convert(from: Type, to: Type, bits: u64) -> u64 {
    match (from.is_float(), to) {
        (true, Type::F32 | Type::F64) => from_float(to, to_float(from, bits)),
        (true, Type::I32) => (to_float(from, bits).round_ties_even() as i32 as u32).into(),
        (true, _) => (to_float(from, bits).round_ties_even() as u32).into(),
        (false, Type::F32) => (to_integer(from, bits) as f32).to_bits().into(),
        (false, Type::F64) => (to_integer(from, bits) as f64).to_bits(),
        (false, _) => to_integer(from, bits) as u64 & to.mask(),
    }
}

#[inline]
fn widen_e4m3(bytes: u64) -> u64 {
    let widen = |byte: u64| u64::from(f16::from_f64(element::read_f64(DType::E4M3, &[byte as u8])).to_bits());
    widen(bytes) | widen(bytes >> 8) << 16
}

fn narrow(dtype: DType, bits: u64) -> u64 {
    let value = f32::from_bits(bits as u32);
    match dtype {
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::BF16 => bf16::from_f32(value).to_bits().into(),
        _ => {
            let mut byte = [0];
            element::write_f64(dtype, value.into(), &mut byte);
            byte[0].into()
        }
    }
}

#[inline]
fn permute(bytes: u64, picks: u64) -> u64 {
    let picked = [0, 4, 8, 12].map(|shift| {
        let byte = bytes.to_le_bytes()[(picks >> shift & 7) as usize];
        if picks >> shift & 8 == 0 { byte } else { (byte.cast_signed() >> 7).cast_unsigned() }
    });
    u32::from_le_bytes(picked).into()
}
