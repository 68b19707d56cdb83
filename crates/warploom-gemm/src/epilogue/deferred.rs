//! Stores that wait in registers, to be dealt out between the next tile's multiplies.
//!
//! Only the store is deferred. The expression has run on the full accumulators, so the result is still rounded once.

use warploom_kernel::{Type, Value, Variable};

use super::{Epilogue, Finishing};
use crate::mma::Mma;
use crate::problem::Tensor;
use crate::schedule::OutputTile;

pub(crate) struct Deferred<'a, 'k> {
    epilogue: &'a Epilogue<'k>,
    /// Whether a tile is held, where it lies, and each held subtile's words for each output.
    holds: Variable<'k>,
    batch: Vec<Variable<'k>>,
    corner: [Variable<'k>; 2],
    end: Option<(usize, Variable<'k>)>,
    subtiles: Vec<Vec<Vec<Variable<'k>>>>,
    /// The steps of K from one task to the next. Two leave TMA time for the loads, if K is long enough.
    spacing: Value<'k>,
}

impl<'a, 'k> Deferred<'a, 'k> {
    /// The deferred store of `epilogue`, if its spec has one, in a kernel whose tiles take `k_steps` steps.
    pub(crate) fn new(epilogue: &'a Epilogue<'k>, k_steps: u32) -> Option<Self> {
        let Epilogue { k, spec, gemm, .. } = *epilogue;
        let word = |_| k.variable(Type::U32, 0);
        let output = |(_, output): (_, &Tensor)| (0..spec.words(output) as usize).map(word).collect();
        let subtile = |_| gemm.stored().map(output).collect();
        let tasks = spec.held_subtiles * epilogue.stores.tasks().len() as u32;
        (spec.held_subtiles > 0).then(|| Self {
            epilogue,
            holds: k.variable(Type::Bool, false),
            batch: (0..gemm.batch.len()).map(word).collect(),
            corner: [0, 1].map(word),
            end: gemm.grouped_axis().map(|axis| (axis, word(0))),
            subtiles: (0..spec.held_subtiles).map(subtile).collect(),
            spacing: k.argument((k_steps / tasks.max(1)).clamp(1, 2)).named("store_spacing"),
        })
    }

    fn tasks(&self) -> u32 {
        (self.subtiles.len() * self.epilogue.stores.tasks().len()) as u32
    }

    fn first_held(&self) -> u32 {
        self.epilogue.spec.subtiles - self.subtiles.len() as u32
    }

    /// Finishes `tile` from the accumulators of `mma`, and keeps what it can. The tile before must have been stored.
    pub(crate) fn hold(&self, mma: &Mma<'k>, tile: &Finishing<'_, 'k>) {
        let (epilogue, OutputTile { batch, corner, end }) = (self.epilogue, tile.tile);
        for subtile in 0..self.first_held() {
            let (cells, words) = (epilogue.fixed_cells(subtile), epilogue.round(mma, tile, subtile));
            epilogue.stores.all(subtile, tile.tile, &cells, &words);
        }
        for (held, subtile) in self.subtiles.iter().zip(self.first_held()..) {
            let words = epilogue.round(mma, tile, subtile).into_iter().flatten();
            held.iter().flatten().zip(words).for_each(|(held, word)| held.set(word));
        }
        let place = self.batch.iter().chain(&self.corner).zip(batch.iter().chain(corner));
        place.for_each(|(held, &value)| held.set(value));
        self.end.zip(*end).inspect(|((_, held), (_, end))| held.set(*end));
        self.holds.set(true);
    }

    /// Says that what was held has been stored, where no other tile may take its place. That frees its registers.
    pub(crate) fn forget(&self) {
        self.subtiles.iter().flatten().flatten().for_each(|held| held.set(0));
        self.holds.set(false);
    }

    /// The steps of K over which what is held is stored.
    pub(crate) fn steps(&self) -> Value<'k> {
        self.holds.get().select(self.spacing * self.tasks(), 0)
    }

    /// Runs the task that is due at `step` of those, if one is.
    pub(crate) fn at_step(&self, step: Value<'k>) {
        for task in 0..self.tasks() {
            self.epilogue.k.when(step.eq(self.spacing * task), || self.run(task));
        }
    }

    /// Stores the last tile.
    pub(crate) fn flush(&self) {
        self.epilogue.k.when(self.holds.get(), || (0..self.tasks()).for_each(|task| self.run(task)));
    }

    fn run(&self, task: u32) {
        let (epilogue, get) = (self.epilogue, |held: &Variable<'k>| held.get());
        let tasks = epilogue.stores.tasks();
        let (held, task @ (output, _)) = (task as usize / tasks.len(), tasks[task as usize % tasks.len()]);
        let tile = OutputTile {
            batch: self.batch.iter().map(get).collect(),
            corner: self.corner.each_ref().map(get),
            end: self.end.map(|(axis, held)| (axis, held.get())),
        };
        let (words, subtile) =
            (Vec::from_iter(self.subtiles[held][output].iter().map(get)), self.first_held() + held as u32);
        epilogue.stores.run(subtile, task, &tile, &epilogue.fixed_cells(subtile), &words);
    }
}
