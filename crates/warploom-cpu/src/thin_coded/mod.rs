//! The kernel for a few rows of A and a packed weight, whose codes are decoded in registers as they stream by.

#[cfg(target_arch = "x86_64")]
mod narrow;

use bytemuck::Pod;
use warploom_core::DType;

use crate::copy;
use crate::decode::{Decoder, Format, RUN, Run, with_decoder};
use crate::interrupt::Interrupt;
use crate::schedule::Kernel;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::thin::MAX_ROWS;
use crate::view::{View, pieces};
use crate::weight::{Grid, Weight};

/// How many columns are summed before they are finished.
const COLUMNS: usize = 512;
/// How many columns are decoded side by side, so that their sums do not wait for each other.
const STREAMS: usize = 4;
/// How many columns ahead the codes are prefetched.
const CODES_AHEAD: usize = 2 * STREAMS;
/// How many columns ahead the scales are prefetched. Each group's lie too far apart for the processor to foresee.
const SCALES_AHEAD: usize = 64;

/// B has the whole of K. A is f32, with its columns in the [order](crate::decode::places) of the decoded runs.
pub(crate) struct ThinCoded<I>(pub I);

impl<I: Simd<f32>> Kernel for ThinCoded<I> {
    fn granule(&self) -> [usize; 2] {
        [MAX_ROWS, 2 * MAX_LANES]
    }

    fn tiles_per_thread(&self) -> usize {
        8
    }

    fn scratch_bytes(&self, [m, _]: [usize; 2], k: usize) -> usize {
        Scratch::bytes::<f32>(m * k)
            + Scratch::bytes::<u16>(m * k)
            + Scratch::bytes::<f32>(m * COLUMNS)
            + 2 * Scratch::bytes::<[f32; MAX_LANES]>(k / RUN)
    }

    fn multiply(
        &self,
        a: View,
        b: Weight,
        mut scratch: Scratch,
        interrupt: &Interrupt,
        finish: &mut dyn FnMut([usize; 2], View),
    ) {
        let ([m, k], [_, n], code) = (a.shape(), b.shape(), b.code().expect("the weight is packed"));
        // The copy starts on a cache line, so that no vector straddles two.
        let (rows, sums) = (scratch.take::<f32>(m * k), scratch.take::<f32>(m * COLUMNS));
        copy::load(self.0, a, rows, k);
        let mut grid = Grid { scales: scratch.take(k / RUN), zeros: scratch.take(k / RUN) };
        let (format, groups) = (b.format(), b.groups().count());
        #[cfg(target_arch = "x86_64")]
        let narrow = narrow::Narrow::for_rows::<I>(rows, k, &b, scratch.take(m * k / RUN));
        for columns in pieces(n, COLUMNS) {
            if interrupt.should_stop() {
                return;
            }
            for vector in pieces(columns.len(), MAX_LANES) {
                let b = b.part(0..k, columns.start + vector.start..columns.start + vector.end);
                if vector.len() < MAX_LANES {
                    // What earlier columns left behind must not decide how these are summed.
                    grid.scales.fill([0.0; MAX_LANES]);
                }
                b.load_grid(self.0, &mut grid);
                let is_tame = self.0.vectorize(
                    #[inline(always)]
                    || format.are_tame(grid.scales[..groups].as_flattened()),
                );
                for (row, a) in rows.chunks_exact(k).enumerate() {
                    let sums = &mut sums[row * COLUMNS..][vector.clone()];
                    #[cfg(target_arch = "x86_64")]
                    if is_tame && let Some(narrow) = narrow[row] {
                        narrow.multiply(self.0, (a, &b, &grid), format, sums);
                        continue;
                    }
                    match is_tame {
                        true => {
                            with_decoder!(code, tame: true, |D| self.row::<D>(a, &b, &grid, format, sums))
                        }
                        false => {
                            with_decoder!(code, tame: false, |D| self.row::<D>(a, &b, &grid, format, sums))
                        }
                    }
                }
            }
            finish([0, columns.start], View::of_rows(DType::F32, sums, [m, columns.len()], COLUMNS));
        }
    }
}

