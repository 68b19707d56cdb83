//! Random tensors that are laid out as a product's own, for plans to be tried on.

use std::time::Duration;

use warploom_core::{Matrix, Problem, ensure, memory};

use crate::device::CPU;
use crate::gpu::Ready;
use crate::matmul::call::Call;
use crate::matmul::{Matmul, Role};
use crate::tensor::Region;
use crate::{Device, Result, Tensor, TensorView};

/// Launches take turns on copies of the inputs that together outgrow the device's L2, or on this many.
const MOST_COPIES: usize = 32;
/// Drawing every element of a large weight would take longer than timing it, so this many repeat. It is prime, so no
/// tile meets the same ones as its neighbour.
const DRAWN: usize = 1_000_003;

pub(super) struct StandIns<'a> {
    original: Matmul<'a>,
    device: &'a Device,
    /// For each of the product's inputs, the memory of its stand-in, if it has one.
    on_host: Vec<Option<Tensor>>,
    copies: Vec<Vec<Option<Tensor>>>,
    outputs: Vec<Tensor>,
    pub(super) call: Call,
}

/// The bytes that go before a region's lowest, so that its stand-in is aligned as it is.
fn padding(region: &Region) -> u64 {
    let element = region.layout.element_bytes() as u64;
    region.span().start % u64::from(Matrix::MAX_ALIGNMENT) / element * element
}

/// The memory that replaces an input, unless the caller's own serves. A and B have no role.
fn stand_in(matmul: &Matmul, region: &Region, role: Option<&Role>, seed: u64) -> Result<Option<Tensor>> {
    let (dtype, bytes) = (region.layout.dtype, region.layout.element_bytes());
    let count = (padding(region) as usize + region.layout.span().len()) / bytes;
    match role {
        None | Some(Role::Up | Role::Bias | Role::Addend) => {}
        Some(_) if region.device.is_some() => return Ok(None),
        Some(Role::Named(name)) => {
            let why = "may hold indices, for which random numbers would not do";
            ensure!(dtype.is_float(), Invalid, "tuning needs the data of {name:?}, since it {why}");
        }
        Some(role @ (Role::Ends | Role::KEnds)) => {
            let Problem { m, k, .. } = matmul.problem()?;
            let size = if *role == Role::Ends { m } else { k } as usize;
            let even = memory::from_fn(count, |group| (size * (group + 1) / count) as i32)?;
            return Tensor::from_slice(&CPU, &even, [count]).map(Some);
        }
        // Random integers are small, so they would name only a few rows, which would then stay in L2.
        Some(Role::Rows) => {
            let rows = matmul.a.layout.shape().iter().rev().nth(1).map_or(1, |&rows| rows.max(1));
            let spread = memory::from_fn(count, |index| (index * DRAWN % rows) as i64)?;
            return Tensor::from_slice(&CPU, &spread, [count])?.to_dtype(dtype).map(Some);
        }
        Some(_) => {}
    }
    let drawn = Tensor::random(&CPU, dtype, [count.clamp(1, DRAWN)], seed)?;
    let (drawn, mut tensor) = (drawn.as_bytes()?, Tensor::zeros(&CPU, dtype, [count])?);
    tensor.as_bytes_mut()?.chunks_mut(drawn.len()).for_each(|run| run.copy_from_slice(&drawn[..run.len()]));
    Ok(Some(tensor))
}

impl<'a> StandIns<'a> {
    pub(super) fn new(matmul: &Matmul<'a>, device: &'a Device) -> Result<Self> {
        // An addend that is laid out as the output makes the same problem as one in place.
        let original = match matmul.settings.adds_in_place {
            true => matmul.clone().add(TensorView(matmul.fresh_output()?)),
            false => matmul.clone(),
        };
        let roles = [None; 2].into_iter().chain(original.operands.iter().map(|(role, _)| Some(role)));
        let inputs = (0..).zip(original.inputs().zip(roles));
        let on_host = inputs.map(|(seed, (region, role))| stand_in(&original, region, role, seed));
        let on_host = on_host.collect::<Result<Vec<_>>>()?;

        let bytes: usize = on_host.iter().flatten().map(|tensor| tensor.view().0.layout.bytes()).sum();
        let real = device.gpu.filter(|gpu| !gpu.backend.description().is_software);
        let cache = real.map_or(0, |gpu| gpu.backend.target().hardware.l2_bytes as usize);
        let upload = |tensor: &Option<Tensor>| tensor.as_ref().map(|it| it.to_device(device)).transpose();
        let copies = (0..(2 * cache).div_ceil(bytes.max(1)).clamp(1, MOST_COPIES))
            .map(|_| on_host.iter().map(upload).collect())
            .collect::<Result<Vec<Vec<_>>>>()?;
        let call = product_of(&original, &copies[0]).lower(&original.fresh_output()?)?;
        let this =
            Self { outputs: zeroed_outputs(&original, device)?, original, device, on_host, copies, call };
        // A tensor of the caller's on another device is no plan's fault.
        this.buffers(&this.copies[0], &this.outputs)?;
        Ok(this)
    }

