//! Arm's dot products and small matrices, of bytes and of bf16. Their intrinsics are not stable, so they are inline
//! assembly.

mod matrix;

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use warploom_core::DType::{BF16, I8, U8};

use super::vector::{Instruction, with_dots};
use super::{BlockKernel, MicroKernel, blocks};
use crate::simd::neon::Neon;
use crate::simd::{Extension, InstructionSet, Processor};
use matrix::Matrices;

/// Those that belong to `set`.
pub(super) fn micro_kernels(set: InstructionSet) -> &'static [MicroKernel] {
    match set.extension {
        Extension::Matrices => {
            const {
                &[
                    // Apple's cores are reported to multiply bf16 no faster than f32.
                    MicroKernel {
                        is_quick: || !cfg!(target_vendor = "apple"),
                        ..matrix::record::<Bf16>([BF16; 2])
                    },
                    matrix::record::<I8mm<true>>([I8; 2]),
                    matrix::record::<I8mm<false>>([U8; 2]),
                ]
            }
        }
        Extension::DotProducts => {
            const { &[with_dots::<Dot<true>>([I8; 2]), with_dots::<Dot<false>>([U8; 2])] }
        }
        _ => &[],
    }
}

/// The kernels of `set` that round A.
pub(super) fn rounding(set: InstructionSet) -> &'static [BlockKernel] {
    match set.extension {
        Extension::Matrices | Extension::DotProducts => const { &[blocks::rounding::<Dot<true>>(u8::MAX)] },
        _ => &[],
    }
}

/// Declares a function for each instruction that needs `$feature`, and adds to its first register a product of two
/// more.
macro_rules! instructions {
    ($feature:literal, $vector:ty, $($name:ident: $text:literal),+) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(a: $vector, b: $vector, mut c: $vector) -> $vector {
            // SAFETY: it touches only these registers.
            unsafe { asm!($text, inout(vreg) c, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags)) };
            c
        }
    )+};
}

instructions!("dotprod", int32x4_t, sdot: "sdot {:v}.4s, {:v}.16b, {:v}.16b", udot: "udot {:v}.4s, {:v}.16b, {:v}.16b");
instructions!("i8mm", int32x4_t, smmla: "smmla {:v}.4s, {:v}.16b, {:v}.16b", ummla: "ummla {:v}.4s, {:v}.16b, {:v}.16b");
instructions!("bf16", float32x4_t, bfdot: "bfdot {:v}.4s, {:v}.8h, {:v}.8h", bfmmla: "bfmmla {:v}.4s, {:v}.8h, {:v}.8h");

/// Runs `$body` with `$feature` enabled, which the processor must have.
macro_rules! enable {
    ($feature:literal, $body:expr) => {{
        #[target_feature(enable = $feature)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        enabled($body)
    }};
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
        // SAFETY: `detect` found this feature.
        unsafe { enable!("dotprod", body) }
    }

    #[inline(always)]
    fn mul_add(self, a: int32x4_t, b: int32x4_t, c: int32x4_t) -> int32x4_t {
        // SAFETY: `self` exists only where the instructions do.
        unsafe { if IS_SIGNED { sdot(a, b, c) } else { udot(a, b, c) } }
    }

    #[inline(always)]
    fn flip(self, vector: int32x4_t, mask: u8) -> int32x4_t {
        // SAFETY: as above.
        unsafe { veorq_s32(vector, vreinterpretq_s32_u8(vdupq_n_u8(mask))) }
    }
}

/// The same on a processor that also has `smmla` and `ummla`.
#[derive(Clone, Copy)]
struct I8mm<const IS_SIGNED: bool>(Dot<IS_SIGNED>);

impl<const IS_SIGNED: bool> Matrices for I8mm<IS_SIGNED> {
    type Dots = Dot<IS_SIGNED>;

    fn detect() -> Option<Self> {
        Dot::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(Self)
    }

    #[inline(always)]
    fn dots(self) -> Self::Dots {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found this feature.
        unsafe { enable!("i8mm", body) }
    }

    #[inline(always)]
    fn multiply(self, a: int32x4_t, b: int32x4_t, c: int32x4_t) -> int32x4_t {
        // SAFETY: `self` exists only where the instructions do.
        unsafe { if IS_SIGNED { smmla(a, b, c) } else { ummla(a, b, c) } }
    }
}

/// `bfdot` and `bfmmla`, which flush subnormals and round to odd.
#[derive(Clone, Copy)]
struct Bf16(Neon);

impl Instruction for Bf16 {
    type Word = f32;
    type Isa = Neon;

    fn detect() -> Option<Self> {
        Neon::detect().filter(|_| is_aarch64_feature_detected!("bf16")).map(Self)
    }

    #[inline(always)]
    fn isa(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found this feature.
        unsafe { enable!("bf16", body) }
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: `self` exists only where the instruction does.
        unsafe { bfdot(a, b, c) }
    }
}

impl Matrices for Bf16 {
    type Dots = Self;

    fn detect() -> Option<Self> {
        Instruction::detect()
    }

    #[inline(always)]
    fn dots(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        Instruction::vectorize(self, body)
    }

    #[inline(always)]
    fn multiply(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: `self` exists only where the instruction does.
        unsafe { bfmmla(a, b, c) }
    }
}
