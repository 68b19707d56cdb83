//! Several weights in one launch.

use std::sync::Arc;

use warploom_core::{Code, ensure, error};
use warploom_driver::Loaded;
use warploom_kernel::Program;

use super::call::{Call, Tensors, scratch_for};
use super::outputs::split;
use super::{Allocator, Matmul, shared_device};
use crate::gpu::Gpu;
use crate::tensor::Region;
use crate::{DType, EmittedKernel, Result, Target, Tensor, TensorView, TensorViewMut};

/// The most siblings in one call.
const MOST_SIBLINGS: usize = 64;

/// Products of one input with several weights, which a GPU computes in one launch. No weight is copied.
///
/// The weights have any widths, but one K and one type. Each product has its own bias, epilogue and outputs, and means
/// what it does alone. None may write what another reads or writes. Products that no one plan serves, such as those whose
/// weights lie different ways round, still work, in more launches. Scratch memory comes from where the first's does.
///
/// ```
/// use warploom::{Matmul, Siblings, TensorView};
///
/// let x = TensorView::from_slice(&[1.0_f32, 2.0], [1, 2])?;
/// let wq = TensorView::from_slice(&[1.0_f32, 0.0, 0.0, 1.0], [2, 2])?;
/// let wk = TensorView::from_slice(&[10.0_f32, 10.0], [1, 2])?;
/// let bk = TensorView::from_slice(&[0.5_f32], [1])?;
///
/// let results = Siblings::new([Matmul::new(x, wq.t()), Matmul::new(x, wk.t()).bias(bk)])?.run_all()?;
/// assert_eq!(results[0].to_vec::<f32>()?, [1.0, 2.0]);
/// assert_eq!(results[1].to_vec::<f32>()?, [30.5]);
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "products do nothing until they are run"]
pub struct Siblings<'a> {
    products: Vec<Matmul<'a>>,
}

/// Lowered siblings and their program.
pub(crate) struct WarmSiblings {
    calls: Vec<Call>,
    scalars: Vec<u64>,
    program: Loaded<'static>,
}

impl<'a> Siblings<'a> {
    /// Refuses `products` whose weights differ in K or type, or that fix different plans.
    pub fn new(products: impl IntoIterator<Item = Matmul<'a>>) -> Result<Self> {
        let products: Vec<_> = products.into_iter().collect();
        let (first, count) =
            (products.first().ok_or_else(|| error!(Invalid, "no weight was given"))?, products.len());
        ensure!(count <= MOST_SIBLINGS, Invalid, "there are {count} weights; the limit is {MOST_SIBLINGS}");
        for (index, product) in products.iter().enumerate() {
            product.expect_no_step("siblings")?;
            ensure!(
                product.kind_of_weight() == first.kind_of_weight(),
                Invalid,
                "weight {index} is {}, but weight 0 is {}; multiply each alone",
                product.describe_weight(),
                first.describe_weight()
            );
            let (own, firsts) = (&product.settings.plan, &first.settings.plan);
            ensure!(
                own == firsts,
                Invalid,
                "product {index} fixes the plan \"{own}\", but product 0 \"{firsts}\""
            );
        }
        Ok(Self { products })
    }

    /// The products, in their order.
    pub fn products(&self) -> &[Matmul<'a>] {
        &self.products
    }

    /// As [`Matmul::scratch_from`].
    ///
    /// # Safety
    ///
    /// As for that.
    pub unsafe fn scratch_from(mut self, allocate: Allocator<'a>) -> Self {
        self.products[0].allocator = Some(allocate);
        self
    }

    /// A placeholder with the type and shape of each product's [results](Matmul::outputs), in turn.
    pub fn outputs(&self) -> Result<Vec<TensorView<'static>>> {
        Ok(self.products.iter().map(Matmul::outputs).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Computes each of the [`outputs`](Self::outputs) into a new tensor.
    pub fn run_all(&self) -> Result<Vec<Tensor>> {
        let device =
            shared_device(self.products.iter().flat_map(Matmul::inputs).map(|input| ("an input", input)))?;
        let allocate = |output: TensorView| Tensor::uninitialised(device, output.0.layout);
        let mut outputs = self.outputs()?.into_iter().map(allocate).collect::<Result<Vec<_>>>()?;
        self.run_all_into_partly_new(&mut outputs, |_| true)?;
        Ok(outputs)
    }

    /// As [`Matmul::run_all_into`], with a view for each of the [`outputs`](Self::outputs).
    pub fn run_all_into<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'o>>>,
    ) -> Result<()> {
        self.run_all_into_partly_new(outputs, |_| false)
    }

