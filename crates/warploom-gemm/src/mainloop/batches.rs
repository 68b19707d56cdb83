//! The multiplying warps' loop for atoms that complete later, when the warps have work of their own between them.
//!
//! No multiply stays in flight from one stage to the next, since ptxas would then wait after every one. While one
//! group of warps decodes or scales, the others keep the matrix unit busy.

use warploom_kernel::{Builder, Type, Value};

use super::ring::{Ring, Stage};
use crate::kernel::Context;
use crate::product::{Pieces, Product};

pub(super) struct Batches<'a, 'k> {
    pub context: &'a Context<'k>,
    pub ring: &'a Ring<'k>,
    pub product: &'a dyn Product<'k>,
}

impl<'k> Batches<'_, 'k> {
    pub(super) fn multiply_tile(&self) {
        let Context { k, design, scheduler, .. } = self.context;
        if design.grid_tiles.is_some() {
            k.for_range(0, scheduler.steps, |step| self.decode_stage(step.gt(0)));
        } else {
            self.ring.wait();
            k.for_range(0, scheduler.steps, |step| self.promote_stage((step + 1).lt(scheduler.steps)));
        }
    }

    /// Each piece of A is decoded while the one before it is multiplied.
    fn decode_stage(&self, keep: Value<'k>) {
        let (Context { k, design, .. }, stage) = (self.context, self.ring.wait());
        let (pieces, always) = (design.geometry.pieces, k.constant(Type::Bool, true));
        for inner in 0..design.geometry.depth {
            let b: Vec<_> =
                (0..pieces[1]).map(|piece| self.product.load(1, piece, stage.offset, inner)).collect();
            for first in 0..pieces[0] {
                if (inner, first) != (0, 0) {
                    // This frees the registers of the piece before the last.
                    k.wait_multiplies(1);
                }
                let a = Pieces { first, pieces: &[self.product.load(0, first, stage.offset, inner)] };
                k.fence_multiplies();
                self.product.multiply(
                    a,
                    Pieces { first: 0, pieces: &b },
                    if inner == 0 { keep } else { always },
                );
                k.commit_multiplies();
            }
        }
        finish_reading(k);
        k.wait_multiplies(0);
        self.ring.release(stage.index);
        self.ring.advance();
    }

    /// The atoms take turns with one set of partial sums. The stage is known to be full.
    fn promote_stage(&self, has_next: Value<'k>) {
        let (Context { k, design, .. }, stage) = (self.context, self.ring.current());
        let [rows, columns] = design.geometry.pieces;
        let grains = design.geometry.piece_rows[1] / design.geometry.bands.grain;
        let is_scaled = design.job.quantized.scaling.is_some();
        let reads_global = is_scaled && design.scale_tiles.iter().any(Option::is_none);
        for (a, b) in (0..rows).flat_map(|a| (0..columns).map(move |b| (a, b))) {
            self.multiply(stage, [a, b]);
            self.product.settle(stage.offset, a..a + 1, b * grains..(b + 1) * grains, &|| {
                if (a, b) == (0, 0) && reads_global {
                    // The branch keeps ptxas from moving these loads in between the multiplies.
                    k.when(has_next, || self.product.look_ahead());
                }
                if (a + 1, b + 1) != (rows, columns) {
                    return k.wait_multiplies(0);
                }
                // Under these multiplies the wait is free. Before the next ones, it would cost 6%.
                self.ring.advance();
                k.when(has_next, || _ = self.ring.wait());
                if design.scale_tiles.iter().any(Option::is_some) {
                    finish_reading(k);
                }
                k.wait_multiplies(0);
                self.ring.release(stage.index);
            });
        }
    }

    /// Starts one atom's sums afresh, over all of a stage.
    fn multiply(&self, stage: Stage<'k>, firsts: [u32; 2]) {
        let Context { k, design, .. } = self.context;
        k.fence_multiplies();
        for inner in 0..design.geometry.depth {
            let loaded = [0, 1].map(|side| [self.product.load(side, firsts[side], stage.offset, inner)]);
            let [a, b] = [0, 1].map(|side| Pieces { first: firsts[side], pieces: &loaded[side] });
            self.product.multiply(a, b, k.constant(Type::Bool, inner > 0));
        }
        k.commit_multiplies();
    }
}

/// Keeps the copy engine from overtaking any lane's ordinary reads of a stage, once one lane has released it.
fn finish_reading(k: &Builder) {
    k.fence_proxy();
    k.warp_barrier();
}
