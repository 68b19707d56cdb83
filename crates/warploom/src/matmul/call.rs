//! Running a lowered product on its tensors.

use std::borrow::Cow;
use std::sync::Arc;

use warploom_core::{HostInputs, Matrix, Node, Problem, Scalar, Slot, ensure};
use warploom_driver::Loaded;

use super::Allocator;
use super::accumulate::Step;
use super::epilogue::Columns;
use super::sizes::alignment;
use crate::device::CPU;
use crate::gpu::Ready;
use crate::tensor::{Layout, Region};
use crate::{Device, Plan, Result, Tensor, TensorView, TensorViewMut};

/// A product with everything settled but its addresses.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) problem: Problem,
    pub(super) plan: Plan,
    pub(super) step: Option<Step>,
    /// One for each of [`Problem::further_inputs`]. A tensor that the epilogue does not read has none.
    pub(super) sources: Vec<Source>,
    pub(super) scalars: Vec<Scalar>,
}

/// Where an input other than A and B comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    /// An index into [`Tensors::operands`].
    Given(usize),
    /// The gate's or up's share of such a tensor.
    HalfOf(usize, Columns),
    HalfOfB(Columns),
    Output,
}

/// The tensors of one launch.
pub(super) struct Tensors<'a> {
    pub(super) a: &'a Region<'a>,
    pub(super) b: &'a Region<'a>,
    pub(super) operands: Vec<(&'a str, &'a Region<'a>)>,
    pub(super) output: &'a Region<'a>,
    /// The outputs after the first.
    pub(super) extras: &'a [Region<'a>],
}

impl<'a> Tensors<'a> {
    pub(super) fn named(&self) -> impl Iterator<Item = (&'a str, &'a Region<'a>)> {
        let first = [("a", self.a), ("b", self.b), ("out", self.output)];
        first
            .into_iter()
            .chain(self.operands.iter().copied())
            .chain(self.extras.iter().map(|extra| ("out", extra)))
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = &'a Region<'a>> {
        [self.output].into_iter().chain(self.extras)
    }

    pub(super) fn operand(&self, source: Source) -> (&'a str, Region<'a>) {
        match source {
            Source::Given(index) => (self.operands[index].0, *self.operands[index].1),
            Source::HalfOf(index, columns) => (self.operands[index].0, columns.of(self.operands[index].1)),
            Source::HalfOfB(columns) => ("b", columns.of(self.b)),
            Source::Output => ("out", *self.output),
        }
    }

    pub(super) fn device(&self) -> Result<&'a Device> {
        // An output that is still to be allocated will follow the rest.
        let is_fresh = |region: &Region| {
            region.device.is_none() && self.outputs().any(|it| std::ptr::addr_eq(it, region))
        };
        shared_device(self.named().filter(|(_, region)| !is_fresh(region)))
    }
}

/// The device that all the tensors share, with the caller's stream if any of them has one.
pub(crate) fn shared_device<'t, 'a: 't>(
    tensors: impl IntoIterator<Item = (&'t str, &'t Region<'a>)>,
) -> Result<&'a Device> {
    let mut tensors = tensors.into_iter();
    let (first, region) = tensors.next().expect("there is a tensor");
    let mut chosen = region.device()?;
    for (name, region) in tensors {
        let device = region.device()?;
        ensure!(device == chosen, Invalid, "{name} is on {device}, but {first} is on {chosen}");
        match (chosen.stream.0, device.stream.0) {
            (0, _) => chosen = device,
            (ours, theirs) => {
                ensure!(theirs == 0 || theirs == ours, Invalid, "{name} is on another stream than the rest")
            }
        }
    }
    Ok(chosen)
}

/// The address of scratch memory for `program` from `allocator`, if there is one and the program needs any.
pub(super) fn scratch_for(program: &Loaded, allocator: Option<Allocator>) -> Result<Option<u64>> {
    let bytes = program.scratch_bytes() as usize;
    allocator.filter(|_| bytes > 0).map(|allocate| Ok(allocate(bytes)?.addr() as u64)).transpose()
}

impl Call {
    /// Computes the product, or queues it.
    ///
    /// # Safety
    ///
    /// The tensors have the layouts and at least the alignments that the call was lowered from, and the
    /// outputs are writable.
    pub(super) unsafe fn run(&self, tensors: &Tensors, allocator: Option<Allocator>) -> Result<()> {
        let device = tensors.device()?;
        self.refuse_overlap(tensors)?;
        // SAFETY: passed on to the caller.
        unsafe {
            match self.ready_on(device)? {
                None => self.run_on_cpu(tensors),
                Some(ready) => self.launch(&ready, tensors, device, allocator),
            }
        }
    }

