//! Running a product that a GPU has met before. Lowering it again would cost the host as much as the launch.

use std::sync::Arc;

use warploom_core::Matrix;

use super::call::{Call, Tensors};
use super::{Matmul, Role, Settings};
use crate::Result;
use crate::gpu::Ready;
use crate::tensor::{Layout, Region};

/// All that lowering reads of a product and its outputs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    /// Each tensor's layout, and the bits of its address that decide its alignment and its parts'.
    tensors: Vec<(Layout, u64)>,
    roles: Vec<Role>,
    settings: Settings,
}

/// A lowered product and its program.
pub(crate) struct Warm {
    call: Call,
    ready: Arc<Ready>,
}

impl Matmul<'_> {
    /// # Safety
    ///
    /// The outputs are writable.
    pub(super) unsafe fn run_regions(&self, output: &Region, extras: &[Region]) -> Result<()> {
        let tensors = self.tensors(output, extras);
        // Nothing but its kernel tells one accumulate step from another.
        let Some(gpu) = self.a.device.and_then(|device| device.gpu).filter(|_| self.step.is_none()) else {
            // SAFETY: the call is lowered from these tensors.
            return unsafe { self.lower_all(output, extras)?.run(&tensors, self.allocator) };
        };
        let device = tensors.device()?;
        let warm = gpu.calls.get_or_make(&self.signature(&tensors), || {
            let call = self.lower_all(output, extras)?;
            Ok(Arc::new(Warm { ready: gpu.ready(&call.problem, &call.plan)?, call }))
        })?;
        warm.call.refuse_overlap(&tensors)?;
        // SAFETY: the call was lowered from tensors of the same signature on this GPU.
        unsafe { warm.call.launch(&warm.ready, &tensors, device, self.allocator) }
    }

    pub(super) fn signature(&self, tensors: &Tensors) -> Signature {
        let placed = |region: &Region| (region.layout, region.address % u64::from(Matrix::MAX_ALIGNMENT));
        Signature {
            tensors: tensors.named().map(|(_, region)| placed(region)).collect(),
            roles: self.operands.iter().map(|(role, _)| role.clone()).collect(),
            settings: self.settings.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Activation, Device, Expr, Matmul, Result, Tensor};

    #[test]
    fn products_that_differ_in_one_setting_are_told_apart_when_they_come_again() -> Result<()> {
        let device = Device::open("sim:sm_80")?;
        let values: Vec<_> = (0..72).map(|index| (index * index % 11) as f32 - 5.0).collect();
        let results = |device: &Device| -> Result<Vec<Vec<f32>>> {
            let stored = Tensor::from_slice(device, &values, [72])?;
            let from = |first: usize| stored.view().narrow(0, first..first + 64)?.reshape([8, 8]);
            let (a, plain) = (from(0)?, Matmul::new(from(0)?, from(4)?));
            let scaled = plain.clone().epilogue(Expr::acc() * Expr::named("s"));
            let products = [
                plain.clone(),
                Matmul::new(a, from(4)?.t()),
                Matmul::new(a, from(5)?),
                plain.clone().alpha(2.0),
                plain.clone().alpha(3.0),
                plain.clone().activation(Activation::Relu),
                plain.clone().bias(a).beta(2.0),
                plain.clone().add(a).beta(2.0),
                scaled.clone().scalar("s", 2.0),
                scaled.clone().scalar("s", 3.0),
                scaled.integer("s", 4),
            ];
            products.iter().map(|product| product.run()?.to_vec()).collect()
        };
        let want = results(&Device::cpu())?;
        assert_eq!([results(&device)?, results(&device)?], [want.clone(), want]);
        Ok(())
    }
}
