//! C libraries that are opened at run time, so that building needs no toolkit and running needs no driver.

use std::collections::HashSet;
use std::ffi::CStr;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Declares a table of a library's functions, by their names after a prefix. Older releases may lack the `optional`
/// ones.
macro_rules! functions {
    (
        $(#[$doc:meta])* struct $table:ident, after $prefix:literal;
        $(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $(-> $result:ty)?;)*
        $(optional fn $newer:ident($($newer_argument:ident: $newer_ty:ty),*) -> $newer_result:ty;)*
    ) => {
        $(#[$doc])*
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "system" fn($($argument: $ty),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "system" fn($($newer_argument: $newer_ty),*) -> $newer_result>,)*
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
                },)* $(
                    // SAFETY: passed on to the caller.
                    $newer: unsafe { library.get(concat!($prefix, stringify!($newer))) }.ok().map(|symbol| *symbol),
                )*})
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

/// Opens a library of one of the `names`: one that the process holds already, as it may through PyTorch, whatever its
/// place among them; or else the first that the system's loader finds, or that one of the `folders` holds. Drivers
/// start threads, so it is never closed.
///
/// # Safety
///
/// A library of such a name may be initialised on any thread.
pub(crate) unsafe fn open(names: &[&str], folders: &[PathBuf]) -> Result<&'static Library, String> {
    let folders = [Path::new("")].into_iter().chain(folders.iter().map(PathBuf::as_path));
    let mut paths = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let held = names.iter().find_map(|name| already_loaded(name)).map(Library::from);
    // SAFETY: passed on to the caller.
    let library = held.or_else(|| paths.find_map(|path| unsafe { Library::new(&path) }.ok()));
    Ok(Box::leak(Box::new(library.ok_or_else(|| format!("{} cannot be loaded", names.join(" or ")))?)))
}

/// The text that a library has left in the zeroed `buffer`.
pub(crate) fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// How many different libraries of these `names` the process holds.
pub(crate) fn count_loaded(names: &[&str]) -> usize {
    let handles =
        names.iter().filter_map(|name| already_loaded(name)).map(|library| library.into_raw() as usize);
    handles.collect::<HashSet<_>>().len()
}

#[cfg(unix)]
fn already_loaded(name: &str) -> Option<libloading::os::unix::Library> {
    // SAFETY: this loads nothing, so it runs no initialiser.
    unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()
}

#[cfg(windows)]
fn already_loaded(name: &str) -> Option<libloading::os::windows::Library> {
    libloading::os::windows::Library::open_already_loaded(name).ok()
}
