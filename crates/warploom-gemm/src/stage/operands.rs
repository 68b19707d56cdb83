//! How an operand's tile lies in a stage, so that reading it causes no bank conflicts.

use warploom_core::{DType, Result, error};
use warploom_kernel::{Atom, SharedLayout, Swizzle};

use crate::math::gcd;
use crate::plan::{Loading, Plan, Schedule, Staging};
use crate::problem::Gemm;
use crate::tile::SharedTile;

/// Both operands' tiles, for `atom` to read. `staged` has each one's type and contiguous axis in the stage.
pub(crate) fn operand_tiles(
    gemm: &Gemm,
    plan: &Plan,
    atom: Option<&Atom>,
    staged: [(DType, usize); 2],
) -> Result<[SharedTile; 2]> {
    let (k_tile, run) = (plan.tile[2], gemm.code_run());
    require!(
        k_tile.is_multiple_of(run),
        "codes come in runs of {run}, which do not divide the tile's K of {k_tile}"
    );
    let tile = |side: usize| {
        let fills = fills(gemm, plan, side)?;
        let is_dequantized = plan.loader != Loading::Tma && gemm.operands[side].codes().is_some();
        let [rows, stored] = gemm.stored_extent(plan.tile, side);
        operand_tile(
            plan,
            atom,
            side,
            [rows, if is_dequantized { k_tile } else { stored / fills }],
            staged[side],
        )
    };
    Ok([tile(0)?, tile(1)?])
}

/// How often a step of `plan` fills the stage with the operand on `side`, or why it cannot.
fn fills(gemm: &Gemm, plan: &Plan, side: usize) -> Result<u32> {
    let (fills, k_tile, k_inner) = (plan.fills.0[side], plan.tile[2], plan.kstep);
    if fills == 1 {
        return Ok(1);
    }
    require!(
        plan.schedule == Schedule::Rotated && plan.warps[2] == 1 && gemm.operands[side].codes().is_none(),
        "several fills need schedule=rotated, one warp along K, and an operand that is not quantised. Use fills=1."
    );
    require!(
        k_tile.is_multiple_of(fills * k_inner),
        "a K of {k_tile} does not divide into {fills} fills of whole inner steps of {k_inner}"
    );
    Ok(fills)
}

fn operand_tile(
    plan: &Plan,
    atom: Option<&Atom>,
    side: usize,
    extent: [u32; 2],
    (dtype, axis): (DType, usize),
) -> Result<SharedTile> {
    let (rows, row_bytes) = (extent[1 - axis], extent[axis] * dtype.bytes());
    let by_descriptor = atom.filter(|atom| atom.is_asynchronous);
    require!(
        by_descriptor.is_none() || plan.stage == Staging::Swizzled,
        "this atom reads only swizzled stages. Use stage=swizzled."
    );
    let layout = match plan.stage {
        Staging::None => {
            Err(error!(Unsupported, "stage=none is for one plain product alone. Use another stage."))?
        }
        Staging::Plain => SharedLayout::padded(rows, row_bytes, 0),
        Staging::Padded => {
            require!(plan.loader != Loading::Tma, "TMA cannot pad a stage. Use stage=swizzled.");
            SharedLayout::padded(rows, row_bytes, padding(atom, dtype, axis, row_bytes))
        }
        Staging::Swizzled => {
            require!(
                atom.is_none_or(|atom| !atom.is_opaque()),
                "opaque fragments are read by pointer and pitch, which cannot swizzle. Use stage=padded."
            );
            // A descriptor starts on a panel.
            let span =
                by_descriptor.filter(|_| axis == 0).map_or(row_bytes, |it| it.shape[side] * dtype.bytes());
            let swizzle = Swizzle::dividing(gcd(span, row_bytes));
            require!(
                swizzle != Swizzle::None && rows.is_multiple_of(8),
                "a swizzle repeats every 8 rows of 32 bytes or more, but this stage has {rows} rows read {span} \
                 bytes at a time. Use another tile, or stage=padded."
            );
            SharedLayout::swizzled(rows, row_bytes, swizzle)
        }
    };
    Ok(SharedTile { dtype, axis, layout })
}

/// The bytes after each stored row of `row_bytes` that put the rows which a warp reads together in different banks.
fn padding(atom: Option<&Atom>, dtype: DType, axis: usize, row_bytes: u32) -> u32 {
    // An atom's lanes take 32 bytes of a row where its elements are wide, and otherwise 16.
    let is_wide = atom.is_some() && dtype.bytes() >= if axis == 0 { 4 } else { 8 };
    let access = if is_wide { 32 } else { 16 };
    if row_bytes % (2 * access) == access { 0 } else { access }
}
