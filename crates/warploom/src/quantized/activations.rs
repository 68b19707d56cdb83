//! Activations as fp8 or i8 with scales, made where they lie.

use warploom_core::{BlockScales, Matrix, ensure, error, memory};

use super::is_weight_type;
use crate::matmul::{alignment, shared_device};
use crate::program_cache::ProgramCache;
use crate::{DType, Result, TensorView, TensorViewMut};

/// The quantising kernels, by their input, its shape, the codes' type and the number of elements under one scale.
static PROGRAMS: ProgramCache<(Matrix, [u64; 2], DType, u64)> = ProgramCache::new();

/// Rounds `x`, which is `[M, K]`, to the e4m3, e5m2 or i8 of `codes`, for [`Matmul::scales`](crate::Matmul::scales).
/// On a GPU this is one kernel, queued on the stream.
///
/// `codes` is contiguous. `scales` holds f32 and is column-major: `[M, ⌈K/128⌉]` for a scale for each 128 elements
/// of a row, or `[M, 1]` for one for each row. A scale is the largest magnitude over the type's largest number. If
/// one of its elements is a NaN or an infinity, so is the scale, and no element of that row's product is finite.
///
/// ```
/// use warploom::{DType, Device, Tensor};
///
/// let cpu = Device::cpu();
/// let x = Tensor::from_slice(&cpu, &[254.0_f32, -6.0], [1, 2])?;
/// let (mut codes, mut scales) = (Tensor::zeros(&cpu, DType::I8, [1, 2])?, Tensor::zeros(&cpu, DType::F32, [1, 1])?);
/// warploom::quantize_activations(&x, &mut codes, scales.view_mut().t())?;
/// assert_eq!((codes.to_vec::<i8>()?, scales.to_vec::<f32>()?), (vec![127, -3], vec![2.0]));
/// # Ok::<(), warploom::Error>(())
/// ```
#[expect(unsafe_code, reason = "it launches a kernel on the tensors' addresses")]
pub fn quantize_activations<'a>(
    x: impl Into<TensorView<'a>>,
    codes: impl Into<TensorViewMut<'a>>,
    scales: impl Into<TensorViewMut<'a>>,
) -> Result<()> {
    let (x, codes, mut scales) = (x.into(), codes.into(), scales.into());
    let (&[m, k], true) = (x.shape(), is_weight_type(x.dtype())) else {
        return Err(error!(
            Invalid,
            "x is {} {:?}, but must be a matrix of f16, bf16 or f32",
            x.dtype(),
            x.shape()
        ));
    };
    let (to, blocks) = (codes.dtype(), k.div_ceil(BlockScales::DEPTH as usize));
    let fits = matches!(to, DType::E4M3 | DType::E5M2 | DType::I8)
        && codes.shape() == [m, k]
        && codes.is_contiguous();
    ensure!(fits, Invalid, "codes is {}, but must be contiguous e4m3, e5m2 or i8 [{m}, {k}]", codes.0.layout);
    let fits = [[m, 1], [m, blocks]].iter().any(|shape| shape == scales.shape())
        && scales.view().t().is_contiguous();
    ensure!(
        fits && scales.dtype() == DType::F32,
        Invalid,
        "scales is {}, but must be column-major f32 [{m}, 1] or [{m}, {blocks}]",
        scales.0.layout
    );
    let is_apart = !x.0.spans_meet(&codes.0) && !x.0.spans_meet(&scales.0) && !codes.0.spans_meet(&scales.0);
    ensure!(is_apart, Invalid, "x, codes and scales overlap; give each its own memory");
    let device = shared_device([("x", &x.0), ("codes", &codes.0), ("scales", &scales.0)])?;
    if k == 0 {
        // An empty row has the scale of a row of zeros.
        let ones = memory::from_fn(m * scales.shape()[1], |_| 1.0_f32)?;
        return scales.copy_from_bytes(bytemuck::cast_slice(&ones));
    }
    let span = if scales.shape()[1] == blocks { BlockScales::DEPTH } else { k as u64 };
    let Some(gpu) = device.gpu else {
        let (dtype, codes, scales) = (x.dtype(), codes.into_bytes()?, scales.t().into_bytes()?);
        return x.with_host_bytes(|x| {
            warploom_cpu::quantize_rows((dtype, x), [m, k], span as usize, (to, codes), scales)
        });
    };

    let buffers = [x.0.address, codes.0.address, scales.0.address];
    ensure!(buffers[1].is_multiple_of(16), Invalid, "on a GPU, codes starts at a multiple of 16 bytes");
    let (strides, shape) = ([0, 1].map(|axis| x.strides()[axis] as i64), [m as u64, k as u64]);
    let input = Matrix {
        dtype: x.dtype(),
        strides,
        batch_strides: Vec::new(),
        alignment: alignment(buffers[0], x.dtype()),
    };
    let program = PROGRAMS.get(gpu, (input, shape, to, span), |(input, ..), target| {
        warploom_gemm::quantize_rows(input, shape, to, span, target)
    })?;
    // SAFETY: the buffers have the layouts that the program was built for, and the last two came from mutable views.
    unsafe { program.launch(&buffers, &[], None, device.stream) }
}
