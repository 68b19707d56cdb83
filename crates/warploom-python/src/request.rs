//! A product as Python asks for it: the dictionary `warploom._request.Request`, which holds only what was given.

use std::cell::RefCell;
use std::str::FromStr;
use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFloat, PyInt, PyMapping, PyString, PyType};
use warploom::{Activation, DType, Expr, Matmul, Plan, QuantizedView, TensorView};

use crate::OrRaise;
use crate::array::type_of;

/// The arrays that a product reads, and what is done with them.
pub(crate) struct Request {
    /// In the order of their roles, so A and B come first.
    pub(crate) inputs: Vec<Input>,
    /// The array for the result, or a tuple of one for each result.
    pub(crate) out: Option<Py<PyAny>>,
    /// Whether `out` is uninitialised, so that what the product does not write must be cleared.
    out_is_new: bool,
    pub(crate) options: Options,
}

/// An array that a product reads.
pub(crate) struct Input {
    pub(crate) role: Role,
    /// Its key in the request, or in the request's `operands`.
    pub(crate) key: PyBackedStr,
    /// The array, or a quantised weight's data.
    pub(crate) object: Py<PyAny>,
    pub(crate) quantized: Option<Arc<Described>>,
}

/// A quantised weight's description, and a placeholder for the weight that it stands for.
pub(crate) struct Described {
    description: String,
    placeholder: QuantizedView<'static>,
}

impl PartialEq for Described {
    fn eq(&self, other: &Self) -> bool {
        self.description == other.description
    }
}

/// What an array is to the product.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    A,
    B,
    Up,
    Bias,
    Add,
    Rows,
    Offs,
    ScaleA,
    ScaleB,
    /// An array that the epilogue names.
    Named,
    /// In a further term of a sum: its a, its b or its up.
    Term(usize, usize),
}

/// All of a request that is no array. It serves any arrays of the same roles.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Options {
    /// Whether plain weights are `[N, K]`.
    pub(crate) is_linear: bool,
    pub(crate) epilogue: Option<Expr>,
    numbers: Vec<(String, Number)>,
    activation: Option<Activation>,
    alpha: Option<Number>,
    beta: Option<Number>,
    out_dtype: Option<DType>,
    activations: Option<DType>,
    plan: Option<Plan>,
    interleaved: bool,
    tf32: bool,
    batch_invariant: bool,
    constant_weight: bool,
    fixed_size: bool,
}

#[derive(Clone, Copy)]
enum Number {
    Integer(i64),
    Float(f64),
}

/// Floats are compared by their bits, since the sign of a zero reaches the result.
impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Integer(x), Self::Integer(y)) => x == y,
            (Self::Float(x), Self::Float(y)) => x.to_bits() == y.to_bits(),
            _ => false,
        }
    }
}

