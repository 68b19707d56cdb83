//! Compiling a weight's kernels ahead of the first request.

use warploom_gemm::{weight_of, with_rows};

use super::Matmul;
use crate::{Device, Plan, Result};

impl Matmul<'_> {
    /// Compiles on `device` the kernels that this product needs with any number of rows up to A's, so that no later
    /// call waits for the compiler. It runs nothing, so the tensors may be placeholders.
    ///
    /// That takes up to a dozen kernels if A and the output are row-major and no plan is fixed. Other products are
    /// planned afresh for each size, so only the kernels for A's own rows are compiled.
    ///
    /// ```
    /// use warploom::{DType, Device, Matmul, Tensor, TensorView};
    ///
    /// let device = Device::best()?;
    /// let weight = Tensor::zeros(&device, DType::BF16, [768, 768])?;
    /// let longest = TensorView::placeholder(DType::BF16, [8192, 768])?;
    /// Matmul::new(longest, weight.t()).warmup(&device)?;
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn warmup(&self, device: &Device) -> Result<()> {
        self.expect_no_step("warm-up; prepare it")?;
        let problem = self.problem()?;
        let Some(gpu) = device.gpu else { return Ok(()) };
        gpu.build(&problem, gpu.plan(&problem, &self.plan)?)?;
        let Some(weight) = weight_of(&problem).filter(|_| self.plan == Plan::default()) else {
            return Ok(());
        };
        for most in gpu.menu(&weight)?.rows_of_each_plan(problem.m) {
            // A kernel that reads a vector with a number for each row depends on the powers of two in its length.
            for rows in [0, 1, 2, 4, 7].map(|fewer| most - fewer) {
                let problem = with_rows(&weight, rows);
                gpu.build(&problem, gpu.plan(&problem, &self.plan)?)?;
            }
        }
        Ok(())
    }
}
