//! What L2 should keep while a product runs.

use warploom_kernel::{Eviction, Target};

use super::Gemm;

impl Gemm {
    /// The hint for the outputs and for the epilogue's matrices, on `target`. If they are most of the traffic and
    /// cannot stay in L2, they should not drive the operands out.
    pub(crate) fn epilogue_eviction(&self, target: &Target) -> Eviction {
        let is_large = self.is_shallow() && self.epilogue_bytes() > target.hardware.l2_bytes.into();
        if is_large { Eviction::First } else { Eviction::Normal }
    }

    /// The bytes that the epilogue reads and stores.
    fn epilogue_bytes(&self) -> f64 {
        let tensors = self.stored().map(|(_, output)| output).chain(&self.epilogue.inputs);
        tensors.map(|tensor| self.footprint(tensor)).sum()
    }
}