impl<I: Simd<f32>> ThinCoded<I> {
    /// One row of A with each column of `b`.
    fn row<D: Decoder>(&self, a: &[f32], b: &Weight, grid: &Grid, format: Format, sums: &mut [f32]) {
        let isa = self.0;
        isa.vectorize(
            #[inline(always)]
            || {
                dot_products(
                    isa,
                    (bytemuck::cast_slice(a), b, grid),
                    sums,
                    #[inline(always)]
                    |scale, zero| D::new(&format, scale, zero),
                    #[inline(always)]
                    |lanes, a, decoder: &D, codes| {
                        accumulate(isa, a, &decoder.decode(isa, &format, codes), lanes)
                    },
                );
            },
        );
    }
}

/// Sums a row of A with each column of B. `decoder` takes a group's scale and zero point, and `add` puts the
/// products of a piece, which is one run or several of one group, into lanes of f32.
#[inline(always)]
fn dot_products<A, Codes: Pod, D: Copy, Lanes: Pod>(
    isa: impl Processor,
    (a, b, grid): (&[A], &Weight, &Grid),
    sums: &mut [f32],
    decoder: impl Fn(f32, f32) -> D,
    add: impl Fn(&mut Lanes, &A, &D, &Codes),
) {
    let (last, pieces_in_group, (later_scales, scales_pitch)) =
        (sums.len() - 1, b.group_bytes() / size_of::<Codes>(), b.scales_at(SCALES_AHEAD));
    for (first, sums) in (0..).step_by(STREAMS).zip(sums.chunks_mut(STREAMS)) {
        // A stream that has run out repeats the last column. Lines as long as A need no further bounds checks.
        let mut lines = [&b.line::<Codes>(first)[..a.len()]; STREAMS];
        for (stream, line) in lines.iter_mut().enumerate() {
            *line = &b.line::<Codes>(last.min(first + stream))[..a.len()];
        }
        // Lines are short, so what follows them is fetched meanwhile, at the pace at which they are read.
        let pitch = lines[1].as_ptr().addr().wrapping_sub(lines[0].as_ptr().addr());
        let ahead = lines[0].as_ptr().wrapping_byte_add(pitch.wrapping_mul(CODES_AHEAD));
        let mut lanes = [Lanes::zeroed(); STREAMS];
        // One flat loop keeps the sums in the same registers throughout.
        let (mut decoders, mut group, mut pieces_left) = ([decoder(0.0, 0.0); STREAMS], 0, 0);
        for (piece, a) in a.iter().enumerate() {
            if pieces_left == 0 {
                let (scales, zeros) =
                    (&grid.scales[group][first..][..STREAMS], &grid.zeros[group][first..][..STREAMS]);
                for stream in 0..STREAMS {
                    decoders[stream] = decoder(scales[stream], zeros[stream]);
                }
                isa.prefetch_far(later_scales.wrapping_add(scales_pitch.wrapping_mul(group)));
                (group, pieces_left) = (group + 1, pieces_in_group);
            }
            pieces_left -= 1;
            for line in (0..STREAMS * size_of::<Codes>()).step_by(CACHE_LINE) {
                isa.prefetch_far(ahead.wrapping_add(piece * STREAMS).wrapping_byte_add(line));
            }
            for stream in 0..STREAMS {
                add(&mut lanes[stream], a, &decoders[stream], &lines[stream][piece]);
            }
        }
        for (sum, lanes) in sums.iter_mut().zip(lanes) {
            *sum = total(bytemuck::cast_slice_mut(&mut [lanes]));
        }
    }
}

/// Adds halves together, which takes a few vector steps.
#[inline(always)]
fn total(lanes: &mut [f32]) -> f32 {
    for half in (0..lanes.len().ilog2()).rev().map(|level| 1 << level) {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

#[inline(always)]
fn accumulate<I: Simd<f32>>(isa: I, a: &Run, b: &Run, lanes: &mut [I::Vector; 2]) {
    for index in 0..RUN / I::LANES {
        lanes[index % 2] = isa.mul_add(
            I::vector(a.as_flattened(), index),
            I::vector(b.as_flattened(), index),
            lanes[index % 2],
        );
    }
}