    /// As [`run_all_into`](Self::run_all_into), where each output whose index `is_new` is taken as
    /// [`Matmul::run_all_into_new`] takes it.
    pub fn run_all_into_partly_new<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'o>>>,
        is_new: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        let outputs = self.dealt(&outputs)?;
        let is_new = &is_new;
        let shifted = |first: &mut usize, (product, outputs): (_, &&[Region])| {
            let first = std::mem::replace(first, *first + outputs.len());
            Some((product, move |index| is_new(first + index)))
        };
        let all = || self.products.iter().zip(&outputs).scan(0, shifted).zip(&outputs);
        // SAFETY: the outputs came from mutable views, and the products have run before any groups are read.
        unsafe {
            all().try_for_each(|((product, is_new), outputs)| {
                Matmul::clear_before(product, outputs, is_new)
            })?;
            self.run_regions(&outputs)?;
            all().try_for_each(|((product, is_new), outputs)| Matmul::clear_after(product, outputs, is_new))
        }
    }

    /// The kernel of each launch that [`run_all`](Self::run_all) would make on `target`.
    pub fn emit(&self, target: &Target) -> Result<Vec<EmittedKernel>> {
        let lower = |product: &Matmul| product.lower(&product.fresh_output()?);
        let calls = self.products.iter().map(lower).collect::<Result<Vec<_>>>()?;
        let program = program(&calls, target)?;
        program.launches.iter().map(|launch| EmittedKernel::of(launch, target)).collect()
    }

    /// Each product's share of `outputs`.
    fn dealt<'o, 'r>(&self, outputs: &'o [Region<'r>]) -> Result<Vec<&'o [Region<'r>]>> {
        let counts = self.products.iter().map(Matmul::result_count).collect::<Result<Vec<_>>>()?;
        let (wanted, given, mut rest) = (counts.iter().sum::<usize>(), outputs.len(), outputs);
        ensure!(
            given == wanted,
            Invalid,
            "the products have {wanted} results, and need an output for each, not {given}"
        );
        Ok(counts.into_iter().filter_map(|count| rest.split_off(..count)).collect())
    }

    /// # Safety
    ///
    /// The outputs, of which each product has its own, are writable.
    unsafe fn run_regions(&self, outputs: &[&[Region]]) -> Result<()> {
        let mut tensors = Vec::with_capacity(outputs.len());
        for (product, outputs) in self.products.iter().zip(outputs) {
            let (output, extras) = split(outputs)?;
            tensors.push(product.tensors(output, extras));
        }
        let device = shared_device(tensors.iter().flat_map(Tensors::named))?;
        let all = || self.products.iter().zip(&tensors);
        let lower =
            || all().map(|(product, it)| product.lower_all(it.output, it.extras)).collect::<Result<Vec<_>>>();
        let Some(gpu) = device.gpu else {
            let calls = lower()?;
            refuse_overlap(&calls, &tensors)?;
            // SAFETY: each call was lowered from its tensors.
            return calls
                .iter()
                .zip(&tensors)
                .try_for_each(|(call, tensors)| unsafe { call.run(tensors, None) });
        };
        let signatures = all().map(|(product, tensors)| product.signature(tensors)).collect();
        let warm =
            gpu.siblings.get_or_make(&signatures, || WarmSiblings::new(gpu, lower()?).map(Arc::new))?;
        refuse_overlap(&warm.calls, &tensors)?;
        let buffers = warm.calls.iter().zip(&tensors).flat_map(|(call, tensors)| call.addresses(tensors));
        let scratch = scratch_for(&warm.program, self.products[0].allocator)?;
        // SAFETY: the program was built from tensors of the same signatures on this GPU.
        unsafe { warm.program.launch(&Vec::from_iter(buffers), &warm.scalars, scratch, device.stream) }
    }
}

impl WarmSiblings {
    fn new(gpu: &'static Gpu, calls: Vec<Call>) -> Result<Self> {
        calls.iter().try_for_each(|call| gpu.admit(&call.problem))?;
        let program = program(&calls, &gpu.target)?;
        let scalars = calls.iter().flat_map(Call::scalar_bits).collect();
        Ok(Self { calls, scalars, program: Loaded::new(&*gpu.backend, &program)? })
    }
}

/// The program of all `calls` on `target`.
fn program(calls: &[Call], target: &Target) -> Result<Program> {
    let (products, fixed) = (calls.iter().map(|call| (&call.problem, call.scalars.len())), &calls[0].plan);
    warploom_gemm::build_siblings(products, &target.0, &fixed.0, &|weight| target.kernel_set(weight))
}

/// Refuses what each of `calls` would of its own `tensors`, and an output that meets any tensor of another.
fn refuse_overlap(calls: &[Call], tensors: &[Tensors]) -> Result<()> {
    for (index, (call, own)) in calls.iter().zip(tensors).enumerate() {
        call.refuse_overlap(own)?;
        let others = tensors.iter().enumerate().filter(|&(other, _)| other != index);
        for (other, (name, region)) in
            others.flat_map(|(other, it)| it.named().map(move |named| (other, named)))
        {
            let is_apart = !own.outputs().any(|output| output.overlaps(region));
            ensure!(is_apart, Invalid, "the output of product {index} overlaps {name} of product {other}");
        }
    }
    Ok(())
}

impl Matmul<'_> {
    /// What siblings' weights agree in: their stored type, any codes, and their K.
    fn kind_of_weight(&self) -> (DType, Option<Code>, Option<usize>) {
        let (layout, shape) = (&self.b.layout, self.b.layout.shape());
        match &self.settings.encodings[0] {
            Some(encoding) => (layout.dtype, Some(encoding.code), Some(encoding.sizes().2)),
            None => (layout.dtype, None, shape.get(shape.len().saturating_sub(2)).copied()),
        }
    }

    fn describe_weight(&self) -> String {
        let kind = self.settings.encodings[0].map_or(self.b.layout.dtype.to_string(), |it| it.to_string());
        format!("{kind} with K = {}", self.kind_of_weight().2.unwrap_or(0))
    }
}
