//! A call's arguments, which Python gathers in a `warploom._request.Request`, as a product.

use std::str::FromStr;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyTuple, PyType};
use warploom::{Device, Expr, Matmul, QuantizedView, TensorView};

use crate::OrRaise;
use crate::array::{Array, type_of};
use crate::epilogue::{Operands, is_scattered};
use crate::framework::Caller;

macro_rules! request {
    ($($name:ident),+) => {
        /// The fields are in Python's order. Finding them by name would cost a warm call a microsecond.
        pub(crate) struct Request<'py> {
            $(pub(crate) $name: Field<'py>),+
        }

        impl<'py> Request<'py> {
            pub(crate) fn new(tuple: &Bound<'py, PyTuple>) -> PyResult<Self> {
                let mut objects = tuple.iter();
                let mut next = |name| match objects.next() {
                    Some(object) => Ok(Field { name, object }),
                    None => Err(PyTypeError::new_err(format!("the request has no {name}"))),
                };
                Ok(Self { $($name: next(stringify!($name))?),+ })
            }
        }
    };
}

request! {
    is_linear, a, b, scale_a, scale_b, offs, bias, add, up, rows, interleaved,
    activation, alpha, beta, epilogue, operands, out, out_dtype, tf32, batch_invariant, plan, constant_weight
}

/// An argument, with its name for errors.
pub(crate) struct Field<'py> {
    name: &'static str,
    pub(crate) object: Bound<'py, PyAny>,
}

impl<'py> Field<'py> {
    pub(crate) fn value<T: FromPyObjectOwned<'py>>(&self) -> PyResult<T> {
        let Self { name, object } = self;
        let named = |error: PyErr| PyTypeError::new_err(format!("{name}: {}", error.value(object.py())));
        object.extract::<T>().map_err(|error| named(error.into()))
    }

    /// An array would convert too, but only by waiting for its device, and without its gradient.
    fn number(&self) -> PyResult<f64> {
        let Self { name, object } = self;
        if !object.is_instance_of::<PyFloat>() && object.hasattr(intern!(object.py(), "__dlpack__"))? {
            let refusal = format!("{name} must be a number; an array can be an operand of an epilogue");
            return Err(PyTypeError::new_err(refusal));
        }
        self.value()
    }

    /// What the text spells, unless it is `None`.
    fn parsed<T: FromStr<Err = warploom::Error>>(&self) -> PyResult<Option<T>> {
        self.value::<Option<PyBackedStr>>()?.map(|text| text.parse()).transpose().or_raise()
    }

    /// What `take` makes of the argument and its name, unless it is `None`.
    pub(crate) fn given<T>(
        &self,
        take: impl FnOnce(&Bound<'py, PyAny>, &str) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        (!self.object.is_none()).then(|| take(&self.object, self.name)).transpose()
    }
}

/// B or up: an array, or a quantised weight's data with its description.
struct Weight<'py>(Array<'py>, Option<PyBackedStr>);

impl<'py> Weight<'py> {
    fn new(caller: &Caller, object: &Bound<'py, PyAny>, name: &str) -> PyResult<Self> {
        static QUANTIZED: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        if !object.get_type().is_subclass(QUANTIZED.import(
            py,
            "warploom._quantized",
            "QuantizedWeight",
        )?)? {
            return Ok(Self(caller.argument(object, name)?, None));
        }
        let data = caller.argument(&object.getattr(intern!(py, "data"))?, name)?;
        Ok(Self(data, Some(object.getattr(intern!(py, "description"))?.extract()?)))
    }
}

/// Every array that a product reads, except A.
pub(crate) struct Inputs<'py> {
    b: Weight<'py>,
    up: Option<Weight<'py>>,
    bias: Option<Array<'py>>,
    add: Option<Array<'py>>,
    rows: Option<Array<'py>>,
    offs: Option<Array<'py>>,
    scales: Option<(Array<'py>, Array<'py>)>,
    operands: Operands<Array<'py>>,
    epilogue: Option<Expr>,
    /// Whether plain weights are `[N, K]`.
    is_linear: bool,
}

