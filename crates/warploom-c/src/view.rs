//! Views of the caller's memory, and tensors for a caller that has no allocator on the device.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warploom::{DType, Result, Tensor, TensorView, TensorViewMut};

use crate::device::WarploomDevice;
use crate::status::{WarploomStatus, guard};
use crate::{array, create, given, invalid, release};

/// The type of a view's elements: one of the constants from WARPLOOM_F64 to WARPLOOM_I64.
pub type WarploomDType = i32;

/// double.
pub const WARPLOOM_F64: WarploomDType = 1;
/// float.
pub const WARPLOOM_F32: WarploomDType = 2;
/// Stored as float, but a product may keep only 10 bits of each fraction.
pub const WARPLOOM_TF32: WarploomDType = 3;
/// IEEE half precision.
pub const WARPLOOM_F16: WarploomDType = 4;
/// bfloat16.
pub const WARPLOOM_BF16: WarploomDType = 5;
/// The 8-bit float whose largest value is 448.
pub const WARPLOOM_E4M3: WarploomDType = 6;
/// The 8-bit float whose largest finite value is 57344.
pub const WARPLOOM_E5M2: WarploomDType = 7;
/// int8_t.
pub const WARPLOOM_I8: WarploomDType = 8;
/// uint8_t.
pub const WARPLOOM_U8: WarploomDType = 9;
/// int32_t.
pub const WARPLOOM_I32: WarploomDType = 10;
/// uint32_t.
pub const WARPLOOM_U32: WarploomDType = 11;
/// int64_t.
pub const WARPLOOM_I64: WarploomDType = 12;

const TYPES: [(WarploomDType, DType); 12] = [
    (WARPLOOM_F64, DType::F64),
    (WARPLOOM_F32, DType::F32),
    (WARPLOOM_TF32, DType::TF32),
    (WARPLOOM_F16, DType::F16),
    (WARPLOOM_BF16, DType::BF16),
    (WARPLOOM_E4M3, DType::E4M3),
    (WARPLOOM_E5M2, DType::E5M2),
    (WARPLOOM_I8, DType::I8),
    (WARPLOOM_U8, DType::U8),
    (WARPLOOM_I32, DType::I32),
    (WARPLOOM_U32, DType::U32),
    (WARPLOOM_I64, DType::I64),
];
const _: () = assert!(TYPES.len() == DType::ALL.len());

/// The most axes that a view may have.
pub const WARPLOOM_MAX_RANK: usize = 8;

/// Elements in the caller's memory. All bytes from the lowest element to the highest lie in one allocation on the
/// device, which stays valid until the work on the view has ended. On the CPU, other threads keep off the gaps too.
#[repr(C)]
pub struct WarploomView {
    /// Where the elements are. A product runs on the stream of its views' devices.
    pub device: *const WarploomDevice,
    /// The element whose indices are all zero. Only an output's is written.
    pub data: *mut c_void,
    /// The elements' type.
    pub dtype: WarploomDType,
    /// How many axes there are.
    pub rank: usize,
    /// The size of each axis, outermost first.
    pub shape: *const usize,
    /// How many elements lie between neighbours along each axis, which may be zero or negative. Null is row-major.
    pub strides: *const isize,
}

/// The type and the shape of a result or a weight.
#[repr(C)]
pub struct WarploomShape {
    /// The elements' type.
    pub dtype: WarploomDType,
    /// How many axes there are.
    pub rank: usize,
    /// The size of each axis, outermost first.
    pub sizes: [usize; WARPLOOM_MAX_RANK],
}

impl WarploomShape {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Self {
        let sizes = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1));
        Self { dtype: code_of(dtype), rank: shape.len(), sizes }
    }
}

fn code_of(dtype: DType) -> WarploomDType {
    TYPES.iter().find(|(_, known)| *known == dtype).expect("every type has a code").0
}

