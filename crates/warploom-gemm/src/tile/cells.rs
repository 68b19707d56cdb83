//! The coordinates that one thread holds.

use std::collections::BTreeSet;

use warploom_kernel::{Digit, Layout, Type, Value};

use crate::math::{gcd, oriented};

/// The coordinates in a tile that one thread holds. Cell `i` lies at `corner + lane + offsets[i]`.
#[derive(Clone)]
pub(crate) struct Cells<'k> {
    /// The part that a warp's lanes share.
    pub corner: [Value<'k>; 2],
    pub lane: [Value<'k>; 2],
    pub offsets: Vec<[u32; 2]>,
    /// Cells lie side by side along each axis in aligned runs of this many.
    pub run: [u32; 2],
    /// The layout's [`quad`].
    pub quad: Option<u32>,
}

impl<'k> Cells<'k> {
    /// The cells that `thread` holds in `layout`, counted from `corner`.
    pub(crate) fn new(layout: &Layout, thread: Value<'k>, corner: [Value<'k>; 2]) -> Self {
        Self {
            corner,
            lane: layout.origin(thread),
            offsets: (0..layout.slot_count()).map(|slot| layout.offset(slot)).collect(),
            run: [layout.run(0), layout.run(1)],
            quad: quad(layout),
        }
    }

    /// The coordinates from which the offsets count.
    pub(crate) fn origin(&self) -> [Value<'k>; 2] {
        [0, 1].map(|axis| self.corner[axis] + self.lane[axis])
    }

    /// The same cells in a tile that starts at their corner.
    pub(crate) fn at_origin(&self) -> Self {
        Self { corner: [self.corner[0].builder().constant(Type::U32, 0); 2], ..self.clone() }
    }

    /// Only the cells at `indices`, which must form a box.
    pub(crate) fn only(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        let offsets: Vec<_> = indices.into_iter().map(|index| self.offsets[index]).collect();
        let length =
            |axis: usize| offsets.iter().map(|offset| offset[axis]).collect::<BTreeSet<_>>().len() as u32;
        Self { run: [0, 1].map(|axis| gcd(self.run[axis], length(axis))), offsets, ..*self }
    }

    /// The cells' indices, grouped in the longest vectors along `axis` whose length divides `most`.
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

/// How many neighbouring elements a lane holds, if `layout` gives each of 8 rows to four lanes as `ldmatrix` does.
pub(crate) fn quad(layout: &Layout) -> Option<u32> {
    let run = layout.slots.first().filter(|digit| digit.step == [0, 1]).map_or(1, |digit| digit.size);
    (layout.threads == [Digit::columns(4, run), Digit::rows(8, 1)]).then_some(run)
}

/// Deals a tile of `extent` out to `threads`, in runs of `vector` along `axis`, with `across` neighbouring threads
/// side by side. Where the threads do not divide the tile, the layout reaches past it.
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

#[cfg(test)]
mod tests {
    use warploom_kernel::{Builder, Target};

    use super::*;

    #[test]
    fn a_vector_along_one_axis_is_no_vector_along_the_other() {
        let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
        // All threads lie in one row, so each has the same two columns of every row.
        let all = Cells::new(&deal([4, 64], 1, 2, 32, 32), k.thread(), [k.thread(); 2]);
        assert_eq!(all.vectors(0, 4), [[0, 2, 4, 6], [1, 3, 5, 7]]);
        assert_eq!(all.only(2..4).vectors(0, 4), [[0], [1]]);
        assert_eq!(all.only(2..4).vectors(1, 4), [[0, 1]]);
    }
}
