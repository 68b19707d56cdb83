//! The loops that take a decoder along K, through a few rows of a weight side by side.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::decoders::{Accumulator, Decoder, Task};
use super::{Codes, Format, Lanes, Loaded, RUN};
use crate::micro::STREAMS;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, prefetch_far, totals, unrolled, with_rows};
use crate::view::View;

/// About how many bytes of codes ahead are prefetched.
const CODES_AHEAD: usize = 8 << 10;

/// What every set of [`STREAMS`] rows of some [`Codes`] shares in a walk along K. A *trip* takes `RUNS` runs of each.
#[derive(Clone, Copy)]
struct Walk<'a, D, const RUNS: usize> {
    decoder: D,
    format: Format,
    /// The codes of whole trips.
    bytes: View<'a>,
    scales: &'a [Lanes<f32>],
    shifts: &'a [Lanes<f32>],
    trips: usize,
    /// The trips in a group, and those of the first group that come before the walk.
    group_trips: usize,
    trips_gone: usize,
    /// How many rows ahead the codes are prefetched.
    ahead: usize,
}

/// Evaluates `$body` with the [`Walk`] of `$codes`, which takes four runs at a time where that pays.
macro_rules! with_walk {
    ($decoder:ident: $type:ty, $codes:expr, $scales:expr, |$walk:ident| $body:expr) => {
        if const { <$type>::IS_QUICK } && $codes.has_whole_fours() {
            let $walk = Walk::<_, 4>::new($decoder, $codes, $scales);
            $body
        } else {
            let $walk = Walk::<_, 1>::new($decoder, $codes, $scales);
            $body
        }
    };
}

impl<'a, D: Decoder, const RUNS: usize> Walk<'a, D, RUNS> {
    const TRIP_BYTES: usize = RUNS * size_of::<D::Codes>();

    #[inline(always)]
    fn new(decoder: D, codes: &Codes<'a>, &Loaded { scales, shifts, .. }: &Loaded<'a>) -> Self {
        let (first, trips) = (codes.steps.start / (RUNS * RUN), codes.steps.len().div_ceil(RUNS * RUN));
        let columns = first * Self::TRIP_BYTES..(first + trips) * Self::TRIP_BYTES;
        let group_trips = codes.scale_steps() / (RUNS * RUN);
        Self {
            decoder,
            format: *codes.format,
            ahead: (CODES_AHEAD >> columns.len().ilog2()).clamp(8, 32),
            bytes: codes.bytes.part(0..codes.bytes.shape()[0], columns),
            scales,
            shifts: &shifts[..scales.len()],
            trips,
            group_trips,
            trips_gone: first % group_trips,
        }
    }

