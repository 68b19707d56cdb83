//! The operands of every problem.
//!
//! Filling a gigabyte with normal numbers would take far longer than timing a product. So one pool on the device
//! repeats a short random sequence, every operand is a view of it, and the host knows any element without a copy.

use std::cell::RefCell;
use std::rc::Rc;

use warploom::{DType, Device, Matmul, Result, Tensor, TensorView, TensorViewMut};

use super::extras::ExtraSets;
use crate::suite::{Extras, Kind, Problem};

/// The length of the sequence: a prime, so that no two rows of a matrix are alike.
const PERIOD: usize = 1_048_573;

/// Launches rotate through sets of operands of this many bytes in all, four times an H100's L2.
const ROTATED_BYTES: usize = 200_000_000;
const MOST_SETS: usize = 256;

/// Packed weights are kept for this many shapes.
const KEPT_EXTRAS: usize = 4;

/// Operands start at multiples of this many elements, which aligns them as fresh allocations are.
const ALIGNMENT: usize = 256;

/// Where a problem's operands lie in the pool, in elements.
#[derive(Clone, Copy)]
struct Placement {
    sets: usize,
    /// The start of each input within a set.
    starts: [usize; 4],
    input_pitch: usize,
    output_pitch: usize,
}

fn sets_of(problem: &Problem) -> usize {
    ROTATED_BYTES.div_ceil(problem.bytes()).min(MOST_SETS)
}

impl Placement {
    fn of(problem: &Problem) -> Self {
        let padded = |shape: [usize; 3]| shape.iter().product::<usize>().next_multiple_of(ALIGNMENT);
        let mut end = 0;
        let starts = problem.shapes().map(|shape| {
            end += padded(shape);
            end - padded(shape)
        });
        let sets = sets_of(&problem.dequantized());
        Self { sets, starts, input_pitch: end, output_pitch: padded(problem.output_shape()) }
    }

    fn elements(&self) -> [usize; 2] {
        [self.input_pitch, self.output_pitch].map(|pitch| self.sets * pitch)
    }
}

/// Random inputs of one type on one device, and room for outputs.
pub(super) struct Pool {
    sequence: Tensor,
    inputs: Tensor,
    outputs: RefCell<Tensor>,
    /// The extras of the latest problems. Packing a weight is slow, and it serves any number of rows.
    extras: RefCell<Vec<(Problem, Rc<ExtraSets>)>>,
}

impl Pool {
    /// A pool that serves each of the problems, which are stored as that type.
    pub(super) fn new<'a>(
        device: &Device,
        dtype: DType,
        problems: impl Iterator<Item = &'a Problem>,
    ) -> Result<Self> {
        let needs = problems.map(|problem| Placement::of(problem).elements());
        let [inputs, outputs] = needs.fold([0, 0], |[a, b], [c, d]| [a.max(c), b.max(d)]);
        let outputs = RefCell::new(Tensor::zeros(device, dtype.output_type(), [outputs])?);
        let sequence = Tensor::random(&Device::cpu(), dtype, [inputs.min(PERIOD)], 1)?;
        let (count, mut inputs) = (inputs, Tensor::zeros(device, dtype, [inputs])?);
        for start in (0..count).step_by(PERIOD) {
            let length = PERIOD.min(count - start);
            let bytes = sequence.view().narrow(0, 0..length)?.as_bytes()?;
            inputs.view_mut().narrow(0, start..start + length)?.copy_from_bytes(bytes)?;
        }
        Ok(Self { sequence, inputs, outputs, extras: RefCell::default() })
    }

    pub(super) fn serves(&self, problem: &Problem) -> bool {
        let [inputs, outputs] = Placement::of(problem).elements();
        self.inputs.dtype() == problem.stored_type()
            && inputs <= self.inputs.shape()[0]
            && outputs <= self.outputs.borrow().shape()[0]
    }

    pub(super) fn operands(&self, problem: Problem) -> Result<Operands<'_>> {
        let key = if problem.kind == Kind::Plain { Problem { m: 1, ..problem } } else { problem };
        let known =
            self.extras.borrow().iter().find(|(known, _)| *known == key).map(|(_, extras)| extras.clone());
        let extras = match known {
            Some(extras) => extras,
            None => {
                let weight = |expert| self.weight(&key, expert);
                Rc::new(ExtraSets::new(self.inputs.device(), &key, sets_of(&key), weight)?)
            }
        };
        let mut latest = self.extras.borrow_mut();
        latest.retain(|(known, _)| *known != key);
        latest.insert(0, (key, extras.clone()));
        latest.truncate(KEPT_EXTRAS);
        Ok(Operands { pool: self, problem, placement: Placement::of(&problem), extras })
    }

    /// The weight of `expert` that is quantised: the matrix of that index from the start of the inputs, on the CPU.
    fn weight(&self, &Problem { n, k, dtype, .. }: &Problem, expert: usize) -> Result<Tensor> {
        let mut weight = Tensor::zeros(&Device::cpu(), dtype, [n, k])?;
        let mut sequence = self.sequence.as_bytes()?.to_vec();
        sequence.rotate_left(expert * n * k % PERIOD * dtype.bytes() as usize);
        for piece in weight.as_bytes_mut()?.chunks_mut(sequence.len()) {
            piece.copy_from_slice(&sequence[..piece.len()]);
        }
        Ok(weight)
    }
}

