//! The marks by which a product in planes hands tiles over to the kernel that repairs them.

use warploom_kernel::{Builder, Space, Type, Value};

use super::{Divisor, OutputTile};
use crate::problem::{Gemm, Marks, RowRecord};
use crate::tile::View;

pub(crate) struct TileMarks<'k> {
    k: &'k Builder,
    view: View<'k>,
    /// The rows and columns under one mark. As arguments, they let one repair kernel serve many tiles.
    extent: [Divisor<'k>; 2],
}

impl<'k> TileMarks<'k> {
    pub(crate) fn new(k: &'k Builder, marks: &Marks) -> Self {
        let extent =
            [0, 1].map(|axis| Divisor::new(k, ["marked_rows", "marked_columns"][axis], marks.extent[axis]));
        Self { k, view: View::new(k, &marks.tensor), extent }
    }

    /// The address of the mark that covers `tile`.
    fn address(&self, tile: &OutputTile<'k>) -> Value<'k> {
        self.view
            .window(&tile.batch, [0, 1].map(|axis| self.extent[axis].divide(tile.corner[axis]).0))
            .address([0, 0])
    }

    /// Writes whether `tile` `is_marked`, from the block's first thread. Every mark is written, so none is cleared.
    pub(crate) fn set(&self, tile: &OutputTile<'k>, is_marked: Value<'k>) {
        self.k.store_words(
            Space::Global,
            self.address(tile),
            4,
            &[is_marked.to(Type::U32)],
            self.k.thread().eq(0),
        );
    }

    /// Whether `tile` lies in a marked one.
    pub(crate) fn covers(&self, tile: &OutputTile<'k>) -> Value<'k> {
        self.k.load_words(Space::Global, self.address(tile), 4, true)[0].ne(0)
    }
}

/// Tells from two records whether a tile in planes will be marked whatever its accumulators hold. Its K loop is then cut
/// short, so that a sparse operand costs little more than the repair alone.
pub(super) struct Forecast<'k>([View<'k>; 2]);

impl<'k> Forecast<'k> {
    /// The forecast for `gemm`, if that is in planes.
    pub(super) fn new(k: &'k Builder, gemm: &Gemm) -> Option<Self> {
        let [a, b] =
            gemm.operands.each_ref().map(|it| it.parts[0].scales.as_ref().filter(|_| gemm.is_in_planes()));
        Some(Self([a?, b?].map(|records| View::new(k, records))))
    }

    /// Whether the first element of `tile` cannot pass the guard.
    pub(super) fn is_marked(&self, tile: &OutputTile<'k>) -> Value<'k> {
        let [a, b] = [0, 1].map(|side| {
            let row = tile.corner[side];
            let at = self.0[side].window(&tile.batch, [row, row.builder().constant(Type::U32, 0)]);
            let words = row.builder().load_words(Space::Global, at.address([0, 0]), 8, true);
            RowRecord([words[0], words[1]]).floor()
        });
        (a + b).ge(RowRecord::UNREACHABLE_FLOOR / 2.0)
    }
}
