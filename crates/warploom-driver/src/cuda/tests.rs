//! The back end's failures, against a stand-in for the driver that fails on request.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_uint, c_void};

use warploom_kernel::Builder;

use super::driver::{
    Attribute, ERROR_INVALID_PTX, ERROR_OUT_OF_MEMORY, ERROR_UNSUPPORTED_PTX_VERSION, SUCCESS, Status,
};
use super::*;
use crate::Loaded;

thread_local! {
    /// What compiling, allocating and launching return.
    static COMPILE: Cell<Status> = const { Cell::new(SUCCESS) };
    static ALLOCATE: Cell<Status> = const { Cell::new(SUCCESS) };
    static LAUNCH: Cell<Status> = const { Cell::new(SUCCESS) };
    static MAJOR: Cell<c_int> = const { Cell::new(8) };
    /// Allocations and entered contexts that have not been given up.
    static HELD: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
}

/// Functions of any types that ignore their arguments.
macro_rules! stand_ins {
    ($($name:ident($($ty:ident),*) => $status:expr;)*) => {
        $(extern "system" fn $name<$($ty),*>($(_: $ty),*) -> Status { $status })*
    };
}

stand_ins! {
    one(A) => SUCCESS;
    two(A, B) => SUCCESS;
    three(A, B, C) => SUCCESS;
    four(A, B, C, D) => SUCCESS;
    twelve(A, B, C, D, E, F, G, H, I, J, K, L) => SUCCESS;
    launch(A, B, C, D) => LAUNCH.get();
    allocate(A, B, C, D) => if ALLOCATE.get() == SUCCESS { hold("memory") } else { ALLOCATE.get() };
    free(A, B) => give_up("memory");
    push(A) => hold("context");
    pop(A) => give_up("context");
}

fn hold(what: &'static str) -> Status {
    HELD.with_borrow_mut(|held| held.push(what));
    SUCCESS
}

fn give_up(what: &str) -> Status {
    HELD.with_borrow_mut(|held| held.remove(held.iter().position(|&it| it == what).unwrap()));
    SUCCESS
}

unsafe extern "system" fn count(count: *mut c_int) -> Status {
    // SAFETY: the driver's caller gives room for the answer.
    unsafe { count.write(1) };
    SUCCESS
}

unsafe extern "system" fn memory(bytes: *mut usize, _: c_int) -> Status {
    // SAFETY: as above.
    unsafe { bytes.write(1 << 20) };
    SUCCESS
}

unsafe extern "system" fn retain(context: *mut Handle, _: c_int) -> Status {
    // SAFETY: as above.
    unsafe { context.write(Handle(1)) };
    SUCCESS
}

unsafe extern "system" fn attribute(value: *mut c_int, attribute: Attribute, _: c_int) -> Status {
    let answer =
        if attribute == Attribute::Major { MAJOR.get() } else { (attribute == Attribute::HasPools).into() };
    // SAFETY: as above.
    unsafe { value.write(answer) };
    SUCCESS
}

unsafe extern "system" fn compile(
    _: *mut Handle,
    _: *const c_char,
    _: c_uint,
    _: *mut c_uint,
    values: *mut *mut c_void,
) -> Status {
    let log = b"line 7: bad operand\nline 9: more";
    // SAFETY: the first option's value is the log, which is much longer.
    unsafe { (*values).cast::<u8>().copy_from(log.as_ptr(), log.len()) };
    COMPILE.get()
}

static DRIVER: Driver = Driver {
    cuInit: one,
    cuDriverGetVersion: one,
    cuGetErrorString: two,
    cuDeviceGetCount: count,
    cuDeviceGet: two,
    cuDeviceGetName: three,
    cuDeviceGetAttribute: attribute,
    cuDeviceTotalMem_v2: memory,
    cuDevicePrimaryCtxRetain: retain,
    cuCtxGetCurrent: one,
    cuCtxPushCurrent_v2: push,
    cuCtxPopCurrent_v2: pop,
    cuMemPoolCreate: two,
    cuMemPoolSetAttribute: three,
    cuMemPoolGetAttribute: three,
    cuMemAllocFromPoolAsync: allocate,
    cuMemFreeAsync: free,
    cuMemcpyHtoDAsync_v2: four,
    cuMemcpyDtoHAsync_v2: four,
    cuMemsetD8Async: four,
    cuStreamSynchronize: one,
    cuStreamIsCapturing: two,
    cuThreadExchangeStreamCaptureMode: one,
    cuEventCreate: two,
    cuEventRecord: two,
    cuEventElapsedTime: three,
    cuEventDestroy_v2: one,
    cuModuleLoadDataEx: compile,
    cuModuleGetFunction: three,
    cuFuncSetAttribute: three,
    cuLaunchKernelEx: launch,
    cuTensorMapEncodeTiled: twelve,
};

/// Compiles and launches a kernel that has scratch memory.
fn run(cuda: &Cuda) -> Result<()> {
    let launches = vec![Builder::new("empty", &cuda.target, 32).finish(1)?];
    let program = Loaded::new(cuda, &Program { launches, scratch_bytes: 4096 })?;
    // SAFETY: the kernel touches nothing.
    unsafe { program.launch(&[], &[], None, Stream(0)) }
}

#[test]
fn each_failure_names_its_cause_leaks_nothing_and_is_not_remembered() {
    let cuda = Cuda::open(&DRIVER, 0).unwrap();
    for (step, status, kind, cause) in [
        (&COMPILE, ERROR_INVALID_PTX, ErrorKind::Internal, "(line 7: bad operand)"),
        (&COMPILE, ERROR_UNSUPPORTED_PTX_VERSION, ErrorKind::Device, "Update NVIDIA's driver"),
        (&ALLOCATE, ERROR_OUT_OF_MEMORY, ErrorKind::OutOfMemory, "cannot spare 4096 of its 1048576 bytes"),
        (&LAUNCH, 719, ErrorKind::Device, "cuLaunchKernelEx failed with CUDA error 719"),
    ] {
        step.set(status);
        let failure = run(&cuda).unwrap_err();
        step.set(SUCCESS);
        assert!(failure.kind() == kind && failure.to_string().contains(cause), "{failure:?}");
        assert_eq!(HELD.take(), [""; 0], "{failure}");
    }
    assert_eq!((run(&cuda), HELD.take()), (Ok(()), Vec::new()));
}

#[test]
fn an_absent_or_old_device_or_an_old_driver_is_refused_with_the_way_out() {
    let refusal = |index| Cuda::open(&DRIVER, index).err().unwrap().to_string();
    assert_eq!(refusal(1), "there is no cuda:1; the driver offers 1");
    MAJOR.set(7);
    assert!(refusal(0).ends_with("this device has 7.0. Use Vulkan."));
    MAJOR.set(9);
    assert!(refusal(0).contains("driver 530 or later"));
}
