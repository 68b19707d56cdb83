//! The inner loops that multiply rows of A by a weight's [`Block`]s: in f32, or with A rounded to bytes.
//!
//! A block has a column of the output in each lane, so no loop adds lanes together, and a row's bits do not depend on
//! the others.

use bytemuck::{Zeroable, cast, cast_slice};

use super::vector::Instruction;
use crate::decode::{
    BLOCK, BLOCKS, Block, Codes, Factors, Form, Lanes, PART, PARTS, Spans, Unpacker, load, step_of, store,
    with_form,
};
use crate::prefetcher::Prefetcher;
use crate::simd::{Bits, Floats, MAX_LANES, Processor, Simd, Words, lanes, unrolled, with_rows};

/// One way to multiply by blocks.
#[derive(Clone, Copy)]
pub(crate) struct BlockKernel {
    /// The words that a block of a row of A is prepared into.
    pub words: usize,
    /// The largest unsigned byte that a weight may have, and whether the bytes are to be signed instead.
    pub largest: u8,
    pub is_signed: bool,
    /// Up to this many rows of A, it is faster than packing the weight.
    pub most_rows: usize,
    pub is_available: fn() -> bool,
    /// Prepares each of up to [`BLOCKS`] blocks of a row of A, and puts them apart by the words that the last argument
    /// gives.
    pub prepare: fn(&Unpacker, &[[f32; BLOCK]], &mut [u32], usize),
    pub multiply: fn(Blocks, &[Block]),
    /// The same for one row, and the blocks of some codes from a given one on, which it unpacks in registers and
    /// prefetches itself.
    pub multiply_row: Option<fn(Blocks, &Codes, usize)>,
}

/// The work of adding the products of some rows of A and some blocks to their sums.
pub(crate) struct Blocks<'a> {
    pub unpacker: &'a Unpacker,
    pub factors: &'a Factors,
    /// Each prepared row for the first block, then each for the next.
    pub a: &'a [u32],
    pub sums: &'a mut [Lanes<f32>],
    /// Gets a beat for each block.
    pub prefetcher: &'a mut Prefetcher,
}

/// The kernel that leaves A as it is, and works out each weight in f32.
pub(super) const fn exact<I: Bits>() -> BlockKernel {
    BlockKernel {
        words: BLOCK,
        largest: u8::MAX,
        is_signed: true,
        most_rows: 3 * I::DOTS_ROWS,
        is_available: || I::detect().is_some(),
        prepare: |_, row, target, pitch| {
            for (block, target) in row.iter().zip(target.chunks_mut(pitch)) {
                target[..BLOCK].copy_from_slice(cast_slice(block));
            }
        },
        multiply: multiply_exact::<I>,
        multiply_row: None,
    }
}

fn multiply_exact<I: Bits>(Blocks { unpacker, factors, a, sums, prefetcher }: Blocks, blocks: &[Block]) {
    let isa = I::detect().expect("the kernel is available");
    let (a, height) =
        (cast_slice(a).as_chunks::<BLOCK>().0, sums.len().div_ceil(sums.len().div_ceil(I::DOTS_ROWS)));
    isa.vectorize(
        #[inline(always)]
        || {
            for (index, (block, a)) in blocks.iter().zip(a.chunks(sums.len())).enumerate() {
                prefetcher.beat();
                for (a, sums) in a.chunks(height).zip(sums.chunks_mut(height)) {
                    with_rows!(a.len(), at most I::DOTS_ROWS, |ROWS| for vector in 0..MAX_LANES / I::WORDS {
                        exact_tile::<I, ROWS>(isa, (block, factors.of_block(unpacker, index)), a, vector, sums);
                    });
                }
            }
        },
    );
}

