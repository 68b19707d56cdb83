//! Why the planner chose what it did.

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

use super::{Candidate, Constants, Costs, Division, duration, plans, step_cost::rate};
use crate::compose::{Design, Unstaged};
use crate::plan::{PartialPlan, Plan, Staging};
use crate::problem::Gemm;

const RUNNERS_UP: usize = 5;

/// A few lines on the plan that [`plan`](super::plan) gives: its resources, its bound and its nearest rivals.
pub fn explain(problem: &Problem, target: &Target, fixed: &PartialPlan) -> Result<String> {
    let (candidates, gemm) = (plans(problem, target, fixed)?, Gemm::new(problem, target)?);
    let rivals = candidates[1..].iter().take(RUNNERS_UP);
    let rivals: String = rivals.map(|rival| format!("\n  {:>8.1?} {}", rival.estimate, rival.plan)).collect();
    if let Candidate { plan: plan @ Plan { stage: Staging::None, .. }, estimate } = &candidates[0] {
        let ([blocks, _], name) = (Unstaged::new(&gemm, plan, target)?.grid(target), &target.name);
        return Ok(format!(
            "plan       {plan}\n\
             grid       {blocks} blocks on {name}, whose threads read straight from global memory\n\
             estimate   {estimate:.1?}\n\
             why        a stage would serve too few multiplies. The runners-up:{rivals}"
        ));
    }
    let design = Design::new(&gemm, target, &candidates[0].plan, false)?;
    let (Design { plan, schedule, stages, memory, warps, .. }, Target { name, hardware, .. }) =
        (&design, target);
    let costs = Costs::new(&gemm, &design, target, &Constants::of(target));
    let estimate = costs.estimate(&gemm, Division::of(plan), gemm.rows());

    // Groups share the rows out among them.
    let matrices = if gemm.grouped_axis().is_some() { 1 } else { gemm.batch_count() };
    let terms: f64 =
        [matrices, gemm.rows(), gemm.size[1], gemm.size[2]].map(|size| size as f64).iter().product();
    let peak = rate(&design, target) * f64::from(costs.sms) * costs.hertz;
    let parts = gemm.operands.iter().flat_map(|operand| &operand.parts);
    let read = parts.flat_map(|part| part.sidecars().chain([&part.data])).chain(&gemm.epilogue.inputs);
    let written = gemm.epilogue.extras.iter().map(|extra| &extra.tensor).chain([&gemm.output]);
    let bytes: f64 = read.chain(written).map(|tensor| gemm.footprint(tensor)).sum();
    let [math, bytes] = [terms / peak, bytes / costs.bandwidth / costs.hertz].map(duration);

    let repack = if design.repacks.is_empty() { "" } else { "a repack, then " };
    let [before, repair] =
        if plan.planes { ["the planes, then ", ", then the repair of marked tiles"] } else { [repack, ""] };
    let panels = if design.needs_panels(&gemm) { " if it were not cut into panels" } else { "" };
    let split = if design.split_k.is_some() { ", then the sum of its slices" } else { "" };
    let reduce = if design.reductions.is_empty() { "" } else { ", then the end of its reductions" };
    let (blocks, threads) = (schedule.clusters * plan.cluster(), warps.total * hardware.warp_size);
    let (tiles, steps) = (u64::from(schedule.items) * u64::from(plan.cluster()), schedule.k_steps);
    let helpers = schedule.shares.map_or(0, |shares| shares.helpers * plan.cluster());
    let helped =
        if helpers > 0 { format!("; {helpers} blocks help with the last wave") } else { String::new() };
    let staying = schedule.stationary.map(|it| design.gemm.operands[it.side].name());
    let staying = staying.map_or_else(String::new, |name| format!("; {name} stays in the ring"));
    let (used, most, stage) = (memory.total, hardware.shared_per_block, stages.bytes);
    let (waves, scratch, sm_count, needed, allowed) =
        (estimate.waves, design.scratch.bytes, gemm.sms, warps.needed, warps.allowed);
    let limit = if math > bytes { "operations" } else { "bytes" };
    let [total, sms, dram, fixed] =
        [estimate.total, estimate.sms, estimate.memory, estimate.fixed].map(duration);
    let is_beaten = candidates.get(1).is_some_and(|rival| rival.estimate < total);
    let reason = if is_beaten { "that this weight keeps for any number of rows" } else { "weighed" };
    Ok(format!(
        "plan       {plan}\n\
         kernels    {before}the product{repair}{split}{reduce}; {scratch} bytes of scratch memory{panels}\n\
         grid       {blocks} blocks of {threads} threads on {sm_count} SMs of {name}\n\
         work       {tiles} tiles of {steps} steps; the busiest SM takes {waves}{helped}\n\
         shared     {used} of {most} bytes, in stages of {stage}{staying}\n\
         registers  {needed} for data, of {allowed} a thread\n\
         bound      by {limit}: {math:.1?} at the peak rate, {bytes:.1?} at the nominal bandwidth\n\
         estimate   {total:.1?}: SMs {sms:.1?} beside memory {dram:.1?}, and {fixed:.1?} to start and end\n\
         why        it has the lowest estimate of the plans {reason}. The runners-up:{rivals}"
    ))
}
