//! The kernel that ends split-K through a workspace: it adds the slices up, and runs the epilogue on the result.
//! It can read any column of the workspace. So it also runs the epilogue of an unsplit product whose expression reads
//! a `partner` column in another tile.

use warploom_core::Result;
use warploom_kernel::{Builder, Launch, Target};

use super::elementwise::{Vectors, block_threads};
use crate::epilogue::{Expression, Reductions, Stores, partner_column};
use crate::math::gcd;
use crate::problem::{Gemm, Scratch, Tensor};
use crate::reduce::Workspace;
use crate::schedule::{OutputTile, await_previous_kernel, let_next_kernel_start};

#[derive(Clone, Debug)]
pub(crate) struct SplitKFinish {
    /// The whole product, of which this kernel does the epilogue.
    pub gemm: Gemm,
    slices: u32,
    partials: Vec<Tensor>,
    vectors: Vectors,
    /// The cells in a thread's vector.
    length: u32,
}

impl SplitKFinish {
    /// Splits `gemm` into `slices`. Gives the product that the main kernel then computes, and this kernel.
    pub(crate) fn new(gemm: Gemm, slices: u32, scratch: &mut Scratch) -> Result<(Gemm, Self)> {
        let (sliced, partials) = gemm.split(slices, scratch)?;
        // The partners of a vector's cells must be a vector too.
        let along_row = gemm.epilogue.graph.partners.iter().filter(|_| gemm.output.axis() != gemm.row_axis());
        let length = along_row
            .flat_map(|it| it.distances.iter().copied())
            .fold(16 / gemm.accumulator_type().bytes(), gcd);
        let vectors = Vectors::new(gemm.batch.clone(), gemm.output.size, gemm.output.axis(), length)?;
        Ok((sliced, Self { gemm, slices, partials, vectors, length }))
    }

    /// Whether this kernel can reduce each run of `length` cells along `axis`: those within one thread's vector.
    pub(crate) fn can_reduce(&self, axis: usize, length: u32) -> bool {
        axis == self.gemm.output.axis() && self.length.is_multiple_of(length)
    }

    pub(crate) fn launch(&self, target: &Target) -> Result<Launch> {
        let (k, gemm) = (Builder::new("add_slices", target, block_threads(target)), &self.gemm);
        let (workspace, expression) =
            (Workspace::new(&k, &self.partials, self.slices), Expression::new(&k, gemm));
        let (reductions, stores) = (Reductions::by_lanes(&k, gemm), Stores::by_lanes(&expression));
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        self.vectors.each(k.block(), gemm.output.axis(), |tile, cells| {
            let (partners, axis) = (&gemm.epilogue.graph.partners, 1 - gemm.row_axis());
            let mut tiles: Vec<OutputTile> = vec![tile.clone(); 1 + partners.len()];
            for (tile, partner) in tiles[1..].iter_mut().zip(partners) {
                tile.corner[axis] = partner_column(tile.corner[axis], &partner.distances);
            }
            let own = (0..self.partials.len()).map(|branch| (branch, &tiles[0]));
            let theirs = partners.iter().map(|partner| partner.is_up.into()).zip(&tiles[1..]);
            // The inputs are on their way while the slices are.
            let inputs = expression.load(tile, cells.clone());
            let accumulators = workspace.add_up(&Vec::from_iter(own.chain(theirs)), cells);
            let words = expression.apply(&inputs, &accumulators, &reductions);
            stores.all(0, tile, cells, &words);
        });
        Ok(Launch { written_once: gemm.scattered_buffers(), ..k.finish(self.vectors.blocks(target))? })
    }
}
