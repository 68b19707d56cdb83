//! Which instructions a product uses, chosen at run time.

#[cfg(target_arch = "aarch64")]
use std::arch::is_aarch64_feature_detected;

use super::Processor;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};

/// Instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet {
    pub(crate) vectors: Vectors,
    pub(crate) extension: Extension,
}

/// The instructions that convert, pack and finish, and that multiply what the extension does not.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

/// The instructions that multiply bf16 and bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Extension {
    None,
    /// Whichever dot products the vectors have.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    DotProducts,
    /// Those, and AMX.
    #[cfg(target_arch = "x86_64")]
    Amx,
    /// Those, and Arm's instructions for small matrices.
    #[cfg(target_arch = "aarch64")]
    Matrices,
    /// A model of AMX in plain code, which is for tests.
    AmxModel,
}

impl InstructionSet {
    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::real().next().expect("plain code runs anywhere")
    }

    /// All that this processor has, fastest first, and then a model of AMX.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::real().chain([Self { extension: Extension::AmxModel, ..Self::best() }])
    }

    fn real() -> impl Iterator<Item = Self> {
        let with = |vectors: Option<Vectors>, extension| vectors.map(|vectors| Self { vectors, extension });
        #[cfg(target_arch = "x86_64")]
        let (avx512, avx2) = (Avx512::detect().map(Vectors::Avx512), Avx2::detect().map(Vectors::Avx2));
        #[cfg(target_arch = "aarch64")]
        let dots = Neon::detect().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Vectors::Neon);
        let detected = [
            #[cfg(target_arch = "x86_64")]
            with(avx512.filter(|_| crate::micro::has_amx()), Extension::Amx),
            #[cfg(target_arch = "x86_64")]
            with(avx512.filter(|_| Avx512Vnni::detect().is_some()), Extension::DotProducts),
            #[cfg(target_arch = "x86_64")]
            with(avx512, Extension::None),
            #[cfg(target_arch = "x86_64")]
            with(avx2.filter(|_| AvxVnni::detect().is_some()), Extension::DotProducts),
            #[cfg(target_arch = "x86_64")]
            with(avx2, Extension::None),
            #[cfg(target_arch = "aarch64")]
            with(dots.filter(|_| is_aarch64_feature_detected!("i8mm")), Extension::Matrices),
            #[cfg(target_arch = "aarch64")]
            with(dots, Extension::DotProducts),
            #[cfg(target_arch = "aarch64")]
            with(Neon::detect().map(Vectors::Neon), Extension::None),
            with(Portable::detect().map(Vectors::Portable), Extension::None),
        ];
        detected.into_iter().flatten()
    }

    pub(crate) fn name(self) -> &'static str {
        match (self.vectors, self.extension) {
            (_, Extension::AmxModel) => "a model of AMX",
            #[cfg(target_arch = "x86_64")]
            (_, Extension::Amx) => "AVX-512 with AMX",
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(_), Extension::DotProducts) => match Avx512Bf16::detect() {
                Some(_) => "AVX-512 with VNNI and bf16",
                None => "AVX-512 with VNNI",
            },
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(_), _) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2(_), Extension::DotProducts) => "AVX2 with VNNI",
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2(_), _) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            (_, Extension::Matrices) if is_aarch64_feature_detected!("bf16") => "NEON with i8mm and bf16",
            #[cfg(target_arch = "aarch64")]
            (_, Extension::Matrices) => "NEON with i8mm",
            #[cfg(target_arch = "aarch64")]
            (Vectors::Neon(_), Extension::DotProducts) => "NEON with dot products",
            #[cfg(target_arch = "aarch64")]
            (Vectors::Neon(_), _) => "NEON",
            (Vectors::Portable(_), _) => "portable",
        }
    }
}

/// Evaluates `$body` with `$isa` bound to the [`Isa`](super::Isa) inside an [`InstructionSet`].
macro_rules! with_isa {
    ($set:expr, |$isa:ident| $body:expr) => {
        match $set.vectors {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Vectors::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Vectors::Avx2($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Vectors::Neon($isa) => $body,
            $crate::simd::Vectors::Portable($isa) => $body,
        }
    };
}
pub(crate) use with_isa;

/// As [`with_isa`], with `$body` compiled for those instructions.
macro_rules! vectorized {
    ($set:expr, |$isa:ident| $body:expr) => {
        $crate::simd::with_isa!($set, |$isa| $crate::simd::Processor::vectorize(
            $isa,
            #[inline(always)]
            || $body
        ))
    };
    ($set:expr, $body:expr) => {
        $crate::simd::vectorized!($set, |isa| $body)
    };
}
pub(crate) use vectorized;
