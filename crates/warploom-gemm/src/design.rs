//! A plan resolved against a problem and a target: every part sized, or the plan refused with the reason.

use warploom_core::{Error, Result, ensure};
use warploom_kernel::{Capability, Layout, Target};

use crate::cluster::check_multicast;
use crate::epilogue::{Outlet, Strips};
use crate::gating::Gating;
use crate::job::Job;
use crate::loader::{Wants, box_lines, stage_format, stage_kind, task_layout};
use crate::mainloop::{check_lead, check_ring};
use crate::plan::{AtomKind, Loading, Reduce};
use crate::product::{self, Geometry};
use crate::quantized::{self, GridTiles, ScaleTile};
use crate::reduction::Totals;
use crate::repack::Repack;
use crate::resources::{Memory, Warps};
use crate::scheduler::Grid;
use crate::slices::Slices;
use crate::tile::Format;
use crate::{Plan, groups};

/// The parts in the order in which they are sized. No choice for one can cure an earlier one's refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Factors,
    Product,
    Loaders,
    Scheduler,
    Epilogue,
    Resources,
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub part: Part,
    pub error: Error,
}

impl Part {
    fn check<T>(self, result: Result<T>) -> Result<T, Refusal> {
        result.map_err(|error| Refusal { part: self, error })
    }
}

/// Everything about a program but its code.
#[derive(Clone, Debug)]
pub(crate) struct Design {
    pub plan: Plan,
    /// The kernels before and after the main one, and the scratch memory that joins them.
    pub repacks: Vec<Repack>,
    pub slices: Option<Slices>,
    pub totals: Vec<Totals>,
    pub scratch_bytes: u64,
    /// What the main kernel computes.
    pub job: Job,
    pub wants: Wants,
    pub formats: [Format; 2],
    pub geometry: Geometry,
    pub gating: Option<Gating>,
    /// The scales in a stage, if it holds codes.
    pub grid_tiles: Option<GridTiles>,
    /// Each side's block scales, if a stage holds them.
    pub scale_tiles: [Option<ScaleTile>; 2],
    /// For each side, who loads what if threads load it, and the lines in a box if the copy engine does.
    pub tasks: [Layout; 2],
    pub box_lines: [u32; 2],
    pub grid: Grid,
    pub outlet: Outlet,
    pub strips: Strips,
    pub memory: Memory,
    pub warps: Warps,
}

impl Design {
    /// `custom` is whether the caller gives the accumulate step.
    pub(crate) fn new(job: &Job, target: &Target, plan: &Plan, custom: bool) -> Result<Self, Refusal> {
        let (mut job, mut scratch_bytes) = (job.clone(), 0);
        if plan.swap {
            job.swap();
        }
        Part::Factors.check(check_custom(plan, custom))?;
        let wants = Part::Factors.check(product::wants(plan, target, job.compute, custom))?;
        let repacks = Part::Factors.check(Repack::all(&mut job, plan.repack, wants, &mut scratch_bytes))?;
        let kinds = Part::Factors.check(both(|side| stage_kind(&job, plan, target, wants, side)))?;

        let atom = Part::Product.check(product::atom_of(plan, target, job.compute))?;
        Part::Product.check(quantized::check_depth(&job, plan))?;
        let staged = |side| if plan.loader == Loading::Tma { job.stored(plan, side) } else { *plan };
        let formats =
            Part::Product.check(both(|side| stage_format(&staged(side), atom, side, kinds[side])))?;
        let mut geometry = Part::Product.check(Geometry::new(plan, target, atom, wants, &formats))?;
        let gating = Part::Product.check(Gating::new(&job, &geometry))?;
        let grid_tiles =
            Part::Product.check(quantized::size_product(&job, plan, wants.dtype, &mut geometry))?;
        let scale_tiles = quantized::scale_tiles(&job, plan, target, &geometry);
        let gated = |side: usize| gating.filter(|gating| gating.side == side);

        let crew: u32 = plan.warps.iter().product();
        let (mut tasks, mut lines) = (<[Layout; 2]>::default(), [0; 2]);
        Part::Loaders.check(check_loading_warps(plan, target))?;
        if plan.loader == Loading::Tma {
            lines = Part::Loaders
                .check(both(|side| box_lines(plan.multicast[1 - side], &formats[side], gated(side))))?;
        } else {
            let threads =
                plan.loaders.0.map(|warps| if warps == 0 { crew } else { warps } * target.hardware.warp_size);
            tasks = Part::Loaders.check(both(|side| {
                task_layout(&job, &job.stored(plan, side), &formats[side], side, threads[side], gated(side))
            }))?;
        }

        Part::Scheduler.check(check_scheduling(plan, target, &job))?;
        Part::Scheduler.check(groups::check_scheduling(&job, plan))?;
        let in_scratch = plan.split > plan.cluster_split();
        let slices = in_scratch.then(|| Slices::new(&mut job, plan.split, &mut scratch_bytes));
        let mut slices = Part::Scheduler.check(slices.transpose())?;
        let grid = Part::Scheduler.check(Grid::new(&job, plan, target))?;

        let outlet = Part::Epilogue.check(Outlet::new(&job, plan, target, &geometry))?;
        let totals = Part::Epilogue.check(match &mut slices {
            Some(slices) => slices.totals(&mut scratch_bytes),
            None => Totals::of(&mut job, outlet.patch(target), &mut scratch_bytes),
        })?;

        Part::Resources.check(check_ring(plan))?;
        let scale_bytes = quantized::scale_bytes(grid_tiles.as_ref(), scale_tiles);
        let memory = Part::Resources.check(Memory::new(plan, target, &formats, scale_bytes, &outlet))?;
        let strips = Part::Resources.check(Strips::new(&job, plan, target, &outlet, memory.stage))?;
        let loading = tasks
            .iter()
            .zip(&job.factors)
            .map(|(tasks, factor)| tasks.slot_count() * factor.dtype.bytes() / 4);
        let fetched = if plan.loader == Loading::Sync && !plan.has_roles() { loading.sum() } else { 0 };
        let fetched = fetched + quantized::decoding_registers(&job, plan, &formats);
        let warps =
            Part::Resources.check(Warps::new(plan, target, &geometry, fetched + outlet.held_registers))?;
        let (plan, box_lines) = (*plan, lines);
        let design = Self {
            plan,
            repacks,
            slices,
            totals,
            scratch_bytes,
            job,
            wants,
            formats,
            geometry,
            gating,
            grid_tiles,
            scale_tiles,
            tasks,
            box_lines,
            grid,
            outlet,
            strips,
            memory,
            warps,
        };
        Part::Resources.check(check_lead(&design))?;
        Part::Resources.check(quantized::check_main_loop(&design)).map(|()| design)
    }
}

