//! Operands: how they are named on the command line, and how they reach a device.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use warploom::files::{Array, ArrayFile, load_quantized};
use warploom::{
    DType, Device, Error, ErrorKind, Quantization, QuantizedView, QuantizedWeight, Result, Tensor, TensorView,
};

use crate::failure::tell;
use crate::shape::Shape;

/// Where an operand comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Random(Shape),
    File { path: PathBuf, name: Option<String> },
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((_, shape)) = text.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("random"))
        {
            return shape.parse().map(Self::Random);
        }
        if text.parse::<Shape>().is_ok() && !Path::new(text).exists() {
            return Err(format!(
                "there is no file {text:?}, and elements cannot be typed in; for random numbers of that shape, write random:{text}"
            ));
        }
        // Both a path and an array's name may hold colons, so the longest path that exists is meant.
        let splits = text.rmatch_indices(':').map(|(at, _)| (&text[..at], Some(&text[at + 1..])));
        let mut readings = std::iter::once((text, None)).chain(splits);
        let exists = |(path, _): &(&str, _)| Path::new(path).exists();
        let missing = readings.clone().rfind(|(path, _)| Path::new(path).extension().is_some());
        let (path, name) = readings.find(exists).or(missing).unwrap_or((text, None));
        Ok(Self::File { path: path.into(), name: name.filter(|name| !name.is_empty()).map(str::to_owned) })
    }
}

impl Source {
    /// Whether this names the scales of the array `codes`, as `up.weight_scale` does those of `up.weight`.
    pub(crate) fn scales(&self, codes: &Self) -> bool {
        let (Self::File { name: Some(name), .. }, Self::File { name: Some(codes), .. }) = (self, codes)
        else {
            return false;
        };
        name.strip_prefix(codes).is_some_and(|ending| ending.starts_with("_scale"))
    }
}

#[expect(unsafe_code, reason = "checkpoints can be larger than memory")]
fn mapped(path: &Path) -> Result<ArrayFile> {
    // SAFETY: as with any program that maps its input, the user leaves the file alone meanwhile.
    // This program's own output replaces a file, and never writes into one.
    unsafe { ArrayFile::map(path) }
}

/// An operand whose type, shape and strides are settled. Its elements are made only by [`load`](Self::load).
pub(crate) struct Operand {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    file: Option<Array>,
    /// The elements in their stored order, once loaded, unless the file's own serve.
    copy: Option<Tensor>,
    /// What a weight is to be quantised to.
    format: Option<Quantization>,
    /// The result of that, once loaded, or a checkpoint's layer.
    quantized: Option<QuantizedWeight>,
}

impl Operand {
    /// Reads a file's header. `random` is the type of a random operand, and `bytes` that of untyped bytes. The name of
    /// a quantised layer, or of its codes, gives the whole layer.
    pub(crate) fn open(source: &Source, random: DType, bytes: Option<DType>) -> Result<Self> {
        Self::open_as(source, random, bytes, false)
    }

    /// As [`open`](Self::open). If the product `has_scales` for this operand, a layer's codes are taken as they are.
    pub(crate) fn open_as(
        source: &Source,
        random: DType,
        bytes: Option<DType>,
        has_scales: bool,
    ) -> Result<Self> {
        let file = match source {
            Source::Random(Shape(shape)) => return Ok(Self::like(TensorView::placeholder(random, shape)?)),
            Source::File { path, name } => {
                let file = bytes.into_iter().fold(mapped(path)?, ArrayFile::untyped_bytes_as);
                let array = match (file.array(name.as_deref()), name) {
                    (Ok(array), _) if has_scales => array,
                    (_, Some(name)) if file.has_quantized(name) => return Self::layer(path, name),
                    (array, _) => array?,
                };
                if array.is_untyped() && array.view()?.dtype() == DType::BF16 {
                    tell(format_args!(
                        "note: {}: its untyped two-byte elements are read as bf16",
                        path.display()
                    ));
                }
                array
            }
        };
        let operand = Self::like(file.view()?);
        Ok(Self { file: Some(file), ..operand })
    }

    /// A quantised layer of a checkpoint.
    fn layer(path: &Path, name: &str) -> Result<Self> {
        let layer = load_quantized(path, name)?;
        let operand = Self::like(TensorView::placeholder(layer.dtype(), layer.shape())?);
        Ok(Self { quantized: Some(layer), ..operand })
    }

