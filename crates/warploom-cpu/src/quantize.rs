//! Rounds weights and activations to codes, and packs rows of codes, on every thread.

use std::sync::{Mutex, OnceLock, PoisonError};

use warploom_core::element::{self, Limits};
use warploom_core::{Code, DType, Result, Scalar, memory};

use crate::copy;
use crate::decode::RUN;
use crate::simd::{InstructionSet, Processor, exact_i32, with_isa};
use crate::threads::Threads;
use crate::view::View;

/// Fills each of the packed `rows`, which hold zeros, with the `k` codes that `codes` gives for its index, one a byte.
pub fn pack<'a>(
    code: Code,
    k: usize,
    rows: impl ExactSizeIterator<Item = &'a mut [u8]> + Send,
    codes: &(dyn Fn(usize, &mut [u8]) + Sync),
) -> Result<()> {
    each_row(rows, k, |index, row| {
        let mut unpacked = zeros(k.next_multiple_of(RUN))?;
        codes(index, &mut unpacked[..k]);
        pack_row(code, &unpacked, row);
        Ok(())
    })
}

/// How weights are rounded to the nearest code, with no calibration.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    /// What they become.
    pub code: Code,
    /// How many share a scale.
    pub group: usize,
    /// Whether an integer code's range is fitted to both ends of a group's, instead of centred on zero.
    pub has_zeros: bool,
    /// The type to which scales are rounded.
    pub scale_type: DType,
}

/// One row of a weight, and where its results go.
#[derive(Debug)]
pub struct Row<'a> {
    /// The elements.
    pub source: &'a [u8],
    /// Holds zeros, and receives the codes.
    pub packed: &'a mut [u8],
    /// Receives each group's scale and zero point. The scale of a group that is not finite is NaN.
    pub groups: &'a mut [(f32, u8)],
}

