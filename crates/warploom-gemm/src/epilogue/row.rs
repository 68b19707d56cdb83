//! Epilogue inputs that are the same in every row, such as a bias.
//!
//! A warp loads its columns of one only once a tile, a few to each lane, and passes them round by shuffles. That takes
//! so few registers that the whole load can start before the multiplies, and no subtile waits for memory.

use std::collections::HashMap;

use warploom_core::DType;
use warploom_kernel::{Capability, Target, Type, Value};

use super::EpilogueSpec;
use crate::problem::Tensor;
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View, deal, quad};

const LANES: u32 = 32;

/// Whether `input` is loaded as a [`Row`]. After a split-K reduction, a warp learns its subtiles only as it runs.
pub(crate) fn is_row(input: &Tensor, spec: &EpilogueSpec, target: &Target) -> bool {
    let suits = target.has(Capability::Shuffles) && quad(&spec.layout) == Some(2) && !spec.is_reduced;
    suits && input.strides[0] == 0 && input.strides[1] != 0 && input.dtype.bytes() <= 4
}

/// An input at a warp's columns of one tile.
pub(super) struct Row<'k> {
    dtype: DType,
    /// Each lane holds this many neighbouring elements in each word.
    run: u32,
    words: Vec<Value<'k>>,
}

impl<'k> Row<'k> {
    /// Starts to load `columns` of `view`, from the warp's `corner` of `tile` on. A whole warp calls it together.
    pub(super) fn load(view: &View<'k>, tile: &OutputTile<'k>, corner: [Value<'k>; 2], columns: u32) -> Self {
        let (k, dtype) = (corner[0].builder(), view.dtype);
        let run = if dtype.bytes() < 4 { 2 } else { 1 };
        // An output of one row may be its own addend. So a warp reads only its own cells, before any lane writes them.
        let mut window = tile.window(view);
        window.room[1] = window.room[1].min((corner[1] + columns).to(Type::I32));
        let elements =
            view.load(window, &Cells::new(&deal([1, columns], 1, run, LANES, LANES), k.lane(), corner));
        k.warp_barrier();
        let words = elements.chunks(run as usize).flat_map(|run| Element::join(dtype, run)).collect();
        Self { dtype, run, words }
    }

    /// The elements at `cells` of a subtile that is `start` columns into the row. A whole warp calls it together.
    pub(super) fn read(&self, cells: &Cells<'k>, start: u32) -> Vec<Element<'k>> {
        let (k, mut fetched) = (cells.lane[1].builder(), HashMap::new());
        let element = |&[_, column]: &[u32; 2]| {
            let place = (start + column) / self.run;
            let word = *fetched.entry(place).or_insert_with(|| {
                k.shuffle(self.words[(place / LANES) as usize], cells.lane[1] / self.run + place % LANES)
            });
            Element::split(self.dtype, &[word], self.run as usize)[(column % self.run) as usize]
        };
        cells.offsets.iter().map(element).collect()
    }
}
