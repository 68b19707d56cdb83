//! Stores: from a subtile's rounded elements to every output, as a few tasks that may be run one at a time.

use warploom_core::DType;
use warploom_kernel::Value;

use super::ranged::Ranged;
use super::scatter::Scattered;
use super::shifted::Shifted;
use super::slots::Staging;
use super::tma_store::TmaStore;
use super::{EpilogueSpec, Expression, Inputs, Words};
use crate::plan::Store;
use crate::problem::{Placement, Tensor};
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

/// The store of each of a product's [stored](crate::problem::Gemm::stored) results.
pub(crate) struct Stores<'k>(Vec<(DType, Method<'k>)>);

enum Method<'k> {
    /// Each lane writes its own cells, masked by a predicate.
    Lanes(View<'k>),
    Ranged(Ranged<'k>),
    Tma(TmaStore<'k>),
    Shifted(Shifted<'k>),
    Scattered(Scattered<'k>),
    Nowhere,
}

impl<'k> Stores<'k> {
    /// The stores for the results of `expression`, in a warp with that `staging`.
    pub(super) fn new(spec: &'k EpilogueSpec, expression: &Expression<'k>, staging: Staging<'k>) -> Self {
        let (k, gemm) = (expression.k, expression.gemm);
        Self::each(expression, |index, output| match (spec.store, spec.rounded[index]) {
            (Store::Tma, Some(tile)) => {
                let before = spec.rounded[..index].iter().flatten().count() as u32;
                Method::Tma(TmaStore::new(spec, gemm, (before, output), tile, staging))
            }
            (_, Some(tile)) => {
                Method::Shifted(Shifted::new(View::new(k, output), tile, staging.address, spec.extent))
            }
            _ => Ranged::new(k, output, spec.tile)
                .map_or_else(|| Method::Lanes(View::new(k, output)), Method::Ranged),
        })
    }

    /// The stores for the results of `expression`, in a kernel whose threads each write their own cells.
    pub(crate) fn by_lanes(expression: &Expression<'k>) -> Self {
        Self::each(expression, |_, output| Method::Lanes(View::new(expression.k, output)))
    }

    /// Gives each output whose elements go to their own places the `method` for its index and its tensor.
    fn each(expression: &Expression<'k>, method: impl Fn(usize, &Tensor) -> Method<'k>) -> Self {
        let store = |(index, ((_, output), placement)): (usize, ((_, &Tensor), _))| {
            let method = match placement {
                Placement::Own => method(index, output),
                Placement::Scattered(map) => Method::Scattered(Scattered::new(expression, output, map)),
                Placement::Nowhere => Method::Nowhere,
            };
            (output.dtype, method)
        };
        Self(expression.gemm.stored().zip(expression.gemm.placements()).enumerate().map(store).collect())
    }

    /// The tasks that store one subtile, in order: each one's output, and its number among that output's.
    pub(super) fn tasks(&self) -> Vec<(usize, u32)> {
        let count =
            |method: &Method<'k>| if let Method::Shifted(shifted) = method { shifted.tasks() } else { 1 };
        let of_output = |index: usize| (0..count(&self.0[index].1)).map(move |task| (index, task));
        (0..self.0.len()).flat_map(of_output).collect()
    }

    /// Stores `words` at `cells` of `tile`. `number` counts the subtiles that this warp has stored of it before.
    pub(crate) fn all(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>, words: &Words<'k>) {
        for task @ (output, _) in self.tasks() {
            self.run(number, task, tile, cells, &words[output]);
        }
    }

    /// Like [`Self::all`] at the cells of `inputs`. If those came early, an address map does not load them again.
    pub(super) fn all_of(&self, number: u32, inputs: &Inputs<'_, 'k>, words: &Words<'k>) {
        for task @ (output, _) in self.tasks() {
            match &self.0[output] {
                (dtype, Method::Scattered(scattered)) if inputs.are_early() => {
                    scattered.store_at(
                        inputs,
                        &Element::split(*dtype, &words[output], inputs.cells.offsets.len()),
                    );
                }
                _ => self.run(number, task, inputs.tile, &inputs.cells, &words[output]),
            }
        }
    }

    /// Like [`Self::all`], but leaves whatever goes by TMA in its slot, for [`Self::send`].
    pub(super) fn stage(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>, words: &Words<'k>) {
        self.boxed().next().inspect(|first| first.await_slots(number, self.boxed().count() as u32));
        for task @ (output, _) in self.tasks() {
            match &self.0[output] {
                (dtype, Method::Tma(tma)) => tma.stage(
                    number,
                    tile,
                    cells,
                    &Element::split(*dtype, &words[output], cells.offsets.len()),
                ),
                _ => self.run(number, task, tile, cells, &words[output]),
            }
        }
    }

    /// In one lane, after a proxy fence: starts the stores that [`Self::stage`] has left.
    pub(super) fn send(&self, number: u32, tile: &OutputTile<'k>, cells: &Cells<'k>) {
        self.boxed().for_each(|tma| tma.send(number, tile, cells));
    }

    fn boxed(&self) -> impl Iterator<Item = &TmaStore<'k>> {
        self.0.iter().filter_map(|(_, method)| if let Method::Tma(tma) = method { Some(tma) } else { None })
    }

    /// Runs one of the [tasks](Self::tasks) of [`Self::all`], on its output's `words`. They must all come in order.
    pub(super) fn run(
        &self,
        number: u32,
        (output, task): (usize, u32),
        tile: &OutputTile<'k>,
        cells: &Cells<'k>,
        words: &[Value<'k>],
    ) {
        let (dtype, method) = &self.0[output];
        let elements = Element::split(*dtype, words, cells.offsets.len());
        match method {
            Method::Lanes(view) => view.store(tile.window(view), cells, &elements),
            Method::Ranged(ranged) => ranged.store(tile, cells, &elements),
            Method::Tma(tma) => tma.store(number, tile, cells, &elements),
            Method::Shifted(shifted) => shifted.run(task, tile, cells, &elements),
            Method::Scattered(scattered) => scattered.store(tile, cells, &elements),
            Method::Nowhere => {}
        }
    }
}
