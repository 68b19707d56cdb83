//! AVX2 with FMA and F16C, AVX-512, and their extensions.

use std::arch::x86_64::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::cast;

use super::portable::array_vectors;
use super::{Bits, Processor, load_by_copy, vectors};

/// Declares a type whose values prove that the processor has some features, which may include those of a base.
macro_rules! features {
    ($name:ident $(: $base:ident)?, [$($feature:tt),+]) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            #[inline]
            pub(crate) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+ $(&& $base::detect().is_some())?).then_some(Self(()))
            }

            /// As [`Processor::vectorize`].
            #[inline(always)]
            pub(crate) fn enable<R>(self, body: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `detect` found these features.
                unsafe { enabled(body) }
            }

            $(
                #[inline(always)]
                pub(crate) fn base(self) -> $base {
                    $base(())
                }
            )?
        }
    };
}

features!(Avx2, ["avx2", "fma", "f16c"]);
features!(AvxVnni: Avx2, ["avx2", "fma", "f16c", "avxvnni"]);
features!(Avx512, ["avx512f", "avx512bw", "avx512dq", "avx512vl"]);
features!(Avx512Vnni: Avx512, ["avx512bw", "avx512dq", "avx512vl", "avx512vnni"]);
features!(Avx512Bf16: Avx512, ["avx512bw", "avx512dq", "avx512vl", "avx512bf16"]);

/// The bytes of a core's L2, or 0 if the processor does not say. A virtual machine takes microseconds to answer.
pub(super) fn l2_bytes() -> usize {
    const CACHE_LEAF: u32 = 0x8000_0006;
    static KNOWN: AtomicUsize = AtomicUsize::new(usize::MAX);
    if KNOWN.load(Relaxed) == usize::MAX {
        let kibibytes = if __cpuid(1 << 31).eax >= CACHE_LEAF { __cpuid(CACHE_LEAF).ecx >> 16 } else { 0 };
        KNOWN.store((kibibytes as usize) << 10, Relaxed);
    }
    KNOWN.load(Relaxed)
}

#[inline(always)]
pub(super) fn prefetch<const HINT: i32>(address: *const i8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<HINT>(address) }
}

macro_rules! processor {
    ($name:ident, tile: $rows:literal x $vectors:literal, dots: $dots:literal, $widen_f16:ident, $look_up:ident, $widen_unzipped:ident $(, $more:ident)?) => {
        impl Processor for $name {
            const TILE_ROWS: usize = $rows;
            const TILE_VECTORS: usize = $vectors;
            const DOTS_ROWS: usize = $dots;

            #[inline]
            fn detect() -> Option<Self> {
                Self::detect()
            }

            #[inline(always)]
            fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
                self.enable(body)
            }

            #[inline(always)]
            fn widen_f16(self, halves: [u16; 16]) -> [f32; 16] {
                $widen_f16(self, halves)
            }

            #[inline(always)]
            fn look_up(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
                $look_up(self, table, bytes)
            }

            $($more!();)?

            #[inline(always)]
            fn widen_unzipped(self, bytes: [u8; 16]) -> [f32; 16] {
                $widen_unzipped(self, bytes)
            }

            #[inline(always)]
            fn unzip(self, bytes: [u8; 16]) -> [u8; 16] {
                let order = [0_u8, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
                // SAFETY: `self` exists only where the instruction does.
                cast(unsafe { _mm_shuffle_epi8(cast(bytes), cast(order)) })
            }
        }
    };
}

/// With a run's even steps in one vector and its odd ones in the other, a code's word is already in the right lane.
macro_rules! arranged_512 {
    () => {
        #[inline(always)]
        fn look_up_arranged(self, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
            let [even, odd]: [__m512i; 2] =
                cast([[0_u32; 4], [4; 4], [8; 4], [12; 4], [16; 4], [20; 4], [24; 4], [28; 4]]);
            // SAFETY: `self` exists only where the instructions do.
            unsafe {
                let (table, codes) = (cast(table), _mm512_broadcast_i32x4(cast(*bytes)));
                cast([
                    _mm512_permutexvar_ps(_mm512_srlv_epi32(codes, even), table),
                    _mm512_permutexvar_ps(_mm512_srlv_epi32(codes, odd), table),
                ])
            }
        }

        #[inline(always)]
        fn arrange(self, [first, second]: [[f32; 16]; 2]) -> [[f32; 16]; 2] {
            cast(self.unzip_words(cast(first), cast(second)))
        }
    };
}