    /// An operand of the given elements.
    pub(crate) fn of(elements: Tensor) -> Self {
        let operand = Self::like(elements.view());
        Self { copy: Some(elements), ..operand }
    }

    fn like(view: TensorView) -> Self {
        let (shape, strides) = (view.shape().to_vec(), view.strides().to_vec());
        Self { dtype: view.dtype(), shape, strides, file: None, copy: None, format: None, quantized: None }
    }

    /// The operand that [`load`](Self::load) will convert to `dtype`, if there is one.
    pub(crate) fn converted(self, dtype: Option<DType>) -> Self {
        Self { dtype: dtype.unwrap_or(self.dtype), ..self }
    }

    /// The weight that [`load`](Self::load) will quantise, if there is a format. Codes run along K, so one that is
    /// stored as KxN is transposed first.
    pub(crate) fn quantizing(mut self, format: Option<Quantization>, is_k_by_n: bool) -> Result<Self> {
        if format.is_some() && self.quantized.is_some() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the layer is quantised already; leave out --quantize",
            ));
        }
        if let Some(row) = self.shape.len().checked_sub(2).filter(|_| format.is_some() && is_k_by_n) {
            self.shape.swap(row, row + 1);
            self.strides.swap(row, row + 1);
        }
        Ok(Self { format, ..self })
    }

    /// The operand as a quantised weight, if it is one. It is a placeholder until it is made.
    pub(crate) fn quantized(&self) -> Result<Option<QuantizedView<'_>>> {
        match (&self.quantized, self.format) {
            (Some(weight), _) => Ok(Some(weight.view())),
            (None, format) => {
                format.map(|it| QuantizedView::placeholder(it, self.dtype, &self.shape)).transpose()
            }
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    /// Puts the elements on `device`, keeping their order. Random floats are drawn as f32 whatever their type.
    pub(crate) fn load(&mut self, device: &Device, seed: u64) -> Result<()> {
        if let Some(format) = self.format.take() {
            self.load(&Device::cpu(), seed)?;
            (self.quantized, self.copy) = (Some(QuantizedWeight::new(self.view()?, format)?), None);
        }
        if let Some(weight) = &mut self.quantized {
            *weight = weight.to_device(device)?;
            return Ok(());
        }
        let drawn = if self.dtype.is_float() { DType::F32 } else { self.dtype };
        let mut copy = self.copy.take();
        let stored = match (&self.file, &mut copy) {
            (Some(file), _) => file.stored()?,
            (None, Some(given)) => given.view(),
            (None, copy) => copy.insert(Tensor::random(&Device::cpu(), drawn, &self.shape, seed)?).view(),
        };
        self.copy = match (stored.dtype() == self.dtype, device.is_cpu()) {
            (true, true) => copy,
            (true, false) => Some(stored.to_device(device)?),
            (false, true) => Some(stored.to_dtype(self.dtype)?),
            (false, false) => Some(stored.to_dtype(self.dtype)?.to_device(device)?),
        };
        Ok(())
    }

    /// The operand with no elements, to plan with.
    pub(crate) fn placeholder(&self) -> Result<TensorView<'_>> {
        if self.quantized.is_some() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a quantised layer can be only B or --up, unless its scales are given too",
            ));
        }
        TensorView::placeholder(self.dtype, &self.shape)?.as_strided(&self.shape, &self.strides, 0)
    }

    /// The loaded operand.
    pub(crate) fn view(&self) -> Result<TensorView<'_>> {
        match (&self.copy, &self.file) {
            (Some(copy), _) => copy.view().as_strided(&self.shape, &self.strides, 0),
            (None, Some(file)) => file.stored()?.as_strided(&self.shape, &self.strides, 0),
            (None, None) => self.placeholder(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_is_told_from_its_array_s_name() {
        let file =
            |path: &str, name: Option<&str>| Source::File { path: path.into(), name: name.map(Into::into) };
        assert_eq!("absent.npz:h.0.w:0".parse(), Ok(file("absent.npz", Some("h.0.w:0"))));
        assert_eq!(r"C:\absent.npy".parse(), Ok(file(r"C:\absent.npy", None)));
    }
}
