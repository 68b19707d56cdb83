//! Where ROCm's libraries may be, beside where the system's loader looks.

use std::path::PathBuf;

use warploom_core::{Error, error};

pub(super) fn folders() -> Vec<PathBuf> {
    let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let roots = roots.chain(cfg!(unix).then(|| "/opt/rocm".into()));
    roots.map(|root| root.join(if cfg!(windows) { "bin" } else { "lib" })).collect()
}

pub(super) fn unusable(why: String) -> Error {
    error!(Device, "HIP needs ROCm 6.3 or later, but {why}. Install it, or set ROCM_PATH to its folder.")
}
