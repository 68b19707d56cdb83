//! NumPy's `.npz` format: a ZIP archive of `.npy` files.

use std::io::{Cursor, Read};

use warploom_core::{Error, Result, ensure, error};
use zip::{CompressionMethod, ZipArchive};

use super::{Bytes, FORMATS, bytes, choose};

pub(super) const MAGIC: &[u8] = b"PK";

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

pub(super) fn names(contents: &[u8]) -> Result<Vec<String>> {
    open(contents).map(|(_, names)| names)
}

/// The archive, and the names of its arrays.
fn open(contents: &[u8]) -> Result<(Archive<'_>, Vec<String>)> {
    let archive = ZipArchive::new(Cursor::new(contents)).map_err(damaged)?;
    let files: Vec<_> = archive.file_names().collect::<Result<_, _>>().map_err(damaged)?;
    ensure!(
        !files.iter().any(|file| file.ends_with("data.pkl")),
        Unsupported,
        "this is a pickled PyTorch file, which is never loaded; the formats that are read are {FORMATS}"
    );
    let names = files.iter().filter_map(|file| file.strip_suffix(".npy")).map(str::to_owned).collect();
    Ok((archive, names))
}

/// The `.npy` file that holds the named array. An uncompressed one is not copied.
pub(super) fn member(contents: &Bytes, name: Option<&str>) -> Result<Bytes> {
    let (mut archive, names) = open(contents)?;
    let is_known = |name: &str| names.iter().any(|known| known == name);
    let name = name.map(|name| name.strip_suffix(".npy").filter(|_| !is_known(name)).unwrap_or(name));
    let file = format!("{}.npy", choose(names.iter().map(String::as_str), name)?);

    let member = archive.by_name(&file).map_err(damaged)?;
    let size = usize::try_from(member.size()).map_err(damaged)?;
    if let (CompressionMethod::Stored, Some(start)) = (member.compression(), member.data_start()) {
        let range = start as usize..(start as usize).saturating_add(size);
        ensure!(range.end <= contents.len(), Io, "the archive is cut short inside {file:?}");
        let is_sound = crc32fast::hash(&contents[range.clone()]) == member.crc32();
        ensure!(is_sound, Io, "the archive is damaged: the checksum of {file:?} is wrong");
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
