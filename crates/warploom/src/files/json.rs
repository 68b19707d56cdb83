//! The JSON files of a checkpoint.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use warploom_core::{Result, ensure, error};

use super::{io_error, refuse_stand_ins};

/// A model's settings, which are all held in memory.
const LONGEST_CONFIG: u64 = 16 << 20;

/// The text of a file of up to so many bytes.
pub(super) fn read(path: &Path, longest: u64) -> Result<String> {
    let file = File::open(path).map_err(io_error)?;
    let bytes = file.metadata().map_err(io_error)?.len();
    ensure!(bytes <= longest, Unsupported, "the file has {bytes} bytes; the limit is {longest}");
    let text = io::read_to_string(file.take(longest)).map_err(io_error)?;
    refuse_stand_ins(text.as_bytes()).map(|()| text)
}

pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(Io, "the file is cut short or is not the JSON expected: {cause}"))
}

/// A file of settings. Python writes numbers there that JSON lacks, though in no setting that is read here.
pub(super) fn config(path: &Path) -> Result<Value> {
    parse(&read(path, LONGEST_CONFIG)?.replace("Infinity", "0").replace("NaN", "0"))
}
