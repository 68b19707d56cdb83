//! Warploom's C library. Each function checks its pointers and calls the Rust function of the same name.
//!
//! cbindgen turns the doc comments here into those of `include/warploom.h`, so they are written for C's readers.

#![expect(
    clippy::missing_safety_doc,
    reason = "one contract, at the top of the header, holds for every function"
)]
#![expect(unsafe_op_in_unsafe_fn, reason = "each unsafe step only passes that contract on")]

pub mod device;
pub mod matmul;
pub mod prepared;
pub mod status;
pub mod view;
pub mod weight;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use warploom::{Error, ErrorKind, Result};

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// The argument called `name`, unless C passed null.
fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("{name} is null")))
}

unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    let text = CStr::from_ptr(given(Some(pointer).filter(|it| !it.is_null()), name)?);
    text.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// An array of `count` elements, which may be null if there are none.
unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ => Ok(std::slice::from_raw_parts(given(Some(pointer).filter(|it| !it.is_null()), name)?, count)),
    }
}

/// Stores a handle to what `make` returns in `result`.
fn create<T>(
    result: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> status::WarploomStatus {
    status::guard(|| {
        let result = given(result, "result")?;
        result.write(Box::into_raw(Box::new(make()?)));
        Ok(())
    })
}

/// Drops a handle. A failure has nobody to hear of it, but must not unwind into C.
fn release<T>(handle: Option<Box<T>>) {
    status::guard(|| {
        drop(handle);
        Ok(())
    });
}
