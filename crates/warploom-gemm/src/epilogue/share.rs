//! How a tile's cells are shared out along each axis, which says where the other cells of a row or a column are.
//!
//! A coordinate in a tile is a number with mixed digits: a slot, a lane, a block of accumulators, a warp. Which threads
//! a reduction joins, and which one holds a cell's partner, are both read off those digits.

use warploom_core::Partner;
use warploom_kernel::{Capability, Digit, Layout, Target};

use crate::mma::MmaSpec;
use crate::plan::{Loading, Plan};

/// Where a thread finds the accumulators of a [`Partner`]. Each is some `distance` along a digit, forwards or back.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pairing {
    /// In its own registers, at this distance in blocks of accumulators.
    Blocks { distance: u32 },
    /// In its own subtile, at a distance in slots along a digit whose values are `weight` slots apart.
    Slots { weight: u32, size: u32, distance: u32 },
    /// In the same slots of another thread, along a digit whose values are `weight` threads apart.
    Threads { weight: u32, size: u32, distance: u32, by_shuffle: bool },
}

/// The digits of a tile's coordinates, and the means by which its warps can exchange values.
#[derive(Clone, Debug)]
pub(super) struct Shares {
    /// Within a subtile.
    layout: Layout,
    /// Along each axis: a warp's subtiles, and its blocks of accumulators.
    subtiles: [Digit; 2],
    blocks: [Digit; 2],
    /// The digits of a warp's index within a slice of K: its place in its warpgroup, then the warpgroup's row and
    /// column.
    warps: [Digit; 3],
    has_shuffles: bool,
    /// Whether one warp finishes all of its subtiles, as it does unless K is split on chip.
    keeps_subtiles: bool,
    /// Whether a warpgroup has a barrier of its own, and whether all of a tile's warps reach the epilogue together.
    has_warpgroup_barrier: bool,
    has_consumer_barrier: bool,
}

impl Shares {
    /// For the warps of `mma` under `plan`, whose subtiles have `extent` and `layout`.
    pub(super) fn new(
        plan: &Plan,
        target: &Target,
        mma: &MmaSpec,
        extent: [u32; 2],
        layout: &Layout,
    ) -> Self {
        let (tile, parts) = (&mma.tile, mma.interleavings.map(|rows| rows.parts));
        let blocks = [0, 1]
            .map(|axis| Digit::along(axis, tile.blocks.count[axis] / parts[axis], tile.blocks.step[axis]));
        let span = [0, 1].map(|axis| tile.span[axis] / parts[axis]);
        Self {
            layout: layout.clone(),
            subtiles: [blocks[0], Digit::columns(span[1] / extent[1], extent[1])],
            blocks,
            warps: [
                Digit::rows(tile.warpgroup, tile.blocks.rows),
                Digit::rows(mma.warps[0] / tile.warpgroup, span[0]),
                Digit::columns(mma.warps[1], span[1]),
            ],
            has_shuffles: target.has(Capability::Shuffles),
            keeps_subtiles: crate::reduce::peers(plan) == 1,
            has_warpgroup_barrier: plan.loader == Loading::Tma,
            has_consumer_barrier: !plan.pingpong && plan.lead == 0,
        }
    }

    /// Whether a warp, or a warpgroup, can reduce each run of `length` cells along `axis` by itself.
    pub(super) fn can_reduce(&self, axis: usize, length: u32) -> bool {
        let within = |digit: &Digit| digit.size > 1 && (1..length).contains(&digit.step[axis]);
        let joins_warps = self.joins_warps() && length == self.warps[1].step[0];
        self.cuts_evenly(axis, length)
            && (self.has_shuffles || !self.layout.threads.iter().any(within))
            && (self.keeps_subtiles || !within(&self.subtiles[axis]))
            && (joins_warps || !within(&self.warps[0]))
    }

    /// Whether runs of `length` cells along `axis` take the same values of each digit, wherever they start.
    pub(super) fn cuts_evenly(&self, axis: usize, length: u32) -> bool {
        let Layout { threads, slots } = &self.layout;
        let digits = threads.iter().chain(slots).chain(&self.subtiles).chain(&self.warps);
        digits.filter(|digit| digit.size > 1 && digit.step[axis] > 0).all(|digit| {
            let (step, all) = (digit.step[axis], digit.step[axis] * digit.size);
            step.is_multiple_of(length)
                || length.is_multiple_of(all)
                || length.is_multiple_of(step) && all.is_multiple_of(length)
        }) && self.warps[1 + axis].step[axis].is_multiple_of(length)
    }

    /// Whether the warps of a warpgroup can join their partial results.
    pub(super) fn joins_warps(&self) -> bool {
        self.warps[0].size > 1 && self.keeps_subtiles && self.has_warpgroup_barrier
    }

    /// The rows from one of a warp's subtiles to the one below, and the columns to the one beside it.
    pub(super) fn subtile_steps(&self) -> [u32; 2] {
        [0, 1].map(|axis| self.subtiles[axis].step[axis])
    }

    /// The warps that share a patch of `rows`.
    pub(super) fn warps_in(&self, rows: u32) -> u32 {
        if rows > self.warps[0].step[0] { self.warps[0].size } else { 1 }
    }

    /// Where a thread finds `partner`, which lies along `axis`, if it is in the same tile and within reach.
    pub(super) fn pairing(&self, axis: usize, partner: &Partner) -> Option<Pairing> {
        let &[columns] = &partner.distances[..] else { return None };
        // The weight and the size of the digit in which partners differ, and by how much they do.
        let find = |digits: &mut dyn Iterator<Item = &Digit>| {
            let mut weight = 1;
            for &Digit { size, step } in digits {
                let (step, run) = (step[axis], 2 * u64::from(columns));
                if step > 0 && columns.is_multiple_of(step) && u64::from(size * step).is_multiple_of(run) {
                    return Some((weight, size, columns / step));
                }
                weight *= size;
            }
            None
        };
        if let Some((.., distance)) = find(&mut self.blocks.iter()) {
            return Some(Pairing::Blocks { distance });
        }
        if let Some((weight, size, distance)) = find(&mut self.layout.slots.iter()) {
            return Some(Pairing::Slots { weight, size, distance });
        }
        let (weight, size, distance) = find(&mut self.layout.threads.iter().chain(&self.warps))?;
        let by_shuffle = self.has_shuffles && weight < self.layout.thread_count();
        (by_shuffle || self.has_consumer_barrier).then_some(Pairing::Threads {
            weight,
            size,
            distance,
            by_shuffle,
        })
    }
}
