//! The cycles that dequantising a weight takes in one step along K.

use warploom_core::quantized::Values;
use warploom_core::{Code, DType};

use super::constants::Constants;
use super::costs::when;
use crate::compose::Design;

/// How many times as long as int4 it takes to dequantise `code` to `dtype`. Formats that were not timed count as the one
/// that takes about as many instructions.
fn format_factor(code: Code, dtype: DType, c: &Constants) -> f64 {
    match (code.record().values, code.bits()) {
        // One instruction widens two.
        (Values::Floats(_), 8) if dtype == DType::F16 => c.int8_decoding,
        (Values::Floats(_), 8) => c.fp8_decoding,
        (Values::Integers(_), 4) if code.is_rounded() => 1.0,
        (Values::Integers(_), 2 | 4 | 8) => c.int8_decoding,
        _ if code == Code::E2M1 => c.mxfp4_decoding,
        _ => c.slow_decoding,
    }
}

/// The cycles that dequantising adds to those of the MMAs of one stage of `design`.
pub(super) fn added(Design { plan, gemm, mma, k_loop, .. }: &Design, c: &Constants) -> f64 {
    let Some((side, codes)) = (0..2).find_map(|side| Some((side, gemm.operands[side].codes()?))) else {
        return 0.0;
    };
    let ([m, n, k], groups) =
        (plan.tile.map(f64::from), f64::from(plan.consumer_warps() / mma.tile.warpgroup));
    let format = if mma.promotes { 1.0 } else { format_factor(codes.code, mma.dtype, c) };
    if !mma.dequantizes {
        return [m, n][side] * k / c.loader_decoding_rate * format;
    } else if k_loop.overlaps.lags {
        return m * k / 8192.0 * format * c.lagging_decoding;
    }
    // Longer MMAs, and those of other warpgroups, hide the decoding and the pauses, unless promoting takes that time.
    let hiding = if mma.promotes { n } else { c.hiding_columns };
    let (inner_steps, exposed) = (m * k / f64::from(64 * plan.kstep), (hiding / n).min(1.0));
    let pauses = inner_steps * c.decoding_pause / groups.powi(2) + c.decoded_stage_pause / groups;
    let decoding = format * if mma.is_asynchronous() { c.fragment_decoding } else { c.mma_decoding };
    m * k / 8192.0 * (4.0 * (c.decoded_columns - n).max(0.0) + decoding * exposed)
        + pauses * exposed * (1.0 + c.format_pause * (format - 1.0))
}

/// One warp's time for its own instructions in a stage of `design`, if its MMAs run on beside all of them, or else 0.
///
/// Beside `wgmma` a scheduler issues only about one instruction in two cycles, for all of its warps together. So a tile with
/// few columns waits for that, and not for the tensor cores.
pub(super) fn of_a_warp(Design { plan, gemm, mma, k_loop, .. }: &Design, c: &Constants) -> f64 {
    let weight = &gemm.operands[0];
    let Some(codes) = weight.codes().filter(|_| k_loop.overlaps.lags) else { return 0.0 };
    let has_zeros = weight.parts[0].zeros.is_some() && codes.code.is_rounded();
    let converts = codes.code != Code::E4M3 && (mma.dtype == DType::F16 || has_zeros);
    let format = c.lagging_format * (format_factor(codes.code, mma.dtype, c) - 1.0)
        + when(converts, c.lagging_conversion);
    let weights = f64::from(plan.tile[0] * plan.tile[2] / plan.consumer_warps());
    let others = f64::from(plan.consumer_warps() / mma.tile.warpgroup - 1);
    let stage = c.lagging_stage + when(!codes.code.is_rounded(), c.lagging_factors);
    let cramped = 1.0 + when(!k_loop.overlaps.reads_ahead, c.lagging_cramped);
    stage + cramped * weights / 2048.0 * (c.lagging_warp + format) * (1.0 + c.lagging_crowd * others)
}
