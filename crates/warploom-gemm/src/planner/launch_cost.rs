//! What a kernel loses as it takes the SMs over from the one before it.

use super::costs::when;
use super::model::Run;
use super::tilings::is_wgmma;
use crate::plan::{Loading, Plan};
use crate::schedule::resident_clusters;

impl Run<'_> {
    /// Whether the kernel's threads prefetch their first loads while the previous kernel runs.
    pub(super) fn prefetches_by_threads(&self) -> bool {
        !self.plan.is_warp_specialized() && self.plan.warm > 0 && self.costs.overlaps_launches
    }

    /// Whether the kernel prefetches by threads and runs in one wave, on SMs that have room for more blocks. Some SMs
    /// may then get more blocks than others, so that `spread` pays.
    pub(super) fn may_pile(&self) -> bool {
        let is_one_wave = self.waves <= self.plan.blocks.into();
        self.prefetches_by_threads() && is_one_wave && self.costs.resident > self.waves
    }

    /// Whether waiting for the previous kernel's end may pay, because the SMs of a GPC then share most of their loads.
    pub(super) fn may_wait(&self) -> bool {
        let Self { plan, costs, steps, .. } = self;
        let is_shared =
            costs.loads.iter().all(|load| load.unshared < 1.0) && self.across.iter().all(|&it| it > 1);
        is_wgmma(plan) && is_shared && *steps >= 16.0 && plan.split == 1 && self.band_height().is_some()
    }

    /// The share of the SMs' places that the blocks fill, if each SM has as many places as the busiest has blocks.
    fn fill(&self) -> f64 {
        self.tiles / (self.waves * f64::from(self.gemm.sms))
    }

    /// The cycles from the previous kernel's end to the first MMA, where launches overlap.
    pub(super) fn launch(&self) -> f64 {
        let Self { plan, costs, c, .. } = self;
        if self.prefetches_by_threads() {
            // Blocks that find no room beside the previous kernel's have prefetched nothing.
            let room = if plan.spread { self.waves } else { costs.resident };
            let is_late = 2.0 * self.fill() * self.waves > room;
            return c.prefetched_launch
                + c.lockstep_peer * f64::from(plan.cluster() - 1)
                + when(is_late, c.late_launch);
        }
        // Blocks take the SMs that come free first. Only a grid that needs nearly all must wait for the last ones.
        let needed = self.tiles.min(self.sms) / f64::from(self.gemm.sms);
        c.launch
            + if plan.overlap {
                when(plan.is_warp_specialized(), c.full_launch * needed.powi(7))
            } else {
                c.waiting_launch
            }
            + when(plan.multicast != [1; 2], c.multicast_launch)
            + when(plan.multicast[0] * plan.multicast[1] >= 4, c.wide_multicast_launch)
            + when(plan.streamk, c.stream_k_launch)
            + when(plan.blocks > 1 && costs.overlaps_launches, c.shared_launch)
            + when(plan.loader != Loading::Tma, c.thread_launch)
    }

    /// The factor on the time of a kernel whose threads prefetch, if its clusters fit the GPCs only with several blocks
    /// on an SM. Some of them then start late.
    pub(super) fn packing(&self) -> f64 {
        let Self { plan, gemm, c, .. } = self;
        let apart = resident_clusters(gemm.sms, &Plan { blocks: 1, ..*plan }) * plan.cluster();
        1.0 + when(
            self.prefetches_by_threads() && plan.cluster() > 2 && self.tiles > apart.into(),
            c.packed_clusters,
        )
    }

    /// The share that is added to the last wave because blocks start as the previous kernel's end, so that SMs which
    /// are free early take more than the others.
    pub(super) fn piling(&self) -> f64 {
        let &Self { ref plan, costs, tiles, sms, waves, c, .. } = self;
        if !self.prefetches_by_threads() {
            let spare = (costs.resident / waves).ln().max(0.0) * (tiles / sms).min(1.0);
            return when(plan.repack == [false; 2], c.piling * spare);
        }
        // Only one such kernel waits at a time, and its blocks are dealt out almost evenly if there is ample room.
        let share = if costs.resident >= 3.0 * waves { c.roomy_piling } else { c.crowded_piling };
        when(self.may_pile() && !plan.spread, share * self.fill().min(1.0) * waves.sqrt())
    }
}
