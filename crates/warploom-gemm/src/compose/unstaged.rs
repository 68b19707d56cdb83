//! The kernel for batches of tiny matrices, in which each thread computes a few outputs straight from global memory.
//!
//! A stage would hold one matrix and leave most of a warp idle. Here neighbouring threads take neighbouring tiles, on
//! into the next matrix, so a warp's accesses are dense and L1 serves the elements that its lanes share.

use warploom_core::Result;
use warploom_kernel::{Builder, Digit, Launch, Layout, Target, Type, Value};

use crate::auxiliary::{Vectors, block_threads};
use crate::epilogue::{Expression, Reductions, Stores};
use crate::math::oriented;
use crate::plan::Plan;
use crate::problem::{Format, Gemm, Operand, Placement};
use crate::schedule::{OutputTile, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Cells, View};

/// The largest extent of a thread's tile.
const LARGEST: u32 = 8;

/// A product under a plan with `stage=none`.
pub(crate) struct Unstaged<'a> {
    gemm: &'a Gemm,
    /// A thread's rows and columns of the output, and the K that it loads at once.
    tile: [u32; 3],
    tiles: Vectors,
}

impl<'a> Unstaged<'a> {
    /// Refuses a `gemm` or a `plan` that needs more than one thread for anything.
    pub(crate) fn new(gemm: &'a Gemm, plan: &Plan) -> Result<Self> {
        let (tile, axis) = (plan.tile, gemm.output.axis());
        require!(
            *plan == Plan::unstaged(tile) && tile.iter().all(|&it| it.is_power_of_two() && it <= LARGEST),
            "with stage=none, the only other choice is a thread's tile, of powers of two up to {LARGEST}"
        );
        let is_plain = |it: &Operand| {
            matches!(it.format, Format::Plain) && it.repack_reason().is_none() && it.terms.is_empty()
        };
        require!(
            gemm.operands.iter().all(is_plain) && gemm.grouped_axis().is_none() && gemm.k_ends().is_none(),
            "stage=none takes no scales, codes, groups, gathered rows or sums. Use another stage."
        );
        require!(
            gemm.epilogue.graph.partners.is_empty()
                && gemm.placements().all(|it| it == Placement::Own)
                && gemm.epilogue.extras.iter().all(|extra| extra.reduction.is_none()),
            "stage=none takes no partners, reductions or address maps. Use another stage."
        );
        let mut size = gemm.output.size;
        size[1 - axis] = size[1 - axis].div_ceil(tile[1 - axis].into());
        Ok(Self { gemm, tile, tiles: Vectors::new(gemm.batch.clone(), size, axis, tile[axis])? })
    }

    /// The blocks of its launch on `target`.
    pub(crate) fn blocks(&self, target: &Target) -> u32 {
        self.tiles.blocks(target)
    }

    pub(super) fn launch(&self, target: &Target) -> Result<Launch> {
        let (k, gemm) = (Builder::new("gemm", target, block_threads(target)), self.gemm);
        let expression = Expression::new(&k, gemm);
        let (reductions, stores) = (Reductions::by_lanes(&k, gemm), Stores::by_lanes(&expression));
        await_previous_kernel(&k);
        let_next_kernel_start(&k);
        let axis = gemm.output.axis();
        self.tiles.each(k.block(), axis, |place, _| {
            let [along, across] = [axis, 1 - axis].map(|axis| place.corner[axis]);
            let corner = oriented(axis, along, across * self.tile[1 - axis]);
            let (tile, cells) =
                (OutputTile { corner, ..place.clone() }, block(&k, [self.tile[0], self.tile[1]]));
            // The inputs are on their way while the operands are.
            let inputs = expression.load(&tile, cells.clone());
            let words = expression.apply(&inputs, &self.multiply(&k, &tile), &reductions);
            stores.all(0, &tile, &cells, &words);
        });
        k.finish(self.blocks(target))
    }

    /// The accumulators of a thread's `tile`, row by row, for each part of B in turn.
    fn multiply<'k>(&self, k: &'k Builder, tile: &OutputTile<'k>) -> Vec<Value<'k>> {
        let (gemm, [rows, columns, depth]) = (self.gemm, self.tile);
        let ty = Type::holding(gemm.accumulator_type());
        let accumulators = Vec::from_iter((0..gemm.branches() * rows * columns).map(|_| k.variable(ty, 0)));
        let views = gemm
            .operands
            .each_ref()
            .map(|it| Vec::from_iter(it.parts.iter().map(|part| View::new(k, &part.data))));
        k.for_step(0, k.argument(gemm.size[2] as u32).named("k"), depth, |first| {
            let read = |side: usize, view: &View<'k>| {
                let window = view.window(&tile.batch, [tile.corner[side], first]);
                Vec::from_iter(
                    view.read(window, &block(k, [self.tile[side], depth])).into_iter().map(|it| it.to(ty)),
                )
            };
            let (a, parts) =
                (read(0, &views[0][0]), Vec::from_iter(views[1].iter().map(|view| read(1, view))));
            let pairs = parts.iter().flat_map(|b| {
                a.chunks(depth as usize)
                    .flat_map(|row| b.chunks(depth as usize).map(move |column| (row, column)))
            });
            for (accumulator, (row, column)) in accumulators.iter().zip(pairs) {
                accumulator
                    .set(row.iter().zip(column).fold(accumulator.get(), |sum, (a, &b)| a.mul_add(b, sum)));
            }
        });
        accumulators.iter().map(|accumulator| accumulator.get()).collect()
    }
}

/// All cells of a block of `extent`, row by row.
fn block(k: &Builder, [rows, columns]: [u32; 2]) -> Cells<'_> {
    let zero = k.constant(Type::U32, 0);
    Cells::new(&Layout::new([], [Digit::columns(columns, 1), Digit::rows(rows, 1)]), zero, [zero; 2])
}
