//! The loader whose threads move the vectors themselves, through registers or by asynchronous copies.
//!
//! Each vector of a thread is a numbered task, which a main loop may deal out between multiplies. The loader
//! converts and transposes if the stage's format differs from the factor's.

use warploom_core::{Result, ensure};
use warploom_kernel::{Builder, Digit, Layout, Type, Value, Variable};

use super::{same_bits, widest_vector};
use crate::Plan;
use crate::gating::Gating;
use crate::job::{Job, Tensor};
use crate::kernel::Context;
use crate::plan::{Loading, Staging};
use crate::quantized::{Decoder, Decoding};
use crate::scheduler::Work;
use crate::tile::{Cells, Element, Format, View, Window, deal, gcd};

/// Which of so many threads loads which vector of one side's tile.
pub(crate) fn task_layout(
    job: &Job,
    plan: &Plan,
    format: &Format,
    side: usize,
    threads: u32,
    gating: Option<Gating>,
) -> Result<Layout> {
    let (factor, name, vector) = (&job.factors[side], job.name(side), plan.vector.0[side]);
    let (extent, axis, bytes) = ([plan.tile[side], plan.tile[2]], factor.axis(), factor.dtype.bytes());
    let widest = widest_vector(job, plan, side, format.axis);
    ensure!(
        vector.is_power_of_two() && vector <= widest,
        Unsupported,
        "{name} cannot be loaded {vector} elements at a time: its sizes, strides and address allow powers of two \
         up to {widest}. Use vector={widest}, or a repack."
    );
    ensure!(
        job.coding(side).is_none() || vector == 16,
        Unsupported,
        "codes are decoded 16 bytes at a time. Use vector=16."
    );
    ensure!(
        extent[axis].is_multiple_of(vector),
        Unsupported,
        "a vector of {vector} would straddle two of the stage's lines of {} elements. Use vector={}.",
        extent[axis],
        gcd(extent[axis], vector)
    );
    ensure!(
        plan.loader != Loading::Async || vector * bytes >= 4,
        Unsupported,
        "an async copy moves 4 bytes or more, not {}. Use a wider vector, or loader=sync.",
        vector * bytes
    );
    if let Some(gating) = gating.filter(|_| axis == 0) {
        gating.check_rows(vector, "Use a narrower vector.")?;
    }
    if turns_in_registers(plan, format, axis) {
        return Ok(deal_blocks(extent, format, vector, threads));
    }
    let mut across = gcd(extent[axis] / vector, threads);
    if format.axis != axis {
        // Lanes along a line write to different lines of the stage, so they take no more than a sector if they can.
        across = gcd(across, (32 / (vector * bytes)).max(threads / extent[1 - axis]).next_power_of_two());
        let slots = deal(extent, axis, vector, across, threads).slots;
        return Ok(Layout::new(turning_lanes(format, vector, [across, threads / across]), slots));
    }
    let (layout, line) =
        (deal(extent, axis, vector, across, threads), across * vector * format.dtype.bytes());
    if matches!(line, 32 | 64) && format.layout.pitch == line + 16 && (threads / across).is_multiple_of(8) {
        // Several short lines are written at once. Neighbours would share banks; lines this far apart take the next.
        let (apart, lines) = (line / 16, |size, step| Digit::along(1 - axis, size, step));
        let along = Digit::along(axis, across, vector);
        let lanes = [along, lines(8 / apart, apart), lines(apart, 1), lines(threads / across / 8, 8)];
        return Ok(Layout::new(lanes, layout.slots));
    }
    Ok(layout)
}

