//! C libraries that are opened at run time, so that building needs no toolkit and running needs no driver.

use std::path::{Path, PathBuf};

use libloading::Library;

/// Declares a table of a library's functions, by their names after a prefix.
macro_rules! functions {
    (
        $(#[$doc:meta])* struct $table:ident, after $prefix:literal;
        $(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $(-> $result:ty)?;)*
    ) => {
        $(#[$doc])*
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "system" fn($($argument: $ty),*) $(-> $result)?,)*
        }

        impl $table {
            /// Finds every function at once, so that no later call can lack its symbol. The arguments are
            /// [`open`](crate::library::open)'s.
            ///
            /// # Safety
            ///
            /// A library of such a name has these functions with these signatures, or lacks them.
            unsafe fn load(names: &[&str], folders: &[std::path::PathBuf]) -> std::result::Result<Self, String> {
                // SAFETY: passed on to the caller.
                let library = unsafe { crate::library::open(names, folders) }?;
                Ok(Self {$($name: {
                    let name = concat!($prefix, stringify!($name));
                    // SAFETY: passed on to the caller.
                    *unsafe { library.get(name) }.map_err(|_| format!("it is too old to have {name}"))?
                },)*})
            }
        }
    };
}

/// Calls a function of a table, whose `check` turns its status into a `Result`.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $table.check(stringify!($name), ($table.$name)($($argument),*))
    };
}

pub(crate) use {call, functions};

/// Opens the first of some libraries that the system's loader finds, or else that one of the folders holds. So a
/// process that has a copy already, as PyTorch does, shares it. Drivers start threads, so it is never closed.
///
/// # Safety
///
/// A library of such a name may be initialised on any thread.
pub(crate) unsafe fn open(names: &[&str], folders: &[PathBuf]) -> Result<&'static Library, String> {
    let folders = [Path::new("")].into_iter().chain(folders.iter().map(PathBuf::as_path));
    let mut paths = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    // SAFETY: passed on to the caller.
    let library = paths.find_map(|path| unsafe { Library::new(&path) }.ok());
    Ok(Box::leak(Box::new(library.ok_or_else(|| format!("{} cannot be loaded", names.join(" or ")))?)))
}
