//! The tensors whose elements an epilogue reads by index.

use warploom_kernel::{Builder, Space, Type, Value};

use super::index::{is_within, rise_by};
use crate::problem::Tensor;
use crate::tile::{Cells, Element, View};

/// No index has a known bound above this that a table's size is likely to keep to.
const LARGEST_BOUND: u64 = 1 << 12;

#[derive(Clone)]
pub(super) struct Table<'k> {
    tensor: &'k Tensor,
    pub view: View<'k>,
}

impl<'k> Table<'k> {
    pub(super) fn new(k: &'k Builder, tensor: &'k Tensor) -> Self {
        Self { tensor, view: View::new(k, tensor) }
    }

    /// The numbers at `indices`, which hold a row and a column for each of `cells`, in the matrix of `batch`. They are
    /// zero outside the table. Cells that are neighbours along `axis` are read at once if their elements are too.
    pub(super) fn read(
        &self,
        batch: &[Value<'k>],
        cells: &Cells<'k>,
        axis: usize,
        indices: [&[Value<'k>]; 2],
    ) -> Vec<Value<'k>> {
        let (Self { view, .. }, k) = (self, indices[0][0].builder());
        let (window, along) = (view.window(batch, [k.constant(Type::U32, 0); 2]), view.axis);
        let is_vector = |run: &[usize]| {
            let is_aligned = indices[along][run[0]].possible_bits() & (run.len() as u64 - 1) == 0;
            is_aligned && rise_by(1, indices[along], run) && rise_by(0, indices[1 - along], run)
        };
        let is_inside = |axis: usize, index: Value<'k>| match index.possible_bits() {
            most if most < self.tensor.size[axis].min(LARGEST_BOUND) => k.constant(Type::Bool, true),
            _ => is_within(index, window.room[axis].to(Type::U32)),
        };
        let (mut numbers, mut loaded) =
            (vec![None; cells.offsets.len()], Vec::<(Value<'k>, _, Vec<_>)>::new());
        for vector in cells.vectors(axis, view.whole_vector) {
            for run in vector.chunks(if is_vector(&vector) { vector.len() } else { 1 }) {
                let [row, column] = indices.map(|indices| indices[run[0]]);
                let address = window.moved([row, column]).address([0, 0]);
                let inside = is_inside(0, row) & is_inside(1, column);
                let is_same = |(known, mask, elements): &(Value<'k>, _, Vec<_>)| {
                    known.is(address) && inside.is(*mask) && elements.len() == run.len()
                };
                let place = loaded.iter().position(is_same).unwrap_or_else(|| {
                    let words =
                        k.load_words(Space::Global, address, run.len() as u32 * view.dtype.bytes(), inside);
                    loaded.push((address, inside, Element::split(view.dtype, &words, run.len())));
                    loaded.len() - 1
                });
                run.iter().zip(&loaded[place].2).for_each(|(&cell, &element)| numbers[cell] = Some(element));
            }
        }
        numbers.into_iter().flatten().map(|element| element.number(view.dtype)).collect()
    }
}
