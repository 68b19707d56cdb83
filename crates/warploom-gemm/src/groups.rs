//! Grouped products, in which each matrix of the batch has its own range of the caller's rows.
//!
//! The ranges are on the device, so the host cannot count the tiles. Blocks are persistent, and each walks the
//! groups once, numbering their tiles as it goes. A tile starts at its group's first row. It may read rows past the
//! group's last, but stores none of them.

use warploom_core::{DType, OperandId, Problem, Result, Slot, ensure};
use warploom_kernel::{Builder, Space, Type, Value, Variable};

use crate::Plan;
use crate::job::{Job, SIZE_LIMIT, Tensor};
use crate::scheduler::{Divisor, Grid};
use crate::tile::{View, oriented};

/// A large group is walked in bands of so many rows, whose tiles share their factors in the cache.
const BAND_ROWS: u32 = 2048;

impl Job {
    /// Takes on the problem's groups, if it has any. Tiles are then chosen for the rows of a large one.
    pub(crate) fn group(&mut self, problem: &Problem) {
        let Some(ends) = Tensor::of(problem, Slot::Ends(OperandId::A)) else { return };
        self.ends = Some(ends);
        self.size[0] = self.rows_of_a_matrix(problem.m);
        // An earlier kernel may be writing the ranges, which say what to load.
        self.constant = [false; 2];
        let extras = self.extras.iter_mut().map(|extra| &mut extra.tensor);
        for tensor in
            [&mut self.factors[0], &mut self.output].into_iter().chain(&mut self.operands).chain(extras)
        {
            if tensor.axis() == 0 {
                // A group may start at any row.
                tensor.alignment = tensor.dtype.bytes();
            }
        }
    }

    /// The rows that a tile should be planned for, of so many in all: those of a large group, if there are groups.
    pub(crate) fn rows_of_a_matrix(&self, rows: u64) -> u64 {
        if self.ends.is_some() { self.likely_rows(rows)[3] } else { rows }
    }

    /// A sample of the groups' sizes, in order, if so many rows are dealt out at random but not quite fairly.
    fn likely_rows(&self, rows: u64) -> [u64; 4] {
        let mean = rows as f64 / self.batch_count().max(1) as f64;
        let spread = mean.sqrt().max(mean / 8.0);
        [-1.5, -0.4, 0.4, 1.5].map(|deviations| ((mean + deviations * spread).ceil() as u64).min(rows))
    }

    /// The items that its groups, if it has any, are likely to make of so many rows along an axis. An item has that
    /// extent, and so many lie side by side.
    pub(crate) fn likely_items(
        &self,
        rows: u64,
        axis: usize,
        extent: [u64; 2],
        tiles: [u64; 2],
    ) -> Option<u64> {
        self.ends.as_ref()?;
        let tall: u64 = self.likely_rows(rows).iter().map(|rows| rows.div_ceil(extent[axis])).sum();
        Some((tall * self.batch_count()).div_ceil(4).max(1).saturating_mul(tiles[1 - axis]))
    }

    /// The kernel's axis that the groups divide, if there are any.
    pub(crate) fn grouped_axis(&self) -> Option<usize> {
        self.ends.as_ref().map(|_| usize::from(self.swapped))
    }
}

pub(crate) fn check_scheduling(job: &Job, plan: &Plan) -> Result<()> {
    let Some(axis) = job.grouped_axis() else { return Ok(()) };
    ensure!(
        plan.persistent && plan.split == 1,
        Unsupported,
        "only the kernel can count the tiles of groups. Use persistent=yes and split=1."
    );
    let [rows, columns] = [axis, 1 - axis].map(|axis| job.output.size[axis].div_ceil(plan.tile[axis].into()));
    let most = (rows + job.batch_count() + u64::from(BAND_ROWS)).saturating_mul(2 * columns);
    ensure!(most < SIZE_LIMIT, Unsupported, "the groups may have too many tiles to count. Use larger tiles.");
    Ok(())
}

