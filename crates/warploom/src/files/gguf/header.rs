//! The header of one GGUF file: its tensors, and its place among the files of a split model.

use std::fmt::Display;
use std::io::{self, BufReader, Read, Seek, Take};
use std::ops::Range;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{
    GGUF_MAX_DIMENSIONS, GGUF_MAX_METADATA_COUNT, GGUF_MAX_METADATA_KEY_LENGTH,
    GGUF_MAX_METADATA_NESTING_DEPTH, GGUF_MAX_METADATA_SIZE, GGUF_MAX_TENSOR_COUNT,
    GGUF_MAX_TENSOR_NAME_LENGTH, GGUFTensorType, GGUFValueType, Metadata, MetadataValue, TensorInfo,
};
use warploom_core::{Error, Result, ensure, error};

use crate::files::{io_error, refuse_failed_download};

pub(super) const MAGIC: &[u8] = b"GGUF";

/// One tensor of a file.
#[derive(Debug)]
pub(super) struct Entry {
    pub name: String,
    pub kind: GGUFTensorType,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    /// Its bytes in the file.
    pub range: Range<u64>,
}

/// A header that has been checked against its file's size.
pub(super) struct Header {
    pub entries: Vec<Entry>,
    /// The file's index among its model's files, and their number.
    pub split: [u64; 2],
}

impl Header {
    /// Reads the header from the start of a `file` of `size` bytes.
    pub(super) fn read(file: impl Read + Seek, size: u64) -> Result<Self> {
        let mut file = BufReader::new(file);
        let [tensors, settings] = counts(&mut file)?;
        let metadata = layout_settings(&mut file, settings)?;
        let alignment = metadata.tensor_alignment().map_err(refusal)? as u64;
        let split =
            [("split.no", 0), ("split.count", 1)].map(|(key, usual)| metadata.get_u64(key).unwrap_or(usual));

        let mut infos = Vec::new();
        for _ in 0..tensors {
            infos
                .try_reserve(1)
                .map_err(|_| error!(OutOfMemory, "there is no memory for {tensors} tensors"))?;
            infos.push(read_tensor(&mut file)?);
        }
        let data = file.stream_position().map_err(io_error)?.next_multiple_of(alignment);
        let entries = infos.into_iter().map(|info| Entry::new(info, data, size)).collect::<Result<_>>()?;
        Ok(Self { entries, split })
    }
}

/// Reads `count` settings from `file`, and keeps those that say where its tensors are. The others are skipped, since
/// the library refuses some that real files have, such as the key `gpt-oss.block_count` or a token that is not UTF-8.
fn layout_settings(file: impl Read, count: u64) -> Result<Metadata> {
    const KEPT: [&str; 3] = ["general.alignment", "split.no", "split.count"];
    let (mut file, mut kept) = (file.take(GGUF_MAX_METADATA_SIZE as u64), Metadata::new());
    for _ in 0..count {
        let key = read_text(&mut file, "key", GGUF_MAX_METADATA_KEY_LENGTH)?;
        let kind = read_value_type(&mut file)?;
        match KEPT.into_iter().find(|kept| kept.as_bytes() == key) {
            Some(key) if kind.is_variable_size() => return Err(damaged(format_args!("{key} is no number"))),
            Some(key) => kept.insert(key.into(), MetadataValue::read_from(&mut file, kind).map_err(refusal)?),
            None => skip_values(&mut file, kind, 1, 0)?,
        }
    }
    Ok(kept)
}

/// Skips `count` values of one `kind`, which lie within `depth` arrays.
fn skip_values(file: &mut Take<impl Read>, kind: GGUFValueType, count: u64, depth: usize) -> Result<()> {
    // A string or an array takes at least the 8 bytes of its length.
    let bytes = count.saturating_mul(kind.size_in_bytes().unwrap_or(8) as u64);
    if bytes > file.limit() || depth > GGUF_MAX_METADATA_NESTING_DEPTH {
        return Err(damaged("its settings are too large, or nested too deeply"));
    }
    if !kind.is_variable_size() {
        let skipped = io::copy(&mut file.take(bytes), &mut io::sink()).map_err(io_error)?;
        return if skipped == bytes { Ok(()) } else { Err(cut_short()) };
    }
    for _ in 0..count {
        let element = if kind == GGUFValueType::Array { read_value_type(file)? } else { GGUFValueType::U8 };
        let length = u64::from_le_bytes(read_bytes(file)?);
        skip_values(file, element, length, depth + 1)?;
    }
    Ok(())
}