    /// The addresses that a launch on one copy binds.
    fn buffers(&self, copy: &[Option<Tensor>], outputs: &[Tensor]) -> Result<Vec<u64>> {
        let product = product_of(&self.original, copy);
        let outputs: Vec<_> = outputs.iter().map(|output| output.view().0).collect();
        let tensors = product.tensors(&outputs[0], &outputs[1..]);
        tensors.device().map(|_| self.call.addresses(&tensors).collect())
    }

    /// The time of one launch among `launches` in a row.
    pub(super) fn time(&self, ready: &Ready, launches: u32) -> Result<Duration> {
        let bound =
            self.copies.iter().map(|copy| self.buffers(copy, &self.outputs)).collect::<Result<Vec<_>>>()?;
        let work = || bound.iter().cycle().take(launches as usize).try_for_each(|it| self.launch(ready, it));
        Ok(self.device.time(work)? / launches)
    }

    /// Holds a program to the reference. It gets new outputs, since the others hold its rivals' results.
    pub(super) fn verify(&self, ready: &Ready) -> Result<()> {
        let outputs = zeroed_outputs(&self.original, self.device)?;
        self.launch(ready, &self.buffers(&self.copies[0], &outputs)?)?;
        product_of(&self.original, &self.on_host).check_all(&outputs).map(drop)
    }

    fn launch(&self, ready: &Ready, buffers: &[u64]) -> Result<()> {
        // SAFETY: the program is for `call`, the buffers are laid out and aligned as that has them, and the outputs
        // are ours. All are released in the order of this stream, or are the caller's.
        unsafe { ready.program.launch(buffers, &self.call.scalar_bits(), None, self.device.stream) }
    }
}

/// The product with each input that has a stand-in replaced by it.
fn product_of<'a>(original: &Matmul<'a>, memory: &'a [Option<Tensor>]) -> Matmul<'a> {
    let mut product = original.clone();
    for (region, tensor) in product.inputs_mut().zip(memory) {
        let first =
            (padding(region) as isize - region.layout.span().start) / region.layout.element_bytes() as isize;
        *region = tensor.as_ref().map_or(*region, |tensor| tensor.view().0.moved(region.layout, first));
    }
    product
}

fn zeroed_outputs(matmul: &Matmul, device: &Device) -> Result<Vec<Tensor>> {
    matmul.outputs()?.iter().map(|output| Tensor::zeros(device, output.dtype(), output.shape())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::{self, F16, I32};

    fn placeholder(dtype: DType, shape: &[usize]) -> TensorView<'static> {
        TensorView::placeholder(dtype, shape).unwrap()
    }

    fn indices_for(product: &Matmul, role: Role) -> Vec<i32> {
        let (_, region) = product.given(&role).unwrap();
        stand_in(product, region, Some(&role), 0).unwrap().unwrap().to_vec().unwrap()
    }

    #[test]
    fn stand_ins_for_offsets_and_gathered_rows_cover_the_whole_product() {
        let (tokens, ends) = (placeholder(F16, &[20, 64]), placeholder(I32, &[4]));
        let experts = Matmul::new(tokens, placeholder(F16, &[4, 64, 8]));
        let experts = experts.groups(ends).gather_rows(placeholder(I32, &[40]));
        assert_eq!(indices_for(&experts, Role::Ends), [10, 20, 30, 40]);

        let mut rows = indices_for(&experts, Role::Rows);
        rows.sort_unstable();
        assert_eq!(rows, (0..40).map(|index| index / 2).collect::<Vec<_>>());

        let gradient = Matmul::new(tokens, placeholder(F16, &[64, 8])).groups_along_k(ends);
        assert_eq!(indices_for(&gradient, Role::KEnds), [16, 32, 48, 64]);
    }
}
