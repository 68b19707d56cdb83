//! What one operand's tile costs on its way to a stage, which depends most on how its rows lie in cache lines.

use warploom_kernel::Target;

use super::constants::Constants;
use super::costs::when;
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

    /// The elements in such a row, and the bytes that it counts as in L2.
    pub length: u64,
    pub width: f64,
    /// TMA's time to request a row, and the SM's time to receive one, whichever block requested it.
    pub issue: f64,
    pub receive: f64,
    /// The factor on L2's time for a row, and the share of rows for which each SM of a GPC asks L2 itself.
    pub l2: f64,
    pub unshared: f64,
    /// For each index along M or N, the bytes that count as read from DRAM, and those that a repack moves.
    pub read: f64,
    pub repacked: f64,
    /// Whether a repack transposes it.
    pub is_transposed: bool,
    /// Whether it is loaded evict-first, if only one cluster reads each tile.
    pub may_evict_first: bool,
    /// Whether all matrices of a batch ask L2 for the same one, and not each SM's L1.
    pub is_shared: bool,
    /// The most blocks to which the same kernel can multicast it.
    pub most_sharers: u32,
}

impl LoadCost {
    /// The cost of the kernel's operand `side` in `design`, which was made from `gemm`.
    pub(super) fn new(gemm: &Gemm, design: &Design, target: &Target, c: &Constants, side: usize) -> Self {
        let (plan, operand) = (&design.plan, design.gemm.operands[side].data());
        let source = gemm.operands[side ^ usize::from(plan.swap)].data();
        let (extent, layout) = (design.gemm.stored_extent(plan.tile, side), design.stages.tiles[side].layout);
        let (run, is_dynamic) =
            (extent[operand.axis()] * operand.dtype.bytes(), design.schedule.cluster.is_dynamic);
        let width = match plan.loader {
            Loading::Tma => layout.width,
            _ if operand.is_contiguous() => gcd(run, 128),
            _ => operand.dtype.bytes(),
        };
        let [issue, receive, l2, unshared] = match operand.row_alignment() {
            alignment if alignment >= width => [1.0, 1.0, 1.0, when(width < 128, c.l2_short_unshared)],
            32.. => [1.0, c.receive_straddling, c.l2_straddling, c.l2_unshared],
            _ => [c.tma_row_misaligned, c.receive_misaligned, c.l2_misaligned, 1.0],
        };
        let has_codes = design.gemm.operands[side].codes().is_some();
        let slowness = if plan.loader == Loading::Tma { 1.0 } else { c.dram_thread_loads };
        let bytes = f64::from(extent[0] * extent[1] * operand.dtype.bytes());
        let terms = gemm.operands[side ^ usize::from(plan.swap)].terms.iter().map(|term| &term.parts[0]);
        let stored =
            terms.chain([source]).map(|it| gemm.footprint(it)).sum::<f64>() / source.size[0].max(1) as f64;
        let sidecars = design.gemm.operands[side].parts[0].sidecars().filter(|_| has_codes);
        let beside = sidecars.map(|it| design.gemm.footprint(it)).sum::<f64>() / source.size[0].max(1) as f64;
        let is_expert = has_codes && gemm.grouped_axis().is_some();
        let is_cut_up = design.mma.widens() && operand.axis() == 0 && operand.row_alignment() < 32;
        let run_bytes = c.dram_run_bytes
            + when(is_cut_up, c.widened_run_bytes)
            + when(is_expert, c.dram_expert_run_bytes);
        // A copy's rows end on whole sectors, which counts if they are a cache line or less.
        let row = source.size[operand.axis()].max(1) * u64::from(operand.dtype.bytes());
        let padding = if row < 128 { row.next_multiple_of(32) as f64 / row as f64 } else { 1.0 };
        let widened = padding * f64::from(operand.dtype.bytes()) / f64::from(source.dtype.bytes());

        Self {
            rows: bytes / f64::from(width),
            bytes,
            along_k: operand.axis() == 1,

            length: (width / operand.dtype.bytes()).max(1).into(),
            width: f64::from(width).max(c.l2_short_row),
            issue: issue * (c.tma_row + c.tma_row_bytes * f64::from(width) / 128.0),
            receive: receive * (c.receive_row + c.receive_row_bytes * f64::from(width) / 128.0),
            l2,
            unshared,
            read: slowness * (stored * (1.0 + run_bytes / f64::from(run.max(64))) + beside),
            repacked: when(plan.repack[side], stored * (1.0 + widened)),
            is_transposed: operand.axis() != source.axis(),
            may_evict_first: plan.loader == Loading::Tma && is_streamed(&design.gemm, side, target),
            is_shared: plan.loader != Loading::Sync && gemm.is_shared_by_batch(source),
            most_sharers: if is_dynamic { most_sharers(&design.stages, side) } else { 1 },
        }
    }
}
