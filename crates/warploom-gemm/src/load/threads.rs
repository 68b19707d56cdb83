//! The loader whose threads move the vectors themselves, through registers or by asynchronous copies.
//!
//! A K loop may deal a thread's tasks out between multiplies. The loader converts, dequantises and transposes where
//! the stage differs from the operand.

use warploom_kernel::{Builder, Type, Value, Variable};

use super::ThreadLoadSpec;
use super::dequantize::{Dequantizer, ScaleStream};
use crate::problem::{Format, Operand, Part, Tensor, same_bits};
use crate::schedule::Work;
use crate::stage::{Interleaving, Stages};
use crate::tile::{Cells, Element, SharedTile, View, Window};

pub(crate) struct ThreadLoader<'k> {
    k: &'k Builder,
    pub(super) spec: &'k ThreadLoadSpec,
    view: View<'k>,
    /// The bytes from the operand's first part to each part. All have the same strides.
    distances: Vec<Value<'k>>,
    interleaving: Interleaving,
    /// The tile's layout, and its address in the first stage.
    tile: SharedTile,
    first: Value<'k>,
    cells: Cells<'k>,
    /// What is written past the edges, if not zero.
    padding: Option<Value<'k>>,
    /// If the operand holds codes. Its coordinates along K then count bytes.
    dequantizer: Option<Dequantizer<'k>>,
    format: Format,
}

/// The words of one vector, in registers.
type Held<'k> = Vec<Variable<'k>>;

/// A thread's vectors of one fill of the stage.
type Fill<'k> = Vec<Held<'k>>;

/// A loader on its way along the K range of one unit of work.
pub(crate) struct Stream<'a, 'k> {
    loader: &'a ThreadLoader<'k>,
    /// It starts at the thread's first vector, or under a clamp at the tile's corner.
    window: Window<'k>,
    address: Variable<'k>,
    /// If it walks from task to task, the address of the stored row that holds the last task's vector.
    cursor: Option<Variable<'k>>,
    /// The K that is left in the range.
    left: Variable<'k>,
    /// A step's fills from their fetch on, and all but the first from then until the stage has room for them.
    fetched: Vec<Fill<'k>>,
    waiting: Vec<Fill<'k>>,
    scales: Option<ScaleStream<'a, 'k>>,
}

impl<'k> ThreadLoader<'k> {
    /// The loader of `operand` for number `thread` among its threads. It writes `padding`, or zero, past the edges.
    pub(crate) fn new(
        spec: &'k ThreadLoadSpec,
        operand: &Operand,
        stages: Stages<'k>,
        thread: Value<'k>,
        padding: Option<Value<'k>>,
    ) -> Self {
        let (k, side) = (thread.builder(), spec.side);
        let view = View::new(k, operand.data());
        let cells = Cells::new(&spec.layout, thread, [k.constant(Type::U32, 0); 2]);
        let start = |data: &Tensor| k.pointer(data.address).named(data.name);
        let distance = |part: &Part| start(&part.data) - start(operand.data());
        Self {
            k,
            spec,
            view,
            distances: [k.constant(Type::I64, 0)]
                .into_iter()
                .chain(operand.parts[1..].iter().map(distance))
                .collect(),
            interleaving: stages.layout.interleavings[side],
            tile: stages.layout.tiles[side],
            first: stages.tiles[side],
            cells,
            padding,
            dequantizer: Dequantizer::new(k, operand, stages.layout, side),
            format: operand.format,
        }
    }

    /// Starts at the first tile of `work`.
    pub(crate) fn start<'a>(&'a self, work: &Work<'k>) -> Stream<'a, 'k> {
        let Self { k, spec, .. } = *self;
        let mut window = self
            .view
            .window(&work.tile.batch, [work.tile.corner[spec.side], self.format.stored(work.k_start)]);
        window.room[1] = window.room[1].min((work.k_steps * spec.depth()).to(Type::I32));
        work.k_end.inspect(|&end| window.room[1] = (end - work.k_start).to(Type::I32));
        let window = if spec.clamp.is_some() { window } else { window.moved(self.cells.origin()) };
        let words = if spec.asynchronous { 0 } else { self.vector_bytes().div_ceil(4) };
        let registers = |_| (0..words).map(|_| k.variable(Type::U32, 0)).collect();
        let fill = |_| (0..self.tasks() * spec.vectors as usize).map(registers).collect();
        Stream {
            loader: self,
            window,
            address: k.variable(Type::I64, window.address([0, 0])),
            cursor: self.walks().then(|| k.variable(Type::I64, 0)),
            left: k.variable(Type::I32, window.room[1]),
            fetched: (0..spec.fills).map(fill).collect(),
            waiting: (1..spec.fills).map(fill).collect(),
            scales: self.dequantizer.as_ref().map(|dequantizer| dequantizer.start(work, self.tasks())),
        }
    }

    fn tasks(&self) -> usize {
        self.cells.offsets.len() / (self.spec.vector * self.spec.vectors) as usize
    }

    /// Whether each task's address and mask are worked out from the last one's. Narrow copies are many, and the compiler
    /// would otherwise keep an offset and a mask for each in registers, or spill them.
    fn walks(&self) -> bool {
        self.spec.asynchronous && self.vector_bytes() < 16 && self.interleaving.parts == 1
    }

    fn vector_bytes(&self) -> u32 {
        self.spec.vector * self.view.dtype.bytes()
    }

    /// Runs `body` with the cells of `task`, in the threads for which they lie in the tile.
    fn in_task(&self, task: usize, body: impl FnOnce(&Cells<'k>)) {
        let ThreadLoadSpec { layout, extent, vector, vectors, .. } = self.spec;
        let (count, across) = ((vector * vectors) as usize, 1 - self.view.axis);
        let cells = self.cells.only(task * count..(task + 1) * count);
        let rows_in_a_pass = layout.origin(layout.thread_count() - 1)[across] + vectors;
        match extent[across] - cells.offsets[0][across] {
            rows if rows >= rows_in_a_pass => body(&cells),
            rows => self.k.when(cells.lane[across].lt(rows), || body(&cells)),
        }
    }
}

