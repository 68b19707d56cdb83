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
    #[inline(always)]
    pub(crate) fn arrange(self, run: &[[f32; 16]; 2]) -> Halves {
        let mut upper_halves = [[0; 8]; 4];
        for (field, words) in (0_u16..).zip(&mut upper_halves) {
            for (word, half) in (0..).zip(words) {
                *half = 2 * (field % 2 * 16 + 2 * word + field / 2) + 1;
            }
        }
        // SAFETY: `self` exists only where the instructions do.
        cast(unsafe { _mm512_permutex2var_epi16(cast(run[0]), cast(upper_halves), cast(run[1])) })
    }

    /// Puts four arranged runs in the order of [`accumulate_four`](Self::accumulate_four): by field, then by run.
    #[inline(always)]
    pub(crate) fn arrange_four(runs: &mut [Halves; 4]) {
        let fields: &mut [[u16; 8]; 16] = bytemuck::cast_mut(runs);
        for run in 0..4 {
            for field in 0..run {
                fields.swap(4 * run + field, 4 * field + run);
            }
        }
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
        let indices = unsafe { _mm512_srlv_epi16(_mm512_broadcast_i32x4(cast(*codes)), shifts) };
        self.add_entries(sums, a, table, indices)
    }

    /// The same for four runs of one group. They fill a vector, which saves the broadcasts and a shift.
    #[inline(always)]
    pub(crate) fn accumulate_four(
        self,
        mut sums: __m512,
        a: &[Halves; 4],
        table: __m512i,
        codes: &[u8; 64],
    ) -> __m512 {
        let mut indices = cast(*codes);
        for a in a {
            sums = self.add_entries(sums, a, table, indices);
            // SAFETY: as above.
            indices = unsafe { _mm512_srli_epi16::<4>(indices) };
        }
        sums
    }

    #[inline(always)]
    fn add_entries(self, sums: __m512, a: &Halves, table: __m512i, indices: __m512i) -> __m512 {
        // SAFETY: as above.
        unsafe {
            let weights = transmute::<__m512i, __m512bh>(_mm512_permutexvar_epi16(indices, table));
            _mm512_dpbf16_ps(sums, transmute::<Halves, __m512bh>(*a), weights)
        }
    }
}
