//! The store through an address map, which gives each element its own offset in the output.

use warploom_core::Scatter;
use warploom_kernel::{Space, Type, Value};

use super::Expression;

use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

pub(super) struct Scattered<'k> {
    expression: Expression<'k>,
    map: Scatter,
    /// Has the product's edges, and no strides.
    view: View<'k>,
    extent: Value<'k>,
}

impl<'k> Scattered<'k> {
    /// The store for the results of `expression`, if that has an address map.
    pub(super) fn new(expression @ &Expression { k, gemm, .. }: &Expression<'k>) -> Option<Self> {
        let map = gemm.epilogue.graph.scatter?;
        let (view, extent) =
            (View::broadcasting(k, &gemm.output), k.wide_argument(map.extent as i64).named("out_elements"));
        Some(Self { expression: expression.clone(), map, view, extent })
    }

    /// Stores `elements`, which are at `cells` of `tile`: as vectors wherever the map turns out to keep them together.
    pub(super) fn store(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let (k, output) = (self.expression.k, &self.expression.gemm.output);
        let (window, bytes) = (tile.window(&self.view), output.dtype.bytes());
        let (base, window) = (window.address([0, 0]), window.moved(cells.origin()));
        let inputs = self.expression.load(tile, cells.clone());
        let map = self.expression.evaluate(&inputs, &[], &[self.map.offset, self.map.valid]);
        let (offsets, valid) = (&map[0], &map[1]);
        let store = |run: &[usize], mask: Value<'k>| {
            let words = Element::join(output.dtype, &Vec::from_iter(run.iter().map(|&cell| elements[cell])));
            let address = base + offsets[run[0]] * bytes;
            k.store_words(Space::Global, address, run.len() as u32 * bytes, &words, mask);
        };
        let is_stored = |cell: usize| {
            // As an unsigned number, a negative offset is past the end too.
            let in_range = offsets[cell].to(Type::U64).lt(self.extent.to(Type::U64));
            window.contains(cells.offsets[cell]) & valid[cell].ne(0) & in_range
        };
        for vector in cells.vectors(output.axis(), output.alignment.min(16) / bytes) {
            let one_by_one = || vector.iter().for_each(|&cell| store(&[cell], is_stored(cell)));
            if vector.len() == 1 {
                one_by_one();
                continue;
            }
            let first = offsets[vector[0]];
            let is_aligned = (first & (vector.len() as u32 - 1)).eq(0);
            let follows = |(&cell, place): (&usize, u32)| is_stored(cell) & (offsets[cell] - first).eq(place);
            let is_whole = vector.iter().zip(0..).map(follows).fold(is_aligned, |all, next| all & next);
            k.if_else(is_whole, || store(&vector, k.constant(Type::Bool, true)), one_by_one);
        }
    }
}
