//! Panels: products that are each a part of a larger one, so that they need less scratch memory.

use std::ops::Range;

use warploom_core::Result;

use super::{Gemm, Operand, Tensor};

/// What a product can be cut along: the kernel's M and N, which are axes 0 and 1, and the batch's outermost axis.
pub(crate) const BATCH_AXIS: usize = 2;

/// The panels along M, N and the batch with which a product's scratch memory is within `limit`, or as near as halving
/// them brings it. `bytes` gives that memory for any such counts. Each round halves along the axis that saves the most.
pub(crate) fn panel_counts(limit: u64, bytes: impl Fn([u64; 3]) -> Result<u64>) -> Result<[u64; 3]> {
    let (mut counts, mut needed) = ([1; 3], bytes([1; 3])?);
    while needed > limit {
        let finer = |axis: usize| {
            let mut counts = counts;
            counts[axis] *= 2;
            bytes(counts).map(|bytes| (bytes, counts))
        };
        let options: Result<Vec<_>> = [BATCH_AXIS, 1, 0].into_iter().map(finer).collect();
        match options?.into_iter().min_by_key(|&(bytes, _)| bytes) {
            Some(best) if best.0 < needed => (needed, counts) = best,
            _ => break,
        }
    }
    Ok(counts)
}

impl Gemm {
    /// The output's size along `axis`, or `None` if it cannot be cut there. Groups tie rows and the batch together.
    pub(crate) fn length(&self, axis: usize) -> Option<u64> {
        match (axis, self.grouped_axis()) {
            (BATCH_AXIS, None) if self.k_ends().is_none() => self.batch.first().copied(),
            (0 | 1, grouped) if grouped != Some(axis) => Some(self.output.size[axis]),
            _ => None,
        }
    }

    /// The product that computes only `range` along `axis` of this one's output. Along M and N, `range` must start
    /// on a block of any scales and on a patch of any reduction.
    pub(crate) fn panel(mut self, axis: usize, range: Range<u64>) -> Self {
        let origin = &mut self.epilogue.origin;
        if axis == BATCH_AXIS {
            origin[axis] += range.start * self.batch[1..].iter().product::<u64>();
            self.batch[0] = range.end - range.start;
            self.tensors_mut().for_each(|tensor| tensor.advance(range.start, tensor.batch_strides[0]));
            return self;
        }
        origin[axis] += range.start;
        self.size[axis] = (range.end - range.start) * u64::from(self.operands[axis].branches());
        self.operands[axis].narrow(&range);
        self.epilogue
            .inputs
            .iter_mut()
            .chain([&mut self.output])
            .for_each(|tensor| tensor.narrow(axis, &range, 1));
        self.epilogue
            .extras
            .iter_mut()
            .for_each(|extra| extra.tensor.narrow(axis, &range, extra.patch[axis]));
        self
    }
}

impl Operand {
    /// Keeps only the rows that the product's rows in `range` take.
    fn narrow(&mut self, range: &Range<u64>) {
        let (span, rows) = (self.scale_span().unwrap_or(1), &mut self.rows);
        let [data, scales] = [&mut rows.gather, &mut rows.scale_gather].map(|indices| {
            indices.iter_mut().for_each(|indices| indices.narrow(0, range, 1));
            indices.is_none()
        });
        self.terms.iter_mut().flat_map(|term| &mut term.parts).for_each(|data| data.narrow(0, range, 1));
        for part in &mut self.parts {
            data.then(|| part.data.narrow(0, range, 1));
            part.tensors_mut().skip(1).filter(|_| scales).for_each(|it| it.narrow(0, range, span));
        }
    }
}

impl Tensor {
    /// Keeps only `range` along `axis`, of which each of its elements covers `span`.
    fn narrow(&mut self, axis: usize, range: &Range<u64>, span: u32) {
        let (start, end) = (range.start / u64::from(span), range.end.div_ceil(span.into()));
        self.size[axis] = end - start;
        self.advance(start, self.strides[axis]);
    }

    /// Moves its first element on by `count` times `stride`.
    fn advance(&mut self, count: u64, stride: i64) {
        let bytes = count as i64 * stride * i64::from(self.dtype.bytes());
        self.address.offset += bytes;
        self.alignment = 1 << (bytes | i64::from(self.alignment)).trailing_zeros();
    }
}
