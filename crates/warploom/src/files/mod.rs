//! Arrays in `.npy`, `.npz`, safetensors and GGUF files, and the [`Manifest`] of a product's kernels. Needs the `files`
//! feature.
//!
//! ```
//! use warploom::TensorView;
//! use warploom::files::{ArrayFile, Destination};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("x.npy");
//! Destination::create(&path)?.write(TensorView::from_slice(&[1_u8, 2, 3, 4, 5, 6], [2, 3])?)?;
//!
//! let x = ArrayFile::read(&path)?.array(None)?;
//! assert_eq!(x.view()?.t().to_vec::<u8>()?, [1, 4, 2, 5, 3, 6]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bytes;
mod checkpoint;
mod destination;
mod gguf;
mod json;
pub(crate) mod manifest;
mod memo;
mod npy;
mod npz;
mod output;
mod safetensors;
mod shards;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use warploom_core::{DType, Error, Result, ensure, error};

use crate::TensorView;
use crate::tensor::Layout;
use bytes::Bytes;
pub use checkpoint::{QuantizedLayer, QuantizedLayers, load_quantized};
pub use destination::Destination;
use gguf::Gguf;
pub use gguf::{GgufTensor, gguf_tensors};
pub use manifest::Manifest;
use npz::Npz;
#[doc(hidden)]
pub use output::{Lines, Output, Recogniser};
use safetensors::Safetensors;
use shards::Shards;

const FORMATS: &str = ".npy, .npz, .safetensors, .safetensors.index.json and .gguf";

/// An opened `.npy`, `.npz`, safetensors or GGUF file, or a safetensors checkpoint given by its folder or its index.
#[derive(Clone, Debug)]
pub struct ArrayFile {
    path: PathBuf,
    contents: Contents,
    /// Takes an array from a shard, as this file was opened.
    from_shard: fn(&Path, &str) -> Result<Array>,
    /// Maps a file, if this one was mapped.
    map: Option<fn(&Path) -> Result<Bytes>>,
    untyped_bytes: Option<DType>,
}

#[derive(Clone, Debug)]
enum Contents {
    Npy(Bytes),
    Npz(Npz),
    Safetensors(Arc<Safetensors>),
    Checkpoint(Arc<Shards>),
    Gguf(Arc<Gguf>),
}

impl Contents {
    fn open(path: &Path, load: fn(&Path) -> Result<Bytes>) -> Result<Self> {
        if path.is_dir() || has_extension(path, "json") {
            return Shards::open(path).map(Self::Checkpoint);
        }
        if gguf::is_gguf(path) {
            return Gguf::open(path).map(Self::Gguf);
        }
        let bytes = load(path)?;
        refuse_failed_download(&bytes)?;
        if bytes.starts_with(npy::MAGIC) {
            Ok(Self::Npy(bytes))
        } else if bytes.starts_with(npz::MAGIC) && !safetensors::has_header(&bytes) {
            Npz::new(bytes).map(Self::Npz)
        } else if safetensors::has_header(&bytes) || has_extension(path, "safetensors") {
            Safetensors::new(bytes).map(Arc::new).map(Self::Safetensors)
        } else {
            Err(error!(Io, "this is not an array file; the formats that are read are {FORMATS}"))
        }
    }
}

impl ArrayFile {
    /// Reads the whole file into memory. Of a checkpoint or a GGUF file, each array is read when it is taken.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(path.as_ref(), None, safetensors::read)
    }

    /// Maps the file into memory, so that only the arrays in use are read and none is copied. A compressed
    /// or byte-swapped array is still decoded into memory.
    ///
    /// # Safety
    ///
    /// Nothing may write to the file, or to a checkpoint's shards, while this value or an [`Array`] from it lives.
    /// Replacing the file by renaming another over it, as [`Destination`] does, is fine.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: only this file and its shards are given to it, and the caller keeps them unchanged.
        const MAP: fn(&Path) -> Result<Bytes> = |path| unsafe { Bytes::map(path) };
        Self::open(path.as_ref(), Some(MAP), |shard, name| safetensors::take(shard, name, &MAP(shard)?))
    }

    fn open(
        path: &Path,
        map: Option<fn(&Path) -> Result<Bytes>>,
        from_shard: fn(&Path, &str) -> Result<Array>,
    ) -> Result<Self> {
        let contents =
            Contents::open(path, map.unwrap_or(Bytes::read)).map_err(|error| prefix_path(path, &error))?;
        Ok(Self { path: path.to_owned(), contents, from_shard, map, untyped_bytes: None })
    }

    /// Says what untyped single bytes are. NumPy saves fp8 so, and without this such an array is an error.
    #[must_use]
    pub fn untyped_bytes_as(self, dtype: DType) -> Self {
        Self { untyped_bytes: Some(dtype), ..self }
    }

    /// The names of its arrays. The array of a `.npy` file has none.
    pub fn names(&self) -> Vec<String> {
        match &self.contents {
            Contents::Npy(_) => Vec::new(),
            Contents::Npz(archive) => archive.names().map(str::to_owned).collect(),
            Contents::Safetensors(file) => file.names(),
            Contents::Checkpoint(shards) => shards.names().map(str::to_owned).collect(),
            Contents::Gguf(model) => model.names().map(str::to_owned).collect(),
        }
    }

    /// The array of that name, or the file's only array.
    ///
    /// # Errors
    ///
    /// If the file is damaged, if its elements are of no [`DType`], or if `name` does
    /// not pick one array. The message then lists the names.
    pub fn array(&self, name: Option<&str>) -> Result<Array> {
        self.decode(name).map_err(|error| prefix_path(&self.path, &error))
    }

    fn decode(&self, name: Option<&str>) -> Result<Array> {
        match (&self.contents, name) {
            (Contents::Npy(bytes), None) => npy::decode(bytes, self.untyped_bytes),
            (Contents::Npy(_), Some(name)) => {
                Err(error!(Invalid, "a .npy file holds one array, with no name; leave out {name:?}"))
            }
            (Contents::Npz(archive), _) => npy::decode(&archive.member(name)?, self.untyped_bytes),
            (Contents::Safetensors(file), _) => file.array(name),
            (Contents::Checkpoint(shards), _) => shards.read(name, self.from_shard),
            (Contents::Gguf(model), _) => model.array(name, self.map),
        }
    }
}

