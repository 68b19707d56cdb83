//! The scales of a product with [rounded activations](crate::problem::Gemm::with_rounded_activations).
//!
//! A thread has few rows of the weight, whose scales apply as each stage is promoted. It has many rows of the
//! activations, whose scales apply once, after the K loop.

use std::collections::BTreeMap;
use std::ops::Range;

use warploom_core::DType;
use warploom_kernel::{Layout, Space, Type, Value, Variable};

use super::promote::scale_offsets;
use super::{Accumulators, Mma};
use crate::schedule::OutputTile;

impl<'k> Mma<'k> {
    /// What the products of fragment number `row` of the weight in `stage` are multiplied by: in this lane's row, and in
    /// the one 8 below.
    pub(crate) fn code_scales(&self, row: u32, stage: Value<'k>) -> [Value<'k>; 2] {
        self.dequantizer().scales_in_f32(row, stage)
    }

    /// Adds the completed accumulators of some `columns` of blocks in one `row` of them, times their rows' `scales`, to the
    /// promoted ones.
    pub(crate) fn promote_row(&self, row: u32, columns: Range<u32>, scales: [Value<'k>; 2]) {
        let ((layout, promoted), first) = (self.promoted(), columns.start);
        let Accumulators::Registers(terms) = self.multiplier.accumulators(row, columns) else {
            unreachable!("the layout is known")
        };
        for (term, index) in terms.into_iter().zip(first * layout.slot_count()..) {
            let (held, [down, _]) =
                (promoted[row as usize][index as usize], layout.offset(index % layout.slot_count()));
            held.set(term.mul_add(scales[down as usize / 8], held.get()));
        }
    }

    /// Multiplies the promoted accumulators of `tile` by the scales of the activations' rows.
    pub(crate) fn apply_row_scales(&self, tile: &OutputTile<'k>) {
        let (warp, k, (layout, promoted)) = (self.warp, self.warp.k, self.promoted());
        let first = [warp.first_row(tile, 1) + warp.lane_row(1), k.constant(Type::U32, 0)];
        let window =
            self.row_scales.as_ref().expect("rounded activations have scales").window(&tile.batch, first);
        let load =
            |row| k.load(Space::Global, DType::F32, window.address([row, 0]), window.contains([row, 0]));
        let scales = BTreeMap::from_iter(
            scale_offsets(self.spec, layout, 1, 1).into_iter().map(|row| (row, load(row))),
        );
        for (promoted, row) in promoted.iter().zip(0..) {
            for (held, index) in promoted.iter().zip(0..) {
                held.set(held.get() * scales[&self.spec.tile.blocks.offset(layout, row, index)[1]]);
            }
        }
    }

    fn promoted(&self) -> (&Layout, &[Vec<Variable<'k>>]) {
        let (layout, promotion) = (self.spec.tile.blocks.layout.as_ref(), self.promotion.as_ref());
        layout.zip(promotion.map(|it| &it.promoted[..])).expect("e4m3 accumulators are promoted")
    }
}
