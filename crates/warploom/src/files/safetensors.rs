//! The safetensors format: a header's length, a header of JSON, and the arrays' bytes with no gap.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use warploom_core::{DType, Result, ensure, error, memory};

use super::memo::{Memo, Stamp};
use super::{Array, Bytes, choose, io_error, json, refuse_failed_download};
use crate::tensor::Layout;

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: usize = 8;
/// The format's own limit.
pub(super) const LONGEST_HEADER: u64 = 100_000_000;
/// The name of the array in a file that Warploom writes.
pub(super) const RESULT: &str = "result";

/// The first row of a type is the one read or written.
const CODES: [(Dtype, DType); 13] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F32, DType::TF32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::F8_E5M2, DType::E5M2),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I64, DType::I64),
];

/// The format has no signature, but its header is a JSON object. Hub caches keep files without extensions.
pub(super) fn has_header(contents: &[u8]) -> bool {
    matches!(contents, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// A file's header, which has been checked against the file's size.
#[derive(Debug)]
struct Header {
    metadata: Metadata,
    /// Where the first array starts.
    data: usize,
}

impl Header {
    /// Reads the header from the start of a file of `size` bytes.
    fn read(mut file: impl Read, size: u64) -> Result<Self> {
        let cut = || error!(Io, "the file is cut short inside its header");
        let mut length = [0; LENGTH_BYTES];
        file.read_exact(&mut length).map_err(|_| cut())?;
        let length = u64::from_le_bytes(length);
        ensure!(
            length <= LONGEST_HEADER,
            Io,
            "this is not a safetensors file: its header would have {length} bytes, and the limit is {LONGEST_HEADER}"
        );
        let data = LENGTH_BYTES + length as usize;
        let present = size.checked_sub(data as u64).ok_or_else(cut)?;
        json::expect_room(length)?;
        let mut text = Vec::new();
        file.take(length).read_to_end(&mut text).map_err(io_error)?;
        let metadata: Metadata =
            serde_json::from_slice(&text).map_err(|cause| error!(Io, "its header is damaged: {cause}"))?;
        let wanted = metadata.data_len() as u64;
        let fault = if present < wanted { "is cut short" } else { "is too long" };
        ensure!(
            present == wanted,
            Io,
            "the file {fault}: its arrays take {wanted} bytes, and {present} are there"
        );
        Ok(Self { metadata, data })
    }

    /// Reads the header of `file`, whose position is its start, and reads none of the arrays.
    fn of(file: &File) -> Result<Self> {
        let mut start = Vec::new();
        file.take(64).read_to_end(&mut start).map_err(io_error)?;
        refuse_failed_download(&start)?;
        Self::read(start.chain(file), file.metadata().map_err(io_error)?.len())
    }

    /// Opens a shard, whose header an earlier call may have parsed.
    fn open(path: &Path) -> Result<(Arc<Self>, File)> {
        static PARSED: Memo<Stamp, Header> = Memo::new();
        let file = File::open(path).map_err(io_error)?;
        let stamp = Stamp::of(path, &file.metadata().map_err(io_error)?);
        Ok((PARSED.get(stamp, || Self::of(&file))?, file))
    }

    /// The wanted array or the only one: its name, what it is, and where it lies in the file.
    fn find(&self, name: Option<&str>) -> Result<(String, &TensorInfo, Range<usize>)> {
        let name = match name.filter(|name| self.metadata.info(name).is_some()) {
            Some(name) => name.to_owned(),
            None => choose(self.metadata.offset_keys().iter().map(String::as_str), name)?.to_owned(),
        };
        let info = self.metadata.info(&name).expect("the name is one of the header's");
        let (start, end) = info.data_offsets;
        Ok((name, info, self.data + start..self.data + end))
    }
}

/// A whole file, in memory or mapped.
#[derive(Debug)]
pub(super) struct Safetensors {
    header: Header,
    contents: Bytes,
}

impl Safetensors {
    pub(super) fn new(contents: Bytes) -> Result<Self> {
        refuse_failed_download(&contents)?;
        Ok(Self { header: Header::read(&*contents, contents.len() as u64)?, contents })
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.header.metadata.offset_keys()
    }

    pub(super) fn array(&self, name: Option<&str>) -> Result<Array> {
        let (name, info, range) = self.header.find(name)?;
        array(&name, info.dtype, &info.shape, &self.contents.slice(range))
    }
}

pub(super) fn names_in(path: &Path) -> Result<Vec<String>> {
    Ok(Header::open(path)?.0.metadata.offset_keys())
}

/// The names of the arrays in `file`, whose position is its start.
pub(super) fn names_of(file: &File) -> Result<Vec<String>> {
    Ok(Header::of(file)?.metadata.offset_keys())
}

/// An array's type, unless it is of no [`DType`], and its size in bytes. Only the header is read.
pub(super) fn measure(path: &Path, name: &str) -> Result<(Option<DType>, usize)> {
    let (header, _) = Header::open(path)?;
    let (_, info, range) = header.find(Some(name))?;
    Ok((CODES.iter().find(|(code, _)| *code == info.dtype).map(|&(_, dtype)| dtype), range.len()))
}

/// One array of the file at `path`, whose mapped `contents` it shares.
pub(super) fn take(path: &Path, name: &str, contents: &Bytes) -> Result<Array> {
    let (header, _) = Header::open(path)?;
    let (_, info, range) = header.find(Some(name))?;
    ensure!(range.end <= contents.len(), Io, "the file changed while it was read");
    array(name, info.dtype, &info.shape, &contents.slice(range))
}

/// Reads one array of a file, and none of the others.
pub(super) fn read(path: &Path, name: &str) -> Result<Array> {
    read_as(path, name, |code| code)
}

/// Reads one tensor of a quantised layer. Bare exponents (E8M0) are read as bytes.
pub(super) fn read_part(path: &Path, name: &str) -> Result<Array> {
    read_as(path, name, |code| if code == Dtype::F8_E8M0 { Dtype::U8 } else { code })
}

fn read_as(path: &Path, name: &str, meaning: fn(Dtype) -> Dtype) -> Result<Array> {
    let (header, mut file) = Header::open(path)?;
    let (_, info, range) = header.find(Some(name))?;
    let mut data = memory::with_capacity(range.len())?;
    file.seek(SeekFrom::Start(range.start as u64)).map_err(io_error)?;
    file.take(range.len() as u64).read_to_end(&mut data).map_err(io_error)?;
    array(name, meaning(info.dtype), &info.shape, &Bytes::new(data))
}

fn array(name: &str, code: Dtype, shape: &[usize], data: &Bytes) -> Result<Array> {
    let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) else {
        return Err(error!(Unsupported, "the elements of {name:?} are {code}, which is not multiplied"));
    };
    Array::new(dtype, shape.to_vec(), data, false)
}

/// What precedes the elements of a file with one row-major array, named [`RESULT`].
pub(super) fn header(dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    let code = CODES.iter().find(|(_, known)| *known == dtype);
    let &(code, _) = code.ok_or_else(|| error!(Unsupported, "safetensors has no type for {dtype}"))?;
    let info = TensorInfo {
        dtype: code,
        shape: shape.to_vec(),
        data_offsets: (0, Layout::dense(dtype, shape)?.bytes()),
    };
    let mut text = Metadata::new(None, vec![(RESULT.to_owned(), info)])
        .and_then(|metadata| Ok(serde_json::to_vec(&metadata)?))
        .map_err(|cause| error!(Invalid, "{cause}"))?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
