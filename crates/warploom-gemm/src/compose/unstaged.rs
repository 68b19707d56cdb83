//! The kernel with no stages, in which each thread multiplies a small tile straight from global memory.
//!
//! For a batch of tiny matrices, a stage would hold one matrix and leave most of a warp idle. Here neighbouring threads
//! take neighbouring tiles, on into the next matrix, so a warp's accesses are dense and L1 serves what its lanes share.
//!
//! A matrix that meets a vector is read only once, and a stage would only limit the loads in flight. Here a block's warps
//! share the K of its tiles, and so do as many of a warp's lanes as make its reads dense.

use warploom_core::Result;
use warploom_kernel::{Builder, Capability, Digit, Hardware, Launch, Layout, Space, Target, Type, Value};

use crate::auxiliary::{Vectors, block_threads};
use crate::epilogue::{Expression, Reductions, Stores};
use crate::math::{gcd, oriented};
use crate::plan::Plan;
use crate::problem::{Format, Gemm, Operand, Placement, SIZE_LIMIT};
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
    /// The lanes of a warp that share a tile's K, and the warps.
    lanes: u32,
    warps: u32,
}

impl<'a> Unstaged<'a> {
    /// Refuses a `gemm` or a `plan` that needs a stage or a second kernel on `target`.
    pub(crate) fn new(gemm: &'a Gemm, plan: &Plan, target: &Target) -> Result<Self> {
        let (&Plan { tile, lanes, warps: [.., warps], .. }, axis) = (plan, gemm.output.axis());
        require!(
            *plan == Plan::unstaged(tile, lanes, warps)
                && tile.iter().all(|&it| it.is_power_of_two() && it <= LARGEST),
            "with stage=none, the only other choices are a thread's tile, of powers of two up to {LARGEST}, and the lanes \
             and warps along K"
        );
        let Hardware { warp_size, max_threads, .. } = target.hardware;
        require!(
            warp_size.is_multiple_of(lanes) && warps * warp_size <= max_threads,
            "{lanes} lanes must divide a warp of {warp_size}, and {warps} warps fit a block of {max_threads} threads"
        );
        require!(
            lanes == 1 || target.has(Capability::Shuffles),
            "lanes add up their shares of K by shuffles, which {} lacks. Use lanes=1.",
            target.name
        );
        require!(
            lanes * warps == 1 || !gemm.batch_invariant,
            "a batch-invariant product sums along K in one fixed order. Use lanes=1 and one warp along K."
        );
        let buffer =
            warps * warp_size / lanes * tile[0] * tile[1] * gemm.branches() * gemm.accumulator_type().bytes();
        require!(
            warps == 1 || buffer <= target.hardware.shared_per_block,
            "{warps} warps need {buffer} bytes of shared memory to add up their tiles. Use a smaller tile or fewer warps."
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
        let tiles = Vectors::new(gemm.batch.clone(), size, axis, tile[axis])?;
        Ok(Self { gemm, tile, tiles, lanes, warps })
    }

    /// The blocks of its launch on `target`, and the threads in each.
    pub(crate) fn grid(&self, target: &Target) -> [u32; 2] {
        let warp_size = target.hardware.warp_size;
        match self.sharers() {
            1 => [self.tiles.blocks(target), block_threads(target)],
            _ => [self.tiles.count().div_ceil(warp_size / self.lanes), self.warps * warp_size],
        }
    }

    /// The threads that share a tile's K.
    fn sharers(&self) -> u32 {
        self.lanes * self.warps
    }

    /// Which of its block's tiles this thread takes, and its index among that tile's sharers.
    fn role<'k>(&self, k: &'k Builder) -> [Value<'k>; 2] {
        let tiles = k.warp_size() / self.lanes;
        [k.thread() % tiles, k.thread() / tiles % self.sharers()]
    }

    pub(super) fn launch(&self, target: &Target) -> Result<Launch> {
        let [blocks, threads] = self.grid(target);
        let (k, gemm, axis) = (Builder::new("gemm", target, threads), self.gemm, self.gemm.output.axis());
        let expression = Expression::new(&k, gemm);
        let (reductions, stores) = (Reductions::by_lanes(&k, gemm), Stores::by_lanes(&expression));
        await_previous_kernel(&k);
        let_next_kernel_start(&k);
        // Computes `tile`, and stores it at `stored`.
        let compute = |tile: &_, stored: &_| {
            let cells = block(&k, [self.tile[0], self.tile[1]]);
            // The inputs are on their way while the operands are.
            let inputs = expression.load(stored, cells.clone());
            let words = expression.apply(&inputs, &self.add_up(self.multiply(&k, tile)), &reductions);
            stores.all(0, stored, &cells, &words);
        };
        if self.sharers() == 1 {
            self.tiles.each(k.block(), axis, |place, _| {
                let tile = self.tile_at(place);
                compute(&tile, &tile);
            });
        } else {
            let ([own, sharer], count) = (self.role(&k), k.argument(self.tiles.count()).named("tiles"));
            let (index, longer) =
                (k.block() * (k.warp_size() / self.lanes) + own, gemm.size[1] > gemm.size[0]);
            let tile = self.tile_at(&self.tiles.place(index.min(count - 1), longer.into()));
            // For all sharers but the first, the result lies past the edge.
            let stores = sharer.eq(0) & index.lt(count);
            let corner = tile.corner.map(|at| stores.select(at, SIZE_LIMIT as u32));
            compute(&tile, &OutputTile { corner, ..tile.clone() });
        }
        k.finish(blocks)
    }

