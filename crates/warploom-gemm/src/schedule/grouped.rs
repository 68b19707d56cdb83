//! The order of tiles in a grouped product.
//!
//! The groups' ranges are on the device, so the host cannot count the tiles. Either blocks are persistent, or
//! there is one for each tile that there could be. Each walks the groups, numbering their tiles as it goes, and passes
//! over most of many by an [index](GroupIndex). A tile starts at its group's first row. It may read rows past the
//! group's last, but stores none of them.

use warploom_core::{DType, Result};
use warploom_kernel::{Builder, Space, Type, Value, Variable};

use super::{Divisor, GroupIndex, OutputTile, ScheduleSpec};
use crate::math::oriented;
use crate::plan::Plan;
use crate::problem::{Gemm, SIZE_LIMIT};
use crate::tile::View;

/// A large group is walked in bands of this many rows, whose tiles share their operands in L2.
const BAND_ROWS: u32 = 2048;

/// Refuses a `plan` that cannot walk groups which divide `axis`.
pub(super) fn check(gemm: &Gemm, plan: &Plan, axis: usize) -> Result<()> {
    require!(!plan.has_workspace(), "groups split K only within a cluster. Use reduce=cluster or split=1.");
    let [rows, columns] =
        [axis, 1 - axis].map(|axis| gemm.output.size[axis].div_ceil(plan.tile[axis].into()));
    let most = (rows + gemm.batch_count() + u64::from(BAND_ROWS)).saturating_mul(2 * columns);
    require!(most < SIZE_LIMIT, "the groups may have too many tiles to count. Use larger tiles.");
    Ok(())
}

