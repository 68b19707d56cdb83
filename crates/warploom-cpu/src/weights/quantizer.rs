//! Quantises a weight by the [search](warploom_core::quantized::search) for its scales. A vector's lanes are the trials
//! of one group, and then that group's weights.

use std::ops::{Add, Div, Mul, Sub};

use warploom_core::element::{self, Limits};
use warploom_core::quantized::search::{Real, STRETCHES, Search};
use warploom_core::quantized::{Storage, Subscales};
use warploom_core::{DType, Result, Scalar};

use super::{Unpacked, pack_weight};
use crate::copy;
use crate::quantize::zeros;
use crate::simd::{InstructionSet, Processor, with_isa};
use crate::view::View;

const LANES: usize = STRETCHES.len();

/// Fills `data`, the zeroed bytes of a weight, from the dense `source`, whose elements of `dtype` are first rounded to
/// f32. The scale of a group that is not finite, or is beyond the format's range, is NaN.
pub fn quantize_weight(storage: &Storage, (dtype, source): (DType, &[u8]), data: &mut [u8]) -> Result<()> {
    let (code, k) = (storage.code, storage.shape[2]);
    let level = code.record().subscales;
    // A span's own scale is not stored, so it is not rounded.
    let scale_type = if level.is_some() { DType::F32 } else { storage.scale_type() };
    let (search, span) = (
        Search::new(code, storage.has_zeros(), scale_type, dtype),
        level.map_or(storage.group, |it| it.span as usize),
    );
    pack_weight(storage, data, &|row, unpacked| {
        let (mut weights, mut fits) = (zeros::<f32>(unpacked.codes.len())?, zeros(k.div_ceil(span))?);
        let source = View::of_rows(dtype, &source[row * k * dtype.bytes() as usize..], [1, k], k);
        with_isa!(InstructionSet::best(), |isa| {
            copy::load(isa, source, &mut weights, k);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (fit, weights) in fits.iter_mut().zip(weights[..k].chunks(span)) {
                        *fit = best_fit(&search, weights);
                    }
                    keep_fits(storage, &mut fits, unpacked);
                    let spans = weights.chunks(span).zip(unpacked.codes.chunks_mut(span));
                    for ((weights, codes), &[scale, offset]) in spans.zip(&fits) {
                        encode(&search, [scale, offset], weights, codes);
                    }
                },
            );
        });
        Ok(())
    })
}

/// The scale, and the zero point or the minimum, under which `weights` have the least squared error.
#[inline(always)]
fn best_fit(search: &Search, weights: &[f32]) -> [f32; 2] {
    // Magnitudes order as their bits do, with NaN above infinity, and integer reductions vectorise.
    let (mut below, mut above) = (0, 0);
    for weight in weights {
        let bits = weight.to_bits().cast_signed();
        (below, above) = (below.max(bits ^ i32::MIN), above.max(bits));
    }
    let range = [Lanes([f32::from_bits(below as u32); LANES]), Lanes([f32::from_bits(above as u32); LANES])];
    let (levels, mut errors) = (search.trial(range, Lanes(STRETCHES)), Lanes([0.0; LANES]));
    for &weight in weights {
        errors = errors + levels.error(Lanes([weight; LANES]));
    }
    let Lanes(costs) = levels.cost(errors, range);
    let best = (1..LANES).fold(0, |best, trial| if costs[trial] < costs[best] { trial } else { best });
    [levels.scale.0[best], levels.offset.0[best]]
}

/// Gives each of `weights` its nearest code under a scale and an offset.
#[inline(always)]
fn encode(search: &Search, [scale, offset]: [f32; 2], weights: &[f32], codes: &mut [u8]) {
    let levels = search.levels(Lanes([scale; LANES]), Lanes([offset; LANES]));
    for (&weights, codes) in weights.as_chunks().0.iter().zip(codes.as_chunks_mut::<LANES>().0) {
        // The last place of this sum is worth 1.
        let Lanes(raised) = levels.encode(Lanes(weights)) + Lanes([8_388_608.0; LANES]);
        codes.iter_mut().zip(raised).for_each(|(code, raised)| *code = raised.to_bits() as u8);
    }
}

/// Stores the `fits` of a row's spans in `row`. If that takes two levels, each fit becomes what those make of it.
fn keep_fits(storage: &Storage, fits: &mut [[f32; 2]], row: &mut Unpacked) {
    let Some(level @ Subscales { span, bits, dtype }) = storage.code.record().subscales else {
        for (group, &[scale, offset]) in fits.iter().enumerate() {
            (row.scales[group], row.zeros[group]) = (scale, offset);
        }
        return;
    };
    let [least, most] = match dtype {
        DType::U8 => [0.0, f64::from((1 << bits) - 1)],
        DType::I8 => [-f64::from(1 << (bits - 1)), f64::from((1 << (bits - 1)) - 1)],
        _ => [0.0, Limits::of(dtype).largest],
    };
    let (scale_type, spans) = (storage.scale_type(), storage.group / span as usize);
    let Limits { smallest, largest, .. } = Limits::of(scale_type);
    for (group, fits) in fits.chunks_mut(spans).enumerate() {
        for field in 0..=usize::from(storage.code.has_minimums()) {
            let extreme = fits.iter().map(|fit| fit[field]).max_by_key(|number| number.abs().to_bits());
            let exact = f64::from(extreme.unwrap_or(0.0)) / if least < 0.0 { least } else { most };
            let size = if exact == 0.0 { 0.0 } else { exact.abs().max(smallest) };
            let unit = element::round(scale_type, Scalar::Float(size.copysign(exact))).to_f64();
            // A minimum that is out of range is reported through its scale.
            if exact.is_nan() || size > largest {
                row.scales[group] = f32::NAN;
                break;
            }
            [&mut row.scales, &mut row.zeros][field][group] = unit as f32;
            for (index, fit) in (group * spans..).zip(fits.iter_mut()) {
                let (wanted, mut byte) = (if unit == 0.0 { 0.0 } else { f64::from(fit[field]) / unit }, [0]);
                element::write_f64(dtype, wanted.clamp(least, most), &mut byte);
                let bit = index * span as usize / 2 + field * level.stored_bits() as usize;
                row.subscales[bit / 8] |= byte[0] << (bit % 8);
                fit[field] = unit as f32 * level.value(byte[0].into());
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Lanes([f32; LANES]);

/// The vector whose element at each `index` is `element`. It has no loop, so that every profile keeps it in registers.
macro_rules! lanes {
    (|$index:ident| $element:expr) => { lanes!($index, $element, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15) };
    ($index:ident, $element:expr, $($lane:literal)+) => { Lanes([$({ let $index: usize = $lane; $element }),+]) };
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                lanes!(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Real for Lanes {
    #[inline(always)]
    fn constant(self, number: f64) -> Self {
        Self([number as f32; LANES])
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        lanes!(|lane| std::hint::select_unpredictable(
            self.0[lane] < other.0[lane],
            then.0[lane],
            otherwise.0[lane]
        ))
    }

    #[inline(always)]
    fn masked(self, mask: u32) -> Self {
        lanes!(|lane| f32::from_bits(self.0[lane].to_bits() & mask))
    }

    #[inline(always)]
    fn leading_bits(self, dropped: u32) -> Self {
        lanes!(|lane| (self.0[lane].to_bits() >> dropped).cast_signed() as f32)
    }

    #[inline(always)]
    fn clamped(self, least: Self, most: Self) -> Self {
        let raised = least.if_less(self, self, least);
        raised.if_less(most, raised, most)
    }
}
