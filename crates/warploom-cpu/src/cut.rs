//! How the output is cut: into a block or a few for each thread, and each block into tiles.
//!
//! Cores seldom keep one pace, since some are smaller and some serve another thread too. So wherever that repeats no
//! packing, a block has several tiles, and a thread that is ahead takes some of another's.

use warploom_core::Problem;

use crate::kernels::{Division, Kernel};
use crate::scratch::Scratch;

/// Fetching and packing an element, or finishing one, takes about as long as this many multiply-adds.
const ELEMENT_WORK: f64 = 24.0;
/// The multiply-adds that pay for a further tile in a block.
const TILE_WORK: f64 = 6e6;
/// No block has more tiles.
const MOST_TILES: usize = 8;

/// The shape of the blocks, and that of their tiles.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub block: [usize; 2],
    pub tile: [usize; 2],
    /// The scratch for the operand that a block's tiles share, beyond what one tile takes.
    pub shared_bytes: usize,
}

impl Cut {
    /// Blocks that are one `tile` each.
    pub(crate) fn whole(tile: [usize; 2]) -> Self {
        Self { block: tile, tile, shared_bytes: 0 }
    }

    /// The cut with which `threads` threads, each with `budget` bytes of scratch, finish `problem` first.
    pub(crate) fn quickest(problem: &Problem, kernel: &dyn Kernel, threads: usize, budget: usize) -> Self {
        let [down, across] = kernel.granule();
        let across = problem.epilogue.partner_period(across as u64) as usize;
        let cutter = Cutter { problem, kernel, granule: [down, across], threads, budget };
        let (fewest, unevenness) =
            (cutter.fewest_parts(), if threads > 1 { kernel.unevenness() } else { 0.0 });

        // A few more blocks may deal out more evenly. Only at an uneven pace do their tiles matter to the choice.
        let is_uneven = unevenness > 0.0;
        let time = |block: [usize; 2]| {
            let tiles = if is_uneven { count_in(block, cutter.divide(block).tile) } else { 1 };
            let turns = (matrices(problem) * count_in(cutter.size(), block) * tiles).div_ceil(threads);
            (turns as f64 + unevenness) * work(block, problem.k as usize) / tiles as f64
        };
        let most = if is_uneven { 2 * threads } else { threads };
        let downs = 0..most.min(cutter.size()[0].div_ceil(down));
        let further = downs.flat_map(|down| (0..most.div_ceil(down + 1)).map(move |across| [down, across]));
        let blocks = further.map(|[down, across]| cutter.block([fewest[0] + down, fewest[1] + across]));
        let quickest = blocks.map(|block| (block, time(block))).min_by(|x, y| x.1.total_cmp(&y.1));
        cutter.divide(quickest.map_or(cutter.size(), |(block, _)| block))
    }

    /// Whether a block has several tiles that share its rows, and whether it has several that share its columns.
    pub(crate) fn shares(&self) -> [bool; 2] {
        [1, 0].map(|across| self.tile[across] < self.block[across])
    }
}

/// What [`Cut::quickest`] works from.
struct Cutter<'a> {
    problem: &'a Problem,
    kernel: &'a dyn Kernel,
    /// Blocks and tiles start at multiples of this shape.
    granule: [usize; 2],
    threads: usize,
    budget: usize,
}

impl Cutter<'_> {
    fn size(&self) -> [usize; 2] {
        [self.problem.m as usize, self.problem.n as usize]
    }

    /// The shape of a block, if each axis is cut into about as many pieces as `parts` gives for it.
    fn block(&self, parts: [usize; 2]) -> [usize; 2] {
        let size = self.size();
        [0, 1]
            .map(|axis| size[axis].div_ceil(parts[axis]).next_multiple_of(self.granule[axis]).min(size[axis]))
    }

    /// The fewest parts along each axis whose blocks fit the budget, found by cutting the longer side.
    fn fewest_parts(&self) -> [usize; 2] {
        let mut parts = [1, 1];
        loop {
            let block = self.block(parts);
            let longer =
                (0..2).filter(|&axis| block[axis] > self.granule[axis]).max_by_key(|&axis| block[axis]);
            match longer.filter(|_| tile_scratch(self.problem, self.kernel, block) > self.budget) {
                Some(axis) => parts[axis] += 1 + parts[axis] / 8,
                None => return parts,
            }
        }
    }

    /// Cuts `block` into as many tiles as pay.
    fn divide(&self, block: [usize; 2]) -> Cut {
        let (problem, k) = (self.problem, self.problem.k as usize);
        let tiles = ((work(block, k) / TILE_WORK) as usize).min(MOST_TILES);
        let may_divide = tiles > 1 && self.threads > 1 && !problem.is_grouped();
        let divided = |Division { axis, finest, shared_bytes }| {
            let mut tile = block;
            tile[axis] =
                block[axis].div_ceil(tiles).next_multiple_of(finest).next_multiple_of(self.granule[axis]);
            // Two weights would take turns in the room for B.
            let is_sound = tile[axis] < block[axis] && !(axis == 0 && problem.is_gated());
            (is_sound && tile_scratch(problem, self.kernel, tile) + shared_bytes <= self.budget)
                .then_some(Cut { block, tile, shared_bytes })
        };
        may_divide
            .then(|| self.kernel.division(block, k).and_then(divided))
            .flatten()
            .unwrap_or(Cut::whole(block))
    }
}

/// The bytes of a tile's sums that wait for those with the other weight, or for their partners.
pub(crate) fn waiting_bytes(problem: &Problem, [rows, columns]: [usize; 2]) -> usize {
    let weights = usize::from(problem.is_gated()) + usize::from(!problem.epilogue.partners.is_empty());
    weights * rows * columns * problem.sum_type().bytes() as usize
}

/// The scratch in which `kernel` computes the sums of a `tile` of `problem`.
pub(crate) fn tile_scratch(problem: &Problem, kernel: &dyn Kernel, tile: [usize; 2]) -> usize {
    Scratch::bytes::<u8>(waiting_bytes(problem, tile)) + kernel.scratch_bytes(tile, problem.k as usize)
}

/// The work of one tile of `k` steps, in multiply-adds.
pub(crate) fn work([rows, columns]: [usize; 2], k: usize) -> f64 {
    let [rows, columns, k] = [rows, columns, k].map(|size| size as f64);
    rows * columns * k + ELEMENT_WORK * ((rows + columns) * k + rows * columns)
}

/// How many matrices of M x N the output of `problem` has.
pub(crate) fn matrices(problem: &Problem) -> usize {
    if problem.is_grouped() { 1 } else { problem.batch_count() as usize }
}

/// How many parts of the shape `part` cover the `whole`.
fn count_in(whole: [usize; 2], part: [usize; 2]) -> usize {
    whole[0].div_ceil(part[0]) * whole[1].div_ceil(part[1])
}
