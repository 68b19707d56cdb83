//! Running a lowered product on its tensors.

use warploom_core::{HostInputs, HostMatrix, Matrix, Problem, Scalar, ensure, error};

use super::Allocator;
use crate::tensor::{Region, zeroed};
use crate::{Device, Plan, Result};

/// A product with everything settled but its addresses.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) problem: Problem,
    pub(super) plan: Plan,
    /// One for each of the problem's operands. A tensor that the epilogue does not read has none.
    pub(super) sources: Vec<Source>,
    pub(super) scalars: Vec<Scalar>,
}

/// Where an operand of the epilogue comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    /// An index into [`Tensors::operands`].
    Given(usize),
    Output,
}

/// The tensors of one launch.
pub(super) struct Tensors<'a> {
    pub(super) a: &'a Region<'a>,
    pub(super) b: &'a Region<'a>,
    pub(super) operands: Vec<(&'a str, &'a Region<'a>)>,
    pub(super) output: &'a Region<'a>,
}

impl<'a> Tensors<'a> {
    pub(super) fn named(&self) -> impl Iterator<Item = (&'a str, &'a Region<'a>)> {
        [("a", self.a), ("b", self.b), ("out", self.output)].into_iter().chain(self.operands.iter().copied())
    }

    pub(super) fn operand(&self, source: Source) -> (&'a str, &'a Region<'a>) {
        match source {
            Source::Given(index) => self.operands[index],
            Source::Output => ("out", self.output),
        }
    }

    /// The device that all the tensors share, with the caller's stream if any of them has one.
    pub(super) fn device(&self) -> Result<&'a Device> {
        let mut chosen = self.a.device()?;
        // An output that is still to be allocated will follow the rest.
        for (name, region) in self.named().filter(|&(name, region)| name != "out" || region.device.is_some())
        {
            let device = region.device()?;
            ensure!(device == chosen, Invalid, "{name} is on {device}, but a is on {chosen}");
            match (chosen.stream.0, device.stream.0) {
                (0, _) => chosen = device,
                (ours, theirs) => ensure!(
                    theirs == 0 || theirs == ours,
                    Invalid,
                    "{name} is on another stream than the rest"
                ),
            }
        }
        Ok(chosen)
    }
}

impl Call {
    /// Computes the product, or queues it.
    ///
    /// # Safety
    ///
    /// The tensors have the layouts and at least the alignments that the call was lowered from, and the output
    /// is writable.
    pub(super) unsafe fn run(&self, tensors: &Tensors, _allocator: Option<Allocator>) -> Result<()> {
        let device = tensors.device()?;
        self.refuse_overlap(tensors)?;
        match device.gpu {
            // SAFETY: passed on to the caller.
            None => unsafe { self.run_on_cpu(tensors) },
            Some(_) => Err(error!(Unsupported, "this build has no kernels for {device}")),
        }
    }

    pub(super) fn refuse_plan_on_cpu(&self) -> Result<()> {
        let plan = &self.plan;
        ensure!(
            *plan == Plan::default(),
            Unsupported,
            "the plan {plan} is for a GPU; try it on a sim:TARGET device"
        );
        Ok(())
    }

    fn refuse_overlap(&self, tensors: &Tensors) -> Result<()> {
        let operands = (0..self.sources.len()).filter(|&index| !self.is_output(index, tensors));
        let operands = operands.map(|index| tensors.operand(self.sources[index]));
        for (name, input) in [("a", tensors.a), ("b", tensors.b)].into_iter().chain(operands) {
            ensure!(
                !input.overlaps(tensors.output),
                Invalid,
                "out overlaps {name}; only an addend may share the output's memory, element for element"
            );
        }
        Ok(())
    }

    /// Whether an operand of the epilogue is the output, element for element.
    fn is_output(&self, index: usize, tensors: &Tensors) -> bool {
        let Problem { batch, m, n, output, operands, .. } = &self.problem;
        let agrees = |operand: &Matrix| {
            let same = |axis: usize, size: u64| size == 1 || operand.strides[axis] == output.strides[axis];
            let same_batches = batch.is_empty() || operand.batch_strides == output.batch_strides;
            operand.dtype == output.dtype && same(0, *m) && same(1, *n) && same_batches
        };
        tensors.operand(self.sources[index]).1.address == tensors.output.address && agrees(&operands[index])
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_on_cpu(&self, tensors: &Tensors) -> Result<()> {
        self.refuse_plan_on_cpu()?;
        let input = |region| Input::new(region, tensors.output);
        let operand = |index| {
            (!self.is_output(index, tensors))
                .then(|| input(tensors.operand(self.sources[index]).1))
                .transpose()
        };
        let (a, b) = (input(tensors.a)?, input(tensors.b)?);
        let operands = (0..self.sources.len()).map(operand).collect::<Result<Vec<_>>>()?;
        let inputs = HostInputs {
            a: a.matrix(),
            b: b.matrix(),
            operands: operands.iter().map(|operand| operand.as_ref().map(Input::matrix)).collect(),
            scalars: &self.scalars,
        };
        // SAFETY: the output is writable, and no input borrows any of its span.
        warploom_cpu::run(&self.problem, &inputs, unsafe { tensors.output.host_mut() })
    }
}

/// An input on the CPU. One that interleaves with the output is copied, since both are borrowed as slices.
enum Input<'a> {
    Borrowed(HostMatrix<'a>),
    Copied { bytes: Vec<u8>, origin: usize },
}

impl<'a> Input<'a> {
    fn new(region: &Region<'a>, output: &Region) -> Result<Self> {
        let matrix = region.host();
        if !region.spans_meet(output) {
            return Ok(Self::Borrowed(matrix));
        }
        let mut bytes = zeroed(matrix.bytes.len())?;
        bytes.copy_from_slice(matrix.bytes);
        Ok(Self::Copied { bytes, origin: matrix.origin })
    }

    fn matrix(&self) -> HostMatrix<'_> {
        match *self {
            Self::Borrowed(matrix) => matrix,
            Self::Copied { ref bytes, origin } => HostMatrix { bytes, origin },
        }
    }
}