fn both<T>(side: impl Fn(usize) -> Result<T>) -> Result<[T; 2]> {
    Ok([side(0)?, side(1)?])
}

fn check_custom(plan: &Plan, custom: bool) -> Result<()> {
    let plain = plan.atom == AtomKind::Fma && plan.loader == Loading::Sync && plan.repack == [false; 2];
    ensure!(
        !custom || plain && plan.split == 1 && plan.warps[2] == 1 && !plan.swap,
        Unsupported,
        "an accumulate step of one's own takes atom=fma and loader=sync, with no repack, swap, split or warps along K"
    );
    Ok(())
}

fn check_loading_warps(plan: &Plan, target: &Target) -> Result<()> {
    let [a, b] = plan.loaders.0;
    ensure!(
        (a == 0) == (b == 0),
        Unsupported,
        "loaders={a}+{b}: either both factors have warps of their own, or neither"
    );
    ensure!(
        a == 0 || target.has(Capability::NamedBarriers),
        Unsupported,
        "loading warps need barriers among some warps, which {} lacks. Use loaders=0.",
        target.name
    );
    check_multicast(plan, target)
}

fn check_scheduling(plan: &Plan, target: &Target, job: &Job) -> Result<()> {
    let (most, name) = (target.hardware.max_cluster, &target.name);
    ensure!(
        plan.split > 1 || plan.reduce == Reduce::Global,
        Unsupported,
        "reduce=cluster needs a split of 2 or more"
    );
    ensure!(
        plan.cluster() <= most,
        Unsupported,
        "this split and multicast make a cluster of {} blocks; {name} takes {most}. Use reduce=global or fewer blocks.",
        plan.cluster()
    );
    ensure!(
        plan.cluster_split() == 1 || !plan.persistent && plan.multicast == [1; 2],
        Unsupported,
        "a cluster that splits K takes one tile and shares no loads. Use persistent=no and multicast=1x1."
    );
    ensure!(
        !plan.pingpong || plan.loader == Loading::Tma && plan.persistent && plan.warps[2] == 1,
        Unsupported,
        "crews that take turns need loader=tma, persistent=yes and one warp along K"
    );
    ensure!(
        !job.batch_invariant || plan.split == 1 && plan.warps[2] == 1 && !plan.swap,
        Unsupported,
        "a batch-invariant product sums along K in one fixed order. Use split=1, swap=no and one warp along K."
    );
    Ok(())
}
