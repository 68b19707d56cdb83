//! NumPy's `.npy` format, versions 1 to 3: a Python dictionary as the header, then the elements.
//!
//! The header is read here because the crates that parse it refuse the types that `ml_dtypes` writes.

use std::borrow::Cow;

use warploom_core::{DType, Error, Result, ensure, error};

use super::{Array, Bytes};
use crate::tensor::Layout;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

// These two limits are NumPy's own.
const MOST_AXES: usize = 64;
const LONGEST_HEADER: usize = 10_000;
/// The most bytes that precede the elements.
pub(super) const LONGEST_START: usize = 12 + LONGEST_HEADER;

/// Type codes without their byte order. The first row of a type is the one written.
const CODES: [(&str, DType); 11] = [
    ("f8", DType::F64),
    ("f4", DType::F32),
    ("f4", DType::TF32),
    ("f2", DType::F16),
    ("V2", DType::BF16),
    ("i1", DType::I8),
    ("u1", DType::U8),
    ("b1", DType::U8),
    ("i4", DType::I32),
    ("u4", DType::U32),
    ("i8", DType::I64),
];

/// What a file's header says.
struct Header {
    dtype: DType,
    shape: Vec<usize>,
    is_big_endian: bool,
    is_column_major: bool,
    is_untyped: bool,
    /// Where the elements start.
    data: usize,
}

pub(super) fn decode(contents: &Bytes, untyped_bytes: Option<DType>) -> Result<Array> {
    let Header { dtype, shape, is_big_endian, is_column_major, is_untyped, data } =
        parse(contents, untyped_bytes)?;
    let array = Array::new(dtype, shape, &contents.slice(data..contents.len()), is_big_endian)?;
    Ok(Array { is_column_major, is_untyped, ..array })
}

/// The size of the whole file that begins with `start`.
pub(super) fn file_bytes(start: &[u8]) -> Result<u64> {
    let Header { dtype, shape, data, .. } = parse(start, Some(DType::U8))?;
    Ok(data as u64 + Layout::dense(dtype, &shape)?.bytes() as u64)
}

fn parse(contents: &[u8], untyped_bytes: Option<DType>) -> Result<Header> {
    let (header, data) = split(contents)?;
    let field = |key: &str| -> Result<&str> {
        let mut spellings = ['\'', '"'].into_iter().map(|quote| format!("{quote}{key}{quote}"));
        let rest = spellings.find_map(|key| header.split_once(&key)?.1.trim_start().strip_prefix(':'));
        rest.map(str::trim_start).ok_or_else(|| damaged(key))
    };

    let descriptor = field("descr")?;
    ensure!(!descriptor.starts_with('['), Unsupported, "it holds records with named fields, not numbers");
    let descriptor = descriptor.split(['\'', '"']).nth(1).ok_or_else(|| damaged("descr"))?;
    let code = descriptor.trim_start_matches(['<', '>', '|', '=']);
    let is_big_endian =
        descriptor.starts_with('>') || (cfg!(target_endian = "big") && !descriptor.starts_with('<'));

    let is_column_major = match field("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(damaged("fortran_order")),
    };
    let shape = parse_shape(field("shape")?).ok_or_else(|| damaged("shape"))?;
    let (dtype, is_untyped) = (parse_type(code, untyped_bytes)?, code.starts_with('V'));
    Ok(Header { dtype, shape, is_big_endian, is_column_major, is_untyped, data })
}

/// The header's text, and where it ends.
fn split(contents: &[u8]) -> Result<(Cow<'_, str>, usize)> {
    let cut = || error!(Io, "the file is cut short inside its header");
    let (start, length) = match *contents.strip_prefix(MAGIC).ok_or_else(|| damaged("signature"))? {
        [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]).into()),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        [version @ (0 | 4..), ..] => {
            return Err(error!(Unsupported, "this is .npy version {version}; versions 1 to 3 are read"));
        }
        _ => return Err(cut()),
    };
    ensure!(
        length <= LONGEST_HEADER,
        Unsupported,
        "its header has {length} bytes; the limit is {LONGEST_HEADER}"
    );
    // Before version 3 it is Latin-1, but only the names of a record's fields go beyond ASCII.
    let header = String::from_utf8_lossy(contents[start..].get(..length).ok_or_else(cut)?);
    Ok((header, start + length))
}

/// Reads a tuple from the start of `text`. Python 2 wrote an `L` after each size.
fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (sizes, _) = text.strip_prefix('(')?.split_once(')')?;
    let sizes = sizes.trim().split_terminator(',').take(MOST_AXES + 1);
    let shape: Vec<_> =
        sizes.map(|size| size.trim().trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    (shape.len() <= MOST_AXES).then_some(shape)
}

fn parse_type(code: &str, untyped_bytes: Option<DType>) -> Result<DType> {
    match code {
        // Of the types in `ml_dtypes`, only e5m2 calls itself a float.
        "f1" => Ok(DType::E5M2),
        "V1" => untyped_bytes.filter(|dtype| dtype.bytes() == 1).ok_or_else(|| {
            error!(Invalid, "its elements are untyped single bytes; say what they are, as with --dtype e4m3")
        }),
        "O" => Err(error!(Unsupported, "it holds pickled Python objects, which are never loaded")),
        _ => CODES.iter().find(|(known, _)| *known == code).map(|&(_, dtype)| dtype).ok_or_else(|| {
            let name = describe(code);
            error!(Unsupported, "its elements are {name}; convert them, as with `.astype(\"float32\")`")
        }),
    }
}

/// NumPy's name for a type that is not read.
fn describe(code: &str) -> String {
    let bits = code.get(1..).and_then(|bytes| bytes.parse::<u8>().ok()).map(|bytes| 8 * u32::from(bytes));
    match (code.chars().next(), bits) {
        (Some('i'), Some(bits)) => format!("int{bits}"),
        (Some('u'), Some(bits)) => format!("uint{bits}"),
        (Some('f'), Some(bits)) => format!("float{bits}"),
        (Some('c'), Some(bits)) => format!("complex{bits}"),
        (Some('S' | 'U'), _) => "text".to_owned(),
        _ => format!("of type {code:.16?}"),
    }
}

fn damaged(part: &str) -> Error {
    error!(Io, "the .npy header is damaged: its {part} cannot be read")
}

/// What precedes the little-endian elements of a row-major array.
pub(super) fn header(dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    const ALIGNMENT: usize = 64;
    const PREFIX_BYTES: usize = 10;
    // NumPy has no fp8, and cannot load the `f1` that `ml_dtypes` writes for e5m2.
    let code = CODES.iter().find(|(_, known)| *known == dtype).map_or("V1", |(code, _)| code);
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (PREFIX_BYTES + text.len() + 1).next_multiple_of(ALIGNMENT) - PREFIX_BYTES;
    let text = format!("{text:width$}\n", width = length - 1);
    Ok([MAGIC, &[1, 0], &(length as u16).to_le_bytes(), text.as_bytes()].concat())
}