/// An [`Input`]'s elements, or a placeholder for them.
#[derive(Clone, Copy)]
pub(crate) enum View<'a> {
    Plain(TensorView<'a>),
    Quantized(QuantizedView<'a>),
}

impl Request {
    /// Reads and parses every entry of `dictionary`.
    pub(crate) fn new(dictionary: &Bound<PyDict>) -> PyResult<Self> {
        let mut request =
            Self { inputs: Vec::new(), out: None, out_is_new: false, options: Options::default() };
        for (key, value) in dictionary {
            request.set(key.extract()?, value)?;
        }
        request.inputs.sort_by_key(|input| input.role);
        match request.inputs[..] {
            [Input { role: Role::A, .. }, Input { role: Role::B, .. }, ..] => Ok(request),
            _ => Err(PyTypeError::new_err("a request needs both a and b")),
        }
    }

    fn set(&mut self, key: PyBackedStr, value: Bound<PyAny>) -> PyResult<()> {
        let (options, field) = (&mut self.options, Field { name: &key, value: &value });
        let mut role = None;
        match &*key {
            "a" => role = Some(Role::A),
            "b" => role = Some(Role::B),
            "is_linear" => options.is_linear = field.extract()?,
            "interleaved" => options.interleaved = field.extract()?,
            "tf32" => options.tf32 = field.extract()?,
            "batch_invariant" => options.batch_invariant = field.extract()?,
            "constant_weight" => options.constant_weight = field.extract()?,
            "fixed_size" => options.fixed_size = field.extract()?,
            "out_is_new" => self.out_is_new = field.extract()?,
            "alpha" => options.alpha = Some(field.coefficient()?),
            "beta" => options.beta = Some(field.coefficient()?),
            // The rest are optional.
            _ if value.is_none() => {}
            "up" => role = Some(Role::Up),
            "bias" => role = Some(Role::Bias),
            "add" => role = Some(Role::Add),
            "rows" => role = Some(Role::Rows),
            "offs" => role = Some(Role::Offs),
            "scale_a" => role = Some(Role::ScaleA),
            "scale_b" => role = Some(Role::ScaleB),
            "activation" => options.activation = Some(field.parse()?),
            "epilogue" => options.epilogue = Some(field.parse()?),
            "plan" => options.plan = Some(field.parse()?),
            "out_dtype" => options.out_dtype = Some(type_of(&value, &key)?),
            "activations" if value.eq("fp8")? => options.activations = Some(DType::E4M3),
            "activations" => options.activations = Some(type_of(&value, &key)?),
            "out" => self.out = Some(value.clone().unbind()),
            "operands" => self.set_operands(&field.extract()?)?,
            "terms" => self.set_terms(field.extract()?)?,
            other => return Err(PyTypeError::new_err(format!("a request has no {other}"))),
        }
        if let Some(role) = role {
            self.inputs.push(Input::new(role, key, value)?);
        }
        Ok(())
    }

    fn set_operands(&mut self, operands: &Bound<PyMapping>) -> PyResult<()> {
        for item in operands.items()? {
            let (name, value): (PyBackedStr, Bound<PyAny>) =
                item.extract().map_err(|_| PyTypeError::new_err("the keys of operands are names, as str"))?;
            if value.is_instance_of::<PyInt>() {
                let too_large = |_| PyValueError::new_err(format!("{name} does not fit in 64 bits"));
                let integer = value.extract().map_err(too_large)?;
                self.options.numbers.push((name.to_string(), Number::Integer(integer)));
            } else if value.is_instance_of::<PyFloat>() {
                self.options.numbers.push((name.to_string(), Number::Float(value.extract()?)));
            } else {
                self.inputs.push(Input::new(Role::Named, name, value)?);
            }
        }
        Ok(())
    }

    fn set_terms(&mut self, terms: Vec<Vec<Bound<PyAny>>>) -> PyResult<()> {
        for (index, factors) in terms.into_iter().enumerate() {
            if !(2..=3).contains(&factors.len()) {
                return Err(PyTypeError::new_err("a term is (a, b) or (a, b, up)"));
            }
            for (place, (name, factor)) in ["a", "b", "up"].into_iter().zip(factors).enumerate() {
                let key = PyString::new(factor.py(), &format!("{name}[{}]", index + 1)).try_into()?;
                self.inputs.push(Input::new(Role::Term(index, place), key, factor)?);
            }
        }
        Ok(())
    }

    /// Whether the outputs hold nothing that must be kept.
    pub(crate) fn has_new_outputs(&self) -> bool {
        self.out.is_none() || self.out_is_new
    }

    /// What the user calls `input`, for errors.
    pub(crate) fn name<'a>(&self, input: &'a Input) -> &'a str {
        match input.role {
            Role::A if self.options.is_linear => "x",
            Role::B if self.options.is_linear => "weight",
            _ => &input.key,
        }
    }

    /// The product of `views`, which has one for each of the [`inputs`](Self::inputs).
    pub(crate) fn matmul<'a>(&self, views: &[View<'a>]) -> PyResult<Matmul<'a>> {
        let weight = |view: TensorView<'a>| if self.options.is_linear { view.t() } else { view };
        let mut matmul = match *views {
            [View::Plain(a), View::Plain(b), ..] => Matmul::new(a, weight(b)),
            [View::Plain(a), View::Quantized(b), ..] => Matmul::quantized(a, b),
            _ => unreachable!("a request has A and B, and only weights are quantised"),
        };
        let (mut scale_a, mut others) = (None, self.inputs.iter().zip(views).skip(2).peekable());
        while let Some((input, &view)) = others.next() {
            matmul = match (input.role, view) {
                (_, View::Quantized(up)) => matmul.up_quantized(up),
                (Role::Up, View::Plain(up)) => matmul.up(weight(up)),
                (Role::Bias, View::Plain(bias)) => matmul.bias(bias),
                (Role::Add, View::Plain(addend)) => matmul.add(addend),
                (Role::Rows, View::Plain(rows)) => matmul.gather_rows(rows),
                (Role::Offs, View::Plain(ends)) if matches!(views[1], View::Plain(b) if b.shape().len() == 2) => {
                    matmul.groups_along_k(ends)
                }
                (Role::Offs, View::Plain(ends)) => matmul.groups(ends),
                (Role::Named, View::Plain(operand)) => matmul.operand(&input.key, operand),
                (Role::ScaleA, View::Plain(scale)) => {
                    scale_a = Some(scale);
                    matmul
                }
                (Role::ScaleB, View::Plain(scale)) => {
                    matmul.scales(scale_a.take().ok_or_else(lone_scale)?, scale)
                }
                (Role::Term(index, _), View::Plain(a)) => {
                    let mut factor =
                        |place| match others.next_if(|it| it.0.role == Role::Term(index, place))? {
                            (_, &View::Plain(factor)) => Some(weight(factor)),
                            _ => None,
                        };
                    match (factor(1).expect("a term has a plain b"), factor(2)) {
                        (gate, Some(up)) => matmul.plus_gated(a, gate, up),
                        (b, None) => matmul.plus(a, b),
                    }
                }
                (Role::A | Role::B, _) => unreachable!("a dictionary has each key once"),
            };
        }
        scale_a.map_or_else(|| self.options.apply(matmul), |_| Err(lone_scale()))
    }
}

