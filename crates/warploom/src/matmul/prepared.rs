//! A product that is planned and compiled once, and launched often.

use std::sync::Arc;

use warploom_core::ensure;

use super::call::{Call, Tensors};
use super::outputs::split;
use super::{Matmul, Role};
use crate::gpu::Ready;
use crate::tensor::{Layout, Region};
use crate::{Device, Plan, QuantizedView, QuantizedWeight, Result, TensorView, TensorViewMut};

/// A product with its kernels compiled and its arguments packed. It borrows no tensor: each launch takes new
/// ones, with the same types, shapes and strides. Tensors that are less aligned than those it was prepared with
/// still work, but may need another kernel. Scratch memory is always Warploom's own.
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
    /// The product with placeholders for its tensors.
    product: Matmul<'static>,
    /// In the order of [`Tensors::named`].
    layouts: Vec<Layout>,
}

/// B in a [`Prepared::launch`]. It converts from a tensor, from a quantised weight, and from a pair of quantised
/// weights, which are the gate's and then up's.
///
/// ```
/// use warploom::{DType, Device, Matmul, Quantization, QuantizedWeight, Tensor};
///
/// let cpu = Device::cpu();
/// let layer = |seed| QuantizedWeight::new(&Tensor::random(&cpu, DType::F32, [8, 128], seed)?, Quantization::INT4);
/// let (x, layers) = (Tensor::random(&cpu, DType::F32, [1, 128], 0)?, [layer(1)?, layer(2)?]);
/// let mut y = Tensor::zeros(&cpu, DType::F32, [1, 8])?;
///
/// let step = Matmul::quantized(&x, &layers[0]).prepare()?;
/// step.launch(&x, &layers[1], &[], &mut y)?;
/// Matmul::quantized(&x, &layers[1]).check(&y)?;
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a>(Stored<'a>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a launch keeps it on the stack")]
enum Stored<'a> {
    Plain(TensorView<'a>),
    Quantized(QuantizedView<'a>, Option<QuantizedView<'a>>),
}

impl<'a, T: Into<TensorView<'a>>> From<T> for Weight<'a> {
    fn from(tensor: T) -> Self {
        Self(Stored::Plain(tensor.into()))
    }
}

impl<'a> From<QuantizedView<'a>> for Weight<'a> {
    fn from(weight: QuantizedView<'a>) -> Self {
        Self(Stored::Quantized(weight, None))
    }
}

impl<'a> From<&'a QuantizedWeight> for Weight<'a> {
    fn from(weight: &'a QuantizedWeight) -> Self {
        weight.view().into()
    }
}

impl<'a, Q: Into<QuantizedView<'a>>> From<(Q, Q)> for Weight<'a> {
    fn from((gate, up): (Q, Q)) -> Self {
        Self(Stored::Quantized(gate.into(), Some(up.into())))
    }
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
    /// [`run`](Self::run) warm, and gives their bits. From then on both take the best plan for these very sizes that
    /// keeps those bits, which may need a kernel that [`warmup`](Self::warmup) did not compile.
    pub fn prepare(&self) -> Result<Prepared> {
        self.prepare_region(&self.fresh_output()?)
    }

    /// As [`prepare`](Self::prepare), for outputs with the type and strides of this one.
    pub fn prepare_for<'o>(&self, output: impl Into<TensorView<'o>>) -> Result<Prepared> {
        self.prepare_region(&output.into().0)
    }

    /// As [`prepare`](Self::prepare), for results with the types, shapes and strides of `outputs`, which has one for each.
    pub fn prepare_for_all<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorView<'o>>>,
    ) -> Result<Prepared> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        split(&outputs).and_then(|(output, extras)| self.prepare_regions(output, extras))
    }

    /// The plan that [`run`](Self::run) takes now. The CPU has none.
    #[doc(hidden)]
    pub fn running_plan(&self) -> Result<Option<Plan>> {
        let outputs = self.fresh_outputs()?;
        let (output, extras) = split(&outputs)?;
        let ready = self.lower_all(output, extras)?.ready_on(self.tensors(output, extras).device()?)?;
        Ok(ready.map(|ready| Plan::whole(&ready.plan)))
    }

    fn prepare_region(&self, output: &Region) -> Result<Prepared> {
        self.prepare_regions(output, &self.fresh_outputs()?[1..])
    }

    fn prepare_regions(&self, output: &Region, extras: &[Region]) -> Result<Prepared> {
        let (call, tensors) = (self.lower_all(output, extras)?, self.tensors(output, extras));
        let device = tensors.device()?.clone();
        let ready = match device.gpu.filter(|_| call.step.is_none()) {
            Some(gpu) => Some(gpu.prepared(&call.problem, &call.plan)?),
            None => call.ready_on(&device)?,
        };
        let on_gpu = ready.map(|ready| Packed::new(&call, ready));
        Ok(Prepared {
            call,
            device,
            on_gpu,
            product: self.without_tensors(),
            layouts: tensors.named().map(|(_, region)| region.layout).collect(),
        })
    }

    /// This product of placeholders, with Warploom's own scratch memory.
    fn without_tensors(&self) -> Matmul<'static> {
        let blank = |region: &Region| Region::placeholder(region.layout);
        Matmul {
            a: blank(&self.a),
            b: blank(&self.b),
            operands: self.operands.iter().map(|(role, region)| (role.clone(), blank(region))).collect(),
            settings: self.settings.clone(),
            step: self.step.clone(),
            allocator: None,
        }
    }
}

