//! `warploom._native`, which the Python package in `python/` wraps.

#![cfg(feature = "extension")]

mod array;
mod epilogue;
mod framework;
mod product;
mod quantized;

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use warploom::{Activation, DType, ErrorKind, Expr};

/// Turns Warploom's errors into Python's ordinary exceptions.
trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for warploom::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let raise = match error.kind() {
                ErrorKind::Invalid => PyValueError::new_err,
                ErrorKind::Unsupported => PyNotImplementedError::new_err,
                ErrorKind::OutOfMemory => PyMemoryError::new_err,
                ErrorKind::Io => PyOSError::new_err,
                _ => PyRuntimeError::new_err,
            };
            raise(error.to_string())
        })
    }
}

/// NumPy's name for a type that is given by any of its names.
#[pyfunction]
fn standard_name(dtype: &str) -> PyResult<&'static str> {
    array::name_of(array::parse_type(dtype, "out_dtype")?)
}

/// The type of the product of operands of these types.
#[pyfunction]
fn output_type(a: &str, b: &str) -> PyResult<&'static str> {
    let (a, b): (DType, DType) = (array::parse_type(a, "a")?, array::parse_type(b, "b")?);
    array::name_of(a.promote(b).output_type())
}

/// An activation's name as the documentation spells it.
#[pyfunction]
fn activation_name(activation: &str) -> PyResult<String> {
    Ok(activation.parse::<Activation>().or_raise()?.to_string())
}

/// Whether an activation halves the product's columns.
#[pyfunction]
fn is_gated(activation: &str) -> PyResult<bool> {
    Ok(Expr::acc().activate(activation.parse().or_raise()?).is_gated())
}

#[pymodule(name = "_native")]
fn native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(product::product, module)?)?;
    module.add_function(wrap_pyfunction!(epilogue::sample_results, module)?)?;
    module.add_function(wrap_pyfunction!(epilogue::scatters, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::quantize, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::quantize_activations, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::dequantize, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::load_quantized, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::stack, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::describe, module)?)?;
    module.add_function(wrap_pyfunction!(standard_name, module)?)?;
    module.add_function(wrap_pyfunction!(output_type, module)?)?;
    module.add_function(wrap_pyfunction!(activation_name, module)?)?;
    module.add_function(wrap_pyfunction!(is_gated, module)?)
}
