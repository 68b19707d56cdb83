//! The operands of every problem, and the check of a result against them.
//!
//! Filling a gigabyte with normal numbers would take far longer than timing a product. So one pool on the device
//! repeats a short random sequence, every operand is a view of it, and the host knows any element without a copy.

use std::cell::RefCell;
use std::rc::Rc;

use warploom::{DType, Device, Matmul, Result, Tensor, TensorView, TensorViewMut};
use warploom_core::random::Random;
use warploom_core::{ensure, error};

use super::aids::{Aids, DISTINCT_EXPERTS};
use crate::suite::{Aid, Kind, Problem};

/// The length of the sequence: a prime, so that no two rows of a matrix are alike.
const PERIOD: usize = 1_048_573;

/// Launches rotate through sets of operands of this many bytes in all, four times an H100's L2.
const ROTATED_BYTES: usize = 200_000_000;
const MOST_SETS: usize = 256;

/// Packed weights are kept for this many shapes.
const KEPT_AIDS: usize = 4;

/// Operands start at multiples of this many elements, which aligns them as fresh allocations are.
const ALIGNMENT: usize = 256;

/// Repeated, this is no result in any output type.
const POISON: u8 = 0x7F;

/// The peer may round partial sums to the output's type, so it is held to this relative error of the whole sample.
const PEER_TOLERANCE: f64 = 0.02;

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
    /// Those of the latest problems. Packing a weight is slow, and it serves any number of rows.
    aids: RefCell<Vec<(Problem, Rc<Aids>)>>,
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
        Ok(Self { sequence, inputs, outputs, aids: RefCell::default() })
    }

    pub(super) fn serves(&self, problem: &Problem) -> bool {
        let [inputs, outputs] = Placement::of(problem).elements();
        self.inputs.dtype() == problem.stored_type()
            && inputs <= self.inputs.shape()[0]
            && outputs <= self.outputs.borrow().shape()[0]
    }

    pub(super) fn operands(&self, problem: Problem) -> Result<Operands<'_>> {
        let key = if problem.kind == Kind::Plain { Problem { m: 1, ..problem } } else { problem };
        let known = self.aids.borrow().iter().find(|(known, _)| *known == key).map(|(_, aids)| aids.clone());
        let aids = match known {
            Some(aids) => aids,
            None => {
                let weight = |expert| self.weight(&key, expert);
                Rc::new(Aids::new(self.inputs.device(), &key, sets_of(&key), weight)?)
            }
        };
        let mut latest = self.aids.borrow_mut();
        latest.retain(|(known, _)| *known != key);
        latest.insert(0, (key, aids.clone()));
        latest.truncate(KEPT_AIDS);
        Ok(Operands { pool: self, problem, placement: Placement::of(&problem), aids })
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
    aids: Rc<Aids>,
}

impl<'a> Operands<'a> {
    pub(super) fn device(&self) -> &'a Device {
        self.pool.inputs.device()
    }

    /// A packed weight has more sets than the pool, whose own are then used again.
    pub(super) fn sets(&self) -> usize {
        sets_of(&self.problem)
    }

    /// The same without a packed weight, as the peer has them.
    pub(super) fn dequantized(&self) -> Self {
        let aids = if self.problem.weight.is_some() { Rc::default() } else { self.aids.clone() };
        Self { problem: self.problem.dequantized(), aids, ..*self }
    }

    pub(super) fn aid(&self, set: usize) -> Result<Aid<'_>> {
        self.aids.set(set)
    }

    pub(super) fn product(&self, set: usize) -> Result<Matmul<'_>> {
        self.problem.product_with(self.inputs(set)?, self.aid(set)?)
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

    /// Picks the elements to check: the edges, and some at random.
    pub(super) fn sample(&self) -> Result<Sample<'a>> {
        let mut random = Random::new(2);
        let mut pick = |size: usize, more: usize| {
            let mut picks: Vec<_> =
                (0..more).map(|_| random.below(size as u64) as usize).chain([0, size - 1]).collect();
            picks.sort_unstable();
            picks.dedup();
            picks
        };
        let problem = self.problem;
        let (batches, rows, columns) =
            (pick(problem.output_shape()[0], 1), pick(problem.m, 4), pick(problem.columns(), 10));
        let partners = columns.iter().filter(|_| problem.gated).map(|column| column + problem.columns());
        let columns_of_b: Vec<_> = columns.iter().copied().chain(partners).collect();
        let depth: Vec<_> = (0..problem.k).collect();
        let distinct = if problem.weight.is_some() { DISTINCT_EXPERTS } else { problem.batch };
        let groups: Option<Vec<_>> =
            rows.iter().map(|&row| Some(self.aids.group_of(row)? % distinct)).collect();
        let weights = groups.as_ref().unwrap_or(&batches);
        let stored = |batches, x, y, transposed| if transposed { [batches, y, x] } else { [batches, x, y] };
        let (none, first) = (Vec::new(), vec![0]);
        let [a, b, bias, add] = [
            self.gather(0, stored(&batches, &rows, &depth, problem.transposed[0])),
            self.gather(1, stored(weights, &depth, &columns_of_b, problem.transposed[1])),
            self.gather(2, [&first, if problem.bias { &first } else { &none }, &columns_of_b]),
            self.gather(3, [if problem.add { &batches } else { &none }, &rows, &columns_of_b]),
        ];
        let problem = Problem { batch: weights.len(), m: rows.len(), n: columns_of_b.len(), ..problem };
        let inputs = [a?, b?, bias?, add?];
        let aids = Aids::of_sample(&problem, &rows, &columns_of_b, inputs[1].view())?;
        Ok(Sample {
            operands: self.clone(),
            problem,
            inputs,
            aids,
            batches,
            rows,
            columns,
            accepted: RefCell::default(),
        })
    }

    /// The elements of an input of the last set at these indices along each axis, on the CPU.
    fn gather(&self, input: usize, [batches, rows, columns]: [&Vec<usize>; 3]) -> Result<Tensor> {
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

/// Some rows and columns of a problem, as a small problem of their own on the CPU.
pub(super) struct Sample<'a> {
    operands: Operands<'a>,
    problem: Problem,
    inputs: [Tensor; 4],
    aids: Aids,
    batches: Vec<usize>,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// The results that have passed. Most plans give the same bits, and the reference takes longer than timing one.
    accepted: RefCell<Vec<Vec<u8>>>,
}

