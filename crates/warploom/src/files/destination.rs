//! Writing an array.

use std::path::{Path, PathBuf};

use warploom_core::{DType, Result, error};

use super::{about, bytes, expect_replaceable, has_extension, npy, replace, safetensors};
use crate::TensorView;

/// A `.npy` or `.safetensors` file that is yet to be written.
///
/// Make it before the work that fills it, and a bad path costs no time.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    header: fn(DType, &[usize]) -> Result<Vec<u8>>,
}

impl Destination {
    /// Checks that `path` has one of the two extensions and that it can be written.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let header = if has_extension(path, "npy") {
            npy::header
        } else if has_extension(path, "safetensors") {
            safetensors::header
        } else {
            return Err(about(path, &error!(Invalid, "the output's name must end in .npy or .safetensors")));
        };
        expect_replaceable(path)?;
        Ok(Self { path: path.to_owned(), header })
    }

    /// Writes a tensor from any device. After a failure or an interrupt, an earlier file is still whole.
    ///
    /// In a safetensors file the array is named `result`. A `.npy` file holds bf16 and fp8 as untyped bytes.
    pub fn write<'a>(self, tensor: impl Into<TensorView<'a>>) -> Result<()> {
        let tensor = tensor.into();
        let header = (self.header)(tensor.dtype(), tensor.shape())?;
        tensor.with_host_bytes(|bytes| {
            let swapped =
                cfg!(target_endian = "big").then(|| bytes::swapped(bytes, tensor.dtype())).transpose()?;
            replace(&self.path, &[&header, swapped.as_deref().unwrap_or(bytes)])
        })
    }
}
