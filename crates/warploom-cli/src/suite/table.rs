//! A suite's columns and cells, in a CSV file as a spreadsheet saves it.

use csv::{Reader, ReaderBuilder, StringRecord, Trim};
use warploom::Plan;

pub(super) const COLUMNS: [&str; 10] =
    ["group", "batch", "m", "n", "k", "dtype", "layout", "epilogue", "weight", "plan"];
const NEEDED: [&str; 4] = ["m", "n", "k", "dtype"];
/// A column of free text.
const NOTES: &str = "notes";

const SEPARATORS: [u8; 3] = *b",;\t";
/// The lines among which the header is looked for.
const FIRST_LINES: usize = 100;
/// In bytes. Each cell takes memory, however empty it is.
const LONGEST_LINE: usize = 1 << 16;

/// The cells of one line, by their columns' names.
pub(super) struct Cells<'a> {
    names: &'a [String],
    record: &'a StringRecord,
}

impl Cells<'_> {
    /// It is empty if the column is absent.
    pub(super) fn get(&self, name: &str) -> &str {
        let position = self.names.iter().position(|known| known == name);
        position.and_then(|position| self.record.get(position)).unwrap_or_default()
    }

    /// A plan holds commas, which in the last column need no quotes.
    pub(super) fn plan(&self) -> String {
        let beyond = self.record.iter().skip(self.names.len());
        [self.get("plan")]
            .into_iter()
            .chain(beyond)
            .collect::<Vec<_>>()
            .join(",")
            .trim_end_matches(',')
            .into()
    }

    /// Elsewhere, the rest of a plan without quotes would pass for a note or a group's name.
    fn expect_whole_plan(&self) -> Result<(), String> {
        let next =
            self.names.iter().skip_while(|name| *name != "plan").nth(1).map_or("", |name| self.get(name));
        match next.contains('=') && !self.get("plan").is_empty() && next.parse::<Plan>().is_ok() {
            true => Err(format!("{next:.40?} looks like the rest of the plan; put a plan in quotes")),
            false => Ok(()),
        }
    }

    /// Unnamed columns before the first named one are a margin, or the index that pandas writes.
    fn expect_no_strays(&self) -> Result<(), String> {
        let first = self.names.iter().take_while(|name| name.is_empty()).count();
        let end =
            if self.names.last().is_some_and(|name| name == "plan") { self.names.len() } else { usize::MAX };
        let is_stray = |&(position, cell): &(usize, &str)| {
            !cell.is_empty() && self.names.get(position).is_none_or(String::is_empty)
        };
        let stray = self.record.iter().enumerate().take(end).skip(first).find(is_stray);
        stray.map_or(Ok(()), |(position, cell)| {
            Err(format!("{cell:.40?} is in column {}, which has no name", position + 1))
        })
    }
}

/// Visits each line below the header, but for empty ones and comments. An error gets the line's number.
pub(super) fn for_each_line(
    text: &str,
    mut visit: impl FnMut(Cells) -> Result<(), String>,
) -> Result<(), String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(index) = text.lines().position(|line| line.len() > LONGEST_LINE) {
        return Err(format!("line {}: a line has at most {LONGEST_LINE} bytes", index + 1));
    }
    let (start, separator) = find_header(&text)?;
    let (mut reader, mut record, mut names) =
        (reader(&text[start..], separator), StringRecord::new(), Vec::new());
    while reader.read_record(&mut record).map_err(|error| error.to_string())? {
        let so_far = text[..start + reader.position().byte() as usize].trim_end();
        let outcome = if names.is_empty() {
            names = lower_case(&record);
            expect_columns(&names)
        } else if record.iter().next_back().is_some_and(|cell| cell.contains('\n')) && !so_far.ends_with('"')
        {
            Err("the file ends inside a quoted cell; close its quotes".into())
        } else if record.iter().all(str::is_empty) || lower_case(&record) == names {
            Ok(())
        } else {
            let cells = Cells { names: &names, record: &record };
            cells.expect_whole_plan().and(cells.expect_no_strays()).and_then(|()| visit(cells))
        };
        outcome.map_err(|why| format!("line {}: {why}", so_far.lines().count()))?;
    }
    Ok(())
}

fn reader(text: &str, separator: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All).comment(Some(b'#'));
    builder.from_reader(text.as_bytes())
}

/// A record as the names of columns, without the empty ones at its end.
fn lower_case(record: &StringRecord) -> Vec<String> {
    let count = record.len() - record.iter().rev().take_while(|cell| cell.is_empty()).count();
    record.iter().take(count).map(str::to_lowercase).collect()
}

/// Where the first line that names two of the needed columns starts, and what separates them.
fn find_header(text: &str) -> Result<(usize, u8), String> {
    let mut start = 0;
    for line in text.split_inclusive('\n').take(FIRST_LINES) {
        let is_header = |&separator: &u8| {
            let names = reader(line, separator).records().flatten().next().map(|record| lower_case(&record));
            names.iter().flatten().filter(|name| NEEDED.contains(&name.as_str())).count() >= 2
        };
        if let Some(separator) = SEPARATORS.into_iter().find(is_header) {
            return Ok((start, separator));
        }
        start += line.len();
    }
    Err(format!(
        "none of the first {FIRST_LINES} lines names the columns m, n, k and dtype, with commas, semicolons or tabs \
         between"
    ))
}

fn expect_columns(names: &[String]) -> Result<(), String> {
    for (position, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
        if !COLUMNS.contains(&name.as_str()) && name != NOTES {
            let known = COLUMNS.join(", ");
            return Err(format!("the column {name:.40?} is unknown; the columns are {known} and {NOTES}"));
        }
        if names[..position].contains(name) {
            return Err(format!("two columns are named {name}"));
        }
    }
    let missing = NEEDED.into_iter().find(|needed| !names.iter().any(|name| name == needed));
    missing.map_or(Ok(()), |missing| Err(format!("the column {missing} is missing")))
}