/// Multiplies `ROWS` rows by one `vector` of a block's lanes. Each byte of a word has its own accumulators.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "a byte is also a shift and a step")]
fn exact_tile<I: Bits, const ROWS: usize>(
    isa: I,
    (block, spans): (&Block, Spans),
    a: &[[f32; BLOCK]],
    vector: usize,
    sums: &mut [Lanes<f32>],
) {
    let (a, shift) = (&a[..ROWS], spans.shift);
    let mut accumulators = [[Floats::<I>::zeroed(); 4]; ROWS];
    for part in 0..(spans.scales.len() << shift).min(PARTS) {
        let factors =
            [load(&spans.scales[part >> shift], vector), load(&spans.offsets[part >> shift], vector)];
        unrolled!(word, 4, for byte in 0..4 {
            let weights = Block::weights(isa, load(&block.0[part][word], vector), byte, factors);
            for row in 0..ROWS {
                let a = isa.splat(a[row].as_chunks::<PART>().0[part][step_of(word, byte)]);
                accumulators[row][byte] = fma(isa, a, weights, accumulators[row][byte]);
            }
        }, 0 1 2 3);
    }
    unrolled!(row in ROWS => {
        let mut total = load(&sums[row], vector);
        for accumulator in accumulators[row] {
            total = Simd::<f32>::add(isa, total, accumulator);
        }
        store(&mut sums[row], vector, total);
    });
}

#[inline(always)]
fn fma<I: Bits>(isa: I, a: Floats<I>, b: Floats<I>, c: Floats<I>) -> Floats<I> {
    Simd::<f32>::mul_add(isa, a, b, c)
}

/// Arm's dot product takes two signed operands, and x86's one of each kind.
const IS_B_SIGNED: bool = cfg!(target_arch = "aarch64");

/// A block of a rounded row is its bytes in a [`Block`]'s order, and then what lies at these words.
const STARTS: usize = BLOCK / 4;
const TOTALS: usize = STARTS + PARTS;
const SCALE: usize = TOTALS + PARTS;
/// For each span, a *start* is what its dot product owes for the weights' zero, and a *total* is the sum of its bytes
/// as f32.
type Rounded = [u32; SCALE + 1];

/// The kernel that rounds A to signed bytes, and multiplies those through `X` by the weight's, which may be up to
/// `largest`.
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    expect(dead_code, reason = "plain code has no dot product")
)]
pub(super) const fn rounding<X: Instruction<Word = i32, Isa: Bits>>(largest: u8) -> BlockKernel {
    BlockKernel {
        words: size_of::<Rounded>() / 4,
        largest,
        is_signed: IS_B_SIGNED,
        most_rows: usize::MAX,
        is_available: || X::detect().is_some(),
        prepare: |unpacker, row, target, pitch| {
            let x = X::detect().expect("the kernel is available");
            x.vectorize(
                #[inline(always)]
                || {
                    // With the scales worked out first, no block waits for its divisions.
                    let mut scales = [0.0; BLOCKS];
                    for (scale, block) in scales.iter_mut().zip(row) {
                        *scale = scale_of(block);
                    }
                    for ((block, scale), target) in row.iter().zip(scales).zip(target.chunks_mut(pitch)) {
                        round(
                            x,
                            unpacker,
                            block,
                            scale,
                            target.first_chunk_mut().expect("there is room for a block"),
                        );
                    }
                },
            );
        },
        multiply: |work, blocks| match work.unpacker.has_offsets {
            true => multiply_rounded::<X, true>(work, blocks),
            false => multiply_rounded::<X, false>(work, blocks),
        },
        multiply_row: Some(|work, codes, first| {
            with_form!(work.unpacker, |F| multiply_row::<X, F>(work, codes, first))
        }),
    }
}

/// A 127th of the largest magnitude in a `block` of a row, or NaN if that is not finite.
#[inline(always)]
fn scale_of(block: &[f32; BLOCK]) -> f32 {
    // Magnitudes order as their bits do, with NaN above infinity.
    let mut peak = 0;
    for value in block {
        peak = peak.max(value.abs().to_bits());
    }
    let peak = f32::from_bits(peak);
    if peak.is_finite() { (peak / 127.0).max(f32::MIN_POSITIVE) } else { f32::NAN }
}

