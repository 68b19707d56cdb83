//! Writing a file so that it appears whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use warploom_core::{DType, Result, error};

use super::{about, bytes, has_extension, io_error, npy, safetensors};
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
    /// Checks that `path` has one of the two extensions and that its folder takes new files.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let header = if has_extension(path, "npy") {
            npy::header
        } else if has_extension(path, "safetensors") {
            safetensors::header
        } else {
            return Err(about(path, &error!(Invalid, "the output's name must end in .npy or .safetensors")));
        };
        beside(path).map_err(|error| about(path, &io_error(error)))?;
        Ok(Self { path: path.to_owned(), header })
    }

    /// Writes a tensor from any device. After a failure, an earlier file is still whole.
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

/// Makes `parts` the contents of the file at `path`, all at once. It serves the command, and may change.
#[doc(hidden)]
pub fn replace(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let write = || {
        // A pipe or a device such as /dev/null must be written to, and not replaced.
        if path.exists() && !path.is_file() {
            return fs::write(path, parts.concat());
        }
        let (mut file, target) = beside(path)?;
        parts.iter().try_for_each(|part| file.as_file_mut().write_all(part))?;
        if let Ok(earlier) = fs::metadata(&target) {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        file.as_file().sync_all()?;
        file.persist(target).map(drop).map_err(|refusal| refusal.error)
    };
    write().map_err(|error| about(path, &io_error(error)))
}

/// A temporary file that can be renamed over the file at `path`, and that file's path after any links.
fn beside(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    match fs::metadata(&target) {
        Ok(earlier) if !earlier.is_file() => return Err(io::Error::other("it is not a regular file")),
        Ok(earlier) if earlier.permissions().readonly() => return Err(io::Error::other("it is read-only")),
        _ => {}
    }
    // Creating the file ourselves gives it the usual permissions, where a temporary file is private.
    let folder = target.parent().unwrap_or(&target);
    let file =
        tempfile::Builder::new().prefix(".warploom-").make_in(folder, |path| fs::File::create_new(path))?;
    Ok((file, target))
}
