//! The epilogue of a ping-pong consumer whose outputs go by TMA.
//!
//! It overlaps the other consumer's multiplies, but has only one warp on each scheduler, so nothing hides a wait. Hence
//! all of a subtile's outputs share one proxy fence, and one lane then starts their stores and the next fetches
//! together.

use super::pace::PaceSpec;
use super::{Epilogue, Finishing, Inputs};
use crate::mma::Mma;

impl<'k> Epilogue<'k> {
    /// Finishes and stores `tile` from the accumulators of `mma`, at `pace`. `loads` gives each subtile's inputs in
    /// turn, but for those that the warp fetches.
    pub(super) fn stream<'a>(
        &self,
        mma: &Mma<'k>,
        pace: PaceSpec,
        tile: &Finishing<'a, 'k>,
        loads: impl Iterator<Item = (u32, Inputs<'a, 'k>)>,
    ) {
        let (k, fetcher) = (self.k, self.fetcher.as_ref());
        let pace = pace.start(self.warp.index, tile.is_last);
        for (subtile, mut inputs) in loads {
            for (input, elements) in fetcher.iter().flat_map(|it| it.read(subtile, &inputs.cells)) {
                inputs.elements[input] = elements;
            }
            let words = self.expression.apply(&inputs, &self.accumulators(mma, subtile), &self.reductions);
            self.stores.stage(subtile, tile.tile, &inputs.cells, &words);
            k.fence_proxy();
            pace.wait_for(subtile);
            k.warp_barrier();
            let send = || self.stores.send(subtile, tile.tile, &inputs.cells);
            k.when(k.elect(), || match fetcher {
                Some(fetcher) => fetcher.refill(tile.tile, subtile, send),
                None => send(),
            });
        }
        fetcher.inspect(|fetcher| fetcher.end_tile());
    }
}
