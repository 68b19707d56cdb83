//! An index of many groups, by which a block finds a tile's group without walking all that come before it.
//!
//! The groups are cut into equal *runs*, and the index holds each run's first row and first item. One warp makes it:
//! each lane walks a few runs, and two scans over the lanes join their walks. A binary search then finds an item's run,
//! so empty groups cost next to nothing.

use warploom_kernel::{Builder, Capability, Space, Target, Type, Value};

use super::await_previous_kernel;

/// Up to this many groups, walking them all is as quick as making an index.
pub(crate) const FEW_GROUPS: u64 = 16;

/// The runs, and the bytes of each one's entry. They fit what Hopper's stages and mbarriers leave of the last KiB.
const RUNS: u32 = 64;
const ENTRY: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct GroupIndex<'k> {
    k: &'k Builder,
    entries: Value<'k>,
    /// The groups in a run.
    length: Value<'k>,
}

impl<'k> GroupIndex<'k> {
    /// The shared memory that it takes.
    pub(super) const BYTES: u32 = RUNS * ENTRY;

    /// Whether a warp of `target` can make one.
    pub(super) fn is_possible(target: &Target) -> bool {
        target.has(Capability::Shuffles) && target.hardware.warp_size <= RUNS
    }

    /// The index of `groups` groups, in the shared memory at `entries`.
    pub(super) fn new(entries: Value<'k>, groups: u64) -> Self {
        let k = entries.builder();
        Self { k, entries, length: k.argument(groups.div_ceil(RUNS.into()) as u32).named("run_groups") }
    }

    /// Fills the index. `end` gives a group's last row plus one from its number and its first row, and `items` gives the
    /// items of a group from its number of rows. One thread runs `counted` with the items of all groups, and what it writes
    /// is seen with the index. All of the block's threads call it together.
    pub(super) fn make(
        &self,
        end: impl Fn(Value<'k>, Value<'k>) -> Value<'k>,
        items: impl Fn(Value<'k>) -> Value<'k>,
        counted: Option<impl FnOnce(Value<'k>)>,
    ) {
        let (k, runs) = (self.k, RUNS / self.k.warp_size());
        k.when(k.warp().eq(0), || {
            await_previous_kernel(k);
            let [row, item] = [0; 2].map(|zero| k.variable(Type::U32, zero));
            let first_group = |run: u32| (k.lane() * runs + run) * self.length;
            k.for_range(first_group(0), first_group(runs), |group| row.set(end(group, row.get())));
            row.set(self.before_lane(row.get(), Value::max));
            let walk = |run: u32| {
                let entry = [row.get(), item.get()];
                k.for_range(first_group(run), first_group(run + 1), |group| {
                    let (start, end) = (row.get(), end(group, row.get()));
                    item.set(item.get() + items(end - start));
                    row.set(end);
                });
                entry
            };
            let entries: Vec<_> = (0..runs).map(walk).collect();
            let earlier = self.before_lane(item.get(), |a, b| a + b);
            for ([row, item], run) in entries.into_iter().zip(0_u32..) {
                let address = self.entries + (k.lane() * runs + run) * ENTRY;
                k.store_words(Space::Shared, address, ENTRY, &[row, item + earlier], true);
            }
            if let Some(counted) = counted {
                k.when(k.lane().eq(k.warp_size() - 1), || counted(earlier + item.get()));
            }
        });
        k.barrier();
    }

    /// The result of `fold`, whose identity is 0, over the `value` of each lane before this one.
    fn before_lane(&self, value: Value<'k>, fold: fn(Value<'k>, Value<'k>) -> Value<'k>) -> Value<'k> {
        let (k, lane) = (self.k, self.k.lane());
        let below = |value, distance: u32| {
            lane.ge(distance).select(k.shuffle(value, lane.max(distance) - distance), 0)
        };
        let distances = (0..k.warp_size().ilog2()).map(|bit| 1 << bit);
        distances.fold(below(value, 1), |all, distance| fold(all, below(all, distance)))
    }

    /// The first group, the first row and the first item of the last run that does not start after `item`.
    pub(super) fn find(&self, item: Value<'k>) -> [Value<'k>; 3] {
        let (k, zero) = (self.k, self.k.constant(Type::U32, 0));
        let halve = |found: [Value<'k>; 3], bit: u32| {
            let run = found[0] + (1_u32 << bit);
            let entry = k.load_words(Space::Shared, self.entries + run * ENTRY, ENTRY, true);
            let (is_reached, later) = (entry[1].le(item), [run, entry[0], entry[1]]);
            [0, 1, 2].map(|at| is_reached.select(later[at], found[at]))
        };
        let [run, row, first] = (0..RUNS.ilog2()).rev().fold([zero; 3], halve);
        [run * self.length, row, first]
    }
}
