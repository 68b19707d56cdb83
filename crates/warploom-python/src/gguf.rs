//! A GGUF file's list of tensors, and its plain ones. `load_quantized` reads the others.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use warploom::files::{self, ArrayFile, GgufTensor};

use crate::OrRaise;
use crate::array::name_of;
use crate::quantized::byte_array;

/// A tensor's name, shape and bytes, and whether it is quantised.
type Listing = (String, Vec<usize>, u64, bool);

/// Each tensor of the GGUF file at `path`.
#[pyfunction]
pub(crate) fn gguf_tensors(py: Python, path: PathBuf) -> PyResult<Vec<Listing>> {
    let tensors = py.detach(|| files::gguf_tensors(path)).or_raise()?.into_iter();
    Ok(tensors
        .map(|GgufTensor { name, shape, bytes, is_quantized, .. }| (name, shape, bytes, is_quantized))
        .collect())
}

/// The type, the shape and the bytes of the plain tensor `name`.
#[pyfunction]
pub(crate) fn gguf_tensor<'py>(
    py: Python<'py>,
    path: PathBuf,
    name: &str,
) -> PyResult<(&'static str, Vec<usize>, Bound<'py, PyByteArray>)> {
    let array = py.detach(|| ArrayFile::read(path)?.array(Some(name))).or_raise()?;
    let view = array.view().or_raise()?;
    Ok((name_of(view.dtype())?, view.shape().to_vec(), byte_array(py, view.as_bytes().or_raise()?)?))
}
