//! Weights in 4 or 8 bits: owned and borrowed here, made and undone in [`host`].

mod format;
mod host;

use std::fmt;

use warploom_core::ensure;

use crate::tensor::Region;
use crate::{DType, Device, Result, Tensor, TensorView};
pub use format::Quantization;
pub(crate) use format::{Encoding, is_weight_type};

/// A linear layer's `[.., N, K]` weight as 4-bit or 8-bit codes, with a scale for each group of K.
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
    /// As [`Encoding::parts`] lists them.
    parts: [Option<Tensor>; 4],
}

/// A borrowed [`QuantizedWeight`], whose parts may lie in another library's memory.
#[derive(Clone, Copy)]
pub struct QuantizedView<'a> {
    pub(crate) encoding: Encoding,
    pub(crate) parts: [Option<Region<'a>>; 4],
}

impl QuantizedWeight {
    /// Borrows the weight.
    pub fn view(&self) -> QuantizedView<'_> {
        QuantizedView {
            encoding: self.encoding,
            parts: self.parts.each_ref().map(|part| Some(part.as_ref()?.view().0)),
        }
    }

    /// The shape of the weight that it stands for.
    pub fn shape(&self) -> &[usize] {
        self.encoding.weight.shape()
    }

    /// The type of that weight.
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
        let encoding = Encoding::new(format, dtype, shape.as_ref())?;
        Ok(Self { encoding, parts: encoding.parts()?.map(|part| part.map(Region::placeholder)) })
    }

    /// Joins a [`description`](Self::description) with copies of the [`parts`](Self::parts). So a framework can
    /// keep the weight in its own memory, move it and save it.
    pub fn from_parts(description: &str, parts: &[TensorView<'a>]) -> Result<Self> {
        let encoding: Encoding = description.parse()?;
        let layouts = encoding.parts()?;
        let (given, wanted) = (parts.len(), layouts.iter().flatten().count());
        ensure!(given == wanted, Invalid, "the quantised weight has {wanted} parts, not {given}");
        for (index, (TensorView(part), wanted)) in parts.iter().zip(layouts.iter().flatten()).enumerate() {
            let fits = part.layout.packed() == *wanted && part.layout.is_contiguous();
            ensure!(fits, Invalid, "part {index} of the quantised weight is {}, not {wanted}", part.layout);
        }
        let mut parts = parts.iter();
        Ok(Self { encoding, parts: layouts.map(|layout| layout.and_then(|_| Some(parts.next()?.0))) })
    }

    /// One line that says how to read the parts. It starts with a version, and another version's is refused.
    pub fn description(&self) -> String {
        self.encoding.to_string()
    }

    /// The contiguous tensors that hold the weight. Their layout is Warploom's own.
    pub fn parts(&self) -> Vec<TensorView<'a>> {
        self.parts.into_iter().flatten().map(TensorView).collect()
    }

    /// The shape of the weight that it stands for.
    pub fn shape(&self) -> &[usize] {
        self.encoding.weight.shape()
    }

    /// The type of that weight.
    pub fn dtype(&self) -> DType {
        self.encoding.weight.dtype
    }

    /// A copy on any device.
    pub fn to_device(&self, device: &Device) -> Result<QuantizedWeight> {
        let [codes, scales, zeros, order] =
            self.parts.map(|part| part.map(|part| TensorView(part).to_device(device)).transpose());
        Ok(QuantizedWeight { encoding: self.encoding, parts: [codes?, scales?, zeros?, order?] })
    }

    pub(crate) fn codes(&self) -> Region<'a> {
        self.parts[0].expect("every weight has codes")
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
