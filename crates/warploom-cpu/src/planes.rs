//! f32 on AMX, which only multiplies bf16. Each element is split into three bf16 *planes* that add up to it exactly.
//!
//! Six of the nine products of two elements' planes are taken. The others come to at most 2⁻²³ of the whole, and are
//! zero whenever the whole fits f32.
//!
//! AMX flushes subnormals, so the planes hold their elements times [`SCALE`]. That makes the lowest bit of any f32
//! normal, and leaves what a sum can lose far below f32's least subnormal. The price is range at the top. But an
//! overflow, like an infinity or a NaN among the operands, leaves a sum that is not finite, and the product then starts
//! again with FMAs.
//!
//! A *run* is 32 steps of K. It becomes 16 words of the low plane, then 16 of the middle one and 16 of the high one.
//! Word `i` of each has the steps `i` and `i + 16`, so that splitting moves nothing between lanes.

use bytemuck::{bytes_of, cast, cast_slice_mut, pod_read_unaligned};

use crate::decode::{Lanes, load, store};
use crate::simd::{Bits, Floats, InstructionSet, MAX_LANES, Simd, Words, prefetch_far, vectorized};
use crate::view::View;

/// The steps of K in a run.
pub(crate) const RUN: usize = 2 * MAX_LANES;
/// The steps in a slice of K. A strip of 32 rows then takes half of L1.
pub(crate) const DEPTH: usize = 4 * RUN;
/// The words of a run's planes.
const RUN_WORDS: usize = 3 * MAX_LANES;
const VECTOR_BYTES: usize = size_of::<Lanes<f32>>();
/// What the planes' elements have been multiplied by.
const SCALE: f32 = (1 << f32::MANTISSA_DIGITS) as f32;
/// How many words ahead a B that is dense along N is prefetched.
const WORDS_AHEAD: usize = 4;

/// The words that hold the planes of `steps` steps of K.
pub(crate) fn words(steps: usize) -> usize {
    steps.div_ceil(RUN) * RUN_WORDS
}

/// Splits `source`, which is dense rows of f32, into rows `pitch` bytes apart.
pub(crate) fn split_rows(set: InstructionSet, source: View, target: &mut [u8], pitch: usize) {
    let [rows, depth] = source.shape();
    vectorized!(set, |isa| for row in 0..rows {
        let (runs, rest) = source.run(row, 0, depth).as_chunks::<{ 4 * RUN }>();
        let targets = target[row * pitch..].as_chunks_mut::<{ 4 * RUN_WORDS }>().0;
        for (target, &run) in targets.iter_mut().zip(runs) {
            *target = cast(split(isa, cast(run)));
        }
        if !rest.is_empty() {
            targets[runs.len()] = cast(split(isa, padded(rest)));
        }
    });
}

/// As [`split_rows`], for `rows` rows of `depth` f32 that already lie in `target`.
pub(crate) fn split_rows_in_place(
    set: InstructionSet,
    [rows, depth]: [usize; 2],
    target: &mut [u8],
    pitch: usize,
) {
    vectorized!(set, |isa| for row in target.chunks_mut(pitch).take(rows) {
        row[4 * depth..4 * depth.next_multiple_of(RUN)].fill(0);
        // The planes take more room, so the last run moves first.
        for run in (0..depth.div_ceil(RUN)).rev() {
            let planes = split(isa, pod_read_unaligned(&row[4 * RUN * run..][..4 * RUN]));
            row[4 * RUN_WORDS * run..][..4 * RUN_WORDS].copy_from_slice(bytes_of(&planes));
        }
    });
}

/// Splits `source`, which has a dense row of f32 for each step of K, into `panels` of two vectors' width. It has whole
/// runs and whole panels.
pub(crate) fn split_steps(set: InstructionSet, source: View, panels: &mut [u8]) {
    type Row = [Lanes<u32>; 2];
    let ([depth, columns], panels) = (source.shape(), cast_slice_mut::<_, Row>(panels));
    let first_step = |word: usize| word / MAX_LANES * RUN + word % MAX_LANES;
    vectorized!(set, |isa| for word in 0..depth / 2 {
        let [step, later] = [first_step(word), first_step(word + WORDS_AHEAD)];
        let first = source.run(step, 0, columns).as_chunks::<{ size_of::<Row>() }>().0;
        let second = source.run(step + MAX_LANES, 0, columns).as_chunks::<{ size_of::<Row>() }>().0;
        let place = word / MAX_LANES * RUN_WORDS + word % MAX_LANES;
        for (index, (panel, (&first, &second))) in
            panels.chunks_exact_mut(words(depth)).zip(first.iter().zip(second)).enumerate()
        {
            let ([first, second], rows): ([[Lanes<f32>; 2]; 2], _) =
                ([cast(first), cast(second)], &mut panel[place..][..=2 * MAX_LANES]);
            for half in 0..2 {
                let column = (2 * index + half) * MAX_LANES;
                prefetch_far(source.address(later, column));
                prefetch_far(source.address(later + MAX_LANES, column));
                [rows[0][half], rows[MAX_LANES][half], rows[2 * MAX_LANES][half]] =
                    split(isa, [first[half], second[half]]);
            }
        }
    });
}

