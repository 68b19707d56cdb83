//! Another library's array, seen through DLPack.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyType};
use warploom::{DType, Device, TensorView, TensorViewMut};

use crate::OrRaise;
use crate::numpy::Floats;

/// Each type with DLPack's code and NumPy's name. The first row of a type names it.
const TYPES: [(DType, Code, &str); 13] = [
    (DType::BF16, Code::BFLOAT, "bfloat16"),
    (DType::F16, Code::FLOAT, "float16"),
    (DType::F32, Code::FLOAT, "float32"),
    (DType::TF32, Code::FLOAT, "float32"),
    (DType::F64, Code::FLOAT, "float64"),
    (DType::E4M3, Code::FLOAT8_E4M3FN, "float8_e4m3fn"),
    (DType::E5M2, Code::FLOAT8_E5M2, "float8_e5m2"),
    (DType::I8, Code::INT, "int8"),
    (DType::U8, Code::UINT, "uint8"),
    (DType::U8, Code::BOOL, "bool"),
    (DType::I32, Code::INT, "int32"),
    (DType::U32, Code::UINT, "uint32"),
    (DType::I64, Code::INT, "int64"),
];

pub(crate) fn name_of(dtype: DType) -> PyResult<&'static str> {
    let row = TYPES.iter().find(|(known, ..)| *known == dtype);
    row.map(|&(.., name)| name).ok_or_else(|| PyTypeError::new_err(format!("Python has no type for {dtype}")))
}

/// The type that `argument` gives as a name, as a scalar class or as a library's own object. TF32 is no way of
/// storing, so it gives f32.
pub(crate) fn type_of(object: &Bound<PyAny>, argument: &str) -> PyResult<DType> {
    let text = match object.cast::<PyType>() {
        // Python's own numbers have 64 bits, unlike C's of the same names.
        Ok(class) if class.is(object.py().get_type::<PyFloat>()) => return Ok(DType::F64),
        Ok(class) if class.is(object.py().get_type::<PyInt>()) => return Ok(DType::I64),
        Ok(class) => class.name()?,
        Err(_) => object.str()?,
    };
    match text.to_str()?.trim_start_matches("torch.").parse() {
        Ok(DType::TF32) => Ok(DType::F32),
        Ok(dtype) => Ok(dtype),
        Err(error) => Err(PyTypeError::new_err(format!("{argument}: {error}"))),
    }
}

/// The type in which the elements of `argument` are read, given its `dtype`. Unlike [`type_of`], it takes booleans.
pub(crate) fn element_type(dtype: &Bound<PyAny>, argument: &str) -> PyResult<DType> {
    match dtype.str()?.to_str()?.trim_start_matches("torch.") {
        "bool" => Ok(DType::U8),
        _ => type_of(dtype, argument),
    }
}

fn unsupported(DLDataType { code, bits, .. }: DLDataType, argument: &str) -> PyErr {
    let name = match code {
        Code::INT => format!("int{bits}"),
        Code::UINT => format!("uint{bits}"),
        Code::COMPLEX => format!("complex{bits}"),
        Code(code) => format!("{code} in DLPack's numbering, with {bits} bits"),
    };
    PyTypeError::new_err(format!("{argument} has elements of type {name}, which is not supported"))
}

/// The device that holds an array, by Warploom's name for its kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(Option<(&'static str, i32)>);

impl Place {
    fn of(tensor: &TensorRef, argument: &str) -> PyResult<Self> {
        let index = tensor.device().device_id;
        match tensor.device().device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Ok(Self(None)),
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Ok(Self(Some(("cuda", index)))),
            DLDeviceType::ROCM => Ok(Self(Some(("hip", index)))),
            DLDeviceType(kind) => Err(PyValueError::new_err(format!(
                "{argument} is on a device of DLPack's kind {kind}; the kinds supported are CPU, CUDA and ROCm"
            ))),
        }
    }

    pub(crate) fn is_cpu(self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn open(self) -> PyResult<Device> {
        // Printing and parsing a device's name would add to the host's time for every call.
        static OPEN: Mutex<Vec<(Place, Device)>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, device)) = open.iter().find(|(place, _)| *place == self) {
            return Ok(device.clone());
        }
        let device = Device::open(&self.to_string()).or_raise()?;
        open.push((self, device.clone()));
        Ok(device)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some((kind, index)) => write!(f, "{kind}:{index}"),
            None => f.write_str("cpu"),
        }
    }
}

/// The type of an array's elements, and where they lie around the first.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

/// An array's description, which keeps the array alive.
pub(crate) struct Array<'py> {
    pub(crate) place: Place,
    pub(crate) layout: Layout,
    pub(crate) first: *mut c_void,
    pub(crate) is_read_only: bool,
    pub(crate) is_boolean: bool,
    pub(crate) object: Bound<'py, PyAny>,
    _export: Option<ImportedDlpack>,
}