    /// The `bytes` of a row of A, by trip. Its length shows the compiler that no trip needs a bounds check.
    #[inline(always)]
    fn by_trip<'r>(&self, bytes: &'r [u8]) -> &'r [[D::Run; RUNS]] {
        &cast_slice(&bytes[..self.trips * RUNS * size_of::<D::Run>()]).as_chunks().0[..self.trips]
    }

    /// Decodes the [`STREAMS`] rows from `first` on side by side, and shows `visit` each stream, trip, run of the trip and
    /// its weights. A stream past the last row repeats that. If a run `IS_ARRANGED`, it is in the order of [`Codes::arrange`].
    #[inline(always)]
    fn along<const IS_ARRANGED: bool>(&self, first: usize, mut visit: impl FnMut(usize, [usize; 2], D::Run)) {
        let Self { decoder, ref format, bytes, scales, shifts, trips, .. } = *self;
        let ([count, length], size) = (bytes.shape(), Self::TRIP_BYTES);
        let mut rows: [&[[D::Codes; RUNS]]; STREAMS] = [&[]; STREAMS];
        for (stream, row) in rows.iter_mut().enumerate() {
            *row = &cast_slice(bytes.first_bytes((count - 1).min(first + stream), length)).as_chunks().0
                [..trips];
        }
        // Rows are short, so later ones are fetched meanwhile, at the pace at which these are read.
        let (ahead, lines) = (first + self.ahead, STREAMS * size / CACHE_LINE);
        debug_assert!(first.is_multiple_of(STREAMS));
        let lane = first % MAX_LANES / STREAMS * STREAMS;

        // One flat loop keeps the accumulators in the same registers throughout.
        let (mut groups, mut group) = ([decoder.group(format, 0.0, 0.0); STREAMS], 0);
        let (mut group_end, mut next_end) = (0, self.group_trips - self.trips_gone);
        #[expect(clippy::needless_range_loop, reason = "a trip is taken in each of the rows")]
        for trip in 0..trips {
            if trip == group_end {
                let (scales, shifts) = (&scales[group], &shifts[group]);
                for stream in 0..STREAMS {
                    groups[stream] = decoder.group(format, scales[lane + stream], shifts[lane + stream]);
                }
                (group, group_end, next_end) = (group + 1, next_end, next_end + self.group_trips);
            }
            for line in 0..lines {
                let stream = (trip * lines + line) % STREAMS;
                prefetch_far(bytes.address(ahead + stream, 0).wrapping_add(trip * size));
            }
            for run in 0..RUNS {
                for stream in 0..STREAMS {
                    let (group, codes) = (&groups[stream], &rows[stream][trip]);
                    let weights = match IS_ARRANGED {
                        true => decoder.decode_arranged(format, group, codes, run),
                        false => decoder.decode(format, group, &codes[run]),
                    };
                    visit(stream, [trip, run], weights);
                }
            }
        }
    }

    /// Writes the weights of `rows`, which start a set of streams, `pitch` bytes apart.
    #[inline(always)]
    fn decode(self, rows: Range<usize>, target: &mut [u8], pitch: usize) {
        let mut targets = target.chunks_exact_mut(pitch);
        for first in rows.step_by(STREAMS) {
            let mut rows: [&mut [[D::Run; RUNS]]; STREAMS] = Default::default();
            for row in &mut rows {
                let bytes = targets.next().expect("there is room for every stream");
                let runs = cast_slice_mut(&mut bytes[..self.trips * RUNS * size_of::<D::Run>()]);
                *row = &mut runs.as_chunks_mut().0[..self.trips];
            }
            self.along::<false>(
                first,
                #[inline(always)]
                |stream, [trip, run], weights| rows[stream][trip][run] = weights,
            );
        }
    }

    /// Adds the dot products with `ROWS` rows of A to as many of `sums`. Both come with their pitch.
    #[inline(always)]
    fn multiply<const ROWS: usize>(
        self,
        (bytes, a_pitch): (&[u8], usize),
        (sums, pitch): (&mut [f32], usize),
    ) {
        let (decoder, mut a) = (self.decoder, [&[][..]; ROWS]);
        for (row, a) in a.iter_mut().enumerate() {
            *a = self.by_trip(&bytes[row * a_pitch..]);
        }
        // A lone row would wait for its accumulators, so two sets alternate.
        let alternates = ROWS == 1 && D::IS_QUICK;
        for first in (0..self.bytes.shape()[0]).step_by(STREAMS) {
            let mut accumulators = [[Accumulator::<D>::zeroed(); STREAMS]; ROWS];
            let mut resting = accumulators[0];
            self.along::<true>(
                first,
                #[inline(always)]
                |stream, [trip, run], weights| {
                    for row in 0..ROWS {
                        accumulators[row][stream] =
                            decoder.accumulate(accumulators[row][stream], &a[row][trip][run], &weights);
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
                for (sum, total) in sums[row * pitch + first..][..STREAMS].iter_mut().zip(totals) {
                    *sum += total;
                }
            });
        }
    }
}

/// The work of [`Codes::decode`].
pub(super) struct Decode<'a> {
    pub codes: &'a Codes<'a>,
    pub scales: &'a Loaded<'a>,
    pub rows: Range<usize>,
    pub target: &'a mut [u8],
    pub pitch: usize,
}

impl Task for Decode<'_> {
    fn run<D: Decoder>(self, decoder: D) {
        let Self { codes, scales, rows, target, pitch } = self;
        decoder.vectorize(
            #[inline(always)]
            move || with_walk!(decoder: D, codes, scales, |walk| walk.decode(rows, target, pitch)),
        );
    }
}

/// The work of [`Codes::multiply`].
pub(super) struct Multiply<'a> {
    pub codes: &'a Codes<'a>,
    pub scales: &'a Loaded<'a>,
    pub a: (&'a [u8], usize),
    pub sums: (&'a mut [f32], usize),
}

impl Task for Multiply<'_> {
    fn run<D: Decoder>(self, decoder: D) {
        let Self { codes, scales, a: (a, a_pitch), sums: (sums, pitch) } = self;
        let (rows, mut top) = (a.len() / a_pitch, 0);
        for passes_left in (1..=rows.div_ceil(D::ROWS)).rev() {
            let height = (rows - top).div_ceil(passes_left);
            let (a, sums) = ((&a[top * a_pitch..], a_pitch), (&mut sums[top * pitch..], pitch));
            with_rows!(height, at most D::ROWS, |ROWS| decoder.vectorize(
                #[inline(always)]
                || with_walk!(decoder: D, codes, scales, |walk| walk.multiply::<ROWS>(a, sums))
            ));
            top += height;
        }
    }
}
