//! The store through an address map, which gives each element its own offset in the output.

use warploom_core::DType;
use warploom_kernel::{Capability, Space, Type, Value};

use super::exchange::trade;
use super::index::{is_within, rise_by};
use super::{Expression, Inputs};
use crate::problem::{AddressMap, Tensor};
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

/// The columns that the four lanes of a quad hold of one row in one block of accumulators.
const BLOCK: u32 = 8;

pub(super) struct Scattered<'k> {
    expression: Expression<'k>,
    map: AddressMap,
    /// Has the product's edges. Its address and its strides mean nothing.
    view: View<'k>,
    base: Value<'k>,
    extent: Value<'k>,
}

/// Each cell's offset in the output, and its valid flag.
struct Places<'k> {
    cells: Cells<'k>,
    offsets: Vec<Value<'k>>,
    valid: Vec<Value<'k>>,
}

impl<'k> Scattered<'k> {
    /// The store through `map` for the result of `expression` that `output` stands for.
    pub(super) fn new(
        expression @ &Expression { k, .. }: &Expression<'k>,
        output: &Tensor,
        map: AddressMap,
    ) -> Self {
        Self {
            expression: expression.clone(),
            map,
            view: View::new(k, output),
            base: k.pointer(map.address).named("scattered"),
            extent: k.wide_argument(map.scatter.extent as i64).named("scattered_elements"),
        }
    }

    /// Stores `elements`, which are at `cells` of `tile`: as vectors wherever the map turns out to keep them together.
    /// A whole warp calls it together.
    pub(super) fn store(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let wide = self.widened(cells).map(|cells| self.places(tile, cells)).filter(
            |Places { cells, offsets, .. }| {
                cells.vectors(1, BLOCK).iter().all(|vector| rise_by(1, offsets, vector))
            },
        );
        match wide {
            Some(places) => self.write(tile, &places, &gather_rows(self.view.dtype, cells, elements)),
            None => self.write(tile, &self.places(tile, cells.clone()), elements),
        }
    }

    /// Stores `elements`, which are at the cells of `inputs`.
    pub(super) fn store_at(&self, inputs: &Inputs<'_, 'k>, elements: &[Element<'k>]) {
        self.write(inputs.tile, &self.places_of(inputs), elements);
    }

    fn places(&self, tile: &OutputTile<'k>, cells: Cells<'k>) -> Places<'k> {
        self.places_of(&self.expression.load(tile, cells))
    }

    fn places_of(&self, inputs: &Inputs<'_, 'k>) -> Places<'k> {
        let scatter = self.map.scatter;
        let mut values = self.expression.evaluate(inputs, &[], &[scatter.offset, scatter.valid]).into_iter();
        let [offsets, valid] = [(); 2].map(|()| values.next().expect("each node has its values"));
        Places { cells: inputs.cells.clone(), offsets, valid }
    }

    /// The cells that a lane has after [`gather_rows`], if its `cells` are pairs that would each fill half a sector.
    fn widened(&self, cells: &Cells<'k>) -> Option<Cells<'k>> {
        let k = self.expression.k;
        let width = cells.offsets.iter().map(|offset| offset[1]).max()? + BLOCK - 1;
        let suits = cells.quad == Some(2)
            && self.view.dtype.bytes() == 2
            && self.view.axis == 1
            && self.map.alignment >= 16;
        (suits && width.is_multiple_of(4 * BLOCK) && k.target().has(Capability::Shuffles)).then(|| {
            let starts = cells.offsets.iter().filter(|offset| offset[1].is_multiple_of(4 * BLOCK));
            let offsets =
                starts.flat_map(|&[row, start]| (start..start + BLOCK).map(move |column| [row, column]));
            Cells {
                lane: [cells.lane[0], k.lane() % 4 * BLOCK],
                offsets: offsets.collect(),
                run: [1, BLOCK],
                quad: None,
                ..*cells
            }
        })
    }

    fn write(
        &self,
        tile: &OutputTile<'k>,
        Places { cells, offsets, valid }: &Places<'k>,
        elements: &[Element<'k>],
    ) {
        let (k, dtype, window) =
            (self.expression.k, self.view.dtype, tile.window(&self.view).moved(cells.origin()));
        let store = |run: &[usize], mask: Value<'k>| {
            let words = Element::join(dtype, &Vec::from_iter(run.iter().map(|&cell| elements[cell])));
            let address = self.base + offsets[run[0]] * dtype.bytes();
            k.store_words(Space::Global, address, run.len() as u32 * dtype.bytes(), &words, mask);
        };
        let fits = |cell: usize| window.contains(cells.offsets[cell]) & is_within(offsets[cell], self.extent);
        for vector in cells.vectors(self.view.axis, self.map.alignment.min(16) / dtype.bytes()) {
            let one_by_one =
                || vector.iter().for_each(|&cell| store(&[cell], valid[cell].ne(0) & fits(cell)));
            let [first, .., last] = vector[..] else {
                one_by_one();
                continue;
            };
            let mut flags: Vec<_> = vector.iter().map(|&cell| valid[cell].ne(0)).collect();
            flags.dedup_by(|flag, before| flag.is(*before));
            // An aligned vector does not span zero, so all of it fits if its last element does.
            let is_aligned = (offsets[first].to(Type::U32) & (vector.len() as u32 - 1)).eq(0);
            let follows =
                vector.iter().zip(0_u32..).map(|(&cell, place)| (offsets[cell] - offsets[first]).eq(place));
            let is_whole =
                follows.chain(flags.iter().copied()).fold(is_aligned & fits(last), |all, next| all & next);
            store(&vector, is_whole);
            let is_begun = window.contains(cells.offsets[first])
                & flags[1..].iter().fold(flags[0], |any, &next| any | next);
            k.when(is_begun & !is_whole, one_by_one);
        }
    }
}

/// Exchanges the `elements` at `cells` within each quad of lanes, so that of every four blocks of a row a lane has all
/// of one, in place of a pair from each.
fn gather_rows<'k>(dtype: DType, cells: &Cells<'k>, elements: &[Element<'k>]) -> Vec<Element<'k>> {
    let word = |place: [u32; 2]| {
        let cell = cells
            .offsets
            .iter()
            .position(|offset| *offset == place)
            .expect("the lane has a pair in each block");
        Element::join(dtype, &elements[cell..cell + 2])[0]
    };
    let k = cells.lane[0].builder();
    let transposed = |&[row, start]: &[u32; 2]| {
        let mut words = [0, 1, 2, 3].map(|block| word([row, start + block * BLOCK]));
        for (bit, pairs) in [(1, [[0, 1], [2, 3]]), (2, [[0, 2], [1, 3]])] {
            let is_upper = (k.lane() & bit).ne(0);
            for [low, high] in pairs {
                let [_, received] = trade(bit, [words[low], words[high]]);
                (words[low], words[high]) =
                    (is_upper.select(received, words[low]), is_upper.select(words[high], received));
            }
        }
        Element::split(dtype, &words, BLOCK as usize)
    };
    cells.offsets.iter().filter(|offset| offset[1].is_multiple_of(4 * BLOCK)).flat_map(transposed).collect()
}
