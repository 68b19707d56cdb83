//! Operands that are fetched ahead: the copy engine brings their tiles through the ring, behind the last step of K.
//!
//! They arrive while the last multiplies run, and take neither registers nor shared memory of their own. A tile is
//! cut into *strips* of rows, and each stage carries the same strip of every such operand.

use warploom_core::{Result, ensure, error};
use warploom_kernel::{Barrier, Eviction, SharedLayout, Swizzle, Target, TensorMap, Type, Value, Variable};

use super::Outlet;
use crate::Plan;
use crate::design::Design;
use crate::job::{Job, Tensor};
use crate::kernel::Context;
use crate::plan::Loading;
use crate::scheduler::Work;
use crate::tile::{BoxView, Cells, Element, Format, check_mappable, oriented};

/// Whether an operand is worth fetching ahead, and can be. One that is broadcast is small, and stays in the cache.
pub(crate) fn can_come_ahead(operand: &Tensor, target: &Target) -> bool {
    !operand.strides.contains(&0) && check_mappable("", operand, target, "").is_ok()
}

/// Refuses what no size of tile or of stage allows. `parties` warps hold partial sums of each cell.
pub(super) fn check_ahead(job: &Job, plan: &Plan, target: &Target, parties: u32) -> Result<()> {
    ensure!(
        plan.loader == Loading::Tma && !plan.pingpong && !plan.alias && parties == 1,
        Unsupported,
        "operands come ahead only with loader=tma, pingpong=no and alias=no, to warps that hold full sums"
    );
    ensure!(
        job.operands.iter().any(|operand| can_come_ahead(operand, target)),
        Unsupported,
        "no operand is a whole matrix that TMA can read. Use ahead=no."
    );
    Ok(())
}

/// How the operands lie in the stages.
#[derive(Clone, Debug, Default)]
pub(crate) struct Strips {
    /// The stages that they take, and the rows in each.
    pub count: u32,
    rows: u32,
    parcels: Vec<Parcel>,
}

/// One operand's part of a stage.
#[derive(Clone, Copy, Debug)]
struct Parcel {
    operand: usize,
    format: Format,
    offset: u32,
}

impl Strips {
    /// The fewest strips that fit stages of so many bytes.
    pub(crate) fn new(job: &Job, plan: &Plan, target: &Target, outlet: &Outlet, stage: u32) -> Result<Self> {
        if !plan.ahead {
            return Ok(Self::default());
        }
        let operands =
            || job.operands.iter().enumerate().filter(|(_, operand)| can_come_ahead(operand, target));
        let [height, width] = [0, 1].map(|axis| plan.tile[axis] / job.halves(axis));
        let cut = |count: u32| {
            let (rows, mut parcels, mut end) = (height / count, Vec::new(), 0_u32);
            for (index, operand) in operands() {
                let format = strip_format(operand, [rows, width])?;
                let alignment = format.layout.alignment();
                let offset = stage.is_multiple_of(alignment).then_some(end.next_multiple_of(alignment))?;
                parcels.push(Parcel { operand: index, format, offset });
                end = offset + format.layout.bytes();
            }
            (end <= stage).then_some(Self { count, rows, parcels })
        };
        let mut counts = (1..=plan.stages).filter(|count| height.is_multiple_of(count * outlet.extent[0]));
        counts.find_map(cut).ok_or_else(|| {
            error!(
                Unsupported,
                "the operands' tiles do not fit {} stages of {stage} bytes. Use ahead=no.", plan.stages
            )
        })
    }

    /// The bytes that arrive in each stage.
    pub(crate) fn bytes(&self) -> u32 {
        self.parcels.iter().map(|parcel| parcel.format.layout.bytes()).sum()
    }
}

/// A strip as swizzled panels, each of which is one box.
fn strip_format(operand: &Tensor, extent: [u32; 2]) -> Option<Format> {
    let (dtype, axis) = (operand.dtype, operand.axis());
    let (lines, line_bytes) = (extent[1 - axis], extent[axis] * dtype.bytes());
    let swizzle = Swizzle::dividing(line_bytes);
    (swizzle != Swizzle::None && lines.is_multiple_of(8) && lines <= TensorMap::MAX_BOX).then(|| Format {
        dtype,
        axis,
        layout: SharedLayout::swizzled(lines, line_bytes, swizzle),
    })
}

/// The loading thread's side.
pub(crate) struct StripLoader<'k> {
    strips: &'k Strips,
    views: Vec<BoxView<'k>>,
    stages: Value<'k>,
}

impl<'k> StripLoader<'k> {
    pub(crate) fn new(context: &Context<'k>) -> Self {
        let Context { k, design: Design { job, strips, .. }, shared, .. } = *context;
        let view = |&Parcel { operand, format, .. }: &Parcel| {
            BoxView::new(k, &job.operands[operand], &job.batch, &format, format.layout.rows, Eviction::Normal)
        };
        Self { strips, views: strips.parcels.iter().map(view).collect(), stages: shared.tiles[0] }
    }

    /// Starts to load one strip of a tile to a stage, counting its bytes off the barrier.
    pub(crate) fn load(&self, work: &Work<'k>, strip: u32, stage: Value<'k>, barrier: Barrier<'k>) {
        for (Parcel { format: Format { dtype, axis, layout }, offset, .. }, view) in
            self.strips.parcels.iter().zip(&self.views)
        {
            for panel in 0..layout.panels {
                let [down, across] = oriented(*axis, panel * layout.width / dtype.bytes(), 0);
                let at = [work.corner[0] + (strip * self.strips.rows + down), work.corner[1] + across];
                let place = self.stages + stage + (offset + panel * layout.panel_bytes());
                view.map.load(&view.coordinates(&work.batch, at), place, barrier, None);
            }
        }
    }
}

/// The multiplying warps' side.
#[derive(Clone, Copy)]
pub(crate) struct StripReader<'k> {
    design: &'k Design,
    stages: Value<'k>,
    /// The index of the stage that holds this tile's first strip.
    pub first: Variable<'k>,
}

impl<'k> StripReader<'k> {
    pub(super) fn new(context: &Context<'k>) -> Option<Self> {
        let Context { k, design, shared, .. } = *context;
        design.plan.ahead.then(|| Self { design, stages: shared.tiles[0], first: k.variable(Type::U32, 0) })
    }

    /// An operand's elements at a warp's cells of one chunk, if it has come ahead.
    pub(super) fn read(&self, operand: usize, cells: &Cells<'k>) -> Option<Vec<Element<'k>>> {
        let Design { plan, strips, memory, .. } = self.design;
        let parcel = strips.parcels.iter().find(|parcel| parcel.operand == operand)?;
        let [top, left] = cells.corner;
        let stage = (self.first.get() + top / strips.rows) % plan.stages;
        let cells = Cells { corner: [top % strips.rows, left], ..cells.clone() };
        Some(parcel.format.read(self.stages + stage * memory.stage + parcel.offset, &cells))
    }
}