impl Quantizer {
    /// Quantises `rows` of `k` elements of `dtype`, which are first rounded to f32.
    pub fn run<'a>(
        &self,
        dtype: DType,
        k: usize,
        rows: impl ExactSizeIterator<Item = Row<'a>> + Send,
    ) -> Result<()> {
        let limits = Limits::of(self.scale_type);
        each_row(rows, k, |_, Row { source, packed, groups }| {
            let (mut values, mut codes) = (zeros(k)?, zeros(k.next_multiple_of(RUN))?);
            with_isa!(InstructionSet::best(), |isa| {
                copy::load(isa, View::of_rows(dtype, source, [1, k], k), &mut values, k);
                isa.vectorize(
                    #[inline(always)]
                    || {
                        let pieces = values.chunks(self.group).zip(codes.chunks_mut(self.group));
                        for ((values, codes), group) in pieces.zip(groups) {
                            *group = self.fit(values, limits);
                            self.encode(values, *group, limits, codes);
                        }
                    },
                );
            });
            pack_row(self.code, &codes, packed);
            Ok(())
        })
    }

    /// The scale and the zero point for a group's `values`. `limits` are those of the scale's type.
    #[inline(always)]
    fn fit(&self, values: &[f32], limits: Limits) -> (f32, u8) {
        // Magnitudes order as their bits do, with NaN above infinity, and integer reductions vectorise.
        let (mut below, mut above) = (0, 0);
        for value in values {
            let bits = value.to_bits().cast_signed();
            (below, above) = (below.max(bits ^ i32::MIN), above.max(bits));
        }
        let [below, above, largest] =
            [below, above, below.max(above)].map(|bits| f64::from(f32::from_bits(bits as u32)));
        let steps = f64::from((1 << self.code.bits()) - 1);
        let exact = match self.code {
            _ if !largest.is_finite() => f64::NAN,
            Code::Int4 | Code::Int8 if self.has_zeros => (below + above) / steps,
            Code::Int4 | Code::Int8 => 2.0 * largest / steps,
            // As the MX specification has it: the power of two that puts the largest in the codes' last binade.
            Code::E2M1 => (largest.log2().floor() - 2.0).exp2(),
            Code::E4M3 => largest / 448.0,
        };
        let round = |number| element::round(self.scale_type, Scalar::Float(number)).to_f64();
        let mut scale = round(exact);
        if scale < exact.min(limits.smallest_normal) {
            // Rounding a subnormal scale down could clip most of the group, or all of it.
            scale += limits.smallest;
        } else if self.code == Code::E4M3 && scale * 448.0 > limits.largest {
            scale = round(scale * (1.0 - limits.epsilon()));
        }
        let fitted = || if scale > 0.0 { (below / scale).round_ties_even().min(steps) as u8 } else { 0 };
        (scale as f32, if self.has_zeros { fitted() } else { self.code.default_zero() })
    }

    /// Gives each of `values` the nearest code whose weight is within `limits`.
    #[inline(always)]
    fn encode(&self, values: &[f32], (scale, zero): (f32, u8), limits: Limits, codes: &mut [u8]) {
        let (scale, zero) = (if scale > 0.0 { scale } else { f32::INFINITY }, i32::from(zero));
        let pairs = codes.iter_mut().zip(values);
        match self.code {
            Code::Int4 | Code::Int8 => {
                let reach = (limits.largest / f64::from(scale)).min(255.0) as i32;
                let (first, last) = ((zero - reach).max(0), (zero + reach).min((1 << self.code.bits()) - 1));
                for (code, value) in pairs {
                    *code = (exact_i32((value / scale).round_ties_even()) + zero).clamp(first, last) as u8;
                }
            }
            Code::E2M1 => {
                for (code, value) in pairs {
                    // It counts the midpoints that lie below, and a tie goes to the even code.
                    let x = (value / scale).abs();
                    let passed = [x > 0.25, x >= 0.75, x > 1.25, x >= 1.75, x > 2.5, x >= 3.5, x > 5.0];
                    *code = passed.into_iter().map(u8::from).sum::<u8>() | u8::from(*value < 0.0) << 3;
                }
            }
            Code::E4M3 => {
                for (code, value) in pairs {
                    element::write_f64(DType::E4M3, (value / scale).into(), std::slice::from_mut(code));
                }
            }
        }
    }
}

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
    each_row(rows.zip(x.chunks_exact(k * from.bytes() as usize)), k, |_, ((codes, scales), source)| {
        let (mut values, source) = (zeros::<f32>(k)?, View::of_rows(from, source, [1, k], k));
        with_isa!(InstructionSet::best(), |isa| copy::load(isa, source, &mut values, k));
        for ((values, codes), scale) in values.chunks(span).zip(codes.chunks_mut(span)).zip(scales) {
            *scale = scale_of_span(values, limit);
            for (value, code) in values.iter().zip(codes.chunks_exact_mut(1)) {
                element::write_f64(to, (value / *scale).into(), code);
            }
        }
        Ok(())
    })?;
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

/// Adds whole runs of `codes`, one a byte, to a packed `row` of zeros.
fn pack_row(code: Code, codes: &[u8], row: &mut [u8]) {
    let places: [_; RUN] = std::array::from_fn(|k| code.place(k));
    for (codes, bytes) in codes.chunks_exact(RUN).zip(row.chunks_exact_mut(code.row_bytes(1) as usize)) {
        for (code, (byte, shift)) in codes.iter().zip(places) {
            bytes[byte] |= code << shift;
        }
    }
}

fn zeros<T: Default>(count: usize) -> Result<Vec<T>> {
    memory::from_fn(count, |_| T::default())
}

/// Visits `rows` of `k` elements with their indices, on as many threads as pay. A thread takes neighbours, which share
/// cache lines in a checkpoint that stores the weight transposed, and stops at its first failure.
fn each_row<T: Send>(
    rows: impl ExactSizeIterator<Item = T> + Send,
    k: usize,
    visit: impl Fn(usize, T) -> Result<()> + Sync,
) -> Result<()> {
    const SHARE: usize = 64;
    const THREAD_WORK: usize = 1 << 18;
    let useful = rows.len() * k / THREAD_WORK;
    let threads = if useful > 1 { Threads::current() } else { Threads::None };
    let (rows, failure) = (Mutex::new(rows.enumerate()), OnceLock::new());
    let take =
        || rows.lock().unwrap_or_else(PoisonError::into_inner).by_ref().take(SHARE).collect::<Vec<_>>();
    threads.run(useful.clamp(1, threads.count()), &|| {
        let shares = std::iter::repeat_with(take).take_while(|share| !share.is_empty());
        if let Err(error) = shares.flatten().try_for_each(|(index, row)| visit(index, row)) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
