//! The scales that TMA brings with each stage.

use warploom_core::{OperandId, Sidecar};
use warploom_kernel::{Barrier, Value};

use crate::problem::{Codes, Gemm};
use crate::schedule::{Divisor, OutputTile};
use crate::stage::{BlockScaleTile, CodeScales, Stages};
use crate::tile::{BoxView, SharedTile};

pub(super) struct ScaleLoader<'k> {
    stages: Stages<'k>,
    views: Vec<BoxView<'k>>,
    boxes: Boxes<'k>,
}

enum Boxes<'k> {
    /// The views are the sidecars as they are stored. The divisor is the size of a group.
    OfCodes(&'k CodeScales, Codes, Divisor<'k>),
    /// For each view, its operand's side and layout, and its part.
    OfBlocks(Vec<(usize, BlockScaleTile, u32)>),
}

impl<'k> ScaleLoader<'k> {
    /// The loader that goes with the operand on `side`, if one does. Codes bring their own scales. The block scales of
    /// both operands go with A, which is never loaded before the previous kernel has ended.
    pub(super) fn new(gemm: &Gemm, stages: Stages<'k>, side: usize) -> Option<Self> {
        let (k, operand) = (stages.tiles[0].builder(), &gemm.operands[side]);
        let view =
            |tensor: &_, tile: &SharedTile| BoxView::new(k, tensor, &gemm.batch, tile, tile.layout.rows);
        let mut views = Vec::new();
        if let Some((codes, layout)) = operand.codes().zip(stages.layout.code_scales.as_ref()) {
            let tensors = operand.stored_sidecars();
            views.extend(
                tensors.iter().zip(layout.tiles.iter().cycle()).map(|(tensor, tile)| view(tensor, tile)),
            );
            let boxes = Boxes::OfCodes(layout, codes, Divisor::new(k, "group_size", codes.group_size));
            return Some(Self { stages, views, boxes });
        }
        let mut boxes = Vec::new();
        operand.scale_span().filter(|_| operand.id == OperandId::A)?;
        for (side, layout) in (0..2).filter_map(|side| Some((side, stages.layout.block_scales[side]?))) {
            for (scales, part) in gemm.operands[side].parts.iter().flat_map(|part| &part.scales).zip(0..) {
                views.push(view(&layout.mapped(scales), &layout.tile));
                boxes.push((side, layout, part));
            }
        }
        Some(Self { stages, views, boxes: Boxes::OfBlocks(boxes) })
    }

    pub(super) fn prefetch_maps(&self) {
        self.views.iter().for_each(|view| view.map.prefetch());
    }

    /// Starts to load the scales for `tile`, from element `depth` of K on, to `stage`. They complete on `full`.
    pub(super) fn load(&self, tile: &OutputTile<'k>, depth: Value<'k>, stage: Value<'k>, full: Barrier<'k>) {
        self.each_box(tile, depth, |view, at, offset| {
            view.map.load(&view.coordinates(&tile.batch, at), self.stages.scales(stage) + offset, full, None);
        });
    }

    /// Hints that the sidecars of codes for `tile`, from element `depth` of K on, should be brought into L2.
    pub(super) fn prefetch(&self, tile: &OutputTile<'k>, depth: Value<'k>) {
        if matches!(self.boxes, Boxes::OfCodes(..)) {
            self.each_box(tile, depth, |view, at, _| {
                view.map.prefetch_box(&view.coordinates(&tile.batch, at))
            });
        }
    }

    /// Runs `load` for each box of the stage of `tile` that starts at element `depth` of K: with its view, its corner
    /// there, and its offset among the stage's scales.
    fn each_box(
        &self,
        tile: &OutputTile<'k>,
        depth: Value<'k>,
        load: impl Fn(&BoxView<'k>, [Value<'k>; 2], u32),
    ) {
        match &self.boxes {
            Boxes::OfCodes(layout, codes, group_size) => {
                let (parts, group) = (self.views.chunks(layout.tiles.len()), group_size.divide(depth).0);
                for (index, views) in (0..layout.boxes).zip(parts.clone().cycle()) {
                    let row = tile.corner[0] * layout.interleaved + index / parts.len() as u32 * layout.run;
                    for (kind, view) in views.iter().enumerate() {
                        let column = match layout.kinds[kind] {
                            Sidecar::Scales | Sidecar::Zeros => group,
                            sidecar => depth / codes.depth(sidecar),
                        };
                        load(view, [row, column], layout.offset(kind) + index * layout.pitch(kind));
                    }
                }
            }
            Boxes::OfBlocks(boxes) => {
                for (&(side, layout, part), view) in boxes.iter().zip(&self.views) {
                    for (corner, index) in layout.corners(tile.corner[side], depth).0.into_iter().zip(0..) {
                        load(view, corner, layout.offset(part, index));
                    }
                }
            }
        }
    }
}
