//! The time that a design should take, from the target's rates and latencies.

use std::time::Duration;

use warploom_kernel::{Capability, Target};

use crate::design::Design;
use crate::epilogue::expression_cycles;
use crate::job::{Job, Tensor};
use crate::plan::{Loading, Schedule, Store};
use crate::scheduler::resident_clusters;

/// Cycles from a load's issue to its data, from device memory under load.
const LATENCY: f64 = 1300.0;
/// Bytes a cycle into one core from the last-level cache, and that cache's bandwidth over device memory's.
const CORE_FEED: f64 = 60.0;
const CACHE_SPEEDUP: f64 = 4.5;
/// Bytes a cycle through a core's shared memory.
const SHARED_FEED: f64 = 128.0;
/// The share of its nominal bandwidth that device memory sustains.
const STREAMING: f64 = 0.92;

/// Seconds spent on each thing that may bound a program.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The busiest core's work, and the traffic to device memory. They overlap.
    pub cores: f64,
    pub memory: f64,
    /// Launches, first loads and last stores, and the kernels before and after the main one.
    pub fixed: f64,
    /// The tiles that the busiest core takes.
    pub waves: f64,
}

impl Estimate {
    pub(super) fn total(&self) -> Duration {
        Duration::from_secs_f64((self.fixed + overlap(self.cores, self.memory)).min(1e9))
    }
}

/// Two things at once take as long as the longer, and somewhat more if they are alike.
fn overlap(a: f64, b: f64) -> f64 {
    (a.powi(8) + b.powi(8)).powf(0.125)
}

/// The bytes of a tensor's distinct elements.
pub(super) fn footprint(job: &Job, tensor: &Tensor) -> f64 {
    let matrices: f64 = job.batch_of(tensor).iter().map(|&size| size as f64).product();
    let along = |axis: usize| if tensor.strides[axis] == 0 { tensor.size[axis].min(1) } else { tensor.size[axis] } as f64;
    matrices * along(0) * along(1) * f64::from(tensor.dtype.bytes())
}

/// Multiply-adds by one core in one cycle, with the design's product.
pub(super) fn rate(design: &Design, target: &Target) -> f64 {
    let hardware = &target.hardware;
    f64::from(match (&design.geometry.atom, design.wants.dtype) {
        (Some(atom), _) => atom.rate,
        (None, dtype) if dtype.bytes() == 8 => hardware.f64_rate,
        (None, dtype) if dtype.bytes() == 1 && target.has(Capability::Dot4) => 2 * hardware.f32_rate,
        (None, dtype) if !dtype.is_float() => hardware.f32_rate / 2,
        (None, _) => hardware.f32_rate,
    })
}

pub(super) fn estimate(design: &Design, target: &Target) -> Estimate {
    let (Design { plan, job, grid, .. }, hardware) = (design, &target.hardware);
    let (clock, bandwidth) =
        (f64::from(hardware.megahertz) * 1e6, f64::from(hardware.bandwidth) * 1e9 * STREAMING);
    let cores = f64::from(resident_clusters(job, plan) * plan.cluster()) / f64::from(plan.blocks);
    let tiles = f64::from(grid.items) * f64::from(plan.cluster());
    let waves = (tiles / cores).ceil();
    let together = waves.min(plan.blocks.into());
    let feed = CORE_FEED.min(bandwidth * CACHE_SPEEDUP / clock / tiles.min(cores));

    let steps = f64::from(grid.steps) * step_cycles(design, target, feed, together);
    let expression = expression_cycles(design, target);
    let store = epilogue_cycles(design, target) + expression;
    let start = if plan.persistent && plan.has_roles() { 0.0 } else { LATENCY + 400.0 };
    // Between tiles, one block's pause is filled by the others on its core, or by the other crew.
    let pause = match () {
        () if plan.pingpong => (store - steps).max(0.0) / 2.0 + 60.0,
        () if plan.defer => {
            expression + 0.2 * (store - expression) + (0.8 * (store - expression) - steps).max(0.0)
        }
        () => ((store + start) / together - steps * (together - 1.0) / together)
            .max((store + start) / together.powi(2) * 0.5)
            .min(store + start),
    };
    let busiest = waves * steps + (waves - 1.0) * pause;

    let launch = if target.has(Capability::DependentLaunch) { 0.7e-6 } else { 2.5e-6 };
    let repacked: f64 =
        design.repacks.iter().map(|repack| footprint(job, &repack.from) + footprint(job, &repack.to)).sum();
    let before = if design.repacks.is_empty() { 0.0 } else { launch + 1.2e-6 + repacked / bandwidth };
    let written = footprint(job, &job.output);
    let after = if design.slices.is_some() { launch + 1.2e-6 + written / bandwidth } else { 0.0 };
    let read: f64 =
        job.factors.iter().chain(&job.up).chain(&job.operands).map(|tensor| footprint(job, tensor)).sum();
    Estimate {
        cores: busiest / clock,
        memory: (read + written) / bandwidth,
        fixed: launch + (LATENCY + store) / clock + before + after,
        waves,
    }
}

