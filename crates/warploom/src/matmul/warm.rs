//! Running a product that was met before. Lowering it again would cost the host as much as a launch or a small product.

use std::cell::RefCell;
use std::sync::Arc;

use warploom_core::Matrix;

use super::call::{Call, Tensors};
use super::{Matmul, Role, Settings};
use crate::Result;
use crate::gpu::Chosen;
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
    chosen: Chosen,
}

/// How many products each thread remembers for the CPU.
const KEPT_ON_CPU: usize = 32;

thread_local! {
    /// The products that this thread ran last on the CPU, the latest first. They have no lock that a forked child could
    /// find held, and are told apart in less time than a [`Signature`] takes to make.
    static RECENT: RefCell<Vec<Arc<(Signature, Call)>>> = const { RefCell::new(Vec::new()) };
}

impl Matmul<'_> {
    /// # Safety
    ///
    /// The outputs are writable.
    pub(super) unsafe fn run_regions(&self, output: &Region, extras: &[Region]) -> Result<()> {
        let tensors = self.tensors(output, extras);
        // Nothing but its kernel tells one accumulate step from another.
        if self.step.is_some() {
            // SAFETY: the call is lowered from these tensors.
            return unsafe { self.lower_all(output, extras)?.run(&tensors, self.allocator) };
        }
        let Some(gpu) = self.a.device.and_then(|device| device.gpu) else {
            // SAFETY: the call was lowered from tensors of these layouts, and the CPU needs no alignment.
            return unsafe { self.lower_for_cpu(&tensors)?.1.run(&tensors, None) };
        };
        let device = tensors.device()?;
        let warm = gpu.calls.get_or_make(&self.signature(&tensors), || {
            let call = self.lower_all(output, extras)?;
            Ok(Arc::new(Warm { chosen: gpu.chosen(&call.problem, &call.plan)?, call }))
        })?;
        let Warm { call, chosen } = &*warm;
        call.refuse_overlap(&tensors)?;
        let is_captured = chosen.is_shared && gpu.backend.is_captured(device.stream)?;
        let ready = if is_captured { &gpu.captured(&call.problem, &call.plan)? } else { &chosen.ready };
        // SAFETY: the call was lowered from tensors of the same signature on this GPU.
        unsafe { call.launch(ready, &tensors, device, self.allocator) }
    }

    /// The call for `tensors`, with its signature. Their addresses may differ from that in any way.
    pub(super) fn lower_for_cpu(&self, tensors: &Tensors) -> Result<Arc<(Signature, Call)>> {
        let is_same = |known: &Signature| {
            known
                .tensors
                .iter()
                .map(|(layout, _)| layout)
                .eq(tensors.named().map(|(_, region)| &region.layout))
                && known.roles.iter().eq(self.operands.iter().map(|(role, _)| role))
                && known.settings == self.settings
        };
        let look_up = |recent: &RefCell<Vec<Arc<(Signature, Call)>>>| {
            let mut recent = recent.borrow_mut();
            let place = recent.iter().position(|known| is_same(&known.0))?;
            recent[..=place].rotate_right(1);
            Some(Arc::clone(&recent[0]))
        };
        // A thread that is ending has lost its list.
        if let Ok(Some(known)) = RECENT.try_with(look_up) {
            return Ok(known);
        }
        let lowered = Arc::new((self.signature(tensors), self.lower_all(tensors.output, tensors.extras)?));
        _ = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.truncate(KEPT_ON_CPU - 1);
            recent.insert(0, Arc::clone(&lowered));
        });
        Ok(lowered)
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
    use crate::{Activation, DType, Device, Expr, Matmul, Result, Tensor, TensorViewMut};

    #[test]
    fn a_product_that_the_cpu_remembers_is_still_refused_if_its_output_overlaps_an_input() -> Result<()> {
        let (cpu, mut memory) = (Device::cpu(), [1.0_f32; 12]);
        let first = memory.as_mut_ptr();
        let run = |output: usize| {
            // SAFETY: each view lies within the array, and a product refuses an output that overlaps its inputs.
            let (a, out) = unsafe {
                let view = |at| {
                    TensorViewMut::from_raw_parts(&cpu, first.add(at).cast(), DType::F32, &[2, 2], &[2, 1])
                };
                (view(0)?, view(output)?)
            };
            Matmul::new(a.view(), a.view()).run_into(out)
        };
        run(4)?;
        assert!(run(3).is_err_and(|error| error.to_string().starts_with("out overlaps a")));
        run(8)?;
        assert_eq!(memory, [[1.0; 4], [2.0; 4], [2.0; 4]].as_flattened());
        Ok(())
    }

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
        for device in [&device, &device, &Device::cpu()] {
            assert_eq!(results(device)?, want);
        }
        Ok(())
    }
}
