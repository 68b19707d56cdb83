//! Sizes that only real hardware has the memory or the time for.

use warploom::DType::BF16;
use warploom::{ErrorKind, Matmul, Result, Tensor, bf16};

use crate::Suite;
use crate::case::compare;

super::rows![offsets_past_32_bits_do_not_wrap, a_long_sum_keeps_every_term];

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

fn a_long_sum_keeps_every_term(suite: &Suite) -> Result<()> {
    let long = super::grids::ones(suite, [4, 9_530_399])?;
    compare(Matmul::new(&long, long.t()).run()?.view(), |_| 9_530_399.0)
}
