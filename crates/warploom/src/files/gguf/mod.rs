//! GGUF, llama.cpp's format: a header of settings and tensors, and then the tensors' bytes. A large model is split
//! among files that are numbered in their names.

mod header;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gguf_rs_lib::format::GGUFTensorType;
use warploom_core::{DType, Error, Result, ensure, error, memory};

use super::memo::{Memo, Stamp};
use super::{Array, Bytes, choose, has_extension, io_error, prefix_file_name, prefix_path};
use crate::QuantizedWeight;
use crate::quantized::Block;
use header::{Entry, Header, MAGIC};

/// What [`gguf_tensors`] says of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GgufTensor {
    /// Its name, such as `blk.0.ffn_up.weight`.
    pub name: String,
    /// Its sizes, outermost first, so a weight is `[N, K]` and experts are `[G, N, K]`.
    pub shape: Vec<usize>,
    /// Its type, such as `F32` or `Q4_K`.
    pub kind: &'static str,
    /// Its size in the file.
    pub bytes: u64,
    /// Whether it is for [`load_quantized`](super::load_quantized), and not for [`ArrayFile`](super::ArrayFile).
    pub is_quantized: bool,
}

/// The tensors of the GGUF file at `path`, and of the other files of its model if that is split, in their order.
pub fn gguf_tensors(path: impl AsRef<Path>) -> Result<Vec<GgufTensor>> {
    let describe = |(_, Entry { name, kind, shape, range }): &(usize, Entry)| GgufTensor {
        name: name.clone(),
        shape: shape.clone(),
        kind: kind.name(),
        bytes: range.end - range.start,
        is_quantized: kind.is_quantized(),
    };
    let model = Gguf::open(path.as_ref()).map_err(|error| prefix_path(path.as_ref(), &error))?;
    Ok(model.entries.iter().map(describe).collect())
}

/// Whether `path` is meant as a GGUF file. Hub caches keep files without extensions.
pub(super) fn is_gguf(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let mut has_magic =
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC;
    !path.is_dir() && has_extension(path, "gguf") || path.is_file() && has_magic()
}

/// The headers of a model's files.
#[derive(Debug)]
pub(super) struct Gguf {
    files: Vec<PathBuf>,
    /// Each tensor, with the index of its file.
    entries: Vec<(usize, Entry)>,
    by_name: BTreeMap<String, usize>,
}

