//! x86's quicker ways through 4-bit codes that stand for 16-bit floats.

use warploom_core::DType;

use super::dot_products;
use crate::decode::{Format, RUN};
use crate::simd::pairs::{Halves, Pairs};
use crate::simd::planes::Planes;
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::thin::MAX_ROWS;
use crate::weight::{Grid, Weight};

const AVX2_LANES: usize = 8;

type Operands<'a> = (&'a [f32], &'a Weight<'a>, &'a Grid<'a>);

/// How one row of A meets the columns whose scales are tame.
#[derive(Clone, Copy)]
pub(super) enum Narrow<'a> {
    /// In pairs of bf16, with the row in that type.
    Paired(Pairs, &'a [Halves]),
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
                (MAX_LANES, DType::BF16) => Self::paired(Pairs::detect()?, row, b.format(), halves),
                (AVX2_LANES, DType::BF16) => Planes::detect().map(Self::Bf16),
                (AVX2_LANES, DType::F16) => Planes::detect().map(Self::F16),
                _ => None,
            }
        })
    }

    /// Takes a row that bf16 holds exactly and that is tame.
    fn paired(pairs: Pairs, row: &[f32], format: Format, halves: &'a mut [Halves]) -> Option<Self> {
        pairs.vectorize(
            #[inline(always)]
            move || {
                for (halves, run) in halves.iter_mut().zip(bytemuck::cast_slice(row)) {
                    *halves = Pairs::arrange(run);
                }
                let low_bits = row.iter().fold(0, |bits, value| bits | value.to_bits() << 16);
                (low_bits == 0 && format.are_tame(row)).then_some(Self::Paired(pairs, halves))
            },
        )
    }

    /// Sums the row with each column of B.
    pub(super) fn multiply(self, isa: impl Processor, operands: Operands, format: Format, sums: &mut [f32]) {
        match self {
            Self::Paired(pairs, a) => pairs.vectorize(
                #[inline(always)]
                || {
                    dot_products(
                        isa,
                        (a, operands.1, operands.2),
                        sums,
                        #[inline(always)]
                        |scale, zero| pairs.table(format.weights(scale, zero)),
                        #[inline(always)]
                        |lanes, a, table, codes| *lanes = pairs.accumulate(*lanes, a, *table, codes),
                    );
                },
            ),
            Self::F16(planes) => through_planes(isa, planes, operands, format, sums),
            Self::Bf16(planes) => through_planes(isa, planes, operands, format, sums),
        }
    }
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