/// Reads one tensor's description. The library would refuse one with no axes, which ggml takes as a single element.
fn read_tensor(file: &mut impl Read) -> Result<TensorInfo> {
    let name = String::from_utf8(read_text(file, "name", GGUF_MAX_TENSOR_NAME_LENGTH)?).map_err(damaged)?;
    let axes = u32::from_le_bytes(read_bytes(file)?);
    if axes as usize > GGUF_MAX_DIMENSIONS {
        return Err(damaged(format_args!("{name:?} has {axes} axes")));
    }
    let sizes = (0..axes).map(|_| read_bytes(file).map(u64::from_le_bytes)).collect::<Result<Vec<_>>>()?;
    let (kind, offset) = (u32::from_le_bytes(read_bytes(file)?), u64::from_le_bytes(read_bytes(file)?));
    let with_an_axis = if sizes.is_empty() { vec![1] } else { sizes.clone() };
    TensorInfo::new(name.clone(), with_an_axis, kind, offset).validate().map_err(refusal)?;
    Ok(TensorInfo::new(name, sizes, kind, offset))
}

fn read_bytes<const N: usize>(file: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map_err(|cause| refusal(GGUFError::Io(cause)))?;
    Ok(bytes)
}

fn read_value_type(file: &mut impl Read) -> Result<GGUFValueType> {
    GGUFValueType::from_u32(u32::from_le_bytes(read_bytes(file)?)).map_err(refusal)
}

/// Reads a string of at most `longest` bytes. A refusal calls it a `what`.
fn read_text(file: &mut impl Read, what: &str, longest: usize) -> Result<Vec<u8>> {
    let length = u64::from_le_bytes(read_bytes(file)?);
    if length > longest as u64 {
        return Err(damaged(format_args!("a {what} has {length} bytes")));
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text).map_err(|cause| refusal(GGUFError::Io(cause)))?;
    Ok(text)
}

/// The numbers of tensors and of settings, from the first bytes of `file`. The library would refuse version 2, which
/// differs from 3 only in that it is always little-endian.
fn counts(file: &mut impl Read) -> Result<[u64; 2]> {
    let mut start = Vec::new();
    file.take(24).read_to_end(&mut start).map_err(io_error)?;
    refuse_failed_download(&start)?;
    let is_gguf = start.starts_with(MAGIC) || MAGIC.starts_with(&start);
    ensure!(
        is_gguf,
        Io,
        "this is not a GGUF file: it starts with \"{}\"",
        start[..start.len().min(4)].escape_ascii()
    );
    let (&[_, version], &[_, tensors, settings]) =
        (&start.as_chunks().0[..start.len().min(8) / 4], start.as_chunks().0)
    else {
        return Err(cut_short());
    };
    let version = u32::from_le_bytes(version);
    ensure!(
        !matches!(version.swap_bytes(), 1..=3),
        Unsupported,
        "this GGUF file is big-endian, which is not read"
    );
    ensure!(matches!(version, 2 | 3), Unsupported, "this is version {version} of GGUF, but 2 and 3 are read");
    let counts = [tensors, settings].map(u64::from_le_bytes);
    let limits = [("tensors", GGUF_MAX_TENSOR_COUNT), ("settings", GGUF_MAX_METADATA_COUNT)];
    for (count, (what, limit)) in counts.into_iter().zip(limits) {
        ensure!(count <= limit, Io, "its header lists {count} {what}, and the limit is {limit}");
    }
    Ok(counts)
}

impl Entry {
    /// The tensor that `info` describes, in a file of `size` bytes whose tensors start at byte `data`.
    fn new(info: TensorInfo, data: u64, size: u64) -> Result<Self> {
        let kind = GGUFTensorType::from_u32(info.tensor_type).map_err(refusal)?;
        let bytes = kind.checked_calculate_size(info.element_count()).unwrap_or(u64::MAX);
        let (name, start) = (info.name, data.saturating_add(info.offset));
        let end = start.saturating_add(bytes);
        ensure!(end <= size, Io, "the file is cut short: {name:?} ends at byte {end}, and {size} are there");
        let shape = info.dimensions.iter().rev().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
        Ok(Self { name, kind, shape, range: start..end })
    }
}

fn cut_short() -> Error {
    error!(Io, "the file is cut short inside its header")
}

fn damaged(how: impl Display) -> Error {
    error!(Io, "its header is damaged or beyond the limits: {:.300}", how.to_string())
}

fn refusal(cause: GGUFError) -> Error {
    match cause {
        GGUFError::UnexpectedEof => cut_short(),
        GGUFError::Io(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        GGUFError::Io(cause) => io_error(cause),
        GGUFError::Format(text) if text.contains("tensor type") => {
            error!(Unsupported, "it has blocks of a type that this release does not know ({text})")
        }
        cause => damaged(cause),
    }
}
