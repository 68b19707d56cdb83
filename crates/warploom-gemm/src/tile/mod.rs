//! The types through which all parts move data: the cells that a thread holds, and tiles in shared and in global
//! memory.

mod cells;
mod element;
mod global;
mod shared;
mod tensor_map;

pub(crate) use cells::{Cells, deal, quad};
pub(crate) use element::{Element, shift_down};
pub(crate) use global::{View, Window, Write};
pub(crate) use shared::SharedTile;
pub(crate) use tensor_map::{BoxView, check_mappable, is_mappable};