// A tile takes three quarters of the registers, which leaves room for one step of B and an element of A.
processor!(Avx2, tile: 6 x 2, dots: 2, widen_in_halves, look_up_in_halves, unzip_in_halves);
processor!(Avx512, tile: 6 x 4, dots: 6, widen_at_once, look_up_at_once, unzip_at_once, arranged_512);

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
    // SAFETY: an `Avx2` exists only where the instructions do.
    unsafe {
        let mut codes = _mm256_cvtepu16_epi32(cast(*bytes));
        for entries in &mut entries {
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            *entries = _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, codes),
                _mm256_permutevar8x32_ps(high, codes),
                is_high,
            );
            codes = _mm256_srli_epi32::<4>(codes);
        }
    }
    cast(entries)
}

#[inline(always)]
fn look_up_at_once(_: Avx512, table: [f32; 16], bytes: &[u8; 16]) -> [[f32; 16]; 2] {
    // SAFETY: an `Avx512` exists only where the instructions do.
    unsafe {
        let twice = _mm512_cvtepu16_epi32(_mm256_broadcastsi128_si256(cast(*bytes)));
        let (table, codes) = (cast(table), _mm512_srlv_epi32(twice, cast([[0_u32; 8], [4; 8]])));
        cast([
            _mm512_permutexvar_ps(codes, table),
            _mm512_permutexvar_ps(_mm512_srli_epi32::<8>(codes), table),
        ])
    }
}

#[inline(always)]
fn unzip_in_halves(_: Avx2, bytes: [u8; 16]) -> [f32; 16] {
    // SAFETY: an `Avx2` exists only where the instructions do.
    unsafe {
        let pairs = _mm256_cvtepu16_epi32(cast(bytes));
        let (even, odd) = (_mm256_and_si256(pairs, _mm256_set1_epi32(0xff)), _mm256_srli_epi32::<8>(pairs));
        cast([_mm256_cvtepi32_ps(even), _mm256_cvtepi32_ps(odd)])
    }
}

#[inline(always)]
fn unzip_at_once(_: Avx512, bytes: [u8; 16]) -> [f32; 16] {
    // A shuffle gives zero where its index has the top bit.
    let order = [0_u32, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
    // SAFETY: an `Avx512` exists only where the instructions do.
    unsafe {
        let order = _mm512_or_si512(cast(order), _mm512_set1_epi32(!0xff));
        cast(_mm512_cvtepi32_ps(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(bytes)), order)))
    }
}

/// AVX2 masks whole words only, and some processors are slow at it.
macro_rules! partial_256 {
    () => {
        #[inline(always)]
        fn load_partial(self, bytes: &[u8]) -> Self::Vector {
            if !bytes.len().is_multiple_of(4) {
                return load_by_copy(bytes);
            }
            // SAFETY: `self` exists only where the instruction does, and the mask keeps it within the slice.
            cast(unsafe { _mm256_maskload_epi32(bytes.as_ptr().cast(), word_mask(self, bytes.len())) })
        }

        #[inline(always)]
        fn store_partial(self, vector: Self::Vector, bytes: &mut [u8]) {
            if bytes.len() == size_of_val(&vector) {
                return bytes.copy_from_slice(bytemuck::bytes_of(&vector));
            }
            // SAFETY: as above.
            unsafe {
                _mm256_maskstore_epi32(bytes.as_mut_ptr().cast(), word_mask(self, bytes.len()), cast(vector))
            }
        }
    };
}

#[inline(always)]
fn word_mask(_: Avx2, bytes: usize) -> __m256i {
    // SAFETY: an `Avx2` exists only where the instructions do.
    unsafe {
        _mm256_cmpgt_epi32(_mm256_set1_epi32((bytes / 4).min(8) as i32), cast([0, 1, 2, 3, 4, 5, 6, 7]))
    }
}

