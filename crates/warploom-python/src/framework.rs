//! The library that a call's first argument belongs to, which lends its device, stream and allocator.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use warploom::{Device, TensorView};

use crate::OrRaise;
use crate::array::{Array, Place, name_of};

/// A `warploom._frameworks.Framework`, with the first argument and its stream.
pub(crate) struct Caller<'a> {
    framework: &'a Py<PyAny>,
    first: &'a Py<PyAny>,
    first_name: &'a str,
    /// The class whose arrays may be [exchanged](Array::exchanged), or `None`.
    exchanged: Py<PyAny>,
    place: Place,
    stream: usize,
}

impl<'a> Caller<'a> {
    /// Also returns the first argument as an array.
    pub(crate) fn new<'py>(
        framework: &'a Bound<'py, PyAny>,
        first: &'a Bound<'py, PyAny>,
        first_name: &'a str,
    ) -> PyResult<(Self, Array<'py>)> {
        let exchanged = framework.getattr(intern!(first.py(), "exchanged"))?.unbind();
        let (array, stream) = match exchange(&exchanged, first, first_name)? {
            Some(both) => both,
            None => {
                let stream = framework.call_method1(intern!(first.py(), "stream"), (first,))?.extract()?;
                (Array::exported(first, first_name, stream)?, stream)
            }
        };
        let (framework, first) = (framework.as_unbound(), first.as_unbound());
        Ok((Self { framework, first, first_name, exchanged, place: array.place, stream }, array))
    }

    /// The first argument's device, on the library's stream.
    pub(crate) fn device(&self) -> PyResult<Device> {
        // SAFETY: the stream is the library's current one on this device, and the library keeps it.
        Ok(unsafe { self.place.open()?.with_stream(std::ptr::with_exposed_provenance_mut(self.stream)) })
    }

    /// Another argument, which must be on the first one's device.
    pub(crate) fn argument<'py>(&self, object: &Bound<'py, PyAny>, name: &str) -> PyResult<Array<'py>> {
        let array = match exchange(&self.exchanged, object, name)? {
            // Its library is the first argument's, so on the same device it has the same stream.
            Some((array, _)) => array,
            None => Array::exported(object, name, self.stream)?,
        };
        let Self { first_name, place, .. } = *self;
        if array.place != place {
            return Err(PyValueError::new_err(format!(
                "{name} is on {}, but {first_name} is on {place}",
                array.place
            )));
        }
        Ok(array)
    }

    /// A new array from the library's allocator, with the type and the shape of a contiguous one.
    pub(crate) fn empty<'py>(&self, py: Python<'py>, model: &TensorView) -> PyResult<Array<'py>> {
        self.allocate(intern!(py, "empty"), model)
    }

    /// The same, filled with zeros.
    pub(crate) fn zeros<'py>(&self, py: Python<'py>, model: &TensorView) -> PyResult<Array<'py>> {
        self.allocate(intern!(py, "zeros"), model)
    }

    fn allocate<'py>(&self, method: &Bound<'py, PyString>, model: &TensorView) -> PyResult<Array<'py>> {
        let (py, dtype) = (method.py(), model.dtype());
        let name = name_of(dtype)?;
        let arguments =
            (self.first, PyTuple::new(py, model.shape())?, PyTuple::new(py, model.strides())?, name);
        let array = self.argument(&self.framework.bind(py).call_method1(method, arguments)?, "the result")?;
        if array.dtype != dtype {
            let refusal = format!("the result is {name}, which {}'s library does not allow", self.first_name);
            return Err(PyTypeError::new_err(refusal));
        }
        Ok(array)
    }

    /// Waits for the queued work, unless the library orders its later work after ours.
    pub(crate) fn hand_back(&self, py: Python, device: &Device) -> PyResult<()> {
        if device.is_cpu() || self.framework.bind(py).getattr(intern!(py, "follows_stream"))?.is_truthy()? {
            return Ok(());
        }
        py.detach(|| device.synchronize()).or_raise()
    }
}

/// [`Array::exchanged`], if `object` is of this class.
fn exchange<'py>(
    class: &Py<PyAny>,
    object: &Bound<'py, PyAny>,
    name: &str,
) -> PyResult<Option<(Array<'py>, usize)>> {
    let class = class.bind(object.py());
    if !class.is_none() && object.is_instance(class)? { Array::exchanged(object, name) } else { Ok(None) }
}
