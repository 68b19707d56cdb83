//! A problem with its data.

use std::collections::HashMap;

use warploom_core::random::{self, Random};
use warploom_core::reference::{self, Coverage, Subnormals};
use warploom_core::{
    Code, DType, HostInputs, HostMatrix, HostMatrixMut, Matrix, OperandId, Problem, Result, Scalar, Slot,
    element,
};
use warploom_cpu::{InstructionSet, run_with};

pub(crate) const A: Slot = Slot::Data(OperandId::A, 0);
pub(crate) const B: Slot = Slot::Data(OperandId::B, 0);

pub(crate) type Fill = fn(DType, u64, &mut [u8]);

/// A matrix at an odd address, amid bytes that read as NaN.
#[derive(Clone, PartialEq)]
pub(crate) struct Buffer {
    pub bytes: Vec<u8>,
    pub origin: usize,
    starts: Vec<usize>,
}

impl Buffer {
    fn new(matrix: &Matrix, batch: &[u64], shape: [u64; 2], seed: u64, fill: Fill) -> Self {
        const GUARD: i64 = 67;
        let size = matrix.dtype.bytes() as usize;
        let mut offsets = vec![0];
        for (&count, stride) in
            batch.iter().chain(&shape).zip(matrix.batch_strides.iter().chain(&matrix.strides))
        {
            let along = |first| (0..count as i64).map(move |i| first + i * stride * size as i64);
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        let origin = GUARD - offsets.iter().min().unwrap_or(&0);
        let starts: Vec<_> = offsets.iter().map(|offset| (origin + offset) as usize).collect();
        let mut bytes = vec![0xff; starts.iter().max().unwrap_or(&0) + GUARD as usize];
        let mut values = vec![0xff; starts.len() * size];
        fill(matrix.dtype, seed, &mut values);
        for (&start, value) in starts.iter().zip(values.chunks(size)) {
            bytes[start..][..size].copy_from_slice(value);
        }
        Self { bytes, origin: origin as usize, starts }
    }

    fn host(&self) -> HostMatrix<'_> {
        HostMatrix { bytes: &self.bytes, origin: self.origin }
    }

    pub(crate) fn set(&mut self, dtype: DType, values: impl IntoIterator<Item = f64>) {
        for (&start, value) in self.starts.iter().zip(values) {
            element::write_f64(dtype, value, &mut self.bytes[start..]);
        }
    }

    pub(crate) fn get(&self, dtype: DType) -> Vec<f64> {
        self.starts.iter().map(|&start| element::read_f64(dtype, &self.bytes[start..])).collect()
    }
}

/// An operand of the epilogue that is laid out as the output is the output.
pub(crate) struct Case {
    pub problem: Problem,
    buffers: HashMap<Slot, Buffer>,
}

impl Case {
    pub(crate) fn new(problem: Problem, fill: Fill) -> Self {
        let (is_in_place, mut random) = (problem.operands.contains(&problem.output), Random::new(0));
        let mut buffers = HashMap::new();
        for ((slot, matrix), seed) in problem.matrices().zip(1..) {
            let code = slot.operand().and_then(|id| problem[id].format.packing()).map(|packing| packing.code);
            let fill: Fill = match (slot, code) {
                (Slot::Data(..), Some(Code::E4M3)) => |_, seed, bytes| random::fill(DType::E4M3, seed, bytes),
                (Slot::Subscales(..), Some(Code::Nvfp4)) => {
                    |_, seed, bytes| random::fill(DType::E4M3, seed, bytes)
                }
                (Slot::Data(..) | Slot::Subscales(..) | Slot::HighBits(..), Some(_)) => any_bytes,
                (Slot::Data(..), _) if matrix.dtype.bytes() == 1 && !matrix.dtype.is_float() => any_bytes,
                (Slot::Output, _) if is_in_place => fill,
                (Slot::Output | Slot::Extra(_), _) => |_, _, _| (),
                _ => fill,
            };
            let mut buffer = Buffer::new(matrix, &problem.batch, problem.shape(slot), seed, fill);
            // Some places lie outside what they index.
            let mut places =
                |count: u64| (0..buffer.starts.len()).map(|_| random.below(count + 2) as f64 - 1.0).collect();
            let values: Vec<f64> = match slot {
                Slot::Indices(_) => places(problem.shape(A)[0]),
                Slot::Order(_) => places(problem.k),
                Slot::Ends(_) => {
                    let mut ends: Vec<f64> = places(problem.m);
                    ends[0] = problem.m as f64;
                    ends.sort_by(f64::total_cmp);
                    ends
                }
                _ => Vec::new(),
            };
            buffer.set(matrix.dtype, values);
            buffers.insert(slot, buffer);
        }
        Self { problem, buffers }
    }