macro_rules! partial_512 {
    () => {
        #[inline(always)]
        fn load_partial(self, bytes: &[u8]) -> Self::Vector {
            // SAFETY: `self` exists only where the instruction does, and the mask keeps it within the slice.
            cast(unsafe { _mm512_maskz_loadu_epi8(byte_mask(bytes.len()), bytes.as_ptr().cast()) })
        }

        #[inline(always)]
        fn store_partial(self, vector: Self::Vector, bytes: &mut [u8]) {
            // SAFETY: as above.
            unsafe {
                _mm512_mask_storeu_epi8(bytes.as_mut_ptr().cast(), byte_mask(bytes.len()), cast(vector))
            }
        }
    };
}

/// These shuffles overwrite no input and need no indices, unlike those that interleave whole vectors.
macro_rules! transpose_512 {
    () => {
        #[inline(always)]
        fn transpose(self, square: &mut [Self::Vector; 16]) {
            let mut rows: [__m512i; 16] = cast(*square);
            macro_rules! exchange {
                ($distance:literal, $low:expr, $high:expr) => {
                    for pair in 0..8 {
                        let row = pair + pair / $distance * $distance;
                        let (x, y) = (rows[row], rows[row + $distance]);
                        // SAFETY: `self` exists only where the instructions do.
                        (rows[row], rows[row + $distance]) = unsafe { ($low(x, y), $high(x, y)) };
                    }
                };
            }
            exchange!(1, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
            exchange!(2, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64);
            exchange!(4, _mm512_shuffle_i32x4::<0b10_00_10_00>, _mm512_shuffle_i32x4::<0b11_01_11_01>);
            exchange!(8, _mm512_shuffle_i32x4::<0b10_00_10_00>, _mm512_shuffle_i32x4::<0b11_01_11_01>);
            // The first two steps leave the two low bits of a row's index exchanged.
            for first in [0, 4, 8, 12] {
                rows.swap(first + 1, first + 2);
            }
            *square = cast(rows);
        }
    };
}

#[inline(always)]
fn byte_mask(bytes: usize) -> u64 {
    if bytes < 64 { (1 << bytes) - 1 } else { u64::MAX }
}

// AVX2 unpacks within each half of a vector, so the halves are then exchanged.
vectors!(
    Avx2,
    f32,
    __m256,
    _mm256_set1_ps,
    _mm256_add_ps,
    _mm256_fmadd_ps,
    |a, b| {
        let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
    },
    partial_256
);
vectors!(
    Avx2,
    f64,
    __m256d,
    _mm256_set1_pd,
    _mm256_add_pd,
    _mm256_fmadd_pd,
    |a, b| {
        let (low, high) = (_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
        [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
    },
    partial_256
);
vectors!(
    Avx2,
    i32,
    __m256i,
    _mm256_set1_epi32,
    _mm256_add_epi32,
    mul_add_256,
    |a, b| {
        let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
        [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
    },
    partial_256
);
array_vectors!(Avx2: [i64; 4]);

#[inline]
#[target_feature(enable = "avx2")]
fn mul_add_256(a: __m256i, b: __m256i, c: __m256i) -> __m256i {
    _mm256_add_epi32(_mm256_mullo_epi32(a, b), c)
}

const ZIPPED: [[u32; 16]; 2] = [
    [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23],
    [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31],
];

vectors!(
    Avx512,
    f32,
    __m512,
    _mm512_set1_ps,
    _mm512_add_ps,
    _mm512_fmadd_ps,
    |a, b| [_mm512_permutex2var_ps(a, cast(ZIPPED[0]), b), _mm512_permutex2var_ps(a, cast(ZIPPED[1]), b)],
    partial_512,
    transpose_512
);
vectors!(
    Avx512,
    f64,
    __m512d,
    _mm512_set1_pd,
    _mm512_add_pd,
    _mm512_fmadd_pd,
    |a, b| {
        let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
        let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
        [_mm512_permutex2var_pd(a, low, b), _mm512_permutex2var_pd(a, high, b)]
    },
    partial_512
);
vectors!(
    Avx512,
    i32,
    __m512i,
    _mm512_set1_epi32,
    _mm512_add_epi32,
    mul_add_512,
    |a, b| [
        _mm512_permutex2var_epi32(a, cast(ZIPPED[0]), b),
        _mm512_permutex2var_epi32(a, cast(ZIPPED[1]), b)
    ],
    partial_512,
    transpose_512
);
array_vectors!(Avx512: [i64; 8]);

#[inline]
#[target_feature(enable = "avx512f")]
fn mul_add_512(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
    _mm512_add_epi32(_mm512_mullo_epi32(a, b), c)
}
