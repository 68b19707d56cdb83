//! Running a product's kernels in the simulator, under its checker.

use warploom_core::{Problem, ensure, error};
use warploom_kernel::{Program, sim};

use super::Matmul;
use crate::device::CPU;
use crate::kernel::replica::{MOST_BYTES, Replica, expect_room};
use crate::kernel::{Report, SyncPoint};
use crate::tensor::Region;
use crate::{Plan, Result, Target, Tensor};

/// The most multiply-adds that are simulated.
const MOST_TERMS: u64 = 1 << 31;

/// What [`Matmul::simulate`] saw.
#[derive(Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// The plan that ran, with every choice fixed.
    pub plan: Plan,
    /// The kernels' faults and their traffic.
    pub report: Report,
    /// The results, on the CPU. An element that no thread wrote has all of its bits set.
    pub outputs: Vec<Tensor>,
}

impl Matmul<'_> {
    /// Runs the kernels that `target` would, on copies of the tensors, and reports their races, their other faults
    /// and their traffic.
    ///
    /// ```
    /// use warploom::{DType, Device, Matmul, Tensor};
    ///
    /// let a = Tensor::random(&Device::cpu(), DType::F16, [64, 64], 1)?;
    /// let (product, target) = (Matmul::new(&a, &a), "sm_80".parse()?);
    /// let simulation = product.simulate(&target)?;
    /// assert!(simulation.report.findings.is_empty());
    /// product.check_all(&simulation.outputs)?;
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn simulate(&self, target: &Target) -> Result<Simulation> {
        self.simulate_changed(target, Ok)
    }

    /// As [`simulate`](Self::simulate), without one of the [`sync_points`](Self::sync_points), to learn what that
    /// protects.
    pub fn simulate_without_sync(&self, target: &Target, index: usize) -> Result<Simulation> {
        self.simulate_changed(target, |program| sim::without_sync(&program, index))
    }

    fn simulate_changed(
        &self,
        target: &Target,
        change: impl FnOnce(Program) -> Result<Program>,
    ) -> Result<Simulation> {
        ensure!(
            !self.settings.adds_in_place,
            Invalid,
            "add_in_place needs an output; simulate with a copy of it as add"
        );
        self.fits_simulator()?;
        let (mut replica, mut copy, mut outputs) = (Replica::default(), self.clone(), self.fresh_outputs()?);
        for region in copy.inputs_mut() {
            *region = Region { device: None, address: replica.copy_input(region)?, ..*region };
        }
        for output in &mut outputs {
            output.address = replica.allocate(output.layout.bytes() as u64)?;
        }
        let (call, tensors) =
            (copy.lower_all(&outputs[0], &outputs[1..])?, copy.tensors(&outputs[0], &outputs[1..]));
        for (output, result) in outputs.iter().zip(call.problem.results()) {
            if call.problem.is_grouped() || result.scatter.is_some() {
                replica.clear(output.address);
            }
        }

        let (plan, program) = self.planned(&call.problem, target)?;
        let program = change(program)?;
        let sources = call.sources.iter().map(|&source| tensors.operand(source).0);
        let extras = tensors.extras.iter().map(|_| "extra out");
        let names: Vec<_> = ["a", "b", "out"].into_iter().chain(sources).chain(extras).collect();
        let (buffers, scalars) = (call.addresses(&tensors).collect::<Vec<_>>(), call.scalar_bits());
        let report = replica.run(&program, target, &names, &buffers, &scalars)?;

        let download = |output: &Region| {
            let mut tensor = Tensor::uninitialised(&CPU, output.layout)?;
            replica.copy_back(output.address, &mut tensor.view_mut()).map(|()| tensor)
        };
        Ok(Simulation { plan, report, outputs: outputs.iter().map(download).collect::<Result<_>>()? })
    }

    /// The barriers, waits and fences of the kernels that would run on `target`, in order.
    pub fn sync_points(&self, target: &Target) -> Result<Vec<SyncPoint>> {
        Ok(sim::sync_points(&self.program(target)?))
    }

    /// Refuses a product that is too large to simulate, and names a size that is not. Placeholders will do.
    #[doc(hidden)]
    pub fn fits_simulator(&self) -> Result<()> {
        fits_simulator(&self.problem()?)?;
        let outputs = self.fresh_outputs()?;
        let bytes = self.inputs().chain(&outputs).map(|region| region.layout.span().len() as u64);
        expect_room(bytes.fold(0, u64::saturating_add))
    }
}

/// As [`Matmul::fits_simulator`].
pub(crate) fn fits_simulator(problem: &Problem) -> Result<()> {
    let batch =
        if problem.is_grouped() || problem.a.rows.k_groups.is_some() { &[][..] } else { &problem.batch };
    let batch = batch.iter().fold(1_u64, |count, &size| count.saturating_mul(size));
    let widths =
        [problem.a.data(), problem.b.data(), &problem.output].map(|matrix| f64::from(matrix.dtype.bytes()));
    let fits = |sizes: [u64; 4]| {
        let [batch, m, n, k] = sizes.map(|size| size as f64);
        // Half of the bytes are left for the epilogue's operands.
        let bytes = batch * (m * k * widths[0] + k * n * widths[1] + m * n * widths[2]);
        batch * m * n * k <= MOST_TERMS as f64 && bytes <= (MOST_BYTES / 2) as f64
    };
    let given = [batch, problem.m, problem.n, problem.whole_k()];
    let mut smaller = given;
    while !fits(smaller) {
        let largest = smaller.iter_mut().max().expect("there are four sizes");
        *largest = largest.next_power_of_two() / 2;
    }
    if smaller == given {
        return Ok(());
    }
    let text = |sizes: [u64; 4]| sizes.map(|size| size.to_string())[usize::from(sizes[0] == 1)..].join("x");
    Err(error!(
        Unsupported,
        "{} is too large to simulate: the limits are 2^{} multiply-adds and {} MiB of matrices. Use {}, with the \
         larger product's plan.",
        text(given),
        MOST_TERMS.ilog2(),
        MOST_BYTES >> 21,
        text(smaller)
    ))
}
