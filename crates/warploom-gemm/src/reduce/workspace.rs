//! The split-K reduction through scratch memory, to which the main kernel has stored each slice's accumulators.

use warploom_kernel::{Builder, Type, Value};

use crate::problem::Tensor;
use crate::schedule::OutputTile;
use crate::tile::{Cells, View};

/// The slices whose loads are in flight together.
const AT_ONCE: u32 = 8;

pub(crate) struct Workspace<'k> {
    k: &'k Builder,
    partials: Vec<View<'k>>,
    slices: u32,
}

impl<'k> Workspace<'k> {
    /// Each of `partials` has `slices` as the outermost axis of its batch. A gated product has two.
    pub(crate) fn new(k: &'k Builder, partials: &[Tensor], slices: u32) -> Self {
        Self { k, partials: partials.iter().map(|partial| View::new(k, partial)).collect(), slices }
    }

    /// The full accumulators at `cells` of each of `places` in turn, which are the index of a tensor and a tile of it.
    pub(crate) fn add_up(&self, places: &[(usize, &OutputTile<'k>)], cells: &Cells<'k>) -> Vec<Value<'k>> {
        // The count is an argument, so one kernel serves every split.
        let (k, count, ty) =
            (self.k, self.k.argument(self.slices).named("slices"), Type::holding(self.partials[0].dtype));
        let accumulators: Vec<_> =
            (0..places.len() * cells.offsets.len()).map(|_| k.variable(ty, 0)).collect();
        let read = |slice: Value<'k>| {
            let of = |&(index, tile): &(usize, &OutputTile<'k>)| {
                let partial = &self.partials[index];
                let mut window = partial.window(&[&[slice], &tile.batch[..]].concat(), tile.corner);
                window.room = window.room.map(|room| slice.lt(count).select(room, 0));
                partial.read(window, cells)
            };
            Vec::from_iter(places.iter().flat_map(of))
        };
        k.for_step(0, count, AT_ONCE, |first| {
            for terms in Vec::from_iter((0..AT_ONCE).map(|next| read(first + next))) {
                accumulators.iter().zip(terms).for_each(|(held, term)| held.set(held.get() + term));
            }
        });
        accumulators.iter().map(|held| held.get()).collect()
    }
}
