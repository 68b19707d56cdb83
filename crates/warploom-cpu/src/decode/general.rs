//! Decodes any format from its record, one code at a time.

use std::ops::Range;

use warploom_core::{DType, Sidecar, element};

use super::Codes;

impl Codes<'_> {
    /// Writes the weights of `rows` as f32, `pitch` bytes apart.
    pub(super) fn decode_by_record(&self, rows: Range<usize>, target: &mut [u8], pitch: usize) {
        const SPAN: usize = 16;
        let code = self.format.code;
        for (row, target) in rows.zip(target.chunks_mut(pitch)) {
            let low_plane = self.bytes.run(row, 0, self.bytes.shape()[1]);
            let spans = target.as_chunks_mut::<4>().0.chunks_mut(SPAN);
            for (first, weights) in self.steps.clone().step_by(SPAN).zip(spans) {
                let read = |sidecar: Sidecar| {
                    let view =
                        [Some(self.scales), self.zeros, self.subscales, self.high_bits][sidecar as usize]?;
                    let column = first / code.depth(sidecar, self.group as u64) as usize;
                    Some(element::read(view.dtype(), view.run(row, column, 1)))
                };
                let stored =
                    [Sidecar::Scales, Sidecar::Zeros].map(|it| read(it).map_or(0.0, |it| it.to_f64() as f32));
                let [subscales, high] = [Sidecar::Subscales, Sidecar::HighBits]
                    .map(|it| read(it).map_or(0, |it| it.bits(DType::I64)));
                let [scale, minimum] = code.factors(first, stored, subscales as u32);
                for (k, weight) in (first..).zip(weights) {
                    let value =
                        code.value(code.read(low_plane, k) | code.read_high(high, k), code.default_zero());
                    *weight = (value as f32 * scale + minimum).to_ne_bytes();
                }
            }
        }
    }
}