impl Gguf {
    /// Opens the model that the file at `path` is, or is one part of. An earlier call may have parsed it.
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        static PARSED: Memo<Vec<Stamp>, Gguf> = Memo::new();
        let named = parts_by_name(path).unwrap_or_else(|| vec![path.to_owned()]);
        PARSED.get(Stamp::all(&named), || Self::parse(path, named.clone()))
    }

    /// `named` are the files that the name of `path` says the model has.
    fn parse(path: &Path, named: Vec<PathBuf>) -> Result<Self> {
        let read = |path: &Path| {
            let file = File::open(path).map_err(io_error)?;
            Header::read(&file, file.metadata().map_err(io_error)?.len())
        };
        let own @ Header { split: [index, count], .. } = read(path)?;
        let (files, headers) = if count <= 1 {
            (vec![path.to_owned()], vec![own])
        } else {
            let number = index.saturating_add(1);
            ensure!(
                named.len() as u64 == count,
                Io,
                "it is file {number} of {count}, so the others are found only if its name ends in -{number:05}-of-{count:05}.gguf"
            );
            let part = |(path, index): (&PathBuf, u64)| {
                let header = read(path).map_err(|error| prefix_file_name(path, &error))?;
                let misplaced = || {
                    prefix_file_name(
                        path,
                        &error!(Io, "its header does not say that it is file {} of {count}", index + 1),
                    )
                };
                (header.split == [index, count]).then_some(header).ok_or_else(misplaced)
            };
            let headers = named.iter().zip(0..).map(part).collect::<Result<_>>()?;
            (named, headers)
        };
        let (mut entries, mut by_name) = (Vec::new(), BTreeMap::new());
        for (file, header) in headers.into_iter().enumerate() {
            for entry in header.entries {
                let is_new = by_name.insert(entry.name.clone(), entries.len()).is_none();
                ensure!(is_new, Io, "two of its tensors are named {:?}", entry.name);
                entries.push((file, entry));
            }
        }
        Ok(Self { files, entries, by_name })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(_, entry)| entry.name.as_str())
    }

    /// The tensor called `name`, or the weight of the layer so called.
    fn get(&self, name: &str) -> Option<&(usize, Entry)> {
        let index = self.by_name.get(name).or_else(|| self.by_name.get(&format!("{name}.weight")))?;
        Some(&self.entries[*index])
    }

    /// The wanted tensor or the only one, with the path of its file.
    fn find(&self, name: Option<&str>) -> Result<(&Path, &Entry)> {
        let (file, entry) = match name.and_then(|name| self.get(name)) {
            Some(found) => found,
            None => &self.entries[self.by_name[choose(self.names(), name)?]],
        };
        Ok((&self.files[*file], entry))
    }

    pub(super) fn has_quantized(&self, name: &str) -> bool {
        self.get(name).is_some_and(|(_, entry)| entry.kind.is_quantized())
    }

    /// A plain tensor, which is mapped if `map` is given and else read.
    pub(super) fn array(&self, name: Option<&str>, map: Option<fn(&Path) -> Result<Bytes>>) -> Result<Array> {
        let (path, Entry { name, kind, shape, range }) = self.find(name)?;
        let dtype = match kind {
            GGUFTensorType::F64 => DType::F64,
            GGUFTensorType::F32 => DType::F32,
            GGUFTensorType::F16 => DType::F16,
            GGUFTensorType::BF16 => DType::BF16,
            GGUFTensorType::I8 => DType::I8,
            GGUFTensorType::I32 => DType::I32,
            GGUFTensorType::I64 => DType::I64,
            _ if kind.is_quantized() => {
                return Err(error!(
                    Invalid,
                    "{name:?} is quantised as {}, so it is a weight and no plain array",
                    kind.name()
                ));
            }
            _ => {
                return Err(error!(
                    Unsupported,
                    "the elements of {name:?} are {}, which is not multiplied",
                    kind.name()
                ));
            }
        };
        let [start, end] = [range.start, range.end].map(|range| usize::try_from(range).unwrap_or(usize::MAX));
        let bytes = match map.map(|map| map(path)).transpose()? {
            Some(whole) if end <= whole.len() => whole.slice(start..end),
            Some(_) => return Err(changed()),
            None => Bytes::new(read_at(&File::open(path).map_err(io_error)?, range.start, end - start)?),
        };
        Array::new(dtype, shape.clone(), &bytes, false)
    }

    /// A quantised tensor. Each row is read as it is repacked, so the file's own bytes are never held beside the
    /// result.
    pub(super) fn weight(&self, name: &str) -> Result<QuantizedWeight> {
        let (path, Entry { name, kind, shape, range }) = self.find(Some(name))?;
        ensure!(
            kind.is_quantized(),
            Invalid,
            "{name:?} is not quantised: it is a plain array of {}",
            kind.name()
        );
        let about_it = |error: Error| Error::new(error.kind(), format!("{name:?}: {error}"));
        let block = Block::named(kind.name()).map_err(about_it)?;
        let shape = [&[1][..usize::from(shape.len() == 1)], shape].concat();
        let ((encoding, pitch), file) =
            (block.encoding(&shape).map_err(about_it)?, File::open(path).map_err(io_error)?);
        QuantizedWeight::try_from_rows(encoding, |row, unpacked| {
            block.unpack(&read_at(&file, range.start + row as u64 * pitch as u64, pitch)?, unpacked);
            Ok(())
        })
    }
}

/// All the files of a model, if `path` is named as one of several, as in `model-00002-of-00003.gguf`.
fn parts_by_name(path: &Path) -> Option<Vec<PathBuf>> {
    let (stem, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (first, digits) = stem.rsplit_once("-of-").filter(|(_, digits)| digits.len() == 5)?;
    let ((model, _), count) =
        (first.rsplit_once('-')?, digits.parse::<u16>().ok().filter(|&count| count > 1)?);
    Some(
        (1..=count)
            .map(|number| path.with_file_name(format!("{model}-{number:05}-of-{digits}.{extension}")))
            .collect(),
    )
}

fn changed() -> Error {
    error!(Io, "the file changed while it was read")
}

/// The `count` bytes of `file` from `start` on. Several threads may read one file at once.
fn read_at(file: &File, start: u64, count: usize) -> Result<Vec<u8>> {
    #[cfg(unix)]
    let read = std::os::unix::fs::FileExt::read_at;
    #[cfg(windows)]
    let read = std::os::windows::fs::FileExt::seek_read;
    let (mut bytes, mut done) = (memory::with_capacity(count)?, 0);
    bytes.resize(count, 0);
    while done < count {
        match read(file, &mut bytes[done..], start + done as u64) {
            Ok(0) => return Err(changed()),
            Ok(more) => done += more,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(io_error(cause)),
        }
    }
    Ok(bytes)
}
