//! Integer arithmetic on indices, in forms that let a thread's cells share it.
//!
//! The builder keeps an integer as `x + c`, and a thread's cells differ only in `c`. Where the low bits of `c` cannot
//! carry into the rest, they are kept out of a division or a comparison. Then that is done once for many cells, and
//! `column % 128` still shows neighbouring cells to be neighbours, which makes their loads and stores vectors.

use warploom_kernel::{Type, Value};

/// `index` as a value and a constant below some power of two that divides `unit`, such that both `index` and that value
/// lie between the same two multiples of `unit`.
fn without_low_bits(index: Value<'_>, unit: u64) -> (Value<'_>, u64) {
    let (base, constant) = index.split_constant();
    let mut masks = (1..=unit.trailing_zeros().min(30)).rev().map(|bits| (1_u64 << bits) - 1);
    let low = masks
        .find(|mask| (base.possible_bits() & mask) + (constant & mask) <= *mask)
        .map_or(0, |mask| constant & mask);
    (index - low, low)
}

/// `index` in 32 bits, if it is known to fit them. GPUs convert those to floats many times as fast.
pub(super) fn narrowed(index: Value<'_>) -> Value<'_> {
    if index.possible_bits() <= u32::MAX.into() { index.to(Type::U32) } else { index }
}

/// `x < y`.
pub(super) fn less<'k>(x: Value<'k>, y: Value<'k>) -> Value<'k> {
    y.as_constant().filter(|_| !x.ty().is_float()).map_or(x, |limit| without_low_bits(x, limit).0).lt(y)
}

/// `x <= y`.
pub(super) fn less_or_equal<'k>(x: Value<'k>, y: Value<'k>) -> Value<'k> {
    x.le(x.as_constant().filter(|_| !x.ty().is_float()).map_or(y, |limit| without_low_bits(y, limit).0))
}

/// The quotient of the integers `x` and `y` rounded down, and the remainder, or zeros for a divisor of zero.
pub(super) fn floor_divide<'k>(x: Value<'k>, y: Value<'k>) -> (Value<'k>, Value<'k>) {
    let ty = x.ty();
    let Some(divisor) = y.as_constant().filter(|divisor| (1..1 << (ty.bits() - 1)).contains(divisor)) else {
        return divide_any(x, y);
    };
    let (x, low) = without_low_bits(x, divisor);
    let (quotient, rest) = if divisor.is_power_of_two() {
        (x >> divisor.ilog2(), x & (divisor - 1))
    } else if x.possible_bits().max(divisor) <= u32::MAX.into() && ty.bits() == 64 {
        // Stating the bits that the remainder has kept lets later steps know them.
        let (narrow, kept) = (x.to(Type::U32), (1 << divisor.trailing_zeros()) - 1);
        ((narrow / divisor).to(ty), ((narrow % divisor) & ((x.possible_bits() | !kept) as u32)).to(ty))
    } else {
        divide_any(x, y)
    };
    (quotient, rest + low)
}

/// The quotient of any integers `x` and `y` rounded down, and the remainder, or zeros for a divisor of zero.
fn divide_any<'k>(x: Value<'k>, y: Value<'k>) -> (Value<'k>, Value<'k>) {
    // Targets leave a division by zero undefined, and that of the least number by -1.
    let divides = y.ne(0);
    if !x.ty().is_signed() {
        let safe = divides.select(y, 1);
        return (divides.select(x / safe, 0), x % safe);
    }
    let truncated = (divides & y.ne(-1)).select(x / (divides & y.ne(-1)).select(y, 1), x * y);
    let rest = divides.select(x - truncated * y, 0);
    let rounded_up = rest.ne(0) & (rest ^ y).lt(0);
    (rounded_up.select(truncated - 1, truncated), rounded_up.select(rest + y, rest))
}

/// Whether the `indices` of `cells` are known to rise by `step` from each to the next.
pub(super) fn rise_by(step: u64, indices: &[Value<'_>], cells: &[usize]) -> bool {
    cells.windows(2).all(|pair| (indices[pair[1]] - indices[pair[0]]).as_constant() == Some(step))
}

/// Whether `index` is from 0 to below `size`. As an unsigned number, a negative one is past the end too.
pub(super) fn is_within<'k>(index: Value<'k>, size: Value<'k>) -> Value<'k> {
    let ty = if narrowed(index).ty().bits() == 32 && size.ty().bits() == 32 { Type::U32 } else { Type::U64 };
    index.to(ty).lt(size.to(ty))
}
