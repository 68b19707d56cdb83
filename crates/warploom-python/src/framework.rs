//! The library that a call's first argument belongs to, which lends its device, stream and allocator.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use warploom::{Device, TensorView};

use crate::OrRaise;
use crate::array::{Array, Place, name_of};

/// A `warploom._frameworks.Framework`, with the first argument and its stream.
pub(crate) struct Caller<'a> {
    framework: &'a Py<PyAny>,
    first: Py<PyAny>,
    first_name: &'a str,
    /// The class whose arrays may be [exchanged](Array::exchanged), or `None`.
    exchanged: Py<PyAny>,
    place: Place,
    stream: usize,
    /// Whether an argument's own library may free, read or write it without waiting for `stream`.
    has_unordered_argument: AtomicBool,
}

impl<'a> Caller<'a> {
    /// The caller whose first argument is `first`, which errors call `first_name`, and that argument as an array.
    pub(crate) fn new<'py>(
        framework: &'a Bound<'py, PyAny>,
        first: &Bound<'py, PyAny>,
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
        let (framework, first) = (framework.as_unbound(), first.clone().unbind());
        let (place, has_unordered_argument) = (array.place, AtomicBool::new(false));
        Ok((Self { framework, first, first_name, exchanged, place, stream, has_unordered_argument }, array))
    }

    /// The first argument's device, on the library's stream.
    pub(crate) fn device(&self) -> PyResult<Device> {
        // SAFETY: the stream is the library's current one on this device, and the library keeps it.
        Ok(unsafe { self.place.open()?.with_stream(std::ptr::with_exposed_provenance_mut(self.stream)) })
    }

    /// Another argument, which must be on the first one's device.
    pub(crate) fn argument<'py>(&self, object: &Bound<'py, PyAny>, name: &str) -> PyResult<Array<'py>> {
        // An exchanged array's library is the first argument's, so on the same device it has the same stream.
        let (array, is_exchanged) = match exchange(&self.exchanged, object, name)? {
            Some((array, _)) => (array, true),
            None => (Array::exported(object, name, self.stream)?, false),
        };
        let Self { first_name, place, .. } = *self;
        if array.place != place {
            return Err(PyValueError::new_err(format!(
                "{name} is on {}, but {first_name} is on {place}",
                array.place
            )));
        }
        let py = object.py();
        if !is_exchanged && !place.is_cpu() && !object.get_type().is(self.first.bind(py).get_type()) {
            let answer =
                self.framework.call_method1(py, intern!(py, "must_wait_for"), (&self.first, object))?;
            self.has_unordered_argument.fetch_or(answer.is_truthy(py)?, Ordering::Relaxed);
        }
        Ok(array)
    }

    /// A new contiguous array from the library's allocator, with the type and the shape of `model`.
    pub(crate) fn empty<'py>(&self, py: Python<'py>, model: &TensorView) -> PyResult<Array<'py>> {
        let dtype = model.dtype();
        let name = name_of(dtype)?;
        let arguments =
            (&self.first, PyTuple::new(py, model.shape())?, PyTuple::new(py, model.strides())?, name);
        let array = self.framework.bind(py).call_method1(intern!(py, "empty"), arguments)?;
        let array = self.argument(&array, "the result")?;
        if array.layout.dtype != dtype {
            let refusal = format!("the result is {name}, which {}'s library does not allow", self.first_name);
            return Err(PyTypeError::new_err(refusal));
        }
        Ok(array)
    }

    /// Waits for the queued work, unless the library of every argument orders its later work after ours.
    pub(crate) fn hand_back(&self, py: Python, device: &Device) -> PyResult<()> {
        let follows_stream = || self.framework.bind(py).getattr(intern!(py, "follows_stream"))?.is_truthy();
        if device.is_cpu() || (follows_stream()? && !self.has_unordered_argument.load(Ordering::Relaxed)) {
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