impl Prepared {
    /// The plan that runs, with every choice fixed. The CPU has none.
    pub fn plan(&self) -> Option<Plan> {
        self.on_gpu.as_ref().map(|packed| Plan::whole(&packed.ready.plan))
    }

    /// Computes the product of these tensors. `operands` are all the others that it reads, such as the
    /// bias, in the order in which [`Matmul`] was given them. A quantised `up` is no operand: it goes with the gate's
    /// weight in `b`.
    pub fn launch<'t>(
        &self,
        a: impl Into<TensorView<'t>>,
        b: impl Into<Weight<'t>>,
        operands: &[TensorView<'t>],
        output: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        self.launch_all(a, b, operands, [output])
    }

    /// As [`launch`](Self::launch), with an output for each of the epilogue's results. All but the first are
    /// contiguous, unless they were [prepared for](Matmul::prepare_for_all).
    pub fn launch_all<'t>(
        &self,
        a: impl Into<TensorView<'t>>,
        b: impl Into<Weight<'t>>,
        operands: &[TensorView<'t>],
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'t>>>,
    ) -> Result<()> {
        let (a, Weight(b)) = (a.into(), b.into());
        let given = match b {
            Stored::Plain(b) => Matmul::new(a, b),
            Stored::Quantized(gate, up) => {
                up.into_iter().fold(Matmul::quantized(a, gate), Matmul::up_quantized)
            }
        };
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        let (count, wanted) = (outputs.len(), 1 + self.call.problem.epilogue.extras.len());
        ensure!(count == wanted, Invalid, "the product was prepared with {wanted} outputs, not {count}");
        let operands = self.operands(&given, operands)?;
        let tensors =
            Tensors { a: &given.a, b: &given.b, operands, output: &outputs[0], extras: &outputs[1..] };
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
        if given.settings.encodings != self.product.settings.encodings {
            // The kernel depends on the format, and on the range of the weight's scales.
            let mut product = Matmul { a: given.a, b: given.b, ..self.product.clone() };
            product.settings.encodings = given.settings.encodings;
            product
                .operands
                .iter_mut()
                .zip(&tensors.operands)
                .for_each(|((_, blank), (_, region))| *blank = **region);
            // SAFETY: the outputs came from mutable views.
            return unsafe { product.run_regions(tensors.output, tensors.extras) };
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

    /// The product's other tensors in their prepared order: the parts of a quantised weight from `given`, and the rest
    /// from `operands`.
    fn operands<'t>(
        &'t self,
        given: &'t Matmul<'t>,
        operands: &'t [TensorView<'t>],
    ) -> Result<Vec<(&'t str, &'t Region<'t>)>> {
        let (prepared, roles) = (&self.product, || self.product.operands.iter().map(|(role, _)| role));
        let is_of_weight = |role: &Role| {
            matches!(role, Role::OfWeight(_)) || *role == Role::Up && prepared.settings.encodings[1].is_some()
        };
        let parts = roles().filter(|role| is_of_weight(role));
        let is_alike = parts.clone().count() == given.operands.len()
            && parts.clone().all(|role| given.given(role).is_some());
        let describe = |product: &Matmul| match product.settings.encodings {
            [Some(gate), Some(_)] => format!("a gate and an up of {gate}"),
            [Some(weight), _] => weight.to_string(),
            _ => "a plain tensor".into(),
        };
        ensure!(is_alike, Invalid, "b is {}, but was prepared as {}", describe(given), describe(prepared));
        let (count, wanted) = (operands.len(), prepared.operands.len() - given.operands.len());
        ensure!(
            count == wanted,
            Invalid,
            "the product was prepared with {wanted} epilogue operands, not {count}"
        );

        let mut others = operands.iter().map(|view| &view.0);
        let tensor = |role: &'t Role| {
            Some((role.name(), given.given(role).map(|(_, part)| part).or_else(|| others.next())?))
        };
        Ok(roles().filter_map(tensor).collect())
    }
}
