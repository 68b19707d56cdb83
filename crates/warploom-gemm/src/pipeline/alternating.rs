//! The consumer's K loops in which asynchronous multiplies alternate with the warps' own work.
//!
//! Few of them keep a multiply in flight from one stage to the next, since ptxas would then wait after every one. While
//! one warpgroup dequantises or promotes, the others keep the matrix unit busy.

use warploom_kernel::{Type, Value};

use super::ConsumerLoop;
use super::inner::InnerLoop;
use crate::schedule::Work;

impl<'k> ConsumerLoop<'_, 'k> {
    /// Each row of fragments of A is decoded once, and then meets each column of B in one set of accumulators.
    pub(super) fn with_rounded_activations(&self, work: &Work<'k>) {
        self.ring.wait();
        self.k.for_range(0, work.k_steps, |step| self.rounded_stage((step + 1).lt(work.k_steps)));
        self.mma.apply_row_scales(&work.tile);
    }

    /// Multiplies the current stage, which is known to be full. `has_next` is whether another follows in this tile.
    fn rounded_stage(&self, has_next: Value<'k>) {
        let (&Self { k, mma, .. }, stage) = (self, self.ring.current());
        let [rows, columns] = mma.spec.tile.fragments;
        let blocks = mma.spec.tile.blocks.count[1] / columns;
        for row in 0..rows {
            let scales = mma.code_scales(row, stage.offset);
            // Decoding an inner step under the multiplies of the one before it measured 2 to 3% slower than this.
            let a: Vec<_> =
                (0..mma.spec.inner_steps).map(|inner| [mma.load(0, row, stage.offset, inner)]).collect();
            for column in 0..columns {
                k.fence_multiplies();
                for (a, inner) in a.iter().zip(0..) {
                    let b = [mma.load(1, column, stage.offset, inner)];
                    mma.multiply((row, a), (column, &b), k.constant(Type::Bool, inner > 0));
                }
                k.commit_multiplies();
                if (row + 1, column + 1) == (rows, columns) {
                    self.release_and_await_next(stage.index, has_next, true);
                } else {
                    k.wait_multiplies(0);
                }
                mma.promote_row(row, column * blocks..(column + 1) * blocks, scales);
            }
        }
    }

    /// Releases the stage at `index` once its multiplies complete, and meanwhile waits for the next if the tile `has_next`.
    /// Under these multiplies that wait is free. Before the next ones, it would cost 6%. `was_read` is whether the warps
    /// read any of the stage themselves.
    fn release_and_await_next(&self, index: Value<'k>, has_next: Value<'k>, was_read: bool) {
        self.ring.advance();
        self.k.when(has_next, || _ = self.ring.wait());
        if was_read {
            self.finish_reading();
        }
        self.release(index, 0);
    }

    /// The high planes' product is promoted while the cross terms, which take twice as long, are multiplied.
    pub(super) fn in_planes(&self, work: &Work<'k>) {
        let Self { k, spec, ring, mma, .. } = *self;
        let (inner, [rows, columns]) =
            (InnerLoop { k, mma, schedule: spec.schedule }, mma.spec.tile.blocks.count);
        k.for_range(0, work.k_steps, |step| {
            let stage = ring.wait();
            let steps: Vec<_> =
                (0..mma.spec.inner_steps).map(|at| (at > 0, inner.load(stage.offset, at))).collect();
            k.fence_multiplies();
            for (keep, [a, b]) in &steps {
                mma.multiply_high((0, a), (0, b), k.constant(Type::Bool, *keep));
            }
            k.commit_multiplies();
            for (keep, [a, b]) in &steps {
                mma.multiply_cross((0, a), (0, b), step.gt(0) | *keep);
            }
            k.commit_multiplies();
            mma.end_stage(stage.offset, [0..rows, 0..columns], || k.wait_multiplies(1));
            ring.advance();
            self.release(stage.index, 0);
        });
    }

    /// The atoms take turns with one set of accumulators, which is promoted as each completes.
    pub(super) fn promoting(&self, work: &Work<'k>) {
        self.ring.wait();
        self.k.for_range(0, work.k_steps, |step| self.promote_stage((step + 1).lt(work.k_steps)));
    }

    /// Multiplies the current stage, which is known to be full. `has_next` is whether another follows in this tile.
    fn promote_stage(&self, has_next: Value<'k>) {
        let (&Self { k, mma, .. }, stage) = (self, self.ring.current());
        let ([rows, columns], is_staged) =
            (mma.spec.tile.fragments, self.stages.block_scales.map(|it| it.is_some()));
        let blocks = mma.spec.tile.blocks.count[1] / columns;
        // A lone atom's last multiply is too short to hide both the reads of the scales and the wait for the next stage.
        // Reading them first gains up to a quarter there, and would lose 1% where atoms take turns.
        let reads_scales_first = [rows, columns] == [1; 2];
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            let multiply = || {
                k.fence_multiplies();
                for inner in 0..mma.spec.inner_steps {
                    let (a, b) =
                        (mma.load(0, row, stage.offset, inner), mma.load(1, column, stage.offset, inner));
                    mma.multiply((row, &[a]), (column, &[b]), k.constant(Type::Bool, inner > 0));
                }
                k.commit_multiplies();
            };
            if !reads_scales_first {
                multiply();
            }
            mma.end_stage(stage.offset, [row..row + 1, column * blocks..(column + 1) * blocks], || {
                if reads_scales_first {
                    multiply();
                }
                if (row, column) == (0, 0) {
                    // The branch keeps ptxas from moving any loads of scales in between the multiplies.
                    k.when(has_next, || mma.prefetch_scales());
                }
                if (row + 1, column + 1) != (rows, columns) {
                    return k.wait_multiplies(0);
                }
                self.release_and_await_next(stage.index, has_next, is_staged.contains(&true));
            });
        }
    }
}
