//! Integer codes that are packed into 32-bit words, and whose columns may be in activation order.

use warploom_core::{Code, Result, ensure, error};

use super::assemble;
use super::layer::Part;
use super::settings::Settings;
use crate::QuantizedWeight;
use crate::quantized::Encoding;
use crate::tensor::zeroed;

/// Assembles a weight with the members of each group side by side. `indices` names each column's group, `code` is given
/// a row and a column, and `groups` a row and a group.
pub(super) fn in_order(
    encoding: Encoding,
    indices: Option<Part>,
    needs_indices: bool,
    code: impl Fn(usize, usize) -> u8 + Sync,
    groups: impl Fn(usize, usize) -> (f32, u8) + Sync,
) -> Result<QuantizedWeight> {
    let is_lost = needs_indices && indices.is_none() && encoding.groups() > 1;
    ensure!(!is_lost, Io, "its config says that columns are in activation order, but the layer has no g_idx");
    let k = encoding.sizes().2;
    ensure!(i32::try_from(k).is_ok(), Unsupported, "the layer has {k} columns; the limit is {}", i32::MAX);
    let mut order = zeroed::<i32>(k)?;
    order.iter_mut().zip(0..).for_each(|(place, column)| *place = column);
    if let Some(indices) = indices.map(|indices| indices.shaped(&[k])).transpose()? {
        let (group, size, count) =
            (|column: i32| indices.number(column as usize) as i64, encoding.group, encoding.groups());
        if let Some(stray) =
            order.iter().map(|&column| group(column)).find(|group| !(0..count as i64).contains(group))
        {
            return Err(indices.contradiction(format_args!("names group {stray}, but there are {count}")));
        }
        order.sort_unstable_by_key(|&column| (group(column), column));
        let is_even = order.iter().enumerate().all(|(step, &column)| group(column) == (step / size) as i64);
        ensure!(is_even, Unsupported, "g_idx does not put {size} columns in each of {count} groups");
    }
    let row = |row, codes: &mut [u8]| {
        codes.iter_mut().zip(&order).for_each(|(target, &column)| *target = code(row, column as usize));
    };
    let mut weight = assemble(Encoding { has_order: !order.is_sorted(), ..encoding }, row, groups)?;
    weight.set_order(&order)?;
    Ok(weight)
}

/// The equal fields of a word, from the lowest bits up.
#[derive(Clone, Copy)]
pub(super) struct Fields {
    bits: usize,
    pub(super) count: usize,
}

impl Fields {
    pub(super) fn of(code: Code) -> Self {
        Self { bits: code.bits() as usize, count: 32 / code.bits() as usize }
    }

    /// The field of `word` that `index` comes to, counting on from word to word.
    pub(super) fn get(self, word: u32, index: usize) -> u8 {
        (word >> (index * self.bits % 32) & ((1 << self.bits) - 1)) as u8
    }

    /// A word with 1 in each field.
    pub(super) fn ones(self) -> u32 {
        u32::MAX / ((1 << self.bits) - 1)
    }
}

/// The integer code whose width the setting `name` gives.
pub(super) fn code_of(settings: &Settings, name: &str) -> Result<Code> {
    match settings.get(name).as_u64() {
        Some(4) => Ok(Code::Int4),
        Some(8) => Ok(Code::Int8),
        _ if settings.get(name).is_null() => Err(error!(Io, "{}", settings.cite(name))),
        _ => Err(error!(Unsupported, "{}, but 4 and 8 are read", settings.cite(name))),
    }
}
