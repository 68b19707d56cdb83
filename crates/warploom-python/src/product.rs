//! Running a product, and compiling one ahead of time.

use std::ffi::c_void;
use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use warploom::{DType, Device, Error, ErrorKind, Matmul, Siblings, TensorView};

use crate::OrRaise;
use crate::array::{Array, type_of};
use crate::framework::Caller;
use crate::prepared::Arguments;
use crate::recent;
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
    let given = given_outputs(request, &caller, arguments)?;
    // What is remembered has one result, which is the given array or a new one.
    let lone_out = match given.as_deref() {
        _ if !arrays[0].place.is_cpu() => None,
        None => Some(None),
        Some([Some(out)]) if !request.has_new_outputs() => Some(Some(out)),
        Some(_) => None,
    };
    if let Some(out) = lone_out
        && let Some(result) = recent::repeat(request, &caller, &arrays, out)?
    {
        return Ok(result);
    }
    let (may_recur, device) = (lone_out.is_some(), caller.device()?);
    let matmul = matmul_of(request, &arrays, &device)?;
    let (outputs, are_new) = outputs_of(py, request, &matmul, &caller, given)?;
    if may_recur && let [output] = &outputs[..] {
        recent::remember(request, &matmul, &arrays, output, &device)?;
    }
    let views: Vec<_> = outputs.iter().map(|output| output.view_mut(&device)).collect::<PyResult<_>>()?;

    launch(py, &caller, &device, |allocate| {
        // SAFETY: as `launch` says.
        let matmul = unsafe { matmul.scratch_from(allocate) };
        match are_new.contains(&true) {
            true => matmul.run_all_into_partly_new(views, |index| are_new[index]),
            false => matmul.run_all_into(views),
        }
    })?;
    result_of(py, &outputs)
}

/// The plan that [`product`] runs for `request` unless one was tuned, and then the planner's best `others`. The CPU has
/// no plans.
#[pyfunction]
pub(crate) fn plans(
    framework: &Bound<PyAny>,
    request: &Bound<PyDict>,
    others: usize,
) -> PyResult<Vec<String>> {
    let (py, request) = (request.py(), &Request::new(request)?);
    let (caller, arrays) = take(framework, request, &request.inputs, Arguments(&PyTuple::empty(py)))?;
    let device = caller.device()?;
    let Some(target) = device.target() else { return Ok(Vec::new()) };
    let matmul = matmul_of(request, &arrays, &device)?;
    let chosen = matmul.best_plan(&target).or_raise()?;
    let candidates = if others > 0 { matmul.plans(&target).or_raise()? } else { Vec::new() };
    let rivals = candidates.iter().map(|candidate| &candidate.plan).filter(|&plan| *plan != chosen);
    Ok([&chosen].into_iter().chain(rivals.take(others)).map(ToString::to_string).collect())
}

/// Computes the products of several requests in one launch, and gives what [`product`] would for each.
#[pyfunction]
pub(crate) fn siblings<'py>(
    framework: &Bound<'py, PyAny>,
    requests: Vec<Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyTuple>> {
    let requests = requests.iter().map(Request::new).collect::<PyResult<Vec<_>>>()?;
    compute_siblings(framework, &requests, Arguments(&PyTuple::empty(framework.py())))
}

/// As [`siblings`], for parsed `requests`, some of whose arrays may be among `arguments`.
pub(crate) fn compute_siblings<'py>(
    framework: &Bound<'py, PyAny>,
    requests: &[Request],
    arguments: Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = framework.py();
    let first = requests.first().ok_or_else(|| PyValueError::new_err("no weight was given"))?;
    let (caller, arrays) = take(framework, first, &first.inputs, arguments)?;
    let (device, mut arrays) = (caller.device()?, vec![arrays]);
    for request in &requests[1..] {
        let array = |input: &Input| caller.argument(&arguments.resolve(&input.object)?, request.name(input));
        arrays.push(request.inputs.iter().map(array).collect::<PyResult<_>>()?);
    }
    let products = requests.iter().zip(&arrays).map(|(request, arrays)| matmul_of(request, arrays, &device));
    let siblings = Siblings::new(products.collect::<PyResult<Vec<_>>>()?).or_raise()?;
    let outputs = requests.iter().zip(siblings.products());
    let outputs = outputs.map(|(request, matmul)| {
        outputs_of(py, request, matmul, &caller, given_outputs(request, &caller, arguments)?)
    });
    let (outputs, are_new): (Vec<_>, Vec<_>) = outputs.collect::<PyResult<_>>()?;
    let views: Vec<_> = outputs.iter().flatten().map(|it| it.view_mut(&device)).collect::<PyResult<_>>()?;
    let are_new = are_new.concat();
    launch(py, &caller, &device, |allocate| {
        // SAFETY: as `launch` says.
        unsafe { siblings.scratch_from(allocate) }.run_all_into_partly_new(views, |index| are_new[index])
    })?;
    PyTuple::new(py, outputs.iter().map(|outputs| result_of(py, outputs)).collect::<PyResult<Vec<_>>>()?)
}

