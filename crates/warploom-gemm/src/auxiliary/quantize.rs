//! The kernel that quantises activations, with one scale for each *span* of a row.
//!
//! Some threads share each span. They read it for its largest magnitude, and again, from L2, to write the codes.

use warploom_core::{DType, Matrix, Result, Scalar, element, ensure};
use warploom_kernel::{Builder, Digit, Layout, Program, Space, Target, Type, Value};

use super::elementwise::block_threads;
use crate::problem::{BLOCK, SIZE_LIMIT, Tensor};
use crate::schedule::{Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Cells, Element, View};

/// The elements that a thread takes at once, and the threads that compare their findings at once.
const VECTOR: u32 = 8;
const FAN: u32 = BLOCK / VECTOR;

/// The program that quantises an `[m, k]` matrix to e4m3, e5m2 or i8, in spans of 128 or, if `span >= k`, of a row.
///
/// It binds the input, the codes, which are dense and row-major, and the f32 scales, `[m, ⌈k / span⌉]`, which are
/// dense and column-major. A scale is the span's largest magnitude over the type's largest number, rounded up if it
/// is subnormal, or 1 for a span of zeros. A code is the element over its scale, rounded to nearest.
pub fn quantize_rows(
    input: &Matrix,
    [m, k]: [u64; 2],
    to: DType,
    span: u64,
    target: &Target,
) -> Result<Program> {
    let largest = element::round(to, Scalar::Float(f64::MAX)).to_f64();
    ensure!(
        span == BLOCK.into() || span >= k,
        Invalid,
        "a scale covers {BLOCK} elements or a row, not {span}"
    );
    let spans = k.div_ceil(span.max(1));
    require!(m.saturating_mul(spans).max(k) < SIZE_LIMIT, "{m}x{k} is too large to quantise on a GPU");
    if m == 0 || k == 0 {
        return Ok(Program::default());
    }
    let (threads, length) = (1 << block_threads(target).ilog2(), span.min(k) as u32);
    let sharers = if length <= 8 * BLOCK { FAN } else { threads };
    let tensors = [
        Tensor::bound("x", 0, input, [m, k]),
        Tensor::bound("codes", 1, &Matrix::dense(to, &[], [m, k]), [m, k]),
        Tensor::bound("scales", 2, &Matrix::dense(DType::F32, &[], [spans, m]).transposed(), [m, spans]),
    ];

    let k = Builder::new("quantize", target, threads);
    let [input, codes, scales] = tensors.each_ref().map(|tensor| View::new(&k, tensor));
    let (row, place) = Divisor::new(&k, "spans", spans as u32)
        .divide(k.block() * (threads / sharers) + k.thread() / sharers);
    let (sharer, length_here, zero) =
        (k.thread() % sharers, k.argument(length).named("span_length"), k.constant(Type::U32, 0));
    let cells = Cells::new(&Layout::new([], [Digit::columns(VECTOR, 1)]), zero, [zero; 2]);
    let read = |column| {
        let at = [row, place * length_here + column];
        (at, input.read(input.window(&[], at), &cells).into_iter().map(|x| x.to(Type::F32)))
    };
    let_next_kernel_start(&k);
    await_previous_kernel(&k);
    // Magnitudes order as their bits do, with NaN above infinity, where a float's maximum would drop it.
    let peak = k.variable(Type::U32, 0);
    k.for_step(sharer * VECTOR, length_here, sharers * VECTOR, |column| {
        peak.set(read(column).1.fold(peak.get(), |peak, x| peak.max(x.bitcast(Type::U32) << 1)));
    });
    let peak = (largest_of(peak.get(), sharers, threads) >> 1).bitcast(Type::F32);
    let scale = peak / largest;
    let clips = scale.lt(f64::from(f32::MIN_POSITIVE)) & (scale * largest).lt(peak);
    let scale = (scale.bitcast(Type::U32) + clips.to(Type::U32)).bitcast(Type::F32);
    let scale = scale.ne(0).select(scale, 1);
    let at = scales.window(&[], [row, place]);
    k.store(Space::Global, DType::F32, at.address([0, 0]), scale, at.contains([0, 0]) & sharer.eq(0));
    k.for_step(sharer * VECTOR, length_here, sharers * VECTOR, |column| {
        let (at, numbers) = read(column);
        let words = k.pack(to, &numbers.map(|x| x / scale).collect::<Vec<_>>());
        codes.store(codes.window(&[], at), &cells, &Element::split(to, &words, VECTOR as usize));
    });
    Ok(Program {
        launches: vec![k.finish(((m * spans) as u32).div_ceil(threads / sharers))?],
        scratch_bytes: 0,
    })
}

/// The largest `own` among each run of `sharers` of the block's `threads`, which may be more than a warp.
fn largest_of(mut own: Value<'_>, sharers: u32, threads: u32) -> Value<'_> {
    let k = own.builder();
    for apart in [1, FAN].into_iter().filter(|&apart| apart < sharers) {
        let (all, count) = (k.shared("peaks", 4 * threads, 16), (sharers / apart).min(FAN));
        k.store(Space::Shared, DType::U32, all + k.thread() * 4, own, true);
        k.barrier();
        let first = all + k.thread() / (apart * count) * (4 * apart * count);
        let peaks =
            (0..count).map(|other| k.load(Space::Shared, DType::U32, first + 4 * apart * other, true));
        own = peaks.fold(own, Value::max);
    }
    own
}
