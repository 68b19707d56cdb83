//! The inner loop for `smmla`, `ummla` and `bfmmla`, which multiply two rows by two columns, through two words of K.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use warploom_core::DType;

use crate::micro::vector::{self, Instruction, with_dots};
use crate::micro::{A_PITCH, BEAT, MicroKernel, Sweep};
use crate::prefetcher::Prefetcher;
use crate::simd::neon::Neon;
use crate::simd::{Processor, Simd, with_rows};

const ROWS: usize = Neon::TILE_ROWS;
const LANES: usize = 4;

type Word<X> = <<X as Matrices>::Dots as Instruction>::Word;
type Vector<X> = vector::Vector<<X as Matrices>::Dots>;

/// An instruction that multiplies small matrices. A value proves that the processor has it.
pub(super) trait Matrices: Copy {
    /// The dot product of the same types.
    type Dots: Instruction;

    fn detect() -> Option<Self>;

    fn dots(self) -> Self::Dots;

    /// As [`Processor::vectorize`].
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// Each half of `a` is two words of a row, and each half of `b` two words of a column. `c` is their sums, row by
    /// row.
    fn multiply(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self>;
}

/// The micro-kernel that multiplies `elements` by `X`'s matrices, and by its dot products where there are few rows.
pub(super) const fn record<X: Matrices>(elements: [DType; 2]) -> MicroKernel {
    MicroKernel {
        word_granule: 2,
        pairs_words: true,
        is_available: || X::detect().is_some(),
        sweep: sweep::<X>,
        ..with_dots::<X::Dots>(elements)
    }
}

fn sweep<X: Matrices>(work: Sweep) {
    let x = X::detect().expect("the micro-kernel is available");
    let Sweep { a, panels, shape: [rows, columns, depth], sums, pitch, is_fresh, mut prefetchers, .. } = work;
    let (a, sums) = (cast_slice(a).as_chunks::<{ A_PITCH / 2 }>().0, cast_slice_mut::<_, Word<X>>(sums));
    x.vectorize(
        #[inline(always)]
        || {
            for column in (0..columns).step_by(LANES * Neon::TILE_VECTORS) {
                let vectors = (columns - column).div_ceil(LANES).min(Neon::TILE_VECTORS);
                let panel = &cast_slice(&panels[4 * column * depth..])[..depth * vectors];
                for row in (0..rows).step_by(ROWS) {
                    let sums = (&mut sums[row * pitch + column..], pitch, is_fresh);
                    with_rows!(vectors, at most Neon::TILE_VECTORS, |VECTORS| tile::<X, VECTORS>(
                        x, &a[row..], panel, sums, &mut prefetchers
                    ));
                }
            }
        },
    );
}

/// Multiplies a tile's rows of `a`, as pairs of words, by a `panel` of `VECTORS` vectors.
#[inline(always)]
fn tile<X: Matrices, const VECTORS: usize>(
    x: X,
    a: &[[u64; A_PITCH / 2]],
    panel: &[Vector<X>],
    (sums, pitch, is_fresh): (&mut [Word<X>], usize, bool),
    prefetchers: &mut [&mut Prefetcher; 2],
) {
    let (a, steps) = (&a[..ROWS], panel.as_chunks::<VECTORS>().0.as_chunks::<2>().0);
    let mut accumulators = [[[Vector::<X>::zeroed(); 2]; VECTORS]; ROWS / 2];
    for (step, b) in (0..A_PITCH / 2).zip(steps) {
        if step % (BEAT / 2) == 0 {
            prefetchers[0].beat();
            prefetchers[1].beat();
        }
        for pair in 0..ROWS / 2 {
            let a = cast([a[2 * pair][step], a[2 * pair + 1][step]]);
            for vector in 0..VECTORS {
                for half in 0..2 {
                    accumulators[pair][vector][half] =
                        x.multiply(a, b[half][vector], accumulators[pair][vector][half]);
                }
            }
        }
    }
    for pair in 0..ROWS / 2 {
        for vector in 0..VECTORS {
            let [left, right]: [uint64x2_t; 2] = cast(accumulators[pair][vector]);
            // SAFETY: `x` exists only where NEON does.
            let rows: [Vector<X>; 2] = cast(unsafe { [vzip1q_u64(left, right), vzip2q_u64(left, right)] });
            for (row, mut total) in (2 * pair..).zip(rows) {
                let sums = cast_slice_mut(&mut sums[row * pitch + vector * LANES..][..LANES]);
                if !is_fresh {
                    total = x.dots().isa().add(pod_read_unaligned(sums), total);
                }
                sums.copy_from_slice(bytemuck::bytes_of(&total));
            }
        }
    }
}
