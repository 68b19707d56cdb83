//! x86's dot products within a vector's words: AVX-512's of bf16 pairs, and VNNI's of four bytes.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use warploom_core::DType::{BF16, I8, U8};

use super::vector::{Instruction, with_dots};
use super::{BlockKernel, MicroKernel, blocks};
use crate::simd::x86::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
use crate::simd::{Extension, InstructionSet, Vectors};

/// Those that belong to `set`.
pub(super) fn micro_kernels(set: InstructionSet) -> &'static [MicroKernel] {
    match (set.vectors, set.extension) {
        (Vectors::Avx512(_), Extension::DotProducts | Extension::Amx) => {
            const {
                &[
                    // AMD's bf16 dot product has twice the rate of f32, and Intel's two thirds of it.
                    MicroKernel { is_quick: is_amd, ..with_dots::<Avx512Bf16>([BF16; 2]) },
                    with_dots::<Vnni<Avx512Vnni, true>>([I8, U8]),
                    with_dots::<Vnni<Avx512Vnni, false>>([U8, I8]),
                ]
            }
        }
        (Vectors::Avx2(_), Extension::DotProducts) => {
            const { &[with_dots::<Vnni<AvxVnni, true>>([I8, U8]), with_dots::<Vnni<AvxVnni, false>>([U8, I8])] }
        }
        _ => &[],
    }
}

/// The kernels of `set` that round A, fastest first.
pub(super) fn rounding(set: InstructionSet) -> &'static [BlockKernel] {
    match (set.vectors, set.extension) {
        (Vectors::Avx512(_), Extension::DotProducts | Extension::Amx) => {
            const { &[blocks::rounding::<Vnni<Avx512Vnni, true>>(u8::MAX)] }
        }
        (Vectors::Avx2(_), Extension::DotProducts) => {
            const { &[blocks::rounding::<Vnni<AvxVnni, true>>(u8::MAX)] }
        }
        (Vectors::Avx512(_) | Vectors::Avx2(_), _) => const { &[blocks::rounding::<Pairs>(127)] },
        _ => &[],
    }
}

/// Whether AMD made this processor.
pub(crate) fn is_amd() -> bool {
    static KNOWN: Answer = Answer::new();
    KNOWN.get_or(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth")
}

/// As a `OnceLock<bool>`, but with no lock that a forked child could find held. The first answer stands.
pub(super) struct Answer(AtomicU8);

impl Answer {
    const UNKNOWN: u8 = 2;

    pub(super) const fn new() -> Self {
        Self(AtomicU8::new(Self::UNKNOWN))
    }

    pub(super) fn get_or(&self, ask: impl FnOnce() -> bool) -> bool {
        if self.0.load(Relaxed) == Self::UNKNOWN {
            _ = self.0.compare_exchange(Self::UNKNOWN, ask().into(), Relaxed, Relaxed);
        }
        self.0.load(Relaxed) == 1
    }
}

impl Instruction for Avx512Bf16 {
    type Word = f32;
    type Isa = Avx512;

    fn detect() -> Option<Self> {
        Self::detect()
    }

    #[inline(always)]
    fn isa(self) -> Avx512 {
        self.base()
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.enable(body)
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` exists only where the instruction does, and any bits are a vector of either type.
        unsafe { _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a)) }
    }
}

/// `vpdpbusd`, which takes one operand as unsigned and the other as signed, and wraps.
#[derive(Clone, Copy)]
struct Vnni<Features, const IS_A_SIGNED: bool>(Features);

macro_rules! vnni {
    ($features:ident, $isa:ty, $vector:ty, $dot:ident, $xor:ident, $splat:ident) => {
        impl<const IS_A_SIGNED: bool> Instruction for Vnni<$features, IS_A_SIGNED> {
            type Word = i32;
            type Isa = $isa;

            fn detect() -> Option<Self> {
                $features::detect().map(Self)
            }

            #[inline(always)]
            fn isa(self) -> $isa {
                self.0.base()
            }

            #[inline(always)]
            fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
                self.0.enable(body)
            }

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, c: $vector) -> $vector {
                // SAFETY: `self` exists only where the instructions do.
                unsafe { if IS_A_SIGNED { $dot(c, b, a) } else { $dot(c, a, b) } }
            }

            #[inline(always)]
            fn flip(self, vector: $vector, mask: u8) -> $vector {
                // SAFETY: as above.
                unsafe { $xor(vector, $splat(mask.cast_signed())) }
            }
        }
    };
}

vnni!(Avx512Vnni, Avx512, __m512i, _mm512_dpbusd_epi32, _mm512_xor_si512, _mm512_set1_epi8);
vnni!(AvxVnni, Avx2, __m256i, _mm256_dpbusd_avx_epi32, _mm256_xor_si256, _mm256_set1_epi8);

/// AVX2's three instructions for `vpdpbusd` with a signed A. Pairs of products saturate at 16 bits, so B must be below
/// 128.
#[derive(Clone, Copy)]
struct Pairs(Avx2);

impl Instruction for Pairs {
    type Word = i32;
    type Isa = Avx2;

    fn detect() -> Option<Self> {
        Avx2::detect().map(Self)
    }

    #[inline(always)]
    fn isa(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enable(body)
    }

    #[inline(always)]
    fn mul_add(self, a: __m256i, b: __m256i, c: __m256i) -> __m256i {
        // SAFETY: `self` exists only where the instructions do.
        unsafe { _mm256_add_epi32(c, _mm256_madd_epi16(_mm256_maddubs_epi16(b, a), _mm256_set1_epi16(1))) }
    }
}
