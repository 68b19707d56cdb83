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

/// A way to compute one tile's sums. An element's bits do not depend on how the output is cut into tiles.
pub(crate) trait Kernel: Sync {
    /// Tiles start at multiples of this shape. Its width is a multiple of 16, so only the last tile of a row has columns
    /// that fill no vector.
    fn granule(&self) -> [usize; 2];

    /// How many tiles each thread should get at least. More even out the threads' pace, but reuse less.
    fn tiles_per_thread(&self) -> usize;

    /// Whether threads read B faster if they divide K than if they divide N.
    fn prefers_split_k(&self) -> bool {
        false
    }

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize;

    /// Multiplies each row of `a` by each row of `b`, and gives every sum to `finish`, unless it is interrupted.
    fn multiply(&self, a: Operand, b: Operand, scratch: Scratch, interrupt: &Interrupt, finish: Finish);
}
