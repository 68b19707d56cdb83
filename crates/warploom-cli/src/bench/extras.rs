//! What the other kinds of product take beside the pool's operands: a quantised weight, scales, or the groups' ends.

use warploom::{Device, QuantizedWeight, Result, Tensor, TensorView};
use warploom_core::random::Random;

use crate::suite::{BLOCK, Extras, Kind, Problem};

/// Quantising is slow, so experts take turns among this many weights.
pub(super) const DISTINCT_EXPERTS: usize = 3;

/// Several sets of a problem's [`Extras`], on one device.
#[derive(Default)]
pub(super) struct ExtraSets {
    /// A copy of the quantised weight for each set.
    weights: Vec<QuantizedWeight>,
    /// Of A as `[sets, blocks of K, M]`, and of B as `[sets, columns or blocks of them, blocks of K]`.
    scales: Option<[Tensor; 2]>,
    /// Where each expert's rows end, and a copy for the host.
    ends: Option<(Tensor, Vec<i32>)>,
}

/// The scale of an operand's row or block of rows, for a block of K. Neighbours differ, and no sum grows large.
fn scale(side: usize, row: usize, block: usize) -> f32 {
    (1 + (7 * row + 3 * block + side) % 13) as f32 / 32.0
}

fn scales(device: &Device, shape: [usize; 3], of: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let one: Vec<_> = (0..shape[1] * shape[2]).map(|index| of(index / shape[2], index % shape[2])).collect();
    Tensor::from_slice(device, &one.repeat(shape[0]), shape)
}

impl ExtraSets {
    /// Makes `sets` sets for `problem`. `weight` gives the `[N, K]` weight of an expert, if that is to be quantised.
    pub(super) fn new(
        device: &Device,
        problem @ &Problem { kind, batch, m, n, k, .. }: &Problem,
        sets: usize,
        weight: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut extras = Self::default();
        if let Some(format) = problem.quantization() {
            let distinct =
                (0..batch.min(DISTINCT_EXPERTS)).map(|it| QuantizedWeight::new(&weight(it)?, format));
            let distinct = distinct.collect::<Result<Vec<_>>>()?;
            let stacked =
                (kind == Kind::Grouped).then(|| QuantizedWeight::stack(distinct.iter().cycle().take(batch)));
            let stacked = stacked.transpose()?;
            let whole = stacked.as_ref().unwrap_or(&distinct[0]);
            extras.weights = (0..sets).map(|_| whole.to_device(device)).collect::<Result<_>>()?;
        }
        if kind == Kind::Scaled {
            let blocks = k.div_ceil(BLOCK);
            extras.scales = Some([
                scales(device, [sets, blocks, m], |block, row| scale(0, row, block))?,
                scales(device, [sets, n.div_ceil(BLOCK), blocks], |row, block| scale(1, row, block))?,
            ]);
        }
        if kind == Kind::Grouped {
            let (mut random, mut ends) = (Random::new(4), vec![0; batch]);
            (0..m).for_each(|_| ends[random.below(batch as u64) as usize] += 1);
            (1..batch).for_each(|group| ends[group] += ends[group - 1]);
            extras.ends = Some((Tensor::from_slice(device, &ends, [batch])?, ends));
        }
        Ok(extras)
    }

    /// The group that `row` is in, if there are groups.
    pub(super) fn group_of(&self, row: usize) -> Option<usize> {
        Some(self.ends.as_ref()?.1.partition_point(|&end| end as usize <= row))
    }

    /// One set on the CPU for `sample`, which is some `rows` and `columns` of a larger problem and has the weight
    /// `b`. Each of its rows is a group.
    pub(super) fn of_sample(
        sample: &Problem,
        rows: &[usize],
        columns: &[usize],
        b: TensorView,
    ) -> Result<Self> {
        let (cpu, blocks, mut extras) = (&Device::cpu(), sample.k.div_ceil(BLOCK), Self::default());
        extras
            .weights
            .extend(sample.quantization().map(|format| QuantizedWeight::new(b, format)).transpose()?);
        if sample.kind == Kind::Scaled {
            extras.scales = Some([
                scales(cpu, [1, blocks, rows.len()], |block, row| scale(0, rows[row], block))?,
                scales(cpu, [1, columns.len(), blocks], |row, block| scale(1, columns[row] / BLOCK, block))?,
            ]);
        }
        if sample.kind == Kind::Grouped {
            let ends: Vec<_> = (1..=rows.len() as i32).collect();
            extras.ends = Some((Tensor::from_slice(cpu, &ends, [ends.len()])?, ends));
        }
        Ok(extras)
    }

    pub(super) fn set(&self, set: usize) -> Result<Extras<'_>> {
        fn of_set(all: &Tensor, set: usize) -> Result<TensorView<'_>> {
            let set = set % all.shape()[0];
            all.view().narrow(0, set..set + 1).map(TensorView::t)
        }
        Ok(Extras {
            weight: set.checked_rem(self.weights.len()).map(|set| self.weights[set].view()),
            scales: match &self.scales {
                Some([a, b]) => Some([of_set(a, set)?, of_set(b, set)?]),
                None => None,
            },
            ends: self.ends.as_ref().map(|(ends, _)| ends.view()),
        })
    }
}
