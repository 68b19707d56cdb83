//! NumPy's `.npz` format: a ZIP archive of `.npy` files.

use std::io::{Cursor, Read};

use warploom_core::{Error, Result, ensure, error};
use zip::{CompressionMethod, ZipArchive};

use super::{Bytes, FORMATS, bytes, choose};

pub(super) const MAGIC: &[u8] = b"PK";

/// The `.npy` file that holds the named array. An uncompressed one is not copied.
pub(super) fn member(contents: &Bytes, name: Option<&str>) -> Result<Bytes> {
    let mut archive = ZipArchive::new(Cursor::new(&contents[..])).map_err(damaged)?;
    let files: Vec<_> = archive.file_names().collect::<Result<_, _>>().map_err(damaged)?;
    ensure!(
        !files.iter().any(|file| file.ends_with("data.pkl")),
        Unsupported,
        "this is a pickled PyTorch file, which is never loaded; the formats that are read are {FORMATS}"
    );
    let name = name.map(|name| name.strip_suffix(".npy").unwrap_or(name));
    let file = format!("{}.npy", choose(files.iter().filter_map(|file| file.strip_suffix(".npy")), name)?);

    let member = archive.by_name(&file).map_err(damaged)?;
    let size = usize::try_from(member.size()).map_err(damaged)?;
    if let (CompressionMethod::Stored, Some(start)) = (member.compression(), member.data_start()) {
        let range = start as usize..(start as usize).saturating_add(size);
        ensure!(range.end <= contents.len(), Io, "the archive is cut short inside {file:?}");
        return Ok(contents.slice(range));
    }
    let mut inflated = bytes::with_capacity(size)?;
    // Asking for one byte more reaches the stream's end, where its checksum is tested.
    member.take(size as u64 + 1).read_to_end(&mut inflated).map_err(damaged)?;
    Ok(Bytes::new(inflated))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Io, "the archive is cut short or damaged: {cause}")
}
