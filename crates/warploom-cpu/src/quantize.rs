//! Rounds activations to codes, on every thread.

use std::sync::{Mutex, OnceLock, PoisonError};

use warploom_core::{DType, Result, Scalar, element, memory};

use crate::copy;
use crate::simd::{InstructionSet, with_isa};
use crate::threads::Threads;
use crate::view::View;

/// Quantises the dense `[m, k]` matrix `x` to e4m3, e5m2 or i8, with an f32 scale for each `span` elements of a row.
/// `scales` is column-major, and `k` is not zero.
pub fn quantize_rows(
    (from, x): (DType, &[u8]),
    [m, k]: [usize; 2],
    span: usize,
    (to, codes): (DType, &mut [u8]),
    scales: &mut [u8],
) -> Result<()> {
    let (limit, spans) = (element::round(to, Scalar::Float(f64::MAX)).to_f64() as f32, k.div_ceil(span));
    let mut by_rows = zeros::<f32>(m * spans)?;
    let rows = codes.chunks_exact_mut(k).zip(by_rows.chunks_exact_mut(spans));
    in_parallel(
        rows.zip(x.chunks_exact(k * from.bytes() as usize)),
        64,
        m * k,
        |_, ((codes, scales), source)| {
            let (mut values, source) = (zeros::<f32>(k)?, View::of_rows(from, source, [1, k], k));
            with_isa!(InstructionSet::best(), |isa| copy::load(isa, source, &mut values, k));
            for ((values, codes), scale) in values.chunks(span).zip(codes.chunks_mut(span)).zip(scales) {
                *scale = scale_of_span(values, limit);
                for (value, code) in values.iter().zip(codes.chunks_exact_mut(1)) {
                    element::write_f64(to, (value / *scale).into(), code);
                }
            }
            Ok(())
        },
    )?;
    for (place, target) in scales.as_chunks_mut().0.iter_mut().enumerate() {
        *target = by_rows[place % m * spans + place / m].to_ne_bytes();
    }
    Ok(())
}

/// The largest magnitude of `values` over `limit`: NaN if one is, 1 if all are zero, and rounded up if it is subnormal.
fn scale_of_span(values: &[f32], limit: f32) -> f32 {
    let peak = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    match peak / limit {
        _ if peak == 0.0 => 1.0,
        scale if scale < f32::MIN_POSITIVE && scale * limit < peak => scale.next_up(),
        scale => scale,
    }
}

pub(crate) fn zeros<T: Default>(count: usize) -> Result<Vec<T>> {
    memory::from_fn(count, |_| T::default())
}

/// Visits `items` with their indices, on as many threads as their `elements` pay for. A thread takes `at_once`
/// neighbours, and stops at its first failure.
pub(crate) fn in_parallel<T: Send>(
    items: impl Iterator<Item = T> + Send,
    at_once: usize,
    elements: usize,
    visit: impl Fn(usize, T) -> Result<()> + Sync,
) -> Result<()> {
    const THREAD_WORK: usize = 1 << 18;
    let useful = elements / THREAD_WORK;
    let threads = if useful > 1 { Threads::current() } else { Threads::None };
    let (items, failure) = (Mutex::new(items.enumerate()), OnceLock::new());
    let take =
        || items.lock().unwrap_or_else(PoisonError::into_inner).by_ref().take(at_once).collect::<Vec<_>>();
    threads.run(useful.clamp(1, threads.count()), &|| {
        let shares = std::iter::repeat_with(take).take_while(|share| !share.is_empty());
        if let Err(error) = shares.flatten().try_for_each(|(index, item)| visit(index, item)) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
