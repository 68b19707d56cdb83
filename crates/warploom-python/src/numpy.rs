//! NumPy's arrays of floats without DLPack, whose Python takes longer than a small product, and a short way for those.

use std::ffi::{c_char, c_int, c_void};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use warploom::{DType, Device, Matmul, TensorView, TensorViewMut};

use crate::product::detached;

/// An array with more axes goes through DLPack.
const MOST_AXES: usize = 4;
/// If no array has more elements, the product is over too soon to release the interpreter's lock or to heed a signal.
const MOST_ELEMENTS: usize = 1024;

/// What `__array_struct__` points to.
#[repr(C)]
struct Interface {
    two: c_int,
    rank: c_int,
    kind: c_char,
    element_bytes: c_int,
    flags: c_int,
    shape: *const usize,
    strides: *const isize,
    data: *mut c_void,
}

/// An array of f32 or f64 that is not empty, and that the caller keeps alive.
pub(crate) struct Floats {
    pub(crate) data: *mut c_void,
    pub(crate) dtype: DType,
    pub(crate) is_writable: bool,
    rank: usize,
    shape: [usize; MOST_AXES],
    strides: [isize; MOST_AXES],
}

impl Floats {
    /// Describes `object`, if it is such an array of NumPy's own class.
    pub(crate) fn of(object: &Bound<PyAny>) -> Option<Self> {
        const NATIVE_ORDER: c_int = 0x200;
        const WRITABLE: c_int = 0x400;
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        // NumPy is not imported for another library's array.
        let is_loaded = NDARRAY.get(py).is_some() || object.get_type().name().ok()? == "ndarray";
        if !is_loaded || !object.is_exact_instance(NDARRAY.import(py, "numpy", "ndarray").ok()?) {
            return None;
        }
        let capsule = object.getattr(intern!(py, "__array_struct__")).ok()?;
        // SAFETY: NumPy's class gives a capsule with no name, which owns this structure.
        let array = unsafe {
            pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast::<Interface>().as_ref()
        }?;
        let dtype =
            match (array.kind as u8, array.element_bytes, array.rank as usize, array.flags & NATIVE_ORDER) {
                (b'f', 4, 1..=MOST_AXES, NATIVE_ORDER) => DType::F32,
                (b'f', 8, 1..=MOST_AXES, NATIVE_ORDER) => DType::F64,
                _ => return None,
            };
        let (rank, bytes, mut shape, mut strides) =
            (array.rank as usize, dtype.bytes() as isize, [1; MOST_AXES], [0; MOST_AXES]);
        for axis in 0..rank {
            // SAFETY: both lists have `rank` entries.
            let (size, stride) = unsafe { (*array.shape.add(axis), *array.strides.add(axis)) };
            (shape[axis], strides[axis]) =
                (stride % bytes == 0 && size > 0).then_some((size, stride / bytes))?;
        }
        let is_writable = array.flags & WRITABLE != 0;
        Some(Self { data: array.data, dtype, is_writable, rank, shape, strides })
    }

    /// As [`of`](Self::of), for a vector or a matrix that may take the short way.
    fn matrix(object: &Bound<PyAny>) -> Option<Self> {
        Self::of(object).filter(|it| it.rank <= 2)
    }

    fn is_small(&self) -> bool {
        self.shape[0].saturating_mul(self.shape[1]) <= MOST_ELEMENTS
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// In elements.
    pub(crate) fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    fn view<'a>(&'a self, cpu: &'a Device) -> Option<TensorView<'a>> {
        // SAFETY: NumPy's description is of live memory, which the caller keeps. As with NumPy's own functions, the user
        // does not write to it from another thread meanwhile.
        unsafe { TensorView::from_raw_parts(cpu, self.data, self.dtype, self.shape(), self.strides()) }.ok()
    }

    fn view_mut<'a>(&'a self, cpu: &'a Device) -> Option<TensorViewMut<'a>> {
        let data = self.is_writable.then_some(self.data)?;
        // SAFETY: as in `view`. A product refuses an output that overlaps its inputs.
        unsafe { TensorViewMut::from_raw_parts(cpu, data, self.dtype, self.shape(), self.strides()) }.ok()
    }
}

/// `matmul(a, b, **keywords)`, if the arrays are vectors or matrices of one floating type, and `out` is the only keyword.
/// Otherwise, and for any mistake, it gives `None`, and leaves the call to the general way.
#[pyfunction]
pub(crate) fn plain_product<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let cpu = Device::cpu();
    let Some((out, arrays @ [left, right, target])) = &arrays_of(a, b, keywords) else { return Ok(None) };
    let (Some(left), Some(right), Some(target)) = (left.view(&cpu), right.view(&cpu), target.view_mut(&cpu))
    else {
        return Ok(None);
    };
    let run = || Matmul::new(left, right).run_into(target);
    let outcome = if arrays.iter().all(Floats::is_small) { run() } else { detached(a.py(), run)? };
    Ok(outcome.ok().map(|()| out.clone()))
}

/// The output of a [`plain_product`], and the descriptions of `a`, `b` and that.
fn arrays_of<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    keywords: &Bound<'py, PyDict>,
) -> Option<(Bound<'py, PyAny>, [Floats; 3])> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = a.py();
    let given = match keywords.len() {
        0 => None,
        1 => Some(keywords.get_item(intern!(py, "out")).ok()??),
        _ => return None,
    };
    let (left, right) = (Floats::matrix(a)?, Floats::matrix(b)?);
    let out = match given {
        Some(out) => out,
        None if left.dtype == right.dtype => {
            let sizes = [left.shape[0], right.shape[1]];
            let shape = PyTuple::new(py, &sizes[2 - left.rank..right.rank]).ok()?;
            let dtype = a.getattr(intern!(py, "dtype")).ok()?;
            EMPTY.import(py, "numpy", "empty").ok()?.call1((shape, dtype)).ok()?
        }
        None => return None,
    };
    let target = Floats::matrix(&out)?;
    Some((out, [left, right, target]))
}
