//! Tiles in shared memory, read and written with the widest accesses that a thread's cells allow.

use warploom_core::DType;
use warploom_kernel::{Capability, Major, SharedLayout, Space, Type, Value};

use super::{Cells, Element};
use crate::math::{gcd, oriented};

/// How a tile's elements lie in shared memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedTile {
    pub dtype: DType,
    /// Its contiguous axis.
    pub axis: usize,
    pub layout: SharedLayout,
}

/// One `ldmatrix` or `stmatrix`.
struct Matrices<'k> {
    /// Where this lane's row is in the tile.
    offset: Value<'k>,
    /// The cells in the words that it moves.
    cells: Vec<usize>,
}

impl SharedTile {
    pub(crate) fn major(&self) -> Major {
        if self.axis == 1 { Major::Inner } else { Major::Outer }
    }

    /// The bytes from the tile's address to the element at `origin + offset`.
    pub(crate) fn offset<'k>(&self, origin: [Value<'k>; 2], offset: [u32; 2]) -> Value<'k> {
        let at = |axis: usize| origin[axis] + offset[axis];
        self.layout.offset(at(1 - self.axis), at(self.axis) * self.dtype.bytes())
    }

    /// The most elements in one access.
    pub(crate) fn widest_vector(&self) -> u32 {
        gcd(self.layout.pitch, 16) / self.dtype.bytes()
    }

    /// The elements at a thread's `cells` of the tile at address `tile`. A whole warp calls it together.
    pub(crate) fn read<'k>(&self, tile: Value<'k>, cells: &Cells<'k>) -> Vec<Element<'k>> {
        let (k, bytes) = (tile.builder(), self.dtype.bytes());
        let mut elements = Vec::with_capacity(cells.offsets.len());
        let mut take = |indices: Vec<usize>, words: Vec<Value<'k>>| {
            elements.extend(Element::split(self.dtype, &words, indices.len()).into_iter().zip(indices));
        };
        if let Some(sets) = self.matrices(cells, Capability::LoadMatrices) {
            for Matrices { offset, cells } in sets {
                let words = k.load_matrices(tile + offset, cells.len() as u32 * bytes / 4, self.axis == 0);
                take(cells, words);
            }
        } else {
            for vector in cells.vectors(self.axis, self.widest_vector()) {
                let address = tile + self.offset(cells.origin(), cells.offsets[vector[0]]);
                let words = k.load_words(Space::Shared, address, vector.len() as u32 * bytes, true);
                take(vector, words);
            }
        }
        elements.sort_by_key(|&(_, index)| index);
        elements.into_iter().map(|(element, _)| element).collect()
    }

    /// Works out where the matrices at `cells` lie, for later [reads](Self::read) of them to share. ptxas does not move that
    /// arithmetic out of a loop by itself.
    pub(crate) fn locate(&self, cells: &Cells<'_>) {
        self.matrices(cells, Capability::LoadMatrices);
    }

    /// Writes `elements` to a thread's `cells` of the tile at address `tile`. A whole warp calls it together.
    pub(crate) fn write<'k>(&self, tile: Value<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let k = tile.builder();
        let words = |indices: &[usize]| {
            Element::join(self.dtype, &indices.iter().map(|&index| elements[index]).collect::<Vec<_>>())
        };
        if let Some(sets) = self.matrices(cells, Capability::StoreMatrices) {
            for Matrices { offset, cells } in sets {
                k.store_matrices(tile + offset, &words(&cells), self.axis == 0);
            }
        } else {
            for vector in cells.vectors(self.axis, self.widest_vector()) {
                let address = tile + self.offset(cells.origin(), cells.offsets[vector[0]]);
                let bytes = vector.len() as u32 * self.dtype.bytes();
                k.store_words(Space::Shared, address, bytes, &words(&vector), true);
            }
        }
    }

    /// `cells` as sets of 8 x 16-byte matrices, if they are that and the target has `capability` to move them.
    fn matrices<'k>(&self, cells: &Cells<'k>, capability: Capability) -> Option<Vec<Matrices<'k>>> {
        let (k, bytes) = (cells.lane[0].builder(), self.dtype.bytes());
        let per_word = cells.quad.filter(|quad| quad * bytes == 4)? as usize;
        let movable = (self.axis == 1 || bytes == 2) && self.layout.pitch.is_multiple_of(16);
        if !movable || !k.target().has(capability) {
            return None;
        }
        let corners: Vec<_> =
            cells.offsets.iter().step_by(per_word).map(|offset| offset.map(i64::from)).collect();
        let (mut sets, mut first) = (Vec::new(), 0);
        while first < corners.len() {
            // A lane picks its matrix by two bits, so a set's corners must be sums of two forward steps.
            let step =
                |index: usize| Some([0, 1].map(|axis| corners[first + index][axis] - corners[first][axis]));
            let forward = |index| {
                (first + index < corners.len()).then(|| step(index))?.filter(|s| s[0] >= 0 && s[1] >= 0)
            };
            let (count, steps) = match [1, 2, 3].map(forward) {
                [Some(a), Some(b), Some(c)] if c == [a[0] + b[0], a[1] + b[1]] => (4, [a, b]),
                [Some(a), ..] => (2, [a, [0; 2]]),
                _ => (1, [[0; 2]; 2]),
            };
            let row = oriented(self.axis, k.constant(Type::U32, 0), k.lane() % 8);
            let origin = [0, 1].map(|axis| {
                cells.corner[axis]
                    + row[axis]
                    + k.lane() / 8 % 2 * steps[0][axis]
                    + k.lane() / 16 * steps[1][axis]
            });
            let offset = self.offset(origin, cells.offsets[first * per_word]);
            sets.push(Matrices { offset, cells: (first * per_word..(first + count) * per_word).collect() });
            first += count;
        }
        Some(sets)
    }
}
