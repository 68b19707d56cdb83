//! AVX2 with FMA and F16C, and AVX-512.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::portable::array_vectors;
use super::{Processor, vectors};

/// Declares an instruction set from the features that it needs.
macro_rules! processor {
    ($name:ident, [$($feature:tt),+], tile: $rows:literal x $vectors:literal, $widen_f16:ident, $look_up:ident) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl Processor for $name {
            const TILE_ROWS: usize = $rows;
            const TILE_VECTORS: usize = $vectors;

            #[inline(always)]
            fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `detect` found these features.
                unsafe { enabled(body) }
            }

            #[inline(always)]
            fn prefetch<T>(self, address: *const T) {
                // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
            }

            #[inline(always)]
            fn prefetch_far<T>(self, address: *const T) {
                // SAFETY: as above.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }

            #[inline(always)]
            fn widen_f16(self, halves: [u16; 16]) -> [f32; 16] {
                $widen_f16(self, halves)
            }

            #[inline(always)]
            fn look_up(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
                $look_up(self, table, bytes)
            }
        }
    };
}

// A tile takes three quarters of the registers, which leaves room for one step of B and an element of A.
processor!(Avx2, ["avx2", "fma", "f16c"], tile: 6 x 2, widen_in_halves, look_up_in_halves);
processor!(Avx512, ["avx512f", "avx512bw", "avx512dq", "avx512vl"], tile: 6 x 4, widen_at_once, look_up_at_once);

#[inline(always)]
fn widen_in_halves(_: Avx2, halves: [u16; 16]) -> [f32; 16] {
    let [low, high]: [__m128i; 2] = cast(halves);
    // SAFETY: an `Avx2` exists only where the instructions do.
    unsafe { cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]) }
}

#[inline(always)]
fn widen_at_once(_: Avx512, halves: [u16; 16]) -> [f32; 16] {
    // SAFETY: an `Avx512` exists only where the instructions do.
    unsafe { cast(_mm512_cvtph_ps(cast(halves))) }
}

#[inline(always)]
fn look_up_in_halves(_: Avx2, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
    let [low, high]: [__m256; 2] = cast(table);
    let mut entries = [low; 4];
    // SAFETY: an `Avx2` exists only where the instructions do, and each load takes 8 of the bytes.
    unsafe {
        for (index, entries) in entries.iter_mut().enumerate() {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[index % 2 * 8..].as_ptr().cast()));
            let codes = if index < 2 { bytes } else { _mm256_srli_epi32::<4>(bytes) };
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            *entries = _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, codes),
                _mm256_permutevar8x32_ps(high, codes),
                is_high,
            );
        }
    }
    cast(entries)
}

#[inline(always)]
fn look_up_at_once(_: Avx512, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
    // SAFETY: an `Avx512` exists only where the instructions do, and the load takes the 16 bytes.
    unsafe {
        let (table, codes) = (cast(table), _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())));
        cast([
            _mm512_permutexvar_ps(codes, table),
            _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(codes), table),
        ])
    }
}

// AVX2 unpacks within each half of a vector, so the halves are then exchanged.
vectors!(Avx2, f32, __m256, _mm256_set1_ps, _mm256_fmadd_ps, |a, b| {
    let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
});
vectors!(Avx2, f64, __m256d, _mm256_set1_pd, _mm256_fmadd_pd, |a, b| {
    let (low, high) = (_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
    [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
});
array_vectors!(Avx2: [i32; 8], [i64; 2]);

vectors!(Avx512, f32, __m512, _mm512_set1_ps, _mm512_fmadd_ps, |a, b| {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
});
vectors!(Avx512, f64, __m512d, _mm512_set1_pd, _mm512_fmadd_pd, |a, b| {
    let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
    let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
    [_mm512_permutex2var_pd(a, low, b), _mm512_permutex2var_pd(a, high, b)]
});
array_vectors!(Avx512: [i32; 16], [i64; 8]);
