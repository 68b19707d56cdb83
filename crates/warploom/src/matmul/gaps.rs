//! Zeros for the elements of a new result that the product does not write.
//!
//! Only the rows in no group are cleared. Clearing a whole result would add its size to a product's traffic.

use std::sync::Arc;

use warploom_core::ensure;
use warploom_driver::Loaded;
use warploom_kernel::{Builder, Capability, Program, Space, Target, Type};

use super::outputs::split;
use super::{Matmul, Role, shared_device};
use crate::gpu::Gpu;
use crate::program_cache::ProgramCache;
use crate::tensor::Region;
use crate::{DType, Expr, Result, TensorView, TensorViewMut};

/// The blocks for an output that is small or usually has no gaps, and for a large one that is cleared whole. Under
/// dependent launch, a few blocks all land on the first SMs to come free.
const BLOCKS: [u32; 2] = [128, 4096];
const LARGE_BYTES: usize = 4 << 20;
const THREADS: u32 = 128;

impl Matmul<'_> {
    /// As [`run_all_into`](Self::run_all_into), for contiguous outputs that another library has just allocated.
    /// The rows after the last group, and the elements that an address map misses, become zeros.
    pub fn run_all_into_new<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'o>>>,
    ) -> Result<()> {
        self.run_all_into_partly_new(outputs, |_| true)
    }

    /// As [`run_all_into_new`](Self::run_all_into_new) for each of `outputs` whose index `is_new` takes. The others keep
    /// what the product does not write.
    #[doc(hidden)]
    pub fn run_all_into_partly_new<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'o>>>,
        is_new: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        let (first, extras) = split(&outputs)?;
        // SAFETY: the outputs came from mutable views, and the product has run before the groups are read.
        unsafe {
            self.clear_before(&outputs, &is_new)?;
            self.run_regions(first, extras)?;
            self.clear_after(&outputs, &is_new)
        }
    }

    /// Before the product runs into `outputs`, clears those that it scatters to and whose indices `is_new` takes.
    ///
    /// # Safety
    ///
    /// The outputs are writable.
    pub(super) unsafe fn clear_before(
        &self,
        outputs: &[Region],
        is_new: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let new = outputs.iter().enumerate().filter(|(index, _)| is_new(*index));
        ensure!(
            new.clone().all(|(_, it)| it.layout.is_contiguous()),
            Invalid,
            "a new output must be contiguous"
        );
        ensure!(
            !(self.settings.adds_in_place && is_new(0)),
            Invalid,
            "add_in_place needs an output; use run_into"
        );
        let scattered = self.scattered()?;
        let mut cleared = new.filter(|(index, _)| scattered.contains(index));
        // SAFETY: passed on to the caller.
        cleared.try_for_each(|(_, output)| unsafe { clear(output, None) })
    }

    /// Clears the rows in no group, of those `outputs` whose indices `is_new` takes.
    ///
    /// # Safety
    ///
    /// The product has run into the outputs after [`clear_before`](Self::clear_before), and so has checked its groups.
    pub(super) unsafe fn clear_after(
        &self,
        outputs: &[Region],
        is_new: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let Some((_, ends)) = self.given(&Role::Ends) else { return Ok(()) };
        let scattered = self.scattered()?;
        let mut new =
            outputs.iter().enumerate().filter(|(index, _)| is_new(*index) && !scattered.contains(index));
        // SAFETY: passed on to the caller.
        new.try_for_each(|(_, output)| unsafe { clear(output, Some(ends)) })
    }

    /// Compiles what [`run_all_into_new`](Self::run_all_into_new) needs beside the product.
    pub(super) fn warm_up_clearing(&self, gpu: &'static Gpu) -> Result<()> {
        let (is_grouped, scattered, outputs) =
            (self.given(&Role::Ends).is_some(), self.scattered()?, self.fresh_outputs()?);
        let mut cleared =
            outputs.iter().enumerate().filter(|(index, _)| is_grouped || scattered.contains(index));
        cleared.try_for_each(|(_, output)| loaded(gpu, output, is_grouped).map(drop))
    }

    /// The indices of the results that have address maps.
    fn scattered(&self) -> Result<Vec<usize>> {
        self.settings.epilogue.as_ref().map_or(Ok(Vec::new()), Expr::scattered)
    }
}

/// Clears the rows of `output` from the largest of `ends` on, or with no `ends` all of them.
///
/// # Safety
///
/// `output` is contiguous and writable. `ends` is a vector of i32.
unsafe fn clear(output: &Region, ends: Option<&Region>) -> Result<()> {
    let device = shared_device([("out", output)].into_iter().chain(ends.map(|ends| ("the offsets", ends))))?;
    let (bytes, row_bytes) = (output.layout.bytes(), row_bytes(output));
    if bytes == 0 {
        return Ok(());
    }
    let Some(gpu) = device.gpu else {
        let ends = ends.map(|&ends| TensorView(ends).to_vec::<i32>()).transpose()?.unwrap_or_default();
        let start = (ends.into_iter().fold(0, i32::max) as usize).saturating_mul(row_bytes).min(bytes);
        // SAFETY: passed on to the caller.
        unsafe { output.host_mut() }.bytes[start..].fill(0);
        return Ok(());
    };
    let (groups, stride) = ends.map_or((0, 0), |ends| (ends.layout.count(), ends.layout.strides()[0] as i64));
    let buffers = [output.address, ends.unwrap_or(output).address];
    let scalars =
        [(bytes / row_bytes) as u64, row_bytes as u64, groups as u64, stride.wrapping_mul(4).cast_unsigned()];
    // SAFETY: these are the arguments that `build` describes.
    unsafe { loaded(gpu, output, ends.is_some())?.launch(&buffers, &scalars, None, device.stream) }
}

