//! Loaders: from a factor in global memory to its tile in a stage.

mod tensor;
mod threads;

use warploom_core::{DType, Result, ensure};
use warploom_kernel::{Atom, Capability, SharedLayout, Swizzle, Target};

pub(crate) use tensor::{TensorLoader, box_lines, most_sharers, passes_once};
pub(crate) use threads::{Stream, ThreadLoader, task_layout};

use crate::job::Job;
use crate::plan::{Loading, Staging};
use crate::tile::{Format, check_mappable, gcd};
use crate::{Plan, quantized};

/// What a product asks of its stages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wants {
    /// The type that it multiplies, and whether it can widen others to that as it reads them.
    pub dtype: DType,
    pub widens: bool,
    /// The axis along which it reads fastest, and whether it can read along the other.
    pub axis: usize,
    pub turns: bool,
}

/// Whether elements of one type are those of another, bit for bit.
pub(crate) fn same_bits(a: DType, b: DType) -> bool {
    a == b || matches!((a, b), (DType::F32, DType::TF32) | (DType::TF32, DType::F32))
}

/// The type and axis of one side's stage, if the plan's loader can fill it. None of this depends on the tile.
pub(crate) fn stage_kind(
    job: &Job,
    plan: &Plan,
    target: &Target,
    wants: Wants,
    side: usize,
) -> Result<(DType, usize)> {
    let (factor, name) = (&job.factors[side], job.name(side));
    let axis = if plan.transpose { wants.axis } else { factor.axis() };
    if job.coding(side).is_some() {
        return Ok((quantized::stage_type(job, plan, target, wants.dtype, side)?, axis));
    }
    let dtype = if plan.loader == Loading::Sync { wants.dtype } else { factor.dtype };
    ensure!(
        wants.widens || same_bits(dtype, wants.dtype),
        Unsupported,
        "{name} is {dtype} and is multiplied as {}; only loader=sync or a repack converts it",
        wants.dtype
    );
    ensure!(
        wants.turns || axis == wants.axis,
        Unsupported,
        "this atom reads {} only along K, and {name} is not contiguous along K. Use transpose=yes or a repack.",
        wants.dtype
    );
    match plan.loader {
        Loading::Sync => {}
        Loading::Async => {
            ensure!(
                target.has(Capability::AsyncCopies),
                Unsupported,
                "{} has no async copies. Use loader=sync.",
                target.name
            );
            let widest = widest_vector(job, plan, side, axis) * dtype.bytes();
            ensure!(
                widest >= 4,
                Unsupported,
                "an async copy moves 4 bytes or more, but {name} allows {widest}. Use loader=sync."
            );
        }
        Loading::Tma => {
            check_mappable(name, factor, target, "Use another loader, or a repack.")?;
            let plain = !plan.transpose && plan.loaders.0 == [0; 2] && plan.vector.0 == [1; 2];
            ensure!(
                plain,
                Unsupported,
                "loader=tma takes no transpose, loaders or vector. Use another loader."
            );
        }
    }
    Ok((dtype, axis))
}

/// The most elements of a factor that a thread can load at once for a stage along `axis`.
pub(crate) fn widest_vector(job: &Job, plan: &Plan, side: usize, axis: usize) -> u32 {
    let factor = &job.factors[side];
    if plan.loader == Loading::Async && axis != factor.axis() { 1 } else { factor.widest_whole_vector() }
}

/// How one side's tile lies in a stage.
pub(crate) fn stage_format(
    plan: &Plan,
    atom: Option<&Atom>,
    side: usize,
    (dtype, axis): (DType, usize),
) -> Result<Format> {
    let extent = [plan.tile[side], plan.tile[2]];
    let (lines, line_bytes) = (extent[1 - axis], extent[axis] * dtype.bytes());
    let by_descriptor = atom.filter(|atom| atom.completes_later());
    ensure!(
        by_descriptor.is_none() || plan.stage == Staging::Swizzled,
        Unsupported,
        "this atom reads only swizzled stages. Use stage=swizzled."
    );
    let layout = match plan.stage {
        Staging::Plain => SharedLayout::padded(lines, line_bytes, 0),
        Staging::Padded => {
            ensure!(plan.loader != Loading::Tma, Unsupported, "TMA cannot pad a stage. Use stage=swizzled.");
            SharedLayout::padded(lines, line_bytes, padding(atom, dtype, axis, line_bytes))
        }
        Staging::Swizzled => {
            ensure!(
                atom.is_none_or(|atom| !atom.is_opaque()),
                Unsupported,
                "opaque fragments are read by pointer and pitch, which cannot swizzle. Use stage=padded."
            );
            // A descriptor starts on a panel.
            let span = by_descriptor
                .filter(|_| axis == 0)
                .map_or(line_bytes, |atom| atom.shape[side] * dtype.bytes());
            let swizzle = Swizzle::dividing(gcd(span, line_bytes));
            ensure!(
                swizzle != Swizzle::None && lines.is_multiple_of(8),
                Unsupported,
                "a swizzle repeats every 8 lines of 32 bytes or more, but this stage has {lines} lines read {span} \
                 bytes at a time. Use another tile, or stage=padded."
            );
            SharedLayout::swizzled(lines, line_bytes, swizzle)
        }
    };
    Ok(Format { dtype, axis, layout })
}

/// The bytes after each line that put the lines which a warp reads together in different banks.
fn padding(atom: Option<&Atom>, dtype: DType, axis: usize, line_bytes: u32) -> u32 {
    // An atom's lanes take 32 bytes of a line where its elements are wide, and otherwise 16.
    let wide = atom.is_some() && dtype.bytes() >= if axis == 0 { 4 } else { 8 };
    let piece = if wide { 32 } else { 16 };
    if line_bytes % (2 * piece) == piece { 0 } else { piece }
}
