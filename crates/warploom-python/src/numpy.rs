//! The short way for a plain product of small NumPy arrays, whose time is nearly all that of the call.

use std::ffi::{c_char, c_int, c_void};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use warploom::{DType, Device, Matmul, TensorView, TensorViewMut};

/// No array has more elements, so the product is over too soon to release the interpreter's lock or to heed a signal.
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

/// A small vector or matrix of floats, which the caller keeps alive.
struct Small {
    data: *mut c_void,
    dtype: DType,
    rank: usize,
    shape: [usize; 2],
    strides: [isize; 2],
    is_writable: bool,
}

impl Small {
    /// Describes `object`, if it is such an array of NumPy's own class.
    fn of(object: &Bound<PyAny>) -> Option<Self> {
        const NATIVE_ORDER: c_int = 0x200;
        const WRITABLE: c_int = 0x400;
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        if !object.is_exact_instance(NDARRAY.import(py, "numpy", "ndarray").ok()?) {
            return None;
        }
        let capsule = object.getattr(intern!(py, "__array_struct__")).ok()?;
        // SAFETY: NumPy's class gives a capsule with no name, which owns this structure.
        let array = unsafe {
            pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast::<Interface>().as_ref()
        }?;
        let dtype = match (array.kind as u8, array.element_bytes, array.rank, array.flags & NATIVE_ORDER) {
            (b'f', 4, 1..=2, NATIVE_ORDER) => DType::F32,
            (b'f', 8, 1..=2, NATIVE_ORDER) => DType::F64,
            _ => return None,
        };
        let (rank, bytes, mut shape, mut strides) =
            (array.rank as usize, dtype.bytes() as isize, [1; 2], [0; 2]);
        for axis in 0..rank {
            // SAFETY: both lists have `rank` entries.
            let (size, stride) = unsafe { (*array.shape.add(axis), *array.strides.add(axis)) };
            (shape[axis], strides[axis]) =
                (stride % bytes == 0 && size > 0).then_some((size, stride / bytes))?;
        }
        let is_writable = array.flags & WRITABLE != 0;
        (shape[0] * shape[1] <= MOST_ELEMENTS).then_some(Self {
            data: array.data,
            dtype,
            rank,
            shape,
            strides,
            is_writable,
        })
    }

    fn view<'a>(&'a self, cpu: &'a Device) -> Option<TensorView<'a>> {
        let Self { data, dtype, rank, ref shape, ref strides, .. } = *self;
        // SAFETY: NumPy's description is of live memory, and the interpreter's lock is held throughout.
        unsafe { TensorView::from_raw_parts(cpu, data, dtype, &shape[..rank], &strides[..rank]) }.ok()
    }

    fn view_mut<'a>(&'a self, cpu: &'a Device) -> Option<TensorViewMut<'a>> {
        let Self { data, dtype, rank, ref shape, ref strides, .. } = *self.is_writable.then_some(self)?;
        // SAFETY: as in `view`. A product refuses an output that overlaps its inputs.
        unsafe { TensorViewMut::from_raw_parts(cpu, data, dtype, &shape[..rank], &strides[..rank]) }.ok()
    }
}

/// `matmul(a, b, **keywords)`, if the arrays are small and of one floating type, and `out` is the only keyword. Otherwise, and
/// for any mistake, it gives `None` with nothing written, and leaves the call to the general way.
#[pyfunction]
pub(crate) fn small_product<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    keywords: &Bound<'py, PyDict>,
) -> Option<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, cpu) = (a.py(), Device::cpu());
    let given = match keywords.len() {
        0 => None,
        1 => Some(keywords.get_item(intern!(py, "out")).ok()??),
        _ => return None,
    };
    let (left, right) = (Small::of(a)?, Small::of(b)?);
    let out = match given {
        Some(out) => out,
        None if left.dtype == right.dtype => {
            let sizes = [left.shape[0], right.shape[1]];
            let shape = PyTuple::new(py, &sizes[2 - left.rank..right.rank]).ok()?;
            EMPTY
                .import(py, "numpy", "empty")
                .ok()?
                .call1((shape, a.getattr(intern!(py, "dtype")).ok()?))
                .ok()?
        }
        None => return None,
    };
    Matmul::new(left.view(&cpu)?, right.view(&cpu)?).run_into(Small::of(&out)?.view_mut(&cpu)?).ok()?;
    Some(out)
}
