//! AVX2's look-up of 4-bit codes in a table of 16-bit floats.
//!
//! AVX2 permutes only 8 floats at once, but shuffles 16 bytes. So the table is kept as two tables, of its low bytes
//! and of its high ones, and two shuffles serve a whole run.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Format;
use super::decoders::{Decoder, Floats, accumulate};
use crate::simd::x86::Avx2;

/// The entries are f16, or else bf16.
#[derive(Clone, Copy)]
pub(super) struct Shuffles<const IS_F16: bool>(pub Avx2);

impl<const IS_F16: bool> Shuffles<IS_F16> {
    /// Adding 2¹⁶ times a number pushes out all but 8 of its bits, and ties go to even.
    #[inline(always)]
    fn to_bf16(self, weights: __m256) -> __m256i {
        // SAFETY: `self` exists only where the instructions do.
        unsafe {
            let shifter = _mm256_set1_ps(65536.0);
            cast(_mm256_fnmadd_ps(weights, shifter, _mm256_fmadd_ps(weights, shifter, weights)))
        }
    }
}

impl<const IS_F16: bool> Decoder for Shuffles<IS_F16> {
    type Codes = [u8; 16];
    type Group = [__m256i; 2];
    type Run = Floats;
    type Isa = Avx2;

    #[inline(always)]
    fn isa(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn accumulate(self, accumulator: __m256, a: &Floats, b: &Floats) -> __m256 {
        accumulate(self.0, accumulator, a, b)
    }

    /// Rounds a group's weights under a scale [in range](Format::are_in_range), and splits them into two tables of
    /// bytes. Each half of a vector has a whole table, since a shuffle stays within its half.
    #[inline(always)]
    fn group(self, format: &Format, scale: f32, zero: f32) -> [__m256i; 2] {
        let [first, second]: [__m256; 2] = cast(format.weights(scale, zero));
        // SAFETY: `self` exists only where the instructions do.
        unsafe {
            if IS_F16 {
                let rounded = _mm256_set_m128i(
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(second),
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(first),
                );
                let split = _mm256_shuffle_epi8(rounded, cast([LOW_THEN_HIGH; 2]));
                [
                    _mm256_permute4x64_epi64::<0b10_00_10_00>(split),
                    _mm256_permute4x64_epi64::<0b11_01_11_01>(split),
                ]
            } else {
                let rounded =
                    _mm256_or_si256(_mm256_srli_epi32::<16>(self.to_bf16(first)), self.to_bf16(second));
                let split = _mm256_shuffle_epi8(rounded, cast([TRANSPOSED; 2]));
                [
                    _mm256_permutevar8x32_epi32(split, cast([[0, 4, 2, 6]; 2])),
                    _mm256_permutevar8x32_epi32(split, cast([[1, 5, 3, 7]; 2])),
                ]
            }
        }
    }

    #[inline(always)]
    fn decode(self, _: &Format, &[low, high]: &[__m256i; 2], bytes: &[u8; 16]) -> Floats {
        // SAFETY: as above.
        unsafe {
            let bytes = _mm256_broadcastsi128_si256(cast(*bytes));
            // The codes are put where widening will leave their entries in order.
            let order = if IS_F16 { UNZIPPED } else { DOUBLED };
            let codes = _mm256_srlv_epi64(_mm256_shuffle_epi8(bytes, cast(order)), cast([0_u64, 4, 0, 4]));
            let codes = _mm256_and_si256(codes, _mm256_set1_epi8(15));
            let (low, high) = (_mm256_shuffle_epi8(low, codes), _mm256_shuffle_epi8(high, codes));
            let (first, second) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
            if IS_F16 {
                cast([
                    _mm256_cvtph_ps(_mm256_castsi256_si128(first)),
                    _mm256_cvtph_ps(_mm256_castsi256_si128(second)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(first)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(second)),
                ])
            } else {
                let upper = _mm256_set1_epi32(-1 << 16);
                cast([
                    _mm256_slli_epi32::<16>(first),
                    _mm256_slli_epi32::<16>(second),
                    _mm256_and_si256(first, upper),
                    _mm256_and_si256(second, upper),
                ])
            }
        }
    }
}

/// Shuffles of bytes: of 8 pairs into two tables, and of 4 words into four.
const LOW_THEN_HIGH: [u8; 16] = [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
const TRANSPOSED: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
/// Shuffles that give each half of a vector 8 of a run's bytes twice: the even or the odd ones, and the first or the
/// last.
const UNZIPPED: [[[u8; 8]; 2]; 2] = [[[0, 2, 4, 6, 8, 10, 12, 14]; 2], [[1, 3, 5, 7, 9, 11, 13, 15]; 2]];
const DOUBLED: [[[u8; 8]; 2]; 2] = [[[0, 1, 2, 3, 4, 5, 6, 7]; 2], [[8, 9, 10, 11, 12, 13, 14, 15]; 2]];
