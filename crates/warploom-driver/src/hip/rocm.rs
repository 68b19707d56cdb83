//! Where ROCm's libraries may be, beside where the system's loader looks.

use std::ffi::OsString;
use std::path::PathBuf;

use warploom_core::{Error, error};

pub(super) fn folders() -> Vec<PathBuf> {
    folders_under(["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os))
}

/// The library folder under each of `roots`, and then under ROCm's default root. An empty root is skipped: it would
/// name the working directory, from which no library should be loaded unasked.
fn folders_under(roots: impl Iterator<Item = OsString>) -> Vec<PathBuf> {
    let roots = roots.filter(|root| !root.is_empty()).map(PathBuf::from);
    let roots = roots.chain(cfg!(unix).then(|| "/opt/rocm".into()));
    roots.map(|root| root.join(if cfg!(windows) { "bin" } else { "lib" })).collect()
}

pub(super) fn unusable(why: String) -> Error {
    error!(Device, "HIP needs ROCm 6.3 or later, but {why}. Install it, or set ROCM_PATH to its folder.")
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_variable_that_is_set_but_empty_names_no_folder() {
        let folders = folders_under(["", "/rocm"].map(OsString::from).into_iter());
        assert_eq!(folders, ["/rocm/lib", "/opt/rocm/lib"].map(PathBuf::from));
    }
}