fn row_bytes(output: &Region) -> usize {
    output.layout.shape().last().unwrap_or(&1) * output.layout.dtype.bytes() as usize
}

/// The widest store that is aligned at the start of every row of `output`.
fn vector_bytes(output: &Region) -> u32 {
    1 << (output.address | row_bytes(output) as u64 | 16).trailing_zeros()
}

/// The kernel that clears `output`: after its last group if `is_grouped`, and else all of it.
fn loaded(gpu: &'static Gpu, output: &Region, is_grouped: bool) -> Result<Arc<Loaded<'static>>> {
    /// The clearing kernels, by their width of store and number of blocks.
    static PROGRAMS: ProgramCache<(u32, u32)> = ProgramCache::new();
    let is_large = !is_grouped && output.layout.bytes() > LARGE_BYTES;
    let (vector_bytes, blocks) = (vector_bytes(output), BLOCKS[usize::from(is_large)]);
    PROGRAMS.get(gpu, (vector_bytes, blocks), |_, target| build(target, vector_bytes, blocks))
}

/// The kernel of [`clear`]. Its tensors are the output and the groups' ends. Its scalars are the output's rows, the
/// bytes of one, the number of groups, and the bytes from one end to the next.
fn build(target: &Target, vector_bytes: u32, blocks: u32) -> Result<Program> {
    let k = Builder::new("clear", target, THREADS);
    let (output, ends) = (k.tensor(0), k.tensor(1));
    let [rows, row_bytes, groups, stride] = [0, 1, 2, 3].map(|index| k.scalar(index, Type::I64));
    if target.has(Capability::DependentLaunch) {
        k.launch_dependents();
        k.wait_for_previous();
    }
    let end_of = |group| k.load(Space::Global, DType::I32, ends + stride * group, groups.gt(0)).to(Type::I64);

    // The last group usually ends at the last row. If not, an earlier one may end later.
    let end = k.variable(Type::I64, end_of(groups - 1).max(0));
    k.when(end.get().lt(rows), || {
        k.for_step(0, groups.to(Type::U32), 1, |group| end.set(end.get().max(end_of(group.to(Type::I64)))));
    });

    let (start, stop) = (end.get().min(rows) * row_bytes, rows * row_bytes);
    let own = start + ((k.block() * THREADS + k.thread()) * vector_bytes).to(Type::I64);
    let round_bytes = (k.blocks() * (THREADS * vector_bytes)).to(Type::I64);
    let zeros = vec![k.constant(Type::U32, 0); vector_bytes.div_ceil(4) as usize];
    k.for_step(0, ((stop - start + (round_bytes - 1)) / round_bytes).to(Type::U32), 1, |round| {
        let offset = own + round.to(Type::I64) * round_bytes;
        k.store_words(Space::Global, output + offset, vector_bytes, &zeros, offset.lt(stop));
    });
    Ok(Program { launches: vec![k.finish(blocks)?], scratch_bytes: 0 })
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, Matmul, Result, Tensor};

    fn full(device: &Device, dtype: DType, shape: &[usize], value: f32) -> Result<Tensor> {
        let values = vec![value; shape.iter().product()];
        Tensor::from_slice(&Device::cpu(), &values, shape)?.to_dtype(dtype)?.to_device(device)
    }

    fn gaps_are_zeros_on(device: &Device) -> Result<()> {
        let cases: [(&[i32], usize, usize); 6] = [
            (&[2, 5], 5, 5),
            (&[1, 2], 5, 2),
            (&[4, 1], 5, 4),
            (&[-3, -1], 5, 0),
            (&[9, 0], 5, 5),
            (&[0, 1], 260, 1),
        ];
        let outputs = [(DType::E4M3, 67), (DType::BF16, 3), (DType::F32, 6), (DType::F32, 8)];
        for ((ends, m, written), (dtype, n)) in
            cases.into_iter().flat_map(|case| outputs.map(|it| (case, it)))
        {
            let (a, b) =
                (full(device, DType::F32, &[m, 2], 1.0)?, full(device, DType::F32, &[2, 2, n], 1.0)?);
            let (ends, mut out) =
                (Tensor::from_slice(device, ends, [2])?, full(device, dtype, &[m, n], 7.0)?);
            Matmul::new(&a, &b).groups(&ends).run_all_into_new([&mut out])?;
            let want: Vec<_> = (0..m * n).map(|index| if index < written * n { 2.0 } else { 0.0 }).collect();
            assert_eq!(
                out.to_device(&Device::cpu())?.to_dtype(DType::F32)?.to_vec::<f32>()?,
                want,
                "{device}"
            );
        }
        let (a, mut out) = (full(device, DType::F32, &[2, 2], 1.0)?, full(device, DType::F32, &[2, 2], 7.0)?);
        let lower = Matmul::new(&a, &a).epilogue("scatter(acc, row * 2 + column, column <= row)".parse()?);
        lower.run_all_into_new([&mut out])?;
        assert_eq!(out.to_vec::<f32>()?, [2.0, 0.0, 2.0, 2.0]);
        Ok(())
    }

    #[test]
    fn what_a_product_does_not_write_of_a_new_result_is_zeros() -> Result<()> {
        ["cpu", "sim:sm_90a", "sim:vulkan", "sim:gfx942"]
            .iter()
            .try_for_each(|name| gaps_are_zeros_on(&name.parse()?))
    }

    #[test]
    #[ignore = "needs the device that WARPLOOM_TEST_DEVICE names"]
    fn it_is_zeros_on_a_real_device_too() -> Result<()> {
        gaps_are_zeros_on(&std::env::var("WARPLOOM_TEST_DEVICE").expect("a device is named").parse()?)
    }
}