/// The weight that has this `description`. Parsing one takes longer than a small product.
fn described(description: &str) -> PyResult<Arc<Described>> {
    const KEPT: usize = 64;
    thread_local! {
        static KNOWN: RefCell<Vec<Arc<Described>>> = const { RefCell::new(Vec::new()) };
    }
    KNOWN.with_borrow_mut(|known| {
        if let Some(weight) = known.iter().find(|weight| weight.description == description) {
            return Ok(Arc::clone(weight));
        }
        let placeholder = QuantizedView::described(description).or_raise()?;
        known.truncate(KEPT - 1);
        known.insert(0, Arc::new(Described { description: description.into(), placeholder }));
        Ok(Arc::clone(&known[0]))
    })
}

fn lone_scale() -> PyErr {
    PyTypeError::new_err("a scaled product needs both scale_a and scale_b")
}

impl Input {
    fn new(role: Role, key: PyBackedStr, object: Bound<PyAny>) -> PyResult<Self> {
        static QUANTIZED: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        let quantized = QUANTIZED.import(py, "warploom._quantized", "QuantizedWeight")?;
        if !matches!(role, Role::B | Role::Up | Role::Term(..))
            || !object.get_type().is_subclass(quantized)?
        {
            return Ok(Self { role, key, object: object.unbind(), quantized: None });
        } else if matches!(role, Role::Term(..)) {
            return Err(PyTypeError::new_err(format!(
                "{key} is quantised, but in a sum only the first weight may be"
            )));
        }
        let description: PyBackedStr = object.getattr(intern!(py, "description"))?.extract()?;
        let quantized = Some(described(&description)?);
        Ok(Self { role, key, object: object.getattr(intern!(py, "data"))?.unbind(), quantized })
    }

    /// The input whose [`object`](Self::object) has these `elements`.
    pub(crate) fn view<'a>(&self, elements: TensorView<'a>) -> PyResult<View<'a>> {
        match &self.quantized {
            None => Ok(View::Plain(elements)),
            Some(weight) => weight.placeholder.with_data(elements).map(View::Quantized).or_raise(),
        }
    }
}

impl Options {
    fn apply<'a>(&self, mut matmul: Matmul<'a>) -> PyResult<Matmul<'a>> {
        if let Some(epilogue) = &self.epilogue {
            matmul = matmul.epilogue(epilogue.clone());
        }
        for (name, number) in &self.numbers {
            matmul = match *number {
                Number::Integer(number) => matmul.integer(name, number),
                Number::Float(number) => matmul.scalar(name, number),
            };
        }
        if let Some(activation) = self.activation {
            matmul = matmul.activation(activation);
        }
        if let Some(plan) = &self.plan {
            matmul = matmul.plan(plan.clone());
        }
        if let Some(dtype) = self.out_dtype {
            matmul = matmul.out_dtype(dtype);
        }
        if let Some(dtype) = self.activations {
            matmul = matmul.activations(dtype);
        }
        matmul = match self.alpha {
            Some(Number::Integer(alpha)) => matmul.integer_alpha(alpha),
            Some(Number::Float(alpha)) => matmul.alpha(alpha),
            None => matmul,
        };
        matmul = match self.beta {
            Some(Number::Integer(beta)) => matmul.integer_beta(beta),
            Some(Number::Float(beta)) => matmul.beta(beta),
            None => matmul,
        };
        Ok(matmul
            .interleaved(self.interleaved)
            .tf32(self.tf32)
            .batch_invariant(self.batch_invariant)
            .fixed_size(self.fixed_size)
            .constant_weight(self.constant_weight))
    }
}

/// An entry of the request, with its name for errors.
struct Field<'a, 'py> {
    name: &'a str,
    value: &'a Bound<'py, PyAny>,
}

impl<'py> Field<'_, 'py> {
    fn extract<T: FromPyObjectOwned<'py>>(&self) -> PyResult<T> {
        let Self { name, value } = self;
        let named = |error: PyErr| PyTypeError::new_err(format!("{name}: {}", error.value(value.py())));
        value.extract::<T>().map_err(|error| named(error.into()))
    }

    fn parse<T: FromStr<Err = warploom::Error>>(&self) -> PyResult<T> {
        self.extract::<PyBackedStr>()?.parse().or_raise()
    }

    /// `alpha` or `beta`. An integer stays one, since an f64 would round it past 2^53.
    fn coefficient(&self) -> PyResult<Number> {
        let (Self { name, value }, py) = (self, self.value.py());
        if value.is_instance_of::<PyFloat>() {
            return self.extract().map(Number::Float);
        }
        // An array would convert too, but only by waiting for its device, and without its gradient.
        if !value.is_instance_of::<PyInt>() && value.hasattr(intern!(py, "__dlpack__"))? {
            let refusal = format!("{name} must be a number; an array can be an operand of an epilogue");
            return Err(PyTypeError::new_err(refusal));
        }
        value.extract().map(Number::Integer).or_else(|_| self.extract().map(Number::Float))
    }
}
