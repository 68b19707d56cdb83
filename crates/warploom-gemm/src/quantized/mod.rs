//! Factors whose elements stand for other numbers: weights packed as codes, and factors with block scales.
//!
//! Codes are decoded in registers, in one of two places. A loader's threads can do it on the way to the stage
//! (`loading`), which suits every product. Where the copy engine fills the stage, the codes arrive as they are, and
//! the warps decode them into their fragments (`fragments`). Block scales apply to sums instead (`promotion`), and
//! may come with the stage too (`staged`).

mod activations;
mod fragments;
mod loading;
mod numbers;
mod promotion;
mod staged;

use warploom_core::OperandId::{A, B};
use warploom_core::{BlockScales, Code, DType, Problem, Result, Slot, ensure};
use warploom_kernel::Target;

pub use activations::quantize_rows;
pub(crate) use fragments::{GridLoader, GridTiles};
pub(crate) use loading::{Decoder, Decoding};
pub(crate) use staged::{ScaleLoader, ScaleTile};

use crate::Plan;
use crate::design::Design;
use crate::job::{Job, Tensor};
use crate::kernel::Context;
use crate::plan::Loading;
use crate::product::{Geometry, Product, Seat};
use crate::tile::Format;

/// The K after which sums are scaled, and those of an fp8 unit are moved to f32.
pub(crate) const BLOCK: u32 = BlockScales::DEPTH as u32;

/// A tile of codes is a multiple of this deep.
pub(crate) const RUN: u32 = Code::RUN as u32;

/// The copy engine writes boxes to multiples of this.
const BOX_ALIGNMENT: u32 = 128;

/// What a job reads beside its factors to make numbers of them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Quantized {
    pub coding: Option<Coding>,
    pub scaling: Option<Scaling>,
    /// For each step of K, the column of the caller's A, until a repack has put them in that order.
    pub order: Option<Tensor>,
}

/// How the caller's B is decoded. The factor itself is its bytes.
#[derive(Clone, Debug)]
pub(crate) struct Coding {
    pub code: Code,
    /// The steps of K that share a scale.
    pub group: u32,
    moderate: bool,
    /// For each weight, its *grids*: the scales, and then any zero points, each with a column for each group.
    grids: Vec<Vec<Tensor>>,
}

/// Block scales, by the caller's sides.
#[derive(Clone, Debug)]
pub(crate) struct Scaling {
    /// The rows of a factor that share a scale.
    spans: [u32; 2],
    /// For each factor or weight, a row for each span and a column for each block of K.
    scales: [Vec<Tensor>; 2],
    /// The rows of A that are multiplied, and so also the rows of its scales.
    gathered: Option<Tensor>,
}

impl Quantized {
    pub(crate) fn new(problem: &Problem) -> Self {
        let (&Problem { m, k, .. }, bind) = (problem, |slot| Tensor::of(problem, slot));
        let parts = |id| 0..problem[id].parts.len();
        // Nothing is read of an empty sum, and zero times any scale counts as zero.
        let coding = problem.b.format.packing().filter(|_| k > 0).map(|packing| {
            let grids =
                |part| [Slot::Scales(B, part), Slot::Zeros(B, part)].into_iter().filter_map(bind).collect();
            Coding {
                code: packing.code,
                // Every tile divides this.
                group: if packing.group >= k { 1 << 31 } else { packing.group as u32 },
                moderate: packing.moderate,
                grids: parts(B).map(grids).collect(),
            }
        });
        let [rows, _] = problem.shape(Slot::Data(A, 0));
        let scaling = (problem.is_block_scaled() && k > 0 && rows > 0).then(|| Scaling {
            spans: [A, B].map(|id| problem[id].format.scale_block().map_or(1, |[span, _]| span as u32)),
            scales: [A, B].map(|id| parts(id).filter_map(|part| bind(Slot::Scales(id, part))).collect()),
            gathered: bind(Slot::Indices(A)),
        });
        Self { coding, scaling, order: bind(Slot::Order(A)).filter(|_| m > 0 && k > 0) }
    }

    pub(crate) fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let grids = self.coding.iter_mut().flat_map(|coding| coding.grids.iter_mut().flatten());
        let scales =
            self.scaling.iter_mut().flat_map(|it| it.scales.iter_mut().flatten().chain(&mut it.gathered));
        grids.chain(scales).chain(&mut self.order)
    }
}

impl Coding {
    /// The scales and zero points of every weight.
    pub(crate) fn grids(&self) -> impl Iterator<Item = &Tensor> {
        self.grids.iter().flatten()
    }

    /// The codes in a byte.
    pub(crate) fn per_byte(&self) -> u32 {
        8 / self.code.bits()
    }
}

impl Job {
    /// How a side is decoded, if it holds codes.
    pub(crate) fn coding(&self, side: usize) -> Option<&Coding> {
        self.quantized.coding.as_ref().filter(|_| side != usize::from(self.swapped))
    }

    /// The type of the sums that leave the main loop.
    pub(crate) fn sum_type(&self) -> DType {
        if self.quantized.scaling.is_some() { DType::F32 } else { self.compute.sum_type() }
    }

    /// The plan with its tile as deep as one side's is in stored elements.
    pub(crate) fn stored(&self, plan: &Plan, side: usize) -> Plan {
        let [m, n, k] = plan.tile;
        Plan { tile: [m, n, k / self.coding(side).map_or(1, Coding::per_byte)], ..*plan }
    }

    /// Whether each stage's sums are moved to totals, when the stage is multiplied in that type.
    pub(crate) fn promotes(&self, multiplied: DType) -> bool {
        self.quantized.scaling.is_some() || is_fp8(multiplied)
    }
}

