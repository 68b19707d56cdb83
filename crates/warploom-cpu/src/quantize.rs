//! Rounds weights and activations to codes, and packs lines of codes, on every thread.

use std::sync::{Mutex, PoisonError};

use warploom_core::{Code, DType, Scalar, element};

use crate::copy;
use crate::decode::RUN;
use crate::simd::{InstructionSet, Processor, exact_i32, with_isa};
use crate::threads::Threads;
use crate::view::View;

/// Fills each of `lines` with the `k` codes that `codes` gives for its index, one a byte.
pub fn pack(code: Code, k: usize, lines: Vec<&mut [u8]>, codes: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    each(lines, k, |index, line| {
        let mut unpacked = vec![0; k.next_multiple_of(RUN)];
        codes(index, &mut unpacked[..k]);
        pack_line(code, &unpacked, line);
    });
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
    /// Receives the codes.
    pub line: &'a mut [u8],
    /// Receives each group's scale and zero point. The scale of a group that is not finite is NaN.
    pub groups: &'a mut [(f32, u8)],
}

impl Quantizer {
    /// Quantises rows of `k` elements of `dtype`.
    pub fn run(&self, dtype: DType, k: usize, rows: Vec<Row>) {
        each(rows, k, |_, Row { source, line, groups }| {
            let (mut values, mut codes) = (vec![0.0; k], vec![0; k.next_multiple_of(RUN)]);
            with_isa!(InstructionSet::best(), |isa| {
                copy::load(isa, View::of_rows(dtype, source, [1, k], k), &mut values, k);
                isa.vectorize(
                    #[inline(always)]
                    || {
                        let pieces = values.chunks(self.group).zip(codes.chunks_mut(self.group));
                        for ((values, codes), group) in pieces.zip(groups) {
                            *group = self.fit(values);
                            self.encode(values, *group, codes);
                        }
                    },
                );
            });
            pack_line(self.code, &codes, line);
        });
    }

    /// A group's scale and zero point.
    #[inline(always)]
    fn fit(&self, values: &[f32]) -> (f32, u8) {
        // Magnitudes order as their bits do, with NaN above infinity, and integer reductions vectorise.
        let (mut below, mut above) = (0, 0);
        for value in values {
            let bits = value.to_bits().cast_signed();
            (below, above) = (below.max(bits ^ i32::MIN), above.max(bits));
        }
        let [below, above, largest] =
            [below, above, below.max(above)].map(|bits| f64::from(f32::from_bits(bits as u32)));
        let steps = f64::from((1 << self.code.bits()) - 1);
        let scale = match self.code {
            _ if !largest.is_finite() => f64::NAN,
            Code::Int4 | Code::Int8 if self.has_zeros => (below + above) / steps,
            Code::Int4 | Code::Int8 => 2.0 * largest / steps,
            // As the MX specification has it: the power of two that puts the largest in the codes' last binade.
            Code::E2M1 => (largest.log2().floor() - 2.0).max(-127.0).exp2(),
            Code::E4M3 => largest / 448.0,
        };
        let scale = element::round(self.scale_type, Scalar::Float(scale)).to_f64();
        let fitted = || if scale > 0.0 { (below / scale).round_ties_even().min(steps) as u8 } else { 0 };
        (scale as f32, if self.has_zeros { fitted() } else { self.code.default_zero() })
    }

    #[inline(always)]
    fn encode(&self, values: &[f32], (scale, zero): (f32, u8), codes: &mut [u8]) {
        let (scale, last) = (if scale > 0.0 { scale } else { f32::INFINITY }, (1 << self.code.bits()) - 1);
        let pairs = codes.iter_mut().zip(values);
        match self.code {
            Code::Int4 | Code::Int8 => {
                for (code, value) in pairs {
                    *code =
                        (exact_i32((value / scale).round_ties_even()) + i32::from(zero)).clamp(0, last) as u8;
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

/// Quantises dense rows to e4m3, e5m2 or i8, with an f32 scale for each `span` elements. The scales are column-major.
pub fn quantize_rows(
    (from, x): (DType, &[u8]),
    [m, k]: [usize; 2],
    span: usize,
    (to, codes): (DType, &mut [u8]),
    scales: &mut [u8],
) {
    if k == 0 {
        return;
    }
    let (limit, spans) = (element::round(to, Scalar::Float(f64::MAX)).to_f64() as f32, k.div_ceil(span));
    let mut by_rows = vec![0.0_f32; m * spans];
    let rows = codes.chunks_exact_mut(k).zip(by_rows.chunks_exact_mut(spans));
    each(rows.zip(x.chunks_exact(k * from.bytes() as usize)).collect(), k, |_, ((codes, scales), source)| {
        let mut values = vec![0.0_f32; k];
        with_isa!(InstructionSet::best(), |isa| copy::load(
            isa,
            View::of_rows(from, source, [1, k], k),
            &mut values,
            k
        ));
        for ((values, codes), scale) in values.chunks(span).zip(codes.chunks_mut(span)).zip(scales) {
            let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
            *scale = if largest / limit == 0.0 { 1.0 } else { largest / limit };
            for (value, code) in values.iter().zip(codes.chunks_exact_mut(1)) {
                element::write_f64(to, (value / *scale).into(), code);
            }
        }
    });
    for (place, target) in scales.as_chunks_mut().0.iter_mut().enumerate() {
        *target = by_rows[place % m * spans + place / m].to_ne_bytes();
    }
}

/// Adds whole runs of codes to a line of zeros.
fn pack_line(code: Code, codes: &[u8], line: &mut [u8]) {
    let places: [_; RUN] = std::array::from_fn(|k| code.place(k));
    for (codes, bytes) in codes.chunks_exact(RUN).zip(line.chunks_exact_mut(code.line_bytes(1) as usize)) {
        for (code, (byte, shift)) in codes.iter().zip(places) {
            bytes[byte] |= code << shift;
        }
    }
}

/// Visits rows of `k` elements with their indices. A thread takes neighbours, which share cache lines in a
/// checkpoint that stores the weight transposed.
fn each<T: Send>(rows: Vec<T>, k: usize, visit: impl Fn(usize, T) + Sync) {
    const SHARE: usize = 64;
    const THREAD_WORK: usize = 1 << 18;
    let useful = rows.len() * k / THREAD_WORK;
    let threads = if useful > 1 { Threads::current() } else { Threads::None };
    let rows = Mutex::new(rows.into_iter().enumerate());
    let take =
        || rows.lock().unwrap_or_else(PoisonError::into_inner).by_ref().take(SHARE).collect::<Vec<_>>();
    threads.run(useful.clamp(1, threads.count()), &|| {
        let shares = std::iter::repeat_with(take).take_while(|share| !share.is_empty());
        shares.flatten().for_each(|(index, row)| visit(index, row));
    });
}
