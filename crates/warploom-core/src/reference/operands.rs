//! The numbers that are multiplied: the rows of A and B once they are gathered, scaled and decoded.

use super::Subnormals;
use super::sum::{Floats, Row};
use crate::element::{self, Limits, power_of_two};
use crate::{BlockScales, DType, Format, OperandId, Packing, Problem, Result, Scalar, Sidecar, Slot, memory};

/// The activations that share a scale when they are rounded.
const BLOCK: usize = BlockScales::DEPTH as usize;

/// One matrix of the batch of each of an operand's tensors. `R` reads an element by row and column.
pub(super) struct OperandReader<'a, R> {
    problem: &'a Problem,
    id: OperandId,
    subnormals: Subnormals,
    parts: Vec<PartReader<R>>,
    indices: Option<R>,
    order: Option<R>,
}

struct PartReader<R> {
    data: R,
    sidecars: [Option<R>; 4],
}

impl<'a, R: Fn(u64, u64) -> Scalar> OperandReader<'a, R> {
    /// `open` gives the reader of each slot that the problem has.
    pub(super) fn new(
        problem: &'a Problem,
        id: OperandId,
        subnormals: Subnormals,
        open: impl Fn(Slot) -> Option<R>,
    ) -> Self {
        let part = |part| PartReader {
            data: open(Slot::Data(id, part)).expect("every part has data"),
            sidecars: Sidecar::ALL.map(|sidecar| open(sidecar.slot(id, part))),
        };
        let parts = (0..problem[id].parts.len()).map(part).collect();
        Self {
            problem,
            id,
            subnormals,
            parts,
            indices: open(Slot::Indices(id)),
            order: open(Slot::Order(id)),
        }
    }

    /// The numbers that meet in one of the output's rows (for A) or columns (for B), in each part.
    pub(super) fn rows(&self, index: u64) -> Result<Vec<Row>> {
        let Self { problem, id, .. } = *self;
        let row = look_up(self.indices.as_ref(), index, problem.shape(Slot::Data(id, 0))[0]);
        self.parts.iter().map(|part| self.row(part, row)).collect()
    }

    /// The numbers of a `part` in a stored `row`, or zeros if there is none.
    fn row(&self, part: &PartReader<R>, row: Option<u64>) -> Result<Row> {
        let (problem @ &Problem { k, .. }, operand) = (self.problem, &self.problem[self.id]);
        let place = |step: usize| row.zip(look_up(self.order.as_ref(), step as u64, k));
        let stored = |step| place(step).map_or(Scalar::Integer(0), |(row, column)| (part.data)(row, column));
        if !problem.sum_type().is_float() {
            return memory::from_fn(k as usize, |step| stored(step).bits(DType::I64) as i64)
                .map(Row::Integers);
        }
        let mut floats = Floats::default();
        match operand.format {
            Format::Plain => floats.values = memory::from_fn(k as usize, |step| stored(step).to_f64())?,
            Format::BlockScaled(BlockScales { span }) => {
                let scale = |block: usize| row.map_or(0.0, |row| part.scale(row / span, block as u64));
                floats.block_scales = memory::from_fn(k.div_ceil(BlockScales::DEPTH) as usize, scale)?;
                // This is exact, since neither number has more than 24 bits.
                let scaled =
                    |step| stored(step).to_f64() * floats.block_scales[step / BlockScales::DEPTH as usize];
                floats.values = memory::from_fn(k as usize, scaled)?;
            }
            Format::Codes(packing) => {
                let scale_type = operand.parts[0].scales.as_ref().expect("codes have scales").dtype;
                let weight_type = packing.code.weight_type(scale_type);
                let code =
                    |step| place(step).map_or([0.0; 3], |(row, column)| part.code(packing, row, column));
                let weight = |[value, scale, minimum]: [f64; 3]| {
                    element::round(weight_type, Scalar::Float(value * scale + minimum))
                };
                floats.values = memory::from_fn(k as usize, |step| weight(code(step)).to_f64())?;
                if problem.compute.bytes() == 2 && problem.compute != weight_type {
                    let error =
                        |step| decoding_error(packing, problem.compute, code(step), floats.values[step]);
                    floats.errors = memory::from_fn(k as usize, error)?;
                }
            }
        }
        if let Some(rounded) = problem.options.activations
            && let Some(packing) = problem.b.format.packing()
        {
            let peak = |block: usize| {
                let values = floats.values[block * BLOCK..].iter().take(BLOCK);
                values.fold(
                    0.0,
                    |peak: f64, value| if value.is_finite() { peak.max(value.abs()) } else { f64::INFINITY },
                )
            };
            let peaks = memory::from_fn((k as usize).div_ceil(BLOCK), peak)?;
            let row_peak = peaks.iter().copied().fold(0.0, f64::max);
            let error = |step: usize| match (operand.format, place(step)) {
                (Format::Codes(_), None) => 0.0,
                (Format::Codes(_), Some((row, column))) => {
                    let unrounded =
                        unrounded_error(packing, part.code(packing, row, column), floats.values[step]);
                    // Bytes may give way to bf16 for both operands.
                    let narrowed =
                        f64::from(rounded == DType::I8) * power_of_two(-8) * floats.values[step].abs();
                    (unrounded + narrowed).max(floats.errors.get(step).copied().unwrap_or(0.0))
                }
                // Half a step between e4m3 numbers under the row's scale, and a quarter more for the bits that its sums
                // lose.
                _ if rounded == DType::E4M3 => {
                    let least =
                        (row_peak / 448.0).max(f32::MIN_POSITIVE.into()) * Limits::of(rounded).smallest;
                    (floats.values[step].abs() / 8.0).max(least) * (5.0 / 8.0)
                }
                // Half a step between bytes, and a 32nd more for what that loses against the weight's own error.
                _ => (peaks[step / BLOCK] / 127.0).max(power_of_two(-125)) * (33.0 / 64.0),
            };
            floats.errors = memory::from_fn(k as usize, error)?;
        }
        if self.subnormals == Subnormals::Flushed && problem.compute.bytes() <= 2 {
            // Without fp8 instructions, fp8 is multiplied as f16.
            let least = Limits::of(if problem.compute == DType::BF16 { DType::BF16 } else { DType::F16 })
                .smallest_normal;
            let error = |step: usize| {
                let (value, error) =
                    (floats.values[step].abs(), floats.errors.get(step).copied().unwrap_or(0.0));
                let multiplied =
                    if problem.is_block_scaled() { stored(step).to_f64().abs() } else { value - error };
                if multiplied < least { value.max(error) } else { error }
            };
            floats.errors = memory::from_fn(k as usize, error)?;
        }
        // Scaled numbers may be whole though the stored ones, which are summed first, are not.
        floats.are_whole = !problem.is_block_scaled() && floats.values.iter().all(|&x| x == x as i64 as f64);
        Ok(Row::Floats(floats))
    }
}

