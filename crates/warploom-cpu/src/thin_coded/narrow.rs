//! x86's quicker ways through 4-bit codes that stand for 16-bit floats.

use std::arch::x86_64::{__m512, __m512i};

use bytemuck::Pod;
use warploom_core::DType;

use super::dot_products;
use crate::decode::{Format, RUN};
use crate::simd::pairs::{Halves, Pairs};
use crate::simd::planes::Planes;
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::thin::MAX_ROWS;
use crate::weight::{Grid, Weight};

const AVX2_LANES: usize = 8;

type Operands<'a, A = f32> = (&'a [A], &'a Weight<'a>, &'a Grid<'a>);

/// How one row of A meets the columns whose scales are tame.
#[derive(Clone, Copy)]
pub(super) enum Narrow<'a> {
    /// In pairs of bf16, with the row in that type.
    Paired(Pairs, &'a [Halves]),
    /// The same, four runs at a time, where the row and the groups hold whole fours.
    Four(Pairs, &'a [[Halves; 4]]),
    F16(Planes<true>),
    Bf16(Planes<false>),
}

impl<'a> Narrow<'a> {
    /// The way for each of the `rows`, where there is one.
    pub(super) fn for_rows<I: Simd<f32>>(
        rows: &[f32],
        k: usize,
        b: &Weight,
        halves: &'a mut [Halves],
    ) -> [Option<Self>; MAX_ROWS] {
        let mut rows = rows.chunks_exact(k).zip(halves.chunks_exact_mut(k / RUN));
        std::array::from_fn(|_| {
            let (row, halves) = rows.next()?;
            match (I::LANES, b.table_type()?) {
                (MAX_LANES, DType::BF16) => Self::paired(Pairs::detect()?, row, b, halves),
                (AVX2_LANES, DType::BF16) => Planes::detect().map(Self::Bf16),
                (AVX2_LANES, DType::F16) => Planes::detect().map(Self::F16),
                _ => None,
            }
        })
    }

    /// Takes a row that bf16 holds exactly and that is tame.
    fn paired(pairs: Pairs, row: &[f32], b: &Weight, halves: &'a mut [Halves]) -> Option<Self> {
        let format = b.format();
        let has_whole_fours = halves.len().is_multiple_of(4) && b.group_bytes().is_multiple_of(64);
        pairs.vectorize(
            #[inline(always)]
            move || {
                for (halves, run) in halves.iter_mut().zip(bytemuck::cast_slice(row)) {
                    *halves = pairs.arrange(run);
                }
                let low_bits = row.iter().fold(0, |bits, value| bits | value.to_bits() << 16);
                if low_bits != 0 || !format.are_tame(row) {
                    return None;
                }
                if !has_whole_fours {
                    return Some(Self::Paired(pairs, halves));
                }
                let fours = halves.as_chunks_mut().0;
                for four in &mut *fours {
                    Pairs::arrange_four(four);
                }
                Some(Self::Four(pairs, fours))
            },
        )
    }

    /// Sums the row with each column of B.
    pub(super) fn multiply(self, isa: impl Processor, operands: Operands, format: Format, sums: &mut [f32]) {
        let (_, b, grid) = operands;
        match self {
            Self::Paired(pairs, a) => in_pairs(isa, pairs, (a, b, grid), format, sums, Pairs::accumulate),
            Self::Four(pairs, a) => in_pairs(isa, pairs, (a, b, grid), format, sums, Pairs::accumulate_four),
            Self::F16(planes) => through_planes(isa, planes, operands, format, sums),
            Self::Bf16(planes) => through_planes(isa, planes, operands, format, sums),
        }
    }
}

fn in_pairs<A, Codes: Pod>(
    isa: impl Processor,
    pairs: Pairs,
    operands: Operands<A>,
    format: Format,
    sums: &mut [f32],
    accumulate: impl Fn(Pairs, __m512, &A, __m512i, &Codes) -> __m512,
) {
    pairs.vectorize(
        #[inline(always)]
        || {
            dot_products(
                isa,
                operands,
                sums,
                #[inline(always)]
                |scale, zero| pairs.table(format.weights(scale, zero)),
                #[inline(always)]
                |lanes, a, table, codes| *lanes = accumulate(pairs, *lanes, a, *table, codes),
            );
        },
    );
}

fn through_planes<const IS_F16: bool>(
    isa: impl Processor,
    planes: Planes<IS_F16>,
    (a, b, grid): Operands,
    format: Format,
    sums: &mut [f32],
) {
    planes.vectorize(
        #[inline(always)]
        || {
            dot_products(
                isa,
                (bytemuck::cast_slice(a), b, grid),
                sums,
                #[inline(always)]
                |scale, zero| planes.table(format.weights(scale, zero)),
                #[inline(always)]
                |lanes, a, table, codes| planes.accumulate(lanes, a, *table, codes),
            );
        },
    );
}
