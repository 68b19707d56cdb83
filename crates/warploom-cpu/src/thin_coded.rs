//! The kernel for a few rows of A and a packed weight, whose codes are decoded in registers as they stream by.

use warploom_core::DType;

use crate::decode::{Decoder, RUN, Run, with_decoder};
use crate::schedule::Kernel;
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd};
use crate::thin::MAX_ROWS;
use crate::view::{View, pieces};
use crate::weight::{Grid, Weight};

/// How many columns are summed before they are finished.
const COLUMNS: usize = 512;
/// How many columns are decoded side by side, so that their sums do not wait for each other.
const STREAMS: usize = 4;

/// A is f32, with its columns in the [order](crate::decode::places) of the decoded runs.
pub(crate) struct ThinCoded<I>(pub I);

impl<I: Simd<f32>> Kernel for ThinCoded<I> {
    fn granule(&self) -> [usize; 2] {
        [MAX_ROWS, 2 * MAX_LANES]
    }

    fn tiles_per_thread(&self) -> usize {
        6
    }

    fn scratch_bytes(&self, [m, _]: [usize; 2], k: usize) -> usize {
        Scratch::bytes::<f32>(m * COLUMNS) + 2 * Scratch::bytes::<[f32; MAX_LANES]>(k / RUN)
    }

    fn multiply(&self, a: View, b: Weight, mut scratch: Scratch, finish: &mut dyn FnMut([usize; 2], View)) {
        let ([m, k], [_, n], code) = (a.shape(), b.shape(), b.code().expect("the weight is packed"));
        let sums = scratch.take::<f32>(m * COLUMNS);
        let mut grid = Grid { scales: scratch.take(k / RUN), zeros: scratch.take(k / RUN) };
        for columns in pieces(n, COLUMNS) {
            for vector in pieces(columns.len(), MAX_LANES) {
                let b = b.part(0..k, columns.start + vector.start..columns.start + vector.end);
                b.load_grid(self.0, &mut grid);
                for row in 0..m {
                    let sums = &mut sums[row * COLUMNS..][vector.clone()];
                    with_decoder!(code, |D| self.0.vectorize(
                        #[inline(always)]
                        || dot_products::<I, D>(self.0, a.run(row, 0, k), &b, &grid, sums)
                    ));
                }
            }
            finish([0, columns.start], View::of_rows(DType::F32, sums, [m, columns.len()], COLUMNS));
        }
    }
}

/// One row of A, given as bytes, with each column of `b`.
#[inline(always)]
fn dot_products<I: Simd<f32>, D: Decoder>(isa: I, a: &[u8], b: &Weight, grid: &Grid, sums: &mut [f32]) {
    let last = sums.len() - 1;
    for (first, sums) in (0..).step_by(STREAMS).zip(sums.chunks_mut(STREAMS)) {
        // A stream that has run out repeats the last column.
        let columns: [_; STREAMS] = std::array::from_fn(|stream| last.min(first + stream));
        let lines = columns.map(|column| b.line::<D>(column));
        // Lines are short, so what follows them is fetched meanwhile, at the pace at which they are read.
        let pitch = lines[1].as_ptr().addr().wrapping_sub(lines[0].as_ptr().addr());
        let ahead = lines[0].as_ptr().wrapping_add(pitch.wrapping_mul(STREAMS));
        let mut lanes = [[isa.splat(0.0); 2]; STREAMS];
        for (index, (_, steps)) in b.groups().enumerate() {
            let mut decoders = [b.decoder::<D>(grid, index, columns[0]); STREAMS];
            for stream in 1..STREAMS {
                decoders[stream] = b.decoder(grid, index, columns[stream]);
            }
            for run in steps.start / RUN..steps.end / RUN {
                let a: Run = bytemuck::pod_read_unaligned(&a[run * size_of::<Run>()..][..size_of::<Run>()]);
                for line in (0..STREAMS * D::BYTES).step_by(64) {
                    isa.prefetch(ahead.wrapping_add(run * STREAMS * D::BYTES + line));
                }
                for stream in 0..STREAMS {
                    let weights = decoders[stream].decode(isa, &lines[stream][run * D::BYTES..]);
                    accumulate(isa, &a, &weights, &mut lanes[stream]);
                }
            }
        }
        for (sum, lanes) in sums.iter_mut().zip(lanes) {
            *sum = bytemuck::cast_slice::<_, f32>(&lanes).iter().sum();
        }
    }
}

#[inline(always)]
fn accumulate<I: Simd<f32>>(isa: I, a: &Run, b: &Run, lanes: &mut [I::Vector; 2]) {
    let vector = |run: &Run, index: usize| -> I::Vector {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(
            &run.as_flattened()[index * I::LANES..][..I::LANES],
        ))
    };
    for index in 0..RUN / I::LANES {
        lanes[index % 2] = isa.mul_add(vector(a, index), vector(b, index), lanes[index % 2]);
    }
}
