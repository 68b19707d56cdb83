//! Zeros for the elements of a new result that the product does not write.
//!
//! Only the rows in no group are cleared. Clearing a whole result would add its size to a product's traffic.

use std::sync::Arc;

use warploom_core::ensure;
use warploom_driver::Loaded;
use warploom_kernel::{Builder, Capability, Program, Space, Target, Type, Value};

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
    /// As [`run_all_into`](Self::run_all_into), for outputs with contiguous rows that another library has just allocated.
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
        let scattered = self.scattered()?;
        let new = outputs.iter().enumerate().filter(|(index, _)| is_new(*index));
        let can_clear = |(index, Region { layout, .. }): (usize, &Region)| {
            layout.is_contiguous() || (matches!(layout.strides(), [(1..), 1]) && !scattered.contains(&index))
        };
        ensure!(new.clone().all(can_clear), Invalid, "a new output must be contiguous");
        ensure!(
            !(self.settings.adds_in_place && is_new(0)),
            Invalid,
            "add_in_place needs an output; use run_into"
        );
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
        cleared.try_for_each(|(index, output)| loaded(gpu, output, !scattered.contains(&index)).map(drop))
    }

    /// The indices of the results that have address maps.
    pub(super) fn scattered(&self) -> Result<Vec<usize>> {
        self.settings.epilogue.as_ref().map_or(Ok(Vec::new()), Expr::scattered)
    }
}

/// Clears the rows of `output` from the largest of `ends` on, or with no `ends` all of them.
///
/// # Safety
///
/// `output` is writable and contiguous, or with `ends` its rows are. `ends` is a vector of i32.
unsafe fn clear(output: &Region, ends: Option<&Region>) -> Result<()> {
    let device = shared_device([("out", output)].into_iter().chain(ends.map(|ends| ("the offsets", ends))))?;
    if output.layout.bytes() == 0 {
        return Ok(());
    }
    let Rows { count, bytes, pitch } = Rows::of(output, ends.is_some());
    let Some(gpu) = device.gpu else {
        let ends = ends.map(|&ends| TensorView(ends).to_vec::<i32>()).transpose()?.unwrap_or_default();
        let first = ends.into_iter().fold(0, i32::max) as usize;
        // SAFETY: passed on to the caller.
        let rows = unsafe { output.host_mut() }.bytes.chunks_mut(pitch);
        rows.skip(first).for_each(|row| row[..bytes].fill(0));
        return Ok(());
    };
    let (groups, stride) = ends.map_or((0, 0), |ends| (ends.layout.count(), ends.layout.strides()[0] as i64));
    let buffers = [output.address, ends.unwrap_or(output).address];
    let scalars =
        [bytes as u64, count as u64, pitch as u64, groups as u64, stride.wrapping_mul(4).cast_unsigned()];
    // SAFETY: these are the arguments that `build` describes.
    unsafe { loaded(gpu, output, ends.is_some())?.launch(&buffers, &scalars, None, device.stream) }
}

/// An output as `count` runs of `bytes`, which start `pitch` bytes apart.
struct Rows {
    count: usize,
    bytes: usize,
    pitch: usize,
}

impl Rows {
    /// The rows of `output` if it `is_grouped`, and else all of it as one.
    fn of(Region { layout, .. }: &Region, is_grouped: bool) -> Self {
        let element = layout.element_bytes();
        let columns = if is_grouped { layout.shape().last().copied().unwrap_or(1) } else { layout.count() };
        let pitch = if layout.is_contiguous() { columns } else { layout.strides()[0] as usize };
        Self { count: layout.count() / columns.max(1), bytes: columns * element, pitch: pitch * element }
    }
}

