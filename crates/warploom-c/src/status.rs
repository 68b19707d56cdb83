//! Errors as codes, with a message for each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use warploom::{Error, ErrorKind, Result};

/// How a call ended: WARPLOOM_OK, or one of the codes that start with WARPLOOM_ERROR.
pub type WarploomStatus = i32;

/// The call succeeded.
pub const WARPLOOM_OK: WarploomStatus = 0;
/// The request makes no sense on any device. Null pointers and unknown constants are among these.
pub const WARPLOOM_ERROR_INVALID: WarploomStatus = 1;
/// The request is sound, but this device or plan cannot serve it.
pub const WARPLOOM_ERROR_UNSUPPORTED: WarploomStatus = 2;
/// The host or the device has too little memory.
pub const WARPLOOM_ERROR_OUT_OF_MEMORY: WarploomStatus = 3;
/// The device or its driver failed, or is absent.
pub const WARPLOOM_ERROR_DEVICE: WarploomStatus = 4;
/// A file could not be read.
pub const WARPLOOM_ERROR_IO: WarploomStatus = 5;
/// A bug in Warploom.
pub const WARPLOOM_ERROR_INTERNAL: WarploomStatus = 6;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failure, or an empty string. It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn warploom_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of a function of the library, and turns its error or its panic into a status.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> WarploomStatus {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(Error::new(ErrorKind::Internal, format!("Warploom panicked: {}", message.unwrap_or_default())))
    });
    let Err(error) = outcome else { return WARPLOOM_OK };
    // A call from a destructor or an `atexit` handler may come after the thread's storage is gone.
    _ = LAST_ERROR.try_with(|last| {
        last.replace(CString::new(error.to_string().replace('\0', " ")).unwrap_or_default())
    });
    match error.kind() {
        ErrorKind::Invalid => WARPLOOM_ERROR_INVALID,
        ErrorKind::Unsupported => WARPLOOM_ERROR_UNSUPPORTED,
        ErrorKind::OutOfMemory => WARPLOOM_ERROR_OUT_OF_MEMORY,
        ErrorKind::Device => WARPLOOM_ERROR_DEVICE,
        ErrorKind::Io => WARPLOOM_ERROR_IO,
        _ => WARPLOOM_ERROR_INTERNAL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_status_with_its_message_on_its_own_thread() {
        let message = || LAST_ERROR.with_borrow(|message| message.to_string_lossy().into_owned());
        assert_eq!(guard(|| panic!("{} too\0many", std::hint::black_box(7))), WARPLOOM_ERROR_INTERNAL);
        assert_eq!(message(), "Warploom panicked: 7 too many");
        assert_eq!(std::thread::spawn(message).join().unwrap(), "");
    }
}
