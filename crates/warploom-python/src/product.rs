//! Running a product, and compiling one ahead of time.

use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use warploom::{DType, Error, ErrorKind, Matmul, TensorView, TensorViewMut};

use crate::OrRaise;
use crate::array::{Array, type_of};
use crate::framework::Caller;
use crate::request::{Inputs, Request};

/// Computes the product into the request's `out`, or into a new array of `a`'s library.
#[pyfunction]
pub(crate) fn product<'py>(
    framework: &Bound<'py, PyAny>,
    request: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, request) = (request.py(), &Request::new(request)?);
    let is_linear = request.is_linear.value()?;
    let (caller, a) = Caller::new(framework, &request.a.object, if is_linear { "x" } else { "a" })?;
    let (inputs, device) = (Inputs::new(&caller, request, is_linear)?, caller.device()?);
    let matmul = inputs.matmul(a.view(&device)?, request, &device)?;

    let outputs = match request.out.given(|out, _| given_outputs(&caller, out))? {
        Some(outputs) => outputs,
        None => {
            let allocate = if inputs.leaves_gaps(&device)? { Caller::zeros } else { Caller::empty };
            let new = |result: &TensorView| allocate(&caller, py, result);
            matmul.outputs().or_raise()?.iter().map(new).collect::<PyResult<_>>()?
        }
    };
    let views = outputs.iter().map(|output| output.view_mut(&device)).collect::<PyResult<_>>()?;
    let scratch = launch(py, &caller, matmul, views)?;
    caller.hand_back(py, &device)?;
    drop(scratch);
    match &outputs[..] {
        [output] => Ok(output.object.clone()),
        _ => Ok(PyTuple::new(py, outputs.iter().map(|output| &output.object))?.into_any()),
    }
}

/// Compiles a linear layer's kernels on `like`'s device, for an `x` of this type and of up to this shape.
#[pyfunction]
pub(crate) fn warmup(
    framework: &Bound<PyAny>,
    like: &Bound<PyAny>,
    request: &Bound<PyTuple>,
    dtype: &Bound<PyAny>,
    shape: [usize; 2],
) -> PyResult<()> {
    let (request, (caller, _)) = (&Request::new(request)?, Caller::new(framework, like, "weight")?);
    let (inputs, device) = (Inputs::new(&caller, request, true)?, caller.device()?);
    let x = TensorView::placeholder(type_of(dtype, "dtype")?, shape).or_raise()?;
    let matmul = inputs.matmul(x, request, &device)?;
    like.py().detach(|| matmul.warmup(&device)).or_raise()
}

/// `out`, which is an array or a tuple of one for each result.
fn given_outputs<'py>(caller: &Caller, out: &Bound<'py, PyAny>) -> PyResult<Vec<Array<'py>>> {
    let output = |object: &Bound<'py, PyAny>| match caller.argument(object, "out")? {
        out if out.is_read_only => Err(PyValueError::new_err("out is read-only")),
        out if out.is_boolean => Err(PyTypeError::new_err("out holds booleans, not numbers")),
        out => Ok(out),
    };
    match out.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter().map(|object| output(&object)).collect(),
        Err(_) => Ok(vec![output(out)?]),
    }
}

/// Runs the product without the interpreter's lock. Returns the array that holds its scratch memory, if any.
fn launch(
    py: Python,
    caller: &Caller,
    matmul: Matmul,
    outputs: Vec<TensorViewMut>,
) -> PyResult<Option<Py<PyAny>>> {
    let scratch = OnceLock::new();
    let allocate = |bytes: usize| {
        let model = TensorView::placeholder(DType::U8, [bytes])?;
        Python::attach(|py| {
            let array = caller.empty(py, &model);
            let address = array.as_ref().ok().map(|array| array.first);
            _ = scratch.set(array.map(|array| array.object.unbind()));
            address.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "no scratch memory"))
        })
    };
    // SAFETY: the array is new, and GPU allocators align to 256 bytes or more. It is released after the launch
    // is queued, to an allocator that keeps the stream's order, or else after the launch has ended.
    let matmul = unsafe { matmul.scratch_from(&allocate) };
    let outcome = py.detach(move || matmul.run_all_into(outputs));
    // The allocator's own exception, such as PyTorch's OutOfMemoryError, is the one that its users catch.
    let scratch = scratch.into_inner().transpose()?;
    outcome.or_raise().map(|()| scratch)
}
