//! What the other kinds of product take beside the pool's operands: a packed weight, scales, or the groups' ends.

use warploom::{Device, Quantization, QuantizedWeight, Result, Tensor, TensorView};
use warploom_core::random::Random;

use crate::suite::{Aid, BLOCK, Kind, Problem};

/// Sets of them, on one device.
pub(super) enum Aids {
    None,
    Weights(Vec<QuantizedWeight>),
    /// Of A as `[sets, blocks of K, M]`, and of B as `[sets, columns or blocks of them, blocks of K]`.
    Scales([Tensor; 2]),
    /// The ends, and a copy for the host.
    Ends(Tensor, Vec<i32>),
}

/// The scale of a factor's row or block of rows, for a block of K. Neighbours differ, and no sum grows large.
fn scale(side: usize, row: usize, block: usize) -> f32 {
    (1 + (7 * row + 3 * block + side) % 13) as f32 / 32.0
}

fn scales(device: &Device, shape: [usize; 3], of: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let one: Vec<_> = (0..shape[1] * shape[2]).map(|index| of(index / shape[2], index % shape[2])).collect();
    Tensor::from_slice(device, &one.repeat(shape[0]), shape)
}

impl Aids {
    /// So many sets for a problem. `weight` gives the `[N, K]` weight that is to be packed.
    pub(super) fn new(
        device: &Device,
        &Problem { kind, batch, m, n, k, .. }: &Problem,
        sets: usize,
        weight: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Self> {
        Ok(match kind {
            Kind::Plain => Self::None,
            Kind::Int4 => {
                let packed = QuantizedWeight::new(&weight()?, Quantization::INT4)?;
                Self::Weights((0..sets).map(|_| packed.to_device(device)).collect::<Result<_>>()?)
            }
            Kind::Scaled => Self::Scales([
                scales(device, [sets, k.div_ceil(BLOCK), m], |block, row| scale(0, row, block))?,
                scales(device, [sets, n.div_ceil(BLOCK), k.div_ceil(BLOCK)], |row, block| {
                    scale(1, row, block)
                })?,
            ]),
            Kind::Grouped => {
                let (mut random, mut ends) = (Random::new(4), vec![0; batch]);
                (0..m).for_each(|_| ends[random.below(batch as u64) as usize] += 1);
                (1..batch).for_each(|group| ends[group] += ends[group - 1]);
                Self::Ends(Tensor::from_slice(device, &ends, [batch])?, ends)
            }
        })
    }

    /// The group that a row is in, if there are groups.
    pub(super) fn group_of(&self, row: usize) -> Option<usize> {
        let Self::Ends(_, ends) = self else { return None };
        Some(ends.partition_point(|&end| end as usize <= row))
    }

    /// Those of a smaller product on the CPU, of some rows and columns, in which each row is a group.
    pub(super) fn of_sample(
        &self,
        rows: &[usize],
        columns: &[usize],
        k: usize,
        b: TensorView,
    ) -> Result<Self> {
        let (cpu, blocks) = (&Device::cpu(), k.div_ceil(BLOCK));
        Ok(match self {
            Self::None => Self::None,
            Self::Weights(_) => Self::Weights(vec![QuantizedWeight::new(b, Quantization::INT4)?]),
            Self::Scales(_) => Self::Scales([
                scales(cpu, [1, blocks, rows.len()], |block, row| scale(0, rows[row], block))?,
                scales(cpu, [1, columns.len(), blocks], |row, block| scale(1, columns[row] / BLOCK, block))?,
            ]),
            Self::Ends(..) => {
                let ends: Vec<_> = (1..=rows.len() as i32).collect();
                Self::Ends(Tensor::from_slice(cpu, &ends, [ends.len()])?, ends)
            }
        })
    }

    pub(super) fn set(&self, set: usize) -> Result<Aid<'_>> {
        Ok(match self {
            Self::None => Aid::None,
            Self::Weights(weights) => Aid::Weight(weights[set % weights.len()].view()),
            Self::Scales(scales) => {
                let [a, b] = scales.each_ref().map(|all| {
                    let set = set % all.shape()[0];
                    all.view().narrow(0, set..set + 1).map(TensorView::t)
                });
                Aid::Scales([a?, b?])
            }
            Self::Ends(ends, _) => Aid::Ends(ends.view()),
        })
    }
}
