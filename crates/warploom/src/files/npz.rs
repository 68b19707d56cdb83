//! NumPy's `.npz` format: a ZIP archive of `.npy` files.

use std::io::{Cursor, Read};
use std::sync::Arc;

use warploom_core::{Error, Result, ensure, error, memory};
use zip::{CompressionMethod, ZipArchive};

use super::{Bytes, FORMATS, choose};

pub(super) const MAGIC: &[u8] = b"PK";

#[derive(Clone, Debug)]
pub(super) struct Npz {
    archive: ZipArchive<Cursor<Bytes>>,
    contents: Bytes,
    names: Arc<[String]>,
}

impl Npz {
    pub(super) fn new(contents: Bytes) -> Result<Self> {
        let archive = ZipArchive::new(Cursor::new(contents.clone())).map_err(damaged)?;
        let files: Vec<_> = archive.file_names().collect::<Result<_, _>>().map_err(damaged)?;
        ensure!(
            !files.iter().any(|file| file.ends_with("data.pkl")),
            Unsupported,
            "this is a pickled PyTorch file, which is never loaded; the formats that are read are {FORMATS}"
        );
        let names = files.iter().filter_map(|file| file.strip_suffix(".npy")).map(str::to_owned).collect();
        Ok(Self { archive, contents, names })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// The `.npy` file that holds the named array. An uncompressed one is not copied.
    pub(super) fn member(&self, name: Option<&str>) -> Result<Bytes> {
        let (mut archive, contents) = (self.archive.clone(), &self.contents);
        let spellings = name.into_iter().flat_map(|name| [format!("{name}.npy"), name.to_owned()]);
        let mut files = spellings.filter(|file| file.ends_with(".npy"));
        let file = match files.find(|file| archive.index_for_name(file).is_some()) {
            Some(file) => file,
            None => format!("{}.npy", choose(self.names(), name)?),
        };

        let member = archive.by_name(&file).map_err(damaged)?;
        let size = usize::try_from(member.size()).map_err(damaged)?;
        if let (CompressionMethod::Stored, Some(start)) = (member.compression(), member.data_start()) {
            let range = start as usize..(start as usize).saturating_add(size);
            ensure!(range.end <= contents.len(), Io, "the archive is cut short inside {file:?}");
            let is_sound = crc32fast::hash(&contents[range.clone()]) == member.crc32();
            ensure!(is_sound, Io, "the archive is damaged: the checksum of {file:?} is wrong");
            return Ok(contents.slice(range));
        }
        let mut inflated = memory::with_capacity(size)?;
        // Asking for one byte more reaches the stream's end, where its checksum is tested.
        member.take(size as u64 + 1).read_to_end(&mut inflated).map_err(damaged)?;
        Ok(Bytes::new(inflated))
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Io, "the archive is cut short or damaged: {cause}")
}
