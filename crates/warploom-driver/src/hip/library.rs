//! Finding ROCm's libraries, and tables of their functions.

use std::path::PathBuf;

use libloading::Library;
use warploom_core::{Result, error};

/// Opens the first of some libraries that can be found, for the rest of the process.
///
/// The system's loader is asked first, so that a process which has a copy already, as PyTorch does, shares it.
pub(super) fn open(names: &[&str]) -> Result<&'static Library> {
    let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let folders = roots.chain(cfg!(unix).then(|| "/opt/rocm".into()));
    let folders = folders.map(|root| root.join(if cfg!(windows) { "bin" } else { "lib" }));
    let mut paths = [PathBuf::new()]
        .into_iter()
        .chain(folders)
        .flat_map(|at| names.iter().map(move |name| at.join(name)));
    // SAFETY: ROCm's libraries may be initialised on any thread, and are never unloaded.
    let library = paths.find_map(|path| unsafe { Library::new(&path) }.ok()).ok_or_else(|| {
        error!(
            Device,
            "ROCm was not found: {} could not be loaded. Install ROCm 6.3 or later, or set ROCM_PATH to its folder.",
            names.join(" or ")
        )
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// Declares a table of C functions, with a `load` that looks each up by its name after a prefix.
macro_rules! functions {
    ($(#[$attribute:meta])* $table:ident, $prefix:literal { $($name:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$attribute])*
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl $table {
            fn load(library: &'static libloading::Library) -> warploom_core::Result<Self> {
                Ok(Self {$($name: {
                    let name = concat!($prefix, stringify!($name));
                    // SAFETY: the table repeats the signature in the library's header.
                    let symbol = unsafe { library.get(name.as_bytes()) };
                    *symbol.map_err(|_| warploom_core::error!(Device, "this ROCm lacks {name}. Install 6.3 or later."))?
                },)*})
            }
        }
    };
}
pub(super) use functions;
