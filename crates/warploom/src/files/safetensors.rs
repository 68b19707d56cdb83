//! The safetensors format, and the index of a checkpoint that is sharded over several such files.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;
use warploom_core::{DType, Result, ensure, error};

use super::{Array, Bytes, bytes, choose, io_error, refuse_pointer};
use crate::tensor::Layout;

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: usize = 8;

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

pub(super) fn decode(contents: &Bytes, name: Option<&str>) -> Result<Array> {
    let (header_bytes, metadata) = SafeTensors::read_metadata(contents).map_err(|cause| match cause {
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            error!(Io, "the file is cut short inside its header")
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            error!(
                Io,
                "the file is cut short or padded: its {} bytes are not what its header says",
                contents.len()
            )
        }
        cause => error!(Io, "this is not a sound safetensors file: {}", cause.to_string().escape_debug()),
    })?;
    let tensors = metadata.tensors();
    let name = choose(tensors.keys().map(String::as_str), name)?;
    let (data, (start, end)) = (LENGTH_BYTES + header_bytes, tensors[name].data_offsets);
    array(name, tensors[name], &contents.slice(data + start..data + end))
}

fn array(name: &str, TensorInfo { dtype, shape, .. }: &TensorInfo, data: &Bytes) -> Result<Array> {
    let Some(&(_, dtype)) = CODES.iter().find(|(code, _)| code == dtype) else {
        return Err(error!(Unsupported, "the elements of {name:?} are {dtype}, which is not multiplied"));
    };
    Array::new(dtype, shape.clone(), data, false)
}

/// The names of a file's arrays, from its header alone.
pub(super) fn names(path: &Path) -> Result<Vec<String>> {
    Ok(read_header(path)?.1.tensors().into_keys().collect())
}

/// Reads one array of a file, and none of the others. Bare exponents (E8M0) are read as bytes.
pub(super) fn read(path: &Path, name: &str) -> Result<Array> {
    let (mut file, metadata) = read_header(path)?;
    let tensors = metadata.tensors();
    let mut info = tensors[choose(tensors.keys().map(String::as_str), Some(name))?].clone();
    info.dtype = if info.dtype == Dtype::F8_E8M0 { Dtype::U8 } else { info.dtype };
    let (start, end) = info.data_offsets;
    let mut data = bytes::with_capacity(end - start)?;
    file.seek(SeekFrom::Current(start as i64)).map_err(io_error)?;
    file.take((end - start) as u64).read_to_end(&mut data).map_err(io_error)?;
    array(name, &info, &Bytes::new(data))
}

/// The header, and the file at its end.
fn read_header(path: &Path) -> Result<(File, Metadata)> {
    const LONGEST: u64 = 100_000_000;
    let (mut file, mut start) = (File::open(path).map_err(io_error)?, Vec::new());
    (&file).take(64).read_to_end(&mut start).map_err(io_error)?;
    refuse_pointer(&start)?;
    let length =
        start.first_chunk().map(|&length| u64::from_le_bytes(length)).filter(|&length| length < LONGEST);
    let length = length.ok_or_else(|| error!(Io, "this is not a safetensors file"))?;
    let mut header = Vec::new();
    file.seek(SeekFrom::Start(LENGTH_BYTES as u64)).map_err(io_error)?;
    (&file).take(length).read_to_end(&mut header).map_err(io_error)?;
    let unsound = |cause: serde_json::Error| {
        error!(Io, "its header is cut short or unsound: {}", cause.to_string().escape_debug())
    };
    let metadata: Metadata = serde_json::from_slice(&header).map_err(unsound)?;
    let size = file.metadata().map_err(io_error)?.len();
    let wanted = (LENGTH_BYTES as u64 + length).saturating_add(metadata.data_len() as u64);
    ensure!(
        wanted <= size,
        Io,
        "the file is cut short: its header calls for {wanted} bytes, and {size} are there"
    );
    Ok((file, metadata))
}

pub(super) fn json(text: &[u8]) -> Result<Value> {
    serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text))
        .map_err(|cause| error!(Io, "the file is cut short or is not JSON in UTF-8: {cause}"))
}

/// The name of each array of an index, and the path from the index's folder to its shard.
pub(super) fn shards(index: &Value) -> Result<Vec<(String, PathBuf)>> {
    let Some(shards) = index["weight_map"].as_object() else {
        return Err(error!(Io, "this is not a safetensors index: it has no \"weight_map\""));
    };
    let entry = |(name, shard): (&String, &Value)| {
        let path = Path::new(shard.as_str().unwrap_or_default());
        let stays_inside =
            path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            stays_inside && path != Path::new(""),
            Io,
            "the shard {shard} is no file in the index's folder"
        );
        Ok((name.clone(), path.to_owned()))
    };
    shards.iter().map(entry).collect()
}

/// The chosen one of an index's [`shards`].
pub(super) fn find_shard(index: &[u8], name: Option<&str>) -> Result<(String, PathBuf)> {
    let shards = shards(&json(index)?)?;
    let name = choose(shards.iter().map(|(name, _)| name.as_str()), name)?;
    Ok(shards.iter().find(|(known, _)| known == name).expect("the name is one of these").clone())
}

/// What precedes the elements of a file with one row-major array, named `result`.
pub(super) fn header(dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    let code = CODES.iter().find(|(_, known)| *known == dtype);
    let &(code, _) = code.ok_or_else(|| error!(Unsupported, "safetensors has no type for {dtype}"))?;
    let info = TensorInfo {
        dtype: code,
        shape: shape.to_vec(),
        data_offsets: (0, Layout::dense(dtype, shape)?.bytes()),
    };
    let mut text = Metadata::new(None, vec![("result".to_owned(), info)])
        .and_then(|metadata| Ok(serde_json::to_vec(&metadata)?))
        .map_err(|cause| error!(Invalid, "{cause}"))?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
