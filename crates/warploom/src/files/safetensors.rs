//! The safetensors format, and the index of a checkpoint that is sharded over several such files.

use std::path::{Component, Path};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use warploom_core::{DType, Result, ensure, error};

use super::{Array, Bytes, choose};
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
    let TensorInfo { dtype, ref shape, data_offsets: (start, end) } = *tensors[name];
    let Some(&(_, dtype)) = CODES.iter().find(|(code, _)| *code == dtype) else {
        return Err(error!(Unsupported, "the elements of {name:?} are {dtype}, which is not multiplied"));
    };
    let data = LENGTH_BYTES + header_bytes;
    Array::new(dtype, shape.clone(), &contents.slice(data + start..data + end), false)
}

/// The chosen array's name, and the path from the index's folder to its shard.
pub(super) fn find_shard(index: &[u8], name: Option<&str>) -> Result<(String, String)> {
    let index: serde_json::Value =
        serde_json::from_slice(index.strip_prefix(b"\xef\xbb\xbf").unwrap_or(index))
            .map_err(|cause| error!(Io, "the index is cut short or is not JSON in UTF-8: {cause}"))?;
    let Some(shards) = index["weight_map"].as_object() else {
        return Err(error!(Io, "this is not a safetensors index: it has no \"weight_map\""));
    };
    let name = choose(shards.keys().map(String::as_str), name)?;
    let shard = shards[name].as_str().unwrap_or_default();
    let stays_inside =
        Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(
        stays_inside && !shard.is_empty(),
        Io,
        "the shard {} is no file in the index's folder",
        shards[name]
    );
    Ok((name.to_owned(), shard.to_owned()))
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