/// Rounds a `block` of a row to multiples of its `scale`.
#[inline(always)]
fn round<X: Instruction<Word = i32, Isa: Bits>>(
    x: X,
    unpacker: &Unpacker,
    block: &[f32; BLOCK],
    scale: f32,
    target: &mut Rounded,
) {
    /// The last place of this number is 1, so adding it rounds, and leaves the integer in the low bits.
    const SHIFTER: f32 = 1.5 * (1 << 23) as f32;
    let (inverse, mut bytes) = (1.0 / scale, [[0; PART]; PARTS]);
    for (bytes, values) in bytes.iter_mut().zip(block.as_chunks::<PART>().0) {
        *bytes = lanes!(|lane| (values[lane] * inverse + SHIFTER).to_bits() as u8);
    }
    let is_in_order = unpacker.is_in_order();
    for (run, target) in
        bytes.as_flattened().as_chunks::<{ 2 * PART }>().0.iter().zip(target.as_chunks_mut::<8>().0)
    {
        let mut ordered = [0; 2 * PART];
        if is_in_order {
            (0..2 * PART).for_each(|place| {
                ordered[place] = run[place / PART * PART + step_of(place / 4 % 4, place % 4)]
            });
        } else {
            (0..2 * PART).for_each(|place| {
                ordered[place] = run[place % 2 * PART + place / PART * 8 + step_of(place / 4 % 4, place & 2)]
            });
        }
        *target = cast(ordered);
    }
    // The dot product with ones totals each word. Then neighbours are added until each span has one total.
    let mut totals = [[0_i32; MAX_LANES]; STARTS / MAX_LANES];
    for (totals, words) in totals.iter_mut().zip(&cast::<_, [Lanes<u32>; 2]>(bytes)) {
        for vector in 0..MAX_LANES / X::Isa::WORDS {
            store(
                totals,
                vector,
                x.mul_add(load(words, vector), x.isa().splat(0x0101_0101), Zeroable::zeroed()),
            );
        }
    }
    let (isa, [mut totals, second]) = (x.isa(), totals);
    totals = add_neighbours(isa, totals, second);
    for _ in 0..(unpacker.span / 8).ilog2() {
        totals = add_neighbours(isa, totals, totals);
    }
    let [starts, floats] = [
        lanes!(|span| (-unpacker.zero() * totals[span]).cast_unsigned()),
        lanes!(|span| (totals[span] as f32).to_bits()),
    ];
    target[STARTS..TOTALS].copy_from_slice(&starts[..PARTS]);
    target[TOTALS..SCALE].copy_from_slice(&floats[..PARTS]);
    target[SCALE] = scale.to_bits();
}

/// The sum of each pair of adjacent words of `first`, and then of `second`.
#[inline(always)]
fn add_neighbours<I: Bits>(isa: I, first: Lanes<i32>, second: Lanes<i32>) -> Lanes<i32> {
    let (both, mut sums) = ([first, second], [0; MAX_LANES]);
    for vector in 0..MAX_LANES / I::WORDS {
        let words = both.as_flattened();
        let [even, odd] = isa.unzip_words(
            <I as Simd<i32>>::vector(words, 2 * vector),
            <I as Simd<i32>>::vector(words, 2 * vector + 1),
        );
        store(&mut sums, vector, Simd::<i32>::add(isa, even, odd));
    }
    sums
}

fn multiply_rounded<X: Instruction<Word = i32, Isa: Bits>, const HAS_OFFSETS: bool>(
    work: Blocks,
    blocks: &[Block],
) {
    let Blocks { unpacker, factors, a, sums, prefetcher } = work;
    let (x, a): (X, &[Rounded]) = (X::detect().expect("the kernel is available"), a.as_chunks().0);
    x.vectorize(
        #[inline(always)]
        || {
            for (index, (block, a)) in blocks.iter().zip(a.chunks(sums.len())).enumerate() {
                prefetcher.beat();
                let (block, mut row) = ((block, factors.of_block(unpacker, index)), 0);
                while row < a.len() {
                    let (a, sums) = (&a[row..], &mut sums[row..]);
                    // Each row takes two registers.
                    row += match a.len() {
                        8.. if const { X::Isa::TILE_VECTORS == 4 } => {
                            rounded_tile::<X, 8, HAS_OFFSETS>(x, block, a, sums)
                        }
                        4.. => rounded_tile::<X, 4, HAS_OFFSETS>(x, block, a, sums),
                        2.. => rounded_tile::<X, 2, HAS_OFFSETS>(x, block, a, sums),
                        _ => rounded_tile::<X, 1, HAS_OFFSETS>(x, block, a, sums),
                    };
                }
            }
        },
    );
}

