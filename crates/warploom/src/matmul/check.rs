//! Comparing a result with the reference.

use warploom_core::reference::{self, Coverage, Subnormals};
use warploom_core::{HostInputs, ensure};
use warploom_cpu::with_standard_floats;

use super::Matmul;
use super::outputs::split;
use crate::device::CPU;
use crate::tensor::Region;
use crate::{Device, Result, TensorView};

/// How close a result that passed [`Matmul::check`] came to the reference.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Accuracy {
    /// How many elements were compared.
    pub checked: u64,
    /// The largest distance from the reference, the output's rounding included.
    pub max_error: f64,
    /// The largest fraction of its bound that an element used: at most 1.
    pub max_fraction_of_bound: f64,
}

impl Device {
    /// Whether its matrix instructions take a subnormal f16 or bf16 operand as zero. [`Matmul::check`] allows for that
    /// only if one of its tensors is on such a device.
    #[doc(hidden)]
    pub fn flushes_subnormals(&self) -> bool {
        self.gpu.is_some_and(|gpu| gpu.backend.target().atoms.iter().any(|atom| atom.flushes_subnormals))
    }
}

impl Matmul<'_> {
    /// Compares `output` with a naive evaluation in f64 or exact integers. A large product is sampled, its edges
    /// always. The error names the first element outside its bound, which scales with its sum of |a||b|.
    pub fn check<'o>(&self, output: impl Into<TensorView<'o>>) -> Result<Accuracy> {
        self.check_all([output])
    }

    /// As [`check`](Self::check), with an output for each of the epilogue's results.
    pub fn check_all<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorView<'o>>>,
    ) -> Result<Accuracy> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        self.expect_no_step("reference to check it against")?;
        ensure!(
            !self.settings.adds_in_place,
            Invalid,
            "an addend in place is gone; check with a copy of it as add"
        );
        let download = |(_, region): (_, &Region)| {
            (!region.device()?.is_cpu()).then(|| TensorView(*region).to_device(&CPU)).transpose()
        };
        let (output, extras) = split(&outputs)?;
        let mut devices = self.inputs().chain(&outputs).filter_map(|region| region.device);
        let subnormals =
            if devices.any(Device::flushes_subnormals) { Subnormals::Flushed } else { Subnormals::Kept };
        let copies = self.tensors(output, extras).named().map(download).collect::<Result<Vec<_>>>()?;

        let (mut host, mut output, mut extras): (Matmul, Region, Vec<Region>) =
            (self.clone(), *output, extras.to_vec());
        let operands = host.operands.iter_mut().map(|(_, region)| region);
        for (region, copy) in [&mut host.a, &mut host.b, &mut output]
            .into_iter()
            .chain(operands)
            .chain(&mut extras)
            .zip(&copies)
        {
            *region = copy.as_ref().map_or(*region, |copy| copy.view().0);
        }
        let (call, tensors) = (host.lower_all(&output, &extras)?, host.tensors(&output, &extras));
        let operands = call.sources.iter().map(|&source| Some(tensors.operand(source).1.host())).collect();
        let inputs = HostInputs { a: host.a.host(), b: host.b.host(), operands, scalars: &call.scalars };
        let outputs: Vec<_> = tensors.outputs().map(Region::host).collect();
        let report = with_standard_floats(|| {
            reference::check_all(&call.problem, &inputs, &outputs, Coverage::Sampled, subnormals)
        })?;
        Ok(Accuracy {
            checked: report.checked,
            max_error: report.max_error,
            max_fraction_of_bound: report.max_fraction_of_bound,
        })
    }
}
