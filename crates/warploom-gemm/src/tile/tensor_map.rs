//! Matrices in global memory as TMA sees them.

use warploom_core::Result;
use warploom_kernel::{Builder, Capability, Target, TensorMap, TensorMapHandle, Value};

use super::SharedTile;
use crate::problem::Tensor;

/// Whether a tensor map on `target` can describe `tensor`.
pub(crate) fn is_mappable(tensor: &Tensor, target: &Target) -> bool {
    check_mappable("", tensor, target, "").is_ok()
}

/// Refuses a `tensor` that no tensor map describes, with its `name` and the `way_out` in the message.
pub(crate) fn check_mappable(name: &str, tensor: &Tensor, target: &Target, way_out: &str) -> Result<()> {
    require!(target.has(Capability::Tma), "{} has no TMA. {way_out}", target.name);
    require!(!tensor.size.contains(&0), "{name} is empty, which TMA cannot describe. {way_out}");
    let alignment = tensor.row_alignment();
    require!(
        tensor.has_tma_strides(),
        "TMA needs contiguous rows that advance and start on 16 bytes; {name} has strides {:?} and rows on {alignment}. {way_out}",
        tensor.strides
    );
    let axes = 2 + tensor.batch_strides.iter().filter(|&&stride| stride != 0).count();
    require!(axes <= TensorMap::MAX_AXES, "{name} has {axes} axes; TMA takes 5. {way_out}");
    Ok(())
}

/// A tensor map whose box is some rows of one panel of a tile in shared memory.
pub(crate) struct BoxView<'k> {
    pub map: TensorMapHandle<'k>,
    axis: usize,
    /// The batch's axes that are axes of the map. Along the others, the tensor is broadcast.
    batch_axes: Vec<usize>,
}

impl<'k> BoxView<'k> {
    /// The map of `tensor`, a `batch` of matrices, for boxes of `rows` stored rows of `tile`.
    pub(crate) fn new(k: &'k Builder, tensor: &Tensor, batch: &[u64], tile: &SharedTile, rows: u32) -> Self {
        let (axis, bytes) = (tensor.axis(), tensor.dtype.bytes());
        let batch_axes: Vec<_> =
            (0..batch.len()).rev().filter(|&index| tensor.batch_strides[index] != 0).collect();
        // A lone row has no pitch, but the map wants a legal one.
        let pitch = match tensor.size[1 - axis] {
            1 => (tensor.size[axis] * u64::from(bytes)).next_multiple_of(128),
            _ => tensor.strides[1 - axis] as u64 * u64::from(bytes),
        };
        let mut map = TensorMap {
            base: tensor.address,
            element_bytes: bytes,
            sizes: vec![tensor.size[axis], tensor.size[1 - axis]],
            strides: vec![pitch],
            box_sizes: vec![tile.layout.width / bytes, rows],
            swizzle: tile.layout.swizzle,
        };
        for &index in &batch_axes {
            map.sizes.push(batch[index]);
            map.strides.push(tensor.batch_strides[index] as u64 * u64::from(bytes));
            map.box_sizes.push(1);
        }
        let map = k.tensor_map(map).named(format!("{}_map", tensor.name));
        Self { map, axis, batch_axes }
    }

    /// The map's coordinates of the element `at` in the matrix with the indices `batch`.
    pub(crate) fn coordinates(&self, batch: &[Value<'k>], at: [Value<'k>; 2]) -> Vec<Value<'k>> {
        let outer = self.batch_axes.iter().map(|&index| batch[index]);
        [at[self.axis], at[1 - self.axis]].into_iter().chain(outer).collect()
    }
}
