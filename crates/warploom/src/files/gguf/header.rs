//! The header of one GGUF file: its tensors, and its place among the files of a split model.

use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{
    GGUF_MAX_METADATA_COUNT, GGUF_MAX_METADATA_SIZE, GGUF_MAX_TENSOR_COUNT, GGUFTensorType, Metadata,
    TensorInfo,
};
use warploom_core::{Error, Result, ensure, error};

use crate::files::{io_error, refuse_stand_ins};

pub(super) const MAGIC: &[u8] = b"GGUF";
/// The format's limit on the bytes of a setting's key.
const LONGEST_KEY: u64 = 65535;

/// One tensor of a file.
#[derive(Debug)]
pub(super) struct Entry {
    pub name: String,
    pub kind: GGUFTensorType,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    /// Its bytes in the file.
    pub place: Range<u64>,
}

/// A header that has been checked against its file's size.
pub(super) struct Header {
    pub entries: Vec<Entry>,
    /// The file's index among its model's files, and their number.
    pub split: [u64; 2],
}

impl Header {
    /// Reads it from the start of a `file` of `size` bytes.
    pub(super) fn read(file: impl Read + Seek, size: u64) -> Result<Self> {
        let mut file = BufReader::new(file);
        let [tensors, settings] = counts(&mut file)?;
        let metadata = layout_settings(&mut file, settings, size)?;
        let alignment = metadata.tensor_alignment().map_err(refusal)? as u64;
        let split =
            [("split.no", 0), ("split.count", 1)].map(|(key, usual)| metadata.get_u64(key).unwrap_or(usual));

        let mut infos = Vec::new();
        for _ in 0..tensors {
            infos
                .try_reserve(1)
                .map_err(|_| error!(OutOfMemory, "there is no memory for {tensors} tensors"))?;
            infos.push(TensorInfo::read_from(&mut file).map_err(refusal)?);
        }
        let data = file.stream_position().map_err(io_error)?.next_multiple_of(alignment);
        let entries = infos.into_iter().map(|info| Entry::new(info, data, size)).collect::<Result<_>>()?;
        Ok(Self { entries, split })
    }
}

/// Reads `count` settings from a `file` of `size` bytes, and keeps those that say where its tensors are. The library
/// refuses keys that real files have, such as `gpt-oss.block_count`, so it gets each value under a key that it takes.
fn layout_settings(file: impl Read, count: u64, size: u64) -> Result<Metadata> {
    const KEPT: [&str; 3] = ["general.alignment", "split.no", "split.count"];
    // A byte of the file becomes at most one value, so a small file cannot ask for much memory.
    let room = usize::try_from(size).unwrap_or(usize::MAX).saturating_mul(128).saturating_add(1 << 20);
    let (mut file, mut kept) = (file.take(GGUF_MAX_METADATA_SIZE as u64), Metadata::new());
    for _ in 0..count {
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(|cause| refusal(GGUFError::Io(cause)))?;
        let length = u64::from_le_bytes(length);
        ensure!(
            length <= LONGEST_KEY,
            Io,
            "its header is damaged or beyond the limits: a key has {length} bytes"
        );
        let mut key = vec![0; length as usize];
        file.read_exact(&mut key).map_err(|cause| refusal(GGUFError::Io(cause)))?;

        let key = KEPT.into_iter().find(|kept| kept.as_bytes() == key).unwrap_or("other");
        let start = [&(key.len() as u64).to_le_bytes()[..], key.as_bytes()].concat();
        let (mut setting, most) = (start.as_slice().chain(&mut file), GGUF_MAX_METADATA_SIZE);
        let setting =
            Metadata::read_from_with_limits(&mut setting, 1, most, room.min(most)).map_err(refusal)?;
        if let Some(value) = setting.get(key).filter(|_| KEPT.contains(&key)) {
            kept.insert(key.into(), value.clone());
        }
    }
    Ok(kept)
}

/// The numbers of tensors and of settings, from the first bytes of `file`. The library would refuse version 2, which
/// differs from 3 only in that it is always little-endian.
fn counts(file: &mut impl Read) -> Result<[u64; 2]> {
    let mut start = Vec::new();
    file.take(24).read_to_end(&mut start).map_err(io_error)?;
    refuse_stand_ins(&start)?;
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
        Ok(Self { name, kind, shape, place: start..end })
    }
}

fn cut_short() -> Error {
    error!(Io, "the file is cut short inside its header")
}

fn refusal(cause: GGUFError) -> Error {
    match cause {
        GGUFError::UnexpectedEof => cut_short(),
        GGUFError::Io(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        GGUFError::Io(cause) => io_error(cause),
        GGUFError::Format(text) if text.contains("tensor type") => {
            error!(Unsupported, "it has blocks of a type that this release does not know ({text})")
        }
        cause => error!(Io, "its header is damaged or beyond the limits: {:.300}", cause.to_string()),
    }
}