impl<'py> Inputs<'py> {
    pub(crate) fn new(caller: &Caller, request: &Request<'py>, is_linear: bool) -> PyResult<Self> {
        let array = |object: &Bound<'py, PyAny>, name: &str| caller.argument(object, name);
        Ok(Self {
            b: Weight::new(caller, &request.b.object, if is_linear { "weight" } else { "b" })?,
            up: request.up.given(|object, name| Weight::new(caller, object, name))?,
            bias: request.bias.given(array)?,
            add: request.add.given(array)?,
            rows: request.rows.given(array)?,
            offs: request.offs.given(array)?,
            scales: request.scale_a.given(|scale_a, name| {
                Ok((array(scale_a, name)?, array(&request.scale_b.object, "scale_b")?))
            })?,
            operands: Operands::new(request.operands.value()?, array)?,
            epilogue: request.epilogue.parsed()?,
            is_linear,
        })
    }

    /// Whether a new result should start as zeros, since the product need not write all of it.
    pub(crate) fn leaves_gaps(&self, device: &Device) -> PyResult<bool> {
        // On a GPU, clearing the rows that are in no group would take a second launch.
        Ok((self.offs.is_some() && device.is_cpu())
            || self.epilogue.as_ref().map_or(Ok(false), is_scattered)?)
    }

    /// The product of `a` and these, with the request's options.
    pub(crate) fn matmul<'a>(
        &'a self,
        a: TensorView<'a>,
        request: &Request,
        device: &'a Device,
    ) -> PyResult<Matmul<'a>> {
        let view = |array: &'a Array| array.view(device);
        let plain = |array| view(array).map(|weight| if self.is_linear { weight.t() } else { weight });
        let quantized = |data, description| QuantizedView::from_data(description, view(data)?).or_raise();
        let mut matmul = match &self.b {
            Weight(b, None) => Matmul::new(a, plain(b)?),
            Weight(data, Some(description)) => Matmul::quantized(a, quantized(data, description)?),
        };
        match &self.up {
            Some(Weight(up, None)) => matmul = matmul.up(plain(up)?),
            Some(Weight(data, Some(description))) => {
                matmul = matmul.up_quantized(quantized(data, description)?)
            }
            None => {}
        }
        if let Some(bias) = &self.bias {
            matmul = matmul.bias(view(bias)?);
        }
        if let Some(addend) = &self.add {
            matmul = matmul.add(view(addend)?);
        }
        if let Some(rows) = &self.rows {
            matmul = matmul.gather_rows(view(rows)?);
        }
        if let Some(ends) = &self.offs {
            matmul = matmul.groups(view(ends)?);
        }
        if let Some((of_a, of_b)) = &self.scales {
            matmul = matmul.scales(view(of_a)?, view(of_b)?);
        }
        if let Some(epilogue) = &self.epilogue {
            matmul = matmul.epilogue(epilogue.clone());
        }
        with_options(self.operands.bind(matmul, view)?, request)
    }
}

/// Sets all that is no array.
fn with_options<'a>(mut matmul: Matmul<'a>, request: &Request) -> PyResult<Matmul<'a>> {
    if let Some(activation) = request.activation.parsed()? {
        matmul = matmul.activation(activation);
    }
    if let Some(plan) = request.plan.parsed()? {
        matmul = matmul.plan(plan);
    }
    if let Some(dtype) = request.out_dtype.given(type_of)? {
        matmul = matmul.out_dtype(dtype);
    }
    Ok(matmul
        .alpha(request.alpha.number()?)
        .beta(request.beta.number()?)
        .interleaved(request.interleaved.value()?)
        .tf32(request.tf32.value()?)
        .batch_invariant(request.batch_invariant.value()?)
        .constant_weight(request.constant_weight.value()?))
}
