//! Arm's 128-bit vectors.

use std::arch::aarch64::*;

use super::portable::array_vectors;
use super::{Processor, vectors};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Processor for Neon {
    const TILE_ROWS: usize = 6;
    const TILE_VECTORS: usize = 4;
    const DOTS_ROWS: usize = 6;

    /// Every AArch64 target that has an operating system is compiled with NEON.
    fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }

    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }
}

vectors!(Neon, f32, float32x4_t, vdupq_n_f32, vaddq_f32, |a, b, c| vfmaq_f32(c, a, b), |a, b| [
    vzip1q_f32(a, b),
    vzip2q_f32(a, b)
]);
vectors!(Neon, f64, float64x2_t, vdupq_n_f64, vaddq_f64, |a, b, c| vfmaq_f64(c, a, b), |a, b| [
    vzip1q_f64(a, b),
    vzip2q_f64(a, b)
]);
vectors!(Neon, i32, int32x4_t, vdupq_n_s32, vaddq_s32, |a, b, c| vmlaq_s32(c, a, b), |a, b| [
    vzip1q_s32(a, b),
    vzip2q_s32(a, b)
]);
array_vectors!(Neon: [i64; 2]);
