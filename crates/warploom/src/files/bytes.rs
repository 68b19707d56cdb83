//! A shared piece of a file's contents.

use std::fmt;
use std::fs::{self, File};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use warploom_core::{DType, Result, memory};

use super::io_error;

/// Bytes in a memory map or on the heap, which slices keep alive.
#[derive(Clone)]
pub(super) struct Bytes {
    owner: Arc<dyn Deref<Target = [u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    pub(super) fn new(owner: impl Deref<Target = [u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.len(), owner: Arc::new(owner) }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        fs::read(path).map(Self::new).map_err(io_error)
    }

    /// Maps a regular file, and reads anything else, such as a pipe.
    ///
    /// # Safety
    ///
    /// The file must not change while the result or a slice of it lives.
    pub(super) unsafe fn map(path: &Path) -> Result<Self> {
        if !path.is_file() {
            return Self::read(path);
        }
        let file = File::open(path).map_err(io_error)?;
        // SAFETY: the caller keeps the file unchanged.
        unsafe { memmap2::Mmap::map(&file) }.map(Self::new).map_err(io_error)
    }

    /// `range` must lie within these bytes.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let start = self.range.start + range.start;
        Self { range: start..start + self[range].len(), owner: Arc::clone(&self.owner) }
    }
}

/// A copy with each element's bytes reversed.
pub(super) fn swapped(bytes: &[u8], dtype: DType) -> Result<Bytes> {
    let mut swapped = memory::with_capacity(bytes.len())?;
    swapped.extend_from_slice(bytes);
    swapped.chunks_exact_mut(dtype.bytes() as usize).for_each(<[u8]>::reverse);
    Ok(Bytes::new(swapped))
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.owner[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
