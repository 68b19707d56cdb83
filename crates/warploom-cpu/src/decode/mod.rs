//! Streams through a quantised weight's codes, to multiply them by a few rows of A or to write their weights out.
//!
//! `blocks` unpacks any format from its record, with vectors across the weight's rows. The formats with one plane of 4
//! or 8 bits also have `decoders`, whose vectors run along K and which round a group's weights once.

mod blocks;
mod decoders;
mod factors;
mod format;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod pairs;
mod panel;
mod scales;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod shuffles;

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use warploom_core::Code;

use crate::micro::STREAMS;
use crate::pack::Packer;
use crate::scratch::CACHE_LINE;
use crate::simd::{Simd, prefetch_far, totals, unrolled, with_rows};
use crate::view::View;
pub(crate) use blocks::{
    BLOCK, BLOCKS, Block, Form, FormOf, Lanes, PART, PARTS, RUN_STEPS, Unpacker, load, step_of, store,
    with_form,
};
use decoders::{Accumulator, Decoder, Task, with_decoder};
pub(crate) use decoders::{arrange, has_decoder, most_rows};
pub(crate) use factors::{Factors, Spans};
pub(crate) use format::Format;
pub(crate) use panel::PanelWriter;
use scales::Loaded;
pub(crate) use scales::Scales;

/// How many codes are decoded at once.
pub(crate) const RUN: usize = Code::RUN as usize;
/// About how many bytes of codes ahead are prefetched.
const CODES_AHEAD: usize = 8 << 10;

/// Whether this processor can decode to bf16.
pub(crate) fn has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return crate::simd::x86::Avx512Bf16::detect().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Up to 16 rows of a quantised weight. The views have the whole of K.
pub(crate) struct Codes<'a> {
    pub format: &'a Format,
    pub unpacker: Option<&'a Unpacker>,
    pub bytes: View<'a>,
    pub scales: View<'a>,
    pub zeros: Option<View<'a>>,
    pub subscales: Option<View<'a>>,
    pub high_bits: Option<View<'a>>,
    /// The steps of K that share a scale.
    pub group: usize,
    /// The steps that are wanted. They start at a whole run.
    pub steps: Range<usize>,
}

impl Codes<'_> {
    /// Writes whole runs of the weights of `rows`, `pitch` bytes apart. `target` has room for a multiple of [`STREAMS`]
    /// rows.
    pub(crate) fn decode(
        &self,
        packer: Packer,
        scales: &Loaded,
        rows: Range<usize>,
        target: &mut [u8],
        pitch: usize,
    ) {
        with_decoder(
            packer,
            self.format,
            scales.are_in_range,
            Decode { codes: self, scales, rows, target, pitch },
        );
    }

    /// Adds the dot products with each row of `a`, which is whole [arranged](arrange) runs of the packer's element, to
    /// a row of `sums`. Both come with their pitch.
    pub(crate) fn multiply(
        &self,
        packer: Packer,
        scales: &Loaded,
        a: (&[u8], usize),
        sums: (&mut [f32], usize),
    ) {
        with_decoder(packer, self.format, scales.are_in_range, Multiply { codes: self, scales, a, sums });
    }

    /// Decodes [`STREAMS`] rows side by side, and shows `visit` each stream, run and its weights. A stream past the
    /// last row repeats that. If a run `IS_ARRANGED`, it is in the order of [`arrange`].
    #[inline(always)]
    fn walk<D: Decoder, const IS_ARRANGED: bool>(
        &self,
        decoder: D,
        scales: &Loaded,
        first: usize,
        visit: impl FnMut(usize, usize, D::Run),
    ) {
        let has_whole_fours = (scales.group | self.steps.start | self.steps.end).is_multiple_of(4 * RUN);
        if const { D::IS_QUICK } && has_whole_fours {
            self.walk_by::<D, IS_ARRANGED, 4>(decoder, scales, first, visit);
        } else {
            self.walk_by::<D, IS_ARRANGED, 1>(decoder, scales, first, visit);
        }
    }

    #[inline(always)]
    fn walk_by<D: Decoder, const IS_ARRANGED: bool, const RUNS: usize>(
        &self,
        decoder: D,
        &Loaded { scales, shifts, group: group_steps, .. }: &Loaded,
        first: usize,
        mut visit: impl FnMut(usize, usize, D::Run),
    ) {
        let (format, last, size) = (*self.format, self.bytes.shape()[0] - 1, RUNS * size_of::<D::Codes>());
        let (start, trips) = (self.steps.start / (RUNS * RUN) * size, self.steps.len().div_ceil(RUNS * RUN));
        // Rows of one length need no further bounds checks.
        let mut rows: [&[D::Codes]; STREAMS] = [&[]; STREAMS];
        for (stream, row) in rows.iter_mut().enumerate() {
            *row = &cast_slice(self.bytes.run(last.min(first + stream), start, trips * size))[..trips * RUNS];
        }
        // Rows are short, so later ones are fetched meanwhile, at the pace at which these are read.
        let ahead = self.bytes.address(first + (CODES_AHEAD >> (trips * size).ilog2()).clamp(8, 32), start);
        let pitch = self.bytes.address(1, 0).addr().wrapping_sub(self.bytes.address(0, 0).addr());
        let lines = STREAMS * size / CACHE_LINE;

        // One flat loop keeps the accumulators in the same registers throughout.
        let (mut groups, mut group, mut group_end) = ([decoder.group(&format, 0.0, 0.0); STREAMS], 0, 0);
        let (group_trips, trips_gone) =
            (group_steps / (RUNS * RUN), self.steps.start % group_steps / (RUNS * RUN));
        for trip in 0..trips {
            if trip == group_end {
                let (scales, shifts) =
                    (&scales[group][first..][..STREAMS], &shifts[group][first..][..STREAMS]);
                for stream in 0..STREAMS {
                    groups[stream] = decoder.group(&format, scales[stream], shifts[stream]);
                }
                group += 1;
                group_end = group * group_trips - trips_gone;
            }
            for line in 0..lines {
                let stream = (trip * lines + line) % STREAMS;
                prefetch_far(ahead.wrapping_add(pitch.wrapping_mul(stream)).wrapping_add(trip * size));
            }
            for run in 0..RUNS {
                let run = trip * RUNS + run;
                for stream in 0..STREAMS {
                    let (group, codes) = (&groups[stream], &rows[stream][run]);
                    let weights = match IS_ARRANGED {
                        true => decoder.decode_arranged(&format, group, codes),
                        false => decoder.decode(&format, group, codes),
                    };
                    visit(stream, run, weights);
                }
            }
        }
    }
}

