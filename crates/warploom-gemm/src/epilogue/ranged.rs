//! The store that never branches: a lane that must not write gets an offset past the end of a buffer resource, and
//! the hardware drops it.
//!
//! A resource's offsets have 32 bits. Each tile makes its own, so the output may be of any size.

use warploom_kernel::{Builder, Capability, Type, Value};

use crate::problem::Tensor;
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View, Write};

/// The bytes that a resource spans.
const RANGE: u32 = 1 << 31;
/// A tile's elements lie less than this far from its corner, on either side.
const REACH: u32 = RANGE / 2;

pub(super) struct Ranged<'k> {
    view: View<'k>,
    /// The offset of a tile's corner, which leaves room below it if a stride is negative.
    corner: u32,
}

impl<'k> Ranged<'k> {
    /// The store to `output`, if the target has buffer resources and one of them can span a tile of `extent`.
    pub(super) fn new(k: &'k Builder, output: &Tensor, extent: [u32; 2]) -> Option<Self> {
        let span = |axis: usize| u128::from(output.strides[axis].unsigned_abs()) * u128::from(extent[axis]);
        let fits = span(0) + span(1) < u128::from(REACH / output.dtype.bytes());
        let corner = if output.strides.iter().any(|&stride| stride < 0) { REACH } else { 0 };
        (fits && k.target().has(Capability::BufferStores))
            .then(|| Self { view: View::new(k, output), corner })
    }

    /// Writes `elements` to a thread's `cells` of `tile`, as far as they are inside the edges.
    pub(super) fn store(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let (window, origin) = (tile.window(&self.view), cells.origin());
        let (k, base) = (origin[0].builder(), window.address([0, 0]) - self.corner);
        let store = |Write { offset, bytes, words, inside }, wanted: Value<'k>| {
            let along = |axis: usize| (origin[axis] + offset[axis]) * self.view.strides[axis].to(Type::U32);
            let at = (wanted & inside).select(along(0) + along(1) + self.corner, RANGE);
            k.buffer_store(base, RANGE, at, bytes, &words);
        };
        for (whole, cut) in self.view.writes(window, cells, elements) {
            store(whole, k.constant(Type::Bool, true));
            if let Some((is_cut, pieces)) = cut {
                pieces.into_iter().for_each(|piece| store(piece, is_cut));
            }
        }
    }
}