/// The product that `request` asks of `arrays`, one for each of its inputs.
fn matmul_of<'a>(request: &Request, arrays: &'a [Array], device: &'a Device) -> PyResult<Matmul<'a>> {
    let views = request.inputs.iter().zip(arrays).map(|(input, array)| input.view(array.view(device)?));
    request.matmul(&views.collect::<PyResult<Vec<_>>>()?)
}

/// An array for each result of `matmul`: the one that `request` has `given`, or else a new one. Also tells which are new.
fn outputs_of<'py>(
    py: Python<'py>,
    request: &Request,
    matmul: &Matmul,
    caller: &Caller,
    given: Option<Vec<Option<Array<'py>>>>,
) -> PyResult<(Vec<Array<'py>>, Vec<bool>)> {
    let is_whole = given.as_ref().is_some_and(|given| given.iter().all(Option::is_some));
    let fresh = if is_whole { Vec::new() } else { matmul.outputs().or_raise()? };
    let given = given.unwrap_or_else(|| fresh.iter().map(|_| None).collect());
    let (wanted, count) = (fresh.len(), given.len());
    if !is_whole && count != wanted {
        return Err(PyValueError::new_err(format!("the product has {wanted} results, but out has {count}")));
    }
    let output = |(index, given): (usize, Option<_>)| match given {
        Some(array) => Ok((array, request.has_new_outputs())),
        None => Ok((caller.empty(py, &fresh[index])?, true)),
    };
    given.into_iter().enumerate().map(output).collect()
}

/// The one array of `outputs`, or a tuple of them.
fn result_of<'py>(py: Python<'py>, outputs: &[Array<'py>]) -> PyResult<Bound<'py, PyAny>> {
    match outputs {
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

/// Any `out` of `request`, which is an array, or a tuple of an array or `None` for each result.
fn given_outputs<'py>(
    request: &Request,
    caller: &Caller,
    arguments: Arguments<'_, 'py>,
) -> PyResult<Option<Vec<Option<Array<'py>>>>> {
    let Some(out) = request.out.as_ref().map(|out| out.bind(arguments.0.py())) else { return Ok(None) };
    let output = |object: &Bound<'py, PyAny>| match caller
        .argument(&arguments.resolve(object.as_unbound())?, "out")?
    {
        out if out.is_read_only => Err(PyValueError::new_err("out is read-only")),
        out if out.is_boolean => Err(PyTypeError::new_err("out holds booleans, not numbers")),
        out => Ok(out),
    };
    match out.cast::<PyTuple>() {
        Ok(tuple) => {
            tuple.iter().map(|object| (!object.is_none()).then(|| output(&object)).transpose()).collect()
        }
        Err(_) => Ok(vec![Some(output(out)?)]),
    }
    .map(Some)
}

/// Calls `run` without the interpreter's lock, but lets a signal's handler stop it and raise, as Ctrl-C's does.
pub(crate) fn detached<R: Send>(py: Python, run: impl FnOnce() -> R + Send) -> PyResult<R> {
    let signalled = OnceLock::new();
    let should_stop =
        || Python::attach(|py| py.check_signals()).map_err(|raised| signalled.set(raised)).is_err();
    let outcome = py.detach(|| warploom::interruptible(should_stop, run));
    signalled.into_inner().map_or(Ok(outcome), Err)
}

/// Calls `run` as [`detached`] does, and then hands `device` back to the `caller`.
///
/// `run` gets an allocator that keeps the contract of [`Matmul::scratch_from`]. Its array is new, and GPU allocators align
/// to 256 bytes or more. It is released after the launch is queued, to an allocator that keeps the stream's order, or else
/// after the launch has ended.
fn launch(
    py: Python,
    caller: &Caller,
    device: &Device,
    run: impl FnOnce(&(dyn Fn(usize) -> warploom::Result<*mut c_void> + Sync)) -> warploom::Result<()> + Send,
) -> PyResult<()> {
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
    let outcome = detached(py, || run(&allocate))?;
    // The allocator's own exception, such as PyTorch's OutOfMemoryError, is the one that its users catch.
    let _scratch = scratch.into_inner().transpose()?;
    outcome.or_raise()?;
    caller.hand_back(py, device)
}
