//! The shapes of a product's results, for compilers whose sizes are symbols.
//!
//! The rules are [`Matmul`](warploom::Matmul)'s alone. Each axis of the inputs gets a name and a size that no other
//! name has, and the sizes of the results then tell which axes they came from.

use std::collections::BTreeMap;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};
use warploom::{DType, Expr, Quantization, QuantizedView, TensorView};

use crate::OrRaise;
use crate::array::{element_type, name_of};
use crate::request::{Input, Request, Role, View};

/// An axis's name, and the size that stands for it.
type Axis = (&'static str, usize);

const BATCH: [Axis; 6] =
    [("batch6", 13), ("batch5", 11), ("batch4", 9), ("batch3", 7), ("batch2", 5), ("batch1", 3)];
const M: Axis = ("m", 16);
const GATHERED: Axis = ("gathered", 18);
const K: Axis = ("k", 32);
/// Its size is multiplied by what the epilogue's partners and heads need.
const N: Axis = ("n", 40);
/// An axis that decides nothing.
const ONE: Axis = ("one", 1);

/// A product's axes by name, as `einsum` would write them.
#[pyclass(frozen, get_all)]
pub(crate) struct Signature {
    /// The axes of `a` and `b`, and of `rows` and `offs` if they are given. Those named `batch…` broadcast.
    inputs: BTreeMap<String, Vec<&'static str>>,
    /// Each result's type, and for each of its axes a name and what divides that axis's size.
    results: Vec<(&'static str, Vec<(&'static str, usize)>)>,
    /// Whether each of an epilogue's results has an address map.
    scattered: Vec<bool>,
}

/// The signature of `request`, whose arrays need only a `dtype` and a `shape` of integers or symbols.
#[pyfunction]
pub(crate) fn signature(request: &Bound<PyDict>) -> PyResult<Signature> {
    let (py, request) = (request.py(), &Request::new(request)?);
    let arrays =
        request.inputs.iter().map(|input| Described::new(py, input)).collect::<PyResult<Vec<_>>>()?;
    let is_batched = arrays[1].rank > 1 + usize::from(arrays[1].input.quantized.is_some());
    let least = request.options.epilogue.as_ref().map_or(1, Expr::least_columns);
    let n = (N.0, N.1.saturating_mul(usize::try_from(least).unwrap_or(usize::MAX)));
    let axes: Vec<_> =
        arrays.iter().map(|array| array.axes(request.options.is_linear, is_batched, n)).collect();
    let outputs = |views: PyResult<Vec<View>>| request.matmul(&views?)?.outputs().or_raise();

    let results = outputs(arrays.iter().zip(&axes).map(|(array, axes)| array.stand_in(axes)).collect());
    // The true sizes make a mistake's message. Reading a symbol's value would fix it in the compiled graph.
    if results.is_err() || arrays.iter().all(Described::is_concrete) {
        outputs(arrays.iter().map(Described::placeholder).collect())?;
    }
    let source = |&size: &usize| match BATCH.iter().chain(&[M, GATHERED, n, ONE]).find(|it| it.1 == size) {
        Some(&(name, _)) => (name, 1),
        None => (n.0, n.1 / size),
    };
    let result = |view: &TensorView| Ok((name_of(view.dtype())?, view.shape().iter().map(source).collect()));
    let inputs = request.inputs.iter().zip(&axes);
    let outputs = request.options.epilogue.as_ref().map_or(Ok(Vec::new()), Expr::outputs).or_raise()?;
    Ok(Signature {
        scattered: outputs.iter().map(|output| output.is_scattered()).collect(),
        inputs: inputs
            .filter(|(input, _)| matches!(input.role, Role::A | Role::B | Role::Rows | Role::Offs))
            .map(|(input, axes)| (input.key.to_string(), axes.iter().map(|axis| axis.0).collect()))
            .collect(),
        results: results?.iter().map(result).collect::<PyResult<_>>()?,
    })
}

/// An input of which only the type and the shape are read.
struct Described<'a, 'py> {
    input: &'a Input,
    dtype: DType,
    sizes: Vec<Bound<'py, PyAny>>,
    /// The number of axes; for a quantised weight, of the one that it stands for.
    rank: usize,
}

impl<'a, 'py> Described<'a, 'py> {
    fn new(py: Python<'py>, input: &'a Input) -> PyResult<Self> {
        let object = input.object.bind(py);
        let dtype = element_type(&object.getattr(intern!(py, "dtype"))?, &input.key)?;
        let sizes: Vec<_> = object.getattr(intern!(py, "shape"))?.extract()?;
        let mut described = Self { input, dtype, rank: sizes.len(), sizes };
        if input.quantized.is_some()
            && let View::Quantized(weight) = described.placeholder()?
        {
            described.rank = weight.shape().len();
        }
        Ok(described)
    }

    fn is_concrete(&self) -> bool {
        self.sizes.iter().all(Bound::is_instance_of::<PyInt>)
    }

    /// The input with its true sizes.
    fn placeholder(&self) -> PyResult<View<'static>> {
        let shape = self.sizes.iter().map(PyAnyMethods::extract).collect::<PyResult<Vec<usize>>>()?;
        self.input.view(TensorView::placeholder(self.dtype, shape).or_raise()?)
    }

    /// The name and the stand-in size of each of this input's axes. `is_linear` says that a plain weight is `[N, K]`,
    /// `is_batched` that B has a matrix for each group, and `n` is the axis for N.
    fn axes(&self, is_linear: bool, is_batched: bool, n: Axis) -> Vec<Axis> {
        let role = match self.input.role {
            Role::Term(_, place) => [Role::A, Role::B, Role::Up][place],
            role => role,
        };
        let last = match role {
            Role::A | Role::B | Role::Up if self.rank == 1 => vec![K],
            Role::A => [&BATCH[..], &[M, K]].concat(),
            Role::B | Role::Up if is_linear || self.input.quantized.is_some() => {
                [&BATCH[..], &[n, K]].concat()
            }
            Role::B | Role::Up => [&BATCH[..], &[K, n]].concat(),
            Role::Rows => vec![GATHERED],
            Role::Offs if is_batched => BATCH.to_vec(),
            _ => Vec::new(),
        };
        let all = [vec![ONE; self.rank], last].concat();
        all[all.len() - self.rank..].to_vec()
    }

    /// The input with the sizes that stand for `axes`.
    fn stand_in(&self, axes: &[Axis]) -> PyResult<View<'static>> {
        let shape: Vec<_> = axes.iter().map(|axis| axis.1).collect();
        match self.input.quantized {
            None => TensorView::placeholder(self.dtype, shape).map(View::Plain),
            Some(_) => QuantizedView::placeholder(Quantization::INT8, DType::F32, shape).map(View::Quantized),
        }
        .or_raise()
    }
}
