//! The main kernel: a scheduler, a main loop and an epilogue, joined.

use warploom_core::Result;
use warploom_kernel::{Builder, Capability, Launch, Target};

use crate::cluster::Cluster;
use crate::design::Design;
use crate::resources::Shared;
use crate::scheduler::Scheduler;
use crate::{Accumulate, mainloop};

/// What every part of one kernel is built from.
pub(crate) struct Context<'k> {
    pub k: &'k Builder,
    pub design: &'k Design,
    pub cluster: Cluster<'k>,
    pub scheduler: Scheduler<'k>,
    pub shared: Shared<'k>,
    pub step: Option<&'k dyn Accumulate>,
}

pub(crate) fn launch(design: &Design, target: &Target, step: Option<&dyn Accumulate>) -> Result<Launch> {
    let Design { plan, job, grid, .. } = design;
    let k = Builder::new("gemm", target, design.warps.total * target.hardware.warp_size);
    k.set_cluster(plan.cluster());
    k.set_blocks_per_core(plan.blocks);
    for side in (0..2).filter(|&side| job.constant[side]) {
        let weights =
            [&job.factors[side]].into_iter().chain(job.up.as_ref().filter(|_| job.halves(side) == 2));
        weights.for_each(|weight| k.promise_constant(weight.address.buffer));
    }
    for coding in (0..2).filter(|&side| job.constant[side]).filter_map(|side| job.coding(side)) {
        coding.grids().for_each(|grid| k.promise_constant(grid.address.buffer));
    }
    let shared = design.memory.allocate(&k, plan, &design.outlet);
    let cluster = Cluster::new(&k, design);
    let context =
        Context { k: &k, design, cluster, scheduler: Scheduler::new(&k, design, cluster), shared, step };
    if plan.has_roles() {
        mainloop::with_roles(&context);
    } else {
        mainloop::in_lockstep(&context);
    }
    Ok(Launch { written_once: job.scattered_buffer(), ..k.finish(grid.clusters * plan.cluster())? })
}

/// Where the target can, lets the next kernel's start overlap this one.
pub(crate) fn let_next_kernel_start(k: &Builder) {
    if k.target().has(Capability::DependentLaunch) {
        k.launch_dependents();
    }
}

/// Must come before a thread touches global memory, since this kernel may have started early too.
#[track_caller]
pub(crate) fn await_previous_kernel(k: &Builder) {
    if k.target().has(Capability::DependentLaunch) {
        k.wait_for_previous();
    }
}