impl<R: Fn(u64, u64) -> Scalar> PartReader<R> {
    fn scale(&self, row: u64, column: u64) -> f64 {
        self.sidecars[Sidecar::Scales as usize].as_ref().expect("the format has scales")(row, column).to_f64()
    }

    /// The value of the code for step `k` of a `row`, what that is multiplied by, and what is then added.
    fn code(&self, packing @ Packing { code, group, .. }: Packing, row: u64, k: u64) -> [f64; 3] {
        let read = |sidecar| Some(self.sidecars[sidecar as usize].as_ref()?(row, k / packing.depth(sidecar)));
        let bits = |sidecar: Sidecar| read(sidecar).map_or(0, |element| element.bits(DType::I64));
        let (place, shift) = code.place(k as usize);
        let low = code.field((self.data)(row, place as u64).bits(DType::U8) as u8, shift);
        let (zero, minimum) = match read(Sidecar::Zeros).map(Scalar::to_f64) {
            Some(zero) if !code.has_minimums() => (zero as u8, 0.0),
            minimum => (code.default_zero(), minimum.unwrap_or(0.0)),
        };
        let stored = [self.scale(row, k / group), minimum].map(|number| number as f32);
        let [scale, minimum] =
            code.factors(k as usize, stored, bits(Sidecar::Subscales) as u32).map(f64::from);
        [code.value(low | code.read_high(bits(Sidecar::HighBits), k as usize), zero), scale, minimum]
    }
}

/// How far from `weight` a back end may land if it rounds `scale` and `minimum`, and then the weight that they make of
/// `value`, to `compute`.
fn decoding_error(packing: Packing, compute: DType, [value, scale, minimum]: [f64; 3], weight: f64) -> f64 {
    let (limits, exact) = (Limits::of(compute), value * scale + minimum);
    let rounding = limits.epsilon() / 2.0;
    let of_factors = rounding * ((value * scale).abs() + minimum.abs());
    // A subnormal weight is rounded more coarsely, which must stay small beside the group's largest.
    let top = (scale.abs() * power_of_two(packing.code.top_exponent())).min(limits.smallest_normal);
    (exact - weight).abs() + of_factors + rounding * (exact.abs() + of_factors).max(top)
}

/// How far from `weight` a back end may land if it applies `scale` and `minimum` to sums of codes, and so rounds no
/// weight.
fn unrounded_error(packing: Packing, [value, scale, minimum]: [f64; 3], weight: f64) -> f64 {
    let terms = scale.abs() * power_of_two(packing.code.top_exponent() + 1) + minimum.abs();
    // A rounded activation is at most twice the true one.
    2.0 * (value * scale + minimum - weight).abs() + power_of_two(-20) * terms
}

/// `list[index]`, if that is below `count`. With no list, it is `index` itself.
fn look_up(list: Option<&impl Fn(u64, u64) -> Scalar>, index: u64, count: u64) -> Option<u64> {
    list.map_or(Some(index), |list| Some(list(index, 0).bits(DType::I64)).filter(|&place| place < count))
}
