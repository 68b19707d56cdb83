//! candle's quantised tensors as Warploom's weights.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Error, Module, Result, Tensor};
use warploom::{Activation, Matmul, QuantizedView, QuantizedWeight, TensorView};

use crate::{Fill, compute, with_views, written};

/// A weight that takes the place of candle's [`QMatMul`](candle_core::quantized::QMatMul), with the same values.
///
/// It multiplies f32, f16 or bf16 activations with any strides and, unlike candle's, does not round them to 8 bits.
///
/// ```
/// use candle_core::quantized::{GgmlDType, QTensor};
/// use candle_core::{DType, Device, Module, Tensor};
///
/// let ones = Tensor::ones((4, 32), DType::F32, &Device::Cpu)?;
/// let layer = warploom_candle::QMatMul::from_qtensor(&QTensor::quantize(&ones, GgmlDType::Q4_0)?)?;
/// assert_eq!(layer.forward(&ones.get(0)?)?.to_vec1::<f32>()?, [32.0; 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QMatMul {
    /// How to read `data`, unless that is a plain weight.
    format: Option<QuantizedView<'static>>,
    data: Tensor,
}

impl QMatMul {
    /// A copy of `tensor`, which is `[.., N, K]`, on its device and in Warploom's layout. The original can then be
    /// dropped.
    pub fn from_qtensor(tensor: &QTensor) -> Result<Self> {
        let plain = match tensor.dtype() {
            GgmlDType::F32 => DType::F32,
            GgmlDType::F16 => DType::F16,
            GgmlDType::BF16 => DType::BF16,
            // candle's `Q4K` is GGUF's `Q4_K`.
            blocks => {
                let kind = format!("{blocks:?}").replace('K', "_K");
                let weight = QuantizedWeight::from_blocks(&kind, tensor.shape().dims(), &tensor.data()?);
                return Self::from_weight(&weight.map_err(Error::wrap)?, &tensor.device());
            }
        };
        Ok(Self { format: None, data: tensor.dequantize(&tensor.device())?.to_dtype(plain)? })
    }

    /// A copy on `device` of a `weight` that lies on the CPU, which may be of a format that candle lacks.
    pub fn from_weight(weight: &QuantizedWeight, device: &Device) -> Result<Self> {
        let format = QuantizedView::described(&weight.view().description()).map_err(Error::wrap)?;
        let data = Tensor::new(weight.view().data().as_bytes().map_err(Error::wrap)?, device)?;
        Ok(Self { format: Some(format), data })
    }

    /// `activation(x @ weightᵀ + bias)`, in the type of `x`.
    pub fn linear(
        &self,
        x: &Tensor,
        bias: Option<&Tensor>,
        activation: Option<Activation>,
    ) -> Result<Tensor> {
        match bias {
            None => compute([x, &self.data], Fill::Whole, |[x, data]| self.layer(x, data, activation)),
            Some(bias) => compute([x, &self.data, bias], Fill::Whole, |[x, data, bias]| {
                Ok(self.layer(x, data, activation)?.bias(bias))
            }),
        }
    }

    /// `activation(x @ gateᵀ, x @ upᵀ)` for [`Activation::Swiglu`] or [`Activation::Geglu`], where this is the gate's
    /// weight and `up` has its format.
    pub fn gated(&self, x: &Tensor, up: &Self, activation: Activation) -> Result<Tensor> {
        compute([x, &self.data, &up.data], Fill::Whole, |[x, gate, data]| {
            let product = self.layer(x, gate, Some(activation))?;
            Ok(match up.format {
                Some(format) => product.up_quantized(format.with_data(data)?),
                None => product.up(data.t()),
            })
        })
    }

    /// The weight's rows that `ids` name, as `dtype`. The result has the shape of `ids` and then K.
    pub fn embedding(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let Some(format) = self.format else {
            let rows = self.data.index_select(&ids.flatten_all()?, 0)?.to_dtype(dtype)?;
            return rows.reshape([ids.dims(), &self.data.dims()[1..]].concat());
        };
        let shape = [ids.dims(), &format.shape()[format.shape().len() - 1..]].concat();
        with_views([&self.data, &ids.to_dtype(DType::I64)?.contiguous()?], |device, [data, ids]| {
            let rows = Tensor::zeros(shape, dtype, self.data.device())?;
            written(rows, device, &|rows| format.with_data(data)?.dequantize_into(Some(ids), rows))
        })
    }

    fn layer<'a>(
        &self,
        x: TensorView<'a>,
        data: TensorView<'a>,
        activation: Option<Activation>,
    ) -> warploom::Result<Matmul<'a>> {
        let product = match self.format {
            Some(format) => Matmul::quantized(x, format.with_data(data)?),
            None => Matmul::new(x, data.t()).out_dtype(x.dtype()),
        };
        Ok(activation.into_iter().fold(product, Matmul::activation))
    }
}

impl Module for QMatMul {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.linear(x, None, None)
    }
}