/// Multiplies the first `ROWS` rows by a block, and returns `ROWS`. Each span's dot products are exact, and are then
/// scaled.
#[inline(always)]
fn rounded_tile<X: Instruction<Word = i32, Isa: Bits>, const ROWS: usize, const HAS_OFFSETS: bool>(
    x: X,
    (block, spans): (&Block, Spans),
    a: &[Rounded],
    sums: &mut [Lanes<f32>],
) -> usize {
    let (isa, a, sums, parts) = (x.isa(), &a[..ROWS], &mut sums[..ROWS], 1 << spans.shift);
    for vector in 0..MAX_LANES / X::Isa::WORDS {
        let (mut scaled, mut part) = ([Floats::<X::Isa>::zeroed(); ROWS], 0);
        for span in 0..spans.scales.len().min(PARTS) {
            let mut dots = [Words::<X::Isa>::zeroed(); ROWS];
            for row in 0..ROWS {
                dots[row] = isa.splat(a[row][STARTS + span].cast_signed());
            }
            let end = part + parts;
            loop {
                for word in 0..4 {
                    let b = load(&block.0[part % PARTS][word], vector);
                    for row in 0..ROWS {
                        let a = a[row].as_chunks::<4>().0[part % PARTS][word];
                        dots[row] = x.mul_add(isa.splat(a.cast_signed()), b, dots[row]);
                    }
                }
                part += 1;
                if part == end {
                    break;
                }
            }
            for row in 0..ROWS {
                scaled[row] = add_span(
                    isa,
                    scaled[row],
                    dots[row],
                    (spans, span, vector),
                    HAS_OFFSETS.then_some(&a[row]),
                );
            }
        }
        for row in 0..ROWS {
            let total =
                fma(isa, scaled[row], isa.splat(f32::from_bits(a[row][SCALE])), load(&sums[row], vector));
            store(&mut sums[row], vector, total);
        }
    }
    ROWS
}

/// Adds to `sums` the `dots` of one `span` and one `vector` of lanes, scaled. Any offsets meet the totals of the `row`.
#[inline(always)]
fn add_span<I: Bits>(
    isa: I,
    sums: Floats<I>,
    dots: Words<I>,
    (spans, span, vector): (Spans, usize, usize),
    row: Option<&Rounded>,
) -> Floats<I> {
    let sums = fma(isa, isa.to_floats(dots), load(&spans.scales[span], vector), sums);
    let Some(row) = row else { return sums };
    fma(isa, isa.splat(f32::from_bits(row[TOTALS + span])), load(&spans.offsets[span], vector), sums)
}

/// One row would spend longer storing and loading the bytes than multiplying them. Its sums have the bits of
/// [`rounded_tile`]'s.
fn multiply_row<X: Instruction<Word = i32, Isa: Bits>, F: Form>(work: Blocks, codes: &Codes, first: usize) {
    let Blocks { unpacker, factors, a, sums, .. } = work;
    let (x, a): (X, &[Rounded]) = (X::detect().expect("the kernel is available"), a.as_chunks().0);
    x.vectorize(
        #[inline(always)]
        || {
            let (isa, mut planes) = (x.isa(), unpacker.planes::<_, F>(x.isa(), codes));
            for (index, a) in a.iter().enumerate() {
                let (spans, offsets) = (factors.of_block(unpacker, index), unpacker.has_offsets.then_some(a));
                for vector in 0..MAX_LANES / X::Isa::WORDS {
                    let (mut scaled, mut dots) = (Floats::<X::Isa>::zeroed(), Words::<X::Isa>::zeroed());
                    planes.read::<true>(
                        first + index,
                        vector,
                        IS_B_SIGNED,
                        #[inline(always)]
                        |part, words| {
                            let mut sum = Words::<X::Isa>::zeroed();
                            for (&a, words) in a.as_chunks::<4>().0[part].iter().zip(words) {
                                sum = x.mul_add(isa.splat(a.cast_signed()), words, sum);
                            }
                            dots = Simd::<i32>::add(isa, dots, sum);
                            let span = part >> spans.shift;
                            let may_end = F::IS_IN_ORDER || part % 2 == 1;
                            if may_end && (part + 1) >> spans.shift > span && span < spans.scales.len() {
                                let sum =
                                    Simd::<i32>::add(isa, dots, isa.splat(a[STARTS + span].cast_signed()));
                                (scaled, dots) = (
                                    add_span(isa, scaled, sum, (spans, span, vector), offsets),
                                    Zeroable::zeroed(),
                                );
                            }
                        },
                    );
                    let total = fma(isa, scaled, isa.splat(f32::from_bits(a[SCALE])), load(&sums[0], vector));
                    store(&mut sums[0], vector, total);
                }
            }
        },
    );
}
