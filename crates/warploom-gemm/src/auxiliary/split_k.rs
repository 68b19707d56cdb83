//! The kernel that ends split-K through a workspace: it adds the slices up, and runs the epilogue on the result.

use warploom_core::Result;
use warploom_kernel::{Builder, Launch, Layout, Target};

use super::elementwise::{Vectors, block_threads};
use crate::epilogue::{Expression, Reductions, Stores};
use crate::math::oriented;
use crate::problem::{Gemm, Scratch, Tensor};
use crate::reduce::Workspace;
use crate::schedule::{await_previous_kernel, let_next_kernel_start};

#[derive(Clone, Debug)]
pub(crate) struct SplitKFinish {
    /// The whole product, of which this kernel does the epilogue.
    pub gemm: Gemm,
    slices: u32,
    partials: Vec<Tensor>,
    vectors: Vectors,
}

impl SplitKFinish {
    /// Splits `gemm` into `slices`. Gives the product that the main kernel then computes, and this kernel.
    pub(crate) fn new(gemm: Gemm, slices: u32, scratch: &mut Scratch) -> Result<(Gemm, Self)> {
        let (sliced, partials) = gemm.split(slices, scratch)?;
        let length = 16 / gemm.accumulator_type().bytes();
        let vectors = Vectors::new(gemm.batch.clone(), gemm.output.size, gemm.output.axis(), length)?;
        Ok((sliced, Self { gemm, slices, partials, vectors }))
    }

    /// The largest patch that this kernel reduces for an epilogue's reduction: one thread's vector.
    pub(crate) fn patch(&self) -> [u32; 2] {
        oriented(self.gemm.output.axis(), 16 / self.partials[0].dtype.bytes(), 1)
    }

    pub(crate) fn launch(&self, target: &Target) -> Result<Launch> {
        let (k, gemm) = (Builder::new("add_slices", target, block_threads(target)), &self.gemm);
        let (workspace, expression) =
            (Workspace::new(&k, &self.partials, self.slices), Expression::new(&k, gemm));
        let (reductions, stores) =
            (Reductions::new(&k, gemm, &Layout::default()), Stores::by_lanes(&expression));
        let_next_kernel_start(&k);
        await_previous_kernel(&k);
        self.vectors.each(k.block(), gemm.output.axis(), |tile, cells| {
            let accumulators = workspace.add_up(tile, cells);
            let words = expression.apply(&expression.load(tile, cells.clone()), &accumulators, &reductions);
            stores.all(0, tile, cells, &words);
        });
        Ok(Launch { written_once: gemm.scattered_buffer(), ..k.finish(self.vectors.blocks(target))? })
    }
}
