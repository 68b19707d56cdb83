//! Writing a file so that it appears whole or not at all. These functions serve the command, and may change.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use warploom_core::Result;

use super::{about, io_error};

/// Makes `parts` the contents of the file at `path`, all at once.
pub fn replace(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let fill = |mut file: &File| parts.iter().try_for_each(|part| file.write_all(part));
    let write = || match replacement(path)? {
        Some(file) => fill(&file).and_then(|()| file.commit()),
        None => fill(&File::create(path)?),
    };
    write().map_err(|error| about(path, &io_error(error)))
}

/// Refuses a path that [`replace`] could not write, and leaves it as it is.
pub fn expect_replaceable(path: &Path) -> Result<()> {
    replacement(path).map(drop).map_err(|error| about(path, &io_error(error)))
}

/// The file that will take the place of the one at `path`, after any links. A pipe or a device has none, and is
/// written to.
fn replacement(path: &Path) -> io::Result<Option<AtomicWriteFile>> {
    match fs::metadata(path) {
        Ok(earlier) if earlier.is_dir() => Err(io::Error::other("it is a folder")),
        Ok(earlier) if !earlier.is_file() => Ok(None),
        Ok(earlier) if earlier.permissions().readonly() => Err(io::Error::other("it is read-only")),
        Ok(_) => AtomicWriteFile::open(fs::canonicalize(path)?).map(Some),
        Err(_) => AtomicWriteFile::open(path).map(Some),
    }
}