    /// This call for `tensors` that differ only in their addresses.
    pub(super) fn aligned_as(&self, tensors: &Tensors) -> Self {
        let mut call = self.clone();
        let mut addresses = self.addresses(tensors);
        call.problem.change_matrices(|_, matrix| {
            matrix.alignment = alignment(addresses.next().expect("each matrix is bound"), matrix.dtype);
        });
        call
    }

    /// The buffers that a program binds, in order.
    pub(super) fn addresses(&self, tensors: &Tensors) -> impl Iterator<Item = u64> {
        let inputs = self.sources.iter().map(|&source| tensors.operand(source).1.address);
        let extras = tensors.extras.iter().map(|extra| extra.address);
        [tensors.a.address, tensors.b.address, tensors.output.address].into_iter().chain(inputs).chain(extras)
    }

    /// The call's program on a GPU. The CPU needs none.
    pub(super) fn ready_on(&self, device: &Device) -> Result<Option<Arc<Ready>>> {
        let Some(gpu) = device.gpu else { return self.refuse_gpu_options().map(|()| None) };
        let Some(Step(step)) = &self.step else { return gpu.ready(&self.problem, &self.plan).map(Some) };
        // Only its kernel tells one step from another, so its program cannot be looked up.
        gpu.admit(&self.problem)?;
        let (plan, program) =
            warploom_gemm::build_with(&self.problem, gpu.backend.target(), &self.plan.0, &**step)?;
        gpu.load(plan, &program).map(Some)
    }

    /// The scalars that a program binds, in order.
    pub(super) fn scalar_bits(&self) -> Vec<u64> {
        warploom_cpu::with_standard_floats(|| self.problem.scalar_bits(&self.scalars))
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run), and the program is this call's on the tensors' device.
    pub(super) unsafe fn launch(
        &self,
        Ready { program, .. }: &Ready,
        tensors: &Tensors,
        device: &Device,
        allocator: Option<Allocator>,
    ) -> Result<()> {
        let buffers: Vec<_> = self.addresses(tensors).collect();
        let scratch = scratch_for(program, allocator)?;
        // SAFETY: passed on to the caller, and to whoever gave the allocator.
        unsafe { program.launch(&buffers, &self.scalar_bits(), scratch, device.stream) }
    }

    pub(super) fn refuse_gpu_options(&self) -> Result<()> {
        let plan = &self.plan;
        ensure!(
            *plan == Plan::default(),
            Unsupported,
            "the plan {plan} is for a GPU; try it on a sim:TARGET device"
        );
        ensure!(
            self.step.is_none(),
            Unsupported,
            "an accumulate step is for a GPU; try it on a sim:TARGET device"
        );
        Ok(())
    }

    pub(super) fn refuse_overlap(&self, tensors: &Tensors) -> Result<()> {
        let operands = (0..self.sources.len()).filter(|&index| !self.is_output(index, tensors));
        let operands = operands.map(|index| tensors.operand(self.sources[index]));
        for (name, input) in [("a", *tensors.a), ("b", *tensors.b)].into_iter().chain(operands) {
            ensure!(
                !tensors.outputs().any(|output| input.overlaps(output)),
                Invalid,
                "out overlaps {name}; only an addend may share the output's memory, element for element"
            );
        }
        for (index, extra) in (1..).zip(tensors.extras) {
            // The CPU copies an output that lies amid another by its strides, which an address map lacks.
            let is_scattered = self.problem.epilogue.extras[index - 1].scatter.is_some();
            let meets = if is_scattered { Region::spans_meet } else { Region::overlaps };
            let is_apart = !tensors.outputs().take(index).any(|earlier| meets(earlier, extra));
            ensure!(is_apart, Invalid, "output {index} overlaps an earlier one; give each its own memory");
        }
        Ok(())
    }