/// One thread's way through the groups.
pub(super) struct Grouped<'k> {
    k: &'k Builder,
    pub axis: usize,
    /// The batch's axes: one, or none if there is a single group.
    batch_axes: usize,
    ends: View<'k>,
    count: Value<'k>,
    /// The rows of all groups, and of an item; the items side by side in a group, and those in a band.
    rows: Value<'k>,
    height: u32,
    columns: Value<'k>,
    per_band: Divisor<'k>,
    /// The number of groups that have been reached, and the last one's half-open ranges of rows and of items.
    reached: Variable<'k>,
    range: [Variable<'k>; 2],
    items: [Variable<'k>; 2],
    index: Option<GroupIndex<'k>>,
    /// The groups that are taken to have one row of items each until their ranges are known: all, or none.
    guessed: u32,
}

impl<'k> Grouped<'k> {
    /// The walk, if `gemm` has groups. Any index of them is kept at `index_memory`.
    pub(super) fn new(
        k: &'k Builder,
        spec: &ScheduleSpec,
        gemm: &Gemm,
        index_memory: Option<Value<'k>>,
    ) -> Option<Self> {
        let axis = gemm.grouped_axis()?;
        let (height, zero) = (spec.item_extent[axis], |_| k.variable(Type::U32, 0));
        let are_most_chosen = 2.0 * gemm.likely_groups(gemm.rows()) >= gemm.batch_count() as f64;
        Some(Self {
            k,
            axis,
            batch_axes: gemm.batch.len(),
            ends: View::new(k, gemm.operands[axis].rows.group_ends.as_ref()?),
            count: k.argument(gemm.batch_count() as u32).named("groups"),
            rows: k.argument(gemm.output.size[axis] as u32).named("grouped_rows"),
            height,
            columns: k.argument(spec.tiles[1 - axis]).named("item_columns"),
            per_band: Divisor::new(k, "band_items", BAND_ROWS.div_ceil(height) * spec.tiles[1 - axis]),
            reached: zero(0),
            range: [0, 1].map(zero),
            items: [0, 1].map(zero),
            index: index_memory.map(|memory| GroupIndex::new(memory, gemm.batch_count())),
            guessed: if spec.tiles[axis] == 1 && are_most_chosen { gemm.batch_count() as u32 } else { 0 },
        })
    }

    /// Where `item` lies if each group has one row of items, with the corner counted in items, and whether that is likely.
    pub(super) fn guess(&self, item: Value<'k>) -> (OutputTile<'k>, Value<'k>) {
        let (k, group) = (self.k, item / self.columns);
        let corner = oriented(self.axis, k.constant(Type::U32, 0), item - group * self.columns);
        let is_likely = group.lt(k.argument(self.guessed).named("guessed_groups"));
        (OutputTile { batch: vec![group; self.batch_axes], corner, end: None }, is_likely)
    }

    /// Fills the index, if there is one, and has one thread run `counted` with the number of items. All of the block's
    /// threads call it together.
    pub(super) fn make_index(&self, counted: Option<impl FnOnce(Value<'k>)>) {
        let items = |rows: Value<'k>| (rows + (self.height - 1)) / self.height * self.columns;
        if let Some(index) = &self.index {
            index.make(|group, start| self.end(group, start), items, counted);
        }
    }

    /// Runs `body` for `item`, if the groups have that many.
    pub(super) fn if_any(&self, item: Value<'k>, body: impl FnOnce(Value<'k>)) {
        self.seek(item);
        self.k.when(item.lt(self.items[1].get()), || body(item));
    }

    /// Runs `body` for every `step`th item from `first` on.
    pub(super) fn for_each(&self, first: Value<'k>, step: Value<'k>, body: impl FnOnce(Value<'k>)) {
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

    /// Moves on to the group that has `item`, or else to the last.
    pub(super) fn seek(&self, item: Value<'k>) {
        let k = self.k;
        if let Some(index) = &self.index {
            k.when(item.ge(self.items[1].get()), || {
                let state = [self.reached, self.range[1], self.items[1]];
                state.iter().zip(index.find(item)).for_each(|(held, found)| held.set(found));
            });
        }
        k.while_loop(
            || item.ge(self.items[1].get()) & self.reached.get().lt(self.count),
            || {
                let (group, start, first) = (self.reached.get(), self.range[1].get(), self.items[1].get());
                let end = self.end(group, start);
                self.range.iter().zip([start, end]).for_each(|(held, row)| held.set(row));
                let past = first + self.tall() * self.columns;
                self.items.iter().zip([first, past]).for_each(|(held, item)| held.set(item));
                self.reached.set(group + 1);
            },
        );
    }

    /// The row at which `group` ends, if it starts at `start`. Offsets that decrease or overrun stay in bounds, and a
    /// group past the last is empty.
    fn end(&self, group: Value<'k>, start: Value<'k>) -> Value<'k> {
        let address = self.ends.window(&[group], [self.k.constant(Type::U32, 0); 2]).address([0, 0]);
        let given = self.k.load(Space::Global, DType::I32, address, group.lt(self.count));
        given.max(start.to(Type::I32)).to(Type::U32).min(self.rows)
    }

    /// The items one below the other in the current group.
    fn tall(&self) -> Value<'k> {
        (self.range[1].get() - self.range[0].get() + (self.height - 1)) / self.height
    }

    /// The current group as a tile, and the row and column of `item` among that group's items.
    pub(super) fn place(&self, item: Value<'k>) -> (OutputTile<'k>, [Value<'k>; 2]) {
        let (band, in_band) = self.per_band.divide(item - self.items[0].get());
        let above = band * BAND_ROWS.div_ceil(self.height);
        let tall = (self.tall() - above).min(BAND_ROWS.div_ceil(self.height));
        let column = in_band / tall;
        let batch = vec![self.reached.get() - 1; self.batch_axes];
        let place = oriented(self.axis, above + in_band - column * tall, column);
        let corner = oriented(self.axis, self.range[0].get(), self.k.constant(Type::U32, 0));
        (OutputTile { batch, corner, end: Some((self.axis, self.range[1].get())) }, place)
    }
}