/// A core's cycles for one stage of one block, with so many blocks on it and so many bytes a cycle coming in.
fn step_cycles(design: &Design, target: &Target, feed: f64, together: f64) -> f64 {
    let Design { plan, job, geometry, formats, warps, .. } = design;
    let ([m, n, k], lanes) = (plan.tile.map(f64::from), f64::from(target.hardware.warp_size));
    let math = m * n * k / rate(design, target) + super::quantized::cycles(design);

    let staged = formats.map(|format| f64::from(format.layout.bytes()));
    let read = match &geometry.atom {
        Some(atom) if atom.completes_later() => {
            staged[0] * n / f64::from(atom.shape[1]) + staged[1] * m / f64::from(atom.shape[0])
        }
        Some(_) => staged[0] * f64::from(plan.warps[1]) + staged[1] * f64::from(plan.warps[0]),
        // Lanes that read the same vector share the read, in pairs.
        None => f64::from(geometry.piece_registers * geometry.depth * warps.crew) * 2.0 * lanes,
    };
    let shared = (read + staged[0] + staged[1]) / SHARED_FEED;

    let loaded = |side: usize| {
        let (factor, rows) = (&job.factors[side], f64::from(plan.tile[side]).min(job.size[side] as f64));
        let line = f64::from(match plan.loader {
            Loading::Tma => formats[side].layout.width,
            _ => [plan.tile[side], plan.tile[2]][factor.axis()] * factor.dtype.bytes(),
        });
        // Short lines waste part of each request, and lines that straddle sectors make two of it.
        let waste = if !factor.is_contiguous() {
            4.0
        } else {
            (64.0 / line).max(1.0) * if factor.line_alignment() < 32 { 1.9 } else { 1.0 }
        };
        rows * f64::from(job.stored(plan, side).tile[2])
            * f64::from(factor.dtype.bytes())
            * waste
            * (0.25 + 0.75 / f64::from(plan.multicast[1 - side]))
    };
    let incoming = (loaded(0) + loaded(1)) / feed;

    // Each scheduler issues one instruction a cycle, and each warp far fewer.
    let accesses = |side: usize| {
        let turned = formats[side].axis != job.factors[side].axis() && plan.loader == Loading::Sync;
        f64::from(design.tasks[side].slot_count())
            * (6.0 / f64::from(plan.vector.0[side]) + if turned { 1.0 } else { 0.0 })
    };
    let loading = if plan.loader == Loading::Tma { 0.0 } else { accesses(0) + accesses(1) };
    let each = loading + f64::from(geometry.piece_registers * geometry.depth) / 3.0 + 20.0;
    let issue = each * f64::from(warps.crew) / 4.0;
    let busy = match &geometry.atom {
        Some(atom) if atom.completes_later() => overlap(math, shared).max(100.0),
        atom => {
            let active = f64::from(warps.crew) * together;
            let hidden = if plan.schedule == Schedule::Prefetch { 1.0 } else { 2.5 };
            let exposed = (4.0 / active).max(1.0) * (1.0 + 0.5 * hidden / active);
            overlap(math + issue * if atom.is_some() { 0.4 } else { 1.0 }, shared) * exposed + 40.0 / together
        }
    };
    let cramped = if warps.needed + 32 > warps.allowed { 1.5 } else { 1.0 };
    let in_flight = f64::from(plan.stages - 1).max(0.6) * together;
    overlap(overlap(busy * cramped, incoming), LATENCY / in_flight * 0.8)
}

/// A block's cycles from its last multiply to its last store, but for the expression.
fn epilogue_cycles(design: &Design, target: &Target) -> f64 {
    let Design { plan, job, outlet, .. } = design;
    let cells = f64::from(plan.tile[0] * plan.tile[1] / outlet.halves) / f64::from(plan.cluster_split());
    let (bytes, axis) = (f64::from(job.output.dtype.bytes()), job.output.axis());
    let vector = f64::from(outlet.layout.run(axis).min(job.output.widest_vector()));
    let lanes = f64::from(target.hardware.warp_size);
    let storing = match plan.store {
        Store::Tma => cells * bytes / 40.0,
        Store::Shifted => cells * bytes / 24.0,
        Store::Staged => cells * (bytes / 32.0 + 8.0 / SHARED_FEED) + cells / vector / lanes * 2.0,
        Store::Direct => (cells * bytes / 32.0).max(cells / vector / lanes * 8.0),
    };
    let meeting = match outlet.parties {
        1 => 0.0,
        _ if plan.cluster_split() > 1 => 600.0 + f64::from(outlet.inbox_bytes) / 24.0,
        _ => 100.0 + f64::from(outlet.inbox_bytes) * 2.0 / SHARED_FEED,
    };
    250.0 + storing + meeting
}