    /// The tile at `place`, whose coordinate across the output's contiguous axis counts tiles.
    fn tile_at<'k>(&self, place: &OutputTile<'k>) -> OutputTile<'k> {
        let axis = self.gemm.output.axis();
        let corner = oriented(axis, place.corner[axis], place.corner[1 - axis] * self.tile[1 - axis]);
        OutputTile { corner, ..place.clone() }
    }

    /// This thread's cells in one step of the operand on `side`, row by row. Sharers take runs of K in turn: whole
    /// steps, or single vectors where lanes read a matrix along K.
    fn cells<'k>(&self, k: &'k Builder, side: usize) -> Cells<'k> {
        let along_k =
            self.gemm.operands.iter().map(Operand::data).filter(|data| data.axis() == 1 && self.lanes > 1);
        let vector = along_k
            .filter(|data| data.size[0] > 1)
            .map(|data| data.widest_whole_vector())
            .fold(self.tile[2], gcd);
        let steps =
            [Digit::columns(vector, 1), Digit::columns(self.tile[2] / vector, self.sharers() * vector)];
        let layout = Layout::new([Digit::columns(self.sharers(), vector)], steps);
        let layout = layout.tiled([], [Digit::rows(self.tile[side], 1)]);
        Cells::new(&layout, self.role(k)[1], [k.constant(Type::U32, 0); 2])
    }

    /// This thread's accumulators of `tile`, row by row, for each part of B in turn.
    fn multiply<'k>(&self, k: &'k Builder, tile: &OutputTile<'k>) -> Vec<Value<'k>> {
        let (gemm, [rows, columns, depth]) = (self.gemm, self.tile);
        let ty = Type::holding(gemm.accumulator_type());
        let accumulators = Vec::from_iter((0..gemm.branches() * rows * columns).map(|_| k.variable(ty, 0)));
        let views = gemm
            .operands
            .each_ref()
            .map(|it| Vec::from_iter(it.parts.iter().map(|part| View::new(k, &part.data))));
        k.for_step(0, k.argument(gemm.size[2] as u32).named("k"), depth * self.sharers(), |first| {
            let read = |side: usize, view: &View<'k>| {
                let window = view.window(&tile.batch, [tile.corner[side], first]);
                Vec::from_iter(view.read(window, &self.cells(k, side)).into_iter().map(|it| it.to(ty)))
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

    /// The sums of all sharers' `accumulators`, in the first of them. Lanes are added pairwise, and then warps in order.
    fn add_up<'k>(&self, mut accumulators: Vec<Value<'k>>) -> Vec<Value<'k>> {
        let (k, dtype) = (accumulators[0].builder(), self.gemm.accumulator_type());
        let ([own, sharer], tiles) = (self.role(k), k.warp_size() / self.lanes);
        for bit in (0..self.lanes.ilog2()).map(|place| tiles << place) {
            accumulators.iter_mut().for_each(|sum| *sum = *sum + k.shuffle(*sum, k.lane() ^ bit));
        }
        if self.warps == 1 {
            return accumulators;
        }
        let (bytes, pitch) = (dtype.bytes(), tiles * dtype.bytes());
        let buffer = k.shared("sums", accumulators.len() as u32 * self.warps * pitch, bytes) + own * bytes;
        let slots = || (0..).map(|index: u32| buffer + index * self.warps * pitch);
        for (sum, slot) in accumulators.iter().zip(slots()) {
            k.store_words(Space::Shared, slot + k.warp() * pitch, bytes, &sum.to_words(), k.lane().lt(tiles));
        }
        k.barrier();
        let total = |slot: Value<'k>| {
            let of = |warp: u32| k.load(Space::Shared, dtype, slot + warp * pitch, sharer.eq(0));
            (1..self.warps).fold(of(0), |total, warp| total + of(warp))
        };
        slots().take(accumulators.len()).map(total).collect()
    }
}

/// All cells of a block of `extent`, row by row.
fn block(k: &Builder, [rows, columns]: [u32; 2]) -> Cells<'_> {
    let zero = k.constant(Type::U32, 0);
    Cells::new(&Layout::new([], [Digit::columns(columns, 1), Digit::rows(rows, 1)]), zero, [zero; 2])
}