/// Numbers a grid of threads, `across` the stage's lines and `along` them, so that those which write together do
/// so in different banks.
fn turning_lanes(format: &Format, vector: u32, [across, along]: [u32; 2]) -> [Digit; 4] {
    // Lines a vector apart start at multiples of this in the 128 bytes of the banks.
    let (spacing, bytes) = (gcd(vector * format.layout.pitch, 128), format.dtype.bytes());
    let interleaves = across.is_multiple_of(128 / spacing) && along.is_multiple_of(spacing / bytes);
    let [lines, cells] =
        if interleaves { [128 / spacing, spacing / bytes] } else { [1, gcd(along, 32.min(128 / bytes))] };
    [
        Digit::along(1 - format.axis, lines, vector),
        Digit::along(format.axis, cells, 1),
        Digit::along(1 - format.axis, across / lines, lines * vector),
        Digit::along(format.axis, along / cells, cells),
    ]
}

/// Whether a task is a block of vectors from neighbouring lines, which the thread turns before it writes them.
fn turns_in_registers(plan: &Plan, format: &Format, factor_axis: usize) -> bool {
    plan.loader == Loading::Sync && plan.stage == Staging::Swizzled && [factor_axis, format.axis] == [0, 1]
}

/// Deals out such blocks, as deep as a write to the stage can be. Lanes go along K first: those that write together
/// then share a line of the stage, whereas lines a vector apart would have the same banks.
fn deal_blocks([rows, depth]: [u32; 2], format: &Format, vector: u32, threads: u32) -> Layout {
    let deep = gcd((rows / vector * depth / threads).max(1), format.widest_vector());
    let along = gcd(format.layout.width / format.dtype.bytes() / deep, gcd(threads, 32));
    let across = gcd(rows / vector, threads / along);
    let down = threads / along / across;
    Layout::new(
        [Digit::columns(along, deep), Digit::rows(across, vector), Digit::columns(down, along * deep)],
        [
            Digit::rows(vector, 1),
            Digit::columns(deep, 1),
            Digit::rows(rows / (across * vector), across * vector),
            Digit::columns(depth.div_ceil(down * along * deep), down * along * deep),
        ],
    )
}

pub(crate) struct ThreadLoader<'k> {
    k: &'k Builder,
    side: usize,
    view: View<'k>,
    /// If this side has a second weight, the bytes from the first to it.
    up: Option<(Gating, Value<'k>)>,
    format: Format,
    /// The tile's address in the first stage.
    tile: Value<'k>,
    extent: [u32; 2],
    cells: Cells<'k>,
    /// The lines that the threads cover in one pass.
    lines_a_pass: u32,
    /// The elements in a vector, and the vectors in a task.
    vector: usize,
    deep: usize,
    asynchronous: bool,
    /// What is written past the edges, if not zero.
    padding: Option<Value<'k>>,
    /// If the factor holds codes. Its coordinates along K then count bytes.
    decoder: Option<Decoder<'k>>,
}

/// A loader on its way along K.
pub(crate) struct Stream<'a, 'k> {
    loader: &'a ThreadLoader<'k>,
    window: Window<'k>,
    address: Variable<'k>,
    /// The K that is left in the slice.
    left: Variable<'k>,
    /// Each vector's words, between fetch and commit.
    held: Vec<Vec<Variable<'k>>>,
    decoding: Option<Decoding<'a, 'k>>,
}

impl<'k> ThreadLoader<'k> {
    /// The loader of one side, for the thread of that index among those that load it.
    pub(crate) fn new(context: &Context<'k>, side: usize, thread: Value<'k>) -> Self {
        let Context { k, design, shared, step, .. } = *context;
        let (plan, layout, tile) = (&design.plan, &design.tasks[side], shared.tiles[side]);
        let padding = step.map(|custom| custom.padding(k, Type::holding(design.job.compute)));
        let (factor, gating) =
            (&design.job.factors[side], design.gating.filter(|gating| gating.side == side));
        let view = View::new(k, factor);
        let deep = if turns_in_registers(plan, &design.formats[side], view.axis) { layout.run(1) } else { 1 };
        let distance =
            |(gating, up): (_, &Tensor)| (gating, k.pointer(up.address) - k.pointer(factor.address));
        Self {
            k,
            side,
            format: design.formats[side],
            tile,
            extent: [plan.tile[side], design.job.stored(plan, side).tile[2]],
            cells: Cells::new(layout, thread, [k.constant(Type::U32, 0); 2]),
            lines_a_pass: layout.origin(layout.thread_count() - 1)[1 - view.axis] + deep,
            vector: plan.vector.0[side] as usize,
            deep: deep as usize,
            asynchronous: plan.loader == Loading::Async,
            view,
            up: gating.zip(design.job.up.as_ref()).map(distance),
            padding,
            decoder: Decoder::new(k, design, side),
        }
    }

