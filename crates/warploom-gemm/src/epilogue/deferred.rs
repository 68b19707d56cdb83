//! Stores that wait in registers, to be dealt out between the next tile's multiplies.
//!
//! Only the store is deferred. The expression has run on the full sums, so the result is still rounded once.

use warploom_kernel::{Type, Value, Variable};

use super::{Epilogue, Finishing};
use crate::kernel::Context;
use crate::product::Product;
use crate::scheduler::Work;

pub(crate) struct Deferred<'a, 'k> {
    epilogue: &'a Epilogue<'k>,
    /// Whether a tile is held, which one, and each chunk's words.
    holds: Variable<'k>,
    batch: Vec<Variable<'k>>,
    corner: [Variable<'k>; 2],
    end: Option<(usize, Variable<'k>)>,
    chunks: Vec<Vec<Variable<'k>>>,
    /// The steps from one task to the next. Two leave the copy engine time for the loads, if K is long enough.
    spacing: Value<'k>,
}

impl<'a, 'k> Deferred<'a, 'k> {
    pub(crate) fn new(context: &Context<'k>, epilogue: &'a Epilogue<'k>) -> Self {
        let Context { k, design, .. } = *context;
        let (outlet, word) = (&design.outlet, |_| k.variable(Type::U32, 0));
        let chunk = |_| (0..(outlet.held_registers / outlet.held_chunks) as usize).map(word).collect();
        Self {
            epilogue,
            holds: k.variable(Type::Bool, false),
            batch: (0..design.job.batch.len()).map(word).collect(),
            corner: [0, 1].map(word),
            end: design.job.grouped_axis().map(|axis| (axis, word(0))),
            chunks: (0..outlet.held_chunks).map(chunk).collect(),
            spacing: k
                .argument((design.grid.steps / (outlet.held_chunks * epilogue.sink.tasks())).clamp(1, 2)),
        }
    }

    fn tasks(&self) -> u32 {
        self.chunks.len() as u32 * self.epilogue.sink.tasks()
    }

    fn first_held(&self) -> u32 {
        self.epilogue.design.outlet.chunks - self.chunks.len() as u32
    }

    /// Finishes a tile and keeps what it can. The one before must have had all of its turns.
    pub(crate) fn hold(&self, product: &dyn Product<'k>, tile: &Finishing<'_, 'k>) {
        let (sink, work) = (&self.epilogue.sink, tile.work);
        for chunk in 0..self.first_held() {
            let (cells, words) =
                (self.epilogue.fixed_cells(chunk), self.epilogue.round(product, tile, chunk));
            (0..sink.tasks()).for_each(|task| sink.run(chunk, task, work, &cells, &words));
        }
        for (held, chunk) in self.chunks.iter().zip(self.first_held()..) {
            held.iter()
                .zip(self.epilogue.round(product, tile, chunk))
                .for_each(|(held, word)| held.set(word));
        }
        let place = self.batch.iter().chain(&self.corner).zip(work.batch.iter().chain(&work.corner));
        place.for_each(|(held, &value)| held.set(value));
        self.end.zip(work.end).inspect(|((_, held), (_, end))| held.set(*end));
        self.holds.set(true);
    }

    /// The turns that it takes to store what is held.
    pub(crate) fn turns(&self) -> Value<'k> {
        self.holds.get().select(self.spacing * self.tasks(), 0)
    }

    pub(crate) fn take_turn(&self, turn: Value<'k>) {
        for task in 0..self.tasks() {
            self.epilogue.k.when(turn.eq(self.spacing * task), || self.run(task));
        }
    }

    /// Stores the last tile.
    pub(crate) fn flush(&self) {
        self.epilogue.k.when(self.holds.get(), || (0..self.tasks()).for_each(|task| self.run(task)));
    }

    fn run(&self, task: u32) {
        let (epilogue, get) = (self.epilogue, |held: &Variable<'k>| held.get());
        let (chunk, task) = (task / epilogue.sink.tasks(), task % epilogue.sink.tasks());
        let start = epilogue.k.constant(Type::U32, 0);
        let work = Work {
            batch: self.batch.iter().map(get).collect(),
            corner: self.corner.each_ref().map(get),
            start,
            end: self.end.map(|(axis, held)| (axis, held.get())),
        };
        let words: Vec<_> = self.chunks[chunk as usize].iter().map(get).collect();
        let chunk = self.first_held() + chunk;
        epilogue.sink.run(chunk, task, &work, &epilogue.fixed_cells(chunk), &words);
    }
}
