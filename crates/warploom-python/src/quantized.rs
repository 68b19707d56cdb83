//! Quantised weights, which Python keeps as a description and one array of bytes.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use warploom::files::QuantizedLayers;
use warploom::{DType, Quantization, QuantizedView, QuantizedWeight, TensorView};

use crate::OrRaise;
use crate::array::{name_of, type_of};
use crate::framework::Caller;

/// A weight's description and its data.
type Weight<'py> = (String, Bound<'py, PyAny>);

/// Quantises `weight` into an array of its own library and device.
#[pyfunction]
pub(crate) fn quantize<'py>(
    framework: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    format: &str,
    group_size: Option<usize>,
    zero_points: bool,
) -> PyResult<Weight<'py>> {
    let format = format.parse::<Quantization>().or_raise()?.zero_points(zero_points);
    let format = group_size.into_iter().fold(format, Quantization::group_size);
    let (py, (caller, weight)) = (weight.py(), Caller::new(framework, weight, "weight")?);
    let device = caller.device()?;
    let weight = weight.view(&device)?;
    let weight = py.detach(|| QuantizedWeight::new(weight, format)).or_raise()?;
    Ok((weight.view().description(), hand_over(py, &caller, weight.view().data())?))
}

/// Decodes a weight, or its chosen `rows`, into an array of `data`'s library and device.
#[pyfunction]
#[pyo3(signature = (framework, description, data, dtype, rows=None))]
pub(crate) fn dequantize<'py>(
    framework: &Bound<'py, PyAny>,
    description: &str,
    data: &Bound<'py, PyAny>,
    dtype: &Bound<PyAny>,
    rows: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, (caller, data)) = (data.py(), Caller::new(framework, data, "the weight")?);
    let (device, dtype) = (caller.device()?, type_of(dtype, "dtype")?);
    let weight = QuantizedView::from_data(description, data.view(&device)?).or_raise()?;
    let rows = rows.map(|rows| caller.argument(rows, "rows")).transpose()?;
    let rows = rows.as_ref().map(|rows| rows.view(&device)).transpose()?;
    let (all_rows, k) = weight.shape().split_at(weight.shape().len() - 1);
    let shape = [rows.as_ref().map_or(all_rows, TensorView::shape), k].concat();
    let plain = caller.empty(py, &TensorView::placeholder(dtype, shape).or_raise()?)?;
    let target = plain.view_mut(&device)?;
    py.detach(|| weight.dequantize_into(rows, target)).or_raise()?;
    caller.hand_back(py, &device)?;
    Ok(plain.object.clone())
}

/// Joins `weights`, of which there is at least one, along a new first axis.
#[pyfunction]
pub(crate) fn stack<'py>(framework: &Bound<'py, PyAny>, weights: Vec<Weight<'py>>) -> PyResult<Weight<'py>> {
    join(framework, &weights, |views| QuantizedWeight::stack(views))
}

/// A weight of this `shape` from `rows` of `weights`, of which there is at least one.
#[pyfunction]
pub(crate) fn take_rows<'py>(
    framework: &Bound<'py, PyAny>,
    weights: Vec<Weight<'py>>,
    rows: Vec<usize>,
    shape: Vec<usize>,
) -> PyResult<Weight<'py>> {
    join(framework, &weights, |views| QuantizedWeight::take_rows(&views, &rows, &shape))
}

/// What `make` makes of `weights`, in the library of the first.
fn join<'py>(
    framework: &Bound<'py, PyAny>,
    weights: &[Weight<'py>],
    make: impl FnOnce(Vec<QuantizedView>) -> warploom::Result<QuantizedWeight> + Send,
) -> PyResult<Weight<'py>> {
    let (py, (caller, _)) = (framework.py(), Caller::new(framework, &weights[0].1, "the first weight")?);
    let device = caller.device()?;
    let arrays =
        weights.iter().map(|(_, data)| caller.argument(data, "a weight")).collect::<PyResult<Vec<_>>>()?;
    let views = weights.iter().zip(&arrays);
    let views = views.map(|((description, _), data)| {
        QuantizedView::from_data(description, data.view(&device)?).or_raise()
    });
    let views = views.collect::<PyResult<Vec<_>>>()?;
    let joined = py.detach(|| make(views)).or_raise()?;
    Ok((joined.view().description(), hand_over(py, &caller, joined.view().data())?))
}

