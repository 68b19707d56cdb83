//! The micro-kernel for Intel's AMX, written once for the processor's tile registers and for a model of them.
//!
//! There are eight registers of 16 rows of 16 words. Four hold 32 x 32 accumulators, two hold A and two B.

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "the instructions are inline assembly")]
pub(super) mod hardware;
pub(super) mod model;

use warploom_core::DType;

use super::{MicroKernel, Sweep};
use crate::simd::prefetch;

/// The rows of a register, and the words in each.
const SIDE: usize = 16;
const WORD: usize = 4;
const ROW_BYTES: usize = SIDE * WORD;

/// The tile registers, named by number. In memory, a tile's rows are `pitch` bytes apart.
pub(super) trait Tiles: Sized {
    fn is_available() -> bool;

    /// Lends `body` the registers, all configured to their full size.
    fn with(body: impl FnOnce(&mut Self));

    fn zero<const T: usize>(&mut self);

    fn load<const T: usize>(&mut self, bytes: &[u8], pitch: usize);

    /// Loads bytes that are used once, and so should not displace others from L1.
    fn stream<const T: usize>(&mut self, bytes: &[u8], pitch: usize) {
        self.load::<T>(bytes, pitch);
    }

    fn store<const T: usize>(&mut self, bytes: &mut [u8], pitch: usize);

    /// Adds the dot product of words `A[i][k]` and `B[k][j]` to `C[i][j]`, for every `k`. `elements` are the types of A
    /// and B.
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, elements: [DType; 2]);
}

pub(super) const fn micro_kernels<R: Tiles>() -> [MicroKernel; 6] {
    let bf16 = MicroKernel {
        elements: [DType::BF16; 2],
        sums: DType::F32,
        tile: [2 * SIDE; 2],
        lanes: SIDE,
        word_granule: SIDE,
        pairs_words: false,
        is_amx: true,
        has_planes: false,
        few_rows_converted: 5,
        few_rows_in_place: 6,
        is_available: R::is_available,
        is_quick: || true,
        sweep: |work| sweep::<R, false>([DType::BF16; 2], work),
        dots: None,
    };
    let planes = MicroKernel {
        elements: [DType::F32; 2],
        has_planes: true,
        few_rows_converted: 24,
        few_rows_in_place: 11,
        sweep: |work| sweep::<R, true>([DType::BF16; 2], work),
        ..bf16
    };
    macro_rules! bytes {
        ($a:ident, $b:ident) => {
            MicroKernel {
                elements: [DType::$a, DType::$b],
                sums: DType::I32,
                few_rows_converted: 8,
                few_rows_in_place: 8,
                sweep: |work| sweep::<R, false>([DType::$a, DType::$b], work),
                ..bf16
            }
        };
    }
    [bf16, planes, bytes!(I8, I8), bytes!(I8, U8), bytes!(U8, I8), bytes!(U8, U8)]
}

/// Which words of A meet those of B in a `step` of [planes](crate::planes): the ones to load first, unless they are
/// loaded, and the further ones.
///
/// B's low, middle and high plane are each loaded once, and A's come round as high, middle, low and high. So the
/// largest product is added last, and the planes of one operand add up exactly where the other has only a high one.
fn partners(step: usize) -> (Option<usize>, [Option<usize>; 2]) {
    match step % 3 {
        0 => (Some(step + 2), [None; 2]),
        1 => (None, [Some(step), None]),
        _ => (None, [Some(step - 2), Some(step)]),
    }
}

#[inline(always)]
fn sweep<R: Tiles, const HAS_PLANES: bool>(elements: [DType; 2], work: Sweep) {
    let Sweep {
        a,
        a_pitch,
        panels,
        shape: [rows, columns, depth],
        sums,
        pitch,
        is_fresh,
        prefetchers: [next_a, next_b],
    } = work;
    assert!(rows <= 2 * SIDE);
    let pitch = pitch * WORD;
    let (has_lower_half, lower) = (rows > SIDE, SIDE * pitch);
    R::with(|tiles| {
        for column in (0..columns).step_by(2 * SIDE) {
            let (panel, sums) = (&panels[column * depth * WORD..], &mut sums[column * WORD..]);
            let has_right_half = columns - column > SIDE;
            let b_pitch = if has_right_half { 2 * ROW_BYTES } else { ROW_BYTES };
            if is_fresh {
                tiles.zero::<0>();
                tiles.zero::<1>();
                tiles.zero::<2>();
                tiles.zero::<3>();
            } else {
                tiles.load::<0>(sums, pitch);
                tiles.load::<1>(&sums[ROW_BYTES..], pitch);
                if has_lower_half {
                    tiles.load::<2>(&sums[lower..], pitch);
                    tiles.load::<3>(&sums[lower + ROW_BYTES..], pitch);
                }
            }
            for step in 0..depth / SIDE {
                let (first, further) = if HAS_PLANES { partners(step) } else { (Some(step), [None; 2]) };
                let (first, b) = (first.map(|step| &a[step * ROW_BYTES..]), &panel[step * SIDE * b_pitch..]);
                // A register cannot be loaded while a multiply still reads it. In this order each of B's, which come
                // from L2, has two multiplies' time for that.
                tiles.stream::<6>(b, b_pitch);
                first.inspect(|a| tiles.load::<4>(a, a_pitch));
                tiles.multiply::<0, 4, 6>(elements);
                if has_lower_half {
                    first.inspect(|a| tiles.load::<5>(&a[SIDE * a_pitch..], a_pitch));
                    tiles.multiply::<2, 5, 6>(elements);
                }
                if has_right_half {
                    tiles.stream::<7>(&b[ROW_BYTES..], b_pitch);
                    tiles.multiply::<1, 4, 7>(elements);
                    if has_lower_half {
                        tiles.multiply::<3, 5, 7>(elements);
                    }
                }
                for a in further.into_iter().flatten().map(|step| &a[step * ROW_BYTES..]) {
                    tiles.load::<4>(a, a_pitch);
                    tiles.multiply::<0, 4, 6>(elements);
                    if has_right_half {
                        tiles.multiply::<1, 4, 7>(elements);
                    }
                    if has_lower_half {
                        tiles.load::<5>(&a[SIDE * a_pitch..], a_pitch);
                        tiles.multiply::<2, 5, 6>(elements);
                        if has_right_half {
                            tiles.multiply::<3, 5, 7>(elements);
                        }
                    }
                }

                for line in (SIDE * b_pitch..2 * SIDE * b_pitch).step_by(ROW_BYTES) {
                    prefetch(b.as_ptr().wrapping_add(line));
                }
                next_a.beat();
                next_b.beat();
                // A whole slice's steps cover the next tile's sums.
                for place in [0, ROW_BYTES, pitch, pitch + ROW_BYTES] {
                    prefetch(sums.as_ptr().wrapping_add(2 * (step * pitch + ROW_BYTES) + place));
                }
            }
            tiles.store::<0>(sums, pitch);
            tiles.store::<1>(&mut sums[ROW_BYTES..], pitch);
            if has_lower_half {
                tiles.store::<2>(&mut sums[lower..], pitch);
                tiles.store::<3>(&mut sums[lower + ROW_BYTES..], pitch);
            }
        }
    });
}
