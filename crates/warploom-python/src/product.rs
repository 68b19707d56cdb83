//! The one function behind every product.

use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyMapping, PyTuple};
use warploom::{Error, ErrorKind, Expr, Matmul, QuantizedView, TensorViewMut};

use crate::OrRaise;
use crate::array::{Array, parse_type};
use crate::epilogue::{OFFSETS, Operands, WARMUP, is_scattered};
use crate::framework::Caller;

/// The options that are not arrays. They travel by position, since matching keywords would cost more than all
/// the rest of a warm call.
struct Options {
    activation: Option<PyBackedStr>,
    alpha: f64,
    beta: f64,
    epilogue: Option<PyBackedStr>,
    tf32: bool,
    batch_invariant: bool,
    constant_b: bool,
    plan: Option<PyBackedStr>,
}

impl Options {
    fn new(tuple: &Bound<PyTuple>) -> PyResult<Self> {
        Ok(Self {
            activation: option(tuple, 0, "activation")?,
            alpha: option(tuple, 1, "alpha")?,
            beta: option(tuple, 2, "beta")?,
            epilogue: option(tuple, 3, "epilogue")?,
            tf32: option(tuple, 4, "tf32")?,
            batch_invariant: option(tuple, 5, "batch_invariant")?,
            constant_b: option(tuple, 6, "constant_weight")?,
            plan: option(tuple, 7, "plan")?,
        })
    }
}

fn option<'py, T: FromPyObjectOwned<'py>>(
    tuple: &Bound<'py, PyTuple>,
    index: usize,
    name: &str,
) -> PyResult<T> {
    let named = |error: PyErr| PyTypeError::new_err(format!("{name}: {}", error.value(tuple.py())));
    tuple.get_borrowed_item(index)?.extract::<T>().map_err(|error| named(error.into()))
}

/// Computes the product into `out`, or into a new array of `a`'s library. `is_linear` transposes `b`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are the Python function's")]
pub(crate) fn product<'py>(
    framework: &Bound<'py, PyAny>,
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    is_linear: bool,
    bias: Option<&Bound<'py, PyAny>>,
    add: Option<&Bound<'py, PyAny>>,
    operands: Option<&Bound<'py, PyMapping>>,
    out: Option<&Bound<'py, PyAny>>,
    out_dtype: Option<&str>,
    options: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = a.py();
    let Options { activation, alpha, beta, epilogue, tf32, batch_invariant, constant_b, plan } =
        Options::new(options)?;
    let (a_name, b_name) = if is_linear { ("x", "weight") } else { ("a", "b") };
    let (caller, a) = Caller::new(framework, a, a_name)?;
    let b = caller.argument(b, b_name)?;
    let optional =
        |object: Option<&Bound<'py, PyAny>>, name| object.map(|x| caller.argument(x, name)).transpose();
    let (bias, add) = (optional(bias, "bias")?, optional(add, "add")?);
    let operands = Operands::new(operands, |array, name| caller.argument(array, name))?;
    let device = caller.device()?;

    let (a_view, b_view) = (a.view(&device)?, b.view(&device)?);
    let matmul = match operands.descriptions() {
        [Some(description), _] => {
            Matmul::quantized(a_view, QuantizedView::from_data(description, b_view).or_raise()?)
        }
        _ => Matmul::new(a_view, if is_linear { b_view.t() } else { b_view }),
    };
    let mut matmul = matmul
        .alpha(alpha)
        .beta(beta)
        .tf32(tf32)
        .batch_invariant(batch_invariant)
        .constant_weight(constant_b);
    if let Some(bias) = &bias {
        matmul = matmul.bias(bias.view(&device)?);
    }
    if let Some(addend) = &add {
        matmul = matmul.add(addend.view(&device)?);
    }
    if let Some(activation) = activation {
        matmul = matmul.activation(activation.parse().or_raise()?);
    }
    // On a GPU, clearing the rows that are in no group would take a second launch.
    let mut has_holes = operands.has(OFFSETS) && device.is_cpu();
    if let Some(epilogue) = epilogue {
        let epilogue: Expr = epilogue.parse().or_raise()?;
        has_holes |= is_scattered(&epilogue)?;
        matmul = matmul.epilogue(epilogue);
    }
    matmul = operands.bind(matmul, is_linear, &device)?;
    if let Some(dtype) = out_dtype {
        matmul = matmul.out_dtype(parse_type(dtype, "out_dtype")?);
    }
    if let Some(plan) = plan {
        matmul = matmul.plan(plan.parse().or_raise()?);
    }
    if operands.has(WARMUP) {
        return py.detach(|| matmul.warmup(&device)).or_raise().map(|()| py.None().into_bound(py));
    }

    let outputs = match out {
        Some(out) => given_outputs(&caller, out)?,
        None => {
            let allocate = if has_holes { Caller::zeros } else { Caller::empty };
            let results = matmul.outputs().or_raise()?;
            results
                .iter()
                .map(|result| allocate(&caller, py, result.dtype(), result.shape()))
                .collect::<PyResult<_>>()?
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
        Python::attach(|py| {
            let array = caller.empty(py, warploom::DType::U8, &[bytes]);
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
