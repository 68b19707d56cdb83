//! The JSON files of a checkpoint.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use warploom_core::{Result, ensure, error, memory};

use super::{io_error, refuse_failed_download};

/// The most bytes that a file of settings may have, since it is held in memory whole.
const LONGEST_CONFIG: u64 = 16 << 20;

/// Refuses JSON of this `length` unless there is memory to parse it, since the parser aborts when it runs out.
pub(super) fn expect_room(length: u64) -> Result<()> {
    // Two bytes of a list make a value of 32, and a growing vector holds up to twice what it needs.
    const GROWTH: u64 = 32;
    // The compiler may drop an allocation that is never used.
    let room = memory::with_capacity::<u8>(usize::try_from(GROWTH * length).unwrap_or(usize::MAX));
    std::hint::black_box(room)
        .map(drop)
        .map_err(|_| error!(OutOfMemory, "there is no memory to parse {length} bytes of JSON"))
}

/// The text of a file of up to `longest` bytes.
pub(super) fn read(path: &Path, longest: u64) -> Result<String> {
    let file = File::open(path).map_err(io_error)?;
    let bytes = file.metadata().map_err(io_error)?.len();
    ensure!(bytes <= longest, Unsupported, "the file has {bytes} bytes; the limit is {longest}");
    expect_room(bytes)?;
    let text = io::read_to_string(file.take(longest)).map_err(io_error)?;
    refuse_failed_download(text.as_bytes()).map(|()| text)
}

pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(Io, "the file is cut short or is not the JSON expected: {cause}"))
}

/// A file of settings. Python writes numbers there that JSON lacks, though in no setting that is read here.
pub(super) fn config(path: &Path) -> Result<Value> {
    parse(&read(path, LONGEST_CONFIG)?.replace("Infinity", "0").replace("NaN", "0"))
}
