//! `warploom._native`, which the Python package in `python/` wraps.

#![cfg(feature = "extension")]

mod array;
mod framework;
mod gguf;
mod numpy;
mod prepared;
mod product;
mod quantized;
mod recent;
mod request;
mod route;
mod signature;

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use warploom::{Activation, ErrorKind, Expr};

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

/// NumPy's name for a type that `argument` gives in any way.
#[pyfunction]
fn type_name(dtype: &Bound<PyAny>, argument: &str) -> PyResult<&'static str> {
    array::name_of(array::type_of(dtype, argument)?)
}

/// Whether each of an epilogue's results has an address map.
#[pyfunction]
fn scattered_results(epilogue: &str) -> PyResult<Vec<bool>> {
    let results = epilogue.parse::<Expr>().and_then(|epilogue| epilogue.outputs()).or_raise()?;
    Ok(results.iter().map(|result| result.is_scattered()).collect())
}

/// An activation's name as the documentation spells it.
#[pyfunction]
fn activation_name(activation: &str) -> PyResult<String> {
    Ok(activation.parse::<Activation>().or_raise()?.to_string())
}

/// Runs later products on the CPU on the OpenMP threads of the loaded `library`, and says whether it has any.
#[pyfunction]
fn use_openmp_of(library: std::path::PathBuf) -> bool {
    warploom::use_openmp_of(&library)
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::gguf::{gguf_tensor, gguf_tensors};
    #[pymodule_export]
    use crate::numpy::plain_product;
    #[pymodule_export]
    use crate::prepared::{Argument, Prepared};
    #[pymodule_export]
    use crate::product::{plans, product, siblings, warmup};
    #[pymodule_export]
    use crate::quantized::{
        dequantize, describe, load_quantized, measure, quantize, quantize_activations, quantized_layers,
        settings_files, stack, take_rows,
    };
    #[pymodule_export]
    use crate::route::route;
    #[pymodule_export]
    use crate::signature::{Signature, signature};
    #[pymodule_export]
    use crate::{activation_name, scattered_results, type_name, use_openmp_of};

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
