//! Running a product, and compiling one ahead of time.

use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use warploom::{DType, Error, ErrorKind, Matmul, TensorView};

use crate::OrRaise;
use crate::array::{Array, type_of};
use crate::framework::Caller;
use crate::prepared::Arguments;
use crate::request::{Input, Request, View};

/// Computes the product into the request's `out`, or into new arrays of `a`'s library.
#[pyfunction]
pub(crate) fn product<'py>(
    framework: &Bound<'py, PyAny>,
    request: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    compute(framework, &Request::new(request)?, Arguments(&PyTuple::empty(request.py())))
}

/// As [`product`], for a parsed `request`, some of whose arrays may be among `arguments`.
pub(crate) fn compute<'py>(
    framework: &Bound<'py, PyAny>,
    request: &Request,
    arguments: Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = framework.py();
    let (caller, arrays) = take(framework, request, &request.inputs, arguments)?;
    let device = caller.device()?;
    let views = request.inputs.iter().zip(&arrays).map(|(input, array)| input.view(array.view(&device)?));
    let matmul = request.matmul(&views.collect::<PyResult<Vec<_>>>()?)?;

    let outputs = match &request.out {
        Some(out) => given_outputs(&caller, out.bind(py), arguments)?,
        None => {
            let new = |result: &TensorView| caller.empty(py, result);
            matmul.outputs().or_raise()?.iter().map(new).collect::<PyResult<_>>()?
        }
    };
    let views: Vec<_> = outputs.iter().map(|output| output.view_mut(&device)).collect::<PyResult<_>>()?;
    let is_new = request.out.is_none();
    let scratch = launch(py, &caller, matmul, |matmul| match is_new {
        true => matmul.run_all_into_new(views),
        false => matmul.run_all_into(views),
    })?;
    caller.hand_back(py, &device)?;
    drop(scratch);
    match &outputs[..] {
        [output] => Ok(output.object.clone()),
        _ => Ok(PyTuple::new(py, outputs.iter().map(|output| &output.object))?.into_any()),
    }
}

/// Compiles a linear layer's kernels on its weight's device. The request's `a` is not read: it is of `dtype`, and of
/// up to `shape`.
#[pyfunction]
pub(crate) fn warmup(
    framework: &Bound<PyAny>,
    request: &Bound<PyDict>,
    dtype: &Bound<PyAny>,
    shape: [usize; 2],
) -> PyResult<()> {
    let (py, request) = (request.py(), &Request::new(request)?);
    let (caller, arrays) = take(framework, request, &request.inputs[1..], Arguments(&PyTuple::empty(py)))?;
    let device = caller.device()?;
    let mut views = vec![View::Plain(TensorView::placeholder(type_of(dtype, "dtype")?, shape).or_raise()?)];
    for (input, array) in request.inputs[1..].iter().zip(&arrays) {
        views.push(input.view(array.view(&device)?)?);
    }
    let matmul = request.matmul(&views)?;
    py.detach(|| matmul.warmup(&device)).or_raise()
}

/// The arrays of `inputs`, and the library of the first, which is `framework`.
fn take<'a, 'py>(
    framework: &'a Bound<'py, PyAny>,
    request: &'a Request,
    inputs: &'a [Input],
    arguments: Arguments<'_, 'py>,
) -> PyResult<(Caller<'a>, Vec<Array<'py>>)> {
    let (caller, first) =
        Caller::new(framework, &arguments.resolve(&inputs[0].object)?, request.name(&inputs[0]))?;
    let mut arrays = Vec::with_capacity(inputs.len());
    arrays.push(first);
    for input in &inputs[1..] {
        arrays.push(caller.argument(&arguments.resolve(&input.object)?, request.name(input))?);
    }
    Ok((caller, arrays))
}

/// `out`, which is an array or a tuple of one for each result.
fn given_outputs<'py>(
    caller: &Caller,
    out: &Bound<'py, PyAny>,
    arguments: Arguments<'_, 'py>,
) -> PyResult<Vec<Array<'py>>> {
    let output = |object: &Bound<'py, PyAny>| match caller
        .argument(&arguments.resolve(object.as_unbound())?, "out")?
    {
        out if out.is_read_only => Err(PyValueError::new_err("out is read-only")),
        out if out.is_boolean => Err(PyTypeError::new_err("out holds booleans, not numbers")),
        out => Ok(out),
    };
    match out.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter().map(|object| output(&object)).collect(),
        Err(_) => Ok(vec![output(out)?]),
    }
}

/// Calls `run` on `matmul` without the interpreter's lock, but lets a signal's handler stop it, as Ctrl-C's does. Returns
/// the array that holds its scratch memory, if any.
fn launch(
    py: Python,
    caller: &Caller,
    matmul: Matmul,
    run: impl FnOnce(&Matmul) -> warploom::Result<()> + Send,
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
    let signalled = OnceLock::new();
    let should_stop =
        || Python::attach(|py| py.check_signals()).map_err(|raised| signalled.set(raised)).is_err();
    let outcome = py.detach(move || warploom::interruptible(should_stop, || run(&matmul)));
    if let Some(raised) = signalled.into_inner() {
        return Err(raised);
    }
    // The allocator's own exception, such as PyTorch's OutOfMemoryError, is the one that its users catch.
    let scratch = scratch.into_inner().transpose()?;
    outcome.or_raise().map(|()| scratch)
}
