//! Each pure operation against the builder's own folding of it, on every pair of awkward operands.

use warploom_kernel::{Capability, Value};

use super::*;

type Formula = for<'k> fn(Value<'k>, Value<'k>) -> Value<'k>;

const INTEGERS: [i64; 16] = [
    0,
    1,
    -1,
    2,
    -7,
    31,
    32,
    100,
    0x7F80_FF01,
    (1 << 24) + 1,
    1 << 31,
    (1 << 31) - 1,
    1 << 32,
    -(3 << 40) - 1,
    i64::MIN,
    i64::MAX,
];
const FLOATS: [f64; 16] = [
    0.0,
    0.5,
    1.5,
    -2.5,
    0.1,
    -7.3,
    2049.0,
    2051.0,
    65520.0,
    1e-6,
    2147483648.0,
    -3e9,
    5e9,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

fn word(value: Value<'_>) -> Value<'_> {
    value.to_words()[0]
}

const ON_NUMBERS: &[(&str, Formula)] = &[
    ("add", |a, b| a + b),
    ("subtract", |a, b| a - b),
    ("multiply, then add", |a, b| a * b + a),
    ("negate", |a, _| -a),
    ("min", |a, b| a.min(b)),
    ("max", |a, b| a.max(b)),
    ("equal", |a, b| a.eq(b).select(a, b + b)),
    ("not equal", |a, b| a.ne(b).to(Type::U32)),
    ("order", |a, b| ((a.lt(b) ^ a.le(b)) | (!a.gt(b) & b.lt(0))).to(Type::U32)),
    ("to i32", |a, _| a.to(Type::I32)),
    ("to u32", |a, _| a.to(Type::U32)),
    ("to f32", |a, _| a.to(Type::F32)),
    ("through f16", |a, b| a.builder().unpack(DType::F16, &a.builder().pack(DType::F16, &[a, b]), 2)[1]),
    ("through e4m3", |a, _| a.builder().unpack(DType::E4M3, &a.builder().pack(DType::E4M3, &[a]), 1)[0]),
];

const ON_INTEGERS: &[(&str, Formula)] = &[
    ("divide", |a, b| b.ne(0).select(a / b, 0)),
    ("remainder", |a, b| b.ne(0).select(a % b, 0)),
    ("bits", |a, b| (a & b) + (a | !b) * (a ^ b)),
    ("shift left", |a, b| a << (word(b) % a.ty().bits())),
    ("shift right", |a, b| a >> (word(b) % a.ty().bits())),
    ("funnel shift", |a, b| word(a).funnel_shift(!word(a), word(b))),
    ("to i64", |a, _| a.to(Type::I64)),
    ("signed dot", |a, b| a.to(Type::I32).add_dot4(word(a), word(b))),
    ("unsigned dot", |a, b| word(a).add_dot4(word(a), word(b))),
];

/// These may err in their last places.
const ROUGH_ON_FLOATS: &[(&str, Formula)] = &[
    ("divide", |a, b| a / b),
    ("reciprocal", |a, _| a.recip()),
    ("fused", |a, b| a.mul_add(b, a)),
    ("root", |a, _| a.abs().sqrt()),
    ("exp", |a, _| a.exp()),
    ("ln", |a, _| a.abs().ln()),
];

fn agree(ty: Type, got: u64, want: u64, tolerance: f64) -> bool {
    let number =
        |bits| if ty == Type::F32 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) };
    let (x, y) = (number(got), number(want));
    got == want || ty.is_float() && (x.is_nan() && y.is_nan() || (x - y).abs() < tolerance * y.abs().max(1.0))
}

fn check(ty: Type, formulas: &[(&str, Formula)], tolerance: f64) {
    let device = &DEVICES[0];
    let (host, k) =
        (Builder::new("host", &device.target, 128), Builder::new("formulas", &device.target, 128));
    let operands: Vec<_> = match ty.is_float() {
        true => FLOATS.map(|number| host.constant(Type::F64, number).to(ty)).into(),
        false => INTEGERS.map(|number| host.constant(Type::I64, number).to(ty)).into(),
    };
    let (pair, count) = (k.block() * 128 + k.thread(), operands.len() as u32);
    let [a, b] = [pair / count, pair % count].map(|index| {
        let words = k.load_words(Space::ReadOnly, k.pointer(Bound(0)) + (index * 8).to(Type::I64), 8, true);
        if ty.bits() == 64 { words[0].join(words[1], ty) } else { words[0].bitcast(ty) }
    });
    let row = k.pointer(Bound(1)) + (pair * (8 * formulas.len() as u32)).to(Type::I64);
    for (index, (_, formula)) in (0..).zip(formulas) {
        let mut words = formula(a, b).to_words();
        words.resize(2, k.constant(Type::U32, 0));
        k.store_words(Space::Global, row + 8 * index, 8, &words, true);
    }

    let bits = |value: Value<'_>| value.as_constant().unwrap();
    let input: Vec<_> = operands.iter().flat_map(|&operand| bits(operand).to_le_bytes()).collect();
    let launch = k.finish(count * count / 128).unwrap();
    let output = run(device, vec![launch], &input, 8 * formulas.len() * operands.len().pow(2));
    let mut results = output.as_chunks().0.iter().map(|&result| u64::from_le_bytes(result));
    let mut wrong = std::collections::BTreeMap::new();
    for (&a, &b) in operands.iter().flat_map(|a| operands.iter().map(move |b| (a, b))) {
        for ((name, formula), got) in formulas.iter().zip(&mut results) {
            let want = formula(a, b);
            let (a, b, result_type, want) = (bits(a), bits(b), want.ty(), bits(want));
            if !agree(result_type, got, want, tolerance) {
                wrong.insert(name, format!("{ty} {a:#x}, {b:#x} gave {got:#x}, not {want:#x}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn integer_operations_are_exact() {
    for ty in [Type::I32, Type::U32, Type::I64, Type::U64] {
        check(ty, &[ON_NUMBERS, ON_INTEGERS].concat(), 0.0);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn floats_round_to_nearest_even_uncontracted_and_keep_nan_and_infinity() {
    let doubles = DEVICES[0].target.has(Capability::F64).then_some((Type::F64, 1e-13));
    for (ty, tolerance) in [(Type::F32, 1e-6)].into_iter().chain(doubles) {
        check(ty, ON_NUMBERS, 0.0);
        check(ty, ROUGH_ON_FLOATS, tolerance);
    }
}
