//! A product that is planned and compiled once, and launched often.

use std::sync::Arc;

use warploom_core::ensure;

use super::call::{Call, Tensors};
use super::{Matmul, Role};
use crate::gpu::Ready;
use crate::tensor::{Layout, Region};
use crate::{Device, Plan, Result, TensorView, TensorViewMut};

/// A product with its kernels compiled and its arguments packed. It borrows no tensor: each launch takes new
/// ones, with the same types, shapes and strides. Tensors that are less aligned than those it was prepared with
/// still work, but may need another kernel. Scratch memory is always Warploom's own.
///
/// A product with a quantised weight cannot be launched so. Preparing it only makes [`Matmul::run`] warm.
///
/// ```
/// use warploom::{DType, Device, Matmul, Tensor};
///
/// let device = Device::best()?;
/// let w = Tensor::from_slice(&device, &[0.0_f32, 1.0, 1.0, 1.0], [2, 2])?;
/// let mut x = Tensor::from_slice(&device, &[0.0_f32, 1.0], [2])?;
/// let mut y = Tensor::zeros(&device, DType::F32, [2])?;
///
/// let step = Matmul::new(&x, &w).prepare()?;
/// for _ in 0..10 {
///     step.launch(&x, &w, &[], &mut y)?;
///     std::mem::swap(&mut x, &mut y);
/// }
/// assert_eq!(x.to_vec::<f32>()?, [55.0, 89.0]);
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Debug)]
pub struct Prepared {
    call: Call,
    device: Device,
    on_gpu: Option<Packed>,
    roles: Vec<Role>,
    /// In the order of [`Tensors::named`].
    layouts: Vec<Layout>,
}

/// A program with all of its bindings but the addresses.
#[derive(Debug)]
struct Packed {
    ready: Arc<Ready>,
    scalars: Vec<u64>,
    /// What it assumes of each address.
    alignments: Vec<u64>,
}

impl Packed {
    fn new(call: &Call, ready: Arc<Ready>) -> Self {
        let alignments = call.problem.matrices().map(|(_, matrix)| matrix.alignment.into()).collect();
        Self { ready, scalars: call.scalar_bits(), alignments }
    }
}

impl Matmul<'_> {
    /// Plans and compiles the product for a contiguous output. It also makes later calls of
    /// [`run`](Self::run) warm.
    pub fn prepare(&self) -> Result<Prepared> {
        self.prepare_region(&self.fresh_output()?)
    }

    /// As [`prepare`](Self::prepare), for outputs with the type and strides of this one.
    pub fn prepare_for<'o>(&self, output: impl Into<TensorView<'o>>) -> Result<Prepared> {
        self.prepare_region(&output.into().0)
    }

    fn prepare_region(&self, output: &Region) -> Result<Prepared> {
        let extras = &self.fresh_outputs()?[1..];
        let (call, tensors) = (self.lower_all(output, extras)?, self.tensors(output, extras));
        let device = tensors.device()?.clone();
        let on_gpu = call.ready_on(&device)?.map(|ready| Packed::new(&call, ready));
        let roles = self.operands.iter().map(|(role, _)| role.clone()).collect();
        Ok(Prepared {
            call,
            device,
            on_gpu,
            roles,
            layouts: tensors.named().map(|(_, region)| region.layout).collect(),
        })
    }
}

impl Prepared {
    /// The plan that runs, with every choice fixed. The CPU has none.
    pub fn plan(&self) -> Option<Plan> {
        self.on_gpu.as_ref().map(|packed| Plan::whole(&packed.ready.plan))
    }

    /// Computes the product of these tensors. `operands` are all the others that it reads, such as the
    /// bias, in the order in which [`Matmul`] was given them.
    pub fn launch<'t>(
        &self,
        a: impl Into<TensorView<'t>>,
        b: impl Into<TensorView<'t>>,
        operands: &[TensorView<'t>],
        output: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        self.launch_all(a, b, operands, [output])
    }

    /// As [`launch`](Self::launch), with an output for each of the epilogue's results. All but the first are
    /// contiguous.
    pub fn launch_all<'t>(
        &self,
        a: impl Into<TensorView<'t>>,
        b: impl Into<TensorView<'t>>,
        operands: &[TensorView<'t>],
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'t>>>,
    ) -> Result<()> {
        let is_plain = self.call.problem.b.format.packing().is_none();
        ensure!(is_plain, Unsupported, "a launch takes no quantised weight; use run_into, which is now warm");
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        let (given, wanted) = (outputs.len(), 1 + self.call.problem.epilogue.extras.len());
        ensure!(given == wanted, Invalid, "the product was prepared with {wanted} outputs, not {given}");
        let (given, wanted) = (operands.len(), self.roles.len());
        ensure!(
            given == wanted,
            Invalid,
            "the product was prepared with {wanted} epilogue operands, not {given}"
        );
        let operands = self.roles.iter().zip(operands).map(|(role, view)| (role.name(), &view.0)).collect();
        let tensors =
            Tensors { a: &a.into().0, b: &b.into().0, operands, output: &outputs[0], extras: &outputs[1..] };
        let device = tensors.device()?;
        ensure!(
            *device == self.device,
            Invalid,
            "the product was prepared for {}, not {device}",
            self.device
        );
        for ((name, region), layout) in tensors.named().zip(&self.layouts) {
            ensure!(
                region.layout == *layout,
                Invalid,
                "{name} is {}, but was prepared as {layout}",
                region.layout
            );
        }
        let buffers: Vec<_> = self.call.addresses(&tensors).collect();
        if let Some(Packed { ready, scalars, alignments }) = &self.on_gpu
            && buffers.iter().zip(alignments).all(|(address, &alignment)| address.is_multiple_of(alignment))
        {
            self.call.refuse_overlap(&tensors)?;
            // SAFETY: the layouts and alignments are those of the program, and the outputs came from mutable views.
            return unsafe { ready.program.launch(&buffers, scalars, None, device.stream) };
        }
        // SAFETY: the layouts are those of the call, and the output came from a mutable view.
        unsafe { self.call.aligned_as(&tensors).run(&tensors, None) }
    }
}
