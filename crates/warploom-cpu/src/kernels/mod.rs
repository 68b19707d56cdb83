//! The ways to compute one tile's sums.

mod block_scaled;
mod choice;
mod decoding;
mod few_rows;
mod packed;
mod panels;
pub(crate) mod small;
mod split_k;
mod thin;
mod transposed;
mod unpacking;

use crate::interrupt::Interrupt;
use crate::operand::Operand;
use crate::scratch::Scratch;
use crate::view::View;
pub(crate) use choice::Choice;
pub(crate) use split_k::{Partials, SplitK};

/// Takes a block of full sums, with the position of its first element in the tile.
pub(crate) type Finish<'a> = &'a mut dyn FnMut([usize; 2], View);

/// A way to cut a block along one axis. The tiles share the other axis's operand, which is small or is
/// [packed only once](crate::operand::Reuse).
pub(crate) struct Division {
    /// 0 to cut the rows, and 1 the columns.
    pub axis: usize,
    /// The tiles are multiples of this along it.
    pub finest: usize,
    /// The scratch for the operand that they share, beyond [`Kernel::scratch_bytes`].
    pub shared_bytes: usize,
}

impl Division {
    /// Into multiples of `finest` columns, with no further scratch.
    fn of_columns(finest: usize) -> Self {
        Self { axis: 1, finest, shared_bytes: 0 }
    }
}

/// A way to compute one tile's sums. An element's bits do not depend on how the output is cut into tiles.
pub(crate) trait Kernel: Sync {
    /// Tiles start at multiples of this shape. Its width is a multiple of 16, so only the last tile of a row has
    /// columns that fill no vector.
    fn granule(&self) -> [usize; 2];

    /// How a `block` of `k` steps can be cut into tiles that take about as long together as it does whole, if it can.
    fn division(&self, _block: [usize; 2], _k: usize) -> Option<Division> {
        None
    }

    /// By what share of a tile the slowest thread is likely to finish after the others.
    fn unevenness(&self) -> f64 {
        0.0
    }

    /// Whether threads read B faster if they divide K than if they divide N.
    fn prefers_split_k(&self) -> bool {
        false
    }

    /// The scratch for a `tile` and `k` steps, which is also enough for any smaller one.
    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize;

    /// Multiplies each row of `a` by each row of `b`, and gives every sum to `finish`, unless it is interrupted.
    fn multiply(&self, a: Operand, b: Operand, scratch: Scratch, interrupt: &Interrupt, finish: Finish);
}
