//! A user's own epilogue, and the arrays and numbers that go with it.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyMapping};
use warploom::{Device, Expr, Matmul, QuantizedView, TensorView};

use crate::OrRaise;
use crate::array::{Array, name_of, parse_type};

/// The keywords `up`, `rows` and `interleaved`, the scales and the offsets travel among the operands, under names that no expression can spell.
const UP: &str = ":up";
const ROWS: &str = ":rows";
const INTERLEAVED: &str = ":interleaved";
const SCALE_A: &str = ":scale_a";
const SCALE_B: &str = ":scale_b";
pub(crate) const OFFSETS: &str = ":offs";
/// Asks for the kernels to be compiled, and not run.
pub(crate) const WARMUP: &str = ":warmup";
/// A name that starts with one of these says that B or up is a quantised weight's data, and goes on to describe it.
const DESCRIPTIONS: [&str; 2] = [":b is ", ":up is "];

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
        mapping: Option<&Bound<'py, PyMapping>>,
        array: impl Fn(&Bound<'py, PyAny>, &str) -> PyResult<A>,
    ) -> PyResult<Self> {
        let mut all = Vec::new();
        for item in mapping.map(|mapping| mapping.items()).transpose()?.into_iter().flatten() {
            let (name, value): (String, Bound<PyAny>) =
                item.extract().map_err(|_| PyTypeError::new_err("the keys of operands are names, as str"))?;
            let given = if value.is_instance_of::<PyInt>() {
                Given::Integer(value.extract()?)
            } else if value.is_instance_of::<PyFloat>() {
                Given::Float(value.extract()?)
            } else {
                Given::Array(array(&value, name.trim_start_matches(':'))?)
            };
            all.push((name, given));
        }
        Ok(Self(all))
    }

    /// The description of B, and that of up, if they are quantised.
    pub(crate) fn descriptions(&self) -> [Option<&str>; 2] {
        DESCRIPTIONS.map(|start| self.0.iter().find_map(|(name, _)| name.strip_prefix(start)))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(given, _)| given == name)
    }

    fn bind_with<'a>(
        &'a self,
        mut matmul: Matmul<'a>,
        is_linear: bool,
        view: impl Fn(&'a A) -> PyResult<TensorView<'a>>,
    ) -> PyResult<Matmul<'a>> {
        let mut scale_a = None;
        for (name, given) in &self.0 {
            matmul = match (name.as_str(), given) {
                (INTERLEAVED, _) => matmul.interleaved(true),
                _ if name == WARMUP || DESCRIPTIONS.iter().any(|start| name.starts_with(start)) => matmul,
                (UP, Given::Array(up)) if let [_, Some(description)] = self.descriptions() => {
                    matmul.up_quantized(QuantizedView::from_data(description, view(up)?).or_raise()?)
                }
                (UP, Given::Array(up)) if is_linear => matmul.up(view(up)?.t()),
                (UP, Given::Array(up)) => matmul.up(view(up)?),
                (ROWS, Given::Array(rows)) => matmul.gather_rows(view(rows)?),
                (OFFSETS, Given::Array(ends)) => matmul.groups(view(ends)?),
                (SCALE_A, Given::Array(scale)) => {
                    scale_a = Some(view(scale)?);
                    matmul
                }
                (SCALE_B, Given::Array(scale)) if let Some(scale_a) = scale_a => {
                    matmul.scales(scale_a, view(scale)?)
                }
                (UP | ROWS | OFFSETS | SCALE_A | SCALE_B, _) => {
                    return Err(PyTypeError::new_err(format!("{} is a number, not an array", &name[1..])));
                }
                (_, Given::Array(array)) => matmul.operand(name, view(array)?),
                (_, Given::Integer(number)) => matmul.integer(name, *number),
                (_, Given::Float(number)) => matmul.scalar(name, *number),
            };
        }
        Ok(matmul)
    }
}

impl Operands<Array<'_>> {
    /// Gives them to a product. `is_linear` transposes a second weight.
    pub(crate) fn bind<'a>(
        &'a self,
        matmul: Matmul<'a>,
        is_linear: bool,
        device: &'a Device,
    ) -> PyResult<Matmul<'a>> {
        self.bind_with(matmul, is_linear, |array| array.view(device))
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

/// The type and shape of each result, for 1 row of `a` and 4 columns of `b`. An array is given by its type's name.
#[pyfunction]
pub(crate) fn sample_results(
    a: &str,
    b: &str,
    epilogue: &str,
    operands: &Bound<PyMapping>,
) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
    let sample = |dtype: &str, name: &str, shape: &[usize]| {
        TensorView::placeholder(parse_type(dtype, name)?, shape).or_raise()
    };
    let operands = Operands::new(Some(operands), |dtype, name| sample(dtype.extract()?, name, &[]))?;
    let matmul = Matmul::new(sample(a, "a", &[1, 1])?, sample(b, "b", &[1, 4])?);
    let matmul =
        operands.bind_with(matmul.epilogue(epilogue.parse::<Expr>().or_raise()?), false, |view| Ok(*view))?;
    let describe = |result: &TensorView| Ok((name_of(result.dtype())?, result.shape().to_vec()));
    matmul.outputs().or_raise()?.iter().map(describe).collect()
}
