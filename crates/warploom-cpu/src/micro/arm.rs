//! Arm's dot products of four bytes. Their intrinsics are not stable, so they are inline assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use warploom_core::DType;

use super::MicroKernel;
use super::vector::{Instruction, with_dots};
use crate::simd::neon::Neon;
use crate::simd::{Extension, InstructionSet, Processor};

/// Those that belong to `set`.
pub(super) fn records(set: InstructionSet) -> &'static [MicroKernel] {
    match set.extension {
        Extension::DotProducts => {
            const { &[with_dots::<Dot<true>>([DType::I8; 2]), with_dots::<Dot<false>>([DType::U8; 2])] }
        }
        _ => &[],
    }
}

/// `sdot` or `udot`, which wrap.
#[derive(Clone, Copy)]
struct Dot<const IS_SIGNED: bool>(Neon);

impl<const IS_SIGNED: bool> Instruction for Dot<IS_SIGNED> {
    type Word = i32;
    type Isa = Neon;

    fn detect() -> Option<Self> {
        Neon::detect().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Self)
    }

    #[inline(always)]
    fn isa(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn mul_add(self, a: int32x4_t, b: int32x4_t, c: int32x4_t) -> int32x4_t {
        // SAFETY: `self` exists only where the instructions do.
        unsafe { dot::<IS_SIGNED>(a, b, c) }
    }

    #[inline(always)]
    fn flip(self, vector: int32x4_t, mask: u8) -> int32x4_t {
        // SAFETY: as above.
        unsafe { veorq_s32(vector, vreinterpretq_s32_u8(vdupq_n_u8(mask))) }
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn dot<const IS_SIGNED: bool>(a: int32x4_t, b: int32x4_t, mut c: int32x4_t) -> int32x4_t {
    macro_rules! instruction {
        ($name:literal) => {
            // SAFETY: it touches only these registers.
            unsafe {
                asm!(
                    concat!($name, " {:v}.4s, {:v}.16b, {:v}.16b"),
                    inout(vreg) c,
                    in(vreg) a,
                    in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                )
            }
        };
    }
    if IS_SIGNED {
        instruction!("sdot");
    } else {
        instruction!("udot");
    }
    c
}
