//! Lists of problems, read from CSV or drawn at random.

mod problem;
mod random;
mod row;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use warploom::Device;

use crate::failure::{Failure, Outcome};
pub(crate) use problem::{BLOCK, Extras, Kind, Problem};
pub(crate) use random::{random, wide};
pub(crate) use row::{Row, kind_of};

/// Room for the million empty rows of a spreadsheet that was formatted to its end.
const MOST_BYTES: usize = 16 << 20;
const MOST_ROWS: usize = 10_000;

/// Groups that are meant for the device of that name.
const DEVICE_GROUPS: [&str; 3] = ["cpu", "vulkan", "hip"];

/// Reads a CSV file.
pub(crate) fn read(path: &Path) -> Outcome<Vec<Row>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes));
    let rows = read.map_err(|error| error.to_string()).and_then(|_| decode(&bytes));
    rows.map_err(|why| Failure::Failed(format!("{}: {why}", path.display())))
}

fn decode(bytes: &[u8]) -> Result<Vec<Row>, String> {
    if bytes.len() > MOST_BYTES {
        return Err(format!("a suite has at most {} MiB", MOST_BYTES >> 20));
    }
    match encoding_rs::UTF_8.decode(bytes) {
        (_, _, true) => Err("it is not text in UTF-8 or UTF-16; save it as \"CSV UTF-8\"".into()),
        (text, ..) => parse(&text),
    }
}

pub(crate) fn parse(text: &str) -> Result<Vec<Row>, String> {
    let mut rows: Vec<Row> = Vec::new();
    table::for_each_line(text, |cells| {
        if rows.len() == MOST_ROWS {
            return Err(format!("a suite has at most {MOST_ROWS} problems"));
        }
        let row = Row::parse(&cells)?;
        // Of merged cells, a spreadsheet saves only the first.
        if let Some(above) = rows.last().filter(|above| kind_of(&above.group).is_some() && row.is_in("")) {
            return Err(format!("its group is empty; write {:?} again, or another name", above.group));
        }
        rows.push(row);
        Ok(())
    })?;
    if rows.is_empty() { Err("it lists no problems".into()) } else { Ok(rows) }
}

/// The rows of the named groups. With no name, those of the device's own group, or else those of no device's.
pub(crate) fn select(mut rows: Vec<Row>, groups: &[String], device: &Device) -> Outcome<Vec<Row>> {
    let has = |group: &str| rows.iter().any(|row| row.is_in(group));
    if let Some(unknown) = groups.iter().find(|group| !has(group)) {
        let known = Vec::from_iter(rows.iter().map(|row| &row.group).collect::<BTreeSet<_>>());
        return Err(Failure::Usage(format!("the suite has no group {unknown:?}; it has {known:?}")));
    }
    let is_for_a_device = |row: &Row| DEVICE_GROUPS.iter().any(|group| row.is_in(group));
    let own = DEVICE_GROUPS.into_iter().find(|group| device.to_string().starts_with(group) && has(group));
    let are_all_for_devices = rows.iter().all(is_for_a_device);
    rows.retain(|row| match own {
        _ if !groups.is_empty() => groups.iter().any(|group| row.is_in(group)),
        Some(own) => row.is_in(own),
        None => are_all_for_devices || !is_for_a_device(row),
    });
    Ok(rows)
}
