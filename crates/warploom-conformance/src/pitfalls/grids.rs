//! Sizes that overflow a grid or a default, and have too many blocks to simulate.

use warploom::DType::{F16, F32};
use warploom::{Matmul, Result, Tensor};

use crate::Suite;
use crate::case::{Case, compare};

super::rows![a_long_batch_fits_the_grid, a_long_side_fits_the_grid, the_default_tile_fits_in_shared_memory];

pub(super) fn ones(suite: &Suite, shape: [usize; 2]) -> Result<Tensor> {
    Tensor::from_slice(&suite.device, &vec![1.0_f32; shape[0] * shape[1]], shape)
}

fn a_long_batch_fits_the_grid(suite: &Suite) -> Result<()> {
    [65535, 65536, 65537]
        .into_iter()
        .try_for_each(|batch| Case::ones(F16, &[batch], [2, 8, 8]).expect(suite, |_| 8.0))
}

fn a_long_side_fits_the_grid(suite: &Suite) -> Result<()> {
    let (long, square) = (ones(suite, [4, 9_530_399])?, ones(suite, [4, 4])?);
    compare(Matmul::new(&square, &long).run()?.view(), |_| 4.0)?;
    compare(Matmul::new(long.t(), &square).run()?.view(), |_| 4.0)
}

fn the_default_tile_fits_in_shared_memory(suite: &Suite) -> Result<()> {
    [F32, F16].into_iter().try_for_each(|dtype| Case::ones(dtype, &[], [512; 3]).expect(suite, |_| 512.0))
}
