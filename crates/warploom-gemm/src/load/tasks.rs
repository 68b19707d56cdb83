//! Which thread loads which vector of a tile. Each of a thread's vectors is a numbered *task*.

use warploom_core::Result;
use warploom_kernel::{Digit, Layout, Target};

use super::clamp::Clamp;
use super::widest_vector;
use crate::math::gcd;
use crate::plan::{Loading, Plan, Schedule, Staging};
use crate::problem::Gemm;
use crate::stage::StageLayout;
use crate::tile::{SharedTile, deal};

/// How threads load one operand.
#[derive(Clone, Debug)]
pub(crate) struct ThreadLoadSpec {
    pub(super) side: usize,
    /// Which thread holds which stored element of the tile in a stage, whose extent that is.
    pub layout: Layout,
    pub(super) extent: [u32; 2],
    /// How many such tiles, one after the other along K, make a step.
    pub fills: u32,
    /// How its loads do without masks, if they do.
    pub(super) clamp: Option<Clamp>,
    /// The elements in a vector, and the vectors in a task: more than one if a thread transposes them in registers.
    pub(super) vector: u32,
    pub(super) vectors: u32,
    /// Whether they go by asynchronous copies, and not through registers.
    pub asynchronous: bool,
}

impl ThreadLoadSpec {
    pub(super) fn new(
        gemm: &Gemm,
        plan: &Plan,
        target: &Target,
        stages: &StageLayout,
        side: usize,
    ) -> Result<Self> {
        let (operand, tile, vector) = (&gemm.operands[side], &stages.tiles[side], plan.vector.0[side]);
        let ([rows, depth], fills) = (gemm.stored_extent(plan.tile, side), plan.fills.0[side]);
        let (extent, axis) = ([rows, depth / fills], operand.data().axis());
        let (name, widest) = (operand.name(), widest_vector(operand, plan, tile.axis));
        let (bytes, asynchronous) = (vector * operand.data().dtype.bytes(), plan.loader == Loading::Async);
        require!(
            vector.is_power_of_two() && vector <= widest,
            "{name} cannot be loaded {vector} elements at a time: its sizes, strides and address allow powers of two \
             up to {widest}. Use vector={widest}, or a repack."
        );
        let suits_codes = operand.codes().is_none() || vector == 16;
        require!(suits_codes, "codes are dequantised 16 bytes at a time. Use vector=16.");
        require!(
            extent[axis].is_multiple_of(vector),
            "a vector of {vector} would straddle two of the stage's rows of {} elements. Use vector={}.",
            extent[axis],
            gcd(extent[axis], vector)
        );
        require!(
            !asynchronous || bytes >= 4,
            "an async copy moves 4 bytes or more, not {bytes}. Use a wider vector, or loader=sync."
        );
        if axis == 0 {
            stages.interleavings[side].check_rows(vector, "Use a narrower vector.")?;
        }
        let warps = Some(plan.loaders.0[side]).filter(|&warps| warps > 0).unwrap_or(plan.consumer_warps());
        let threads = warps * target.hardware.warp_size;
        let in_registers = !asynchronous && plan.stage == Staging::Swizzled && [axis, tile.axis] == [0, 1];
        let layout = if in_registers {
            deal_blocks(extent, tile, vector, threads)
        } else if tile.axis != axis {
            deal_transposing(extent, tile, [vector, bytes], threads)
        } else {
            deal_straight(extent, tile, vector, threads)
        };
        let vectors = if in_registers { layout.run(1) } else { 1 };
        // The other K loops load past the end of K.
        let clamp = Clamp::new(gemm, plan, side).filter(|_| plan.schedule == Schedule::Rotated);
        Ok(Self { side, layout, extent, fills, clamp, vector, vectors, asynchronous })
    }

    /// The stored elements along K in one step.
    pub(super) fn depth(&self) -> u32 {
        self.extent[1] * self.fills
    }
}

/// Deals out vectors that go to `tile` as they are.
fn deal_straight(extent: [u32; 2], tile: &SharedTile, vector: u32, threads: u32) -> Layout {
    let (axis, across) = (tile.axis, gcd(extent[tile.axis] / vector, threads));
    let (layout, row) = (deal(extent, axis, vector, across, threads), across * vector * tile.dtype.bytes());
    if !(matches!(row, 32 | 64) && tile.layout.pitch == row + 16 && (threads / across).is_multiple_of(8)) {
        return layout;
    }
    // Several short rows are written at once. Neighbours would share banks; rows this far apart take the next.
    let (apart, rows) = (row / 16, |size, step| Digit::along(1 - axis, size, step));
    let along = Digit::along(axis, across, vector);
    Layout::new([along, rows(8 / apart, apart), rows(apart, 1), rows(threads / across / 8, 8)], layout.slots)
}

/// Deals out vectors, of `vector` elements and `bytes` bytes, whose elements go to different stored rows of `tile`.
fn deal_transposing(extent: [u32; 2], tile: &SharedTile, [vector, bytes]: [u32; 2], threads: u32) -> Layout {
    // Lanes along a row of the operand write to different rows of the stage, so they take one sector if they can.
    let (axis, sector) = (1 - tile.axis, (32 / bytes).max(threads / extent[tile.axis]).next_power_of_two());
    let across = gcd(gcd(extent[axis] / vector, threads), sector);
    // Stage rows a vector apart start at multiples of `spacing` in the 128 bytes of the banks. The lanes are numbered
    // so that those which write together do so in different banks.
    let (along, spacing, size) = (threads / across, gcd(vector * tile.layout.pitch, 128), tile.dtype.bytes());
    let interleaves = across.is_multiple_of(128 / spacing) && along.is_multiple_of(spacing / size);
    let [rows, cells] =
        if interleaves { [128 / spacing, spacing / size] } else { [1, gcd(along, 32.min(128 / size))] };
    let lanes = [
        Digit::along(axis, rows, vector),
        Digit::along(tile.axis, cells, 1),
        Digit::along(axis, across / rows, rows * vector),
        Digit::along(tile.axis, along / cells, cells),
    ];
    Layout::new(lanes, deal(extent, axis, vector, across, threads).slots)
}

/// Deals out blocks of vectors from neighbouring steps of K, which a thread transposes in registers. They are as deep
/// as a write to `tile` can be. Lanes go along K first: those that write together then share a stored row of the
/// stage, whereas rows a vector apart would have the same banks.
fn deal_blocks([rows, depth]: [u32; 2], tile: &SharedTile, vector: u32, threads: u32) -> Layout {
    let deep = gcd((rows / vector * depth / threads).max(1), tile.widest_vector());
    let along = gcd(tile.layout.width / tile.dtype.bytes() / deep, gcd(threads, 32));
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
