//! Epilogue inputs that are prefetched (`ahead=yes`): TMA brings their tiles through the ring, behind the last step of
//! K.
//!
//! They arrive while the last multiplies run, and take neither registers nor shared memory of their own. A tile is
//! cut into *strips* of rows, and each stage carries the same strip of every such input.

use warploom_core::{Result, error};
use warploom_kernel::{SharedLayout, Swizzle, Target, TensorMap};

use crate::plan::Plan;
use crate::problem::{Gemm, Tensor};
use crate::tile::{SharedTile, is_mappable};

/// Whether `input` is worth fetching ahead, and can be. One that is broadcast is small, and stays in L2.
pub(crate) fn can_come_ahead(input: &Tensor, target: &Target) -> bool {
    !input.strides.contains(&0) && is_mappable(input, target)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct InputStrips {
    /// The stages that the strips take, and the rows in each.
    pub count: u32,
    pub rows: u32,
    pub strips: Vec<Strip>,
}

/// One input's share of a stage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strip {
    /// The input's index among the epilogue's.
    pub input: usize,
    pub tile: SharedTile,
    pub offset: u32,
}

impl InputStrips {
    /// Cuts the inputs that can come ahead into the fewest strips, of whole `unit`s of rows, that fit stages of
    /// `bytes`.
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, target: &Target, bytes: u32, unit: u32) -> Result<Self> {
        let (stages, inputs, extent) = (plan.stages, &gemm.epilogue.inputs, gemm.output_extent(plan.tile));
        let cut = |count: u32| {
            let (rows, mut strips, mut end) = (extent[0] / count, Vec::new(), 0_u32);
            for (input, tensor) in inputs.iter().enumerate().filter(|(_, it)| can_come_ahead(it, target)) {
                let tile = strip_tile(tensor, [rows, extent[1]])?;
                let alignment = tile.layout.alignment();
                let offset = bytes.is_multiple_of(alignment).then_some(end.next_multiple_of(alignment))?;
                strips.push(Strip { input, tile, offset });
                end = offset + tile.layout.bytes();
            }
            (end <= bytes).then_some(Self { count, rows, strips })
        };
        (1..=stages).filter(|count| extent[0].is_multiple_of(count * unit)).find_map(cut).ok_or_else(|| {
            error!(
                Unsupported,
                "the epilogue's operands do not fit {stages} stages of {bytes} bytes. Use ahead=no."
            )
        })
    }

    /// The bytes that TMA brings to each of their stages.
    pub(crate) fn tma_bytes(&self) -> u32 {
        self.strips.iter().map(|strip| strip.tile.layout.bytes()).sum()
    }
}

/// A strip of `extent` of `input` as swizzled panels, each of which is one box.
fn strip_tile(input: &Tensor, extent: [u32; 2]) -> Option<SharedTile> {
    let (dtype, axis) = (input.dtype, input.axis());
    let (rows, row_bytes) = (extent[1 - axis], extent[axis] * dtype.bytes());
    let swizzle = Swizzle::dividing(row_bytes);
    let fits = swizzle != Swizzle::None && rows.is_multiple_of(8) && rows <= TensorMap::MAX_BOX;
    fits.then(|| SharedTile { dtype, axis, layout: SharedLayout::swizzled(rows, row_bytes, swizzle) })
}
