//! The store for rows that start at any address.
//!
//! A warp stages 8 rows as they are. It then reads each from the first byte that is aligned in the output, and
//! stores whole vectors of 16 bytes. What is left at a row's two ends goes element by element.

use warploom_core::Result;
use warploom_kernel::{Builder, Layout, SharedLayout, Space, Type, Value};

use crate::problem::Tensor;
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, SharedTile, View, Window, quad, shift_down};

/// The rows that are staged at once.
const ROWS: u32 = 8;
/// The passes of the warp over rows that make one task.
const PASSES: u32 = 2;

/// How the rows of a subtile in `layout` are staged on their way to `output`.
pub(super) fn staging(output: &Tensor, layout: &Layout, [_, columns]: [u32; 2]) -> Result<SharedTile> {
    let bytes = columns * output.dtype.bytes();
    require!(
        output.is_contiguous() && output.axis() == 1,
        "store=shifted needs the output's rows contiguous, and swap=no. Use store=staged or direct."
    );
    require!(
        quad(layout) == Some(2) && bytes.is_multiple_of(16),
        "store=shifted takes accumulators in sets of 8 rows of whole 16-byte vectors, as mma and wgmma hold them. Use store=staged."
    );
    let layout = SharedLayout::padded(ROWS, bytes, if bytes.is_multiple_of(32) { 16 } else { 0 });
    Ok(SharedTile { dtype: output.dtype, axis: 1, layout })
}

pub(super) struct Shifted<'k> {
    k: &'k Builder,
    view: View<'k>,
    staged: SharedTile,
    staging: Value<'k>,
    extent: [u32; 2],
    /// The lanes side by side in a row.
    across: u32,
}

/// One staged row as a lane sees it.
struct Row<'k> {
    shared: Value<'k>,
    global: Value<'k>,
    /// Its bytes before the first aligned vector, and all of its bytes that lie inside the output.
    head: Value<'k>,
    length: Value<'k>,
}

impl<'k> Shifted<'k> {
    pub(super) fn new(view: View<'k>, staged: SharedTile, staging: Value<'k>, extent: [u32; 2]) -> Self {
        let across = (staged.layout.width / 16).next_power_of_two().clamp(4, 32);
        Self { k: staging.builder(), view, staged, staging, extent, across }
    }

    /// The tasks for each 8 rows: one that stages them and stores their ends, then those that store vectors.
    fn tasks_a_staging(&self) -> u32 {
        1 + ROWS.div_ceil(PASSES * 32 / self.across)
    }

    pub(super) fn tasks(&self) -> u32 {
        self.extent[0] / ROWS * self.tasks_a_staging()
    }

    pub(super) fn run(&self, task: u32, tile: &OutputTile<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let (top, task) = (task / self.tasks_a_staging() * ROWS, task % self.tasks_a_staging());
        let window = self
            .view
            .window(&tile.batch, [tile.corner[0] + cells.corner[0] + top, tile.corner[1] + cells.corner[1]]);
        if task == 0 {
            self.stage(top, cells, elements);
            return self.store_ends(window);
        }
        let down = 32 / self.across;
        for first in ((task - 1) * PASSES * down..ROWS).step_by(down as usize).take(PASSES as usize) {
            self.store_vectors(&self.row(window, self.k.lane() / self.across + first));
        }
    }

    fn stage(&self, top: u32, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let indices: Vec<_> = (0..elements.len()).filter(|&index| cells.offsets[index][0] == top).collect();
        let mut rows = cells.only(indices.iter().copied());
        rows.corner = [self.k.constant(Type::U32, 0); 2];
        rows.offsets.iter_mut().for_each(|offset| offset[0] = 0);
        // Slower lanes may still be reading the rows before these.
        self.k.warp_barrier();
        self.staged.write(self.staging, &rows, &Vec::from_iter(indices.iter().map(|&at| elements[at])));
        self.k.warp_barrier();
    }

    fn row(&self, window: Window<'k>, index: Value<'k>) -> Row<'k> {
        let row = window.moved([index, self.k.constant(Type::U32, 0)]);
        let (global, columns) =
            (row.address([0, 0]), window.room[1].max(0).to(Type::U32).min(self.extent[1]));
        Row {
            shared: self.staging + index * self.staged.layout.pitch,
            global,
            head: -global.to(Type::U32) % 16,
            length: row.room[0].gt(0).select(columns * self.staged.dtype.bytes(), 0),
        }
    }

    fn store_vectors(&self, row: &Row<'k>) {
        let (k, last) = (self.k, self.staged.layout.width - 16);
        for start in
            (0..=last).step_by(16 * self.across as usize).map(|start| k.lane() % self.across * 16 + start)
        {
            let vectors = [start, start + 16]
                .map(|at| k.load_words(Space::Shared, row.shared + at.min(last), 16, true));
            let (address, inside) =
                (row.global + (start + row.head).to(Type::I64), (start + row.head + 16).le(row.length));
            k.store_words(Space::Global, address, 16, &shift_down(vectors, row.head), inside);
        }
    }

    fn store_ends(&self, window: Window<'k>) {
        let (k, bytes) = (self.k, self.staged.dtype.bytes());
        let lanes = 16 / bytes;
        for end in (0..2 * ROWS).step_by((32 / lanes) as usize).map(|first| k.lane() / lanes + first) {
            let (row, is_head) = (self.row(window, end / 2), (end % 2).eq(0));
            let head = row.head.min(row.length);
            let tail = row.length - (row.length - head) % 16;
            let byte = (!is_head).select(tail, 0) + k.lane() % lanes * bytes;
            let inside = byte.lt(is_head.select(head, row.length));
            let element = k.load_words(Space::Shared, row.shared + byte, bytes, inside);
            k.store_words(Space::Global, row.global + byte.to(Type::I64), bytes, &element, inside);
        }
    }
}
