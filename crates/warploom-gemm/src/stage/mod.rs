//! The stages in shared memory: what lies where in one, and the ring that hands them from producer to consumer.

mod barriers;
mod block_scales;
mod code_scales;
mod inputs;
mod interleave;
mod operands;
mod ring;
mod vote;

use warploom_core::Result;
use warploom_kernel::{Target, Value};

pub(crate) use barriers::{Consumers, TURN_BARRIERS, warpgroup_barrier};
pub(crate) use block_scales::BlockScaleTile;
pub(crate) use code_scales::CodeScales;
pub(crate) use inputs::{InputStrips, can_come_ahead};
pub(crate) use interleave::Interleaving;
pub(crate) use operands::operand_tiles;
pub(crate) use ring::{Ring, Stage};
pub(crate) use vote::Vote;

use crate::plan::{Loading, Plan};
use crate::problem::Gemm;
use crate::tile::SharedTile;

/// TMA writes boxes to multiples of this many bytes.
const BOX_ALIGNMENT: u32 = 128;

/// The offsets and sizes of everything in a stage.
///
/// The operands' tiles lie in `count` stages of `bytes` each. Scales need less alignment, so they lie in a second
/// array with an entry for each stage. The epilogue's inputs take the place of the tiles, after the last step of K.
#[derive(Clone, Debug)]
pub(crate) struct StageLayout {
    pub count: u32,
    pub bytes: u32,
    /// The K that a stage holds.
    pub k_tile: u32,
    /// Whether TMA fills the stages, and not threads.
    pub by_tma: bool,
    pub tiles: [SharedTile; 2],
    /// The bytes from the start of a stage to the second operand's tile.
    second: u32,
    pub interleavings: [Interleaving; 2],
    /// The scales and zero points of the first operand, if a stage holds it as codes.
    pub code_scales: Option<CodeScales>,
    /// Each operand's block scales, if they come with the stage.
    pub block_scales: [Option<BlockScaleTile>; 2],
    pub inputs: InputStrips,
}

impl StageLayout {
    /// `with_block_scales` is whether block scales should come with the stages, wherever TMA can read them.
    pub(crate) fn new(
        gemm: &Gemm,
        plan: &Plan,
        target: &Target,
        tiles: [SharedTile; 2],
        interleavings: [Interleaving; 2],
        with_block_scales: bool,
    ) -> Result<Self> {
        let by_tma = plan.loader == Loading::Tma;
        let least = if by_tma { BOX_ALIGNMENT } else { 16 };
        let alignment = tiles.iter().map(|tile| tile.layout.alignment()).fold(least, u32::max);
        let [second, rest] = tiles.map(|tile| tile.layout.bytes().next_multiple_of(alignment));
        let codes = gemm.operands[0].codes().filter(|_| by_tma);
        let code_scales = codes.map(|it| CodeScales::new(&gemm.operands[0], it, plan.tile, interleavings[0]));
        let (mut block_scales, mut offset) = ([None; 2], 0);
        for side in (0..2).filter(|_| with_block_scales) {
            block_scales[side] = BlockScaleTile::new(&gemm.operands[side], plan.tile[side], target, offset);
            offset += block_scales[side].map_or(0, BlockScaleTile::bytes);
        }
        Ok(Self {
            count: plan.stages,
            bytes: second + rest,
            k_tile: plan.tile[2],
            by_tma,
            tiles,
            second,
            interleavings,
            code_scales: code_scales.transpose()?,
            block_scales,
            inputs: InputStrips::default(),
        })
    }

    /// The room for one stage's scales, of either kind.
    pub(crate) fn scale_bytes(&self) -> u32 {
        let of_blocks: u32 = self.block_scales.into_iter().flatten().map(BlockScaleTile::bytes).sum();
        of_blocks + self.code_scales.as_ref().map_or(0, CodeScales::bytes)
    }

    /// The bytes that TMA brings for one step of K, which the stage's mbarrier expects.
    pub(crate) fn tma_bytes(&self) -> u32 {
        let of_blocks: u32 = self.block_scales.into_iter().flatten().map(BlockScaleTile::tma_bytes).sum();
        let tiles: u32 = self.tiles.iter().map(|tile| tile.layout.bytes()).sum();
        tiles + of_blocks + self.code_scales.as_ref().map_or(0, CodeScales::tma_bytes)
    }

    /// The mbarriers of one stage: a full and an empty one if TMA fills it.
    pub(crate) fn mbarriers(&self) -> u32 {
        2 * u32::from(self.by_tma)
    }
}

/// The stages at their addresses. Throughout, a `stage` parameter is a stage's offset in bytes from the first.
#[derive(Clone, Copy)]
pub(crate) struct Stages<'k> {
    pub layout: &'k StageLayout,
    /// Each operand's tile in the first stage.
    pub tiles: [Value<'k>; 2],
    scales: Value<'k>,
}

impl<'k> Stages<'k> {
    /// The stages that start at `first`, with their scales at the address that `scales` gives.
    pub(crate) fn new(layout: &'k StageLayout, first: Value<'k>, scales: impl FnOnce() -> Value<'k>) -> Self {
        Self { layout, tiles: [first, first + layout.second], scales: scales() }
    }

    /// The address of the scales that go with `stage`.
    pub(crate) fn scales(&self, stage: Value<'k>) -> Value<'k> {
        self.scales + stage / self.layout.bytes * self.layout.scale_bytes()
    }
}
