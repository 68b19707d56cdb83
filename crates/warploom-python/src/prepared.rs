//! A request that is read and parsed once, and then called often with other arrays.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::product::{compute, compute_siblings};
use crate::request::Request;

/// Stands in a prepared request for the array that each call gives at this position.
#[pyclass(frozen, get_all)]
pub(crate) struct Argument {
    position: usize,
}

#[pymethods]
impl Argument {
    #[new]
    fn new(position: usize) -> Self {
        Self { position }
    }
}

/// The positional arguments of one call.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a, 'py>(pub(crate) &'a Bound<'py, PyTuple>);

impl<'py> Arguments<'_, 'py> {
    /// The array that `entry` of a request means: the argument that it stands for, or else itself.
    pub(crate) fn resolve(self, entry: &Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let entry = entry.bind(self.0.py());
        let Ok(argument) = entry.cast_exact::<Argument>() else { return Ok(entry.clone()) };
        let (position, count) = (argument.get().position, self.0.len());
        let missing =
            |_| PyTypeError::new_err(format!("argument {position} is needed, but {count} were given"));
        self.0.get_item(position).map_err(missing)
    }
}

/// A product, or several siblings, as a function of its [`Argument`]s, which may have any shapes, strides and device. The device keeps a
/// program for each signature that it has met, so a warm call neither parses nor plans.
#[pyclass(frozen)]
pub(crate) struct Prepared {
    framework: Py<PyAny>,
    requests: Vec<Request>,
}

#[pymethods]
impl Prepared {
    #[new]
    #[pyo3(signature = (framework, *requests))]
    fn new(framework: Py<PyAny>, requests: Vec<Bound<PyDict>>) -> PyResult<Self> {
        Ok(Self { framework, requests: requests.iter().map(Request::new).collect::<PyResult<_>>()? })
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let (framework, arguments) = (self.framework.bind(arguments.py()), Arguments(arguments));
        match &self.requests[..] {
            [request] => compute(framework, request, arguments),
            siblings => compute_siblings(framework, siblings, arguments).map(Bound::into_any),
        }
    }
}
