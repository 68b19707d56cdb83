//! The coordinates that one thread holds.

use warploom_kernel::{Digit, Layout, Value};

use super::{gcd, oriented};

/// Cell `i` lies at `corner + lane + offsets[i]`.
#[derive(Clone)]
pub(crate) struct Cells<'k> {
    /// The part that a warp's lanes share.
    pub corner: [Value<'k>; 2],
    pub lane: [Value<'k>; 2],
    pub offsets: Vec<[u32; 2]>,
    /// Cells lie side by side along each axis in aligned runs of this many.
    pub run: [u32; 2],
    /// If each four lanes share a row of an 8-row matrix, as `ldmatrix` deals them: the cells of a row that one holds.
    pub quad: Option<u32>,
}

impl<'k> Cells<'k> {
    /// The slots of the layout's thread of that index.
    pub(crate) fn new(layout: &Layout, thread: Value<'k>, corner: [Value<'k>; 2]) -> Self {
        let quad = layout.slots.first().filter(|digit| digit.step == [0, 1]).map_or(1, |digit| digit.size);
        Self {
            corner,
            lane: layout.origin(thread),
            offsets: (0..layout.slot_count()).map(|slot| layout.offset(slot)).collect(),
            run: [layout.run(0), layout.run(1)],
            quad: (layout.threads == [Digit::columns(4, quad), Digit::rows(8, 1)]).then_some(quad),
        }
    }

    /// The coordinates from which the offsets count.
    pub(crate) fn origin(&self) -> [Value<'k>; 2] {
        [0, 1].map(|axis| self.corner[axis] + self.lane[axis])
    }

    /// Those at some indices.
    pub(crate) fn only(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        Self { offsets: indices.into_iter().map(|index| self.offsets[index]).collect(), ..*self }
    }

    /// The cells' indices, grouped in the longest vectors along an axis whose length divides `most`.
    pub(crate) fn vectors(&self, axis: usize, most: u32) -> Vec<Vec<usize>> {
        let length = gcd(self.run[axis], most);
        let mut order: Vec<_> = (0..self.offsets.len()).collect();
        if length > 1 {
            order.sort_by_key(|&index| (self.offsets[index][1 - axis], self.offsets[index][axis]));
        }
        let mut vectors: Vec<_> = order.chunks(length as usize).map(<[usize]>::to_vec).collect();
        vectors.sort();
        vectors
    }
}

/// Deals a tile out in vectors along `axis`, with `across` neighbouring threads side by side in a line. Where the
/// threads do not divide the tile, the layout reaches past it.
pub(crate) fn deal(extent: [u32; 2], axis: usize, vector: u32, across: u32, threads: u32) -> Layout {
    let (down, width) = (threads / across, across * vector);
    let digit = |size, along, across| Digit { size, step: oriented(axis, along, across) };
    Layout::new(
        [digit(across, vector, 0), digit(down, 0, 1)],
        [
            digit(vector, 1, 0),
            digit(extent[axis].div_ceil(width), width, 0),
            digit(extent[1 - axis].div_ceil(down), 0, down),
        ],
    )
}