    pub(crate) fn tasks(&self) -> usize {
        self.cells.offsets.len() / (self.vector * self.deep)
    }

    /// Starts at the first tile of a slice of so many steps.
    pub(crate) fn start<'a>(&'a self, work: &Work<'k>, steps: Value<'k>) -> Stream<'a, 'k> {
        let k = self.k;
        let start = self.decoder.as_ref().map_or(work.start, |decoder| decoder.byte(work.start));
        let mut window = self.view.window(&work.batch, [work.corner[self.side], start]);
        window.room[1] = window.room[1].min((steps * self.extent[1]).to(Type::I32));
        let window = window.moved(self.cells.origin());
        let words = if self.asynchronous { 0 } else { self.bytes().div_ceil(4) };
        let registers = |_| (0..words).map(|_| k.variable(Type::U32, 0)).collect();
        Stream {
            loader: self,
            window,
            address: k.variable(Type::I64, window.address([0, 0])),
            left: k.variable(Type::I32, window.room[1]),
            held: (0..self.tasks() * self.deep).map(registers).collect(),
            decoding: self.decoder.as_ref().map(|decoder| decoder.start(work, self.tasks())),
        }
    }

    fn bytes(&self) -> u32 {
        self.vector as u32 * self.view.dtype.bytes()
    }

    /// Runs the body with a task's cells, in the threads for which they lie in the tile.
    fn in_task(&self, task: usize, body: impl FnOnce(&Cells<'k>)) {
        let count = self.vector * self.deep;
        let cells = self.cells.only(task * count..(task + 1) * count);
        let across = 1 - self.view.axis;
        match self.extent[across] - cells.offsets[0][across] {
            lines if lines >= self.lines_a_pass => body(&cells),
            lines => self.k.when(cells.lane[across].lt(lines), || body(&cells)),
        }
    }
}

