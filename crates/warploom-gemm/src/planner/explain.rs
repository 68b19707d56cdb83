//! Why the planner chose what it did.

use std::fmt;
use std::time::Duration;

use warploom_core::{Problem, Result};
use warploom_kernel::Target;

use super::costs::rate;
use super::model::Estimate;
use super::search::Search;
use super::{Candidate, plans};
use crate::compose::Design;
use crate::plan::PartialPlan;
use crate::problem::{Gemm, Operand};

const RUNNERS_UP: usize = 5;

/// The chosen plan with its resources, its bound and its nearest rivals. It prints as a few lines.
#[derive(Clone, Debug)]
pub struct Explanation {
    design: Design,
    target: Target,
    estimate: Estimate,
    /// Seconds for the operations at the product's peak rate, and for the bytes at the nominal bandwidth.
    bounds: [f64; 2],
    runners_up: Vec<Candidate>,
}

/// Explains the plan that [`plan`](super::plan) gives.
pub fn explain(problem: &Problem, target: &Target, fixed: &PartialPlan) -> Result<Explanation> {
    let (candidates, gemm, hardware) =
        (plans(problem, target, fixed)?, Gemm::new(problem, target)?, &target.hardware);
    let design = Design::new(&gemm, target, &candidates[0].plan, false)?;
    let terms = gemm.batch_count() as f64 * gemm.size.iter().map(|&size| size as f64).product::<f64>();
    let peak = rate(&design, target) * f64::from(hardware.sm_count) * f64::from(hardware.megahertz) * 1e6;
    let tensors = gemm.operands.iter().map(Operand::data).chain(&gemm.epilogue.inputs).chain([&gemm.output]);
    let bytes: f64 = tensors.map(|tensor| gemm.footprint(tensor)).sum();
    Ok(Explanation {
        estimate: Search::new(&gemm, target, fixed).estimate(&design.plan)?,
        bounds: [terms / peak, bytes / (f64::from(hardware.bandwidth) * 1e9)],
        runners_up: candidates.into_iter().skip(1).take(RUNNERS_UP).collect(),
        target: target.clone(),
        design,
    })
}

fn time(seconds: f64) -> String {
    format!("{:.1?}", Duration::from_secs_f64(seconds.min(1e9)))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { design, target, estimate, bounds: [operations, bytes], .. } = self;
        let (Design { plan, schedule, warps, .. }, hardware) = (design, &target.hardware);
        let (before, repair) = match plan.planes {
            true => ("the planes, then ", ", then the repair of marked tiles"),
            false => (if design.repacks.is_empty() { "" } else { "a repack, then " }, ""),
        };
        let panels = if design.scratch.bytes > design.gemm.scratch_limit {
            " if it were not cut into panels"
        } else {
            ""
        };

        let after = if design.split_k.is_some() { ", then the sum of its slices" } else { "" };
        writeln!(f, "plan       {plan}")?;
        writeln!(
            f,
            "kernels    {before}the product{repair}{after}; {} bytes of scratch memory{panels}",
            design.scratch.bytes
        )?;
        let (blocks, threads) = (schedule.clusters * plan.cluster(), warps.total * hardware.warp_size);
        writeln!(
            f,
            "grid       {blocks} blocks of {threads} threads on {} SMs of {}",
            design.gemm.sms, target.name
        )?;
        writeln!(
            f,
            "work       {} tiles of {} steps; the busiest SM takes {}",
            u64::from(schedule.items) * u64::from(plan.cluster()),
            schedule.k_steps,
            estimate.waves
        )?;
        writeln!(
            f,
            "shared     {} of {} bytes, in stages of {}",
            design.memory.total, hardware.shared_per_block, design.stages.bytes
        )?;
        writeln!(f, "registers  {} for data, of {} a thread", warps.needed, warps.allowed)?;
        let limit = if operations > bytes { "operations" } else { "bytes" };
        writeln!(
            f,
            "bound      by {limit}: {} at the peak rate, {} at the nominal bandwidth",
            time(*operations),
            time(*bytes)
        )?;
        let parts = [estimate.sms, estimate.memory, estimate.fixed].map(time);
        writeln!(
            f,
            "estimate   {}: SMs {} beside memory {}, and {} to start and end",
            time(estimate.total),
            parts[0],
            parts[1],
            parts[2]
        )?;
        let reason = match self.runners_up.first() {
            Some(rival) if rival.estimate < Duration::from_secs_f64(estimate.total.min(1e9)) => {
                "that this weight keeps for any number of rows"
            }
            _ => "weighed",
        };
        write!(f, "why        it has the lowest estimate of the plans {reason}. The runners-up:")?;
        self.runners_up.iter().try_for_each(|rival| write!(f, "\n  {:>8.1?} {}", rival.estimate, rival.plan))
    }
}
