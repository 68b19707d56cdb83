//! Operations on the bits of 32-bit words. Left to itself, the compiler vectorises a chain of them across the wrong
//! axis.

use bytemuck::cast;

use super::Simd;
use super::portable::Portable;

/// A vector of words, and one of as many f32.
pub(crate) type Words<I> = <I as Simd<i32>>::Vector;
pub(crate) type Floats<I> = <I as Simd<f32>>::Vector;

/// What an instruction set does with vectors of words. A shift's `count` is below 32.
pub(crate) trait Bits: Simd<i32> + Simd<f32> {
    /// The words in a vector.
    const WORDS: usize = size_of::<Words<Self>>() / 4;

    fn and(self, words: Words<Self>, mask: u32) -> Words<Self>;
    fn or(self, words: Words<Self>, others: Words<Self>) -> Words<Self>;
    fn xor(self, words: Words<Self>, mask: u32) -> Words<Self>;
    fn left(self, words: Words<Self>, count: u32) -> Words<Self>;
    fn right(self, words: Words<Self>, count: u32) -> Words<Self>;
    /// As [`right`](Self::right), and keeps the sign.
    fn right_signed(self, words: Words<Self>, count: u32) -> Words<Self>;
    /// The signed `words` as numbers.
    fn to_floats(self, words: Words<Self>) -> Floats<Self>;
    fn times(self, a: Floats<Self>, b: Floats<Self>) -> Floats<Self>;
    /// The entry of `table` for each byte of `words`, which is below 16.
    fn look_up_bytes(self, table: [u8; 16], words: Words<Self>) -> Words<Self>;
    /// The even words of `a` and then of `b`, and the odd ones.
    fn unzip_words(self, a: Words<Self>, b: Words<Self>) -> [Words<Self>; 2];
}

/// Implements [`Bits`] from an expression for each method, in order.
macro_rules! bits {
    ($isa:ty, |$x:ident, $y:ident, $mask:ident, $count:ident, $table:ident| $and:expr, $or:expr, $xor:expr, $left:expr, $right:expr,
        $right_signed:expr, $to_floats:expr, $times:expr, $look_up:expr, $unzip:expr $(,)?) => {
        impl Bits for $isa {
            method!(and($x: Words<Self>, $mask: u32) -> Words<Self>, $and);
            method!(or($x: Words<Self>, $y: Words<Self>) -> Words<Self>, $or);
            method!(xor($x: Words<Self>, $mask: u32) -> Words<Self>, $xor);
            method!(left($x: Words<Self>, $count: u32) -> Words<Self>, $left);
            method!(right($x: Words<Self>, $count: u32) -> Words<Self>, $right);
            method!(right_signed($x: Words<Self>, $count: u32) -> Words<Self>, $right_signed);
            method!(to_floats($x: Words<Self>) -> Floats<Self>, $to_floats);
            method!(times($x: Floats<Self>, $y: Floats<Self>) -> Floats<Self>, $times);
            method!(look_up_bytes($table: [u8; 16], $x: Words<Self>) -> Words<Self>, $look_up);
            method!(unzip_words($x: Words<Self>, $y: Words<Self>) -> [Words<Self>; 2], $unzip);
        }
    };
}

macro_rules! method {
    ($name:ident($($parameter:ident: $type:ty),+) -> $result:ty, $body:expr) => {
        #[inline(always)]
        #[allow(unused_unsafe, reason = "plain code needs none")]
        fn $name(self, $($parameter: $type),+) -> $result {
            // SAFETY: `self` exists only where the instructions do.
            unsafe { $body }
        }
    };
}

bits!(
    Portable,
    |x, y, mask, count, table| x.map(|word| word & mask.cast_signed()),
    std::array::from_fn(|lane| x[lane] | y[lane]),
    x.map(|word| word ^ mask.cast_signed()),
    x.map(|word| word << count),
    x.map(|word| (word.cast_unsigned() >> count).cast_signed()),
    x.map(|word| word >> count),
    x.map(|word| word as f32),
    std::array::from_fn(|lane| x[lane] * y[lane]),
    cast(cast::<_, [u8; 16]>(x).map(|byte| table[usize::from(byte & 15)])),
    [[x[0], x[2], y[0], y[2]], [x[1], x[3], y[1], y[3]]],
);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::simd::x86::{Avx2, Avx512};

    const UNZIPPED: [[u32; 16]; 2] = [
        [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30],
        [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31],
    ];

    bits!(
        Avx512,
        |x, y, mask, count, table| _mm512_and_si512(x, _mm512_set1_epi32(mask.cast_signed())),
        _mm512_or_si512(x, y),
        _mm512_xor_si512(x, _mm512_set1_epi32(mask.cast_signed())),
        _mm512_sllv_epi32(x, _mm512_set1_epi32(count.cast_signed())),
        _mm512_srlv_epi32(x, _mm512_set1_epi32(count.cast_signed())),
        _mm512_srav_epi32(x, _mm512_set1_epi32(count.cast_signed())),
        _mm512_cvtepi32_ps(x),
        _mm512_mul_ps(x, y),
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), x),
        [
            _mm512_permutex2var_epi32(x, cast(UNZIPPED[0]), y),
            _mm512_permutex2var_epi32(x, cast(UNZIPPED[1]), y)
        ],
    );

    bits!(
        Avx2,
        |x, y, mask, count, table| _mm256_and_si256(x, _mm256_set1_epi32(mask.cast_signed())),
        _mm256_or_si256(x, y),
        _mm256_xor_si256(x, _mm256_set1_epi32(mask.cast_signed())),
        _mm256_sllv_epi32(x, _mm256_set1_epi32(count.cast_signed())),
        _mm256_srlv_epi32(x, _mm256_set1_epi32(count.cast_signed())),
        _mm256_srav_epi32(x, _mm256_set1_epi32(count.cast_signed())),
        _mm256_cvtepi32_ps(x),
        _mm256_mul_ps(x, y),
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), x),
        [
            _mm256_permute4x64_epi64::<0b11_01_10_00>(cast(_mm256_shuffle_ps::<0b10_00_10_00>(
                cast(x),
                cast(y)
            ))),
            _mm256_permute4x64_epi64::<0b11_01_10_00>(cast(_mm256_shuffle_ps::<0b11_01_11_01>(
                cast(x),
                cast(y)
            ))),
        ],
    );
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use super::*;

    bits!(
        crate::simd::neon::Neon,
        |x, y, mask, count, table| vandq_s32(x, vdupq_n_s32(mask.cast_signed())),
        vorrq_s32(x, y),
        veorq_s32(x, vdupq_n_s32(mask.cast_signed())),
        vshlq_s32(x, vdupq_n_s32(count.cast_signed())),
        cast(vshlq_u32(cast(x), vdupq_n_s32(-count.cast_signed()))),
        vshlq_s32(x, vdupq_n_s32(-count.cast_signed())),
        vcvtq_f32_s32(x),
        vmulq_f32(x, y),
        cast(vqtbl1q_u8(cast(table), cast(x))),
        [vuzp1q_s32(x, y), vuzp2q_s32(x, y)],
    );
}
