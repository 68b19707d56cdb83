//! What one operand's tile costs on its way to a stage, which depends most on how its rows lie in cache lines.

use warploom_kernel::Target;

use super::constants::Constants;
use crate::compose::Design;
use crate::load::{is_streamed, most_sharers};
use crate::math::gcd;
use crate::plan::Loading;
use crate::problem::Gemm;

#[derive(Clone, Copy, Debug)]
pub(super) struct LoadCost {
    /// The tile's rows of up to 128 contiguous bytes, its bytes, and whether those rows run along K.
    pub rows: f64,
    pub bytes: f64,
    pub along_k: bool,
    /// How many of those rows lie side by side along M or N.
    pub abreast: f64,
    /// The elements in such a row, and the bytes that it counts as in L2.
    pub length: u64,
    pub width: f64,
    /// TMA's time for a row, and the whole tile's time on the path from L2 to the TPC.
    pub issue: f64,
    pub arrival: f64,
    /// The factor on L2's time for a row, and the share of rows for which each SM of a GPC asks L2 itself.
    pub l2: f64,
    pub unshared: f64,
    /// For each index along M or N, the bytes that count as read from DRAM, and those that a repack moves.
    pub read: f64,
    pub repacked: f64,
    /// Whether it is loaded evict-first, if only one cluster reads each tile.
    pub may_evict_first: bool,
    /// The most blocks to which the same kernel can multicast it.
    pub most_sharers: u32,
}

impl LoadCost {
    /// The cost of the kernel's operand `side` in `design`, which was made from `gemm`.
    pub(super) fn new(gemm: &Gemm, design: &Design, target: &Target, c: &Constants, side: usize) -> Self {
        let (plan, operand, own) =
            (&design.plan, design.gemm.operands[side].data(), side ^ usize::from(design.plan.swap));
        let (extent, layout) = (design.gemm.stored_extent(plan.tile, side), design.stages.tiles[side].layout);
        let run = extent[operand.axis()] * operand.dtype.bytes();
        let width = match plan.loader {
            Loading::Tma => layout.width,
            _ if operand.is_contiguous() => gcd(run, 128),
            _ => operand.dtype.bytes(),
        };
        let [issue, arrival, l2, unshared, read] = match operand.row_alignment() {
            alignment if alignment >= width => [1.0, 1.0, 1.0, 0.0, 1.0],
            32.. => [1.0, c.tpc_straddling, c.l2_straddling, c.l2_unshared, c.dram_straddling],
            _ => [c.tma_row_misaligned, c.tpc_misaligned, c.l2_misaligned, 1.0, c.dram_straddling],
        };
        let bytes = f64::from(extent[0] * extent[1] * operand.dtype.bytes());
        let stored =
            gemm.footprint(gemm.operands[own].data()) / gemm.operands[own].data().size[0].max(1) as f64;
        let widened = f64::from(operand.dtype.bytes()) / f64::from(gemm.operands[own].data().dtype.bytes());
        Self {
            rows: bytes / f64::from(width),
            bytes,
            along_k: operand.axis() == 1,
            abreast: f64::from(if operand.axis() == 1 { extent[0] } else { run / width }),
            length: (width / operand.dtype.bytes()).max(1).into(),
            width: f64::from(width).max(c.l2_short_row),
            issue: issue * (c.tma_row + c.tma_row_bytes * f64::from(width) / 128.0)
                + c.tma_box / f64::from(layout.rows.max(1)),
            arrival: arrival * bytes / c.tpc_rate,
            l2,
            unshared,
            read: read * stored * (1.0 + c.dram_run_bytes / f64::from(run.max(64))),
            repacked: if plan.repack[side] { stored * (1.0 + widened) } else { 0.0 },
            may_evict_first: plan.loader == Loading::Tma && is_streamed(&design.gemm, side, target),
            most_sharers: if design.schedule.cluster.is_dynamic {
                most_sharers(&design.stages, side)
            } else {
                1
            },
        }
    }
}
