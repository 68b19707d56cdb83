//! The epilogue's reductions. A warp reduces each patch of its values: within each lane, and then across lanes.

use std::collections::BTreeMap;

use warploom_core::Fold;
use warploom_kernel::{Builder, Layout, Type, Value};

use super::functions::{fold, identity};
use crate::problem::{Extra, Gemm};
use crate::schedule::OutputTile;
use crate::tile::{Cells, Element, View};

/// Each reduction of a product.
pub(crate) struct Reductions<'k>(Vec<Patches<'k>>);

impl<'k> Reductions<'k> {
    /// The reductions of `gemm`, for a kernel whose warps hold their cells in `layout`.
    pub(crate) fn new(k: &'k Builder, gemm: &Gemm, layout: &Layout) -> Self {
        Self(gemm.epilogue.extras.iter().filter_map(|extra| Patches::new(k, gemm, extra, layout)).collect())
    }

    /// Reduces each one's `values`, which are at `cells` of `tile`. A whole warp calls it together.
    pub(crate) fn add(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, values: &[Vec<Value<'k>>]) {
        self.0.iter().zip(values).for_each(|(patches, values)| patches.store(tile, cells, values));
    }
}

/// The partial results of one reduction.
struct Patches<'k> {
    k: &'k Builder,
    view: View<'k>,
    how: Fold,
    /// The rows and columns of the product, and of a patch.
    size: [Value<'k>; 2],
    patch: [u32; 2],
    /// The bits in which the indices of the lanes that share a patch differ.
    sharers: u32,
}

impl<'k> Patches<'k> {
    fn new(k: &'k Builder, gemm: &Gemm, extra: &Extra, layout: &Layout) -> Option<Self> {
        let shares = |bit: &u32| (0..2).all(|axis| layout.origin(*bit)[axis] < extra.patch[axis]);
        Some(Self {
            k,
            how: extra.reduction?.fold,
            view: View::new(k, &extra.tensor),
            size: gemm.output.size.map(|size| k.argument(size as u32).named("out_edge").to(Type::I32)),
            patch: extra.patch,
            sharers: (0..layout.thread_count().ilog2()).map(|place| 1 << place).filter(shares).sum(),
        })
    }

    fn store(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, values: &[Value<'k>]) {
        let Self { k, how, size, patch, .. } = *self;
        let origin = [0, 1].map(|axis| tile.corner[axis] + cells.origin()[axis]);
        let mut patches = BTreeMap::new();
        for (offset, &value) in cells.offsets.iter().zip(values) {
            let inside = |axis: usize| (size[axis] - origin[axis].to(Type::I32)).gt(offset[axis]);
            let value = (inside(0) & inside(1)).select(value, identity(k, how, value.ty()));
            patches
                .entry([0, 1].map(|axis| offset[axis] / patch[axis]))
                .and_modify(|total| *total = fold(how, *total, value))
                .or_insert(value);
        }
        for bit in (0..u32::BITS).map(|place| 1_u32 << place).filter(|bit| self.sharers & bit != 0) {
            patches
                .values_mut()
                .for_each(|total| *total = fold(how, *total, k.shuffle(*total, k.lane() ^ bit)));
        }
        let (offsets, totals): (Vec<_>, Vec<_>) = patches.into_iter().unzip();
        let (zero, run) =
            (k.constant(Type::U32, 0), [0, 1].map(|axis| cells.run[axis].div_ceil(patch[axis])));
        let cells = Cells { corner: [zero; 2], lane: [zero; 2], offsets, run, quad: None };
        k.when((k.lane() & self.sharers).eq(0), || {
            let corner = [0, 1].map(|axis| origin[axis] / patch[axis]);
            let window = self.view.window(&tile.batch, corner);
            self.view.store(window, &cells, &Element::pack(self.view.dtype, &totals));
        });
    }
}
