//! AVX-512's dot product of bf16 pairs, which takes a run of 4-bit codes in half as many instructions.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

/// A run of bf16 values.
pub(crate) type Halves = [u16; 32];

/// Proves that the processor has those instructions. They flush subnormals to zero.
#[derive(Clone, Copy)]
pub(crate) struct Pairs(());

impl Pairs {
    /// Puts a decoded run in the order in which [`accumulate`](Self::accumulate) finds its codes.
    pub(crate) fn arrange(run: &[[f32; 16]; 2]) -> Halves {
        std::array::from_fn(|place| {
            let (field, word) = (place / 8, place % 8);
            (run[field % 2][2 * word + field / 2].to_bits() >> 16) as u16
        })
    }

    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }

    /// As [`Processor::vectorize`](super::Processor::vectorize).
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bf16,avx512bw")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    /// Rounds a group's weights to the nearest bf16. They are there twice, since a look-up reads five bits.
    #[inline(always)]
    pub(crate) fn table(self, weights: [f32; 16]) -> __m512i {
        // SAFETY: `self` exists only where the instructions do, and any bits are a vector of either type.
        unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(cast(weights), cast(weights))) }
    }

    /// Adds the products of `a` and the codes' entries in `table` to `sums`.
    #[inline(always)]
    pub(crate) fn accumulate(self, sums: __m512, a: &Halves, table: __m512i, codes: &[u8; 16]) -> __m512 {
        // Each quarter of the vector has all the codes, and shifts another field of each word into place.
        let shifts = cast([[0_u16; 8], [4; 8], [8; 8], [12; 8]]);
        // SAFETY: as above.
        unsafe {
            let indices = _mm512_srlv_epi16(_mm512_broadcast_i32x4(cast(*codes)), shifts);
            let weights = transmute::<__m512i, __m512bh>(_mm512_permutexvar_epi16(indices, table));
            _mm512_dpbf16_ps(sums, transmute::<Halves, __m512bh>(*a), weights)
        }
    }
}