/// Splits a `panel` that has a row of `pitch` bytes of f32 for each of `depth` steps of K, and room for their planes.
pub(crate) fn split_panel(set: InstructionSet, depth: usize, panel: &mut [u8], pitch: usize) {
    panel[depth * pitch..depth.next_multiple_of(RUN) * pitch].fill(0);
    let (vectors, half) = (cast_slice_mut::<_, Lanes<u32>>(panel), MAX_LANES * pitch / VECTOR_BYTES);
    // The planes take more room, so the last run moves first. Within a run, each vector only overwrites those that it
    // read.
    vectorized!(set, |isa| for run in (0..depth.div_ceil(RUN)).rev() {
        for place in 0..half {
            let (from, to) = (2 * run * half + place, 3 * run * half + place);
            [vectors[to], vectors[to + half], vectors[to + 2 * half]] =
                split(isa, cast([vectors[from], vectors[from + half]]));
        }
    });
}

/// Takes both operands' [`SCALE`] out of `rows` rows of `columns` sums, which are `pitch` sums apart. Returns whether
/// they are all finite.
pub(crate) fn unscale(
    set: InstructionSet,
    [rows, columns]: [usize; 2],
    sums: &mut [u8],
    pitch: usize,
) -> bool {
    vectorized!(set, {
        let mut largest = 0;
        for row in cast_slice_mut::<_, f32>(sums).chunks_mut(pitch).take(rows) {
            for sum in &mut row[..columns] {
                // Magnitudes order as their bits do, with NaN above infinity.
                largest = largest.max(sum.abs().to_bits());
                *sum *= 1.0 / (SCALE * SCALE);
            }
        }
        f32::from_bits(largest).is_finite()
    })
}

/// The run that starts with `bytes`, and has zeros after them.
fn padded(bytes: &[u8]) -> [Lanes<f32>; 2] {
    let mut run = [[0.0; MAX_LANES]; 2];
    cast_slice_mut(&mut run)[..bytes.len()].copy_from_slice(bytes);
    run
}

/// The words of the low, the middle and the high plane, each of which pairs a lane of `first` with that of `second`.
#[inline(always)]
fn split<I: Bits>(isa: I, [first, second]: [Lanes<f32>; 2]) -> [Lanes<u32>; 3] {
    let mut words = [[0; MAX_LANES]; 3];
    for vector in 0..MAX_LANES / I::WORDS {
        let [first, second] = [planes_of(isa, load(&first, vector)), planes_of(isa, load(&second, vector))];
        for plane in 0..3 {
            store(&mut words[plane], vector, isa.or(isa.right(first[plane], 16), second[plane]));
        }
    }
    words
}

/// The low, the middle and the high plane of `elements`, as f32 whose lower halves are zero.
#[inline(always)]
fn planes_of<I: Bits>(isa: I, elements: Floats<I>) -> [Words<I>; 3] {
    // Adding 2¹⁶ times a number pushes out all but 8 of its bits. Only that step rounds.
    let shifted = isa.times(elements, isa.splat(65537.0 * SCALE));
    let high = Simd::<f32>::mul_add(isa, elements, isa.splat(-65536.0 * SCALE), shifted);
    let rest = Simd::<f32>::mul_add(isa, elements, isa.splat(SCALE), isa.times(high, isa.splat(-1.0_f32)));
    let shifted = isa.times(rest, isa.splat(65537.0_f32));
    let middle = Simd::<f32>::mul_add(isa, rest, isa.splat(-65536.0_f32), shifted);
    let low = Simd::<f32>::mul_add(isa, middle, isa.splat(-1.0_f32), rest);
    pod_read_unaligned(bytes_of(&[low, middle, high]))
}