impl<'k> Stream<'_, 'k> {
    pub(crate) fn tasks(&self) -> usize {
        self.loader.tasks()
    }

    /// The window from which a task's offset counts.
    fn window(&self, cells: &Cells<'k>) -> Window<'k> {
        let window = |address| self.window.at(address, [self.window.room[0], self.left.get()]);
        let Some((gating, distance)) = self.loader.up else { return window(self.address.get()) };
        let row = cells.origin()[0] + cells.offsets[0][0];
        let (is_up, source) = gating.source(row);
        let by = [(source - row).to(Type::I32), self.loader.k.constant(Type::I32, 0)];
        window(self.address.get() + is_up.select(distance, 0)).moved(by)
    }

    /// Moves on to the next tile along K.
    fn advance(&self) {
        let depth = self.loader.extent[1];
        self.address.set(self.address.get() + self.loader.view.strides[1] * depth);
        self.left.set(self.left.get() - depth);
        self.decoding.iter().for_each(Decoding::advance);
    }

    /// Starts a task's load of the current tile into registers. An asynchronous loader has nothing to do here.
    fn fetch(&self, task: usize) {
        let loader = self.loader;
        if loader.asynchronous {
            return;
        }
        loader.in_task(task, |cells| {
            for (offset, registers) in self.vectors(task, cells) {
                let words = self.window(cells).load_input(offset, loader.bytes());
                registers.iter().zip(words).for_each(|(register, word)| register.set(word));
            }
            self.decoding.iter().for_each(|decoding| decoding.fetch(task, cells));
        });
    }

    /// Where each of a task's vectors starts, and its registers.
    fn vectors(
        &self,
        task: usize,
        cells: &Cells<'k>,
    ) -> impl Iterator<Item = ([u32; 2], &Vec<Variable<'k>>)> {
        let starts = cells.offsets.iter().copied().step_by(self.loader.vector);
        starts.zip(&self.held[task * self.loader.deep..])
    }

    /// Writes a task's vector to the stage so many bytes past the first: the one fetched, or by an asynchronous
    /// copy the current tile's. `behind` is the number of tiles that the stream has advanced since the fetch.
    fn commit(&self, task: usize, stage: Value<'k>, behind: u32) {
        let ThreadLoader { k, format, .. } = self.loader;
        let tile = self.loader.tile + stage;
        self.loader.in_task(task, |cells| {
            if self.loader.asynchronous {
                let (window, offset, bytes) = (self.window(cells), cells.offsets[0], self.loader.bytes());
                let valid = window.contains(offset).select(k.constant(Type::U32, bytes), 0);
                return k.copy_async(
                    tile + format.offset(cells.origin(), offset),
                    window.address(offset),
                    bytes,
                    valid,
                );
            }
            if let Some(decoding) = &self.decoding {
                let (cells, weights) = decoding.decode(task, cells, &self.held[task]);
                return format.write(tile, &cells, &weights);
            }
            let staged = |(offset, registers): (_, &Vec<_>)| {
                self.staged(self.window(cells), offset, registers, behind)
            };
            format.write(tile, cells, &Vec::from_iter(self.vectors(task, cells).flat_map(staged)));
        });
    }

    /// A fetched vector's elements in the stage's type.
    fn staged(
        &self,
        mut window: Window<'k>,
        offset: [u32; 2],
        registers: &[Variable<'k>],
        behind: u32,
    ) -> Vec<Element<'k>> {
        let ThreadLoader { k, view, format, extent, vector, padding, .. } = self.loader;
        let mut words: Vec<_> = registers.iter().map(|register| register.get()).collect();
        if !same_bits(view.dtype, format.dtype) || padding.is_some() {
            window.room[1] = window.room[1] + behind * extent[1];
            let convert = |number: Value<'k>| {
                let number = number.to(Type::holding(format.dtype));
                padding.map_or(number, |padding| window.contains(offset).select(number, padding))
            };
            let numbers = k.unpack(view.dtype, &words, *vector as u32).into_iter().map(convert);
            words = k.pack(format.dtype, &Vec::from_iter(numbers));
        }
        Element::split(format.dtype, &words, *vector)
    }

    /// Brings the current tile to a stage, but for the wait for asynchronous copies, and moves on.
    pub(crate) fn fill(&self, stage: Value<'k>) {
        self.prime();
        self.flush(stage);
    }

    /// Writes the current tile, which has been fetched, to a stage, and moves on.
    pub(crate) fn flush(&self, stage: Value<'k>) {
        (0..self.tasks()).for_each(|task| self.commit(task, stage, 0));
        self.advance();
    }

    /// Fetches the current tile, for [`Self::flush`] or [`Self::refill`] to commit.
    pub(crate) fn prime(&self) {
        (0..self.tasks()).for_each(|task| self.fetch(task));
    }

    /// One task of bringing the next tile to a stage. A register is reloaded as soon as it is stored, so each load
    /// crosses the loop's back edge, and the compiler cannot sink it towards its store.
    pub(crate) fn refill(&self, task: usize, stage: Value<'k>) {
        let asynchronous = self.loader.asynchronous;
        if !asynchronous && task == 0 {
            self.advance();
        }
        self.commit(task, stage, 1);
        self.fetch(task);
        if asynchronous && task + 1 == self.tasks() {
            self.advance();
        }
    }
}
