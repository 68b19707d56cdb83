//! Decoding to bf16, for AVX-512's dot product of pairs and for AMX.
//!
//! One instruction rounds 32 weights, but flushes subnormals. So the scales must be bounded.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{cast, cast_slice_mut, pod_read_unaligned};
use warploom_core::{Code, DType};

use super::decoders::{Decoder, Task, values};
use super::{Codes, Format};
use crate::pack::Packer;
use crate::simd::Simd;
use crate::simd::x86::{Avx512, Avx512Bf16};

pub(super) fn with_decoder(code: Code, task: impl Task) {
    match code {
        Code::E4M3 => task.run(Bytes::<true>(features())),
        _ if code.bits() == 8 => task.run(Bytes::<false>(features())),
        _ => task.run(Table::<false>(features())),
    }
}

fn features() -> Avx512Bf16 {
    Avx512Bf16::detect().expect("codes are decoded to bf16 only where that is quick")
}

/// A run of bf16.
type Halves = [u16; 32];

/// Looks 4-bit codes up among their group's 16 weights.
#[derive(Clone, Copy)]
pub(super) struct Table<const IS_BY_LINES: bool>(Avx512Bf16);

impl<const IS_BY_LINES: bool> Decoder for Table<IS_BY_LINES> {
    type Codes = [u8; 16];
    type Group = Halves;
    type Run = Halves;
    type Isa = Avx512;
    const ROWS: usize = if IS_BY_LINES { 2 } else { 5 };
    const IS_QUICK: bool = true;

    #[inline(always)]
    fn isa(self) -> Avx512 {
        self.0.base()
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enable(body)
    }

    /// The weights are there twice, since a look-up reads five bits.
    #[inline(always)]
    fn group(self, format: &Format, scale: f32, offset: f32) -> Halves {
        rounded(self.0, [scaled(self.0, format.values, cast([[scale; 16], [offset; 16]])); 2])
    }

    #[inline(always)]
    fn decode(self, _: &Format, table: &Halves, codes: &[u8; 16]) -> Halves {
        // Each quarter of the vector has all the codes, and shifts another field of each half-word into place.
        let shifts = cast([[0_u16; 8], [4; 8], [8; 8], [12; 8]]);
        // SAFETY: `self` exists only where the instructions do.
        cast(unsafe {
            let indices = _mm512_srlv_epi16(_mm512_broadcast_i32x4(cast(*codes)), shifts);
            _mm512_permutexvar_epi16(indices, cast(*table))
        })
    }

    #[inline(always)]
    fn decode_arranged(self, format: &Format, table: &Halves, codes: &[[u8; 16]], run: usize) -> Halves {
        if !IS_BY_LINES {
            return self.decode(format, table, &codes[run]);
        }
        let line: __m512i = pod_read_unaligned(codes.as_flattened());
        // SAFETY: `self` exists only where the instructions do.
        cast(unsafe {
            let indices = if run == 0 { line } else { shifted_right(line, 4 * run) };
            _mm512_permutexvar_epi16(indices, cast(*table))
        })
    }

    #[inline(always)]
    fn accumulate(self, accumulator: __m512, a: &Halves, b: &Halves) -> __m512 {
        accumulate(self.0, accumulator, a, b)
    }
}

/// The [`Table`] that takes a cache line of codes at once, and looks up one field of each of its half-words at a time.
///
/// With so few rows, the ports that shift and look up are the busy ones. This leaves them only the look-ups.
pub(super) type Lines = Table<true>;

impl Lines {
    /// Whether it multiplies `codes` by a product of `rows` rows of the element of `packer`.
    pub(super) fn suits(packer: Packer, codes: &Codes, rows: usize) -> bool {
        packer.element == DType::BF16
            && rows <= Self::ROWS
            && codes.format.code.bits() == 4
            && codes.has_whole_fours()
    }

    /// Gathers the elements of a `row` of A that meet one field: a quarter of each of four runs.
    pub(super) fn arrange(row: &mut [u8]) {
        for runs in cast_slice_mut::<_, [[[u16; 8]; 4]; 4]>(row) {
            *runs = std::array::from_fn(|field| std::array::from_fn(|run| runs[run][field]));
        }
    }

    pub(super) fn run(task: impl Task) {
        task.run(Self(features()));
    }
}

/// Shifts `halves` right by 1 to 15 `bits`, on the ports that multiply. The compiler would make a shift of the intrinsic.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn shifted_right(halves: __m512i, bits: usize) -> __m512i {
    let factors = _mm512_set1_epi16((1_u16 << (16 - bits)).cast_signed());
    let shifted;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "vpmulhuw {}, {}, {}",
            lateout(zmm_reg) shifted,
            in(zmm_reg) halves,
            in(zmm_reg) factors,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    shifted
}

/// Scales 8-bit codes in f32.
#[derive(Clone, Copy)]
struct Bytes<const IS_FLOAT: bool>(Avx512Bf16);

impl<const IS_FLOAT: bool> Decoder for Bytes<IS_FLOAT> {
    type Codes = [[u8; 16]; 2];
    type Group = [__m512; 2];
    type Run = Halves;
    type Isa = Avx512;
    const ROWS: usize = 4;

    #[inline(always)]
    fn isa(self) -> Avx512 {
        self.0.base()
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enable(body)
    }

    #[inline(always)]
    fn group(self, _: &Format, scale: f32, offset: f32) -> [__m512; 2] {
        cast([[scale; 16], [offset; 16]])
    }

    #[inline(always)]
    fn decode(self, _: &Format, &factors: &[__m512; 2], codes: &[[u8; 16]; 2]) -> Halves {
        let mut weights = [[0.0; 16]; 2];
        for (weights, &codes) in weights.iter_mut().zip(codes) {
            *weights = scaled(self.0, values::<IS_FLOAT>(self.0.base(), codes), factors);
        }
        rounded(self.0, weights)
    }

    #[inline(always)]
    fn accumulate(self, accumulator: __m512, a: &Halves, b: &Halves) -> __m512 {
        accumulate(self.0, accumulator, a, b)
    }
}

#[inline(always)]
fn scaled(features: Avx512Bf16, values: [f32; 16], [scale, offset]: [__m512; 2]) -> [f32; 16] {
    cast(Simd::<f32>::mul_add(features.base(), cast(values), scale, offset))
}

#[inline(always)]
fn rounded(_: Avx512Bf16, [low, high]: [[f32; 16]; 2]) -> Halves {
    // SAFETY: an `Avx512Bf16` exists only where the instruction does, and any bits are a value of either type.
    unsafe { transmute::<__m512bh, Halves>(_mm512_cvtne2ps_pbh(cast(high), cast(low))) }
}

#[inline(always)]
fn accumulate(_: Avx512Bf16, accumulator: __m512, a: &Halves, b: &Halves) -> __m512 {
    // SAFETY: as above.
    unsafe {
        _mm512_dpbf16_ps(accumulator, transmute::<Halves, __m512bh>(*a), transmute::<Halves, __m512bh>(*b))
    }
}
