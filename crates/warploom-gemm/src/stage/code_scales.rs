//! The sidecars that TMA brings beside a stage of packed codes.

use warploom_core::{Result, Sidecar};
use warploom_kernel::{SharedLayout, TensorMap, Value};

use super::{BOX_ALIGNMENT, Interleaving};
use crate::problem::{Codes, Operand, Tensor};
use crate::tile::SharedTile;

/// The scales and then any other sidecars, each as `boxes` boxes. A box is contiguous across `run` rows of the operand,
/// and has a stored row for each of its columns in the stage.
#[derive(Clone, Debug)]
pub(crate) struct CodeScales {
    /// Which sidecars there are, and the layout of a box of each.
    pub kinds: Vec<Sidecar>,
    pub tiles: Vec<SharedTile>,
    pub run: u32,
    pub boxes: u32,
    /// The parts whose rows take turns in a box: 2 for an interleaved gate and up, and else 1.
    pub interleaved: u32,
}

impl CodeScales {
    /// For an `operand` of `codes`, whose parts share the plan's `tile` as `rows` says.
    pub(super) fn new(operand: &Operand, codes: Codes, tile: [u32; 3], rows: Interleaving) -> Result<Self> {
        let (part, interleaved) = (&operand.parts[0], 1 + u32::from(operand.has_interleaved_sidecars()));
        let run = if rows.parts > 1 { rows.run * interleaved } else { tile[0] };
        require!(
            run <= TensorMap::MAX_BOX && run.is_multiple_of(16),
            "TMA takes the scales of 16 to 256 rows at once, not {run}. Use another tile."
        );
        let of = |(sidecar, &Tensor { dtype, .. }): (Sidecar, &Tensor)| {
            let layout = SharedLayout::padded(tile[2].div_ceil(codes.depth(sidecar)), run * dtype.bytes(), 0);
            SharedTile { dtype, axis: 0, layout }
        };
        let kinds = part.named_sidecars().map(|(sidecar, _)| sidecar).collect();
        Ok(Self {
            kinds,
            tiles: part.named_sidecars().map(of).collect(),
            run,
            boxes: tile[0] / run,
            interleaved,
        })
    }

    /// The box that holds `row` of the stage, if there are several, and that row's place in it.
    pub(crate) fn place<'k>(&self, row: Value<'k>) -> (Option<Value<'k>>, Value<'k>) {
        let (index, row) = if self.boxes == 1 { (None, row) } else { (Some(row / self.run), row % self.run) };
        let half = self.run / 2;
        (index, if self.interleaved == 1 { row } else { row % half * 2 + row / half })
    }

    /// The bytes from one box to the next, of number `kind` of the sidecars.
    pub(crate) fn pitch(&self, kind: usize) -> u32 {
        self.tiles[kind].layout.bytes().next_multiple_of(BOX_ALIGNMENT)
    }

    /// The bytes before the first box of number `kind` of the sidecars.
    pub(crate) fn offset(&self, kind: usize) -> u32 {
        (0..kind).map(|earlier| self.boxes * self.pitch(earlier)).sum()
    }

    pub(super) fn bytes(&self) -> u32 {
        self.offset(self.tiles.len())
    }

    pub(super) fn tma_bytes(&self) -> u32 {
        self.tiles.iter().map(|tile| self.boxes * tile.layout.bytes()).sum()
    }
}
