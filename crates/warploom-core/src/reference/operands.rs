//! The numbers that are multiplied: the rows of A and B once they are gathered, scaled and decoded.

use super::sum::Line;
use crate::{DType, Format, OperandId, Problem, Scalar, Slot, element};

/// One matrix of the batch of each of an operand's tensors. `R` reads an element by row and column.
pub(super) struct OperandReader<'a, R> {
    problem: &'a Problem,
    id: OperandId,
    parts: Vec<PartReader<R>>,
    indices: Option<R>,
    order: Option<R>,
}

struct PartReader<R> {
    data: R,
    scales: Option<R>,
    zeros: Option<R>,
}

impl<'a, R: Fn(u64, u64) -> Scalar> OperandReader<'a, R> {
    /// `open` gives the reader of each slot that the problem has.
    pub(super) fn new(problem: &'a Problem, id: OperandId, open: impl Fn(Slot) -> Option<R>) -> Self {
        let part = |part| PartReader {
            data: open(Slot::Data(id, part)).expect("every part has data"),
            scales: open(Slot::Scales(id, part)),
            zeros: open(Slot::Zeros(id, part)),
        };
        let parts = (0..problem[id].parts.len()).map(part).collect();
        Self { problem, id, parts, indices: open(Slot::Indices(id)), order: open(Slot::Order(id)) }
    }

    /// The numbers of one of the product's rows (for A) or columns (for B), in each part.
    pub(super) fn lines(&self, row: u64) -> Vec<Line> {
        let Self { problem, id, .. } = *self;
        let row = follow(self.indices.as_ref(), row, problem.shape(Slot::Data(id, 0))[0]);
        let line = |part| {
            Line::new(problem, |k| match row.zip(follow(self.order.as_ref(), k, problem.k)) {
                Some((row, k)) => self.number(part, row, k),
                None => Scalar::Integer(0),
            })
        };
        self.parts.iter().map(line).collect()
    }

    /// The number at step `k` of a stored row. Its product with a scale is exact, since neither has over 24 bits.
    fn number(&self, PartReader { data, scales, zeros }: &PartReader<R>, row: u64, k: u64) -> Scalar {
        let operand = &self.problem[self.id];
        let Some((scales, [span, depth])) = scales.as_ref().zip(operand.format.scale_block()) else {
            return data(row, k);
        };
        let scale = scales(row / span, k / depth).to_f64();
        let Format::Codes(packing) = operand.format else {
            return Scalar::Float(data(row, k).to_f64() * scale);
        };
        let byte = |matrix: &R, column| matrix(row, column).bits(DType::U8) as u8;
        let (code, (place, shift)) = (packing.code, packing.code.place(k as usize));
        let zero = zeros.as_ref().map_or(code.default_zero(), |zeros| byte(zeros, k / depth));
        let value = code.value(code.field(byte(data, place as u64), shift), zero);
        let scale_type = operand.parts[0].scales.as_ref().expect("codes have scales").dtype;
        element::round(scale_type, Scalar::Float(value * scale))
    }
}

/// Where `index` leads through a `list` of places, if that is below `count`. With no list, it leads to itself.
fn follow(list: Option<&impl Fn(u64, u64) -> Scalar>, index: u64, count: u64) -> Option<u64> {
    list.map_or(Some(index), |list| Some(list(index, 0).bits(DType::I64)).filter(|&place| place < count))
}
