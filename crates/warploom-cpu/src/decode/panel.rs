//! Writes a weight's [`Block`]s out as a micro-kernel's panel, which also has a lane for each of the weight's rows.

use bytemuck::{bytes_of, pod_read_unaligned};
use warploom_core::DType;

use super::blocks::{BLOCK, Block, PART, load, step_of};
use super::{Codes, Factors, Spans};
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::simd::{Bits, Floats, Simd, Words, vectorized};

/// Room for the blocks and the factors that become a panel.
pub(crate) struct PanelWriter([Block; 1], Factors);

impl PanelWriter {
    pub(crate) const ZEROS: Self = Self([Block::ZEROS], Factors::ZEROS);

    /// Writes the weights of `codes`, of at most [`RUN_STEPS`](super::RUN_STEPS), as f32 or as pairs of bf16, in rows
    /// of `words` that are `pitch` bytes apart. The `columns` are whole vectors. What lies beyond K is finite.
    pub(crate) fn write(
        &mut self,
        packer: Packer,
        codes: &Codes,
        [words, columns]: [usize; 2],
        target: &mut [u8],
        pitch: usize,
    ) {
        let (Self(blocks, factors), steps) = (self, &codes.steps);
        let unpacker = codes.unpacker.expect("bytes hold the format's values").signed();
        factors.load(packer.set, &unpacker, codes, steps.start);
        let mut row = 0;
        for index in 0..steps.len().div_ceil(BLOCK) {
            unpacker.unpack(
                packer.set,
                codes,
                steps.start + index * BLOCK,
                blocks,
                &mut Prefetcher::default(),
            );
            let filled = BLOCK.min(steps.len() - index * BLOCK).next_multiple_of(PART) / packer.word_steps();
            let (spans, shape) = (factors.of_block(&unpacker, index), [filled.min(words - row), columns]);
            let target = (&mut target[row * pitch..], pitch);
            match packer.element {
                DType::F32 => {
                    vectorized!(packer.set, |isa| write_block::<_, 1>(isa, &blocks[0], spans, shape, target))
                }
                _ => {
                    vectorized!(packer.set, |isa| write_block::<_, 2>(isa, &blocks[0], spans, shape, target))
                }
            }
            row += shape[0];
        }
        (row..words).for_each(|row| target[row * pitch..][..4 * columns].fill(0));
    }
}

/// Writes the first `rows` words of `block`, each of `STEPS` steps.
#[inline(always)]
fn write_block<I: Bits, const STEPS: usize>(
    isa: I,
    block: &Block,
    spans: Spans,
    [rows, columns]: [usize; 2],
    (target, pitch): (&mut [u8], usize),
) {
    let size = 4 * I::WORDS;
    for vector in 0..columns / I::WORDS {
        for part in 0..rows.div_ceil(PART / STEPS) {
            let factors = [
                load(&spans.scales[part >> spans.shift], vector),
                load(&spans.offsets[part >> spans.shift], vector),
            ];
            for word in 0..4 {
                let words = load(&block.0[part][word], vector);
                // Bytes 0 and 2 are neighbours in K, and so are 1 and 3.
                for byte in 0..4 / STEPS {
                    let (row, weights) = (
                        (part * PART + step_of(word, byte)) / STEPS,
                        Block::weights(isa, words, byte, factors),
                    );
                    if row >= rows {
                        continue;
                    }
                    let target = &mut target[row * pitch + vector * size..][..size];
                    if STEPS == 1 {
                        target.copy_from_slice(bytes_of(&weights));
                    } else {
                        let next = to_bf16(isa, Block::weights(isa, words, byte + 2, factors));
                        target.copy_from_slice(bytes_of(&isa.or(isa.right(to_bf16(isa, weights), 16), next)));
                    }
                }
            }
        }
    }
}

/// The bits of bounded `weights` once they are rounded to bf16. Adding 2¹⁶ times a number pushes out all but 8 of its
/// bits.
#[inline(always)]
fn to_bf16<I: Bits>(isa: I, weights: Floats<I>) -> Words<I> {
    let shifted = Simd::<f32>::mul_add(isa, weights, isa.splat(65536.0_f32), weights);
    let rounded = Simd::<f32>::mul_add(isa, weights, isa.splat(-65536.0_f32), shifted);
    isa.and(pod_read_unaligned(bytes_of(&rounded)), 0xffff_0000)
}