/// An array from a file: densely packed, native-endian elements, which need not be aligned.
#[derive(Clone, Debug)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    is_column_major: bool,
    is_untyped: bool,
    bytes: Bytes,
}

impl Array {
    /// Borrows the elements. Those of a column-major `.npy` file have transposed strides, and booleans are
    /// [`DType::U8`].
    pub fn view(&self) -> Result<TensorView<'_>> {
        let view = TensorView::from_bytes(&self.bytes, self.dtype, &self.shape)?;
        if !self.is_column_major {
            return Ok(view);
        }
        let stride = |axis: usize| self.shape[..axis].iter().product::<usize>().cast_signed();
        view.as_strided(&self.shape, (0..self.shape.len()).map(stride).collect::<Vec<_>>(), 0)
    }

    /// The elements as one axis, in the file's order. Uploading these keeps [`view`](Self::view)'s strides valid.
    #[doc(hidden)]
    pub fn stored(&self) -> Result<TensorView<'_>> {
        TensorView::from_bytes(&self.bytes, self.dtype, [self.shape.iter().product()])
    }

    /// Whether the file gives only the elements' size, as NumPy's do for bf16 and fp8. Two bytes are taken
    /// as bf16, and one as [`ArrayFile::untyped_bytes_as`] says.
    #[doc(hidden)]
    pub fn is_untyped(&self) -> bool {
        self.is_untyped
    }

    /// Takes a row-major array from the start of `data`.
    fn new(dtype: DType, shape: Vec<usize>, data: &Bytes, is_big_endian: bool) -> Result<Self> {
        let (wanted, present) = (Layout::dense(dtype, &shape)?.bytes(), data.len());
        ensure!(
            wanted <= present,
            Io,
            "the file is cut short: {dtype} {shape:?} takes {wanted} bytes, and {present} are there"
        );
        let mut bytes = data.slice(0..wanted);
        if is_big_endian != cfg!(target_endian = "big") {
            bytes = bytes::swapped(&bytes, dtype)?;
        }
        Ok(Self { dtype, shape, is_column_major: false, is_untyped: false, bytes })
    }
}

/// The name that is wanted, or the only one. A refusal lists the names, those most like `wanted` first.
fn choose<'a>(names: impl IntoIterator<Item = &'a str>, wanted: Option<&str>) -> Result<&'a str> {
    const MOST_LISTED: usize = 24;
    let mut names: Vec<_> = names.into_iter().collect();
    let mut matches = names.iter().filter(|&&name| wanted.is_none_or(|wanted| wanted == name));
    if let (Some(name), None) = (matches.next(), matches.next()) {
        return Ok(name);
    }
    ensure!(!names.is_empty(), Io, "the file holds no arrays");

    let likeness = |name: &str| {
        let (name, wanted) = (name.as_bytes(), wanted.unwrap_or_default().as_bytes());
        let same = |(a, b): &(&u8, &u8)| a.eq_ignore_ascii_case(b);
        name.iter().zip(wanted).take_while(same).count()
            + name.iter().rev().zip(wanted.iter().rev()).take_while(same).count()
    };
    names.sort_by_cached_key(|&name| (std::cmp::Reverse(likeness(name)), name));
    let listed: Vec<_> = names.iter().take(MOST_LISTED).map(|name| format!("{name:.200}")).collect();
    let mut list = listed.join(", ");
    if names.len() > MOST_LISTED {
        list += &format!(" and {} more", names.len() - MOST_LISTED);
    }
    Err(match wanted {
        Some(wanted) => error!(Invalid, "no array is named {wanted:?}; the arrays are {list}"),
        None => error!(Invalid, "the file holds {} arrays, so name one of {list}", names.len()),
    })
}

/// Refuses what a failed download leaves in a file's place.
fn refuse_failed_download(start: &[u8]) -> Result<()> {
    ensure!(!start.is_empty(), Io, "the file is empty");
    let is_pointer = start.starts_with(b"version https://git-lfs");
    ensure!(!is_pointer, Io, "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`");
    let is_page = start.get(..9).is_some_and(|start| start.eq_ignore_ascii_case(b"<!doctype"));
    ensure!(!is_page, Io, "this is a web page, not the data; download the raw file");
    Ok(())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Puts the file's path in front of the message. Either may quote the file, so control characters are escaped.
fn prefix_path(path: &Path, error: &Error) -> Error {
    let shown =
        |letter: char| if letter.is_control() { letter.escape_debug().collect() } else { letter.to_string() };
    Error::new(error.kind(), format!("{}: {error}", path.display()).chars().map(shown).collect::<String>())
}

/// Puts only the file's name in front of the message, for one of the files of a checkpoint that is named already.
fn prefix_file_name(path: &Path, error: &Error) -> Error {
    prefix_path(path.file_name().map_or(path, Path::new), error)
}

fn io_error(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::OutOfMemory => error!(OutOfMemory, "{error}"),
        _ => error!(Io, "{error}"),
    }
}
