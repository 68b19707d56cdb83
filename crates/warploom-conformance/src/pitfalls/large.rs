//! Sizes that overflow an index, a grid or a default. They need real hardware.

use warploom::DType::{BF16, F16, F32};
use warploom::{ErrorKind, Matmul, Result, Tensor, bf16};

use crate::Suite;
use crate::case::{Case, compare};

super::rows![
    offsets_past_32_bits_do_not_wrap,
    no_grid_dimension_overflows,
    the_default_tile_fits_in_shared_memory,
    threads_share_no_scratch,
];

/// One row, so that no two of these allocations exist at once.
fn offsets_past_32_bits_do_not_wrap(suite: &Suite) -> Result<()> {
    let device = &suite.device;
    let filled = |[rows, columns]: [usize; 2], value: fn(usize) -> usize| {
        let elements: Vec<_> =
            (0..rows * columns).map(|index| bf16::from_f32(value(index / columns) as f32)).collect();
        Tensor::from_slice(device, &elements, [rows, columns])
    };
    for pitch in [(1 << 30) + 64, (1 << 31) + 64, (1 << 32) + 64] {
        let mut wide = match Tensor::zeros(device, BF16, [pitch as usize + 64]) {
            // A device may refuse any tensor of 4 GiB, and then has no offset to wrap.
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported && pitch > 1 << 31 => return Ok(()),
            wide => wide?,
        };
        let rows = filled([2, 64], |row| row + 1)?.to_bytes()?;
        wide.view_mut().as_strided([2, 64], [pitch, 1], 0)?.copy_from_bytes(&rows)?;
        let product =
            Matmul::new(wide.view().as_strided([2, 64], [pitch, 1], 0)?, &filled([64, 8], |_| 1)?).run()?;
        compare(product.view(), |index| [64.0, 128.0][index / 8])?;
    }
    let (m, n) = (32776, 131_072);
    let product = Matmul::new(&filled([m, 16], |row| 1 + row % 7)?, &filled([16, n], |_| 1)?).run()?;
    [0..8, 16380..16388, m - 16..m].into_iter().try_for_each(|rows| {
        compare(product.view().narrow(0, rows.clone())?, |index| {
            (16 * (1 + (rows.start + index / n) % 7)) as f64
        })
    })
}

fn no_grid_dimension_overflows(suite: &Suite) -> Result<()> {
    for batch in [65535, 65536, 65537] {
        Case::ones(F16, &[batch], [2, 8, 8]).expect(suite, |_| 8.0)?;
    }
    let ones =
        |shape: [usize; 2]| Tensor::from_slice(&suite.device, &vec![1.0_f32; shape[0] * shape[1]], shape);
    let (long, square) = (ones([4, 9_530_399])?, ones([4, 4])?);
    compare(Matmul::new(&square, &long).run()?.view(), |_| 4.0)?;
    compare(Matmul::new(long.t(), &square).run()?.view(), |_| 4.0)?;
    compare(Matmul::new(&long, long.t()).run()?.view(), |_| 9_530_399.0)
}

fn the_default_tile_fits_in_shared_memory(suite: &Suite) -> Result<()> {
    [F32, F16].into_iter().try_for_each(|dtype| Case::ones(dtype, &[], [512; 3]).expect(suite, |_| 512.0))
}

fn threads_share_no_scratch(suite: &Suite) -> Result<()> {
    let filled = |value, shape: [usize; 2]| {
        Tensor::from_slice(&suite.device, &vec![bf16::from_f32(value); shape[0] * shape[1]], shape)
    };
    let b = filled(1.0, [16384, 128])?;
    let repeat = |value: f32| {
        let a = filled(value, [1, 16384])?;
        let products = (0..1000).map(|_| Matmul::new(&a, &b).run()).collect::<Result<Vec<_>>>()?;
        products.iter().try_for_each(|product| compare(product.view(), |_| 16384.0 * f64::from(value)))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| repeat(2.0));
        repeat(1.0).and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