/// One role's way through the groups.
pub(crate) struct Groups<'k> {
    k: &'k Builder,
    axis: usize,
    ends: View<'k>,
    count: Value<'k>,
    /// The rows of all groups, and of an item; the items side by side in a group, and in a band of it.
    rows: Value<'k>,
    height: u32,
    columns: Value<'k>,
    per_band: Divisor<'k>,
    /// The groups that have been reached, and the last one's rows and items, each from the first to past the last.
    reached: Variable<'k>,
    range: [Variable<'k>; 2],
    items: [Variable<'k>; 2],
}

/// Where an item lies.
pub(crate) struct Place<'k> {
    pub group: Value<'k>,
    /// Its index along each axis among its group's items, and where the first of those starts.
    pub tile: [Value<'k>; 2],
    pub origin: [Value<'k>; 2],
    /// The grouped axis, and where the group ends along it.
    pub end: (usize, Value<'k>),
}

impl<'k> Groups<'k> {
    pub(crate) fn new(k: &'k Builder, job: &Job, plan: &Plan, grid: &Grid) -> Option<Self> {
        let (axis, ends) = job.grouped_axis().zip(job.ends.as_ref())?;
        let (height, zero) = (plan.tile[axis] * plan.multicast[axis], |_| k.variable(Type::U32, 0));
        Some(Self {
            k,
            axis,
            ends: View::new(k, ends),
            count: k.argument(job.batch_count() as u32),
            rows: k.argument(job.output.size[axis] as u32),
            height,
            columns: k.argument(grid.tiles[1 - axis]),
            per_band: Divisor::new(k, BAND_ROWS.div_ceil(height) * grid.tiles[1 - axis]),
            reached: zero(0),
            range: [0, 1].map(zero),
            items: [0, 1].map(zero),
        })
    }

    /// Runs the body for every `step`th item from `first` on.
    pub(crate) fn for_each(&self, first: Value<'k>, step: Value<'k>, body: impl FnOnce(Value<'k>)) {
        let item = self.k.variable(Type::U32, first);
        self.seek(first);
        self.k.while_loop(
            || item.get().lt(self.items[1].get()),
            || {
                body(item.get());
                item.set(item.get() + step);
                self.seek(item.get());
            },
        );
    }

    /// Moves on to the group that has an item, or else to the last.
    fn seek(&self, item: Value<'k>) {
        let (k, zero) = (self.k, self.k.constant(Type::U32, 0));
        k.while_loop(
            || item.ge(self.items[1].get()) & self.reached.get().lt(self.count),
            || {
                let (group, start, first) = (self.reached.get(), self.range[1].get(), self.items[1].get());
                let given = k.load(
                    Space::Global,
                    DType::I32,
                    self.ends.window(&[group], [zero; 2]).address([0, 0]),
                    true,
                );
                let end = given.max(start.to(Type::I32)).to(Type::U32).min(self.rows);
                self.range.iter().zip([start, end]).for_each(|(held, row)| held.set(row));
                let past = first + self.tall() * self.columns;
                self.items.iter().zip([first, past]).for_each(|(held, item)| held.set(item));
                self.reached.set(group + 1);
            },
        );
    }

    /// The items one below the other in the current group.
    fn tall(&self) -> Value<'k> {
        (self.range[1].get() - self.range[0].get() + (self.height - 1)) / self.height
    }

    /// The place of the item that [`Self::for_each`] is at.
    pub(crate) fn place(&self, item: Value<'k>) -> Place<'k> {
        let (band, in_band) = self.per_band.divide(item - self.items[0].get());
        let above = band * BAND_ROWS.div_ceil(self.height);
        let tall = (self.tall() - above).min(BAND_ROWS.div_ceil(self.height));
        let column = in_band / tall;
        Place {
            group: self.reached.get() - 1,
            tile: oriented(self.axis, above + in_band - column * tall, column),
            origin: oriented(self.axis, self.range[0].get(), self.k.constant(Type::U32, 0)),
            end: (self.axis, self.range[1].get()),
        }
    }
}