struct Decode<'a> {
    codes: &'a Codes<'a>,
    scales: &'a Loaded<'a>,
    rows: Range<usize>,
    target: &'a mut [u8],
    pitch: usize,
}

impl Task for Decode<'_> {
    fn run<D: Decoder>(self, decoder: D) {
        let Self { codes, scales, rows, target, pitch } = self;
        decoder.vectorize(
            #[inline(always)]
            move || {
                let (runs, mut targets) = (codes.steps.len().div_ceil(RUN), target.chunks_exact_mut(pitch));
                for first in rows.step_by(STREAMS) {
                    let mut rows: [&mut [D::Run]; STREAMS] = Default::default();
                    for row in &mut rows {
                        let bytes = targets.next().expect("there is room for every stream");
                        *row = &mut cast_slice_mut(&mut bytes[..runs * size_of::<D::Run>()])[..runs];
                    }
                    codes.walk::<D, false>(
                        decoder,
                        scales,
                        first,
                        #[inline(always)]
                        |stream, run, weights| rows[stream][run] = weights,
                    );
                }
            },
        );
    }
}

struct Multiply<'a> {
    codes: &'a Codes<'a>,
    scales: &'a Loaded<'a>,
    a: (&'a [u8], usize),
    sums: (&'a mut [f32], usize),
}

impl Task for Multiply<'_> {
    fn run<D: Decoder>(mut self, decoder: D) {
        let (rows, mut top) = (self.a.0.len() / self.a.1, 0);
        for passes_left in (1..=rows.div_ceil(D::ROWS)).rev() {
            let height = (rows - top).div_ceil(passes_left);
            with_rows!(height, at most D::ROWS, |ROWS| decoder.vectorize(
                #[inline(always)]
                || self.pass::<D, ROWS>(decoder, top)
            ));
            top += height;
        }
    }
}

impl Multiply<'_> {
    /// Multiplies `ROWS` rows of A, from `top` on.
    #[inline(always)]
    fn pass<D: Decoder, const ROWS: usize>(&mut self, decoder: D, top: usize) {
        let Self { codes, scales, a: (bytes, a_pitch), sums: (ref mut sums, pitch) } = *self;
        let (runs, columns) = (codes.steps.len() / RUN, codes.bytes.shape()[0]);
        let mut a: [&[D::Run]; ROWS] = [&[]; ROWS];
        for (row, a) in (top..).zip(&mut a) {
            *a = &cast_slice(&bytes[row * a_pitch..][..runs * size_of::<D::Run>()])[..runs];
        }
        // A lone row would wait for its accumulators, so two sets alternate.
        let alternates = ROWS == 1 && D::IS_QUICK;
        for first in (0..columns).step_by(STREAMS) {
            let mut accumulators = [[Accumulator::<D>::zeroed(); STREAMS]; ROWS];
            let mut resting = accumulators[0];
            codes.walk::<D, true>(
                decoder,
                scales,
                first,
                #[inline(always)]
                |stream, run, weights| {
                    for row in 0..ROWS {
                        accumulators[row][stream] =
                            decoder.accumulate(accumulators[row][stream], &a[row][run], &weights);
                    }
                    if alternates {
                        (accumulators[0][stream], resting[stream]) =
                            (resting[stream], accumulators[0][stream]);
                    }
                },
            );
            if alternates {
                for (accumulator, resting) in accumulators[0].iter_mut().zip(resting) {
                    *accumulator = decoder.isa().add(*accumulator, resting);
                }
            }
            unrolled!(row in ROWS => {
                let totals: [f32; STREAMS] = totals(decoder.isa(), accumulators[row]);
                // The sums have room for whole sets of streams.
                for (sum, total) in sums[(top + row) * pitch + first..][..STREAMS].iter_mut().zip(totals) {
                    *sum += total;
                }
            });
        }
    }
}
