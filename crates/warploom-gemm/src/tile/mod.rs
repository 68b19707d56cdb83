//! What every part moves data with: the cells that a thread holds, and tiles in shared and in global memory.

mod cells;
mod element;
mod global;
mod shared;
mod tensor_map;

pub(crate) use cells::{Cells, deal, quad};
pub(crate) use element::{Element, shift_down};
pub(crate) use global::{View, Window, Write};
pub(crate) use shared::Format;
pub(crate) use tensor_map::{BoxView, check_mappable};

pub(crate) fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A pair in the order of its axes, from its member along `axis` and its other one.
pub(crate) fn oriented<T>(axis: usize, along: T, across: T) -> [T; 2] {
    if axis == 0 { [along, across] } else { [across, along] }
}