impl Design {
    /// The stages of a constant factor that are loaded before any of the other. The copy engine takes them in order, so
    /// where codes are not most of a stage, a full ring of them would delay the first multiply by up to a microsecond.
    pub(crate) fn early_stages(&self) -> u32 {
        let [codes, other] = self.formats.map(|format| format.layout.bytes());
        let delays = self.grid_tiles.is_some() && self.plan.blocks == 1 && codes <= 2 * other;
        if delays { self.plan.stages.min(2) } else { self.plan.stages }
    }

    /// The bytes that the copy engine brings to a stage.
    pub(crate) fn copied_bytes(&self) -> u32 {
        let grids = self.grid_tiles.as_ref().map_or(0, GridTiles::copied_bytes);
        let scales: u32 = self.scale_tiles.into_iter().flatten().map(ScaleTile::copied_bytes).sum();
        self.formats.iter().map(|format| format.layout.bytes()).sum::<u32>() + grids + scales
    }

    /// Whether its multiplies complete later, and the warps have work of their own between batches of them.
    pub(crate) fn runs_in_batches(&self) -> bool {
        self.geometry.is_asynchronous() && (self.grid_tiles.is_some() || self.job.promotes(self.wants.dtype))
    }
}

/// The type of a stage that is filled from codes.
pub(crate) fn stage_type(
    job: &Job,
    plan: &Plan,
    target: &Target,
    wanted: DType,
    side: usize,
) -> Result<DType> {
    ensure!(
        job.factors[side].axis() == 1 && job.factors[side].widest_whole_vector() == 16,
        Unsupported,
        "each line of codes must be contiguous and start on 16 bytes"
    );
    ensure!(plan.loader != Loading::Async, Unsupported, "async copies do not decode. Use loader=sync.");
    if plan.loader == Loading::Sync {
        return Ok(wanted);
    }
    fragments::check_factors(job, plan, target, wanted, side).map(|()| DType::U8)
}

/// Adds the registers that decoding or promoting takes, and sizes the stage's grids if it has them.
pub(crate) fn size_product(
    job: &Job,
    plan: &Plan,
    multiplied: DType,
    geometry: &mut Geometry,
) -> Result<Option<GridTiles>> {
    if job.promotes(multiplied) {
        geometry.sum_registers += promotion::registers(job, plan, geometry)?;
    }
    let coding = job.quantized.coding.as_ref();
    let tiles = coding.filter(|_| plan.loader == Loading::Tma).map(|it| GridTiles::new(it, plan, geometry));
    let in_batches = geometry.is_asynchronous() && (tiles.is_some() || job.promotes(multiplied));
    ensure!(
        !in_batches || plan.loader == Loading::Tma && !plan.pingpong,
        Unsupported,
        "this atom takes turns with scaling or decoding, which needs loader=tma and pingpong=no"
    );
    tiles.transpose()
}

/// The registers in which a loader's thread decodes codes or widens fp8, as far as ptxas needs them not to spill.
pub(crate) fn decoding_registers(job: &Job, plan: &Plan, formats: &[Format; 2]) -> u32 {
    let widens = |side: usize| is_fp8(job.factors[side].dtype) && formats[side].dtype.bytes() == 2;
    match plan.loader {
        Loading::Sync if job.quantized.coding.is_some() => 48,
        Loading::Sync if widens(0) || widens(1) => 32,
        _ => 0,
    }
}

fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::E4M3 | DType::E5M2)
}

/// The block scales that come with each stage, which only the fastest product needs.
pub(crate) fn scale_tiles(
    job: &Job,
    plan: &Plan,
    target: &Target,
    geometry: &Geometry,
) -> [Option<ScaleTile>; 2] {
    let scaling = job.quantized.scaling.as_ref().filter(|_| geometry.is_asynchronous());
    scaling.map_or([None; 2], |scaling| ScaleTile::of(job, scaling, plan, target))
}

/// The room for one stage's scales, of either kind.
pub(crate) fn scale_bytes(grids: Option<&GridTiles>, scales: [Option<ScaleTile>; 2]) -> u32 {
    grids.map_or(0, GridTiles::bytes) + scales.into_iter().flatten().map(ScaleTile::bytes).sum::<u32>()
}

/// Refuses a tile that would cut a run of codes.
pub(crate) fn check_depth(job: &Job, plan: &Plan) -> Result<()> {
    ensure!(
        job.quantized.coding.is_none() || plan.tile[2].is_multiple_of(RUN),
        Unsupported,
        "codes come in runs of {RUN}, which do not divide the tile's K of {}",
        plan.tile[2]
    );
    Ok(())
}

/// Refuses the later choices that these parts rule out.
pub(crate) fn check_main_loop(design: &Design) -> Result<()> {
    let plan = &design.plan;
    ensure!(
        !design.runs_in_batches() || !plan.defer && plan.stages > 1,
        Unsupported,
        "this atom takes turns with scaling or decoding, which needs defer=no and 2 stages or more"
    );
    Ok(())
}

/// The product with its first factor decoded or its sums promoted, if the design does either.
pub(crate) fn product<'k>(
    context: &Context<'k>,
    seat: Seat<'k>,
    plain: Box<dyn Product<'k> + 'k>,
) -> Box<dyn Product<'k> + 'k> {
    let design = context.design;
    match (&design.grid_tiles, &design.job.quantized.coding) {
        (Some(tiles), Some(coding)) => Box::new(fragments::Decoded::new(context, coding, tiles, seat, plain)),
        _ if design.job.promotes(design.wants.dtype) => {
            Box::new(promotion::Promoted::new(context, seat, plain))
        }
        _ => plain,
    }
}