    /// Whether an operand of the epilogue is the output, element for element.
    fn is_output(&self, index: usize, tensors: &Tensors) -> bool {
        let Problem { batch, m, n, output, operands, epilogue, .. } = &self.problem;
        let agrees = |operand: &Matrix| {
            let same = |axis: usize, size: u64| size == 1 || operand.strides[axis] == output.strides[axis];
            let same_batches = batch.is_empty() || operand.batch_strides == output.batch_strides;
            operand.dtype == output.dtype && same(0, *m) && same(1, *n) && same_batches
        };
        // A kernel may read an address map's operands after it has stored the first output.
        let is_index =
            || epilogue.steps().any(|(id, node)| node == Node::Operand(index) && epilogue.is_index(id));
        tensors.operand(self.sources[index]).1.address == tensors.output.address
            && epilogue.places_first()
            && !(epilogue.extras.iter().any(|extra| extra.scatter.is_some()) && is_index())
            && operands.get(index).is_some_and(agrees)
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_on_cpu(&self, tensors: &Tensors) -> Result<()> {
        let region = |index: usize| match index.checked_sub(2) {
            None => Some(*[tensors.a, tensors.b][index]),
            Some(index) => (!self.is_output(index, tensors)).then(|| tensors.operand(self.sources[index]).1),
        };
        // Inputs and outputs are borrowed as slices, so an input whose span meets an output's is copied.
        let (mut problem, mut copies, count) =
            (Cow::Borrowed(&self.problem), Vec::new(), 2 + self.sources.len());
        for index in 0..count {
            if let Some(amid) =
                region(index).filter(|it| tensors.outputs().any(|output| it.spans_meet(output)))
            {
                let slot = self.problem.slots().filter(|&slot| slot != Slot::Output).nth(index);
                let (_, copy) = copy_elements(problem.to_mut(), slot.expect("each input has a slot"), amid)?;
                copies.push((index, copy));
            }
        }
        // Likewise a further output is computed in a copy, if its span meets an earlier one's.
        let mut stand_ins = Vec::new();
        for (index, extra) in tensors.extras.iter().enumerate() {
            if tensors.outputs().take(1 + index).any(|earlier| earlier.spans_meet(extra)) {
                stand_ins.push((1 + index, copy_elements(problem.to_mut(), Slot::Extra(index), *extra)?));
            }
        }
        let host = |index: usize| match copies.iter().find(|(copied, _)| *copied == index) {
            Some((_, copy)) => Some(copy.view().0.host()),
            None => region(index).map(|region| region.host()),
        };
        let [a, b] = [0, 1].map(|index| host(index).expect("neither A nor B is the output"));
        let inputs = HostInputs { a, b, operands: (2..count).map(host).collect(), scalars: &self.scalars };
        let mut outputs: Vec<Region> = tensors.outputs().copied().collect();
        for (index, (_, copy)) in &mut stand_ins {
            outputs[*index] = copy.view_mut().0;
        }
        // SAFETY: the outputs are writable, and nothing else borrows any of their spans.
        warploom_cpu::run(&problem, &inputs, outputs.iter().map(|it| unsafe { it.host_mut() }).collect())?;
        stand_ins.into_iter().try_for_each(|(_, (elements, copy))| TensorViewMut(elements).copy_from(&copy))
    }
}

/// The distinct elements of the matrix in `slot`, which starts where `region` does, and a dense copy of them. `problem` is
/// changed to describe the copy. Its axes keep their order in memory, so the same kernel reads it.
fn copy_elements<'a>(problem: &mut Problem, slot: Slot, region: Region<'a>) -> Result<(Region<'a>, Tensor)> {
    let sizes = [&problem.batch[..], &problem.shape(slot)].concat();
    let Matrix { batch_strides, strides, .. } = problem.matrix_mut(slot).expect("the slot was listed");
    let mut axes: Vec<_> = sizes.into_iter().zip(batch_strides.iter_mut().chain(strides)).collect();
    axes.retain(|(size, stride)| *size == 0 || (*size > 1 && **stride != 0));
    axes.sort_by_key(|(_, stride)| std::cmp::Reverse(stride.unsigned_abs()));
    let (shape, strides): (Vec<_>, Vec<_>) =
        axes.iter().map(|(size, stride)| (*size as usize, **stride as isize)).unzip();
    let elements = region.moved(Layout::new(region.layout.dtype, &shape, &strides)?, 0);
    let copy = TensorView(elements).to_device(&CPU)?;
    for ((_, stride), &dense) in axes.into_iter().zip(copy.view().strides()) {
        *stride = dense as i64;
    }
    Ok((elements, copy))
}
