//! The AMD back end, without the card. `.ci/amd` builds the stand-ins in `standin/`, and runs each module with the
//! libraries that it needs.

mod code;
mod host;
mod kernels;
mod product;
mod runtime;
mod simulated;
mod tables;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

use libloading::Library;
use warploom_driver::{Api, Backend};

/// The stand-in's devices, by index: the named targets, a relative of one, two strangers, and one too old.
const PROCESSORS: [&str; 9] =
    ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1151", "gfx1030", "gfx906", "gfx803"];
const NAMED: &[&str] = PROCESSORS.split_at(5).0;
const SUPPORTED: &[&str] = PROCESSORS.split_at(8).0;

fn index(processor: &str) -> usize {
    PROCESSORS.iter().position(|&name| name == processor).unwrap()
}

fn open(processor: &str) -> Box<dyn Backend> {
    Api::Hip.open(index(processor)).unwrap()
}

fn folder(name: &str) -> PathBuf {
    std::env::var_os(format!("WARPLOOM_TEST_{name}")).expect(name).into()
}

/// One of the functions of the stand-in for HIP.
///
/// # Safety
///
/// `F` is its type.
unsafe fn standin<F: Copy>(name: &str) -> F {
    // SAFETY: the stand-in runs no code when it is loaded, and it stays loaded.
    unsafe { *Box::leak(Box::new(Library::new("libamdhip64.so.7").unwrap())).get(name).unwrap() }
}

/// This thread's calls to the stand-in since the last time.
fn take_calls() -> Vec<String> {
    let mut text = [0; 1 << 14];
    // SAFETY: the buffer is as large as the stand-in's own, whose text is terminated.
    let text = unsafe {
        standin::<unsafe extern "C" fn(*mut c_char)>("standin_take_calls")(text.as_mut_ptr());
        CStr::from_ptr(text.as_ptr())
    };
    text.to_str().unwrap().lines().map(String::from).collect()
}