impl<'py> Array<'py> {
    /// Takes the array and its library's current stream through DLPack's C interface, if the library has it.
    /// That runs no Python, and so costs a small fraction of `__dlpack__`, but it carries no read-only flag.
    pub(crate) fn exchanged(object: &Bound<'py, PyAny>, argument: &str) -> PyResult<Option<(Self, usize)>> {
        let Some(api) = ExchangeApi::from_object(object.as_borrowed())? else { return Ok(None) };
        let described = api.with_tensor_view_no_sync(object.as_borrowed(), |tensor, stream| {
            // SAFETY: the library keeps the description valid during this closure.
            let tensor = unsafe { TensorRef::from_raw(tensor) }.map_err(malformed)?;
            Ok(Some((Self::new(object, &tensor, None, argument)?, stream.expose_provenance())))
        });
        described.map_err(|error| {
            // PyTorch follows its message with a C++ backtrace.
            let message = error.value(object.py()).to_string();
            let cause = message.lines().next().unwrap_or_default();
            PyTypeError::new_err(format!("{argument} is no strided array in memory: {cause}"))
        })?
    }

    /// Takes the array through `__dlpack__`, which makes it ready for use on `stream`, unless it is NumPy's floats.
    pub(crate) fn exported(object: &Bound<'py, PyAny>, argument: &str, stream: usize) -> PyResult<Self> {
        static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if let Some(floats) = Floats::of(object) {
            return Ok(Self {
                place: Place(None),
                layout: Layout {
                    dtype: floats.dtype,
                    shape: floats.shape().to_vec(),
                    strides: floats.strides().to_vec(),
                },
                first: floats.data,
                is_read_only: !floats.is_writable,
                is_boolean: false,
                object: object.clone(),
                _export: None,
            });
        }
        let export = EXPORT.import(object.py(), "warploom._frameworks", "export")?;
        let (capsule, dtype): (Bound<PyAny>, Option<Bound<PyAny>>) =
            export.call1((object, argument, stream))?.extract()?;
        let dtype = dtype.map(|dtype| type_of(&dtype, argument)).transpose()?;
        let export = from_dlpack(capsule.as_borrowed(), None, None)?;
        let array = Self::new(object, &export.validate().map_err(malformed)?, dtype, argument)?;
        let is_read_only = export.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
        Ok(Self { is_read_only, _export: Some(export), ..array })
    }

    fn new(
        object: &Bound<'py, PyAny>,
        tensor: &TensorRef,
        dtype: Option<DType>,
        argument: &str,
    ) -> PyResult<Self> {
        let DLDataType { code, bits, lanes } = tensor.dtype();
        let row = TYPES
            .iter()
            .find(|(dtype, known, _)| (*known, 8 * dtype.bytes(), 1) == (code, bits.into(), lanes));
        let dtype =
            dtype.or(row.map(|&(dtype, ..)| dtype)).ok_or_else(|| unsupported(tensor.dtype(), argument))?;
        let strides = tensor.strides_or_compact().map_err(malformed)?;
        // CuPy divides a negative stride in bytes as if it were unsigned, which wrapping back to bytes undoes.
        let bytes = i64::from(dtype.bytes());
        let signed = |&stride: &i64| (stride.wrapping_mul(bytes) / bytes) as isize;
        let shape = tensor.shape().iter().map(|&size| size as usize).collect();
        Ok(Self {
            place: Place::of(tensor, argument)?,
            layout: Layout { dtype, shape, strides: strides.iter().map(signed).collect() },
            first: tensor.data_ptr().cast_mut().wrapping_byte_add(tensor.byte_offset() as usize),
            is_read_only: false,
            is_boolean: code == Code::BOOL,
            object: object.clone(),
            _export: None,
        })
    }

    /// The elements. `device` must be the one that [`place`](Self::place) opens.
    pub(crate) fn view<'a>(&'a self, device: &'a Device) -> PyResult<TensorView<'a>> {
        let Layout { dtype, shape, strides } = &self.layout;
        // SAFETY: DLPack's description is of live memory, and `self` holds the array. After the call its library
        // releases it in the stream's order, or the call has waited. As with the library's own functions, the
        // user does not write to it from another thread meanwhile.
        unsafe { TensorView::from_raw_parts(device, self.first, *dtype, shape, strides) }.or_raise()
    }

    /// As [`view`](Self::view), for an array that is not read-only.
    pub(crate) fn view_mut<'a>(&'a self, device: &'a Device) -> PyResult<TensorViewMut<'a>> {
        let Layout { dtype, shape, strides } = &self.layout;
        // SAFETY: as in `view`. A product refuses an output that overlaps its inputs.
        unsafe { TensorViewMut::from_raw_parts(device, self.first, *dtype, shape, strides) }.or_raise()
    }
}

fn malformed(error: dlpark::tensor::Error) -> PyErr {
    PyBufferError::new_err(error.to_string())
}