impl<'k> Stream<'_, 'k> {
    pub(crate) fn tasks(&self) -> usize {
        self.loader.tasks()
    }

    pub(crate) fn is_asynchronous(&self) -> bool {
        self.loader.spec.asynchronous
    }

    /// The window, in the right part of the operand, from which the offsets of a task's `cells` count.
    fn window(&self, cells: &Cells<'k>) -> Window<'k> {
        let ThreadLoader { k, interleaving, distances, .. } = self.loader;
        let window = |address| self.window.at(address, [self.window.room[0], self.left.get()]);
        if interleaving.parts == 1 {
            return window(self.address.get());
        }
        let row = cells.origin()[0] + cells.offsets[0][0];
        let (part, source) = interleaving.source(row);
        let by = [(source - row).to(Type::I32), k.constant(Type::I32, 0)];
        window(self.address.get() + part.select(distances)).moved(by)
    }

    /// Starts to load the vector at `offset` among a task's `cells`, and gives its words.
    fn load(&self, cells: &Cells<'k>, offset: [u32; 2]) -> Vec<Value<'k>> {
        let (ThreadLoader { spec, view, interleaving, distances, .. }, bytes) =
            (self.loader, self.loader.vector_bytes());
        let Some(clamp) = spec.clamp else { return self.window(cells).load_input(offset, bytes) };
        let [row, column] = cells.origin();
        let (part, row) = interleaving.source(row + offset[0]);
        let address = self.address.get() + part.select(distances);
        let corner = self.window.at(address, [self.window.room[0], self.left.get()]);
        clamp.window(view, corner, [row, column], offset[1]).load_input([0, 0], bytes)
    }

    /// Moves on to the next tile along K.
    fn advance(&self) {
        let depth = self.loader.spec.depth();
        self.address.set(self.address.get() + self.loader.view.strides[1] * depth);
        self.left.set(self.left.get() - depth);
        self.scales.iter().for_each(ScaleStream::advance);
    }

    /// Starts to load `task` of the current tile into registers. An asynchronous loader has nothing to do here.
    fn fetch(&self, task: usize) {
        if self.is_asynchronous() {
            return;
        }
        self.loader.in_task(task, |cells| {
            for (fill, index) in self.fetched.iter().zip(0..) {
                for ([row, column], registers) in self.vectors(task, cells, fill) {
                    let words = self.load(cells, [row, column + index * self.loader.spec.extent[1]]);
                    registers.iter().zip(words).for_each(|(register, word)| register.set(word));
                }
            }
            self.scales.iter().for_each(|scales| scales.fetch(task, cells));
        });
    }

    /// Where each vector of `task` starts among its `cells`, and the registers of `fill` that hold it.
    fn vectors<'f>(
        &self,
        task: usize,
        cells: &Cells<'k>,
        fill: &'f Fill<'k>,
    ) -> impl Iterator<Item = ([u32; 2], &'f Held<'k>)> {
        let starts = cells.offsets.iter().copied().step_by(self.loader.spec.vector as usize);
        starts.zip(&fill[task * self.loader.spec.vectors as usize..])
    }

    /// Moves the cursor, if there is one, on to `task`. Gives the address of its vector, and whether that is inside the edges.
    fn walk(&self, task: usize) -> Option<(Value<'k>, Value<'k>)> {
        let (ThreadLoader { spec, view, cells, .. }, cursor) = (self.loader, self.cursor?);
        let (offset, across) = (|task: usize| cells.offsets[task * spec.vector as usize], 1 - view.axis);
        let (from, before) = if task == 0 { (self.address, 0) } else { (cursor, offset(task - 1)[across]) };
        let (at, room) = (offset(task), [self.window.room[0], self.left.get()]);
        cursor.set(from.get() + view.strides[across] * (at[across] - before));
        // The last comparison is the one that differs between stored rows, and it depends on the step.
        let inside = room[view.axis].gt(at[view.axis]).select(room[across], 0).gt(at[across]);
        Some((cursor.get() + view.strides[view.axis] * at[view.axis], inside))
    }

    /// Writes `task` to `stage`: what `fill` holds, or by an asynchronous copy the current tile's vector. `behind` is
    /// the number of tiles that the stream has advanced since the fetch.
    fn commit(&self, task: usize, fill: &Fill<'k>, stage: Value<'k>, behind: u32) {
        let ThreadLoader { k, spec, tile, .. } = self.loader;
        let (address, walked) = (self.loader.first + stage, self.walk(task));
        self.loader.in_task(task, |cells| {
            if spec.asynchronous {
                let (window, offset, bytes) =
                    (self.window(cells), cells.offsets[0], self.loader.vector_bytes());
                let inside = walked.map_or_else(|| window.contains(offset), |(_, inside)| inside);
                let valid = inside.select(k.constant(Type::U32, bytes), 0);
                let to = address + tile.offset(cells.origin(), offset);
                let from = walked.map_or_else(|| window.address(offset), |(from, _)| from);
                return k.copy_async(to, from, bytes, valid);
            }
            if let Some(scales) = &self.scales {
                let (cells, weights) = scales.dequantize(task, cells, &fill[task]);
                return tile.write(address, &cells, &weights);
            }
            let staged = |(offset, registers): (_, &Vec<_>)| {
                self.staged(self.window(cells), offset, registers, behind)
            };
            tile.write(address, cells, &Vec::from_iter(self.vectors(task, cells, fill).flat_map(staged)));
        });
    }

    /// The elements of the vector in `registers`, which came from `offset` in `window`, in the stage's type.
    fn staged(
        &self,
        mut window: Window<'k>,
        offset: [u32; 2],
        registers: &[Variable<'k>],
        behind: u32,
    ) -> Vec<Element<'k>> {
        let ThreadLoader { k, spec, view, tile, padding, .. } = self.loader;
        let mut words: Vec<_> = registers.iter().map(|register| register.get()).collect();
        if !same_bits(view.dtype, tile.dtype) || padding.is_some() {
            window.room[1] = window.room[1] + behind * spec.depth();
            let convert = |number: Value<'k>| {
                let number = number.to(Type::holding(tile.dtype));
                padding.map_or(number, |padding| window.contains(offset).select(number, padding))
            };
            let numbers = k.unpack(view.dtype, &words, spec.vector).into_iter().map(convert);
            words = k.pack(tile.dtype, &Vec::from_iter(numbers));
        }
        Element::split(tile.dtype, &words, spec.vector as usize)
    }

    /// Brings the current tile to `stage`, but for the wait for asynchronous copies, and moves on.
    pub(crate) fn fill(&self, stage: Value<'k>) {
        self.prime();
        self.flush(stage);
    }

    /// Writes the current tile, which has been fetched, to `stage`, and moves on. Any fills but its first are left
    /// waiting.
    pub(crate) fn flush(&self, stage: Value<'k>) {
        (0..self.tasks()).for_each(|task| self.commit(task, &self.fetched[0], stage, 0));
        let (waiting, fetched) = (self.waiting.iter().flatten(), self.fetched[1..].iter().flatten());
        waiting.flatten().zip(fetched.flatten()).for_each(|(waiting, word)| waiting.set(word.get()));
        self.advance();
    }

    /// Writes number `fill` of the tile that was last flushed to `stage`.
    pub(crate) fn flush_waiting(&self, fill: u32, stage: Value<'k>) {
        (0..self.tasks()).for_each(|task| self.commit(task, &self.waiting[fill as usize - 1], stage, 1));
    }

    /// Fetches the current tile, for [`Self::flush`] or [`Self::refill`] to commit.
    pub(crate) fn prime(&self) {
        (0..self.tasks()).for_each(|task| self.fetch(task));
    }

    /// Runs one `task` of bringing the next tile to `stage`. A register is reloaded as soon as it is stored, so each load
    /// crosses the loop's back edge, and the compiler cannot sink it towards its store.
    pub(crate) fn refill(&self, task: usize, stage: Value<'k>) {
        let asynchronous = self.is_asynchronous();
        if !asynchronous && task == 0 {
            self.advance();
        }
        self.commit(task, &self.fetched[0], stage, 1);
        self.fetch(task);
        if asynchronous && task + 1 == self.tasks() {
            self.advance();
        }
    }
}
