//! From tokens' choices of experts to the rows of a grouped product.

use warploom_core::{Matrix, ensure, error, memory};

use crate::matmul::{alignment, shared_device};
use crate::program_cache::ProgramCache;
use crate::{DType, Result, TensorView, TensorViewMut};

/// The routing kernels, by their inputs, the inputs' shape, and the number of groups.
static PROGRAMS: ProgramCache<([Matrix; 2], [u64; 2], u64)> = ProgramCache::new();

/// Where [`route`] writes. Each is a contiguous vector, and all but `ends` have an element for each choice.
#[derive(Debug)]
pub struct Routes<'a> {
    /// For each expert, the i32 at which its rows end, for [`Matmul::groups`](crate::Matmul::groups).
    pub ends: TensorViewMut<'a>,
    /// For each row, its token as an i32, for [`Matmul::gather_rows`](crate::Matmul::gather_rows).
    pub rows: TensorViewMut<'a>,
    /// For each row, the row-major index of its choice as an i32, by which an epilogue can scatter it back.
    pub slots: TensorViewMut<'a>,
    /// For each row, its choice's share.
    pub shares: TensorViewMut<'a>,
}

/// Sorts the `choices` of a mixture of experts by expert, and gives each a row of a grouped product. On a GPU this is
/// one kernel, queued on the stream.
///
/// `choices` holds i32 or i64, with a row for each token, and `shares` has a number for each. Both are contiguous.
/// The choices of one expert keep their order. Those that name none of `routes.ends` come last, in no group.
///
/// ```
/// use warploom::{Routes, TensorView, TensorViewMut};
///
/// let choices = TensorView::from_slice(&[2_i32, 0, 9, 2], [2, 2])?;
/// let shares = TensorView::from_slice(&[0.75_f32, 0.25, 0.4, 0.6], [2, 2])?;
/// let (mut ends, mut rows, mut slots, mut sorted) = ([0_i32; 3], [0_i32; 4], [0_i32; 4], [0.0_f32; 4]);
/// let routes = Routes {
///     ends: TensorViewMut::from_slice(&mut ends, [3])?,
///     rows: TensorViewMut::from_slice(&mut rows, [4])?,
///     slots: TensorViewMut::from_slice(&mut slots, [4])?,
///     shares: TensorViewMut::from_slice(&mut sorted, [4])?,
/// };
/// warploom::route(choices, shares, routes)?;
/// assert_eq!((ends, rows, slots, sorted), ([1, 1, 3], [0, 0, 1, 1], [1, 0, 3, 2], [0.25, 0.75, 0.6, 0.4]));
/// # Ok::<(), warploom::Error>(())
/// ```
#[expect(unsafe_code, reason = "it launches a kernel on the tensors' addresses")]
pub fn route<'a>(
    choices: impl Into<TensorView<'a>>,
    shares: impl Into<TensorView<'a>>,
    routes: Routes<'_>,
) -> Result<()> {
    let (choices, shares) = (choices.into(), shares.into());
    let (&[tokens, picks], DType::I32 | DType::I64) = (choices.shape(), choices.dtype()) else {
        return Err(error!(Invalid, "choices is {}, but must be a matrix of i32 or i64", choices.0.layout));
    };
    let (count, groups) = (tokens * picks, routes.ends.0.layout.count());
    ensure!(i32::try_from(count).is_ok(), Unsupported, "{count} choices are too many to count in 31 bits");
    let tensors = [
        ("choices", &choices.0, choices.dtype(), choices.shape()),
        ("shares", &shares.0, shares.dtype(), choices.shape()),
        ("routes.ends", &routes.ends.0, DType::I32, &[groups]),
        ("routes.rows", &routes.rows.0, DType::I32, &[count]),
        ("routes.slots", &routes.slots.0, DType::I32, &[count]),
        ("routes.shares", &routes.shares.0, shares.dtype(), &[count]),
    ];
    for (index, &(name, region, dtype, shape)) in tensors.iter().enumerate() {
        let layout = &region.layout;
        let fits = (layout.dtype, layout.shape()) == (dtype, shape) && layout.is_contiguous();
        ensure!(fits, Invalid, "{name} is {layout}, but must be contiguous {dtype} {shape:?}");
        let is_apart = index < 2 || tensors[..index].iter().all(|other| !other.1.spans_meet(region));
        ensure!(is_apart, Invalid, "{name} overlaps another tensor; give it its own memory");
    }
    let device = shared_device(tensors.map(|(name, region, ..)| (name, region)))?;
    let Some(gpu) = device.gpu else { return on_the_host(choices, shares, routes) };

    let inputs = [choices.0, shares.0].map(|region| Matrix {
        alignment: alignment(region.address, region.layout.dtype),
        ..Matrix::dense(region.layout.dtype, &[], [1, count as u64])
    });
    let (shape, groups) = ([tokens as u64, picks as u64], groups as u64);
    let program = PROGRAMS.get(gpu, (inputs, shape, groups), |(inputs, ..), target| {
        warploom_gemm::route(inputs.each_ref(), shape, groups, target)
    })?;
    // SAFETY: the buffers have the layouts that the program was built for, and the last four came from mutable views.
    unsafe { program.launch(&tensors.map(|(_, region, ..)| region.address), &[], None, device.stream) }
}

/// A counting sort, of tensors that [`route`] has checked.
fn on_the_host(choices: TensorView, shares: TensorView, routes: Routes) -> Result<()> {
    let (picks, width) = (choices.shape()[1], shares.dtype().bytes() as usize);
    let (choices, sorted) = (choices.to_dtype(DType::I64)?, routes.shares.into_bytes()?);
    let (ends, rows, slots) =
        (routes.ends.into_slice()?, routes.rows.into_slice()?, routes.slots.into_slice()?);
    let (choices, last) = (choices.as_slice::<i64>()?, ends.len());
    let groups = choices.iter().map(|choice| choice.cast_unsigned().min(last as u64) as usize);

    let mut next = memory::from_fn(last + 2, |_| 0_usize)?;
    groups.clone().for_each(|group| next[group + 1] += 1);
    for group in 0..last {
        next[group + 1] += next[group];
        ends[group] = next[group + 1] as i32;
    }
    for (slot, (group, share)) in groups.zip(shares.as_bytes()?.chunks(width)).enumerate() {
        let place = next[group];
        (rows[place], slots[place], next[group]) = ((slot / picks) as i32, slot as i32, place + 1);
        sorted[place * width..][..width].copy_from_slice(share);
    }
    Ok(())
}