impl Sample<'_> {
    /// Runs a contender, and holds it to Warploom's bound on each element.
    pub(super) fn check(&self, launch: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let result = self.result_of(launch)?;
        let (bytes, mut accepted) = (result.as_bytes()?.to_vec(), self.accepted.borrow_mut());
        if !accepted.contains(&bytes) {
            let wrong = |error| error!(Internal, "wrong result among the sampled rows and columns: {error}");
            self.product()?.check(&result).map_err(wrong)?;
            accepted.push(bytes);
        }
        Ok(())
    }

    /// Runs the peer, and sees that it computes the same product.
    pub(super) fn check_peer(&self, launch: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let got = self.result_of(launch)?.to_dtype(DType::F64)?.to_vec::<f64>()?;
        let want = self.product()?.out_dtype(DType::F64).run()?.to_vec::<f64>()?;
        let norm = |values: &mut dyn Iterator<Item = f64>| values.fold(0.0, f64::hypot);
        let error = norm(&mut got.iter().zip(&want).map(|(got, want)| got - want));
        let allowed = PEER_TOLERANCE * norm(&mut want.iter().copied());
        ensure!(
            error <= allowed,
            Internal,
            "its result is off by {error:.2e}, where {allowed:.2e} is allowed"
        );
        Ok(())
    }

    fn product(&self) -> Result<Matmul<'_>> {
        self.problem.product_with(self.inputs.each_ref().map(Tensor::view), self.aids.set(0)?)
    }

    /// Poisons the sampled rows, launches, and reads them back.
    fn result_of(&self, launch: &dyn Fn(usize) -> Result<()>) -> Result<Tensor> {
        let (set, dtype) = (self.operands.sets() - 1, self.problem.dtype.output_type());
        let size = dtype.bytes() as usize;
        let poison = vec![POISON; self.operands.problem.columns() * size];
        self.for_each_row(set, |mut row| row.copy_from_bytes(&poison))?;
        launch(set)?;
        let mut bytes = Vec::new();
        self.for_each_row(set, |row| {
            let row = row.view().to_bytes()?;
            let unwritten = row.chunks(size).position(|element| element == &poison[..size]);
            unwritten.map_or(Ok(()), |column| {
                Err(error!(Internal, "wrong result: column {column} is not written"))
            })?;
            self.columns.iter().for_each(|column| bytes.extend_from_slice(&row[column * size..][..size]));
            Ok(())
        })?;
        let shape = &self.problem.output_shape()[usize::from(self.problem.kind == Kind::Grouped)..];
        Tensor::from_bytes(&Device::cpu(), &bytes, dtype, shape)
    }

    fn for_each_row(&self, set: usize, mut work: impl FnMut(TensorViewMut) -> Result<()>) -> Result<()> {
        for (&batch, &row) in
            self.batches.iter().flat_map(|batch| self.rows.iter().map(move |row| (batch, row)))
        {
            self.operands.with_output(set, |output| {
                work(
                    output
                        .reshape(self.operands.problem.output_shape())?
                        .narrow(0, batch..batch + 1)?
                        .narrow(1, row..row + 1)?,
                )
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite;

    #[test]
    fn the_sample_passes_the_right_product_and_fails_a_wrong_or_a_missing_one() {
        let rows = suite::parse(
            "batch,m,n,k,dtype,layout,epilogue,group,weight\n3,9,20,31,f32,tn,bias+add+relu\n1,70,5,66,i8,nt,\n\
             1,3,40,300,bf16,nt,,int4\n1,9,200,300,e4m3,nt,,fp8\n5,30,20,33,f16,nt,bias,grouped\n\
             1,3,40,300,f16,nt,swiglu,a,int8\n5,30,20,96,bf16,nt,,grouped,mxfp4\n1,2,9,200,bf16,nt,bias,a,fp8",
        );
        for suite::Row { problem, .. } in rows.unwrap() {
            let pool = Pool::new(&Device::cpu(), problem.stored_type(), [&problem].into_iter()).unwrap();
            let operands = pool.operands(problem).unwrap();
            let (sample, product) = (operands.sample().unwrap(), |set| operands.product(set));
            let right = |set| operands.with_output(set, |output| product(set)?.run_into(output));
            let stale = |set| operands.with_output(set, |output| product(0)?.run_into(output));
            assert_eq!((sample.check(&right), sample.check_peer(&right)), (Ok(()), Ok(())));
            assert!(sample.check(&stale).is_err() && sample.check_peer(&stale).is_err());
            assert!(sample.check(&|_| Ok(())).unwrap_err().to_string().contains("not written"));
        }
    }

    #[test]
    fn sets_of_operands_outgrow_the_cache_unless_there_would_be_too_many() {
        let sets = |shape: &str| {
            Placement::of(&suite::parse(&format!("m,n,k,dtype\n{shape},bf16")).unwrap()[0].problem).sets
        };
        assert_eq!(["8192,8192,8192", "1,4096,4096", "64,64,64"].map(sets), [1, 6, 256]);
    }
}