/// The sets of one problem's operands.
#[derive(Clone)]
pub(super) struct Operands<'a> {
    pool: &'a Pool,
    pub problem: Problem,
    placement: Placement,
    pub extras: Rc<ExtraSets>,
}

impl<'a> Operands<'a> {
    pub(super) fn device(&self) -> &'a Device {
        self.pool.inputs.device()
    }

    /// How many sets launches rotate through. A quantised weight is smaller than a plain one and so has more copies,
    /// beside which the pool's sets repeat.
    pub(super) fn sets(&self) -> usize {
        sets_of(&self.problem)
    }

    /// These operands as the peer takes them: with a plain weight in place of a quantised one.
    pub(super) fn dequantized(&self) -> Self {
        let extras = if self.problem.weight.is_some() { Rc::default() } else { self.extras.clone() };
        Self { problem: self.problem.dequantized(), extras, ..*self }
    }

    pub(super) fn extras(&self, set: usize) -> Result<Extras<'_>> {
        self.extras.set(set)
    }

    pub(super) fn product(&self, set: usize) -> Result<Matmul<'_>> {
        self.problem.product_with(self.inputs(set)?, self.extras(set)?)
    }

    fn start(&self, set: usize, input: usize) -> usize {
        if self.problem.weight.is_some() && input == 1 {
            return 0;
        }
        set % self.placement.sets * self.placement.input_pitch + self.placement.starts[input]
    }

    /// A, B, the bias and the addend, as they are stored.
    pub(super) fn inputs(&self, set: usize) -> Result<[TensorView<'a>; 4]> {
        let [a, b, bias, add] = [0, 1, 2, 3].map(|input| {
            let (start, shape) = (self.start(set, input), self.problem.shapes()[input]);
            self.pool.inputs.view().narrow(0, start..start + shape.iter().product::<usize>())?.reshape(shape)
        });
        Ok([a?, b?, bias?, add?])
    }

    /// Lends the output of a set.
    pub(super) fn with_output<T>(
        &self,
        set: usize,
        work: impl FnOnce(TensorViewMut) -> Result<T>,
    ) -> Result<T> {
        let (start, shape) =
            (set % self.placement.sets * self.placement.output_pitch, self.problem.output_shape());
        let range = start..start + shape.iter().product::<usize>();
        let shape = &shape[usize::from(self.problem.kind == Kind::Grouped)..];
        work(self.pool.outputs.borrow_mut().view_mut().narrow(0, range)?.reshape(shape)?)
    }

    /// The elements of `input` in the last set, at the given indices along each axis, on the CPU.
    pub(super) fn gather(&self, input: usize, [batches, rows, columns]: [&Vec<usize>; 3]) -> Result<Tensor> {
        let (dtype, [_, height, width]) = (self.problem.stored_type(), self.problem.shapes()[input]);
        let (sequence, size) = (self.pool.sequence.as_bytes()?, dtype.bytes() as usize);
        let mut bytes = Vec::new();
        for (batch, row) in batches.iter().flat_map(|batch| rows.iter().map(move |row| (batch, row))) {
            let start = self.start(self.sets() - 1, input) + (batch * height + row) * width;
            for column in columns {
                bytes.extend_from_slice(&sequence[(start + column) % PERIOD * size..][..size]);
            }
        }
        Tensor::from_bytes(&Device::cpu(), &bytes, dtype, [batches.len(), rows.len(), columns.len()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite;

    #[test]
    fn sets_of_operands_outgrow_the_cache_unless_there_would_be_too_many() {
        let sets = |shape: &str| {
            Placement::of(&suite::parse(&format!("m,n,k,dtype\n{shape},bf16")).unwrap()[0].problem).sets
        };
        assert_eq!(["8192,8192,8192", "1,4096,4096", "64,64,64"].map(sets), [1, 6, 256]);
    }
}