/// A row-major placeholder for what C says of the argument `name`.
unsafe fn described(
    dtype: WarploomDType,
    rank: usize,
    shape: *const usize,
    name: &str,
) -> Result<TensorView<'static>> {
    let found = TYPES.iter().find(|(code, _)| *code == dtype);
    let &(_, dtype) =
        found.ok_or_else(|| invalid(format!("{name} has the dtype {dtype}, which is no WarploomDType")))?;
    if rank > WARPLOOM_MAX_RANK {
        return Err(invalid(format!("{name} has a rank of {rank}, and the most is {WARPLOOM_MAX_RANK}")));
    }
    TensorView::placeholder(dtype, array(shape, rank, "a shape")?)
}

/// Makes a view of one kind from its raw parts.
type Borrow<V> = unsafe fn(&'static warploom::Device, *mut c_void, DType, &[usize], &[isize]) -> Result<V>;

unsafe fn borrow<V>(view: Option<&WarploomView>, name: &str, make: Borrow<V>) -> Result<V> {
    let &WarploomView { device, data, dtype, rank, shape, strides } = given(view, name)?;
    let device = device.as_ref().ok_or_else(|| invalid(format!("the device of {name} is null")))?;
    let dense = described(dtype, rank, shape, name)?;
    let strides = if strides.is_null() { dense.strides() } else { array(strides, rank, name)? };
    make(&device.0, data, dense.dtype(), dense.shape(), strides)
}

/// The argument `name`, to read. The header's contract, and not the compiler, bounds its life.
pub(crate) unsafe fn input(view: Option<&WarploomView>, name: &str) -> Result<TensorView<'static>> {
    borrow(view, name, |device, data, dtype, shape, strides| {
        TensorView::from_raw_parts(device, data, dtype, shape, strides)
    })
}

/// The argument `name`, to write to.
pub(crate) unsafe fn output(view: Option<&WarploomView>, name: &str) -> Result<TensorViewMut<'static>> {
    borrow(view, name, TensorViewMut::from_raw_parts)
}

/// The `count` outputs of a product.
pub(crate) unsafe fn outputs(
    views: *const WarploomView,
    count: usize,
) -> Result<Vec<TensorViewMut<'static>>> {
    array(views, count, "outputs")?.iter().map(|view| output(Some(view), "an output")).collect()
}

/// Copies `source` to `target`, which have one type and shape, any strides and any devices. Within one GPU the copy is
/// queued. One that reaches the host is complete on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_copy(
    target: Option<&WarploomView>,
    source: Option<&WarploomView>,
) -> WarploomStatus {
    guard(|| output(target, "target")?.copy_from(input(source, "source")?))
}

/// Row-major elements in memory that Warploom allocates. Vulkan and simulated devices take no other memory.
pub struct WarploomTensor {
    tensor: Tensor,
    device: WarploomDevice,
}

/// A tensor of zeros on `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_tensor_zeros(
    device: Option<&WarploomDevice>,
    dtype: WarploomDType,
    rank: usize,
    shape: *const usize,
    result: Option<&mut MaybeUninit<*mut WarploomTensor>>,
) -> WarploomStatus {
    create(result, || {
        let (device, dense) = (&given(device, "device")?.0, described(dtype, rank, shape, "the tensor")?);
        let tensor = Tensor::zeros(device, dense.dtype(), dense.shape())?;
        Ok(WarploomTensor { tensor, device: WarploomDevice(device.clone()) })
    })
}

/// A view of the whole of `tensor`, which is valid until that is freed.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_tensor_view(
    tensor: Option<&WarploomTensor>,
    result: Option<&mut MaybeUninit<WarploomView>>,
) -> WarploomStatus {
    guard(|| {
        let WarploomTensor { tensor, device } = given(tensor, "tensor")?;
        given(result, "result")?.write(WarploomView {
            device,
            data: tensor.view().as_ptr().cast_mut(),
            dtype: code_of(tensor.dtype()),
            rank: tensor.shape().len(),
            shape: tensor.shape().as_ptr(),
            strides: std::ptr::null(),
        });
        Ok(())
    })
}

/// Releases the tensor's memory, once the work that is queued on its stream has ended.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_tensor_free(tensor: Option<Box<WarploomTensor>>) {
    release(tensor);
}
