//! A user's own epilogue, and the arrays and numbers that go with it.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyMapping};
use warploom::{Expr, Matmul, TensorView};

use crate::OrRaise;
use crate::array::{name_of, type_of};

enum Given<A> {
    Integer(i64),
    Float(f64),
    Array(A),
}

/// The mapping `operands`, with each array as an `A`.
pub(crate) struct Operands<A>(Vec<(String, Given<A>)>);

impl<A> Operands<A> {
    /// `array` takes whatever is not a Python number.
    pub(crate) fn new<'py>(
        mapping: Option<Bound<'py, PyMapping>>,
        array: impl Fn(&Bound<'py, PyAny>, &str) -> PyResult<A>,
    ) -> PyResult<Self> {
        let mut all = Vec::new();
        for item in mapping.map(|mapping| mapping.items()).transpose()?.into_iter().flatten() {
            let (name, value): (String, Bound<PyAny>) =
                item.extract().map_err(|_| PyTypeError::new_err("the keys of operands are names, as str"))?;
            let given = if value.is_instance_of::<PyInt>() {
                let too_large = |_| PyValueError::new_err(format!("{name} does not fit in 64 bits"));
                Given::Integer(value.extract().map_err(too_large)?)
            } else if value.is_instance_of::<PyFloat>() {
                Given::Float(value.extract()?)
            } else {
                Given::Array(array(&value, &name)?)
            };
            all.push((name, given));
        }
        Ok(Self(all))
    }

    /// Gives them to a product.
    pub(crate) fn bind<'a>(
        &'a self,
        mut matmul: Matmul<'a>,
        view: impl Fn(&'a A) -> PyResult<TensorView<'a>>,
    ) -> PyResult<Matmul<'a>> {
        for (name, given) in &self.0 {
            matmul = match given {
                Given::Array(array) => matmul.operand(name, view(array)?),
                Given::Integer(number) => matmul.integer(name, *number),
                Given::Float(number) => matmul.scalar(name, *number),
            };
        }
        Ok(matmul)
    }
}

/// Whether an address map places the first result, which then need not fill its array.
pub(crate) fn is_scattered(epilogue: &Expr) -> PyResult<bool> {
    Ok(epilogue.outputs().or_raise()?[0].is_scattered())
}

/// The same, from the text.
#[pyfunction]
pub(crate) fn scatters(epilogue: &str) -> PyResult<bool> {
    is_scattered(&epilogue.parse().or_raise()?)
}

/// The type and shape of each result, for 1 row of `a` and 4 columns of `b`. An array is given by its type.
#[pyfunction]
pub(crate) fn sample_results<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    activation: Option<&str>,
    epilogue: Option<&str>,
    operands: Bound<'py, PyMapping>,
) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
    let sample = |dtype: &Bound<PyAny>, name: &str, shape: &[usize]| {
        TensorView::placeholder(type_of(dtype, name)?, shape).or_raise()
    };
    let operands = Operands::new(Some(operands), |dtype, name| sample(dtype, name, &[]))?;
    let mut matmul = Matmul::new(sample(a, "a", &[1, 1])?, sample(b, "b", &[1, 4])?);
    if let Some(activation) = activation {
        matmul = matmul.activation(activation.parse().or_raise()?);
    }
    if let Some(epilogue) = epilogue {
        matmul = matmul.epilogue(epilogue.parse::<Expr>().or_raise()?);
    }
    let describe = |result: &TensorView| Ok((name_of(result.dtype())?, result.shape().to_vec()));
    operands.bind(matmul, |view| Ok(*view))?.outputs().or_raise()?.iter().map(describe).collect()
}