/// A quantised weight of a checkpoint: its name, its tensors and their bytes.
type Layer = (String, Vec<String>, usize);

/// The quantised layers of a safetensors `checkpoint`, and whether its settings ask for activations in fp8.
#[pyfunction]
pub(crate) fn quantized_layers(py: Python, checkpoint: PathBuf) -> PyResult<(Vec<Layer>, bool)> {
    let found = py.detach(|| QuantizedLayers::of(checkpoint)).or_raise()?;
    let layers = found.layers.into_iter().map(|layer| (layer.name, layer.tensors, layer.bytes));
    Ok((layers.collect(), found.has_fp8_activations))
}

/// The files that may hold a checkpoint's settings. The first is `config.json`.
#[pyfunction]
pub(crate) fn settings_files() -> Vec<&'static str> {
    QuantizedLayers::settings_files().collect()
}

/// Reads the layer `name` of `checkpoint`. Its data is a `bytearray`.
#[pyfunction]
pub(crate) fn load_quantized<'py>(py: Python<'py>, checkpoint: PathBuf, name: &str) -> PyResult<Weight<'py>> {
    let weight = py.detach(|| warploom::files::load_quantized(checkpoint, name)).or_raise()?;
    let data = byte_array(py, weight.view().data().as_bytes().or_raise()?)?;
    Ok((weight.view().description(), data.into_any()))
}

/// A copy of `bytes`. Unlike `PyByteArray::new`, this raises if memory runs out.
pub(crate) fn byte_array<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyByteArray>> {
    PyByteArray::new_with(py, bytes.len(), |data| {
        data.copy_from_slice(bytes);
        Ok(())
    })
}

/// Quantises `x` to `dtype`, with `spans` scales for each row. Returns the codes, and the scales as `[spans, M]`.
#[pyfunction]
pub(crate) fn quantize_activations<'py>(
    framework: &Bound<'py, PyAny>,
    x: &Bound<'py, PyAny>,
    dtype: &Bound<PyAny>,
    spans: usize,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (py, (caller, x)) = (x.py(), Caller::new(framework, x, "x")?);
    let device = caller.device()?;
    let x = x.view(&device)?;
    let empty = |dtype, shape: &[usize]| caller.empty(py, &TensorView::placeholder(dtype, shape).or_raise()?);
    let codes = empty(type_of(dtype, "dtype")?, x.shape())?;
    let scales = empty(DType::F32, &[spans, x.shape().first().copied().unwrap_or(1)])?;
    let views = (codes.view_mut(&device)?, scales.view_mut(&device)?.t());
    py.detach(|| warploom::quantize_activations(x, views.0, views.1)).or_raise()?;
    caller.hand_back(py, &device)?;
    Ok((codes.object.clone(), scales.object.clone()))
}

/// The `description` of a stored weight, with all that the scales in its `data` allow, which may be a faster kernel.
#[pyfunction]
pub(crate) fn measure(framework: &Bound<PyAny>, description: &str, data: &Bound<PyAny>) -> PyResult<String> {
    let (py, (caller, data)) = (data.py(), Caller::new(framework, data, "the weight")?);
    let device = caller.device()?;
    let weight = QuantizedView::from_data(description, data.view(&device)?).or_raise()?;
    Ok(py.detach(|| weight.measured()).or_raise()?.description())
}

/// The type and the shape of the weight that has this `description`, and data of `bytes` bytes.
#[pyfunction]
pub(crate) fn describe(description: &str, bytes: usize) -> PyResult<(&'static str, Vec<usize>)> {
    let data = TensorView::placeholder(DType::U8, [bytes]).or_raise()?;
    let weight = QuantizedView::from_data(description, data).or_raise()?;
    Ok((name_of(weight.dtype())?, weight.shape().to_vec()))
}

/// A copy of a contiguous tensor in the caller's library, which is complete on return.
fn hand_over<'py>(py: Python<'py>, caller: &Caller, source: TensorView) -> PyResult<Bound<'py, PyAny>> {
    let (device, array) = (caller.device()?, caller.empty(py, &source)?);
    let mut target = array.view_mut(&device)?;
    py.detach(|| target.copy_from(source).and_then(|()| device.synchronize())).or_raise()?;
    Ok(array.object.clone())
}