/// The kernel that clears `output`: after its last group if `is_grouped`, and else all of it.
fn loaded(gpu: &'static Gpu, output: &Region, is_grouped: bool) -> Result<Arc<Loaded<'static>>> {
    /// The clearing kernels, by their kind, width of store and number of blocks.
    static PROGRAMS: ProgramCache<(bool, u32, u32)> = ProgramCache::new();
    let blocks = BLOCKS[usize::from(!is_grouped && output.layout.bytes() > LARGE_BYTES)];
    // The width follows from the last axis, so that other numbers of rows compile nothing.
    let Rows { bytes, pitch, .. } = Rows::of(output, true);
    let vector_bytes = 1 << (output.address | (bytes | pitch) as u64 | 16).trailing_zeros();
    PROGRAMS.get(gpu, (is_grouped, vector_bytes, blocks), |_, target| {
        build(target, is_grouped, vector_bytes, blocks)
    })
}

/// The kernel of [`clear`]. Its tensors are the output and the groups' ends. Its scalars are the bytes of a row, the
/// number of rows, their pitch in bytes, the number of groups, and the bytes from one end to the next.
fn build(target: &Target, is_grouped: bool, vector_bytes: u32, blocks: u32) -> Result<Program> {
    let k = Builder::new("clear", target, THREADS);
    let (output, row_bytes) = (k.tensor(0), k.scalar(0, Type::I64));
    if target.has(Capability::DependentLaunch) {
        k.launch_dependents();
        k.wait_for_previous();
    }
    let zeros = vec![k.constant(Type::U32, 0); vector_bytes.div_ceil(4) as usize];
    let clear_row = |row: Value, thread: Value, threads: Value| {
        let [own, round_bytes] = [thread, threads].map(|it| (it * vector_bytes).to(Type::I64));
        k.for_step(0, ((row_bytes + (round_bytes - 1)) / round_bytes).to(Type::U32), 1, |round| {
            let offset = own + round.to(Type::I64) * round_bytes;
            k.store_words(Space::Global, row + offset, vector_bytes, &zeros, offset.lt(row_bytes));
        });
    };
    if is_grouped {
        let ends = k.tensor(1);
        let [rows, pitch, groups, stride] = [1, 2, 3, 4].map(|index| k.scalar(index, Type::I64));
        let end_of =
            |group| k.load(Space::Global, DType::I32, ends + stride * group, groups.gt(0)).to(Type::I64);

        // The last group usually ends at the last row. If not, an earlier one may end later.
        let end = k.variable(Type::I64, end_of(groups - 1).max(0));
        k.when(end.get().lt(rows), || {
            k.for_step(0, groups.to(Type::U32), 1, |group| {
                end.set(end.get().max(end_of(group.to(Type::I64))))
            });
        });
        k.for_step(end.get().to(Type::U32) + k.block(), rows.to(Type::U32), k.blocks(), |row| {
            clear_row(output + row.to(Type::I64) * pitch, k.thread(), k.constant(Type::U32, THREADS));
        });
    } else {
        clear_row(output, k.block() * THREADS + k.thread(), k.blocks() * THREADS);
    }
    Ok(Program { launches: vec![k.finish(blocks)?], scratch_bytes: 0 })
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, Matmul, Result, Tensor, TensorViewMut};

    fn full(device: &Device, dtype: DType, shape: &[usize], value: f32) -> Result<Tensor> {
        let values = vec![value; shape.iter().product()];
        Tensor::from_slice(&Device::cpu(), &values, shape)?.to_dtype(dtype)?.to_device(device)
    }

    /// Two results of a grouped product go into one matrix, which has a further column after each.
    fn blocks_of_columns_keep_their_neighbours(device: &Device) -> Result<()> {
        let (a, b) = (full(device, DType::F32, &[3, 2], 1.0)?, full(device, DType::F32, &[1, 2, 2], 1.0)?);
        let (ends, mut out) =
            (Tensor::from_slice(device, &[2], [1])?, full(device, DType::F32, &[3, 6], 7.0)?);
        let whole = out.view_mut().0;
        let [first, second] = [0..2, 3..5].map(|columns| TensorViewMut(whole).narrow(1, columns));
        let product = Matmul::new(&a, &b).groups(&ends).epilogue("acc, -acc".parse()?);
        product.run_all_into_new([first?, second?])?;
        let (written, cleared) = ([2.0, 2.0, 7.0, -2.0, -2.0, 7.0], [0.0, 0.0, 7.0, 0.0, 0.0, 7.0]);
        assert_eq!(out.to_vec::<f32>()?, [written, written, cleared].as_flattened(), "{device}");

        let whole = out.view_mut().0;
        let [first, second] = [0..2, 1..3].map(|columns| TensorViewMut(whole).narrow(1, columns));
        let refusal = product.run_all_into([first?, second?]).expect_err("the outputs share a column");
        assert!(refusal.to_string().starts_with("output 1 overlaps an earlier one"));
        Ok(())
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
        blocks_of_columns_keep_their_neighbours(device)?;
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
