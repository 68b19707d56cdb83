//! The check of a result, on some of its rows and columns.

use std::cell::RefCell;

use warploom::{DType, Device, Matmul, Result, Tensor, TensorViewMut};
use warploom_core::random::Random;
use warploom_core::{ensure, error};

use super::extras::{DISTINCT_EXPERTS, ExtraSets};
use super::pool::Operands;
use crate::suite::{Kind, Problem};

/// An output is filled with this byte before a launch. In no type does it make a value that a product here gives.
const POISON: u8 = 0x7F;

/// The peer may round partial sums to the output's type, so it is held to this relative error of the whole sample.
const PEER_TOLERANCE: f64 = 0.02;

/// Some rows and columns of a problem, as a small problem of their own on the CPU.
pub(super) struct Sample<'a> {
    operands: Operands<'a>,
    problem: Problem,
    inputs: [Tensor; 4],
    extras: ExtraSets,
    batches: Vec<usize>,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// The results that have passed. Most plans give the same bits, and the reference takes longer than timing one.
    accepted: RefCell<Vec<Vec<u8>>>,
}

impl<'a> Operands<'a> {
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
            rows.iter().map(|&row| Some(self.extras.group_of(row)? % distinct)).collect();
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
        let extras = ExtraSets::of_sample(&problem, &rows, &columns_of_b, inputs[1].view())?;
        Ok(Sample {
            operands: self.clone(),
            problem,
            inputs,
            extras,
            batches,
            rows,
            columns,
            accepted: RefCell::default(),
        })
    }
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
        self.problem.product_with(self.inputs.each_ref().map(Tensor::view), self.extras.set(0)?)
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
    use crate::bench::pool::Pool;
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
}
