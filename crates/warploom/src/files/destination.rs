//! Writing an array.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use warploom_core::{DType, Result, ensure, error};

use super::{Output, bytes, has_extension, io_error, npy, prefix_path, safetensors};
use crate::TensorView;

/// A `.npy` or `.safetensors` file that is yet to be written.
///
/// Make it before the work that fills it, and a bad path costs no time.
#[derive(Debug)]
pub struct Destination {
    output: Output,
    header: fn(DType, &[usize]) -> Result<Vec<u8>>,
}

impl Destination {
    /// Checks that `path` has one of the two extensions and that it can be written.
    ///
    /// It replaces only what it could have written: a whole `.npy` file of one array, or a safetensors file whose only
    /// array is `result`. Any other file is refused, and so is one that cannot be read.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let header = if has_extension(path, "npy") {
            npy::header
        } else if has_extension(path, "safetensors") {
            safetensors::header
        } else {
            return Err(prefix_path(
                path,
                &error!(Invalid, "the output's name must end in .npy or .safetensors"),
            ));
        };
        Ok(Self { output: Output::new(path, expect_result)?, header })
    }

    /// One path for each file, whether or not it exists yet.
    #[doc(hidden)]
    pub fn path(&self) -> &Path {
        self.output.path()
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
            self.output.replace(&[&header, swapped.as_deref().unwrap_or(bytes)])
        })
    }
}

/// Accepts an earlier result by its header, since the file may be too large to read or to map.
fn expect_result(path: &Path, mut file: &File) -> Result<()> {
    let mut start = Vec::new();
    file.take(npy::LONGEST_START as u64).read_to_end(&mut start).map_err(io_error)?;
    let size = file.metadata().map_err(io_error)?.len();
    if start.starts_with(npy::MAGIC) {
        let wanted = npy::file_bytes(&start)?;
        ensure!(size == wanted, Io, "it has {size} bytes, where its first array accounts for {wanted}");
        return Ok(());
    }
    let is_safetensors = safetensors::has_header(&start) || has_extension(path, "safetensors");
    ensure!(is_safetensors, Io, "it is no earlier result");
    file.rewind().map_err(io_error)?;
    let other = safetensors::names_of(file)?.into_iter().find(|name| name != safetensors::RESULT);
    other.map_or(Ok(()), |name| Err(error!(Io, "it holds {name:.200?}")))
}
