//! The routing of a mixture of experts.

use pyo3::prelude::*;
use warploom::{DType, Routes, TensorView};

use crate::OrRaise;
use crate::framework::Caller;

type Array<'py> = Bound<'py, PyAny>;

/// Sorts `choices` among `groups` experts. Returns the fields of [`Routes`] in order, in the library of `choices`.
#[pyfunction]
pub(crate) fn route<'py>(
    framework: &Array<'py>,
    choices: &Array<'py>,
    shares: &Array<'py>,
    groups: usize,
) -> PyResult<(Array<'py>, Array<'py>, Array<'py>, Array<'py>)> {
    let (py, (caller, choices)) = (choices.py(), Caller::new(framework, choices, "choices")?);
    let (device, shares) = (caller.device()?, caller.argument(shares, "shares")?);
    let (choices, shares) = (choices.view(&device)?, shares.view(&device)?);
    let count = choices.shape().iter().product();
    let empty = |dtype, size| caller.empty(py, &TensorView::placeholder(dtype, [size]).or_raise()?);
    let (ends, rows) = (empty(DType::I32, groups)?, empty(DType::I32, count)?);
    let (slots, sorted) = (empty(DType::I32, count)?, empty(shares.dtype(), count)?);
    let routes = Routes {
        ends: ends.view_mut(&device)?,
        rows: rows.view_mut(&device)?,
        slots: slots.view_mut(&device)?,
        shares: sorted.view_mut(&device)?,
    };
    py.detach(|| warploom::route(choices, shares, routes)).or_raise()?;
    caller.hand_back(py, &device)?;
    Ok((ends.object.clone(), rows.object.clone(), slots.object.clone(), sorted.object.clone()))
}
