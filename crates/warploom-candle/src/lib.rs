//! [Warploom](warploom)'s fused products on [candle](candle_core)'s tensors, with no copy.
//!
//! Tensors are on the CPU or, with the `cuda` feature, on an NVIDIA GPU, where work is queued on candle's stream.
//! The products have no gradients, so a tensor that records them is refused.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use warploom_candle::warploom::Activation;
//!
//! let x = Tensor::new(&[[1.0_f32, 2.0, 3.0]], &Device::Cpu)?;
//! let weight = Tensor::new(&[[1.0_f32, 0.0, 1.0], [0.0, -1.0, 0.0]], &Device::Cpu)?;
//! let y = warploom_candle::linear(&x, &weight, None, Some(Activation::Relu))?;
//! assert_eq!(y.to_vec2::<f32>()?, [[4.0, 0.0]]);
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod cuda;
mod quantized;
mod storage;

use candle_core::{CpuStorage, Error, InplaceOp1, Layout, Result, Tensor, bail};
pub use warploom;
use warploom::{Activation, Matmul, TensorView, TensorViewMut};

pub use quantized::QMatMul;
use storage::Elements;

/// `a @ b`, with vectors and broadcast batches as in NumPy, and any strides.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    compute([a, b], Fill::Whole, |[a, b]| Ok(Matmul::new(a, b)))
}

/// `activation(x @ weightᵀ + bias)`, for a `weight` of `[N, K]`.
pub fn linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    activation: Option<Activation>,
) -> Result<Tensor> {
    fn layer<'a>(x: TensorView<'a>, weight: TensorView<'a>, activation: Option<Activation>) -> Matmul<'a> {
        activation.into_iter().fold(Matmul::new(x, weight.t()), Matmul::activation)
    }
    match bias {
        None => compute([x, weight], Fill::Whole, |[x, w]| Ok(layer(x, w, activation))),
        Some(bias) => {
            compute([x, weight, bias], Fill::Whole, |[x, w, bias]| Ok(layer(x, w, activation).bias(bias)))
        }
    }
}

/// `activation(x @ gateᵀ, x @ upᵀ)` for [`Activation::Swiglu`] or [`Activation::Geglu`], as in Llama's MLP.
pub fn gated(x: &Tensor, gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    compute([x, gate, up], Fill::Whole, |[x, gate, up]| {
        Ok(Matmul::new(x, gate.t()).up(up.t()).activation(activation))
    })
}

/// Any product with one result, which `build` makes of views of `tensors`. The result starts as zeros.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use warploom_candle::warploom::{Expr, Matmul};
///
/// let (a, b) = (Tensor::new(&[[3.0_f32], [5.0]], &Device::Cpu)?, Tensor::new(&[[2.0_f32]], &Device::Cpu)?);
/// let y = warploom_candle::product([&a, &b], |[a, b]| {
///     Ok(Matmul::new(a, b).epilogue("min(acc, 8)".parse::<Expr>()?))
/// })?;
/// assert_eq!(y.to_vec2::<f32>()?, [[6.0], [8.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn product<const N: usize>(
    tensors: [&Tensor; N],
    build: impl for<'a> FnOnce([TensorView<'a>; N]) -> warploom::Result<Matmul<'a>>,
) -> Result<Tensor> {
    compute(tensors, Fill::MayLeaveGaps, build)
}

/// How much of its result a product writes.
#[derive(PartialEq)]
enum Fill {
    Whole,
    MayLeaveGaps,
}

fn compute<const N: usize>(
    tensors: [&Tensor; N],
    fill: Fill,
    build: impl for<'a> FnOnce([TensorView<'a>; N]) -> warploom::Result<Matmul<'a>>,
) -> Result<Tensor> {
    with_views(tensors, |device, views| {
        let (matmul, place) = (build(views).map_err(Error::wrap)?, tensors[0].device());
        let (shape, dtype) =
            (matmul.output_shape().map_err(Error::wrap)?, storage::theirs(matmul.output_dtype())?);
        let result = if fill == Fill::Whole && !place.is_cpu() {
            // SAFETY: the product writes every element before the tensor is returned.
            unsafe { Tensor::empty(shape, dtype, place)? }
        } else {
            Tensor::zeros(shape, dtype, place)?
        };
        written(result, device, &|output| matmul.run_into(output))
    })
}

/// Lends `work` the device of `tensors`, and a view of each.
fn with_views<const N: usize>(
    tensors: [&Tensor; N],
    work: impl for<'a> FnOnce(&'a warploom::Device, [TensorView<'a>; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let Some(place) = tensors.first().map(|first| first.device()) else { bail!("a product needs tensors") };
    for (index, tensor) in tensors.iter().enumerate() {
        if !tensor.device().same_device(place) {
            bail!("tensor {index} is on {:?}, but the first is on {place:?}", tensor.device());
        }
        if tensor.track_op() {
            bail!("tensor {index} records gradients, which Warploom's products do not have; detach it");
        }
    }
    let device = storage::device(place)?;
    let locked = tensors.map(Tensor::storage_and_layout);
    let elements = locked.iter().map(|(storage, _)| Elements::of(storage)).collect::<Result<Vec<_>>>()?;
    let views = (0..N).map(|index| elements[index].view(&device, tensors[index].dtype(), locked[index].1));
    let views = views.collect::<Result<Vec<_>>>()?.try_into().expect("there is a view for each tensor");
    work(&device, views)
}

/// `result`, which lies on `device`, once `write` has been lent it.
fn written(
    result: Tensor,
    device: &warploom::Device,
    write: &dyn Fn(TensorViewMut) -> warploom::Result<()>,
) -> Result<Tensor> {
    result.inplace_op1(&Writing { write, device, dtype: result.dtype() })?;
    Ok(result)
}

/// candle lends a tensor's storage for writing only to an operation.
struct Writing<'a> {
    write: &'a dyn Fn(TensorViewMut) -> warploom::Result<()>,
    device: &'a warploom::Device,
    dtype: candle_core::DType,
}

impl Writing<'_> {
    fn run(&self, mut elements: Elements, layout: &Layout) -> Result<()> {
        // SAFETY: both callers make the elements from a mutable borrow.
        let output = unsafe { elements.view_mut(self.device, self.dtype, layout)? };
        (self.write)(output).map_err(Error::wrap)
    }
}

impl InplaceOp1 for Writing<'_> {
    fn name(&self) -> &'static str {
        "warploom"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.run(Elements::of_mut(storage)?, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        let stream = storage.device.cuda_stream();
        self.run(cuda::elements_mut(storage, &stream)?, layout)
    }
}
