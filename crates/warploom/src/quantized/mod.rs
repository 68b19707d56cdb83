//! Weights in 2 to 8 bits: the owned and the borrowed type. [`convert`] quantises and dequantises them.

mod activations;
mod blocks;
mod convert;
mod format;
mod host;
mod range;
#[cfg(test)]
mod released;
mod rows;

use std::fmt;

use warploom_core::{Sidecar, ensure};

use crate::tensor::Region;
use crate::{DType, Device, Result, Tensor, TensorView};
pub use activations::quantize_activations;
#[cfg(feature = "files")]
pub(crate) use blocks::{Block, from_e8m0};
pub use format::Quantization;
pub(crate) use format::{Encoding, is_weight_type};
pub(crate) use range::ScaleRange;

/// A linear layer's `[.., N, K]` weight as codes of 2 to 8 bits, with a scale for each group of K.
///
/// [`Matmul::quantized`](crate::Matmul::quantized) multiplies by it as it is. One layout serves every device.
///
/// ```
/// use warploom::{DType, Device, Matmul, Quantization, QuantizedWeight, Tensor};
///
/// let cpu = Device::cpu();
/// let x = Tensor::random(&cpu, DType::BF16, [4, 256], 1)?;
/// let w = Tensor::random(&cpu, DType::BF16, [64, 256], 2)?;
///
/// let w = QuantizedWeight::new(&w, Quantization::INT4.group_size(64))?;
/// let y = Matmul::quantized(&x, &w).run()?;
/// Matmul::new(&x, w.dequantize()?.t()).check(&y)?;
/// # Ok::<(), warploom::Error>(())
/// ```
pub struct QuantizedWeight {
    encoding: Encoding,
    /// The bytes of all its [parts](Encoding::parts).
    data: Tensor,
}

/// A borrowed [`QuantizedWeight`], whose data may lie in another library's memory.
#[derive(Clone, Copy)]
pub struct QuantizedView<'a> {
    pub(crate) encoding: Encoding,
    data: Region<'a>,
}

impl QuantizedWeight {
    /// Borrows the weight.
    pub fn view(&self) -> QuantizedView<'_> {
        QuantizedView { encoding: self.encoding, data: self.data.view().0 }
    }

    /// The shape of the weight that it stands for.
    pub fn shape(&self) -> &[usize] {
        self.encoding.weight.shape()
    }

    /// The type of the plain weight that it stands for.
    pub fn dtype(&self) -> DType {
        self.encoding.weight.dtype
    }

    /// See [`QuantizedView::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.view().to_device(device)
    }

    /// See [`QuantizedView::dequantize`].
    pub fn dequantize(&self) -> Result<Tensor> {
        self.view().dequantize()
    }
}

impl<'a> QuantizedView<'a> {
    /// A weight with no data and no device, for which a product can be planned but not run.
    pub fn placeholder(format: Quantization, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::without_data(Encoding::new(format, dtype, shape.as_ref())?)
    }

    /// Joins a [`description`](Self::description) with a copy of the [`data`](Self::data). So a framework can keep
    /// the weight in its own memory, move it and save it.
    pub fn from_data(description: &str, data: impl Into<TensorView<'a>>) -> Result<Self> {
        Self::described(description)?.with_data(data)
    }

    /// A [`placeholder`](Self::placeholder) for the weight that has this [`description`](Self::description).
    pub fn described(description: &str) -> Result<Self> {
        Self::without_data(description.parse()?)
    }

    fn without_data(encoding: Encoding) -> Result<Self> {
        Ok(Self { encoding, data: TensorView::placeholder(DType::U8, [encoding.parts().1])?.0 })
    }

    /// The weight that has this one's description, and `data` in place of its own.
    pub fn with_data<'d>(&self, data: impl Into<TensorView<'d>>) -> Result<QuantizedView<'d>> {
        let (encoding, data) = (self.encoding, data.into().0);
        let (layout, bytes) = (data.layout, self.data.layout.bytes());
        let fits = layout.dtype == DType::U8 && layout.shape() == [bytes] && layout.is_contiguous();
        ensure!(fits, Invalid, "the weight's data is {layout}, but {encoding} is {bytes} contiguous bytes");
        let is_aligned = data.address.is_multiple_of(16) || data.device.is_some_and(Device::is_cpu);
        ensure!(is_aligned, Invalid, "on a GPU, a quantised weight's data starts at a multiple of 16 bytes");
        Ok(QuantizedView { encoding, data })
    }

    /// One line that says how to read the data. It starts with a version, and another version's is refused.
    pub fn description(&self) -> String {
        self.encoding.to_string()
    }

    /// The vector of bytes that holds the weight, in a layout of Warploom's own.
    pub fn data(&self) -> TensorView<'a> {
        TensorView(self.data)
    }

    /// The shape of the weight that it stands for.
    pub fn shape(&self) -> &[usize] {
        self.encoding.weight.shape()
    }

    /// The type of the plain weight that it stands for.
    pub fn dtype(&self) -> DType {
        self.encoding.weight.dtype
    }

    /// A copy on any device.
    pub fn to_device(&self, device: &Device) -> Result<QuantizedWeight> {
        Ok(QuantizedWeight { encoding: self.encoding, data: self.data().to_device(device)? })
    }

    /// One of the tensors beside the low plane, if the weight has it.
    pub(crate) fn sidecar(&self, sidecar: Sidecar) -> Option<Region<'a>> {
        self.parts()[1 + sidecar as usize]
    }

    /// The codes' low plane, each [`Sidecar`] and the activation order, where the weight has them.
    pub(crate) fn parts(&self) -> [Option<Region<'a>>; 6] {
        let region =
            |(start, layout)| Region { address: self.data.address + start as u64, layout, ..self.data };
        self.encoding.parts().0.map(|part| part.map(region))
    }
}

impl<'a> From<&'a QuantizedWeight> for QuantizedView<'a> {
    fn from(weight: &'a QuantizedWeight) -> Self {
        weight.view()
    }
}

impl fmt::Debug for QuantizedWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedWeight({})", self.encoding)
    }
}

impl fmt::Debug for QuantizedView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedView({})", self.encoding)
    }
}