    pub(crate) fn buffer(&mut self, slot: Slot) -> &mut Buffer {
        self.buffers.get_mut(&slot).unwrap()
    }

    /// Sets the first elements in `slot`, row by row.
    pub(crate) fn set(&mut self, slot: Slot, values: impl IntoIterator<Item = f64>) {
        let dtype = self.problem.matrix(slot).unwrap().dtype;
        self.buffer(slot).set(dtype, values);
    }

    fn inputs(&self) -> HostInputs<'_> {
        let operand = |slot| {
            let is_output = matches!(slot, Slot::EpilogueOperand(index) if self.problem.operands[index] == self.problem.output);
            (!is_output).then(|| self.buffers[&slot].host())
        };
        HostInputs {
            a: self.buffers[&A].host(),
            b: self.buffers[&B].host(),
            operands: self.problem.further_inputs().map(operand).collect(),
            scalars: &[Scalar::Integer(-3), Scalar::Float(0.3)],
        }
    }

    fn output_slots(&self) -> impl Iterator<Item = Slot> {
        self.problem.slots().filter(|slot| matches!(slot, Slot::Output | Slot::Extra(_)))
    }

    /// The outputs before the product.
    pub(crate) fn outputs(&self) -> Vec<Buffer> {
        self.output_slots().map(|slot| self.buffers[&slot].clone()).collect()
    }

    pub(crate) fn run_into(&self, set: InstructionSet, outputs: &mut [Buffer]) -> Result<()> {
        let targets = outputs.iter_mut().map(|it| HostMatrixMut { bytes: &mut it.bytes, origin: it.origin });
        run_with(set, &self.problem, &self.inputs(), targets.collect())
    }

    pub(crate) fn run(&self, set: InstructionSet) -> Result<Vec<Buffer>> {
        let mut outputs = self.outputs();
        self.run_into(set, &mut outputs).map(|()| outputs)
    }

    /// Holds every instruction set to the reference, and to leaving the bytes round the outputs alone.
    pub(crate) fn check(&self) {
        self.check_as(&self.problem);
    }

    /// As [`check`](Self::check), with the reference for `problem`, which differs only in its options.
    pub(crate) fn check_as(&self, problem: &Problem) {
        let (mut inputs, mut passed) = (self.inputs(), Vec::new());
        inputs
            .operands
            .iter_mut()
            .for_each(|operand| *operand = operand.or(Some(self.buffers[&Slot::Output].host())));
        for set in InstructionSet::available() {
            let outputs = self.run(set).unwrap();
            if passed.contains(&outputs) {
                continue;
            }
            let hosts: Vec<_> = outputs.iter().map(Buffer::host).collect();
            if let Err(mismatch) =
                reference::check_all(problem, &inputs, &hosts, Coverage::Sampled, Subnormals::Kept)
            {
                panic!("{set:?}: {mismatch} in {problem:?}");
            }
            for (Buffer { bytes, starts, .. }, slot) in outputs.iter().zip(self.output_slots()) {
                let mut bytes = bytes.clone();
                for &start in starts {
                    bytes[start..][..problem.matrix(slot).unwrap().dtype.bytes() as usize].fill(0xff);
                }
                assert!(bytes.iter().all(|&byte| byte == 0xff), "{set:?} strayed in {problem:?}");
            }
            passed.push(outputs);
        }
    }
}

fn any_bytes(_: DType, seed: u64, bytes: &mut [u8]) {
    let mut random = Random::new(seed);
    bytes.fill_with(|| random.bits() as u8);
}

pub(crate) fn on_threads<R: Send>(count: usize, body: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(body)
}
